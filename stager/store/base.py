"""What every store offers, and how one attempt fails."""

import asyncio
import enum
from typing import NamedTuple, Protocol

from stager.errors import CredentialError, StagerError, UnavailableError
from stager.manifests.entry import Entry


class Cause(enum.StrEnum):
    """Why a request or a file failed. The values appear in reports."""

    NOT_FOUND = "not_found"
    CHANGED = "changed"
    ARCHIVED = "archived"
    FORBIDDEN = "forbidden"
    REJECTED = "rejected"
    FOLDER = "folder"
    BAD_NAME = "bad_name"
    COLLISION = "collision"
    CHECKSUM = "checksum"
    THROTTLED = "throttled"
    SERVER_ERROR = "server_error"
    NETWORK = "network"
    STALLED = "stalled"
    UNREACHABLE = "unreachable"
    CREDENTIALS = "credentials"


class Limit(enum.Enum):
    """Which limit a throttled request ran into, as far as the service says."""

    REQUESTS = enum.auto()
    BANDWIDTH = enum.auto()
    UNSTATED = enum.auto()


class RequestError(Exception):
    """One attempt failed. The engine decides whether to make another."""

    def __init__(
        self,
        cause: Cause,
        detail: str,
        retry_after: float = 0,
        limit: Limit = Limit.UNSTATED,
    ) -> None:
        super().__init__(cause, detail, retry_after, limit)
        self.cause = cause
        self.detail = detail
        self.retry_after = retry_after
        self.limit = limit

    def __str__(self) -> str:
        return self.detail

    def ending(self, doing: str) -> StagerError:
        """The error to raise when the whole operation depended on this request."""
        message = f"Could not {doing}: {self.detail}"
        if self.cause in (Cause.FORBIDDEN, Cause.CREDENTIALS):
            return CredentialError(message)
        return UnavailableError(message)


class Read(NamedTuple):
    """A range of one blob. A blob that ends inside the range gives what it has."""

    name: str
    offset: int
    length: int
    if_match: str | None = None
    if_none_match: str | None = None
    version_id: str | None = None


class Properties(NamedTuple):
    """A whole blob's, whichever range was read."""

    size: int
    etag: str
    md5: str | None = None
    version_id: str | None = None


class Page(NamedTuple):
    """Part of a listing, with names relative to the store. Only an empty marker ends it."""

    entries: list[Entry]
    folders: list[str]
    marker: str


class Sink(Protocol):
    """Where one attempt's bytes go."""

    def begin(self, properties: Properties) -> None: ...

    def write(self, chunk: bytes) -> asyncio.Future[None] | None:
        """Take the next bytes. A returned future holds back more until it is done."""


class MemorySink:
    def __init__(self) -> None:
        self.chunks: list[bytes] = []

    def begin(self, properties: Properties) -> None:
        self.chunks.clear()

    def write(self, chunk: bytes) -> None:
        self.chunks.append(chunk)


class Store(Protocol):
    """The files under one prefix. Every call is one attempt, and fails with `RequestError`."""

    url: str  # ends with "/" and holds no secret

    async def get(self, read: Read, sink: Sink) -> Properties | None:
        """Send the whole range to `sink`. None means that `if_none_match` still matches."""

    async def properties(self, name: str) -> Properties: ...

    async def list_page(self, prefix: str, marker: str, shallow: bool, most: int) -> Page:
        """Names that start with `prefix`. A shallow listing stops at folders, and names them."""

    async def close(self) -> None: ...

"""What every store offers, and how one attempt fails."""

import abc
import asyncio
import enum
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Any, NamedTuple, Protocol, TypeVar

from stager.errors import CredentialError, StagerError, UnavailableError
from stager.manifests.entry import Entry
from stager.store.content import Content
from stager.store.signers import Signer

T = TypeVar("T")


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
    UNREADABLE = "unreadable"  # a local file that is to be sent


class Limit(enum.Enum):
    """Which limit a throttled request ran into, as far as the service says."""

    REQUESTS = enum.auto()
    BANDWIDTH = enum.auto()
    UNSTATED = enum.auto()


class RejectedError(UnavailableError):
    """Storage found fault with a request itself, so waiting will not help."""


class RequestError(Exception):
    """One attempt failed. The engine decides whether to make another."""

    server_time: float | None = None  # the reply's date, where it is of use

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
        if self.cause is Cause.REJECTED:
            return RejectedError(message)
        return UnavailableError(message)


class Member(NamedTuple):
    """Where a packed file lies in its blob."""

    offset: int
    size: int


class Read(NamedTuple):
    """A range of one blob. A blob that ends inside the range gives what it has."""

    name: str
    offset: int
    length: int
    if_match: str | None = None
    if_none_match: str | None = None
    version_id: str | None = None
    member: Member | None = None  # read this part as if it were the whole blob


class Properties(NamedTuple):
    """A whole blob's, whichever range was read."""

    size: int
    etag: str
    md5: str | None = None
    version_id: str | None = None
    modified: float | None = None  # as a Unix time
    crc32: int | None = None  # of only the range that was read, once it has been written
    archived: bool = False


class Page(NamedTuple):
    """Part of a listing, with names relative to the store. Only an empty marker ends it."""

    entries: list[Entry]
    folders: list[str]
    marker: str
    modified: Mapping[str, float] = {}  # of the entries, by name, as Unix times
    archived: frozenset[str] = frozenset()  # names
    now: float | None = None  # by storage's clock


class Sink(Protocol):
    """Where one attempt's bytes go."""

    def begin(self, properties: Properties) -> None: ...

    def write(self, chunk: bytes) -> asyncio.Future[None] | None:
        """Take the next bytes. A returned future holds back more until it is done."""


class LendingSink(abc.ABC):
    """A sink that also takes bytes into buffers of its own, which spares a long reply a copy."""

    __slots__ = ()

    @abc.abstractmethod
    def space(self) -> memoryview: ...

    @abc.abstractmethod
    def filled(self, count: int) -> asyncio.Future[None] | None:
        """Like `write`, for so many bytes at the start of the space."""


class MemorySink:
    def __init__(self) -> None:
        self.chunks: list[bytes] = []

    def begin(self, properties: Properties) -> None:
        self.chunks.clear()

    def write(self, chunk: bytes) -> None:
        self.chunks.append(chunk)


SignedGet = Callable[[Signer, Read, Sink], Awaitable[Properties | None]]


Abort = Callable[[], None]
Get = Callable[[Read, Sink], Awaitable[Properties | None]]


class Gathered(Protocol):
    """What came of a `StartGet`: a small blob that arrived plainly, unless there is a `rest`."""

    traffic: Any
    properties: Properties | None  # None as from `Store.get`
    chunks: list[Any]
    rest: Get | None  # carries on with any other reply, or raises why there is none


# `SignedGet` with no coroutine. It is given the attempt's `Traffic`, and its end is told later.
# None means that it did not start, since it would have had to wait for a connection.
StartGet = Callable[[Signer, Read, Any], Abort | None]
OnGathered = Callable[[list[Gathered]], None]
OpenSmallGets = Callable[[OnGathered], StartGet | None]


class Store(Protocol):
    """The files under one prefix. Every call is one attempt, and fails with `RequestError`."""

    url: str  # ends with "/" and holds no secret
    local_path: str | None  # the folder, ending with "/", if the files lie on this machine
    lists_by_prefix: bool  # if not, a listing reads a whole folder whatever its prefix is
    may_be_file: bool  # the URL it was opened with could also be the address of one file

    # `get` in two halves, so that the credential stays here while worker processes fetch.
    signed_get: SignedGet
    open_small_gets: OpenSmallGets
    # Picklable. None if workers cannot help.
    get_in_worker: Callable[[], tuple[SignedGet, OpenSmallGets]] | None

    def ready_signer(self) -> Signer | None:
        """One for a `StartGet`, unless the next attempt has to go through `signed`."""

    def signed(self, attempt: Callable[..., Awaitable[T]], *args: Any) -> Awaitable[T]:
        """Run `attempt(signer, *args)` once."""

    def subfolder(self, prefix: str) -> "Store":
        """The store of the files below `prefix`, with the same credential. The caller closes it."""

    def open_writer(self, call: "Call") -> "Writer":
        """`call` is the engine's, and paces and retries each request."""

    async def get(self, read: Read, sink: Sink) -> Properties | None:
        """Send the whole range to `sink`. None means that `if_none_match` still matches."""

    async def properties(self, name: str) -> Properties: ...

    async def list_page(self, prefix: str, marker: str, shallow: bool, most: int) -> Page:
        """Names that start with `prefix`. A shallow listing stops at folders, and names them."""

    async def close(self) -> None: ...


Call = Callable[..., Awaitable[Any]]
FanOut = Callable[[Iterable[Callable[[], Awaitable[None]]]], Awaitable[None]]


class Writer(Protocol):
    """Names are relative to the store. A name appears only with all of its bytes."""

    sent: int  # bytes so far
    soft_deleted: bool  # storage has said that it still keeps something that was deleted

    async def keep(self, name: str, content: Content, *, afresh: bool = False) -> None:
        """Store `content`, whose hash is in `name`, unless it is there and sound.

        With `afresh` it is written even if it is there, and so gets another ETag.
        """

    async def create(self, name: str, data: bytes) -> bool:
        """Store `data` unless the name is taken, and say whether that was done."""

    async def replace(self, name: str, data: bytes) -> None: ...

    async def delete(self, name: str, etag: str | None) -> bool:
        """Say whether it was there, and had `etag` if that is given."""

    async def close(self) -> None: ...

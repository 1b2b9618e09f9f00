"""What every store offers, and how one attempt fails."""

import enum
import math
import time
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, NamedTuple, Protocol, TypeVar

from stager.errors import CredentialError, StagerError, UnavailableError
from stager.selection.entry import Entry
from stager.storage.body import Body, Properties
from stager.storage.content import Content
from stager.storage.signers import Sas, Signer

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


class NotAuthenticatedError(RequestError):
    """The credential itself was refused, so a fresher one may pass."""

    tenant = ""  # the one whose tokens the account accepts
    by_firewall = False  # then no credential can do better


class Credential:
    """Holds the current signer. This base never changes it."""

    renew_at = math.inf  # on the monotonic clock

    def __init__(self, signer: Signer) -> None:
        self.signer = signer

    @property
    def expires_at(self) -> float:
        """As a Unix time, for a SAS that nothing renews."""
        is_fixed = self.renew_at == math.inf
        return self.signer.expiry() if is_fixed and isinstance(self.signer, Sas) else math.inf

    def has_expired(self) -> bool:
        return self.expires_at < time.time()

    def for_listing(self) -> "Credential":
        return self

    async def renew(self) -> None:
        """Called before a request once `renew_at` has passed."""

    async def recover(self, refused: Signer, refusal: NotAuthenticatedError) -> bool:
        """Storage did not accept `refused`. Say whether another attempt can do better."""
        return False

    async def do_without(self, forbidden: Signer) -> bool:
        """`forbidden` lacks a permission. Say whether another attempt can do better."""
        return False


class Read(NamedTuple):
    """A range of one blob. A blob that ends inside the range gives what it has."""

    name: str
    offset: int
    length: int
    if_match: str | None = None
    if_none_match: str | None = None
    version_id: str | None = None


CHECKPOINT_FLAG = "stager_checkpoint"  # in the metadata of each blob that a save has stored


class Page(NamedTuple):
    """Part of a listing, with names relative to the store. Only an empty marker ends it."""

    entries: list[Entry]
    folders: list[str]
    marker: str
    modified: Mapping[str, float] = {}  # of the entries, by name, as Unix times
    archived: frozenset[str] = frozenset()  # names
    now: float | None = None  # by storage's clock
    of_checkpoints: frozenset[str] = frozenset()  # names of those with `CHECKPOINT_FLAG`


class Store(Protocol):
    """The files under one prefix. Every call is one attempt, and fails with `RequestError`."""

    url: str  # ends with "/" and holds no secret
    local_path: str | None  # the folder, ending with "/", if the files lie on this machine
    lists_by_prefix: bool  # if not, a listing reads a whole folder whatever its prefix is
    place_of: Callable[[str], int] | None  # for an archive, which is best read in that order
    may_be_file: bool  # the URL it was opened with could also be the address of one file

    credential: Credential
    # Opens the same store in a worker process. It can be pickled, and is None if they cannot help.
    in_worker: Callable[[Credential], "Store"] | None

    def signed(self, attempt: Callable[..., Awaitable[T]], *args: Any) -> Awaitable[T]:
        """Run `attempt(signer, *args)` once."""

    def subfolder(self, prefix: str) -> "Store":
        """The store of the files below `prefix`, with the same credential. The caller closes it."""

    def open_writer(self, call: "Call") -> "Writer":
        """`call` is the engine's, and paces and retries each request."""

    async def open(self, read: Read) -> Body | None:
        """The caller closes it. None means that `if_none_match` still matches."""

    async def properties(self, name: str) -> Properties: ...

    async def list_page(self, prefix: str, marker: str, shallow: bool, most: int) -> Page:
        """Names that start with `prefix`. A shallow listing stops at folders, and names them."""

    async def close(self) -> None: ...


Call = Callable[..., Awaitable[Any]]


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

"""One file of a dataset, and which names can be paths under DEST."""

from collections.abc import Iterable, Iterator
from os.path import splitext
from typing import NamedTuple
from zlib import crc32

MAX_NAME_LENGTH = 1024
MAX_SEGMENT_BYTES = 255
CHANGE_TIME = "@"  # see `weak_etag`
RESERVED_PREFIX = ".stager"
NO_MATCH = "the pattern matches nothing"
DANGLING = "It is a link to nothing. Remove it, or leave it out with --exclude."


class Entry(NamedTuple):
    """A file that lands at `DEST/path`. Size, ETag and MD5 are known once listed or pinned."""

    path: str
    size: int | None = None
    etag: str | None = None  # without quotes
    md5: str | None = None  # base64, as Azure stores it
    version_id: str | None = None
    blob: str | None = None  # the name in storage, relative to the source, where it is not `path`
    row: int | None = None  # where the user's list named it, counting from 1
    problem: str | None = None  # why it cannot be staged; such an entry is reported, never fetched
    # A packed file is a member of the tar `blob`. The ETag and the version id are then the tar's.
    offset: int | None = None  # of its first byte in the tar
    crc32: int | None = None

    @property
    def blob_name(self) -> str:
        """The blob that holds its bytes."""
        return self.blob or self.path


def path_problem(path: str) -> str | None:
    """Say why `path` cannot be a file under DEST, or return None if it can."""
    if problem := _escape_problem(path):
        return f"the name {problem}"
    if path.startswith(RESERVED_PREFIX):
        return f"top-level names that start with {RESERVED_PREFIX} are kept for stager's own state"
    if max(map(len, path.encode().split(b"/"))) > MAX_SEGMENT_BYTES:
        return f"a part of the name is over {MAX_SEGMENT_BYTES} bytes, the most that Linux allows"
    return None


def has_extension(name: str) -> bool:
    """`set-v1.2` has none."""
    return any(map(str.isalpha, splitext(name)[1]))


def mark_problems(batch: list[Entry]) -> list[Entry]:
    """Set `problem` on each entry whose path or blob name is unsafe."""
    names = [entry.path for entry in batch]
    names += [entry.blob for entry in batch if entry.blob is not None]
    if not names or are_plainly_safe(names):
        return batch
    return [_marked(entry) for entry in batch]


def _marked(entry: Entry) -> Entry:
    if entry.problem is not None:
        return entry
    problem = path_problem(entry.path)
    if not problem and entry.blob is not None and (fault := _escape_problem(entry.blob)):
        problem = f"its name in storage {fault}"
    return entry._replace(problem=problem) if problem else entry


def are_plainly_safe(names: list[str]) -> bool:
    """Clear a whole batch with a few scans. False means only that a closer look is needed."""
    text = f"/{'/'.join(names)}/"
    if "//" in text or "\0" in text or "\\" in text:
        return False
    if "/." in text and any(part in text for part in ("/./", "/../", "/" + RESERVED_PREFIX)):
        return False
    if text.isascii():
        return max(map(len, names)) <= MAX_SEGMENT_BYTES
    try:
        return max(map(len, map(str.encode, names))) <= MAX_SEGMENT_BYTES
    except UnicodeEncodeError:
        return False


def _escape_problem(name: str) -> str | None:
    """Faults that matter both on disk and in a URL."""
    if not name:
        return "is empty"
    if len(name) > MAX_NAME_LENGTH:
        return f"is over {MAX_NAME_LENGTH:,} characters"
    if "\0" in name:
        return "holds a NUL character"
    if name.startswith("/"):
        return "starts with /"
    if name.endswith("/"):
        return "ends with /"
    if "//" in name:
        return "holds //"
    # Storage may read a backslash as a slash, so `..\` could reach outside the source.
    if "/./" in f"/{name}/" or "/../" in f"/{name}/".replace("\\", "/"):
        return "has . or .. as a part"
    try:
        name.encode()
    except UnicodeEncodeError:
        return "is not valid Unicode"
    return None


def name_bytes(name: str) -> bytes:
    """Encode any name, valid or not, for hashing and comparing."""
    return name.encode("utf-8", "surrogatepass")


def parents(path: str) -> Iterator[str]:
    while path := path.rpartition("/")[0]:
        yield path


def shared_start(one: str, other: str) -> str:
    """It may end anywhere in a name, as a listing's prefix may."""
    for length, (ours, theirs) in enumerate(zip(one, other, strict=False)):
        if ours != theirs:
            return one[:length]
    return min(one, other)


def weak_etag(etag: str) -> str:
    """A local file's ETag without its time of change. Any other ETag stays as it is.

    `cp -p` and `tar` can put other bytes under the same size and time, so a copy is reused only
    while the whole ETag holds. But `chmod` changes that too, and must not end a read or spoil a
    manifest. Those go by the weak one, as does whatever nodes compare.
    """
    return etag.partition(CHANGE_TIME)[0]


def sum_of_versions(entries: Iterable[Entry]) -> int:
    """Equal for the same versions of the same names, in any order. Unconfirmed ones add nothing."""
    found = (entry for entry in entries if entry.size is not None)
    return sum(crc32(name_bytes(entry.path + weak_etag(entry.etag or ""))) for entry in found)

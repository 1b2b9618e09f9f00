"""Blobs and their containers. A blob is held in memory, or computed on demand so that millions
take no memory or disk.
"""

import base64
import hashlib
import heapq
import itertools
import random
import struct
import sys
import threading
import time
from bisect import bisect_left, insort
from collections.abc import Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, field
from datetime import UTC, datetime
from functools import cache, cached_property, lru_cache
from itertools import groupby

_DIGITS = 8
_PAGE = 64 * 1024
_NOISE_STARTS = 1 << 20
_STAMP = struct.Struct("<QQ")
_MASK = (1 << 64) - 1

# Azure derives ETags and version ids from a clock of 100 ns ticks. Counting keeps them distinct.
_TICKS_A_SECOND = 10**7
_ticks = itertools.count(time.time_ns() // 100)
_GENERATED_AT = 1_704_067_200


@dataclass(frozen=True)
class GeneratedBlobs:
    """`count` blobs named like `photos/0012/00012345.jpg`, in the order of their indexes.

    `size` is a number of bytes, or the least and the greatest of evenly spread sizes.
    A client can compute every name and byte from this object, with no server.
    """

    count: int
    size: int | tuple[int, int] = 1024
    _: KW_ONLY
    prefix: str = ""
    suffix: str = ".jpg"
    per_folder: int | None = None
    md5: bool = False
    seed: int = 0

    def __post_init__(self) -> None:
        if not 0 <= self.count <= 10**_DIGITS:
            raise ValueError(f"count must be from 0 to {10**_DIGITS:,}, not {self.count}")
        if not 0 <= self._sizes[0] <= self._sizes[1]:
            raise ValueError(f"size must be 0 or more, with the least first, not {self.size}")
        if self.per_folder is not None and self.per_folder < 1:
            raise ValueError(f"per_folder must be 1 or more, not {self.per_folder}")

    def name(self, index: int) -> str:
        folder = f"{index // self.per_folder:0{self._folder_digits}}/" if self.per_folder else ""
        return f"{self.prefix}{folder}{index:0{_DIGITS}}{self.suffix}"

    def index(self, name: str) -> int | None:
        """The index of the blob with this name, or None if it is not one of these."""
        digits = name.removesuffix(self.suffix)[-_DIGITS:]
        if not digits.isdecimal():
            return None
        index = int(digits)
        return index if index < self.count and self.name(index) == name else None

    def names(self, start: str = "") -> Iterator[str]:
        """Names in listing order, from the first that is not below `start`."""
        first = bisect_left(range(self.count), start, key=self.name)
        return map(self.name, range(first, self.count))

    def size_of(self, blob: int | str) -> int:
        least, greatest = self._sizes
        return least + (self.fingerprint(blob) >> 16) % (greatest - least + 1)

    def content(self, blob: int | str, start: int = 0, stop: int | None = None) -> bytes:
        """The bytes of a blob, given by index or name, or those from `start` up to `stop`.

        Each page opens with a stamp that no other page has, and goes on with shared noise
        from a place that the stamp picks. So a range costs little more than a copy.
        """
        size, fingerprint, noise = self.size_of(blob), self.fingerprint(blob), _noise()
        stop = size if stop is None else min(stop, size)
        pieces: list[bytes | memoryview] = []
        while start < stop:
            page, low = divmod(start, _PAGE)
            high = min(_PAGE, low + stop - start)
            mixed = (fingerprint + page * 0xD1B54A32D192ED03) & _MASK
            place = (mixed >> 40) % _NOISE_STARTS
            pieces.append(_STAMP.pack(mixed, page)[low:high])
            pieces.append(noise[place + max(low, _STAMP.size) : place + high])
            start += high - low
        return b"".join(pieces)

    def digest(self, blob: int | str) -> bytes:
        """The MD5 of a blob's bytes, whether or not the service stores it."""
        return _digest(self, blob)

    def fingerprint(self, blob: int | str) -> int:
        """A 64-bit number that no other blob of this set has."""
        index = self.index(blob) if isinstance(blob, str) else blob
        if index is None or not 0 <= index < self.count:
            raise KeyError(blob)
        return (self._salt + index * 0x9E3779B97F4A7C15) & _MASK

    @cached_property
    def _sizes(self) -> tuple[int, int]:
        return (self.size, self.size) if isinstance(self.size, int) else self.size

    @cached_property
    def _folder_digits(self) -> int:
        return max(4, len(str((self.count - 1) // (self.per_folder or 1))))

    @cached_property
    def _salt(self) -> int:
        identity = (self.prefix, self.suffix, self.per_folder, self._sizes, self.seed)
        return int.from_bytes(hashlib.sha256(repr(identity).encode()).digest()[:8])


@cache
def _noise() -> memoryview:
    return memoryview(random.Random(0).randbytes(_NOISE_STARTS + _PAGE))


@lru_cache(maxsize=65536)
def _digest(blobs: GeneratedBlobs, blob: int | str) -> bytes:
    md5, step = hashlib.md5(usedforsecurity=False), 4 * _PAGE
    for start in range(0, blobs.size_of(blob), step):
        md5.update(blobs.content(blob, start, start + step))
    return md5.digest()


def md5_of(data: bytes) -> str:
    """An MD5 in base64, as Azure's headers carry it."""
    return base64.b64encode(hashlib.md5(data, usedforsecurity=False).digest()).decode()


@dataclass(kw_only=True)
class StoredBlob:
    data: bytes = field(repr=False)
    md5: str | None
    modified: int
    metadata: Mapping[str, str] = field(default_factory=dict)
    tier: str = "Hot"
    content_type: str = "application/octet-stream"
    content_encoding: str | None = None
    blocks: list[tuple[str, int]] = field(default_factory=list)
    tick: int = field(default_factory=lambda: next(_ticks), repr=False)

    @property
    def size(self) -> int:
        return len(self.data)

    @property
    def etag(self) -> str:
        return f"0x{self.tick:015X}"

    @property
    def version_id(self) -> str:
        seconds, ticks = divmod(self.tick, _TICKS_A_SECOND)
        return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%dT%H:%M:%S}.{ticks:07}Z"

    def read(self, start: int, stop: int) -> bytes:
        return self.data[start:stop]


class GeneratedBlob:
    modified = _GENERATED_AT
    version_id = "2024-01-01T00:00:00.0000000Z"
    metadata: Mapping[str, str] = {}
    tier = "Hot"
    content_type = "application/octet-stream"
    content_encoding = None

    def __init__(self, blobs: GeneratedBlobs, index: int) -> None:
        self._blobs = blobs
        self._index = index
        self.size = blobs.size_of(index)
        self.etag = f"0x{blobs.fingerprint(index):016X}"

    @property
    def md5(self) -> str | None:
        if not self._blobs.md5:
            return None
        return base64.b64encode(self._blobs.digest(self._index)).decode()

    def read(self, start: int, stop: int) -> bytes:
        return self._blobs.content(self._index, start, stop)


Blob = StoredBlob | GeneratedBlob


class Container:
    def __init__(self) -> None:
        self.generated: list[GeneratedBlobs] = []
        self.uncommitted: dict[str, dict[str, bytes]] = {}
        # None marks a deleted blob, and so hides a generated one of that name.
        self._stored: dict[str, StoredBlob | None] = {}
        self._stored_names: list[str] = []
        self._old_versions: dict[tuple[str, str], Blob] = {}
        # The simulator's owner writes from its own thread while the service lists.
        self._lock = threading.Lock()

    def find(self, name: str) -> Blob | None:
        if name in self._stored:
            return self._stored[name]
        for blobs in self.generated:
            if (index := blobs.index(name)) is not None:
                return GeneratedBlob(blobs, index)
        return None

    def find_version(self, name: str, version_id: str) -> Blob | None:
        current = self.find(name)
        if current and current.version_id == version_id:
            return current
        return self._old_versions.get((name, version_id))

    def replace(self, name: str, blob: StoredBlob | None, *, keep_version: bool) -> None:
        """Store a blob, or with None delete it."""
        with self._lock:
            if keep_version and (old := self.find(name)):
                self._old_versions[name, old.version_id] = old
            if name not in self._stored:
                insort(self._stored_names, name)
            self._stored[name] = blob
            self.uncommitted.pop(name, None)

    def page(
        self, prefix: str, delimiter: str, start: str, limit: int | None
    ) -> tuple[list[tuple[str, Blob | None]], str | None]:
        """Up to `limit` blobs and folders (None), and the name at which the next page starts."""
        entries: list[tuple[str, Blob | None]] = []
        with self._lock:
            names = self._names(max(prefix, start))
            while (name := next(names, None)) is not None and name.startswith(prefix):
                if (blob := self.find(name)) is None:
                    continue
                if len(entries) == limit:
                    return entries, name
                end = name.find(delimiter, len(prefix)) if delimiter else -1
                if end < 0:
                    entries.append((name, blob))
                else:
                    folder = name[: end + len(delimiter)]
                    entries.append((folder, None))
                    names = self._names(folder + chr(sys.maxunicode))
        return entries, None

    def _names(self, start: str) -> Iterator[str]:
        names = self._stored_names
        stored = (names[i] for i in range(bisect_left(names, start), len(names)))
        merged = heapq.merge(stored, *(blobs.names(start) for blobs in self.generated))
        return (name for name, _ in groupby(merged))

"""Blobs that are computed on demand, so that millions take no memory or disk."""

import hashlib
import random
import struct
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass
from functools import cache, cached_property, lru_cache

_DIGITS = 8
_PAGE = 64 * 1024
_NOISE_STARTS = 1 << 20
_STAMP = struct.Struct("<QQ")
_MASK = (1 << 64) - 1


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

"""Reads of files that the cache holds whole, for a process that has no event loop."""

from stager.cache.contents import Cache
from stager.cache.keys import BLOCK_SIZE, SMALL_FILE, Key, key_of
from stager.reading.blocks import blocks_of
from stager.reading.index import Index

_KEPT = 32  # pieces, of up to 2 MiB


class CachedFiles:
    def __init__(self, index: Index, cache: Cache, url: str, checksum: bool) -> None:
        self._index = index
        self._cache = cache
        self._url = url
        self._checksum = checksum
        # The cache checks a small file or a block as a whole, and it may be read in several parts.
        self._begun: dict[tuple[int, int], bytes] = {}

    def read(self, position: int, offset: int, length: int) -> bytes | memoryview | None:
        """None if a `Reader` must do it."""
        entry = self._index[position]
        if (size := entry.size) is None:
            return None
        key, end = key_of(self._url, entry, self._checksum), min(size, offset + length)
        if size <= SMALL_FILE:
            if not offset and end == size:
                return self._cache.get(key)
            return self._part(key, position, 0, offset, end)
        if not self._cache.has(key):  # its blocks have yet to be compared with its checksum
            return None
        parts = []
        for number in blocks_of(offset, end):
            at = number * BLOCK_SIZE
            if (part := self._part(key, position, number, max(0, offset - at), end - at)) is None:
                return None
            parts.append(part)
        return parts[0] if len(parts) == 1 else b"".join(parts)

    def _part(
        self, key: Key, position: int, number: int, start: int, end: int
    ) -> memoryview | None:
        cache, begun = self._cache, self._begun
        if (piece := begun.pop((position, number), None)) is None:
            piece = cache.get(key) if key.size <= SMALL_FILE else cache.get_block(key, number)
            if piece is None:
                return None
        if end < len(piece):
            begun[position, number] = piece
            if len(begun) > _KEPT:
                del begun[next(iter(begun))]
        return memoryview(piece)[start:end]

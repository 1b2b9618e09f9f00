"""Blocks in memory: those fetched ahead and not yet read, and a few that are being read."""

from collections import OrderedDict

Key = tuple[int, int]  # a file's position, and a block's number
_OVERHEAD = 256  # bytes of bookkeeping for one block


class _Shelf:
    def __init__(self, room: int) -> None:
        self.blocks: OrderedDict[Key, bytes] = OrderedDict()
        self._room = room

    def add(self, key: Key, block: bytes) -> None:
        self.take(key)
        self.blocks[key] = block
        self._room -= len(block) + _OVERHEAD
        while self._room < 0:
            self.take(next(iter(self.blocks)))

    def take(self, key: Key) -> bytes | None:
        block = self.blocks.pop(key, None)
        if block is not None:
            self._room += len(block) + _OVERHEAD
        return block


class Memory:
    """Two shelves, so that what has been read never pushes out what is about to be."""

    def __init__(self, size: int) -> None:
        self._unread = _Shelf(size - size // 8)
        self._read = _Shelf(size // 8)

    def __contains__(self, key: Key) -> bool:
        return key in self._unread.blocks or key in self._read.blocks

    def add(self, key: Key, block: bytes, *, read: bool = False) -> None:
        self.discard(key)
        (self._read if read else self._unread).add(key, block)

    def read(self, key: Key) -> bytes | None:
        if (block := self._read.blocks.get(key)) is not None:
            self._read.blocks.move_to_end(key)
        elif (block := self._unread.take(key)) is not None:
            self._read.add(key, block)
        return block

    def discard(self, key: Key) -> None:
        self._unread.take(key)
        self._read.take(key)

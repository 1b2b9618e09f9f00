"""Bytes that wait in memory for their reader, and those that were read just now."""

from collections import OrderedDict

Piece = tuple[int, int]  # a file's position, and a block's number; a small file is one block
_OVERHEAD = 256  # bytes of bookkeeping for one block


class _Shelf:
    def __init__(self, room: int) -> None:
        self.blocks: OrderedDict[Piece, bytes] = OrderedDict()
        self._room = room

    def add(self, piece: Piece, block: bytes) -> None:
        self.take(piece)
        self.blocks[piece] = block
        self._room -= len(block) + _OVERHEAD
        while self._room < 0:
            self.take(next(iter(self.blocks)))

    def take(self, piece: Piece) -> bytes | None:
        block = self.blocks.pop(piece, None)
        if block is not None:
            self._room += len(block) + _OVERHEAD
        return block


class Memory:
    """Two shelves, so that what has been read never pushes out what is about to be."""

    def __init__(self, size: int) -> None:
        self._unread = _Shelf(size - size // 8)
        self._read = _Shelf(size // 8)

    def __contains__(self, piece: Piece) -> bool:
        return piece in self._unread.blocks or piece in self._read.blocks

    def add(self, piece: Piece, block: bytes, *, read: bool = False) -> None:
        self.discard(piece)
        (self._read if read else self._unread).add(piece, block)

    def read(self, piece: Piece) -> bytes | None:
        if (block := self._read.blocks.get(piece)) is not None:
            self._read.blocks.move_to_end(piece)
        elif (block := self._unread.take(piece)) is not None:
            self._read.add(piece, block)
        return block

    def discard(self, piece: Piece) -> None:
        self._unread.take(piece)
        self._read.take(piece)

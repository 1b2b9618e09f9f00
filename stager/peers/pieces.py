"""Cutting a pinned selection into numbered pieces, in the same way on every node.

Nodes speak of pieces by number alone, so no name or size comes from another node's request.
"""

import hashlib
import marshal
import struct
from array import array
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from zlib_ng import zlib_ng

from stager.engine.jobs import RANGE_SIZE, SMALLEST_RANGE
from stager.selection.entry import Entry
from stager.selection.scratch import ScratchTable
from stager.storage.body import Bytes
from stager.units import KIB

_FILE_WEIGHT = 16 * KIB  # what a file costs beside its bytes
_PIECES_PER_NODE = 16  # where the selection is small, so that the parts are still even
# Whether a file's bytes follow; their CRC-32, since many files have no stored checksum; its time.
_FILE_HEADER = struct.Struct("<?Id")


class Piece(NamedTuple):
    """Some small files, or one range of a large file."""

    entries: list[Entry]
    span: tuple[int, int] | None = None  # the start and end of the range

    @property
    def sizes(self) -> list[int]:
        if self.span:
            return [self.span[1] - self.span[0]]
        return [entry.size or 0 for entry in self.entries]

    @property
    def weight(self) -> int:
        return sum(self.sizes) + _FILE_WEIGHT * len(self.entries)


class Payload(NamedTuple):
    """The bytes of a small file or of a range, as they travel."""

    data: Bytes
    modified: float  # as a Unix time; 0 if unknown


def is_exchanged(entry: Entry) -> bool:
    return entry.problem is None and entry.size is not None


def weight_of(entries: Iterable[Entry]) -> int:
    return Piece(list(filter(is_exchanged, entries))).weight


def piece_size(total_weight: int, nodes: int) -> int:
    return min(RANGE_SIZE, max(SMALLEST_RANGE, total_weight // (nodes * _PIECES_PER_NODE)))


def cut(entries: Iterable[Entry], most: int) -> Iterator[Piece]:
    """No piece has more than `most` bytes. Neighbours stay together, and so do runs in a pack."""
    small: list[Entry] = []
    weight = 0
    for entry in filter(is_exchanged, entries):
        size = entry.size or 0
        if size > most:
            count = -(-size // most)
            for number in range(count):
                yield Piece([entry], (size * number // count, size * (number + 1) // count))
            continue
        if small and weight + size + _FILE_WEIGHT > most:
            yield Piece(small)
            small, weight = [], 0
        small.append(entry)
        weight += size + _FILE_WEIGHT
    if small:
        yield Piece(small)


def pack_files(contents: Iterable[Payload | None]) -> list[Bytes]:
    """The answer to a request for some files of a piece. None is a file that cannot be sent."""
    parts: list[Bytes] = []
    for content in contents:
        data, modified = content or Payload(b"", 0)
        parts += [_FILE_HEADER.pack(content is not None, zlib_ng.crc32(data), modified), data]
    return parts


def unpack_files(answer: memoryview, sizes: Iterable[int]) -> Iterator[Payload | None]:
    """Each file of an answer, or None for one that was not sent or was damaged on its way."""
    for size in sizes:
        if len(answer) < _FILE_HEADER.size:
            return
        is_sent, crc32, modified = _FILE_HEADER.unpack_from(answer)
        end = _FILE_HEADER.size + (size if is_sent else 0)
        data, answer = answer[_FILE_HEADER.size : end], answer[end:]
        is_sound = is_sent and len(data) == size and zlib_ng.crc32(data) == crc32
        yield Payload(data, modified) if is_sound else None


class Pieces:
    """All the pieces, in a temporary table. Nodes with the same `digest` number them alike."""

    def __init__(self) -> None:
        self.weights = array("q")
        self.digest = b""
        self._table = ScratchTable(2)

    def fill(self, pieces: Iterable[Piece]) -> None:
        digest = hashlib.sha256()
        for number, piece in enumerate(pieces):
            pins = [(e.path, e.size, e.etag, e.md5) for e in piece.entries]
            digest.update(ascii((pins, piece.span)).encode())
            record = marshal.dumps((list(map(tuple, piece.entries)), piece.span))
            self._table.add([(number, record)])
            self.weights.append(piece.weight)
        self._table.index()
        self.digest = digest.digest()

    def __len__(self) -> int:
        return len(self.weights)

    def __getitem__(self, number: int) -> Piece:
        ((_, record),) = self._table.with_keys([number])
        rows, span = marshal.loads(record)
        return Piece(list(map(Entry._make, rows)), span)

    def close(self) -> None:
        self._table.close()

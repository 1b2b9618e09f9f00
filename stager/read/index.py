"""The selection in a few flat buffers, so that millions of files cost no Python objects.

A file's *position* is its place in the selection, and its *rank* is its place in name order.
Its *slot* is its place in the order in which the packs hold their files.
A folder is the run of ranks whose paths share its prefix.
"""

import mmap
import struct
from array import array
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from typing import BinaryIO, NamedTuple, Self

from stager.formats import refuse_newer
from stager.manifests.entry import Entry, name_bytes
from stager.store.base import Properties

_FORMAT, _VERSION = b"stagerix", 3
_HEADER = struct.Struct("=8s12Q")
_ITEM_TYPES = "BQBQqdIIIII"
UNKNOWN = -1


class Columns(NamedTuple):
    names: memoryview  # paths, end to end
    name_starts: memoryview
    pins: memoryview  # ETag, MD5, version id, blob and any offset and CRC-32, with NULs between
    pin_starts: memoryview
    sizes: memoryview
    times: memoryview  # 0 where unknown; empty unless the files were listed
    rows: memoryview
    positions: memoryview  # by rank
    ranks: memoryview  # by position
    stored_positions: memoryview  # by slot; empty if no file is packed
    slots: memoryview  # by position


class Index:
    def __init__(self, columns: Columns) -> None:
        self._columns = columns
        self.positions: Sequence[int] = columns.positions
        self.ranks: Sequence[int] = columns.ranks
        self.stored_positions: Sequence[int] = columns.stored_positions or range(len(self))
        self.slots: Sequence[int] = columns.slots or range(len(self))
        self.has_packs = bool(columns.slots)
        # Neighbours in packs share a request, and other files are stored by name.
        self.as_stored = self.stored_positions if self.has_packs else self.positions
        # What storage has said about names that came without a size. Private to this process.
        self._learned = bytearray()
        self._learned_at = array("q")

    def __len__(self) -> int:
        return len(self.ranks)

    def __getitem__(self, position: int) -> Entry:
        if not 0 <= position < len(self):
            raise IndexError(position)
        columns = self._columns
        etag, md5, version_id, blob, *packed = str(self._pins(position), "utf-8").split("\0")
        size = columns.sizes[position]
        if size == UNKNOWN and (learned := self._recall(position)):
            size, (etag, md5, version_id) = int(learned[0]), learned[1:4]
        return Entry(
            self.path(position),
            None if size == UNKNOWN else size,
            etag or None,
            md5 or None,
            version_id or None,
            blob or None,
            columns.rows[position] or None,
            offset=int(packed[0]) if packed else None,
            crc32=int(packed[1]) if packed and packed[1] else None,
        )

    def _pins(self, position: int) -> memoryview:
        starts = self._columns.pin_starts
        return self._columns.pins[starts[position] : starts[position + 1]]

    def modified(self, position: int) -> float | None:
        """The blob's own time, if storage has told it. A manifest holds no times."""
        columns = self._columns
        if columns.sizes[position] == UNKNOWN:
            return (float(learned[4]) or None) if (learned := self._recall(position)) else None
        return (columns.times[position] or None) if columns.times else None

    def path(self, position: int) -> str:
        starts = self._columns.name_starts
        return str(self._columns.names[starts[position] : starts[position + 1]], "utf-8")

    def size(self, position: int) -> int | None:
        size = self._columns.sizes[position]
        if size != UNKNOWN:
            return size
        return int(learned[0]) if (learned := self._recall(position)) else None

    def total_bytes(self) -> int | None:
        """None while any size is unknown."""
        if UNKNOWN not in self._columns.sizes:
            return sum(self._columns.sizes)
        total = 0
        for position in range(len(self)):
            if (size := self.size(position)) is None:
                return None
            total += size
        return total

    def learn(self, position: int, properties: Properties) -> None:
        """Pin a file that came without a size. The first version seen stays."""
        if self.size(position) is None:
            self._learned_at = self._learned_at or array("q", [UNKNOWN]) * len(self)
            self._learned_at[position] = len(self._learned)
            size, etag, md5, version_id, modified = properties[:5]
            fields = str(size), etag, md5 or "", version_id or "", str(modified or 0)
            self._learned += "\0".join(fields).encode() + b"\n"

    def _recall(self, position: int) -> list[str] | None:
        if not self._learned_at or (start := self._learned_at[position]) == UNKNOWN:
            return None
        return self._learned[start : self._learned.index(b"\n", start)].decode().split("\0")

    def name_at(self, rank: int) -> bytes:
        starts, position = self._columns.name_starts, self.positions[rank]
        return self._columns.names[starts[position] : starts[position + 1]].tobytes()

    def seek(self, name: bytes, start: int = 0) -> int:
        """The first rank from `start` whose path is not before `name`."""
        return bisect_left(range(len(self)), name, start, key=self.name_at)

    def find(self, path: str) -> int | None:
        """The position of a file."""
        name = name_bytes(path)
        rank = self.seek(name)
        return self.positions[rank] if rank < len(self) and self.name_at(rank) == name else None

    def first_under(self, prefix: bytes, start: int = 0) -> int | None:
        """The first rank whose path starts with `prefix`."""
        rank = self.seek(prefix, start)
        return rank if rank < len(self) and self.name_at(rank).startswith(prefix) else None

    def children(self, prefix: bytes, start: int) -> Iterator[tuple[bytes, bool, int, int]]:
        """From rank `start` on: each child's name, whether it is a folder, and its run of ranks."""
        count = len(self)
        while start < count and (path := self.name_at(start)).startswith(prefix):
            name, slash, _ = path[len(prefix) :].partition(b"/")
            end = self.seek(prefix + name + b"0", start) if slash else start + 1  # "0" follows "/"
            yield name, bool(slash), start, end
            start = end

    def is_folder(self, path: str) -> bool:
        return not path or self.first_under(name_bytes(path) + b"/") is not None

    def list_folder(self, path: str) -> Iterator[tuple[str, int | None]]:
        """Each child's name, and its position if it is a file. The top folder is ""."""
        prefix = name_bytes(path) + b"/" if path else b""
        for name, is_folder, rank, _ in self.children(prefix, self.seek(prefix)):
            yield name.decode(), None if is_folder else self.positions[rank]

    def save(self, file: BinaryIO) -> None:
        """For `load` on this machine. Sizes learned since it was built are left out."""
        file.write(_HEADER.pack(_FORMAT, _VERSION, *(column.nbytes for column in self._columns)))
        for column in self._columns:
            file.write(column)
            file.write(bytes(-column.nbytes % 8))
        file.flush()

    @classmethod
    def load(cls, file: BinaryIO) -> Self:
        """Map a saved index. The file may be closed and deleted afterwards."""
        whole = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        _, version, *lengths = _HEADER.unpack_from(whole)
        refuse_newer("The index", version, _VERSION)
        columns, start = [], _HEADER.size
        for length, item_type in zip(lengths, _ITEM_TYPES, strict=True):
            columns.append(whole[start : start + length].cast(item_type))  # type: ignore[call-overload]
            start += length + -length % 8
        return cls(Columns(*columns))

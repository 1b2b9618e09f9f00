"""The selection in a few flat buffers, so that millions of files cost no Python objects.

A file's *position* is its place in the selection, and its *rank* is its place in name order.
Its *slot* is its place in the order in which the packs hold their files.
A folder is the run of ranks whose paths share its prefix.
"""

import mmap
import struct
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from typing import BinaryIO, NamedTuple, Self

from stager.formats import refuse_newer
from stager.selection.entry import Entry, name_bytes
from stager.storage.body import Properties

_FORMAT, _VERSION = b"stagerix", 4
_HEADER = struct.Struct("=8s13Q")
_ITEM_TYPES = "BQBQqqdIIIII"
UNKNOWN = -1
_MOST_LANDMARKS = 1 << 16
_LEARNED_BYTES = 256  # for each file: thrice what Azure's versions take
_MAP_NORESERVE = 0x4000


class Columns(NamedTuple):
    names: memoryview  # paths, each with a NUL after it
    name_starts: memoryview
    pins: memoryview  # ETag, MD5, version id, blob, offset and CRC-32, each with a NUL after it
    pin_starts: memoryview
    sizes: memoryview
    total: memoryview  # one number: the sum of the sizes, if all are known
    times: memoryview  # 0 where unknown; empty unless the files were listed
    rows: memoryview
    positions: memoryview  # by rank
    ranks: memoryview  # by position
    stored_positions: memoryview  # by slot; empty if no file is packed
    slots: memoryview  # by position


class _Learned:
    """What storage has said about names that came without a size.

    Forked processes share it, so that all serve one version of each file. Only one may add to it.
    """

    def __init__(self, files: int) -> None:
        flags = mmap.MAP_SHARED | _MAP_NORESERVE  # only the pages that are used take memory
        self._text = mmap.mmap(-1, files * _LEARNED_BYTES + mmap.PAGESIZE, flags)
        self._starts = memoryview(mmap.mmap(-1, 8 * (files + 1), flags)).cast("Q")
        self._starts[-1] = 1  # where the next one goes; a start of 0 means none

    def add(self, position: int, fields: Sequence[str]) -> None:
        """In an order that leaves nothing half written if the process is killed."""
        line, start = "\0".join(fields).encode() + b"\n", self._starts[-1]
        self._text[start : start + len(line)] = line
        self._starts[-1] = start + len(line)
        self._starts[position] = start

    def get(self, position: int) -> list[str] | None:
        if not (start := self._starts[position]):
            return None
        return self._text[start : self._text.find(b"\n", start)].decode().split("\0")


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
        self._landmarks: list[bytes] = []
        self._step = len(self) // _MOST_LANDMARKS + 1
        if columns.total[0] == UNKNOWN:
            self._learned = _Learned(len(self))

    def __len__(self) -> int:
        return len(self.ranks)

    def __getitem__(self, position: int) -> Entry:
        if position < 0:
            raise IndexError(position)
        names, name_starts, pins, pin_starts, sizes, _, _, rows = self._columns[:8]
        size, following = sizes[position], position + 1
        text = str(pins[pin_starts[position] : pin_starts[following]], "utf-8")
        etag, md5, version_id, blob, offset, crc32, _ = text.split("\0")
        if size == UNKNOWN and (learned := self._learned.get(position)):
            size, (etag, md5, version_id) = int(learned[0]), learned[1:4]
        return Entry(
            str(names[name_starts[position] : name_starts[following] - 1], "utf-8"),
            None if size == UNKNOWN else size,
            etag or None,
            md5 or None,
            version_id or None,
            blob or None,
            rows[position] or None,
            None,
            int(offset) if offset else None,
            int(crc32) if crc32 else None,
        )

    def modified(self, position: int) -> float | None:
        """The blob's own time, if storage has told it. A manifest holds no times."""
        columns = self._columns
        if columns.sizes[position] == UNKNOWN:
            return (float(learned[4]) or None) if (learned := self._learned.get(position)) else None
        return (columns.times[position] or None) if columns.times else None

    def path(self, position: int) -> str:
        starts = self._columns.name_starts
        return str(self._columns.names[starts[position] : starts[position + 1] - 1], "utf-8")

    def size(self, position: int) -> int | None:
        size = self._columns.sizes[position]
        if size != UNKNOWN:
            return size
        return int(learned[0]) if (learned := self._learned.get(position)) else None

    def total_bytes(self) -> int | None:
        """None while any size is unknown."""
        total: int = self._columns.total[0]
        if total != UNKNOWN:
            return total
        total = 0
        for position in range(len(self)):
            if (size := self.size(position)) is None:
                return None
            total += size
        return total

    def learn(self, position: int, properties: Properties) -> None:
        """Pin a file that came without a size. The first version seen stays."""
        if self.size(position) is None:
            size, etag, md5, version_id, modified = properties[:5]
            fields = str(size), etag, md5 or "", version_id or "", str(modified or 0)
            self._learned.add(position, fields)

    def name_at(self, rank: int) -> bytes:
        starts, position = self._columns.name_starts, self.positions[rank]
        return self._columns.names[starts[position] : starts[position + 1] - 1].tobytes()

    def seek(self, name: bytes, start: int = 0) -> int:
        """The first rank from `start` whose path is not before `name`."""
        step, count = self._step, len(self.ranks)
        if not self._landmarks:  # names at even steps, which are searched without any Python code
            self._landmarks = list(map(self.name_at, range(0, count, step)))
        end = bisect_left(self._landmarks, name) * step
        start, end = max(start, end - step + 1), min(end, count)
        if start >= end:
            return start
        return bisect_left(range(count), name, start, end, key=self.name_at)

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

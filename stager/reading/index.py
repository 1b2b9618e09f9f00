"""The selection in a few flat buffers, so that millions of files cost no Python objects.

A file's *position* is its place in the selection, and its *rank* is its place in name order.
Its *slot* is its place in the order in which the packs hold their files.
A folder is the run of ranks whose paths share its prefix.
"""

import mmap
import struct
from array import array
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import aclosing
from itertools import accumulate, compress, count, filterfalse, islice, pairwise, starmap
from operator import contains, le
from typing import Any, BinaryIO, NamedTuple, Self

from stager.formats import refuse_newer
from stager.progress import log
from stager.selection.entry import Entry, name_bytes
from stager.selection.manifest_format import MAX_FILE_SIZE
from stager.sources.failures import unusable
from stager.sources.listing import Batches
from stager.storage.body import Properties
from stager.threads import in_thread

_FORMAT, _VERSION = b"stagerix", 5
_HEADER = struct.Struct("=8s11Q")  # then the length of each column
_ITEM_TYPES = "BQqdIIIIIq"
_UNKNOWN = -1
_MAP_NORESERVE = 0x4000


class _Columns(NamedTuple):
    records: memoryview  # path, ETag, MD5, version id, blob, offset and CRC-32, with NULs between
    starts: memoryview  # of the records, which may lack their last fields
    sizes: memoryview
    times: memoryview  # 0 where unknown; empty unless the files were listed
    rows: memoryview
    # These four are empty where the order is that of the positions.
    positions: memoryview  # by rank
    ranks: memoryview
    stored_positions: memoryview  # by slot
    slots: memoryview
    totals: memoryview  # the sum of the sizes, if all are known, and the number of packs


class _Learned:
    """What storage has said about names that came without a size.

    Forked processes share it, so that all serve one version of each file. Only one may add to it.
    """

    def __init__(self, files: int) -> None:
        flags = mmap.MAP_SHARED | _MAP_NORESERVE  # only the pages that are used take memory
        self._text = mmap.mmap(-1, files * 256 + mmap.PAGESIZE, flags)  # thrice what Azure's take
        self._starts = memoryview(mmap.mmap(-1, 8 * (files + 1), flags)).cast("Q")
        self._starts[-1] = 1  # where the next one goes; a start of 0 means none

    def add(self, position: int, fields: Sequence[str]) -> None:
        """Writes in an order that leaves nothing half done if the process is killed."""
        line, start = "\0".join(fields).encode() + b"\n", self._starts[-1]
        self._text[start : start + len(line)] = line
        self._starts[-1] = start + len(line)
        self._starts[position] = start

    def get(self, position: int) -> list[str] | None:
        if not (start := self._starts[position]):
            return None
        return self._text[start : self._text.find(b"\n", start)].decode().split("\0")


class Index:
    def __init__(self, columns: _Columns) -> None:
        self._columns = columns
        self._records, self._starts, self._sizes, self._times, self._rows = columns[:5]
        unchanged = range(len(self))
        self.positions: Sequence[int] = columns.positions or unchanged
        self.ranks: Sequence[int] = columns.ranks or unchanged
        self.stored_positions: Sequence[int] = columns.stored_positions or unchanged
        self.slots: Sequence[int] = columns.slots or unchanged
        self._total: int = columns.totals[0]
        self.has_packs = bool(columns.totals[1])
        # Neighbours in packs share a request, and other files are stored by name.
        self.as_stored = self.stored_positions if self.has_packs else self.positions
        self._landmarks: list[bytes] = []  # names at even steps, searched without any Python code
        self._step = len(self) // 65_536 + 1
        if self._total == _UNKNOWN:
            self._learned = _Learned(len(self))

    def __len__(self) -> int:
        return len(self._sizes)

    def __getitem__(self, position: int) -> Entry:
        if position < 0:
            raise IndexError(position)
        size, starts = self._sizes[position], self._starts
        record = str(self._records[starts[position] : starts[position + 1]], "utf-8")
        path, etag, md5, version_id, blob, offset, crc32 = f"{record}\0\0\0\0\0\0".split("\0")[:7]
        if size == _UNKNOWN and (learned := self._learned.get(position)):
            size, (etag, md5, version_id) = int(learned[0]), learned[1:4]
        fields = (
            path,
            None if size == _UNKNOWN else size,
            etag or None,
            md5 or None,
            version_id or None,
            blob or None,
            self._rows[position] or None,
            None,
            int(offset) if offset else None,
            int(crc32) if crc32 else None,
        )
        return tuple.__new__(Entry, fields)  # Entry() itself is Python code

    def path(self, position: int) -> str:
        return self.name_at(self.ranks[position]).decode()

    def size(self, position: int) -> int | None:
        if (size := self._sizes[position]) != _UNKNOWN:
            return size
        return int(learned[0]) if (learned := self._learned.get(position)) else None

    def modified(self, position: int) -> float | None:
        """The blob's own time, if storage has told it. A manifest holds no times."""
        if self._sizes[position] == _UNKNOWN:
            return (float(learned[4]) or None) if (learned := self._learned.get(position)) else None
        return (self._times[position] or None) if self._times else None

    def learn(self, position: int, properties: Properties) -> None:
        """Pin a file that came without a size. The first version seen stays."""
        if self.size(position) is None:
            size, etag, md5, version_id, modified = properties[:5]
            fields = str(size), etag, md5 or "", version_id or "", str(modified or 0)
            self._learned.add(position, fields)

    def total_bytes(self) -> int | None:
        """None if any name came without a size."""
        return None if self._total == _UNKNOWN else self._total

    def name_at(self, rank: int) -> bytes:
        starts, position = self._starts, self.positions[rank]
        return self._records[starts[position] : starts[position + 1]].tobytes().partition(b"\0")[0]

    def seek(self, name: bytes, start: int = 0) -> int:
        """The first rank from `start` whose path is not before `name`."""
        step, files = self._step, len(self._sizes)
        if not self._landmarks:
            self._landmarks = list(map(self.name_at, range(0, files, step)))
        end = bisect_left(self._landmarks, name) * step
        start, end = max(start, end - step + 1), min(end, files)
        if start >= end:
            return start
        return bisect_left(range(files), name, start, end, key=self.name_at)

    def find(self, path: str) -> int | None:
        """The position of a file."""
        rank = self.seek(name := name_bytes(path))
        return self.positions[rank] if rank < len(self) and self.name_at(rank) == name else None

    def first_under(self, prefix: bytes, start: int = 0) -> int | None:
        """The first rank whose path starts with `prefix`."""
        rank = self.seek(prefix, start)
        return rank if rank < len(self) and self.name_at(rank).startswith(prefix) else None

    def children(self, prefix: bytes, start: int) -> Iterator[tuple[bytes, bool, int, int]]:
        """From rank `start` on: each child's name, whether it is a folder, and its run of ranks."""
        while start < len(self._sizes) and (path := self.name_at(start)).startswith(prefix):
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
        """For `load`. Sizes learned since it was built are left out."""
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
        return cls(_Columns(*columns))


# Building works on whole columns, since a Python step for each of millions of files takes long.


class Part:
    """Some files in a row, made ready for `join`. Another process may have done that."""

    def __init__(
        self,
        columns: Sequence[Sequence[Any]],
        rows: Iterable[int | None] = (),
        times: Iterable[float] = (),
    ) -> None:
        """`columns` are a manifest's, with or without the two that packed files add."""
        paths, sizes, *pins = columns[:6]
        self.first, self.last = paths[0], paths[-1]
        self.is_sorted = all(map(le, paths, paths[1:]))
        self.prefixes = _prefixes(paths) if self.is_sorted else array("I")
        self.total = _UNKNOWN if None in sizes else sum(sizes)
        if self.total == _UNKNOWN:
            sizes = [_UNKNOWN if size is None else size for size in sizes]
        self.sizes, self.times = array("q", sizes), array("d", times)
        self.rows = array("I", [row or 0 for row in rows] or bytes(4 * len(paths)))
        self.packs: list[str | None] = []  # each once; None stands for the files that are in none
        self.pack_numbers, self.offsets = array("I"), array("Q")
        if columns[6:] and (offsets := columns[6]).count(None) < len(paths):
            packs = [
                None if at is None else blob for blob, at in zip(pins[3], offsets, strict=True)
            ]
            numbers = dict(zip(dict.fromkeys(packs), count()))
            self.packs, self.pack_numbers = (
                list(numbers),
                array("I", map(numbers.__getitem__, packs)),
            )
            self.offsets.fromlist([offset or 0 for offset in offsets])
            pins += [["" if n is None else str(n) for n in column] for column in columns[6:]]
        while pins and not any(pins[-1]):
            pins.pop()
        fields = (column if all(column) else [text or "" for text in column] for column in pins)
        records = list(map("\0".join, zip(paths, *fields, strict=True)))
        self.records = (text := "".join(records)).encode()
        self.lengths = array("I", map(len, records if text.isascii() else map(str.encode, records)))

    @classmethod
    def of(cls, entries: Sequence[Entry], times: Iterable[float] = ()) -> Self:
        *columns, rows, _, offsets, crc32s = zip(*entries, strict=True)
        return cls([*columns, offsets, crc32s], rows, times)


def _prefixes(names: Sequence[Any]) -> "array[int]":
    """The places of sorted names that the next one contains. Only they can also be folders."""
    return array("I", compress(count(), map(contains, names[1:], names)))


def _join(parts: Iterable[Part]) -> tuple[Index, Sequence[int]]:
    """Also gives the ranks of the names that may also be folders."""
    records, lengths, prefixes = bytearray(), array("I"), array("I")
    sizes, times, rows = array("q"), array("d"), array("I")
    pack_numbers, offsets, positions, stored = array("I"), array("Q"), array("I"), array("I")
    packs: dict[str | None, int] = {None: 0}
    last, is_sorted, totals = "", True, []
    for part in parts:
        if sizes and part.first.startswith(last):
            prefixes.append(len(sizes) - 1)
        prefixes.extend(len(sizes) + place for place in part.prefixes)
        is_sorted, last = is_sorted and part.is_sorted and last <= part.first, part.last
        numbers = [packs.setdefault(pack, len(packs)) for pack in part.packs]
        pack_numbers += array("I", map(numbers.__getitem__, part.pack_numbers))
        offsets += part.offsets
        if not numbers:
            pack_numbers.frombytes(bytes(4 * len(part.sizes)))
            offsets.frombytes(bytes(8 * len(part.sizes)))
        records += part.records
        lengths += part.lengths
        sizes += part.sizes
        times += part.times
        rows += part.rows
        totals.append(part.total)
    starts = array("Q", accumulate(lengths, initial=0))
    if not is_sorted:
        names = [bytes(records[start:end].partition(b"\0")[0]) for start, end in pairwise(starts)]
        positions.fromlist(sorted(range(len(sizes)), key=names.__getitem__))
        prefixes = _prefixes(list(map(names.__getitem__, positions)))
    if len(packs) > 1 and not all(starmap(le, pairwise(zip(pack_numbers, offsets, strict=True)))):
        by_offset = sorted(range(len(sizes)), key=offsets.__getitem__)
        stored.fromlist(sorted(by_offset, key=pack_numbers.__getitem__))
    total = _UNKNOWN if _UNKNOWN in totals else min(sum(totals), MAX_FILE_SIZE)
    orders = positions, _inverse(positions), stored, _inverse(stored)
    columns = records, starts, sizes, times, rows, *orders, array("q", [total, len(packs) - 1])
    return Index(_Columns._make(memoryview(column) for column in columns)), prefixes


def _inverse(order: "array[int]") -> "array[int]":
    places = array("I", order)
    for place, position in enumerate(order):
        places[position] = place
    return places


def warn_left_out(entry: Entry) -> None:
    log.warning("Left out %r%s: %s", entry.path[:200], unusable(entry).where, entry.problem)


def join(
    parts: Iterable[Part], left_out: Callable[[Entry], None] = warn_left_out, by_name: bool = False
) -> Index:
    """Leaves out a file such as `a` where there is also an `a/b`."""
    index, prefixes = _join(parts)
    shadowed = {
        index.positions[rank]
        for rank in prefixes
        if index.first_under(index.name_at(rank) + b"/", rank) is not None
    }
    for position in sorted(shadowed):
        left_out(index[position]._replace(problem="a folder has the same name"))
    order = index.positions if by_name else range(len(index))
    if isinstance(order, range) and not shadowed:
        return index

    def renumbered(kept: Iterator[int]) -> Iterator[Part]:
        while some := list(islice(kept, 5000)):
            times = map(index._times.__getitem__, some) if index._times else ()
            yield Part.of([index[position] for position in some], times)

    return _join(renumbered(filterfalse(shadowed.__contains__, order)))[0]


async def build_index(
    entries: Batches,
    left_out: Callable[[Entry], None] = warn_left_out,
    modified: Callable[[str], float | None] | None = None,
) -> Index:
    """`left_out` is given each entry that cannot be a file in a folder, with its `problem`.

    `modified` is for a listing, and gives the time of a name that has just arrived. A listing
    arrives in no fixed order, so its positions follow the names: the same on every node.
    """
    parts: deque[Part] = deque()
    async with aclosing(entries) as batches:
        async for batch in batches:
            for entry in batch:
                if entry.problem is not None:
                    left_out(entry)
            if usable := [entry for entry in batch if entry.problem is None]:
                times = [modified(entry.path) or 0 for entry in usable] if modified else ()
                parts.append(Part.of(usable, times))
    used_up = (parts.popleft() for _ in range(len(parts)))  # or memory would hold all twice
    return await in_thread(join, used_up, left_out, modified is not None)

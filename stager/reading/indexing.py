"""Building the index of a stream of entries."""

from array import array
from collections.abc import Callable, Iterable, Sequence
from contextlib import aclosing
from itertools import accumulate, compress, count, filterfalse, islice, repeat
from operator import add, le
from typing import Any

from stager.progress import log
from stager.reading.index import UNKNOWN, Columns, Index
from stager.selection.entry import Entry
from stager.selection.manifest_format import MAX_FILE_SIZE
from stager.sources.failures import unusable
from stager.sources.listing import Batches
from stager.threads import in_thread

_BATCH = 5_000


def warn_left_out(entry: Entry) -> None:
    log.warning("Left out %r%s: %s", entry.path[:200], unusable(entry).where, entry.problem)


async def build_index(
    entries: Batches,
    left_out: Callable[[Entry], None] = warn_left_out,
    *,
    by_name: bool = False,
    modified: Callable[[str], float | None] | None = None,
) -> Index:
    """Positions follow the stream or, with `by_name`, the names: the same on every node.

    `left_out` is given each entry that cannot be a file in a folder, with its `problem`.
    `modified` gives the time of a name that has just arrived.
    """
    builder = Builder()
    async with aclosing(entries) as batches:
        async for batch in batches:
            usable = [entry for entry in batch if entry.problem is None]
            if len(usable) < len(batch):
                for entry in batch:
                    if entry.problem is not None:
                        left_out(entry)
            builder.add(usable)
            if modified:
                builder.times.fromlist([modified(entry.path) or 0 for entry in usable])
    return await finish_index(builder, left_out, by_name=by_name)


async def finish_index(
    builder: "Builder", left_out: Callable[[Entry], None], *, by_name: bool = False
) -> Index:
    index = await in_thread(builder.finish)
    shadowed = await in_thread(_shadowed, index, builder.suspects)
    for position in sorted(shadowed):
        left_out(index[position]._replace(problem="a folder has the same name"))
    renumber = by_name and not builder.in_name_order
    if shadowed or renumber:
        order = index.positions if renumber else range(len(index))
        kept = array("I", filterfalse(shadowed.__contains__, order))
        times = map(builder.times.__getitem__, kept) if builder.times else ()
        return await in_thread(index_of, map(index.__getitem__, kept), times)
    return index


def index_of(entries: Iterable[Entry], times: Iterable[float] = ()) -> Index:
    """The index of entries whose paths are valid and do not clash."""
    builder, rest = Builder(), iter(entries)
    builder.times.extend(times)
    while batch := list(islice(rest, _BATCH)):
        builder.add(batch)
    return builder.finish()


def _shadowed(index: Index, suspects: Iterable[int]) -> set[int]:
    """Positions of files such as `a`, where there is also an `a/b`."""
    return {
        index.positions[rank]
        for rank in suspects
        if index.first_under(index.name_at(rank) + b"/", rank) is not None
    }


class Builder:
    """It works on whole columns, since a Python step for each of millions of files takes long."""

    def __init__(self) -> None:
        self.in_name_order = True
        self.suspects = array("I")  # the ranks of names with which the next one begins
        self.times = array("d")
        self._first = self._last = ""
        self._names, self._name_lengths = bytearray(), array("I")
        self._pins, self._pin_lengths = bytearray(), array("I")
        self._sizes, self._rows = array("q"), array("I")
        self._total = 0
        self._packs: dict[str | None, int] = {None: 0}
        self._pack_numbers, self._offsets = array("I"), array("Q")

    def add(self, batch: list[Entry]) -> None:
        if batch:
            paths, sizes, *pins, rows, _, offsets, crc32s = zip(*batch, strict=True)
            self.add_columns(paths, sizes, pins, [offsets, crc32s], rows)

    def add_columns(
        self,
        paths: Sequence[str],
        sizes: Sequence[Any],
        pins: Sequence[Sequence[str | None]],
        places: Sequence[Sequence[int | None]],
        rows: Sequence[int | None] = (),
    ) -> None:
        """`pins` are ETags, MD5s, version ids and blobs. `places`, if any, offsets and CRCs."""
        self._join(paths[0], paths[-1])
        self.in_name_order = self.in_name_order and all(map(le, paths, paths[1:]))
        if self.in_name_order:
            begins_next = map(str.startswith, paths[1:], paths)
            self.suspects.extend(compress(count(len(self._sizes)), begins_next))
        if None in sizes:
            sizes, self._total = [UNKNOWN if size is None else size for size in sizes], UNKNOWN
        elif self._total != UNKNOWN:
            self._total = min(self._total + sum(sizes), MAX_FILE_SIZE)
        self._sizes += array("q", sizes)
        zeros = array("I", [0]) * len(paths)
        self._rows += array("I", [row or 0 for row in rows]) if any(rows) else zeros
        if places and places[0].count(None) < len(paths):
            numbers = [["" if n is None else str(n) for n in column] for column in places]
            self._add_places(pins[-1], places[0])
        else:
            numbers = [[], []]
            self._pack_numbers += zeros
            self._offsets += array("Q", [0]) * len(paths)
        _append(self._names, self._name_lengths, paths)
        fields = (_without_none(column, len(paths)) for column in (*pins, *numbers))
        _append(self._pins, self._pin_lengths, list(map("\0".join, zip(*fields, strict=True))))

    def extend(self, other: "Builder") -> None:
        """Add what another has gathered."""
        self._join(other._first, other._last)
        self.in_name_order &= other.in_name_order
        self.suspects.extend(rank + len(self._sizes) for rank in other.suspects)
        self._total = (
            UNKNOWN
            if UNKNOWN in (self._total, other._total)
            else min(self._total + other._total, MAX_FILE_SIZE)
        )
        numbers = [self._packs.setdefault(pack, len(self._packs)) for pack in other._packs]
        theirs = other._pack_numbers
        self._pack_numbers.extend(map(numbers.__getitem__, theirs) if numbers[1:] else theirs)
        self._offsets += other._offsets
        self._names += other._names
        self._name_lengths += other._name_lengths
        self._pins += other._pins
        self._pin_lengths += other._pin_lengths
        self._sizes += other._sizes
        self._rows += other._rows

    def _join(self, first: str, last: str) -> None:
        """Note how a run of names follows those before it."""
        if self._sizes and first.startswith(self._last):
            self.suspects.append(len(self._sizes) - 1)
        self.in_name_order &= self._last <= first
        self._first, self._last = self._first or first, last

    def _add_places(self, blobs: Sequence[str | None], offsets: Sequence[int | None]) -> None:
        packs = [None if at is None else blob for blob, at in zip(blobs, offsets, strict=True)]
        for pack in dict.fromkeys(packs):
            self._packs.setdefault(pack, len(self._packs))
        self._pack_numbers.extend(map(self._packs.__getitem__, packs))
        self._offsets.extend([offset or 0 for offset in offsets])

    def finish(self) -> Index:
        positions = ranks = array("I", range(len(self._sizes)))
        stored = array("I")
        if len(self._packs) > 1:
            by_offset = sorted(positions, key=self._offsets.__getitem__)
            stored.fromlist(sorted(by_offset, key=self._pack_numbers.__getitem__))
        if not self.in_name_order:
            positions = self._sort()
            ranks = _inverse(positions)
        texts = self._names, _starts(self._name_lengths), self._pins, _starts(self._pin_lengths)
        total = array("q", [self._total])
        orders = positions, ranks, stored, _inverse(stored)
        columns = *texts, self._sizes, total, self.times, self._rows, *orders
        return Index(Columns._make(memoryview(column) for column in columns))

    def _sort(self) -> "array[int]":
        names = bytes(self._names).split(b"\0")
        positions = array("I", sorted(range(len(self._sizes)), key=names.__getitem__))
        names = list(map(names.__getitem__, positions))
        begins_next = map(bytes.startswith, islice(names, 1, None), names)
        self.suspects = array("I", compress(count(), begins_next))
        return positions


def _inverse(order: "array[int]") -> "array[int]":
    places = array("I", order)
    for place, position in enumerate(order):
        places[position] = place
    return places


def _without_none(column: Sequence[Any], length: int) -> Iterable[str]:
    if all(column) and column:
        return column
    return [text or "" for text in column] if any(column) else repeat("", length)


def _append(text: bytearray, lengths: "array[int]", pieces: Sequence[str]) -> None:
    """A length leaves out the NUL after its piece."""
    joined = "\0".join(pieces)
    lengths.fromlist(list(map(len, pieces if joined.isascii() else map(str.encode, pieces))))
    text += f"{joined}\0".encode()


def _starts(lengths: "array[int]") -> "array[int]":
    return array("Q", map(add, accumulate(lengths, initial=0), count()))

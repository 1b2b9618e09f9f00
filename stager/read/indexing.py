"""Building the index of a stream of entries."""

from array import array
from collections.abc import Callable, Iterable, Iterator
from contextlib import aclosing
from itertools import accumulate, filterfalse, islice, pairwise
from operator import le

from stager.manifests.entry import Entry
from stager.progress import log
from stager.read.index import UNKNOWN, Columns, Index
from stager.sources.failures import unusable
from stager.sources.listing import Batches
from stager.threads import in_thread

_BATCH = 5_000
_TAR_BLOCK = 512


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
    builder = _Builder()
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
    index = await in_thread(builder.finish)
    shadowed = await in_thread(_shadowed, index) if builder.may_clash else set()
    for position in sorted(shadowed):
        left_out(index[position]._replace(problem="a folder has the same name"))
    renumber = by_name and not builder.in_name_order
    if shadowed or renumber:
        order = index.positions if renumber else range(len(index))
        kept = array("I", filterfalse(shadowed.__contains__, order))
        times = map(builder.times.__getitem__, kept) if modified else ()
        return await in_thread(index_of, map(index.__getitem__, kept), times)
    return index


def index_of(entries: Iterable[Entry], times: Iterable[float] = ()) -> Index:
    """The index of entries whose paths are valid and do not clash."""
    builder, rest = _Builder(), iter(entries)
    builder.times.extend(times)
    while batch := list(islice(rest, _BATCH)):
        builder.add(batch)
    return builder.finish()


def _shadowed(index: Index) -> set[int]:
    """Positions of files such as `a`, where there is also an `a/b`."""
    pairs = enumerate(pairwise(map(index.name_at, range(len(index)))))
    return {
        index.positions[rank]
        for rank, (name, following) in pairs
        if following.startswith(name) and index.first_under(name + b"/", rank) is not None
    }


class _Builder:
    def __init__(self) -> None:
        self.in_name_order = True
        self.may_clash = False  # in name order, only if a name begins with the one before it
        self.times = array("d")
        self._last = b"\0"  # before every name, and the start of none
        self._names, self._name_starts = bytearray(), array("Q", [0])
        self._pins, self._pin_starts = bytearray(), array("Q", [0])
        self._sizes, self._rows = array("q"), array("I")
        self._packs: dict[str, int] = {}
        self._places = array("Q")  # the pack's number, then the offset; 0 for a plain blob

    def add(self, batch: list[Entry]) -> None:
        if not batch:
            return
        names = [entry.path.encode() for entry in batch]
        before = [self._last, *names]
        self.in_name_order = self.in_name_order and all(map(le, before, names))
        self.may_clash = (
            self.may_clash or not self.in_name_order or any(map(bytes.startswith, names, before))
        )
        self._last = names[-1]
        _append(self._names, self._name_starts, names)
        _append(self._pins, self._pin_starts, list(map(_pins, batch)))
        self._sizes.fromlist([UNKNOWN if entry.size is None else entry.size for entry in batch])
        self._rows.fromlist([entry.row or 0 for entry in batch])
        self._places.fromlist([0 if e.offset is None else self._place(e) for e in batch])

    def _place(self, entry: Entry) -> int:
        number = self._packs.setdefault(entry.blob_name, len(self._packs) + 1)
        return number << 32 | (entry.offset or 0) // _TAR_BLOCK & 0xFFFFFFFF

    def finish(self) -> Index:
        positions = ranks = array("I", range(len(self._sizes)))
        stored = array("I", sorted(positions, key=self._places.__getitem__) if self._packs else ())
        if not self.in_name_order:
            positions = array("I", self._sorted_positions())
            ranks = _inverse(positions)
        texts = self._names, self._name_starts, self._pins, self._pin_starts
        total = array("q", [UNKNOWN if UNKNOWN in self._sizes else sum(self._sizes)])
        orders = positions, ranks, stored, _inverse(stored)
        columns = *texts, self._sizes, total, self.times, self._rows, *orders
        return Index(Columns._make(memoryview(column) for column in columns))

    def _sorted_positions(self) -> Iterator[int]:
        # A name that carries its position takes half the memory of a sort with a key.
        names = self._names
        tagged = [
            b"\0".join((names[start:end], position.to_bytes(4)))
            for position, (start, end) in enumerate(pairwise(self._name_starts))
        ]
        tagged.sort()
        return (int.from_bytes(name[-4:]) for name in tagged)


def _inverse(order: "array[int]") -> "array[int]":
    places = array("I", order)
    for place, position in enumerate(order):
        places[position] = place
    return places


def _pins(e: Entry) -> bytes:
    pins = f"{e.etag or ''}\0{e.md5 or ''}\0{e.version_id or ''}\0{e.blob or ''}"
    if e.offset is not None:
        pins += f"\0{e.offset}\0{'' if e.crc32 is None else e.crc32}"
    return pins.encode()


def _append(text: bytearray, starts: "array[int]", pieces: list[bytes]) -> None:
    starts.fromlist(list(accumulate(map(len, pieces), initial=starts.pop())))
    text += b"".join(pieces)

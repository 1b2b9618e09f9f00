"""Keeping packed neighbours together, so that one request can bring many of them.

A *run* is a stretch of files that lie side by side in a pack. Nodes with different releases must
agree on their shards, so the deal may never change.
"""

from array import array
from collections.abc import Iterator
from itertools import chain, groupby, islice, pairwise
from operator import itemgetter

from stager.selection.entry import Entry, name_bytes
from stager.selection.scratch import ScratchTable, Spool
from stager.selection.shards import Deal, Dealt, RoundRobin, stem

_FEWEST_RUNS = 32  # for each node, so that it sees many parts of a sorted dataset
_LONGEST_RUN = 1000
_NEAR = 8 << 10  # bytes between neighbours; the longest header takes less
_ALONE, _PACKED = b"0", b"1"


def storage_order(entry: Entry) -> bytes:
    """A sort key: files in blobs of their own first, and then each pack's files in order."""
    if entry.offset is None:
        return _ALONE + name_bytes(entry.path)
    return _PACKED + name_bytes(entry.blob_name) + b"\0" + entry.offset.to_bytes(8)


def is_scattered(batch: list[Entry]) -> bool:
    """Whether over a tenth of its packed entries do not follow on from the one before."""
    packed = [entry for entry in batch if entry.offset is not None]
    breaks = sum(1 for before, entry in pairwise(packed) if not _follows(before, entry))
    return breaks > len(packed) // 10


def _follows(before: Entry, entry: Entry) -> bool:
    gap = (entry.offset or 0) - (before.offset or 0) - (before.size or 0)
    return entry.blob == before.blob and 0 <= gap <= _NEAR


class RunDeal(Deal):
    """Packed files in runs, and the others one by one. It holds everything back to sort it.

    What is dealt whole, a file or a group with one stem, is a *unit*. The nodes' counts of units
    differ by one at most.
    """

    def __init__(self, nodes: int, group_by_stem: bool) -> None:
        self._nodes = nodes
        self._group_by_stem = group_by_stem
        self._count = self._units = self._units_alone = 0
        self._spool = Spool()
        self._by_place = ScratchTable(3)  # the unit's place, the entry's number, its size
        self._by_stem = ScratchTable(4)

    def feed(self, batch: list[Entry]) -> Dealt:
        rows = [
            (storage_order(entry), number, 0 if entry.problem else entry.size or 0)
            for number, entry in enumerate(batch, self._count)
        ]
        self._count += len(batch)
        self._spool.add(batch)
        if self._group_by_stem:
            stems = (name_bytes(stem(entry.path)) for entry in batch)
            self._by_stem.add((key, *row) for key, row in zip(stems, rows, strict=True))
        else:
            self._by_place.add((self._new_unit(place), n, size) for place, n, size in rows)
        return [], []

    def _new_unit(self, place: bytes) -> bytes:
        self._units += 1
        if place.startswith(_ALONE):
            self._units_alone += 1
        return place + self._units.to_bytes(8)  # equal files may share their bytes

    def _stem_units(self) -> Iterator[tuple[bytes, int, int]]:
        for _, rows in groupby(chain.from_iterable(self._by_stem.by_key()), itemgetter(0)):
            members = list(rows)
            place = self._new_unit(min(row[1] for row in members))
            yield from ((place, number, size) for _, _, number, size in members)

    def finish(self) -> Iterator[Dealt]:
        self._by_place.add(self._stem_units())
        units = groupby(chain.from_iterable(self._by_place.by_key()), itemgetter(0))
        table, node_of = RoundRobin(self._nodes), array("I", [0]) * self._count
        for length in _run_lengths(self._units, self._units_alone, self._nodes):
            runs = [
                [row for _, rows in islice(units, length) for row in rows]
                for _ in range(self._nodes)
            ]
            sizes = [sum(size for _, _, size in run) for run in runs]
            for run, node in zip(runs, table.deal_rounds(sizes), strict=True):
                for _, number, _ in run:
                    node_of[number] = node
        nodes = iter(node_of)
        for entries in self._spool.batches():
            yield entries, list(islice(nodes, len(entries)))

    def close(self) -> None:
        self._spool.close()
        self._by_place.close()
        self._by_stem.close()


def _run_lengths(units: int, alone: int, nodes: int) -> Iterator[int]:
    """For each round of the deal. A last round hands out what does not divide among the nodes."""
    single_rounds = min(-(-alone // nodes), units // nodes)
    yield from [1] * single_rounds
    share = units // nodes - single_rounds
    longest = max(1, min(_LONGEST_RUN, 100_000 // nodes))  # a round is held in memory
    rounds = min(share, max(_FEWEST_RUNS, -(-share // longest)))
    for number in range(rounds):
        yield share * (number + 1) // rounds - share * number // rounds
    yield 1

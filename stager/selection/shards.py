"""Dealing files to nodes. Every node runs the same deal and keeps its own share.

Nodes with different releases must agree, so the result of a deal may never change.
"""

import re
import zlib
from array import array
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from hashlib import blake2b
from itertools import chain, groupby, islice, pairwise
from operator import add, itemgetter
from typing import NamedTuple

from stager.errors import UsageError
from stager.progress import log
from stager.selection.entry import Entry, name_bytes
from stager.selection.globs import matcher
from stager.selection.scratch import ScratchTable, Spool

MAX_SHARDS = 100_000
MAX_GROUPS = 1 << 17  # later stems join one of these groups by hash, which bounds memory
PARTS_PER_NODE = 32  # with fewer runs or slices, a node would see too little of a sorted dataset
EVERY_NODE = -1

_LONGEST_RUN = 1000
_NEAR = 8 << 10  # bytes between neighbours in a pack; the longest header takes less
_ALONE, _PACKED = b"0", b"1"
_NUMBERED_PART = re.compile(r"([0-9]+)\.[0-9]+\.[^0-9]")
_UP_TO_EXTENSIONS = re.compile(r"(.+?)(?:\.[^0-9]|\.[^.]*\Z)", re.DOTALL)

Dealt = tuple[list[Entry], list[int]]  # entries in their order, and the node of each


class Shard(NamedTuple):
    """Share `index` of `count`, counting from 0."""

    index: int  # type: ignore[assignment]  # hides tuple.index
    count: int  # type: ignore[assignment]  # hides tuple.count

    @classmethod
    def parse(cls, text: str) -> "Shard":
        """Read `K/N`."""
        match = re.fullmatch(r"\s*([0-9]{1,18})\s*/\s*([0-9]{1,18})\s*", text)
        if not match:
            raise UsageError(f"--shard takes K/N, such as 0/4 for the first of four, not {text!r}")
        shard = cls(int(match[1]), int(match[2]))
        if not 1 <= shard.count <= MAX_SHARDS:
            raise UsageError(f"--shard {shard}: N must be from 1 to {MAX_SHARDS:,}")
        if shard.index >= shard.count:
            raise UsageError(
                f"--shard {shard}: K counts from 0, so it must be from 0 to {shard.count - 1}"
            )
        return shard

    def __str__(self) -> str:
        return f"{self.index}/{self.count}"


def stem(path: str) -> str:
    """The name up to its first dot, as in WebDataset, and without its folders.

    Numbers that tell samples apart stay in it: `cat.17.jpg`, or a scan such as `1.2.840.7.dcm`.
    """
    name = path.rpartition("/")[2]
    found = _NUMBERED_PART.match(name) or _UP_TO_EXTENSIONS.match(name)
    return found[1] if found else name


def storage_order(entry: Entry) -> bytes:
    """A sort key: files in blobs of their own first, and then each pack's files in order."""
    if entry.offset is None:
        return _ALONE + name_bytes(entry.path)
    return _PACKED + name_bytes(entry.blob_name) + b"\0" + entry.offset.to_bytes(8)


def is_scattered(batch: list[Entry]) -> bool:
    """Whether over a tenth of its packed entries do not follow on from the one before."""
    packed = [entry for entry in batch if entry.offset is not None]
    breaks = 0
    for before, entry in pairwise(packed):
        gap = (entry.offset or 0) - (before.offset or 0) - (before.size or 0)
        breaks += entry.blob != before.blob or not 0 <= gap <= _NEAR
    return breaks > len(packed) // 10


class RoundRobin:
    """Deals rounds of one item to each node, keeping the nodes' bytes level."""

    def __init__(self, nodes: int) -> None:
        from random import Random

        self._loads = [0] * nodes
        self._largest = 0
        self._draw = Random(nodes).random  # the one method whose sequence Python promises to keep
        self._rotations: list[int] = []

    def deal(self, sizes: list[int]) -> list[int]:
        """Return the node of each item. Only the last round of the last call may be short."""
        nodes = len(self._loads)
        sizes, count = sizes + [0] * (-len(sizes) % nodes), len(sizes)
        owners = [0] * len(sizes)
        for start in range(0, count, nodes):
            for node, position in enumerate(self._round(sizes[start : start + nodes])):
                owners[start + position] = node
        return owners[:count]

    def _round(self, sizes: list[int]) -> list[int]:
        """Return the position of each node's item.

        Rounds are rotated by every amount in a shuffled order. Otherwise a list whose labels
        repeat with the period of the deal would give each node a single label.
        """
        nodes = len(sizes)
        if not self._rotations:
            self._rotations = sorted(range(nodes), key=lambda _: self._draw())[::-1]
        turn = self._rotations.pop()
        positions = [*range(turn, nodes), *range(turn)]
        self._largest = max(self._largest, *sizes)
        if not self._largest:
            return positions
        loads = list(map(add, self._loads, sizes[turn:] + sizes[:turn]))
        lightest = min(loads)
        if max(loads) - lightest > max(self._largest, lightest // 100):
            # Largest to lightest never widens the gap past the largest item. It is only the
            # fallback because it can lock onto a list whose sizes follow its labels.
            by_load = sorted(range(nodes), key=self._loads.__getitem__)
            by_size = sorted(positions, key=sizes.__getitem__, reverse=True)
            for node, position in zip(by_load, by_size, strict=True):
                positions[node] = position
                loads[node] = self._loads[node] + sizes[position]
        self._loads = loads
        return positions


class Deal:
    """Gives each entry a node. Feed it every batch, drain `finish`, then `close`.

    Entries go out in rounds, one to each node, which also level bytes if all are `sized`. Groups
    of one stem, and the neighbours of a `packed` source, go out together at the end. While
    `by_name` is true, a hash of the name decides instead, so a file that comes or goes moves no
    other. `owners` gives each entry's node where a manifest's index has already decided it.
    """

    def __init__(
        self,
        nodes: int,
        *,
        group_by_stem: bool = False,
        everywhere: Sequence[str] = (),
        sized: bool = False,
        packed: bool = False,
        by_name: Callable[[], bool] = lambda: False,
        owners: Iterator[int] | None = None,
    ) -> None:
        self.nodes = nodes
        self._key = stem if group_by_stem else str
        self._sized, self._by_name, self._owners = sized, by_name, owners
        self._rounds = RoundRobin(nodes)
        self._waiting: list[Entry] = []  # an incomplete round
        self._groups = _Runs(group_by_stem) if packed else _Stems(sized) if group_by_stem else None
        self._held, self._common = Spool(), Spool()
        self._is_common = matcher(everywhere) if everywhere else None
        self._unmatched = {glob: matcher([glob]) for glob in everywhere}

    def feed(self, batch: list[Entry]) -> Dealt:
        if is_common := self._is_common:
            common = [entry for entry in batch if is_common(entry.path)]
            self._common.add(common)
            for glob, matches in list(self._unmatched.items()):
                if any(matches(entry.path) for entry in common):
                    del self._unmatched[glob]
            batch = [entry for entry in batch if not is_common(entry.path)] if common else batch
        if self._owners:
            return batch, list(islice(self._owners, len(batch)))
        if self._by_name():
            return self._hashed(batch)
        if self._groups:
            self._held.add(batch, self._groups.add(batch))
            return [], []
        entries = self._waiting
        entries += batch
        if not (whole := len(entries) - len(entries) % self.nodes):
            return [], []
        self._waiting = entries[whole:]
        return self._in_rounds(entries[:whole])

    def finish(self) -> Iterator[Dealt]:
        """Yield whatever was held back."""
        yield (self._hashed if self._by_name() else self._in_rounds)(self._waiting)
        node_of = self._groups.deal(self.nodes) if self._groups else ()
        for batch, groups in self._held.numbered():
            yield self._hashed(batch) if self._by_name() else (batch, [node_of[n] for n in groups])
        for glob in self._unmatched:
            log.warning(
                "--everywhere %r matches no selected file. It adds nothing to the selection, so "
                "check that the list, --include, --sample and --take keep the file.",
                glob,
            )
        for batch in self._common.batches():
            yield batch, [EVERY_NODE] * len(batch)

    def close(self) -> None:
        self._held.close()
        self._common.close()
        if isinstance(self._groups, _Runs):
            self._groups.close()

    def _hashed(self, batch: list[Entry]) -> Dealt:
        hashes = (blake2b(name_bytes(self._key(entry.path)), digest_size=8) for entry in batch)
        return batch, [int.from_bytes(one.digest()) % self.nodes for one in hashes]

    def _in_rounds(self, batch: list[Entry]) -> Dealt:
        sizes = [entry.size or 0 for entry in batch] if self._sized else [0] * len(batch)
        return batch, self._rounds.deal(sizes)


class _Stems:
    """Numbers the groups of files with one stem, and then deals them whole."""

    def __init__(self, sized: bool) -> None:
        self._numbers: dict[str, int] = {}
        self._files, self._bytes = [0] * MAX_GROUPS, [0] * MAX_GROUPS
        self._weights = self._bytes if sized else self._files

    def add(self, batch: list[Entry]) -> Sequence[int]:
        groups = []
        for entry in batch:
            name = stem(entry.path)
            if len(self._numbers) < MAX_GROUPS or name in self._numbers:
                group = self._numbers.setdefault(name, len(self._numbers))
            else:
                group = zlib.crc32(name_bytes(name)) % MAX_GROUPS
            self._files[group] += 1
            self._bytes[group] += entry.size or 0
            groups.append(group)
        return groups

    def deal(self, nodes: int) -> Sequence[int]:
        # Groups in one round then have about as many files, whichever node gets which.
        order = sorted(self._numbers.values(), key=self._files.__getitem__, reverse=True)
        owners = RoundRobin(nodes).deal([self._weights[group] for group in order])
        return [node for _, node in sorted(zip(order, owners, strict=True))]


class _Runs:
    """Numbers the entries of a packed source, and then deals neighbours in a pack together.

    One request can bring such a run. A unit is what is never split: a file, or a group with one
    stem. The nodes' counts of units differ by one at most.
    """

    def __init__(self, group_by_stem: bool) -> None:
        self._group_by_stem = group_by_stem
        self._count = self._units = self._units_alone = 0
        self._by_place = ScratchTable(3)  # the unit's place, the entry's number, its size
        self._by_stem = ScratchTable(4)

    def add(self, batch: list[Entry]) -> Sequence[int]:
        numbers = range(self._count, self._count + len(batch))
        self._count = numbers.stop
        sizes = (0 if entry.problem else entry.size or 0 for entry in batch)
        rows = zip(map(storage_order, batch), numbers, sizes, strict=True)
        if self._group_by_stem:
            stems = (name_bytes(stem(entry.path)) for entry in batch)
            self._by_stem.add((key, *row) for key, row in zip(stems, rows, strict=True))
        else:
            self._by_place.add((self._new_unit(place), n, size) for place, n, size in rows)
        return numbers

    def _new_unit(self, place: bytes) -> bytes:
        self._units += 1
        self._units_alone += place.startswith(_ALONE)
        return place + self._units.to_bytes(8)  # equal files may share their bytes

    def _stem_units(self) -> Iterator[tuple[bytes, int, int]]:
        for _, rows in groupby(chain.from_iterable(self._by_stem.by_key()), itemgetter(0)):
            members = list(rows)
            place = self._new_unit(min(row[1] for row in members))
            yield from ((place, number, size) for _, _, number, size in members)

    def _run_lengths(self, nodes: int) -> Iterator[int]:
        """For each round. Unpacked files go one by one, as does what is left over at the end."""
        single_rounds = min(-(-self._units_alone // nodes), self._units // nodes)
        yield from [1] * single_rounds
        share = self._units // nodes - single_rounds
        longest = max(1, min(_LONGEST_RUN, 100_000 // nodes))  # a round is held in memory
        rounds = min(share, max(PARTS_PER_NODE, -(-share // longest)))
        for number in range(rounds):
            yield share * (number + 1) // rounds - share * number // rounds
        yield 1

    def deal(self, nodes: int) -> Sequence[int]:
        self._by_place.add(self._stem_units())
        units = groupby(chain.from_iterable(self._by_place.by_key()), itemgetter(0))
        rounds, node_of = RoundRobin(nodes), array("I", [0]) * self._count
        for length in self._run_lengths(nodes):
            runs = [
                [row for _, rows in islice(units, length) for row in rows] for _ in range(nodes)
            ]
            sizes = [sum(size for _, _, size in run) for run in runs]
            for run, node in zip(runs, rounds.deal(sizes), strict=True):
                for _, number, _ in run:
                    node_of[number] = node
        return node_of

    def close(self) -> None:
        self._by_place.close()
        self._by_stem.close()


class Share(NamedTuple):
    files: int
    bytes: int


class Shares:
    """Adds up what a deal gives each node. An entry with a problem is dealt, and not counted."""

    def __init__(self, deal: Deal) -> None:
        self._deal = deal
        self._files: Counter[int] = Counter()
        self._bytes: Counter[int] = Counter()

    def feed(self, batch: list[Entry]) -> None:
        self._count(self._deal.feed(batch))

    def finish(self) -> list[Share]:
        with closing(self._deal):
            for dealt in self._deal.finish():
                self._count(dealt)
        files, size = self._files[EVERY_NODE], self._bytes[EVERY_NODE]
        nodes = range(self._deal.nodes)
        return [Share(files + self._files[n], size + self._bytes[n]) for n in nodes]

    def _count(self, dealt: Dealt) -> None:
        for entry, node in zip(*dealt, strict=True):
            if entry.problem is None:
                self._files[node] += 1
                self._bytes[node] += entry.size or 0

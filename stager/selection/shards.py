"""Dealing files to nodes. Every node runs the same deal and keeps its own share.

Nodes with different releases must agree, so the deal may never change.
"""

import re
import zlib
from collections.abc import Iterator
from hashlib import blake2b
from operator import add
from typing import NamedTuple

from stager.errors import UsageError
from stager.selection.entry import Entry, name_bytes
from stager.selection.scratch import Spool

MAX_SHARDS = 100_000
# Later stems join one of these groups by hash, which bounds memory.
MAX_GROUPS = 1 << 17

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
        shard.check()
        return shard

    def check(self) -> None:
        """Refuse a shard that cannot exist."""
        if type(self.count) is not int or not 1 <= self.count <= MAX_SHARDS:
            raise UsageError(f"--shard {self}: N must be from 1 to {MAX_SHARDS:,}")
        if type(self.index) is not int or not 0 <= self.index < self.count:
            raise UsageError(
                f"--shard {self}: K counts from 0, so it must be from 0 to {self.count - 1}"
            )

    def __str__(self) -> str:
        return f"{self.index}/{self.count}"


def _rotations(nodes: int) -> Iterator[int]:
    """How far to turn each round: every amount once in `nodes` rounds, in a shuffled order.

    Without the turn, a list that repeats with the period of the deal gives each node one class.
    """
    from random import Random

    draw = Random(nodes).random  # the one method whose sequence Python promises to keep
    while True:
        yield from sorted(range(nodes), key=lambda _: draw())


class RoundRobin:
    """Deals rounds of one item per node, keeping the nodes' bytes level."""

    def __init__(self, nodes: int) -> None:
        self.loads = [0] * nodes
        self._rotations = _rotations(nodes)
        self._largest = 0

    def deal(self, sizes: list[int]) -> list[int]:
        """Return each node's position in this round. In a short round, some are past its end."""
        nodes = len(self.loads)
        sizes = sizes + [0] * (nodes - len(sizes))
        self._largest = max(self._largest, *sizes)
        turn = next(self._rotations)
        positions = [*range(turn, nodes), *range(turn)]
        if not self._largest:
            return positions
        loads = list(map(add, self.loads, sizes[turn:] + sizes[:turn]))
        lightest = min(loads)
        if max(loads) - lightest > max(self._largest, lightest // 100):
            # Largest to lightest never widens the gap past the largest item. It is only the
            # fallback because it can lock onto a list whose sizes follow its labels.
            by_load = sorted(range(nodes), key=self.loads.__getitem__)
            by_size = sorted(positions, key=sizes.__getitem__, reverse=True)
            for node, position in zip(by_load, by_size, strict=True):
                positions[node] = position
                loads[node] = self.loads[node] + sizes[position]
        self.loads = loads
        return positions

    def deal_rounds(self, sizes: list[int]) -> list[int]:
        """Return the node of each item. Only the last round of a deal may be short."""
        nodes = len(self.loads)
        owners = [0] * (len(sizes) + nodes)
        for start in range(0, len(sizes), nodes):
            for node, position in enumerate(self.deal(sizes[start : start + nodes])):
                owners[start + position] = node
        return owners[: len(sizes)]


def stem(path: str) -> str:
    """The name up to its first dot, as in WebDataset, and without its folders.

    Numbers that tell samples apart stay in it: `cat.17.jpg`, or a scan such as `1.2.840.7.dcm`.
    """
    name = path.rpartition("/")[2]
    found = _NUMBERED_PART.match(name) or _UP_TO_EXTENSIONS.match(name)
    return found[1] if found else name


class Deal:
    """Gives each entry a node. Feed it every batch, drain `finish`, then `close`."""

    def feed(self, batch: list[Entry]) -> Dealt:
        raise NotImplementedError

    def finish(self) -> Iterator[Dealt]:
        """Yield whatever was held back."""
        return iter(())

    def close(self) -> None:
        pass


class NameDeal(Deal):
    """By a hash of the name or the stem, so that a file that comes or goes moves no other."""

    def __init__(self, nodes: int, group_by_stem: bool) -> None:
        self._nodes = nodes
        self._key = stem if group_by_stem else str

    def feed(self, batch: list[Entry]) -> Dealt:
        hashes = (blake2b(name_bytes(self._key(entry.path)), digest_size=8) for entry in batch)
        return batch, [int.from_bytes(one.digest()) % self._nodes for one in hashes]


class RoundDeal(Deal):
    """One entry to each node in turn. If the entries are `sized`, it levels bytes too."""

    def __init__(self, nodes: int, *, sized: bool) -> None:
        self._nodes = nodes
        self._sized = sized
        self._table = RoundRobin(nodes)
        self._waiting: list[Entry] = []  # an incomplete round

    def feed(self, batch: list[Entry]) -> Dealt:
        entries = self._waiting + batch
        whole = len(entries) - len(entries) % self._nodes
        self._waiting = entries[whole:]
        return self._deal(entries[:whole])

    def finish(self) -> Iterator[Dealt]:
        yield self._deal(self._waiting)

    def _deal(self, entries: list[Entry]) -> Dealt:
        sizes = [entry.size or 0 for entry in entries] if self._sized else [0] * len(entries)
        return entries, self._table.deal_rounds(sizes)


class StemDeal(Deal):
    """Whole groups in turn. It holds everything back, since a group's last file may come last."""

    def __init__(self, nodes: int, *, sized: bool) -> None:
        self._nodes = nodes
        self._spool = Spool()
        self._groups: dict[str, int] = {}
        self._files = [0] * MAX_GROUPS
        self._bytes = [0] * MAX_GROUPS
        self._weights = self._bytes if sized else self._files

    def feed(self, batch: list[Entry]) -> Dealt:
        groups = [self._group(stem(entry.path)) for entry in batch]
        for entry, group in zip(batch, groups, strict=True):
            self._files[group] += 1
            self._bytes[group] += entry.size or 0
        self._spool.add(batch, groups)
        return [], []

    def _group(self, name: str) -> int:
        if len(self._groups) < MAX_GROUPS:
            return self._groups.setdefault(name, len(self._groups))
        group = self._groups.get(name)
        return zlib.crc32(name_bytes(name)) % MAX_GROUPS if group is None else group

    def finish(self) -> Iterator[Dealt]:
        # Groups in one round then have about as many files, whichever node gets which.
        order = sorted(self._groups.values(), key=self._files.__getitem__, reverse=True)
        nodes = RoundRobin(self._nodes).deal_rounds([self._weights[group] for group in order])
        node_of = dict(zip(order, nodes, strict=True))
        for batch, groups in self._spool.numbered():
            yield batch, [node_of[group] for group in groups]

    def close(self) -> None:
        self._spool.close()

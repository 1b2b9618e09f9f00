"""Every node's share of a selection at once, by the deal that each node would run alone."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from stager.manifests.entry import Entry
from stager.manifests.manifest_file import Manifest
from stager.manifests.selection import Selection
from stager.manifests.shards import Table
from stager.manifests.stems import StemGroups


class Share(NamedTuple):
    files: int
    bytes: int


class Shares:
    """Feed it the selection in order. An entry with a problem is dealt, and not counted.

    `manifest` is the one that the entries come straight from, if any.
    """

    def __init__(self, nodes: int, selection: Selection, manifest: Manifest | None) -> None:
        self._nodes = nodes
        self._sized = manifest is not None
        self._slices = manifest.deal_slices(selection, nodes) if manifest else None
        self._slice_size = manifest.info.slice_size if manifest else 1
        self._stems = StemGroups() if selection.group_by_stem else None
        self._table = Table(nodes)
        self._waiting: list[Entry] = []
        self._seen = 0
        # By whatever is dealt whole: a slice, a group of stems, or else a node's own pile.
        self._files: defaultdict[int, int] = defaultdict(int)
        self._bytes: defaultdict[int, int] = defaultdict(int)

    def feed(self, batch: list[Entry]) -> None:
        if self._slices:
            self._count((n // self._slice_size, entry) for n, entry in enumerate(batch, self._seen))
            self._seen += len(batch)
        elif self._stems:
            self._count((self._stems.add(entry), entry) for entry in batch)
        else:
            self._waiting += batch
            whole = len(self._waiting) - len(self._waiting) % self._nodes
            for start in range(0, whole, self._nodes):
                self._deal_round(self._waiting[start : start + self._nodes])
            del self._waiting[:whole]

    def finish(self) -> list[Share]:
        self._deal_round(self._waiting)
        hands = self._slices or [[node] for node in range(self._nodes)]
        if self._stems:
            hands = self._stems.deal(self._nodes, sized=self._sized)
        return [
            Share(sum(self._files[pile] for pile in hand), sum(self._bytes[pile] for pile in hand))
            for hand in hands
        ]

    def _deal_round(self, entries: list[Entry]) -> None:
        positions = self._table.deal([entry.size or 0 for entry in entries] if self._sized else [])
        self._count((node, entries[at]) for node, at in enumerate(positions) if at < len(entries))

    def _count(self, piled: Iterable[tuple[int, Entry]]) -> None:
        for pile, entry in piled:
            if entry.problem is None:
                self._files[pile] += 1
                self._bytes[pile] += entry.size or 0

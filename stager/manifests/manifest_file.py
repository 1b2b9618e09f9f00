"""Manifests: pinned entries in slices, and what a selection means on them."""

from collections.abc import Iterator
from contextlib import closing
from typing import BinaryIO

from stager.manifests.entry import Entry
from stager.manifests.manifest_layout import ManifestInfo, SliceRecord
from stager.manifests.manifest_reader import ManifestReader, looks_like_manifest
from stager.manifests.manifest_writer import DEFAULT_SLICE_SIZE, ManifestWriter, write_manifest
from stager.manifests.selection import Selection, Selector
from stager.manifests.shards import Shard, deal_all

__all__ = [
    "DEFAULT_SLICE_SIZE",
    "Manifest",
    "ManifestInfo",
    "ManifestWriter",
    "looks_like_manifest",
    "write_manifest",
]

# With fewer, a node would see too few parts of a sorted list.
MIN_SLICES_PER_NODE = 32


class Manifest:
    """An open manifest. The caller owns `stream`; `label` names it in errors."""

    def __init__(self, stream: BinaryIO, label: str) -> None:
        self._reader = ManifestReader(stream, label)
        self.info = self._reader.info

    def select(self, selection: Selection, *, spread: bool = False) -> Iterator[list[Entry]]:
        """Yield the selected entries in order, after checking every slice that they depend on.

        With `spread`, the same entries may come in an order that jumps about the name range.
        """
        slices = self._reader.slices
        shard = selection.shard or Shard(0, 1)
        if hands := self.deal_slices(selection, shard.count):
            slices, selection = [slices[number] for number in hands[shard.index]], Selection()
        for record in slices:
            self._reader.check(record)
        dealt = selection.shard is not None and shard.count > 1
        if spread and not dealt and selection.take is None:
            slices = _spread(slices, shard)
        with closing(Selector(selection, unique=True, sized=True)) as selector:
            for batch in self._entries(slices):
                if selected := selector.feed(batch):
                    yield selected
                if selector.done:
                    break
            yield from selector.finish()

    def deal_slices(self, selection: Selection, nodes: int) -> list[list[int]] | None:
        """Return the numbers of each node's slices, if whole slices give all an even share."""
        slices = self._reader.slices
        if selection != Selection(shard=selection.shard, seed=selection.seed):
            return None
        if nodes == 1 or len(slices) < MIN_SLICES_PER_NODE * nodes:
            return None
        hands = deal_all([record.bytes for record in slices], nodes)
        files = [sum(slices[number].files for number in hand) for hand in hands]
        totals = [sum(slices[number].bytes for number in hand) for hand in hands]
        even = _even(files, 1) and _even(totals, max(record.largest for record in slices))
        return hands if even else None

    def _entries(self, slices: list[SliceRecord]) -> Iterator[list[Entry]]:
        from hashlib import sha256

        digest = sha256() if slices == self._reader.slices else None
        for record in slices:
            yield from self._reader.entries(record, digest.update if digest else None)
        if digest and digest.hexdigest() != self.info.digest:
            raise self._reader.damaged("its entries do not match its digest")


def _even(shares: list[int], one_file: int) -> bool:
    return max(shares) - min(shares) <= max(one_file, min(shares) // 20)


def _spread(slices: list[SliceRecord], shard: Shard) -> list[SliceRecord]:
    """Order slices by reversed bits (0, 4, 2, 6, 1...), each node starting somewhere else.

    Storage throttles by name range, so neighbours in time should be far apart in name.
    """
    bits = len(slices).bit_length()
    order = sorted(range(len(slices)), key=lambda n: f"{n:0{bits}b}"[::-1])
    start = len(slices) * shard.index // shard.count
    return [slices[(start + n) % len(slices)] for n in order]

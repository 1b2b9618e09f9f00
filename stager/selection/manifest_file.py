"""What a selection means on a manifest, of which a node may need only some slices."""

from collections.abc import Iterator
from contextlib import closing
from itertools import chain, pairwise, repeat
from typing import NamedTuple, TypeVar

from stager.selection.entry import Entry, mark_problems
from stager.selection.manifest_format import ManifestReader, SliceRecord
from stager.selection.selection import Selection, Selector
from stager.selection.shards import PARTS_PER_NODE, Deal, RoundRobin, Shard, is_scattered

T = TypeVar("T")

# Sorting this many packed files would hold up every node's first file, so slices are cut instead.
_TOO_MANY_TO_SORT = 1_000_000


class Span(NamedTuple):
    """A slice, or some of its entries in a row."""

    record: SliceRecord
    start: int
    stop: int


class Manifest(ManifestReader):
    def select(
        self, selection: Selection, *, spread: bool = False, reports: bool = False
    ) -> Iterator[list[Entry]]:
        """Yield the selected entries in order, after checking every slice that they depend on.

        With `spread`, the same entries may come in an order that jumps about the name range. With
        `reports`, what the globs name in vain is reported.
        """
        slices, shard = self.slices, selection.shard or Shard(0, 1)
        # Jumping would cut the runs in packs, whose names are far apart anyway.
        spread = spread and not self.info.packed
        if dealt := self.deal_slices(selection, shard.count):
            mine = [span for span, node in dealt if node == shard.index]
            yield from self._spans(_spread(mine, shard) if spread else mine)
            return
        for record in slices:
            self.check(record)
        if spread and shard.count == 1 and selection.take is None:
            slices = _spread(slices, shard)
        nodes, packed = shard.count, self.info.packed
        deal = selection.deal(nodes, sized=True, packed=packed) if nodes > 1 else None
        with closing(Selector(selection, deal)) as selector:
            for batch in self.entries(slices):
                if selected := selector.feed(batch):
                    yield selected
                if selector.done:
                    break
            if reports and (unmatched := selector.feed_unmatched()):
                yield unmatched
            yield from selector.finish()

    def deal(self, selection: Selection, nodes: int) -> Deal:
        """The deal that `select` makes, for all nodes. Feed it the whole selection, in order."""
        if dealt := self.deal_slices(selection, nodes):
            owners = (repeat(node, span.stop - span.start) for span, node in dealt)
            return Deal(nodes, owners=chain.from_iterable(owners))
        return selection.deal(nodes, sized=True, packed=self.info.packed)

    def deal_slices(self, selection: Selection, nodes: int) -> list[tuple[Span, int]] | None:
        """Each span and its node, if the index alone gives even shares. Nodes then read no more."""
        slices = self.slices
        if nodes == 1 or selection != Selection(shard=selection.shard, seed=selection.seed):
            return None
        if len(slices) < PARTS_PER_NODE * nodes:
            is_huge = self.info.packed and self.info.files >= _TOO_MANY_TO_SORT
            return _deal_spans(self._cut(PARTS_PER_NODE * nodes), nodes) if is_huge else None
        middle = slices[len(slices) // 2]
        # After packing a shuffled list, neighbours by name lie apart in the packs.
        if self.info.packed and is_scattered(list(chain.from_iterable(self.entries([middle])))):
            return None
        dealt = _deal_spans([Span(record, 0, record.files) for record in slices], nodes)
        files, totals = [0] * nodes, [0] * nodes
        for span, node in dealt:
            files[node] += span.record.files
            totals[node] += span.record.bytes
        even = _even(files, 1) and _even(totals, max(record.largest for record in slices))
        return dealt if even else None

    def _cut(self, parts: int) -> list[Span]:
        """Spans that each hold at most about 1/`parts` of the files, and of the bytes."""
        spans = []
        for record in self.slices:
            by_files = -(-record.files * parts // self.info.files)
            by_bytes = -(-record.bytes * parts // max(1, self.info.bytes))
            count = min(record.files, max(by_files, by_bytes))
            edges = (record.files * number // count for number in range(count + 1))
            spans += [Span(record, start, stop) for start, stop in pairwise(edges)]
        return spans

    def _spans(self, spans: list[Span]) -> Iterator[list[Entry]]:
        for record in {span.record for span in spans}:
            self.check(record)
        for record, start, stop in spans:
            for batch in self.entries([record]):
                if wanted := batch[max(0, start) : max(0, stop)]:
                    yield mark_problems(wanted)
                start, stop = start - len(batch), stop - len(batch)


def _deal_spans(spans: list[Span], nodes: int) -> list[tuple[Span, int]]:
    sizes = [record.bytes * (stop - start) // record.files for record, start, stop in spans]
    return list(zip(spans, RoundRobin(nodes).deal(sizes), strict=True))


def _even(shares: list[int], one_file: int) -> bool:
    return max(shares) - min(shares) <= max(one_file, min(shares) // 20)


def _spread(slices: list[T], shard: Shard) -> list[T]:
    """Order slices by reversed bits (0, 4, 2, 6, 1...), each node starting somewhere else.

    Storage throttles by name range, so neighbours in time should be far apart in name.
    """
    bits = len(slices).bit_length()
    order = sorted(range(len(slices)), key=lambda n: f"{n:0{bits}b}"[::-1])
    start = len(slices) * shard.index // shard.count
    return [slices[(start + n) % len(slices)] for n in order]

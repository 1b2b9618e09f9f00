"""Manifests: pinned entries in slices, and what a selection means on them."""

from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from hashlib import sha256
from itertools import chain, islice, pairwise, repeat
from typing import BinaryIO, NamedTuple, TypeVar

from stager.selection.entry import Entry, mark_problems
from stager.selection.manifest_layout import SliceRecord
from stager.selection.manifest_reader import ManifestReader
from stager.selection.runs import is_scattered
from stager.selection.selection import EVERY_NODE, Dealer, Selection, Selector
from stager.selection.shards import Deal, Dealt, RoundRobin, Shard

T = TypeVar("T")

# With fewer, a node would see too few parts of a sorted list.
MIN_SLICES_PER_NODE = 32
# Sorting this many packed files would hold up every node's first file, so slices are cut instead.
_TOO_MANY_TO_SORT = 1_000_000


class Span(NamedTuple):
    """A slice, or some of its entries in a row."""

    record: SliceRecord
    start: int
    stop: int


class Manifest:
    """An open manifest. The caller owns `stream`; `label` names it in errors."""

    def __init__(self, stream: BinaryIO, label: str) -> None:
        self._reader = ManifestReader(stream, label)
        self.info = self._reader.info
        self.columns = self._reader.columns

    def lines(self) -> Iterator[bytes]:
        """The text of all entries, for `columns`. Its digest is compared at the end."""
        digest = sha256()
        for record in self._reader.slices:
            files = 0
            for text in self._reader.whole_lines(record):
                if (files := files + text.count(b"\n")) > record.files:
                    raise self._reader.damaged("a slice does not agree with the index")
                digest.update(text)
                yield text
        if digest.hexdigest() != self.info.digest:
            raise self._reader.damaged("its entries do not match its digest")

    def select(self, selection: Selection, *, spread: bool = False) -> Iterator[list[Entry]]:
        """Yield the selected entries in order, after checking every slice that they depend on.

        With `spread`, the same entries may come in an order that jumps about the name range.
        """
        slices = self._reader.slices
        shard = selection.shard or Shard(0, 1)
        if dealt := self.deal_slices(selection, shard.count):
            mine = [span for span, node in dealt if node == shard.index]
            yield from self._spans(
                _spread(mine, shard) if spread and not self.info.packed else mine
            )
            return
        for record in slices:
            self._reader.check(record)
        # Jumping would cut the runs in packs, whose names are far apart anyway.
        if spread and shard.count == 1 and selection.take is None and not self.info.packed:
            slices = _spread(slices, shard)
        deal = self._dealer(selection, shard.count) if shard.count > 1 else None
        with closing(Selector(selection, deal)) as selector:
            for batch in self._entries(slices):
                if selected := selector.feed(batch):
                    yield selected
                if selector.done:
                    break
            yield from selector.finish()

    def deal(self, selection: Selection, nodes: int) -> Deal:
        """The deal that `select` makes, for all nodes. Feed it the whole selection, in order."""
        dealt = self.deal_slices(selection, nodes)
        return _SpanDeal(dealt) if dealt else self._dealer(selection, nodes)

    def _dealer(self, selection: Selection, nodes: int) -> Dealer:
        return Dealer(selection, nodes, sized=True, packed=self.info.packed)

    def deal_slices(self, selection: Selection, nodes: int) -> list[tuple[Span, int]] | None:
        """Each span and its node, if the index alone gives even shares. Nodes then read no more."""
        slices = self._reader.slices
        if nodes == 1 or selection != Selection(shard=selection.shard, seed=selection.seed):
            return None
        if len(slices) < MIN_SLICES_PER_NODE * nodes:
            is_huge = self.info.packed and self.info.files >= _TOO_MANY_TO_SORT
            return _deal_spans(self._cut(MIN_SLICES_PER_NODE * nodes), nodes) if is_huge else None
        if self.info.packed and self._is_scattered(slices[len(slices) // 2]):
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
        for record in self._reader.slices:
            by_files = -(-record.files * parts // self.info.files)
            by_bytes = -(-record.bytes * parts // max(1, self.info.bytes))
            count = min(record.files, max(by_files, by_bytes))
            edges = (record.files * number // count for number in range(count + 1))
            spans += [Span(record, start, stop) for start, stop in pairwise(edges)]
        return spans

    def _spans(self, spans: list[Span]) -> Iterator[list[Entry]]:
        for record in {span.record for span in spans}:
            self._reader.check(record)
        for record, start, stop in spans:
            for batch in self._reader.entries(record):
                if wanted := batch[max(0, start) : max(0, stop)]:
                    yield mark_problems(wanted)
                start, stop = start - len(batch), stop - len(batch)

    def _is_scattered(self, record: SliceRecord) -> bool:
        """Whether neighbours by name lie apart in the packs, as after packing a shuffled list."""
        self._reader.check(record)
        return is_scattered([entry for batch in self._reader.entries(record) for entry in batch])

    def _entries(self, slices: list[SliceRecord]) -> Iterator[list[Entry]]:
        digest = sha256() if slices == self._reader.slices else None
        for record in slices:
            yield from self._reader.entries(record, digest.update if digest else None)
        if digest and digest.hexdigest() != self.info.digest:
            raise self._reader.damaged("its entries do not match its digest")


def _deal_spans(spans: list[Span], nodes: int) -> list[tuple[Span, int]]:
    sizes = [record.bytes * (stop - start) // record.files for record, start, stop in spans]
    return list(zip(spans, RoundRobin(nodes).deal_rounds(sizes), strict=True))


class _SpanDeal(Deal):
    def __init__(self, dealt: list[tuple[Span, int]]) -> None:
        self._nodes = chain.from_iterable(repeat(n, span.stop - span.start) for span, n in dealt)

    def feed(self, batch: list[Entry]) -> Dealt:
        return batch, list(islice(self._nodes, len(batch)))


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


class Share(NamedTuple):
    files: int
    bytes: int


class Shares:
    """Adds up what a deal gives each node. An entry with a problem is dealt, and not counted."""

    def __init__(self, deal: Deal, nodes: int) -> None:
        self._deal = deal
        self._nodes = nodes
        self._files: Counter[int] = Counter()
        self._bytes: Counter[int] = Counter()

    def feed(self, batch: list[Entry]) -> None:
        self._count(self._deal.feed(batch))

    def finish(self) -> list[Share]:
        with closing(self._deal):
            for dealt in self._deal.finish():
                self._count(dealt)
        files, size = self._files[EVERY_NODE], self._bytes[EVERY_NODE]
        return [Share(files + self._files[n], size + self._bytes[n]) for n in range(self._nodes)]

    def _count(self, dealt: Dealt) -> None:
        for entry, node in zip(*dealt, strict=True):
            if entry.problem is None:
                self._files[node] += 1
                self._bytes[node] += entry.size or 0

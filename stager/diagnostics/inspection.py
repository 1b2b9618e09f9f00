"""`inspect`: totals over a dataset's entries, in one pass and without downloading it."""

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import aclosing
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, NamedTuple

from stager.diagnostics.previews import Gallery, TokenShards
from stager.errors import UsageError
from stager.formats import Result
from stager.lists import Labels, cell_text
from stager.progress import ProgressOption, reporting
from stager.publishing.packs import Packing, would_pack
from stager.selection.entry import Entry
from stager.selection.manifest_format import DEFAULT_SLICE_SIZE
from stager.selection.shards import Share
from stager.sources.failures import Failure
from stager.sources.name_lists import ListedNames, NameList
from stager.sources.pinning import Pinning
from stager.sources.subset import Subset

_SHOWN = 20
_MAX_SIZES = 200_000  # distinct ones, after which a size keeps only its leading bits
_SIZE_BITS = 12
_FEW_DOUBLINGS = 4
_EVEN_BINS = 12
_MAX_GROUPS = 50_000
_LONGEST_EXTENSION = 12
_COMPRESSED = (".gz", ".bz2", ".xz", ".zst")

_LONGEST_CLASS = 200


class GroupSize(NamedTuple):
    """The files of one type, or in one folder."""

    name: str
    files: int
    bytes: int


class SizeSpread(NamedTuple):
    min: int
    p05: int
    median: int
    p95: int
    max: int


class SizeBin(NamedTuple):
    """The files of at least `low` bytes, and under the next bin's."""

    low: int
    files: int


def extension(path: str) -> str:
    """As it is written, such as `.jpg` or `.nii.gz`; empty if the name has none."""
    name = path.rpartition("/")[2]
    dot = name.rfind(".", 1)
    if dot < 0 or len(name) - dot > _LONGEST_EXTENSION:
        return ""
    if name.lower().endswith(_COMPRESSED) and (inner := extension(name[:dot]))[1:].isalpha():
        return inner + name[dot:]
    return name[dot:]


class _Groups:
    def __init__(self) -> None:
        self.totals: dict[str, list[int]] = {}

    def add(self, name: str, files: int, size: int) -> None:
        totals = self.totals.setdefault(name, [0, 0])
        totals[0] += files
        totals[1] += size

    def merge(self, rename: Callable[[str], str]) -> None:
        apart, self.totals = self.totals, {}
        for name, (files, size) in apart.items():
            self.add(rename(name), files, size)

    def __iter__(self) -> Iterator[GroupSize]:
        return (GroupSize(name, *totals) for name, totals in self.totals.items())

    def largest(self) -> list[GroupSize]:
        return sorted(self, key=lambda group: (-group.bytes, -group.files, group.name))[:_SHOWN]


class Survey:
    """Sizes, types and folders, in bounded memory."""

    def __init__(self) -> None:
        self.files = self.bytes = 0
        self._small_files = self._small_bytes = 0
        self._sizes: Counter[int] = Counter()
        self._smallest, self._largest = 1 << 63, 0
        self.types = _Groups()
        self.folders = _Groups()
        self._depth: int | None = None  # below which folders count as part of their parents

    def feed(self, batch: list[Entry]) -> None:
        """Take pinned entries."""
        sizes = [entry.size or 0 for entry in batch]
        self.files += len(sizes)
        self.bytes += sum(sizes)
        self._smallest, self._largest = min([self._smallest, *sizes]), max([self._largest, *sizes])
        self._sizes.update(map(_rounded, sizes) if len(self._sizes) > _MAX_SIZES else sizes)
        small = [entry.size or 0 for entry in batch if would_pack(entry)]
        self._small_files += len(small)
        self._small_bytes += sum(small)
        for entry, size in zip(batch, sizes, strict=True):
            kind = extension(entry.path)
            known = len(self.types.totals) < _MAX_GROUPS or kind in self.types.totals
            self.types.add(kind if known else "other", 1, size)
            self.folders.add(self._folder_of(entry.path), 1, size)
        while len(self.folders.totals) > _MAX_GROUPS:
            self._depth = max(name.count("/") for name in self.folders.totals) - 1
            self.folders.merge(self._folder_of)

    def _folder_of(self, path: str) -> str:
        folder = path[: path.rfind("/") + 1]
        if self._depth is None:
            return folder
        return folder.removesuffix(folder.split("/", self._depth)[-1])

    def spread(self) -> SizeSpread | None:
        if not self.files:
            return None
        sizes = sorted(self._sizes)
        reached = list(accumulate(self._sizes[size] for size in sizes))
        low, median, high = (
            max(self._smallest, sizes[bisect_left(reached, math.ceil(self.files * percent / 100))])
            for percent in (5, 50, 95)
        )
        return SizeSpread(self._smallest, low, median, high, self._largest)

    def histogram(self) -> list[SizeBin]:
        bins: Counter[int] = Counter()
        for size, files in self._sizes.items():
            bins[size.bit_length()] += files
        span = range(min(bins, default=0), max(bins, default=-1) + 1)
        return [SizeBin((1 << bits) // 2, bins[bits]) for bits in span]

    def even_histogram(self) -> list[SizeBin]:
        """In steps of one width, where the sizes differ but are too close for `histogram`."""
        low, span = self._smallest, self._largest - self._smallest + 1
        if span <= 1 or len(self.histogram()) >= _FEW_DOUBLINGS:
            return []
        width = -(-span // _EVEN_BINS)
        bins: Counter[int] = Counter()
        for size, files in self._sizes.items():
            bins[max(0, size - low) // width] += files
        return [SizeBin(low + step * width, bins[step]) for step in range(-(-span // width))]

    def packing(self) -> Packing | None:
        return Packing.of(self._small_files, self._small_bytes)


def _rounded(size: int) -> int:
    dropped = max(0, size.bit_length() - _SIZE_BITS)
    return size >> dropped << dropped


class Classes:
    """Files and bytes for each value of a list's column.

    Pinning reads a whole list before it gives any file, so each has all its classes by then.
    """

    def __init__(self) -> None:
        self._of_name: dict[str, tuple[str, ...]] = {}
        self._shared: dict[tuple[str, ...], tuple[str, ...]] = {}  # since most of them repeat
        self._totals = _Groups()

    def listen(self, names: NameList | None, column: str) -> None:
        if not isinstance(names, ListedNames):
            raise UsageError("--by names a column of a list file. Give the file with --files.")
        names.labels = Labels(column, self._note)

    def _note(self, entry: Entry, cells: dict[str, object]) -> None:
        (cell,) = cells.values()
        found = cell if isinstance(cell, list) else [cell]
        values = [cell_text(value)[:_LONGEST_CLASS] for value in found]
        classes = tuple(dict.fromkeys([*self._of_name.get(entry.path, ()), *values]))
        self._of_name[entry.path] = self._shared.setdefault(classes, classes)

    def feed(self, entries: list[Entry]) -> None:
        for entry in entries:
            for name in self._of_name.pop(entry.path, ()):
                self._totals.add(name, 1, entry.size or 0)

    def groups(self) -> list[GroupSize]:
        """All of them, the most files first."""
        return sorted(self._totals, key=lambda group: (-group.files, group.name))


@dataclass(frozen=True, kw_only=True)
class InspectReport(Result):
    """All counts are of the files that were found, so they leave out the failures."""

    source: str
    dataset: str | None  # "NAME:3", for a registered one
    digest: str | None  # of the whole manifest, where the source is one
    files: int
    bytes: int
    slices: int  # that these files fill
    slice_size: int
    sizes: SizeSpread | None
    histogram: list[SizeBin] = field(repr=False)
    even_histogram: list[SizeBin] = field(default_factory=list, repr=False)  # of close sizes
    types: list[GroupSize] = field(repr=False)  # the largest, by bytes
    folders: list[GroupSize] = field(repr=False)  # likewise
    nodes: list[Share] = field(repr=False)
    packing: Packing | None  # None if it would hardly help
    html: str | None
    failed: int
    requests: int
    failures: list[Failure] = field(repr=False)
    by: str | None = None  # the list's column that `classes` are the values of
    classes: list[GroupSize] = field(default_factory=list, repr=False)  # a file may be in several
    rows: dict[str, Any] | None = None  # what became of a list's rows


class Inspection:
    def __init__(self, nodes: int | None, html: str | None, by: str | None) -> None:
        """With `html`, the path of a page, it also gathers the samples that the page shows."""
        self.gallery, self.token_shards = Gallery(), TokenShards()
        self._nodes = nodes
        self._html = html
        self._by = by

    async def run(self, subset: Subset, progress: ProgressOption) -> InspectReport:
        survey, pinning = Survey(), Pinning(subset)
        classes = Classes()
        if self._by is not None:
            classes.listen(subset.names, self._by)
        shares = subset.shares(self._nodes) if self._nodes else None
        async with reporting(progress, pinning.progress), aclosing(pinning.outcomes()) as batches:
            async for batch in batches:
                found = [entry for entry in batch if entry.problem is None]
                survey.feed(found)
                classes.feed(found)
                if self._html:
                    self.gallery.sample.feed(found)
                    self.token_shards.sample.feed(found)
                if shares:
                    shares.feed(batch)
            await self.gallery.fetch(subset)
            await self.token_shards.fetch(subset)
        source = subset.source
        slice_size = source.manifest.slice_size if source.manifest else DEFAULT_SLICE_SIZE
        return InspectReport(
            source=source.url,
            dataset=source.dataset,
            digest=source.digest,
            files=survey.files,
            bytes=survey.bytes,
            slices=-(-survey.files // slice_size),
            slice_size=slice_size,
            sizes=survey.spread(),
            histogram=survey.histogram(),
            even_histogram=survey.even_histogram(),
            types=survey.types.largest(),
            folders=survey.folders.largest(),
            nodes=shares.finish() if shares else [],
            packing=survey.packing(),
            html=self._html,
            failed=len(pinning.failures),
            requests=subset.engine.requests,
            failures=pinning.failures,
            by=self._by,
            classes=classes.groups(),
            rows=subset.account.as_dict() if subset.account else None,
        )

"""`inspect`: totals over a dataset's entries, in one pass and without downloading it."""

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from contextlib import aclosing
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, NamedTuple

from stager.diagnostics import markup, previews
from stager.diagnostics.markup import Html, bar_chart, figures, meter, note, section, table
from stager.errors import UsageError
from stager.files import Place
from stager.formats import Result
from stager.lists import Labels, cell_text, values_at
from stager.options import Options
from stager.progress import reporting
from stager.publishing.packs import Packing, would_pack
from stager.redaction import hide_signatures
from stager.selection.entry import Entry
from stager.selection.manifest_format import DEFAULT_SLICE_SIZE
from stager.selection.shards import Share
from stager.sources.failures import Failure
from stager.sources.name_lists import ListedNames, NameList
from stager.sources.open_subset import open_subset
from stager.sources.pinning import Pinning
from stager.sources.session import Session
from stager.threads import deadline
from stager.units import format_size, plural

_MAX_SIZES = 200_000  # distinct ones, after which a size keeps only its leading 12 bits
_MAX_GROUPS = 50_000  # types or folders
_MOST_ROWS = 256  # of a table on the page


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


def _extension(path: str) -> str:
    """As it is written, such as `.jpg` or `.nii.gz`; empty if the name has none."""
    name = path.rpartition("/")[2]
    dot = name.rfind(".", 1)
    if dot < 0 or len(name) - dot > 12:
        return ""
    is_compressed = name.lower().endswith((".gz", ".bz2", ".xz", ".zst"))
    if is_compressed and (inner := _extension(name[:dot]))[1:].isalpha():
        return inner + name[dot:]
    return name[dot:]


class _Groups(dict[str, list[int]]):
    """The files and bytes of each group."""

    def add(self, name: str, files: int, size: int) -> None:
        totals = self.setdefault(name, [0, 0])
        totals[0] += files
        totals[1] += size

    def sizes(self) -> list[GroupSize]:
        return [GroupSize(name, *totals) for name, totals in self.items()]

    def largest(self) -> list[GroupSize]:
        return sorted(self.sizes(), key=lambda group: (-group.bytes, -group.files, group.name))[:20]


class Survey:
    """Sizes, types and folders, in bounded memory."""

    def __init__(self) -> None:
        self.files = self.bytes = 0
        self.small_files = self.small_bytes = 0  # those that a pack would hold
        self._sizes: Counter[int] = Counter()
        self._smallest, self._largest = 1 << 63, 0
        self.types = _Groups()
        self.folders = _Groups()
        self._depth: int | None = None  # below which folders count as part of their parents

    def feed(self, batch: list[Entry]) -> None:
        sizes = [entry.size or 0 for entry in batch]
        self.files += len(sizes)
        self.bytes += sum(sizes)
        self._smallest, self._largest = min([self._smallest, *sizes]), max([self._largest, *sizes])
        self._sizes.update(map(_rounded, sizes) if len(self._sizes) > _MAX_SIZES else sizes)
        small = [entry.size or 0 for entry in batch if would_pack(entry)]
        self.small_files += len(small)
        self.small_bytes += sum(small)
        for entry, size in zip(batch, sizes, strict=True):
            kind = _extension(entry.path)
            known = len(self.types) < _MAX_GROUPS or kind in self.types
            self.types.add(kind if known else "other", 1, size)
            self.folders.add(self._folder_of(entry.path), 1, size)
        while len(self.folders) > _MAX_GROUPS:
            self._depth = max(name.count("/") for name in self.folders) - 1
            apart, self.folders = self.folders, _Groups()
            for name, totals in apart.items():
                self.folders.add(self._folder_of(name), *totals)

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
        """Each bin is twice as wide as the one before."""
        bins: Counter[int] = Counter()
        for size, files in self._sizes.items():
            bins[size.bit_length()] += files
        span = range(min(bins, default=0), max(bins, default=-1) + 1)
        return [SizeBin((1 << bits) // 2, bins[bits]) for bits in span]

    def even_histogram(self) -> list[SizeBin]:
        """Twelve bins of one width, if the sizes differ but fill under four of `histogram`."""
        low, span = self._smallest, self._largest - self._smallest + 1
        if span <= 1 or len(self.histogram()) >= 4:
            return []
        width = -(-span // 12)
        bins: Counter[int] = Counter()
        for size, files in self._sizes.items():
            bins[max(0, size - low) // width] += files
        return [SizeBin(low + step * width, bins[step]) for step in range(-(-span // width))]


def _rounded(size: int) -> int:
    dropped = max(0, size.bit_length() - 12)
    return size >> dropped << dropped


class _Classes:
    """Files and bytes for each value of a list's column.

    Pinning reads the whole list before it gives any file, so a file's classes are known by then.
    """

    def __init__(self, names: NameList | None, column: str | None) -> None:
        self._of_name: dict[str, tuple[str, ...]] = {}
        self._shared: dict[tuple[str, ...], tuple[str, ...]] = {}  # since most of them repeat
        self.totals = _Groups()
        if column is not None:
            if not isinstance(names, ListedNames):
                raise UsageError("--by names a column of a list file. Give the file with --files.")
            names.labels = Labels(column, self._note)

    def _note(self, entry: Entry, cells: dict[str, object]) -> None:
        (cell,) = cells.values()
        found = values_at(cell, ()) or [None]
        values = [hide_signatures(cell_text(value))[:200] for value in found]
        classes = tuple(dict.fromkeys([*self._of_name.get(entry.path, ()), *values]))
        self._of_name[entry.path] = self._shared.setdefault(classes, classes)

    def feed(self, entries: list[Entry]) -> None:
        for entry in entries:
            for name in self._of_name.pop(entry.path, ()):
                self.totals.add(name, 1, entry.size or 0)


async def inspect_source(source: Place, options: Options) -> InspectReport:
    if options.nodes and options.shard is not None:
        raise UsageError("--nodes shows every node's share, and --shard selects one. Give either.")
    out, survey = markup.page_file(options.html), Survey()
    images = previews.FileSample(previews.IMAGE_SUFFIXES, 18)
    shards = previews.FileSample(previews.SHARD_SUFFIXES, 8)
    async with deadline(options.timeout), Session(options) as session:
        subset = await open_subset(session, source, options)
        pinning, classes = Pinning(subset), _Classes(subset.names, options.by)
        shares = subset.shares(options.nodes) if options.nodes else None
        async with (
            reporting(options.progress, pinning.progress),
            aclosing(pinning.outcomes()) as batches,
        ):
            async for batch in batches:
                found = [entry for entry in batch if entry.problem is None]
                survey.feed(found)
                classes.feed(found)
                if out:
                    images.feed(found)
                    shards.feed(found)
                if shares:
                    shares.feed(batch)
            samples = {
                "Images": await previews.show_images(subset, images),
                "HDF5 shards": await previews.show_shards(subset, shards),
            }
    opened = subset.source
    slice_size = opened.manifest.slice_size if opened.manifest else DEFAULT_SLICE_SIZE
    report = InspectReport(
        source=opened.url,
        dataset=opened.dataset,
        digest=opened.digest,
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
        packing=Packing.of(survey.small_files, survey.small_bytes),
        html=out.path if out else None,
        failed=len(pinning.failures),
        requests=subset.engine.requests,
        failures=pinning.failures,
        by=options.by,
        classes=sorted(classes.totals.sizes(), key=lambda group: (-group.files, group.name)),
        rows=subset.account.as_dict() if subset.account else None,
    )
    if out:
        with out.writing() as file:
            file.write(_page(report, samples))
    return report


def _page(report: InspectReport, samples: dict[str, list[Html]]) -> bytes:
    totals = [("Files", f"{report.files:,}"), ("Size", format_size(report.bytes))]
    totals.append((f"Slices of {report.slice_size:,}", f"{report.slices:,}"))
    if report.failed:
        totals.append(("Failed", f"{report.failed:,}"))
    classes, types, folders, shares = tables(report)
    sections = {
        "Failures": _failures(report),
        f"By {report.by}": _totals("Class", classes, report),
        "File sizes": _sizes(report),
        "Types": _totals("Type", types, report),
        "Largest folders": _totals("Folder", folders, report),
        "Each node's share": _totals("Shard", shares, report),
        **samples,
    }
    return markup.page(
        report.dataset or report.source,
        note(f"Manifest {report.digest}") if report.digest else "",
        figures(totals),
        *(section(title, *body) for title, parts in sections.items() if (body := list(parts))),
    )


def _failures(report: InspectReport) -> Iterator[Html]:
    if shown := report.failures[:20]:
        yield note(f"{len(shown)} of the {plural(report.failed, 'name')} that cannot be staged.")
        rows = [(failure.path[:200], failure.detail, failure.row or "") for failure in shown]
        yield table(["Name", "Cause", "Row"], rows, labels=2)


def _sizes(report: InspectReport) -> Iterator[Html]:
    if report.sizes:
        names = ("Smallest", "5th percentile", "Median", "95th percentile", "Largest")
        yield figures(zip(names, map(format_size, report.sizes), strict=True))
        bins = report.even_histogram or report.histogram
        labels = [format_size(item.low).replace(".0", "") for item in bins]
        if len(set(labels)) < len(labels):
            labels = [f"{item.low:,} B" for item in bins]
        yield bar_chart(
            labels,
            [item.files for item in bins],
            f"Size, from this to {'the next' if report.even_histogram else 'twice this'}",
            "Files",
        )


def tables(report: InspectReport, most: int | None = None) -> list[list[GroupSize]]:
    """The rows for classes, types, folders and shards. `most` types and folders are named."""
    return [
        [group._replace(name=group.name or "(empty)") for group in report.classes],
        _with_rest(report.types[:most], "(none)", report),
        _with_rest(report.folders[:most], "(top)", report),
        [GroupSize(f"{k}/{len(report.nodes)}", *each) for k, each in enumerate(report.nodes)],
    ]


def _with_rest(largest: list[GroupSize], nameless: str, report: InspectReport) -> list[GroupSize]:
    groups = [group._replace(name=group.name or nameless) for group in largest]
    if files := report.files - sum(group.files for group in largest):
        size = report.bytes - sum(group.bytes for group in largest)
        groups.append(GroupSize("(all others)", files, size))
    return groups


def _totals(kind: str, groups: list[GroupSize], report: InspectReport) -> Iterator[Html]:
    rows = [
        (name, f"{files:,}", format_size(size), meter(size, report.bytes))
        for name, files, size in groups[:_MOST_ROWS]
    ]
    if rows:
        yield table([kind, "Files", "Size", "Share of bytes"], rows)
    if len(groups) > _MOST_ROWS:
        yield note(f"These are the first {_MOST_ROWS} of {len(groups):,}. --json has them all.")

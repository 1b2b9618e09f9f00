"""The page of `stager inspect --html`."""

from base64 import b64encode
from collections.abc import Iterator
from statistics import median_low

from stager.diagnostics.inspection import GroupSize, InspectReport
from stager.diagnostics.markup import (
    Html,
    bar_chart,
    figures,
    meter,
    note,
    page,
    section,
    table,
    tag,
)
from stager.diagnostics.previews import PARAMETERS, Gallery, Thumbnail, TokenShard, TokenShards
from stager.units import format_size, plural

_MOST_ROWS = 256
_LENGTH_BINS = 32
_TIMES = " \N{MULTIPLICATION SIGN} "


def inspection_page(report: InspectReport, gallery: Gallery, shards: TokenShards) -> bytes:
    totals = [("Files", f"{report.files:,}"), ("Size", format_size(report.bytes))]
    totals.append((f"Slices of {report.slice_size:,}", f"{report.slices:,}"))
    if report.failed:
        totals.append(("Failed", f"{report.failed:,}"))
    sections = {
        "Failures": _failures(report),
        f"By {report.by}": _classes(report),
        "File sizes": _sizes(report),
        "Types": _groups("Type", report.types, "(none)", report),
        "Largest folders": _groups("Folder", report.folders, "(top)", report),
        "Each node's share": _nodes(report),
        "Images": _images(gallery),
        "HDF5 shards": _shards(shards),
    }
    return page(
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


def _groups(
    kind: str, groups: list[GroupSize], nameless: str, report: InspectReport
) -> Iterator[Html]:
    rows = [(name or nameless, files, size) for name, files, size in groups]
    if others := report.files - sum(group.files for group in groups):
        rows.append(("(all others)", others, report.bytes - sum(group.bytes for group in groups)))
    if rows:
        yield _totals_table(kind, rows, report.bytes)


def _classes(report: InspectReport) -> Iterator[Html]:
    if classes := report.classes:
        rows = [(name or "(empty)", files, size) for name, files, size in classes[:_MOST_ROWS]]
        yield _totals_table("Class", rows, report.bytes)
        if len(classes) > _MOST_ROWS:
            yield note(f"These are the largest {_MOST_ROWS} of {len(classes):,}. --json has all.")


def _nodes(report: InspectReport) -> Iterator[Html]:
    if nodes := report.nodes:
        rows = [(f"{number}/{len(nodes)}", *share) for number, share in enumerate(nodes)]
        yield _totals_table("Shard", rows[:_MOST_ROWS], report.bytes)
        if len(nodes) > _MOST_ROWS:
            yield note(f"These are the first {_MOST_ROWS}. --json has them all.")


def _totals_table(kind: str, rows: list[tuple[str, int, int]], whole: int) -> Html:
    cells = [(name, f"{n:,}", format_size(size), meter(size, whole)) for name, n, size in rows]
    return table([kind, "Files", "Size", "Share of bytes"], cells)


def _install(what: str, extra: str) -> Html:
    return note(f"To see {what}, run ", tag("code", f"pip install 'stager[{extra}]'"), ".")


def _images(gallery: Gallery) -> Iterator[Html]:
    if gallery.thumbnails:
        yield note(f"{len(gallery.thumbnails)} of {plural(gallery.sample.total, 'image')}.")
        yield tag("div", *map(_picture, gallery.thumbnails), class_="gallery")
    elif gallery.sample.total:
        yield _install("thumbnails", "thumbnails")


def _picture(thumbnail: Thumbnail) -> Html:
    path, jpeg, remark = thumbnail
    caption = tag("figcaption", tag("div", path), tag("div", remark))
    if jpeg is None:
        return tag("figure", caption)
    source = f"data:image/jpeg;base64,{b64encode(jpeg).decode()}"
    return tag("figure", tag("img", src=source, alt=path), caption)


def _shards(found: TokenShards) -> Iterator[Html]:
    if not (shards := found.shards):
        if found.sample.total:
            yield _install("what is inside them", "hdf5")
        return
    yield note(f"{len(shards)} of {plural(found.sample.total, 'shard')}, read by ranges.")
    arrays = [
        (shard.path, name, kind, _TIMES.join(f"{side:,}" for side in shape) or "scalar")
        for shard in shards
        for name, shape, kind in shard.arrays
    ]
    if arrays:
        yield table(["Shard", "Array", "Type", "Shape"], arrays, labels=3)
    yield from (note(f"{shard.path}: {shard.problem}") for shard in shards if shard.problem)
    if tokenized := [shard for shard in shards if shard.examples]:
        yield tag("h3", "Sequence lengths before padding")
        yield from _lengths(tokenized)
        yield tag("h3", "Sample sequences")
        yield table(["Shard", "First tokens", "Row", "Length"], _examples(tokenized[:3]), labels=2)


def _lengths(shards: list[TokenShard]) -> Iterator[Html]:
    if unknown := [shard.path for shard in shards if shard.padding is None]:
        yield note(
            f"Lengths are unknown for {plural(len(unknown), 'shard')}, such as {unknown[0]}: "
            f"no {PARAMETERS} beside it gives processing.pad_id."
        )
    if not (lengths := [length for shard in shards for length in shard.lengths]):
        return
    paddings = [shard.padding for shard in shards if shard.padding]
    limits = {padding.max_length for padding in paddings if padding.max_length}
    yield figures(
        [
            ("Sequences read", f"{len(lengths):,}"),
            ("Shortest", f"{min(lengths):,}"),
            ("Median", f"{median_low(lengths):,}"),
            ("Longest", f"{max(lengths):,}"),
            ("Maximum length", ", ".join(f"{limit:,}" for limit in sorted(limits)) or "not given"),
            ("Pad id", ", ".join(map(str, sorted({padding.pad_id for padding in paddings})))),
        ]
    )
    top = max(1, *lengths, *limits)
    width = -(-top // _LENGTH_BINS)
    counts = [0] * -(-top // width)
    for length in lengths:
        counts[max(0, length - 1) // width] += 1
    labels = [f"{min(top, width * (number + 1)):,}" for number in range(len(counts))]
    yield bar_chart(labels, counts, "Tokens, up to", "Sequences")


def _examples(shards: list[TokenShard]) -> Iterator[tuple[object, ...]]:
    for shard in shards:
        for row, length, tokens in shard.examples:
            text = tag("code", " ".join(map(str, tokens)))
            yield shard.path, text, row, "" if length is None else f"{length:,}"

"""Results in words."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from stager.units import format_duration, format_size, plural

if TYPE_CHECKING:
    from stager import (
        BenchReport,
        Failure,
        InspectReport,
        ManifestReport,
        Preview,
        Report,
        VerifyReport,
    )

_EXAMPLES = 5
_GROUPS_SHOWN = 8
_CLASSES_SHOWN = 100


def download_summary(report: "Report") -> str:
    staged = report.downloaded + report.skipped
    of = "" if staged == report.files else f"{staged:,} of "
    counts = [f"{report.downloaded:,} downloaded"]
    if report.cached:
        counts.append(f"{report.cached:,} from the cache")
    if there := report.skipped - report.cached:
        counts.append(f"{there:,} already there")
    if report.pruned:
        counts.append(f"{report.pruned:,} pruned")
    rate = format_size(report.bytes / max(report.seconds, 0.001))
    throttled = f", {report.throttled:,} throttled" if report.throttled else ""
    lines = [
        f"Staged {of}{plural(report.files, 'file')} in {report.dest} ({', '.join(counts)}).",
        f"{format_size(report.bytes)} in {format_duration(report.seconds)} ({rate}/s), "
        f"{plural(report.requests, 'request')}{throttled}.",
    ]
    if report.bytes_from_nodes:
        lines.append(
            f"{format_size(report.bytes_from_storage)} came from storage, and "
            f"{format_size(report.bytes_from_nodes)} from other nodes."
        )
    lines += row_lines(report.rows)
    if report.dataset:
        lines.append(f"Dataset {report.dataset}, digest {report.digest}.")
    if report.leftovers:
        lines.append(
            f"The folder also holds {plural(report.leftovers, 'file')} left over from earlier "
            "selections or other shards. --prune removes those that are safe to remove."
        )
    lines += [*failure_lines(report.failures), *missing_lines(report.missing_names)]
    if report.failures_file:
        which = "missing names" if report.missing else "failures"
        lines.append(f"All {which} are in {report.failures_file}, which --files accepts.")
    return "\n".join(lines)


def missing_lines(missing: Sequence["Failure"]) -> Iterator[str]:
    if missing:
        yield f"{len(missing):,} missing, within --allow-missing:"
    for failure in missing[:_EXAMPLES]:
        yield "  " + failure.path.replace("\n", "\\n")[:200] + failure.where
    if len(missing) > _EXAMPLES:
        yield f"  and {len(missing) - _EXAMPLES:,} more"


def row_lines(rows: dict[str, Any] | None) -> Iterator[str]:
    """What became of a list's rows."""
    if not rows:
        return
    columns = " and ".join(repr(column[:100]) for column in rows["columns"][:8])
    reasons = ", ".join(f"{count:,} {reason}" for reason, count in rows["filtered_by"].items())
    counts = [
        plural(rows["names"], "name"),
        plural(rows["repeats"], "repeat"),
        f"{rows['filtered']:,} filtered" + (f" ({reasons})" if reasons else ""),
        f"{rows['blank']:,} blank",
        f"{rows['failed']:,} failed",
    ]
    source = f", with names from column {columns}" if columns else ""
    yield f"Read {plural(rows['read'], 'row')}{source}: {', '.join(counts)}."


def preview_summary(report: "Preview") -> str:
    counts = [f"fetch {report.downloaded:,} ({format_size(report.bytes)})"]
    if report.cached:
        counts.append(f"take {report.cached:,} from the cache")
    counts += [f"keep {report.skipped - report.cached:,}", f"prune {report.pruned:,}"]
    lines = [
        f"Of {plural(report.files, 'file')} for {report.dest}, a download would "
        f"{', '.join(counts)}, with about {plural(report.requests, 'request')}."
    ]
    if report.bytes > report.free_bytes:
        lines.append(f"The disk has only {format_size(report.free_bytes)} free.")
    if report.leftovers:
        lines.append(f"{plural(report.leftovers, 'file')} of earlier selections would stay.")
    if report.missing:
        lines.append(f"{plural(report.missing, 'name')} would be missing, as allowed.")
    return "\n".join([*lines, *failure_lines(report.failures), "Nothing was changed."])


def failure_lines(failures: Sequence["Failure"]) -> Iterator[str]:
    """Grouped by cause, the largest group first."""
    groups: dict[str, list[Failure]] = {}
    for failure in failures:
        groups.setdefault(failure.cause, []).append(failure)
    for cause, group in sorted(groups.items(), key=lambda item: -len(item[1])):
        shared = len({failure.detail for failure in group}) == 1
        heading = f"{len(group):,} failed, {cause.replace('_', ' ')}:"
        yield f"{heading} {group[0].detail}" if shared else heading
        for failure in group[:_EXAMPLES]:
            name = failure.path.replace("\n", "\\n")[:200] + failure.where
            yield f"  {name}" if shared else f"  {name}: {failure.detail}"
        if len(group) > _EXAMPLES:
            yield f"  and {len(group) - _EXAMPLES:,} more"


def bench_summary(report: "BenchReport") -> str:
    import textwrap

    from stager.diagnostics import bench

    rows = [bench.HEADER, *map(bench.row, report.trials)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    table = ["  ".join(map(str.rjust, row, widths)) for row in rows]
    conclusions = [textwrap.fill(line, len(table[0])) for line in bench.conclusions(report)]
    return "\n".join([*table, "", *conclusions])


def manifest_summary(report: "ManifestReport") -> str:
    lines = [
        f"Pinned {plural(report.files, 'file')} ({format_size(report.bytes)}, "
        f"{plural(report.slices, 'slice')}) in {report.path}.",
        f"Digest {report.digest}.",
        f"{format_duration(report.seconds)}, {plural(report.requests, 'request')}.",
        *row_lines(report.rows),
        *failure_report(report.failures, "The manifest leaves them out."),
    ]
    if report.path is None:
        lines[:2] = ["No file could be pinned, so no manifest was written."]
    return "\n".join(lines)


def verify_summary(report: "VerifyReport") -> str:
    outcome = f"{report.failed:,} failed" if report.failed else "none failed"
    lines = [
        f"Checked {plural(report.files, 'file')} ({format_size(report.bytes)}) in {report.dest} "
        f"in {format_duration(report.seconds)}: {outcome}."
    ]
    if report.without_md5:
        lines.append(
            f"{plural(report.without_md5, 'file')} had no checksum from an earlier release, "
            "and passed on size and modification time alone."
        )
    repair = "Run the download again to repair them."
    if report.read_only:
        repair = "To repair them, run verify and then the download as a user who may write there."
    lines += failure_report(report.failures, repair)
    return "\n".join(lines)


def inspect_summary(report: "InspectReport") -> str:
    sizes = report.sizes
    facts = {
        "Source": report.source,
        "Dataset": report.dataset,
        "Digest": report.digest,
        "Files": f"{report.files:,}",
        "Bytes": f"{report.bytes:,} ({format_size(report.bytes)})",
        "Sizes": sizes
        and "{} to {}, median {}; 90% from {} to {}".format(
            *map(format_size, (sizes.min, sizes.max, sizes.median, sizes.p05, sizes.p95))
        ),
        "Slices": f"{report.slices:,} of up to {plural(report.slice_size, 'file')}",
    }
    lines = [f"{name:8} {value}" for name, value in facts.items() if value]
    lines += row_lines(report.rows)
    classes = [(name or "(empty)", files, size) for name, files, size in report.classes]
    lines += _table(report.by or "", classes[:_CLASSES_SHOWN])
    if len(classes) > _CLASSES_SHOWN:
        lines.append(f"These are the largest {_CLASSES_SHOWN} of {len(classes):,}. --json has all.")
    for heading, groups, nameless in (
        ("Type", report.types, "(none)"),
        ("Folder", report.folders, "(top)"),
    ):
        rows = [(name or nameless, files, size) for name, files, size in groups[:_GROUPS_SHOWN]]
        if others := report.files - sum(row[1] for row in rows):
            rows.append(("(all others)", others, report.bytes - sum(row[2] for row in rows)))
        lines += _table(heading, rows)
    count = len(report.nodes)
    lines += _table("Shard", [(f"{k}/{count}", *share) for k, share in enumerate(report.nodes)])
    if report.packing:
        lines.append(f"\n{report.packing}")
    return "\n".join(lines)


def _table(heading: str, rows: list[tuple[str, int, int]]) -> Iterator[str]:
    if rows:
        yield f"\n{'Files':>11} {'Size':>11}  {heading}"
    for name, files, size in rows:
        one_line = name.replace("\n", "\\n")
        yield f"{files:11,} {format_size(size):>11}  {one_line}"


def failure_report(failures: Sequence["Failure"], consequence: str) -> Iterator[str]:
    if failures:
        yield from failure_lines(failures)
        yield f"{consequence} --json lists them all."

"""Results in words, where several commands share them."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from stager.files import SWITCH_PREFIX
from stager.units import format_duration, format_size, plural

if TYPE_CHECKING:
    from stager import Failure, Publication, Report, RestoreReport, SaveReport, UploadReport

_EXAMPLES = 5


def one_line(text: str) -> str:
    return text.replace("\n", "\\n")


def files_of(count: int, size: int | None) -> str:
    return plural(count, "file") + ("" if size is None else f" ({format_size(size)})")


def requests_of(report: "Report | UploadReport | SaveReport | Publication") -> str:
    throttled = f", {report.throttled:,} throttled" if report.throttled else ""
    return plural(report.requests, "request") + throttled


def signed(names: Mapping[str, Iterable[str]]) -> list[str]:
    """Lines such as "+ a.jpg", from the names for each sign."""
    return [f"{sign} {one_line(name)}" for sign in names for name in names[sign]]


def aligned(rows: Sequence[Sequence[str]], pad: Callable[[str, int], str]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(pad, row, widths)).rstrip() for row in rows]


def restore_summary(report: "RestoreReport", wanted: str | None = None) -> str:
    if report.name is None:
        named = f" named {wanted!r}" if wanted else ""
        return f"There is no checkpoint{named} yet in {report.source}."
    return f"Restored {report.name}. {download_summary(report)}"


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
    # A run with --switch that fails leaves its failures file with the new content, beside DEST.
    is_unswitched = report.failed and f"/{SWITCH_PREFIX}" in (report.failures_file or "")
    files = f"{of}{plural(report.files, 'file')}"
    outcome = f"Staged {files} in {report.dest}"
    if is_unswitched:
        outcome = f"{report.dest} is unchanged, since its new content has only {files}"
    lines = [
        f"{outcome} ({', '.join(counts)}).",
        f"{format_size(report.bytes)} in {format_duration(report.seconds)} ({rate}/s), "
        f"{requests_of(report)}.",
    ]
    if report.bytes_from_nodes:
        lines.append(
            f"{format_size(report.bytes_from_storage)} came from storage, and "
            f"{format_size(report.bytes_from_nodes)} from other nodes."
        )
    lines += row_lines(report.rows)
    if report.dataset:
        lines.append(f"Dataset {report.dataset}, digest {report.digest}.")
    is_restore = hasattr(report, "name")  # which has no --prune
    if report.leftovers and not (is_unswitched or is_restore):
        lines.append(
            f"The folder also holds {plural(report.leftovers, 'file')} left over from earlier "
            "selections or other shards. --prune removes those that are safe to remove."
        )
    lines += [*failure_lines(report.failures), *missing_lines(report.missing_names)]
    is_lone = report.files == report.failed == 1  # SOURCE may be that file
    if report.failures_file and (is_unswitched or is_lone):
        lines.append(f"All failures are in {report.failures_file}. Run the same command again.")
    elif report.failures_file:
        which = "missing names" if report.missing else "failures"
        lines.append(f"All {which} are in {report.failures_file}, which --files accepts.")
    return "\n".join(lines)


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


def missing_lines(missing: Sequence["Failure"]) -> Iterator[str]:
    if missing:
        yield f"{len(missing):,} missing, within --allow-missing:"
        yield from _examples(missing, with_details=False)


def failure_lines(failures: Sequence["Failure"]) -> Iterator[str]:
    """Grouped by cause, the largest group first."""
    groups: dict[str, list[Failure]] = {}
    for failure in failures:
        groups.setdefault(failure.cause, []).append(failure)
    for cause, group in sorted(groups.items(), key=lambda item: -len(item[1])):
        shared = len({failure.detail for failure in group}) == 1
        heading = f"{len(group):,} failed, {cause.replace('_', ' ')}:"
        yield f"{heading} {group[0].detail}" if shared else heading
        yield from _examples(group, with_details=not shared)


def failure_report(failures: Sequence["Failure"], consequence: str) -> Iterator[str]:
    if failures:
        yield from failure_lines(failures)
        yield f"{consequence} --json lists them all."


def _examples(failures: Sequence["Failure"], *, with_details: bool) -> Iterator[str]:
    for failure in failures[:_EXAMPLES]:
        detail = f": {failure.detail}" if with_details else ""
        yield f"  {one_line(failure.path)[:200]}{failure.where}{detail}"
    if len(failures) > _EXAMPLES:
        yield f"  and {len(failures) - _EXAMPLES:,} more"

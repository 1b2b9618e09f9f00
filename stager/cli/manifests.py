"""`stager manifest`, `inspect` and `verify`."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any

from typer import Argument

import stager
from stager.cli.output import Output
from stager.cli.parsing import Source, command
from stager.cli.summaries import (
    failure_report,
    files_of,
    missing_lines,
    one_line,
    row_lines,
)
from stager.options import InspectOptions, ManifestOptions, RunOptions
from stager.units import format_duration, format_size, plural

_GROUPS_SHOWN = 8
_CLASSES_SHOWN = 100


@command("manifest", ManifestOptions)
def manifest(
    source: Source,
    out: Annotated[str, Argument(metavar="OUT", help="The file to write, such as train.stager.")],
    **options: Any,
) -> Output:
    """Pin the selection in a manifest, which then serves as SOURCE.

    Names that cannot be pinned are reported and left out, and the exit code is 1.
    """
    report = stager.manifest(source, out, **options)
    if report.path is None:
        why = "Some failures may pass" if report.files else "No file could be pinned"
        lines = [f"{why}, so no manifest was written."]
    else:
        size = f"{format_size(report.bytes)}, {plural(report.slices, 'slice')}"
        pinned = f"Pinned {plural(report.files, 'file')} ({size}) in {report.path}."
        lines = [pinned, f"Digest {report.digest}."]
    lines += [
        f"{format_duration(report.seconds)}, {plural(report.requests, 'request')}.",
        *row_lines(report.rows),
        *failure_report(report.failures, "The manifest leaves them out."),
        *missing_lines(report.missing_names),
    ]
    return Output(report, summary="\n".join(lines), exit_code=1 if report.failed else 0)


@command("inspect", InspectOptions)
def inspect(source: Source, **options: Any) -> Output:
    """Show what is selected, without downloading it."""
    report = stager.inspect(source, **options)
    notes = [f"Wrote {report.html}."] if report.html else []
    notes += failure_report(report.failures, "They are not counted.")
    return Output(report, _inspection(report), "\n".join(notes), 1 if report.failed else 0)


def _inspection(report: "stager.InspectReport") -> str:
    from stager.diagnostics.inspection import tables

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
    classes, types, folders, shares = tables(report, _GROUPS_SHOWN)
    lines += _table(report.by or "", classes[:_CLASSES_SHOWN])
    if len(classes) > _CLASSES_SHOWN:
        lines.append(f"These are the largest {_CLASSES_SHOWN} of {len(classes):,}. --json has all.")
    lines += [*_table("Type", types), *_table("Folder", folders), *_table("Shard", shares)]
    if report.packing:
        lines.append(f"\n{report.packing}")
    return "\n".join(lines)


def _table(heading: str, rows: Sequence[tuple[str, int, int]]) -> Iterator[str]:
    if rows:
        yield f"\n{'Files':>11} {'Size':>11}  {heading}"
    for name, files, size in rows:
        yield f"{files:11,} {format_size(size):>11}  {one_line(name)}"


@command("verify", RunOptions)
def verify(
    dest: Annotated[str, Argument(metavar="DEST", help="A folder that a download filled.")],
    **options: Any,
) -> Output:
    """Recheck the files in a folder, offline.

    The next download repairs whatever is found wrong.
    """
    report = stager.verify(dest, **options)
    outcome = f"{report.failed:,} failed" if report.failed else "none failed"
    lines = [
        f"Checked {files_of(report.files, report.bytes)} in {report.dest} "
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
    return Output(report, summary="\n".join(lines), exit_code=1 if report.failed else 0)

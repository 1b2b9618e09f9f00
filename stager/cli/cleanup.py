"""`stager datasets alias`, `delete` and `gc`."""

import sys
from dataclasses import replace
from typing import Annotated, Any

from typer import Argument, Option, Typer

import stager
from stager.cli import flags
from stager.cli.output import Output, printable
from stager.cli.summaries import failure_report
from stager.options import AliasOptions, DeleteOptions, GcOptions
from stager.units import format_size, plural

app = Typer()

Dataset = Annotated[str, Argument(metavar="NAME:N", help="A version, such as photos:3.")]
_DRY: dict[str, Any] = {"dry_run": True}
_KEPT_BY = {
    "versioning": "That frees no space yet: the account has versioning, so storage keeps them as "
    "previous versions until a lifecycle rule deletes those.",
    "soft_delete": "That frees no space yet: the account has soft delete, so storage keeps them "
    "until its retention period ends.",
}
Yes = Annotated[bool, Option("--yes", "-y", help="Do not ask first.")]


@flags.command(app, AliasOptions)
def alias(
    dataset: Dataset,
    alias: Annotated[str, Argument(metavar="ALIAS", help="A word such as prod.")],
    **options: Any,
) -> Output:
    """Make NAME:ALIAS stand for a version, or move it there."""
    result = stager.alias_dataset(dataset, alias, **options)
    was = f" It was {result.previous}." if result.previous else ""
    return Output(result.as_dict(), summary=f"{result.alias} is {result.dataset or 'gone'}.{was}")


@flags.command(app, DeleteOptions)
def delete(dataset: Dataset, yes: Yes = False, **options: Any) -> Output:
    """Delete a version. Its number is never used again, and gc frees its bytes."""
    if not (yes or options["dry_run"]):
        _confirm(f"Delete {_version(stager.delete_dataset(dataset, **options | _DRY))}?")
    result = stager.delete_dataset(dataset, **options)
    summary = f"Deleted {_version(result)}. `stager datasets gc` frees what no other version needs."
    if result.dry_run:
        summary = f"Would delete {_version(result)}."
    return Output(result.as_dict(), summary=summary)


@flags.command(app, GcOptions)
def gc(yes: Yes = False, **options: Any) -> Output:
    """Free the stored files, packs and manifests that no version needs."""
    if yes or options["dry_run"]:
        report = stager.gc_datasets(**options)
    else:
        report = stager.gc_datasets(**options | _DRY)
        if report.deleted:
            _confirm(f"Delete {_garbage(report)}?")
            report = stager.gc_datasets(**options)
        else:
            report = replace(report, dry_run=False)
    lines = [f"{'Would delete' if report.dry_run else 'Deleted'} {_garbage(report)}."]
    if report.recent:
        lines.append(
            f"{report.recent:,} more ({format_size(report.recent_bytes)}) are spared as younger "
            f"than --older-than {options['older_than']:g}."
        )
    if report.unfinished:
        lines.append(
            f"Spared {plural(report.unfinished, 'unfinished file')} in incoming/, where a "
            "publisher may be writing. They go once they are 12 hours old."
        )
    if report.kept_by:
        lines.append(_KEPT_BY[report.kept_by])
    lines += failure_report(report.failures, "Run gc again.")
    text = printable("\n".join(report.names)) if report.dry_run else ""
    return Output(report.as_dict(), text, "\n".join(lines), 1 if report.failed else 0)


def _version(version: "stager.DatasetVersion") -> str:
    return f"{version.dataset} ({plural(version.files, 'file')}, {format_size(version.bytes)})"


def _garbage(report: "stager.GcReport") -> str:
    blobs = f"{plural(report.deleted, 'blob')} ({format_size(report.bytes)})"
    return f"{blobs} that no version in {report.registry} needs"


def _confirm(question: str) -> None:
    if not sys.stdin.isatty():
        raise stager.UsageError(f"{question} There is no terminal to ask on, so add --yes.")
    print(printable(f"{question} [y/N] "), end="", file=sys.stderr, flush=True)
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise stager.StagerError("Nothing was deleted.")

"""`stager publish`, `register` and `datasets`."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

import stager
from stager.cli.output import Output, printable, say
from stager.cli.parsing import Source, command
from stager.cli.summaries import (
    aligned,
    failure_report,
    files_of,
    missing_lines,
    one_line,
    requests_of,
    signed,
)
from stager.options import (
    AliasOptions,
    CatalogOptions,
    DeleteOptions,
    GcOptions,
    ListDatasetsOptions,
    PublishOptions,
    RegisterOptions,
)
from stager.units import format_duration, format_size, plural

if TYPE_CHECKING:
    from stager import DatasetVersion, Difference, Publication

Name = Annotated[str, Argument(metavar="NAME", help="The dataset: letters, digits, ., - and _.")]
Dataset = Annotated[str, Argument(metavar="NAME:N", help="A version, such as photos:3.")]
Yes = Annotated[bool, Option("--yes", "-y", help="Do not ask first.")]

_DRY: dict[str, Any] = {"dry_run": True}
_KEPT_BY = {
    "versioning": "That frees no space yet: the account has versioning, so storage keeps them as "
    "previous versions until a lifecycle rule deletes those.",
    "soft_delete": "That frees no space yet: the account has soft delete, so storage keeps them "
    "until its retention period ends.",
}
_GUARANTEES = {
    "bytes_kept": "bytes kept: the registry holds this version's content",
    "changes_detected": "changes detected: a file that was changed or deleted since fails by name",
}


@command("publish", PublishOptions)
def publish(source: Source, name: Name, **options: Any) -> Output:
    """Store the selected files as the next version of a dataset.

    Only content that the dataset lacks is sent, and older versions keep their bytes.
    """
    result = stager.publish(source, name, **options)
    return Output(result, result.dataset, _publication(result))


@command("register", RegisterOptions)
def register(source: Source, name: Name, **options: Any) -> Output:
    """Make a version of files that stay where they are.

    Nothing is copied but the list given with --files, which is kept as NAME:VERSION/labels.
    """
    result = stager.register(source, name, **options)
    return Output(result, result.dataset, _publication(result))


@command("datasets list", ListDatasetsOptions)
def list_versions(
    name: Annotated[str | None, Argument(metavar="[NAME]", help="Only this dataset.")] = None,
    **options: Any,
) -> Output:
    """List the versions in the registry."""
    versions = stager.list_datasets(name, **options)
    if not versions:
        say("No version has these tags." if options["tags"] else "The registry holds no datasets.")
    listed = {"versions": [version.as_dict() for version in versions]}
    return Output(listed, _table(versions))


@command("datasets show", CatalogOptions)
def show(
    dataset: Annotated[str, Argument(metavar="NAME[:VERSION]", help="By default, the latest.")],
    **options: Any,
) -> Output:
    """Describe one version, and say what it guarantees."""
    version = stager.show_dataset(dataset, **options)
    return Output(version, _details(version))


@command("datasets diff", CatalogOptions)
def diff(
    old: Annotated[
        str, Argument(metavar="OLD", help="A version, such as photos:1, or a manifest.")
    ],
    new: Annotated[str, Argument(metavar="NEW", help="Another, such as photos:latest.")],
    **options: Any,
) -> Output:
    """Name the files that were added (+), removed (-), changed (~) or relabelled (*)."""
    difference = stager.diff_datasets(old, new, **options)
    return Output(difference, _changes(difference), _change_counts(difference))


@command("datasets alias", AliasOptions)
def alias(
    dataset: Dataset,
    alias: Annotated[str, Argument(metavar="ALIAS", help="A word such as prod.")],
    **options: Any,
) -> Output:
    """Make NAME:ALIAS stand for a version, or move it there."""
    result = stager.alias_dataset(dataset, alias, **options)
    was = f" It was {result.previous}." if result.previous else ""
    return Output(result, summary=f"{result.alias} is {result.dataset or 'gone'}.{was}")


@command("datasets delete", DeleteOptions)
def delete(dataset: Dataset, yes: Yes = False, **options: Any) -> Output:
    """Delete a version. Its number is never used again, and gc frees its bytes."""
    if not (yes or options["dry_run"]):
        _confirm(f"Delete {_version(stager.delete_dataset(dataset, **options | _DRY))}?")
    result = stager.delete_dataset(dataset, **options)
    summary = f"Deleted {_version(result)}. `stager datasets gc` frees what no other version needs."
    if result.dry_run:
        summary = f"Would delete {_version(result)}."
    return Output(result, summary=summary)


@command("datasets gc", GcOptions)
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
    text = "\n".join(report.names) if report.dry_run else ""
    return Output(report, text, "\n".join(lines), 1 if report.failed else 0)


def _publication(result: "Publication") -> str:
    size = f"{plural(result.files, 'file')}, {format_size(result.bytes)}"
    if result.new:
        lines = [f"Made {result.dataset} ({size}), digest {result.digest}."]
    else:
        lines = [f"{result.dataset} already has this content ({size}), so there is no new version."]
    sent = f"Uploaded {files_of(result.uploaded, result.uploaded_bytes)}"
    took = f"{format_duration(result.seconds)}, {requests_of(result)}"
    lines.append(f"{sent if result.uploaded else 'Copied no data'} in {took}.")
    lines += missing_lines(result.missing_names)
    if result.labels:
        lines.append(f"{one_line(result.labels)} is kept as {result.dataset}/labels.")
    if result.asset:
        lines.append(f"AzureML jobs can take {result.asset} as an input.")
    return "\n".join(lines)


def _table(versions: Sequence["DatasetVersion"]) -> str:
    if not versions:
        return ""
    rows = [["DATASET", "CREATED", "FILES", "SIZE", "GUARANTEE", "ALIASES", "TAGS"]]
    rows += [
        [
            version.dataset,
            version.created,
            f"{version.files:,}",
            format_size(version.bytes),
            version.guarantee.replace("_", " "),
            ", ".join(version.aliases),
            _tags(version),
        ]
        for version in versions
    ]
    return "\n".join(aligned(rows, str.ljust))


def _details(version: "DatasetVersion") -> str:
    facts = {
        "Dataset": version.dataset,
        "Aliases": ", ".join(version.aliases),
        "Description": version.description,
        "Tags": _tags(version),
        "Created": version.created,
        "Files": f"{version.files:,} ({format_size(version.bytes)})",
        "Guarantee": _GUARANTEES[version.guarantee],
        "Packs": "its small files lie in packs" if version.packed else "",
        "Digest": version.digest,
        "Source": version.source,
        "Manifest": version.manifest,
        "Labels": version.labels and f"{version.labels}, as {version.dataset}/labels",
    }
    return "\n".join(
        f"{title:<13}" + text.replace("\n", "\n" + " " * 13)
        for title, text in facts.items()
        if text
    )


def _changes(difference: "Difference") -> str:
    lines = signed({"+": difference.added, "-": difference.removed, "~": difference.changed})
    for path, changes in difference.label_changes.items():
        cells = (
            f"{column}: {cell['old']!r} -> {cell['new']!r}" for column, cell in changes.items()
        )
        lines.append(f"* {path} ({'; '.join(cells)})")
    return "\n".join(map(one_line, lines))


def _change_counts(difference: "Difference") -> str:
    labels = " The labels file differs." if difference.labels_changed else ""
    if difference.relabelled:
        labels += f" {plural(len(difference.relabelled), 'file')} relabelled."
    return (
        f"From {difference.old} to {difference.new}: {len(difference.added):,} added, "
        f"{len(difference.removed):,} removed, {len(difference.changed):,} changed, "
        f"{difference.unchanged:,} unchanged.{labels}"
    )


def _tags(version: "DatasetVersion") -> str:
    return one_line(", ".join(f"{key}={value}" for key, value in version.tags.items()))


def _version(version: "DatasetVersion") -> str:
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

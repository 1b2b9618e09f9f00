"""`stager publish`, `stager register` and `stager datasets`."""

from typing import Annotated, Any

from typer import Argument, Option, Typer

import stager
from stager.cli import flags, registry_summaries
from stager.cli.output import print_json, print_result, printable, reported_errors, say
from stager.errors import UsageError

app = Typer()
datasets = Typer(no_args_is_help=True, help="List, show and compare registered versions.")
app.add_typer(datasets, name="datasets")

Name = Annotated[str, Argument(metavar="NAME", help="The dataset: letters, digits, - and _.")]
Tags = Annotated[
    list[str] | None, Option("--tag", metavar="K=V", help="Tag the version. Can be repeated.")
]
Description = Annotated[str, Option(metavar="TEXT", help="What this version is.")]
AzureML = Annotated[
    bool, Option("--azureml", help="Also record the manifest as an AzureML data asset.")
]
_GLOBS = [flag for flag in flags.SELECTION if flag.name in ("include", "exclude")]


@app.command()
@flags.with_flags(_GLOBS, flags.CONNECTION)
def publish(
    folder: Annotated[str, Argument(metavar="FOLDER", help="The local folder to upload.")],
    name: Name,
    tags: Tags = None,
    description: Description = "",
    azureml: AzureML = False,
    timeout: flags.Timeout = None,
    as_json: flags.Json = False,
    **options: Any,
) -> None:
    """Upload a folder as the next version of a dataset.

    Only content that the dataset lacks is sent, and older versions keep their bytes.
    """
    options |= {"description": description, "azureml": azureml, "timeout": timeout}
    with reported_errors(as_json):
        result = stager.publish(folder, name, tags=_pairs(tags), **options)
    say(registry_summaries.publication(result))
    _print(result.as_dict(), result.dataset, as_json)


@app.command()
@flags.with_flags(flags.SELECTION, flags.CONNECTION)
def register(
    source: flags.Source,
    name: Name,
    tags: Tags = None,
    description: Description = "",
    azureml: AzureML = False,
    timeout: flags.Timeout = None,
    as_json: flags.Json = False,
    **options: Any,
) -> None:
    """Make a version of files that stay where they are.

    Nothing is copied but the list given with --files, which is kept as NAME:VERSION/labels.
    """
    options |= {"description": description, "azureml": azureml, "timeout": timeout}
    with reported_errors(as_json):
        result = stager.register(source, name, tags=_pairs(tags), **options)
    say(registry_summaries.publication(result))
    _print(result.as_dict(), result.dataset, as_json)


@datasets.command("list")
@flags.with_flags(flags.CONNECTION)
def list_versions(
    name: Annotated[str | None, Argument(metavar="[NAME]", help="Only this dataset.")] = None,
    tags: Annotated[
        list[str] | None,
        Option("--tag", metavar="K=V", help="Only versions with this tag. Can be repeated."),
    ] = None,
    timeout: flags.Timeout = None,
    as_json: flags.Json = False,
    **options: Any,
) -> None:
    """List the versions in the registry."""
    with reported_errors(as_json):
        versions = stager.list_datasets(name, tags=_pairs(tags), timeout=timeout, **options)
    if not versions:
        say("No version has these tags." if tags else "The registry holds no datasets.")
    listed = {"versions": [version.as_dict() for version in versions]}
    _print(listed, registry_summaries.table(versions), as_json)


@datasets.command()
@flags.with_flags(flags.CONNECTION)
def show(
    dataset: Annotated[str, Argument(metavar="NAME[:VERSION]", help="By default, the latest.")],
    timeout: flags.Timeout = None,
    as_json: flags.Json = False,
    **options: Any,
) -> None:
    """Describe one version, and say what it guarantees."""
    with reported_errors(as_json):
        version = stager.show_dataset(dataset, timeout=timeout, **options)
    _print(version.as_dict(), registry_summaries.details(version), as_json)


@datasets.command()
@flags.with_flags(flags.CONNECTION)
def diff(
    old: Annotated[str, Argument(metavar="OLD", help="A version, such as photos:1.")],
    new: Annotated[str, Argument(metavar="NEW", help="Another, such as photos:latest.")],
    timeout: flags.Timeout = None,
    as_json: flags.Json = False,
    **options: Any,
) -> None:
    """Name the files that were added (+), removed (-) or changed (~) between two versions."""
    with reported_errors(as_json):
        difference = stager.diff_datasets(old, new, timeout=timeout, **options)
    _print(difference.as_dict(), registry_summaries.changes(difference), as_json)
    say(registry_summaries.change_counts(difference))


def _pairs(tags: list[str] | None) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for tag in tags or ():
        key, equals, value = tag.partition("=")
        if not equals:
            raise UsageError(f"--tag takes KEY=VALUE, such as split=train, not {tag[:80]!r}.")
        if pairs.setdefault(key, value) != value:
            raise UsageError(f"--tag gives {key[:80]!r} two values. A key has only one.")
    return pairs


def _print(result: dict[str, Any], text: str, as_json: bool) -> None:
    if as_json:
        print_json(result)
    elif text:
        print_result(printable(text))

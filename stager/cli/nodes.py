"""`stager hook`, `stager wait` and `stager recipe`."""

from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option, Typer

import stager
from stager.cli import flags
from stager.cli.output import print_json, print_result, reported_errors, say
from stager.cli.summaries import download_summary

if TYPE_CHECKING:
    from stager.node.outcome import DatasetOutcome

app = Typer()

Config = Annotated[
    str, Argument(metavar="CONFIG.toml", help="The datasets, one [[dataset]] table for each.")
]


@app.command()
def hook(config: Config, timeout: flags.Timeout = None, as_json: flags.Json = False) -> None:
    """Download or mount every dataset in a config.

    Made for a node's start-up: it is safe at every boot, and from every rank at once.
    """
    with reported_errors(as_json):
        try:
            report = stager.hook(config, timeout=timeout)
        except stager.StagerError as error:
            _summarise(error.report.datasets if error.report else [])
            raise
    _summarise(report.datasets)
    if as_json:
        print_json(report.as_dict())
    raise Exit(report.exit_code)


def _summarise(datasets: "list[DatasetOutcome]") -> None:
    for dataset in datasets:
        if not dataset.error:
            say(download_summary(dataset.report) if dataset.report else f"Mounted {dataset.dest}.")


@app.command()
def wait(
    dest: Annotated[str, Argument(metavar="DEST", help="A folder being staged, or a mount point.")],
    timeout: Annotated[
        float | None,
        Option(metavar="SECONDS", help="Give up after this long, with exit code 5. 0 looks once."),
    ] = None,
    as_json: flags.Json = False,
) -> None:
    """Block until a folder is ready.

    If the run that stages it fails, this ends with the same exit code.
    """
    with reported_errors(as_json):
        ready = stager.wait(dest, timeout=timeout)
    say(f"{ready.dest} is ready.")
    if as_json:
        print_json(ready.as_dict())


@app.command()
def recipe(
    kind: Annotated[
        str, Argument(metavar="KIND", help="systemd, cloud-init, kubernetes, slurm or azureml.")
    ],
    config: Config,
    command: Annotated[
        str | None,
        Option(metavar="TEXT", help="The shell command that trains once the data is ready."),
    ] = None,
    nodes: Annotated[int | None, Option(metavar="N", help="How many nodes the job has.")] = None,
    image: Annotated[
        str | None, Option(metavar="NAME", help="A container image that has stager in it.")
    ] = None,
    workload: Annotated[
        str | None,
        Option(metavar="job|pod|daemonset", help="What to make on Kubernetes. By default, job."),
    ] = None,
    package: Annotated[
        str | None,
        Option(metavar="URL", help="For cloud-init: a wheel or repository of stager to install."),
    ] = None,
    as_json: flags.Json = False,
) -> None:
    """Print what runs a config's hook on a platform."""
    with reported_errors(as_json):
        made = stager.recipe(
            kind,
            config,
            command=command,
            nodes=nodes,
            image=image,
            workload=workload,
            package=package,
        )
    if as_json:
        print_json(made.as_dict())
    else:
        print_result(made.text, end="")

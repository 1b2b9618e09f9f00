"""`stager download`."""

from typing import Annotated, Any

from typer import Argument, Exit, Option, Typer

import stager
from stager.cli import flags
from stager.cli.output import mute_summary_log, print_json, reported_errors, say
from stager.cli.summaries import download_summary

app = Typer()


@app.command()
@flags.with_flags(flags.SELECTION, flags.CONNECTION)
def download(
    source: flags.Source,
    dest: Annotated[str, Argument(metavar="DEST", help="The folder where files land.")],
    prune: Annotated[
        bool,
        Option("--prune", help="Remove files that stager put in DEST and are no longer selected."),
    ] = False,
    checksum: flags.Checksum = True,
    timeout: flags.Timeout = None,
    processes: Annotated[
        str, Option(metavar="N|auto", help="How many processes fetch. auto adds them as needed.")
    ] = "auto",
    as_json: flags.Json = False,
    **options: Any,
) -> None:
    """Stage the selected files in a folder.

    Running the same command again finishes the job, and skips what is already right.
    """
    mute_summary_log()
    options |= {"prune": prune, "checksum": checksum, "timeout": timeout, "processes": processes}
    with reported_errors(as_json):
        report = stager.download(source, dest, **options)
    say(download_summary(report))
    if as_json:
        print_json(report.as_dict())
    raise Exit(1 if report.failed else 0)

"""`stager manifest`, `stager inspect` and `stager verify`."""

from typing import Annotated, Any

from typer import Argument, Exit, Option, Typer

import stager
from stager.cli import flags
from stager.cli.manifest_summaries import manifest_summary
from stager.cli.output import print_json, reported_errors, say

app = Typer()


@app.command()
@flags.with_flags(flags.SELECTION, flags.CONNECTION)
def manifest(
    source: flags.Source,
    out: Annotated[str, Argument(metavar="OUT", help="The file to write, such as train.stager.")],
    slice_size: Annotated[
        int | None, Option(metavar="N", help="Entries in each slice. By default, 1,000.")
    ] = None,
    timeout: flags.Timeout = None,
    as_json: flags.Json = False,
    **options: Any,
) -> None:
    """Pin the selected files in a manifest, which then serves as SOURCE.

    Names that cannot be pinned are reported and left out, and the exit code is 1.
    """
    with reported_errors(as_json):
        report = stager.manifest(source, out, slice_size=slice_size, timeout=timeout, **options)
    say(manifest_summary(report))
    if as_json:
        print_json(report.as_dict())
    raise Exit(1 if report.failed else 0)

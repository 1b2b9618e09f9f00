"""`stager manifest`, `stager inspect` and `stager verify`."""

from typing import Annotated, Any

from typer import Argument, Exit, Option, Typer

import stager
from stager.cli import flags
from stager.cli.manifest_summaries import (
    failure_report,
    inspect_summary,
    manifest_summary,
    verify_summary,
)
from stager.cli.output import (
    mute_summary_log,
    print_json,
    print_result,
    printable,
    reported_errors,
    say,
)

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
    mute_summary_log()
    with reported_errors(as_json):
        report = stager.manifest(source, out, slice_size=slice_size, timeout=timeout, **options)
    say(manifest_summary(report))
    if as_json:
        print_json(report.as_dict())
    raise Exit(1 if report.failed else 0)


@app.command()
@flags.with_flags(flags.SELECTION, flags.CONNECTION)
def inspect(
    source: flags.Source,
    nodes: Annotated[
        int | None, Option(metavar="N", help="Show the share that --shard gives each of N nodes.")
    ] = None,
    html: Annotated[
        str | None, Option(metavar="FILE", help="Also write a page with charts and samples.")
    ] = None,
    timeout: flags.Timeout = None,
    as_json: flags.Json = False,
    **options: Any,
) -> None:
    """Show what is selected, without downloading it."""
    with reported_errors(as_json):
        report = stager.inspect(source, nodes=nodes, html=html, timeout=timeout, **options)
    if as_json:
        print_json(report.as_dict())
    else:
        print_result(printable(inspect_summary(report)))
    if report.html:
        say(f"Wrote {report.html}.")
    if report.failed:
        say("\n".join(failure_report(report.failures, "They are not counted.")))
    raise Exit(1 if report.failed else 0)


@app.command()
def verify(
    dest: Annotated[str, Argument(metavar="DEST", help="A folder that a download filled.")],
    timeout: flags.Timeout = None,
    as_json: flags.Json = False,
) -> None:
    """Recheck the files in a folder, offline.

    The next download repairs whatever is found wrong.
    """
    mute_summary_log()
    with reported_errors(as_json):
        report = stager.verify(dest, timeout=timeout)
    say(verify_summary(report))
    if as_json:
        print_json(report.as_dict())
    raise Exit(1 if report.failed else 0)

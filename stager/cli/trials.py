"""`stager bench` and `stager demo`."""

from typing import Annotated, Any

from typer import Argument, Option, Typer

import stager
from stager.cli import flags
from stager.cli.output import print_json, print_result, reported_errors, say
from stager.cli.summaries import bench_summary, download_summary

app = Typer()


@app.command()
@flags.with_flags(flags.SELECTION, flags.CONNECTION)
def bench(
    source: Annotated[
        str | None, Argument(metavar="SOURCE", help="As for download. None with --simulate.")
    ] = None,
    seconds: Annotated[float, Option(metavar="S", help="Run for about this long.")] = 30,
    max_bytes: Annotated[str, Option(metavar="SIZE", help="Read at most this much.")] = "20G",
    dest: Annotated[
        str, Option(metavar="FOLDER", help="A folder on the disk to try. Nothing is left there.")
    ] = ".",
    simulate: Annotated[
        bool, Option("--simulate", help="Measure the built-in simulator, with no account.")
    ] = False,
    checksum: flags.Checksum = True,
    html: Annotated[str | None, Option(metavar="FILE", help="Also write a page of plots.")] = None,
    as_json: flags.Json = False,
    **options: Any,
) -> None:
    """Measure download throughput, and name the bottleneck."""
    options |= {"seconds": seconds, "max_bytes": max_bytes, "dest": dest, "html": html}
    with reported_errors(as_json):
        report = stager.bench(source, simulate=simulate, checksum=checksum, **options)
    if as_json:
        print_json(report.as_dict())
    else:
        print_result(bench_summary(report))


@app.command()
def demo(as_json: flags.Json = False) -> None:
    """See a download at work, with no account."""
    from stager.aio.demonstration import LABELLED, PHOTOS, REQUEST_LIMIT

    say(
        f"A simulated container holds {PHOTOS:,} photos, and refuses more than {REQUEST_LIMIT} "
        f"requests a second.\nStaging the {LABELLED:,} that a labels CSV names...\n"
    )
    with reported_errors(as_json):
        report = stager.demo()
    say(
        f"{download_summary(report)}\nEvery byte was checked, and the folder removed.\n\n"
        "On your own data:\n\n"
        '  stager download "https://ACCOUNT.blob.core.windows.net/CONTAINER/PREFIX?SAS" photos '
        "--files labels.csv"
    )
    if as_json:
        print_json(report.as_dict())

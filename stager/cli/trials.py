"""`stager bench` and `stager demo`."""

from typing import Annotated, Any

from typer import Argument, Typer

import stager
from stager.cli import flags
from stager.cli.output import Output, say
from stager.cli.summaries import bench_summary, download_summary
from stager.options import BenchOptions, ProgressOptions
from stager.units import format_duration

app = Typer()


@flags.command(app, BenchOptions)
def bench(
    source: Annotated[
        str | None, Argument(metavar="SOURCE", help="As for download. None with --simulate.")
    ] = None,
    **options: Any,
) -> Output:
    """Measure download throughput, and name the bottleneck."""
    report = stager.bench(source, **options)
    return Output(report.as_dict(), bench_summary(report))


@flags.command(app, ProgressOptions)
def demo() -> Output:
    """See a download at work, with no account."""
    from stager.diagnostics.demo import LABELLED, PHOTOS, REQUEST_LIMIT

    say(
        f"A simulated container holds {PHOTOS:,} photos, and refuses more than {REQUEST_LIMIT} "
        f"requests a second.\nStaging the {LABELLED:,} that a labels CSV names...\n"
    )
    report = stager.demo()
    summary = (
        f"{download_summary(report)}\n\nThen they were packed with `stager publish --pack`, and "
        f"staged again: {report.packed_requests:,} requests in place of {report.requests:,}, "
        f"in {format_duration(report.packed_seconds)}.\n"
        "Every byte was checked, and the folder removed.\n\n"
        "On your own data:\n\n"
        '  stager download "https://ACCOUNT.blob.core.windows.net/CONTAINER/PREFIX?SAS" photos '
        "--files labels.csv"
    )
    return Output(report.as_dict(), summary=summary)

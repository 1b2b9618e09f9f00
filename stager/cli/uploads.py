"""`stager upload`."""

import signal
import threading
from typing import Annotated, Any

from typer import Argument, Typer

import stager
from stager.cli import flags
from stager.cli.output import Output, printable
from stager.cli.summaries import failure_report
from stager.options import UploadOptions
from stager.units import format_duration, format_size, plural

app = Typer()


@flags.command(app, UploadOptions)
def upload(
    source: Annotated[str, Argument(metavar="FOLDER|FILE", help="What to send.")],
    url: Annotated[str, Argument(metavar="URL", help="A container or a prefix in Blob storage.")],
    **options: Any,
) -> Output:
    """Send checkpoints and outputs to Blob storage, under their own names.

    Only what is new or changed is sent, and nothing is deleted.
    """
    stop = threading.Event()
    if options["every"]:
        signal.signal(signal.SIGTERM, lambda *_: stop.set())
    report = stager.upload(source, url, stop=stop, **options)
    text = printable("\n".join(report.names)) if report.dry_run else ""
    return Output(report.as_dict(), text, _summary(report), 1 if report.failed else 0)


def _summary(report: "stager.UploadReport") -> str:
    files = f"{plural(report.uploaded, 'file')} ({format_size(report.bytes)}) to {report.url}"
    skipped = f", {report.skipped:,} already there" if report.skipped else ""
    if report.dry_run:
        lines = [f"Would upload {files}{skipped}."]
    else:
        throttled = f", {report.throttled:,} throttled" if report.throttled else ""
        passes = f", {report.passes:,} passes" if report.passes > 1 else ""
        lines = [
            f"Uploaded {files}{skipped}.",
            f"{format_duration(report.seconds)}{passes}, "
            f"{plural(report.requests, 'request')}{throttled}.",
        ]
    return "\n".join([*lines, *failure_report(report.failures, "They are not uploaded.")])

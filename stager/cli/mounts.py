"""`stager mount` and `stager unmount`."""

import logging
import os
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option, Typer

import stager
from stager.cli import flags
from stager.cli.output import Output, reported_errors
from stager.cli.verbosity import Quiet, Verbose, log, set_verbosity
from stager.options import MountOptions, Options
from stager.units import format_size, plural

if TYPE_CHECKING:
    from stager.reading.fuse.status import MountStatus

app = Typer()
Mountpoint = Annotated[str, Argument(metavar="MOUNTPOINT", help="The folder that shows the files.")]


@flags.command(app, MountOptions)
def mount(
    source: flags.Source,
    mountpoint: Mountpoint,
    daemon: Annotated[
        bool, Option("--daemon", help="Return once the mount is usable, and leave it running.")
    ] = False,
    as_json: bool = False,
    **options: Any,
) -> None:
    """Show the selected files as a read-only folder, and fetch them as they are read.

    Without --daemon it runs until it is unmounted or interrupted.
    """
    from stager.blocking import run
    from stager.node.refusals import record_refusal

    try:
        _mount(source, mountpoint, Options(MountOptions, options), daemon, as_json)
    except stager.StagerError as error:
        run(record_refusal([mountpoint], error))
        raise


def _mount(source: str, mountpoint: str, parsed: Options, daemon: bool, as_json: bool) -> None:
    from stager.blocking import run
    from stager.node.readiness import mount_standing
    from stager.reading.fuse.launching import MountRequest, mount_folder, start_daemon

    def announce(status: "MountStatus") -> None:
        Output(status.as_dict(), summary=_summary(status)).show(as_json)

    if daemon:
        announce(status := run(start_daemon(source, mountpoint, parsed)))
        raise Exit(1 if mount_standing(status, mountpoint).trouble else 0)
    from stager.reading.fuse.serving import serve

    os.umask(0o022)  # so that --allow-other holds for a filled copy
    if log.level == logging.NOTSET:  # in the foreground, stderr is the mount's log
        log.setLevel(logging.INFO)
    serve(MountRequest(source, mount_folder(mountpoint), parsed, "foreground"), announce)


@app.command()
def unmount(mountpoint: Mountpoint, quiet: Quiet = False, verbose: Verbose = 0) -> None:
    """Take away a mount, also one whose process has died. The cache stays."""
    with reported_errors():
        set_verbosity(quiet, verbose)
        stager.unmount(mountpoint)


def _summary(status: "MountStatus") -> str:
    size = "" if status.bytes is None else f" ({format_size(status.bytes)})"
    lines = [f"Mounted {plural(status.present, 'file')}{size} at {status.mountpoint}."]
    if status.dataset:
        lines.append(f"Dataset {status.dataset}, digest {status.digest}.")
    if lacking := status.absent + status.unusable:
        lines.append(f"{plural(lacking, 'name')} cannot be read.")
    if not status.confirmed:
        lines.append("Its names are still being checked. `stager wait` returns once all are.")
    if status.fill_error:
        lines.append(f"Not filling. {status.fill_error}")
    if status.log:
        lines.append(f"Problems are logged in {status.log}.")
    return "\n".join(lines)

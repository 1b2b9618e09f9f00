"""`stager download`, `upload`, `checkpoint`, `mount` and `unmount`."""

import logging
import os
import signal
import threading
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

import stager
from stager.cli.output import Output, log
from stager.cli.parsing import Source, command
from stager.cli.summaries import (
    download_summary,
    failure_lines,
    failure_report,
    files_of,
    requests_of,
    restore_summary,
    signed,
)
from stager.options import (
    DownloadOptions,
    ListCheckpointsOptions,
    MountOptions,
    Options,
    RestoreOptions,
    SaveOptions,
    UploadOptions,
)
from stager.units import format_duration, format_size, plural

if TYPE_CHECKING:
    from stager.destination.mount_status import MountStatus

Url = Annotated[str, Argument(metavar="URL", help="The run's prefix in Blob storage.")]
Mountpoint = Annotated[str, Argument(metavar="MOUNTPOINT", help="The folder that shows the files.")]


@command("download", DownloadOptions)
def download(
    source: Source,
    dest: Annotated[str, Argument(metavar="DEST", help="The folder where files land.")],
    **options: Any,
) -> Output:
    """Stage the selected files in a folder.

    Running the same command again finishes the job, and skips what is already right.
    """
    report = stager.download(source, dest, **options)
    if not options["dry_run"]:
        return Output(report, summary=download_summary(report), exit_code=1 if report.failed else 0)
    assert isinstance(report, stager.Preview)
    text = "\n".join(signed({"+": report.to_fetch, "-": report.to_prune}))
    return Output(report, text, _preview_summary(report), 1 if report.failed else 0)


def _preview_summary(report: "stager.Preview") -> str:
    counts = [f"fetch {report.downloaded:,} ({format_size(report.bytes)})"]
    if report.cached:
        counts.append(f"take {report.cached:,} from the cache")
    counts += [f"keep {report.skipped - report.cached:,}", f"prune {report.pruned:,}"]
    lines = [
        f"Of {plural(report.files, 'file')} for {report.dest}, a download would "
        f"{', '.join(counts)}, with about {plural(report.requests, 'request')}."
    ]
    if report.bytes > report.free_bytes:
        lines.append(f"The disk has only {format_size(report.free_bytes)} free.")
    if report.leftovers:
        lines.append(f"{plural(report.leftovers, 'file')} of earlier selections would stay.")
    if report.missing:
        lines.append(f"{plural(report.missing, 'name')} would be missing, as allowed.")
    return "\n".join([*lines, *failure_lines(report.failures), "Nothing was changed."])


@command("upload", UploadOptions)
def upload(
    source: Annotated[str, Argument(metavar="FOLDER|FILE", help="What to send.")],
    url: Annotated[str, Argument(metavar="URL", help="A container or a prefix in Blob storage.")],
    **options: Any,
) -> Output:
    """Send a folder or a file to Blob storage.

    Only what is new or changed is sent, and nothing is deleted.
    """
    stop = threading.Event()
    if options["every"]:
        signal.signal(signal.SIGTERM, lambda *_: stop.set())
    report = stager.upload(source, url, stop=stop, **options)
    files = f"{files_of(report.uploaded, report.bytes)} to {report.url}"
    skipped = f", {report.skipped:,} already there" if report.skipped else ""
    if report.dry_run:
        lines = [f"Would upload {files}{skipped}."]
    else:
        passes = f", {report.passes:,} passes" if report.passes > 1 else ""
        took = f"{format_duration(report.seconds)}{passes}, {requests_of(report)}"
        lines = [f"Uploaded {files}{skipped}.", f"{took}."]
    lines += failure_report(report.failures, "They are not uploaded.")
    text = "\n".join(report.names) if report.dry_run else ""
    return Output(report, text, "\n".join(lines), 1 if report.failed else 0)


@command("checkpoint save", SaveOptions)
def save(
    folder: Annotated[str, Argument(metavar="FOLDER", help="The checkpoint is named after it.")],
    url: Url,
    **options: Any,
) -> Output:
    """Store a folder as a checkpoint. It exists once all of it has arrived."""
    report = stager.save_checkpoint(folder, url, **options)
    if report.url is None:
        return Output(report, summary="Nothing was saved.")
    lines = [
        f"Saved {plural(report.files, 'file')} in {report.url} "
        f"({format_size(report.bytes)} sent in {format_duration(report.seconds)}, "
        f"{requests_of(report)})."
    ]
    if not report.whole:
        lines.append("The checkpoint exists once the other nodes have saved theirs.")
    if report.deleted:
        lines.append(f"Deleted the older {', '.join(report.deleted)}.")
    return Output(report, summary="\n".join(lines))


@command("checkpoint restore", RestoreOptions)
def restore(
    url: Url,
    dest: Annotated[str, Argument(metavar="DEST", help="The folder where its files land.")],
    **options: Any,
) -> Output:
    """Put the newest whole checkpoint in a folder, in place of any other."""
    report = stager.restore_checkpoint(url, dest, **options)
    return Output(report, summary=restore_summary(report, options.get("name")))


@command("checkpoint list", ListCheckpointsOptions)
def list_checkpoints(url: Url, **options: Any) -> Output:
    """Show the whole checkpoints. The newest is the last."""
    found = stager.list_checkpoints(url, **options)
    width = max((len(each.name) for each in found), default=0)
    lines = [
        f"{each.name:{width}}  {each.completed}  {format_size(each.bytes):>10}  {each.url}"
        for each in found
    ]
    as_json = {"checkpoints": [each.as_dict() for each in found]}
    return Output(as_json, "\n".join(lines), "" if found else "There is no checkpoint.")


@command("mount", MountOptions)
def mount(
    source: Source,
    mountpoint: Mountpoint,
    daemon: Annotated[
        bool, Option("--daemon", help="Return once the mount is usable, and leave it running.")
    ] = False,
    as_json: bool = False,
    **options: Any,
) -> None:
    """Show the selection as a read-only folder, at once.

    Without --daemon it runs until it is unmounted or interrupted.
    """
    from stager.blocking import run
    from stager.destination.mount_status import is_being_replaced, mount_error
    from stager.node.refusals import record_refusal
    from stager.reading.fuse.launching import MountRequest, mount_folder, start_daemon

    def announce(status: "MountStatus") -> None:
        Output(status, summary=_mount_summary(status)).show(as_json)

    try:
        parsed = Options(MountOptions, options)
        if daemon:
            announce(status := run(start_daemon(source, mountpoint, parsed)))
            raise Exit(1 if mount_error(status) and not is_being_replaced(status) else 0)
        from stager.reading.fuse.serving import serve

        os.umask(0o022)  # so that --allow-other holds for a filled copy
        if log.level == logging.NOTSET:  # in the foreground, stderr is the mount's log
            log.setLevel(logging.INFO)
        serve(MountRequest(source, mount_folder(mountpoint), parsed, "foreground"), announce)
    except stager.StagerError as error:
        run(record_refusal([mountpoint], error, mounts=True))
        raise


@command("unmount", None)
def unmount(mountpoint: Mountpoint) -> None:
    """Remove a mount, even if its process has died. The cache stays."""
    stager.unmount(mountpoint)


def _mount_summary(status: "MountStatus") -> str:
    lines = [f"Mounted {files_of(status.present, status.bytes)} at {status.mountpoint}."]
    if status.dataset:
        lines.append(f"Dataset {status.dataset}, digest {status.digest}.")
    if lacking := status.absent + status.unusable:
        lines.append(f"{plural(lacking, 'name')} cannot be read.")
    if status.unreadable:
        lines.append(f"{status.unreadable!r} cannot be read. To --exclude it, unmount first.")
    if not status.confirmed:
        lines.append("Its names are still being checked. `stager wait` returns once all are.")
    if status.fill_error:
        lines.append(f"Not filling. {status.fill_error}")
    if status.log:
        lines.append(f"Problems are logged in {status.log}.")
    return "\n".join(lines)

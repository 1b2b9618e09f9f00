"""`stager status` and `stager cache`."""

from typing import TYPE_CHECKING, Annotated, Any

from typer import Option, Typer

import stager
from stager.cli import flags
from stager.cli.output import Output, printable
from stager.options import CacheDirOptions, CacheOptions
from stager.units import format_duration, format_size, plural

if TYPE_CHECKING:
    from stager.engine.activity import Job
    from stager.reading.fuse.status import MountStatus

app = Typer()
cache = Typer(no_args_is_help=True, help="Show and free the space that the cache takes.")
app.add_typer(cache, name="cache")

_ADVICE = {
    "dead": "It shows no files. Mount it again, or run `stager unmount` on it.",
    "unresponsive": "Its process does not answer. It may have been stopped.",
    "private": "Only the user who mounted it may look inside.",
}


@flags.command(app, CacheDirOptions)
def status(
    prometheus: Annotated[
        bool, Option("--prometheus", help="Print gauges for node_exporter, and exit with 0.")
    ] = False,
    **options: Any,
) -> Output:
    """Show this user's downloads and uploads, and this node's mounts and caches.

    The exit code is 1 if a job has died, does not answer, or is stalled.
    """
    node = stager.status(**options)
    if prometheus:
        return Output(node.as_dict(), node.as_prometheus().removesuffix("\n"))
    parts = [_job(job, node.mount_of(job)) for job in node.jobs] or ["Nothing is running."]
    text = printable("\n".join([*parts, *map(_cache, node.caches)]))
    return Output(node.as_dict(), text, exit_code=0 if node.is_healthy else 1)


@flags.command(cache, CacheDirOptions, "list")
def list_cache(**options: Any) -> Output:
    """Show how much the cache holds, and how much of that could be freed."""
    report = stager.list_cache(**options)
    return Output(report.as_dict(), printable(_cache(report)))


@flags.command(cache, CacheOptions)
def clean(**options: Any) -> Output:
    """Remove the cache's files that nothing is using.

    With --cache-size, only what is over that size is removed.
    """
    report = stager.clean_cache(**options)
    summary = f"Freed {format_size(report.freed_bytes)}."
    return Output(report.as_dict(), printable(_cache(report)), summary)


def _job(job: "Job", mount: "MountStatus | None") -> str:
    if job.mode != "mount":
        left = "" if job.files_left is None else f", {job.files_left:,} left"
        failed = f", {job.failed:,} failed" if job.failed else ""
        lines = [
            f"From {job.source}, by process {job.pid}",
            f"{plural(job.files, 'file')} done ({format_size(job.bytes)}){left}{failed}",
        ]
    else:
        lines = _details(mount) if mount else [_ADVICE[job.state]]
    if job.mode != "mount" and job.state == "dead":
        lines.append("It was killed. Run the same command again to finish it.")
    elif job.mode != "mount" or mount:
        lines.append(
            f"{format_size(job.bytes_per_second)}/s, {plural(job.in_flight, 'request')} in flight, "
            f"{job.throttled_share:.0%} throttled"
        )
    if job.stuck and not mount:
        lines.append(f"Stuck for {format_duration(job.stuck_seconds)}. {job.stuck}")
    return "\n  ".join([f"{job.mode.capitalize()} {job.dest}: {job.state}", *lines])


def _details(mount: "MountStatus") -> list[str]:
    size = "" if mount.bytes is None else f" ({format_size(mount.bytes)})"
    lines = [f"{plural(mount.present, 'file')}{size} of {mount.dataset or mount.source}"]
    if mount.is_stalled:
        waiting = plural(mount.waiting, "read")
        lines.append(
            f"{waiting} waiting, for up to {mount.waited_seconds:.0f} s. {mount.waiting_for}"
        )
    if mount.fill == "bound":
        lines.append("Filled: reads go straight to the disk")
    elif reads := mount.hits + mount.misses:
        lines.append(
            f"Hit rate {mount.hits / reads:.0%} of {plural(reads, 'read')}, "
            f"{format_size(mount.fetched_bytes)} fetched"
        )
    if mount.fill_error:
        lines.append(f"Fill failed. {mount.fill_error}")
    elif mount.fill != "bound" and (mount.fill != "off" or mount.filled):
        lines.append(f"Fill {mount.filled * 100 // max(1, mount.files)}%")
    if mount.failed:
        see = f": see {mount.log}" if mount.log else ""
        lines.append(f"{plural(mount.failed, 'name')} cannot be read{see}")
    return lines


def _cache(report: "stager.CacheReport") -> str:
    if report.limit is None and not report.bytes:
        return f"Cache {report.cache_dir}: empty"
    limit = f", default limit {format_size(report.limit)}" if report.limit else ""
    in_use = report.bytes - report.idle_bytes - report.linked_bytes
    return (
        f"Cache {report.cache_dir}: {format_size(report.bytes)} in {plural(report.files, 'file')}"
        f"{limit}\n"
        f"  {format_size(report.idle_bytes)} idle, {format_size(in_use)} in use, "
        f"{format_size(report.linked_bytes)} shared with folders"
    )

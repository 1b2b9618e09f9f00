"""`stager status` and `stager cache`."""

from typing import TYPE_CHECKING, Any

from typer import Typer

import stager
from stager.cli import flags
from stager.cli.output import Output, printable
from stager.options import CacheDirOptions, CacheOptions
from stager.units import format_size, plural

if TYPE_CHECKING:
    from stager.fuse.status import MountStatus
    from stager.node.overview import MountHealth

app = Typer()
cache = Typer(no_args_is_help=True, help="Show and free the space that the cache takes.")
app.add_typer(cache, name="cache")

_ADVICE = {
    "dead": "It shows no files. Mount it again, or run `stager unmount` on it.",
    "unresponsive": "Its process does not answer. It may have been stopped.",
    "private": "Only the user who mounted it may look inside.",
}


@flags.command(app, CacheDirOptions)
def status(**options: Any) -> Output:
    """Show this node's mounts and caches.

    The exit code is 1 if a mount has died, does not answer, or is stalled.
    """
    node = stager.status(**options)
    parts = [*map(_mount, node.mounts)] or ["Nothing is mounted."]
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


def _mount(mount: "MountHealth") -> str:
    lines = _details(mount.status) if mount.status else [_ADVICE[mount.health]]
    return "\n  ".join([f"Mount {mount.mountpoint}: {mount.health}", *lines])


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

"""What runs on this node and how it fares: `stager status`.

Downloads, uploads and mounts are all described as a `Job`, from which the Prometheus gauges come.
Nothing here makes a request to storage.
"""

import asyncio
import contextlib
import errno
import os
import time
from collections.abc import Mapping
from dataclasses import dataclass

from stager.cache.usage import CacheReport, describe
from stager.destination.mount_status import MountStatus
from stager.engine.activity import Job, transfers
from stager.errors import StagerError
from stager.formats import Result
from stager.reading.fuse import mount_table
from stager.reading.fuse.status import read_status
from stager.threads import in_thread

_ANSWER_SECONDS = 5.0

Gauges = dict[str, float | None]

# Each gauge's meaning, and the attribute of a `Job` or a `MountStatus` that holds it, if one does.
_GAUGES = {
    "ready": ("Whether the dataset is ready.", ""),
    "running": ("Whether it is being worked on.", ""),
    "dead": ("Whether its process was killed.", ""),
    "exit_code": ("How its run ended.", ""),
    "files": ("Files staged, skipped or failed.", "job.files"),
    "files_left": ("Files still to do.", "job.files_left"),
    "transferred_bytes": ("Bytes that the run transferred.", "job.bytes"),
    "bytes_per_second": ("The rate of the last seconds.", "job.bytes_per_second"),
    "failed_files": ("Files that failed.", "job.failed"),
    "missing_files": ("Names that do not exist, and are allowed not to.", ""),
    "requests": ("Requests that the run made.", "job.requests"),
    "requests_in_flight": ("Requests under way.", "job.in_flight"),
    "throttled_requests": ("Requests throttled.", "job.throttled"),
    "throttled_ratio": ("The share of requests that were throttled.", "job.throttled_share"),
    "stuck_seconds": ("How long the slowest request or read has waited.", "job.stuck_seconds"),
    "duration_seconds": ("How long the run took.", ""),
    "cache_hits": ("Reads of a mount that did not wait for storage.", "mount.hits"),
    "cache_misses": ("Reads of a mount that waited for storage.", "mount.misses"),
    "filled_files": ("Files that a mount's fill has dealt with.", "mount.filled"),
    "unreadable_files": ("Files that a mount failed to read.", "mount.failed"),
    "updated_timestamp_seconds": ("When this was written.", ""),
}


def gauges_of(job: Job, mount: MountStatus | None) -> Gauges:
    gauges: Gauges = {"updated_timestamp_seconds": round(time.time())}
    for name, (_, origin) in _GAUGES.items():
        kind, _, attribute = origin.partition(".")
        if holder := {"job": job, "mount": mount}.get(kind):
            gauges[name] = getattr(holder, attribute)
    return gauges


def prometheus_text(series: Mapping[str, Gauges]) -> str:
    """`series` has the gauges for each set of labels."""
    lines = []
    for name, (meaning, _) in _GAUGES.items():
        lines += [f"# HELP stager_{name} {meaning}\n", f"# TYPE stager_{name} gauge\n"]
        for labels, gauges in series.items():
            if (value := gauges.get(name)) is not None:
                lines.append(f"stager_{name}{{{labels}}} {value}\n")
    return "".join(lines)


def labels_of(dest: str, mode: str) -> str:
    dest = dest.encode(errors="replace").decode()
    dest = dest.replace("\\", r"\\").replace('"', r"\"").replace("\n", r"\n")
    return f'dest="{dest}",mode="{mode}"'


def job_of_mount(dest: str, health: str, mount: MountStatus | None) -> Job:
    if mount is None:
        return Job(mode="mount", dest=dest, state=health)
    return Job(
        mode="mount",
        dest=dest,
        source=mount.dataset or mount.source,
        pid=mount.pid,
        state=health,
        files=mount.present,
        files_left=None if mount.fill == "off" else max(0, mount.files - mount.filled),
        failed=mount.failed,
        bytes=mount.fetched_bytes,
        bytes_per_second=mount.bytes_per_second,
        requests=mount.requests,
        throttled=mount.throttled,
        in_flight=mount.in_flight,
        stuck=mount.waiting_for if mount.is_stalled else None,
        stuck_seconds=mount.waited_seconds if mount.is_stalled else 0,
        updated_at=time.time(),
    )


@dataclass(frozen=True)
class MountHealth(Result):
    mountpoint: str
    health: str  # "ok", "confirming", "degraded", "stalled", "unresponsive", "dead" or "private"
    status: MountStatus | None = None  # if it answers


@dataclass(frozen=True)
class NodeStatus(Result):
    jobs: list[Job]  # downloads, uploads and mounts
    mounts: list[MountHealth]  # more about the mounts
    caches: list[CacheReport]

    @property
    def is_healthy(self) -> bool:
        return not any(job.state in ("dead", "unresponsive", "stalled") for job in self.jobs)

    def mount_of(self, job: Job) -> MountStatus | None:
        found = (mount.status for mount in self.mounts if mount.mountpoint == job.dest)
        return next(found, None) if job.mode == "mount" else None

    def as_prometheus(self) -> str:
        """The label `pid` tells apart the ranks that ask for one folder."""
        series = {}
        for job in self.jobs:
            state = {"running": int(job.state != "dead"), "dead": int(job.state == "dead")}
            labels = f'{labels_of(job.dest, job.mode)},pid="{job.pid or 0}"'
            series[labels] = gauges_of(job, self.mount_of(job)) | state
        return prometheus_text(series)


async def node_status(cache_dir: str) -> NodeStatus:
    """The caches are the one in `cache_dir`, and those of the mounts."""
    places = {layer.mountpoint for layer in mount_table.table() if layer.is_fuse or layer.is_copy}
    mounts = await asyncio.gather(*map(_health_of, filter(mount_table.own_layers, sorted(places))))
    caches = [await in_thread(describe, cache_dir)]
    others = {mount.status.cache_dir for mount in mounts if mount.status} - {cache_dir}
    for folder in sorted(filter(None, others)):
        with contextlib.suppress(StagerError, OSError):  # another user's, or another container's
            if (report := await in_thread(describe, folder)).limit:
                caches.append(report)
    jobs = await in_thread(transfers)
    jobs += [job_of_mount(mount.mountpoint, mount.health, mount.status) for mount in mounts]
    return NodeStatus(jobs, list(mounts), caches)


async def _health_of(mountpoint: str) -> MountHealth:
    try:
        async with asyncio.timeout(_ANSWER_SECONDS):
            return await in_thread(_ask_mount, mountpoint)
    except TimeoutError:
        return MountHealth(mountpoint, "unresponsive")


def _ask_mount(mountpoint: str) -> MountHealth:
    if (status := read_status(mountpoint)) is None:
        try:
            os.listdir(mountpoint)
        except OSError as error:
            if error.errno == errno.EACCES:
                return MountHealth(mountpoint, "private")
        return MountHealth(mountpoint, "dead")
    if status.is_stalled:
        return MountHealth(mountpoint, "stalled", status)
    if status.failed or status.refused or status.fill == "failed":
        return MountHealth(mountpoint, "degraded", status)
    return MountHealth(mountpoint, "ok" if status.confirmed else "confirming", status)

"""This node's jobs and caches, as `stager status` shows them. It asks nothing of storage."""

import asyncio
import errno
import os
from dataclasses import dataclass

from stager.cache.usage import CacheReport, describe
from stager.engine.activity import Job, transfers
from stager.errors import StagerError
from stager.formats import Result
from stager.node.metrics import exposition, gauges_of, job_of_mount
from stager.reading.fuse import mount_table
from stager.reading.fuse.status import MountStatus, read_status
from stager.threads import in_thread

_ANSWER_SECONDS = 5.0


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
        return exposition(
            (
                {"dest": job.dest, "mode": job.mode, "pid": job.pid or 0},
                gauges_of(job, self.mount_of(job)),
            )
            for job in self.jobs
        )


async def node_status(cache_dir: str) -> NodeStatus:
    """The caches are the one in `cache_dir`, and those of the mounts."""
    places = {layer.mountpoint for layer in mount_table.table() if layer.is_fuse or layer.is_copy}
    mounts = await asyncio.gather(*map(_health_of, filter(mount_table.own_layers, sorted(places))))
    caches = [await in_thread(describe, cache_dir)]
    others = {mount.status.cache_dir for mount in mounts if mount.status} - {cache_dir}
    for folder in sorted(filter(None, others)):
        if (report := await in_thread(_describe_if_possible, folder)) and report.limit:
            caches.append(report)
    jobs = await in_thread(transfers)
    jobs += [job_of_mount(mount.mountpoint, mount.health, mount.status) for mount in mounts]
    return NodeStatus(jobs, list(mounts), caches)


def _describe_if_possible(cache_dir: str) -> CacheReport | None:
    try:
        return describe(cache_dir)
    except (StagerError, OSError):  # it may be another user's, or lie in another container
        return None


async def _health_of(mountpoint: str) -> MountHealth:
    try:
        return await asyncio.wait_for(in_thread(_ask, mountpoint), _ANSWER_SECONDS)
    except TimeoutError:
        return MountHealth(mountpoint, "unresponsive")


def _ask(mountpoint: str) -> MountHealth:
    if (status := read_status(mountpoint)) is None:
        try:
            os.listdir(mountpoint)
        except OSError as error:
            if error.errno == errno.EACCES:
                return MountHealth(mountpoint, "private")
        return MountHealth(mountpoint, "dead")
    if status.is_stalled:
        return MountHealth(mountpoint, "stalled", status)
    if status.failed or status.fill == "failed":
        return MountHealth(mountpoint, "degraded", status)
    return MountHealth(mountpoint, "ok" if status.confirmed else "confirming", status)

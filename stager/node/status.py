"""Prometheus gauges, for `stager status` and for a hook's file."""

import asyncio
import contextlib
import errno
import json
import os
import pickle
import re
import subprocess
import sys
import threading
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from stager.cache.usage import CacheReport, describe
from stager.engine.activity import Job, transfers
from stager.errors import StagerError, UsageError
from stager.files import atomic_write
from stager.formats import Result
from stager.node.readiness import Standing, look
from stager.progress import log
from stager.reading.fuse import mount_table
from stager.reading.fuse.status import MountStatus, read_status
from stager.staging.report import Report
from stager.threads import in_thread

Gauges = dict[str, float | None]

_MEANINGS = {
    "ready": "Whether the dataset is ready.",
    "running": "Whether it is being worked on.",
    "dead": "Whether its process was killed.",
    "exit_code": "How its run ended.",
    "files": "Files staged, skipped or failed.",
    "files_left": "Files still to do.",
    "transferred_bytes": "Bytes that the run transferred.",
    "bytes_per_second": "The rate of the last seconds.",
    "failed_files": "Files that failed.",
    "missing_files": "Names that do not exist, and are allowed not to.",
    "requests": "Requests that the run made.",
    "requests_in_flight": "Requests under way.",
    "throttled_requests": "Requests throttled.",
    "throttled_ratio": "The share of requests that were throttled.",
    "stuck_seconds": "For how long the slowest request or read has been held up.",
    "duration_seconds": "How long the run took.",
    "cache_hits": "Reads of a mount that did not wait for storage.",
    "cache_misses": "Reads of a mount that waited for storage.",
    "filled_files": "Files that a mount's fill has dealt with.",
    "unreadable_files": "Files that a mount failed to read.",
    "updated_timestamp_seconds": "When this was written.",
}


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


def gauges_of(job: Job, mount: MountStatus | None) -> Gauges:
    gauges: Gauges = {
        "running": int(job.state != "dead"),
        "dead": int(job.state == "dead"),
        "files": job.files,
        "files_left": job.files_left,
        "transferred_bytes": job.bytes,
        "bytes_per_second": job.bytes_per_second,
        "failed_files": job.failed,
        "requests": job.requests,
        "requests_in_flight": job.in_flight,
        "throttled_requests": job.throttled,
        "throttled_ratio": job.throttled_share,
        "stuck_seconds": job.stuck_seconds,
        "updated_timestamp_seconds": round(time.time()),
    }
    if mount:
        gauges |= {"cache_hits": mount.hits, "cache_misses": mount.misses}
        gauges |= {"filled_files": mount.filled, "unreadable_files": mount.failed}
    return gauges


def exposition(rows: Iterable[tuple[Mapping[str, object], Gauges]]) -> str:
    """Each row has labels and values. Of rows with equal labels only the last may be shown."""
    series = {",".join(map(_label, labels.items())): gauges for labels, gauges in rows}
    lines = []
    for name, meaning in _MEANINGS.items():
        lines += [f"# HELP stager_{name} {meaning}\n", f"# TYPE stager_{name} gauge\n"]
        for labels, gauges in series.items():
            if (value := gauges.get(name)) is not None:
                lines.append(f"stager_{name}{{{labels}}} {value}\n")
    return "".join(lines)


def _label(pair: tuple[str, object]) -> str:
    text = str(pair[1]).encode(errors="replace").decode()
    text = text.replace("\\", r"\\").replace('"', r"\"").replace("\n", r"\n")
    return f'{pair[0]}="{text}"'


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


VERSION = 1

# How each file starts. A power cut may leave one empty, or filled with zeros.
_OWN_START = re.compile(rb'\{"version": \d+, "updated_at": |# HELP stager_|\0*\Z')


@dataclass(frozen=True, kw_only=True)
class DatasetOutcome(Result):
    dest: str
    mode: str
    state: str = "running"  # then "ready", "failed" or "stopped"
    exit_code: int | None = None
    error: str | None = None  # what ended it; files that failed are in the report
    files: int = 0  # dealt with so far
    bytes: int = 0  # transferred so far
    missing: int = 0  # names that do not exist, within `allow_missing`
    report: Report | None = None  # a download's
    mount: MountStatus | None = None  # a live mount's
    job: Job | None = None  # a download, as `stager status` shows it

    def as_dict(self) -> dict[str, Any]:
        """Without `job`, which differs between ranks that share an outcome."""
        return {key: value for key, value in super().as_dict().items() if key != "job"}


@dataclass(frozen=True)
class HookReport(Result):
    datasets: list[DatasetOutcome]

    @property
    def ready(self) -> bool:
        return all(dataset.state == "ready" for dataset in self.datasets)

    @property
    def exit_code(self) -> int:
        """That of the first dataset that ended in an error; else 1 if some files failed."""
        ended = (dataset.exit_code for dataset in self.datasets if dataset.error)
        return next(ended, None) or int(not self.ready)

    def as_dict(self) -> dict[str, Any]:
        running = any(dataset.state == "running" for dataset in self.datasets)
        return {
            "ready": self.ready,
            "exit_code": None if running else self.exit_code,
            "datasets": [dataset.as_dict() for dataset in self.datasets],
        }


def _gauges(dataset: DatasetOutcome) -> Gauges:
    """Those that `stager status` gives, and how the hook judges the dataset."""
    job = dataset.job or job_of_mount(dataset.dest, dataset.state, dataset.mount)
    gauges = gauges_of(job, dataset.mount) | {
        "ready": int(dataset.state == "ready"),
        "running": int(dataset.state == "running"),
        "dead": None,
        "exit_code": dataset.exit_code,
        "files": dataset.files,
        "transferred_bytes": dataset.bytes,
        "missing_files": dataset.missing,
    }
    if report := dataset.report:  # which may be another rank's
        gauges |= {"failed_files": report.failed, "duration_seconds": report.seconds}
        gauges |= {"requests": report.requests, "throttled_requests": report.throttled}
    return gauges


def refuse_foreign_files(settings: Mapping[str, Any]) -> None:
    for key in ("status_file", "prometheus_file"):
        with contextlib.suppress(OSError):  # writing it will say what is wrong
            if key in settings and _is_foreign(settings[key]):
                raise UsageError(
                    f"{key} would replace {settings[key]}, which is not a file that stager wrote. "
                    "Remove it, or use a new name."
                )


def _is_foreign(path: str) -> bool:
    if not os.path.lexists(path):
        return False
    if os.path.islink(path) or not os.path.isfile(path):
        return True
    with open(path, "rb") as file:
        return not _OWN_START.match(file.read(4096))


class StatusFiles:
    """Those that the config asks for. Trouble with one is told once, and stops nothing."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self._json = settings.get("status_file")
        self._prometheus = settings.get("prometheus_file")
        self._unwritable: set[str] = set()
        self._written: tuple[int, int] | None = None

    def write(self, report: HookReport) -> None:
        if self._json:
            stamp = {"version": VERSION, "updated_at": time.time()}
            self._replace(self._json, json.dumps(stamp | report.as_dict()) + "\n")
        if self._prometheus:
            rows = (({"dest": d.dest, "mode": d.mode}, _gauges(d)) for d in report.datasets)
            self._replace(self._prometheus, exposition(rows))
        self._written = self._stamp()

    def is_latest(self) -> bool:
        """Whether there are files, and nobody else has written or removed them since `write`."""
        return self._written is not None and self._stamp() == self._written

    def _stamp(self) -> tuple[int, int] | None:
        for path in filter(None, (self._json, self._prometheus)):
            with contextlib.suppress(OSError):
                status = os.stat(path)
                return status.st_ino, status.st_mtime_ns
        return None

    def _replace(self, path: str, content: str) -> None:
        try:
            if _is_foreign(path):  # it has come since the hook began
                raise FileExistsError(errno.EEXIST, "it is not a file that stager wrote")
            os.makedirs(os.path.dirname(path), exist_ok=True)
            with atomic_write(path, flush=False) as file:
                file.write(content.encode(errors="replace"))
        except OSError as error:
            if path not in self._unwritable:
                self._unwritable.add(path)
                log.warning("Cannot write %s: %s.", path, error.strerror)


_LOOK_SECONDS = 1.0
_WRITE_SECONDS = 5.0


def start_monitor(files: StatusFiles, report: HookReport) -> None:
    """Call it once `files` has been written for the last time."""
    if not files.is_latest() or not any(map(_is_mounted, report.datasets)):
        return
    try:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            cwd="/",
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        assert process.stdin is not None
        with process.stdin:
            pickle.dump((files, report), process.stdin)
    except OSError as error:
        log.warning("The status files will not follow the mounts: %s.", error.strerror)
        return
    threading.Thread(target=process.wait, name="stager", daemon=True).start()  # leaves no zombie


def _is_mounted(dataset: DatasetOutcome) -> bool:
    return dataset.mode == "mount" and read_status(dataset.dest) is not None


def as_it_stands(dataset: DatasetOutcome) -> DatasetOutcome:
    if dataset.state != "ready":
        return dataset
    try:
        standing = look(dataset.dest)
    except StagerError as error:
        standing = Standing(trouble=error)
    mount = read_status(dataset.dest) if dataset.mode == "mount" else None
    dataset = replace(dataset, mount=mount, bytes=mount.fetched_bytes if mount else dataset.bytes)
    if standing.ready:
        return dataset
    if error_now := standing.trouble:
        return replace(dataset, state="failed", exit_code=error_now.exit_code, error=str(error_now))
    return replace(dataset, state="running" if standing.is_under_way else "stopped", exit_code=None)


def _follow(files: StatusFiles, report: HookReport) -> None:
    written, written_at = report, time.monotonic()
    is_mounted = True
    while is_mounted:
        time.sleep(_LOOK_SECONDS)
        is_mounted = any(map(_is_mounted, report.datasets))
        current = HookReport(list(map(as_it_stands, report.datasets)))
        if not files.is_latest():
            return
        if current != written or time.monotonic() - written_at >= _WRITE_SECONDS:
            files.write(current)
            written, written_at = current, time.monotonic()


if __name__ == "__main__":
    _follow(*pickle.load(sys.stdin.buffer))

"""What a hook tells of itself: its report, its status files, and its notices to systemd."""

import contextlib
import errno
import json
import os
import pickle
import re
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from stager.destination.mount_status import MountStatus
from stager.engine.activity import Job
from stager.errors import StagerError, UsageError, error_of
from stager.files import atomic_write
from stager.formats import Result
from stager.node.config import STATUS_FILES
from stager.node.readiness import Readiness, readiness_of
from stager.node.status import Gauges, gauges_of, job_of_mount, labels_of, prometheus_text
from stager.progress import log
from stager.reading.fuse.status import read_status
from stager.staging.report import Report

VERSION = 1
WRITE_SECONDS = 5.0
CHECK_SECONDS = 1.0
_MONITOR = "import pickle, sys; files, last = pickle.load(sys.stdin.buffer); files.monitor(last)"
# How each of a hook's files starts. A power cut may leave one empty, or filled with zeros.
_OWN_START = re.compile(rb'\{"version": \d+, "updated_at": |# HELP stager_|\0*\Z')


@dataclass(frozen=True, kw_only=True)
class DatasetOutcome(Result):
    dest: str
    mode: str
    state: str = "running"  # then "ready", "failed" or "stopped"; or "checked", by --check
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

    def gauges(self) -> Gauges:
        """Those that `stager status` gives, and how the hook judges the dataset."""
        job = self.job or job_of_mount(self.dest, self.state, self.mount)
        gauges = gauges_of(replace(job, files=self.files, bytes=self.bytes), self.mount)
        gauges |= {"ready": int(self.state == "ready"), "running": int(self.state == "running")}
        gauges |= {"exit_code": self.exit_code, "missing_files": self.missing}
        if report := self.report:  # which may be another rank's
            gauges |= {"failed_files": report.failed, "duration_seconds": report.seconds}
            gauges |= {"requests": report.requests, "throttled_requests": report.throttled}
        return gauges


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
        is_fine = all(dataset.state in ("ready", "checked") for dataset in self.datasets)
        return next(ended, None) or int(not is_fine)

    def as_dict(self) -> dict[str, Any]:
        running = any(dataset.state == "running" for dataset in self.datasets)
        return {
            "ready": self.ready,
            "exit_code": None if running else self.exit_code,
            "datasets": [dataset.as_dict() for dataset in self.datasets],
        }

    def as_error(self) -> StagerError | None:
        """One error for all the datasets that ended in one, with the first one's exit code."""
        if not (lines := [f"{each.dest}: {each.error}" for each in self.datasets if each.error]):
            return None
        error = error_of(self.exit_code, "\n".join(lines))
        error.report = self
        return error


def failed_with(dataset: DatasetOutcome, error: StagerError) -> DatasetOutcome:
    return replace(dataset, state="failed", exit_code=error.exit_code, error=str(error))


def rechecked(dataset: DatasetOutcome) -> DatasetOutcome:
    """A dataset that was ready, as it is now. It blocks."""
    if dataset.state != "ready":
        return dataset
    try:
        found = readiness_of(dataset.dest)
    except StagerError as error:
        found = Readiness(error=error)
    if mount := _live_mount(dataset):
        dataset = replace(dataset, mount=mount, bytes=mount.fetched_bytes)
    if found.ready:
        return dataset
    if found.error:
        return failed_with(dataset, found.error)
    return replace(dataset, state="running" if found.is_under_way else "stopped", exit_code=None)


def _live_mount(dataset: DatasetOutcome) -> MountStatus | None:
    return read_status(dataset.dest) if dataset.mode == "mount" else None


def refuse_foreign_files(settings: Mapping[str, Any]) -> None:
    for key in STATUS_FILES:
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
    """Those that a config asks for. If one cannot be written, that is only a warning."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self._paths = {key: settings[key] for key in STATUS_FILES if key in settings}
        self._unwritable: set[str] = set()
        self._written: tuple[int, int] | None = None

    def write(self, report: HookReport) -> None:
        if path := self._paths.get("status_file"):
            stamp = {"version": VERSION, "updated_at": time.time()}
            self._replace(path, json.dumps(stamp | report.as_dict()) + "\n")
        if path := self._paths.get("prometheus_file"):
            series = {labels_of(each.dest, each.mode): each.gauges() for each in report.datasets}
            self._replace(path, prometheus_text(series))
        self._written = self._stamp()

    def follow_mounts(self, report: HookReport) -> None:
        """After the last `write`, start a process that keeps the files true while a mount lives.

        The hook itself ends, and a mount that is killed could not say so.
        """
        if self._written is None or not any(map(_live_mount, report.datasets)):
            return
        try:
            process = subprocess.Popen(
                [sys.executable, "-P", "-c", _MONITOR],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                cwd="/",
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
            assert process.stdin is not None
            with process.stdin:
                pickle.dump((self, report), process.stdin)
        except OSError as error:
            log.warning("The status files will not follow the mounts: %s.", error.strerror)
            return
        threading.Thread(target=process.wait, name="stager", daemon=True).start()  # no zombie

    def monitor(self, report: HookReport) -> None:
        """It ends once no mount is left, or once someone else has written or removed the files."""
        written, written_at, is_mounted = report, time.monotonic(), True
        while is_mounted:
            time.sleep(CHECK_SECONDS)
            is_mounted = any(map(_live_mount, report.datasets))
            current = HookReport(list(map(rechecked, report.datasets)))
            if self._written is None or self._stamp() != self._written:
                return
            if current != written or time.monotonic() - written_at >= WRITE_SECONDS:
                self.write(current)
                written, written_at = current, time.monotonic()

    def _stamp(self) -> tuple[int, int] | None:
        for path in self._paths.values():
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


def notify_systemd(status: str, *, ready: bool = False) -> None:
    """Tell systemd, if it started this process. Each line is an order, so `status` gets one."""
    if not (address := os.environ.get("NOTIFY_SOCKET", "")).startswith(("/", "@")):
        return
    message = f"STATUS={' '.join(status.split())[:500]}"
    if ready:
        message += "\nREADY=1"
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel:
        channel.settimeout(5 if ready else 0)
        channel.sendto(
            message.encode(errors="replace"), address if address[0] == "/" else f"\0{address[1:]}"
        )

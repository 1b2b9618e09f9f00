"""How a hook stands, and the files in which it says so."""

import contextlib
import errno
import json
import os
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from stager.engine.activity import Job
from stager.errors import UsageError
from stager.files import atomic_write
from stager.formats import Result
from stager.node.metrics import Gauges, exposition, gauges_of, job_of_mount
from stager.progress import log
from stager.reading.fuse.status import MountStatus
from stager.staging.report import Report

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

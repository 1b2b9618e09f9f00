"""How a running job tells `stager status` how it fares.

Each job rewrites a small file of its own once a second, holds a lock on it, and removes it at the
end. So a file whose lock is free is that of a job that was killed. No job depends on its file.
"""

import asyncio
import contextlib
import fcntl
import hashlib
import json
import os
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING, Self
from urllib.parse import unquote

from stager.errors import StagerError
from stager.files import cache_home, try_lock
from stager.formats import Result, refuse_newer
from stager.progress import Pace, Progress
from stager.redaction import redact

if TYPE_CHECKING:
    from stager.engine.engine import Engine

VERSION = 1
_STUCK_SECONDS = 3.0
_STALLED_SECONDS = 10.0
_FIRST_SECONDS = 0.25  # a shorter job writes nothing
_EVERY_SECONDS = 1.0
_UNRESPONSIVE_SECONDS = 15.0
_DEAD_SHOWN_SECONDS = 86_400


@dataclass(frozen=True, kw_only=True)
class Job(Result):
    """A download, upload or mount at one moment."""

    mode: str  # "download", "upload" or "mount"
    dest: str
    source: str = ""
    pid: int | None = None
    state: str = "running"  # as in `Progress`, or a mount's health; or "unresponsive" or "dead"
    files: int = 0  # dealt with so far, or in the mount
    files_left: int | None = None
    failed: int = 0
    bytes: int = 0  # transferred
    bytes_per_second: int = 0  # lately
    requests: int = 0
    throttled: int = 0
    in_flight: int = 0
    stuck: str | None = None  # what has been held up for longest
    stuck_seconds: float = 0
    updated_at: float = 0

    @property
    def throttled_share(self) -> float:
        return round(self.throttled / max(1, self.requests), 4)

    def as_dict(self) -> dict[str, object]:
        return super().as_dict() | {"throttled_share": self.throttled_share}


_locked: set[int] = set()  # the descriptors of this process's files


def _let_go() -> None:
    """A forked child would keep its parent's locks, and so hide that the parent has died."""
    while _locked:
        os.close(_locked.pop())


os.register_at_fork(after_in_child=_let_go)


class Activity:
    """Inside its block, the job is shown. Set `engine` once there is one."""

    def __init__(self, mode: str, source: object, dest: str, read: Callable[[], Progress]) -> None:
        self.engine: Engine | None = None
        self.job = Job(mode=mode, source=redact(str(source)), dest=redact(dest), pid=os.getpid())
        self._failing: tuple[float, str] | None = None
        self._read = read
        self._pace = Pace()
        self._key = hashlib.sha256(ascii((mode, self.job.dest.rstrip("/"))).encode()).hexdigest()[
            :16
        ]
        self._path = f"{_folder()}/{self._key}-{os.urandom(6).hex()}.json"
        self._fd: int | None = None
        self._size = 0

    def __enter__(self) -> Self:
        for path, job in _recorded():  # a dead job is shown until it is run again
            is_old = time.time() - job.updated_at > _DEAD_SHOWN_SECONDS
            if job.state == "dead" and (is_old or self._key in path):
                with contextlib.suppress(OSError):
                    os.unlink(path)
        self._timer = asyncio.get_running_loop().call_later(_FIRST_SECONDS, self._tick)
        return self

    def __exit__(self, *_: object) -> None:
        self._timer.cancel()
        self.job = replace(self._sample(), bytes_per_second=0)
        if self._fd is not None:
            _locked.discard(self._fd)
            with contextlib.suppress(OSError):
                os.unlink(self._path)
            with contextlib.suppress(OSError):
                os.close(self._fd)

    def note_failure(self, problem: object, since: float | None = None) -> None:
        """For a job that goes on after errors. It is stalled until None says that it works."""
        since = since or (self._failing[0] if self._failing else time.monotonic())
        self._failing = (since, redact(str(problem))) if problem else None

    def _tick(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(_EVERY_SECONDS, self._tick)
        self.job = self._sample()
        # It never gets shorter, so one write replaces all of it.
        text = json.dumps({"version": VERSION} | self.job.as_dict()).ljust(self._size)
        self._size = len(text)
        with contextlib.suppress(OSError):
            if self._fd is None:
                os.makedirs(os.path.dirname(self._path), 0o700, exist_ok=True)
                self._fd = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o600)
                _locked.add(self._fd)
            fcntl.flock(self._fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            os.pwrite(self._fd, text.encode(), 0)

    def _sample(self) -> Job:
        progress = self._read()
        self._pace.add(time.monotonic(), progress)
        total = progress.total_files
        job = replace(
            self.job,
            state=progress.state,
            files=progress.files,
            files_left=None if total is None else max(0, total - progress.files),
            failed=progress.failed,
            bytes=progress.bytes,
            bytes_per_second=round(self._pace.rate),
            stuck=None,
            stuck_seconds=0,
            updated_at=time.time(),
        )
        if self._failing:
            seconds = round(time.monotonic() - self._failing[0], 1)
            job = replace(job, state="stalled", stuck=self._failing[1], stuck_seconds=seconds)
        if (engine := self.engine) is None:
            return job
        seconds, name, in_flight = engine.load()
        job = replace(
            job, requests=engine.requests, throttled=engine.throttled, in_flight=in_flight
        )
        if self._failing:
            return job
        is_stuck = seconds >= _STUCK_SECONDS
        why = f" The last failure was: {engine.last_error}" if engine.last_error else ""
        what = f"The request for {unquote(name)!r}" if name else "A listing"
        is_stalled = seconds >= _STALLED_SECONDS and not job.bytes_per_second
        return replace(
            job,
            state="stalled" if is_stalled else job.state,
            stuck=redact(f"{what} is held up.{why}") if is_stuck else None,
            stuck_seconds=round(seconds, 1) if is_stuck else 0,
        )


def transfers() -> list[Job]:
    """This user's downloads and uploads on this node, with those that were killed."""
    return sorted((job for _, job in _recorded()), key=lambda job: (job.dest, job.pid))


def _folder() -> str:
    """Nodes may share a home folder."""
    return os.path.abspath(f"{cache_home()}/stager/jobs/{os.uname().nodename}")


def _recorded() -> Iterator[tuple[str, Job]]:
    with contextlib.suppress(OSError):
        for name in os.listdir(folder := _folder()):
            with contextlib.suppress(OSError, ValueError, LookupError, TypeError, StagerError):
                yield f"{folder}/{name}", _read_job(f"{folder}/{name}")


def _read_job(path: str) -> Job:
    with open(path, "rb") as file:
        told = json.load(file)
        refuse_newer(path, told["version"], VERSION)
        job = Job(**{item.name: told[item.name] for item in fields(Job)})
        is_dead = try_lock(file.fileno(), fcntl.LOCK_SH)
    os.stat(path)  # a job that has just ended removed its file before it let go
    silent = round(time.time() - job.updated_at, 1)
    if is_dead:
        return replace(
            job, state="dead", bytes_per_second=0, in_flight=0, stuck=None, stuck_seconds=0
        )
    if silent > _UNRESPONSIVE_SECONDS:
        stuck = "Its process does not answer. It may have been stopped."
        return replace(
            job, state="unresponsive", bytes_per_second=0, stuck=stuck, stuck_seconds=silent
        )
    return job

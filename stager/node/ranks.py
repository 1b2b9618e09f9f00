"""The status file: how the latest run in a folder stands, for people, `wait` and other ranks."""

import contextlib
import json
import os
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from stager import errors
from stager.destination.folder import LOCK, READY, Folder
from stager.destination.journal import are_siblings
from stager.destination.ready import is_of_labels, read_ready
from stager.errors import CredentialError, DiskError, StagerError
from stager.files import boot_id
from stager.formats import refuse_newer
from stager.launchers import asked_at, launch_of

STATUS = ".stager-status"
VERSION = 1

_ERRORS = (errors.UsageError, errors.CredentialError, errors.DiskError, errors.UnavailableError)


class Status(NamedTuple):
    state: str  # "running", "ready", "failed" or "stopped"
    started_at: float
    finished_at: float | None = None
    exit_code: int | None = None
    error: str | None = None  # what ended the run; None when it ran to its end
    report: dict[str, Any] | None = None
    # The rest tells another rank whether this outcome is its own too.
    boot: str = ""
    began: float = 0.0  # on that boot's monotonic clock
    ended: float = 0.0
    arguments: str = ""
    request: str | None = None  # None until the source has been opened
    launch: str | None = None
    rank: str = ""
    # The shards that fill this folder together, and whether the latest run of each succeeded.
    shares: dict[str, bool] | None = None

    def as_error(self) -> errors.StagerError:
        kind = next((e for e in _ERRORS if e.exit_code == self.exit_code), errors.StagerError)
        report = self.report or {}
        return kind(
            self.error
            or f"{report.get('failed')} of {report.get('files')} files failed: "
            f"see {report.get('failures_file')}."
        )


def read_statuses(folder: Folder) -> list[Status]:
    """The latest run's, then those of some before it. A damaged file counts as none."""
    try:
        latest = json.loads(folder.read(STATUS) or b"")
        refuse_newer(f"{folder.path}/{STATUS}", latest["version"], VERSION)
        return [_parse(fields) for fields in (latest, *latest["earlier"])]
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        return []


def _parse(fields: dict[str, Any]) -> Status:
    fields = {"shares": None} | fields
    status = Status(*(fields[name] for name in Status._fields))
    if not (
        isinstance(status.ended, int | float)
        and isinstance(status.began, int | float)
        and isinstance(status.report, dict | None)
        and isinstance(status.shares, dict | None)
    ):
        raise ValueError
    return status


def write_statuses(folder: Folder, statuses: Sequence[Status]) -> None:
    """It is not flushed: the ready marker is what must last.

    On a full disk the file is emptied instead, which takes no space and tells `wait` why.
    """
    latest, *earlier = (status._asdict() for status in statuses)
    content = json.dumps({"version": VERSION} | latest | {"earlier": earlier}) + "\n"
    try:
        folder.replace(STATUS, content.encode(), flush=False)
    except OSError:
        with contextlib.suppress(OSError):
            os.close(folder.open(STATUS, os.O_WRONLY | os.O_CREAT | os.O_TRUNC))


def emptied_at(folder: Folder) -> float | None:
    """When a run of this boot found no room for its status. A power cut can empty the file too."""
    found = folder.status(STATUS)
    booted_at = time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)
    return found.st_mtime if found and not found.st_size and found.st_mtime > booted_at else None


_KEPT = 7  # ranks that stage several lists in one folder do not keep step


class Caller(NamedTuple):
    boot: str
    asked_at: float  # on that boot's monotonic clock
    launch: str | None
    rank: str


def is_shared(status: Status, caller: Caller) -> bool:
    """Whether a run's outcome cannot predate something that the caller changed before asking."""
    if status.state not in ("ready", "failed") or status.boot != caller.boot:
        return False
    if status.ended < caller.asked_at:
        return False
    if caller.launch is not None and status.launch == caller.launch and status.rank != caller.rank:
        return True
    # Anyone else may hold a better credential than the run did.
    return caller.asked_at <= status.began and status.exit_code != CredentialError.exit_code


class Turn:
    """One caller's visit to a folder. `arguments` is equal for callers that typed the same."""

    folder: Folder

    def __init__(
        self, dest: str, arguments: str, *, labels: bool = False, content: str | None = None
    ) -> None:
        """A run for a version's `labels` leaves the readiness of data in the folder as it is.

        `content` is where the files are, if `dest` has only the lock and the status.
        """
        self.previous: Status | None = None  # of the latest run before this one
        self.marker: dict[str, Any] | None = None  # as that run left it
        self.is_beside = False
        self.share: str | None = None  # of a download, once it is known; see `pruning.share_of`
        self._labels = labels
        self.adopted: Status | None = None
        self.dest = dest
        self._content = content or dest
        self._arguments = arguments
        self._caller = Caller(boot_id(), asked_at(), *launch_of(os.environ))
        self._opened = False
        self._past: list[Status] = []
        self._own: Status | None = None  # from when the lock is ours

    @property
    def waiting(self) -> bool:
        return self._opened and self.folder.is_waiting

    @property
    def is_working(self) -> bool:
        return self._own is not None and self.adopted is None

    @property
    def repeats_launch(self) -> bool:
        """Whether this caller's own launch has made the folder ready for the same already."""
        previous, launch = self.previous, self._caller.launch
        if previous is None or launch is None or previous.state != "ready":
            return False
        return (previous.launch, previous.arguments) == (launch, self._arguments)

    async def take(self) -> None:
        """Wait for the folder. Sets `adopted` if the same command failed to start meanwhile."""
        self.folder, self._opened = Folder(self.dest), True
        await self.folder.lock()
        self._past = read_statuses(self.folder)
        self.previous = self._past[0] if self._past else None
        self.marker = read_ready(self.folder)  # a newer stager's is refused, and left as it is
        if self._labels and self._holds_data():
            self.is_beside = True
            self.folder.keep_ready()
            return
        self._own = Status(
            "running",
            time.time(),
            boot=self._caller.boot,
            began=time.monotonic(),
            arguments=self._arguments,
            launch=self._caller.launch,
            rank=self._caller.rank,
        )
        if not any(map(self._is_shared, self._past)):
            self._publish(self._own)
        elif self._past[0].arguments == self._arguments:
            self._adopt(None)

    def claim(self, request: str, *, undoes_others: bool = False) -> Status | None:
        """The outcome of `request` if another rank has had it. If not, the work is ours."""
        if self._own is None:
            return None
        if self._adopt(request):
            return self.adopted
        unannounced = any(map(self._is_shared, self._past))
        self._own = self._own._replace(request=request)
        self._past = [
            status
            for status in self._past
            if status.state == "ready" and status.request != request and not undoes_others
        ]
        if unannounced or undoes_others:
            self._publish(self._own)
        return None

    def finish(self, report: dict[str, Any] | None, error: BaseException | None) -> None:
        """Leave the outcome, if this caller worked, and let go of the folder."""
        if self._own is not None and self.is_working:
            status = self._own._replace(
                finished_at=time.time(), ended=time.monotonic(), report=report
            )
            if isinstance(error, StagerError):
                status = status._replace(
                    state="failed", exit_code=error.exit_code, error=str(error)
                )
            elif error is not None:  # interrupted, which is no verdict: another rank takes over
                status = status._replace(state="stopped")
            elif report and report["failed"]:
                status = status._replace(state="failed", exit_code=1)
            else:
                status = status._replace(state="ready", exit_code=0)
            with contextlib.suppress(DiskError):
                self._publish(status)
        if self._opened:
            self.folder.close()

    def _holds_data(self) -> bool:
        """Whether the latest request here, ready or not, was for anything but labels."""
        if self.previous is None:
            if self.marker is None:
                return self.folder.own_files() != [LOCK]
            told = self.marker
        elif self.previous.arguments == self._arguments:
            return False
        else:
            told = self.previous.report or {}
        return not is_of_labels(told)

    def _is_shared(self, status: Status) -> bool:
        return status.ended <= time.monotonic() and is_shared(status, self._caller)

    def _adopt(self, request: str | None) -> bool:
        for status in self._past:
            if status.request != request or not self._is_shared(status):
                continue
            if status.state == "ready" and not os.path.isfile(f"{self._content}/{READY}"):
                continue
            self.adopted = status
            return True
        return False

    def _publish(self, status: Status) -> None:
        if status.state != "ready":  # first, since on a full disk nothing else may be possible
            with self.folder.writing():
                self.folder.withdraw_ready()
        status = status._replace(shares=self._shares(status.state == "ready"))
        earlier = [
            past for past in self._past if past.state == "ready" and past.boot == self._caller.boot
        ]
        write_statuses(self.folder, [status, *earlier[:_KEPT]])

    def _shares(self, is_ready: bool) -> dict[str, bool] | None:
        known = self.previous.shares if self.previous else None
        if not self.share:
            return None if self.share == "" and is_ready else known
        others = {one: ok for one, ok in (known or {}).items() if are_siblings(one, self.share)}
        return others | {self.share: is_ready}

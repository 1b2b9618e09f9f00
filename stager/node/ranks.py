"""How a node's ranks share a folder: one holds its lock and works, and the rest take its outcome.

Only the lock and the status file are used, so there is no collective to time out, and the kernel
hands the work on when the worker dies. People and `stager wait` read the status file too.
"""

import contextlib
import json
import os
import time
from typing import Any, NamedTuple

from stager.destination.folder import LOCK, READY, STATUS, Folder
from stager.destination.journal import are_siblings
from stager.destination.ready import STATUS_VERSION, is_of_labels, read_ready
from stager.errors import CredentialError, DiskError, StagerError, error_of
from stager.launchers import asked_at, launch_of
from stager.linux import boot_id

_EARLIER_KEPT = 7  # when ranks stage several lists in one folder, some may be that far behind


class RunStatus(NamedTuple):
    state: str  # "running", "ready", "failed" or "stopped"
    started_at: float
    finished_at: float | None = None
    exit_code: int | None = None
    error: str | None = None  # what ended the run; None when it ran to its end
    report: dict[str, Any] | None = None
    # These tell another rank whether this outcome is its own too.
    boot: str = ""
    began: float = 0.0  # on that boot's monotonic clock
    ended: float = 0.0
    arguments: str = ""
    request: str | None = None  # None until the source has been opened
    retried: str | None = None  # the latest request, if that was taken for a retry of failures
    launch: str | None = None
    rank: str = ""
    source: list[str | None] | None = None  # URL or NAME:3, and digest, of the last success
    # The shards that fill this folder together, and whether the latest run of each succeeded.
    shares: dict[str, bool] | None = None
    shares_of: str | None = None  # a hash of the request that they are shards of
    listings: dict[str, int] | None = None  # by share, a sum over the listing that it last saw
    counts: dict[str, list[int]] | None = None  # by share, its files, bytes and missing names

    def as_error(self) -> StagerError:
        report = self.report or {}
        failed = f"{report.get('failed')} of {report.get('files')} files failed"
        where = f": see {path}" if (path := report.get("failures_file")) else ""
        message = self.error or f"{failed}{where}."
        return error_of(self.exit_code, message)


def read_statuses(folder: Folder) -> list[RunStatus]:
    """The latest run's, then those of some before it. A damaged file counts as none."""
    latest = folder.read_json(STATUS, STATUS_VERSION) or {}
    try:
        return [_parse(fields) for fields in (latest, *latest["earlier"])]
    except (LookupError, TypeError):
        return []


def _parse(fields: dict[str, Any]) -> RunStatus:
    status = RunStatus(**{name: fields[name] for name in RunStatus._fields if name in fields})
    tables = status.report, status.shares, status.listings, status.counts
    has_times = all(isinstance(value, int | float) for value in (status.began, status.ended))
    if not has_times or not all(isinstance(v, dict | None) for v in tables):
        raise TypeError
    return status


class Caller(NamedTuple):
    boot: str
    asked_at: float  # on that boot's monotonic clock
    launch: str | None
    rank: str


def is_shared(status: RunStatus, caller: Caller) -> bool:
    """Whether the caller may take a run's outcome as its own.

    It may not if it could have changed the source or the folder after that run had looked at them.
    """
    if status.state not in ("ready", "failed") or status.boot != caller.boot:
        return False
    if status.ended < caller.asked_at:
        return False
    if caller.launch is not None and status.launch == caller.launch and status.rank != caller.rank:
        return True
    # A caller from outside the launch may hold a better credential than the run did.
    return caller.asked_at <= status.began and status.exit_code != CredentialError.exit_code


class SharedRun:
    """One caller's run in a folder: `lock`, then `claim`, work unless `adopted`, and `finish`."""

    folder: Folder

    def __init__(
        self, dest: str, arguments: str, *, labels: bool = False, content: str | None = None
    ) -> None:
        """`arguments` is equal for callers that typed the same.

        A run for a version's `labels` leaves the readiness of data in the folder as it is.
        `content` is where the files are, if `dest` has only the lock and the status.
        """
        self.dest = dest
        self.previous: RunStatus | None = None  # of the latest run before this one
        self.marker: dict[str, Any] | None = None  # the ready marker, as that run left it
        self.adopted: RunStatus | None = None  # another rank's outcome, which is this one's too
        self.is_beside = False  # it adds labels to data
        self.share: str | None = None  # the shard, once it is known; "" for everything
        self.whole_request: str | None = None  # as in `shares_of`, once it is known
        self.source: list[str | None] | None = None  # as in its status, once it is known
        self._listing: int | None = None  # once its share of that has been staged
        self._counts: dict[str, list[int]] = {}  # likewise
        self._labels = labels
        self._content = content or dest
        self._arguments = arguments
        self._caller = Caller(boot_id(), asked_at(), *launch_of(os.environ))
        self._is_open = False
        self._past: list[RunStatus] = []
        self._own: RunStatus | None = None  # from when the lock is ours

    @property
    def is_waiting(self) -> bool:
        return self._is_open and self.folder.is_waiting

    @property
    def repeats_launch(self) -> bool:
        """Whether this caller's launch has already made the folder ready for the same arguments."""
        previous, launch = self.previous, self._caller.launch
        if previous is None or launch is None or previous.state != "ready":
            return False
        return (previous.launch, previous.arguments) == (launch, self._arguments)

    def shards_once_ready(self, listing: int, counts: list[int]) -> dict[str, Any]:
        """The ready marker's keys for several shards that fill the folder."""
        if self.share:
            self._listing, self._counts = listing, {self.share: counts}
        shares = self._shares(is_ready=True)[0] or {}
        found: dict[str, dict[str, Any]] = {"shards": shares, "counts": self._counts_of(shares)}
        by_shard = {
            key: {share.partition(" ")[0]: value for share, value in values.items()}
            for key, values in found.items()
        }
        return by_shard if len(by_shard["shards"]) > 1 else {}

    async def lock(self) -> None:
        """Wait for the folder. Sets `adopted` if the same command failed to start meanwhile."""
        self.folder, self._is_open = Folder(self.dest), True
        await self.folder.lock()
        self._past = read_statuses(self.folder)
        self.previous = self._past[0] if self._past else None
        self.marker = read_ready(self.folder)  # a newer stager's is refused, and left as it is
        if self._labels and self._holds_data():
            self.is_beside = True
            self.folder.keep_ready()
            return
        boot, _, launch, rank = self._caller
        started = RunStatus("running", time.time(), began=time.monotonic())
        if self.previous:
            started = started._replace(retried=self.previous.retried, source=self.previous.source)
        self._own = started._replace(boot=boot, arguments=self._arguments, launch=launch, rank=rank)
        if not self._shared():  # otherwise the folder stays ready until `claim` has decided
            self._write(self._own)
        elif self._past[0].arguments == self._arguments:
            self._adopt(None)

    def claim(self, request: str, *, undoes_others: bool = False) -> RunStatus | None:
        """The outcome of `request` if another rank has had it. If not, the work is ours."""
        if self._own is None or self._adopt(request):
            return self.adopted
        is_unwritten = bool(self._shared())
        self._own = self._own._replace(request=request)
        valid = [] if undoes_others else self._past
        self._past = [past for past in valid if past.state == "ready" and past.request != request]
        if is_unwritten or undoes_others:
            self._write(self._own)
        return None

    def begin(self, retried: str | None) -> None:
        """Record what this run is about to change, since a kill leaves no time for that."""
        if self._own is not None:
            self._own = self._own._replace(retried=retried)
            self._write(self._own)

    def finish(self, report: dict[str, Any] | None, error: BaseException | None) -> None:
        """Leave the outcome, if this caller worked, and let go of the folder."""
        if self._own is not None and self.adopted is None:
            own = self._own._replace(finished_at=time.time(), ended=time.monotonic(), report=report)
            if isinstance(error, StagerError):
                own = own._replace(state="failed", exit_code=error.exit_code, error=str(error))
            elif error is not None:  # interrupted, so another rank takes over
                own = own._replace(state="stopped")
            elif report and report["failed"]:
                own = own._replace(state="failed", exit_code=1)
            else:
                own = own._replace(state="ready", exit_code=0, source=self.source)
            with contextlib.suppress(DiskError):
                self._write(own)
        if self._is_open:
            self.folder.close()

    def _holds_data(self) -> bool:
        """Whether the latest request here, ready or not, was for anything but labels."""
        if previous := self.previous:
            return previous.arguments != self._arguments and not is_of_labels(previous.report or {})
        return not is_of_labels(self.marker) if self.marker else self.folder.own_files() != [LOCK]

    def _shared(self) -> list[RunStatus]:
        now = time.monotonic()
        return [past for past in self._past if past.ended <= now and is_shared(past, self._caller)]

    def _adopt(self, request: str | None) -> bool:
        is_ready = os.path.isfile(f"{self._content}/{READY}")
        for past in self._shared():
            if past.request == request and (past.state == "failed" or is_ready):
                self.adopted = past
                return True
        return False

    def _write(self, status: RunStatus) -> None:
        """It is not flushed: the ready marker is what must last."""
        folder = self.folder
        if status.state != "ready":  # first, since on a full disk nothing else may be possible
            with folder.writing():
                folder.withdraw_ready()
        earlier = [p._asdict() for p in self._past if (p.state, p.boot) == ("ready", status.boot)]
        shares, whole = self._shares(is_ready=status.state == "ready")
        listings = {one: seen for one, seen in self._listings().items() if one in (shares or ())}
        counts = self._counts_of(shares or {})
        status = status._replace(shares=shares, listings=listings or None, counts=counts or None)
        latest = status._replace(shares_of=whole if shares else None)._asdict()
        content = {"version": STATUS_VERSION, **latest, "earlier": earlier[:_EARLIER_KEPT]}
        try:
            folder.replace(STATUS, json.dumps(content).encode() + b"\n", flush=False)
        except OSError:  # an empty file takes no space, and tells `wait` that the disk is full
            with contextlib.suppress(OSError):
                os.close(folder.open(STATUS, os.O_WRONLY | os.O_CREAT | os.O_TRUNC))

    def _listings(self) -> dict[str, int]:
        known = (self.previous and self.previous.listings) or {}
        return known | ({self.share: self._listing} if self.share and self._listing else {})

    def _counts_of(self, shares: dict[str, bool]) -> dict[str, list[int]]:
        known = ((self.previous and self.previous.counts) or {}) | self._counts
        return {share: known[share] for share in shares if share in known}

    def _shares(self, *, is_ready: bool) -> tuple[dict[str, bool] | None, str | None]:
        """The `shares` and `shares_of` of this run's status. A retry continues the last request."""
        previous = self.previous
        known, whole = (previous.shares, previous.shares_of) if previous else (None, None)
        if self.whole_request not in (None, whole):
            known, whole = dict.fromkeys(known or (), False), self.whole_request
        if not self.share:
            return None if self.share == "" and is_ready else known, whole
        others = {one: ok for one, ok in (known or {}).items() if are_siblings(one, self.share)}
        # A refresh that finds the source changed outdates the shards that have not seen that. A
        # shard that is only catching up does not, or a source that keeps growing never ends.
        before, now = (previous and previous.listings) or {}, self._listing
        if now and before.get(self.share, now) != now and (known or {}).get(self.share):
            others = {one: ok and before.get(one) == now for one, ok in others.items()}
        return others | {self.share: is_ready}, whole

"""How a node's ranks share a folder: one holds its lock and works, and the rest take its outcome.

Only the lock and the status file are used, so there is no collective to time out, and the kernel
hands the work on when the worker dies.
"""

import asyncio
import contextlib
import os
import time
from typing import Any

from stager.errors import StagerError
from stager.node.ranks import launch_of
from stager.node.status import STATUS, Status, read_statuses, this_boot, write_statuses
from stager.staging.folder import READY, Folder

_POLL_SECONDS = 0.1
_LATE_SECONDS = 600.0  # how long after a run's end a rank of the same launch may still take it
_KEPT = 7  # ranks that stage several lists in one folder do not keep step


class Turn:
    """One caller's visit to a folder. `arguments` is equal for callers that typed the same."""

    folder: Folder

    def __init__(self, dest: str, arguments: str) -> None:
        self.waiting = False
        self.adopted: Status | None = None
        self._dest = dest
        self._arguments = arguments
        self._arrived = time.monotonic()
        self._launch, self._rank = launch_of(os.environ)
        self._boot = this_boot()
        self._opened = False
        self._past: list[Status] = []
        self._own: Status | None = None  # from when the lock is ours

    @property
    def is_working(self) -> bool:
        return self._own is not None and self.adopted is None

    async def take(self) -> None:
        """Wait for the folder. Sets `adopted` if the same command failed to start meanwhile."""
        self.folder, self._opened = Folder(self._dest), True
        while not self.folder.try_lock():
            self.waiting = True
            await asyncio.sleep(_POLL_SECONDS)
        self.waiting = False
        self._past = read_statuses(self.folder)
        self._own = Status(
            "running",
            time.time(),
            boot=self._boot,
            arguments=self._arguments,
            launch=self._launch,
            ranks=[self._rank],
        )
        if not any(map(self._is_shared, self._past)):
            self._publish(self._own)
        elif self._past[0].arguments == self._arguments:
            self._adopt(None)

    def claim(self, request: str, *, undoes_others: bool = False) -> Status | None:
        """The outcome of `request` if another rank has had it. If not, the work is ours."""
        assert self._own is not None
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
                self._publish(
                    status._replace(state="failed", exit_code=error.exit_code, error=str(error))
                )
            elif error is not None:  # interrupted, which is no verdict: another rank takes over
                self._publish(status._replace(state="stopped"))
            elif report and report["failed"]:
                self._publish(status._replace(state="failed", exit_code=1))
            elif not self._publish(status._replace(state="ready", exit_code=0)):
                with contextlib.suppress(OSError):
                    self.folder.remove(STATUS)  # the ready marker speaks for itself
        if self._opened:
            self.folder.close()

    def _is_shared(self, status: Status) -> bool:
        """It ended while this caller waited, or it is from its launch and news to its rank."""
        if status.state not in ("ready", "failed") or status.boot != self._boot:
            return False
        return self._arrived <= status.ended <= time.monotonic() or (
            self._launch is not None
            and status.launch == self._launch
            and self._rank not in status.ranks
            and self._arrived - status.ended < _LATE_SECONDS
        )

    def _adopt(self, request: str | None) -> bool:
        for place, status in enumerate(self._past):
            if status.request != request or not self._is_shared(status):
                continue
            if status.state == "ready" and not self.folder.status(READY):
                continue
            self.adopted = status
            if self._launch is not None and status.launch == self._launch:
                self._past[place] = status._replace(ranks=[*status.ranks, self._rank])
                write_statuses(self.folder, self._past)
            return True
        return False

    def _publish(self, status: Status) -> bool:
        earlier = [
            past
            for past in self._past
            if past.state == "ready"
            and past.boot == self._boot
            and self._arrived - past.ended < _LATE_SECONDS
        ]
        return write_statuses(self.folder, [status, *earlier[:_KEPT]])

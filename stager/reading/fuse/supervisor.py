"""Forks a mount's processes, replaces those that die, and adds more while they are busy."""

import gc
import os
import signal
import time
from collections.abc import Callable, Sequence
from typing import NoReturn

from stager.progress import log
from stager.reading.fuse.mount_table import call_libc
from stager.reading.fuse.shared import Counters

TICK_SECONDS = 0.1
_BUSY = 0.6  # the share of their time above which a pool's processes are too few
_REST_SECONDS = 1.0  # before a process that failed by itself is started again
_EXIT_SECONDS = 2.0
_SET_PARENT_DEATH_SIGNAL = 1
_UNMOUNTED = 100  # an exit code

Job = Callable[[], object]


class Pool:
    """Processes of one kind, each of which has a number, and keeps it through restarts."""

    def __init__(
        self, job_for: Callable[[int], Job], counters: Sequence[Counters], sample_seconds: float
    ) -> None:
        """There are never more processes than `counters`, which are compared this often."""
        self._sample_seconds = sample_seconds
        self._job_for = job_for
        self._counters = counters
        self._jobs: list[Job] = []
        self._running: dict[int, int] = {}  # numbers, by process id
        self._due: dict[int, float] = {}  # when to start, by number
        self._sampled_at, self._busy = time.monotonic(), 0.0
        self._add()
        signal.signal(
            signal.SIGCHLD, signal.SIG_DFL
        )  # if it is ignored, no child can be waited for

    def __len__(self) -> int:
        return len(self._jobs)

    def _add(self) -> None:
        self._due[len(self)] = 0
        self._jobs.append(self._job_for(len(self)))

    def grow_if_busy(self) -> None:
        now, busy = time.monotonic(), sum(counters.busy_seconds for counters in self._counters)
        if (elapsed := now - self._sampled_at) < self._sample_seconds:
            return
        if busy - self._busy > _BUSY * elapsed * len(self) and len(self) < len(self._counters):
            self._add()
        self._sampled_at, self._busy = now, busy

    def tend(self) -> bool:
        """Start those that are missing. False once one has found the mount gone."""
        now = time.monotonic()
        for number, code in self._reap():
            if code == _UNMOUNTED:
                return False
            log.warning("A process of the mount ended with status %d, and is replaced.", code)
            self._due[number] = now + _REST_SECONDS if code > 0 else now
        for number in [number for number, due in self._due.items() if due <= now]:
            try:
                self._fork(number)
                del self._due[number]
            except OSError as error:
                log.warning("Cannot start a process for the mount: %s.", error.strerror)
                self._due[number] = now + _REST_SECONDS
        return True

    def stop(self) -> None:
        for pid in self._running:
            os.kill(pid, signal.SIGTERM)
        deadline = time.monotonic() + _EXIT_SECONDS
        while self._running and time.monotonic() < deadline:
            time.sleep(0.005)
            self._reap()
        for pid in self._running:
            os.kill(pid, signal.SIGKILL)

    def _reap(self) -> list[tuple[int, int]]:
        ended = [os.waitpid(pid, os.WNOHANG) for pid in self._running]
        return [(self._running.pop(pid), os.waitstatus_to_exitcode(s)) for pid, s in ended if pid]

    def _fork(self, number: int) -> None:
        gc.freeze()  # or the child's collector would copy all our pages
        parent = os.getpid()
        before = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            if not (pid := os.fork()):
                _be_child(self._jobs[number], parent)
            self._running[pid] = number
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)


class Unmounted(Exception):
    """A job raises it to end the mount. A job that merely returns is started again."""


def follow_parent() -> None:
    """Make a forked process end with its parent, and leave a terminal's signals to that."""
    call_libc("prctl", _SET_PARENT_DEATH_SIGNAL, int(signal.SIGKILL))
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _be_child(job: Job, parent: int) -> NoReturn:
    code = 1
    try:
        follow_parent()  # once all have died, readers get errors and do not wait for ever
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        if os.getppid() == parent:
            job()
    except Unmounted:
        code = _UNMOUNTED
    except BaseException:
        log.exception("A process of the mount failed unexpectedly.")
    finally:
        os._exit(code)


def wait_for_change() -> None:
    """Sleep for a tick, but no longer than until a child ends."""
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])
    signal.sigtimedwait([signal.SIGCHLD], TICK_SECONDS)

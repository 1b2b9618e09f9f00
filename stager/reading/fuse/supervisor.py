"""Forks a mount's processes, replaces those that die, and adds more while they are busy."""

import gc
import os
import pickle
import select
import signal
import socket
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import NoReturn

import uvloop

from stager.cache.contents import Cache
from stager.destination.mount_status import MountStatus
from stager.engine.workers import IdleCores
from stager.errors import StagerError
from stager.linux import call_libc
from stager.progress import log
from stager.reading.fuse.fetcher import PUBLISH_SECONDS, Prepared, run_fetcher
from stager.reading.fuse.server import Server, Unmounted
from stager.reading.fuse.shared import Counters, Shared
from stager.storage.client import keep_large_blocks
from stager.units import MIB

_TICK_SECONDS = 0.1
_BUSY = 0.6  # the share of their time above which a pool's processes are too few
_REST_SECONDS = 1.0  # before a process that failed by itself is started again
_EXIT_SECONDS = 2.0
_UNMOUNTED = 100  # an exit code
_PR_SET_PDEATHSIG = 1

Job = Callable[[], object]


def supervise(
    prepared: Prepared, device: int, cache: Cache, on_ready: Callable[[MountStatus], None]
) -> None:
    """Returns once the mount is gone."""
    url, checksum = prepared.request.source.url, prepared.mount.options.checksum
    shared = Shared(device, prepared.index, url)
    news, reporter = socket.socketpair(type=socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
    is_up = False

    def announce(outcome: MountStatus | StagerError) -> None:
        if not is_up:
            reporter.send(pickle.dumps(outcome))

    def fetch(number: int) -> None:
        work = run_fetcher(prepared, shared, number, cache.space.run, announce)
        uvloop.new_event_loop().run_until_complete(work)

    keep_large_blocks()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if it is ignored, no child can be waited for
    servers = _Pool(
        lambda n: Server(shared, n, cache, url, checksum).run, shared.servers, _TICK_SECONDS
    )
    # A fetcher opens connections of its own, which pays only if it has a core to itself.
    fetchers = _Pool(
        lambda n: partial(fetch, n), shared.fetchers, 2 * PUBLISH_SECONDS, IdleCores().lately
    )
    try:
        while fetchers.tend() and servers.tend():
            if is_up:
                signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])
                signal.sigtimedwait([signal.SIGCHLD], _TICK_SECONDS)
                servers.grow_if_busy()
                if shared.state.may_add_fetchers:
                    fetchers.grow_if_busy()
            elif select.select([news], [], [], _TICK_SECONDS)[0]:
                if isinstance(outcome := pickle.loads(news.recv(MIB)), StagerError):
                    raise outcome
                is_up = True
                on_ready(outcome)
    finally:
        fetchers.stop()  # first, since a fill that is being bound needs the servers' answers
        servers.stop()
        os.close(device)  # or unmounting could wait for an answer


class _Pool:
    """Processes of one kind, each of which has a number, and keeps it through restarts."""

    def __init__(
        self,
        job_for: Callable[[int], Job],
        counters: Sequence[Counters],
        sample_seconds: float,
        free_cores: Callable[[], int] = lambda: 1,
    ) -> None:
        """There are never more processes than `counters`, which are compared this often."""
        self._job_for = job_for
        self._counters = counters
        self._sample_seconds = sample_seconds
        self._free_cores = free_cores
        self._jobs = [job_for(0)]
        self._running: dict[int, int] = {}  # numbers, by process id
        self._due = {0: 0.0}  # when to start, by number
        self._sampled_at, self._busy = time.monotonic(), 0.0

    def grow_if_busy(self) -> None:
        now, busy = time.monotonic(), sum(counters.busy_seconds for counters in self._counters)
        if (elapsed := now - self._sampled_at) < self._sample_seconds:
            return
        size = len(self._jobs)
        has_room = size < len(self._counters) and self._free_cores()
        if has_room and busy - self._busy > _BUSY * elapsed * size:
            self._jobs.append(self._job_for(size))
            self._due[size] = now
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


def follow_parent() -> None:
    """Make a forked process end with its parent, and leave a terminal's signals to that."""
    call_libc("prctl", _PR_SET_PDEATHSIG, int(signal.SIGKILL))
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _be_child(job: Job, parent: int) -> NoReturn:
    """A job that returns is started again."""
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

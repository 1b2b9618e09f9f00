"""The pacer on the event loop: requests wait here for their turn."""

import asyncio
import contextlib
import os
import resource
from collections import deque
from time import monotonic, thread_time

from stager.engine.pacer import Pacer
from stager.threads import busy_seconds, times_slept

_CPU_SAMPLE_SECONDS = 0.04
_RESERVED_FILES = 24
_FILES_PER_REQUEST = 3  # a socket on each HTTP path, and the file being written


def affordable_concurrency(wanted: int) -> int:
    """As much of `wanted` as the limit on open files allows."""
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if limit == resource.RLIM_INFINITY:
        return wanted
    with contextlib.suppress(OSError):
        limit -= len(os.listdir("/proc/self/fd"))
    return max(1, min(wanted, (limit - _RESERVED_FILES) // _FILES_PER_REQUEST))


class Gate:
    """Shared by everything in a process that draws on one account's budget."""

    def __init__(self, pacer: Pacer) -> None:
        self.pacer = pacer
        self.cpu_share = 0.0  # of the loop's thread, lately
        self._urgent: deque[tuple[asyncio.Future[float], float]] = deque()
        self._ordinary: deque[tuple[asyncio.Future[float], float]] = deque()
        self._timer: asyncio.TimerHandle | None = None
        self._sampled_at, self._cpu, self._busy = monotonic(), thread_time(), busy_seconds()
        self._slept = times_slept()

    def try_enter(self, now: float, size: float) -> bool:
        pacer = self.pacer
        if pacer.in_flight >= pacer.window or self._ordinary or self._urgent:
            return False
        if pacer.requests.free_at > now or pacer.bytes.free_at > now:
            return False
        pacer.start(now, size)
        return True

    async def enter(self, size: float, urgent: bool) -> float:
        """Returns when the pacer let it start. A refusal may arrive before the caller resumes."""
        turn: asyncio.Future[float] = asyncio.get_running_loop().create_future()
        (self._urgent if urgent else self._ordinary).append((turn, size))
        self._admit()
        try:
            return await turn
        except asyncio.CancelledError:
            if not turn.cancelled():  # admitted and cancelled in the same turn of the loop
                self.pacer.failed(size)
                self._admit()
            raise

    def left(self, now: float) -> None:
        """Call after telling the pacer how a request ended."""
        if now - self._sampled_at > _CPU_SAMPLE_SECONDS:
            self._sample_cpu(now)
        if self._ordinary or self._urgent:
            self._admit()

    def _sample_cpu(self, now: float) -> None:
        cpu, busy, elapsed = thread_time(), busy_seconds(), now - self._sampled_at
        self.cpu_share = (cpu - self._cpu) / elapsed
        # A loop that waits for a core has no time to spare either. Time that a hypervisor took is
        # counted nowhere, but a loop that never slept was not idle.
        slept = times_slept()
        share = max(self.cpu_share, (busy - self._busy) / elapsed) if slept > self._slept else 1
        self.pacer.loop_was_busy(now, share)
        self._sampled_at, self._cpu, self._busy, self._slept = now, cpu, busy, slept

    def _admit(self) -> None:
        pacer, now = self.pacer, monotonic()
        while (queue := self._urgent or self._ordinary) and pacer.in_flight < pacer.window:
            if (wait := pacer.free_at - now) > 0:
                if self._timer is None:
                    # Look again soon: a finished request may hand back part of its guessed cost.
                    delay = min(max(wait, 0.002), 0.1)
                    self._timer = asyncio.get_running_loop().call_later(delay, self._wake)
                return
            turn, size = queue.popleft()
            if not turn.done():
                pacer.start(now, size)
                turn.set_result(now)

    def _wake(self) -> None:
        self._timer = None
        self._admit()

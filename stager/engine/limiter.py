"""The pacer on the event loop: requests wait here for their turn."""

import asyncio
import contextlib
import os
import resource
import sys
from collections import deque
from time import monotonic, thread_time
from typing import NamedTuple

from stager.engine.pacer import DEFAULT_CONCURRENCY, LARGE_REQUEST, OBSERVE_SECONDS, Pacer
from stager.engine.watchdog import TICK_SECONDS, Attempt, Watchdog
from stager.errors import UsageError
from stager.linux import busy_seconds, times_slept

_URGENT_EXTRA = 64  # places beyond the window, so that readers do not wait for each other
_RESERVED_FILES = 24
_FEWEST_FILES = 16
_FILES_PER_REQUEST = 3  # a socket to the source, one to the registry, and the file being written


def affordable_concurrency() -> int:
    """As many requests at once as the limit on open files allows."""
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if limit == resource.RLIM_INFINITY:
        return sys.maxsize
    free = limit
    with contextlib.suppress(OSError):
        free -= len(os.listdir("/proc/self/fd"))
    if free < _FEWEST_FILES:
        raise UsageError(
            f"This process may open only {limit} files, and needs {limit - free + _FEWEST_FILES} "
            "or more. Raise `ulimit -n`."
        )
    return max(1, (free - _RESERVED_FILES) // _FILES_PER_REQUEST)


class Limits(NamedTuple):
    """The user's ceilings. They hold for all of a command's processes together."""

    concurrency: int | None = None
    max_requests: float | None = None
    max_bandwidth: float | None = None
    is_fixed: bool = False  # always use all of the concurrency, in order to measure it

    def share(self, processes: int) -> "Limits":
        return Limits(
            self.concurrency and max(1, self.concurrency // processes),
            self.max_requests and self.max_requests / processes,
            self.max_bandwidth and self.max_bandwidth / processes,
            self.is_fixed,
        )


class Limiter:
    """Shared by everything in a process that draws on one account's budget."""

    def __init__(self, pacer: Pacer) -> None:
        self.pacer = pacer
        self.limits = self.share = Limits()  # the command's, and each of its processes'
        self._processes = 1
        self._affordable = affordable_concurrency()
        if pacer.concurrency > self._affordable:
            pacer.limit(self._affordable, None, None)
        self.watchdog = Watchdog()
        self._urgent: deque[tuple[asyncio.Future[float], float]] = deque()
        self._ordinary: deque[tuple[asyncio.Future[float], float]] = deque()
        self._timer: asyncio.TimerHandle | None = None
        self._ticking = False
        self._sampled_at, self._cpu, self._busy = monotonic(), thread_time(), busy_seconds()
        self._slept = times_slept()
        pacer.observe(self._sampled_at, 0, 0, streaming=False)

    def limit(self, limits: Limits) -> None:
        self.limits, before = limits, self.share
        self.share = share = limits.share(self._processes)
        if share != before:
            concurrency = min(share.concurrency or DEFAULT_CONCURRENCY, self._affordable)
            self.pacer.limit(concurrency, share.max_requests, share.max_bandwidth)
            if share.is_fixed:
                self.pacer.fix_window(concurrency)

    def count_processes(self, more: int) -> None:
        """So many more, or fewer, share the limits from now on."""
        self._processes += more
        self.limit(self.limits)

    def try_enter(self, now: float, size: float) -> bool:
        """Start an ordinary request, if it need not wait."""
        pacer = self.pacer
        is_queued = self._ordinary or self._urgent
        if is_queued or pacer.in_flight >= pacer.window or pacer.free_at > now:
            return False
        if size >= LARGE_REQUEST and pacer.in_flight >= pacer.window_for_large:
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
                self.pacer.failed()
                self._admit()
            raise

    def watch(self, attempt: Attempt) -> None:
        self.watchdog.attempts.add(attempt)
        if not self._ticking:
            self._tick_later()

    def succeeded(self, now: float, attempt: Attempt, guess: float, moved: int) -> None:
        """`guess` is the size that the attempt was let in with."""
        self.watchdog.latencies.append(latency := now - attempt.sent_at)
        if attempt.sent:
            self.watchdog.uploaded(attempt.sent, latency)
        self.pacer.succeeded(now, attempt.sent_at, guess, moved, attempt.name)
        self.left(now, attempt)

    def left(self, now: float, attempt: Attempt) -> None:
        """Call after telling the pacer how an attempt ended."""
        self.watchdog.attempts.remove(attempt)
        if now - self._sampled_at > OBSERVE_SECONDS:
            self._observe(now)
        if self._ordinary or self._urgent:
            self._admit()

    def _tick_later(self) -> None:
        self._ticking = True
        due = monotonic() + TICK_SECONDS
        asyncio.get_running_loop().call_later(TICK_SECONDS, self._tick, due)

    def _tick(self, due: float) -> None:
        pacer, watchdog, now = self.pacer, self.watchdog, monotonic()
        self._ticking = False
        if watchdog.attempts:
            self._tick_later()
        # If this process was held up, replies may lie unread.
        if now - due > TICK_SECONDS or not watchdog.attempts:
            watchdog.skip_tick(pacer.bytes_moved)
            return
        for attempt in watchdog.tick(pacer.bytes_moved):
            attempt.hung = True
            attempt.cancel()
        if now - self._sampled_at > OBSERVE_SECONDS:
            self._observe(now)
        silent = sum(attempt.silent_seconds > TICK_SECONDS for attempt in watchdog.attempts)
        if silent >= pacer.window:
            pacer.widen()
        self._admit()

    def _observe(self, now: float) -> None:
        cpu, busy, elapsed = thread_time(), busy_seconds(), now - self._sampled_at
        # A loop that waits for a core has no time to spare either. Time that a hypervisor took is
        # counted nowhere, but a loop that never slept was not idle.
        slept = times_slept()
        share = max(cpu - self._cpu, busy - self._busy) / elapsed if slept > self._slept else 1
        streaming = 4 * self.watchdog.moving > min(self.pacer.window, self.pacer.window_for_large)
        self.pacer.observe(now, share, self.watchdog.arriving, streaming)
        self._sampled_at, self._cpu, self._busy, self._slept = now, cpu, busy, slept

    def _admit(self) -> None:
        pacer, now = self.pacer, monotonic()
        while queue := self._urgent or self._ordinary:
            window = pacer.window
            if self._urgent:
                window = min(window + _URGENT_EXTRA, pacer.concurrency)
            elif queue[0][1] >= LARGE_REQUEST:
                window = min(window, pacer.window_for_large)
            if pacer.in_flight >= window:
                return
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

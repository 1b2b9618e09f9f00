"""Runs disk work on the event loop while that is cheapest, and on threads when it is not."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from time import monotonic
from typing import TypeVar

from stager.linux import times_slept, usable_cores
from stager.units import KIB, MIB

T = TypeVar("T")

_THREADS = 16
_WORTH_A_THREAD = 256 * KIB
_FAST_SECONDS = 0.0005  # what a file may take, beside its bytes, and not count as slow
_FAST_BYTES_PER_SECOND = 200 * MIB
_TOLERATED_SECONDS = 0.03
_SLOW_ON_A_THREAD_SECONDS = 0.25  # more, since a thread also waits for the interpreter
_SLOW_SPELL_SECONDS = 2.0


class Disk:
    """Handing a small write to a thread costs more than the write, unless the disk is slow."""

    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(_THREADS, "stager-disk")
        self._spare_cores = usable_cores() > 1
        self._overrun = 0.0
        self._slow_until = 0.0

    @property
    def is_slow(self) -> bool:
        return monotonic() < self._slow_until

    async def run(self, size: int, files: int, work: Callable[..., T], *args: object) -> T:
        """Do `work`, which writes `size` bytes to so many files."""
        if self.wants_thread(size, files):
            return await self.on_thread(size, work, *args)
        return self.at_once(size, files, work, *args)

    def wants_thread(self, size: int, files: int) -> bool:
        return self.is_slow or (self._spare_cores and size >= files * _WORTH_A_THREAD)

    def at_once(self, size: int, files: int, work: Callable[..., T], *args: object) -> T:
        start, sleeps = monotonic(), times_slept()
        result = work(*args)
        took = monotonic() - start
        # A call that never slept only lost its core, and a thread would fare no better.
        self._judge(took if took > _FAST_SECONDS and times_slept() > sleeps else 0, size, files)
        return result

    async def on_thread(self, size: int, work: Callable[..., T], *args: object) -> T:
        """It outlasts a cancellation: a late write must not land on the next attempt's bytes."""

        def timed() -> T:
            start = monotonic()
            result = work(*args)
            if (took := monotonic() - start) > _SLOW_ON_A_THREAD_SECONDS:
                self._judge(took, size, 1)
            return result

        running = asyncio.wrap_future(self._threads.submit(timed))
        cancelled = None
        while not running.done():
            try:
                await asyncio.wait([running])
            except asyncio.CancelledError as error:
                cancelled = error
        if cancelled is not None:
            running.exception()  # which nobody is left to hear
            raise cancelled
        return running.result()

    def _judge(self, took: float, size: int, files: int) -> None:
        allowed = files * _FAST_SECONDS + size / _FAST_BYTES_PER_SECOND
        self._overrun = max(0.0, self._overrun + took - allowed)
        if self._overrun > _TOLERATED_SECONDS:
            self._overrun = 0.0
            self._slow_until = monotonic() + max(_SLOW_SPELL_SECONDS, 10 * took)

    def close(self) -> None:
        self._threads.shutdown(wait=False)

"""The one retry loop. Every request that stager makes is paced, counted and retried here."""

import asyncio
from collections.abc import Awaitable, Callable
from time import monotonic
from typing import Any, NamedTuple, TypeVar

from stager.engine.gate import Gate
from stager.engine.retries import History, RetryPolicy
from stager.engine.watchdog import Attempt
from stager.storage.base import Cause, RequestError
from stager.storage.http import current_traffic, stalled

T = TypeVar("T")

_THROTTLED_SHOWN_SECONDS = 5.0


class Load(NamedTuple):
    """The request that has been held up for longest, and how many are in flight."""

    seconds: float = 0
    name: str = ""
    in_flight: int = 0


class Engine:
    """One operation's requests and their counts. Several engines can share a gate."""

    def __init__(self, gate: Gate, patience: float | None = None) -> None:
        self.gate = gate
        self._loop = asyncio.get_running_loop()  # looking it up costs a system call
        self.policy = RetryPolicy(patience)
        self.requests = 0
        self.throttled = 0
        self.sleeping = 0
        self.last_error = ""
        self.worker_loads: dict[object, Load] = {}
        # The latest attempt of each unfinished request, and since when that has been failing.
        self._open: dict[Attempt | None, float | None] = {}
        self._throttled_at = -_THROTTLED_SHOWN_SECONDS

    @property
    def is_throttled(self) -> bool:
        return monotonic() - self._throttled_at < _THROTTLED_SHOWN_SECONDS

    def load(self) -> Load:
        """With that of the worker processes."""
        now, active, others = monotonic(), self.gate.watchdog.attempts, self.worker_loads.values()
        seconds, name, _ = max(others, default=Load())
        for attempt, since in self._open.items():
            if attempt and (since or attempt.silent_seconds):
                is_moving = attempt in active and attempt.seen and not attempt.silent_seconds
                held = now - since if since and not is_moving else attempt.silent_seconds
                seconds, name = max((seconds, name), (held, attempt.name))
        in_flight = len(active.intersection(self._open)) + sum(load.in_flight for load in others)
        return Load(seconds, name, in_flight)

    def count_in(self, requests: int, throttled: int, last_error: str) -> None:
        """What a worker process has done for the same operation."""
        self.requests += requests
        self.throttled += throttled
        self.last_error = last_error or self.last_error
        if throttled:
            self._throttled_at = monotonic()

    async def call(
        self,
        attempt: Callable[..., Awaitable[T]],
        *args: Any,
        size: int | None = 0,
        measure: Callable[[T], int] | None = None,
        urgent: bool = False,
    ) -> T:
        """Await `attempt(*args)` under the pacer until it succeeds or is given up.

        `size` is the bytes it will move, or None if unknown; `measure(result)` tells how many it
        did. An urgent call, which somebody waits for, goes ahead of all ordinary ones and may
        exceed the window. An attempt that hangs is cancelled and made again. Raises `RequestError`
        when this request is lost, and `StagerError` when the whole operation is.
        """
        gate, policy, task = self.gate, self.policy, asyncio.current_task(self._loop)
        assert task is not None
        history: History | None = None
        watched = failing_since = None
        try:
            while True:
                guess = gate.pacer.typical_size if size is None else size
                asked_at = sent_at = monotonic()
                if not gate.try_enter(sent_at, guess):
                    sent_at = await gate.enter(guess, urgent)
                self.requests += 1
                self._open.pop(watched, None)
                watched = Attempt(task.cancel, history.reissues if history else 0, sent_at, guess)
                self._open[watched] = failing_since
                watched.patience = policy.patience
                if history is not None:
                    if (policy.answered_at or 0) > asked_at:  # it only waited for its turn
                        history.since += sent_at - asked_at
                    watched.patience -= sent_at - history.since
                current_traffic.set(watched)
                gate.watch(watched)
                try:
                    result = await attempt(*args)
                except BaseException as raised:
                    error = raised
                    was_cancelled = isinstance(error, asyncio.CancelledError)
                    if watched.hung and task.uncancel() == 0 and was_cancelled:
                        error = stalled(watched.silent_seconds)
                    history = self._failed(watched, error, history)
                    self._open[watched] = failing_since = failing_since or history.since
                    if not isinstance(error, RequestError):
                        raise
                else:
                    if watched.hung:  # it finished all the same
                        task.uncancel()
                    self._succeeded(watched, measure(result) if measure else size or 0)
                    return result
                await self._rest(error, history)
        finally:
            self._open.pop(watched, None)

    async def _rest(self, error: RequestError, history: History) -> None:
        delay = self.policy.delay(monotonic(), error, history, self.sleeping)
        self.sleeping += 1
        try:
            await asyncio.sleep(delay)
        finally:
            self.sleeping -= 1

    def _succeeded(self, watched: Attempt, moved: int) -> None:
        gate, policy, sent_at = self.gate, self.policy, watched.sent_at
        now = policy.answered_at = monotonic()
        policy.streak = 0
        gate.watchdog.latencies.append(now - sent_at)
        if watched.sent:
            gate.watchdog.uploaded(watched.sent, now - sent_at)
        gate.pacer.succeeded(now, sent_at, watched.guess, moved, watched.name)
        gate.left(now, watched)

    def _failed(self, watched: Attempt, error: BaseException, earlier: History | None) -> History:
        now, pacer = monotonic(), self.gate.pacer
        history = earlier or History(now - watched.silent_seconds)
        history.reissues = watched.reissues + watched.hung
        pacer.failed()
        if isinstance(error, RequestError):
            self.last_error = error.detail
            if earlier and error.cause is Cause.NETWORK:  # it was not failing while bytes came
                history.since += watched.moving_seconds
            if error.cause is Cause.THROTTLED:
                self.throttled += 1
                self._throttled_at = now
                pacer.throttled(
                    now, watched.sent_at, watched.guess, error, watched.name, history.is_fresh
                )
        self.gate.left(now, watched)
        return history

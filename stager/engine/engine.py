"""The one retry loop. Every request that stager makes is paced, counted and retried here."""

import asyncio
from collections.abc import Awaitable, Callable
from time import monotonic
from typing import Any, NamedTuple, TypeVar

from stager.engine.limiter import Limiter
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
    """One operation's requests and their counts. Several engines can share a limiter."""

    def __init__(self, limiter: Limiter, patience: float | None = None) -> None:
        self.limiter = limiter
        self._loop = asyncio.get_running_loop()  # looking it up costs a system call
        self.policy = RetryPolicy(patience)
        self.requests = 0
        self.throttled = 0
        self.sleeping = 0
        self.last_error = ""
        self.worker_loads: dict[object, Load] = {}
        # The latest attempt of each request that is being tried again, and when it first failed.
        self._failing: dict[History, tuple[Attempt, float]] = {}
        self._throttled_at = -_THROTTLED_SHOWN_SECONDS

    @property
    def is_throttled(self) -> bool:
        return monotonic() - self._throttled_at < _THROTTLED_SHOWN_SECONDS

    def load(self) -> Load:
        """With that of the worker processes."""
        now, others = monotonic(), self.worker_loads.values()
        in_flight = {each for each in self.limiter.watchdog.attempts if each.owner is self}
        held = [Load(attempt.silent_seconds, attempt.name) for attempt in in_flight]
        # The watchdog is patient with a listing, and counts none of its silence.
        unanswered = (each for each in in_flight if not (each.received or each.sent))
        held += [Load(now - attempt.sent_at, attempt.name) for attempt in unanswered]
        for attempt, since in self._failing.values():
            if attempt not in in_flight or attempt.silent_seconds or not attempt.seen:
                held.append(Load(now - since, attempt.name))
        seconds, name, _ = max([*held, *others], default=Load())
        return Load(seconds, name, len(in_flight) + sum(load.in_flight for load in others))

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
        limiter, policy, task = self.limiter, self.policy, asyncio.current_task(self._loop)
        assert task is not None
        history: History | None = None
        try:
            while True:
                guess = limiter.pacer.typical_size if size is None else size
                asked_at = sent_at = monotonic()
                if not limiter.try_enter(sent_at, guess):
                    sent_at = await limiter.enter(guess, urgent)
                self.requests += 1
                watched = Attempt(task.cancel, 0, sent_at, policy.patience, self)
                if history is not None:
                    self._continue(history, watched, asked_at)
                current_traffic.set(watched)
                limiter.watch(watched)
                try:
                    result = await attempt(*args)
                except BaseException as raised:
                    error = raised
                    was_cancelled = isinstance(error, asyncio.CancelledError)
                    if watched.hung and task.uncancel() == 0 and was_cancelled:
                        error = stalled(watched.silent_seconds)
                    history = self._failed(watched, guess, error, history)
                    if not isinstance(error, RequestError):
                        raise
                else:
                    if watched.hung:  # it finished all the same
                        task.uncancel()
                    now = policy.answered_at = monotonic()
                    policy.streak = 0
                    limiter.succeeded(
                        now, watched, guess, measure(result) if measure else size or 0
                    )
                    return result
                await self._rest(error, history)
        finally:
            if history is not None:
                del self._failing[history]

    def _continue(self, history: History, watched: Attempt, asked_at: float) -> None:
        if (self.policy.answered_at or 0) > asked_at:  # it only waited for the pacer
            history.since += watched.sent_at - asked_at
        watched.patience -= watched.sent_at - history.since
        watched.reissues = history.reissues
        self._failing[history] = watched, self._failing[history][1]

    async def _rest(self, error: RequestError, history: History) -> None:
        delay = self.policy.delay(monotonic(), error, history, self.sleeping)
        self.sleeping += 1
        try:
            await asyncio.sleep(delay)
        finally:
            self.sleeping -= 1

    def _failed(
        self, watched: Attempt, guess: float, error: BaseException, earlier: History | None
    ) -> History:
        now, pacer = monotonic(), self.limiter.pacer
        history = earlier or History(now - watched.silent_seconds)
        held_since = history.since if watched.received or watched.sent else watched.sent_at
        self._failing.setdefault(history, (watched, held_since))
        history.reissues = watched.reissues + watched.hung
        pacer.failed()
        if isinstance(error, RequestError):
            self.last_error = error.detail
            if earlier and error.cause is Cause.NETWORK:  # it was not failing while bytes came
                history.since += watched.moving_seconds
            if error.cause is Cause.THROTTLED:
                self.throttled += 1
                self._throttled_at = now
                pacer.throttled(now, watched.sent_at, guess, error, watched.name, history.is_fresh)
        self.limiter.left(now, watched)
        return history

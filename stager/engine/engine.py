"""The one retry loop. Every request that stager makes goes through `Engine.call`."""

import asyncio
from collections import Counter, deque
from collections.abc import Awaitable, Callable
from time import monotonic
from typing import Any, TypeVar

from stager.engine.gate import Gate
from stager.engine.retries import PATIENCE_SECONDS, History, RetryPolicy
from stager.store.base import Cause, RequestError

T = TypeVar("T")

_STRAGGLER_SECONDS = 1.0
_STRAGGLER_FACTOR = 5
_MAX_REISSUES = 2
_THROTTLED_SHOWN_SECONDS = 5.0


class Engine:
    """One operation's requests and their counts. Several engines can share a gate."""

    def __init__(self, gate: Gate, patience: float = PATIENCE_SECONDS) -> None:
        self.gate = gate
        self._loop = asyncio.get_running_loop()  # looking it up costs a system call
        self.policy = RetryPolicy(patience)
        self.requests = 0
        self.throttled = 0
        self.sleeping = 0
        self.last_error = ""
        self.latencies: deque[float] = deque(maxlen=1024)  # of the latest successes
        self._throttled_at = -_THROTTLED_SHOWN_SECONDS
        self._may_reissue: dict[asyncio.Task[Any] | None, tuple[float, int]] = {}
        self._reissuing: Counter[asyncio.Task[Any] | None] = Counter()  # our own cancellations

    @property
    def is_throttled(self) -> bool:
        return monotonic() - self._throttled_at < _THROTTLED_SHOWN_SECONDS

    async def call(
        self,
        attempt: Callable[..., Awaitable[T]],
        *args: Any,
        size: int | None = 0,
        measure: Callable[..., int] | None = None,
        urgent: bool = False,
    ) -> T:
        """Await `attempt(*args)` under the pacer until it succeeds or is given up.

        `size` is the bytes it will move, or None if unknown; `measure(result, *args)` tells how
        many it did. An urgent call goes ahead of all waiting ordinary ones. Raises `RequestError`
        when this request is lost, and `StagerError` when the whole operation is.
        """
        gate, policy, task = self.gate, self.policy, asyncio.current_task(self._loop)
        pacer = gate.pacer
        history: History | None = None
        reissues = 0
        while True:
            guess = pacer.typical_size if size is None else size
            sent_at = monotonic()
            if not gate.try_enter(sent_at, guess):
                sent_at = await gate.enter(guess, urgent)
            self.requests += 1
            self._may_reissue[task] = sent_at, reissues
            try:
                result = await attempt(*args)
            except BaseException as error:
                now = monotonic()
                pacer.failed(guess)
                history = history or History(now)
                if isinstance(error, RequestError):
                    self._note(error, history, now, sent_at)
                gate.left(now)
                if isinstance(error, RequestError):
                    delay = policy.delay(now, error, history)
                elif self._was_reissued(task, error):
                    reissues, delay = reissues + 1, 0
                else:
                    raise
            else:
                now = policy.answered_at = monotonic()
                policy.streak = 0
                self.latencies.append(now - sent_at)
                pacer.succeeded(guess, measure(result, *args) if measure else size or 0)
                gate.left(now)
                return result
            finally:
                self._may_reissue.pop(task, None)
            self.sleeping += 1
            try:
                await asyncio.sleep(delay)
            finally:
                self.sleeping -= 1

    def _note(self, error: RequestError, history: History, now: float, sent_at: float) -> None:
        self.last_error = error.detail
        if error.cause is Cause.THROTTLED:
            self.throttled += 1
            self._throttled_at = now
            if history.failures < 3:  # one blob that is always refused says nothing of the rest
                self.gate.pacer.throttled(now, sent_at, error.limit)

    def _was_reissued(self, task: asyncio.Task[Any] | None, error: BaseException) -> bool:
        if task is None or task not in self._reissuing:
            return False
        for _ in range(self._reissuing.pop(task)):  # an attempt may have swallowed an earlier one
            task.uncancel()
        return not task.cancelling() and isinstance(error, asyncio.CancelledError)

    def reissue_stragglers(self) -> None:
        """Drop attempts that are far slower than the rest, so that they start afresh."""
        if len(self.latencies) < 8:
            return
        usual = sorted(self.latencies)[len(self.latencies) * 3 // 4]
        limit, now = max(_STRAGGLER_SECONDS, _STRAGGLER_FACTOR * usual), monotonic()
        for task, (sent_at, reissues) in list(self._may_reissue.items()):
            if task and reissues < _MAX_REISSUES and now - sent_at > limit * 3**reissues:
                del self._may_reissue[task]
                self._reissuing[task] += 1
                task.cancel()

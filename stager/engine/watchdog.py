"""Finds the attempts that hang, by the bytes that they move. Plain code that is told of ticks."""

import math
from collections import deque
from collections.abc import Callable

from stager.engine.pacer import THIN_STREAM
from stager.storage.http import Traffic

TICK_SECONDS = 0.25
_LEAST_SILENCE = 1.5  # seconds
_FIRST_LATENCY = 0.5  # seconds, until some replies have come
_SLOWER = 5  # than usual, for a silence to count
_TRICKLE = 1 / 16  # of the fair speed
_MEMORY = 0.75  # the share of the measured speed that outlives a tick
_SMALL_UPLOAD = 16 << 10  # bytes, which a new connection sends at once
_MOST_REISSUES = 2  # of one request; after that only the transport's own limit holds
_MANY = 8  # silent attempts, from which a common cause is likelier than bad connections


class Attempt(Traffic):
    """One try of a request, as the engine watches it."""

    hung = False  # so it is being cancelled
    seen = 0  # bytes, at the last tick
    moving_seconds = silent_seconds = 0.0

    def __init__(
        self,
        cancel: Callable[[], object],
        reissues: int,
        sent_at: float = 0,
        patience: float = math.inf,
        owner: object = None,
    ) -> None:
        """After `patience` seconds of silence, its request's time is up."""
        self.cancel, self.reissues, self.owner = cancel, reissues, owner
        self.sent_at, self.patience = sent_at, patience

    @property
    def is_out_of_time(self) -> bool:
        if self.hung or self.sent > _SMALL_UPLOAD:  # then silence does not show that nothing moves
            return False
        return self.silent_seconds >= max(self.patience, _LEAST_SILENCE)


class Watchdog:
    """Time is counted in ticks, so a client that is too busy to tick does not blame storage."""

    def __init__(self) -> None:
        self.attempts: set[Attempt] = set()
        self.latencies: deque[float] = deque(maxlen=128)  # of the latest successes
        self.moving = 0  # attempts that were in the middle of a reply at the last tick
        self._total = 0
        self._bytes = self._seconds = 0.0  # of all attempts together, lately
        self._upload_bytes = self._upload_seconds = 0.0  # of the latest that succeeded

    @property
    def arriving(self) -> int:
        """The bytes of unfinished replies."""
        return sum(attempt.received for attempt in self.attempts)

    def uploaded(self, size: int, seconds: float) -> None:
        self._upload_bytes = _MEMORY * self._upload_bytes + size
        self._upload_seconds = _MEMORY * self._upload_seconds + seconds

    def skip_tick(self, bytes_moved: int) -> None:
        """In place of a tick that came late, whose bytes would pass for a higher speed."""
        self._total = bytes_moved + self.arriving

    def tick(self, bytes_moved: int) -> list[Attempt]:
        """`bytes_moved` is by all attempts that have succeeded. Returns those to start afresh."""
        total = bytes_moved + self.arriving
        self._bytes = _MEMORY * self._bytes + max(0, total - self._total)
        self._seconds = _MEMORY * self._seconds + TICK_SECONDS * max(1, len(self.attempts))
        self._total = total
        fair_speed = self._bytes / self._seconds
        for attempt in self.attempts:
            got, attempt.seen = attempt.received - attempt.seen, attempt.received
            if attempt.waiting and got <= _TRICKLE * fair_speed * TICK_SECONDS:
                attempt.silent_seconds += TICK_SECONDS
            else:
                attempt.silent_seconds = 0
                attempt.moving_seconds += TICK_SECONDS if got else 0
        self.moving = sum(attempt.waiting and attempt.seen > 0 for attempt in self.attempts)
        streams = sum(attempt.moving_seconds > 2 * TICK_SECONDS for attempt in self.attempts)
        if streams >= _MANY and fair_speed < THIN_STREAM:
            for attempt in self.attempts:
                attempt.in_jam = True
        elif len(self.attempts) < _MANY:  # TCP may wait for a minute more, though the link is free
            for attempt in self.attempts:
                attempt.in_jam = False
        silent = [attempt for attempt in self.attempts if attempt.silent_seconds > TICK_SECONDS]
        if not silent:
            return []
        unserved = [attempt for attempt in silent if attempt.on_new_connection]
        if len(unserved) >= _MANY and fair_speed > 0:
            # A busy server attends first to the connections that it has. More would not help.
            for attempt in unserved:
                attempt.reissues = _MOST_REISSUES
        usual = _FIRST_LATENCY
        if self.latencies:
            usual = sorted(self.latencies)[len(self.latencies) * 3 // 4]
        if _MANY <= len(silent) < len(self.attempts):  # a queue, which new requests would lengthen
            usual = max(usual, _LEAST_SILENCE)
        late = [attempt for attempt in silent if attempt.is_out_of_time]
        return late or [attempt for attempt in silent if self._hangs(attempt, usual)][:_MANY]

    def _hangs(self, attempt: Attempt, usual: float) -> bool:
        if attempt.hung or attempt.in_jam or attempt.reissues >= _MOST_REISSUES:
            return False
        if attempt.sent > _SMALL_UPLOAD:
            # Buffers hide an upload's progress, so it gets the time that others of its size took.
            if not self._upload_bytes:
                return False
            usual = max(usual, attempt.sent * self._upload_seconds / self._upload_bytes)
        # A restart loses what has arrived, so wait at least as long as that took.
        allowed = max(_LEAST_SILENCE, _SLOWER * usual, attempt.moving_seconds)
        return bool(attempt.silent_seconds > allowed * 3**attempt.reissues)

"""How many requests may be in flight, and how fast they may start.

Plain code that is handed the time, so it runs the same on a virtual clock.
"""

import math

from stager.engine.rate_finder import RECENT_SECONDS, RateFinder
from stager.engine.window import WindowProbe
from stager.store.base import Limit
from stager.units import KIB

DEFAULT_CONCURRENCY = 256  # fits the SNAT ports that a VM gets in a pool of up to 200
_FIRST_WINDOW = 4
_REQUEST_WEIGHT = 128 * KIB  # a request counts as much work as this many bytes


class Pacer:
    def __init__(
        self,
        concurrency: int = DEFAULT_CONCURRENCY,
        max_requests: float | None = None,
        max_bandwidth: float | None = None,
    ) -> None:
        self.concurrency = concurrency
        self.window = min(_FIRST_WINDOW, concurrency)
        self.in_flight = 0
        self.probe = WindowProbe()
        self._successes = self._bytes_moved = 0
        self.requests = RateFinder(max_requests or math.inf)
        self.bytes = RateFinder(max_bandwidth or math.inf)
        self.typical_size = 64.0 * KIB
        # Most runs never meet a limit. Until one does, recent starts are only counted.
        self._paced = bool(max_requests or max_bandwidth)
        self._counted_since, self._counted = -math.inf, 0

    @property
    def free_at(self) -> float:
        """When the rates let the next request start."""
        return max(self.requests.free_at, self.bytes.free_at)

    def loop_was_busy(self, now: float, share: float) -> None:
        work = self._bytes_moved + self._successes * _REQUEST_WEIGHT
        self.probe.observe(now, share, self.window, work, self._successes)

    def start(self, now: float, size: float) -> None:
        self.in_flight += 1
        if self._paced:
            self.requests.spend(now, 1)
            self.bytes.spend(now, size)
        elif now < self._counted_since + RECENT_SECONDS:
            self._counted += 1
        else:
            self._counted_since, self._counted = now, 1

    def succeeded(self, guessed: float, size: int) -> None:
        window = self.window
        if window <= self.in_flight and window < self.probe.useful:
            self.window = min(window + 1, self.concurrency)
        self.in_flight -= 1
        self._successes += 1
        self._bytes_moved += size
        if self._paced and size != guessed:
            self.bytes.correct(size - guessed)
        self.typical_size += (size - self.typical_size) / 4

    def failed(self, guessed: float) -> None:
        self.in_flight -= 1

    def throttled(self, now: float, sent_at: float, limit: Limit) -> None:
        """Call after `failed`."""
        if not self._paced:
            self._paced = True
            self.requests.recall(self._counted_since, self._counted, 1)
            self.bytes.recall(self._counted_since, self._counted, self.typical_size)
        self.requests.noise.successes = self.bytes.noise.successes = self._successes
        if limit is Limit.BANDWIDTH:
            self.bytes.refused(now, sent_at, self.typical_size, certain=True)
        else:
            self.requests.refused(now, sent_at, 1, certain=limit is Limit.REQUESTS)

"""How many requests may be in flight, and how fast they may start.

Plain code that is handed the time, so it runs the same on a virtual clock.
"""

import math

from stager.engine.rate_finder import RateFinder
from stager.store.base import Limit
from stager.units import KIB

DEFAULT_CONCURRENCY = 256  # fits the SNAT ports that a VM gets in a pool of up to 200
_FIRST_WINDOW = 4
_EASY_WINDOW = 32  # up to here the window opens without looking at the CPU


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
        self.cpu_is_spare = False
        self.requests = RateFinder(max_requests or math.inf)
        self.bytes = RateFinder(max_bandwidth or math.inf)
        self.typical_size = 64.0 * KIB

    @property
    def free_at(self) -> float:
        """When the rates let the next request start."""
        return max(self.requests.free_at, self.bytes.free_at)

    def start(self, now: float, size: float) -> None:
        self.in_flight += 1
        self.requests.spend(now, 1)
        self.bytes.spend(now, size)

    def succeeded(self, guessed: float, size: int) -> None:
        window = self.window
        if self.in_flight >= window and (window < _EASY_WINDOW or self.cpu_is_spare):
            self.window = min(window + 1, self.concurrency)
        self.in_flight -= 1
        self.requests.noise.successes += 1
        self.bytes.noise.successes += 1
        if size != guessed:
            self.bytes.correct(size - guessed)
        self.typical_size += (size - self.typical_size) / 4

    def failed(self, guessed: float) -> None:
        self.in_flight -= 1

    def throttled(self, now: float, sent_at: float, limit: Limit) -> None:
        """Call after `failed`."""
        if limit is Limit.BANDWIDTH:
            self.bytes.refused(now, sent_at, self.typical_size, certain=True)
        else:
            self.requests.refused(now, sent_at, 1, certain=limit is Limit.REQUESTS)

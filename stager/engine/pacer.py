"""How many requests may be in flight, and how fast they may start.

Plain code that is handed the time, so it runs the same on a virtual clock.
"""

import math

from stager.store.base import Limit
from stager.units import KIB

DEFAULT_CONCURRENCY = 256  # fits the SNAT ports that a VM gets in a pool of up to 200
_FIRST_WINDOW = 8
_EASY_WINDOW = 32  # up to here the window opens without looking at the CPU
_BURST_SECONDS = 0.02  # timers are coarse, so starts may catch up by this much

_GENTLE_CUT = 0.93
_DEEPEST_CUT = 0.4
_GROWTH = 0.02  # a second, just after a cut
_FASTEST_GROWTH = 1.0
_CALM_SECONDS = 2.5  # without a refusal, after which growth gathers speed
_NOISE_HALF_LIFE = 20.0


class RateFinder:
    """Follows one unknown limit, on requests or on bytes a second.

    The service's allowance was empty at the last refusal and is empty again at this one, so what
    it accepted in between is this client's share. The rate drops to just under that, then climbs:
    slowly at first, faster the longer nothing is refused. A faster client meets more refusals,
    which evens out clients that know nothing of each other.
    """

    def __init__(self, floor: float, ceiling: float = math.inf) -> None:
        self.rate = self._ceiling = ceiling
        self._floor = min(floor, ceiling)
        self.free_at = 0.0
        self._cut_at = self._grown_at = -math.inf
        self._counted_from: float | None = None
        self._sent = self._refused = 0.0
        self._noise = _NoiseFilter()

    def spend(self, now: float, units: float) -> None:
        if self._counted_from is None or (self.rate == math.inf and now - self._counted_from > 2):
            self._counted_from, self._sent, self._refused = now, 0, 0
        self._sent += units
        if self.rate < math.inf:
            held_back = self.free_at > now - _BURST_SECONDS
            if held_back and self.rate < self._ceiling:
                self._grow(now)
            self._grown_at = now
            self.free_at = max(self.free_at, now - _BURST_SECONDS) + units / self.rate
            self._noise.sent(now)

    def correct(self, units: float) -> None:
        """Settle the difference between a request's guessed and real cost."""
        self._sent += units
        self.free_at += units / self.rate

    def _grow(self, now: float) -> None:
        calm = (now - self._cut_at) / _CALM_SECONDS
        growth = min(_FASTEST_GROWTH, _GROWTH * (1 + min(calm, 10) ** 3))
        self.rate = min(self._ceiling, self.rate * (1 + growth * min(1, now - self._grown_at)))

    def refused(self, now: float, sent_at: float, units: float, certain: bool) -> None:
        """`certain` means that the service named its limit."""
        noise = self._noise.explains_refusal()
        if sent_at <= self._cut_at or self._counted_from is None:
            return  # sent at the old rate: the same burst
        self._refused += units
        if noise:
            return
        elapsed = max(now - self._counted_from, 0.01)
        share = max(self._sent - self._refused, units) / elapsed
        if self.rate == math.inf:
            rate = share / 2  # the first estimate includes the service's allowance for bursts
        else:
            rate = max(_DEEPEST_CUT * self.rate, _GENTLE_CUT * min(self.rate, share / 0.96))
        self.rate = max(self._floor, self._noise.after_cut(self.rate, rate, certain))
        self._cut_at = self._counted_from = now
        self._sent = self._refused = 0


class _NoiseFilter:
    """Tells refusals that no slowing down would stop, such as a sick server's, from a limit."""

    def __init__(self) -> None:
        self._tolerated = self._credit = self._seen_at = 0.0
        self._high_rate = 0.0
        self._sent = self._refused = 0

    def sent(self, now: float) -> None:
        self._sent += 1
        if self._tolerated:
            self._tolerated *= 0.5 ** ((now - self._seen_at) / _NOISE_HALF_LIFE)
            self._credit = min(10.0, self._credit + self._tolerated)
        self._seen_at = now

    def explains_refusal(self) -> bool:
        self._refused += 1
        if self._credit < 1:
            return False
        self._credit -= 1
        return True

    def after_cut(self, before: float, after: float, certain: bool) -> float:
        """The rate to go on with: `after`, unless a long fall has not ended the refusals."""
        share_refused = self._refused / max(self._sent, 1)
        if before >= self._high_rate or (share_refused > 0.35 and self._refused > 10):
            self._high_rate, self._sent, self._refused = min(before, after * 2), 0, 0
        elif after < self._high_rate / (12 if certain else 3) and self._refused >= 12:
            self._tolerated, self._credit = min(0.4, 2 * share_refused), 10
            self._sent = self._refused = 0
            return self._high_rate
        return after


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
        self.requests = RateFinder(2, max_requests or math.inf)
        self.bytes = RateFinder(64 * KIB, max_bandwidth or math.inf)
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
        if size != guessed:
            self.bytes.correct(size - guessed)
            self.typical_size += (size - self.typical_size) / 8

    def failed(self, guessed: float) -> None:
        self.in_flight -= 1
        self.bytes.correct(-guessed)

    def throttled(self, now: float, sent_at: float, limit: Limit) -> None:
        """Call after `failed`, which has taken back the request's bytes."""
        if limit is Limit.BANDWIDTH:
            self.bytes.refused(now, sent_at, 0, certain=True)
        else:
            self.requests.refused(now, sent_at, 1, certain=limit is Limit.REQUESTS)

"""Finding an unknown limit from refusals alone. Plain code that is handed the time."""

import math

from stager.engine.noise import NoiseFilter

RECENT_SECONDS = 2.0  # what a first estimate is based on
_BURST_SECONDS = 0.02  # timers are coarse, so starts may catch up by this much
_CUT = 0.95
_DEEPEST_CUT = 0.25
_FIRST_CUT = 0.25  # the first estimate includes the service's allowance for bursts
_SEARCH_GROWTH = 2.0  # a second, while there is no measurement to go by
_FEWEST_REQUESTS = 2  # a second
_LONGEST_PAUSE = 0.1
_PRIOR_REQUESTS = 3  # weight of the current rate against a very short measurement
_BRISK_RATE = 300  # requests a second, from which a cut is regained within one second


class RateFinder:
    """Follows one limit, on requests or on bytes a second.

    The service's allowance was empty at the last refusal and is empty again at this one, so what
    it accepted in between is this client's share. The rate drops to just under that, then climbs
    back towards where it was refused, and ever faster beyond. A faster client meets more
    refusals, which evens out clients that know nothing of each other.
    """

    def __init__(self, ceiling: float = math.inf) -> None:
        self.rate = self._ceiling = ceiling
        self.free_at = 0.0
        self.noise = NoiseFilter()
        self._span = self._judged = _Span(-math.inf)
        self._cut_at = self._grown_at = -math.inf
        self._refused_rate = math.inf
        self._searching = False

    def spend(self, now: float, units: float) -> None:
        span = self._span
        if now - span.start > RECENT_SECONDS and self._cut_at < 0:
            span = self._span = _Span(now)
        span.sent += units
        span.requests += 1
        if self.rate < math.inf:
            if self.free_at > now - _BURST_SECONDS and self.rate < self._ceiling:
                self._grow(now)  # only a rate that holds requests back needs to be higher
            self._grown_at = now
            self.rate = min(self._ceiling, max(self.rate, _FEWEST_REQUESTS * units))
            self.free_at = max(self.free_at, now - _BURST_SECONDS) + units / self.rate

    def recall(self, since: float, requests: int, units_each: float) -> None:
        """Take in requests that started without `spend`."""
        span = self._span = _Span(since)
        span.requests, span.sent = requests, requests * units_each

    def correct(self, units: float) -> None:
        """Settle the difference between a request's guessed and real cost."""
        self._span.sent += units
        delay = units / self.rate
        # A rate that was learnt from guesses may be far too low to pay such a debt at.
        self.free_at += delay if self.rate == self._ceiling else min(delay, _LONGEST_PAUSE)

    def _grow(self, now: float) -> None:
        # A slow client takes longer, so that it too sends many requests for each one refused.
        pace = self.rate / self._span.unit
        regain_seconds = min(3, max(1, math.sqrt(_BRISK_RATE / pace)))
        calm = (now - self._cut_at) / (2 * regain_seconds)
        gap = min(self.rate, (self._refused_rate - self._cut_rate) / 2)
        slope = max(gap, self.rate * (1 - _CUT) * min(1 + calm**4, 30)) / regain_seconds
        self._searching |= pace <= 1.5 * _FEWEST_REQUESTS  # as after an outage
        if self._searching:
            slope = _SEARCH_GROWTH * self.rate
        self.rate = min(self._ceiling, self.rate + slope * min(1, now - self._grown_at))

    def refused(self, now: float, sent_at: float, units: float, certain: bool) -> None:
        """`certain` means that the service named its limit."""
        is_noise = self.noise.explains(now, certain)
        if sent_at <= self._cut_at:  # the same burst: no new signal, but a better measurement
            if sent_at >= self._judged.start:
                self._judged.refused += units
                self._cut(min(self.rate, self._estimate()))
            return
        self._span.refused += units
        if is_noise:
            return
        restored = self.noise.after_signal(now, self.rate, certain)
        # Rest for a round trip, or the next request would meet the same empty allowance.
        self.free_at = max(self.free_at, now + min(now - sent_at, _LONGEST_PAUSE))
        self._judged, self._span = self._span, _Span(now)
        self._judged.end = self._cut_at = self._grown_at = now
        self._refused_rate = restored or self.rate
        self._cut(restored or self._estimate())
        self._searching |= restored is not None

    def _estimate(self) -> float:
        span, rate = self._judged, self._refused_rate
        accepted = max(span.sent - span.refused, span.unit)
        seconds = max(span.end - span.start, 0.01)
        if rate == math.inf:
            return _FIRST_CUT * accepted / seconds
        prior = _PRIOR_REQUESTS * span.unit
        share = (accepted + prior) / (seconds + prior / rate)
        return max(_DEEPEST_CUT * rate, min(_CUT * rate, share))

    def _cut(self, rate: float) -> None:
        self.rate = self._cut_rate = rate
        span = self._judged
        all_refused = span.refused >= span.sent and (span.requests > 1 or self._searching)
        self._searching = self._refused_rate == math.inf or all_refused


class _Span:
    """What was sent between two signals."""

    def __init__(self, start: float) -> None:
        self.start = self.end = start
        self.sent = self.refused = 0.0
        self.requests = 0

    @property
    def unit(self) -> float:
        return max(1, self.sent / max(1, self.requests))

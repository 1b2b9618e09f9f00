"""Tells a limit from refusals that slowing down would not end, such as a sick server's.

A limit that is overrun refuses nearly everything for a moment, and its refusals thin out as the
rate falls. Noise does neither. Left unfiltered, a few percent of it would bring a run to a crawl.
"""

import math
from collections import deque

_USUAL_SHARE = 0.003  # of refusals that name no limit
_LIGHT_SHARE = 0.015  # so little that putting up with it by mistake starves nobody
_MOST_SHARE = 0.4
_MOST_CREDIT = 12
_HALF_LIFE = 30.0
_WALL = 7  # refusals with at most two successes among them
_WALL_MEMORY_SECONDS = 300.0
_CROWD_SHARE = 0.04  # clients that make room for each other meet fewer signals than this
_CROWD_RATE = 80  # requests a second; below it, light noise and a crowd look the same


class NoiseFilter:
    def __init__(self) -> None:
        self.successes = 0
        self._refusals = self._signals = 0
        self._latest: deque[int] = deque([0], _WALL)  # `successes` at each refusal
        self._wall_at = self._seen_at = -math.inf
        self._tolerated = 0.0
        self._credit = 1.0
        self._start_fall(0)

    def _start_fall(self, peak: float) -> None:
        self._peak = peak
        self._at_peak = self.successes, self._refusals, self._signals

    def explains(self, now: float, certain: bool) -> bool:
        """Count a refusal, and say whether it is within the share that is put down to noise."""
        self._refusals += 1
        self._tolerated *= 0.5 ** ((now - self._seen_at) / _HALF_LIFE)
        self._seen_at = now
        share = max(self._tolerated, 0 if certain else _USUAL_SHARE)
        self._credit = min(_MOST_CREDIT, self._credit + share * (self.successes - self._latest[-1]))
        self._latest.append(self.successes)
        if len(self._latest) == _WALL and self.successes - self._latest[0] <= 2:
            self._credit = 0
            if self._tolerated < _CROWD_SHARE:  # heavy noise makes a wall now and then by chance
                self._wall_at = now
        if self._credit < 1 or share < _USUAL_SHARE:
            return False
        self._credit -= 1
        return True

    def after_signal(self, now: float, rate: float, certain: bool) -> float | None:
        """The rate to return to, if many cuts have not made refusals rare."""
        self._signals += 1
        peak = self._peak
        successes = max(1, self.successes - self._at_peak[0])
        refusals, signals = self._refusals - self._at_peak[1], self._signals - self._at_peak[2]
        if rate >= peak or now - self._wall_at < _WALL_MEMORY_SECONDS:
            self._start_fall(0 if rate == math.inf else rate)
        elif rate < peak / 2 and signals >= (16 if certain or rate <= _CROWD_RATE else 8):
            self._start_fall(0)
            heavy = signals > _CROWD_SHARE * successes
            if heavy or (not certain and rate > _CROWD_RATE):
                most = _MOST_SHARE if heavy else _LIGHT_SHARE
                self._tolerated = max(self._tolerated, min(most, 2 * refusals / successes))
                self._credit = _MOST_CREDIT
                return peak
        return None

"""Refusals that slowing everything down would not end. Plain code that is handed the time."""

import math
from collections import deque

from stager.selection.entry import shared_start

_CYCLE_SECONDS = 1.1  # not a whole second, by which storage may count
_LULL_SECONDS = 0.42
_MEMORY = 0.9  # the share of the evidence that outlives a cycle
_ENOUGH_EVIDENCE = 300  # replies
_MARGIN = 3
_SLACK = 8  # refusals that may come in a bunch by chance
_DRIFT = 0.001  # between two clocks, at most


class SharedClock:
    """The time on which all clients of an account agree: this node's, unless storage's differs.

    Storage dates its replies in whole seconds, and may do so late, but never early. So the date
    that is furthest ahead is the best, and it comes closer to the truth the more have been seen.
    """

    def __init__(self) -> None:
        self.offset = 0.0  # from the clock that this code is handed
        self._storage = -math.inf  # the same, at least
        self._dates = 0
        self._counted_at = -math.inf

    def set(self, now: float, own_time: float, date: float | None) -> None:
        self.offset = own_time - now
        if date is not None:
            self._storage = max(self._storage, date - now)
            if now - self._counted_at > 0.1:  # a bunch of replies says no more than one
                self._storage -= _DRIFT * min(now - self._counted_at, 60)
                self._dates += 1
                self._counted_at = now
        if self._dates and not 0 <= self.offset - self._storage <= 3 / math.sqrt(self._dates):
            self.offset = self._storage


class Noise:
    """Counts the refusals that remain while every stager on the account sends slowly.

    A client cannot tell a crowd from a sick server by slowing down alone, since the others take
    what it leaves. So all slow down in the same moments, the lulls, which `clock` sets.
    """

    def __init__(self, now: float) -> None:
        self.clock = SharedClock()
        self._refusals = self._successes = 0.0
        self._in_this_lull = self._in_worst_lull = 0.0  # refusals
        self._assumed = _SLACK  # refusals, until the first cut: stray ones are to cost nothing
        self._excess = 0.0
        self._lull_start = self.lull_end = -math.inf
        self.next_cycle = now + _CYCLE_SECONDS  # a crowd that has just started needs a moment

    @property
    def level(self) -> float:
        """Refusals for each success. One lull proves nothing: a newcomer may have missed it."""
        return max(0, self._refusals - self._in_worst_lull) / (self._successes + 1)

    @property
    def tolerance(self) -> float:
        return _MARGIN * self.level + self._assumed / (self._successes + _MARGIN * _SLACK)

    def begin_cycle(self, now: float) -> None:
        """Call once `next_cycle` has come. With enough evidence, most lulls are skipped."""
        number, elapsed = divmod(now + self.clock.offset, _CYCLE_SECONDS)
        self.next_cycle = now - elapsed + _CYCLE_SECONDS
        self._in_this_lull = 0
        self._fade(_MEMORY)
        if self._successes + self._refusals < _ENOUGH_EVIDENCE or number % 4 == 0:
            self._lull_start, self.lull_end = now, now - elapsed + _LULL_SECONDS

    def is_lull(self, time: float) -> bool:
        return self._lull_start <= time < self.lull_end

    def succeeded(self, sent_at: float) -> None:
        if self.is_lull(sent_at):
            self._successes += 1
        if self._excess:
            self._excess = max(0, self._excess - 1 + 1 / (1 + self.tolerance))

    def refused(self, sent_at: float) -> None:
        if self.is_lull(sent_at):
            self._refusals += 1
            if not self._assumed:
                self._in_this_lull += 1
                self._in_worst_lull = max(self._in_worst_lull, self._in_this_lull)

    def explains_refusal(self) -> bool:
        """False once there have been clearly more than noise would bring."""
        self._excess += 1 / (1 + self.tolerance)
        return self._excess < min(_SLACK, 2 * self._refusals + self._assumed)

    def doubt(self, factor: float) -> None:
        """The rate was cut to this share. Perhaps the noise has changed, so measure it afresh."""
        self._excess = self._assumed = 0
        if self._successes > _ENOUGH_EVIDENCE / 3:
            self._fade(factor)

    def _fade(self, factor: float) -> None:
        self._refusals *= factor
        self._successes *= factor
        self._in_worst_lull *= factor


class HotRange:
    """Notices when the latest refusals all fall in one range of names, while other names pass."""

    def __init__(self) -> None:
        self._refused: deque[str] = deque(maxlen=_SLACK)
        self._prefix = ""
        self._passed_outside = 0
        self._passed_at = -math.inf

    def succeeded(self, now: float, name: str) -> None:
        if name and not name.startswith(self._prefix):
            self._passed_outside += 1
            self._passed_at = now

    def explains_refusal(self, now: float, name: str) -> bool:
        """An empty name is an unknown one."""
        if not name:
            return False
        if not name.startswith(self._prefix) or now - self._passed_at > 2 * _CYCLE_SECONDS:
            self._passed_outside = 0
        if self._passed_outside >= _SLACK:
            return True
        self._refused.append(name)
        if len(self._refused) == _SLACK:
            self._prefix = shared_start(min(self._refused), max(self._refused))
        return False

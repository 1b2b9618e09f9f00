"""Finding an account's limit from its refusals, and telling those from noise that slowing down
would not end. pacer.py lists the rules. Plain code that is handed the time.
"""

import math
from collections import deque
from dataclasses import dataclass, field

from stager.selection.entry import shared_start
from stager.units import KIB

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


_CATCH_UP_SECONDS = 0.02  # timers are coarse, so starts may catch up by this much
_LONGEST_PAUSE = 0.1  # after a cut, or for a request that cost more than was guessed
_LONGEST_WAIT = 2.0  # between two requests, unless the user's ceiling asks for more
_LEAST_CUT = 0.9
_REGAIN_SECONDS = 2.5
_NOISY_CLIMB = 32
_SLOWEST = 4  # requests a second
_SLOWEST_BYTES = 256 * KIB  # a second, in a lull
_LULL_SPEED = 0.75  # of what was delivered
_FORGET_SECONDS = 30.0


class Rate:
    """Spaces out requests, or bytes, under the user's ceiling and under what storage allows."""

    def __init__(self, ceiling: float = math.inf) -> None:
        self.rate = self._ceiling = ceiling
        self.free_at = 0.0
        self.holds_back = False

    def set(self, rate: float) -> None:
        self.rate = min(rate, self._ceiling)

    def set_ceiling(self, ceiling: float) -> None:
        self.rate = ceiling if self.rate == self._ceiling else min(self.rate, ceiling)
        self._ceiling = ceiling

    def spend(self, now: float, units: float) -> None:
        self.holds_back = self.free_at > now - _CATCH_UP_SECONDS
        # A request that was planned before a cut may be far too large for the new rate.
        delay = max(units / self._ceiling, min(units / self.rate, _LONGEST_WAIT))
        self.free_at = max(self.free_at, now - _CATCH_UP_SECONDS) + delay

    def settle(self, now: float, units: float) -> None:
        """Charge, or hand back, the difference between a request's guessed and real cost."""
        # A rate that was learnt from guesses may be far too low for such debts. A ceiling is not.
        longest = max(0, now + _LONGEST_PAUSE - self.free_at, units / self._ceiling)
        self.free_at += min(units / self.rate, longest)


@dataclass
class _Stretch:
    """The requests that were sent between two cuts. Their replies say how deep the second goes."""

    accepted: float = 0  # with the refusals that noise explains
    replies: int = 0
    ended: float = -math.inf
    rate: Rate = field(default_factory=Rate)
    speed: float = math.inf  # as it ended
    unit: float = 1  # what a small request costs
    least: float = 0  # the lowest rate to cut to

    @property
    def factor(self) -> float:
        """A few more successes steady a short count."""
        return min(_LEAST_CUT, (self.accepted + 3) / (self.replies + 3))

    def cut(self) -> None:
        self.rate.set(max(_SLOWEST * self.unit, self.least, self.speed * self.factor))


class Throttling:
    """Steers the rates, from a first refusal until refusals have ceased."""

    def __init__(self, now: float, requests: Rate, bytes_: Rate) -> None:
        self.noise = Noise(now)
        self._requests = requests
        self._bytes = bytes_
        self._hot_range = HotRange()
        self._lull, self._byte_lull = Rate(), Rate()
        self._last, self._current = _Stretch(), _Stretch()
        self._refused_at = self._grown_at = now

    def is_over(self, now: float) -> bool:
        return now - self._refused_at > _FORGET_SECONDS

    def next_start(self, now: float, size: float, successes: float, bytes_: float) -> float:
        """Call as a request starts, with the successes and the bytes of a recent second."""
        self._climb(now)
        noise, lull, byte_lull = self.noise, self._lull, self._byte_lull
        due = max(now, self._requests.free_at, self._bytes.free_at)
        if due >= noise.next_cycle:
            noise.begin_cycle(due)
            # What was delivered fits in the limit, however far above it the crowd is sending.
            fits = min(successes * (1 + noise.level), self._requests.rate)
            lull.set(max(_SLOWEST, _LULL_SPEED * fits))
            # Few requests can still be too many bytes, and their refusals would pass for noise.
            if self._bytes.rate < math.inf:
                byte_lull.set(max(_SLOWEST_BYTES, _LULL_SPEED * bytes_ * (1 + noise.level)))
            lull.free_at = byte_lull.free_at = now
        if noise.is_lull(due):
            lull.spend(now, 1)
            byte_lull.spend(now, size)
        return min(max(lull.free_at, byte_lull.free_at), noise.lull_end)

    def _climb(self, now: float) -> None:
        last, level = self._last, self.noise.level
        seconds, self._grown_at = min(now - self._grown_at, 1), now
        regain = -math.log(last.factor)
        explore = min(3, (now - last.ended) / _REGAIN_SECONDS) ** 3 / 2
        by_chance = _NOISY_CLIMB * level / (1 + level)  # noise brings needless cuts, to be undone
        growth = math.exp(((regain + explore) / _REGAIN_SECONDS + by_chance) * seconds)
        for rate in (self._requests, self._bytes):
            if rate.holds_back:
                rate.set(rate.rate * growth)
        if last.rate.holds_back:  # the same step for all, which favours the slow
            last.rate.set(last.rate.rate + _SLOWEST * last.unit * seconds)

    def succeeded(self, now: float, sent_at: float, name: str) -> None:
        self._hot_range.succeeded(now, name)
        if self._count(sent_at, 1 + self.noise.tolerance):
            self.noise.succeeded(sent_at)

    def refused(self, now: float, sent_at: float, name: str, is_fresh: bool) -> bool:
        """Whether this refusal calls for a cut."""
        self._refused_at = now
        if self._hot_range.explains_refusal(now, name) or not self._count(sent_at, 0):
            return False
        self.noise.refused(sent_at)
        return is_fresh and not self.noise.explains_refusal()

    def _count(self, sent_at: float, accepted: float) -> bool:
        """False for a request from before the last cut: no new signal, but a better measure."""
        stretch = self._last if sent_at <= self._last.ended else self._current
        stretch.accepted += accepted
        stretch.replies += 1
        if stretch is self._last:
            stretch.cut()
        return stretch is self._current

    def cut(
        self, now: float, sent_at: float, rate: Rate, unit: float, sending: float, served: float
    ) -> None:
        """In the units of `rate`: a small request's cost, and what was sent and served lately."""
        speed = rate.rate if rate is self._last.rate else min(rate.rate, sending)
        # Requests that arrive in a bunch, or behind a large one, are all refused however few.
        least = min(served / 2, _LEAST_CUT * speed)
        counts = self._current.accepted, self._current.replies
        self._last, self._current = _Stretch(*counts, now, rate, speed, unit, least), _Stretch()
        self._last.cut()
        self.noise.doubt(self._last.factor)
        # Rest a little, or the next request would meet the same empty allowance.
        rest = min(now - sent_at, _LONGEST_PAUSE) + min(3 * unit / rate.rate, _LONGEST_PAUSE)
        rate.free_at = max(rate.free_at, now + rest)

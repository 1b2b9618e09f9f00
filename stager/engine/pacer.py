"""How many requests may be in flight, and how fast they may start.

1. The window tries a wider size, and keeps it only if that delivers more.
2. It shrinks while long replies share so little bandwidth that they choke each other.
3. The rate is unlimited until storage refuses clearly more than noise would explain.
4. Then it is cut to the share that was accepted, and by at least 10% (throttling.py).
5. It regains the cut in a few seconds, and then climbs ever faster until the next one.
6. A faster client meets more refusals, which evens out clients that know nothing of each other.
7. While refusals last, every client sends more slowly in the same short lulls, by storage's clock.
8. What is refused even then is noise, and three times that share is put up with.
9. Refusals in one range of names, while other names pass, delay only their own requests.
10. After half a minute without a refusal, the rate is unlimited again.

Plain code that is handed the time, so it runs the same on a virtual clock.
"""

import math
import time
from collections import deque
from typing import NamedTuple

from stager.engine.throttling import Rate, Throttling
from stager.storage.base import Limit, RequestError
from stager.units import KIB

_FIRST_SIZE = 4
EASY_SIZE = 32  # up to here the window opens without a trial
_BUSY = 0.92  # of the event loop's time
_HEADROOM = 1.2  # replies come in bunches, so a window that is just enough leaves gaps
_LARGEST_STEP = 3
_WORTHWHILE = 0.125  # throughput must grow by a step's size to this power: 9% for twice as wide
_ROUND_SECONDS = 0.5
_LONGEST_REST = 10.0

THIN_STREAM = 64 * KIB  # a second: with less for each long reply, they choke each other


class Counters(NamedTuple):
    time: float
    successes: int
    bytes: int


class _Round(NamedTuple):
    """What a window of one size delivered, a second."""

    size: int
    successes: float
    bytes: float

    def beats(self, narrower: "_Round") -> bool:
        needed = (self.size / narrower.size) ** _WORTHWHILE
        # Where each takes over a second, their count says only how large they happened to be.
        more_files = self.successes > max(self.size, needed * narrower.successes)
        return bool(more_files or self.bytes > needed * narrower.bytes)


class Window:
    """Tries a wider size for a round, and keeps it only if it delivers more.

    Each connection costs a TLS handshake and a port, and too many of them choke a slow link.
    """

    def __init__(self, most: int, *, fixed: bool = False) -> None:
        self.size = most if fixed else min(_FIRST_SIZE, most)
        self._most = most
        self._least = most if fixed else min(EASY_SIZE // 2, most)
        self._easy = most if fixed else min(EASY_SIZE, most)
        self._start: Counters | None = None
        self._was_full = self._streamed = self._settled = False
        self._before_trial: _Round | None = None

        self._rest = _ROUND_SECONDS
        self._rest_until = self._bytes_at_rest = 0.0
        self._busy = 0.0
        self._bytes_a_second = math.inf

    def set_most(self, most: int) -> None:
        self.size = min(self.size, most)
        self._most, self._least, self._easy = most, min(EASY_SIZE // 2, most), min(EASY_SIZE, most)

    @property
    def for_large(self) -> int:
        """A window that tiny files have opened may be far too wide for large ones."""
        return int(min(self._most, max(self._least, self._bytes_a_second / THIN_STREAM)))

    def filled(self) -> int:
        """Call when every place was taken. Returns the size, which at first opens one by one."""
        self._was_full = True
        if self.size < self._easy:
            self.size += 1
            self._start = self._before_trial = None
        return self.size

    def observe(self, totals: Counters, busy: float, streaming: bool) -> None:
        """`busy` is the loop's share of time; `streaming`, that many replies are long."""
        start = self._start
        self._streamed |= streaming
        if start is None:
            self._start, self._settled = totals, False
            return
        seconds, successes = totals.time - start.time, totals.successes - start.successes
        # Thin streams arrive unevenly, so they take longer to measure.
        is_measured = seconds >= _ROUND_SECONDS and (
            totals.bytes - start.bytes >= self.size * THIN_STREAM
        )
        if successes < self.size and not (streaming and is_measured):
            return
        streamed, was_full = self._streamed, self._was_full or self._streamed
        self._bytes_a_second = (totals.bytes - start.bytes) / seconds
        self._start, self._was_full, self._streamed = totals, False, False
        if not (self._settled and was_full):  # connections were being opened, or work was short
            self._settled, self._busy = True, busy
            return
        self._busy += (busy - self._busy) / 3
        latest = _Round(self.size, successes / seconds, self._bytes_a_second)
        before, self._before_trial = self._before_trial, None
        is_choked = streamed and self.size > self.for_large
        if before is not None and (is_choked or not latest.beats(before)):
            self._resize(before.size)
            self._rest_until, self._bytes_at_rest = totals.time + self._rest, before.bytes
            self._rest = min(_LONGEST_REST, 2 * self._rest)
        elif is_choked:
            self._resize(max(self.for_large, self.size // 2))
            self._easy = min(self._easy, self.size)
        elif (busy := max(busy, self._busy, 0.01)) < _BUSY and (
            totals.time >= self._rest_until
            or latest.bytes < self._bytes_at_rest / 2  # the files or the link have changed
        ):
            wider = math.ceil(self.size * min(_LARGEST_STEP, _HEADROOM / busy))
            if (size := min(wider, self.for_large if streamed else self._most)) > self.size:
                self._resize(size)
                self._before_trial, self._rest_until = latest, 0

    def _resize(self, size: int) -> None:
        self.size, self._start = size, None


DEFAULT_CONCURRENCY = 256  # fits the SNAT ports that a VM gets in a pool of up to 200
OBSERVE_SECONDS = 0.04  # the least time between two calls of `observe`
LARGE_REQUEST = 128 * KIB


class _Counts(NamedTuple):
    started: float
    successes: float
    bytes: float


class Pacer:
    def __init__(
        self,
        concurrency: int = DEFAULT_CONCURRENCY,
        max_requests: float | None = None,
        max_bandwidth: float | None = None,
        *,
        clock_offset: float | None = None,
    ) -> None:
        """`clock_offset` is the wall clock less the clock that the pacer is handed."""
        self.concurrency = concurrency
        self._window = Window(concurrency)
        self.window = self._window.size
        self.window_for_large = concurrency  # holds as well, for a request of LARGE_REQUEST or more
        self.in_flight = 0
        self.requests = Rate(max_requests or math.inf)
        self.bytes = Rate(max_bandwidth or math.inf)
        self.free_at = 0.0  # when the rates let the next request start
        self.typical_size = 64.0 * KIB
        self._clock_offset = clock_offset
        self._has_ceiling = bool(max_requests or max_bandwidth)
        self._throttling: Throttling | None = None
        self._lull_free_at = 0.0
        self._started = self._successes = self.bytes_moved = 0
        self._recent: deque[tuple[float, _Counts]] = deque(maxlen=12)

    def limit(self, concurrency: int, max_requests: float | None, max_bytes: float | None) -> None:
        """Change the user's ceilings, and keep what has been learnt of storage."""
        self._window.set_most(concurrency)
        self.concurrency, self.window = concurrency, self._window.size
        self.window_for_large = self._window.for_large
        self.requests.set_ceiling(max_requests or math.inf)
        self.bytes.set_ceiling(max_bytes or math.inf)
        self._has_ceiling = bool(max_requests or max_bytes)

    def fix_window(self, size: int) -> None:
        """For measuring what one size delivers."""
        self._window = Window(size, fixed=True)
        self.concurrency = self.window = self.window_for_large = size

    def observe(self, now: float, busy: float, arriving: int, streaming: bool) -> None:
        """Call often, and before the first request.

        `busy` is the event loop's share of time lately, `arriving` the bytes of unfinished
        replies, and `streaming` says that a good part of the window is taken by long ones.
        """
        self._recent.append((now, _Counts(self._started, self._successes, self.bytes_moved)))
        while self._recent[0][0] < now - 1:  # from before an idle time
            self._recent.popleft()
        if self.in_flight <= self.window:  # a narrower window takes time to come about
            totals = Counters(now, self._successes, self.bytes_moved + arriving)
            self._window.observe(totals, busy, streaming)
        self.window = self._window.size
        self.window_for_large = self._window.for_large

    def widen(self) -> None:
        """Call when the window is full and nothing arrives. Its requests may all hang."""
        self.window = self._window.filled()

    def start(self, now: float, size: float) -> None:
        self.in_flight += 1
        self._started += 1
        if not (self._throttling or self._has_ceiling):
            return
        self.requests.spend(now, 1)
        self.bytes.spend(now, size)
        if self._throttling:
            _, successes, bytes_ = self._lately(now)
            self._lull_free_at = self._throttling.next_start(now, size, successes, bytes_)
        self._update_free_at()

    def succeeded(self, now: float, sent_at: float, guessed: float, size: int, name: str) -> None:
        if self.window <= self.in_flight:
            self.window = self._window.filled()
        self.in_flight -= 1
        self._successes += 1
        self.bytes_moved += size
        self.typical_size += (size - self.typical_size) / min(self._successes, 128)
        if not self._throttling:
            if not self._has_ceiling:
                return
        elif self._throttling.is_over(now):
            self._throttling = None
            self.requests.set(math.inf)
            self.bytes.set(math.inf)
        else:
            self._throttling.succeeded(now, sent_at, name)
        self.bytes.settle(now, size - guessed)
        self._update_free_at()

    def failed(self) -> None:
        self.in_flight -= 1

    def throttled(
        self,
        now: float,
        sent_at: float,
        guessed: float,
        error: RequestError,
        name: str,
        is_fresh: bool,
    ) -> None:
        """Call after `failed`. `is_fresh` is False for a request that has failed often."""
        if self._throttling is None:
            self._throttling = Throttling(now, self.requests, self.bytes)
        own_time = time.time() if self._clock_offset is None else now + self._clock_offset
        self._throttling.noise.clock.set(now, own_time, error.server_time)
        if not self._throttling.refused(now, sent_at, name, is_fresh):
            return
        lately = self._lately(now)
        # While the window opens, the requests in flight know better than the recent past.
        sending = max(lately.started, (self.in_flight + 1) / max(now - sent_at, OBSERVE_SECONDS))
        if error.limit is Limit.BANDWIDTH:
            unit = max(1, min(self.typical_size, LARGE_REQUEST))
            sending *= max(self.typical_size, guessed)
            self._throttling.cut(now, sent_at, self.bytes, unit, sending, lately.bytes)
        else:
            self._throttling.cut(now, sent_at, self.requests, 1, sending, lately.successes)
        self._update_free_at()

    def _lately(self, now: float) -> _Counts:
        """The counts, a second."""
        then, earlier = self._recent[0]
        seconds = max(now - then, OBSERVE_SECONDS)
        return _Counts(
            (self._started - earlier.started) / seconds,
            (self._successes - earlier.successes) / seconds,
            (self.bytes_moved - earlier.bytes) / seconds,
        )

    def _update_free_at(self) -> None:
        self.free_at = max(self.requests.free_at, self.bytes.free_at, self._lull_free_at)

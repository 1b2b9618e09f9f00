"""How many requests in flight are of use. Plain code that is handed the time."""

import math
from typing import NamedTuple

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

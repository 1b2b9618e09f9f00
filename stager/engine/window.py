"""How many requests in flight are of use. Plain code that is handed the time."""

import math

EASY_WINDOW = 32  # up to here the window opens without a test
_BUSY = 0.92
_HEADROOM = 1.2  # replies come in bunches, so a window that is just enough leaves gaps
_LARGEST_GROWTH = 3
_WORTHWHILE = 0.15  # of a step's relative size, which throughput must gain
_FIRST_REST = 0.5
_LONGEST_REST = 10.0


class WindowProbe:
    """Each connection costs a TLS handshake and a port, so the window opens in tested steps.

    A step is as large as would fill the event loop's idle time. One that gained little is followed
    by a rest.
    """

    def __init__(self) -> None:
        self.useful = EASY_WINDOW
        self._start: tuple[float, float, int] | None = None
        self._before_step: tuple[float, int] | None = None  # throughput, and the window
        self._settled = False
        self._rest = _FIRST_REST
        self._rest_until = 0.0
        self._busy = 0.0

    def observe(self, now: float, busy: float, window: int, work: float, successes: int) -> None:
        """`busy` is the loop's share of time lately; `work` and `successes` are running totals."""
        if self._start is None or window < self.useful:
            self._start, self._settled = (now, work, successes), False
            return
        since, work_then, successes_then = self._start
        if successes - successes_then < window:
            return
        self._start = now, work, successes
        if not self._settled:  # the new connections were still being opened
            self._settled, self._busy = True, busy
            return
        self._busy += (busy - self._busy) / 3
        throughput = (work - work_then) / (now - since)
        if self._before_step is not None:
            earlier, narrower = self._before_step
            self._before_step = None
            if throughput < earlier * (1 + _WORTHWHILE * (window / narrower - 1)):
                self._rest_until = now + self._rest
                self._rest = min(_LONGEST_REST, 2 * self._rest)
        busy = max(busy, self._busy)
        if busy < _BUSY and now >= self._rest_until:
            self._before_step = throughput, window
            self.useful = math.ceil(window * min(_LARGEST_GROWTH, _HEADROOM / max(busy, 0.01)))

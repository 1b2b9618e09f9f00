"""How many requests in flight are of use. Plain code that is handed the time."""

import math

EASY_WINDOW = 32  # up to here the window opens without a test
_BUSY = 0.94
_HANDSHAKE_SECONDS = 0.005  # of CPU, as measured with OpenSSL 3.0
_WORTHWHILE = 0.15  # of a step's relative size, which throughput must gain
_FIRST_REST = 0.5
_LONGEST_REST = 10.0


class WindowProbe:
    """Each connection costs a TLS handshake and a port, so the window opens in tested steps.

    It takes one once the event loop has idled for as long as the step's handshakes will take, and
    rests after one that gained little.
    """

    def __init__(self) -> None:
        self.useful = EASY_WINDOW
        self._start: tuple[float, float, int] | None = None
        self._before_step: tuple[float, int] | None = None  # throughput, and the window
        self._settled = False
        self._rest = _FIRST_REST
        self._rest_until = self._idle = self._observed_at = 0.0

    def observe(self, now: float, busy: float, window: int, work: float, successes: int) -> None:
        """`busy` is the loop's share of time lately; `work` and `successes` are running totals."""
        elapsed, self._observed_at = now - self._observed_at, now
        if self._start is not None and busy < _BUSY:
            self._idle += (1 - busy) * elapsed
        if self._start is None or window < self.useful:
            self._start, self._settled = (now, work, successes), False
            return
        since, work_then, successes_then = self._start
        if successes - successes_then < window:
            return
        self._start = now, work, successes
        if not self._settled:  # the new connections were still being opened
            self._settled = True
            return
        throughput = (work - work_then) / (now - since)
        if self._before_step is not None:
            earlier, narrower = self._before_step
            self._before_step = None
            if throughput < earlier * (1 + _WORTHWHILE * (window / narrower - 1)):
                self._rest_until = now + self._rest
                self._rest = min(_LONGEST_REST, 2 * self._rest)
        step = window if busy < 0.5 else math.ceil(window / 2)
        if busy < _BUSY and now >= self._rest_until and self._idle > step * _HANDSHAKE_SECONDS:
            self._before_step = throughput, window
            self._idle = 0
            self.useful = window + step

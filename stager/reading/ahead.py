"""What to fetch before it is asked for. Plain code: it is told of reads, and names what is next."""

from array import array
from collections import OrderedDict, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

_NEAR = 16  # steps of an order within which reads count as one stream
_STREAMS = 32
_SLICES = 16
_PROOF = 2  # steps forward that show that a guessed order is being followed
_NOWHERE = -1
_GLANCE = 32  # files that can be read without being taken for an epoch
_FILLED_PER_READ = 16


class Run:
    """Reading within one file. Offsets are in bytes.

    It runs far ahead, until the reader skips what was fetched for it. Such a reader takes slices,
    as of each tensor, so from then on a run is expected to end where the next longer one did.
    """

    def __init__(self, block: int, largest_step: int) -> None:
        self.length = 0  # read since the last distant seek
        self._block = block
        self._largest_step = largest_step
        self._end = self._frontier = 0
        self._slices: deque[int] = deque(maxlen=_SLICES)  # the lengths of earlier runs

    def advance(self, start: int, end: int, most: int) -> range:
        """The bytes to fetch ahead after this read: up to `most`, more the longer the run."""
        if abs(start - self._end) > 2 * self._block:  # the kernel's reads come a little mixed
            if start == 0:  # another pass through the file
                self._slices.clear()
            elif self._frontier > self._end or (self._slices and self.length > self._block):
                self._slices.append(self.length)
            self.length, self._end, self._frontier = 0, start, start
        proven = self.length
        self.length += max(0, end - self._end)
        self._end = max(self._end, end)
        window = min(most, self._window(proven)) if proven >= self._block else 0
        ahead = range(max(self._frontier, self._end), self._end + window)
        if len(ahead) < min(window // 2, self._largest_step):
            return range(0)  # wait until one request can bring more
        self._frontier = max(self._frontier, ahead.stop)
        return ahead

    def _window(self, proven: int) -> int:
        if not self._slices:
            return 4 * proven
        if possible := [size for size in self._slices if size >= self.length - 2 * self._block]:
            return max(0, min(possible) - self.length)
        cautious = proven // 4 // self._block * self._block
        return max(cautious, 4 * (proven - 2 * max(self._slices)))


@dataclass(eq=False)
class _Stream:
    step: int
    frontier: int  # the first step not yet fetched ahead
    progress: int = 0


class Order:
    """Finds readers that move through the files in one order, alone or side by side."""

    def __init__(self, positions: Sequence[int], steps: Sequence[int]) -> None:
        """`positions` by step, and `steps` by position."""
        self._positions = positions
        self._steps = steps
        self._streams: OrderedDict[int, _Stream] = OrderedDict()
        self._latest: deque[_Stream] = deque(maxlen=_STREAMS)

    def opened(self, position: int, most: int) -> Sequence[int]:
        """The positions to fetch, now that this one is being read. All streams share `most`."""
        step = self._step_of(position)
        if step == _NOWHERE:
            return ()
        streams, area = self._streams, step // _NEAR
        stream = streams.get(area) or streams.get(area - 1)
        if stream is None or not -_NEAR < step - stream.step < 2 * _NEAR:
            stream = _Stream(step, step + 1)
        elif step > stream.step:
            stream.step, stream.progress = step, stream.progress + 1
        streams[area] = stream
        streams.move_to_end(area)
        if len(streams) > _STREAMS:
            streams.popitem(last=False)
        if not (window := self._window(stream.progress)):
            return ()
        self._latest.append(stream)
        return self._extend(stream, min(window, max(1, most // len(set(self._latest)))))

    def _extend(self, stream: _Stream, window: int) -> Sequence[int]:
        start = max(stream.frontier, stream.step + 1)
        stream.frontier = max(start, stream.step + 1 + window)
        return self._positions[start : stream.frontier]

    def _step_of(self, position: int) -> int:
        return self._steps[position]

    def _window(self, progress: int) -> int:
        return 1 << min(progress, 20) if progress >= _PROOF else 0


class GivenOrder(Order):
    """An order that the reader has announced. It may leave files out, and repeat them."""

    def __init__(self, positions: Iterable[int], files: int) -> None:
        order = array("I", positions)
        first = array("i", [_NOWHERE]) * files
        self._again = array("i", [_NOWHERE]) * len(order)  # the next step with the same file
        for step in reversed(range(len(order))):
            self._again[step], first[order[step]] = first[order[step]], step
        self._cursor = 0
        super().__init__(order, first)

    def begin(self, most: int) -> Sequence[int]:
        """The positions to fetch before the first read."""
        self._streams[0] = stream = _Stream(-1, 0, progress=20)
        return self._extend(stream, most)

    def _step_of(self, position: int) -> int:
        """Of a file's turns, the nearest to the last read."""
        step = self._steps[position]
        if step == _NOWHERE:
            return step
        while (again := self._again[step]) != _NOWHERE and step + again <= 2 * self._cursor:
            step = again
        self._cursor = step + 1
        return step

    def _window(self, progress: int) -> int:
        return _NEAR << min(progress, 20) if progress else 0


class Demand:
    """How much may be fetched for an epoch: nothing for a glance, then a multiple of the reading.

    Only files that no order foretold count, since the others arrive in time without it.
    """

    def __init__(self, files: int) -> None:
        self.allowed = 0  # bytes in all
        self._counted = bytearray(files)
        self._files = 0

    def foretold(self, position: int) -> None:
        self._counted[position] = True

    def read(self, position: int, size: int) -> None:
        """`size` bytes were fetched to open the file."""
        if not self._counted[position]:
            self._counted[position] = True
            self._files += 1
            if self._files > _GLANCE:
                self.allowed += _FILLED_PER_READ * size

    def read_on(self, size: int) -> None:
        """More of a large file."""
        if self._files > _GLANCE:
            self.allowed += _FILLED_PER_READ * size

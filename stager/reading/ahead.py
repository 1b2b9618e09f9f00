"""What to fetch before it is asked for. Plain code: it is told of reads, and names what is next.

`ReadAhead` decides, by four rules, the most urgent first:

1. Within a large file, it runs ahead of a reader who goes forward.
2. Across files, it runs ahead of readers who follow an order: a given one, the list's, or by name.
3. If the selection fits in the cache, a packed file brings its neighbours.
4. During a fill, it takes all files in turn: at full speed, or in step with a shuffled epoch.
"""

import math
from array import array
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from stager.cache.keys import BLOCK_SIZE, SMALL_FILE
from stager.reading.index import Index
from stager.units import KIB, MIB

LARGEST_REQUEST = 4 * MIB
_NEIGHBOURHOOD = 256 * KIB  # of a pack
_NEAR = 16  # steps of an order within which reads count as one stream
_READERS = 32  # that are told apart
_REMEMBERED_FILES = 4096
_MOST_FILES_AHEAD = 1024
_GLANCE = 32  # files that can be read in no order without being taken for an epoch
_FILLED_PER_READ = 16  # bytes, for each that an epoch reads
_NOWHERE = -1


def blocks_of(start: int, end: int) -> range:
    return range(start // BLOCK_SIZE, -(-end // BLOCK_SIZE)) if start < end else range(0)


class Wanted(NamedTuple):
    """Files that lie together. Of a large one, only these `blocks` are meant."""

    positions: Sequence[int]
    blocks: range
    is_fill: bool  # no reader is expected soon


class ReadAhead:
    def __init__(
        self, index: Index, budget: int, guess: bool, lacks: Callable[[int], bool]
    ) -> None:
        """It stays `budget` bytes ahead within files, and as much again across them.

        Without `guess`, it looks for no order among files. A fill asks whether it still `lacks` a
        large file.
        """
        self.fits = False  # whether the cache can keep the whole selection
        self.filled = 0  # files that a fill has dealt with
        self.flight = Flight()
        self._index = index
        self._budget = budget
        self._guess = guess
        self._lacks = lacks
        in_place = range(len(index))
        self._orders = [Order(in_place, in_place)]
        if not isinstance(index.positions, range):
            self._orders.insert(0, Order(index.positions, index.ranks))
        self._guessed = self._orders
        self._runs: OrderedDict[int, Run] = OrderedDict()  # by position, the latest last
        self._streaming: deque[int] = deque(maxlen=_READERS)
        self._opened: OrderedDict[int, None] = OrderedDict()
        # Fewer than all, or a second epoch would find every file just read, and fetch none ahead.
        self._remembered = max(1, min(_REMEMBERED_FILES, len(index) // 2))
        self._head = SMALL_FILE  # how much of each large file is being read
        self._usual_size = float(BLOCK_SIZE)
        self._queue: OrderedDict[object, list[int]] = OrderedDict()  # groups that share a request
        self._unforeseen = 0  # files that were read in no order
        self._credit = 0.0  # bytes that a fill may still ask for
        self._fill: Iterator[Wanted] | None = None

    def opened(self, position: int, size: int) -> None:
        """A reader, in any process, has begun on this file."""
        if position in self._opened or not self._guess:
            return
        self._opened[position] = None
        if len(self._opened) > self._remembered:
            self._opened.popitem(last=False)
        self._usual_size += (min(size, self._head) - self._usual_size) / 8
        for order in self._orders:
            if stream := order.follow(position):
                return self.add(order.extend(stream, self._files_ahead()))
        self._unforeseen += 1
        self._earn(size if size <= SMALL_FILE else BLOCK_SIZE)

    def within(self, position: int, start: int, end: int) -> range:
        """The blocks to fetch ahead, now that these bytes of a large file are being read."""
        runs, streaming = self._runs, self._streaming
        if streaming and streaming[-1] != position:
            self._head = max(SMALL_FILE, min(runs[streaming[-1]].length, self._budget // 2))
        if position not in runs:
            self.opened(position, self._index.size(position) or 0)
        runs[position] = run = runs.pop(position, None) or Run(BLOCK_SIZE, LARGEST_REQUEST)
        if len(runs) > _REMEMBERED_FILES:
            runs.popitem(last=False)
        streaming.append(position)
        if start:
            self._earn(end - start)
        ahead = run.advance(start, end, self._budget // len(set(streaming)))
        return blocks_of(ahead.start, ahead.stop)

    def set_order(self, positions: Iterable[int]) -> None:
        """It comes before the orders that are guessed."""
        order = GivenOrder(positions, len(self._index))
        self._orders = [order, *self._guessed]
        self._queue.clear()
        self._opened.clear()
        self.add(order.begin(self._files_ahead()))

    def add(self, positions: Iterable[int]) -> None:
        """These will be read soon."""
        for position in positions:
            self._queue.setdefault(self._stretch(position, LARGEST_REQUEST), []).append(position)

    def take_queued(self, positions: Iterable[int]) -> list[int]:
        """The queued files that lie near these packed ones, which are about to be requested."""
        groups = (self._queue.pop(self._stretch(at, LARGEST_REQUEST), ()) for at in positions)
        return [position for group in groups for position in group if position not in self._opened]

    def neighbours(self, positions: Iterable[int]) -> set[int]:
        """Of these packed files. None if the cache would lose them before they are read."""
        stored, found = self._index.stored_positions, set[int]()
        for position in positions if self.fits else ():
            if position not in found:
                slot, here = self._index.slots[position], self._stretch(position, _NEIGHBOURHOOD)
                for onward in (range(slot, -1, -1), range(slot, len(stored))):
                    for other in map(stored.__getitem__, onward):
                        if self._stretch(other, _NEIGHBOURHOOD) != here:
                            break
                        found.add(other)
        return found

    def _stretch(self, position: int, length: int) -> object:
        """Equal for the files in one part of a pack. Parts are aligned, so that none overlap."""
        if self._index.has_packs and (entry := self._index[position]).offset is not None:
            return entry.blob, entry.offset // length
        return position

    def start_fill(self, positions: Sequence[int], *, on_demand: bool) -> None:
        self._fill = self._in_turn(positions)
        if not on_demand:
            self._credit = math.inf

    def stop_fill(self) -> None:
        self._fill = None

    @property
    def is_filling(self) -> bool:
        return self._fill is not None

    def next(self) -> Wanted | None:
        """Call when there is room for a request. Tell `filling` of those made for a fill."""
        if self._queue:
            _, group = self._queue.popitem(last=False)
            unread = [position for position in group if position not in self._opened]
            return Wanted(unread, blocks_of(0, self._head), False)
        if self._fill is None or self._credit <= 0 or not self.flight.has_room:
            return None
        if (wanted := next(self._fill, None)) is None:
            self._fill = None
        return wanted

    def filling(self, size: int) -> None:
        self._credit -= size
        self.flight.started(size)

    def _in_turn(self, positions: Sequence[int]) -> Iterator[Wanted]:
        index, flight = self._index, self.flight
        group, length = [], 0
        for done, position in enumerate(positions, 1):
            start, size = 0, index.size(position) or 0
            while size > SMALL_FILE and start < size and self._lacks(position):
                blocks = blocks_of(start, start + flight.request_size)
                yield Wanted([position], blocks, True)
                start = blocks.stop * BLOCK_SIZE
            if size <= SMALL_FILE:
                group.append(position)
                length += size + KIB  # with its header in a pack
            if length >= flight.request_size or not index.has_packs or done == len(positions):
                yield Wanted(group, range(0), True)
                group, length = [], 0
            self.filled = max(self.filled, done)

    def _earn(self, size: int) -> None:
        if self._unforeseen > _GLANCE:
            self._credit += _FILLED_PER_READ * size

    def _files_ahead(self) -> int:
        return max(1, min(_MOST_FILES_AHEAD, int(self._budget / max(1, self._usual_size))))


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
        self._slices: deque[int] = deque(maxlen=16)  # the lengths of earlier runs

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


@dataclass(eq=False, slots=True)
class _Stream:
    step: int
    frontier: int  # the first step not yet fetched ahead
    window: int = 1  # it doubles with each step forward


class Order:
    """Finds readers that move through the files in one order, alone or side by side."""

    def __init__(self, positions: Sequence[int], steps: Sequence[int]) -> None:
        """`positions` by step, and `steps` by position."""
        self._positions = positions
        self._steps = steps
        self._streams: OrderedDict[int, _Stream] = OrderedDict()  # by where they were last seen
        self._latest: deque[_Stream] = deque(maxlen=_READERS)

    def follow(self, position: int) -> _Stream | None:
        """The stream that this read belongs to, once two steps forward have proved one."""
        return self._move_to(self._steps[position], first_window=1)

    def _move_to(self, step: int, first_window: int) -> _Stream | None:
        streams, area = self._streams, step // _NEAR
        stream = streams.pop(area, None) or streams.get(area - 1)
        if stream is None or not -_NEAR < step - stream.step < 2 * _NEAR:
            stream = _Stream(step, step + 1, first_window)
        elif step > stream.step:
            stream.step, stream.window = step, min(2 * stream.window, _MOST_FILES_AHEAD)
        streams[area] = stream
        if len(streams) > _READERS:
            streams.popitem(last=False)
        return stream if stream.window > max(2, first_window) else None

    def extend(self, stream: _Stream, most: int) -> Sequence[int]:
        """The positions to fetch for it. All streams share `most`."""
        self._latest.append(stream)
        window = min(stream.window, max(1, most // len(set(self._latest))))
        start, end = max(stream.frontier, stream.step + 1), stream.step + 1 + window
        if end - start < window // 32:  # wait for more, which may share a request
            return ()
        stream.frontier = max(start, end)
        return self._positions[start:end]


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
        self._streams[0] = stream = _Stream(-1, 0, _MOST_FILES_AHEAD)
        return self.extend(stream, most)

    def follow(self, position: int) -> _Stream | None:
        """One step is proof enough. Of a file's turns, it takes the nearest to the last read."""
        if (step := self._steps[position]) == _NOWHERE:
            return None
        while (again := self._again[step]) != _NOWHERE and step + again <= 2 * self._cursor:
            step = again
        self._cursor = step + 1
        return self._move_to(step, first_window=_NEAR)


class Flight:
    """Keeps about as many of a fill's bytes in flight as arrive in half a second.

    More would only queue on a slow link, in front of the readers' bytes.
    """

    def __init__(self) -> None:
        self.request_size = BLOCK_SIZE  # such that about 32 requests are in flight
        self._requests = self._bytes = self._arrived = 0
        self._arrivals: deque[tuple[float, int]] = deque()
        self._quickest = math.inf

    @property
    def has_room(self) -> bool:
        return self._requests < 8 or self._bytes < self._arrived

    def started(self, size: int) -> None:
        self._requests += 1
        self._bytes += size

    def ended(self, size: int, started: float, now: float, *, arrived: bool) -> None:
        self._requests -= 1
        self._bytes -= size
        if arrived:
            self._quickest = min(self._quickest, now - started)
            self._arrivals.append((now, size))
            self._arrived += size
            while self._arrivals[0][0] < now - max(0.5, 3 * self._quickest):
                self._arrived -= self._arrivals.popleft()[1]
            self.request_size = min(LARGEST_REQUEST, max(BLOCK_SIZE, self._arrived // 32))

"""An epoch's order, and how a DataLoader's worker learns its part of it.

The order is a formula, so it takes no memory. Every index that the sampler gives out carries the
formula and its own place in it. So a worker needs no channel but the one its indexes come by,
whether it was forked or spawned, and however many epochs it has lived through.
"""

import hashlib
import struct
import threading
import weakref
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import count, pairwise, takewhile
from typing import Any, NamedTuple, Self

from stager.read.reader import DEFAULT_MEMORY

_WORD = (1 << 64) - 1
_BYTES_AHEAD = DEFAULT_MEMORY // 4
_MOST_BYTES_AHEAD = 3 * _BYTES_AHEAD
_FILES_AHEAD = 512
_LONGEST_RUN = 256  # files, which one request brings
_RUNS_IN_BUFFER = 16  # at least, so that a batch mixes many parts of the dataset
_FEWEST_RUNS = 16
_LARGEST_BATCH = 1 << 14

StoredAt = Callable[[int], int]  # the position at each place in the order of storage


class Deal(NamedTuple):
    """From turn `start` on, each of `ranks` takes `turns` of the `left` samples of an epoch.

    The turns beyond those samples are padding, so that all ranks take as many steps.
    """

    ranks: int
    start: int
    turns: int
    left: int

    @property
    def end(self) -> int:
        return self.start + self.turns

    def left_at(self, turn: int, in_stretches: bool) -> int:
        """Ranks take samples in turn or, `in_stretches`, each takes one stretch of them."""
        taken = turn - self.start
        if not in_stretches:
            return max(0, self.left - taken * self.ranks)
        whole, rest = divmod(min(self.left, self.ranks * self.turns), self.turns or 1)
        return whole * (self.turns - taken) + max(0, rest - taken)

    def number_of_left(self, number: int, turn: int, in_stretches: bool) -> int:
        """Which of this deal's samples is that `number` among those left at `turn`."""
        taken = turn - self.start
        if not in_stretches:
            return taken * self.ranks + number
        rank, inside = divmod(number, self.turns - taken)
        return rank * self.turns + taken + inside


class Mix(NamedTuple):
    """Each part of a ConcatDataset fills a set number of an epoch's places."""

    part_starts: tuple[int, ...]  # both end with their total
    place_starts: tuple[int, ...]
    key: str | None  # the same in every epoch
    epoch: int

    def item(self, place: int, run_length: int) -> int:
        """Each epoch goes on through a part from where the last one stopped."""
        part = bisect_right(self.place_starts, place) - 1
        first, end = self.place_starts[part : part + 2]
        size = self.part_starts[part + 1] - self.part_starts[part]
        drawn = (self.epoch * (end - first) + place - first) % size
        if self.key is not None:
            drawn = _shuffled_runs(drawn, size, run_length, f"{self.key} {part}")
        return self.part_starts[part] + drawn


@dataclass(frozen=True)
class Epoch:
    """One rank's turns at a dataset of `items` or, with no `rank`, those of all ranks in turn."""

    items: int
    key: str | None  # of the shuffle
    rank: int | None
    deals: tuple[Deal, ...]  # one, and one more for each resume on another number of ranks
    buffer: int | None = None  # with one, the shuffle is by runs
    mix: Mix | None = None

    @property
    def readers(self) -> int:
        """How many ranks pick their batches from these turns."""
        return self.deals[-1].ranks if self.rank is None else 1

    @property
    def end(self) -> int:
        ranks, start, turns, left = self.deals[-1]
        if self.rank is None and self.buffer is None:  # whoever deals them adds the padding
            return start * ranks + min(left, turns * ranks)
        return (start + turns) * self.readers

    @property
    def _places(self) -> int:
        return self.mix.place_starts[-1] if self.mix else self.items

    def position(self, turn: int, stored_at: StoredAt = int) -> int:
        """Past the end of the items, the order starts again."""
        number = self._number(turn)
        if self.key is not None and self.buffer is not None:
            number = self._shuffled_in_buffer(number, self.buffer)
            return stored_at(self._stored_place(number, self.key, self.buffer))
        place = number % self._places
        if self.key is not None:
            place = _shuffled(place, self._places, self.key)
        return self.mix.item(place, 1) if self.mix else place

    def _number(self, turn: int) -> int:
        """Which of the first deal's samples this turn takes."""
        deal, rank, in_stretches = self.deals[-1], self.rank, self.buffer is not None
        if rank is None:
            turn, rank = divmod(turn, deal.ranks)
        turn -= deal.start
        number = rank * deal.turns + turn if in_stretches else turn * deal.ranks + rank
        if len(self.deals) > 1:
            if number >= deal.left:
                return number - deal.left
            for later, earlier in pairwise(reversed(self.deals)):
                number = earlier.number_of_left(number, later.start, in_stretches)
        return number

    def _shuffled_in_buffer(self, number: int, buffer: int) -> int:
        """Padding stays at the end, so that a resume can tell it from the rest."""
        _, _, turns, left = self.deals[0]
        if number >= left:
            return number
        rank, turn = divmod(number, turns)
        inside = turn % buffer
        start, first = turn - inside, number - inside
        held = min(buffer, turns - start, left - first)
        return first + _shuffled(inside, held, f"{self.key} {rank} {start}")

    def _stored_place(self, number: int, key: str, buffer: int) -> int:
        places, length = self._places, self._run_length(buffer)
        shift = _round_keys(key)[0]  # so that runs start elsewhere each epoch
        place = (_shuffled_runs(number % places, places, length, key) + shift) % places
        return self.mix.item(place, length) if self.mix else place

    def _run_length(self, buffer: int) -> int:
        return max(1, min(_LONGEST_RUN, buffer // _RUNS_IN_BUFFER, self._places // _FEWEST_RUNS))

    def dealt_runs(self, start: int, worker: int, workers: int) -> Iterator[int]:
        """The stored places of one worker's whole runs, in the buffer that begins at `start`."""
        assert self.key is not None and self.buffer is not None
        length = self._run_length(self.buffer)
        for number in map(self._number, range(start, min(self.end, start + self.buffer))):
            if number % self._places // length % workers == worker:
                yield self._stored_place(number, self.key, self.buffer)


def _shuffled_runs(place: int, count: int, length: int, key: str) -> int:
    run, inside = divmod(place, length)
    if run < (whole_runs := count // length):  # a short last run stays last
        run = _shuffled(run, whole_runs, key)
    return run * length + inside


@lru_cache(maxsize=16)
def _round_keys(key: str) -> tuple[int, ...]:
    return struct.unpack("<4Q", hashlib.sha256(key.encode()).digest())


def _shuffled(place: int, count: int, key: str) -> int:
    """A Feistel network permutes a power of four. Repeat it until the result is below `count`."""
    bits = max(3, ((count - 1).bit_length() + 1) // 2)
    mask, round_keys = (1 << bits) - 1, _round_keys(key)
    while True:
        left, right = place >> bits, place & mask
        for round_key in round_keys:
            mixed = (right + round_key) * 0x9E3779B97F4A7C15 & _WORD
            mixed = (mixed ^ mixed >> 32) * 0xD6E8FEB86659FD93 & _WORD
            left, right = right, left ^ mixed >> 64 - bits
        if (place := left << bits | right) < count:
            return place


class Origin:
    """What an index knows only in the sampler's own process."""

    def __init__(self, dataset: object) -> None:
        self.dataset = weakref.ref(dataset)
        self.has_left = False  # whether any index was sent to a worker


class OrderedIndex(int):
    """An index into the dataset that knows which come after it."""

    epoch: Epoch
    number: int
    origin: Origin | None

    def __new__(
        cls, position: int, epoch: Epoch, number: int, origin: Origin | None = None
    ) -> Self:
        turn = super().__new__(cls, position)
        turn.epoch, turn.number, turn.origin = epoch, number, origin
        if origin is None or epoch.readers == 1:  # else most are for other ranks
            arrivals.add(turn)
        return turn

    def __reduce__(self) -> tuple[Any, ...]:
        if self.origin:
            self.origin.has_left = True
        return OrderedIndex, (int(self), self.epoch, self.number)


class _Arrivals(threading.local):
    """The indexes that were made or unpickled since the last read: the batch about to be read.

    A Subset or a ConcatDataset passes on plain numbers, so this is how its parts learn the order.
    """

    def __init__(self) -> None:
        self._batch: list[OrderedIndex] = []

    def add(self, index: OrderedIndex) -> None:
        batch = self._batch
        if batch and (batch[-1].epoch is not index.epoch or len(batch) == _LARGEST_BATCH):
            batch.clear()
        batch.append(index)

    def take(self) -> list[OrderedIndex]:
        batch, self._batch = self._batch, []
        return batch


arrivals = _Arrivals()


class Lookahead:
    """Names the files of the batches that one worker will be given next."""

    def __init__(self, size_of: Callable[[int], int | None], stored_at: StoredAt = int) -> None:
        self._stored_at = stored_at
        self._size_of = size_of
        self._epoch: Epoch | None = None
        self._start = self._stride = 0
        self._restart(iter(()))

    def _restart(self, upcoming: Iterator[int]) -> None:
        self._next, self._upcoming = next(upcoming, None), upcoming
        self._named: deque[tuple[int, int]] = deque()  # turns and sizes
        self._bytes = 0

    def after(self, batch: Sequence[object], workers: int) -> list[int]:
        """The positions to start fetching, now that this batch has come."""
        first, last = batch[0], batch[-1]
        if not (isinstance(first, OrderedIndex) and isinstance(last, OrderedIndex)):
            return []
        epoch, start, stride = first.epoch, first.number, first.number - self._start
        if epoch != self._epoch or stride <= 0:
            # A DataLoader deals batches to its workers in turn.
            self._epoch, self._stride = epoch, len(batch) * workers * epoch.readers
            self._restart(_turns(start, len(batch), self._stride, epoch.end))
        elif stride != self._stride:
            # Something else deals them. Guess again only once its pace repeats.
            self._stride = stride
            self._restart(iter(()))
        elif not self._named:
            self._restart(_turns(start, len(batch), stride, epoch.end))
        self._start = start
        while self._named and self._named[0][0] <= last.number:
            self._bytes -= self._named.popleft()[1]
        return list(self._top_up(epoch, last.number))

    def _has_room(self, epoch: Epoch) -> bool:
        """A buffer's files are named together, so that those of one run can share a request."""
        if self._bytes < _BYTES_AHEAD and len(self._named) < _FILES_AHEAD:
            return True
        if epoch.buffer is None or self._next is None or self._bytes >= _MOST_BYTES_AHEAD:
            return False
        return self._next // epoch.buffer == self._named[-1][0] // epoch.buffer

    def _top_up(self, epoch: Epoch, reached: int) -> Iterator[int]:
        while self._has_room(epoch):
            if (turn := self._next) is None:
                return
            self._next = next(self._upcoming, None)
            if turn > reached:
                position = epoch.position(turn, self._stored_at)
                size = self._size_of(position) or 0
                self._named.append((turn, size))
                self._bytes += size
                yield position


class Relay:
    """Names the runs that one worker fetches for all, who then find them in the cache.

    Each worker's own samples are only every few files of a run, and would take a request each.
    """

    def __init__(self, stored_at: StoredAt, worker: int, workers: int) -> None:
        self._stored_at = stored_at
        self._worker = worker
        self._workers = workers
        self._epoch: Epoch | None = None
        self._start = self._unnamed = 0  # the turns at which a batch and a buffer begin
        self._stride = 0

    def after(self, batch: Sequence[object]) -> list[int] | None:
        """None unless the order is by runs, and a DataLoader's workers take all of it in turn."""
        first = batch[0]
        if not isinstance(first, OrderedIndex) or (buffer := first.epoch.buffer) is None:
            return None
        epoch, start = first.epoch, first.number
        if epoch.rank is None or len(epoch.deals) > 1:  # its turns do not keep to the buffers
            return None
        if epoch != self._epoch or start <= self._start:
            self._epoch, self._stride = epoch, len(batch) * self._workers
            self._unnamed = start - start % buffer
        elif start != self._start + self._stride:
            self._stride = 0
        self._start = start
        if not self._stride:
            return None
        places: list[int] = []
        while self._unnamed <= start + self._stride + buffer // 2:
            places += epoch.dealt_runs(self._unnamed, self._worker, self._workers)
            self._unnamed += buffer
        return list(map(self._stored_at, places))


def _turns(start: int, batch_size: int, stride: int, end: int) -> Iterator[int]:
    """Those of every batch that is a whole number of strides after the one at `start`."""
    turns = (at + offset for at in count(start + stride, stride) for offset in range(batch_size))
    return takewhile(lambda turn: turn < end, turns)

"""Fetching a batch's files together, and starting on those of the same worker's later batches.

Every index that the sampler gives out carries the epoch's order and its own place in it. So a
worker needs no channel but the one its indexes come by, whether it was forked or spawned, and
however many epochs it has lived through.
"""

import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from itertools import count, takewhile
from typing import Any, Self

from torch.utils.data import ConcatDataset, Subset, get_worker_info

from stager.adapters.torch.order import Epoch, StoredAt
from stager.adapters.torch.views import Items, View, view_of
from stager.reading.reader import DEFAULT_MEMORY

_BYTES_AHEAD = DEFAULT_MEMORY // 4
_MOST_BYTES_AHEAD = 3 * _BYTES_AHEAD
_FILES_AHEAD = 512
_LARGEST_BATCH = 1 << 14


class Origin:
    """What an index knows only in the sampler's own process."""

    def __init__(self, dataset: object) -> None:
        self.dataset = weakref.ref(dataset)
        self.is_drawn_ahead = False  # true once any index was sent to a worker


class OrderedIndex(int):
    """An index into the dataset that knows which come after it."""

    epoch: Epoch
    number: int
    origin: Origin | None

    def __new__(
        cls, position: int, epoch: Epoch, number: int, origin: Origin | None = None
    ) -> Self:
        index = super().__new__(cls, position)
        index.epoch, index.number, index.origin = epoch, number, origin
        if origin is None or epoch.readers == 1:  # else most are for other ranks
            arrivals.add(index)
        return index

    def __reduce__(self) -> tuple[Any, ...]:
        if self.origin:
            self.origin.is_drawn_ahead = True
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
    """Predicts the files of the batches that one worker will be given next."""

    def __init__(self, size_of: Callable[[int], int | None], stored_at: StoredAt = int) -> None:
        self._stored_at = stored_at
        self._size_of = size_of
        self._epoch: Epoch | None = None
        self._start = self._stride = 0
        self._restart(iter(()))

    def _restart(self, upcoming: Iterator[int]) -> None:
        self._next, self._upcoming = next(upcoming, None), upcoming
        self._started: deque[tuple[int, int]] = deque()  # draws and sizes
        self._bytes = 0

    def after(self, batch: Sequence[OrderedIndex], workers: int) -> list[int]:
        """The positions to start fetching, now that this batch has come."""
        first, last = batch[0], batch[-1]
        epoch, start, stride = first.epoch, first.number, first.number - self._start
        if epoch != self._epoch or stride <= 0:
            # A DataLoader deals batches to its workers in turn.
            self._epoch, self._stride = epoch, len(batch) * workers * epoch.readers
            self._restart(_later_draws(start, len(batch), self._stride, epoch.end))
        elif stride != self._stride:
            # Something else deals them. Guess again only once its pace repeats.
            self._stride = stride
            self._restart(iter(()))
        elif not self._started:
            self._restart(_later_draws(start, len(batch), stride, epoch.end))
        self._start = start
        while self._started and self._started[0][0] <= last.number:
            self._bytes -= self._started.popleft()[1]
        return list(self._top_up(epoch, last.number))

    def _has_room(self, epoch: Epoch) -> bool:
        """A buffer's files are started together, so that those of one run can share a request."""
        if self._bytes < _BYTES_AHEAD and len(self._started) < _FILES_AHEAD:
            return True
        if epoch.buffer is None or self._next is None or self._bytes >= _MOST_BYTES_AHEAD:
            return False
        return self._next // epoch.buffer == self._started[-1][0] // epoch.buffer

    def _top_up(self, epoch: Epoch, reached: int) -> Iterator[int]:
        while self._has_room(epoch):
            if (draw := self._next) is None:
                return
            self._next = next(self._upcoming, None)
            if draw > reached:
                position = epoch.position(draw, self._stored_at)
                size = self._size_of(position) or 0
                self._started.append((draw, size))
                self._bytes += size
                yield position


class Relay:
    """Chooses the runs that one worker fetches for all, who then find them in the cache.

    Each worker's own samples are only every few files of a run, and would take a request each.
    """

    def __init__(self, stored_at: StoredAt, worker: int, workers: int) -> None:
        self._stored_at = stored_at
        self._worker = worker
        self._workers = workers
        self._epoch: Epoch | None = None
        self._start = self._next_buffer = 0  # the draws at which a batch and a buffer begin
        self._stride = 0

    def after(self, batch: Sequence[OrderedIndex]) -> list[int] | None:
        """None unless the order is by runs, and a DataLoader's workers take all of it in turn."""
        epoch, start = batch[0].epoch, batch[0].number
        if (buffer := epoch.buffer) is None:
            return None
        if epoch.rank is None or len(epoch.deals) > 1:  # its draws do not keep to the buffers
            return None
        if epoch != self._epoch or start <= self._start:
            self._epoch, self._stride = epoch, len(batch) * self._workers
            self._next_buffer = start - start % buffer
        elif start != self._start + self._stride:
            self._stride = 0
        self._start = start
        if not self._stride:
            return None
        places: list[int] = []
        while self._next_buffer <= start + self._stride + buffer // 2:
            places += epoch.dealt_runs(self._next_buffer, self._worker, self._workers)
            self._next_buffer += buffer
        return list(map(self._stored_at, places))


def _later_draws(start: int, batch_size: int, stride: int, end: int) -> Iterator[int]:
    """Those of every batch that is a whole number of strides after the one at `start`."""
    draws = (at + offset for at in count(start + stride, stride) for offset in range(batch_size))
    return takewhile(lambda draw: draw < end, draws)


class _Prefetcher:
    """Follows the sampler's order through one loader's dataset, in one process."""

    def __init__(self, view: View) -> None:
        self.view = view
        worker = get_worker_info()
        self._workers = worker.num_workers if worker else 1
        self._lookahead = Lookahead(view.size, view.stored_at)
        self._is_remote = any(source.folder is None for source in view.sources)
        self._relay = None
        has_packs = all(source.files.index.has_packs for source in view.sources)
        if worker and self._workers > 1 and has_packs:
            self._relay = Relay(view.stored_at, worker.id, self._workers)

    def begins_with(self, batch: Sequence[OrderedIndex], source: Items, item: int) -> bool:
        """Whether a read of this item is the start of that batch, and not some other read."""
        if self.view.length != batch[0].epoch.items:
            return False
        located = map(self.view.locate, map(int, batch))
        return next((at for at in located if at[0] is not None), None) == (source, item)

    def fetch(self, batch: Sequence[OrderedIndex]) -> None:
        now, later = self.view.by_source(map(int, batch)), self.view.by_source(self._after(batch))
        for source in later | now:
            source.fetch(now.get(source, []), later.get(source, []))

    def _after(self, batch: Sequence[OrderedIndex]) -> list[int]:
        if not self._is_remote:
            return []
        if self._relay and (runs := self._relay.after(batch)) is not None:
            by_source = self.view.by_source(runs)
            relayed = [
                source.files.relay(source.positions_of(by_source.get(source, [])))
                for source in self.view.sources
            ]
            if all(relayed):
                return []
        return self._lookahead.after(batch, self._workers)


_prefetchers: dict[
    tuple[int, int], _Prefetcher
] = {}  # a forked process finds its parent's here too


def _prefetcher_of(dataset: Any) -> _Prefetcher:
    if (key := (os.getpid(), id(dataset))) not in _prefetchers:
        _prefetchers[key] = _Prefetcher(view_of(dataset))
        weakref.finalize(dataset, _prefetchers.pop, key, None)
    return _prefetchers[key]


def fetch_batch(dataset: object, source: Items, indexes: Sequence[Any]) -> None:
    """A Dataset is about to read these. They may be only the first of the loader's batch."""
    first, batch = source.checked(indexes[0]), arrivals.take()
    whole = _loaders_dataset(batch[0]) if batch else None
    if whole is not None and _prefetcher_of(whole).begins_with(batch, source, first):
        _prefetcher_of(whole).fetch(batch)
        return
    if source.positions(first)[0] in source.fetched:
        return
    if len(indexes) == 1 and batch and batch[0] is indexes[0]:  # a wrapper asks for one at a time
        indexes = batch
    if (
        all(isinstance(index, OrderedIndex) for index in indexes)
        and _loaders_dataset(indexes[0]) is None
        and _prefetcher_of(dataset).begins_with(indexes, source, first)
    ):
        _prefetcher_of(dataset).fetch(indexes)
    elif len(indexes) > 1 or source.groups is not None:
        source.fetch(list(map(source.checked, indexes)), [])


def _loaders_dataset(index: OrderedIndex) -> Any:
    """The Subset or ConcatDataset that this index is for, if it is for one."""
    worker = get_worker_info()
    dataset = index.origin.dataset() if index.origin else worker and worker.dataset
    return dataset if isinstance(dataset, Subset | ConcatDataset) else None

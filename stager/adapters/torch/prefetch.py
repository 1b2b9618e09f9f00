"""Fetching a batch's files together, and starting on those that the loader will want next.

Every index that the sampler gives out carries the epoch's order and its own place in it. So a
worker needs no channel but the one its indexes come by, whether it was forked or spawned, and
however many epochs it has lived through.

A worker's own samples lie apart in the packs, and would take a request each. So where it pays,
workers divide the runs of neighbouring files among them, and pass them on through the cache.
"""

import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from itertools import count, takewhile
from typing import Any, Self

from torch.utils.data import ConcatDataset, Subset, get_worker_info

from stager.adapters.torch.order import Epoch
from stager.adapters.torch.views import RUN_BYTES, Items, Positions, View, view_of
from stager.reading.reader import DEFAULT_MEMORY

_BYTES_AHEAD = DEFAULT_MEMORY // 4
_FILES_AHEAD = 512
_LARGEST_BATCH = 1 << 14


class Origin:
    """What the indexes of one pass share while they are in the sampler's own process."""

    def __init__(self, dataset: object, is_drawn_ahead: bool) -> None:
        self.dataset = weakref.ref(dataset)
        self.is_drawn_ahead = is_drawn_ahead  # of training, as once an index is sent to a worker


class OrderedIndex(int):
    """An index into the dataset that knows which come after it."""

    epoch: Epoch
    draw: int
    origin: Origin | None

    def __new__(cls, index: int, epoch: Epoch, draw: int, origin: Origin | None = None) -> Self:
        self = super().__new__(cls, index)
        self.epoch, self.draw, self.origin = epoch, draw, origin
        if origin is None or epoch.readers == 1:  # else most are for other ranks
            arrived = _arrived.indexes
            if arrived and (arrived[-1].epoch is not epoch or len(arrived) == _LARGEST_BATCH):
                arrived.clear()
            arrived.append(self)
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        if self.origin:
            self.origin.is_drawn_ahead = True
        return OrderedIndex, (int(self), self.epoch, self.draw)


class _Arrived(threading.local):
    """The indexes that were made or unpickled since the last read: the batch about to be read.

    A Subset or a ConcatDataset passes on plain numbers, so this is how its parts learn the order.
    """

    def __init__(self) -> None:
        self.indexes: list[OrderedIndex] = []


_arrived = _Arrived()


class _Window:
    """The sizes of what was started for draws that the loader has not reached yet."""

    def __init__(self) -> None:
        self.started: deque[tuple[int, int]] = deque()
        self.bytes = 0

    @property
    def has_room(self) -> bool:
        return self.bytes < _BYTES_AHEAD and len(self.started) < _FILES_AHEAD

    def add(self, draw: int, size: int) -> None:
        self.started.append((draw, size))
        self.bytes += size

    def reach(self, draw: int) -> None:
        while self.started and self.started[0][0] <= draw:
            self.bytes -= self.started.popleft()[1]


class OwnBatches:
    """Predicts the batches that one worker will be given next, in one pass over the epoch."""

    def __init__(self, batch: Sequence[OrderedIndex], workers: int) -> None:
        """`batch` is its first."""
        self._epoch = epoch = batch[0].epoch
        self._stride = len(batch) * workers * epoch.readers  # a DataLoader deals batches in turn
        self._start = batch[0].draw - self._stride
        self._window = _Window()
        self._later: Iterator[int] = iter(())
        self._next: int | None = None

    def after(
        self,
        batch: Sequence[OrderedIndex],
        index_at: Callable[[int], int],
        size: Callable[[int], int],
    ) -> Iterator[int]:
        """The indexes to start fetching, now that this batch has come."""
        start, stride, reached = batch[0].draw, batch[0].draw - self._start, batch[-1].draw
        if stride != self._stride:  # something else deals them, so guess only once its pace repeats
            self._stride, self._window, self._next = stride, _Window(), None
        elif not self._window.started:
            later = (at + n for at in count(start + stride, stride) for n in range(len(batch)))
            self._later = takewhile(lambda draw: draw < self._epoch.end, later)
            self._next = next(self._later, None)
        self._start = start
        self._window.reach(reached)
        while (draw := self._next) is not None and self._has_room_for(draw):
            self._next = next(self._later, None)
            if draw > reached:
                self._window.add(draw, size(index := index_at(draw)))
                yield index

    def _has_room_for(self, draw: int) -> bool:
        """A buffer's files are started together, so that those of one run can share a request."""
        window, buffer = self._window, self._epoch.buffer
        if window.has_room:
            return True
        if buffer is None or window.bytes >= 3 * _BYTES_AHEAD:
            return False
        return draw // buffer == window.started[-1][0] // buffer


class _Prefetcher:
    """Follows one pass of the sampler through one loader's dataset, in one process."""

    def __init__(self, view: View, batch: Sequence[OrderedIndex]) -> None:
        worker = get_worker_info()
        self.view = view
        self.epoch = epoch = batch[0].epoch
        self.start = batch[0].draw  # of the latest batch
        self._worker, self._workers = (worker.id, worker.num_workers) if worker else (0, 1)
        self._own_batches = OwnBatches(batch, self._workers)
        self._stride = len(batch) * self._workers
        self._next = self.start - self.start % (epoch.buffer or self._stride)  # not yet planned for
        self._window = _Window()
        self._runs_begun: set[tuple[Items, int]] = set()
        if epoch.buffer is None:
            self._shares_runs = epoch.reads_most
        else:  # the draws of all ranks together, or of a second deal, do not keep to the buffers
            self._shares_runs = self._workers > 1 and epoch.readers == len(epoch.deals) == 1
        self._shares_runs &= all(source.files.index.has_packs for source in view.sources)

    def fetch(self, batch: Sequence[OrderedIndex]) -> None:
        now, later = self.view.positions(map(int, batch)), self._later_files(batch)
        for source in later | now:
            source.fetch(now.get(source, []), later.get(source, []))
        self.start = batch[0].draw

    def _later_files(self, batch: Sequence[OrderedIndex]) -> Positions:
        view, is_by_runs = self.view, self.epoch.buffer is not None
        if all(source.folder for source in view.sources):
            return {}
        if is_by_runs and batch[0].draw - self.start not in (0, self._stride):
            self._shares_runs = False  # no DataLoader deals the batches, so others may not share
        if self._shares_runs:
            runs = self._runs_of_buffers(batch) if is_by_runs else self._runs_of_packs(batch)
            self._shares_runs = all(
                source.files.relay(runs.pop(source, []), if_all_fit=not is_by_runs)
                for source in view.sources
            )
        if self._shares_runs:
            return {}
        return view.positions(self._own_batches.after(batch, self._index_at, view.size))

    def _index_at(self, draw: int) -> int:
        return self.epoch.position(draw, self.view.stored_at)

    def _runs_of_buffers(self, batch: Sequence[OrderedIndex]) -> Positions:
        """This worker's share of each shuffle buffer, half a buffer before it is needed."""
        buffer, places = self.epoch.buffer or 0, list[int]()
        while self._next <= batch[0].draw + self._stride + buffer // 2:
            places += self.epoch.runs_of_worker(self._next, self._worker, self._workers)
            self._next += buffer
        return self.view.positions(map(self.view.stored_at, places))

    def _runs_of_packs(self, batch: Sequence[OrderedIndex]) -> Positions:
        """This worker's share of all the packs, in the order in which any worker needs them."""
        reached, window, begun, runs = batch[-1].draw, self._window, self._runs_begun, Positions()
        end = min(self.epoch.end, reached + _FILES_AHEAD * self._workers)
        window.reach(reached)
        while self._next < end and window.has_room:
            for source, files in self.view.positions([self._index_at(self._next)]).items():
                for run in map(source.run_of, files):
                    if run % self._workers == self._worker and (source, run) not in begun:
                        begun.add((source, run))
                        runs.setdefault(source, []).extend(source.files_in_run(run))
                        window.add(self._next, RUN_BYTES)
            self._next += 1
            window.reach(reached)
        return runs


# By process and dataset, since a forked process finds its parent's here too.
_prefetchers: dict[tuple[int, int], _Prefetcher] = {}


def _prefetch(dataset: Any, batch: Sequence[OrderedIndex], source: Items, item: int) -> bool:
    """Fetch a batch of `dataset`, if a read of this item is its start and not some other read."""
    last = _prefetchers.get(key := (os.getpid(), id(dataset)))
    view, epoch = last.view if last else view_of(dataset), batch[0].epoch
    if view.length != epoch.items:
        return False
    located = map(view.locate, map(int, batch))
    if next((at for at in located if at[0] is not None), None) != (source, item):
        return False
    if last is None:
        weakref.finalize(dataset, _prefetchers.pop, key, None)
    if last is None or last.epoch != epoch or batch[0].draw <= last.start:
        _prefetchers[key] = _Prefetcher(view, batch)
    _prefetchers[key].fetch(batch)
    return True


def _wrapper_of(index: OrderedIndex) -> Any:
    """The Subset or ConcatDataset that this index is for, if it is for one."""
    worker = get_worker_info()
    dataset = index.origin.dataset() if index.origin else worker and worker.dataset
    return dataset if isinstance(dataset, Subset | ConcatDataset) else None


def fetch_batch(dataset: object, source: Items, indexes: Sequence[Any]) -> None:
    """A Dataset is about to read these. They may be only the first of the loader's batch."""
    first, batch, _arrived.indexes = source.checked(indexes[0]), _arrived.indexes, []
    wrapper = _wrapper_of(batch[0]) if batch else None
    if wrapper is not None and _prefetch(wrapper, batch, source, first):
        return
    if source.files_of(first)[0] in source.fetched:
        return
    if len(indexes) == 1 and batch and batch[0] is indexes[0]:  # asked for one at a time
        indexes = batch
    is_ordered = all(isinstance(index, OrderedIndex) for index in indexes)
    if (
        is_ordered
        and _wrapper_of(indexes[0]) is None
        and _prefetch(dataset, indexes, source, first)
    ):
        return
    if len(indexes) > 1 or source.groups is not None:
        source.fetch(source.positions(map(source.checked, indexes))[source], [])

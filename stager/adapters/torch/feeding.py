"""Fetches a batch's files together, and starts on those of the same worker's later batches."""

import os
import weakref
from collections.abc import Sequence
from typing import Any

from torch.utils.data import ConcatDataset, Subset, get_worker_info

from stager.adapters.torch.order import Lookahead, OrderedIndex, Relay, arrivals
from stager.adapters.torch.views import Items, View, view_of


class _Feeder:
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

    def feed(self, batch: Sequence[OrderedIndex]) -> None:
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


_feeders: dict[tuple[int, int], _Feeder] = {}  # a forked process finds its parent's here too


def _feeder_of(dataset: Any) -> _Feeder:
    if (key := (os.getpid(), id(dataset))) not in _feeders:
        _feeders[key] = _Feeder(view_of(dataset))
        weakref.finalize(dataset, _feeders.pop, key, None)
    return _feeders[key]


def fetch_batch(dataset: object, source: Items, indexes: Sequence[Any]) -> None:
    """A Dataset is about to read these. They may be only the first of the loader's batch."""
    first, batch = source.checked(indexes[0]), arrivals.take()
    whole = _loaders_dataset(batch[0]) if batch else None
    if whole is not None and _feeder_of(whole).begins_with(batch, source, first):
        _feeder_of(whole).feed(batch)
        return
    if source.positions(first)[0] in source.fetched:
        return
    if len(indexes) == 1 and batch and batch[0] is indexes[0]:  # a wrapper asks for one at a time
        indexes = batch
    if (
        all(isinstance(index, OrderedIndex) for index in indexes)
        and _loaders_dataset(indexes[0]) is None
        and _feeder_of(dataset).begins_with(indexes, source, first)
    ):
        _feeder_of(dataset).feed(indexes)
    elif len(indexes) > 1 or source.groups is not None:
        source.fetch(list(map(source.checked, indexes)), [])


def _loaders_dataset(index: OrderedIndex) -> Any:
    """The Subset or ConcatDataset that this index is for, if it is for one."""
    worker = get_worker_info()
    dataset = index.origin.dataset() if index.origin else worker and worker.dataset
    return dataset if isinstance(dataset, Subset | ConcatDataset) else None

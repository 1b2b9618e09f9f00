"""The sampler: which rank reads what, in which order, and where it goes on after a checkpoint."""

import math
import threading
import traceback
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from numbers import Integral
from typing import Any, NamedTuple

import torch.utils.data

from stager.adapters.torch.order import Deal, Epoch, Mix
from stager.adapters.torch.prefetch import OrderedIndex, Origin
from stager.adapters.torch.ranks import Ranks, too_early, world_size
from stager.adapters.torch.views import announce_order, view_of
from stager.errors import UsageError
from stager.formats import refuse_newer
from stager.options import COUNT, WHOLE

_STATE_VERSION = 1
# These classes split any sampler's batches among the ranks, so each rank gives the whole epoch.
_ACCELERATE = (
    "accelerate.data_loader.BatchSamplerShard.",
    "accelerate.data_loader.DataLoaderDispatcher.",
)
# Each names an epoch as it starts a pass, by its own count from 0.
_ACCELERATE_PASS = (
    "accelerate.data_loader.DataLoaderShard.__iter__",
    "accelerate.data_loader.DataLoaderDispatcher.__iter__",
)
_LIGHTNING = "lightning.pytorch.", "pytorch_lightning."

Deals = dict[str, tuple[Deal, ...]]  # for each dataset that some ranks hold, by its digest


class _Start(NamedTuple):
    """Where a pass over the sampler begins."""

    epoch: int
    deals: Deals
    draw: int = 0
    is_drawn_ahead: bool = False  # if so, `draw` is past what was trained on


# Lightning and Ray Train put a sampler of their own around any that is not of this class.
class Sampler(torch.utils.data.DistributedSampler[int]):
    """Deals a dataset to the ranks that hold it, and tells the prefetchers the order.

    It takes a stager Dataset, or a Subset or ConcatDataset of them. Ranks with the same files split
    them, so it fits a shard on each node and a whole copy on each alike. All ranks get the same
    number of samples: the smaller shares repeat a few or, with `drop_last`, the larger leave a few
    out. `num_samples` sets that number instead.

    In a process group every rank must make its sampler at the same point, for they compare their
    datasets. With `rank` and `num_replicas`, which count only the ranks that hold these files,
    nothing is exchanged.

    With `shuffle_buffer`, runs of neighbouring files are shuffled, and then the samples within each
    buffer of so many. Use it for a packed dataset that is larger than the disk.

    `weights` gives each part of a ConcatDataset its share of an epoch, whatever its size.
    """

    def __init__(
        self,
        dataset: torch.utils.data.Dataset[Any],
        *,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
        num_samples: int | None = None,
        rank: int | None = None,
        num_replicas: int | None = None,
        shuffle_buffer: int | None = None,
        weights: Iterable[float] | None = None,
    ) -> None:
        if not hasattr(dataset, "__len__") or not (view := view_of(dataset)).sources:
            raise UsageError(
                "Sampler takes a stager Dataset, or a Subset or ConcatDataset of them, not this "
                f"{type(dataset).__name__}. If that wraps one, give the one inside."
            )
        if num_samples is not None:
            num_samples = COUNT.parse(num_samples, "num_samples")
        if shuffle_buffer is not None:
            shuffle_buffer = COUNT.parse(shuffle_buffer, "shuffle_buffer")
            if not shuffle:
                raise UsageError("`shuffle_buffer` is a way to shuffle. Leave out shuffle=False.")
        self._view = view
        self._buffer = shuffle_buffer
        self._weights = None if weights is None else _checked_weights(weights, dataset)
        self.seed, self.shuffle = seed, shuffle
        self._job = job = Ranks.of(view, rank, num_replicas, self._order())
        super().__init__(dataset, job.counts[job.mine], job.rank, shuffle, seed, drop_last)
        self._is_alone = rank is None and world_size() == 1
        # With `rank` given by hand nothing is exchanged, so the other nodes' shards are unknown.
        self._knows_one_shard = rank is not None and any(source.shard for source in view.sources)
        self._name = "shard" if self._knows_one_shard else job.mine.digest
        self._ranks = {self._name if h == job.mine else h.digest: n for h, n in job.counts.items()}

        items = {name: held.items for name, held in zip(self._ranks, job.counts, strict=True)}
        self.num_samples = draws = num_samples or self._draws_for(items)
        self.total_size = draws * self.num_replicas
        read_here = draws * (len(job.on_this_host) if rank is None else 1)
        stored = sum(source.length for source in set(view.sources))
        self._reads_most = 2 * min(read_here, view.length) >= stored
        self._whole: Deals = {}
        for name, ranks in self._ranks.items():
            left = ranks * draws if num_samples else min(ranks * draws, items[name])
            self._whole[name] = (Deal(ranks, 0, draws, left),)

        self._resume: _Start | None = None  # for the next pass
        self._named_epoch: int | None = None  # by `set_epoch`, since a pass last began
        self._next_epoch: int | None = None  # for the pass after a resumed one, if none is named
        self._counts_epochs = False  # whether the job calls `set_epoch` at all
        self._passes, self._was_skipping = 0, False  # under Accelerate
        self._announcing: threading.Thread | None = None
        self._begin(_Start(0, self._whole))

    def _draws_for(self, samples: dict[str, int]) -> int:
        if self.drop_last:
            return min(samples[name] // ranks for name, ranks in self._ranks.items())
        return max(-(-samples[name] // ranks) for name, ranks in self._ranks.items())

    def _begin(self, start: _Start) -> None:
        self.epoch, self._start, self._given = start.epoch, start, start.draw
        self._origin: Origin | None = None

    @property
    def _deal(self) -> Deal:
        return self._start.deals[self._name][-1]

    def set_epoch(self, epoch: int) -> None:
        """Call it before each epoch. Otherwise the order stays the same."""
        if _is_called_by(*_ACCELERATE_PASS):
            return self._count_on(epoch)
        self._name_epoch(epoch)

    def _count_on(self, passes: int) -> None:
        """Accelerate's count starts at 0 in a resumed job too, and misses the rest of an epoch."""
        was_rest = (self._start.draw or self._was_skipping) and self._given == self._deal.end
        has_ended = passes != self._passes or was_rest
        self._passes, self._next_epoch, self._counts_epochs = passes, None, True
        if has_ended and self._named_epoch is None and (was_rest or not self._resume):
            self._move_to(self.epoch + 1)

    def _name_epoch(self, epoch: int) -> None:
        self._named_epoch, self._next_epoch, self._counts_epochs = epoch, None, True
        self._move_to(epoch)
        if self._deal.end > self.num_samples and _is_called_by(*_LIGHTNING):
            raise UsageError(
                "Lightning counts the steps of the saved epoch against the shorter epoch of these "
                "ranks, so it would stop early and lose samples. Resume on as many ranks as before "
                "or fewer, or from the end of an epoch."
            )

    def _move_to(self, epoch: int) -> None:
        if epoch != self.epoch:
            self._resume = None
            self._begin(_Start(epoch, self._whole))

    def state_dict(self, samples_seen: int | None = None) -> dict[str, Any]:
        """Where this epoch stands, for a checkpoint. One rank's state serves all.

        A DataLoader with workers draws indexes ahead of the training loop. So give `samples_seen`,
        the number that this rank has trained on since the epoch began. After a resume, count on
        from the state's own `samples_seen`.
        """
        deal, end = self._deal, self._deal.end
        seen = self._given if samples_seen is None else WHOLE.parse(samples_seen, "`samples_seen`")
        if seen < deal.start:
            raise UsageError(
                f"`samples_seen` takes a whole number, {deal.start} or more, not {seen!r}. It "
                "counts from the start of the epoch, also after a resume."
            )
        is_ahead = self._start.is_drawn_ahead or bool(self._origin and self._origin.is_drawn_ahead)
        return self._order() | {
            "version": _STATE_VERSION,
            "epoch": self._start.epoch,
            "samples_seen": min(seen, end),
            "drawn_ahead": is_ahead and samples_seen is None and seen < end,
            "deals": {name: list(map(list, deals)) for name, deals in self._start.deals.items()},
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """The next pass gives the rest of that epoch, unless `set_epoch` names another first."""
        if not isinstance(state, Mapping) or not state.keys() >= {"epoch", "samples_seen"}:
            raise UsageError("load_state_dict takes what a stager Sampler's state_dict gave.")
        refuse_newer("The sampler's state", state.get("version", 0), _STATE_VERSION)
        order, deals = self._order(), self._whole
        if "deals" not in state:  # an older state, which resumes only on the same number of ranks
            order |= {"num_replicas": self.num_replicas, "num_samples": self.num_samples}
        for name, value in order.items():
            if state.get(name) != value:
                raise UsageError(
                    f"The state has {name}={state.get(name)!r} and this sampler {value!r}, so "
                    "their orders differ. Make the sampler as before, or start the epoch again."
                )
        if "deals" in state:
            saved = {name: tuple(map(Deal._make, each)) for name, each in state["deals"].items()}
            deals = self._dealt_again(saved, state["samples_seen"])
        is_ahead = state.get("drawn_ahead", False)
        self._resume = _Start(state["epoch"], deals, state["samples_seen"], is_ahead)
        self._next_epoch = None
        self._begin(self._resume)

    def _order(self) -> dict[str, Any]:
        return {
            "seed": int(self.seed) if isinstance(self.seed, Integral) else self.seed,  # not NumPy's
            "shuffle": self.shuffle,
            "shuffle_buffer": self._buffer,
            "weights": self._weights,
        }

    def _dealt_again(self, saved: Deals, seen: int) -> Deals:
        """What is left of the epoch after `seen` draws, for the ranks that there are now."""
        ranks = {name: deals[-1].ranks for name, deals in saved.items()}
        if ranks == self._ranks and not self._knows_one_shard:
            return saved
        contiguous = self._buffer is not None
        left = {name: deals[-1].left_at(seen, contiguous) for name, deals in saved.items()}
        is_like_mine = ranks == self._ranks and saved[self._name][-1].draws == self.num_samples
        if not seen or is_like_mine:  # the state may have been saved on another shard
            return self._whole
        if not any(left.values()):  # between two epochs, anything may change
            return {
                name: (*deals, Deal(self._ranks[name], seen, 0, 0))
                for name, deals in self._whole.items()
            }
        if ranks.keys() != self._ranks.keys() or self._knows_one_shard:
            raise UsageError(
                "The state is from the middle of an epoch over other files or other shards, so "
                "samples would be lost or repeated. Resume with the same dataset and the same "
                "shards, or start the epoch again. Ranks that each hold the whole dataset can "
                "resume in any number."
            )
        draws = self._draws_for(left)
        return {
            name: (*saved[name], Deal(count, seen, draws, min(left[name], count * draws)))
            for name, count in self._ranks.items()
        }

    def __len__(self) -> int:
        return self._epoch_of(self._whole).end

    def __iter__(self) -> Iterator[int]:
        if self._is_alone and world_size() > 1:
            raise too_early()
        if self._next_epoch is not None:
            self._move_to(self._next_epoch)
        self._begin(self._resume or _Start(self.epoch, self._whole))
        return _Pass(self)

    def _epoch_of(self, deals: Deals) -> Epoch:
        rank: int | None = self.rank
        if _is_called_by(*_ACCELERATE):
            if len(self._ranks) > 1 or (self._knows_one_shard and world_size() > 1):
                raise UsageError(
                    "Accelerate splits a prepared loader's batches among all ranks, but here each "
                    "node holds only its shard, so samples would be lost. Leave this loader out "
                    "of accelerator.prepare(): the sampler has split the data already."
                )
            rank = None
        # A file name in the key gives each shard its own shuffle. Otherwise, with a sorted list,
        # all nodes would read similar files at the same step.
        name = "".join(self._job.mine.some_names[:1])
        key = f"{self.seed} {self.epoch} {name}" if self.shuffle else None
        mine, mix = deals[self._name], None
        if self._weights is not None:
            parts = 0, *vars(self.dataset)["cumulative_sizes"]
            mix = Mix.of(
                self._weights, parts, mine[0].left, key and f"{self.seed} {name}", self.epoch
            )
        return Epoch(self._view.length, key, rank, mine, self._buffer, mix, self._reads_most)

    def _indexes(self, start: _Start | None) -> Iterator[int]:
        """Nothing changes until the first index is drawn, as a DataLoader drops some iterators."""
        start = start or self._resume
        if start is None or start.epoch != self.epoch:
            start = _Start(self.epoch, self._whole)
        if start.is_drawn_ahead:
            raise UsageError(
                "The state was saved without `samples_seen`, while the loader had drawn indexes "
                "ahead, so samples would be lost. Set the state's 'samples_seen' to what one rank "
                "trained on in that epoch, and its 'drawn_ahead' to False."
            )
        self._was_skipping = _is_called_by("accelerate.data_loader.SkipBatchSampler.")
        if start.draw and self._was_skipping:
            raise UsageError(
                "The sampler's state skips what was trained on, so skip_first_batches would lose "
                "samples. Use only one of them."
            )
        self._resume = self._named_epoch = None
        self._begin(start)
        epoch = self._epoch_of(start.deals)
        origin = Origin(self.dataset, epoch.rank is None)  # Accelerate keeps a batch in hand
        readers, stored_at = epoch.readers, self._view.stored_at
        draws = range(start.draw * readers, epoch.end)
        self._send_order_to_mounts(epoch, draws)
        for number in draws:
            # If `set_epoch` is called during a pass, the state still describes this pass.
            self._start, self._origin, self._given = start, origin, number // readers + 1
            yield OrderedIndex(epoch.position(number, stored_at), epoch, number, origin)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_announcing": None, "_origin": None}

    def _send_order_to_mounts(self, epoch: Epoch, draws: range) -> None:
        """A mount follows one order, so a node's first rank sends that of all its ranks."""
        view, neighbours, earlier = self._view, self._job.on_this_host, self._announcing
        mounted = {each: each.folder for each in view.sources if each.folder and each.folder.mount}
        if not mounted or self.rank != neighbours[0]:
            return
        epochs = [epoch] if epoch.rank is None else [replace(epoch, rank=at) for at in neighbours]

        def announce() -> None:
            if earlier is not None:
                earlier.join()
            indexes = (each.position(draw, view.stored_at) for draw in draws for each in epochs)
            announce_order(
                (mounted[source], source.files.index.path(position))
                for source, item in map(view.locate, indexes)
                if source is not None and source in mounted
                for position in source.files_of(item)
            )

        # Millions of names take a while, and training need not wait for them.
        self._announcing = threading.Thread(target=announce, name="stager", daemon=True)
        self._announcing.start()


class _Pass(Iterator[int]):
    """torchdata's StatefulDataLoader saves and loads this too, just after the sampler."""

    def __init__(self, sampler: Sampler) -> None:
        self._sampler = sampler
        self._indexes = sampler._indexes(None)

    def __next__(self) -> int:
        return next(self._indexes)

    def state_dict(self) -> dict[str, Any]:
        return {"counts_epochs": self._sampler._counts_epochs}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """The loader calls this only as its loop begins, so an earlier `set_epoch` wins.

        The state applies to this pass alone. If the saved pass had ended, the loader starts anew.
        """
        sampler = self._sampler
        if sampler._named_epoch is not None:
            sampler._name_epoch(sampler._named_epoch)
        elif state["counts_epochs"]:
            # Lightning starts a resumed loader before it names the epoch.
            sampler._counts_epochs, sampler._next_epoch = True, sampler.epoch + 1
            if sampler._given == sampler._deal.end:
                sampler._move_to(sampler._next_epoch)
        resume, sampler._resume = sampler._resume, None
        # The loader keeps, with each batch, the state from when it drew that batch.
        self._indexes = sampler._indexes(resume and resume._replace(is_drawn_ahead=False))


def _is_called_by(*prefixes: str) -> bool:
    """Frameworks change what a sampler's indexes mean, and only the call stack tells of them."""
    return any(
        f"{frame.f_globals.get('__name__')}.{frame.f_code.co_qualname}".startswith(prefixes)
        for frame, _ in traceback.walk_stack(None)
    )


def _checked_weights(weights: Iterable[float], dataset: object) -> list[float]:
    if not isinstance(dataset, torch.utils.data.ConcatDataset):
        raise UsageError("`weights` mixes the parts of a ConcatDataset. Give the sampler one.")
    try:
        numbers = [] if isinstance(weights, str | Mapping) else list(map(float, weights))
    except (TypeError, ValueError):
        numbers = []
    parts: list[Any] = dataset.datasets
    if len(numbers) != len(parts) or min(numbers) < 0 or not 0 < sum(numbers) < math.inf:
        raise UsageError(
            f"`weights` takes {len(parts)} numbers, one for each part of the ConcatDataset. None "
            "may be below zero, and one must be above."
        )
    if any(weight and not len(part) for weight, part in zip(numbers, parts, strict=True)):
        raise UsageError("A part of the ConcatDataset is empty. Give it the weight 0.")
    return numbers

"""An epoch's order. It is a formula, so it takes no memory."""

import hashlib
import struct
from bisect import bisect_right
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import NamedTuple

_WORD = (1 << 64) - 1
_LONGEST_RUN = 256  # files, which one request brings
_RUNS_IN_BUFFER = 16  # at least, so that a batch mixes many parts of the dataset
_FEWEST_RUNS = 16
_GOLDEN = 0.6180339887  # the fractions of its multiples spread evenly

StoredAt = Callable[[int], int]  # the position at each place in the order of storage


class Deal(NamedTuple):
    """How the `left` samples of an epoch are split among `ranks`.

    A draw is one sample of one rank. Each rank makes `draws` of them, numbered from `start`.
    The draws beyond those samples are padding, so that all ranks take as many steps.
    """

    ranks: int
    start: int
    draws: int
    left: int

    @property
    def end(self) -> int:
        return self.start + self.draws

    def left_at(self, draw: int, contiguous: bool) -> int:
        """Ranks take samples in turn or, if `contiguous`, each takes one stretch of them."""
        taken = draw - self.start
        if not contiguous:
            return max(0, self.left - taken * self.ranks)
        whole, rest = divmod(min(self.left, self.ranks * self.draws), self.draws or 1)
        return whole * (self.draws - taken) + max(0, rest - taken)

    def number_of_left(self, number: int, draw: int, contiguous: bool) -> int:
        """Which of this deal's samples is that `number` among those left at `draw`."""
        taken = draw - self.start
        if not contiguous:
            return taken * self.ranks + number
        rank, inside = divmod(number, self.draws - taken)
        return rank * self.draws + taken + inside


class Mix(NamedTuple):
    """Each part of a ConcatDataset fills a set number of an epoch's places."""

    part_starts: tuple[int, ...]  # both end with their total
    place_starts: tuple[int, ...]
    key: str | None  # the same in every epoch
    earlier: tuple[int, ...]  # the place starts of all earlier epochs, added up

    @classmethod
    def of(
        cls, weights: list[float], parts: tuple[int, ...], places: int, key: str | None, epoch: int
    ) -> "Mix":
        sums = list(accumulate(weights, initial=0.0))
        exact = [places * (part / sums[-1]) for part in sums]
        starts = tuple(map(round, exact))
        if all(a < b for (a, b), weight in zip(pairwise(starts), weights, strict=True) if weight):
            return cls(parts, starts, key, tuple(epoch * start for start in starts))
        # A part would never be drawn, so each epoch rounds at another point.
        *before, starts = (
            tuple(int(start + number * _GOLDEN % 1) for start in exact)
            for number in range(max(0, epoch) + 1)
        )
        return cls(parts, starts, key, tuple(sum(b[i] for b in before) for i in range(len(exact))))

    def item(self, place: int, run_length: int) -> int:
        """Each epoch goes on through a part from where the last one stopped."""
        part = bisect_right(self.place_starts, place) - 1
        size = self.part_starts[part + 1] - self.part_starts[part]
        drawn = (
            self.earlier[part + 1] - self.earlier[part] + place - self.place_starts[part]
        ) % size
        if self.key is not None:
            drawn = _shuffled_runs(drawn, size, run_length, f"{self.key} {part}")
        return self.part_starts[part] + drawn


@dataclass(frozen=True)
class Epoch:
    """One rank's draws from a dataset of `items` or, with no `rank`, those of all ranks in turn."""

    items: int
    key: str | None  # of the shuffle
    rank: int | None
    deals: tuple[Deal, ...]  # one, and one more for each resume on another number of ranks
    buffer: int | None = None  # with one, the shuffle is by runs
    mix: Mix | None = None
    reads_most: bool = False  # this host's ranks read most of the files, so whole packs pay

    @property
    def readers(self) -> int:
        """How many ranks pick their batches from these draws."""
        return self.deals[-1].ranks if self.rank is None else 1

    @property
    def end(self) -> int:
        ranks, start, draws, left = self.deals[-1]
        if self.rank is None and self.buffer is None:  # whoever deals them adds the padding
            return start * ranks + min(left, draws * ranks)
        return (start + draws) * self.readers

    @property
    def _places(self) -> int:
        return self.mix.place_starts[-1] if self.mix else self.items

    def position(self, draw: int, stored_at: StoredAt = int) -> int:
        """Past the end of the items, the order starts again."""
        number = self._number(draw)
        if self.key is not None and self.buffer is not None:
            number = self._shuffled_in_buffer(number, self.buffer)
            return stored_at(self._stored_place(number, self.key, self.buffer))
        place = number % self._places
        if self.key is not None:
            place = _shuffled(place, self._places, self.key)
        elif self.mix and number >= self._places:  # the order's start is all of the first part
            place = int(number * _GOLDEN % 1 * self._places)
        return self.mix.item(place, 1) if self.mix else place

    def _number(self, draw: int) -> int:
        """Which of the first deal's samples this draw takes."""
        deal, rank, contiguous = self.deals[-1], self.rank, self.buffer is not None
        if rank is None:
            draw, rank = divmod(draw, deal.ranks)
        draw -= deal.start
        number = rank * deal.draws + draw if contiguous else draw * deal.ranks + rank
        if len(self.deals) > 1:
            if number >= deal.left:
                return number - deal.left
            for later, earlier in pairwise(reversed(self.deals)):
                number = earlier.number_of_left(number, later.start, contiguous)
        return number

    def _shuffled_in_buffer(self, number: int, buffer: int) -> int:
        """Padding stays at the end, so that a resume can tell it from the rest."""
        _, _, draws, left = self.deals[0]
        if number >= left:
            return number
        rank, draw = divmod(number, draws)
        inside = draw % buffer
        start, first = draw - inside, number - inside
        held = min(buffer, draws - start, left - first)
        return first + _shuffled(inside, held, f"{self.key} {rank} {start}")

    def _stored_place(self, number: int, key: str, buffer: int) -> int:
        places, length = self._places, self._run_length(buffer)
        shift = _round_keys(key)[0]  # so that runs start elsewhere each epoch
        place = (_shuffled_runs(number % places, places, length, key) + shift) % places
        return self.mix.item(place, length) if self.mix else place

    def _run_length(self, buffer: int) -> int:
        return max(1, min(_LONGEST_RUN, buffer // _RUNS_IN_BUFFER, self._places // _FEWEST_RUNS))

    def runs_of_worker(self, start: int, worker: int, workers: int) -> Iterator[int]:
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

"""The one meaning of --include, --exclude, --sample, --take, --shard and --everywhere."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, fields
from hashlib import blake2b
from itertools import accumulate, islice

from stager.errors import UsageError
from stager.progress import log
from stager.selection.entry import Entry, mark_problems, name_bytes
from stager.selection.globs import literal_prefixes, matcher
from stager.selection.runs import RunDeal
from stager.selection.scratch import Spool
from stager.selection.shards import Deal, Dealt, NameDeal, RoundDeal, Shard, StemDeal, stem

EVERY_NODE = -1
_LATER_FIELDS = ("everywhere", "stable_shards")
_WATCHED_EXTENSIONS, _WATCHED_NAMES = 16, 500
_BATCH = 2000
_KEY_BYTES = 16
_BUCKET_BITS = 16
_SHIFT = 8 * _KEY_BYTES - _BUCKET_BITS


@dataclass(frozen=True)
class Selection:
    """Which of a source's files are wanted."""

    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    take: int | None = None
    sample: int | None = None
    seed: int = 0
    shard: Shard | None = None
    group_by_stem: bool = False
    everywhere: tuple[str, ...] = ()
    stable_shards: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "include", checked_globs("--include", self.include))
        object.__setattr__(self, "exclude", checked_globs("--exclude", self.exclude))
        object.__setattr__(self, "everywhere", checked_globs("--everywhere", self.everywhere))
        for flag, count in (("--take", self.take), ("--sample", self.sample)):
            if count is not None and (type(count) is not int or count < 1):
                raise UsageError(f"{flag} takes a whole number, 1 or more, not {count!r}")
        if type(self.seed) is not int:
            raise UsageError(f"--seed takes a whole number, not {self.seed!r}")
        switches = {"--group-by-stem": self.group_by_stem, "--stable-shards": self.stable_shards}
        for flag, switch in switches.items():
            if type(switch) is not bool:
                raise UsageError(f"{flag} is true or false, not {switch!r}")
        if self.shard is not None:
            if not isinstance(self.shard, Shard):
                raise UsageError(f"--shard takes K/N, such as 0/4, not {self.shard!r}")
            self.shard.check()

    def __repr__(self) -> str:
        """Stored fingerprints are made of this text, so newer fields show only if they are set."""
        values = ((item.name, getattr(self, item.name)) for item in fields(self))
        shown = (f"{key}={value!r}" for key, value in values if value or key not in _LATER_FIELDS)
        return f"Selection({', '.join(shown)})"

    @property
    def nodes(self) -> int:
        return self.shard.count if self.shard else 1

    def prefixes(self) -> list[str]:
        """Sorted prefixes, none inside another, under which every included name lies."""
        prefixes: list[str] = []
        for prefix in sorted(each for glob in self.include for each in literal_prefixes(glob)):
            if not prefixes or not prefix.startswith(prefixes[-1]):
                prefixes.append(prefix)
        return prefixes or [""]


def checked_globs(flag: str, given: object) -> tuple[str, ...]:
    globs = tuple(given) if isinstance(given, list | tuple) else (given,)
    if not all(isinstance(glob, str) for glob in globs):
        raise UsageError(f"{flag} takes globs as text, such as '*.jpg', not {given!r}")
    try:
        matcher(globs)
    except UsageError as error:
        raise UsageError(f"{flag}: {error}") from None
    return globs


class Selector:
    """Applies a selection in one pass: include and exclude, sample, take, shard.

    Feed it batches until they end or `done` is set, drain `finish`, then `close`. The result does
    not depend on where batches end. Entries with unsafe names come out with `problem` set.

    No name may repeat. `deal` is for the selection's shard, if it has one.
    """

    def __init__(self, selection: Selection, deal: Deal | None = None) -> None:
        self.done = False
        self.matched = False  # some name has passed the globs, whichever shard it went to
        self._resources = ExitStack()
        self._included = matcher(selection.include) if selection.include else None
        self._excluded = matcher(selection.exclude) if selection.exclude else None
        self._sampler = None
        if selection.sample is not None:
            key = stem if selection.group_by_stem else str
            self._sampler = HashSampler(selection.sample, selection.seed, key, self._spool())
        self._left, self._first_groups = selection.take, None
        if selection.take is not None and selection.group_by_stem:
            self._left, self._first_groups = None, FirstGroups(selection.take, self._spool())
        self._deal = deal and self._resources.enter_context(closing(deal))
        self._node = selection.shard.index if selection.shard else 0
        is_random = bool(deal or selection.sample)
        may_split = (is_random or selection.take) and not selection.group_by_stem
        self._pairs = SplitPairCheck(is_random) if may_split else None

    def feed(self, batch: list[Entry]) -> list[Entry]:
        """Return the entries that are now known to be selected."""
        if included := self._included:
            batch = [entry for entry in batch if included(entry.path)]
        if excluded := self._excluded:
            batch = [entry for entry in batch if not excluded(entry.path)]
        self.matched = self.matched or bool(batch)
        if self._pairs:
            self._pairs.offer(batch)
        if self._sampler:
            self._sampler.feed(batch)
            return []
        return self._take(batch)

    def finish(self) -> Iterator[list[Entry]]:
        """Yield whatever was held back. Call it once, even when `done` is set."""
        if self._sampler:
            yield from filter(None, map(self._take, self._sampler.finish()))
        if self._first_groups:
            yield from filter(None, map(self._share, self._first_groups.finish()))
        if self._deal:
            yield from filter(None, map(self._own, self._deal.finish()))
        if self._pairs:
            self._pairs.warn_if_split()

    def close(self) -> None:
        """Release temporary files."""
        self._resources.close()

    def _take(self, batch: list[Entry]) -> list[Entry]:
        if self._first_groups:
            self._first_groups.feed(batch)
            return []
        if self._left is not None:
            batch = batch[: self._left]
            self._left -= len(batch)
            self.done = self._left == 0
        return self._share(batch)

    def _share(self, batch: list[Entry]) -> list[Entry]:
        return self._own(self._deal.feed(batch)) if self._deal else self._keep(batch)

    def _own(self, dealt: Dealt) -> list[Entry]:
        mine = self._node, EVERY_NODE
        return self._keep([entry for entry, node in zip(*dealt, strict=True) if node in mine])

    def _keep(self, batch: list[Entry]) -> list[Entry]:
        if self._pairs:
            self._pairs.keep(batch)
        return mark_problems(batch)

    def _spool(self) -> Spool:
        return self._resources.enter_context(closing(Spool()))


class Dealer(Deal):
    """Chooses the deal that a selection gets, and leaves the files of --everywhere out of it.

    `sized` promises that every entry has a size. `packed` says that they come from a manifest
    with packs. Once `may_change` is true, the entries come from a listing, which other nodes may
    see otherwise: all that has not been dealt yet then goes by name.
    """

    def __init__(
        self,
        selection: Selection,
        nodes: int,
        *,
        sized: bool = False,
        packed: bool = False,
        may_change: Callable[[], bool] = lambda: False,
    ) -> None:
        self._is_by_name: Callable[[], bool] = (
            (lambda: True) if selection.stable_shards else may_change
        )
        self._by_name = NameDeal(nodes, selection.group_by_stem)
        self._in_turn: Deal
        if packed:
            self._in_turn = RunDeal(nodes, selection.group_by_stem)
        else:
            self._in_turn = (StemDeal if selection.group_by_stem else RoundDeal)(nodes, sized=sized)
        self._is_everywhere = matcher(selection.everywhere) if selection.everywhere else None
        self._unmatched = {glob: matcher([glob]) for glob in selection.everywhere}
        self._everywhere = Spool()

    def feed(self, batch: list[Entry]) -> Dealt:
        if is_everywhere := self._is_everywhere:
            common = [entry for entry in batch if is_everywhere(entry.path)]
            self._everywhere.add(common)
            for glob, matches in list(self._unmatched.items()):
                if any(matches(entry.path) for entry in common):
                    del self._unmatched[glob]
            if common:
                batch = [entry for entry in batch if not is_everywhere(entry.path)]
        return (self._by_name if self._is_by_name() else self._in_turn).feed(batch)

    def finish(self) -> Iterator[Dealt]:
        for entries, nodes in self._in_turn.finish():
            yield self._by_name.feed(entries) if self._is_by_name() else (entries, nodes)
        for glob in self._unmatched:
            log.warning(
                "--everywhere %r matches no selected file. It adds nothing to the selection, so "
                "check that the list, --include, --sample and --take keep the file.",
                glob,
            )
        for entries in self._everywhere.batches():
            yield entries, [EVERY_NODE] * len(entries)

    def close(self) -> None:
        self._in_turn.close()
        self._everywhere.close()


class SplitPairCheck:
    """Notices when a selection keeps `a.jpg` and not `a.txt`, from each extension's first names."""

    def __init__(self, is_random: bool) -> None:
        self._is_random = is_random
        self._watched: Counter[str] = Counter()  # by extension
        self._is_kept: dict[str, bool] = {}
        self._offered = self._kept = 0

    def offer(self, batch: list[Entry]) -> None:
        self._offered += len(batch)
        extensions = [entry.path.rpartition(".")[2] for entry in batch]
        wanted = {one for one in set(extensions) if self._watched[one] < _WATCHED_NAMES}
        if wanted and len(self._is_kept) < _WATCHED_EXTENSIONS * _WATCHED_NAMES:
            for entry, extension in zip(batch, extensions, strict=True):
                if self._watched[extension] < _WATCHED_NAMES:
                    self._watched[extension] += 1
                    self._is_kept[entry.path] = False

    def keep(self, batch: list[Entry]) -> None:
        self._kept += len(batch)
        self._is_kept.update((entry.path, True) for entry in batch if entry.path in self._is_kept)

    def warn_if_split(self) -> None:
        groups: defaultdict[str, dict[str, str]] = defaultdict(dict)
        for path in self._is_kept:
            groups[stem(path)].setdefault(path.rpartition("/")[2], path)
        pairs = [list(group.values()) for group in groups.values() if len(group) > 1]
        split = [pair for pair in pairs if len({self._is_kept[path] for path in pair}) > 1]
        # A small sample of many pairs splits some, though it may miss all that are watched.
        is_sure = self._is_random and self._offered > max(self._kept, len(self._is_kept))
        if examples := split or (is_sure and pairs[_WATCHED_NAMES // 2 :]):
            log.warning(
                "This selection splits files that share a stem, like %r and %r. "
                "Add --group-by-stem to keep them together.",
                *examples[0][:2],
            )


class FirstGroups:
    """Keeps the first groups that hold `size` files. Their last file may be the last of all."""

    def __init__(self, size: int, spool: Spool) -> None:
        self._size = size
        self._spool = spool
        self._ranks: dict[str, int] = {}
        self._files: Counter[int] = Counter()  # by rank, and in that order
        self._count = 0

    def feed(self, batch: list[Entry]) -> None:
        kept, ranks = [], []
        for entry in batch:
            name = stem(entry.path)
            if self._count < self._size or name in self._ranks:
                kept.append(entry)
                ranks.append(self._ranks.setdefault(name, len(self._ranks)))
                self._count += 1
        self._files.update(ranks)
        self._spool.add(kept, ranks)

    def finish(self) -> Iterator[list[Entry]]:
        last = sum(total < self._size for total in accumulate(self._files.values()))
        return _numbered_below(self._spool, last + 1)


class HashSampler:
    """Keeps the `size` names whose `key` has the lowest hash, and any that share the last key.

    It counts hashes by their first bits in place of keeping them, so a sample of millions takes
    no more memory than a sample of ten.
    """

    def __init__(self, size: int, seed: int, key: Callable[[str], str], spool: Spool) -> None:
        self._size = size
        self._key = key
        self._seeded = blake2b(f"{seed}:".encode(), digest_size=_KEY_BYTES)
        self._spool = spool
        self._counts = [0] * (1 << _BUCKET_BITS)
        self._last_bucket = len(self._counts) - 1  # no later one can be in the sample
        self._candidates = 0

    def feed(self, batch: list[Entry]) -> None:
        kept, keys = [], []
        for entry in batch:
            hasher = self._seeded.copy()
            hasher.update(name_bytes(self._key(entry.path)))
            key = int.from_bytes(hasher.digest())
            if key >> _SHIFT <= self._last_bucket:
                kept.append(entry)
                keys.append(key)
                self._counts[key >> _SHIFT] += 1
                self._candidates += 1
                while self._candidates - self._counts[self._last_bucket] >= self._size:
                    self._candidates -= self._counts[self._last_bucket]
                    self._last_bucket -= 1
        self._spool.add(kept, keys)

    def finish(self) -> Iterator[list[Entry]]:
        """Yield the sample in the order it came."""
        limit = (self._last_bucket + 1) << _SHIFT
        if (excess := self._candidates - self._size) > 0:
            keys = (key for _, some in self._spool.numbered() for key in some)
            last_keys = sorted(key for key in keys if key >> _SHIFT == self._last_bucket)
            limit = last_keys[-excess - 1] + 1
        return _numbered_below(self._spool, limit)


def _numbered_below(spool: Spool, limit: int) -> Iterator[list[Entry]]:
    """In full batches, since only a few entries of each batch that came in may be left."""
    pairs = (pair for batch in spool.numbered() for pair in zip(*batch, strict=True))
    entries = (entry for entry, number in pairs if number < limit)
    return iter(lambda: list(islice(entries, _BATCH)), [])

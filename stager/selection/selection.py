"""The one meaning of --include, --exclude, --sample, --take, --shard and --everywhere."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields
from hashlib import blake2b
from itertools import compress, filterfalse, islice

from stager.errors import UsageError
from stager.progress import log
from stager.selection.entry import (
    DANGLING,
    NO_MATCH,
    Entry,
    has_extension,
    mark_problems,
    name_bytes,
)
from stager.selection.globs import Unmatched, literal_prefixes, matcher, may_hide
from stager.selection.scratch import ScratchTable, Spool
from stager.selection.shards import EVERY_NODE, Deal, Dealt, Shard, stem

_LATER_FIELDS = ("everywhere", "stable_shards")
_GLANCE_STEP = 61  # a prime, so that it meets each file of a repeating group
_WATCHED_EXTENSIONS, _WATCHED_NAMES = 16, 500
_BATCH = 2000


@dataclass(frozen=True)
class Selection:
    """Which of a source's files are wanted. `Options` has checked the globs and numbers."""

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
        switches = {"--group-by-stem": self.group_by_stem, "--stable-shards": self.stable_shards}
        for flag, switch in switches.items():
            if type(switch) is not bool:
                raise UsageError(f"{flag} is true or false, not {switch!r}")

    def __repr__(self) -> str:
        """Stored fingerprints are made of this text, so newer fields show only if they are set."""
        values = ((item.name, getattr(self, item.name)) for item in fields(self))
        shown = (f"{key}={value!r}" for key, value in values if value or key not in _LATER_FIELDS)
        return f"Selection({', '.join(shown)})"

    @property
    def nodes(self) -> int:
        return self.shard.count if self.shard else 1

    def glob_filter(self) -> Callable[[str], object]:
        """Return a function whose result is true for a name that is included and not excluded."""
        included, excluded = matcher(self.include or ("*",)), matcher(self.exclude)
        return lambda name: included(name) and not excluded(name)

    def leaves_out(self, name: str) -> bool:
        """Whether the globs want nothing of what cannot be looked into, be it file or folder."""
        include, bare = self.include or ("*",), name.removesuffix("/")
        if any(map(matcher(self.exclude), (bare, f"{bare}/"))):
            return True
        return not (matcher(include)(bare) or may_hide(include, name))

    def prefixes(self) -> list[str]:
        """Sorted prefixes, none inside another, under which every included name lies."""
        prefixes: list[str] = []
        for prefix in sorted(each for glob in self.include for each in literal_prefixes(glob)):
            if not prefixes or not prefix.startswith(prefixes[-1]):
                prefixes.append(prefix)
        return prefixes or [""]

    def deal(
        self,
        nodes: int,
        *,
        sized: bool = False,
        packed: bool = False,
        may_change: Callable[[], bool] = lambda: False,
    ) -> Deal:
        """`may_change` turns true once entries come from a listing, which differs between nodes."""
        return Deal(
            nodes,
            group_by_stem=self.group_by_stem,
            everywhere=self.everywhere,
            sized=sized,
            packed=packed,
            by_name=lambda: self.stable_shards or may_change(),
        )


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
        self._selection = selection
        self._included = matcher(selection.include) if selection.include else None
        self._excluded = matcher(selection.exclude) if selection.exclude else None
        self._unmatched = Unmatched(selection.include)
        self._sample = _Lowest(selection.sample, _hashes(selection)) if selection.sample else None
        self._left, self._first_groups = selection.take, None
        if selection.take and selection.group_by_stem:
            self._left, self._first_groups = None, _Lowest(selection.take, _ranks(selection.take))
        self._deal = deal
        self._node = selection.shard.index if selection.shard else 0
        is_random = bool(deal or selection.sample)
        may_split = (is_random or selection.take) and not selection.group_by_stem
        self._pairs = _SplitPairCheck(is_random) if may_split else None

    def feed(self, batch: list[Entry]) -> list[Entry]:
        """Return the entries that are now known to be selected."""
        dead = {e.path for e in batch if e.problem == DANGLING}
        wanted = self._dead_links(dead) if dead else dead
        if included := self._included:
            batch = [entry for entry in batch if included(entry.path) or entry.path in wanted]
            self._unmatched.see(entry.path for entry in batch)
        if excluded := self._excluded:
            unwanted = dead - wanted
            batch = [e for e in batch if not (excluded(e.path) or e.path in unwanted)]
        self.matched = self.matched or bool(batch)
        if self._pairs:
            self._pairs.offer(batch)
        if self._sample:
            self._sample.feed(batch)
            return []
        return self._take(batch)

    def feed_unmatched(self) -> list[Entry]:
        """Call it after all of a source. A range names each of its members, as a list would."""
        if self.done or not self.matched:
            return []
        unmatched = self._unmatched.names()
        members = [] if self._sample else [name for name in unmatched if unmatched[name]]
        if others := sorted(unmatched.keys() - members):
            log.warning("SOURCE has nothing for --include %s.", ", ".join(map(repr, others[:5])))
        return self.feed([Entry(name, problem=NO_MATCH) for name in members])

    def _dead_links(self, names: set[str]) -> set[str]:
        """Those to report. One that may be a folder must not fall to another node, or be passed."""
        wanted = set(filterfalse(self._selection.leaves_out, names))
        if (self._deal or self._sample) and (folders := list(filterfalse(has_extension, wanted))):
            raise UsageError(f"Cannot tell which files SOURCE has in {min(folders)!r}. {DANGLING}")
        return wanted

    def finish(self) -> Iterator[list[Entry]]:
        """Yield whatever was held back. Call it once, even when `done` is set."""
        if self._sample:
            yield from filter(None, map(self._take, self._sample.finish()))
        if self._first_groups:
            yield from filter(None, map(self._share, self._first_groups.finish()))
        if self._deal:
            yield from filter(None, map(self._own, self._deal.finish()))
        if self._pairs:
            self._pairs.warn_if_split()

    def close(self) -> None:
        """Release temporary files."""
        for part in (self._sample, self._first_groups, self._deal):
            if part:
                part.close()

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


class _SplitPairCheck:
    """Notices when a selection keeps `a.jpg` and not `a.txt`, from each extension's first names."""

    def __init__(self, is_random: bool) -> None:
        self._is_random = is_random
        self._watched: Counter[str] = Counter()  # by extension
        self._is_kept: dict[str, bool] = {}
        self._offered = self._kept = 0

    def offer(self, batch: list[Entry]) -> None:
        self._offered += len(batch)
        # A glance from the batch's end shows whether a new extension has begun in it.
        glanced = (entry.path.rpartition(".")[2] for entry in batch[::-_GLANCE_STEP])
        is_wanted = any(self._watched[extension] < _WATCHED_NAMES for extension in glanced)
        if is_wanted and len(self._is_kept) < _WATCHED_EXTENSIONS * _WATCHED_NAMES:
            for entry in batch:
                extension = entry.path.rpartition(".")[2]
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


class _Lowest:
    """Keeps the `size` entries whose paths have the lowest `key`, and any that tie with the last.

    The candidates wait on disk, so a sample of millions takes no more memory than one of ten.
    """

    def __init__(self, size: int, key: Callable[[str], bytes]) -> None:
        self._size, self._key = size, key
        self._entries, self._keys = Spool(), ScratchTable(1)
        self._highest = b"\xff" * 17  # no entry with a higher key can be among the lowest
        self._added = 0  # since that was last lowered

    def feed(self, batch: list[Entry]) -> None:
        keys = [self._key(entry.path) for entry in batch]
        is_candidate = [key <= self._highest for key in keys]
        keys = list(compress(keys, is_candidate))
        self._entries.add(list(compress(batch, is_candidate)), keys)
        self._added += self._keys.add(zip(keys))
        if self._added > 2 * self._size:
            self._lower()

    def _lower(self) -> None:
        clause = "WHERE c0 <= ? ORDER BY c0 LIMIT 1 OFFSET ?"
        for [[key]] in self._keys.select(clause, (self._highest, min(self._size, 1 << 62) - 1)):
            self._highest = key
        self._added = 0

    def finish(self) -> Iterator[list[Entry]]:
        """Yield them in the order they came, in full batches."""
        self._lower()
        pairs = (pair for batch in self._entries.numbered() for pair in zip(*batch, strict=True))
        entries = (entry for entry, key in pairs if key <= self._highest)
        return iter(lambda: list(islice(entries, _BATCH)), [])

    def close(self) -> None:
        self._entries.close()
        self._keys.close()


def _hashes(selection: Selection) -> Callable[[str], bytes]:
    """The keys of --sample."""
    seed, name = f"{selection.seed}:", stem if selection.group_by_stem else str
    return lambda path: blake2b(name_bytes(seed + name(path)), digest_size=16).digest()


def _ranks(most: int) -> Callable[[str], bytes]:
    """The keys of --take with --group-by-stem: the order in which the stems first came."""
    ranks: dict[str, int] = {}

    def rank(path: str) -> bytes:
        remember = ranks.setdefault if len(ranks) < most else ranks.get
        return remember(stem(path), len(ranks)).to_bytes(8)

    return rank

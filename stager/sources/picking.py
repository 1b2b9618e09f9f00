"""Picking a list's names out of a manifest, in bounded memory however long either is."""

import marshal
import weakref
from collections.abc import Iterable, Iterator
from contextlib import closing
from itertools import chain, groupby
from operator import itemgetter
from typing import Any

from stager.lists import Pattern
from stager.manifests import globs
from stager.manifests.entry import Entry, name_bytes
from stager.manifests.manifest_file import Manifest
from stager.manifests.scratch import Buckets, ScratchTable, Spool, from_cell, to_cell
from stager.manifests.selection import Selection
from stager.sources.failures import NO_MATCH, NOT_IN_MANIFEST

_NAME, _PATTERN = range(2)
Pairs = Iterator[tuple[Any, Any]]
_SLOTS = 1 << 22
_BUCKET_NAMES = 50_000  # as many as are held in memory at a time


class PickedNames:
    """The list's names, in its order, as the manifest pins them. Both methods block.

    It is a partitioned hash join: names and entries are sorted into buckets by their hashes, each
    bucket is matched in memory, and the matches are sorted into buckets by their place in the list.
    """

    def __init__(self, items: Iterable[list[Entry] | Pattern], manifest: Manifest) -> None:
        self._listed = Spool()
        self._in_patterns = ScratchTable(2)
        weakref.finalize(self, self._listed.close)
        weakref.finalize(self, self._in_patterns.close)
        count, patterns, folders = 0, [], []
        for item in items:
            if isinstance(item, Pattern):
                patterns.append(f"/{item.glob}")
                if item.must_be_empty:
                    folders.append(item)
                else:
                    self._listed.add(_PATTERN, Entry(item.glob, row=item.row))
            else:
                self._listed.extend(_NAME, item)
                count += len(item)
        buckets = count // _BUCKET_NAMES + 1
        self._matches = Buckets(buckets)
        weakref.finalize(self, self._matches.close)
        with closing(Buckets(buckets)) as names, closing(Buckets(buckets)) as entries:
            maybe_listed = self._sort_names(names)
            self._sort_entries(manifest, entries, maybe_listed, patterns)
            distinct = sum(self._match(names.read(n), entries.read(n)) for n in range(buckets))
        self.may_repeat = bool(patterns) or distinct < count
        for folder in folders:
            for entry in chain.from_iterable(self._expand(Entry(folder.glob))):
                if entry.problem != NO_MATCH:
                    raise folder.refusal(entry.path)

    def _sort_names(self, names: Buckets) -> bytearray:
        """Returns a filter by hash, which spares the buckets most of a large manifest."""
        maybe_listed, buckets, place = bytearray(_SLOTS), names.open, 0
        for kinds, (paths, *_) in self._listed.columns():
            for kind, path in zip(kinds, paths, strict=True):
                if kind == _NAME:
                    code = hash(path)
                    maybe_listed[code % _SLOTS] = True
                    buckets[code % len(buckets)] += path, place
                    place += 1
            names.spill()
        return maybe_listed

    def _sort_entries(
        self, manifest: Manifest, entries: Buckets, maybe_listed: bytearray, patterns: list[str]
    ) -> None:
        buckets, in_pattern = entries.open, globs.matcher(patterns)
        for batch in manifest.select(Selection()):
            for entry in batch:
                if maybe_listed[(code := hash(entry.path)) % _SLOTS]:
                    buckets[code % len(buckets)] += entry.path, to_cell(entry)
            entries.spill()
            if patterns:
                matching = (entry for entry in batch if in_pattern(entry.path))
                self._in_patterns.add((name_bytes(e.path), to_cell(e)) for e in matching)
        self._in_patterns.index()

    def _match(self, names: Iterator[Pairs], entries: Iterator[Pairs]) -> int:
        """Returns how many different names there are."""
        # Only a name's first place is matched, since the selection drops the others as repeats.
        places: dict[str, int] = {}
        for path, place in chain.from_iterable(names):
            places.setdefault(path, place)
        matches = self._matches.open
        for block in entries:
            for path, cell in block:
                if (found := places.get(path)) is not None:
                    matches[found // _BUCKET_NAMES] += found, cell
            self._matches.spill()
        return len(places)

    def batches(self) -> Iterator[list[Entry]]:
        pinned = self._pinned_by_place()
        for block in self._listed.replay():
            for kind, items in groupby(block, itemgetter(0)):
                if kind == _NAME:
                    yield [_picked(name, cell) for (_, name), cell in zip(items, pinned)]  # noqa: B905
                    continue
                for _, pattern in items:
                    yield from self._expand(pattern)

    def _pinned_by_place(self) -> Iterator[bytes | None]:
        for bucket in range(len(self._matches.open)):
            found = dict(chain.from_iterable(self._matches.read(bucket)))
            yield from map(found.get, range(bucket * _BUCKET_NAMES, (bucket + 1) * _BUCKET_NAMES))

    def _expand(self, pattern: Entry) -> Iterator[list[Entry]]:
        glob = f"/{pattern.path}"
        matches, found = globs.matcher([glob]), False
        for rows in self._in_patterns.with_prefix(name_bytes(globs.literal_prefix(glob))):
            entries = (from_cell(cell)._replace(row=pattern.row) for _, cell in rows)
            batch = [entry for entry in entries if matches(entry.path)]
            found = found or bool(batch)
            yield batch
        if not found:
            yield [pattern._replace(problem=NO_MATCH)]


def _picked(name: Entry, pinned: bytes | None) -> Entry:
    if pinned is None or name.problem:
        return name._replace(problem=name.problem or NOT_IN_MANIFEST)
    path, size, etag, md5, version_id, blob, _, problem, offset, crc32 = marshal.loads(pinned)
    fields = path, size, etag, md5, version_id, blob, name.row, problem, offset, crc32
    return tuple.__new__(Entry, fields)  # Entry() itself is Python code

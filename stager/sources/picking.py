"""Picking a list's names out of a manifest, in bounded memory however long either is."""

import weakref
from collections.abc import Iterable, Iterator
from contextlib import closing
from itertools import chain

from stager.lists import Pattern
from stager.selection import globs
from stager.selection.entry import Entry, name_bytes, parents
from stager.selection.manifest_file import Manifest
from stager.selection.scratch import EntryTable, ScratchTable, Spool, from_cell
from stager.selection.selection import Selection
from stager.sources.failures import A_FOLDER, NO_MATCH, NOT_IN_MANIFEST

_SLOTS = 1 << 22
_ROW = Entry._fields.index("row")


class PickedNames:
    """The list's names, in its order, as the manifest pins them. Both methods block."""

    def __init__(self, items: Iterable[list[Entry] | Pattern], manifest: Manifest) -> None:
        self._listed = Spool()  # a pattern is a batch of its own, marked with a number
        self._pinned = EntryTable()
        weakref.finalize(self, self._listed.close)
        weakref.finalize(self, self._pinned.close)
        # A filter by hash spares the table most of a large manifest.
        maybe_listed, patterns = bytearray(_SLOTS), []
        with closing(ScratchTable(1)) as hashes:
            for item in items:
                if isinstance(item, Pattern):
                    patterns.append(item)
                    if not item.must_be_empty:
                        self._listed.add([Entry(item.glob, row=item.row)], [item.row])
                    continue
                self._listed.add(item)
                hashes.add((hash(entry.path),) for entry in item)
                for entry in item:
                    maybe_listed[hash(entry.path) % _SLOTS] = True
            self.may_repeat = bool(patterns) or hashes.has_repeats()
        in_pattern = globs.matcher([f"/{pattern.glob}" for pattern in patterns])
        self._folders: set[str] = set()  # those of the manifest that a row may name
        for batch in manifest.select(Selection()):
            for parent in {entry.path.rpartition("/")[0] for entry in batch}:
                above = (parent, *parents(parent))
                self._folders.update(one for one in above if maybe_listed[hash(one) % _SLOTS])
            self._pinned.put(
                entry
                for entry in batch
                if maybe_listed[hash(entry.path) % _SLOTS] or (patterns and in_pattern(entry.path))
            )
        self._pinned.index()
        for folder in (pattern for pattern in patterns if pattern.must_be_empty):
            for entry in chain.from_iterable(self._expand(Entry(folder.glob))):
                if entry.problem != NO_MATCH:
                    raise folder.refusal(entry.path)

    def batches(self) -> Iterator[list[Entry]]:
        for names, is_pattern in self._listed.numbered():
            if is_pattern:
                yield from self._expand(names[0])
            else:
                pinned = self._pinned.look_up(name.path for name in names)
                yield [self._pick(name, pinned.get(name.path)) for name in names]

    def _pick(self, name: Entry, pinned: Entry | None) -> Entry:
        if pinned is None and not name.problem and name.path in self._folders:
            return name._replace(problem=A_FOLDER)
        return _picked(name, pinned)

    def _expand(self, pattern: Entry) -> Iterator[list[Entry]]:
        glob = f"/{pattern.path}"
        matches, found = globs.matcher([glob]), False
        for rows in self._pinned.with_prefix(name_bytes(globs.literal_prefix(glob))):
            entries = (from_cell(cell) for _, cell in rows)
            batch = [_picked(pattern, entry) for entry in entries if matches(entry.path)]
            found = found or bool(batch)
            yield batch
        if not found:
            yield [pattern._replace(problem=NO_MATCH)]


def _picked(name: Entry, pinned: Entry | None) -> Entry:
    if pinned is None or name.problem:
        return name._replace(problem=name.problem or NOT_IN_MANIFEST)
    # `_replace` is Python code, and several times slower.
    return tuple.__new__(Entry, (*pinned[:_ROW], name.row, *pinned[_ROW + 1 :]))

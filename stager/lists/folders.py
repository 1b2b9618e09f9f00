"""Finds the folder rows of a list that stand for files which the list does not name.

A recursive listing has each folder beside its files, and loses nothing when the folder's row is
left out. A listing of one level has only the row. So has an empty folder, so storage is asked.
"""

from collections.abc import Iterable, Iterator
from itertools import chain, pairwise, repeat
from operator import itemgetter

from stager.lists.names import Pattern
from stager.manifests import globs
from stager.manifests.scratch import ScratchTable

_IN_MEMORY = 20_000


class Folders:
    def __init__(self) -> None:
        self._parents: set[str] = set()  # of the files
        self._rows: list[tuple[str, int]] = []
        self._table: ScratchTable | None = None
        self._has_rows = False

    def add_files(self, paths: Iterable[str]) -> None:
        self._parents.update(map(itemgetter(0), map(str.rpartition, paths, repeat("/"))))
        if len(self._parents) + len(self._rows) > _IN_MEMORY:
            self._spill()

    def add_folder(self, path: str, row: int) -> None:
        self._rows.append((path, row))
        self._has_rows = True

    def without_files(self) -> Iterator[Pattern]:
        """Call once, at the end of the lists."""
        if self._has_rows:
            # In sorted order, whatever lies in a folder comes straight after the folder.
            items = chain(chain.from_iterable(self._spill().by_key()), [("", 0)])
            for (path, row), (following, _) in pairwise(items):
                if row and not following.startswith(path):
                    yield Pattern(globs.escape(path) + "**", row, must_be_empty=True)

    def close(self) -> None:
        if self._table:
            self._table.close()

    def _spill(self) -> ScratchTable:
        self._table = self._table or ScratchTable(2)
        self._table.add(chain(self._rows, ((f"{parent}/_", 0) for parent in self._parents)))
        self._rows, self._parents = [], set()
        return self._table

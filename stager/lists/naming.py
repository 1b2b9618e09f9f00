"""From a table to entries, alike for every format: filter the rows, then fill in the names."""

import shlex
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import compress, islice, repeat
from typing import NamedTuple, cast

from stager.lists import columns, limits, listings
from stager.lists.folders import Folders
from stager.lists.listings import FOLDERS
from stager.lists.names import TOO_LONG, ListBase, plain_entries, shown, to_entry, unnamed
from stager.lists.paths import Path, Step, Taken, walk
from stager.lists.query import Condition, Query, Template
from stager.lists.rows import LIST_STARTS, Account, Block, Table, Wanted, cell_text, written_list
from stager.manifests.entry import Entry

WHERE = "by --where"
_ABSENT: Path = (-9,)  # under which no table has cells
_MOST_LONG_NAMES = 100

Row = Mapping[Step, object]


class Labels(NamedTuple):
    """Asks for other cells of each row that gives a name."""

    column: str | None  # None for all that are not part of the name
    take: Callable[[Entry, dict[str, object]], None]  # by heading; several values are a list


@dataclass
class Reading:
    """What the lists of one request share."""

    base: ListBase
    account: Account
    labels: Labels | None = None
    several: bool = False  # lists, so that a row's number is not enough to find it
    found: set[str] = field(default_factory=set)  # the columns asked for that some list has
    missing: set[str] = field(default_factory=set)  # and those that some list lacks
    hint: str = ""  # why there may be no names
    folders: Folders = field(default_factory=Folders)


class Namer:
    def __init__(self, table: Table, query: Query, reading: Reading, label: str) -> None:
        self._table, self._reading, self._label = table, reading, label
        self._account, self._base = reading.account, reading.base
        self._long_names = 0
        self._root: str | None = None  # of names that a program took from storage
        self._conditions = [(self._find(c.column), c) for c in query.conditions()]
        asked = [path for path, _ in self._conditions]
        self._filters: list[listings.Filter] = []
        self._folder_flags = listings.folder_flags(table.columns)
        self._templates = self._find_templates(query)
        self._name_paths = [path for _, paths in self._templates for path in paths]
        self._label_paths = self._find_labels()
        self._nameless = "the row has no name"
        if len(self._templates) == 1:
            condition = shlex.quote(f"{self._templates[0][0].fields[-1].column[:100]}!=")
            self._nameless += f"; to leave out such rows, add --where {condition}"
        self._listing_steps = [  # whose cells are lists of names, written as text
            column.path[0]
            for column in table.columns
            if column.path in self._name_paths and len(column.path) == 1
            if any(cell.startswith(LIST_STARTS) for cell in column.cells)
        ]
        for column in table.columns:
            if column.path in self._name_paths and any("sig=" in cell for cell in column.cells):
                self._account.has_sas = True
            if column.path in asked:
                values = ", ".join(map(shown, list(dict.fromkeys(column.cells))[:8]))
                reading.hint = f" Values are compared exactly, and the first ones are {values}."

    def batches(self) -> Iterator[list[Entry]]:
        others = [path for path, _ in self._conditions]
        others += [path for each in self._filters for path in each.paths]
        others += self._folder_flags
        others += self._label_paths.values()
        self._account.filtered["above the header"] += self._table.titles
        for block in self._table.blocks(Wanted(self._name_paths, others)):
            self._account.blank += block.blank
            self._account.filtered["messages"] += block.messages
            block = self._filtered(block)
            if self._listing_steps:
                lists = {s: list(map(written_list, block.cells[s])) for s in self._listing_steps}
                block = block._replace(cells={**block.cells, **lists})
            if not (names := self._plain_names(block)):
                entries = self._entries(block)
            elif (plain := plain_entries(names, block.rows, self._base)) is None:
                entries = map(to_entry, names, block.rows, repeat(self._base))
            else:
                self._account.given += len(plain)
                self._reading.folders.add_files(entry.path for entry in plain)
                limits.check_rows(self._account.given + self._account.failed)
                for start in range(0, len(plain), limits.BATCH_ROWS):
                    yield plain[start : start + limits.BATCH_ROWS]
                continue
            while batch := list(islice(entries, limits.BATCH_ROWS)):
                yield self._counted(batch)

    def _find(self, column: str) -> Path:
        if (path := self._table.find(column)) is not None:
            self._reading.found.add(column)
            return path
        if self._table.sparse and self._reading.several:
            self._reading.missing.add(column)
            return _ABSENT
        raise columns.refusal(f"it has no column {shown(column)}", self._table.columns)

    def _find_templates(self, query: Query) -> list[tuple[Template, list[Path]]]:
        every = self._table.columns
        if inventory := listings.find_inventory(every, query, self._base):
            self._root = inventory.root
            self._filters += inventory.filters
            self._reading.hint = (
                f" It is a Blob Inventory report with no file under {inventory.root!r}. Check "
                "SOURCE; if the names are relative to SOURCE, add --column Name."
            )
            return [self._of_column(inventory.column)]
        if not query.templates():
            if {column.heading for column in every} >= listings.FAILURE_KEYS:
                self._root = ""
                return [self._of_column(next(c for c in every if c.heading == "path"))]
            return [self._of_column(columns.choose(every, self._base))]
        self._account.asked_with = "--column" if query.columns else "--name"
        found = []
        for text, template in zip((*query.columns, *query.names), query.templates(), strict=True):
            paths = [self._find(field.column) for field in template.fields]
            inside = [column for column in every if column.path[: len(paths[0])] == paths[0]]
            if template.is_column and inside and paths[0] not in [c.path for c in inside]:
                found.append(self._of_column(columns.choose(inside, self._base)))  # of an object
            else:
                self._note(text, f"{{{text}}}" if text in query.columns else text)
                found.append((template, paths))
        return found

    def _of_column(self, column: columns.Column) -> tuple[Template, list[Path]]:
        heading = column.heading or str(self._table.columns.index(column) + 1)
        self._note(heading, f"{{{heading}}}")
        return Template.of_column(heading), [column.path]

    def _note(self, column: str, template: str) -> None:
        if column not in self._account.columns:
            self._account.columns.append(column)
            self._account.templates.append(template)

    def _find_labels(self) -> dict[str, Path]:
        if (labels := self._reading.labels) is None:
            return {}
        if labels.column is not None:
            return {labels.column: self._find(labels.column)}
        # Beside headings, a column without one is an index, which shifts with every new row.
        has_headings = any(column.heading for column in self._table.columns)
        return {
            column.heading or str(number): column.path
            for number, column in enumerate(self._table.columns, 1)
            if column.path not in self._name_paths and (column.heading or not has_headings)
        }

    def _filtered(self, block: Block) -> Block:
        """Applies the filters, and the conditions on plain cells, a column at a time."""
        for each in self._filters:
            cells = (_texts(block, path) for path in each.paths)
            block = self._kept(block, list(map(each.keeps, *cells)), each.reason)
        for path, condition in self._conditions:
            if (texts := _plain_cells(block, path)) is not None:
                keep = [(text in condition.values) == condition.wanted for text in texts]
                block = self._kept(block, keep, WHERE)
        return block

    def _kept(self, block: Block, keep: list[bool], reason: str) -> Block:
        if block.problems:  # the cells of such a row cannot be trusted to filter it
            keep = [
                kept or row in block.problems for kept, row in zip(keep, block.rows, strict=True)
            ]
        self._account.filtered[reason] += keep.count(False)
        cells = {step: list(compress(values, keep)) for step, values in block.cells.items()}
        return block._replace(rows=list(compress(block.rows, keep)), cells=cells)

    def _plain_names(self, block: Block) -> Sequence[str] | None:
        """The usual case in bulk: one column, with a name in every row."""
        (template, paths), *others = self._templates
        if self._folder_flags:
            return None
        if others or block.problems or self._reading.labels or self._root is not None:
            return None
        if not template.is_column or any(
            _plain_cells(block, p) is None for p, _ in self._conditions
        ):
            return None
        names = _plain_cells(block, paths[0])
        return names if names and all(map(str.strip, names)) else None

    def _entries(self, block: Block) -> Iterator[Entry]:
        for index, number in enumerate(block.rows):
            if number in block.problems:
                yield unnamed(number, block.problems[number])
                continue
            row = {step: cells[index] for step, cells in block.cells.items()}
            named = False
            for template, paths in self._templates:
                for cells, taken in _combinations(row, paths, {}):
                    if (entry := self._entry(template, cells, number)) is None:
                        continue
                    named = True
                    if not self._holds(row, taken):
                        self._account.filtered[WHERE] += 1
                        continue
                    flags = (cell for p in self._folder_flags for cell, _ in walk(row, p, taken))
                    if "true" in map(str.lower, map(cell_text, flags)) and not entry.problem:
                        entry = entry._replace(path=entry.path.rstrip("/") + "/")
                    elif self._reading.labels and not entry.problem:
                        self._reading.labels.take(entry, self._labels(row, taken))
                    yield entry
            if not named and self._holds(row, {}):
                yield unnamed(number, self._nameless)
            elif not named:
                self._account.filtered[WHERE] += 1

    def _entry(self, template: Template, cells: Sequence[object], row: int) -> Entry | None:
        for cell in cells:
            is_text = isinstance(cell, str | bytes | None) or type(cell) is int
            if not is_text and cell_text(cell):  # NaN is an empty cell
                return unnamed(row, f"the name is a {type(cell).__name__} value, not text")
        name = template.fill(list(map(cell_text, cells)))
        if not name:
            return None
        if self._root is None:
            return to_entry(name, row, self._base)
        if not name.startswith(self._root):
            return unnamed(row, f"unlike those above, the name is not under {self._root!r}")
        return to_entry(name[len(self._root) :], row, self._base, exact=True)

    def _holds(self, row: Row, taken: Taken) -> bool:
        return all(_meets(row, path, condition, taken) for path, condition in self._conditions)

    def _labels(self, row: Row, taken: Taken) -> dict[str, object]:
        labels = {}
        for heading, path in self._label_paths.items():
            found = list(walk(row, path, taken))
            is_one = len(found) == 1 and found[0][1] == taken
            labels[heading] = found[0][0] if is_one else [cell for cell, _ in found] or None
        return labels

    def _counted(self, entries: list[Entry]) -> list[Entry]:
        account = self._account
        files = entries
        if self._root != "":  # in a failures file, what failed once is reported again
            files = [entry for entry in entries if entry.path[-1] != "/" or entry.problem]
        if self._root is None:  # an inventory report has every file
            self._reading.folders.add_files(entry.path for entry in files)
            for entry in entries:
                if entry.path[-1] == "/" and not entry.problem:
                    self._reading.folders.add_folder(entry.path, entry.row or 0)
        account.filtered[FOLDERS] += len(entries) - len(files)
        failed = [entry for entry in files if entry.problem]
        account.failed += len(failed)
        account.given += len(files) - len(failed)
        limits.check_rows(account.given + account.failed)
        self._long_names += sum(entry.problem == TOO_LONG for entry in failed)
        if self._long_names >= _MOST_LONG_NAMES and not account.given:
            raise columns.refusal(f"in each of its first rows {TOO_LONG}", self._table.columns)
        if failed and self._reading.several:
            return [self._placed(entry) for entry in files]
        return files

    def _placed(self, entry: Entry) -> Entry:
        if entry.problem and entry.path == f"(row {entry.row})":
            return entry._replace(path=f"(row {entry.row} of {self._label})")
        return entry


def _plain_cells(block: Block, path: Path) -> Sequence[str] | None:
    cells = block.cells.get(path[0])
    if len(path) > 1 or cells is None or not set(map(type, cells)) <= {str}:
        return None
    return cast(Sequence[str], cells)


def _texts(block: Block, path: Path) -> Iterable[str]:
    cells: Iterable[object] = block.cells[path[0]]
    if len(path) > 1:
        cells = (next(walk(cell, path[1:], {}), (None,))[0] for cell in cells)
    return map(cell_text, cells)


def _combinations(
    row: Row, paths: Sequence[Path], taken: Taken
) -> Iterator[tuple[tuple[object, ...], Taken]]:
    """Each way to take one value for every path. An absent value is None."""
    if not paths:
        yield (), taken
        return
    is_absent = True
    for cell, further in walk(row, paths[0], taken):
        is_absent = False
        for rest, all_taken in _combinations(row, paths[1:], further):
            yield (cell, *rest), all_taken
    if is_absent:
        for rest, all_taken in _combinations(row, paths[1:], taken):
            yield (None, *rest), all_taken


def _meets(row: Row, path: Path, condition: Condition, taken: Taken) -> bool:
    """Of several values, one must match for `=`, and none for `!=`."""
    texts = [cell_text(cell) for cell, _ in walk(row, path, taken)] or [""]
    return condition.values.isdisjoint(texts) != condition.wanted

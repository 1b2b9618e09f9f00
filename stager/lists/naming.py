"""From a table to entries, alike for every format, with an account of every row."""

import json
import re
import shlex
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from decimal import Decimal
from heapq import merge
from itertools import chain, compress, islice
from operator import attrgetter, itemgetter, not_
from typing import Any, NamedTuple

from stager.errors import UsageError
from stager.lists import columns, limits, listings
from stager.lists.content import UNDECODED
from stager.lists.names import (
    NO_NAME,
    Folders,
    ListBase,
    check_decoded,
    plain_entries,
    relative,
    shown,
    to_entry,
    unnamed,
)
from stager.lists.query import Field, Query, Template
from stager.lists.rows import (
    Block,
    Column,
    Path,
    Skipped,
    Table,
    Taken,
    cell_at,
    cell_text,
    dotted,
    is_blank,
    label_at,
    walk,
)
from stager.selection.entry import Entry

FOLDERS = "folders"
_WHERE = "by --where"
_QUOTED = "|".join(rf"{quote}(?:[^{quote}\\]|\\.)*+{quote}" for quote in "\"'")


class Labels(NamedTuple):
    """Asks for other cells of each row that gives a name."""

    column: str | Sequence[str] | None  # None for all that are not part of the name
    take: Callable[[Entry, dict[str, object]], None]  # by heading; several values are a list


@dataclass
class Account:
    """What became of the rows so far. A row that names several files counts once for each."""

    columns: list[str] = field(default_factory=list)  # that gave names, or `--name`'s templates
    templates: list[str] = field(default_factory=list)  # the same, each as `--name` would say it
    asked_with: str = ""  # the flag that chose them, if one did
    given: int = 0  # names, with their repeats
    repeats: int = 0  # counted by whoever drops them
    filtered: Counter[str] = field(default_factory=Counter)  # by the reason
    blank: int = 0
    failed: int = 0
    has_sas: bool = False  # whether URLs carry a SAS, which is not used
    is_of_failures: bool = False  # a list has the form of a failures file

    @property
    def rows(self) -> int:
        return self.given + self.filtered.total() + self.blank + self.failed

    def as_dict(self) -> dict[str, Any]:
        return {
            "columns": list(self.columns),
            "read": self.rows,
            "names": self.given - self.repeats,
            "repeats": self.repeats,
            "filtered": self.filtered.total(),
            "blank": self.blank,
            "failed": self.failed,
            "filtered_by": dict(+self.filtered),
        }


@dataclass
class Reading:
    """What the lists of one request share."""

    base: ListBase
    query: Query
    account: Account
    labels: Labels | None = None
    several: bool = False  # lists, so that a row's number is not enough to find it
    found: set[str] = field(default_factory=set)  # the columns asked for that some list has
    missing: set[str] = field(default_factory=set)  # and those that some list lacks
    hint: str = ""  # why there may be no names
    folders: Folders = field(default_factory=Folders)

    def __post_init__(self) -> None:
        if self.query.strip_prefix:
            self.base = replace(self.base, strip_prefix=self.query.strip_prefix)


class Namer:
    def __init__(self, table: Table, reading: Reading, label: str) -> None:
        self._table, self._reading, self._label = table, reading, label
        self._account, self._base, query = reading.account, reading.base, reading.query
        self._stored = listings.stored_names(table.columns, query, self._base)
        self._root = self._stored.root if self._stored else ""
        self._is_retry = self._stored is not None and not self._root  # it is a failures file
        self._account.is_of_failures |= self._is_retry
        self._name_paths: list[Path] = []
        self._templates: list[tuple[Template, list[Path]]] = []
        self._rivals: tuple[Column, list[Column]] | None = None  # of the column that was chosen
        self._find_names(query)
        array = table.array_of(self._name_paths[0])
        beside = [c for c in table.columns if not array or table.array_of(c.path) == array]
        beside = beside or [Column(dotted(array), array, ())]  # the values of an object
        self._conditions = [
            (self._find(condition.column), condition)
            for condition in query.conditions()
            if not self._is_retry or columns.asked_for(table.columns, condition.column)
        ]
        self._folder_flags = listings.folder_flags(beside)
        self._label_paths = self._find_labels(beside)
        self._others = [*(path for path, _ in self._conditions), *self._label_paths.values()]
        self._check_arrays()
        for column in table.columns:
            if column.path in self._name_paths and any("sig=" in cell for cell in column.cells):
                self._account.has_sas = True
            if any(column.cells) and any(column.path == path for path, _ in self._conditions):
                values = ", ".join(map(shown, list(dict.fromkeys(column.cells))[:8]))
                reading.hint = f" Values are compared exactly, and the first ones are {values}."
        if self._root:
            reading.hint = (
                f" It is a Blob Inventory report with no file under {self._root!r}. Check "
                "SOURCE; if the names are relative to SOURCE, use --name '{Name}'."
            )

    def _find(self, column: str, beside: Path | None = None) -> Path:
        found = columns.asked_for(self._table.columns, column, of_names=beside is not None)
        beside = self._name_paths[0] if beside is None else beside
        if (path := found.path if found else self._table.find_nested(column, beside)) is not None:
            self._reading.found.add(column)
            return path
        if self._table.sparse and self._reading.several:
            self._reading.missing.add(column)
            return (*self._table.array_of(beside), UNDECODED)  # under which no row has a cell
        raise columns.refusal(f"it has no column {shown(column)}", self._table.columns)

    def _find_names(self, query: Query) -> None:
        every, base = self._table.columns, self._base
        if self._stored or not query.templates():
            chosen = [self._stored.column] if self._stored else self._table.default_columns(base)
            for column in chosen or [columns.choose(every, base)]:
                self._add_column(column)
                if not chosen:
                    is_cells = isinstance(self._table, columns.CellTable)
                    self._rivals = column, columns.undecided(every, column) if is_cells else []
            return
        self._account.asked_with = "--column" if query.columns else "--name"
        for text, template in zip((*query.columns, *query.names), query.templates(), strict=True):
            paths: list[Path] = []
            for each in template.fields:
                paths.append(self._find(each.column, paths[-1] if paths else ()))
            inside = [column for column in every if column.path[: len(paths[0])] == paths[0]]
            if template.is_column and inside and paths[0] not in [c.path for c in inside]:
                self._add_column(columns.choose(inside, base))  # of the object that was named
            else:
                self._add(template, paths, text, f"{{{text}}}" if text in query.columns else text)

    def _add_column(self, column: Column) -> None:
        heading = column.heading or str(self._table.columns.index(column) + 1)
        self._add(Template((Field(heading),)), [column.path], heading, f"{{{heading}}}")

    def _add(self, template: Template, paths: list[Path], column: str, as_name: str) -> None:
        self._templates.append((template, paths))
        self._name_paths += paths
        if column not in self._account.columns:
            self._account.columns.append(column)
            self._account.templates.append(as_name)

    def _check_arrays(self) -> None:
        for _, paths in self._templates:
            array = self._table.array_of(paths[-1])
            for path in (*paths, *self._others) if array else ():
                if self._table.array_of(path) != array:
                    raise UsageError(
                        f"{shown(dotted(path))} is not in the rows that give the names, which are "
                        f"those of {shown(dotted(array))}. Use their columns, or write the value "
                        "itself."
                    )

    def _find_labels(self, beside: list[Column]) -> dict[str, Path]:
        if (labels := self._reading.labels) is None:
            return {}
        if labels.column is not None:
            asked = [labels.column] if isinstance(labels.column, str) else labels.column
            return {column: self._find(column) for column in asked}
        # Beside headings, a column without one is an index, which shifts with every new row.
        has_headings = any(column.heading for column in beside)
        return {
            column.heading or str(number): column.path
            for number, column in enumerate(beside, 1)
            if column.path not in self._name_paths and (column.heading or not has_headings)
        }

    def batches(self) -> Iterator[list[Entry]]:
        states = self._stored.states.values() if self._stored else ()
        wanted = [*self._name_paths, *self._others, *self._folder_flags, *states]
        # Labels that nobody has named are only compared, and no reason to lose a row.
        labels = self._reading.labels
        compared = self._label_paths.values() if labels and labels.column is None else ()
        asked = [path for path, _ in self._conditions]
        self._table.guard([path for path in wanted if path not in compared or path in asked])
        for numbers, rows in self._table.blocks(wanted):
            if self._stored and self._root:
                rows = list(map(self._stored.checked, rows))
            self._look_at_rivals(rows)
            plain, numbers, rows = self._in_bulk(*self._filtered(numbers, rows))
            others = self._counted(chain.from_iterable(map(self._entries, numbers, rows)))
            entries = iter(merge(plain, others, key=attrgetter("row")) if rows else plain)
            while batch := list(islice(entries, limits.BATCH_ROWS)):
                self._reading.folders.add_files(map(itemgetter(0), batch))
                limits.check_rows(self._account.rows)
                yield batch
            limits.check_rows(self._account.rows)

    def _look_at_rivals(self, rows: Sequence[Any]) -> None:
        """In a list that is sorted by class, a second column of names may begin in any row."""
        if self._rivals is None:
            return
        (chosen, rivals), known = self._rivals, self._table.columns
        for late in self._table.late_columns(rows):
            if all(column.path != late.path for column in known):
                known.append(late)
            self._is_decided(chosen, late, rows)
        rows = [row for row in rows if isinstance(row, list)] if rivals else []
        widest = max(map(len, rows), default=0)
        for rival in list(rivals):
            at = int(rival.path[0])
            filled = [row for row in rows if len(row) > at and row[at]] if at < widest else []
            if self._is_decided(chosen, rival._replace(cells=_texts(filled, rival.path)), filled):
                rivals.remove(rival)

    def _is_decided(self, chosen: Column, rival: Column, rows: Sequence[Any]) -> bool:
        """Its first cells of its own decide, as they would at the top. Names are refused."""
        pairs = zip(_texts(rows, chosen.path), rival.cells, strict=True)
        if found := [(name, cell) for name, cell in pairs if cell and cell != name]:
            names, late = zip(*found[: limits.SAMPLE_ROWS], strict=True)
            now = {chosen.path: names, rival.path: late}
            table = [c._replace(cells=now.get(c.path, c.cells)) for c in self._table.columns]
            columns.confirm(table, chosen.path, rival.path, self._base)
        return bool(found)

    def _filtered(self, numbers: Sequence[int], rows: Sequence[Any]) -> Block:
        """Drops the rows in which plain text fails a condition, a column at a time."""
        for path, (_, values, wanted) in self._conditions:
            keep = [not text or (text in values) == wanted for text in _texts(rows, path)]
            if dropped := keep.count(False):
                self._account.filtered[_WHERE] += dropped
                numbers, rows = list(compress(numbers, keep)), list(compress(rows, keep))
        return numbers, rows

    def _in_bulk(
        self, numbers: Sequence[int], rows: Sequence[Any]
    ) -> tuple[list[Entry], Sequence[int], Sequence[Any]]:
        """Names the rows whose cells in use are plain text, and returns the others too."""
        if len(self._templates) > 1 or self._reading.labels or self._is_retry:
            return [], numbers, rows
        ((template, paths),) = self._templates
        cells = [_texts(rows, path) for path in paths]
        if self._root:  # in a report, `/a` is not `a`
            rests = (cell[len(self._root) :] for cell in cells[0])
            cells = [[rest if relative(rest) == rest else "" for rest in rests]]
        names = cells[0] if template.is_column else [*map(template.fill, zip(*cells, strict=True))]
        checks: list[Sequence[object]] = [*cells, *(_texts(rows, p) for p, _ in self._conditions)]
        checks += ([flag.lower() != "true" for flag in _texts(rows, p)] for p in self._folder_flags)
        kept, others = numbers, []
        if not all(map(all, checks)):
            is_plain = list(map(all, zip(*checks, strict=True)))
            names, kept = list(compress(names, is_plain)), list(compress(numbers, is_plain))
            others = list(map(not_, is_plain))
        if (entries := plain_entries(names, kept, self._base)) is None:
            return [], numbers, rows
        self._account.given += len(entries)
        return entries, list(compress(numbers, others)), list(compress(rows, others))

    def _entries(self, number: int, row: Any) -> Iterator[Entry]:
        if isinstance(row, Skipped):
            if row.is_failure:
                yield unnamed(number, row.reason)
            else:
                self._account.filtered[row.reason] += 1
            return
        named, is_filtered = False, False
        for template, paths in self._templates:
            for cells, taken in _combinations(row, paths, {}):
                if not (name := template.fill(list(map(cell_text, cells)))):
                    continue
                named = True
                if not self._holds(row, taken, number):
                    self._account.filtered[_WHERE] += bool(taken) or not is_filtered
                    is_filtered = True  # a row counts once, and so does each item of an array
                    continue
                entry = self._entry(name, cells, number)
                flags = (cell for path in self._folder_flags for cell, _ in walk(row, path, taken))
                if not entry.problem and "true" in map(str.lower, map(cell_text, flags)):
                    entry = entry._replace(path=entry.path.rstrip("/") + "/")
                elif self._reading.labels and not entry.problem:
                    self._reading.labels.take(entry, self._labels(row, taken, number))
                yield entry
        if named:
            return
        if is_blank(row):
            self._account.blank += 1
        elif not self._holds(row, {}, number):
            self._account.filtered[_WHERE] += 1
        else:
            condition = shlex.quote(f"{self._templates[0][0].fields[-1].column[:100]}!=")
            advice = f"; to leave out such rows, add --where {condition}"
            yield unnamed(number, NO_NAME + (advice if len(self._templates) == 1 else ""))

    def _entry(self, name: str, cells: Sequence[object], number: int) -> Entry:
        for cell in cells:
            is_text = isinstance(cell, str | bytes | Decimal) or type(cell) is int
            if not is_text and cell_text(cell):
                return unnamed(number, f"the name is a {type(cell).__name__} value, not text")
        check_decoded(name, number)
        return to_entry(name[len(self._root) :], number, self._base, exact=bool(self._stored))

    def _holds(self, row: Any, taken: Taken, number: int) -> bool:
        """Of several values, one must match for `=`, and none for `!=`."""
        for path, (_, values, wanted) in self._conditions:
            texts = [cell_text(cell) for cell, _ in walk(row, path, taken)] or [""]
            if not all(map(str.isascii, values)):  # else no decoding would make them equal
                check_decoded(texts, number)
            if values.isdisjoint(texts) == wanted:
                return False
        return True

    def _labels(self, row: Any, taken: Taken, number: int) -> dict[str, object]:
        labels = {name: label_at(row, path, taken) for name, path in self._label_paths.items()}
        check_decoded(labels, number)
        return labels

    def _counted(self, entries: Iterator[Entry]) -> Iterator[Entry]:
        for entry in entries:
            if entry.problem:
                self._account.failed += 1
                is_vague = self._reading.several and entry.path == f"(row {entry.row})"
                place = f"(row {entry.row} of {self._label})"
                yield entry._replace(path=place) if is_vague else entry
            elif entry.path[-1] != "/" or self._is_retry:  # what failed is reported again
                self._account.given += 1
                yield entry
            else:
                self._account.filtered[FOLDERS] += 1
                if not self._stored:  # an inventory report has every file
                    self._reading.folders.add_folder(entry.path, entry.row or 0)


def _texts(rows: Sequence[Any], path: Path) -> Sequence[str]:
    """Each row's cell, or "" where it takes a closer look."""
    cells = rows
    for step in path:
        try:
            if isinstance(step, int) and str in set(map(type, cells)):
                raise TypeError  # text would give one of its characters
            cells = list(map(itemgetter(step), cells))
        except (LookupError, TypeError):
            cells = [cell_at(each, (step,)) for each in cells]
    try:
        if UNDECODED not in (text := "".join(cells)) and "[" not in text:
            return cells
    except TypeError:
        cells = [cell_text(cell) if isinstance(cell, str | int) else "" for cell in cells]
    return ["" if UNDECODED in cell or cell.startswith("[") else cell for cell in cells]


def _combinations(
    row: object, paths: Sequence[Path], taken: Taken
) -> Iterator[tuple[tuple[object, ...], Taken]]:
    """Each way to take one value for every path. An absent value is None."""
    if not paths:
        yield (), taken
        return
    for cell, further in list(walk(row, paths[0], taken)) or [(None, taken)]:
        for item in _written_list(cell):
            for rest, all_taken in _combinations(row, paths[1:], further):
                yield (item, *rest), all_taken


def _written_list(cell: object) -> Sequence[object]:
    """The items of text such as `['a.jpg', 'b.jpg']`, as pandas writes a list into a CSV."""
    if not (isinstance(cell, str) and cell.startswith("[")):
        return [cell]
    if not re.fullmatch(rf"\[(?:(?:{_QUOTED})[,\s]*+)*+\]", cell):
        return [cell]
    with suppress(ValueError):
        return list(json.loads(cell))
    return [re.sub(r"\\([\\'])", r"\1", item[1:-1]) for item in re.findall(_QUOTED, cell)]

"""JSON as a table, whose rows are its lines, its items, or those of an array inside it.

Lines are decoded whole by `json`. Anything else may be of any size, and is left to `json_stream`.
"""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from decimal import Decimal
from functools import partial
from itertools import chain, islice
from typing import Any

from stager.errors import UsageError
from stager.lists import columns, limits, listings, tables
from stager.lists.content import Content, split_lines
from stager.lists.json_stream import inner_values, top_values
from stager.lists.names import ListBase, shown
from stager.lists.query import Query, position
from stager.lists.rows import (
    KEYS,
    VALUES,
    Block,
    Column,
    Path,
    Skipped,
    Table,
    cell_at,
    dotted,
    first_text,
    is_blank,
    leaves,
    parse_path,
    values_at,
)

# Gives the numbered rows, of which at least these paths are read. None gives their outlines.
Rows = Callable[[Sequence[Path] | None, bool], Iterator[tuple[int, Any]]]

_DECODER = json.JSONDecoder(parse_float=Decimal, parse_constant=lambda name: None)
_MAX_DEPTH = 4  # at which arrays are looked for
_MAP_MEMBERS = 20  # an object with more, all of one kind, is a map and not a record


def json_tables(
    content: Content, head: str, suffix: str, query: Query, base: ListBase
) -> Iterator[tuple[Table, Query]]:
    """Each table, with the part of the query that is about it. `head` is the start of the text."""
    is_lines = _is_lines(head)
    is_array = not is_lines and head.lstrip().startswith("[")
    rows: Rows = partial(_lines, content) if is_lines else partial(top_values, content, is_array)
    sample: dict[int, Any] = {}
    start = content.characters
    for number, row in rows(None, False):
        if not (is_blank(row) or isinstance(row, Skipped)):
            sample[number] = row
        is_large = len(sample) > 1 and content.characters - start > limits.MAX_LINE // 2
        if is_large or len(sample) == limits.SAMPLE_ROWS:
            break
    if not sample:
        return
    top, first = _JsonTable(content, rows, sample), next(iter(sample.values()))
    listings.check_record(first)
    is_rows = is_lines or is_array or len(sample) > 1 or suffix in (".jsonl", ".ndjson")
    if is_rows or not isinstance(first, dict):
        yield top.with_header(query, base), query
    else:
        yield from _Document(content, top, first, base).tables(query)


def _is_lines(head: str) -> bool:
    first, *rest = split_lines(head.strip())
    with suppress(ValueError):
        _DECODER.raw_decode(first)
        return bool(rest) and not any(line.strip() in ("{", "[") for line in rest)
    return False


def _lines(content: Content, wanted: object, last: bool) -> Iterator[tuple[int, Any]]:
    lines = chain.from_iterable(map(split_lines, content.whole_lines(last=last)))
    for number, line in enumerate(map(str.strip, lines), 1):
        while line:  # files that were joined may put two rows on a line
            try:
                row, end = _DECODER.raw_decode(line)
            except (ValueError, ArithmeticError) as error:
                cause = getattr(error, "msg", "a number is too long").lower().removesuffix(" at")
                raise UsageError(
                    f"line {number} is not valid JSON ({cause}). Mend it or export it again."
                ) from None
            yield number, listings.azcopy_row(row) if "MessageContent" in line else row
            line = line[end:].lstrip()


class _JsonTable(Table):
    sparse = True

    def __init__(
        self,
        content: Content,
        rows: Rows,
        sample: dict[int, Any],
        prefix: Path = (),
        top: Any = None,
    ) -> None:
        """`top` is the outline of the document, if the rows are the part of it at `prefix`."""
        self._content, self._rows, self._prefix, self._top = content, rows, prefix, top
        self._numbers, self._sample = list(sample), list(sample.values())
        self._is_map = isinstance(cell_at(top, prefix), dict)
        paths = leaves(values_at(self._sample, (VALUES,)) if self._is_map else self._sample)
        if self._is_map:
            paths = [(KEYS,), *((VALUES, *path) for path in paths)]
        self.columns = [
            Column(dotted(prefix + path), path, [first_text(row, path) for row in self._sample])
            for path in paths
        ]

    def with_header(self, query: Query, base: ListBase) -> Table:
        """Rows that are arrays are read as those of a CSV."""
        if not self._sample or not isinstance(self._sample[0], list):
            return self
        texts = ([c if isinstance(c, str) else "" for c in _as_list(row)] for row in self._sample)
        sample = list(zip(self._numbers, texts, strict=True))
        blocks = ((numbers, list(map(_as_list, rows))) for numbers, rows in self.blocks([()]))
        return tables.CellTable(sample, tables.locate_header(sample, query, base), blocks)

    def blocks(self, wanted: Sequence[Path]) -> Iterator[Block]:
        numbers, rows, start = [], [], self._content.characters
        for number, row in self._rows(wanted, True):
            numbers.append(number)
            rows.append(row)
            is_large = self._content.characters - start > limits.BLOCK_CHARACTERS
            if is_large or len(rows) == limits.BATCH_ROWS:
                yield numbers, rows
                numbers, rows, start = [], [], self._content.characters
        yield numbers, rows

    def values(self, path: Path) -> Iterator[object]:
        """The filled cells of a whole column, in a reading of their own."""
        cells = (cell for _, row in self._rows([path], False) for cell in values_at(row, path))
        return (cell for cell in cells if not is_blank(cell))

    def _meanings(self, column: str) -> list[Path]:
        """The path may be given from the top of the document, or from a row."""
        from_row = parse_path(f"{VALUES}.{column}" if self._is_map else column, self._sample)
        from_top = parse_path(column, self._top)
        if self._top is None or from_top[: len(self._prefix)] != self._prefix:
            return [from_row]
        return [from_top[len(self._prefix) :], from_row]

    def find_in_sample(self, column: str) -> Path | None:
        return next((p for p in self._meanings(column) if values_at(self._sample, p)), None)

    def find_nested(self, column: str) -> Path | None:
        if position(column) is not None:
            return None
        if (path := self.find_in_sample(column)) is not None:
            return path
        from_top = parse_path(column, self._top)
        if from_top[: len(self._prefix)] != self._prefix and values_at(self._top, from_top):
            raise UsageError(
                f"{shown(column)} is not in the rows that give the names, which are those of "
                f"{shown(dotted(self._prefix))}. Use their columns, or write the value itself."
            )
        # A key may first appear far down. Only reading on tells that from a misspelt one.
        return next((p for p in self._meanings(column) for _ in self.values(p)), None)


class _Document:
    """One object, such as COCO's, which may hold several arrays.

    Rows are known by the path to their array or map. None is the document as its one row.
    """

    def __init__(self, content: Content, top: _JsonTable, outline: Any, base: ListBase) -> None:
        self._content, self._top, self._outline, self._base = content, top, outline, base
        self._tables = {prefix: self._table(prefix) for prefix in _collections(outline, ())}

    def tables(self, query: Query) -> Iterator[tuple[Table, Query]]:
        if not query.templates() and list(self._outline) == listings.LS_KEYS:
            query = replace(query, columns=tuple(listings.LS_KEYS))
        groups: dict[Path | None, list[str]] = {}
        for text, template in zip((*query.columns, *query.names), query.templates(), strict=True):
            found = (self._rows_with(field.column) for field in template.fields)
            groups.setdefault(next((p for p in found if p is not None), None), []).append(text)
        for prefix, texts in (groups or {self._rows_with_names(): []}).items():
            # A column may name just the rows, and then one of theirs is chosen.
            whole = [dotted(prefix or ()).casefold()] == [text.casefold() for text in texts]
            asked = tuple(text for text in query.columns if text in texts and not whole)
            part = replace(query, columns=asked, names=tuple(n for n in query.names if n in texts))
            if prefix is None:
                yield self._top, part
            elif cell_at(self._outline, prefix):
                yield self._table(prefix).with_header(part, self._base), part

    def _table(self, prefix: Path) -> _JsonTable:
        found = cell_at(self._outline, prefix)
        items = [{key: found[key]} for key in found] if isinstance(found, dict) else found
        sample = {n: row for n, row in enumerate(items, 1) if items != found or not is_blank(row)}
        rows = partial(inner_values, self._content, prefix)
        return _JsonTable(self._content, rows, sample, prefix, self._outline)

    def _rows_with(self, column: str) -> Path | None:
        """The rows that a path from the top leads through, or else those that have the column."""
        if position(column) is not None:
            return self._rows_with_names()
        path = parse_path(column, self._outline)
        if path[0] in (VALUES, KEYS, *self._outline):
            for end in range(len(path) + 1):
                value, step = cell_at(self._outline, path[:end]), path[end : end + 1]
                is_map = step in ((VALUES,), (KEYS,)) or (not step and path in self._tables)
                if isinstance(value, list) or (isinstance(value, dict) and is_map):
                    return path[:end]
            return None
        found = {
            prefix: [Column(dotted(prefix + inner), inner, [])]
            for prefix, table in self._tables.items()
            if (inner := table.find_in_sample(column))
        }
        evident = {prefix: each for prefix, each in found.items() if self._evident(prefix)}
        return self._one_of(evident or found) if found else None

    def _rows_with_names(self) -> Path | None:
        found = {prefix: each for prefix in self._tables if (each := self._evident(prefix))}
        # COCO's annotations refer to the images by an identifier, which may end in `.jpg`.
        found = {p: each for p, each in found.items() if not all(map(columns.is_id, each))} or found
        own = [  # the document's own files, and a STAC item's assets
            column
            for column in filter(self._is_here, self._top.columns)
            if isinstance(cell_at(self._outline, column.path), str)
            if columns.is_data_file(column.cells[0]) and column.heading != "name"
            if columns.key(column) == "href" or columns.suggests_path(column.heading)
        ]
        if found and own:
            raise _several(column.heading for column in chain(own, *found.values()))
        if found:
            return self._one_of(found)
        # Else the only array that there is, unless the document reads as one row.
        filled = [prefix for prefix, table in self._tables.items() if table.columns]
        named = [prefix for prefix in filled if prefix and columns.suggests_path(str(prefix[-1]))]
        is_row = columns.evident(self._top.columns) or any(
            map(columns.suggests_path, self._outline)
        )
        if own or not filled or (is_row and not named):
            return None
        if len(named or filled) > 1:
            raise _several(map(dotted, named or filled))
        return (named or filled)[0]

    def _one_of(self, found: dict[Path, list[Column]]) -> Path:
        """Parts that name the same files are no ambiguity. COCO's annotations may name fewer."""
        first, *others = sorted(found, key=lambda prefix: prefix != ("images",))

        def names(prefix: Path) -> set[int]:
            return set(map(hash, map(str, self._tables[prefix].values(found[prefix][0].path))))

        if others:
            is_single = all(len(each) == 1 for each in found.values())
            chosen = names(first)
            agrees = chosen.issuperset if first == ("images",) else chosen.__eq__
            if not (is_single and all(agrees(names(other)) for other in others)):
                raise _several(column.heading for each in found.values() for column in each)
        return first

    def _evident(self, prefix: Path) -> list[Column]:
        found = [c for c in columns.evident(self._tables[prefix].columns) if self._is_here(c)]
        return columns.candidates(found, self._base)

    def _is_here(self, column: Column) -> bool:
        return any(column.cells) and not columns.is_elsewhere(column, self._base)


def _as_list(row: object) -> list[object]:
    return row if isinstance(row, list) else [row]


def _collections(value: object, path: Path) -> Iterator[Path]:
    if isinstance(value, list) or (isinstance(value, dict) and _is_map(value)):
        yield path
    elif isinstance(value, dict) and len(path) < _MAX_DEPTH:
        for key, item in value.items():
            yield from _collections(item, (*path, key))


def _is_map(members: dict[str, object]) -> bool:
    """Whether the keys are data: row numbers, as pandas writes them, or names."""
    if members and (all(map(str.isdigit, members)) or all(map(columns.is_data_file, members))):
        return True
    return len(members) > _MAP_MEMBERS and len(set(map(type, members.values()))) == 1


def _several(headings: Iterable[str]) -> UsageError:
    return UsageError(
        "several of its parts could hold the names. Choose one with --column, or repeat "
        f"--column to take several: {', '.join(map(shown, islice(headings, 40)))}."
    )

"""Which rows of a JSON file are meant. One object, such as COCO's, may hold several arrays."""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from stager.errors import UsageError
from stager.lists import columns, limits, paths
from stager.lists.json_values import JsonValues
from stager.lists.names import ListBase, shown
from stager.lists.paths import KEYS, VALUES, Path
from stager.lists.query import Query
from stager.lists.records import JsonTable, Rows, table_of, top_rows
from stager.lists.rows import Table, is_blank
from stager.lists.text import ListBytes

LINES_SUFFIXES = (".jsonl", ".ndjson")
_ARRAY_ON_EACH_LINE = r"\s*\[[^\n]*\][ \t]*\n\s*\["
_MAX_DEPTH = 4  # at which arrays are looked for
_MAP_MEMBERS = 20  # an object with more, all of one kind, is a map and not a record


def json_tables(
    content: ListBytes, head: str, suffix: str, query: Query, base: ListBase
) -> Iterator[tuple[Table, Query]]:
    """Each table, with the part of the query that is about it. `head` is the start of the text."""
    is_array = head.lstrip().startswith("[") and not re.match(_ARRAY_ON_EACH_LINE, head)
    top = top_rows(content, is_array)
    if not top.sample:
        return
    is_one = len(top.sample) == 1 and not is_array and '"MessageContent"' not in head
    if not is_one or not isinstance(top.sample[0][1], dict):
        yield table_of(top, query, base), query
        return
    document = _Document(top, base, is_row=suffix in LINES_SUFFIXES)
    if not query.templates() and list(top.sample[0][1]) == ["files", "folders"]:
        query = replace(query, columns=("files", "folders"))  # as `stager ls --json` prints them
    groups: dict[Path | None, Query] = {}
    none = replace(query, columns=(), names=())
    for text, template in zip((*query.columns, *query.names), query.templates(), strict=True):
        found = (document.rows_with(field.column) for field in template.fields)
        prefix = next((each for each in found if each is not None), None)
        group = groups.get(prefix, none)
        if text in query.columns:
            groups[prefix] = replace(group, columns=(*group.columns, text))
        else:
            groups[prefix] = replace(group, names=(*group.names, text))
    for prefix, part in (groups or {document.rows_with_names(): query}).items():
        rows = document.rows(prefix)
        if prefix and [name.casefold() for name in part.columns] == [
            paths.dotted(prefix).casefold()
        ]:
            part = replace(part, columns=())  # it named the rows, and no column of theirs
        if prefix is None or document.at(prefix):  # else the array is empty
            yield table_of(rows, part, base), part


class _Document:
    """Rows are known by the path to their array or map. None is the document as its one row."""

    def __init__(self, top: Rows, base: ListBase, *, is_row: bool) -> None:
        self._top, self._base, self._is_row = top, base, is_row
        self._outline = top.sample[0][1]
        self._tables = {
            prefix: JsonTable(self.rows(prefix)) for prefix in _collections(self._outline, ())
        }

    def rows(self, prefix: Path | None) -> Rows:
        if prefix is None:
            return self._top
        found = self.at(prefix)
        is_map = isinstance(found, dict)
        items = [{key: item} for key, item in found.items()] if isinstance(found, dict) else found
        assert isinstance(items, list)
        sample = [row for row in enumerate(items, 1) if is_map or not is_blank(row[1])]
        places = partial(_places, prefix)
        return Rows(self._top.content, places, sample, prefix, is_map, self._outline)

    def at(self, path: Path) -> object:
        value = self._outline
        for step in path:
            value = value.get(step) if isinstance(value, dict) else None
        return value

    def rows_with(self, column: str) -> Path | None:
        """The rows that a path from the top leads through, or else those that have the column."""
        if columns.position(column) is not None:
            return self.rows_with_names()
        path = paths.parse(column, [self._outline])
        if path[0] in (VALUES, KEYS) or (
            isinstance(self._outline, dict) and path[0] in self._outline
        ):
            if self._is_row and paths.values_at(self._outline, path):
                return None
            for end in range(len(path) + 1):
                value, step = self.at(path[:end]), path[end : end + 1]
                is_map = step in ((VALUES,), (KEYS,)) or (not step and path in self._tables)
                if isinstance(value, list) or (isinstance(value, dict) and is_map):
                    return path[:end]
            return None
        found = [prefix for prefix, table in self._tables.items() if table.find_in_sample(column)]
        if len(found) > 1:
            found = [prefix for prefix in found if self._evident(prefix)] or found
        if len(found) > 1:
            raise _several([f"{paths.dotted(prefix)}.{column}" for prefix in found])
        return found[0] if found else None

    def rows_with_names(self) -> Path | None:
        found = {prefix: each for prefix in self._tables if (each := self._evident(prefix))}
        # COCO's annotations refer to the images by an identifier, which may end in `.jpg`.
        found = {
            prefix: each for prefix, each in found.items() if not all(map(columns.is_id, each))
        } or found
        own = [
            column
            for column in JsonTable(self._top).columns
            if isinstance(self.at(column.path), str)
            if len(column.path) == 1 or column.key == "href"  # a STAC item's assets
        ]
        if self._is_row and any(columns.says_path(c.key) and self._is_here(c) for c in own):
            return None
        files = [c for c in own if columns.suggests_path(c.key) or c.key == "href"]
        files = [c for c in files if c.key != "name"]
        files = [c for c in files if columns.is_data_file(c.cells[0]) and self._is_here(c)]
        if len(found) > 1 or (found and files):
            raise _several([c.heading for each in (files, *found.values()) for c in each])
        if found:
            return next(iter(found))
        filled = [prefix for prefix, table in self._tables.items() if table.columns]
        named = [prefix for prefix in filled if prefix and columns.suggests_path(str(prefix[-1]))]
        is_record = columns.evident(JsonTable(self._top).columns) or any(
            columns.suggests_path(column.key) for column in own
        )
        if files or not filled or (is_record and not named):
            return None
        if len(named or filled) > 1:
            raise _several([paths.dotted(prefix) for prefix in named or filled])
        return (named or filled)[0]

    def _evident(self, prefix: Path) -> list[columns.Column]:
        found = [c for c in columns.evident(self._tables[prefix].columns) if self._is_here(c)]
        return columns.candidates(found, self._base)

    def _is_here(self, column: columns.Column) -> bool:
        return any(column.cells) and not columns.is_elsewhere(column, self._base)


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


def _places(prefix: Path, values: JsonValues) -> Iterator[tuple[int, str | None]]:
    if not prefix:
        for row, key in enumerate(values.items() if values.peek() == "[" else values.members(), 1):
            limits.check_rows(row)
            yield row, key
        return
    for key in values.members():
        if key == prefix[0] and values.peek() in ("{", "[" if len(prefix) == 1 else "{"):
            yield from _places(prefix[1:], values)
        else:
            values.skip()


def _several(headings: list[str]) -> UsageError:
    return UsageError(
        "several of its parts could hold the names. Choose one with --column, or repeat "
        f"--column to take several: {', '.join(map(shown, headings[:40]))}."
    )

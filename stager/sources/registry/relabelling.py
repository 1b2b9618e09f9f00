"""Which files' rows differ between the labels files of two versions."""

import json
from collections import defaultdict
from collections.abc import Iterator, Set
from contextlib import nullcontext, suppress
from dataclasses import replace
from itertools import product
from typing import Any, BinaryIO, NamedTuple

from stager.errors import UsageError
from stager.lists import Labels, ListBase, Part, Query, cell_text, read_lists
from stager.progress import log
from stager.selection.entry import Entry
from stager.sources.registry.layout import LabelsFile

_COLUMNS_TRIED = 12


class KeptList(NamedTuple):
    record: LabelsFile
    file: BinaryIO
    base: ListBase


class _Table(NamedTuple):
    headings: list[str]
    rows: dict[str, list[str]]  # by name; as JSON, which takes far less memory than a dict


def relabelled(old: KeptList, new: KeptList, names: Set[str]) -> dict[str, dict[str, Any]]:
    """For each of `names` whose labels differ, the old and new value of each column that does."""
    before, after = _read(old, names), _read(new, names)
    if before is None or after is None:
        log.warning("The labels cannot be compared: no column of one list names the files.")
        return {}
    shared = [heading for heading in after.headings if heading in before.headings]
    changes = {}
    for name in sorted(names):
        if before.rows[name] == after.rows[name]:
            continue
        was, now = _cells(before.rows[name], shared), _cells(after.rows[name], shared)
        if was != now:
            # Rows can also swap cells among themselves, and then every column is shown.
            columns = [i for i in range(len(shared)) if _column(was, i) != _column(now, i)]
            changes[name] = {
                shared[i]: {"old": _column(was, i), "new": _column(now, i)}
                for i in columns or range(len(shared))
            }
    return changes


def _cells(rows: list[str], headings: list[str]) -> list[list[str]]:
    return sorted([row.get(heading, "") for heading in headings] for row in map(json.loads, rows))


def _column(rows: list[list[str]], index: int) -> str | list[str]:
    return rows[0][index] if len(rows) == 1 else sorted(row[index] for row in rows)


def _read(kept: KeptList, names: Set[str]) -> _Table | None:
    # An older stager read text that was not UTF-8 as Windows-1252, and recorded no encoding.
    for query, encoding in product(_queries(kept.record), ("", "windows-1252")):
        with suppress(UsageError):
            table = _read_with(kept, replace(query, encoding=query.encoding or encoding), names)
            if len(table.rows) == len(names):
                return table
    return None


def _queries(record: LabelsFile) -> Iterator[Query]:
    with suppress(UsageError, TypeError):
        yield Query.of(**record.flags)
    # An older stager did not record its `--column`.
    yield from (Query.of(str(number)) for number in range(1, _COLUMNS_TRIED + 1))


def _read_with(kept: KeptList, query: Query, names: Set[str]) -> _Table:
    headings: dict[str, None] = {}
    rows: dict[str, list[str]] = defaultdict(list)

    def take(entry: Entry, cells: dict[str, object]) -> None:
        if entry.path in names:
            headings.update(dict.fromkeys(cells))
            rows[entry.path].append(json.dumps({key: _text(cell) for key, cell in cells.items()}))

    kept.file.seek(0)
    part = Part(kept.record.name, lambda: nullcontext(kept.file))
    for _ in read_lists([part], kept.base, query, labels=Labels(None, take)):
        pass
    return _Table(list(headings), rows)


def _text(cell: object) -> str:
    return ", ".join(map(cell_text, cell)) if isinstance(cell, list) else cell_text(cell)

"""Rows of cells, from text, JSON or a sheet: where the header is, and the table below it."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import zip_longest
from typing import Any

from stager.errors import UsageError
from stager.lists import columns, limits
from stager.lists.names import ListBase, check_decoded, shown
from stager.lists.query import Query
from stager.lists.rows import Block, Column, Path, Skipped, Table, cell_text, is_blank

Row = tuple[int, list[str]]  # its number and its cells
NO_HEADER: Row = (0, [])

_MAX_TITLE_ROWS = 30
_OTHER_HEADINGS = r"(?i)id|index|labels?|class|category|size|split|date|width|height|caption|notes?"
_NUMBER = r"[-+]?\d[\d.,]*"


class CellTable(Table):
    def __init__(self, sample: Sequence[Row], header: Row, blocks: Iterable[Block]) -> None:
        """`sample` has the first rows that are not blank, and `blocks` has every row."""
        self._top, self._headings = header
        body = [row for row in sample if row[0] > self._top]
        super().__init__(_columns(self._headings, body) if body else [], blocks)
        self._width = len(self._headings) or usual_width(body)

    def blocks(self, wanted: Sequence[Path]) -> Iterator[Block]:
        top, name = self._top, int(wanted[0][0])
        for numbers, rows in self._blocks:
            limits.check_columns(widest := max(map(len, rows), default=0))
            if rows and (numbers[0] <= top or widest > self._width or self._headings in rows):
                pairs = zip(numbers, rows, strict=True)
                kept = {n: row for n, row in pairs if n > top or (n < top and not is_blank(row))}
                numbers, rows = list(kept), [self._checked(n, kept[n], name) for n in kept]
            yield numbers, rows

    def _checked(self, number: int, row: list[Any], index: int) -> object:
        """The row, or what stands for it. Its name is at `index`."""
        if number < self._top:
            return Skipped("above the header")
        if row == self._headings:  # files that were joined repeat the header
            return []
        if len(row) <= max(width := self._width, index):
            return row
        cells = list(map(cell_text, row))
        name, problem = cells[index], ""
        # An unquoted delimiter in a caption is harmless, but not one in or before the name.
        if self._headings and any(cells[width:]) and not columns.has_extension(name):
            problem = "the row has more cells than the header; is a name not quoted?"
        # A file without a last line end runs its last cell into the first cell of the next file.
        if index < width > 1 and len(cells) >= 2 * width - 1:
            end = (second := cells[index + width - 1])[-len(name) :]
            is_twin = columns.are_alike(name, end) and name[0] == end[0]
            if is_twin or columns.is_data_file(second) or cells[width:] == self._headings[1:]:
                problem = "the row seems to be two rows joined; give each list its own --files"
        return Skipped(problem, is_failure=True) if problem else row


def usual_width(rows: Sequence[Row]) -> int:
    return Counter(len(cells) for _, cells in rows).most_common(1)[0][0]


def by_column(rows: Sequence[Row]) -> list[tuple[str, ...]]:
    return list(zip_longest(*(cells for _, cells in rows), fillvalue=""))


def _columns(headings: Sequence[str], rows: Sequence[Row]) -> list[Column]:
    """A few rows that are too wide add no column."""
    width = max(len(headings), sorted(len(cells) for _, cells in rows)[len(rows) * 4 // 5])
    pairs = zip_longest(headings, by_column(rows)[:width], fillvalue="")
    return [Column(heading, (index,), cells) for index, (heading, cells) in enumerate(pairs)]


def locate_header(sample: Sequence[Row], query: Query, base: ListBase) -> Row:
    limits.check_columns(max(len(cells) for _, cells in sample))
    if header := find_header(sample, query):
        return header
    if not query.templates():
        return _header_by_contrast(sample, base)
    first = sample[0][1]
    is_usual = len(first) > 1 and all(re.fullmatch(_OTHER_HEADINGS, cell) for cell in first)
    return sample[0] if is_usual else NO_HEADER


def find_header(sample: Sequence[Row], query: Query) -> Row | None:
    """The row whose words show it to be the header."""
    asked = query.headings()
    found = []
    for index, (_, cells) in enumerate(sample[:_MAX_TITLE_ROWS]):
        if any(columns.same_heading(cell, name) for name in asked for cell in cells):
            if _below_titles(sample, index):
                return sample[index]
        elif _reads_as_header(sample, index) and _below_titles(sample, index):
            found.append(sample[index])
    # A title can read like a heading too ("Training files"), but it is narrower or comes first.
    return max(found, key=lambda row: (_filled(row[1]), row[0]), default=None)


def _filled(cells: Sequence[str]) -> int:
    return sum(map(bool, cells))


def _reads_as_header(sample: Sequence[Row], index: int) -> bool:
    cells = sample[index][1]
    below = sample[index + 1][1] if index + 1 < len(sample) else []
    if any(map(columns.is_data_file, cells)):
        return False
    pairs = list(zip_longest(cells, below, fillvalue=""))
    first, second = pairs[0]
    pairs = [(cell, under) for cell, under in pairs if columns.suggests_path(cell)]
    is_like_a_row = columns.are_alike(first, second) or (first.isdigit() and second.isdigit())
    if is_like_a_row and not any(columns.has_extension(under) for _, under in pairs):
        return False  # `a001,photo` above `a002,sketch`
    # In a column of labels, "image" has its like below it, or the files are in another column.
    files_below = any(map(columns.is_data_file, below))
    return any(
        (columns.says_path(cell) or not files_below or columns.is_data_file(under) or not under)
        and (not columns.suggests_path(under) or cells == below)
        for cell, under in pairs
    )


def _below_titles(sample: Sequence[Row], index: int) -> bool:
    """Whether the rows above this one can be dropped as titles, with no name among them."""
    width = _filled(sample[index][1])
    for _, cells in sample[:index]:
        files = [cell for cell in cells if columns.is_data_file(cell)]
        if _filled(cells) < width:
            if any(" " not in cell for cell in files):
                return False
        elif files or not any(map(columns.holds_files, by_column(sample[index + 1 : index + 11]))):
            return False
        elif width == 1 and " " not in "".join(cells):
            return False  # a lone word above a lone heading may be a name such as LICENSE
    return True


def _header_by_contrast(sample: Sequence[Row], base: ListBase) -> Row:
    """Finds a header in unknown words, which might instead be a file such as LICENSE."""
    every = _columns([], sample)
    chosen = columns.choose(every, base)
    names = chosen.cells
    first = next((i for i, name in enumerate(names) if columns.has_extension(name)), 0)
    if not 0 < first <= _MAX_TITLE_ROWS or not columns.holds_files(names[first:]):
        return NO_HEADER
    row, name = sample[first - 1], names[first - 1]
    if not name or "/" in name:
        return NO_HEADER
    others = [(c.cells[first - 1], c.cells[first:]) for c in every if c is not chosen]
    if _below_titles(sample, first - 1) and any(_heads(*other) for other in others):
        return row
    if not all(columns.has_extension(name) for name in names[first:] if name):
        return NO_HEADER  # names without an extension are usual in this list
    if any(cell and cell in values for cell, values in others):
        return NO_HEADER  # the row shares a label with those below
    check_decoded(name, row[0])
    raise UsageError(
        f"row {row[0]} could be a header or a file's name. Add --column {shown(name)} if it is "
        f"a header, or --column {every.index(chosen) + 1} if it is a name."
    )


def _heads(cell: str, values: Sequence[str]) -> bool:
    if not cell or cell in values or re.fullmatch(_NUMBER, cell):
        return False
    numbers = all(re.fullmatch(_NUMBER, value) for value in values)
    return numbers or re.fullmatch(_OTHER_HEADINGS, cell) is not None

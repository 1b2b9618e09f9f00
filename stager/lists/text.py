"""Text lists: a name on each line, a tool's listing, or a table with a delimiter or spaces."""

import csv
import io
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import Any

from stager.errors import UsageError
from stager.lists import columns, limits, listings
from stager.lists.columns import NO_HEADER, CellTable, Row, find_header, locate_header, usual_width
from stager.lists.content import FORMATS, split_lines
from stager.lists.names import ListBase, shown
from stager.lists.query import Query, position
from stager.lists.rows import Block, Column, Table, is_blank

_DELIMITERS = "\t;,|"  # the rarer in names, the earlier
_ONE_COLUMN = "\x1f"  # a delimiter that no line holds
_TABLE_SUFFIXES = (".csv", ".tsv", ".tab", ".psv")
_SURE_HEADING = r"(?i)(file|blob|image)?[ _]?(path|url)|(file|blob)[ _]?name"
_FILE_THEN_MORE = rf"(.{{1,1024}}?{columns.DATA_EXTENSION})(?: +(.*))?"
_CONTROL = r"[\x01-\x08\x0e-\x19\x1c-\x1f]"

csv.field_size_limit(max(csv.field_size_limit(), limits.MAX_LINE))


def text_table(texts: Iterator[str], suffix: str, query: Query, base: ListBase) -> Table:
    start, head = _head(texts)
    if len(re.findall(_CONTROL, head[:4096])) > max(3, len(head[:4096]) // 50):
        raise UsageError(f"it is not text. {FORMATS}")
    delimiter = None
    if stated := re.match(r'(?i)"?sep=([^"\w\r\n])"?[,;\t ]*(\r\n?|\n|$)', head):  # Excel's hint
        delimiter, start, head = stated[1], start + 1, head[stated.end() :]
    filled = (row for row in enumerate(split_lines(head), start) if row[1].strip())
    lines, texts = dict(islice(filled, limits.SAMPLE_ROWS)), chain([head], texts)
    if form := listings.find_line_format(list(lines.values())):
        return Table(form.columns(lines.values()), _by_line(start, texts, form.row_of))
    is_table = suffix in _TABLE_SUFFIXES
    if delimiter := delimiter or _find_delimiter(start, head, is_table, query):
        sample, blocks = _sample(start, head, delimiter), _Csv(start, texts, delimiter).blocks()
        if not sample and not all(is_blank(list(rows)) for _, rows in blocks):
            raise UsageError("it has no whole row near its top. Remove what precedes the header.")
        return CellTable(sample, locate_header(sample, query, base), blocks, delimiter)
    if split := _space_splitter([line.strip() for line in lines.values()], query):
        sample = [(row, split(line)) for row, line in lines.items()]
        top, header = locate_header(sample, query, base)
        # CelebA and R give the names no heading, and spaces cannot show an empty one.
        is_short = header and all(len(cells) == len(header) + 1 for n, cells in sample if n > top)
        if is_short and not (columns.suggests_path(header[0]) or header[0] in query.name_columns()):
            header = ["", *header]
        return CellTable(sample, (top, header), _by_line(start, texts, split), " ")
    sample = [(row, [name]) for row, line in lines.items() if (name := _unquoted(line.strip()))]
    names = [name for _, (name,) in sample]
    if is_table or query.headings():
        found = locate_header(sample, query, base)
    else:  # plain text has no header unless it is beyond doubt, since that line is not staged
        is_sure = names and re.fullmatch(_SURE_HEADING, names[0]) and not query.templates()
        found = sample[0] if is_sure and all(map(columns.has_extension, names[1:])) else NO_HEADER
    if names and found == NO_HEADER:
        return Table([Column("", (), names)], _names(start, texts))
    return CellTable(sample, found, ((n, [[x] for x in rows]) for n, rows in _names(start, texts)))


def _head(texts: Iterator[str]) -> tuple[int, str]:
    """Enough lines to judge the list by, from the first that is not blank, and its number."""
    start, head = 1, ""
    for text in texts:
        if not head and (blank := re.match(r"\s*[\r\n]", text)):
            start, text = start + len(split_lines(blank[0])), text[blank.end() :]
            limits.check_rows(start)
        head += text
        lines = split_lines(head)
        if len(lines) - lines.count("") > limits.SAMPLE_ROWS or len(head) > limits.BLOCK_CHARACTERS:
            break
    return start, head


def _by_line(first: int, texts: Iterable[str], row_of: Callable[[str], Any]) -> Iterator[Block]:
    for lines in map(split_lines, texts):
        yield range(first, first + len(lines)), list(map(row_of, lines))
        first += len(lines)


def _names(first: int, texts: Iterable[str]) -> Iterator[Block]:
    for text in texts:
        rows = split_lines(text)
        if not text.isascii() or any(mark in text for mark in ' \t\f"'):
            rows = list(map(str.strip, rows))
        yield range(first, first + len(rows)), list(map(_unquoted, rows)) if '"' in text else rows
        first += len(rows)


def _unquoted(cell: str) -> str:
    is_quoted = cell.startswith('"') and re.fullmatch(r'"(?:[^"]++|"")*+"', cell)
    return cell[1:-1].replace('""', '"') if is_quoted else cell


class _Csv:
    """The csv module's rows, with a guard against a quote that swallows later ones.

    Many programs write tabs and bars with no quoting at all. There, a quote that does not close
    properly is only a character. Among commas and semicolons it is an error.
    """

    def __init__(self, first: int, texts: Iterator[str], delimiter: str) -> None:
        self._number, self._texts, self._delimiter = first, texts, delimiter
        self._is_lenient = delimiter in "\t|"
        mark = re.escape(delimiter)
        self._padding = re.compile(rf" (?![^{mark}\r\n])")
        self._lines: deque[str] = deque()
        self._width = 0  # of the last row
        # A cell that needs its quotes shows that the writer quotes. `5" nail` and `"Hi"` do not.
        self._needs_quotes = re.compile(rf'(?m)(^|[{mark}]) *"[^"]*([{mark}\n]|"")')
        self._is_quoting = False

    def blocks(self) -> Iterator[Block]:
        for text in self._texts:
            if rows := self._in_bulk(text):
                yield range(self._number, self._number + len(rows)), rows
                self._number += len(rows)
                self._width = len(rows[-1])
                self._note_quoting(text)
                continue
            found = self.rows(text)
            while some := dict(islice(found, limits.SAMPLE_ROWS)):
                yield list(some), list(some.values())

    def _note_quoting(self, text: str) -> None:
        if not self._is_quoting and '"' in text:
            self._is_quoting = bool(self._needs_quotes.search(text))

    def _reader(self, lines: Iterable[str], *, strict: bool = True) -> Iterator[list[str]]:
        return csv.reader(lines, delimiter=self._delimiter, skipinitialspace=True, strict=strict)

    def _in_bulk(self, text: str) -> list[list[str]] | None:
        """The rows, if each is plainly one line."""
        lines = text.removesuffix("\n").split("\n")  # the csv module drops a last CR
        if not any(mark in text for mark in '"\r \t\xa0\u3000' if mark != self._delimiter):
            return [line.split(self._delimiter) for line in lines]
        try:
            rows = list(self._reader(lines))
        except csv.Error:
            return None
        may_be_stray = self._is_lenient and '"' in text and set(map(len, rows)) != {self._width}
        if len(rows) < len(lines) or may_be_stray:
            return None
        spaces = "\t\xa0\u3000".replace(self._delimiter, "")
        if any(space in text for space in spaces) or (" " in text and self._padding.search(text)):
            return list(map(_stripped, rows, lines))
        return rows

    def rows(self, text: str) -> Iterator[Row]:
        """The rows that begin in `text`, and in any further text that the last one runs into."""
        self._lines.extend(io.StringIO(text, newline=""))
        while self._lines:
            taken = [self._lines.popleft()]
            yield self._number, (cells := self._row(taken))
            self._number += len(taken)
            self._width = len(cells) if len(cells) > 1 else self._width

    def _row(self, taken: list[str]) -> list[str]:
        """The cells of the row that begins with this line. Adds the other lines that it takes."""
        line = taken[0]
        literal = [_unquoted(cell.strip()) for cell in line.split(self._delimiter)]
        if '"' not in line:
            return literal
        try:
            cells = next(self._reader(self._continued(taken)))
        except csv.Error:
            cells = []
        if self._is_lenient and (not cells or len(cells) < self._width == len(literal)):
            while len(taken) > 1:
                self._lines.appendleft(taken.pop())
            return literal
        if not cells:  # text may follow a closing quote, as in `"5" nail`
            is_short = len(line) < limits.MAX_LINE
            cells, *after = self._reader([line, ""] if is_short else [""], strict=False)
            if not after or len(taken) > 1:
                raise UsageError(
                    f"a quote on line {self._number} is not closed. Close it or remove it."
                )
        for later in () if self._is_quoting else taken[1:]:
            if self._is_like(line, later):
                raise UsageError(
                    f"the quote on line {self._number} has two readings: {shown(later.strip())} "
                    "is part of a quoted cell, or a row of its own. Remove the quote if it is a "
                    "row, or save the list with every cell quoted."
                )
        self._note_quoting("".join(taken))
        return _stripped(cells, "".join(taken))

    def _continued(self, taken: list[str]) -> Iterator[str]:
        """The lines of a row, which the csv module asks for one by one."""
        size = 0
        while (size := size + len(taken[-1])) <= limits.MAX_LINE:
            yield taken[-1]
            if not self._lines:
                self._lines.extend(io.StringIO(next(self._texts, ""), newline=""))
            if not self._lines or (self._is_lenient and self._is_like(taken[0], self._lines[0])):
                return
            taken.append(self._lines.popleft())

    def _is_like(self, opening: str, later: str) -> bool:
        """Whether a later line looks like the row in which the quote opened."""
        above, below = opening.split(self._delimiter), later.split(self._delimiter)
        pairs = [(a, b) for a, b in zip(above, below, strict=False) if not a.startswith('"')]
        if len(below) > 1 and any(columns.are_alike(*pair) for pair in pairs):
            return True
        is_as_wide = len(above) == len(below) and self._width in (0, len(above))
        has_files = any(all(map(columns.is_data_file, pair)) for pair in pairs)
        has_ids = len(below) > 1 and _are_ids(above[0], below[0])
        has_ids = has_ids and not below[1].startswith(" ")  # as in prose
        return is_as_wide and (bool(pairs) if self._is_lenient else has_files or has_ids)


def _are_ids(one: str, later: str) -> bool:
    """Row numbers that follow each other, or long numbers of one length."""
    if not all(re.fullmatch(r"[0-9]{1,30}", each) for each in (one, later)):
        return False
    return int(later) == int(one) + 1 or len(one) == len(later) > 3


def _stripped(cells: list[str], source: str) -> list[str]:
    """Spaces around a cell count only inside its quotes."""
    bare = list(map(str.strip, cells))
    if '"' not in source or bare == cells:
        return bare
    return [
        cell if '"' + cell.replace('"', '""') + '"' in source else cell.strip() for cell in cells
    ]


def _sample(start: int, head: str, delimiter: str) -> list[Row]:
    """The delimiter may be the wrong one. If it is not, the reading will say what is wrong."""
    sample: list[Row] = []
    with suppress(UsageError):
        rows = _Csv(start, iter(()), delimiter).rows(head)
        sample.extend(islice((row for row in rows if not is_blank(row[1])), limits.SAMPLE_ROWS))
        return sample
    rows = _Csv(start, iter(()), delimiter).rows(head.replace('"', ""))
    return sample if len(sample) > 1 else list(islice((r for r in rows if any(r[1])), 2))


def _find_delimiter(start: int, head: str, is_table: bool, query: Query) -> str | None:
    """The delimiter with the best evidence, or None where each line is one name."""
    text = head if is_table else "\n".join(map(str.strip, split_lines(head)))
    scores = {}
    for delimiter in (each for each in _DELIMITERS if each in text):
        sample = _sample(start, head, delimiter)
        split = [cells for _, cells in sample if len(cells) > 1]
        width = len(find_header(sample, query)[1])
        usual = width or usual_width(sample)
        share = sum(len(cells) == usual for cells in split) / max(1, len(sample))
        # `a.jpg,cat` is a row, but `Smith, John.jpg` may well be a name.
        files = sum(any(map(columns.is_data_file, cells[:-1])) for cells in split)
        follows_files = 2 * files > len(split if is_table else sample)
        has_boxes = all(_starts_with_file(cells[0]) for cells in split)  # `a.jpg 10,20,30,40`
        is_expected = is_table or (query.used_columns() and not has_boxes)
        is_regular = bool(is_expected and not width and (share >= 0.8 or not sample))
        evidence = width > 1, follows_files, is_regular, delimiter == "\t" and bool(split)
        if any(evidence):
            is_prose = 2 * text.count(delimiter + " ") >= text.count(delimiter)
            scores[delimiter] = evidence[:3], share, width, not is_prose
    # A CSV of one column still follows the rules of CSV, where a quote must close.
    otherwise = _ONE_COLUMN if is_table and re.search(r'(?m)^ *"', text) else None
    return max(scores, key=scores.__getitem__, default=otherwise)


def _starts_with_file(line: str) -> bool:
    found = re.fullmatch(_FILE_THEN_MORE, line)
    if not found or not found[2] or _unquoted(line) != line:
        return False
    # `a.jpg (1).xmp` is one name. Two files, as in `a.jpg a.png`, are asked about.
    return " " in found[2] or columns.is_data_file(line) or not columns.has_extension(line)


def _space_splitter(lines: list[str], query: Query) -> Callable[[str], list[str]] | None:
    """How to split at spaces, or None where they are part of the names."""
    words = [line.split(maxsplit=limits.MAX_COLUMNS) for line in lines]
    places = [position(name) for name in query.name_columns()]
    # The top two lines may be a count and a header. An image without boxes has its name alone.
    body = lines[2:] if len(lines) > 3 else lines[-2:]
    longer = [line for line in body if _starts_with_file(line) or not columns.is_data_file(line)]
    has_file_first = 2 * len(longer) > len(body) and all(map(_starts_with_file, longer))
    if has_file_first and (not any(places) or any(columns.is_data_file(row[0]) for row in words)):
        return _split_after_file
    last = max((position(name) or 0 for name in query.used_columns()), default=0)
    width = max(min((len(row) for row in words if len(row) > 1), default=1), last + 1)
    has_header = len(find_header(list(enumerate(words[:2])), query)[1]) > 1 and query.headings()
    # True of `2008_000123 -1` and `84-121 GO ON`, but not of `my cat` or `01 a.mp3`.
    has_codes = 0 in places and all(
        len(row) > 1 and re.search(r"[\d/_.]", row[0]) and not columns.has_extension(row[-1])
        for row in words
    )
    if not (last or has_header or has_codes) or width > max(map(len, words), default=0):
        return None
    # The last column takes the rest of the line, so that it may hold spaces.
    return lambda line: list(map(_unquoted, line.strip().split(maxsplit=width - 1)))


def _split_after_file(line: str) -> list[str]:
    """A leading name runs to its extension, so that it may hold spaces."""
    if found := re.fullmatch(_FILE_THEN_MORE, line.strip()):
        return [found[1], *(found[2] or "").split(maxsplit=limits.MAX_COLUMNS)]
    return line.split(maxsplit=limits.MAX_COLUMNS)

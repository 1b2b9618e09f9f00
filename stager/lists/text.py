"""Text lists: a name on each line, a tool's listing, or a table with a delimiter or spaces."""

import csv
import io
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice, takewhile
from typing import Any

from stager.errors import UsageError
from stager.lists import columns, limits, listings, tables
from stager.lists.content import FORMATS, split_lines
from stager.lists.names import ListBase, shown
from stager.lists.query import Query, position
from stager.lists.rows import Block, Column, Table, is_blank
from stager.lists.tables import NO_HEADER, Row

_DELIMITERS = "\t;,|"  # the rarer in names, the earlier
_ONE_COLUMN = "\x1f"  # a delimiter that no line holds
_TABLE_SUFFIXES = (".csv", ".tsv", ".tab", ".psv")
_SURE_HEADING = r"(?i)(file|blob|image)?[ _]?(path|url)|(file|blob)[ _]?name"
_FILE_THEN_MORE = rf"(.{{1,1024}}?{columns.DATA_EXTENSION})(?: +(.*))?"
_CONTROL = r"[\x01-\x08\x0e-\x19\x1c-\x1f]"

csv.field_size_limit(max(csv.field_size_limit(), limits.MAX_LINE))


def text_table(texts: Iterator[str], suffix: str, query: Query, base: ListBase) -> Table | None:
    start, head = _head(texts)
    if len(re.findall(_CONTROL, head[:4096])) > max(3, len(head[:4096]) // 50):
        raise UsageError(f"it is not text. {FORMATS}")
    delimiter = None
    if stated := re.match(r'(?i)"?sep=([^"\w\r\n])"?[,;\t ]*(\r\n?|\n|$)', head):  # Excel's hint
        delimiter, start, head = stated[1], start + 1, head[stated.end() :]
    filled = (row for row in enumerate(split_lines(head), start) if row[1].strip())
    if not (lines := dict(islice(filled, limits.SAMPLE_ROWS))):
        return None
    texts = chain([head], texts)
    if form := listings.find_line_format(list(lines.values())):
        return Table(form.columns(lines.values()), _by_line(start, texts, form.row_of))
    is_table = suffix in _TABLE_SUFFIXES or delimiter is not None
    if delimiter := delimiter or _find_delimiter(start, head, is_table, query):
        blocks = _Delimited(start, texts, delimiter).blocks()
        if sample := _sample(start, head, delimiter):
            return tables.CellTable(sample, tables.locate_header(sample, query, base), blocks)
        if not all(is_blank(list(rows)) for _, rows in blocks):
            raise UsageError("it has no whole row near its top. Remove what precedes the header.")
        return None
    if split := _space_splitter([line.strip() for line in lines.values()], query):
        sample = [(row, split(line)) for row, line in lines.items()]
        header = _spaced_header(sample, query, base)
        return tables.CellTable(sample, header, _by_line(start, texts, split))
    return _one_column(start, texts, lines, is_table or bool(query.headings()), query, base)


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


def _unquoted(cell: str) -> str:
    is_quoted = cell.startswith('"') and re.fullmatch(r'"(?:[^"]++|"")*+"', cell)
    return cell[1:-1].replace('""', '"') if is_quoted else cell


def _one_column(
    start: int,
    texts: Iterator[str],
    lines: dict[int, str],
    may_have_header: bool,
    query: Query,
    base: ListBase,
) -> Table | None:
    sample = [(row, [name]) for row, line in lines.items() if (name := _unquoted(line.strip()))]
    if not sample:
        return None
    first, *rest = names = [name for _, (name,) in sample]
    # Plain text has no header unless it is beyond doubt: a line taken for one is not staged.
    is_sure = re.fullmatch(_SURE_HEADING, first) and all(map(columns.has_extension, rest))
    header = sample[0] if is_sure and not query.templates() else NO_HEADER
    if may_have_header:
        header = tables.locate_header(sample, query, base)

    def blocks() -> Iterator[Block]:
        first = start
        for text in texts:
            rows = split_lines(text)
            if not text.isascii() or any(mark in text for mark in ' \t\f"'):
                rows = list(map(str.strip, rows))
            yield (
                range(first, first + len(rows)),
                list(map(_unquoted, rows)) if '"' in text else rows,
            )
            first += len(rows)

    if header == NO_HEADER:
        return Table([Column("", (), names)], blocks())
    cells = ((numbers, [[name] for name in rows]) for numbers, rows in blocks())
    return tables.CellTable(sample, header, cells)


class _Delimited:
    """The csv module's rows, with a guard against a quote that swallows later ones.

    Transcripts and captions are often written with no quoting at all, and then a quote is only a
    character. The lines that it would swallow tell: if they look like rows, they are rows.
    """

    def __init__(self, first: int, texts: Iterator[str], delimiter: str) -> None:
        self._number, self._texts, self._delimiter = first, texts, delimiter
        self._lenient = delimiter in "\t|"  # rare in text, so that many programs never quote
        self._padded = re.compile(rf" (?![^{re.escape(delimiter)}\r\n])")
        self._lines: deque[str] = deque()
        self._width = 0  # of the last row
        self._has_quoted = False  # whether an earlier row had a properly quoted cell

    def blocks(self) -> Iterator[Block]:
        for text in self._texts:
            if rows := self._in_bulk(text):
                yield range(self._number, self._number + len(rows)), rows
                self._number += len(rows)
                continue
            found = self.rows(text)
            while some := dict(islice(found, limits.SAMPLE_ROWS)):
                yield list(some), list(some.values())

    def _reader(self, lines: Iterable[str], *, strict: bool = True) -> Iterator[list[str]]:
        return csv.reader(lines, delimiter=self._delimiter, skipinitialspace=True, strict=strict)

    def _in_bulk(self, text: str) -> list[list[str]] | None:
        """The rows, if each is plainly one line."""
        lines = text.removesuffix("\n").split("\n")  # the csv module drops a last CR
        try:
            if '"' in text or "\r" in text or " " in text:
                rows = list(self._reader(lines))
            else:
                rows = [line.split(self._delimiter) for line in lines]
        except csv.Error:
            return None
        if len(rows) < len(lines):
            return None
        if '"' in text:
            if self._lenient and set(map(len, rows)) != {self._width}:
                return None
            self._has_quoted = True
        self._width = len(rows[-1]) if len(rows[-1]) > 1 else self._width
        spaces = "\t\xa0\u3000".replace(self._delimiter, "")
        if any(space in text for space in spaces) or (" " in text and self._padded.search(text)):
            return list(map(_stripped, rows, lines))
        return rows

    def rows(self, text: str) -> Iterator[Row]:
        """The rows that begin in `text`, and in any further text that the last one runs into."""
        self._lines.extend(io.StringIO(text, newline=""))
        while self._lines:
            cells, length = self._row()
            yield self._number, cells
            self._number += length
            self._width = len(cells) if len(cells) > 1 else self._width

    def _row(self) -> tuple[list[str], int]:
        """The next row's cells, and how many lines it takes."""
        line = self._lines.popleft()
        literal = [_unquoted(cell.strip()) for cell in line.split(self._delimiter)]
        if '"' not in line:
            return literal, 1
        taken = [line]
        try:
            cells = next(self._reader(self._continued(taken)))
        except csv.Error:
            if self._lenient:
                self._lines.extendleft(reversed(taken[1:]))
                return literal, 1
            if len(taken) > 1 or len(line) > limits.MAX_LINE:
                raise self._unclosed() from None
            # Text may follow a closing quote, as in `"5" nail`.
            cells, *after = self._reader([line, ""], strict=False)
            if not after:
                raise self._unclosed() from None
        if self._lenient and len(taken) == 1 and len(cells) < self._width == len(literal):
            return literal, 1
        for later in () if self._lenient or self._has_quoted else taken[1:]:
            if self._looks_like_a_row(later, line):
                raise UsageError(
                    f"the quote on line {self._number} has two readings: {shown(later.strip())} "
                    "is part of a quoted cell, or a row of its own. Remove the quote if it is a "
                    "row, or save the list with every cell quoted."
                )
        self._has_quoted = True
        return _stripped(cells, "".join(taken)), len(taken)

    def _unclosed(self) -> UsageError:
        return UsageError(f"a quote on line {self._number} is not closed. Close it or remove it.")

    def _continued(self, taken: list[str]) -> Iterator[str]:
        """The lines of the row that `taken` begins, which the csv module asks for one by one."""
        size = 0
        while (size := size + len(taken[-1])) <= limits.MAX_LINE:
            yield taken[-1]
            if not self._lines:
                self._lines.extend(io.StringIO(next(self._texts, ""), newline=""))
            if not self._lines:
                return
            if self._lenient and self._looks_like_a_row(self._lines[0], taken[0]):
                return
            taken.append(self._lines.popleft())

    def _looks_like_a_row(self, line: str, opening: str) -> bool:
        """Whether a later line has the shape of the one on which the quote opened."""
        above, below = opening.split(self._delimiter), line.split(self._delimiter)
        # Unquoted text may hold delimiters, and a row may leave out its last cells.
        before_quote = takewhile(lambda cell: '"' not in cell, above)
        if any(map(columns.are_alike, before_quote, below[:-1])):
            return True
        is_all_quoted = all(cell.startswith('"') for cell in above)
        if is_all_quoted or len(below) != len(above) or self._width not in (0, len(above)):
            return False
        pairs = zip(above, below, strict=True)
        under_files = [b for a, b in pairs if '"' not in a and columns.has_extension(a.strip())]
        if under_files:
            return any(columns.has_extension(cell.strip()) for cell in under_files)
        return self._lenient and len(above) > 1


def _stripped(cells: list[str], source: str) -> list[str]:
    """Spaces around a cell count only inside its quotes."""
    bare = list(map(str.strip, cells))
    if '"' not in source or bare == cells:
        return bare
    quoted = ('"' + cell.replace('"', '""') + '"' in source for cell in cells)
    return [cell if kept else cell.strip() for cell, kept in zip(cells, quoted, strict=True)]


def _sample(start: int, head: str, delimiter: str) -> list[Row]:
    sample: list[Row] = []
    # The delimiter may be the wrong one. If it is not, the reading will say what is wrong.
    for text, most in ((head, limits.SAMPLE_ROWS), (head.replace('"', ""), 2)):
        with suppress(UsageError):
            after = sample[-1][0] if sample else 0
            rows = _Delimited(start, iter(()), delimiter).rows(text)
            for row in islice((r for r in rows if r[0] > after and not is_blank(r[1])), most):
                sample.append(row)
            break
    return sample


def _find_delimiter(start: int, head: str, is_table: bool, query: Query) -> str | None:
    """The delimiter with the best evidence, or None where each line is one name."""
    text = head if is_table else "\n".join(map(str.strip, split_lines(head)))
    scores = {}
    for delimiter in (each for each in _DELIMITERS if each in text):
        sample = _sample(start, head, delimiter)
        width = len((tables.find_header(sample, query) or NO_HEADER)[1])
        scores[delimiter] = (
            _evidence(sample, delimiter, width, is_table, query),
            sum(len(cells) == width for _, cells in sample) / max(1, len(sample)),
            width,
            2 * text.count(delimiter + " ") < text.count(delimiter),  # unlike commas in prose
        )
    best = max(scores, key=scores.__getitem__, default=None)
    if best is not None and scores[best][0]:
        return best
    # One column, but by the rules of CSV, where a quote must close.
    return _ONE_COLUMN if is_table and re.search(r'(?m)^ *"', text) else None


def _evidence(sample: list[Row], delimiter: str, width: int, is_table: bool, query: Query) -> int:
    """From 5 for a header of this width down to 0 where the delimiter is just a character."""
    split = [row for row in sample if len(row[1]) > 1]
    if not split:
        return int(is_table and not sample)  # nothing but delimiters
    if width > 1:
        return 5
    usual = tables.usual_width(split)
    is_regular = sum(len(cells) == usual for _, cells in split) >= 0.8 * len(sample)
    # `a.jpg,cat` is a row, but `Smith, John.jpg` may well be a name.
    leading = tables.by_column([(row, cells[:-1]) for row, cells in split])
    after_file = any(2 * sum(map(columns.is_data_file, cells)) > len(split) for cells in leading)
    if after_file and (is_table or is_regular or len(split) == len(sample)):
        return 4 if is_regular else 3
    if not is_table and delimiter in ",;" and all(_starts_with_file(c[0]) for _, c in split):
        return 0  # `a.jpg 10,20,30,40`
    if is_regular and not width and (is_table or query.used_columns() or delimiter == "\t"):
        return 2
    return int(delimiter == "\t")  # no blob's name holds a tab


def _starts_with_file(line: str) -> bool:
    found = re.fullmatch(_FILE_THEN_MORE, line)
    if not found or not found[2] or _unquoted(line) != line:
        return False
    # `a.jpg (1).xmp` is one name. Two files, as in `a.jpg a.png`, are asked about.
    return " " in found[2] or columns.is_data_file(line) or not columns.has_extension(line)


def _space_splitter(lines: list[str], query: Query) -> Callable[[str], list[str]] | None:
    """How to split at spaces, or None where they are part of the names."""
    words = [line.split(maxsplit=limits.MAX_COLUMNS) for line in lines]
    numbers = [position(name) or 0 for name in query.used_columns()]
    names_come_later = any(position(name) for name in query.name_columns())
    # Up to two lines at the top may be a count and a header.
    body = lines[2:] if len(lines) > 3 else lines[-2:]
    # An image without boxes has its name alone.
    longer = [line for line in body if _starts_with_file(line) or not columns.is_data_file(line)]
    has_file_first = 2 * len(longer) > len(body) and all(map(_starts_with_file, longer))
    if has_file_first and (
        not names_come_later or any(columns.is_data_file(row[0]) for row in words)
    ):
        return _split_after_file
    asked = query.headings()
    has_header = any(
        len(row) > 1 and columns.same_heading(word, name)
        for row in words[:2]
        for word in row
        for name in asked
    )
    asks_first = 0 in map(position, query.name_columns())
    has_fields = asks_first and all(map(_starts_with_field, words))
    if not (any(numbers) or has_header or has_fields):
        return None
    width = max(
        min((len(row) for row in words if len(row) > 1), default=1), max(numbers, default=0) + 1
    )
    if width > max(map(len, words)):
        return None
    # The last column takes the rest of the line, so that it may hold spaces.
    return lambda line: list(map(_unquoted, line.strip().split(maxsplit=width - 1)))


def _spaced_header(sample: list[Row], query: Query, base: ListBase) -> Row:
    """CelebA and R give the names no heading, and spaces cannot show an empty one."""
    number, header = tables.locate_header(sample, query, base)
    body = [cells for row, cells in sample if row > number]
    is_short = header and all(len(cells) == len(header) + 1 for cells in body)
    if is_short and not (columns.suggests_path(header[0]) or header[0] in query.name_columns()):
        return number, ["", *header]
    return number, header


def _starts_with_field(words: list[str]) -> bool:
    """True of `2008_000123 -1` and `84-121 GO ON`, but not of `my cat` or `01 a.mp3`."""
    is_code = re.search(r"[\d/_.]", words[0]) is not None
    return len(words) > 1 and is_code and not columns.has_extension(words[-1])


def _split_after_file(line: str) -> list[str]:
    """A leading name runs to its extension, so that it may hold spaces."""
    if found := re.fullmatch(_FILE_THEN_MORE, line.strip()):
        return [found[1], *(found[2] or "").split(maxsplit=limits.MAX_COLUMNS)]
    return line.split(maxsplit=limits.MAX_COLUMNS)

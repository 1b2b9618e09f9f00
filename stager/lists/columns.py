"""Where a table's header is, and which column holds the names, judged by its first rows."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import zip_longest
from typing import Any

from stager.errors import UsageError
from stager.lists import limits
from stager.lists.content import ENCODING_ADVICE, UNDECODED
from stager.lists.names import ListBase, check_decoded, shown, to_entry
from stager.lists.query import Query, position
from stager.lists.rows import Block, Column, Path, Skipped, Table, cell_text, dotted, is_blank

Row = tuple[int, list[str]]  # its number and its cells
NO_HEADER: Row = (0, [])
STARS = " In a path, * takes every value of an object, and *~ every key."

# Patterns are compiled on first use: a plain list needs few of them.
_WORD = r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])"
# No digits: `file1` and `image_001` are themselves names.
_HEADING = r"([^\W\d]|[ #:*()-]){1,48}|(?i:(file|image|blob)\.(path|name|url))"
_PATH_WORDS = (
    r"(.* )?((file|blob|image|img|rel|full)?(path|url|uri)|file|blob|fname|(file|blob) ?name)s?"
    r"|source ref|(object|blob) key|dateiname|datei|pfad|fichier|chemin|archivo|ruta"
)
_MEDIA_WORDS = (
    r"(image|img|photo|picture|video|audio|frame|mask|document|object)s?( ?name)?"
    r"|names?|full ?name|key|location|src|(url|uri) [a-z]+"
)
# Headings that mean the row's own file. `mask_path` is not among them.
_OWN_FILE = (
    r"((file|blob|image|img|audio|video|object|rel|relative|full|abs|absolute) ?)*"
    r"(path|url|uri|key)|(file|full) ?name|file|location"
)
_MAIN = r"(image|img|photo|picture|video|audio)( id| name| path)?"
_COMPANION = r"\b(mask|depth|seg|segmentation|label|annotation|thumbnail|conditioning)s?\b"
_OTHER_HEADINGS = (
    r"(?i)((image|img|file|audio|video)[ _]?)?(id|index)"
    r"|name|labels?|target|class|category|size|split|date|width|height|caption"
)
_EXTENSION = r"[^@]\.([A-Za-z][A-Za-z0-9]{0,10}|7z|3gp)(\?\S*)?$"
DATA_EXTENSION = (
    r"\.(?i:jpe?g|png|gif|bmp|tiff?|webp|heic|exr|dng|dcm|nii|svs|mp[34]|avi|mov|mkv|webm|wav"
    r"|flac|ogg|txt|[ct]sv|jsonl?|xml|ya?ml|pdf|parquet|np[yz]|pth?|pkl|h5|hdf5|bin|dat|mat|nc"
    r"|tfrecords?|safetensors|ply|pcd|la[sz]|tar|t?gz|zip|zst|opus|m4a|sph|jp2)"
)
_DATA_FILE = DATA_EXTENSION + r"(\?\S*)?$"
_NESTED = r"[^\W\d_][^/\\]*[/\\]|[/\\][^/\\]*[^\W\d_]"  # a slash and a letter: not a date
_MAX_TITLE_ROWS = 30
MOST_WATCHED = 20
_TAIL = 300  # of a cell is enough to judge it; a SAS is shorter


def key(column: Column) -> str:
    """A nested column is judged by the last part of its heading."""
    return column.heading if says_path(column.heading) else column.heading.rpartition(".")[2]


def _words(heading: str) -> str:
    if not re.fullmatch(_HEADING, heading):
        return ""
    return " ".join(re.findall(_WORD, re.sub(r"\(.*\)", "", heading))).lower()


def says_path(heading: str) -> bool:
    """Whether a heading can only mean file names: `path`, `File Name`, `image_url`."""
    return re.fullmatch(_PATH_WORDS, _words(heading)) is not None


def suggests_path(heading: str) -> bool:
    """Also headings that often do: `name`, `image`."""
    return says_path(heading) or re.fullmatch(_MEDIA_WORDS, _words(heading)) is not None


def has_extension(cell: str) -> bool:
    return _found(_EXTENSION, cell) and not says_path(cell)


def is_data_file(cell: str) -> bool:
    """Stricter than `has_extension`, which `J.Smith` and `example.com` pass."""
    return _found(_DATA_FILE, cell)


def are_alike(cell: str, other: str) -> bool:
    """Whether two cells are files of one kind, or identifiers of one shape, like `LJ01-7`."""
    cell, other = cell.strip()[-_TAIL:], other.strip()[-_TAIL:]
    if has_extension(cell):
        return has_extension(other) and cell.rpartition(".")[2] == other.rpartition(".")[2]
    mine, theirs = (re.sub(r"\d+", "0", re.sub(r"[^\W\d]+", "a", one)) for one in (cell, other))
    return "0" in mine and "a" in mine and mine == theirs


def _found(pattern: str, cell: str) -> bool:
    return re.search(pattern, cell.partition("?s")[0][-_TAIL:].strip()) is not None


def _mostly(pattern: str, cells: Sequence[str]) -> bool:
    filled = [cell for cell in cells if cell]
    return bool(filled) and 2 * sum(_found(pattern, cell) for cell in filled) >= len(filled)


def holds_files(cells: Sequence[str]) -> bool:
    return _mostly(_EXTENSION, cells)


def same_heading(heading: str, column: str) -> bool:
    return heading.strip().casefold() == column.strip().casefold()


def asked_for(columns: Sequence[Column], name: str, *, of_names: bool = False) -> Column | None:
    """Labels may have numbers for headings. For a column `of_names`, a number is its place."""
    found = [column for column in columns if column.heading == name]
    index = position(name)
    if index is not None and index < len(columns) and (of_names or not found):
        return columns[index]
    found = found or [column for column in columns if same_heading(column.heading, name)]
    if len(found) > 1:
        raise refusal(f"it has several columns {shown(name)}", columns)
    return found[0] if found else None


def choose(columns: Sequence[Column], base: ListBase) -> Column:
    """The one column that can hold the names."""
    filled = [column for column in columns if any(column.cells)]
    found = evident(columns) or [
        column
        for column in filled
        if suggests_path(key(column)) or holds_files(column.cells) or _mostly(_NESTED, column.cells)
    ]
    found = found or (filled if len(filled) == 1 else list(columns) if len(columns) == 1 else [])
    if len(found) == 1 and re.search(_COMPANION, _subject(found[0])):
        # Beside masks, the images themselves may be given by identifiers, or be blank so far.
        found = [*(column for column in columns if re.fullmatch(_MAIN, _subject(column))), *found]
    elif len(found) > 1:
        found = distinct(found, base)
    if len(found) != 1:
        trouble = "several columns could hold the names" if found else "no column of names is clear"
        raise refusal(trouble, columns, found)
    return found[0]


def undecided(columns: Sequence[Column], chosen: Column) -> list[Column]:
    """The others that are blank so far, or the same as the chosen one."""
    others = (column for column in columns if column is not chosen)
    return [c for c in others if not any(c.cells) or c.cells == chosen.cells][:MOST_WATCHED]


def confirm(columns: Sequence[Column], chosen: Path, rival: Path, base: ListBase) -> None:
    """Refuses if later cells show that the rival names other files. Notes have spaces."""
    pair = [column for column in columns if column.path in (chosen, rival)]
    late = [cell for column in pair if column.path == rival for cell in column.cells]
    are_files = _mostly(rf"^\S*{_DATA_FILE}", late) and all(holds_files(c.cells) for c in pair)
    if are_files and len(distinct(pair, base)) > 1:
        raise refusal("several columns could hold the names", columns, pair)


def evident(columns: Sequence[Column]) -> list[Column]:
    """The columns whose heading or cells can hardly be anything but file names."""
    found = [
        column
        for column in columns
        if _mostly(_DATA_FILE, column.cells)
        or (says_path(key(column)) and any(column.cells))
        or (suggests_path(key(column)) and (holds_files(column.cells) or _may_start_later(column)))
    ]
    if any(says_path(key(column)) for column in found):
        return found
    # A column that says so is likelier to be meant than the others, even if it is blank so far.
    return [column for column in columns if says_path(key(column)) or column in found]


def _may_start_later(column: Column) -> bool:
    """In a list that is sorted by class, more rows than the sample has may lack a mask."""
    is_sampled = len(column.cells) >= limits.SAMPLE_ROWS - _MAX_TITLE_ROWS
    return is_sampled and not any(column.cells) and bool(re.search(_COMPANION, _subject(column)))


def distinct(columns: Sequence[Column], base: ListBase) -> list[Column]:
    """Leaves out mirrors, and columns that only repeat or identify another's files."""
    found = [column for column in columns if not is_elsewhere(column, base)] or list(columns)
    if any(re.fullmatch(_OWN_FILE, _words(key(column))) and any(column.cells) for column in found):
        found = [column for column in found if not is_id(column)]
    if len(found) <= 40:
        names = [[to_entry(cell, 0, base).path for cell in column.cells] for column in found]
        # Of columns that agree, an identifier is the least sure to go on naming the files.
        for column, mine in sorted(zip(found, names, strict=True), key=lambda pair: is_id(pair[0])):
            ends = [name.rpartition("/")[2] for name in mine]
            is_own = re.fullmatch(_OWN_FILE, _words(key(column)))
            if all(theirs == mine or (is_own and theirs == ends) for theirs in names):
                return [column]
    return found


def _subject(column: Column) -> str:
    """Hugging Face keeps the name of a `mask` in `mask.path`."""
    return _words(column.heading.removesuffix(".path").rpartition(".")[2])


def is_elsewhere(column: Column, base: ListBase) -> bool:
    """Whether the cells are URLs outside SOURCE, as a mirror's or a licence's are."""
    filled = [cell for cell in column.cells if cell]
    return bool(filled) and all(
        "://" in cell and to_entry(cell, 0, base).problem for cell in filled
    )


def is_id(column: Column) -> bool:
    return re.fullmatch(r"(file |image |img |audio |video )?id", _words(key(column))) is not None


def refusal(trouble: str, columns: Sequence[Column], offered: Sequence[Column] = ()) -> UsageError:
    starts = (text for column in columns for text in (column.heading, *column.cells[:1]))
    if not offered and any(UNDECODED in text for text in starts):
        trouble = f"its first row does not decode. {ENCODING_ADVICE} As read, {trouble}"
    offered, parts = offered or columns, []
    for column in offered[:40]:
        example = next(filter(None, column.cells), "")
        heading = f" {shown(column.heading)}" if column.heading else ""
        such_as = f" (such as {shown(example)})" if example else ""
        parts.append(f"{columns.index(column) + 1}{heading}{such_as}")
    more = f", and {len(offered) - 40} more" if len(offered) > 40 else ""
    stars = STARS if any(isinstance(step, str) for c in offered for step in c.path) else ""
    return UsageError(
        f"{trouble}. Choose one with --column, by heading or number, repeat it to take several, "
        f"or build names with --name: {', '.join(parts)}{more}.{stars}"
    )


def usual_width(rows: Sequence[Row]) -> int:
    widths = [len(cells) for _, cells in rows]
    return max(dict.fromkeys(widths), key=widths.count, default=0)


def columns_of(headings: Sequence[str], rows: Sequence[Row]) -> list[Column]:
    """A few rows that are too wide add no column."""
    width = max(len(headings), sorted(len(cells) for _, cells in rows)[len(rows) * 4 // 5])
    limits.check_columns(width)
    cells = list(zip_longest(*(cells[:width] for _, cells in rows), fillvalue=""))
    pairs = zip_longest(headings, cells, fillvalue="")
    return [Column(heading, (index,), each) for index, (heading, each) in enumerate(pairs)]


def find_header(sample: Sequence[Row], query: Query) -> Row:
    """The row above the first file that has a heading which was asked for, or which is known."""
    is_wide = any(_filled(cells) > 1 for _, cells in sample)
    top: list[Row] = []
    files: list[int] = []
    for number, cells in sample[: _MAX_TITLE_ROWS + 1]:
        if any(same_heading(cell, name) for name in query.headings() for cell in cells):
            return number, cells
        if not any(map(is_data_file, cells)):
            top.append((number, cells))
        elif not (is_wide and _filled(cells) == 1 and " " in "".join(cells)):  # "From labels.csv"
            files = [index for index, cell in enumerate(cells) if is_data_file(cell)]
            break
    if not (files and is_wide):  # then only a narrower row is sure to be a title
        end = next((index for index, row in enumerate(top) if _filled(row[1]) > 1), 0)
        starts = [cells[0] for _, cells in top[end : end + 2]]
        top = top[: end if len(starts) == 2 and _are_rows(*starts) else end + 1]
    names = [at for at in map(position, query.name_columns()) if at is not None] or files
    known = (row for row in top if _is_header(row, sample, names))
    return max(known, key=lambda row: (_filled(row[1]), row[0]), default=NO_HEADER)


def _are_rows(first: str, second: str) -> bool:
    """Whether two rows begin alike, as `a001,photo` and `a002,sketch` do."""
    are_words = first != second and suggests_path(first) and suggests_path(second)
    return are_words or are_alike(first, second) or (first.isdigit() and second.isdigit())


def _filled(cells: Sequence[str]) -> int:
    return sum(map(bool, cells))


def _is_header(row: Row, sample: Sequence[Row], names: Sequence[int]) -> bool:
    """`names` are the columns that hold them, if that is known yet.

    `url` and `image` may be labels, so they count only above names, and not if they recur.
    """
    top, cells = row
    others = [other for _, other in sample if len(other) == len(cells) and other != cells]
    words = {i: cell for i, cell in enumerate(cells) if all(cell != other[i] for other in others)}
    below = [other for number, other in sample if number > top]
    usual = [i for i in words if len(cells) > 1 and re.fullmatch(_OTHER_HEADINGS, words[i])]
    if len(usual) == len(cells) or any(i in usual for i in names):
        return True
    for i, word in words.items():
        column = [other[i] for other in below if i < len(other)]
        has_files = holds_files(column)
        gives_names = i in names if names else says_path(word) or any(column) or not below
        if suggests_path(word) and (gives_names or has_files or _mostly(_NESTED, column)):
            return True
        # As in `wav,label`: a plain word above files, beside a usual heading.
        is_plain = not word or re.fullmatch(_HEADING, word)
        if usual and is_plain and i in names and has_files:
            return True
    return False


def locate_header(sample: Sequence[Row], query: Query, base: ListBase) -> Row:
    """Also refuses a first row in unknown words, which might be a file such as LICENSE."""
    header = find_header(sample, query)
    if header != NO_HEADER or query.templates() or not sample:
        return header
    chosen = choose(columns_of([], sample), base)
    is_file = list(map(has_extension, chosen.cells))
    above = is_file.index(True) - 1 if any(is_file) else -1
    name, below = chosen.cells[above], chosen.cells[above + 1 :]
    if 0 <= above < _MAX_TITLE_ROWS and name and "/" not in name and holds_files(below):
        check_decoded(name, sample[above][0])
        raise UsageError(
            f"row {sample[above][0]} could be a header or a file's name. Add --column "
            f"{shown(name)} if it is a header, or --column {dotted(chosen.path)} if it is a name."
        )
    return NO_HEADER


def _is_open(cell: str) -> bool:
    return cell.startswith('"') and cell.count('"') == 1


class CellTable(Table):
    """Rows of cells below a header, from text or a sheet."""

    def __init__(
        self, sample: Sequence[Row], header: Row, blocks: Iterable[Block], delimiter: str = ""
    ) -> None:
        """`sample` has the first rows that are not blank, and `blocks` has every row.

        Without a `delimiter`, as in a sheet, no cell can be split by mistake.
        """
        self._may_split = bool(delimiter) and (delimiter != "\t" or header != NO_HEADER)
        self._top, self._headings = header
        body = [row for row in sample if row[0] > self._top]
        super().__init__(columns_of(self._headings, body) if body else [], blocks)
        self._width = len(self._headings) or usual_width(body)
        self._spaced = [cells for _, cells in body] if delimiter == " " else []

    def guard(self, paths: Sequence[Path]) -> None:
        self._used = used = [int(path[0]) for path in paths]
        rows, last = self._spaced, max(used)
        self._may_shift = bool(rows) and last > used[0]
        # Where most rows are short, the last columns are optional.
        self._is_full = 2 * sum(len(cells) < len(self._headings) for cells in rows) < len(rows)
        if self._may_shift and not self._headings:  # most labels may have several words
            ends = [cells[last] for cells in rows if len(cells) == last + 1]
            if 10 * len(ends) >= len(rows) and not holds_files(ends):
                self._width = last + 1

    def blocks(self, wanted: Sequence[Path]) -> Iterator[Block]:
        top, used = self._top, self._used
        for numbers, rows in self._blocks:
            limits.check_columns(widest := max(map(len, rows), default=0))
            if rows and (
                self._may_shift
                or numbers[0] <= top
                or widest > self._width
                or self._headings in rows
            ):
                pairs = zip(numbers, rows, strict=True)
                kept = {n: row for n, row in pairs if n > top or (n < top and not is_blank(row))}
                numbers, rows = list(kept), [self._checked(n, kept[n], used) for n in kept]
            yield numbers, rows

    def _checked(self, number: int, row: list[Any], used: list[int]) -> object:
        """The row, or what stands for it. The first of the `used` cells is its name."""
        if number < self._top:
            return Skipped("above the header")
        if row == self._headings:  # files that were joined repeat the header
            return []
        if self._may_shift and (after := [i for i in used if used[0] < i < len(row)]):
            is_cut = row[-1].endswith('"') and any(_is_open(row[i]) for i in after if row[i + 1 :])
            if is_cut or (self._is_full and len(row) < len(self._headings)):
                return Skipped("spaces do not show where its cells end; use tabs", is_failure=True)
        if len(row) <= max(width := self._width, index := used[0]):
            return row
        cells = list(map(cell_text, row))
        name, problem = cells[index], ""
        # An unquoted delimiter leaves the name as it is, but may cut or move any cell after it.
        is_split = self._may_split and any(cells[width:])
        later = [cells[i] for i in used if is_split and index < i < len(cells)]
        if self._headings and is_split and (later or not has_extension(name)):
            problem = "the row has more cells than the header; is a cell not quoted?"
        elif any(char.isalpha() for char in "".join(later)):  # boxes make rows of any width
            problem = "the row has more cells than others, so one may be cut short; use tabs"
        # A file without a last line end runs its last cell into the first cell of the next file.
        if index < width > 1 and len(cells) >= 2 * width - 1:
            end = (second := cells[index + width - 1])[-len(name) :]
            is_twin = are_alike(name, end) and name[0] == end[0]
            if is_twin or is_data_file(second) or cells[width:] == self._headings[1:]:
                problem = "the row seems to be two rows joined; give each list its own --files"
        return Skipped(problem, is_failure=True) if problem else row

"""Lists in Excel workbooks."""

import datetime
import re
import warnings
from collections import defaultdict
from collections.abc import Iterator
from itertools import islice
from typing import IO, Any
from zipfile import ZipFile

from openpyxl.reader.excel import ExcelReader
from openpyxl.styles.stylesheet import Stylesheet
from openpyxl.utils import column_index_from_string
from openpyxl.worksheet._reader import WorkSheetParser
from openpyxl.xml.functions import fromstring

from stager.errors import UsageError
from stager.lists import columns, limits
from stager.lists.columns import CellTable, Row, columns_of, find_header, locate_header
from stager.lists.names import ListBase, shown
from stager.lists.query import Query
from stager.lists.rows import Table, cell_text

_MAX_UNPACKED_BYTES = 1 << 30
_MAX_TEXT_BYTES = 128 << 20
_MAX_ROW_BYTES = 2 << 20
_MAX_OTHER_BYTES = 32 << 20
_MERGE = rb"mergeCell\s+ref=.([A-Z]{1,3})(\d{1,7}):[A-Z]{1,3}(\d{1,7})"

# It warns of styles and extensions that it would lose on saving.
warnings.filterwarnings("ignore", module=r"openpyxl\.(reader|styles|worksheet\._reader)")


def xlsx_table(file: IO[bytes], archive: ZipFile, query: Query, base: ListBase) -> Table:
    _check_sizes(archive)
    book = _workbook(file)
    if not book.worksheets:
        raise UsageError("it has no sheet that can be read. Save it as an ordinary xlsx or CSV.")
    visible = (sheet for sheet in book.worksheets if sheet.sheet_state == "visible")
    samples = {sheet: sample for sheet in visible if (sample := _sample(sheet))}
    # The one sheet that lists files; sheets of notes or totals beside it are passed over.
    if len(samples) > 1:
        samples = {sheet: s for sheet, s in samples.items() if _lists_files(s, query)} or samples
    if len(samples) > 1:
        titles = ", ".join(shown(sheet.title) for sheet in islice(samples, 40))
        raise UsageError(
            f"several sheets could hold the names: {titles}. "
            "Save the right one as CSV, or hide the others."
        )
    for sheet, sample in samples.items():
        blocks = ((list(some), list(some.values())) for some in _blocks(sheet))
        return CellTable(sample, locate_header(sample, query, base), blocks)
    return Table([])


def _workbook(file: IO[bytes]) -> Any:
    """`load_workbook` without fonts, fills and properties, where it refuses what Excel accepts."""
    reader = ExcelReader(file, read_only=True, data_only=True, keep_links=False)
    reader.read_manifest()
    reader.read_strings()
    reader.read_workbook()
    reader.read_worksheets()
    if "xl/styles.xml" in reader.valid_files:  # only its format tells a date from a number
        xml = fromstring(reader.archive.read("xl/styles.xml"))
        xml[:] = [part for part in xml if str(part.tag).endswith(("numFmts", "cellXfs"))]
        reader.wb._date_formats = Stylesheet.from_tree(xml).date_formats
    return reader.wb


def _check_sizes(archive: ZipFile) -> None:
    """openpyxl holds all shared text, all styles and each row whole, however large they are."""
    parts = archive.infolist()
    if sum(part.file_size for part in parts) > _MAX_UNPACKED_BYTES:
        raise UsageError("it unpacks to more than 1 GiB. Save the sheet as CSV.")
    for part in parts:
        is_text = "sharedstrings" in part.filename.lower()
        if is_text and part.file_size > _MAX_TEXT_BYTES:
            raise UsageError("it holds more than 128 MiB of text. Save the sheet as CSV.")
        if part.filename.endswith(("styles.xml", "workbook.xml")):
            if part.file_size > _MAX_OTHER_BYTES:
                raise UsageError("it has too many sheets or styles. Save the sheet as CSV.")
        elif is_text or part.filename.startswith("xl/worksheets/sheet"):
            with archive.open(part) as xml:
                while len(block := xml.read(_MAX_ROW_BYTES)) == _MAX_ROW_BYTES:
                    if b"</sheetData>" in block:
                        break
                    if not any(tag in block for tag in (b"row>", b"row ", b"si>")):
                        raise UsageError("a row or cell is larger than 2 MiB. Save it as CSV.")


def _rows(sheet: Any) -> Iterator[tuple[int, list[object]]]:
    """Each row's number, and its cells up to the last that holds something.

    openpyxl's own `iter_rows` drops the rows and cells that are repeated or out of order.
    """
    book, previous, merges = sheet.parent, 0, _merges(sheet)
    merged: dict[int, tuple[int, object]] = {}  # by column, the last row and the value
    with sheet._get_source() as xml:
        parser = WorkSheetParser(xml, sheet._shared_strings, True, book.epoch, book._date_formats)
        for number, found in parser.parse():
            values = {c["column"]: _cell(c["value"]) for c in found if c["row"] == number}
            limits.check_columns(max(values, default=0))
            if number <= previous or len(values) < len(found):
                raise UsageError(
                    f"row {number} of the sheet {shown(sheet.title)}, or one of its cells, is "
                    "repeated or out of order. Export the list again, as CSV if you can."
                )
            previous = number
            merged = {column: each for column, each in merged.items() if number <= each[0]}
            merged |= {at: (last, values.get(at, "")) for at, last in merges.get(number, ())}
            if any(value != "" for value in values.values()):
                values |= {column: value for column, (_, value) in merged.items()}
            width = max((column for column, value in values.items() if value != ""), default=0)
            if found:
                yield number, [values.get(column, "") for column in range(1, width + 1)]


def _merges(sheet: Any) -> dict[int, list[tuple[int, int]]]:
    """By first row, the column and last row of each cell that is merged downwards.

    A sheet lists them after its rows.
    """
    merges, rest = defaultdict(list), b""
    with sheet._get_source() as xml:
        while block := xml.read(_MAX_ROW_BYTES):
            whole, _, rest = (rest[-_MAX_ROW_BYTES:] + block).rpartition(b">")
            for column, first, last in re.findall(_MERGE, whole):
                if (top := int(first)) < int(last):
                    merges[top].append((column_index_from_string(column.decode()), int(last)))
    return merges


def _blocks(sheet: Any) -> Iterator[dict[int, list[object]]]:
    some: dict[int, list[object]] = {}
    size = 0
    for number, cells in _rows(sheet):
        some[number] = cells
        size += len(cells) + sum(map(len, map(cell_text, cells)))
        if len(some) == limits.BATCH_ROWS or size > limits.BLOCK_CHARACTERS:
            yield some
            some, size = {}, 0
    yield some


def _cell(value: object) -> object:
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date()
    if isinstance(value, str):  # openpyxl undoes the escape in `tile_x0001_y` only in shared text
        return value.strip().replace("_x005F_", "_")
    return "" if value is None else value


def _sample(sheet: Any) -> list[Row]:
    filled = ([row for row in some.items() if row[1]] for some in _blocks(sheet))
    rows = next(filter(None, filled), [])[: limits.SAMPLE_ROWS]
    return [(number, list(map(cell_text, cells))) for number, cells in rows]


def _lists_files(sample: list[Row], query: Query) -> bool:
    every = columns_of(header := find_header(sample, query)[1], sample)
    if query.headings() and not header:  # it may continue another sheet
        return len(sample) > 1 and any(all(map(columns.is_data_file, c.cells)) for c in every)
    if asked := query.headings():
        return any(columns.asked_for(every, name) for name in asked)
    return any(columns.says_path(c.heading) or columns.holds_files(c.cells) for c in every)

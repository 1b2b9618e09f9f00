"""JSON as a table, whose rows are its lines, its items, or those of an array inside it.

Lines are decoded whole by `json`. Anything else may be of any size, so it is built from ijson's
events, and only the parts that are asked for are held.
"""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from decimal import Decimal
from itertools import accumulate, chain, islice, repeat
from operator import itemgetter
from types import SimpleNamespace
from typing import Any

import ijson

from stager.errors import UsageError
from stager.lists import columns, limits, listings
from stager.lists.content import UNDECODED, Content, split_lines
from stager.lists.names import ListBase, shown
from stager.lists.query import position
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
    parse_path,
    values_at,
)

Rows = Iterator[tuple[int, Any]]
Shape = dict[object, "Shape"] | None  # the keys to read, each with its own shape; None reads all

_DECODER = json.JSONDecoder(parse_float=Decimal, parse_constant=lambda name: None)
_DEPTHS = {"start_map": 1, "start_array": 1, "end_map": -1, "end_array": -1}
_MAX_DEPTH = 6  # of the columns that are offered; a path that is asked for may be deeper
_MOST_COMPARED = 8  # parts that may name the same files, each of which takes a reading
_OUTLINE_KEYS = 1000
_OUTLINE_VALUES = 200_000
_ROW_VALUES = 2_000_000
_STRING_OR_NAN = r'("(?:[^"\\]++|\\.)*+")|NaN|-?Infinity|-?\d{1000,}'
_PAIR_OR_HALF = r"(?i)(\\\\|\\ud[89ab]..\\ud[c-f]..)|\\ud[89a-f].."
_ZEROED = bytes.maketrans(b"123456789", b"0" * 9)


class JsonTable(Table):
    """Paths lead from the top of the document, so a row of `images` is `{"images": row}`."""

    sparse = True

    def __init__(self, content: Content, head: str, suffix: str) -> None:
        self._content = content
        first, *rest = split_lines(head.strip())
        self._is_lines = False
        with suppress(ValueError):
            _DECODER.raw_decode(first)
            self._is_lines = bool(rest) and not any(line.strip() in ("{", "[") for line in rest)
        self._is_array = not self._is_lines and first.startswith("[")
        self._sample: list[Any] = []
        start = content.characters
        for _, row in self._rows(None):
            if not (is_blank(row) or isinstance(row, Skipped)):
                self._sample.append(row)
            is_large = content.characters - start > limits.MAX_LINE // 2
            if len(self._sample) >= (2 if is_large else limits.SAMPLE_ROWS):
                break
        top = next(iter(self._sample), None)
        listings.check_record(top)
        is_rows = self._is_lines or self._is_array or suffix in (".jsonl", ".ndjson")
        is_document = isinstance(top, dict) and len(self._sample) == 1 and not is_rows
        self._document: Any = top if is_document else {}
        self.columns = []
        for path, rows in _parts(self._document, ()) if self._document else [((), self._sample)]:
            leaves = _leaves(rows)[: limits.MAX_COLUMNS - len(self.columns)]
            cells = ([first_text(row, leaf) for row in rows] for leaf in leaves)
            paths = [path + leaf for leaf in leaves]
            self.columns += map(Column, map(dotted, paths), paths, cells)
        self._filled: set[str] = set()  # the keys that some row has given a value
        self.late_columns(self._sample)

    def late_columns(self, rows: Sequence[Any]) -> list[Column]:
        if self._document or len(self._filled) > _OUTLINE_KEYS:
            return []
        objects = [row for row in rows if isinstance(row, dict)]
        unfilled = set().union(*objects) - self._filled
        keys = {key for key in unfilled if any(map(dict.get, objects, repeat(key)))}
        self._filled |= keys
        late = [{key: row[key] for key in keys & row.keys()} for row in objects if keys]
        paths = _leaves(list(filter(None, late)))[: columns.MOST_WATCHED]
        return [Column(dotted(p), p, [first_text(row, p) for row in rows]) for p in paths]

    def _rows(self, wanted: Sequence[Path] | None, *, last: bool = False) -> Rows:
        """Rows in which at least `wanted` is read. None gives their outlines."""
        if self._is_lines:
            yield from _lines(self._content.whole_lines(last=last))
            return
        arrays = dict.fromkeys(map(self.array_of, wanted or []))
        if wanted and () not in arrays:
            for array in arrays:
                inside = [path for path in wanted if self.array_of(path) == array]
                yield from _Parser(self._content.texts()).rows_at(array, inside)
            return
        texts = self._content.texts(last=last)
        if not (wanted or self._is_array):  # polygons make up most of a COCO file
            rest = (re.sub(r"\[[-0-9., \r\n]{20,}+\]", "[0]", text) for text in texts)
            texts = chain(islice(texts, 4), rest)
        parser, shape = _Parser(texts), _shape(wanted or [])
        if self._is_array:
            next(parser.events)
        for number, (_, kind, value) in enumerate(parser.children("start_array"), 1):
            yield number, parser.row(shape, kind, value) if wanted else parser.outline(kind, value)
        if next(parser.events, None):
            raise UsageError(
                "it is not valid JSON: more follows its end. Give each its own --files."
            )

    def blocks(self, wanted: Sequence[Path]) -> Iterator[Block]:
        numbers, rows, start = [], [], self._content.characters
        for number, row in self._rows(wanted, last=True):
            numbers.append(number)
            rows.append(row)
            is_large = self._content.characters - start > limits.BLOCK_CHARACTERS
            if is_large or len(rows) == limits.BATCH_ROWS:
                yield numbers, rows
                numbers, rows, start = [], [], self._content.characters
        yield numbers, rows

    def _values(self, path: Path) -> Iterator[object]:
        """The filled cells of a whole column, in a reading of their own."""
        cells = (cell for _, row in self._rows([path]) for cell in values_at(row, path))
        return (cell for cell in cells if not is_blank(cell))

    def array_of(self, path: Path) -> Path:
        for end in range(len(path) + 1) if self._document else ():
            if isinstance(cell_at(self._document, path[:end]), list):
                return path[:end]
            if path[end : end + 1] in ((VALUES,), (KEYS,)):
                return (*path[:end], VALUES)
        return ()

    def find_nested(self, column: str, beside: Path) -> Path | None:
        """In a document, the path may start at the top or in the rows."""
        if position(column) is not None:
            return None
        is_bound = bool(self.array_of(beside))
        known = [beside] if is_bound else [each.path for each in self.columns]
        starts = dict.fromkeys([(), *map(self.array_of, known)])
        paths = [parse_path(column, self._sample, start) for start in starts]
        found = [path for path in paths if values_at(self._sample, path)]
        if len(found) > 1 and found[0] != paths[0] and not is_bound:
            raise _several(found)
        if found or cell_at(self._document, self.array_of(paths[0])) == []:
            return (found or paths)[-1 if found and is_bound else 0]
        # A key may first appear far down. Only reading on tells that from a misspelt one.
        return next((p for p in paths[: 2 if is_bound else 1] for _ in self._values(p)), None)

    def default_columns(self, base: ListBase) -> list[Column]:
        """A document's one part that shows files, or the first, if the others add no name."""
        if not self._document:
            return []
        if list(self._document) == listings.LS_KEYS:
            parts = ([c for c in self.columns if c.path[0] == key] for key in listings.LS_KEYS)
            return [columns.choose(part, base) for part in parts if part]
        arrays: dict[Path, list[Column]] = {}
        for column in columns.evident(self.columns):
            if any(column.cells) and not columns.is_elsewhere(column, base):
                arrays.setdefault(self.array_of(column.path), []).append(column)
        if len(arrays) > 1:  # a lone value beside arrays, such as a `url`, must show a file
            arrays[()] = [c for c in arrays.get((), []) if columns.is_data_file(c.cells[0])]
        found = [column for each in arrays.values() for column in columns.distinct(each, base)]
        keys = self._document  # which may be the names, or too many to have been read
        if not found or len(keys) == _OUTLINE_KEYS or any(map(columns.is_data_file, keys)):
            if starred := _starred([column.path for column in found]):
                raise starred
            raise columns.refusal("no column of names is clear", self.columns)
        first = min(found, key=lambda column: (column.path[0] != "images", columns.is_id(column)))
        # COCO's annotations refer to its images by name, or by an identifier that ends in `.jpg`.
        if first.path[0] == "images" and not columns.is_id(first):
            found = [column for column in found if not columns.is_id(column)]
        names, *others = (
            map(hash, map(str, self._values(column.path)))
            for column in (first, *(other for other in found if other != first))
        )
        if others and (len(found) > _MOST_COMPARED or not set(names).issuperset(chain(*others))):
            raise _several([column.path for column in found])
        return [first]


@contextmanager
def invalid_json_refused() -> Iterator[None]:
    try:
        yield
    except (ijson.JSONError, ArithmeticError) as error:
        # The rest of the parser's message quotes the text, which may hold a SAS.
        found = re.search(r"error: ([^\n\\.]{1,80})", str(error))
        cause = found[1].replace("premature EOF", "it is cut short") if found else "a bad value"
        raise UsageError(
            f"it is not valid JSON ({cause}). `python -m json.tool` shows where. "
            "Mend it or export it again."
        ) from None


def _starred(paths: list[Path]) -> UsageError | None:
    """For rows that are keyed by an identifier, as pandas writes them. Each path is one name."""
    if len(paths) <= _MOST_COMPARED or len(set(map(len, paths))) > 1:
        return None
    path = tuple(keys[0] if len(set(keys)) == 1 else VALUES for keys in zip(*paths, strict=True))
    return UsageError(
        f"its rows seem to be the values of an object. If so, add --column {shown(dotted(path))}."
        + columns.STARS
    )


def _several(paths: list[Path]) -> UsageError:
    return _starred(paths) or UsageError(
        "several of its parts could hold the names. Choose one with --column, or repeat --column "
        f"to take several: {', '.join(shown(dotted(path)) for path in paths[:40])}.{columns.STARS}"
    )


def _lines(texts: Iterable[str]) -> Rows:
    for number, line in enumerate(map(str.strip, chain.from_iterable(map(split_lines, texts))), 1):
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


def _parts(value: object, path: Path) -> Iterator[tuple[Path, list[Any]]]:
    """The arrays of a document, and each other value as an array of one."""
    if isinstance(value, dict) and len(path) < _MAX_DEPTH:
        for key, item in value.items():
            yield from _parts(item, (*path, key))
    else:
        yield path, value if isinstance(value, list) else [value]


def _leaves(rows: list[Any]) -> list[Path]:
    """The paths to the rows' plain values, in order. A row that is an array has numbered cells."""

    def paths(value: object, path: Path) -> Iterator[Path]:
        if isinstance(value, list) and value:
            for index, item in enumerate(value):
                yield from paths(item, path or (index,))
        elif isinstance(value, dict) and value and len(path) < _MAX_DEPTH:
            for key, item in value.items():
                yield from paths(item, (*path, key))
        else:
            yield path

    found = dict.fromkeys(path for row in rows for path in paths(row, ()))
    # A value that is null in one row and an object in another is no column of its own.
    inner = {path[:end] for path in found for end in range(len(path))}
    return [path for path in found if path not in inner or (path and first_text(rows, path))]


def _shape(paths: Sequence[Path]) -> Shape:
    if any(not path or path[0] == VALUES or isinstance(path[0], int) for path in paths):
        return None
    return {path[0]: _shape([p[1:] for p in paths if p[0] == path[0]]) for path in paths}


class _Parser:
    """Builds values from ijson's events, each a kind and a value."""

    def __init__(self, texts: Iterable[str]) -> None:
        pieces = _standard_json(texts)
        file = SimpleNamespace(read=lambda size: next(pieces, b"") if size else b"")
        self.events: Iterator[tuple[str, Any]] = ijson.basic_parse(file, multiple_values=True)
        self._values = 0

    def rows_at(self, array: Path, wanted: Sequence[Path], kind: str = "") -> Rows:
        """The items of an array, or with `*` the members of an object, below their keys."""
        kind = kind or next(self.events)[0]
        shape = _shape([path[1:] for path in wanted if path != (KEYS,)] if array else wanted)
        for number, (key, inner, value) in enumerate(self.children(kind), 1):
            if not array:
                yield number, self.row(shape, inner, value)
            elif array[0] not in (key, VALUES):
                self.skip(inner)
            elif array[0] == VALUES and (inner != "start_array" or (KEYS,) in wanted):
                yield number, {key: self.row(shape, inner, value)}
            elif inner in _DEPTHS:
                for place, row in self.rows_at(array[1:], [path[1:] for path in wanted], inner):
                    yield place, {key: row}
                if array[0] == key:
                    return

    def children(self, container: str) -> Iterator[tuple[str | None, str, Any]]:
        """The key and the first event of each value. The caller reads or skips the rest."""
        for kind, value in self.events:
            if kind in ("end_map", "end_array"):
                return
            yield (value, *next(self.events)) if container == "start_map" else (None, kind, value)

    def skip(self, kind: str) -> None:
        """Reads to the end of the container that `kind` opened, without a loop in Python."""
        if kind in _DEPTHS:
            steps = map(_DEPTHS.get, map(itemgetter(0), self.events), repeat(0))
            _ = 0 in accumulate(steps, initial=1)

    def row(self, shape: Shape, kind: str, value: object) -> Any:
        self._values = 0
        return self._value(shape, kind) if kind in _DEPTHS else value

    def _value(self, shape: Shape, container: str) -> Any:
        found: dict[object, object] = {}
        is_map = container == "start_map"
        for kind, value in self.events:
            if kind in ("end_map", "end_array"):
                break
            key = len(found)
            if is_map:
                key, (kind, value) = value, next(self.events)
            if kind not in _DEPTHS:
                found[key] = value
            elif shape is None or not is_map or key in shape:
                found[key] = self._value(shape[key] if shape and is_map else shape, kind)
            else:
                self.skip(kind)
                found[key] = True  # the row is not blank
            self._values += 1
            if self._values > _ROW_VALUES:
                raise UsageError(
                    f"the columns in use have over {_ROW_VALUES:,} values in one row. "
                    "Split the row, or save the names as JSON Lines."
                )
        return found if is_map else list(found.values())

    def outline(self, kind: str, value: object, in_array: bool = False) -> Any:
        """A value with its arrays, objects and strings cut short."""
        self._values += 1 + (len(value) // 100 if isinstance(value, str) else 0)
        if kind not in _DEPTHS:
            return value[: limits.MAX_NAME + 1] if isinstance(value, str) else value
        is_map = kind == "start_map"
        room = _OUTLINE_KEYS if is_map else 64 if in_array else limits.SAMPLE_ROWS
        if self._values > _OUTLINE_VALUES:  # from now on, only enough to show the shape
            room = room // 30 if self._values < 4 * _OUTLINE_VALUES else 1
        found: dict[object, object] = {}
        for key, inner, item in self.children(kind):
            if inner in _DEPTHS and key in found and not in_array:  # only one would be read
                raise UsageError(f"an object has the key {shown(str(key))} twice. Merge the two.")
            found[key if is_map else len(found)] = self.outline(inner, item, in_array or not is_map)
            if len(found) == room:
                self.skip(kind)
                break
        return found if is_map else list(found.values())


def _standard_json(texts: Iterable[str]) -> Iterator[bytes]:
    """The text without what Python writes and ijson cannot read.

    That is NaN, half of a surrogate pair, and an integer too long for `int`. A piece never ends
    within a string or a word.
    """
    held, tried = "", 0
    for text in chain(texts, [None]):
        held += text or ""
        if text is not None and len(held) < min(2 * tried, limits.MAX_LINE):
            continue  # so that a long string is searched only a few times
        plain = held.replace("\\\\", "__").replace('\\"', "__") if "\\" in held else held
        end = plain.rfind('"')
        if not plain.count('"') % 2:
            end = max(end, plain.rfind(","), plain.rfind("\n")) + 1
        piece, held = (held, "") if text is None else (held[:end], held[end:])
        if (tried := len(held)) > limits.MAX_LINE:
            raise UsageError(
                f"a JSON string is longer than {limits.MAX_LINE:,} characters. Check its quotes."
            )
        has_huge_number = b"0" * 1000 in piece.encode().translate(_ZEROED)
        if "NaN" in piece or "Infinity" in piece or has_huge_number:
            piece = re.sub(_STRING_OR_NAN, lambda found: found[1] or "null", piece)
        if "\\ud" in piece or "\\uD" in piece:
            piece = re.sub(_PAIR_OR_HALF, lambda found: found[1] or UNDECODED, piece)
        if piece:
            yield piece.encode()

"""Reads values from a JSON document of any size, holding only the parts that are asked for."""

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import accumulate, chain, islice, repeat
from operator import itemgetter
from types import SimpleNamespace
from typing import Any

import ijson

from stager.errors import UsageError
from stager.lists import limits
from stager.lists.content import UNDECODED, Content
from stager.lists.names import shown
from stager.lists.rows import (
    KEYS,
    VALUES,
    Path,
)

# The keys to read in an object, each with its own shape. None reads all.
Shape = dict[object, "Shape"] | None

_DEPTHS = {"start_map": 1, "start_array": 1, "end_map": -1, "end_array": -1}
_STRING_OR_NAN = r'("(?:[^"\\]++|\\.)*+")|NaN|-?Infinity|-?\d{1000,}'
_ZEROED = bytes.maketrans(b"123456789", b"0" * 9)
_PAIR_OR_HALF = r"(?i)(\\\\|\\ud[89ab]..\\ud[c-f]..)|\\ud[89a-f].."
_NUMBERS = rb"\[[-0-9., \r\n]{20,}+\]"
_OUTLINE_VALUES = 200_000
_ROW_VALUES = 2_000_000
_PIECE_ITEMS = 10_000


def top_values(
    content: Content, is_array: bool, wanted: Sequence[Path] | None, last: bool
) -> Iterator[tuple[int, Any]]:
    """The items of an array that is the whole file, or else the values that follow one another."""
    parser = _Parser(content, last, outlining=wanted is None and not is_array)
    if is_array:
        next(parser.events)
    read = parser.outline if wanted is None else partial(parser.row, _shape(wanted))
    for number, (_, kind, value) in enumerate(parser.children("start_array"), 1):
        yield number, read(kind, value)
    if next(parser.events, None):
        raise UsageError("it is not valid JSON: more follows its end. Give each its own --files.")


def inner_values(
    content: Content, prefix: Path, wanted: Sequence[Path] | None, last: bool
) -> Iterator[tuple[int, Any]]:
    """The items of the array at `prefix`. Of an object, each member as an object of its own."""
    parser = _Parser(content, last)
    kind, _ = next(parser.events)
    for step in prefix:
        for key, kind, _ in parser.children("start_map"):
            if key == step:
                break
            parser.skip(kind)
    assert wanted is not None  # the outline of the document has the first rows
    shape = _shape(
        [path[1:] for path in wanted if path != (KEYS,)] if kind == "start_map" else wanted
    )
    for number, (key, inner, value) in enumerate(parser.children(kind), 1):
        if key is None:
            yield number, parser.row(shape, inner, value)
        elif inner != "start_array":
            yield number, {key: parser.row(shape, inner, value)}
        else:  # in pieces, since `{"train": [...]}` may hold all the names
            items = (parser.row(shape, *item[1:]) for item in parser.children(inner))
            yield number, {key: list(islice(items, _PIECE_ITEMS))}
            while piece := list(islice(items, _PIECE_ITEMS)):
                yield number, {key: piece}


def _shape(paths: Sequence[Path]) -> Shape:
    if any(not path or path[0] == VALUES or isinstance(path[0], int) for path in paths):
        return None
    return {path[0]: _shape([p[1:] for p in paths if p[0] == path[0]]) for path in paths}


class _Parser:
    """Builds values from ijson's events, each a kind and a value."""

    def __init__(self, content: Content, last: bool, *, outlining: bool = False) -> None:
        pieces = _standard_json(content.texts(last=last))
        if outlining:  # polygons make up most of a COCO file, and each number is an event
            shortened = (re.sub(_NUMBERS, b"[0]", piece) for piece in pieces)
            pieces = chain(islice(pieces, 4), shortened)
        file = SimpleNamespace(read=lambda size: next(pieces, b"") if size else b"")
        self.events: Iterator[tuple[str, Any]] = ijson.basic_parse(file, multiple_values=True)
        self._values = 0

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
        room = 1000 if is_map else 64 if in_array else limits.SAMPLE_ROWS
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

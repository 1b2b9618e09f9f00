"""What every format is read as: numbered rows, whose cells are reached by paths.

A row is text, a list of cells, or nested objects. A path is a series of keys or a cell's index,
and arrays on the way are entered.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, NamedTuple

from stager.lists import limits

VALUES = "*"
KEYS = "*~"
_MAX_DEPTH = 6  # of the columns that are offered; a path that is asked for may be deeper


Path = tuple[str | int, ...]
# The item that was taken from each array or object, by its id. Two paths through one array see
# the same item, so `--where images.kind=rgb` judges the image whose path is being read.
Taken = dict[int, Any]
Block = tuple[Sequence[int], Sequence[Any]]  # the numbers of some rows, and the rows


@dataclass
class Skipped:
    """Stands for a row that is counted as filtered, or else reported as a failure."""

    reason: str
    is_failure: bool = False


class Column(NamedTuple):
    heading: str  # "" in a table without a header
    path: Path
    cells: Sequence[str]  # one for each of the first rows


class Table:
    sparse = False  # whether a row leaves out the columns that it does not fill

    def __init__(self, columns: list[Column], blocks: Iterable[Block] = ()) -> None:
        self.columns, self._blocks = columns, blocks

    def blocks(self, wanted: Sequence[Path]) -> Iterable[Block]:
        """Every row, blank ones included. Cells that are not wanted may be left out."""
        return self._blocks

    def find_nested(self, column: str) -> Path | None:
        """The path that dotted text means, where it is not the heading of one of `columns`."""
        return None


def walk(value: Any, path: Path, taken: Taken) -> Iterator[tuple[object, Taken]]:
    """Each value at the end of `path`."""
    if path and isinstance(path[0], int):
        value, path = value[path[0]] if path[0] < len(value) else None, path[1:]
    while path and isinstance(value, dict) and path[0] not in (VALUES, KEYS):
        if path[0] not in value:
            return
        value, path = value[path[0]], path[1:]
    if isinstance(value, list):
        for index in [taken[id(value)]] if id(value) in taken else range(len(value)):
            yield from walk(value[index], path, taken | {id(value): index})
    elif not path:
        yield value, taken
    elif isinstance(value, dict):
        for key in [taken[id(value)]] if id(value) in taken else value:
            item = key if path[0] == KEYS else value[key]
            yield from walk(item, path[1:], taken | {id(value): key})


def cell_at(value: Any, path: Path) -> Any:
    """The value at the end of a path that enters no array, or None."""
    try:
        for step in path:
            value = value[step]
    except (LookupError, TypeError):
        return None
    return value


def values_at(value: object, path: Path) -> list[object]:
    return [found for found, _ in walk(value, path, {})]


def first_text(row: object, path: Path) -> str:
    texts = (cell for cell, _ in walk(row, path, {}) if isinstance(cell, str) and cell)
    return next(texts, "")[: limits.MAX_NAME + 1]


def parse_path(column: str, sample: object) -> Path:
    """The path that dotted text means. The sample tells keys that hold dots, and their case."""
    words = column.split(".")
    path: Path = ()
    while words:
        keys = {key for each in values_at(sample, path) if isinstance(each, dict) for key in each}
        known = {key.strip().casefold(): key for key in keys} | {key: key for key in keys}
        for length in range(len(words), 0, -1):
            text = ".".join(words[:length])
            if step := known.get(text) or known.get(text.strip().casefold()):
                break
        path, words = (*path, step or words[0]), words[length:]
    return path


def dotted(path: Path) -> str:
    return ".".join(map(str, path))


def leaves(sample: list[object]) -> list[Path]:
    """The paths to the plain values of the sample's rows, in the order in which they appear."""
    found: dict[Path, None] = {}

    def visit(value: object, path: Path) -> None:
        if isinstance(value, list) and value:
            for item in value:
                visit(item, path)
        elif isinstance(value, dict) and value:
            for key, item in value.items() if len(path) < _MAX_DEPTH else ():
                visit(item, (*path, key))
        elif len(found) < limits.MAX_COLUMNS:
            found[path] = None

    visit(sample, ())
    # A value that is null in one row and an object in another is no column of its own.
    inner = {path[:end] for path in found for end in range(len(path))}
    return [path for path in found if path not in inner or (path and first_text(sample, path))]


def cell_text(cell: object) -> str:
    """A cell as `--where` compares it."""
    if isinstance(cell, str):
        return cell
    if isinstance(cell, bytes):
        return cell.decode(errors="surrogateescape")
    if isinstance(cell, bool):
        return "true" if cell else "false"
    return "" if cell is None or cell != cell else str(cell)


def plain_value(cell: object) -> object:
    """A cell as a program expects it. JSON's fractions are read as decimals, to keep the digits."""
    if isinstance(cell, dict):
        return {key: plain_value(item) for key, item in cell.items()}
    if isinstance(cell, list):
        return list(map(plain_value, cell))
    return float(cell) if isinstance(cell, Decimal) else cell


def is_blank(value: object) -> bool:
    if isinstance(value, dict | list):
        return all(map(is_blank, value.values() if isinstance(value, dict) else value))
    return not value.strip() if isinstance(value, str) else value is None

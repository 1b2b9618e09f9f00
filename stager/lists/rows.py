"""What every format is read as: numbered rows, whose cells are reached by paths.

A row is text, a list of cells, or nested objects. A path is a series of keys and cells' indexes.
Other arrays on the way are entered.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, NamedTuple

from stager.lists import limits
from stager.lists.names import ListBase

VALUES, KEYS = "*", "*~"  # the steps that take every value, and every key, of an object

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
        """Every row, blank ones included. The first of `wanted` leads to a name."""
        return self._blocks

    def guard(self, paths: Sequence[Path]) -> None:
        """A row is to fail if it leaves one of these cells in doubt. The first is a name."""

    def default_columns(self, base: ListBase) -> list[Column]:
        """The columns of names, where the format has a rule of its own for them."""
        return []

    def late_columns(self, rows: Sequence[Any]) -> list[Column]:
        """Of a sparse table, those that these rows are the first to fill."""
        return []

    def find_nested(self, column: str, beside: Path) -> Path | None:
        """The path that dotted text means. `beside` is that of the names, once they are found."""
        return None

    def array_of(self, path: Path) -> Path:
        """Which array's rows have the cell, in a document with several."""
        return ()


def _descend(value: Any, path: Path) -> tuple[Any, Path]:
    """Follows `path` for as long as it leads to one value, and returns the rest of it too."""
    while path:
        if isinstance(value, list) and isinstance(path[0], int):
            value, path = value[path[0]] if path[0] < len(value) else None, path[1:]
        elif isinstance(value, dict) and path[0] in value and path[0] not in (VALUES, KEYS):
            value, path = value[path[0]], path[1:]
        elif path[0] == 0 and not isinstance(value, dict):  # a lone value is its row's first cell
            path = path[1:]
        else:
            break
    return value, path


def walk(value: Any, path: Path, taken: Taken) -> Iterator[tuple[object, Taken]]:
    """Each value at the end of `path`."""
    value, path = _descend(value, path)
    if isinstance(value, list):
        for index in [taken[id(value)]] if id(value) in taken else range(len(value)):
            yield from walk(value[index], path, taken | {id(value): index})
    elif not path:
        yield value, taken
    elif isinstance(value, dict) and path[0] in (VALUES, KEYS):
        for key in [taken[id(value)]] if id(value) in taken else value:
            item = key if path[0] == KEYS else value[key]
            yield from walk(item, path[1:], taken | {id(value): key})


def label_at(value: Any, path: Path, taken: Taken) -> object:
    """What `walk` finds, in its own shape: each array that is not `taken` gives a list.

    An item that lacks the value gives None, so that two labels from one array stay in step.
    """
    value, path = _descend(value, path)
    if isinstance(value, list):
        if id(value) in taken:
            return label_at(value[taken[id(value)]], path, taken)
        return [label_at(item, path, taken) for item in value] if path else value
    if not path:
        return value
    if not isinstance(value, dict) or path[0] not in (VALUES, KEYS):
        return None
    keys = [taken[id(value)]] if id(value) in taken else value
    found = [label_at(key if path[0] == KEYS else value[key], path[1:], taken) for key in keys]
    return found[0] if id(value) in taken else found


def values_at(value: object, path: Path) -> list[object]:
    return [found for found, _ in walk(value, path, {})]


def cell_at(value: Any, path: Path) -> Any:
    """The value at the end of a path that enters no array, or None."""
    try:
        for step in path:
            value = None if isinstance(value, str) else value[step]
    except (LookupError, TypeError):
        return None
    return value


def first_text(row: object, path: Path) -> str:
    texts = (cell for cell, _ in walk(row, path, {}) if isinstance(cell, str) and cell)
    return next(texts, "")[: limits.MAX_NAME + 1]


def parse_path(column: str, sample: object, path: Path = ()) -> Path:
    """The path that dotted text means below `path`. The sample shows keys' dots and case."""
    words = column.split(".")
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
    return ".".join(step if isinstance(step, str) else str(step + 1) for step in path)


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

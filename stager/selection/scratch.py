"""More names than memory holds. All that spills to disk goes through one SQLite table class."""

import contextlib
import marshal
import threading
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice, repeat
from typing import TYPE_CHECKING, Any

from stager.errors import DiskError
from stager.selection.entry import Entry, name_bytes

if TYPE_CHECKING:
    import sqlite3

DEDUPE_BYTES = 40 << 20
_BYTES_PER_NAME = 100  # what a string and its place in a set cost, besides the text
_BATCH = 5000
_PARAMETERS = 900  # in one statement; older SQLite builds take 999


def scratch_error(cause: Exception) -> DiskError:
    """The error for a temporary file that cannot be written."""
    return DiskError(
        f"cannot use a temporary file for this many names ({cause}); "
        "free some space, or set TMPDIR to a folder that has some"
    )


class ScratchTable:
    """Rows, in memory up to 8 MiB and then on disk. The first column is the key.

    Text sorts as Python's does. A `unique` table keeps only the first row of each key.
    """

    def __init__(self, columns: int, *, unique: bool = False) -> None:
        self._columns = columns
        names = ",".join(f"c{n}" for n in range(columns))
        self._schema = f"({names}, PRIMARY KEY (c0)) WITHOUT ROWID" if unique else f"({names})"
        self._database: sqlite3.Connection | None = None
        self._in_use = threading.Lock()

    def add(self, rows: Iterable[Sequence[object]]) -> int:
        """Returns how many rows it kept."""
        rows, kept = iter(rows), 0
        while some := list(islice(rows, _PARAMETERS // self._columns)):
            marks = ",".join([f"({_marks(self._columns)})"] * len(some))
            with self._connection() as database:
                insert = f"INSERT OR IGNORE INTO items VALUES {marks}"
                kept += database.execute(insert, list(chain.from_iterable(some))).rowcount
        return kept

    def by_key(self) -> Iterator[list[Any]]:
        return self.select("ORDER BY c0")

    def has_repeats(self) -> bool:
        return any(self.select("GROUP BY c0 HAVING count(*) > 1 LIMIT 1"))

    def index(self) -> None:
        """Make the two searches fast. It is quickest after the last row has been added."""
        with self._connection() as database:
            database.execute("CREATE INDEX by_key ON items (c0)")

    def with_keys(self, keys: Sequence[object]) -> Iterator[Any]:
        for start in range(0, len(keys) if self._database else 0, _PARAMETERS):
            some = keys[start : start + _PARAMETERS]
            for rows in self.select(f"WHERE c0 IN ({_marks(len(some))})", some):
                yield from rows

    def with_prefix(self, prefix: bytes) -> Iterator[list[Any]]:
        """The rows whose key, which is UTF-8, starts so. They come in the order they were added."""
        return self.select("WHERE c0 BETWEEN ? AND ? ORDER BY rowid", (prefix, prefix + b"\xff"))

    def select(
        self, clause: str, values: Sequence[object] = (), at_a_time: int = _BATCH
    ) -> Iterator[list[Any]]:
        if self._database is None:
            return
        with self._connection() as database:
            rows = database.execute(f"SELECT * FROM items {clause}", values)
        while True:
            with self._connection():
                batch = rows.fetchmany(at_a_time)
            if not batch:
                return
            yield batch

    @contextlib.contextmanager
    def _connection(self) -> Iterator["sqlite3.Connection"]:
        """Opened on first use, since most tables of a small run stay empty."""
        import sqlite3

        with self._in_use:
            try:
                if self._database is None:
                    # With no name, SQLite makes a private file that vanishes even after a kill.
                    self._database = sqlite3.connect("", check_same_thread=False)
                    self._database.executescript(
                        "PRAGMA journal_mode = OFF; PRAGMA cache_size = -8192;"
                        f"CREATE TABLE items {self._schema}"
                    )
                yield self._database
            except sqlite3.OperationalError as error:
                raise scratch_error(error) from error

    def close(self) -> None:
        if database := self._database:
            with contextlib.suppress(database.ProgrammingError):  # it is closed already
                database.interrupt()  # a cancelled caller's thread may still be sorting
            with self._in_use:
                database.close()


def _marks(count: int) -> str:
    return ",".join("?" * count)


def to_cell(entry: Entry) -> bytes:
    """For a table. One cell costs SQLite a fraction of what a column for each field would."""
    return marshal.dumps(entry[:])


def from_cell(cell: bytes) -> Entry:
    return tuple.__new__(Entry, marshal.loads(cell))


class EntryTable(ScratchTable):
    """Entries by their paths. Put them all, `index`, and then look them up."""

    def __init__(self) -> None:
        super().__init__(2)

    def put(self, entries: Iterable[Entry]) -> None:
        self.add((name_bytes(entry.path), to_cell(entry)) for entry in entries)

    def with_paths(self, paths: Iterable[str]) -> Iterator[Entry]:
        return (from_cell(cell) for _, cell in self.with_keys(list(map(name_bytes, paths))))

    def look_up(self, paths: Iterable[str]) -> dict[str, Entry]:
        return {entry.path: entry for entry in self.with_paths(paths)}


class Spool:
    """Entries that are held back in the order they came, each with a number or key if given one."""

    def __init__(self) -> None:
        self._table = ScratchTable(1)

    def add(self, batch: list[Entry], numbers: Sequence[Any] = ()) -> None:
        if batch:  # columns are stored several times faster than named tuples
            self._table.add([[marshal.dumps((list(numbers), list(zip(*batch, strict=True))))]])

    def numbered(self) -> Iterator[tuple[list[Entry], Sequence[Any]]]:
        for [[cell]] in self._table.select("ORDER BY rowid", at_a_time=1):
            numbers, columns = marshal.loads(cell)
            yield list(map(tuple.__new__, repeat(Entry), zip(*columns, strict=True))), numbers

    def batches(self) -> Iterator[list[Entry]]:
        return (batch for batch, _ in self.numbered())

    def entries(self) -> Iterator[Entry]:
        return chain.from_iterable(self.batches())

    def close(self) -> None:
        self._table.close()


class Deduper:
    """Passes the first entry of each name. Early names stay in memory; later ones go to disk."""

    def __init__(self) -> None:
        self._names: set[str] = set()
        self._room = DEDUPE_BYTES
        self._table = ScratchTable(2, unique=True)  # a name, and the batch that first had it
        self._batches = 0

    def feed(self, batch: list[Entry]) -> list[Entry]:
        names = {entry.path for entry in batch}
        if len(names) < len(batch) or not names.isdisjoint(self._names):
            firsts: dict[str, Entry] = {}
            for entry in batch:
                if entry.path not in self._names:
                    firsts.setdefault(entry.path, entry)
            names, batch = set(firsts), list(firsts.values())
        if self._room <= 0:
            return self._unseen_on_disk(batch)
        self._names |= names
        self._room -= sum(map(len, names)) + _BYTES_PER_NAME * len(names)
        return batch

    def _unseen_on_disk(self, batch: list[Entry]) -> list[Entry]:
        self._batches += 1
        # SQLite takes text faster than bytes, but only bytes can hold every invalid name.
        paths = [entry.path for entry in batch]
        names = [path if path.isascii() else name_bytes(path) for path in paths]
        if self._table.add(zip(names, repeat(self._batches))) == len(names):
            return batch
        repeats = {name for name, first in self._table.with_keys(names) if first < self._batches}
        return [entry for name, entry in zip(names, batch, strict=True) if name not in repeats]

    def close(self) -> None:
        self._names = set()
        self._table.close()

"""More entries than memory holds: held back in order, or sorted and searched."""

import contextlib
import marshal
import os
import threading
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, repeat
from typing import IO, Any

from stager.errors import DiskError
from stager.manifests.entry import Entry

_MEMORY_BYTES = 8 << 20
_BLOCK_ENTRIES = 2000
_OPEN_VALUES = 20_000
_BATCH = 5000
KEYS_PER_QUERY = 900  # older SQLite builds take 999 parameters


def scratch_error(cause: Exception) -> DiskError:
    """The error for a temporary file that cannot be written."""
    return DiskError(
        f"cannot use a temporary file for this many names ({cause}); "
        "free some space, or set TMPDIR to a folder that has some"
    )


class Spool:
    """Entries in the order they came, each with a number. Add them all, then replay."""

    def __init__(self) -> None:
        self._file: IO[bytes] | None = None
        self._blocks = 0
        self._keys: list[int] = []
        self._entries: list[Entry] = []

    def add(self, key: int, entry: Entry) -> None:
        self._keys.append(key)
        self._entries.append(entry)
        if len(self._entries) >= _BLOCK_ENTRIES:
            self._write_block()

    def extend(self, key: int, entries: list[Entry]) -> None:
        self._keys += [key] * len(entries)
        self._entries += entries
        if len(self._entries) >= _BLOCK_ENTRIES:
            self._write_block()

    def replay(self) -> Iterator[Iterator[tuple[int, Entry]]]:
        """Yield blocks of (key, entry). The entries of a block are built only as it is read."""
        stored = (
            zip(keys, map(tuple.__new__, repeat(Entry), zip(*columns, strict=True)), strict=True)
            for keys, columns in self._read_blocks()
        )
        return chain(stored, [zip(self._keys, self._entries, strict=True)])

    def columns(self) -> Iterator[tuple[list[int], list[tuple[Any, ...]]]]:
        """Like `replay`, but quicker: each block is its keys and a column for each field."""
        yield from self._read_blocks()
        if self._keys:
            yield self._keys, list(zip(*self._entries, strict=True))

    def close(self) -> None:
        if self._file is not None:
            self._file.close()

    def _write_block(self) -> None:
        import pickle
        import tempfile

        if self._file is None:
            self._file = tempfile.SpooledTemporaryFile(_MEMORY_BYTES)  # noqa: SIM115
        try:
            # Columns pickle several times faster than named tuples.
            pickle.dump((self._keys, list(zip(*self._entries, strict=True))), self._file)
            self._file.flush()
        except OSError as error:
            raise scratch_error(error) from error
        self._blocks += 1
        self._keys, self._entries = [], []

    def _read_blocks(self) -> Iterator[tuple[list[int], list[tuple[Any, ...]]]]:
        import pickle

        if self._file is not None:
            self._file.seek(0)
            for _ in range(self._blocks):
                yield pickle.load(self._file)


class Buckets:
    """Pairs of plain values, sorted into numbered buckets that are later read one at a time.

    Extend the lists in `open` with both values, which spares a tuple. Call `spill` now and then.
    """

    def __init__(self, count: int) -> None:
        self.open: list[list[Any]] = [[] for _ in range(count)]
        self._stored: list[list[tuple[int, int]]] = [[] for _ in range(count)]
        self._file: IO[bytes] | None = None

    def spill(self) -> None:
        import tempfile

        if sum(map(len, self.open)) < _OPEN_VALUES:
            return
        try:
            self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115
            for rows, stored in zip(self.open, self._stored, strict=True):
                stored.append((self._file.tell(), self._file.write(marshal.dumps(rows, 2))))
                rows.clear()
            self._file.flush()
        except OSError as error:
            raise scratch_error(error) from error

    def read(self, bucket: int) -> Iterator[Iterator[tuple[Any, Any]]]:
        """Blocks of its pairs, in the order they came."""
        for offset, length in self._stored[bucket]:
            assert self._file is not None
            yield _pairs(marshal.loads(os.pread(self._file.fileno(), length, offset)))
        yield _pairs(self.open[bucket])

    def close(self) -> None:
        self.open = []
        if self._file is not None:
            self._file.close()


def _pairs(values: list[Any]) -> Iterator[tuple[Any, Any]]:
    return zip(values[::2], values[1::2], strict=True)


class ScratchTable:
    """Add every row, then read. The first column is the key; text sorts as Python's does."""

    def __init__(self, columns: int) -> None:
        import sqlite3

        # With no name, SQLite makes a private file that vanishes even after a kill.
        self._database = sqlite3.connect("", check_same_thread=False)
        self._in_use = threading.Lock()
        self._insert = f"INSERT INTO items VALUES ({','.join('?' * columns)})"
        self._database.executescript(
            "PRAGMA journal_mode = OFF; PRAGMA cache_size = -8192;"
            f"CREATE TABLE items ({','.join(f'c{n}' for n in range(columns))})"
        )

    def add(self, rows: Iterable[Sequence[object]]) -> None:
        with self._guarded():
            self._database.executemany(self._insert, rows)

    def by_key(self) -> Iterator[list[Any]]:
        return self._select("ORDER BY c0")

    def as_added(self) -> Iterator[list[Any]]:
        return self._select("ORDER BY rowid")

    def index(self) -> None:
        """Make the two searches fast."""
        with self._guarded():
            self._database.execute("CREATE INDEX by_key ON items (c0)")

    def with_keys(self, keys: Sequence[object]) -> Iterator[Any]:
        for start in range(0, len(keys), KEYS_PER_QUERY):
            some = keys[start : start + KEYS_PER_QUERY]
            for rows in self._select(f"WHERE c0 IN ({','.join('?' * len(some))})", some):
                yield from rows

    def with_prefix(self, prefix: bytes) -> Iterator[list[Any]]:
        """The rows whose key, which is UTF-8, starts so. They come in the order they were added."""
        return self._select("WHERE c0 BETWEEN ? AND ? ORDER BY rowid", (prefix, prefix + b"\xff"))

    def _select(self, clause: str, values: Sequence[object] = ()) -> Iterator[list[Any]]:
        with self._guarded():
            rows = self._database.execute(f"SELECT * FROM items {clause}", values)
        while True:
            with self._guarded():
                batch = rows.fetchmany(_BATCH)
            if not batch:
                return
            yield batch

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        import sqlite3

        with self._in_use:
            try:
                yield
            except sqlite3.OperationalError as error:
                raise scratch_error(error) from error

    def close(self) -> None:
        self._database.interrupt()  # a cancelled caller's thread may still be sorting
        with self._in_use:
            self._database.close()


def to_cell(entry: Entry) -> bytes:
    """For a table. One cell costs SQLite a fraction of what a column for each field would."""
    return marshal.dumps(entry[:])


def from_cell(cell: bytes) -> Entry:
    return tuple.__new__(Entry, marshal.loads(cell))

"""Sorting and searching more rows than memory holds."""

import contextlib
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from stager.manifests.spool import scratch_error

_BATCH = 5000
_KEYS_PER_QUERY = 900  # older SQLite builds take 999 parameters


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

    def index(self) -> None:
        """Make the two searches fast."""
        with self._guarded():
            self._database.execute("CREATE INDEX by_key ON items (c0)")

    def with_keys(self, keys: Sequence[object]) -> Iterator[Any]:
        for start in range(0, len(keys), _KEYS_PER_QUERY):
            some = keys[start : start + _KEYS_PER_QUERY]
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

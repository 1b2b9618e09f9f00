"""Sorting more rows than memory holds."""

import contextlib
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from stager.manifests.spool import scratch_error

_BATCH = 5000


class Sorter:
    """Add every row, then read them back by their first column. Text sorts as Python's does."""

    def __init__(self, columns: int) -> None:
        import sqlite3

        # With no name, SQLite makes a private file that vanishes even after a kill.
        self._database = sqlite3.connect("", check_same_thread=False)
        self._in_use = threading.Lock()
        self._insert = f"INSERT INTO unsorted VALUES ({','.join('?' * columns)})"
        self._database.executescript(
            "PRAGMA journal_mode = OFF; PRAGMA cache_size = -8192;"
            f"CREATE TABLE unsorted ({','.join(f'c{n}' for n in range(columns))})"
        )

    def add(self, rows: Iterable[Sequence[object]]) -> None:
        with self._guarded():
            self._database.executemany(self._insert, rows)

    def batches(self) -> Iterator[list[Any]]:
        with self._guarded():
            rows = self._database.execute("SELECT * FROM unsorted ORDER BY 1")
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

"""The hashes of local files, kept from one run to the next so that unchanged files are not read.

This is only a saving. If the database cannot be opened or is damaged, every file is hashed.
"""

import contextlib
import hashlib
import os
import sqlite3
import threading
from collections.abc import Iterator
from typing import NamedTuple

from stager.progress import log
from stager.storage.stamps import Stamp

_FORMAT = 2  # in the file's name, so that another release starts afresh
_WRITTEN_AT_ONCE = 20_000
_YEAR_2000 = 946_684_800 * 10**9  # before it, a time is a placeholder, as in a disk image


class Known(NamedTuple):
    md5: str
    sha256: str | None = None


class KnownHashes:
    """Those of the files below one folder. It blocks, and any thread may use it."""

    def __init__(self, root: str, *, trusted: bool = True) -> None:
        """If it is not `trusted`, it recalls nothing and only learns."""
        home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        key = hashlib.sha256(os.fsencode(os.path.realpath(root))).hexdigest()[:32]
        self._path = f"{home}/stager-hashes/{key}-{_FORMAT}.sqlite"
        self._database: sqlite3.Connection | None = None
        self._recalls = trusted and os.path.exists(self._path)
        self._is_usable = True
        self._unwritten: list[tuple[bytes, str, str, str | None]] = []
        self._lock = threading.Lock()

    def recall(self, name: str, stamp: Stamp) -> Known | None:
        if not self._recalls:
            return None
        row = None
        with self._using():
            if self._is_usable:
                query = "SELECT md5, sha256 FROM files WHERE name = ? AND stamp = ?"
                row = self._opened().execute(query, (os.fsencode(name), str(stamp))).fetchone()
        return Known(*row) if row else None

    def names(self) -> list[str]:
        with self._using():
            if self._recalls:
                rows = self._opened().execute("SELECT name FROM files")
                return [os.fsdecode(name) for (name,) in rows]
        return []

    def remember(self, name: str, stamp: Stamp, known: Known) -> None:
        """The file must have been tracked (see `FileState`) when the reading began."""
        if stamp.changed_ns > _YEAR_2000:
            with self._using():
                self._unwritten.append((os.fsencode(name), str(stamp), *known))
                if len(self._unwritten) >= _WRITTEN_AT_ONCE:
                    self._write()

    def close(self) -> None:
        with self._using():
            self._write()
        with self._using():
            self._is_usable = False
            if self._database is not None:
                self._database.close()

    def _write(self) -> None:
        rows, self._unwritten = self._unwritten, []
        if rows and self._is_usable:
            with self._opened() as database:
                database.executemany("INSERT OR REPLACE INTO files VALUES (?, ?, ?, ?)", rows)

    def _opened(self) -> sqlite3.Connection:
        if self._database is None:
            os.makedirs(os.path.dirname(self._path), mode=0o700, exist_ok=True)
            self._database = sqlite3.connect(self._path, timeout=2, check_same_thread=False)
            self._database.execute(
                "CREATE TABLE IF NOT EXISTS files (name PRIMARY KEY, stamp, md5, sha256) "
                "WITHOUT ROWID"
            )
        return self._database

    @contextlib.contextmanager
    def _using(self) -> Iterator[None]:
        with self._lock:
            try:
                yield
            except (OSError, sqlite3.Error) as error:
                self._is_usable = False
                log.info("Cannot use %s, so every file is hashed: %s", self._path, error)
                if type(error) is sqlite3.DatabaseError:  # damaged: the next run starts afresh
                    with contextlib.suppress(OSError):
                        os.remove(self._path)

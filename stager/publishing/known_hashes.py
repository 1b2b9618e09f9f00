"""The hashes of local files, kept from one run to the next so that unchanged files are not read.

This is only a saving. If the database cannot be opened or is damaged, every file is hashed.
"""

import contextlib
import hashlib
import os
import sqlite3
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

from stager.files import cache_home
from stager.progress import log
from stager.storage.open_files import Stamp

_FORMAT = 2  # in the file's name, so that another release starts afresh
_SCHEMA = "CREATE TABLE IF NOT EXISTS files (name PRIMARY KEY, stamp, md5, sha256) WITHOUT ROWID"
_WRITTEN_AT_ONCE = 20_000
_YEAR_2000 = 946_684_800 * 10**9  # before it, a time is a placeholder, as in a disk image


class Hashes(NamedTuple):
    md5: str
    sha256: str | None = None


class KnownHashes(contextlib.AbstractContextManager["KnownHashes"]):
    """Those of the files below one folder. It blocks, and any thread may use it."""

    def __init__(self, root: str, *, rehash: bool = False) -> None:
        """With `rehash`, it recalls nothing and only learns."""
        key = hashlib.sha256(os.fsencode(os.path.realpath(root))).hexdigest()[:32]
        self._path = f"{cache_home()}/stager-hashes/{key}-{_FORMAT}.sqlite"
        self._database: sqlite3.Connection | None = None
        self._recalls = not rehash and os.path.exists(self._path)
        self._is_usable = True
        self._unwritten: list[tuple[bytes, str, str, str | None]] = []
        self._lock = threading.RLock()

    def recall(self, name: str, stamp: Stamp) -> Hashes | None:
        query = "SELECT md5, sha256 FROM files WHERE name = ? AND stamp = ?"
        rows = self._execute(query, (os.fsencode(name), str(stamp))) if self._recalls else []
        return Hashes(*rows[0]) if rows else None

    def names(self) -> list[str]:
        rows = self._execute("SELECT name FROM files") if self._recalls else []
        return [os.fsdecode(name) for (name,) in rows]

    def remember(self, name: str, stamp: Stamp, hashes: Hashes) -> None:
        """The file must have been tracked (see `FileState`) when the reading began."""
        with self._lock:
            if stamp.changed_ns > _YEAR_2000:
                self._unwritten.append((os.fsencode(name), str(stamp), *hashes))
            if len(self._unwritten) >= _WRITTEN_AT_ONCE:
                self._write()

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._write()
            self._is_usable = False
            if self._database is not None:
                self._database.close()

    def _write(self) -> None:
        rows, self._unwritten = self._unwritten, []
        for row in rows:
            self._execute("INSERT OR REPLACE INTO files VALUES (?, ?, ?, ?)", row)
        if rows:
            self._execute("COMMIT")

    def _execute(self, statement: str, values: Sequence[object] = ()) -> list[Any]:
        with self._lock:
            if not self._is_usable:
                return []
            try:
                if self._database is None:
                    os.makedirs(os.path.dirname(self._path), mode=0o700, exist_ok=True)
                    self._database = sqlite3.connect(self._path, timeout=2, check_same_thread=False)
                    self._database.execute(_SCHEMA)
                return self._database.execute(statement, values).fetchall()
            except (OSError, sqlite3.Error) as error:
                self._is_usable = False
                log.info("Cannot use %s, so every file is hashed: %s", self._path, error)
                if type(error) is sqlite3.DatabaseError:  # damaged: the next run starts afresh
                    with contextlib.suppress(OSError):
                        os.remove(self._path)
                return []

"""What stager knows about the files in a folder: the journals of earlier runs, made searchable."""

import contextlib
import errno
import os
import stat
import threading
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice, starmap
from typing import TYPE_CHECKING

from stager.destination.folder import JOURNAL, LOCK, Folder
from stager.destination.journal import (
    LABELS,
    NO_CRC,
    UNTRUSTED,
    FileRecord,
    are_siblings,
    read_header,
    read_records,
    recover_records,
)
from stager.errors import DiskError
from stager.formats import refuse_newer
from stager.progress import log

if TYPE_CHECKING:
    import sqlite3

STATE = ".stager-state"
VERSION = 2
OF_OTHER_NODE = 2  # as `leftover`: the latest request of another shard in the folder holds it
OUTDATED = 3  # as `leftover`: the latest request's source may lack it, or have other bytes
_BATCH = 900  # under every SQLite's limit on parameters
_BUSY_SECONDS = 60
_FIRST_COLUMNS = 7  # those of version 1
_UPGRADE = f"""
BEGIN;
CREATE TABLE IF NOT EXISTS files (
    path TEXT PRIMARY KEY, size INTEGER, mtime_ns INTEGER, origin TEXT, etag TEXT, md5 TEXT,
    trust INTEGER
) WITHOUT ROWID;
ALTER TABLE files ADD crc32 INTEGER DEFAULT {NO_CRC};
ALTER TABLE files ADD written INTEGER DEFAULT 1;
ALTER TABLE files ADD share TEXT DEFAULT '';
ALTER TABLE files ADD leftover INTEGER DEFAULT 0;
PRAGMA user_version = {VERSION};
COMMIT;
"""
# Twice as quick as the next, which is needed only for names that have a record.
_TAKE_IN_NEW = "INSERT OR IGNORE INTO files VALUES (?, ?, ?, ?, ?, ?, ?, ?, ? != 0, ?, ?)"
# A file that stager wrote stays its own when it is adopted again, as after a touch or a copy.
# If a run was killed between a record and its rename, the earlier file keeps its own record.
_TAKE_IN = """
REPLACE INTO files SELECT
    ?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8,
    CASE WHEN ?9 THEN 1 ELSE EXISTS (SELECT 1 FROM files WHERE path = ?1 AND md5 = ?6 AND written)
    END,
    ?10, ?11
WHERE NOT EXISTS (
    SELECT 1 FROM files
    WHERE path = ?1 AND (size != ?2 OR mtime_ns != ?3) AND is_there(path, size, mtime_ns)
)
"""


class State:
    """For the holder of the folder's lock. Every method blocks."""

    def __init__(self, folder: Folder, copied_to: Folder | None = None) -> None:
        self.folder = folder
        self._home = copied_to or folder  # of the journal and the database
        self._database: sqlite3.Connection | None = None
        self._in_use = threading.RLock()

    @property
    def is_empty(self) -> bool:
        return self._database is None

    def load(self, *, with_journal: bool = True) -> None:
        """Move the journal's records into the database. No process may be appending to it."""
        has_journal = with_journal and self._exists(JOURNAL)
        if not has_journal and not self._exists(STATE):
            return
        import sqlite3

        with self._guarded():
            try:
                self._take_in(has_journal)
            except (sqlite3.DatabaseError, UnicodeError) as error:
                code = getattr(error, "sqlite_errorcode", sqlite3.SQLITE_ERROR)
                if isinstance(error, sqlite3.OperationalError) and code != sqlite3.SQLITE_ERROR:
                    raise  # the trouble is the disk's
                log.warning(
                    "%s/%s is damaged, so its files count as missing.", self.folder.path, STATE
                )
                self.close()
                self._home.remove(STATE)
                self._take_in(has_journal)
            if has_journal:
                self._home.remove(JOURNAL)

    def _take_in(self, has_journal: bool) -> None:
        import sqlite3

        home, versions = self._home, []
        if self._database is None:
            self._exists(f"{STATE}-journal")
            if not self._exists(STATE):  # SQLite's own mode would keep the group from writing
                home.replace(STATE, b"", flush=False)
            elif not home.may_write(STATE):
                home.replace(STATE, home.chunks(STATE))  # another user has made it
            self._database = sqlite3.connect(f"{home.path}/{STATE}", check_same_thread=False)
            self._database.create_function("is_there", 3, self._is_there)
            self._database.create_function("are_siblings", 2, are_siblings)
            versions.append(_version(self._database, self.folder))
            self._database.executescript(_UPGRADE if versions[0] < VERSION else "")
            self._database.executescript(f"""
                PRAGMA cache_size = -16000;
                SELECT {", ".join(FileRecord._fields)} FROM files LIMIT 1;  -- fails if damaged
                CREATE TEMP TABLE selected (path TEXT PRIMARY KEY) WITHOUT ROWID;
            """)
        if has_journal:
            versions.append(read_header(home)[0])
            with self._database as database:
                records = map(tuple, recover_records(home, flush=home is self.folder))
                while batch := list(islice(records, _BATCH)):
                    if database.executemany(_TAKE_IN_NEW, batch).rowcount < len(batch):
                        database.executemany(_TAKE_IN, batch)
        if 1 in versions:
            self.disown([r.path for batch in self.records() for r in batch if self._was_adopted(r)])

    def _is_there(self, path: str, size: int, mtime_ns: int) -> bool:
        found = self.folder.status(path)
        return found is not None and (found.st_size, found.st_mtime_ns) == (size, mtime_ns)

    def _was_adopted(self, record: FileRecord) -> bool:
        """Version 1 does not say, so every file that is older than the lock counts as adopted.

        Only a file with an MD5 could be adopted, and one that is read-only came from the cache.
        """
        lock, found = self.folder.status(LOCK), self.folder.status(record.path)
        if not (record.md5 and lock and found and found.st_mode & stat.S_IWUSR):
            return False
        return record.mtime_ns == found.st_mtime_ns <= lock.st_mtime_ns

    def _exists(self, name: str) -> bool:
        """Anything but a regular file is removed, since SQLite would follow a symlink."""
        with self._home.writing(), contextlib.suppress(FileNotFoundError):
            if stat.S_ISREG(os.lstat(name, dir_fd=self._home.fd).st_mode):
                return True
            self._home.remove(name)
        return False

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        import sqlite3

        with self._in_use, self._home.writing():
            try:
                yield
            except (sqlite3.Error, UnicodeError) as error:
                if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_FULL:
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)) from None
                raise DiskError(
                    f"Cannot use {self._home.path}/{STATE}: {error}. If the disk is full, free "
                    "some space. Otherwise check the disk, or download into an empty folder."
                ) from None

    def look_up(self, paths: list[str]) -> dict[str, FileRecord]:
        found: dict[str, FileRecord] = {}
        if self._database is not None:
            with self._guarded():
                for start in range(0, len(paths), _BATCH):
                    some = paths[start : start + _BATCH]
                    query = f"{_sound_rows()} AND path IN ({','.join('?' * len(some))})"
                    rows = self._database.execute(query, some)
                    found |= {row[0]: tuple.__new__(FileRecord, row) for row in rows}
        return found

    def records(self, *, unselected: bool = False) -> Iterator[list[FileRecord]]:
        """All records in name order, or those that `select` has not been given."""
        if self._database is None:
            return
        condition = " AND path NOT IN selected" if unselected else ""
        batches = _batches(self._database, _sound_rows() + condition)
        while True:
            with self._guarded():
                batch = next(batches, None)
            if batch is None:
                return
            yield batch

    def select(self, paths: Iterable[str]) -> None:
        """Remember, until `close`, that this run's selection names these."""
        self._change("INSERT OR IGNORE INTO selected VALUES (?)", paths)

    def distrust(self, paths: Iterable[str]) -> None:
        """The next download fetches these again."""
        self._change(f"UPDATE files SET trust = {UNTRUSTED} WHERE path = ?", paths)

    def disown(self, paths: Iterable[str]) -> None:
        """Pruning spares these."""
        self._change("UPDATE files SET written = 0 WHERE path = ?", paths)

    def set_times(self, times: list[tuple[int, str]]) -> None:
        """Each is the `mtime_ns` of a path."""
        self._change_rows("UPDATE files SET mtime_ns = ? WHERE path = ?", times)

    def mark_selected(self, share: str, failed: Iterable[str]) -> None:
        """The selected files are part of the latest request, but for those that `failed`."""
        self._change(
            "UPDATE files SET leftover = 0, share = ?1 "
            "WHERE (leftover OR share != ?1) AND path IN selected",
            [share],
        )
        self._change("UPDATE files SET leftover = 1 WHERE path = ?", failed)

    def mark_unselected(self, share: str = "", *, labels: bool, outdated: bool) -> None:
        """The others are no part of it. Labels and data leave each other as they are."""
        leftover = OUTDATED if outdated else 1
        self._change(
            "UPDATE files SET leftover = CASE WHEN leftover != 1 AND are_siblings(share, ?) "
            f"THEN {OF_OTHER_NODE} ELSE {leftover} END "
            f"WHERE leftover NOT IN ({leftover}, {OUTDATED}) AND typeof(share) = 'text' "
            "AND path NOT IN selected "
            f"AND origin {'LIKE' if labels else 'NOT LIKE'} '{LABELS}%'",
            [share],
        )

    def add_unselected(self, records: list[FileRecord]) -> None:
        """Take another folder's records, for the names that this run does not select."""
        values = ", ".join(f"?{number + 1}" for number in range(len(FileRecord._fields)))
        self._change_rows(f"REPLACE INTO files SELECT {values} WHERE ?1 NOT IN selected", records)

    def forget(self, paths: Iterable[str]) -> None:
        self._change("DELETE FROM files WHERE path = ?", paths)

    def _change(self, statement: str, values: Iterable[str]) -> None:
        """Run it once for each of the values."""
        self._change_rows(statement, zip(values))

    def _change_rows(self, statement: str, rows: Iterable[Sequence[object]]) -> None:
        if self._database is not None:
            with self._guarded(), self._database as database:
                database.executemany(statement, rows)

    def close(self) -> None:
        if self._database is not None:
            self._database.interrupt()
            with self._in_use:
                self._database.close()
                self._database = None


def read_only_records(folder: Folder) -> Iterator[FileRecord]:
    """Every record, for a reader that has no lock. Damaged ones are left out."""
    import sqlite3
    from urllib.parse import quote

    # The journal first: a run that takes it in meanwhile puts its records in the database.
    recent: dict[str, FileRecord] = {}
    try:
        with contextlib.suppress(FileNotFoundError):
            recent = {record.path: record for record in read_records(folder)}
        yield from recent.values()
        if not folder.status(STATE):
            return
        os.close(folder.open(STATE, os.O_RDONLY))  # SQLite would not say why it cannot
    except OSError as error:
        raise DiskError(
            f"Cannot read stager's records in {folder.path}: {error.strerror}. "
            "Check the permissions of its .stager files."
        ) from None
    uri = f"file:{quote(os.fsencode(folder.path))}/{STATE}?mode=ro"
    with (
        contextlib.suppress(sqlite3.DatabaseError, UnicodeError),
        contextlib.closing(sqlite3.connect(uri, uri=True, timeout=_BUSY_SECONDS)) as database,
    ):
        query = _sound_rows(_FIRST_COLUMNS if _version(database, folder) == 1 else None)
        for batch in _batches(database, query):
            yield from (record for record in batch if record.path not in recent)


def _version(database: "sqlite3.Connection", folder: Folder) -> int:
    version: int = database.execute("PRAGMA user_version").fetchone()[0]
    refuse_newer(f"{folder.path}/{STATE}", version, VERSION)
    return version


def _sound_rows(columns: int | None = None) -> str:
    """SQLite has no checksums, and damage shows as values of another type."""
    kinds = list(FileRecord.__annotations__.items())[:columns]
    checks = (f"typeof({name}) = '{'text' if kind is str else 'integer'}'" for name, kind in kinds)
    return f"SELECT * FROM files WHERE {' AND '.join(checks)}"


def _batches(database: "sqlite3.Connection", query: str) -> Iterator[list[FileRecord]]:
    """In name order. Each is a query of its own, so that no lock is held between two."""
    query, last = f"{query} AND path > ? ORDER BY path LIMIT {_BATCH}", ""
    while batch := list(starmap(FileRecord, database.execute(query, [last]))):
        if batch[-1].path <= last:
            raise database.DatabaseError("its records are out of order")
        yield batch
        last = batch[-1].path


@contextlib.contextmanager
def copy_of_state(folder: Folder) -> Iterator[State]:
    """A loadable copy, for a run that must leave the folder as it is. It is thrown away after."""
    import shutil
    import tempfile

    with (
        tempfile.TemporaryDirectory(prefix="stager-") as path,
        contextlib.closing(Folder(path)) as private,
        contextlib.closing(State(folder, copied_to=private)) as state,
    ):
        # The journal first: a run that takes it in meanwhile puts its records in the database.
        for name in filter(folder.status, (JOURNAL, STATE, f"{STATE}-journal")):
            try:
                with (
                    open(folder.open(name, os.O_RDONLY), "rb") as file,
                    open(f"{path}/{name}", "wb") as copy,
                ):
                    shutil.copyfileobj(file, copy)
            except FileNotFoundError:
                continue
            except OSError as error:
                raise DiskError(
                    f"Cannot copy {folder.path}/{name} to {path}: {error.strerror}. "
                    "Check that this user may read it, and that TMPDIR has room."
                ) from None
        yield state


def is_unchanged(folder: Folder, record: FileRecord) -> bool:
    """Whether the file is still the one that stager put there."""
    status = folder.status(record.path)
    return status is not None and (status.st_size, status.st_mtime_ns) == record[1:3]

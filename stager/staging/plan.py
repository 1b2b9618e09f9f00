"""Which entries need a request, in which order, and whether the disk has room for them."""

import asyncio
import enum
import hashlib
import os
from collections.abc import AsyncGenerator
from contextlib import aclosing, closing
from functools import partial
from itertools import filterfalse
from time import monotonic
from typing import NamedTuple

from stager.destination.folder import LOCK, PARTIAL, Folder
from stager.destination.journal import (
    LABELS,
    NO_CRC,
    TRUSTED,
    UNCHECKED,
    Fields,
    FileRecord,
    JournalWriter,
)
from stager.destination.state import State, is_unchanged
from stager.engine.engine import Engine
from stager.errors import DiskError
from stager.options import Options
from stager.selection.entry import Entry, path_problem, weak_etag
from stager.sources.failures import unusable
from stager.sources.listing import look_up
from stager.sources.request import EntryStream, Source
from stager.staging.copies import recognise_copies
from stager.staging.keeping import hides_an_edit, may_hide_an_edit
from stager.staging.pruning import names_within
from stager.staging.report import Tally
from stager.staging.reuse import (
    FolderCache,
    has_stored_md5,
    is_replaced,
    matching_file,
    may_be_stale,
)
from stager.storage.base import Cause, Store
from stager.storage.body import Properties
from stager.threads import in_thread
from stager.units import format_size

Task = tuple[Entry, FileRecord | None]  # with a record: fetch only if the blob has changed since

_SPREAD_WINDOW = 32_000  # tasks that are gathered, for at most `_SPREAD_SECONDS`, to be reordered
_SPREAD_SECONDS = 0.25
_LANES = 64
_HASHING_THREADS = 4
_HASHED_AT_A_TIME = 512  # files, between two updates of the progress


class Need(enum.Enum):
    NOTHING = enum.auto()
    CHECK = enum.auto()  # fetch it only if the blob has changed since it landed
    FETCH = enum.auto()


def decide(entry: Entry, record: FileRecord | None, origin: str, least_trust: int) -> Need:
    """What an entry needs, given the record of the untouched file at its path, if there is one."""
    if record is None or record.trust < least_trust or record.origin != origin:
        return Need.FETCH
    if entry.size is None:
        return Need.CHECK
    if entry.crc32 is not None and record.crc32 not in (NO_CRC, entry.crc32):
        return Need.FETCH  # a packed file was checked by its CRC, so its MD5 is only a claim
    if etag := entry.etag:
        same = record.etag in (etag, weak_etag(etag)) or etag == weak_etag(record.etag)
    else:
        same = entry.md5 == record.md5
    return Need.NOTHING if same and entry.size == record.size else Need.FETCH


class _Comparison(NamedTuple):
    """Of some entries with the folder's records."""

    tasks: list[Task]
    right: list[FileRecord]  # of the files that need nothing
    foreign: list[str]  # the tasks' paths at which any file is the user's
    records: dict[str, FileRecord]
    touched: list[str]  # the blobs, in unknown versions, whose files may hide an edit


class Plan:
    """Call `prepare`, and then read `tasks`. What needs no request is counted in `tally`."""

    def __init__(
        self,
        engine: Engine,
        store: Store,
        source: Source,
        entries: EntryStream,
        state: State,
        tally: Tally,
        options: Options,
        *,
        prunes: bool,
        beside: bool = False,
        origin_prefix: str = "",
    ) -> None:
        """With `beside`, the folder holds another request's files, which must stay as they are."""
        self.pinned = self.has_manifest = source.manifest is not None
        kind = LABELS if source.is_labels else origin_prefix
        self.origin = partial(_origin, origin_prefix + _short_hash(source.url), kind)
        self.leftovers: set[str] = set()  # the parts of large files that dead runs left
        self._engine = engine
        self._store = store
        self._source = source
        self._entries = entries
        self._state = state
        self._folder = state.folder
        self._tally = tally
        self._prunes = prunes
        self._beside = beside
        self._least_trust = TRUSTED if options.checksum else UNCHECKED
        self._preserves_times = options.preserve_times
        self._adopts = options.checksum and not options.preserve_times
        self._source_within = _prefix_within(source.local_path, self._folder.path)
        self._spellings: dict[str, str] | None = None  # by lower case, if the disk ignores case
        self._resumable = 0  # bytes of the disk that `leftovers` take
        self._known_bytes = 0  # to transfer, as far as sizes are known
        self._unsized = 0  # files to fetch whose size is not known
        self._large_found = 0  # of the files that had no size

    async def prepare(self, cache: FolderCache | None, *, dry_run: bool = False) -> None:
        """Look at the folder, once its state is loaded. A `dry_run` never changes it."""
        self._cache = cache
        self._dry_run = dry_run
        await in_thread(self._look_around)
        manifest = self._source.manifest
        if manifest is None or dry_run or self._beside:
            return
        if _shortage(self._folder, manifest.bytes, manifest.files):
            size = files = 0  # add up what is missing before fetching anything
            async for batch in self._entries.batches():
                found = await in_thread(self._compare, [e for e in batch if e.problem is None])
                more_size, more_files = await in_thread(self._growth, found.tasks)
                size, files = size + more_size, files + more_files
            await in_thread(require_room, self._folder, cache, size - self._resumable, files)

    def _look_around(self) -> None:
        folder = self._folder
        if not self._preserves_times:  # a file with another time is then to be fetched
            recognise_copies(self._state)
        self._has_data = folder.has_data()
        self._adopts = self._adopts and self._has_data
        self._cache_has_files = self._cache is not None and not self._cache.cache.space.is_empty
        if folder.status(LOCK) and folder.status(LOCK.upper()):  # the disk ignores case
            records = (record for batch in self._state.records() for record in batch)
            self._spellings = {r.path.lower(): r.path for r in records if is_unchanged(folder, r)}
        if not self._dry_run:
            with folder.writing():
                folder.remove_temporaries()
                self.leftovers |= {name for name in folder.own_files() if name.startswith(PARTIAL)}
                for name in filterfalse(folder.may_write, self.leftovers):  # another user's
                    folder.remove(name)
            parts = filter(None, map(folder.lstat, self.leftovers))
            self._resumable = sum(status.st_blocks * 512 for status in parts)

    async def tasks(self) -> AsyncGenerator[list[Task], None]:
        window: list[Task] = []
        opened = monotonic()
        async with aclosing(self._entries.batches()) as batches:
            async for batch in batches:
                window += await self._tasks_of(self._usable(batch))
                if len(window) >= _SPREAD_WINDOW or monotonic() - opened > _SPREAD_SECONDS:
                    yield await self._admit(window)
                    window, opened = [], monotonic()
        yield await self._admit(window)

    def _usable(self, batch: list[Entry]) -> list[Entry]:
        """Fails the entries that cannot land, and returns the others."""
        usable = [entry for entry in batch if entry.problem is None]
        if len(usable) < len(batch):
            self._tally.failures += [unusable(e) for e in batch if e.problem is not None]
        if self._source_within or self._spellings is not None:
            return [entry for entry in usable if not self._collides(entry)]
        return usable

    def _collides(self, entry: Entry) -> bool:
        path, names = entry.path, self._spellings
        if self._source_within and path.startswith(self._source_within):
            detail = "It would land inside SOURCE."
        elif names is not None and (taken := names.setdefault(path.lower(), path)) != path:
            detail = f"DEST ignores case, and has {taken!r}. Choose a disk that does not."
        else:
            return False
        self._tally.fail(entry, Cause.COLLISION, detail)
        return True

    async def _tasks_of(self, entries: list[Entry]) -> list[Task]:
        if self._state.is_empty and not (self._has_data or self._cache_has_files):
            return [(entry, None) for entry in entries]
        await in_thread(self._select, entries)
        found = await in_thread(self._compare, entries)
        blobs: dict[str, Properties | None] = {}
        if found.touched:  # they are read only if their blobs have changed
            blobs = await look_up(self._engine, self._store, found.touched)
            found = await in_thread(self._compare, [_as_in(blobs, entry) for entry in entries])
        tasks, right, foreign, records, _ = found
        self._tally.skip(right)
        if tasks and (self._adopts or self._cache_has_files):
            tasks = await self._with_versions(tasks, blobs)
        if self._adopts:
            unsure = [e for e, had in tasks if e.md5 and not had and not is_replaced(e, records)]
            own = {path: records[path].crc32 for path in {e.path for e in unsure} - {*foreign}}
            if adopted := await self._adopt(await self._not_stale(unsure, blobs), own):
                tasks = [task for task in tasks if task[0].path not in adopted]
                foreign = [path for path in foreign if path not in adopted]
        if foreign and self._has_data and not self._dry_run:
            await in_thread(self._set_aside, foreign)
        return tasks

    def landed_crcs(self, entries: list[Entry]) -> dict[str, int]:
        """By path, those that earlier runs recorded. It blocks."""
        records = self._state.look_up([entry.path for entry in entries])
        return {path: record.crc32 for path, record in records.items()}

    def _set_aside(self, paths: list[str]) -> None:
        with self._folder.writing():
            for path in paths:
                self._folder.set_aside(path)

    def _select(self, entries: list[Entry]) -> None:
        """Tell the state which files are no leftovers."""
        paths = [entry.path for entry in entries]
        if self._prunes and (source := self._source.local_path):  # it may link into the folder
            read = names_within(self._folder, (os.path.join(source, e.blob_name) for e in entries))
            paths += [name for name in read if not path_problem(name)]
        self._state.select(paths)

    def _compare(self, entries: list[Entry]) -> _Comparison:
        folder, origin, least_trust = self._folder, self.origin, self._least_trust
        found = _Comparison([], [], [], self._state.look_up([entry.path for entry in entries]), [])
        tasks, right, foreign, records, touched = found
        for entry in entries:
            record = records.get(entry.path)
            if self._beside and record and not record.is_labels and folder.status(entry.path):
                if matching_file(folder, entry):
                    right.append(record)
                else:
                    detail = "A file of another request has this name. Stage it in another folder."
                    self._tally.fail(entry, Cause.COLLISION, detail)
            elif record is None or not is_unchanged(folder, record):
                tasks.append((entry, None))
                foreign.append(entry.path)
            elif (need := decide(entry, record, origin(entry), least_trust)) is Need.NOTHING:
                right.append(record)
            else:
                tasks.append((entry, record if need is Need.CHECK else None))
                if not record.written or (need is Need.FETCH and hides_an_edit(folder, record)):
                    foreign.append(entry.path)
                elif need is Need.CHECK and may_hide_an_edit(folder, record):
                    touched.append(entry.blob_name)
        return found

    async def _with_versions(
        self, tasks: list[Task], blobs: dict[str, Properties | None]
    ) -> list[Task]:
        """A list gives only names. Ask storage about those that the folder or cache may hold."""

        def may_be_here(entry: Entry) -> bool:
            if self._cache is not None and self._cache.has_any_version(entry):
                return True
            return self._adopts and self._folder.status(entry.path) is not None

        bare = [entry for entry, had in tasks if entry.size is None and not had]
        if not bare or not (wanted := await in_thread(lambda: list(filter(may_be_here, bare)))):
            return tasks
        blobs |= await look_up(self._engine, self._store, (entry.blob_name for entry in wanted))
        return [(entry if had else _as_in(blobs, entry), had) for entry, had in tasks]

    async def _not_stale(
        self, entries: list[Entry], blobs: dict[str, Properties | None]
    ) -> list[Entry]:
        """Those whose file an MD5 can vouch for. Storage is asked for the times `blobs` lacks."""
        folder = self._folder

        def has_size(entry: Entry) -> bool:
            status = folder.status(entry.path)
            return status is not None and status.st_size == entry.size

        here = await in_thread(lambda: list(filter(has_size, entries)))
        unknown = {entry.blob_name for entry in here if has_stored_md5(entry)} - blobs.keys()
        if unknown:
            blobs = blobs | await look_up(self._engine, self._store, unknown)
        return await in_thread(
            lambda: [e for e in here if not may_be_stale(folder, e, blobs, pinned=self.pinned)]
        )

    async def _adopt(self, entries: list[Entry], own: dict[str, int]) -> set[str]:
        """Record the files that have their blob's stored MD5 already, and return their paths.

        Those that stager wrote stay its `own`, which has their CRCs.
        """
        adopted: set[str] = set()
        for start in range(0, len(entries), _HASHED_AT_A_TIME):
            some = entries[start : start + _HASHED_AT_A_TIME]
            shares = (some[first::_HASHING_THREADS] for first in range(_HASHING_THREADS))
            found = await asyncio.gather(*(in_thread(self._matching, s, own) for s in shares))
            records = [record for share in found for record in share]
            if records and not self._dry_run:
                with self._folder.writing(), closing(JournalWriter(self._folder)) as journal:
                    journal.add(records)
            adopted.update(record[0] for record in records)
            for entry in some:
                if entry.path in adopted:
                    self._tally.reuse("adopted", entry)
        return adopted

    def _matching(self, entries: list[Entry], own: dict[str, int]) -> list[Fields]:
        records = []
        for entry in entries:
            if status := matching_file(self._folder, entry):
                crc32 = own.get(entry.path, NO_CRC) if entry.crc32 is None else entry.crc32
                facts = self.origin(entry), entry.etag or "", entry.md5 or "", TRUSTED, crc32
                written = int(entry.path in own)
                records.append((entry.path, status.st_size, status.st_mtime_ns, *facts, written))
        return records

    async def _admit(self, tasks: list[Task]) -> list[Task]:
        """Make sure that the disk has room for these, and put them in the order of fetching."""
        sizes = [entry.size for entry, _ in tasks if entry.size is not None]
        self._unsized += len(tasks) - len(sizes)
        self._known_bytes += sum(sizes)
        if sizes and not self._dry_run:
            if _shortage(self._folder, sum(sizes), len(sizes)):  # so look at every file
                size, files = await in_thread(self._growth, tasks)
                size -= self._resumable
                await in_thread(require_room, self._folder, self._cache, size, files)
            if self._cache is not None:
                await in_thread(self._cache.leave_room_for, sizes)
        if place_of := self._store.place_of:
            return sorted(tasks, key=lambda task: place_of(task[0].blob_name))
        return _spread(tasks)

    def _growth(self, tasks: list[Task]) -> tuple[int, int]:
        """The bytes and the files that these add to the disk, less those that they replace."""
        size = files = 0
        shared = self._cache if self._cache and self._cache.shares_space else None
        for entry, _ in tasks:
            if entry.size is not None and not (shared and shared.has(entry)):
                there = self._folder.status(entry.path)
                size += entry.size - (there.st_size if there else 0)
                files += there is None
        return size, files

    def expected_bytes(self) -> int | None:
        """A list gives no sizes. While its files prove large, the rest are taken to be alike."""
        if not self._entries.complete:
            return None
        if self._unsized <= 0:
            return self._known_bytes
        if self._large_found and self._large_found >= self._tally.staged:
            return self._known_bytes + self._unsized * self._known_bytes // self._large_found
        return None

    def found_size(self, entry: Entry, to_transfer: int) -> None:
        """A large file has shown how much of it there is to fetch."""
        self._known_bytes += to_transfer - (entry.size or 0)
        if entry.size is None:
            self._large_found += 1
            self._unsized -= 1


def _as_in(blobs: dict[str, Properties | None], entry: Entry) -> Entry:
    """A bare name gets the version that storage has told."""
    if entry.size is None and (blob := blobs.get(entry.blob_name)):
        return entry._replace(size=blob.size, etag=blob.etag, md5=blob.md5)
    return entry


def require_room(folder: Folder, cache: FolderCache | None, size: int, files: int = 0) -> None:
    """Raise unless the disk can take this much more now. A cache on it gives up files for that."""
    if shortage := _shortage(folder, size, files, cache):
        raise DiskError(
            f"{folder.path} needs at least {shortage} free. "
            "Free some, choose a larger disk, or select fewer files (--shard, --take). "
            "--prune removes leftovers only after a download."
        )


def _shortage(folder: Folder, size: int, files: int, cache: FolderCache | None = None) -> str:
    disk = os.statvfs(folder.fd)  # a filesystem that does not count reports totals of zero
    free = (disk.f_bfree if os.geteuid() == 0 else disk.f_bavail) * disk.f_frsize
    if disk.f_blocks and size > free:
        free += cache.make_room(size - free) if cache else 0
        if size > free:
            return f"{format_size(size)} of space, and has {format_size(free)}"
    if disk.f_files and files > disk.f_favail:
        return f"{files:,} inodes, and has {disk.f_favail:,}"
    return ""


def _prefix_within(source: str | None, dest: str) -> str | None:
    """The prefix of the names in `dest` that lie in `source`, if that is a folder under `dest`."""
    if source is None:
        return None
    prefix = os.path.relpath(os.path.realpath(source), os.path.realpath(dest)) + "/"
    return None if prefix.startswith("../") else prefix


def _origin(source: str, kind: str, entry: Entry) -> str:
    """Where a file came from, as its record says it."""
    if entry.blob is None:
        return source
    if entry.offset is not None:  # it is the same file in whichever pack it lies
        return entry.md5 or ""
    pinned_by_content = entry.md5 and not entry.etag  # so the same wherever it is stored
    return kind + _short_hash(entry.blob if pinned_by_content else source + entry.blob)


def _short_hash(text: str) -> str:
    return hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=8).hexdigest()


def _spread(tasks: list[Task]) -> list[Task]:
    """Azure partitions by name, so neighbours in time should be far apart in the list."""
    alone = [task for task in tasks if task[0].offset is None]
    packed = [task for task in tasks if task[0].offset is not None]  # these share their requests
    step = max(1, len(alone) // _LANES)
    return [task for start in range(step) for task in alone[start::step]] + packed

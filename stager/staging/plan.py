"""Which entries need a request, in which order, and whether the disk has room for them."""

import enum
import hashlib
import os
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from functools import partial
from time import monotonic

from stager.destination.folder import PARTIAL, Folder
from stager.destination.journal import LABELS, NO_CRC, TRUSTED, UNCHECKED, FileRecord
from stager.destination.state import State, is_unchanged
from stager.errors import DiskError
from stager.selection.entry import Entry, path_problem
from stager.sources.failures import unusable
from stager.sources.request import EntryStream, Source
from stager.staging.keeping import Keeper
from stager.staging.pruning import names_within
from stager.staging.report import Tally
from stager.staging.reuse import FolderCache, Reuse
from stager.storage.base import Cause
from stager.storage.checksums import matches
from stager.threads import in_thread
from stager.units import format_size

Task = tuple[Entry, FileRecord | None]  # with a record: fetch only if the blob has changed since

_SPREAD_WINDOW = 32_000
_SPREAD_SECONDS = 0.25
_LANES = 64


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
    same = entry.etag == record.etag if entry.etag else entry.md5 == record.md5
    return Need.NOTHING if same and entry.size == record.size else Need.FETCH


class Plan:
    def __init__(
        self,
        source: Source,
        entries: EntryStream,
        folder: Folder,
        state: State,
        tally: Tally,
        *,
        checksum: bool,
        beside: bool = False,
        keeper: Keeper | None = None,
    ) -> None:
        """With `beside`, the folder holds another request's files, which must stay as they are."""
        self.pinned = source.manifest is not None
        self.leftovers: set[str] = set()  # the parts of large files that dead runs left
        self.known_bytes = 0  # to transfer, as far as sizes are known
        self.unsized = 0  # files to fetch whose size is not
        self._large_found = 0  # of the files that had no size
        self._manifest = source.manifest
        self._entries = entries
        self._folder = folder
        self._state = state
        self._tally = tally
        self._least_trust = TRUSTED if checksum else UNCHECKED
        self._room_is_checked = False
        self.origin = partial(_origin, _short_hash(source.url), LABELS if source.is_labels else "")
        self._beside = beside
        self._keeper = keeper
        self._ignores_case = folder.ignores_case()
        self._spellings: dict[str, str] | None = None  # of each name, by its lower case
        self._local_source = source.local_path
        self._source_within = _prefix_within(source.local_path, folder.path)

    def clear_temporaries(self) -> None:
        """Remove what dead runs left, but for large files, which may resume."""
        resumable = 0
        with self._folder.writing():
            self._folder.remove_temporaries()
            for name in self._folder.own_files():
                if name.startswith(PARTIAL):
                    self.leftovers.add(name)
                    resumable += os.lstat(name, dir_fd=self._folder.fd).st_blocks * 512
            self._room = Room(self._folder, resumable)

    def ignore_room(self) -> None:
        """For a run that fetches nothing, in place of `clear_temporaries`."""
        self._room_is_checked = True

    async def check_room_first(self, reuse: Reuse) -> None:
        """For a manifest that may not fit, add up what is missing before fetching anything."""
        manifest = self._manifest
        if manifest is None or self._room.holds(manifest.bytes, manifest.files):
            return
        size = files = 0
        async for batch in self._entries.batches():
            usable = [entry for entry in batch if entry.problem is None]
            tasks, _, _ = await in_thread(self._sort_out, usable)
            more_size, more_files = await in_thread(self._growth, tasks, reuse)
            size, files = size + more_size, files + more_files
        await in_thread(self._room.widen, size, reuse.make_room)
        self._room.require(size, files)
        self._room_is_checked = True

    async def tasks(self, reuse: Reuse, *, prune: bool) -> AsyncGenerator[list[Task], None]:
        """Counts what needs no request, and yields the rest."""
        window: list[Task] = []
        opened = monotonic()
        async with aclosing(self._entries.batches()) as batches:
            async for batch in batches:
                window += await self._tasks_of(batch, reuse, prune)
                if len(window) >= _SPREAD_WINDOW or monotonic() - opened > _SPREAD_SECONDS:
                    yield _spread(window)
                    window, opened = [], monotonic()
        yield _spread(window)

    async def _tasks_of(self, batch: list[Entry], reuse: Reuse, prune: bool) -> list[Task]:
        usable = [entry for entry in batch if entry.problem is None]
        if len(usable) < len(batch):
            self._tally.failures += [unusable(e) for e in batch if e.problem is not None]
        if within := self._source_within:
            for entry in usable:
                if entry.path.startswith(within):
                    self._tally.fail(entry, Cause.COLLISION, "It would land inside SOURCE.")
            usable = [entry for entry in usable if not entry.path.startswith(within)]
        if self._ignores_case:
            usable = await in_thread(self._without_case_twins, usable)
        tasks: list[Task]
        if self._state.is_empty:
            tasks, freed = [(entry, None) for entry in usable], 0
        else:
            await in_thread(self._select, usable, prune)
            if self._beside:
                usable = await in_thread(self._leave_data_alone, usable)
            tasks, right, freed = await in_thread(self._sort_out, usable)
            self._tally.skip(right)
        if self._keeper and self._keeper.is_needed:
            await in_thread(self._keeper.protect, [entry.path for entry, _ in tasks])
        if reuse.is_possible:
            left = await reuse.sift([entry for entry, had in tasks if had is None], self.origin)
            tasks = [(entry, None) for entry in left] + [task for task in tasks if task[1]]
        sizes = [entry.size for entry, _ in tasks if entry.size is not None]
        self.unsized += len(tasks) - len(sizes)
        self.known_bytes += sum(sizes)
        if not self._room_is_checked:
            growth = sum(sizes) - freed, len(sizes)
            if not self._room.holds(*growth):  # only now is it worth looking at every file
                growth = await in_thread(self._growth, tasks, reuse)
                await in_thread(self._room.widen, growth[0], reuse.make_room)
            self._room.claim(*growth)
        return tasks

    def _without_case_twins(self, entries: list[Entry]) -> list[Entry]:
        """Fails each entry whose name differs only in case from one that is taken."""
        if self._spellings is None:
            records = (record for batch in self._state.records() for record in batch)
            self._spellings = {
                r.path.lower(): r.path for r in records if is_unchanged(self._folder, r)
            }
        free = []
        for entry in entries:
            if (taken := self._spellings.setdefault(entry.path.lower(), entry.path)) == entry.path:
                free.append(entry)
            else:
                detail = f"DEST ignores case, and has {taken!r}. Choose a disk that does not."
                self._tally.fail(entry, Cause.COLLISION, detail)
        return free

    def _select(self, entries: list[Entry], prune: bool) -> None:
        paths = [entry.path for entry in entries]
        if prune and self._local_source:  # its files may be links into the folder
            sources = (os.path.join(self._local_source, entry.blob_name) for entry in entries)
            paths += [
                name for name in names_within(self._folder, sources) if not path_problem(name)
            ]
        self._state.select(paths)

    def _leave_data_alone(self, labels: list[Entry]) -> list[Entry]:
        """Those of the entries whose names no file of the data has."""
        records = self._state.look_up([entry.path for entry in labels])
        free = []
        for entry in labels:
            record = records.get(entry.path)
            if record is None or record.is_labels or not self._folder.status(entry.path):
                free.append(entry)
            elif self._has_md5_of(entry):
                self._tally.skip([record])
            else:
                detail = "A file of the data has this name. Stage the labels in another folder."
                self._tally.fail(entry, Cause.COLLISION, detail)
        return free

    def _has_md5_of(self, entry: Entry) -> bool:
        with self._folder.writing():
            return bool(entry.md5) and matches(self._folder.chunks(entry.path), entry.md5)

    def _growth(self, tasks: list[Task], reuse: Reuse) -> tuple[int, int]:
        """The bytes and the files that these add to the folder, less those that they replace."""
        size = files = 0
        for entry, _ in tasks:
            if entry.size is not None and reuse.takes_space(entry):
                there = self._folder.status(entry.path)
                size += entry.size - (there.st_size if there else 0)
                if there is None:
                    files += 1
        return size, files

    def expected_bytes(self) -> int | None:
        """A list gives no sizes. While its files prove large, the rest are taken to be alike."""
        if not self._entries.complete:
            return None
        if self.unsized <= 0:
            return self.known_bytes
        if self._large_found and self._large_found >= self._tally.staged:
            return self.known_bytes + self.unsized * self.known_bytes // self._large_found
        return None

    def found_size(self, entry: Entry, to_transfer: int) -> None:
        """A large file has shown how much of it there is to fetch."""
        self.known_bytes += to_transfer - (entry.size or 0)
        if entry.size is None:
            self._large_found += 1
            self.unsized -= 1

    def _sort_out(self, entries: list[Entry]) -> tuple[list[Task], list[FileRecord], int]:
        """Entries to fetch, records of those already right, and bytes that will be replaced."""
        records = self._state.look_up([entry.path for entry in entries])
        tasks: list[Task] = []
        right: list[FileRecord] = []
        freed = 0
        for entry in entries:
            record = records.get(entry.path)
            if record is not None and not is_unchanged(self._folder, record):
                record = None
            need = decide(entry, record, self.origin(entry), self._least_trust)
            if record is None:
                tasks.append((entry, None))
            elif need is Need.NOTHING:
                right.append(record)
            elif need is Need.CHECK:
                tasks.append((entry, record))
            else:
                tasks.append((entry, None))
                freed += record.size if entry.size is not None else 0
        return tasks, right, freed


class Room:
    """The space and inodes that were free at the start, less what has been claimed since."""

    def __init__(self, folder: Folder, reusable: int = 0) -> None:
        self._path = folder.path
        status = os.statvfs(folder.fd)
        privileged = os.geteuid() == 0
        blocks = status.f_bfree if privileged else status.f_bavail
        # Filesystems that do not count report a total of zero.
        self._bytes = blocks * status.f_frsize + reusable if status.f_blocks else 1 << 70
        self._files = status.f_favail if status.f_files else 1 << 70
        self._claimed_bytes = self._claimed_files = 0

    def holds(self, size: int, files: int) -> bool:
        return (
            self._claimed_bytes + size <= self._bytes and self._claimed_files + files <= self._files
        )

    def widen(self, size: int, free: Callable[[int], int]) -> None:
        """If `size` bytes do not fit, ask `free` for the rest. It says how many it has freed."""
        if (short := self._claimed_bytes + size - self._bytes) > 0:
            self._bytes += free(short)

    def claim(self, size: int, files: int) -> None:
        self.require(size, files)
        self._claimed_bytes += size
        self._claimed_files += files

    def require(self, size: int, files: int) -> None:
        if self.holds(size, files):
            return
        size, files = self._claimed_bytes + size, self._claimed_files + files
        if size > self._bytes:
            need = f"{format_size(size)} of space, and has {format_size(self._bytes)}"
        else:
            need = f"{files:,} inodes, and has {self._files:,}"
        raise DiskError(
            f"{self._path} needs at least {need} free. "
            "Free some, choose a larger disk, or select fewer files (--shard, --take)."
        )


def require_room(folder: Folder, cache: FolderCache | None, size: int) -> None:
    room = Room(folder)
    if cache is not None:
        room.widen(size, cache.make_room)
    room.require(size, 0)


def _prefix_within(source: str | None, dest: str) -> str | None:
    """How names in `dest` start if they lie in `source`, where that is a folder under `dest`."""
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

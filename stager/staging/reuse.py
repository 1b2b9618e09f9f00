"""Files that need no request: those that lie in DEST already, and those in the node's cache."""

import asyncio
import contextlib
import functools
import os
from collections.abc import Callable
from itertools import chain
from typing import NamedTuple

from zlib_ng import zlib_ng

from stager.cache.contents import Cache, cache_dir_at
from stager.cache.copying import READ_ONLY, Opened, clone
from stager.cache.keys import Key, key_of
from stager.destination.folder import Folder
from stager.destination.journal import NO_CRC, TRUSTED, JournalWriter
from stager.destination.state import State
from stager.engine.engine import Engine
from stager.engine.pipeline import File, Part
from stager.options import Options
from stager.selection.entry import RESERVED_PREFIX, Entry
from stager.sources.listing import look_up
from stager.staging.report import Tally
from stager.storage.base import Store
from stager.storage.body import Properties
from stager.storage.checksums import Check, matches
from stager.threads import in_thread

_THREADS = 4
_FILES_PER_TURN = 512  # between two looks at the progress, and two chances to stop
_KEPT_FREE = 4  # the cache leaves one part in so many of a disk that it shares with the folder


class CacheAccess(NamedTuple):
    """How each process of a download opens the cache. It can be pickled."""

    cache_dir: str
    url: str  # of the store
    checksum: bool
    size: int | None = None
    hard_links: bool = False
    run: int | None = None  # the first process fills in these two, for its workers
    keeps_free: int | None = None

    @classmethod
    def of(cls, options: Options, url: str) -> "CacheAccess | None":
        """None if the download uses no cache."""
        if options.cache_dir is None or options.cache_size == 0:
            return None
        cache_dir = cache_dir_at(options.cache_dir)
        return cls(cache_dir, url, options.checksum, options.cache_size, options.hard_links)


class FolderCache:
    """The cache as one folder uses it. Its methods block. Entries must have size and version."""

    def __init__(self, access: CacheAccess, folder: Folder) -> None:
        self.cache = Cache(access.cache_dir, access.size, access.run)
        space = self.cache.space
        self.shares_disk = os.fstat(space.fd).st_dev == os.fstat(folder.fd).st_dev
        # A hard link has the cache's mode, which must not show more than the umask would.
        self.hard_links = access.hard_links and self.shares_disk and not _umask() & READ_ONLY
        if access.keeps_free is not None:
            space.keeps_free = access.keeps_free
        elif self.shares_disk:  # the folder comes first, and its size may not be known yet
            space.keeps_free = space.free_on_disk // _KEPT_FREE
        self.access = access._replace(run=space.run, keeps_free=space.keeps_free)
        self._folder = folder
        self._unclaimed = space.free_on_disk + space.used  # by the folder, of their disk
        self._freed = 0

    def close(self) -> None:
        self.cache.close()

    def key(self, entry: Entry) -> Key:
        return key_of(self.access.url, entry, self.access.checksum)

    def has(self, entry: Entry) -> bool:
        return bool(entry.size) and self.cache.has(self.key(entry))

    def version(self, entry: Entry) -> Entry | None:
        """A list's bare name, as the version that the cache has. Storage must confirm its ETag."""
        if (key := self.cache.version(self.key(entry))) is None or not key.etag:
            return None
        return entry._replace(size=key.size, etag=key.etag, md5=key.md5 or None)

    def get(self, entry: Entry) -> File | None:
        """A small file, if the cache has it."""
        if (data := self.cache.get(self.key(entry)) if entry.size else b"") is None:
            return None
        return _whole(entry, zlib_ng.crc32(data)), data

    def give(self, entry: Entry, temporary: str) -> Part | None:
        """Make `temporary` in the folder from the cache, if that has the file."""
        key, folder, check = self.key(entry), self._folder, Check()
        if not self.cache.copy_out(key, temporary, folder.fd, hard_link=self.hard_links):
            return None
        for chunk in folder.chunks(temporary):
            check.update(chunk)
        return _whole(entry, check.crc32)

    def put(self, files: list[File], wait: bool = True) -> list[File]:
        """Keep small files that are checked. Without `wait`, it returns those that need that."""
        return [
            (part, data)
            for part, data in files
            if data and not self.cache.put(self._key_of(part), data, wait=wait)
        ]

    def take(self, part: Part, temporary: str) -> None:
        """Keep a checked file of the folder. `put` is cheaper, but makes no link."""
        if part.length:
            with Opened(temporary, self._folder.fd) as source:
                self.cache.copy_in(self._key_of(part), source, hard_link=self.hard_links)

    def _key_of(self, part: Part) -> Key:
        name, found = self.key(part.entry).name, part.found
        facts = found.size, found.etag, found.md5 or "", part.entry.crc32
        return Key(name, *facts, self.access.checksum)

    def expect(self, entries: list[Entry]) -> None:
        """Leave room on a shared disk for these files, which are about to be staged."""
        if self.shares_disk and not self.shares_space:
            space = self.cache.space
            self._unclaimed -= sum(space.cost(entry.size or 0) for entry in entries)
            with contextlib.suppress(OSError):
                space.lower_limit(self._unclaimed - self._unclaimed // _KEPT_FREE)
                if self._unclaimed < space.used:
                    self._freed += space.free(space.used - self._unclaimed, own=True)

    def make_room(self, size: int) -> int:
        """Give up cached files on the folder's disk. Returns the bytes that are newly free."""
        freed, self._freed = self._freed, 0
        with contextlib.suppress(OSError):
            freed += self.cache.space.free(size - freed, own=True) if self.shares_disk else 0
        return freed

    @functools.cached_property
    def shares_space(self) -> bool:
        """Whether a file that comes from the cache takes no more of the disk."""
        if self.hard_links or not self.shares_disk:
            return self.hard_links
        fd = self.cache.space.fd
        with (
            contextlib.suppress(OSError),
            Opened("ledger", fd) as source,
            Opened(".", fd, os.O_WRONLY | os.O_TMPFILE) as target,
        ):
            return clone(source, target)
        return False


def _whole(entry: Entry, crc32: int) -> Part:
    size = entry.size or 0
    return Part(entry, Properties(size, entry.etag or "", entry.md5), 0, size, True, crc32)


class Reuse:
    def __init__(
        self,
        engine: Engine,
        store: Store,
        folder: Folder,
        tally: Tally,
        cache: FolderCache | None,
        adopts: bool,
        state: State,
    ) -> None:
        self._state = state
        self._engine = engine
        self._store = store
        self._folder = folder
        self._tally = tally
        self._cache = cache
        self._cache_has_files = cache is not None and not cache.cache.space.is_empty
        with folder.writing(), os.scandir(folder.fd) as found:
            self._may_adopt = adopts and any(
                not item.name.startswith(RESERVED_PREFIX) for item in found
            )

    @property
    def is_possible(self) -> bool:
        return self._may_adopt or self._cache is not None

    def takes_space(self, entry: Entry) -> bool:
        return not (self._cache and self._cache.shares_space and self._cache.has(entry))

    def make_room(self, size: int) -> int:
        return self._cache.make_room(size) if self._cache else 0

    async def sift(self, entries: list[Entry], origin: Callable[[Entry], str]) -> list[Entry]:
        """Adopt those that lie in the folder already. Returns the others, for cache or storage."""
        if self._cache is not None:
            await in_thread(self._cache.expect, entries)
        if not (self._may_adopt or self._cache_has_files):
            return entries
        if bare := await in_thread(self._worth_asking_about, entries):
            blobs = await look_up(self._engine, self._store, (entry.blob_name for entry in bare))
            found = {
                entry.path: entry._replace(size=blob.size, etag=blob.etag, md5=blob.md5)
                for entry in bare
                if (blob := blobs.get(entry.blob_name))
            }
            entries = [found.get(entry.path, entry) for entry in entries]
        if not (adoptable := await in_thread(self.adoptable, entries)):
            return entries
        left: list[Entry] = []
        with self._folder.writing(), contextlib.closing(JournalWriter(self._folder)) as journal:

            def adopt_all(some: list[Entry]) -> list[bool]:
                return [e.path in adoptable and self._adopt(e, origin(e), journal) for e in some]

            for start in range(0, len(entries), _FILES_PER_TURN):
                turn = entries[start : start + _FILES_PER_TURN]
                step = -(-len(turn) // _THREADS)
                shares = [turn[at : at + step] for at in range(0, len(turn), step)]
                done = await asyncio.gather(*(in_thread(adopt_all, share) for share in shares))
                for entry, is_adopted in zip(turn, chain(*done), strict=True):
                    if is_adopted:
                        self._tally.reuse("adopted", entry)
                    else:
                        left.append(entry)
        return left

    def _worth_asking_about(self, entries: list[Entry]) -> list[Entry]:
        """A list gives only names, and a file is known by its MD5 or its version."""

        def may_be_here(entry: Entry) -> bool:
            if self._cache is not None and self._cache.version(entry):
                return True
            return self._may_adopt and self._folder.status(entry.path) is not None

        return [entry for entry in entries if entry.size is None and may_be_here(entry)]

    def adoptable(self, entries: list[Entry]) -> set[str]:
        """The paths whose files may be judged by the stored MD5.

        Storage does not check that MD5, and it may be left from a blob's earlier content. So it
        proves nothing about a file that is known to come from another version.
        """
        if not self._may_adopt:
            return set()
        records = self._state.look_up([entry.path for entry in entries])

        def is_replaced(entry: Entry) -> bool:
            record = records.get(entry.path)
            has_own_etag = entry.etag and entry.blob is None
            return bool(record and has_own_etag and record.etag != entry.etag)

        return {entry.path for entry in entries if not is_replaced(entry)}

    def _adopt(self, entry: Entry, origin: str, journal: JournalWriter) -> bool:
        if not (entry.md5 or "").isprintable() or (status := self._matching_file(entry)) is None:
            return False
        crc32 = NO_CRC if entry.crc32 is None else entry.crc32
        facts = origin, entry.etag or "", entry.md5 or "", TRUSTED, crc32, 0
        journal.add([(entry.path, status.st_size, status.st_mtime_ns, *facts)])
        return True

    def foresee(self, entries: list[Entry]) -> list[str | None]:
        """How each pinned entry would be staged without a request, if so. Nothing is written."""
        adoptable = self.adoptable(entries)

        def way(entry: Entry) -> str | None:
            if entry.path in adoptable and self._matching_file(entry):
                return "adopted"
            return "cached" if self._cache and self._cache.has(entry) else None

        return list(map(way, entries))

    def _matching_file(self, entry: Entry) -> os.stat_result | None:
        """That of the file at the entry's path, if it has the stored MD5, and a pack's CRC."""
        before = self._folder.status(entry.path)
        if before is None or before.st_size != entry.size or not entry.md5:
            return None
        try:
            is_equal = matches(self._folder.chunks(entry.path), entry.md5, entry.crc32)
        except OSError:
            return None
        after = self._folder.status(entry.path)
        is_steady = after and (after.st_ino, after.st_mtime_ns) == (
            before.st_ino,
            before.st_mtime_ns,
        )
        return after if is_steady and is_equal else None


def _umask() -> int:
    """Asking the kernel would change it for a moment, under other threads."""
    with open("/proc/self/status") as status:
        return next((int(line.split()[1], 8) for line in status if line.startswith("Umask")), 0)

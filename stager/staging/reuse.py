"""Files that need no request: those that lie in DEST already, and those in the node's cache."""

import asyncio
import contextlib
import hashlib
import os
from collections.abc import Callable
from typing import NamedTuple

from stager.cache.contents import Cache
from stager.cache.keys import Key, key_of
from stager.cache.sharing import READ_ONLY, Sharing
from stager.destination.folder import Folder
from stager.destination.journal import NO_CRC, TRUSTED, UNCHECKED, JournalWriter
from stager.engine.engine import Engine
from stager.manifests.entry import RESERVED_PREFIX, Entry
from stager.sources.dense_names import with_properties
from stager.staging.report import Tally
from stager.store.base import Store
from stager.store.checksums import crc32_of
from stager.store.content import encode_md5
from stager.threads import in_thread

_THREADS = 4
_FILES_PER_TURN = 512  # between two looks at the progress, and two chances to stop


class CacheAccess(NamedTuple):
    """How each process of a download opens the cache. It can be pickled."""

    cache_dir: str
    url: str  # of the store
    checksum: bool


class FolderCache:
    """The cache as one folder uses it. Its methods may wait for the disk."""

    def __init__(self, access: CacheAccess, folder: Folder, size: int | None = None) -> None:
        self.access = access
        self.cache = Cache(access.cache_dir, size)
        self.shares_disk = os.stat(self.cache.folder).st_dev == os.fstat(folder.fd).st_dev
        self._folder = folder
        # A hard link has the cache's mode, which must not show more than the umask would.
        self._sharing = Sharing(hard_links=not _umask() & READ_ONLY)

    def close(self) -> None:
        self.cache.close()

    def _key(self, entry: Entry) -> Key:
        return key_of(self.access.url, entry, self.access.checksum)

    def has(self, entry: Entry) -> bool:
        return bool(entry.size) and self.cache.has(self._key(entry))

    def give(self, entry: Entry, temporary: str) -> bool:
        return self.cache.give(self._key(entry), temporary, self._folder.fd, self._sharing)

    def take(self, entry: Entry, temporary: str) -> None:
        """Keep a checked file, before it is recorded: its time and its inode may change."""
        if entry.size and not self._share_instead(self._key(entry), temporary):
            with open(self._folder.open(temporary, os.O_RDONLY), "rb", buffering=0) as file:
                self.cache.take(self._key(entry), file.fileno(), self._sharing)

    def _share_instead(self, key: Key, temporary: str) -> bool:
        """Downloads that run side by side each fetch a file, but need not each store it."""
        if not (self.shares_disk and self.cache.has(key)):
            return False
        folder, shared = self._folder, self._folder.temporary_name()
        try:
            if is_given := self.cache.give(key, shared, folder.fd, self._sharing, drop=False):
                os.rename(shared, temporary, src_dir_fd=folder.fd, dst_dir_fd=folder.fd)
        except OSError:
            return False
        finally:
            folder.remove(shared)
        return is_given


class Reuse:
    def __init__(
        self,
        engine: Engine,
        store: Store,
        folder: Folder,
        tally: Tally,
        cache: FolderCache | None,
        adopts: bool,
    ) -> None:
        self._engine = engine
        self._store = store
        self._folder = folder
        self._tally = tally
        self._cache = cache
        self._trust = TRUSTED if cache is None or cache.access.checksum else UNCHECKED
        self._cache_has_files = cache is not None and cache.cache.space.used > 0
        with folder.writing(), os.scandir(folder.fd) as found:
            self._may_adopt = adopts and any(
                not item.name.startswith(RESERVED_PREFIX) for item in found
            )

    @property
    def is_possible(self) -> bool:
        return self._may_adopt or self._cache_has_files

    def takes_space(self, entry: Entry) -> bool:
        return not (self._cache and self._cache.shares_disk and self._cache.has(entry))

    def make_room(self, size: int) -> int:
        """Give up idle files of a cache on the same disk. Returns the bytes that are freed."""
        if self._cache is None or not self._cache.shares_disk:
            return 0
        with contextlib.suppress(OSError):
            return self._cache.cache.space.free(size)
        return 0

    async def sift(self, entries: list[Entry], origin: Callable[[Entry], str]) -> list[Entry]:
        """Stage those that can be staged without a request, and return the others."""

        if bare := await in_thread(self._worth_asking_about, entries):
            found = await with_properties(self._engine, self._store, bare)
            entries = [found.get(entry.path, entry) for entry in entries]
        left: list[Entry] = []
        with self._folder.writing(), contextlib.closing(JournalWriter(self._folder)) as journal:

            def stage_all(some: list[Entry]) -> list[str | None]:
                return [self._stage(entry, origin(entry), journal) for entry in some]

            for start in range(0, len(entries), _FILES_PER_TURN):
                turn = entries[start : start + _FILES_PER_TURN]
                step = -(-len(turn) // _THREADS)
                shares = [turn[at : at + step] for at in range(0, len(turn), step)]
                done = await asyncio.gather(*(in_thread(stage_all, share) for share in shares))
                for entry, how in zip(turn, (how for each in done for how in each), strict=True):
                    if how is None:
                        left.append(entry)
                    else:
                        self._tally.reuse(how, entry)
        return left

    def _worth_asking_about(self, entries: list[Entry]) -> list[Entry]:
        """A list gives only names, and a file is known by its MD5 or its version."""
        bare = [entry for entry in entries if entry.size is None]
        if self._cache_has_files:
            return bare
        return [entry for entry in bare if self._folder.status(entry.path)]

    def _stage(self, entry: Entry, origin: str, journal: JournalWriter) -> str | None:
        def record(status: os.stat_result, crc32: int = NO_CRC, *, written: bool = True) -> None:
            trust = self._trust if entry.md5 else TRUSTED
            facts = entry.etag or "", entry.md5 or "", trust, crc32, int(written)
            journal.add([(entry.path, status.st_size, status.st_mtime_ns, origin, *facts)])

        if entry.size is None or not (entry.md5 or "").isprintable():
            return None
        if self._may_adopt and (status := self._matching_file(entry)):
            record(status, written=False)
            return "adopted"
        if self._cache is None:
            return None
        folder, temporary = self._folder, self._folder.temporary_name()
        try:
            if not entry.size:
                os.close(folder.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL))
            elif not self._cache.give(entry, temporary):
                return None
            crc32 = NO_CRC if entry.md5 else crc32_of(folder.chunks(temporary))
            record(os.lstat(temporary, dir_fd=folder.fd), crc32)
            folder.place(temporary, entry.path)
        except OSError:
            return None  # an ordinary fetch meets the same trouble, and reports it
        finally:
            folder.remove(temporary)  # renaming leaves it if both names are links to one file
        return "cached"

    def foresee(self, entry: Entry) -> str | None:
        """How a pinned entry would be staged without a request, if it would. Nothing is written."""
        if self._may_adopt and self._matching_file(entry):
            return "adopted"
        return "cached" if self._cache and self._cache.has(entry) else None

    def _matching_file(self, entry: Entry) -> os.stat_result | None:
        """That of the file at the entry's path, if it has the stored MD5."""
        before = self._folder.status(entry.path)
        if before is None or before.st_size != entry.size or not entry.md5:
            return None
        try:
            with open(self._folder.open(entry.path, os.O_RDONLY), "rb", buffering=0) as file:
                md5 = hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False))
                after = os.fstat(file.fileno())
        except OSError:
            return None
        is_steady = (after.st_ino, after.st_mtime_ns) == (before.st_ino, before.st_mtime_ns)
        return after if is_steady and encode_md5(md5.digest()) == entry.md5 else None


def _umask() -> int:
    """Asking the kernel would change it for a moment, under other threads."""
    with open("/proc/self/status") as status:
        return next((int(line.split()[1], 8) for line in status if line.startswith("Umask")), 0)

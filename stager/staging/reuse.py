"""Files that need no request: those in the node's cache, and those that lie in DEST already."""

import contextlib
import functools
import os
import struct
from typing import NamedTuple

from zlib_ng import zlib_ng

from stager.cache.contents import Cache, cache_dir_at
from stager.cache.copying import READ_ONLY, Opened, clone
from stager.cache.keys import Key, key_of, record_name
from stager.destination.folder import Folder
from stager.destination.journal import FileRecord
from stager.engine.pipeline import File, Part
from stager.linux import call_libc, current_umask
from stager.options import Options
from stager.selection.entry import Entry
from stager.storage.body import Properties
from stager.storage.checksums import matches

_KEPT_FREE = 4  # the cache leaves one part in so many of a disk that it shares with the folder
_STATX_BYTES = 256
_STATX_MTIME_AND_BTIME = 0x840
_STATX_TIMES = struct.Struct("=80xq24xq")  # the seconds of stx_btime and stx_mtime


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
        self.hard_links = access.hard_links and self.shares_disk and not current_umask() & READ_ONLY
        if access.keeps_free is not None:
            space.keeps_free = access.keeps_free
        elif self.shares_disk:  # the folder comes first, and its size may not be known yet
            space.keeps_free = space.free_on_disk // _KEPT_FREE
        self.access = access._replace(run=space.run, keeps_free=space.keeps_free)
        self._folder = folder
        self._unclaimed = space.free_on_disk + space.used  # by the folder, of their disk

    def close(self) -> None:
        self.cache.close()

    def key(self, entry: Entry) -> Key:
        return key_of(self.access.url, entry, self.access.checksum)

    def has(self, entry: Entry) -> bool:
        return bool(entry.size) and self.cache.has(self.key(entry))

    def has_any_version(self, entry: Entry) -> bool:
        """For a list's bare name, whose size and version only storage knows."""
        return os.access(record_name(self.access.url, entry), os.F_OK, dir_fd=self.cache.space.fd)

    def get(self, entry: Entry) -> File | None:
        """A small file, if the cache has it."""
        if (data := self.cache.get(self.key(entry)) if entry.size else b"") is None:
            return None
        return _whole(entry, zlib_ng.crc32(data)), data

    def give(self, entry: Entry, temporary: str) -> Part | None:
        """Make `temporary` in the folder from the cache, if that has the file."""
        key, folder, crc32 = self.key(entry), self._folder, 0
        if not self.cache.copy_out(key, temporary, folder.fd, hard_link=self.hard_links):
            return None
        for chunk in folder.chunks(temporary):
            crc32 = zlib_ng.crc32(chunk, crc32)
        return _whole(entry, crc32)

    def put(self, files: list[File], wait: bool = True) -> list[File]:
        """Keep small files that are checked. Without `wait`, it returns those that must wait."""
        put, key = self.cache.put, self._key_of
        return [file for file in files if file[1] and not put(key(file[0]), file[1], wait=wait)]

    def take(self, part: Part, temporary: str) -> None:
        """Keep a checked file of the folder. `put` is cheaper, but makes no link."""
        if part.length:
            with Opened(temporary, self._folder.fd) as source:
                self.cache.copy_in(self._key_of(part), source, hard_link=self.hard_links)

    def _key_of(self, part: Part) -> Key:
        """With the size and version that the reply told."""
        name, found = record_name(self.access.url, part.entry), part.found
        facts = name, found.size, found.etag, found.md5 or "", part.entry.crc32
        return tuple.__new__(Key, (*facts, self.access.checksum))

    def leave_room_for(self, sizes: list[int]) -> None:
        """On a shared disk, shrink the cache by files that the folder is about to get."""
        if self.shares_disk and not self.shares_space:
            space = self.cache.space
            self._unclaimed -= sum(map(space.cost, sizes))
            with contextlib.suppress(OSError):
                space.lower_limit(self._unclaimed - self._unclaimed // _KEPT_FREE)
                space.free(space.used - self._unclaimed, own=True)

    def make_room(self, size: int) -> int:
        """Give up cached files on the folder's disk. Returns the bytes that are newly free."""
        with contextlib.suppress(OSError):
            return self.cache.space.free(size, own=True) if self.shares_disk else 0
        return 0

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


def is_replaced(entry: Entry, records: dict[str, FileRecord]) -> bool:
    """Whether the file at the entry's path is known to come from another version of its blob.

    The stored MD5 then proves nothing: storage does not check it, so it may be the old one still.
    """
    record = records.get(entry.path)
    return bool(record and entry.etag and entry.blob is None and record.etag != entry.etag)


def has_stored_md5(entry: Entry) -> bool:
    """Whether its MD5 is storage's word. Those of published files are stager's own."""
    return bool(entry.etag) and entry.offset is None


def may_be_stale(
    folder: Folder, entry: Entry, blobs: dict[str, Properties | None], *, pinned: bool
) -> bool:
    """Whether the file was there before its blob was written, so that both may have an old MD5."""
    if not has_stored_md5(entry):
        return False
    blob = blobs.get(entry.blob_name)
    if blob is None or blob.etag != entry.etag:  # of a pinned version, only the MD5 is left
        return not (pinned and entry.blob_name in blobs)
    return _arrival(folder, entry.path) < (blob.modified or 0)


def _arrival(folder: Folder, path: str) -> int:
    """The later of a file's birth and its time, since rclone and AzCopy may set the time back.

    The ctime will not do: a link or a `chmod` moves it.
    """
    import ctypes

    found = ctypes.create_string_buffer(_STATX_BYTES)  # what statx cannot tell stays 0
    with contextlib.suppress(OSError):
        call_libc("statx", folder.fd, os.fsencode(path), 0, _STATX_MTIME_AND_BTIME, found)
    return int(max(_STATX_TIMES.unpack_from(found)))


def matching_file(folder: Folder, entry: Entry) -> os.stat_result | None:
    """The status of the file at the entry's path, if it has the stored MD5, and a pack's CRC."""
    before = folder.status(entry.path)
    if before is None or before.st_size != entry.size or not entry.md5:
        return None
    with contextlib.suppress(OSError):
        if matches(folder.chunks(entry.path), entry.md5, entry.crc32):
            after = folder.status(entry.path)
            if after and (after.st_ino, after.st_mtime_ns) == (before.st_ino, before.st_mtime_ns):
                return after
    return None

"""The messages of `linux/fuse.h` that a read-only filesystem needs, and the index in their terms.

They are those of Linux 5.15. Nothing in a mount ever changes, so the kernel may keep each answer.
"""

import contextlib
import os
import stat
import struct
import time
from functools import lru_cache
from zlib import crc32

from stager.reading.index import Index
from stager.storage.body import Bytes
from stager.units import KIB

LOOKUP, FORGET, GETATTR, READ, STATFS, GETXATTR = 1, 2, 3, 15, 17, 22
OPENDIR, RELEASEDIR, INTERRUPT, IOCTL, BATCH_FORGET, READDIRPLUS = 27, 29, 36, 39, 42, 44
ROOT = 1  # the top folder's inode

# A request is a header, and then its arguments.
HEADER = struct.Struct("=IIQQ")  # length, opcode, the request's number, inode
CALLER = struct.Struct("=32xI")  # its thread, or 0 if that lies outside our process namespace
ARGUMENTS = 40
RANGE = struct.Struct("=48xQI")  # offset and size, of READ and READDIRPLUS
XATTR_ROOM = struct.Struct("=40xI")
XATTR_NAME = 48
INTERRUPTED = struct.Struct("=40xQ")  # the other request's number
REQUEST_ROOM = 8192  # the least that the kernel accepts

REPLY = struct.Struct("=IiQ")  # length, minus the error, the request's number
# Inode, size, blocks, three times, their nanoseconds, mode, links, user, group and block size.
_STAT = "3Q3q3I4I4xI4x"
_ATTRIBUTES = struct.Struct(f"=Q8x{_STAT}")  # after the seconds for which they hold
_ENTRY = struct.Struct(f"=Q8xQQ8x{_STAT}")  # after the inode, and the same for name and them
_DIRENT = struct.Struct("=QQII")  # inode, offset of the next, length of the name, type
_USAGE = struct.Struct("=Q16xQ8xIII28x")  # blocks, files, block size, longest name, block size
XATTR_SIZE = struct.Struct("=I4x")
KEEP_LISTING = struct.pack("=8xI4x", 1 << 1 | 1 << 3)  # no handle; KEEP_CACHE and CACHE_DIR

_INIT = struct.Struct("=4I2H2IH34x")
_VERSION = 7, 31
_ASYNC_READ, _DO_READDIRPLUS, _PARALLEL_DIROPS, _MAX_PAGES = 1, 1 << 13, 1 << 18, 1 << 22
_INVALIDATE, _INVAL_INODE = struct.Struct("=Qqq"), 2
WAITING_READS = 1024  # the kernel's own limit is 12

_DEPTH_BITS = 10
_FILE = (1 << _DEPTH_BITS) - 1  # in place of a depth; no name of 1,024 characters is so deep
_FOR_GOOD = 10 * 365 * 86400
_SECOND = 1_000_000_000
_PAGE = 4 * KIB
_BEST_READ = 128 * KIB
_DOTS = b".", b".."
_NO_INODE = bytes(_ENTRY.size)
_ABSENT = _ENTRY.pack(0, _FOR_GOOD, *[0] * 15)
MODE = 0o755  # so that scripts run and a copy can be removed. The mount itself is read-only.


def greet(device: int, read_ahead: int) -> None:
    """Answer INIT, the first request of a mount."""
    unique = HEADER.unpack_from(os.read(device, REQUEST_ROOM))[2]
    flags = _ASYNC_READ | _DO_READDIRPLUS | _PARALLEL_DIROPS | _MAX_PAGES
    longest_write, nanoseconds, pages_of_a_read = 4096, 1, 256
    limits = WAITING_READS, WAITING_READS, longest_write, nanoseconds, pages_of_a_read
    reply(device, unique, _INIT.pack(*_VERSION, read_ahead, flags, *limits))


def reply(device: int, unique: int, *body: Bytes, error: int = 0) -> None:
    header = REPLY.pack(sum(map(len, body), REPLY.size), -error, unique)
    try:  # noqa: SIM105, since `suppress` would be a tenth of the cost of a lookup
        os.writev(device, (header, *body))
    except FileNotFoundError:
        pass  # a process that was killed had answered already, or the mount has ended


def drop_pages(device: int, inode: int) -> None:
    """Make the kernel forget a file's bytes. This waits for the reads of it that are under way."""
    header = REPLY.pack(REPLY.size + _INVALIDATE.size, _INVAL_INODE, 0)
    with contextlib.suppress(OSError):
        os.write(device, header + _INVALIDATE.pack(inode, 0, 0))


def _inode(rank: int, depth: int) -> int:
    return (rank << _DEPTH_BITS | depth) + ROOT


class Inodes:
    """An inode's number holds the rank of the first file at or under it, and a folder's depth.

    So there is no table of inodes, and any process can answer about any of them.
    """

    def __init__(self, index: Index, source: str) -> None:
        # Where a blob's own time is unknown, this one is later than that of any copy made before.
        self.started_ns = time.time_ns()
        # Blobs' times are whole seconds. By its ctime, a file differs from another source's.
        self._mark_ns = crc32(source.encode(errors="replace")) % 1_000_000
        self._index = index
        self._files = len(index)
        index.seek(b"")  # so that each forked process finds the search prepared
        self._user, self._group = os.geteuid(), os.getegid()
        self._folder = lru_cache(1 << 16)(self._find_folder)

    def position(self, inode: int) -> int:
        """A file's place in the index."""
        return self._index.positions[inode - ROOT >> _DEPTH_BITS]

    def of_file(self, position: int) -> int:
        return _inode(self._index.ranks[position], _FILE)

    def time_ns(self, position: int) -> int:
        modified = self._index.modified(position)
        return int(modified * 1e6) * 1000 if modified else self.started_ns

    def lookup(self, parent: int, name: bytes) -> bytes:
        """Never waits for storage, even for a file whose size is unknown."""
        prefix, first, depth = self._folder(parent)
        index, path = self._index, prefix + name
        rank = index.seek(path, first)
        if rank < self._files and index.name_at(rank) == path:
            return self._entry(rank, _FILE)
        under = index.first_under(path + b"/", rank)
        return _ABSENT if under is None else self._entry(under, depth + 1)

    def attributes(self, inode: int) -> bytes | None:
        """None for a file whose size storage has yet to tell."""
        described = self._describe(*divmod(inode - ROOT, _FILE + 1))
        return _ATTRIBUTES.pack(*described) if described[0] else None

    def listing(self, inode: int, offset: int, room: int) -> bytes:
        """As many children as fit. Offsets count the two dots, and then ranks."""
        prefix, first, depth = self._folder(inode)
        records = []
        if offset < len(_DOTS):
            above = prefix[: prefix.rfind(b"/", 0, -1) + 1]
            inodes = inode, _inode(self._index.seek(above), max(0, depth - 1))
            for at in range(offset, len(_DOTS)):
                records.append(_NO_INODE + _dirent(_DOTS[at], inodes[at], at + 1, stat.S_IFDIR))
                room -= len(records[-1])
        start = max(first, offset - len(_DOTS))
        for name, is_folder, rank, end in self._index.children(prefix, start):
            level, kind = (depth + 1, stat.S_IFDIR) if is_folder else (_FILE, stat.S_IFREG)
            dirent = _dirent(name, _inode(rank, level), end + len(_DOTS), kind)
            if (room := room - _ENTRY.size - len(dirent)) < 0:
                break
            records += self._entry(rank, level), dirent
        return b"".join(records)

    def usage(self, total_bytes: int) -> bytes:
        return _USAGE.pack(-(-total_bytes // _PAGE), self._files, _PAGE, 255, _PAGE)

    def _find_folder(self, inode: int) -> tuple[bytes, int, int]:
        """Its path with the last slash, its first rank and its depth."""
        rank, depth = divmod(inode - ROOT, _FILE + 1)
        path = self._index.name_at(rank) if depth else b""
        return path.removesuffix(path.split(b"/", depth)[depth]), rank, depth

    def _entry(self, rank: int, depth: int) -> bytes:
        described = self._describe(rank, depth)
        return _ENTRY.pack(described[1], _FOR_GOOD, *described)

    def _describe(self, rank: int, depth: int) -> tuple[int, ...]:
        size: int | None
        if depth == _FILE:
            position = self._index.positions[rank]
            size, modified, kind = self._index.size(position), self.time_ns(position), stat.S_IFREG
        else:
            size, modified, kind = 0, self.started_ns, stat.S_IFDIR
        # Without a size, the kernel must ask again before it opens the file.
        valid, size = (0, 0) if size is None else (_FOR_GOOD, size)
        seconds, rest = divmod(modified, _SECOND)
        changed, changed_rest = divmod(modified + self._mark_ns, _SECOND)
        links = 1  # which for a folder means that its subfolders are not counted
        return (
            valid, _inode(rank, depth), size, size + 511 >> 9,
            seconds, seconds, changed, rest, rest, changed_rest,
            kind | MODE, links, self._user, self._group, _BEST_READ,
        )  # fmt: skip


def _dirent(name: bytes, inode: int, following: int, kind: int) -> bytes:
    return _DIRENT.pack(inode, following, len(name), kind >> 12) + name + bytes(-len(name) % 8)

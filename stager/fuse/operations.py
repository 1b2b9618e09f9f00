"""Answers to the kernel. Nothing ever changes, so it may keep each answer for good.

An inode's number holds the rank of the first file at or under it, and a folder's depth. So no
table of inodes is kept, and a mount's memory does not grow as it is walked.
"""

import asyncio
import errno
import os
import signal
import stat
import time
from collections.abc import Awaitable, Callable

import pyfuse3
from pyfuse3 import EntryAttributes, FileHandleT, FileInfo, FUSEError, InodeT, RequestContext

from stager.fuse.status import ATTRIBUTE
from stager.progress import log
from stager.read.reader import Reader
from stager.units import KIB

_DEPTH_BITS = 10
_FILE = (1 << _DEPTH_BITS) - 1  # in place of a depth; no name of 1,024 characters is so deep
_FOR_GOOD = 10 * 365 * 86400
_PAGE = 4 * KIB
_SIGNAL_POLL_SECONDS = 0.2


def _inode(rank: int, depth: int) -> InodeT:
    return InodeT((rank << _DEPTH_BITS | depth) + pyfuse3.ROOT_INODE)


def _place(inode: int) -> tuple[int, int]:
    return divmod(inode - pyfuse3.ROOT_INODE, 1 << _DEPTH_BITS)


def _refusal(error: Exception) -> FUSEError:
    """pyfuse3 sends no reply after any other exception, and the caller would wait for ever."""
    if isinstance(error, OSError) and error.errno:
        return FUSEError(error.errno)
    log.error("A read failed unexpectedly.", exc_info=error)
    return FUSEError(errno.EIO)


async def _unless_killed(work: Awaitable[object], thread: int) -> None:
    """The kernel keeps a killed caller until it is answered, and pyfuse3 hides its interrupts."""
    task = asyncio.ensure_future(work)
    try:
        while not (await asyncio.wait([task], timeout=_SIGNAL_POLL_SECONDS))[0]:
            if _has_signal(thread):
                raise InterruptedError(errno.EINTR, "The caller was interrupted.")
        task.result()
    finally:
        task.cancel()


def _has_signal(thread: int) -> bool:
    """Ctrl-C, or any fatal signal: the kernel turns those into a pending SIGKILL."""
    try:
        with open(f"/proc/{thread}/status") as file:
            pending = [line.split()[1] for line in file if line.startswith(("SigPnd", "ShdPnd"))]
    except OSError:
        return False
    ending = 1 << signal.SIGKILL - 1 | 1 << signal.SIGINT - 1
    return any(int(mask, 16) & ending for mask in pending)


class Operations(pyfuse3.Operations):
    supports_dot_lookup = False

    def __init__(self, reader: Reader, label: Callable[[], bytes], size: Callable[[], int]) -> None:
        self._reader = reader
        self._index = reader.index
        self._label = label
        self._size = size

        # pyfuse3 copies an answer before anything else runs, so these two serve for all.
        self._file = _blank(stat.S_IFREG | 0o444)
        self._folder = _blank(stat.S_IFDIR | 0o555)
        # Where a blob's own time is unknown, this one is later than that of any copy made before.
        self._started = time.time()
        _date(self._folder, self._started)

    def _describe(self, rank: int, depth: int) -> EntryAttributes:
        if depth == _FILE:
            position = self._index.positions[rank]
            answer, size = self._file, self._index.size(position)
            _date(answer, self._index.modified(position) or self._started)
            # Without a size, the kernel must come back through `getattr` before it trusts this.
            answer.attr_timeout = 0 if size is None else _FOR_GOOD
            answer.st_size = size = size or 0
            answer.st_blocks = -(-size // 512)
        else:
            answer = self._folder
        answer.st_ino = _inode(rank, depth)
        return answer

    def _prefix(self, rank: int, depth: int) -> bytes:
        if not depth:
            return b""
        path = self._index.name_at(rank)
        return path[: len(path) - len(path.split(b"/", depth)[depth])]

    async def lookup(self, parent: InodeT, name: bytes, ctx: RequestContext) -> EntryAttributes:
        """Never waits for storage: the kernel holds the folder's lock meanwhile."""
        index, (first, depth) = self._index, _place(parent)
        path = self._prefix(first, depth) + name
        rank = index.seek(path, first)
        if rank < len(index) and index.name_at(rank) == path:
            return self._describe(rank, _FILE)
        if (under := index.first_under(path + b"/", rank)) is None:
            raise FUSEError(errno.ENOENT)
        return self._describe(under, depth + 1)

    async def getattr(self, inode: InodeT, ctx: RequestContext) -> EntryAttributes:
        rank, depth = _place(inode)
        if depth == _FILE and self._index.size(position := self._index.positions[rank]) is None:
            try:
                await _unless_killed(self._reader.size(position), ctx.pid)
            except Exception as error:
                raise _refusal(error) from None
        return self._describe(rank, depth)

    async def opendir(self, inode: InodeT, ctx: RequestContext) -> FileHandleT:
        return FileHandleT(inode)

    async def readdir(self, fh: FileHandleT, start_id: int, token: pyfuse3.ReaddirToken) -> None:
        first, depth = _place(fh)
        children = self._index.children(self._prefix(first, depth), start_id or first)
        for name, is_folder, rank, end in children:
            answer = self._describe(rank, depth + 1 if is_folder else _FILE)
            if not pyfuse3.readdir_reply(token, name, answer, end):
                return

    async def open(self, inode: InodeT, flags: int, ctx: RequestContext) -> FileInfo:
        position = self._index.positions[_place(inode)[0]]
        try:
            self._reader.check(position)
        except OSError as error:
            raise _refusal(error) from None
        return FileInfo(FileHandleT(position), keep_cache=True)

    async def read(self, fh: FileHandleT, off: int, size: int) -> bytes:
        try:
            return await self._reader.read(fh, off, size)
        except Exception as error:
            raise _refusal(error) from None

    async def release(self, fh: FileHandleT) -> None:
        pass

    async def releasedir(self, fh: FileHandleT) -> None:
        pass

    async def getxattr(self, inode: InodeT, name: bytes, ctx: RequestContext) -> bytes:
        if not name.startswith(b"user."):  # `ls -l` then stops asking about every file
            raise FUSEError(errno.EOPNOTSUPP)
        if (inode, name) != (pyfuse3.ROOT_INODE, ATTRIBUTE):
            raise FUSEError(pyfuse3.ENOATTR)
        return self._label()

    async def statfs(self, ctx: RequestContext) -> pyfuse3.StatvfsData:
        answer = pyfuse3.StatvfsData()
        answer.f_bsize = answer.f_frsize = _PAGE
        answer.f_blocks = -(-self._size() // _PAGE)
        answer.f_files = len(self._index)
        answer.f_namemax = 255
        return answer


def _date(answer: EntryAttributes, seconds: float) -> None:
    answer.st_atime_ns = answer.st_ctime_ns = answer.st_mtime_ns = int(seconds * 1e9)


def _blank(mode: int) -> EntryAttributes:
    answer = EntryAttributes()
    answer.st_mode = pyfuse3.ModeT(mode)
    answer.st_nlink = 1  # for a folder: subfolders are not counted
    answer.st_uid, answer.st_gid = os.geteuid(), os.getegid()

    answer.st_blksize = 128 * KIB
    answer.entry_timeout = answer.attr_timeout = _FOR_GOOD
    return answer

"""Reading local files that other programs may be writing. Everything here blocks.

A file's stamp (size, times and inode) tells whether it has changed, without reading it. Times come
from a clock that moves in ticks, so two writes within one tick leave the same stamp. A stamp
therefore proves something only if it was already older than a tick when the reading began. The
change time is part of it because no program can set that back, as `cp -p` does with the other.
"""

import asyncio
import contextlib
import fcntl
import functools
import glob
import os
import re
import signal
import stat
import time
from collections.abc import Iterator
from typing import NamedTuple

from stager.linux import mounts, parent_of
from stager.storage.base import Cause, RequestError
from stager.storage.content import BLOCK_SIZE, Content, block_count, block_span, changed
from stager.storage.walking import unreadable

_SECOND = 10**9
_FINE_TICK = 0.25  # far above the kernel's, so that a writer's short pauses are waited out too
_COARSE_TICK = 2.25  # for filesystems that keep whole seconds, or even ones
# A write through a mapping sets no time on these.
_IN_MEMORY = ("tmpfs", "ramfs", "hugetlbfs")
# These refuse a lease whenever their server has granted none, with or without a writer.
_LEASED_BY_SERVER = ("nfs", "nfs4", "cifs", "smb3")
# A lease on these says nothing about other machines.
_CLUSTERED = ("lustre", "gpfs", "beegfs")

# A log is of use as far as it goes. Only its name tells it from half of a table.
is_log = re.compile(
    r"\.(log|out|err|wandb)$|\.tfevents\."
    r"|(^|[/_.-])(log|stdout|stderr|metrics|progress)(\.(txt|csv|jsonl))?$"
).search


class Stamp(NamedTuple):
    size: int
    modified_ns: int
    changed_ns: int
    inode: int
    device: int

    @classmethod
    def of(cls, status: os.stat_result) -> "Stamp":
        return cls(
            status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino, status.st_dev
        )

    def grew_from(self, earlier: "Stamp") -> bool:
        return self.inode == earlier.inode and self.size > earlier.size

    def seconds_to_settle(self, now: float) -> float:
        """How long from `now` until a write must show in the stamp. Zero if it already would."""
        tick = _FINE_TICK if self.changed_ns % _SECOND else _COARSE_TICK
        age = now - self.changed_ns / _SECOND
        # A file server's clock may run ahead of ours. A tick from now is then soon enough.
        return 0 if age >= tick else min(tick, tick - age)


class FileState(NamedTuple):
    stamp: Stamp
    has_writer: bool | None  # None if the kernel cannot tell
    is_tracked: bool  # any later write will change the stamp

    @classmethod
    def of(cls, fd: int) -> "FileState":
        stamp = Stamp.of(os.fstat(fd))
        filesystem = _filesystem(stamp.device)
        writer = _has_writer(fd, filesystem)
        if writer is None:
            # Only the first write to a mapped page sets the time. After a flush, the next does.
            with contextlib.suppress(OSError):
                os.fdatasync(fd)
        untracked = writer or filesystem in _IN_MEMORY or stamp.seconds_to_settle(time.time())
        return cls(stamp, writer, not untracked)


def _has_writer(fd: int, filesystem: str) -> bool | None:
    """Linux refuses a read lease on a file that any process has open or mapped for writing."""
    if filesystem in _LEASED_BY_SERVER:
        return None
    try:
        # A writer that arrives during the lease would raise SIGIO, which kills. SIGURG is ignored.
        fcntl.fcntl(fd, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    except BlockingIOError:
        return True
    except OSError:  # the file is another user's, or the filesystem has no leases
        return None
    return None if filesystem in _CLUSTERED else False


@functools.cache
def _filesystem(device: int) -> str:
    number = f"{os.major(device)}:{os.minor(device)}"
    return next((mount.filesystem for mount in mounts() if mount.number == number), "")


def is_open_for_writing(path: str) -> bool:
    """As far as the kernel can tell."""
    with contextlib.suppress(RequestError), opened(path) as fd:  # reading it will say what is wrong
        return is_being_written(fd, os.fstat(fd))
    return False


def is_being_written(fd: int, status: os.stat_result) -> bool:
    return bool(_has_writer(fd, _filesystem(status.st_dev)))


def is_unfinished_list(path: str) -> bool:
    """Whether it is open for writing, and no temporary file that stager's caller keeps open."""
    if not is_open_for_writing(path):
        return False
    real, pid = os.path.realpath(path), os.getpid()
    with contextlib.suppress(OSError):
        is_temporary = stat.S_IMODE(os.stat(real).st_mode) == 0o600  # as `tempfile` makes them
        while pid and is_temporary:
            if real in _written_by(str(pid)):
                return False
            pid = parent_of(pid)
    return True


def is_seen_open(path: str) -> bool:
    """Whether a process that this user may look into has it open for writing. It needs no lease."""
    return os.path.realpath(path) in _open_for_writing(int(time.monotonic()))


@functools.lru_cache(maxsize=1)
def _open_for_writing(second: int) -> set[str]:
    """One look serves all the files that are asked about within that second."""
    return _written_by("[0-9]*")


def _written_by(processes: str) -> set[str]:
    paths = set()
    for link in glob.iglob(f"/proc/{processes}/fd/*"):
        with contextlib.suppress(OSError):
            if os.lstat(link).st_mode & stat.S_IWUSR:
                paths.add(os.readlink(link))
    return paths


@contextlib.contextmanager
def opened(path: str) -> Iterator[int]:
    """Whatever goes wrong with the file is raised as a `RequestError`."""
    try:
        fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # it may have become a pipe
        try:
            yield fd
        finally:
            os.close(fd)
    except (FileNotFoundError, NotADirectoryError):
        raise RequestError(Cause.NOT_FOUND, "It is gone, or a link to nothing.") from None
    except OSError as error:
        raise unreadable(error) from None


def read_exactly(fd: int, offset: int, length: int) -> bytes:
    data = b""
    while len(data) < length:
        if not (more := os.pread(fd, length - len(data), offset + len(data))):
            raise changing()
        data += more
    return data


def changing() -> RequestError:
    return RequestError(
        Cause.CHANGED, "It is still being written. Upload again once its writer has closed it."
    )


def hash_file(path: str) -> Content:
    """A file of one block is held in memory. A larger one is read again when it is stored."""

    def read(offset: int, length: int) -> bytes:
        with opened(path) as fd:
            return read_exactly(fd, offset, length)

    async def read_again(offset: int, length: int) -> bytes:
        try:
            return await asyncio.to_thread(read, offset, length)
        except RequestError:
            raise changed(path) from None

    with opened(path) as fd:
        size = os.fstat(fd).st_size
        content = Content(path, read_again if size > BLOCK_SIZE else None)
        for index in range(block_count(size)):
            content.add(read_exactly(fd, *block_span(size, index)))
    return content

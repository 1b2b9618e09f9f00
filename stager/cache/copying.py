"""Copying a file as cheaply as the filesystem allows, and taking its checksums on the way."""

import fcntl
import os
from array import array

from zlib_ng import zlib_ng

from stager.cache.keys import BLOCK_SIZE
from stager.storage.body import Bytes

NEW_FILE = os.O_RDWR | os.O_CREAT | os.O_EXCL
READ_ONLY = 0o444
_FICLONE = 0x40049409


class Opened:
    """An open file. It costs less than `open`, which makes three more system calls."""

    __slots__ = ("_fd",)

    def __init__(self, name: str, dir_fd: int, flags: int = os.O_RDONLY, mode: int = 0o600) -> None:
        self._fd = os.open(name, flags, mode, dir_fd=dir_fd)

    def __enter__(self) -> int:
        return self._fd

    def __exit__(self, *_: object) -> None:
        os.close(self._fd)


def write_all(fd: int, data: Bytes, offset: int) -> None:
    written = os.pwrite(fd, data, offset)
    while written < len(data):
        written += os.pwrite(fd, data[written:], offset + written)


def clone(source: int, target: int) -> bool:
    """Make a reflink. Filesystems refuse with many different errors, and each means: copy."""
    try:
        fcntl.ioctl(target, _FICLONE, source)
    except OSError:
        return False
    return True


def block_sums(source: int, size: int, copy_to: int | None = None) -> bytes:
    """The CRC-32 of each block of a file, which is copied on the way if `copy_to` is given."""
    sums = array("I")
    for offset in range(0, size, BLOCK_SIZE):
        block = os.pread(source, min(BLOCK_SIZE, size - offset), offset)
        sums.append(zlib_ng.crc32(block))
        if copy_to is not None:
            write_all(copy_to, block, offset)
    return sums.tobytes()


def copy(source: int, target: int, size: int) -> bytes:
    """Clone or copy a file, and return its `block_sums`."""
    return block_sums(source, size, None if clone(source, target) else target)


def link(source: int, name: str, dir_fd: int) -> bool:
    """Make a hard link to an open file, and make that read-only. False if it cannot be done."""
    status = os.fstat(source)
    if status.st_nlink > 1 and status.st_mode & 0o7777 != READ_ONLY:
        return False  # someone has run chmod on a link, and a new one would undo that
    try:
        os.link(f"/proc/self/fd/{source}", name, dst_dir_fd=dir_fd, follow_symlinks=True)
    except OSError:
        return False
    os.fchmod(source, READ_ONLY)
    return True

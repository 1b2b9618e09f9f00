"""The messages of `linux/fuse.h` that a read-only filesystem needs, as Linux 5.15 has them."""

import contextlib
import os
import struct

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
_ATTRIBUTES = "3Q3q3I4I4xI4x"
ATTRIBUTES = struct.Struct(f"=Q8x{_ATTRIBUTES}")  # after the seconds for which they hold
ENTRY = struct.Struct(f"=Q8xQQ8x{_ATTRIBUTES}")  # after the inode, and the same for name and them
DIRENT = struct.Struct("=QQII")  # inode, offset of the next, length of the name, type
USAGE = struct.Struct("=Q16xQ8xIII28x")  # blocks, files, block size, longest name, block size
XATTR_SIZE = struct.Struct("=I4x")
KEEP_LISTING = struct.pack("=8xI4x", 1 << 1 | 1 << 3)  # no handle; KEEP_CACHE and CACHE_DIR

_INIT = struct.Struct("=4I2H2IH34x")
_VERSION = 7, 31
_ASYNC_READ, _DO_READDIRPLUS, _PARALLEL_DIROPS, _MAX_PAGES = 1, 1 << 13, 1 << 18, 1 << 22
_INVALIDATE, _INVAL_INODE = struct.Struct("=Qqq"), 2
WAITING_READS = 1024  # the kernel's own limit is 12


def greet(device: int, read_ahead: int) -> None:
    """Answer INIT, the first request of a mount."""
    unique = HEADER.unpack_from(os.read(device, REQUEST_ROOM))[2]
    flags = _ASYNC_READ | _DO_READDIRPLUS | _PARALLEL_DIROPS | _MAX_PAGES
    longest_write, nanoseconds, pages_of_a_read = 4096, 1, 256
    limits = WAITING_READS, WAITING_READS, longest_write, nanoseconds, pages_of_a_read
    reply(device, unique, _INIT.pack(*_VERSION, read_ahead, flags, *limits))


def reply(device: int, unique: int, body: bytes | memoryview = b"", error: int = 0) -> None:
    try:  # noqa: SIM105, since `suppress` would be a tenth of the cost of a lookup
        os.writev(device, (REPLY.pack(REPLY.size + len(body), -error, unique), body))
    except FileNotFoundError:
        pass  # a process that was killed had answered already, or the mount has ended


def drop_pages(device: int, inode: int) -> None:
    """Make the kernel forget a file's bytes. This waits for the reads of it that are under way."""
    header = REPLY.pack(REPLY.size + _INVALIDATE.size, _INVAL_INODE, 0)
    with contextlib.suppress(OSError):
        os.write(device, header + _INVALIDATE.pack(inode, 0, 0))

"""`slow_disk.py FOLDER MOUNTPOINT PEAK_FILE`: FUSE that passes through, and delays each write.

The layouts of the messages are in `linux/fuse.h`.
"""

import contextlib
import ctypes
import errno
import os
import struct
import sys
import threading
import time
from pathlib import Path

WRITE_SECONDS = 0.1
_LONGEST_WRITE = 1 << 20
_UNANSWERED = (2, 36, 42)  # FORGET, INTERRUPT and BATCH_FORGET
_WRITE = 16


class SlowDisk:
    """Each operation takes an inode and the request's arguments, and returns the reply's body."""

    def __init__(self, root, peak_file):
        # Held open for good, so that an inode outlives a rename and its number is never reused.
        self._inodes = {1: os.open(root, os.O_PATH)}
        self._listings = []
        self._peak_file = Path(peak_file)
        self._writing = self._peak = 0
        self._counting = threading.Lock()
        self.operations = {
            1: self.lookup,
            3: lambda inode, _: bytes(16) + self._attributes(self._path(inode)),  # GETATTR
            9: self.mkdir,
            10: lambda inode, name: os.unlink(self._path(inode, name)),
            11: lambda inode, name: os.rmdir(self._path(inode, name)),
            12: self.rename,
            14: self.open,
            15: self.read,
            _WRITE: self.write,
            17: lambda *_: bytes(80),  # STATFS: all zero, as on filesystems that do not count
            18: lambda _, arguments: os.close(*struct.unpack_from("Q", arguments)),  # RELEASE
            26: self.init,
            27: self.opendir,
            28: self.readdir,
            29: lambda *_: None,  # RELEASEDIR
            35: self.create,
        }

    def _path(self, inode, name=b""):
        path = b"/proc/self/fd/%d" % self._inodes[inode]
        return path + b"/" + name.rstrip(b"\0") if name else path

    def _attributes(self, path):
        status = os.stat(path)
        times = status.st_atime_ns, status.st_mtime_ns, status.st_ctime_ns
        seconds, rest = zip(*(divmod(ns, 10**9) for ns in times), strict=True)
        sizes = status.st_ino, status.st_size, status.st_blocks
        return struct.pack("6Q5I20x", *sizes, *seconds, *rest, status.st_mode, status.st_nlink)

    def init(self, _inode, _arguments):
        big_writes, max_pages = 1 << 5, 1 << 22
        return struct.pack("4I4x2IH34x", 7, 31, 0, big_writes | max_pages, _LONGEST_WRITE, 1, 256)

    def lookup(self, parent, name):
        inode = os.stat(path := self._path(parent, name)).st_ino
        if inode not in self._inodes:
            self._inodes[inode] = os.open(path, os.O_PATH)
        return struct.pack("Q32x", inode) + self._attributes(path)

    def mkdir(self, parent, arguments):
        os.mkdir(self._path(parent, arguments[8:]))
        return self.lookup(parent, arguments[8:])

    def create(self, parent, arguments):
        fd = os.open(self._path(parent, arguments[16:]), *struct.unpack_from("2I", arguments))
        return self.lookup(parent, arguments[16:]) + struct.pack("Q8x", fd)

    def open(self, inode, arguments):
        (flags,) = struct.unpack_from("I", arguments)
        return struct.pack("Q8x", os.open(self._path(inode), flags & ~os.O_NOFOLLOW))

    def read(self, _inode, arguments):
        fd, offset, size = struct.unpack_from("2QI", arguments)
        return os.pread(fd, size, offset)

    def write(self, _inode, arguments):
        fd, offset = struct.unpack_from("2Q", arguments)
        if not os.readlink(f"/proc/self/fd/{fd}").endswith("-journal"):  # appends take turns
            self._count(1)
            time.sleep(WRITE_SECONDS)
            self._count(-1)
        return struct.pack("I4x", os.pwrite(fd, arguments[40:], offset))

    def _count(self, change):
        with self._counting:
            self._writing += change
            if self._writing > self._peak:
                self._peak = self._writing
                self._peak_file.write_text(str(self._peak))

    def rename(self, parent, arguments):
        (new_parent,), (old, new, _) = (
            struct.unpack_from("Q", arguments),
            arguments[8:].split(b"\0"),
        )
        os.rename(self._path(parent, old), self._path(new_parent, new))

    def opendir(self, inode, _arguments):
        with os.scandir(self._path(inode)) as found:
            self._listings.append([(item.name, item.inode()) for item in found])
        return struct.pack("Q8x", len(self._listings) - 1)

    def readdir(self, _inode, arguments):
        handle, start, room = struct.unpack_from("2QI", arguments)
        body = b""
        for place, (name, inode) in enumerate(self._listings[handle][start:], start + 1):
            record = struct.pack("2QI4x", inode, place, len(name)) + name + bytes(-len(name) % 8)
            if len(body) + len(record) > room:
                break
            body += record
        return body


def answer(device, disk, request):
    opcode, unique, inode = struct.unpack_from("=4xIQQ", request)
    body, code = b"", errno.ENOSYS
    if opcode in disk.operations:
        try:
            body, code = disk.operations[opcode](inode, request[40:]) or b"", 0
        except OSError as error:
            code = error.errno
    with contextlib.suppress(FileNotFoundError):  # it has been unmounted
        os.write(device, struct.pack("IiQ", 16 + len(body), -code, unique) + body)


def main(folder, mountpoint, peak_file):
    disk, device = SlowDisk(folder, peak_file), os.open("/dev/fuse", os.O_RDWR)
    options = f"fd={device},rootmode=40000,user_id=0,group_id=0".encode()
    if ctypes.CDLL(None).mount(b"slow", os.fsencode(mountpoint), b"fuse", 0, options):
        sys.exit("Cannot mount. It takes root.")
    buffer = bytearray(2 * _LONGEST_WRITE)
    with contextlib.suppress(OSError):  # until it is unmounted
        while True:
            request = bytes(buffer[: os.readv(device, [buffer])])
            (opcode,) = struct.unpack_from("4xI", request)
            if opcode == _WRITE:
                threading.Thread(target=answer, args=(device, disk, request)).start()
            elif opcode not in _UNANSWERED:
                answer(device, disk, request)


if __name__ == "__main__":
    main(*sys.argv[1:])

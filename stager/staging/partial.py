"""A large file on its way: its bytes in one hidden file, and its finished ranges in another."""

import hashlib
import json
import os
from collections.abc import Iterator

from zlib_ng import zlib_ng

from stager.destination.folder import PARTIAL, Folder
from stager.engine.jobs import gaps
from stager.files import boot_id
from stager.formats import refuse_newer
from stager.storage.body import Properties

RANGES = ".ranges"
VERSION = 1
_KEEP_SIZE = 1  # a flag of fallocate(2), with which the file's length still tells what was written


def partial_name(path: str) -> str:
    return PARTIAL + hashlib.blake2b(path.encode(), digest_size=16).hexdigest()


class Partial:
    """The ranges file is JSON Lines: a header, then `[start, end]` after each range is written."""

    def __init__(self, folder: Folder, path: str, properties: Properties) -> None:
        self._folder = folder
        self.name = partial_name(path)
        self.properties = properties
        self.done: dict[int, int] = {}
        self._crcs: dict[int, int] = {}  # by the start of each range

    @classmethod
    def begin(cls, folder: Folder, path: str, origin: str, properties: Properties) -> "Partial":
        partial = cls(folder, path, properties)
        boot = boot_id() or "unknown"
        header = {"version": VERSION, "boot": boot, "origin": origin, "blob": properties[:4]}
        header["modified"] = properties.modified
        partial._append(header, os.O_CREAT | os.O_TRUNC)
        return partial

    @classmethod
    def resume(cls, folder: Folder, path: str, origin: str) -> "Partial | None":
        """What an earlier run left, which always lacks a range: fetching it confirms the blob.

        Ranges are never flushed, so none is trusted after a boot.
        """
        name = partial_name(path)
        status = folder.status(name)
        try:
            first, *lines, _ = (folder.read(name + RANGES) or b"").split(b"\n")
            header = json.loads(first)
            refuse_newer(f"{folder.path}/{name}{RANGES}", header["version"], VERSION)
            if status is None or (header["boot"], header["origin"]) != (boot_id(), origin):
                return None
            size, etag, md5, _ = header["blob"]
            if (type(size), type(etag)) != (int, str) or not isinstance(md5, str | None):
                return None
            modified = float(header["modified"]) if header.get("modified") else None
            partial = cls(folder, path, Properties(size, etag, md5, None, modified))
            for start, end in map(json.loads, lines):
                if not (type(start) is type(end) is int and 0 <= start < end <= status.st_size):
                    return None
                partial.done[start] = end
        except (OSError, ValueError, LookupError, TypeError, RecursionError):
            return None
        if not 0 < status.st_size <= size:
            return None
        while not partial.gaps():
            del partial.done[max(partial.done)]
        return partial

    def gaps(self) -> list[tuple[int, int]]:
        return gaps(self.properties.size, self.done)

    def add(self, start: int, end: int, crc32: int) -> None:
        self._append([start, end])
        self.done[start], self._crcs[start] = end, crc32

    def crc32(self) -> int:
        """Of the whole file. It reads only the ranges that an earlier run wrote."""
        whole = position = 0
        for start, end in sorted(self.done.items()):
            if start == position and (known := self._crcs.get(start)) is not None:
                whole = zlib_ng.crc32_combine(whole, known, end - start)
            else:
                for chunk in self.read(position, end):
                    whole = zlib_ng.crc32(chunk, whole)
            position = max(position, end)
        return whole

    def _append(self, value: object, flags: int = 0) -> None:
        fd = self._folder.open(self.name + RANGES, os.O_WRONLY | os.O_APPEND | flags)
        with open(fd, "wb") as file:
            file.write(json.dumps(value).encode() + b"\n")

    def unallocated(self) -> int:
        status = self._folder.status(self.name)
        return self.properties.size - (status.st_blocks * 512 if status else 0)

    def reserve(self, start: int, length: int) -> None:
        """Allocate ahead, which makes writes cheaper. A failure is left for them to report."""
        import ctypes

        fd = self._folder.open(self.name, os.O_WRONLY)
        ctypes.CDLL(None).fallocate(fd, _KEEP_SIZE, ctypes.c_int64(start), ctypes.c_int64(length))
        os.close(fd)

    def read(self, start: int, end: int) -> Iterator[bytes]:
        with open(self._folder.open(self.name, os.O_RDONLY), "rb", buffering=0) as file:
            for offset in range(start, end, 1 << 19):
                yield os.pread(file.fileno(), min(1 << 19, end - offset), offset)


def discard_partial(folder: Folder, path: str) -> None:
    name = partial_name(path)
    folder.remove(name + RANGES)
    folder.remove(name)

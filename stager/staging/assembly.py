"""Putting a large file together from its ranges, wherever they come from.

On its way, its bytes lie in one hidden file, and its finished ranges are listed in another.
"""

import asyncio
import contextlib
import json
import os
from collections.abc import Callable, Iterator
from typing import TypeVar

from zlib_ng import zlib_ng

from stager.destination.folder import Folder
from stager.engine.jobs import gaps
from stager.engine.pipeline import Part
from stager.formats import refuse_newer
from stager.linux import boot_id, call_libc
from stager.selection.entry import Entry
from stager.staging.landing import Landing, partial_name
from stager.staging.plan import require_room
from stager.storage.body import Properties
from stager.storage.checksums import Check
from stager.units import MIB

RANGES = ".ranges"
VERSION = 1
_KEEP_SIZE = 1  # a flag of fallocate(2), with which the file's length still tells what was written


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
        fd = self._folder.open(self.name, os.O_WRONLY)
        with contextlib.suppress(OSError):
            call_libc("fallocate", fd, _KEEP_SIZE, start, length)
        os.close(fd)

    def read(self, start: int, end: int) -> Iterator[bytes]:
        with open(self._folder.open(self.name, os.O_RDONLY), "rb", buffering=0) as file:
            for offset in range(start, end, 1 << 19):
                yield os.pread(file.fileno(), min(1 << 19, end - offset), offset)


def discard_partial(folder: Folder, path: str) -> None:
    name = partial_name(path)
    folder.remove(name + RANGES)
    folder.remove(name)


T = TypeVar("T")

_RESERVE_STEP = 256 * MIB  # so that a run can be stopped between two


class Assembly:
    """`reserve`, `add` each range once it is written, then `commit`."""

    def __init__(self, landing: Landing, entry: Entry, partial: Partial) -> None:
        self.entry = entry
        self.partial = partial
        self._landing = landing
        stored = (partial.properties.md5, entry.crc32) if landing.rules.checksum else ()
        self._check = Check(*stored)
        self._hashing = asyncio.Lock()

    async def reserve(self) -> None:
        if self.entry.size is None:  # so the plan could not count it
            await self._on_thread(0, self._make_room)
        size = self.partial.properties.size
        for start in range(0, size, _RESERVE_STEP):
            length = min(_RESERVE_STEP, size - start)
            await self._on_thread(length, self.partial.reserve, start, length)

    async def add(self, part: Part) -> None:
        found = self.partial.properties
        self.partial.properties = found._replace(modified=found.modified or part.found.modified)
        try:
            self.partial.add(part.start, part.start + part.length, part.crc32)
        except OSError as error:
            raise self._landing.folder.failure(error) from None
        if self._check.has_md5 and not self._hashing.locked():
            async with self._hashing:  # MD5 takes bytes only in order, so it trails the ranges
                while end := self.partial.done.get(self._check.position):
                    await self._on_thread(end - self._check.position, self._hash_to, end)

    async def commit(self) -> None:
        found, check = self.partial.properties, self._check
        if check.has_md5:
            async with self._hashing:
                await self._on_thread(0, self._hash_to, found.size)
        else:
            check.crc32 = await self._on_thread(0, self.partial.crc32)
        check.compare()
        whole = Part(self.entry, found, 0, found.size, True, check.crc32)
        await self._on_thread(found.size, self._commit, whole)

    def _make_room(self) -> None:
        require_room(self._landing.folder, self._landing.cache, self.partial.unallocated())

    def _hash_to(self, end: int) -> None:
        for chunk in self.partial.read(self._check.position, end):
            self._check.update(chunk)

    def _commit(self, whole: Part) -> None:
        # Its time is to be that of its landing, since a later ctime makes it look edited.
        os.utime(self.partial.name, dir_fd=self._landing.folder.fd)
        self._landing.commit(whole, self.partial.name)
        self._landing.folder.remove(self.partial.name + RANGES)

    async def _on_thread(self, size: int, work: Callable[..., T], *args: object) -> T:
        try:
            return await self._landing.disk.on_thread(size, work, *args)
        except OSError as error:
            raise self._landing.folder.failure(error) from None

    def discard(self) -> None:
        with self._landing.folder.writing():
            discard_partial(self._landing.folder, self.entry.path)

"""Putting a large file together from its ranges, wherever they come from."""

import asyncio
import os

from stager.manifests.entry import Entry
from stager.staging.landing import RangeWriter
from stager.staging.partial import RANGES, Partial
from stager.store.checksums import OrderedMd5
from stager.units import MIB

_RESERVE_STEP = 256 * MIB  # so that a run can be stopped between two


class Assembly:
    """`reserve`, `add` each range once it is written, then `commit`."""

    def __init__(self, writer: RangeWriter, entry: Entry, origin: str, partial: Partial) -> None:
        """`entry` has an MD5 only if that was pinned."""
        self._writer = writer
        self._entry = entry
        self._origin = origin
        self._partial = partial
        self._stored_md5 = (entry.md5 or partial.properties.md5) if writer.checksum else None
        self._md5 = OrderedMd5()
        self._hashing = asyncio.Lock()

    async def reserve(self) -> None:
        size = self._partial.properties.size
        for start in range(0, size, _RESERVE_STEP):
            length = min(_RESERVE_STEP, size - start)
            await self._writer.disk.on_thread(length, self._partial.reserve, start, length)

    async def add(self, start: int, end: int, crc32: int | None = None) -> None:
        try:
            if noting := self._writer.disk.run(0, self._partial.add, start, end, crc32):
                await noting
            if self._stored_md5 and not self._hashing.locked():
                await self._hash_ranges()
        except OSError as error:
            raise self._writer.folder.failure(error) from None

    async def commit(self, modified: float | None = None) -> None:
        """`modified` is the blob's time, if that was not known at the start."""
        if modified is not None:
            self._partial.properties = self._partial.properties._replace(modified=modified)
        if self._stored_md5:
            await self._hash_ranges()
            self._md5.check(self._stored_md5)
        await self._writer.disk.on_thread(0, self._commit)

    async def _hash_ranges(self) -> None:
        """Read the finished ranges back from the page cache, to hash them in order."""
        async with self._hashing:
            while end := self._partial.done.get(self._md5.position):
                await self._writer.disk.on_thread(end - self._md5.position, self._hash_to, end)

    def _hash_to(self, end: int) -> None:
        for chunk in self._partial.read(self._md5.position, end):
            self._md5.update(chunk)

    def _commit(self) -> None:
        writer, partial = self._writer, self._partial
        if not (self._entry.md5 or partial.properties.md5):
            partial.properties = partial.properties._replace(crc32=partial.crc32())
        fd = writer.folder.open(partial.name, os.O_RDONLY)
        writer.commit(self._entry, self._origin, partial.properties, partial.name, fd)
        writer.folder.remove(partial.name + RANGES)

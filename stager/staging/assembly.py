"""Putting a large file together from its ranges, wherever they come from."""

import asyncio
from collections.abc import Callable
from typing import TypeVar

from stager.engine.pipeline import Part
from stager.selection.entry import Entry
from stager.staging.landing import Landing
from stager.staging.partial import RANGES, Partial, discard_partial
from stager.staging.plan import require_room
from stager.storage.checksums import Check
from stager.units import MIB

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

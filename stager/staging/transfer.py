"""Bringing one entry to its place: with one request if it is small, else by parallel ranges."""

import asyncio
import hashlib
import os
from collections.abc import Awaitable, Callable, Iterable, Iterator
from functools import partial as bind

from stager.engine.engine import Engine
from stager.engine.reads import gaps, range_size, read_pinned
from stager.engine.scheduler import Job
from stager.manifests.entry import Entry
from stager.staging.landing import Lander, Piece
from stager.staging.partial import RANGES, Partial, discard_partial, partial_name
from stager.staging.plan import Plan
from stager.staging.tally import Tally
from stager.store.base import Cause, Properties, Read, RequestError
from stager.store.checksums import check_md5
from stager.units import MIB

_MAX_STARTS = 3
_RESERVE_STEP = 256 * MIB  # so that a run can be stopped between two
_UNPINNED = Entry("")

Attempt = Callable[[Piece], Awaitable[Properties | None]]


class Transfer:
    def __init__(
        self,
        engine: Engine,
        attempt: Attempt,
        fan_out: Callable[[Iterable[Job]], Awaitable[None]],
        lander: Lander,
        plan: Plan,
        tally: Tally,
    ) -> None:
        self._engine = engine
        self._pacer = engine.gate.pacer
        self._attempt = attempt
        self._fan_out = fan_out
        self._lander = lander
        self._plan = plan
        self._tally = tally

    async def fetch(self, entry: Entry, have_etag: str | None) -> Properties | None:
        """Returns what landed, or None if the blob still has `have_etag`."""
        plan, starts = self._plan, 0
        origin = plan.origin(entry)
        while True:
            starts += 1
            partial = None
            try:
                if plan.leftovers and starts == 1:
                    partial = self._resume(entry, origin)
                if partial is None:
                    size = entry.size
                    length = 0 if size == 0 and starts == 1 else range_size(self._pacer)
                    pin = entry if plan.pinned else _UNPINNED
                    read = Read(entry.blob or entry.path, 0, length, pin.etag, have_etag)
                    piece = Piece(entry.path, origin, read, True, pin.size, pin.md5)
                    properties = await self._request(entry, piece, size and min(size, length))
                    if properties is None or properties.size <= length:
                        return properties
                    partial = self._begin(entry, origin, properties, length)
                await self._complete(entry, origin, partial)
                return partial.properties
            except OSError as error:
                raise self._lander.folder.failure(error) from None
            except RequestError as error:
                # Ranges of a blob that is gone, or that add up wrong, are of no more use.
                spoilt = error.cause in (Cause.CHANGED, Cause.NOT_FOUND, Cause.CHECKSUM)
                if spoilt and partial is not None:
                    with self._lander.folder.writing():
                        discard_partial(self._lander.folder, entry.path)
                if error.cause is Cause.CHANGED and plan.pinned:
                    detail = "The blob changed since it was pinned. Make a new manifest."
                    raise RequestError(Cause.CHANGED, detail) from None
                again = error.cause is Cause.CHANGED or (spoilt and partial is not None)
                if not again or starts == _MAX_STARTS:
                    raise

    def _request(
        self, entry: Entry, piece: Piece, size: int | None
    ) -> Awaitable[Properties | None]:
        if entry.version_id and self._plan.pinned:
            return self._request_pinned(entry, piece, size)
        return self._engine.call(self._attempt, piece, size=size, measure=self._measure)

    def _request_pinned(
        self, entry: Entry, piece: Piece, size: int | None
    ) -> Awaitable[Properties | None]:
        current = entry._replace(version_id=None)
        return read_pinned(
            lambda read: self._request(current, piece._replace(read=read), size), piece.read, entry
        )

    def _measure(self, properties: Properties | None, piece: Piece) -> int:
        moved = min(piece.read.length, properties.size - piece.read.offset) if properties else 0
        self._tally.bytes += moved
        return moved

    def _resume(self, entry: Entry, origin: str) -> Partial | None:
        if partial_name(entry.path) not in self._plan.leftovers:
            return None
        folder = self._lander.folder
        partial = Partial.resume(folder, entry.path, origin)
        if partial is None or entry.etag not in (None, partial.properties.etag):
            discard_partial(folder, entry.path)
            return None
        while not (missing := gaps(partial.properties.size, partial.done)):
            del partial.done[max(partial.done)]  # a request must show that the blob is the same
        to_transfer = sum(end - start for start, end in missing)
        self._plan.found_size(entry, to_transfer, partial.unallocated())
        return partial

    def _begin(self, entry: Entry, origin: str, properties: Properties, have: int) -> Partial:
        partial = Partial.begin(self._lander.folder, entry.path, origin, properties)
        partial.add(0, have)
        self._plan.found_size(entry, properties.size, partial.unallocated())
        return partial

    async def _complete(self, entry: Entry, origin: str, partial: Partial) -> None:
        lander, properties = self._lander, partial.properties
        pinned_md5 = entry.md5 if self._plan.pinned else None
        md5 = (pinned_md5 or properties.md5) if lander.checksum else None
        hasher = _TrailingHasher(lander, partial)
        name = entry.blob or entry.path

        async def fetch_range(start: int, end: int) -> None:
            read = Read(name, start, end - start, properties.etag)
            piece = Piece(entry.path, origin, read, False, properties.size)
            await self._request(entry, piece, read.length)
            try:
                if noting := lander.disk.run(0, partial.add, start, end):
                    await noting
                if md5:
                    await hasher.catch_up()
            except OSError as error:
                raise lander.folder.failure(error) from None

        def jobs() -> Iterator[Job]:
            for start, gap_end in gaps(properties.size, partial.done):
                while start < gap_end:
                    end = min(gap_end, start + range_size(self._pacer))
                    yield bind(fetch_range, start, end)
                    start = end

        def commit() -> None:
            piece = Piece(entry.path, origin, Read(name, 0, 0), False, md5=pinned_md5)
            fd = lander.folder.open(partial.name, os.O_RDONLY)
            lander.commit(piece, partial.name, fd, properties)
            lander.folder.remove(partial.name + RANGES)

        for start in range(0, properties.size, _RESERVE_STEP):
            length = min(_RESERVE_STEP, properties.size - start)
            await lander.disk.on_thread(length, partial.reserve, start, length)
        await self._fan_out(jobs())
        if md5:
            check_md5(await hasher.result(), md5)
        await lander.disk.on_thread(0, commit)


class _TrailingHasher:
    """MD5 takes bytes only in order, so it follows the finished ranges through the page cache."""

    def __init__(self, lander: Lander, partial: Partial) -> None:
        self._disk = lander.disk
        self._partial = partial
        self._hash = hashlib.md5(usedforsecurity=False)
        self._position = 0
        self._busy = asyncio.Lock()

    async def catch_up(self) -> None:
        if not self._busy.locked():
            async with self._busy:
                while end := self._partial.done.get(self._position):
                    await self._disk.on_thread(end - self._position, self._advance, end)

    def _advance(self, end: int) -> None:
        for chunk in self._partial.read(self._position, end):
            self._hash.update(chunk)
        self._position = end

    async def result(self) -> bytes:
        await self.catch_up()
        return self._hash.digest()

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
from stager.staging.landing import Lander, Piece, encode_md5, md5_mismatch
from stager.staging.partial import RANGES, Partial, discard_partial, partial_name
from stager.staging.plan import Plan
from stager.staging.tally import Tally
from stager.store.base import Cause, Properties, Read, RequestError

_MAX_STARTS = 3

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
                    length = range_size(self._engine.gate.pacer)
                    if entry.size == 0 and starts == 1:
                        length = 0
                    etag = entry.etag if plan.pinned else None
                    read = Read(entry.blob or entry.path, 0, length, etag, have_etag)
                    properties = await self._request(entry, origin, read, None)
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
        self, entry: Entry, origin: str, read: Read, partial: Partial | None
    ) -> Awaitable[Properties | None]:
        pinned = self._plan.pinned
        size, md5 = (entry.size, entry.md5) if pinned else (None, None)
        opening, expected = partial is None, entry.size
        if partial is not None:
            size, expected = partial.properties.size, read.length
        tally = self._tally

        def measure(properties: Properties | None) -> int:
            moved = min(read.length, properties.size - read.offset) if properties else 0
            tally.bytes += moved
            return moved

        def fetch(read: Read) -> Awaitable[Properties | None]:
            return self._engine.call(
                self._attempt,
                Piece(entry.path, origin, read, opening, size, md5),
                size=expected and min(expected, read.length),
                measure=measure,
            )

        return read_pinned(fetch, read, entry) if pinned and entry.version_id else fetch(read)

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
        self._plan.found_size(entry, sum(end - start for start, end in missing), 0)
        return partial

    def _begin(self, entry: Entry, origin: str, properties: Properties, have: int) -> Partial:
        partial = Partial.begin(self._lander.folder, entry.path, origin, properties)
        partial.add(0, have)
        self._plan.found_size(entry, properties.size, have)
        return partial

    async def _complete(self, entry: Entry, origin: str, partial: Partial) -> None:
        lander, properties = self._lander, partial.properties
        pinned_md5 = entry.md5 if self._plan.pinned else None
        md5 = (pinned_md5 or properties.md5) if lander.checksum else None
        hasher = _TrailingHasher(lander, partial)
        name = entry.blob or entry.path

        async def fetch_range(start: int, end: int) -> None:
            read = Read(name, start, end - start, properties.etag)
            await self._request(entry, origin, read, partial)
            try:
                if noting := lander.disk.run(bind(partial.add, start, end), 0):
                    await noting
                if md5:
                    await hasher.catch_up()
            except OSError as error:
                raise lander.folder.failure(error) from None

        def jobs() -> Iterator[Job]:
            for start, gap_end in gaps(properties.size, partial.done):
                while start < gap_end:
                    end = min(gap_end, start + range_size(self._engine.gate.pacer))
                    yield bind(fetch_range, start, end)
                    start = end

        def commit() -> None:
            piece = Piece(entry.path, origin, Read(name, 0, 0), False, md5=pinned_md5)
            fd = lander.folder.open(partial.name, os.O_RDONLY)
            lander.commit(piece, partial.name, fd, properties)
            lander.folder.remove(partial.name + RANGES)

        await self._fan_out(jobs())
        if md5 and await hasher.result() != md5:
            raise md5_mismatch()
        await lander.disk.on_thread(commit, 0)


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
                    await self._disk.on_thread(bind(self._advance, end), end - self._position)

    def _advance(self, end: int) -> None:
        for chunk in self._partial.read(self._position, end):
            self._hash.update(chunk)
        self._position = end

    async def result(self) -> str:
        await self.catch_up()
        return encode_md5(self._hash.digest())

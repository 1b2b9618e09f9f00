"""Bringing one entry to its place: with one request if it is small, else by parallel ranges."""

from collections.abc import Awaitable, Callable, Iterable
from functools import partial as bind
from typing import Any, NamedTuple

from stager.engine.engine import Engine, Setback
from stager.engine.reads import gaps, range_size, ranges, read_of, read_pinned
from stager.engine.scheduler import Job
from stager.manifests.entry import Entry
from stager.staging.assembly import Assembly
from stager.staging.landing import Delivery, FileRange, RangeWriter
from stager.staging.partial import Partial, discard_partial, partial_name
from stager.staging.plan import Plan
from stager.staging.report import Tally
from stager.store.base import Cause, Properties, Read, RequestError

_MAX_STARTS = 3
_UNPINNED = Entry("")

Attempt = Callable[[Delivery], Awaitable[Any]]

CHANGED_SINCE_PINNED = "The blob changed since it was pinned. Make a new manifest."


class Opened(NamedTuple):
    """A file's first attempt, made without a task, which did not end in a plain success."""

    file_range: FileRange
    outcome: Properties | Setback  # the first range of a large file, or a failure


class Transfer:
    def __init__(
        self,
        engine: Engine,
        attempt: Attempt,
        fan_out: Callable[[Iterable[Job]], Awaitable[None]],
        writer: RangeWriter,
        plan: Plan,
        tally: Tally,
    ) -> None:
        self._engine = engine
        self._pacer = engine.gate.pacer
        self._attempt = attempt
        self._fan_out = fan_out
        self._writer = writer
        self._plan = plan
        self._tally = tally

    def opening(
        self, entry: Entry, have_etag: str | None, longest: int, *, again: bool = False
    ) -> FileRange:
        """The first request for a file."""
        length = 0 if entry.size == 0 and not again else longest
        pin = entry if self._plan.pinned else _UNPINNED
        read = read_of(entry, 0, length, pin.etag, have_etag)
        fields = entry.path, self._plan.origin(entry), read, True, pin.size, pin.md5
        return tuple.__new__(FileRange, fields)  # FileRange() itself is Python code

    def may_resume(self, entry: Entry) -> bool:
        leftovers = self._plan.leftovers
        return bool(leftovers) and partial_name(entry.path) in leftovers

    async def fetch(
        self, entry: Entry, have_etag: str | None, opened: Opened | None = None
    ) -> Properties | None:
        """Returns what landed, or None if the blob still has `have_etag`."""
        plan, starts = self._plan, 0
        origin = plan.origin(entry)
        while True:
            starts += 1
            partial = None
            try:
                if starts == 1 and self.may_resume(entry):
                    partial = self._resume(entry, origin)
                if partial is None:
                    file_range, outcome = opened or (
                        self.opening(entry, have_etag, range_size(self._pacer), again=starts > 1),
                        None,
                    )
                    opened, size, length = None, entry.size, file_range.read.length
                    properties: Properties | None
                    if isinstance(outcome, Properties):
                        properties = outcome
                    else:
                        properties = await self._request(
                            entry, file_range, size and min(size, length), outcome
                        )
                    if properties is None or properties.size <= length:
                        return properties
                    partial = self._begin(entry, origin, properties, length)
                await self._complete(entry, origin, partial)
                return partial.properties
            except OSError as error:
                raise self._writer.folder.failure(error) from None
            except RequestError as error:
                # Ranges of a blob that is gone, or that add up wrong, are of no more use.
                spoilt = error.cause in (Cause.CHANGED, Cause.NOT_FOUND, Cause.CHECKSUM)
                if spoilt and partial is not None:
                    with self._writer.folder.writing():
                        discard_partial(self._writer.folder, entry.path)
                if error.cause is Cause.CHANGED and plan.pinned:
                    raise RequestError(Cause.CHANGED, CHANGED_SINCE_PINNED) from None
                again = error.cause is Cause.CHANGED or (spoilt and partial is not None)
                if not again or starts == _MAX_STARTS:
                    raise

    def _request(
        self, entry: Entry, file_range: FileRange, size: int | None, after: Setback | None = None
    ) -> Awaitable[Properties | None]:
        def fetch(read: Read) -> Awaitable[Properties | None]:
            if read is not file_range.read:  # of an older version, for which nothing has failed
                return call(file_range._replace(read=read))
            return call(file_range, after=after)

        call = bind(self._engine.call, self._attempt, size=size, measure=self.measure)
        return read_pinned(fetch, file_range.read, entry if self._plan.pinned else _UNPINNED)

    def measure(self, properties: Properties | None, file_range: FileRange) -> int:
        read = file_range.read
        moved = min(read.length, properties.size - read.offset) if properties else 0
        self._tally.bytes += moved
        return moved

    def _resume(self, entry: Entry, origin: str) -> Partial | None:
        folder = self._writer.folder
        partial = Partial.resume(folder, entry.path, origin)
        if partial is None or entry.etag not in (None, partial.properties.etag):
            discard_partial(folder, entry.path)
            return None
        missing = gaps(partial.properties.size, partial.done)
        to_transfer = sum(end - start for start, end in missing)
        self._plan.found_size(entry, to_transfer, partial.unallocated())
        return partial

    def _begin(self, entry: Entry, origin: str, properties: Properties, have: int) -> Partial:
        partial = Partial.begin(self._writer.folder, entry.path, origin, properties)
        partial.add(0, have, properties.crc32)
        self._plan.found_size(entry, properties.size, partial.unallocated())
        return partial

    async def _complete(self, entry: Entry, origin: str, partial: Partial) -> None:
        properties = partial.properties
        as_pinned = entry if self._plan.pinned else entry._replace(md5=None)
        assembly = Assembly(self._writer, as_pinned, origin, partial)

        async def fetch_range(start: int, end: int) -> None:
            # Ranges that came from other nodes have no ETag if their file is pinned by its MD5.
            read = read_of(entry, start, end - start, properties.etag or None)
            file_range = FileRange(entry.path, origin, read, False, properties.size)
            landed = await self._request(entry, file_range, read.length)
            await assembly.add(start, end, landed.crc32 if landed else None)

        await assembly.reserve()
        missing = ranges(gaps(properties.size, partial.done), self._pacer)
        await self._fan_out(bind(fetch_range, start, end) for start, end in missing)
        await assembly.commit()

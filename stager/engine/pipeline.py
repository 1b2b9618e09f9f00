"""The one way in which bytes are fetched: a job goes from a source, through the check, to a sink.

A source is storage or another node. A sink is a folder, or memory.
"""

from collections.abc import Awaitable, Callable
from operator import itemgetter
from typing import NamedTuple, Protocol

from stager.engine.engine import Engine
from stager.engine.jobs import Job, joins_runs, range_size
from stager.selection.entry import Entry
from stager.storage.base import Cause, Read, RequestError
from stager.storage.body import Body, Bytes, Properties
from stager.storage.checksums import Check, checked_crc32
from stager.units import MIB

PIECE = MIB  # the most of a reply that is in memory at once, unless the sink wants it all
_ENDLESS = 1 << 50
MAX_STARTS = 3  # of a file that keeps changing

Source = Callable[[Read], Awaitable[Body | None]]


class Part(NamedTuple):
    """What a job brought of one file."""

    entry: Entry
    found: Properties  # of the whole file
    start: int
    length: int
    opening: bool  # the job asked for the file, and not for a range of it
    crc32: int = 0  # of these bytes, once they are there

    @property
    def is_whole(self) -> bool:
        return self.opening and self.length == self.found.size


class Failed(NamedTuple):
    entry: Entry
    error: RequestError


Outcome = Part | Failed
File = tuple[Part, Bytes]


class Sink(Protocol):
    async def put(self, files: list[File]) -> list[Outcome]:
        """Take small files, which are whole and checked. Gives an outcome for each.

        Bytes that come as a `memoryview` last only for this call.
        """

    async def stream(self, part: Part, body: Body, check: Check) -> None:
        """Read the part from `body` through `check`, and compare that before anyone sees it."""


class Pipeline:
    def __init__(
        self, engine: Engine, source: Source, sink: Sink, *, pinned: bool, checksum: bool = True
    ) -> None:
        """Unless entries are `pinned`, a file is taken as it is now. A range is always pinned."""
        self.moved = 0  # bytes
        self._engine = engine
        self._pacer = engine.limiter.pacer
        self._source = source
        self._sink = sink
        self._pinned = pinned
        self._checksum = checksum

    async def fetch(self, job: Job, *, urgent: bool = False) -> list[Outcome]:
        """An outcome for each entry, in order, or none if the blob still has the ETag `unless`."""
        version, starts = None, 1
        while True:
            first, read = job.entries[0], self._read_of(job, version)
            size = read.length if first.offset else first.size and min(first.size, read.length)
            try:
                outcomes, moved = await self._engine.call(
                    self._attempt, job, read, size=size, measure=_second, urgent=urgent
                )
                break
            except RequestError as error:
                is_pinned = self._pinned or job.length is not None
                is_gone = error.cause in (Cause.CHANGED, Cause.NOT_FOUND)
                if is_gone and is_pinned and first.version_id and not version:
                    version = first.version_id
                elif error.cause is Cause.CHANGED and not is_pinned and starts < MAX_STARTS:
                    job, starts = job._replace(entries=[first._replace(size=None)]), starts + 1
                else:
                    return [Failed(entry, error.with_traceback(None)) for entry in job.entries]
        self.moved += moved
        if len(job.entries) == 1:
            return outcomes
        for place, outcome in enumerate(outcomes):
            if isinstance(outcome, Failed) and outcome.error.cause is Cause.CHECKSUM:
                (outcomes[place],) = await self.fetch(Job([outcome.entry]), urgent=urgent)
        if rest := job.entries[len(outcomes) :]:
            outcomes += await self.fetch(Job(rest), urgent=urgent)
        return outcomes

    def _read_of(self, job: Job, version: str | None) -> Read:
        entries, start, length, unless = job
        entry = entries[0]
        etag = entry.etag if self._pinned or length is not None else None
        if entry.offset is None:
            if length is None:
                length = 0 if entry.size == 0 else range_size(self._pacer)
        elif length is None and joins_runs(entry):
            start = entry.offset - 1  # inside the first header, so that the range is never empty
            length = _end(entries[-1]) - start
        else:
            start += entry.offset
            length = min(length or range_size(self._pacer), _end(entry) - start)
        fields = entry.blob or entry.path, start, length, etag, unless and unless[0], version
        return tuple.__new__(Read, fields)  # Read() itself is Python code

    async def _attempt(self, job: Job, read: Read) -> tuple[list[Outcome], int]:
        if (body := await self._source(read)) is None:
            return [], 0
        try:
            entry = job.entries[0]
            if entry.offset is not None and job.length is None and joins_runs(entry):
                return await self._unpack(job.entries, body, read.offset)
            opening, found = job.length is None, body.properties
            is_growing = found.may_grow and read.if_match is None
            if is_growing and opening and read.length < found.size < _ENDLESS:
                body.close()  # its ranges would never share an ETag, so one request brings it all
                return await self._attempt(job, read._replace(length=_ENDLESS))
            found = self._describe(entry, found, self._pinned or not opening)
            return await self.deliver(entry, found, job.start, opening, body), body.length
        finally:
            body.close()

    def deliver(
        self, entry: Entry, found: Properties, start: int, opening: bool, body: Body
    ) -> Awaitable[list[Outcome]]:
        """Pass on bytes of one file, from whichever source. The arguments are a `Part`'s."""
        if opening and len(data := body.held) == found.size <= PIECE:
            return self._sink.put([self._checked(entry, found, data)])
        return self._stream(Part(entry, found, start, body.length, opening), body)

    def _describe(self, entry: Entry, blob: Properties, is_pinned: bool) -> Properties:
        """The file's own properties, given its blob's."""
        if entry.offset is not None:
            if blob.size < _end(entry):
                raise RequestError(Cause.CHANGED, "The pack is shorter than its manifest says.")
            return Properties(entry.size or 0, blob.etag, entry.md5, blob.version_id, blob.modified)
        if not is_pinned:
            return blob
        if entry.size not in (None, blob.size):
            raise RequestError(Cause.CHANGED, "The blob changed.")
        if not entry.etag and entry.md5 and blob.md5 not in (None, entry.md5):
            raise RequestError(Cause.CHANGED, "The blob changed.")
        return blob._replace(md5=entry.md5) if entry.md5 and entry.md5 != blob.md5 else blob

    def _checked(self, entry: Entry, found: Properties, data: Bytes) -> File:
        if self._checksum:
            crc32 = checked_crc32(data, found.md5, entry.crc32)
        else:
            crc32 = checked_crc32(data)
        return tuple.__new__(Part, (entry, found, 0, found.size, True, crc32)), data

    async def _stream(self, part: Part, body: Body) -> list[Outcome]:
        is_checked = self._checksum and part.is_whole
        check = Check(part.found.md5, part.entry.crc32) if is_checked else Check()
        await self._sink.stream(part, body, check)
        return [part._replace(crc32=check.crc32)]

    async def _unpack(self, run: list[Entry], body: Body, start: int) -> tuple[list[Outcome], int]:
        """An attempt that brings some files has succeeded, and the next one asks for the rest."""
        outcomes: list[Outcome] = []
        position = start
        buffer = memoryview(b"")  # serves all pieces, since a fresh one has to be zeroed
        try:
            while (done := len(outcomes)) < len(run):
                first = run[done]
                found = self._describe(first, body.properties, True)
                if found.size > PIECE:
                    await body.read((first.offset or 0) - position)
                    part = Part(first, found, 0, found.size, True)
                    outcomes += await self._stream(part, body)
                else:
                    limit = min((first.offset or 0) + PIECE, body.properties.size)
                    while done < len(run) and _end(run[done]) <= limit:
                        done += 1
                    some = run[len(outcomes) : done]
                    if len(buffer) < (size := _end(some[-1]) - position):
                        buffer = memoryview(bytearray(size))
                    await body.readinto(data := buffer[:size])
                    outcomes += await self._put_members(some, found, data, position)
                position = _end(run[len(outcomes) - 1])
        except RequestError as error:
            if not outcomes and len(run) > 1 and error.cause in (Cause.CHECKSUM, Cause.COLLISION):
                outcomes.append(Failed(run[0], error))  # which is no fault of its neighbours
            elif not outcomes:
                raise
        return outcomes, position - start

    async def _put_members(
        self, entries: list[Entry], pack: Properties, data: memoryview, position: int
    ) -> list[Outcome]:
        files, damaged = [], []
        for place, entry in enumerate(entries):
            start, size = (entry.offset or 0) - position, entry.size or 0
            found = tuple.__new__(Properties, (size, pack.etag, entry.md5, *pack[3:]))
            try:
                files.append(self._checked(entry, found, data[start : start + size]))
            except RequestError as error:
                if len(entries) == 1:
                    raise
                damaged.append((place, Failed(entry, error)))
        outcomes = await self._sink.put(files)
        for place, failed in damaged:
            outcomes.insert(place, failed)
        return outcomes


_second = itemgetter(1)


def _end(member: Entry) -> int:
    return (member.offset or 0) + (member.size or 0)

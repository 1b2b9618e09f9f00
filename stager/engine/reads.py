"""Reading into memory: the pipeline with the simplest sink."""

import asyncio
import mmap
from collections import deque
from collections.abc import AsyncGenerator, Callable

from stager.engine.engine import Engine
from stager.engine.jobs import RANGE_SIZE, Job, ranges
from stager.engine.pipeline import Failed, File, Outcome, Part, Pipeline, Source
from stager.selection.entry import Entry
from stager.storage.base import RequestError, Store
from stager.storage.body import Body, Bytes, Properties
from stager.storage.checksums import Check, checked_crc32
from stager.threads import cancel_and_wait, in_thread
from stager.units import KIB, MIB

_FIRST_CHUNK = 256 * KIB  # `cat | head` should not wait for megabytes
_CHUNK = 4 * MIB
_MOST_AHEAD = 16


class _Memory:
    def __init__(self, checksum: bool) -> None:
        self.files: dict[str, Bytes] = {}
        self._checksum = checksum

    async def put(self, files: list[File]) -> list[Outcome]:
        for part, data in files:
            self.files[part.entry.path] = bytes(data) if isinstance(data, memoryview) else data
        return [part for part, _ in files]

    async def stream(self, part: Part, body: Body, check: Check) -> None:
        data = await body.read(part.length)
        if self._checksum and part.length == part.found.size:  # a range may be all of its file
            checked_crc32(data, part.found.md5, part.entry.crc32)
        self.files[part.entry.path] = data


async def read_job(
    engine: Engine, source: Source, job: Job, *, checksum: bool = True, urgent: bool = False
) -> list[File | RequestError]:
    """What arrived of each entry, or why nothing did. Entries are held to what they pin."""
    memory = _Memory(checksum)
    pipeline = Pipeline(engine, source, memory, pinned=True, checksum=checksum)
    return [
        outcome.error
        if isinstance(outcome, Failed)
        else (outcome, memory.files[outcome.entry.path])
        for outcome in await pipeline.fetch(job, urgent=urgent)
    ]


async def read_range(
    engine: Engine,
    store: Store,
    entry: Entry,
    start: int,
    length: int,
    *,
    checksum: bool = False,
    urgent: bool = False,
) -> tuple[bytes, Properties]:
    """A file that ends inside the range gives what it has."""
    job = Job([entry]) if entry.size == 0 else Job([entry], start, length)
    (outcome,) = await read_job(engine, store.open, job, checksum=checksum, urgent=urgent)
    if isinstance(outcome, RequestError):
        raise outcome
    return bytes(outcome[1]), outcome[0].found


async def read_entry(engine: Engine, store: Store, entry: Entry, start: int, length: int) -> bytes:
    data, _ = await read_range(engine, store, entry, start, length)
    return data


async def read_whole(engine: Engine, store: Store, entry: Entry) -> bytes:
    """A small pinned file, asked for again if it fails its checksum."""
    data, _ = await read_range(engine, store, entry, 0, entry.size or 0, checksum=True)
    return data


async def probe(engine: Engine, store: Store, entry: Entry, *, urgent: bool = False) -> Properties:
    """Ask for one byte, which shows that the blob can be read, and describes it as it is now."""
    size = None if entry.offset is None else entry.size
    unpinned = Entry(entry.path, size, blob=entry.blob, offset=entry.offset)
    _, properties = await read_range(engine, store, unpinned, 0, 1, urgent=urgent)
    return properties


async def read_chunks(
    engine: Engine, store: Store, entry: Entry, *, checksum: bool = True, first: int = _FIRST_CHUNK
) -> AsyncGenerator[bytes, None]:
    """One version of a file, in order. Its checksum is compared before the last chunk is given."""
    length = min(first, entry.size or first)
    chunk, found = await read_range(engine, store, entry, 0, length, urgent=True)
    entry = entry._replace(size=found.size, etag=found.etag)
    check = Check(found.md5, entry.crc32) if checksum else Check()
    spans = ranges([(len(chunk), found.size)], engine.limiter.pacer, most=_CHUNK)
    ahead: deque[asyncio.Task[tuple[bytes, Properties]]] = deque()
    width = 2  # it reads further ahead the longer the reader stays
    try:
        while True:
            while len(ahead) < width and (span := next(spans, None)):
                read = read_range(engine, store, entry, span[0], span[1] - span[0])
                ahead.append(asyncio.create_task(read))
            await in_thread(check.update, chunk)
            if not ahead:
                break
            yield chunk
            chunk, _ = await ahead.popleft()
            width = min(width + 1, _MOST_AHEAD)
    finally:
        await cancel_and_wait(*ahead)
    check.compare()
    yield chunk


class SlotWorker:
    """It takes only ranges. The `row` of a job's entry is the number of its slot."""

    def __init__(
        self,
        fd: int,
        engine: Engine,
        store: Store,
        places: Callable[[int], list[memoryview]] | None = None,
    ) -> None:
        """`fd` holds the slots. In the parent, `places` may say where a slot's bytes belong."""
        self._slots = memoryview(mmap.mmap(fd, 0))
        self._places = places
        self._pipeline = Pipeline(engine, store.open, self, pinned=True)

    def slot(self, number: int) -> memoryview:
        return self._slots[number * RANGE_SIZE :][:RANGE_SIZE]

    async def handle(self, job: Job) -> bool | RequestError:
        """Says whether the bytes lie in their slot, and not yet where they belong."""
        (outcome,) = await self._pipeline.fetch(job)
        return outcome.error if isinstance(outcome, Failed) else self._places is None

    async def summarize(self, results: list[bool | RequestError]) -> list[bool | RequestError]:
        return results

    async def put(self, files: list[File]) -> list[Outcome]:
        raise TypeError("A slot takes a range, and not a file.")

    async def stream(self, part: Part, body: Body, check: Check) -> None:
        number = part.entry.row or 0
        for place in self._places(number) if self._places else [self.slot(number)[: part.length]]:
            await body.readinto(place)

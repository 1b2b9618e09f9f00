"""One version of each file, block by block: from memory, from the cache, or by a shared request."""

import asyncio
import enum
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, field
from itertools import groupby
from time import monotonic
from typing import NamedTuple

from stager.cache.contents import Cache
from stager.cache.keys import BLOCK_SIZE, SMALL_FILE, Key, key_of
from stager.engine.engine import Engine
from stager.engine.jobs import Job, join_neighbours, ranges
from stager.engine.reads import read_job
from stager.reading.index import Index
from stager.reading.memory import Memory, Piece
from stager.selection.entry import Entry
from stager.storage.base import Cause, Read, RequestError, Store
from stager.storage.body import Body
from stager.threads import cancel_and_wait
from stager.units import MIB

LARGEST_REQUEST = 4 * MIB
# The kernel asks again at once for what has failed, and must not wait out an outage twice.
_FAILURE_KEPT_SECONDS = 1.0
_MOST_UNWRITTEN = 32 * MIB  # that may wait for the disk; behind them, readers wait too
_WRITES_PER_TURN = 16  # before readers get the loop
_KEPT_FOR_READERS = 4  # one request in so many of those that may be in flight


class File(NamedTuple):
    position: int
    entry: Entry
    key: Key

    @property
    def is_small(self) -> bool:
        return self.key.size <= SMALL_FILE

    @property
    def is_packed(self) -> bool:
        """Whether it is fetched in a run. A large member of a tar is read like a blob."""
        return self.is_small and self.entry.offset is not None


class Purpose(enum.Enum):
    READ = enum.auto()  # somebody waits for it
    AHEAD = enum.auto()  # somebody will soon
    FILL = enum.auto()  # it is only for the cache


@dataclass(eq=False)
class Fetch:
    """One request: for small files, or for neighbouring blocks of a large one."""

    files: list[File]
    numbers: range
    purpose: Purpose
    size: int
    is_urgent: bool
    started: float = field(default_factory=monotonic)
    task: asyncio.Task[None] = field(init=False)
    sent: bool = False
    answered: asyncio.Event = field(default_factory=asyncio.Event)
    blocks: dict[Piece, bytes] = field(default_factory=dict)
    errors: dict[int, Exception] = field(default_factory=dict)  # by position
    is_kept: bool = True  # false if the cache turned some of it away

    def pieces(self) -> list[Piece]:
        return [(file.position, number) for file in self.files for number in self.numbers]


def blocks_of(start: int, end: int) -> range:
    return range(start // BLOCK_SIZE, -(-end // BLOCK_SIZE)) if start < end else range(0)


class Blocks:
    def __init__(
        self,
        index: Index,
        engine: Engine,
        store: Store,
        cache: Cache,
        memory: int,
        checksum: bool,
    ) -> None:
        self.cache = cache
        self.memory = Memory(memory)
        self.checksum = checksum
        self.running: set[Fetch] = set()
        self.on_end: list[Callable[[Fetch], None]] = []  # told once it is in the cache, or lost
        self.fetched_bytes = 0
        self._index = index
        self._engine = engine
        self._store = store
        self._fetches: dict[Piece, Fetch] = {}
        self._unwritten = 0
        self._writing = asyncio.Semaphore(2)

    async def close(self) -> None:
        running = list(self.running)
        await cancel_and_wait(*(fetch.task for fetch in running))
        for fetch in running:
            _fail(fetch, RequestError(Cause.REJECTED, "The reader is closed."))
            fetch.answered.set()

    def file(self, position: int) -> File:
        """Its size must be known."""
        entry = self._index[position]
        return File(position, entry, key_of(self._store.url, entry, self.checksum))

    @property
    def width(self) -> int:
        """How many requests may run before one that nobody waits for has to wait."""
        pacer = self._engine.gate.pacer
        return min(pacer.window, pacer.concurrency - pacer.concurrency // _KEPT_FOR_READERS)

    def is_near(self, piece: Piece) -> bool:
        """Whether it is in memory or on its way."""
        return piece in self._fetches or piece in self.memory

    def request_files(self, files: Iterable[File], purpose: Purpose) -> list[Fetch]:
        """Start to fetch those small files that are nowhere yet, neighbours in a pack together."""

        def is_missing(file: File) -> bool:
            if not file.key.size or self.is_near((file.position, 0)):
                return False
            return not self.cache.has(file.key)

        started, packed = [], {}
        for file in files:
            if file.is_packed:
                packed[file.entry] = file
            elif is_missing(file):
                started.append(self._start([file], range(1), purpose))
        in_order = sorted(packed, key=lambda entry: (entry.blob, entry.offset))
        # A run would read across what is here already, and so fetch it twice.
        for missing, entries in groupby(in_order, lambda entry: is_missing(packed[entry])):
            if missing:
                for run in join_neighbours(entries, self._engine.gate.pacer, most=LARGEST_REQUEST):
                    started.append(self._start([packed[e] for e in run], range(1), purpose))
        return started

    def request_blocks(self, file: File, numbers: range, purpose: Purpose) -> list[Fetch]:
        """Start to fetch those blocks of a large file that are nowhere yet."""
        wanted = {number for number in numbers if not self.is_near((file.position, number))}
        if wanted:
            wanted.intersection_update(self.cache.missing(file.key, numbers))
        started, pacer = [], self._engine.gate.pacer
        for missing, group in groupby(numbers, wanted.__contains__):
            if missing:
                run = list(group)
                span = run[0] * BLOCK_SIZE, (run[-1] + 1) * BLOCK_SIZE
                for start, end in ranges([span], pacer, most=LARGEST_REQUEST, unit=BLOCK_SIZE):
                    started.append(self._start([file], blocks_of(start, end), purpose))
        return started

    def held(self, file: File, number: int) -> bytes | None:
        """The block, if it can be had without waiting."""
        piece = file.position, number
        if (block := self.memory.read(piece)) is not None:
            return block
        if (fetch := self._fetches.get(piece)) is not None:
            return fetch.blocks.get(piece) if fetch.answered.is_set() else None
        key = file.key
        block = self.cache.get(key) if file.is_small else self.cache.get_block(key, number)
        if block is not None:
            self.memory.add(piece, block, read=True)
        return block

    async def wait(self, file: File, number: int) -> bytes:
        """For a block that is not `held`."""
        piece = file.position, number
        fetch = self._fetches.get(piece)
        if fetch is None:
            fetch = self._start([file], range(number, number + 1), Purpose.READ)
        elif not (fetch.is_urgent or fetch.sent or fetch.answered.is_set()):
            fetch.task.cancel()  # it is queued among the prefetches, and now has a reader waiting
            fetch.is_urgent = True
            fetch.task = asyncio.create_task(self._run(fetch))
        await fetch.answered.wait()
        if (error := fetch.errors.get(file.position)) is not None:
            raise error.with_traceback(None)
        self.memory.add(piece, fetch.blocks[piece], read=True)
        return fetch.blocks[piece]

    async def settled(self, file: File) -> None:
        """Wait until what has arrived of a large file is in the cache."""
        arrived = (fetch for fetch in self.running if fetch.blocks)
        if tasks := [fetch.task for fetch in arrived if fetch.files[0].position == file.position]:
            await asyncio.wait(tasks)

    def _start(self, files: list[File], numbers: range, purpose: Purpose) -> Fetch:
        if files[0].is_small:
            size = sum(file.key.size for file in files)
        else:
            size = min(files[0].key.size, numbers.stop * BLOCK_SIZE) - numbers.start * BLOCK_SIZE
        fetch = Fetch(files, numbers, purpose, size, purpose is Purpose.READ)
        fetch.task = asyncio.create_task(self._run(fetch))
        self.running.add(fetch)
        self._fetches.update(dict.fromkeys(fetch.pieces(), fetch))
        return fetch

    async def _run(self, fetch: Fetch) -> None:
        try:
            await self._download(fetch)
        except Exception as error:
            _fail(fetch, error)
            fetch.answered.set()
        else:
            self.fetched_bytes += fetch.size
            await self._deliver(fetch)
        if fetch.errors:
            asyncio.get_running_loop().call_later(_FAILURE_KEPT_SECONDS, self._forget, fetch)
        else:
            self._forget(fetch)
        self.running.remove(fetch)
        for tell in self.on_end:
            tell(fetch)

    def _forget(self, fetch: Fetch) -> None:
        for piece in fetch.pieces():
            del self._fetches[piece]

    async def _deliver(self, fetch: Fetch) -> None:
        """To its readers and to the cache."""
        if fetch.purpose is not Purpose.FILL:
            for piece, block in fetch.blocks.items():
                self.memory.add(piece, block)
        if self._unwritten < _MOST_UNWRITTEN:
            fetch.answered.set()
        self._unwritten += fetch.size
        try:
            arrived = [file for file in fetch.files if file.position not in fetch.errors]
            if rest := await self._keep_at_once(fetch, arrived):
                async with self._writing:
                    fetch.is_kept = await asyncio.to_thread(self._keep, fetch, rest)
        finally:
            self._unwritten -= fetch.size
        fetch.answered.set()

    async def _keep_at_once(self, fetch: Fetch, files: list[File]) -> list[File]:
        """For a short write, a thread would cost more than it saves. Returns the other files."""
        rest: list[File] = []
        if self.cache.space.is_closed:
            fetch.is_kept = False
            return rest
        for count, file in enumerate(files, 1):
            key, is_short = file.key, file.key.size <= BLOCK_SIZE
            if not (is_short and self.cache.put(key, fetch.blocks[file.position, 0], wait=False)):
                rest.append(file)
            if count % _WRITES_PER_TURN == 0:
                await asyncio.sleep(0)
        return rest

    def _keep(self, fetch: Fetch, files: list[File]) -> bool:
        blocks = fetch.blocks
        if not files[0].is_small:
            return self.cache.put_blocks(files[0].key, fetch.numbers.start, list(blocks.values()))
        return False not in [self.cache.put(file.key, blocks[file.position, 0]) for file in files]

    async def _download(self, fetch: Fetch) -> None:
        def source(read: Read) -> Awaitable[Body | None]:
            fetch.sent = True
            return self._store.open(read)

        first, job = fetch.files[0], Job([file.entry for file in fetch.files])
        if not first.is_packed:
            job = Job(job.entries, fetch.numbers.start * BLOCK_SIZE, fetch.size)
        outcomes = await read_job(
            self._engine,
            source,
            job,
            checksum=self.checksum and first.is_small,
            urgent=fetch.is_urgent,
        )
        for file, outcome in zip(fetch.files, outcomes, strict=True):
            if isinstance(outcome, RequestError):
                fetch.errors[file.position] = outcome
            elif file.is_small:
                fetch.blocks[file.position, 0] = bytes(outcome[1])
            else:
                data = memoryview(outcome[1])
                for place, piece in enumerate(fetch.pieces()):
                    fetch.blocks[piece] = bytes(data[place * BLOCK_SIZE :][:BLOCK_SIZE])
        if not fetch.blocks:
            raise fetch.errors[first.position]


def _fail(fetch: Fetch, error: Exception) -> None:
    fetch.errors = {file.position: error for file in fetch.files}

"""One version of each file, block by block: from memory, from the cache, or by a shared request."""

import asyncio
import errno
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Container, Iterable
from itertools import groupby
from time import monotonic
from typing import NamedTuple

from stager.cache.contents import Cache
from stager.cache.keys import BLOCK_SIZE, SMALL_FILE, Key, key_of
from stager.engine import pipeline
from stager.engine.engine import Engine
from stager.engine.jobs import Job, join_neighbours, ranges
from stager.engine.pipeline import Failed, Outcome, Part, Pipeline
from stager.errors import CredentialError, StagerError
from stager.progress import log
from stager.reading.ahead import LARGEST_REQUEST, blocks_of
from stager.reading.index import Index
from stager.selection.entry import Entry
from stager.storage.base import Cause, Read, RequestError, Store
from stager.storage.body import Body, Bytes
from stager.storage.checksums import Check, checked_crc32
from stager.threads import cancel_and_wait
from stager.units import MIB

# The kernel asks again at once for what has failed, and must not wait out an outage twice.
_FAILURE_KEPT_SECONDS = 1.0
_MOST_UNWRITTEN = 32 * MIB  # that may wait for the disk; behind them, readers wait too
_BOOKKEEPING = 256  # bytes for each block in memory
_ONE_BLOCK = range(1)
_LASTING = Cause.ARCHIVED, Cause.FORBIDDEN, Cause.CHECKSUM

Block = tuple[int, int]  # a file's position, and a number; a small file is one block


class File(NamedTuple):
    position: int
    entry: Entry
    key: Key
    is_small: bool
    is_packed: bool  # and so fetched in a run. A large member of a tar is read like a blob.


class Failures:
    """Files that could not be read: what is logged, and which error a reader gets."""

    def __init__(self, index: Index) -> None:
        self.latest: dict[int, RequestError] = {}  # by position, until a request succeeds
        self.corrupt: dict[int, RequestError] = {}  # for good, since parts of these were served
        self.stale: set[int] = set()  # of `latest`, those whose version storage no longer has
        self.lasting: set[int] = set()  # of `latest`, those that waiting will not mend
        self.is_refused = False  # the credential was, and no request has succeeded since
        self._index = index
        self._quiet_until = 0.0

    def note(self, position: int, error: Exception) -> None:
        if isinstance(error, RequestError):
            if position not in self.latest:
                entry = self._index[position]
                row = f" (row {entry.row})" if entry.row else ""
                log.warning("Cannot read %r%s, %s: %s", entry.path, row, error.cause, error)
            self.latest[position] = error.with_traceback(None)
            if self._errno(position, error) == errno.ESTALE:
                self.stale.add(position)
            if position in self.stale or error.cause in _LASTING:
                self.lasting.add(position)
            return
        self.is_refused |= isinstance(error, CredentialError)
        if monotonic() > self._quiet_until:  # an outage fails every file alike
            self._quiet_until = monotonic() + 5
            trace = None if isinstance(error, StagerError) else error
            log.error("Cannot read %r: %s", self._index.path(position), error, exc_info=trace)

    def clear(self, position: int) -> None:
        self.is_refused = False
        if position not in self.corrupt:
            self.latest.pop(position, None)
            self.lasting.discard(position)
            self.stale.discard(position)

    def as_os_error(self, position: int, error: RequestError | StagerError) -> OSError:
        return OSError(self._errno(position, error), str(error), self._index.path(position))

    def _errno(self, position: int, error: RequestError | StagerError) -> int:
        cause = error.cause if isinstance(error, RequestError) else None
        if cause in (Cause.NOT_FOUND, Cause.FOLDER, Cause.CHANGED):
            return errno.ENOENT if self._index.size(position) is None else errno.ESTALE
        is_refused = cause is Cause.FORBIDDEN or isinstance(error, CredentialError)
        return errno.EACCES if is_refused else errno.EIO


class _Shelf(OrderedDict[Block, Bytes]):
    """Blocks in memory. The oldest make room for new ones."""

    def __init__(self, room: int) -> None:
        super().__init__()
        self._room = room

    def add(self, block: Block, data: Bytes) -> None:
        self.take(block)
        self[block] = data
        self._room -= len(data) + _BOOKKEEPING
        while self._room < 0:
            self.take(next(iter(self)))

    def take(self, block: Block) -> Bytes | None:
        if (data := self.pop(block, None)) is not None:
            self._room += len(data) + _BOOKKEEPING
        return data


class Fetch:
    """One request, for small files or for blocks of a large one. It is the pipeline's sink too."""

    task: asyncio.Task[None]

    def __init__(self, files: list[File], numbers: range, store: Store, is_urgent: bool) -> None:
        self.files = files
        self.numbers = numbers
        self.blocks = [(file.position, number) for file in files for number in numbers]
        self.is_urgent = is_urgent
        self.is_fill = self.is_sent = False
        self.is_kept = True  # false if the cache turned some of it away
        self.started = monotonic()
        self.answered = asyncio.Event()
        self.data: dict[Block, Bytes] = {}
        self.errors: dict[int, Exception] = {}  # by position
        self._store = store
        self._by_path = {file.entry.path: file for file in files}
        if (first := files[0]).is_small:
            self.size = sum([file.key.size for file in files])
        else:
            self.size = min(first.key.size, numbers.stop * BLOCK_SIZE) - numbers.start * BLOCK_SIZE

    def open(self, read: Read) -> Awaitable[Body | None]:
        self.is_sent = True
        return self._store.open(read)

    async def put(self, files: list[pipeline.File]) -> list[Outcome]:
        for part, data in files:  # copied, since a view would hold on to the whole run
            self.data[self._by_path[part.entry.path].position, 0] = bytes(data)
        return [part for part, _ in files]

    async def stream(self, part: Part, body: Body, check: Check) -> None:
        file = self._by_path[part.entry.path]
        if file.is_small:
            data = await body.read(part.length)
            if file.key.checksum:
                checked_crc32(data, part.found.md5, part.entry.crc32)
            self.data[file.position, 0] = data
        else:  # each block is received into memory of its own, and never copied
            for block, start in zip(self.blocks, range(0, self.size, BLOCK_SIZE), strict=True):
                self.data[block] = await body.read(min(BLOCK_SIZE, self.size - start))


class Blocks:
    def __init__(
        self,
        index: Index,
        engine: Engine,
        store: Store,
        cache: Cache,
        memory: int,
        checksum: bool,
        on_end: Callable[[Fetch], None],
    ) -> None:
        """`on_end` is told of each request once its bytes are in the cache, or lost."""
        self.cache = cache
        self.running: set[Fetch] = set()
        self.fetched_bytes = 0
        self.cache_keeps_all = False  # so that small files need not wait in memory too
        self._index = index
        self._engine = engine
        self._store = store
        self._checksum = checksum
        self._on_end = on_end
        self._loop = asyncio.get_running_loop()
        self._fetches: dict[Block, Fetch] = {}
        # Two shelves, so that what has been read never pushes out what is about to be.
        self._unread, self._read = _Shelf(memory - memory // 8), _Shelf(memory // 8)
        self._unwritten = 0
        self._writing = asyncio.Semaphore(2)

    async def close(self) -> None:
        running = list(self.running)
        await cancel_and_wait(*(fetch.task for fetch in running))
        error = RequestError(Cause.REJECTED, "The reader is closed.")
        for fetch in running:
            fetch.errors = {file.position: error for file in fetch.files}
            fetch.answered.set()

    def file(self, position: int) -> File:
        """Its size must be known."""
        entry = self._index[position]
        key = key_of(self._store.url, entry, self._checksum)
        is_small = key.size <= SMALL_FILE
        fields = position, entry, key, is_small, is_small and entry.offset is not None
        return tuple.__new__(File, fields)  # File() itself is Python code

    def is_near(self, block: Block) -> bool:
        """Whether it is in memory or on its way."""
        return block in self._fetches or block in self._unread or block in self._read

    def in_memory(self, block: Block) -> Bytes | None:
        if (data := self._unread.take(block) or self._read.get(block)) is not None:
            self._read.add(block, data)
        return data

    def forget(self, file: File) -> None:
        for number in range(file.key.blocks):
            self._unread.take((file.position, number))
            self._read.take((file.position, number))

    def lacks(self, file: File) -> bool:
        """Whether a small file has yet to be requested."""
        if not file.key.size or self.is_near((file.position, 0)):
            return False
        return not self.cache.has(file.key)

    def request(self, file: File, numbers: range, *, urgent: bool = False) -> list[Fetch]:
        """Start to fetch a small file, or these blocks of a large one, unless they are here."""
        if file.is_small:
            return [self._start([file], _ONE_BLOCK, urgent)] if self.lacks(file) else []
        numbers = range(numbers.start, min(numbers.stop, file.key.blocks))
        lacking = {number for number in numbers if not self.is_near((file.position, number))}
        if lacking:
            lacking.intersection_update(self.cache.missing(file.key, numbers))
        runs = (list(run) for lacks, run in groupby(numbers, lacking.__contains__) if lacks)
        spans = [(run[0] * BLOCK_SIZE, (run[-1] + 1) * BLOCK_SIZE) for run in runs]
        requests = ranges(spans, self._engine.limiter.pacer, most=LARGEST_REQUEST, unit=BLOCK_SIZE)
        return [self._start([file], blocks_of(*span), urgent) for span in requests]

    def request_runs(
        self, packed: Iterable[File], needed: Container[int], *, urgent: bool = False
    ) -> list[Fetch]:
        """Start to fetch the `needed` positions. Other files come only if they share a request."""
        started, pacer = [], self._engine.limiter.pacer
        in_order = sorted(packed, key=lambda file: (file.entry.blob, file.entry.offset))
        by_path = {file.entry.path: file for file in in_order}
        # A run would read across what is here already, and so fetch it twice.
        for lacks, files in groupby(in_order, self.lacks):
            entries = [file.entry for file in files if lacks]
            for run in join_neighbours(entries, pacer, most=LARGEST_REQUEST):
                members = [by_path[entry.path] for entry in run]
                if any(file.position in needed for file in members):
                    started.append(self._start(members, _ONE_BLOCK, urgent))
        return started

    def held(self, file: File, number: int) -> Bytes | None:
        """The block, if it can be had without waiting."""
        block = file.position, number
        if (fetch := self._fetches.get(block)) is not None and not fetch.answered.is_set():
            return None  # also if it has arrived, and waits for a slow disk
        if (data := self.in_memory(block)) is not None:
            return data
        if fetch is not None:
            return fetch.data.get(block)
        data = self.cache.get(file.key) if file.is_small else self.cache.get_block(file.key, number)
        if data is not None:
            self._read.add(block, data)
        return data

    async def wait(self, file: File, number: int) -> Bytes:
        """For a block that is not `held`."""
        block = file.position, number
        if (fetch := self._fetches.get(block)) is None:
            fetch = self._start([file], range(number, number + 1), urgent=True)
        elif not (fetch.is_urgent or fetch.is_sent or fetch.answered.is_set()):
            fetch.task.cancel()  # it is queued among the prefetches, and now has a reader waiting
            fetch.is_urgent = True
            fetch.task = self._loop.create_task(self._run(fetch))
        await fetch.answered.wait()
        if (error := fetch.errors.get(file.position)) is not None:
            raise error.with_traceback(None)
        self._unread.take(block)
        self._read.add(block, data := fetch.data[block])
        return data

    def keep_for_later(self, block: Block, data: Bytes) -> None:
        self._read.take(block)
        self._unread.add(block, data)

    async def settled(self, file: File) -> None:
        """Wait until what has arrived of a large file is in the cache."""
        arrived = (fetch for fetch in self.running if len(fetch.data) == len(fetch.blocks))
        if tasks := [fetch.task for fetch in arrived if fetch.files[0].position == file.position]:
            await asyncio.wait(tasks)

    def _start(self, files: list[File], numbers: range, urgent: bool) -> Fetch:
        fetch = Fetch(files, numbers, self._store, urgent)
        fetch.task = self._loop.create_task(self._run(fetch))
        self.running.add(fetch)
        for block in fetch.blocks:
            self._fetches[block] = fetch
        return fetch

    async def _run(self, fetch: Fetch) -> None:
        # With an exact length, storage can send the range's MD5, which is checked without TLS.
        length = None if fetch.files[0].is_packed else fetch.size
        job = Job([file.entry for file in fetch.files], fetch.numbers.start * BLOCK_SIZE, length)
        through = Pipeline(self._engine, fetch.open, fetch, pinned=True, checksum=self._checksum)
        try:
            outcomes = await through.fetch(job, urgent=fetch.is_urgent)
            for file, outcome in zip(fetch.files, outcomes, strict=True):
                if isinstance(outcome, Failed):
                    fetch.errors[file.position] = outcome.error
        except Exception as error:
            fetch.errors = {file.position: error for file in fetch.files}
        if fetch.errors:
            fetch.data = {at: data for at, data in fetch.data.items() if at[0] not in fetch.errors}
        if self._unwritten < _MOST_UNWRITTEN:
            fetch.answered.set()
        if fetch.data:
            await self._keep(fetch)
        fetch.answered.set()
        if fetch.errors:
            self._loop.call_later(_FAILURE_KEPT_SECONDS, self._remove, fetch)
        else:
            self._remove(fetch)
        self.running.remove(fetch)
        self._on_end(fetch)

    def _remove(self, fetch: Fetch) -> None:
        for block in fetch.blocks:
            del self._fetches[block]

    async def _keep(self, fetch: Fetch) -> None:
        """In the cache and, for the reader who is expected, in memory."""
        if not (fetch.is_fill or (self.cache_keeps_all and fetch.files[0].is_small)):
            for block in fetch.data:
                self._unread.add(block, fetch.data[block])
        self.fetched_bytes += fetch.size
        self._unwritten += fetch.size
        cache, rest = self.cache, []
        for count, file in enumerate(fetch.files, 1):
            data = fetch.data.get((file.position, fetch.numbers.start))
            # For a short write, a thread would cost more than it saves.
            if data and not (file.key.size <= BLOCK_SIZE and cache.put(file.key, data, wait=False)):
                rest.append(file)
            if count % 16 == 0:
                await asyncio.sleep(0)
        if cache.space.is_closed:
            fetch.is_kept = False
        elif rest:
            async with self._writing:
                fetch.is_kept = await asyncio.to_thread(self._write, fetch, rest)
        self._unwritten -= fetch.size

    def _write(self, fetch: Fetch, files: list[File]) -> bool:
        cache, data = self.cache, fetch.data
        if not files[0].is_small:
            return cache.put_blocks(files[0].key, fetch.numbers.start, list(data.values()))
        return False not in [cache.put(file.key, data[file.position, 0]) for file in files]

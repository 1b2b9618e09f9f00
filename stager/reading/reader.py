"""Reads the files of an index, and fetches ahead of whoever reads them."""

import asyncio
import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import attrgetter
from time import monotonic

from stager.cache.contents import Cache
from stager.cache.keys import BLOCK_SIZE
from stager.engine.engine import Engine
from stager.engine.scheduler import Scheduler
from stager.errors import StagerError
from stager.reading.ahead import ReadAhead, Wanted, blocks_of
from stager.reading.blocks import Blocks, Failures, Fetch, File
from stager.reading.checks import Checks
from stager.reading.index import Index
from stager.sources.first_failures import FolderCheck
from stager.sources.listing import PAGE, NameLookup
from stager.storage.base import Cause, RequestError, Store
from stager.storage.body import Bytes, Properties
from stager.storage.refusals import archived_error
from stager.threads import cancel_and_wait, iterate_in_thread
from stager.units import MIB

DEFAULT_MEMORY = 256 * MIB
RETRY_SECONDS = 5.0  # in an outage
_FILES_PER_TURN = 64  # that are looked at before readers get the loop


class Reader:
    """Files are named by their positions in the index. What cannot be read raises `OSError`."""

    def __init__(
        self,
        index: Index,
        engine: Engine,
        store: Store,
        cache: Cache,
        *,
        checksum: bool = True,
        memory: int = DEFAULT_MEMORY,
        guess: bool = True,
    ) -> None:
        self.index = index
        self.engine = engine
        self.store = store
        self.cache = cache
        self.failures = Failures(index)
        self.names = Names(index, engine, store, self.failures)
        self.blocks = Blocks(index, engine, store, cache, memory, checksum, self._ended)
        self.checks = Checks(self.blocks, self.failures, len(index))
        self.ahead = ReadAhead(index, memory // 4, guess, self._lacks_large)
        self.hits = self.misses = 0  # reads that did not have to wait, and those that did
        # Where processes divide the files among them, each fetches only its own unasked.
        self.is_mine: Callable[[int], bool] = lambda position: True
        self._longest_span = max(BLOCK_SIZE, memory // 8)
        self._loop = asyncio.get_running_loop()
        self._is_woken = self._is_closed = False
        self._confirming: set[asyncio.Task[None]] = set()
        self._lost: set[int] = set()  # files that have failed, and are not fetched ahead again
        self._fill_ended = asyncio.Event()
        self._fill_error: StagerError | None = None
        self._can_relay = True
        self.weigh(index.total_bytes() or 0)

    async def aclose(self) -> None:
        self._is_closed = True
        await cancel_and_wait(*self._confirming)
        await self.blocks.close()
        await self.checks.close()

    async def size(self, position: int) -> int:
        while (size := self.index.size(position)) is None:
            try:
                await self.names.confirm(position, urgent=True)
            except (RequestError, StagerError) as error:
                raise self.failures.as_os_error(position, error) from error
        return size

    async def read(self, position: int, offset: int = 0, length: int | None = None) -> bytes:
        """Up to `length` bytes, or all, from `offset`. Fewer only at the end of the file."""
        return b"".join(await self.read_pieces(position, offset, length))

    async def read_pieces(self, position: int, offset: int, length: int | None) -> list[Bytes]:
        """Like `read`, without the copy that joins them."""
        size = await self.size(position)
        if not offset:
            self.opened(position)
        end = size if length is None else min(size, offset + length)
        file, pieces = self.blocks.file(position), list[Bytes]()
        try:
            if not file.is_small:
                for start in range(offset, end, self._longest_span):
                    pieces += await self._span(file, start, min(end, start + self._longest_span))
            elif offset < end:
                data = await self._block(file, 0)
                if size > BLOCK_SIZE and end < size:  # the rest is still to be read
                    self.blocks.keep_for_later((position, 0), data)
                pieces.append(data if end - offset == size else memoryview(data)[offset:end])
        except (RequestError, StagerError) as error:
            raise self.failures.as_os_error(position, error) from error
        return pieces

    async def _span(self, file: File, start: int, end: int) -> list[Bytes]:
        corrupt, pieces = self.failures.corrupt, list[Bytes]()
        if file.position in corrupt:
            raise corrupt[file.position].with_traceback(None)
        self.blocks.request(file, needed := blocks_of(start, end), urgent=True)
        if ahead := self.ahead.within(file.position, start, end):
            self.blocks.request(file, ahead)
        self._wake()
        for number in needed:
            block, at = await self._block(file, number), number * BLOCK_SIZE
            await self.checks.serving(file, number, block)
            if file.position in corrupt:
                raise corrupt[file.position].with_traceback(None)
            pieces.append(memoryview(block)[max(0, start - at) : end - at])
        return pieces

    async def _block(self, file: File, number: int) -> Bytes:
        if (block := self.blocks.held(file, number)) is not None:
            self.hits += 1
            return block
        self.misses += 1
        if file.is_packed and not self.blocks.is_near((file.position, 0)):
            self._request_runs([file], urgent=True)
        return await self.blocks.wait(file, number)

    # Reading ahead

    def opened(self, position: int) -> None:
        """This file is being read, perhaps by another process, which shows what to fetch next."""
        if (size := self.index.size(position)) is not None:
            self.ahead.opened(position, size)
            self._wake()

    def set_order(self, positions: Iterable[int]) -> None:
        """Say in which order files will be read from now on. Fetching starts at once."""
        self.ahead.set_order(positions)
        self._wake()

    def prefetch(self, positions: Iterable[int]) -> None:
        """Fetch these files, or the start of large ones, when no reader is waiting."""
        self.ahead.add(positions)
        self._wake()

    def expect(self, positions: Iterable[int]) -> None:
        """These are about to be read together, so neighbours in a pack can share a request."""
        if self.index.has_packs:
            files = map(self.blocks.file, set(positions))
            self._request_runs([file for file in files if file.is_packed], urgent=True)

    def relay(self, positions: Sequence[int]) -> bool:
        """Prefetch for other processes too. False, for good, once the cache proves too small."""
        space = self.cache.space
        size = sum(space.cost(self.index.size(position) or 0) for position in positions)
        space.admits_all = self._can_relay = self._can_relay and size <= space.capacity // 8
        if self._can_relay:
            self.ahead.fits = False  # the neighbours are other processes' to fetch
            self.prefetch(positions)
        return self._can_relay

    def weigh(self, total_bytes: int) -> int:
        """Note whether the selection fits in the cache. Returns the least room that it takes."""
        needed = max(total_bytes, len(self.index) * self.cache.space.cost(1))
        self._set_fits(needed <= self.cache.space.capacity)
        return needed

    async def fill(self, positions: Sequence[int], *, on_demand: bool) -> None:
        """Bring these into the cache, with what the readers leave of the network.

        It passes over bad files, and stops early once the selection no longer `fits`.
        """
        self._lost.clear()
        self._fill_ended.clear()
        self._fill_error = None
        self.ahead.start_fill(positions, on_demand=on_demand)
        self._wake()
        await self._fill_ended.wait()
        under_way = set(self.blocks.running)  # a reader's request may be bringing one too
        while self._fill_error is None and (under_way := under_way & self.blocks.running):
            await asyncio.wait([fetch.task for fetch in under_way])
        if self._fill_error is not None:
            raise self._fill_error

    def _lacks_large(self, position: int) -> bool:
        is_wanted = self.is_mine(position) and position not in self._lost
        return is_wanted and not self.cache.has(self.blocks.file(position).key)

    def _wake(self) -> None:
        if not self._is_woken:
            self._is_woken = True
            self._loop.call_soon(self._fetch_ahead)

    def _fetch_ahead(self) -> None:
        """Fill the pacer's window and no more, so that a change of order takes effect at once."""
        if self._is_closed:
            return
        self._is_woken, pacer, running = False, self.engine.limiter.pacer, self.blocks.running
        # A quarter of the connections are kept for readers who wait.
        width = min(pacer.window, pacer.concurrency - pacer.concurrency // 4)
        if self.engine.policy.in_outage:
            width = 1
        seen = 0
        while len(running) + len(self._confirming) < width and (wanted := self.ahead.next()):
            for fetch in self._request(wanted):
                if wanted.is_fill:
                    fetch.is_fill = True
                    self.ahead.filling(fetch.size)
            if (seen := seen + max(1, len(wanted.positions))) >= _FILES_PER_TURN:
                return self._wake()
        if not self.ahead.is_filling:
            self._fill_ended.set()

    def _request(self, wanted: Wanted) -> list[Fetch]:
        started, packed = [], []
        for position in wanted.positions:
            if position in self._lost or not self.is_mine(position):
                continue
            if self.index.size(position) is None:
                if not wanted.is_fill and position not in self.names.lacking:
                    self._confirming.add(self._loop.create_task(self._confirm_and_fetch(position)))
            elif (file := self.blocks.file(position)).is_packed:
                packed.append(file)
            else:
                started += self.blocks.request(file, wanted.blocks)
        if packed and wanted.is_fill:
            started += self.blocks.request_runs(packed, set(wanted.positions))
        elif packed:
            started += self._request_runs(packed)
        return started

    def _request_runs(self, files: list[File], *, urgent: bool = False) -> list[Fetch]:
        """With the files near them that are queued, or may as well come along."""
        lacking = {file.position: file for file in files if self.blocks.lacks(file)}
        needed = lacking.keys() | self.ahead.take_queued(lacking)
        others = filter(self.is_mine, (needed | self.ahead.neighbours(lacking)) - lacking.keys())
        files = [*lacking.values(), *filter(attrgetter("is_packed"), map(self.blocks.file, others))]
        return self.blocks.request_runs(files, needed, urgent=urgent)

    async def _confirm_and_fetch(self, position: int) -> None:
        with contextlib.suppress(RequestError, StagerError):
            await self.names.confirm(position)
            self.ahead.add([position])
        self._confirming.discard(asyncio.current_task())
        self._wake()

    def _ended(self, fetch: Fetch) -> None:
        for file in fetch.files:
            if error := fetch.errors.get(file.position):
                self._lost.add(file.position)
                self.failures.note(file.position, error)
            elif self.failures.latest or self.failures.is_refused:
                self.failures.clear(file.position)
        if fetch.data and not fetch.files[0].is_small:
            self.checks.stored(fetch.files[0])
        if not fetch.is_kept:
            self._can_relay = False
            self._set_fits(False)
        if fetch.is_fill:
            arrived = bool(fetch.data)
            self.ahead.flight.ended(fetch.size, fetch.started, monotonic(), arrived=arrived)
            if isinstance(error, StagerError):
                self._fill_error = error
            if self._fill_error or not fetch.is_kept:
                self.ahead.stop_fill()
        self._wake()

    def _set_fits(self, fits: bool) -> None:
        self.ahead.fits = self.blocks.cache_keeps_all = fits


class Names:
    """Confirms the names that came from a list: whether each exists, and its size and version."""

    def __init__(self, index: Index, engine: Engine, store: Store, failures: Failures) -> None:
        self.lacking: dict[int, RequestError] = {}  # by position, until the name is found
        self.finds_folders = False  # among the missing names, at the cost of a listing each
        self._index = index
        self._engine = engine
        self._store = store
        self._failures = failures
        self._folders = FolderCheck(engine, store)

    async def confirm(self, position: int, *, urgent: bool = False) -> None:
        """Ask about one name, without fetching its bytes. Raises as the engine does."""
        name = self._index[position].blob_name
        try:
            found = await self._engine.call(self._store.properties, name, urgent=urgent)
        except (RequestError, StagerError) as error:
            if self._index.size(position) is not None:
                return  # a listing has shown it meanwhile
            if isinstance(error, RequestError):
                may_be_folder = self.finds_folders and error.cause is Cause.NOT_FOUND
                if may_be_folder and await self._folders.is_folder(name):
                    error.cause = Cause.FOLDER
                self.lacking[position] = error.with_traceback(None)
            self._failures.note(position, error)
            raise
        self._found(position, found)

    def _found(self, position: int, properties: Properties) -> None:
        self._index.learn(position, properties)
        if self.lacking.pop(position, None):
            self._failures.clear(position)
        if properties.archived:
            self._failures.note(position, archived_error())

    async def confirm_all(self) -> None:
        """Return once every name is found or `lacking`. It outlasts an outage."""
        index, engine = self._index, self._engine

        def is_open(position: int) -> bool:
            return index.size(position) is None and position not in self.lacking

        def open_among(positions: Sequence[int]) -> Iterator[list[int]]:
            for start in range(0, len(positions), PAGE):
                if batch := list(filter(is_open, positions[start : start + PAGE])):
                    yield batch

        async def ask(position: int) -> None:
            with contextlib.suppress(RequestError):  # it is then among the lacking
                if is_open(position):
                    await self.confirm(position)

        while True:
            with contextlib.suppress(StagerError):
                lookup = NameLookup(engine, self._store, lambda name, to: self._found(name[1], to))
                batches = open_among(index.positions)
                by_name = lookup.sift(
                    [(index.path(at), at, None) for at in some] for some in batches
                )
                async with contextlib.aclosing(by_name):
                    async for _ in by_name:  # those that are too far apart to be listed
                        pass
                # In the list's order, which is the likeliest order of reading.
                rest = iterate_in_thread(open_among(range(len(index))))
                return await Scheduler(engine, ask).run(rest)
            await asyncio.sleep(RETRY_SECONDS)

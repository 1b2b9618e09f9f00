"""Bringing a reader's files into the cache, with what its readers leave of the network.

It shares the reader's requests, so a file is fetched once, whoever asks first.
"""

import asyncio
import math
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from time import monotonic

from stager.cache.keys import BLOCK_SIZE
from stager.errors import DiskError, StagerError, UnavailableError
from stager.progress import log
from stager.reading.blocks import LARGEST_REQUEST, Fetch, File, Purpose
from stager.reading.reader import Reader
from stager.threads import in_thread
from stager.units import format_size

_RETRY_SECONDS = 5.0
_FEWEST_REQUESTS = 8
_QUEUE_SECONDS = 0.5
_REQUESTS_IN_FLIGHT = 32  # among which the bytes in flight are divided
_FILES_PER_TURN = 64  # before readers get the loop


class Flight:
    """Keeps about as many bytes in flight as arrive in half a second. It is handed the time.

    More would only queue on a slow link, in front of the readers' bytes.
    """

    def __init__(self) -> None:
        self.requests = 0
        self._bytes = 0
        self._arrivals: deque[tuple[float, int]] = deque()
        self._arrived = 0
        self._quickest = math.inf

    @property
    def has_room(self) -> bool:
        return self.requests < _FEWEST_REQUESTS or self._bytes < self._arrived

    @property
    def request_size(self) -> int:
        return min(LARGEST_REQUEST, max(BLOCK_SIZE, self._arrived // _REQUESTS_IN_FLIGHT))

    def started(self, size: int) -> None:
        self.requests += 1
        self._bytes += size

    def failed(self, size: int) -> None:
        self.requests -= 1
        self._bytes -= size

    def arrived(self, size: int, started: float, now: float) -> None:
        self.failed(size)
        self._quickest = min(self._quickest, now - started)
        self._arrivals.append((now, size))
        self._arrived += size
        while self._arrivals[0][0] < now - max(_QUEUE_SECONDS, 3 * self._quickest):
            self._arrived -= self._arrivals.popleft()[1]


class Fill:
    """Every name must have been confirmed."""

    def __init__(self, reader: Reader, total_bytes: int, *, on_demand: bool) -> None:
        """`on_demand`, it fetches only as much as the reader's `demand` allows."""
        self.files = 0  # that it has found in the cache, or asked for
        self._reader = reader
        self._blocks = reader.blocks
        self._space = reader.cache.space
        self._needed = reader.least_space(total_bytes)
        self._on_demand = on_demand
        self._flight = Flight()
        self._requested = 0
        self._lost: set[int] = set()  # positions of files for which a request has failed
        self._trouble: StagerError | None = None
        self._blocks.on_end.append(self._ended)

    def check_room(self) -> None:
        if self._needed > (capacity := self._space.capacity):
            raise self._no_room(f"can hold {format_size(capacity)}")

    def _no_room(self, problem: str) -> DiskError:
        self._space.has_default_limit = True
        return DiskError(
            f"The files take {format_size(self._needed)}, and the cache {problem}. "
            "Raise --cache-size, or choose a --cache-dir on a larger disk."
        )

    async def run(self, positions: Sequence[int]) -> None:
        """Fetch those that the cache lacks. It outlasts an outage, and passes over bad files."""
        self.check_room()
        await self._wait_for_turn()
        if self._needed > self._space.room:  # those that are there must not make way for the rest
            await in_thread(self._mark_present, positions)
        while True:
            self._trouble, self._lost = None, set()
            try:
                return await self._fetch_all(positions)
            except UnavailableError as error:
                log.warning("The fill waits for storage. %s", error)
            await asyncio.sleep(_RETRY_SECONDS)

    def _mark_present(self, positions: Sequence[int]) -> None:
        for position in positions:
            if self._reader.index.size(position):
                self._reader.cache.has(self._blocks.file(position).key)

    async def _fetch_all(self, positions: Sequence[int]) -> None:
        index = self._reader.index
        large: list[File] = []
        run: list[File] = []  # neighbours in a pack
        for count, position in enumerate(positions, 1):
            if count % _FILES_PER_TURN == 0:
                await asyncio.sleep(0)
            if not (index.size(position) and self._reader.is_mine(position)):
                continue
            file = self._blocks.file(position)
            if run and not self._belongs_to(run, file):
                await self._request(partial(self._blocks.request_files, run))
                run = []
            if not file.is_small:
                large.append(file)
                await self._fetch_blocks(file)
            elif file.is_packed:
                run.append(file)
            else:
                await self._request(partial(self._blocks.request_files, [file]))
            self.files = max(self.files, count)
        if run:
            await self._request(partial(self._blocks.request_files, run))
        under_way = set(self._blocks.running)  # a reader's request may be bringing one too
        await self._until(lambda: under_way.isdisjoint(self._blocks.running))
        for file in large:
            await self._reader.checks.finish(file)

    def _belongs_to(self, run: list[File], file: File) -> bool:
        first, entry = run[0].entry, file.entry
        distance = abs((entry.offset or 0) - (first.offset or 0))
        return entry.blob == first.blob and distance < self._flight.request_size

    async def _fetch_blocks(self, file: File) -> None:
        start = 0
        while start < file.key.blocks and not self._reader.cache.has(file.key):
            end = min(file.key.blocks, start + self._flight.request_size // BLOCK_SIZE)
            await self._request(partial(self._blocks.request_blocks, file, range(start, end)))
            if file.position in self._lost:
                return
            start = end
            await asyncio.sleep(0)

    async def _request(self, start: Callable[[Purpose], list[Fetch]]) -> None:
        await self._wait_for_turn()
        for fetch in start(Purpose.FILL):
            self._flight.started(fetch.size)
            self._requested += fetch.size

    async def _wait_for_turn(self) -> None:
        await self._until(self._may_request)

    def _may_request(self) -> bool:
        if self._on_demand and self._requested >= self._reader.demand.allowed:
            return False
        return self._flight.has_room and len(self._blocks.running) < self._blocks.width

    async def _until(self, is_time: Callable[[], bool]) -> None:
        while self._trouble is None and not is_time():
            self._reader.stirred.clear()
            await self._reader.stirred.wait()
        if self._trouble is not None:
            raise self._trouble

    def _ended(self, fetch: Fetch) -> None:
        if fetch.purpose is not Purpose.FILL:
            return
        if fetch.blocks:
            self._flight.arrived(fetch.size, fetch.started, monotonic())
        else:
            self._flight.failed(fetch.size)
            self._lost.update(fetch.errors)
        if not fetch.is_kept:
            self._trouble = self._no_room("is full of files that are in use")
        elif isinstance(error := fetch.errors.get(fetch.files[0].position), StagerError):
            self._trouble = self._trouble or error

"""Reads the files of an index, and fetches ahead of whoever reads them."""

import asyncio
import contextlib
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Sequence

from stager.cache.contents import Cache
from stager.cache.keys import BLOCK_SIZE, SMALL_FILE
from stager.engine.engine import Engine
from stager.errors import StagerError
from stager.reading.ahead import Demand, GivenOrder, Order, Run
from stager.reading.blocks import LARGEST_REQUEST, Blocks, Fetch, File, Purpose, blocks_of
from stager.reading.checks import Checks
from stager.reading.failures import Failures
from stager.reading.index import Index
from stager.reading.names import Names
from stager.storage.base import RequestError, Store
from stager.threads import cancel_and_wait
from stager.units import KIB, MIB

DEFAULT_MEMORY = 256 * MIB
_MOST_FILES_AHEAD = 1024
_REMEMBERED_FILES = 4096
_BUSY_FILES = 32
_RELAYED_SHARE = 8  # one process passes on at most this part of the cache at a time
_AROUND_A_MISS = 256 * KIB  # of a pack


Stretch = tuple[str, int]  # an aligned part of a pack, so that no two overlap


def _stretch(file: File, length: int = LARGEST_REQUEST) -> Stretch:
    return file.entry.blob_name, (file.entry.offset or 0) // length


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
        """Without `guess`, it fetches only the files that are read or named to it."""
        self.cache = cache
        self.index = index
        self.engine = engine
        self.failures = Failures(index)
        self.names = Names(index, engine, store, self.failures)
        self.blocks = Blocks(index, engine, store, cache, memory, checksum)
        self.blocks.on_end.append(self._ended)
        self.checks = Checks(self.blocks, self.failures, len(index))
        self.demand = Demand(len(index))
        self.stirred = asyncio.Event()  # when the demand has grown, or a request has ended
        self.hits = self.misses = 0  # reads that did not have to wait, and those that did
        # Where processes divide the files among them, each fetches only its own unasked.
        self.is_mine: Callable[[int], bool] = lambda position: True
        self._guess = guess
        self._store = store
        self._budget = memory // 4  # to run ahead within files, and as much again across them
        self._files: OrderedDict[int, tuple[File, Run]] = OrderedDict()  # read lately
        # Fewer than all, or a second epoch would find every file just read, and fetch none ahead.
        self._remembered = max(1, min(_REMEMBERED_FILES, len(index) // 2))
        self._opened: OrderedDict[int, None] = OrderedDict()
        self._streaming: deque[int] = deque(maxlen=_BUSY_FILES)
        self._last: tuple[File, Run] | None = None
        self._usual_read = SMALL_FILE  # how much of each file is being read
        self._usual_size = float(BLOCK_SIZE)
        in_place = range(len(index))
        self._orders = [Order(in_place, in_place), Order(index.positions, index.ranks)]
        self._wanted: deque[int] = deque()
        self._wanted_runs: dict[Stretch, list[File]] = {}  # packed files, the earliest first
        self._confirming: set[asyncio.Task[None]] = set()
        self._keeps_all: bool | None = None
        self._can_relay = True

    async def aclose(self) -> None:
        self._forget_wanted()
        await cancel_and_wait(*self._confirming)
        await self.blocks.close()
        await self.checks.close()

    def set_order(self, positions: Iterable[int]) -> None:
        """Say in which order files will be read from now on. Fetching starts at once."""
        order = GivenOrder(positions, len(self.index))
        self._orders[2:] = [order]
        self._forget_wanted()
        self._opened.clear()
        self.prefetch(order.begin(self._files_ahead()))

    def prefetch(self, positions: Iterable[int]) -> None:
        """Fetch these files, or the start of large ones, when no reader is waiting."""
        self._wanted.extend(positions)
        self._fetch_wanted()

    def relay(self, positions: Sequence[int]) -> bool:
        """Prefetch for other processes too. False, for good, once the cache proves too small."""
        space = self.cache.space
        size = sum(space.cost(self.index.size(position) or 0) for position in positions)
        if size > space.capacity // _RELAYED_SHARE:
            self._can_relay = False
        space.admits_all = self._can_relay
        if self._can_relay:
            self.prefetch(positions)
        return self._can_relay

    def expect(self, positions: Iterable[int]) -> None:
        """These are about to be read together, so neighbours in a pack can share a request."""
        files = (self._file(at)[0] for at in positions if self.index.size(at) is not None)
        self._request_packed(self._with_neighbours(file for file in files if file.is_packed))

    def least_space(self, total_bytes: int) -> int:
        """What files of this size in all take in the cache, at least."""
        return max(total_bytes, len(self.index) * self.cache.space.cost(1))

    def check(self, position: int) -> None:
        """Raise if the file has proved corrupt, so that parts read before cannot be trusted."""
        if position in self.checks.corrupt:
            raise self.failures.as_os_error(position, self.checks.corrupt[position])

    async def size(self, position: int) -> int:
        while (size := self.index.size(position)) is None:
            try:
                await self.names.confirm(position, urgent=True)
            except (RequestError, StagerError) as error:
                raise self.failures.as_os_error(position, error) from error
        return size

    def opened(self, position: int) -> None:
        """Another process is reading this file, which shows what to fetch next."""
        if (size := self.index.size(position)) is not None:
            self._usual_size += (min(size, self._usual_read) - self._usual_size) / 8
            self._note_opened(position, size)

    async def read(self, position: int, offset: int = 0, length: int | None = None) -> bytes:
        """Up to `length` bytes, or all, from `offset`. Fewer only at the end of the file."""
        self.check(position)
        size = await self.size(position)
        if self._guess and (offset == 0 or position not in self._files):
            self._note_opened(position, size)
        end = size if length is None else min(size, offset + length)
        if offset >= end:
            return b""
        file, run = self._file(position)
        try:
            if file.is_small:
                data = await self._block(file, 0)
                if size > BLOCK_SIZE and end < size:  # the rest is still to be read
                    self.blocks.memory.add((position, 0), data)
                return data[offset:end]
            pieces, step = [], max(BLOCK_SIZE, self._budget // 2)
            for start in range(offset, end, step):
                pieces += await self._read_span(file, run, start, min(end, start + step))
        except (RequestError, StagerError) as error:
            raise self.failures.as_os_error(position, error) from error
        return b"".join(pieces)

    def _file(self, position: int) -> tuple[File, Run]:
        if (found := self._files.get(position)) is None:
            found = self.blocks.file(position), Run(BLOCK_SIZE, LARGEST_REQUEST)
            self._files[position] = found
            if len(self._files) > _REMEMBERED_FILES:
                self._files.popitem(last=False)
        self._files.move_to_end(position)
        if self._last is not found:
            if self._last is not None and not self._last[0].is_small:
                self._usual_read = max(SMALL_FILE, min(self._last[1].length, self._budget // 2))
            self._usual_size += (min(found[0].key.size, self._usual_read) - self._usual_size) / 8
            self._last = found
        return found

    async def _block(self, file: File, number: int) -> bytes:
        if (block := self.blocks.held(file, number)) is not None:
            self.hits += 1
            return block
        self.misses += 1
        if file.is_packed and not self.blocks.is_near((file.position, 0)):
            self._request_packed(self._with_neighbours([file]))
        return await self.blocks.wait(file, number)

    def _request_packed(self, files: list[File]) -> None:
        """For a reader, with those beside them that were waiting to be fetched ahead."""
        beside = [other for file in files for other in self._wanted_runs.pop(_stretch(file), ())]
        self.blocks.request_files(files + beside, Purpose.READ)

    async def _read_span(self, file: File, run: Run, start: int, end: int) -> list[bytes]:
        needed = blocks_of(start, end)
        self.blocks.request_blocks(file, needed, Purpose.READ)
        self._streaming.append(file.position)
        ahead = run.advance(start, end, self._budget // len(set(self._streaming)))
        ahead_blocks = blocks_of(ahead.start, min(ahead.stop, file.key.size))
        self.blocks.request_blocks(file, ahead_blocks, Purpose.AHEAD)
        if start:
            self.demand.read_on(end - start)
        pieces = []
        for number in needed:
            block, at = await self._block(file, number), number * BLOCK_SIZE
            await self.checks.serving(file, number, block)
            self.check(file.position)
            pieces.append(block[max(0, start - at) : end - at])
        return pieces

    def _with_neighbours(self, files: Iterable[File]) -> list[File]:
        if not self._wants_neighbours() or self.cache.space.admits_all:
            return list(files)
        stretches = {_stretch(file, _AROUND_A_MISS): file for file in files}
        return [other for file in stretches.values() for other in self._around(file)]

    def _wants_neighbours(self) -> bool:
        """Not if the cache would lose them before they are read."""
        if self._keeps_all is None:
            needed = self.least_space(self.index.total_bytes() or 0)
            self._keeps_all = needed <= self.cache.space.capacity
        return bool(self._keeps_all)

    def _around(self, file: File) -> list[File]:
        positions, slot = self.index.stored_positions, self.index.slots[file.position]
        found, here = [file], _stretch(file, _AROUND_A_MISS)
        for onward in (range(slot - 1, -1, -1), range(slot + 1, len(positions))):
            for other in (self.blocks.file(positions[at]) for at in onward):
                if _stretch(other, _AROUND_A_MISS) != here or not other.is_packed:
                    break
                if other.position not in self._opened and self.is_mine(other.position):
                    found.append(other)
        return found

    def _note_opened(self, position: int, size: int) -> None:
        if position in self._opened:
            return
        self.demand.read(position, size if size <= SMALL_FILE else BLOCK_SIZE)
        self.stirred.set()
        self._opened[position] = None
        if len(self._opened) > self._remembered:
            self._opened.popitem(last=False)
        most = self._files_ahead()
        for order in reversed(self._orders):  # no guessing while a given order is followed
            if following := order.opened(position, most):
                self._wanted.extend(following)
                break
        self._fetch_wanted()

    def _files_ahead(self) -> int:
        return max(1, min(_MOST_FILES_AHEAD, int(self._budget / max(1, self._usual_size))))

    def _forget_wanted(self) -> None:
        self._wanted.clear()
        self._wanted_runs.clear()

    def _fetch_wanted(self) -> None:
        """Fill the pacer's window and no more, so that a change of order takes effect at once."""
        blocks = self.blocks
        while len(blocks.running) + len(self._confirming) < blocks.width:
            if self.engine.policy.in_outage:
                return self._forget_wanted()
            if self._wanted:
                self._fetch_ahead(self._wanted.popleft())
            elif runs := self._wanted_runs:
                files = self._with_neighbours(runs.pop(next(iter(runs))))
                blocks.request_files(files, Purpose.AHEAD)
            else:
                return

    def _fetch_ahead(self, position: int) -> None:
        blocks = self.blocks
        is_settled = position in self._opened or position in self.failures.by_position
        if is_settled or blocks.is_near((position, 0)) or not self.is_mine(position):
            return
        if self.index.size(position) is None:
            self._confirming.add(asyncio.create_task(self._confirm_and_fetch(position)))
            return
        if (file := blocks.file(position)).is_packed:
            self._wanted_runs.setdefault(_stretch(file), []).append(file)
            return  # it still counts as demand, since a fill takes fewer requests
        self.demand.foretold(position)
        if file.is_small:
            blocks.request_files([file], Purpose.AHEAD)
        else:
            start = blocks_of(0, min(file.key.size, self._usual_read))
            blocks.request_blocks(file, start, Purpose.AHEAD)

    async def _confirm_and_fetch(self, position: int) -> None:
        with contextlib.suppress(RequestError, StagerError):
            await self.names.confirm(position)
            self._wanted.appendleft(position)
        self._confirming.discard(asyncio.current_task())
        self._fetch_wanted()

    def _ended(self, fetch: Fetch) -> None:
        if not fetch.is_kept:
            self._keeps_all = self._can_relay = False
        for position, _, _ in fetch.files:
            error = self.checks.corrupt.get(position) or fetch.errors.get(position)
            self.failures.note(position, error)
        self._fetch_wanted()
        self.stirred.set()

"""Timed trials through the real engine, and the sample of files that they read."""

import asyncio
import contextlib
import hashlib
import random
import shutil
import tempfile
from collections.abc import AsyncIterator, Awaitable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import count, islice
from time import monotonic
from typing import NamedTuple

from stager.destination.folder import Folder
from stager.engine.engine import Engine
from stager.engine.reads import SMALLEST_RANGE, probe, range_size, read_of
from stager.engine.scheduler import Scheduler
from stager.engine.workers import WorkerPool
from stager.errors import DiskError, UnavailableError, UsageError
from stager.manifests.entry import Entry
from stager.sources.subset import Subset
from stager.staging.landing import FileRange, RangeWriter
from stager.staging.pools import open_pool, open_writing_pool
from stager.store.base import Cause, Get, Properties, RequestError
from stager.threads import busy_seconds, in_thread
from stager.throughput.results import Trial
from stager.units import MIB

_WARM_UP = 0.3  # of a trial, spent on opening connections and finding any limit
_MOST_OVERRUN = 15.0  # seconds that a trial may go on for its first replies
_MOST_SIZED = 5000
_MOST_UNSIZED = 200  # each costs a request before the trials


@dataclass(frozen=True)
class Sample:
    entries: list[Entry]  # all with a size
    files: int  # in the selection; a lower bound unless `counted`
    bytes: int  # likewise, and an estimate for a list
    counted: bool

    def seconds_at(self, trial: Trial) -> float:
        """For the whole selection: by bytes where files are large, else by their number."""
        if self.bytes > self.files * MIB and trial.mib_per_second:
            return self.bytes / MIB / trial.mib_per_second
        return self.files / trial.files_per_second


async def draw_sample(subset: Subset, seconds: float) -> Sample:
    """Reads the selection for about `seconds`, though never less than its first entries."""
    chance, end = random.Random(0), monotonic() + seconds / 2
    drawn: list[Entry] = []
    seen = known_bytes = 0
    entries = subset.entries()
    async with contextlib.aclosing(entries.batches()) as batches:
        async for batch in batches:
            for entry in batch:
                if entry.problem is None:
                    seen += 1
                    known_bytes += entry.size or 0
                    if len(drawn) < _MOST_SIZED:
                        drawn.append(entry)
                    elif (place := chance.randrange(seen)) < _MOST_SIZED:
                        drawn[place] = entry
            if drawn and monotonic() > end:
                break
    chance.shuffle(drawn)
    if any(entry.size is None for entry in drawn):
        drawn = await _with_sizes(subset, drawn[:_MOST_UNSIZED], seconds / 2)
        known_bytes = seen * sum(entry.size or 0 for entry in drawn) // max(1, len(drawn))
    if not drawn:
        raise UsageError(f"No selected file under {subset.store.url} can be read. Check the names.")
    files = max(seen, entries.expected() or 0)
    return Sample(drawn, files, known_bytes * files // seen, entries.complete)


async def _with_sizes(subset: Subset, entries: list[Entry], seconds: float) -> list[Entry]:
    sized: list[Entry] = []
    end = monotonic() + seconds

    async def ask(entry: Entry) -> None:
        if len(sized) < 8 or monotonic() < end:
            try:
                properties = await probe(subset.engine, subset.store, entry)
            except RequestError as error:
                if error.cause is Cause.FORBIDDEN:
                    raise error.ending(f"read {subset.store.url}") from None
            else:
                sized.append(entry._replace(size=properties.size))

    async def batches() -> AsyncIterator[list[Entry]]:
        yield entries

    await Scheduler(subset.engine, ask).run(batches())
    return sized


class Setting(NamedTuple):
    concurrency: int
    processes: int = 1
    disk: bool = False


class _Arrival(NamedTuple):
    at: float
    latency: float
    size: int
    files: float


@dataclass
class Bench:
    """What all trials share. `bytes_left` is drawn on before each request is made."""

    subset: Subset
    sample: Sample
    scratch: str
    checksum: bool
    bytes_left: int
    moved: int = 0
    requests: int = 0

    def __post_init__(self) -> None:
        self._numbers = count()
        self._speed = 64.0 * MIB  # a second, as last measured

    async def run(self, setting: Setting, seconds: float, most_bytes: int) -> Trial:
        engine = Engine(self.subset.engine.gate)
        engine.gate.pacer.fix_window(setting.concurrency)
        arrivals: list[_Arrival] = []
        async with contextlib.AsyncExitStack() as stack:
            folder = await stack.enter_async_context(self._folder()) if setting.disk else None
            pool = await self._open_pool(stack, setting.processes, folder)

            async def timed(file_range: FileRange) -> Properties | None:
                began = monotonic()
                properties: Properties | None = await self.subset.store.signed(
                    pool.call, file_range
                )
                now, size = monotonic(), file_range.read.length
                arrivals.append(
                    _Arrival(
                        now, now - began, size, size / file_range.size if file_range.size else 1
                    )
                )
                self.moved += size
                self.requests += 1
                return properties

            async def fetch(file_range: FileRange) -> None:
                self.bytes_left -= file_range.read.length
                try:
                    await engine.call(timed, file_range, size=file_range.read.length)
                except RequestError as error:
                    engine.last_error = error.detail
                    if error.cause is Cause.FORBIDDEN:
                        raise error.ending(f"read {self.subset.store.url}") from None

            pids = pool.pids
            started, busy = monotonic(), _busy_seconds(pids)
            scheduler = Scheduler(engine, fetch)
            # Ranges short enough for several rounds of them, in the time and in the bytes.
            in_time = max(SMALLEST_RANGE, int(self._speed * seconds / (4 * setting.concurrency)))
            file_ranges = self._file_ranges(most_bytes, min(in_time, max(1, most_bytes // 16)))
            work = asyncio.create_task(scheduler.run(_in_batches(file_ranges, scheduler)))
            try:
                await asyncio.wait([work], timeout=seconds)
                while not (
                    work.done() or arrivals or monotonic() > started + seconds + _MOST_OVERRUN
                ):
                    await asyncio.wait([work], timeout=0.05)
                ended = monotonic()
                cpu_share = (_busy_seconds(pids) - busy) / (ended - started) / (1 + len(pids))
            finally:
                work.cancel()
                with contextlib.suppress(asyncio.CancelledError):
                    await work
            flushing = monotonic()
            if folder is not None:  # or the page cache would pass for the disk
                with folder.writing():
                    await in_thread(folder.flush)
            flushing = monotonic() - flushing
        if not arrivals:
            raise UnavailableError(
                f"No request finished in {ended - started:.1f} s. "
                f"{engine.last_error or 'Allow more time with --seconds.'}"
            )
        # A long download is written out while it fetches, so the slower of the two sets the pace.
        stretch = max(1, flushing / (ended - started))
        trial = _summarize(setting, arrivals, started, stretch, engine, min(1, cpu_share / stretch))
        self._speed = trial.mib_per_second * MIB
        return trial

    def _file_ranges(self, most: int, longest: int) -> Iterator[FileRange]:
        """The sample again and again; of a large file, another range each time round."""
        entries, pacer = self.sample.entries, self.subset.engine.gate.pacer
        for number in self._numbers:
            lap, place = divmod(number, len(entries))
            entry, step = entries[place], min(range_size(pacer), longest)
            size = entry.size or 0
            offset = lap % max(1, -(-size // step)) * step
            length = min(step, size - offset)
            if (most := most - length) < 0:
                return
            read = read_of(entry, offset, length, None)
            yield FileRange(f"{number % 100}/{number}", "", read, True, size)

    @contextlib.asynccontextmanager
    async def _folder(self) -> AsyncIterator[Folder]:
        try:
            path = tempfile.mkdtemp(prefix=".stager-bench-", dir=self.scratch)
        except OSError as error:
            raise DiskError(f"Cannot write to {self.scratch}: {error.strerror}.") from None
        try:
            with contextlib.closing(Folder(path)) as folder:
                yield folder
        finally:
            await in_thread(partial(shutil.rmtree, path, ignore_errors=True))

    async def _open_pool(
        self, stack: contextlib.AsyncExitStack, processes: int, folder: Folder | None
    ) -> WorkerPool:
        store = self.subset.store
        if folder is None:
            discarding = partial(_Discarding, self.checksum)
            pool = open_pool(store, discarding(), discarding, processes)
        else:
            writer = stack.enter_context(contextlib.closing(RangeWriter(folder, self.checksum)))
            pool = open_writing_pool(store, writer, processes)
        stack.push_async_callback(pool.close)
        for _ in range(500):
            await pool.adjust(0, 0)
            if len(pool.pids) == processes - 1:
                break
            await asyncio.sleep(0.02)
        return pool


async def _in_batches(
    file_ranges: Iterator[FileRange], scheduler: Scheduler[FileRange]
) -> AsyncIterator[list[FileRange]]:
    while batch := list(islice(file_ranges, 500)):
        yield batch
        while scheduler.waiting > 2000:
            await asyncio.sleep(0.01)


class _HashingSink:
    """Costs what a download costs, but for the disk."""

    def __init__(self, checksum: bool) -> None:
        self._checksum = checksum

    def begin(self, properties: Properties) -> None:
        self._checksum = self._checksum and properties.md5 is not None

    def write(self, chunk: bytes) -> None:
        if self._checksum:
            hashlib.md5(chunk, usedforsecurity=False)


class _Discarding:
    def __init__(self, checksum: bool) -> None:
        self._checksum = checksum

    def land(self, get: Get, file_range: FileRange) -> Awaitable[Properties | None]:
        return get(file_range.read, _HashingSink(self._checksum))


def _busy_seconds(pids: list[int]) -> float:
    """How long this loop and the workers' have run, or waited for a core."""
    return busy_seconds() + sum(map(busy_seconds, pids))


def _summarize(
    setting: Setting,
    arrivals: list[_Arrival],
    started: float,
    stretch: float,
    engine: Engine,
    cpu_share: float,
) -> Trial:
    warm = started + _WARM_UP * (arrivals[-1].at - started)
    since = max((arrival.at for arrival in arrivals if arrival.at <= warm), default=started)
    steady = [arrival for arrival in arrivals if arrival.at > since]
    seconds = (arrivals[-1].at - since) * stretch
    latencies = sorted(arrival.latency for arrival in steady)
    p50, p90, p99 = (round(latencies[len(latencies) * n // 100] * 1000, 1) for n in (50, 90, 99))
    return Trial(
        **setting._asdict(),
        files_per_second=float(f"{sum(arrival.files for arrival in steady) / seconds:.4g}"),
        mib_per_second=round(sum(arrival.size for arrival in steady) / seconds / MIB, 2),
        requests_per_second=round(len(steady) / seconds, 1),
        p50_ms=p50,
        p90_ms=p90,
        p99_ms=p99,
        throttled_share=round(engine.throttled / engine.requests, 4),
        cpu_share=round(cpu_share, 2),
        requests=engine.requests,
        bytes=sum(arrival.size for arrival in arrivals),
    )

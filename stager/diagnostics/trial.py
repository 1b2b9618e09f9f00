"""Timed trials through the real engine, and the sample of files that they read."""

import asyncio
import contextlib
import random
import shutil
import tempfile
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import count
from time import monotonic
from typing import NamedTuple

from stager.destination.folder import Folder
from stager.engine.engine import Engine
from stager.engine.jobs import SMALLEST_RANGE, Job, range_size
from stager.engine.pipeline import PIECE, Failed, File, Outcome, Part, Pipeline
from stager.engine.reads import probe
from stager.engine.scheduler import Scheduler
from stager.engine.workers import Workers
from stager.errors import DiskError, UnavailableError, UsageError
from stager.formats import Result
from stager.linux import busy_seconds
from stager.options import Options
from stager.selection.entry import Entry
from stager.sources.subset import Subset
from stager.staging.landing import Holding, Landing, Rules
from stager.storage.base import Cause, RequestError, Store
from stager.storage.body import Body
from stager.storage.checksums import Check
from stager.threads import in_thread, task_group
from stager.units import MIB

_WARM_UP = 0.3  # of a trial, spent on opening connections and finding any limit
_MOST_OVERRUN = 15.0  # seconds that a trial may go on for its first replies
_MOST_SIZED = 5000
_MOST_UNSIZED = 200  # each costs a request before the trials


@dataclass(frozen=True, kw_only=True)
class Trial(Result):
    """One setting, measured after a warm-up. A large file counts by the share that was read."""

    concurrency: int
    processes: int
    disk: bool
    files_per_second: float
    mib_per_second: float
    requests_per_second: float
    p50_ms: float
    p90_ms: float
    p99_ms: float
    throttled_share: float
    cpu_share: float  # of the time, its event loops ran or waited for a core
    requests: int
    bytes: int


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
    """Reads the selection for about `seconds`, and spends as long again on unknown sizes."""
    chance, end = random.Random(0), monotonic() + seconds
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
        drawn = await _with_sizes(subset, drawn[:_MOST_UNSIZED], seconds)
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


class _Arrival(NamedTuple):
    at: float
    latency: float
    size: int
    files: float


class Bench:
    """Runs trials on a sample, within one budget of bytes."""

    def __init__(self, subset: Subset, entries: list[Entry], options: Options) -> None:
        self.subset = subset
        self.bytes_left: int = options.max_bytes - len(entries)  # a size may have cost a byte
        self.moved = self.requests = 0
        self._entries = entries
        self._options = options
        self._numbers = count()
        self._speed = 64.0 * MIB  # a second, as last measured

    async def run(
        self, concurrency: int, processes: int, disk: bool, seconds: float, most_bytes: int
    ) -> Trial:
        engine, store = Engine(limiter := self.subset.engine.limiter), self.subset.store
        limiter.limit(limiter.limits._replace(concurrency=concurrency, is_fixed=True))
        # Ranges short enough for several rounds of them, in the time and in the bytes.
        in_time = max(SMALLEST_RANGE, int(self._speed * seconds / (4 * concurrency)))
        jobs = self._jobs(most_bytes, min(in_time, max(1, most_bytes // 16)))
        arrivals: list[_Arrival] = []
        async with contextlib.AsyncExitStack() as stack:
            folder = await stack.enter_async_context(self._folder()) if disk else None
            open_worker = partial(
                _TimedWorker, folder.path if folder else None, self._options.checksum
            )
            own = stack.enter_context(contextlib.closing(open_worker(engine, store)))
            workers = Workers(engine, store, own, open_worker, processes)
            timed = self._time(workers, jobs, seconds, arrivals)
            started, ended, cpu_share = await workers.run(timed, lambda: 0)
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
        arrivals.sort()
        # A long download flushes while it fetches, so the slower of the two sets the pace.
        stretch = max(1, flushing / (ended - started))
        warm = started + _WARM_UP * (arrivals[-1].at - started)
        since = max((arrival.at for arrival in arrivals if arrival.at <= warm), default=started)
        steady = [arrival for arrival in arrivals if arrival.at > since]
        seconds = (arrivals[-1].at - since) * stretch
        latencies = sorted(arrival.latency for arrival in steady)
        p50, p90, p99 = (round(latencies[len(steady) * n // 100] * 1000, 1) for n in (50, 90, 99))
        self._speed = sum(arrival.size for arrival in steady) / seconds
        return Trial(
            concurrency=concurrency,
            processes=processes,
            disk=disk,
            files_per_second=float(f"{sum(arrival.files for arrival in steady) / seconds:.4g}"),
            mib_per_second=round(self._speed / MIB, 2),
            requests_per_second=round(len(steady) / seconds, 1),
            p50_ms=p50,
            p90_ms=p90,
            p99_ms=p99,
            throttled_share=round(engine.throttled / engine.requests, 4),
            cpu_share=round(min(1, cpu_share / stretch), 2),
            requests=engine.requests,
            bytes=sum(arrival.size for arrival in arrivals),
        )

    async def _time(
        self, workers: Workers, jobs: Iterator[Job], seconds: float, arrivals: list[_Arrival]
    ) -> tuple[float, float, float]:
        """Returns when it started and ended, and how busy the processes were."""

        async def collect() -> None:
            async for some in workers.do(jobs):
                arrivals.extend(some)
                self.moved += sum(arrival.size for arrival in some)
                self.requests += len(some)

        give_up_at = monotonic() + _MOST_OVERRUN
        while workers.is_starting and monotonic() < give_up_at:
            await asyncio.sleep(0.02)
        pids = [process.child.pid for process in workers.ready]
        started, busy = monotonic(), _busy_seconds(pids)
        async with task_group() as group:
            await asyncio.wait([work := group.create_task(collect())], timeout=seconds)
            while not (work.done() or arrivals or monotonic() > started + seconds + _MOST_OVERRUN):
                await asyncio.wait([work], timeout=0.05)
            ended = monotonic()
            work.cancel()
        return started, ended, (_busy_seconds(pids) - busy) / (ended - started) / (1 + len(pids))

    def _jobs(self, most: int, longest: int) -> Iterator[Job]:
        """The sample again and again; of a large file, another range each time round."""
        entries, pacer = self._entries, self.subset.engine.limiter.pacer
        for number in self._numbers:
            lap, place = divmod(number, len(entries))
            entry, step = entries[place], min(range_size(pacer), longest)
            size = entry.size or 0
            offset = lap % max(1, -(-size // step)) * step
            length = min(step, size - offset)
            if (most := most - length) < 0:
                return
            self.bytes_left -= length
            copy = entry._replace(path=f"{number % 100}/{number}", blob=entry.blob_name)
            yield Job([copy]) if length == size else Job([copy], offset, length)

    @contextlib.asynccontextmanager
    async def _folder(self) -> AsyncIterator[Folder]:
        try:
            path = tempfile.mkdtemp(prefix=".stager-bench-", dir=self._options.dest)
        except OSError as error:
            raise DiskError(f"Cannot write to {self._options.dest}: {error.strerror}.") from None
        try:
            with contextlib.closing(Folder(path)) as folder:
                yield folder
        finally:
            await in_thread(partial(shutil.rmtree, path, ignore_errors=True))


class _TimedWorker:
    """A download's pipeline, and its sink. Without a folder, the bytes are checked and dropped."""

    def __init__(self, folder: str | None, checksum: bool, engine: Engine, store: Store) -> None:
        self._engine = engine
        self._url = store.url
        self._checksum = checksum
        self._landing = Landing(Folder(folder), Rules(_origin, checksum)) if folder else None
        self._held = Holding(self, self._landing.disk) if self._landing else None
        sink = self._held or self
        self._pipeline = Pipeline(engine, store.open, sink, pinned=False, checksum=checksum)

    def close(self) -> None:
        if self._landing:
            self._landing.close()
            self._landing.folder.close()

    async def handle(self, job: Job) -> _Arrival | None:
        (outcome,) = await self._pipeline.fetch(job)
        if isinstance(outcome, Failed):
            self._engine.last_error = outcome.error.detail
            if outcome.error.cause is Cause.FORBIDDEN:
                raise outcome.error.ending(f"read {self._url}")
            return None
        now, size = monotonic(), outcome.found.size
        latency = self._engine.limiter.watchdog.latencies[-1]
        return _Arrival(now, latency, outcome.length, outcome.length / size if size else 1)

    async def summarize(self, results: list[_Arrival | None]) -> list[_Arrival]:
        began = monotonic()
        if self._held:
            await self._held.release()
        took = monotonic() - began  # files that were held have only now reached the disk
        return [a._replace(at=a.at + took, latency=a.latency + took) for a in results if a]

    async def put(self, files: list[File]) -> list[Outcome]:
        return await self._landing.put(files) if self._landing else [part for part, _ in files]

    async def stream(self, part: Part, body: Body, check: Check) -> None:
        if not part.is_whole:  # it gets a file of its own, and is hashed as in a download
            part = part._replace(start=0, opening=True)
            check = Check(part.found.md5 if self._checksum and not part.entry.offset else None)
        if self._landing:
            return await self._landing.stream(part, body, check)
        for start in range(0, part.length, PIECE):
            check.update(await body.read(min(PIECE, part.length - start)))


def _origin(entry: Entry) -> str:
    return ""


def _busy_seconds(pids: list[int]) -> float:
    """How long this loop and the workers' have run, or waited for a core."""
    return busy_seconds() + sum(map(busy_seconds, pids))

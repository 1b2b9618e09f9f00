"""Dealing jobs to workers, in batches. The parent is worker 0, so a small run starts no process.

The parent does nothing for each request. It remembers which jobs a worker has not yet reported,
and deals those again if the worker dies.
"""

import asyncio
import os
from collections import deque
from collections.abc import AsyncGenerator, Callable, Coroutine, Iterable, Sequence
from functools import partial
from itertools import count, islice
from typing import Any, NamedTuple, TypeVar

from stager.engine.engine import Engine
from stager.engine.jobs import Job
from stager.engine.processes import CpuMeter, OpenHandler, Process
from stager.engine.scheduler import Done, Handler, Lanes
from stager.linux import usable_cores
from stager.storage.base import Store
from stager.threads import cancel_and_wait

T = TypeVar("T")

_BUSY = 0.85
_WORTH_WORKERS_SECONDS = 1.0  # of work left: a worker takes about 0.2 s to start
_LEAST_SHARE_SECONDS = 0.3  # of work for each process
_FIRST_PROCESSES = 8  # at once; later they double, since each step takes half a second
_MOST_DEATHS = 8
_TICK_SECONDS = 0.1
_FROZEN_TICKS = 150  # without a word from a worker; counted, so that a blocked parent blames nobody
_REPORT_SECONDS = 0.004  # of the parent's own lanes, so that held files stay in the CPU's cache


def workers_wanted(wanted: int, most: int, cpu_shares: Sequence[float], seconds_left: float) -> int:
    """How many processes to have next, beside the parent. `cpu_shares` are of all ready ones."""
    all_started = len(cpu_shares) > wanted
    busy = sum(cpu_shares) > _BUSY * len(cpu_shares)
    if all_started and busy and seconds_left > _WORTH_WORKERS_SECONDS:
        worthwhile = (wanted + 1) * seconds_left / _LEAST_SHARE_SECONDS
        return min(most, int(min(worthwhile, max(_FIRST_PROCESSES, 2 * (wanted + 1)))) - 1)
    return wanted


class IdleCores:
    """How many of the cores that this process may use have nothing to do."""

    def __init__(self, statistics: str = "/proc/stat") -> None:
        self._statistics = statistics
        self._names = {f"cpu{core}" for core in os.sched_getaffinity(0)}
        self._idle, self._total = self._ticks()

    def lately(self) -> int:
        """Since the last call. All of them where the kernel does not tell, as in a sandbox."""
        idle_then, total_then = self._idle, self._total
        self._idle, self._total = self._ticks()
        if self._total <= total_then:
            return len(self._names)
        share = (self._idle - idle_then) / (self._total - total_then)
        return int(share * len(self._names) + 0.25)

    def _ticks(self) -> tuple[int, int]:
        try:
            with open(self._statistics) as file:
                rows = [line.split() for line in file if line.partition(" ")[0] in self._names]
            cores = [list(map(int, row[1:9])) for row in rows]
        except (OSError, ValueError):
            return 0, 0
        return sum(sum(ticks[3:5]) for ticks in cores), sum(map(sum, cores))  # idle and iowait


class _Call:
    """The jobs of one call of `Workers.do`."""

    def __init__(self) -> None:
        self.open = 1  # batches that are out, and one more while jobs wait to be dealt
        self.summaries: deque[Any] = deque()
        self.changed = asyncio.Event()

    def close_one(self) -> None:
        self.open -= 1
        self.changed.set()


class _Batch(NamedTuple):
    call: _Call
    jobs: list[Job]
    done: list[int]


class _Worker:
    """What the parent knows of a worker."""

    lanes: Lanes | Process

    def __init__(self, *, is_held: bool = False) -> None:
        self.is_held = is_held  # it gets no jobs yet
        self.batches: dict[int, _Batch] = {}
        self.jobs = 0  # that it has not reported
        self.done_lately = self.done_before = 0  # in this tick, and in the one before

    @property
    def room(self) -> int:
        """It holds enough to keep its lanes busy while the parent looks elsewhere."""
        return 0 if self.is_held else 2 * self.lanes.width + self.done_before - self.jobs


class Workers:
    """Inside `run`, any number of tasks may `do` jobs."""

    def __init__(
        self,
        engine: Engine,
        store: Store,
        handler: Handler,
        open_handler: OpenHandler,
        processes: int | None,
        fds: Sequence[int] = (),
    ) -> None:
        """`processes` counts this one; None adds more while that helps. They inherit `fds`."""
        self.processes = 1  # the most that have worked at once
        self.lost_jobs = False  # a process has ended in the middle of some
        self._engine = engine
        self._store = store
        self._open_handler = open_handler
        self._fds = fds
        most = (processes or usable_cores()) if store.in_worker else 1
        self._most = min(most, engine.limiter.limits.concurrency or most) - 1
        self._wanted = self._most if processes else 0
        self._idle_cores: IdleCores | None = None  # while more workers would help
        self._cpu = CpuMeter()
        self._own = _Worker()
        self._own.lanes = self._lanes = Lanes(
            engine, handler, partial(self._on_report, self._own), _REPORT_SECONDS
        )
        self._workers = [self._own]
        self._started: list[Process] = []
        self._waiting: deque[tuple[_Call, Iterable[Job]]] = deque()
        self._numbers = count()
        self._dealt = asyncio.Event()
        self._failure: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    @property
    def ready(self) -> list[Process]:
        return [process for process in self._started if process.width]

    @property
    def is_starting(self) -> bool:
        return len(self.ready) < self._wanted

    @property
    def is_busy(self) -> bool:
        return any(worker.jobs for worker in self._workers)

    @property
    def arriving(self) -> int:
        """The bytes of all unfinished replies."""
        return self._engine.limiter.watchdog.arriving + sum(
            p.status.arriving for p in self._started
        )

    async def run(self, work: Coroutine[Any, Any, T], seconds_left: Callable[[], float]) -> T:
        """Await `work`, unless a worker fails. Afterwards no worker writes any more."""
        working = asyncio.create_task(work)
        endless = map(asyncio.create_task, (self._lanes.run(), self._supervise(seconds_left)))
        tasks: list[asyncio.Future[Any]] = [working, *endless, self._failure]
        try:
            ended, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for task in ended:
                task.result()
            return working.result()
        finally:
            for worker in self._workers[1:]:
                self._take_back(worker)
            self._waiting.clear()
            for process in self._started:
                process.child.kill()
            try:
                await cancel_and_wait(*tasks)
            finally:
                await asyncio.gather(*(process.wait() for process in self._started))

    async def do(self, jobs: Iterable[Job], *, first: bool = False) -> AsyncGenerator[Any, None]:
        """Yields summaries until all the jobs have ended. They are drawn only as they are dealt."""
        call = _Call()
        (self._waiting.appendleft if first else self._waiting.append)((call, iter(jobs)))
        self._deal()
        while call.open or call.summaries:
            if call.summaries:
                yield call.summaries.popleft()
            else:
                call.changed.clear()
                await call.changed.wait()

    async def wait_for_room(self) -> None:
        """Until the last jobs that were given are being dealt."""
        while len(self._waiting) > 1:
            self._dealt.clear()
            await self._dealt.wait()

    def _deal(self) -> None:
        """In rounds of growing size, so that a few jobs are spread out and many cost little."""
        while self._waiting and (workers := [w for w in self._workers if w.room > 0]):
            call, jobs = self._waiting[0]
            shares: dict[_Worker, list[Job]] = {worker: [] for worker in workers}
            workers.sort(key=lambda worker: worker.jobs)
            size, has_more = 1, True
            while workers and has_more:
                for worker in workers:
                    wanted = min(size, worker.room)
                    some = list(islice(jobs, wanted))
                    shares[worker] += some
                    worker.jobs += len(some)
                    has_more = len(some) == wanted
                workers, size = [worker for worker in workers if worker.room > 0], 2 * size
            for worker, share in shares.items():
                if share:
                    call.open += 1
                    worker.batches[number := next(self._numbers)] = _Batch(call, share, [])
                    worker.lanes.take((number, share))
            if not has_more:
                self._waiting.popleft()
                call.close_one()
                self._dealt.set()

    def _on_report(self, worker: _Worker, news: list[Done] | Exception) -> None:
        if worker not in self._workers:
            return
        try:
            if isinstance(news, Exception):
                raise news
            for number, places, summary in news:
                call, jobs, done = worker.batches[number]
                done += places
                worker.jobs -= len(places)
                worker.done_lately += len(places)
                call.summaries.append(summary)
                call.changed.set()
                if len(done) == len(jobs):
                    del worker.batches[number]
                    call.close_one()
            if isinstance(worker.lanes, Process) and worker.lanes.is_dead:
                self._take_back(worker)
            self._deal()
        except Exception as error:  # the caller is a callback, from which nobody would hear
            if not self._failure.done():
                self._failure.set_exception(error)

    def _take_back(self, worker: _Worker) -> None:
        self._workers.remove(worker)
        self._engine.limiter.count_processes(-1)
        for call, jobs, done in worker.batches.values():
            self.lost_jobs = True
            lost = sorted(set(range(len(jobs))).difference(done))
            self._waiting.appendleft((call, map(jobs.__getitem__, lost)))

    async def _supervise(self, seconds_left: Callable[[], float]) -> None:
        while True:
            await self._start_wanted()
            await asyncio.sleep(_TICK_SECONDS)
            for worker in self._workers:
                worker.done_before, worker.done_lately = worker.done_lately, 0
            for process in self.ready:
                process.inform()
                process.silent_ticks += 1
                if process.silent_ticks > _FROZEN_TICKS:  # it cannot notice its own stalls
                    process.child.kill()
            self._release_held()
            self._reconsider(seconds_left())
            self._deal()

    def _reconsider(self, seconds_left: float) -> None:
        shares = [self._cpu.share_lately(), *(p.status.cpu_share for p in self.ready)]
        limits, most = self._engine.limiter.limits, self._most
        if self._engine.is_throttled or limits.max_requests or limits.max_bandwidth:
            most = min(most, 2 * self._wanted + 1)  # the limit may be just ahead
        wanted = workers_wanted(self._wanted, most, shares, seconds_left)
        if wanted <= self._wanted:
            self._idle_cores = None
        elif self._idle_cores is None:
            self._idle_cores = IdleCores()
        else:
            self._wanted = min(wanted, self._wanted + self._idle_cores.lately())

    async def _start_wanted(self) -> None:
        alive, new = len(self._workers) - 1, []
        if len(self._started) - alive >= _MOST_DEATHS:
            return
        for _ in range(self._wanted - alive):
            worker = _Worker(is_held=self._engine.limiter.limits.concurrency is not None)
            process = worker.lanes = Process(
                self._engine, self._store, partial(self._on_report, worker)
            )
            try:
                process.spawn(self._fds)
            except OSError:  # out of processes or files: go on with those there are
                self._most = self._wanted = len(self._workers) - 1
                break
            new.append(process)
            self._started.append(process)
            self._workers.append(worker)
            self._engine.limiter.count_processes(1)
        self.processes = max(self.processes, len(self._workers))
        for process in new:
            await process.begin(self._open_handler)

    def _release_held(self) -> None:
        """Once the others have come down to their shares of the user's `--concurrency`."""
        working = sum(not worker.is_held for worker in self._workers)
        share = self._engine.limiter.share.concurrency
        if (
            share
            and working < len(self._workers)
            and self._engine.load().in_flight <= share * working
        ):
            for worker in self._workers:
                worker.is_held = False

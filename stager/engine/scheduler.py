"""Running one flat, bounded stream of jobs, as wide as the pacer allows."""

import asyncio
from collections import defaultdict, deque
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from stager.engine.engine import Engine
from stager.threads import cancel_and_wait

T = TypeVar("T")

_READ_AHEAD = 50_000
_MAX_SLEEPING = 4_000  # so that the retries of a hot range do not hold up the rest
_TICK_SECONDS = 0.1
_PROBE_TICKS = 5


class Scheduler(Generic[T]):
    """Awaits `handle(item)` for every item. A handler makes its requests one after another."""

    def __init__(
        self,
        engine: Engine,
        handle: Callable[[T], Awaitable[Any]],
        on_result: Callable[[T, Any], None] = lambda *_: None,
    ) -> None:
        self._engine = engine
        self._handle = handle
        self._on_result = on_result
        self._items: deque[T] = deque()
        self._runners: set[asyncio.Task[None]] = set()
        self._running = 0
        self._outage_ticks = self._outage_width = 0
        self._fed = False
        self._wanted = asyncio.Event()
        self._finished: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    async def run(self, batches: AsyncIterator[list[T]]) -> None:
        """Return when all is handled. The first exception stops everything, and is raised."""
        feeder = asyncio.create_task(self._feed(batches))
        feeder.add_done_callback(self._ended)
        try:
            while not self._finished.done():
                await asyncio.wait([self._finished], timeout=_TICK_SECONDS)
                self._probe()
                self._widen()
                if len(self._items) < _READ_AHEAD // 2:
                    self._wanted.set()
            self._finished.result()
        finally:
            self._finished.cancel()
            await cancel_and_wait(feeder, *self._runners)

    async def _feed(self, batches: AsyncIterator[list[T]]) -> None:
        async for batch in batches:
            self._items.extend(batch)
            self._widen()
            if len(self._items) >= _READ_AHEAD:
                self._wanted.clear()
                await self._wanted.wait()
        self._fed = True

    def _width(self) -> int:
        # A sleeping request holds no slot, so another job takes its place; but not in an outage,
        # when each new job would only join the sleepers.
        engine = self._engine
        if engine.policy.in_outage:
            return max(engine.limiter.pacer.window, self._outage_width)
        return engine.limiter.pacer.window + min(engine.sleeping, _MAX_SLEEPING)

    def _probe(self) -> None:
        """Let a new job into an outage now and then: it may be only a run of bad blobs."""
        if not self._engine.policy.in_outage:
            self._outage_ticks = self._outage_width = 0
            return
        self._outage_ticks += 1
        if self._outage_ticks % _PROBE_TICKS == 0:
            self._outage_width = self._running + 1

    def _widen(self) -> None:
        if self._finished.done():
            return
        room = self._width() - self._running
        for _ in range(min(room, len(self._items))):
            self._running += 1
            runner = asyncio.create_task(self._run_jobs())
            self._runners.add(runner)
            runner.add_done_callback(self._ended)

    async def _run_jobs(self) -> None:
        items, pacer = self._items, self._engine.limiter.pacer
        try:
            while items and (self._running <= pacer.window or self._running <= self._width()):
                item = items.popleft()
                self._on_result(item, await self._handle(item))
                if self._running < pacer.window:
                    self._widen()
        finally:
            self._running -= 1

    def _ended(self, task: asyncio.Task[None]) -> None:
        self._runners.discard(task)
        error = None if task.cancelled() else task.exception()
        if self._finished.done():
            return
        if task.cancelled():  # not by us, and its item must not pass for handled
            error = RuntimeError("A job was cancelled from outside its scheduler.")
        if error is not None:
            self._finished.set_exception(error)
        elif self._fed and not self._runners and not self._items:
            self._finished.set_result(None)


Batch = tuple[int, list[Any]]  # its number, and its jobs


class Handler(Protocol):
    """Does a worker's jobs."""

    def handle(self, job: Any) -> Awaitable[Any]: ...

    async def summarize(self, results: list[Any]) -> Any:
        """Finish some jobs and add up their results, so that the parent has no work for each."""


class Done(NamedTuple):
    batch: int
    places: list[int]  # of jobs in the batch
    summary: Any


class Lanes:
    """Runs jobs as wide as this process's pacer allows."""

    def __init__(
        self, engine: Engine, handler: Handler, report: Callable[[list[Done]], None], delay: float
    ) -> None:
        """Results wait for `delay` seconds, so that many are reported together."""
        self._engine = engine
        self._handler = handler
        self._report = report
        self._delay = delay
        self._batches: asyncio.Queue[Batch] = asyncio.Queue()
        self._results: list[tuple[int, int, Any]] = []
        self._unfinished = 0
        self._due = asyncio.Event()
        self._loop = asyncio.get_running_loop()

    @property
    def width(self) -> int:
        """How many jobs it can have under way."""
        return self._engine.limiter.pacer.window + self._engine.sleeping

    def take(self, batch: Batch) -> None:
        self._unfinished += len(batch[1])
        self._batches.put_nowait(batch)

    async def run(self) -> None:
        """It ends only by failing."""
        # A coroutine around each job would cost more: Python resumes them one inside the other.
        lanes = Scheduler(self._engine, lambda item: self._handler.handle(item[2]), self._finished)
        scheduler = asyncio.create_task(lanes.run(self._jobs()))
        scheduler.add_done_callback(lambda _: self._due.set())
        try:
            while not scheduler.done():
                await self._due.wait()
                self._due.clear()
                await self._send_results()
        finally:
            try:
                await cancel_and_wait(scheduler)
            finally:
                await self._send_results()  # of a run that is cut short too
        scheduler.result()

    async def _jobs(self) -> AsyncIterator[list[tuple[int, int, Any]]]:
        while True:
            number, jobs = await self._batches.get()
            yield [(number, place, job) for place, job in enumerate(jobs)]

    def _finished(self, item: tuple[int, int, Any], result: Any) -> None:
        self._results.append((item[0], item[1], result))
        self._unfinished -= 1
        if self._unfinished < self._engine.limiter.pacer.window:  # lanes are about to stand idle
            self._due.set()
        elif len(self._results) == 1:
            self._loop.call_later(self._delay, self._due.set)

    async def _send_results(self) -> None:
        by_batch: dict[int, dict[int, Any]] = defaultdict(dict)
        for number, place, result in self._results:
            by_batch[number][place] = result
        self._results = []
        news = []
        for number, done in by_batch.items():
            news.append(Done(number, list(done), await self._handler.summarize([*done.values()])))
        self._report(news)

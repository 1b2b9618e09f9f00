"""What every worker does, in the parent or in a process of its own: jobs in, reports out."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from typing import Any, NamedTuple, Protocol

from stager.engine.engine import Engine
from stager.engine.scheduler import Scheduler
from stager.threads import cancel_and_wait

Batch = tuple[int, list[Any]]  # its number, and its jobs


class Handler(Protocol):
    """Does a worker's jobs."""

    async def handle(self, job: Any) -> Any: ...

    def summarize(self, results: list[Any]) -> Any:
        """Add up some results here, so that the parent has no work for each."""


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
        return self._engine.gate.pacer.window + self._engine.sleeping

    def take(self, batch: Batch) -> None:
        self._unfinished += len(batch[1])
        self._batches.put_nowait(batch)

    async def run(self) -> None:
        """It ends only by failing."""
        scheduler = asyncio.create_task(Scheduler(self._engine, self._do).run(self._jobs()))
        scheduler.add_done_callback(lambda _: self._due.set())
        try:
            while not scheduler.done():
                await self._due.wait()
                self._due.clear()
                self._send_results()
        finally:
            try:
                await cancel_and_wait(scheduler)
            finally:
                self._send_results()  # of a run that is cut short too
        scheduler.result()

    async def _jobs(self) -> AsyncIterator[list[tuple[int, int, Any]]]:
        while True:
            number, jobs = await self._batches.get()
            yield [(number, place, job) for place, job in enumerate(jobs)]

    async def _do(self, item: tuple[int, int, Any]) -> None:
        result = await self._handler.handle(item[2])
        self._results.append((item[0], item[1], result))
        self._unfinished -= 1
        if self._unfinished < self._engine.gate.pacer.window:  # lanes are about to stand idle
            self._due.set()
        elif len(self._results) == 1:
            self._loop.call_later(self._delay, self._due.set)

    def _send_results(self) -> None:
        by_batch: dict[int, dict[int, Any]] = defaultdict(dict)
        for number, place, result in self._results:
            by_batch[number][place] = result
        self._results = []
        summarize = self._handler.summarize
        self._report(
            [Done(n, list(done), summarize(list(done.values()))) for n, done in by_batch.items()]
        )

"""Memory as the sink of several processes: each range arrives in a slot that they all share."""

import mmap
from collections.abc import Callable

from stager.engine.engine import Engine
from stager.engine.jobs import RANGE_SIZE, Job
from stager.engine.pipeline import Failed, File, Outcome, Part, Pipeline
from stager.storage.base import RequestError, Store
from stager.storage.body import Body
from stager.storage.checksums import Check


class SlotWorker:
    """It takes only ranges. The `row` of a job's entry is the number of its slot."""

    def __init__(
        self,
        fd: int,
        engine: Engine,
        store: Store,
        places: Callable[[int], list[memoryview]] | None = None,
    ) -> None:
        """`fd` holds the slots. In the parent, `places` may say where a slot's bytes belong."""
        self._slots = memoryview(mmap.mmap(fd, 0))
        self._places = places
        self._pipeline = Pipeline(engine, store.open, self, pinned=True)

    def slot(self, number: int) -> memoryview:
        return self._slots[number * RANGE_SIZE :][:RANGE_SIZE]

    async def handle(self, job: Job) -> bool | RequestError:
        """Says whether the bytes lie in their slot, and not yet where they belong."""
        (outcome,) = await self._pipeline.fetch(job)
        return outcome.error if isinstance(outcome, Failed) else self._places is None

    def summarize(self, results: list[bool | RequestError]) -> list[bool | RequestError]:
        return results

    async def put(self, files: list[File]) -> list[Outcome]:
        raise TypeError("A slot takes a range, and not a file.")

    async def stream(self, part: Part, body: Body, check: Check) -> None:
        number = part.entry.row or 0
        for place in self._places(number) if self._places else [self.slot(number)[: part.length]]:
            await body.readinto(place)

"""The parent's part in a download: making jobs of its files, and putting large files together."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from itertools import takewhile

from stager.engine.jobs import Job, join_neighbours, joins_runs, ranges
from stager.engine.pacer import Pacer
from stager.engine.pipeline import MAX_STARTS, Part
from stager.engine.workers import Workers
from stager.selection.entry import Entry
from stager.staging.assembly import Assembly, Partial, discard_partial
from stager.staging.landing import partial_name
from stager.staging.plan import Plan, Task
from stager.staging.report import Tally
from stager.staging.worker import FolderWorker
from stager.storage.base import Cause, RequestError
from stager.threads import task_group

_LARGEST_GROUP = 20_000  # files of one pack that are planned together
_SPOILT = (Cause.CHANGED, Cause.NOT_FOUND, Cause.CHECKSUM)  # the ranges so far are of no more use


class Fetcher:
    """Each task ends up counted in `tally`, or given to `failed`."""

    def __init__(
        self,
        workers: Workers,
        pacer: Pacer,
        own: FolderWorker,
        plan: Plan,
        tally: Tally,
        failed: Callable[[Entry, RequestError], Awaitable[None]],
    ) -> None:
        self.landing = own.landing
        self.pipeline = own.pipeline
        self.plan = plan
        self.tally = tally
        self._workers = workers
        self._pacer = pacer
        self._failed = failed

    async def fetch_all(self, batches: AsyncIterator[list[Task]]) -> None:
        """The end of a batch may be the start of a pack, so that waits for the next batch."""
        held: list[Task] = []
        async with task_group() as group:
            async for batch in batches:
                tasks, held = held + batch, []
                if tasks and joins_runs(last := tasks[-1][0]):
                    held = list(takewhile(lambda task: task[0].blob == last.blob, reversed(tasks)))
                    held = held[::-1] if len(held) < _LARGEST_GROUP else []
                group.create_task(self.fetch(tasks[: len(tasks) - len(held)]))
                await asyncio.sleep(0)
                await self._workers.wait_for_room()
            await self.fetch(held)

    async def fetch(self, tasks: list[Task], starts: int = 1) -> None:
        async with task_group() as group:
            if self.plan.leftovers:
                tasks = [task for task in tasks if not self._resume(task[0], group)]
            async for summary in self._workers.do(self._jobs(tasks), first=starts > 1):
                self.tally.merge(summary.tally)
                for entry, error in summary.failed:
                    await self._fail(entry, error)
                for first_range in summary.ranges:
                    group.create_task(self._complete(self._begin(first_range), starts))

    def _jobs(self, tasks: list[Task]) -> Iterator[Job]:
        packed = []
        for entry, record in tasks:
            if entry.offset is not None and joins_runs(entry):
                packed.append(entry)
            else:  # Job() itself is Python code
                yield tuple.__new__(Job, ([entry], 0, None, record and (record.etag, record.size)))
        yield from map(Job, join_neighbours(packed, self._pacer))

    async def _fail(self, entry: Entry, error: RequestError) -> None:
        if error.cause is Cause.CHANGED and self.plan.pinned and (entry.etag or not entry.offset):
            fix = "Make a new manifest" if self.plan.has_manifest else "Run the command again"
            detail = f"The blob changed since it was pinned. {fix}."
            error = RequestError(Cause.CHANGED, detail)
        elif error.cause is Cause.NOT_FOUND and entry.offset is not None:
            # That is damage, and no name to do without.
            error = RequestError(Cause.CHANGED, f"Its pack, {entry.blob}, is gone.")
        await self._failed(entry, error)

    def resumable(self, entry: Entry) -> Partial | None:
        """What an earlier run left of this version of a large file."""
        folder, name = self.landing.folder, partial_name(entry.path)
        if name not in self.plan.leftovers:
            return None
        partial = Partial.resume(folder, entry.path, self.plan.origin(entry))
        found = partial.properties if partial else None
        if found and entry.etag in (None, found.etag) and entry.size in (None, found.size):
            return partial
        with folder.writing():
            discard_partial(folder, entry.path)
        return None

    def _resume(self, entry: Entry, group: asyncio.TaskGroup) -> bool:
        if (partial := self.resumable(entry)) is None:
            return False
        missing = sum(end - start for start, end in partial.gaps())
        self.plan.found_size(entry, missing)
        group.create_task(self._complete(Assembly(self.landing, entry, partial), 1))
        return True

    def _begin(self, first_range: Part) -> Assembly:
        entry, found, folder = first_range.entry, first_range.found, self.landing.folder
        with folder.writing():
            partial = Partial.begin(folder, entry.path, self.plan.origin(entry), found)
            partial.add(0, first_range.length, first_range.crc32)
        self.plan.found_size(entry, found.size)
        return Assembly(self.landing, entry, partial)

    async def _complete(self, assembly: Assembly, starts: int) -> None:
        try:
            await assembly.reserve()
            await self.fetch_ranges(assembly, assembly.partial.gaps())
            await self.commit(assembly)
        except RequestError as error:
            entry = assembly.entry
            if error.cause in _SPOILT:
                assembly.discard()
            is_final = error.cause is Cause.CHANGED and self.plan.pinned
            if error.cause not in _SPOILT or is_final or starts == MAX_STARTS:
                await self._fail(entry, error)
            else:
                await self.fetch([(entry, None)], starts + 1)

    async def fetch_ranges(self, assembly: Assembly, spans: Iterable[tuple[int, int]]) -> None:
        """After a failure no more of them start. It is raised once those under way have ended."""
        found = assembly.partial.properties
        errors: list[RequestError] = []
        # Ranges that came from other nodes have no ETag if their file is pinned by its MD5.
        entry = assembly.entry._replace(size=found.size, etag=found.etag or None, md5=found.md5)
        if not self.plan.pinned:
            entry = entry._replace(version_id=None)
        wanted = takewhile(lambda _: not errors, ranges(spans, self._pacer))
        jobs = (Job([entry], start, end - start) for start, end in wanted)
        async with task_group() as group:
            async for summary in self._workers.do(jobs, first=True):
                self.tally.merge(summary.tally)
                errors += [failed.error for failed in summary.failed]
                for part in summary.ranges:
                    group.create_task(assembly.add(part))
        if errors:
            raise errors[0]

    async def commit(self, assembly: Assembly) -> None:
        await assembly.commit()
        found = assembly.partial.properties
        self.tally.land(assembly.entry.path, found.size, found.etag)

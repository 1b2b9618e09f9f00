"""A download's jobs as each of its processes does them: from the cache, or else from storage."""

import os
from collections.abc import Awaitable, Sequence
from functools import partial
from itertools import chain
from typing import NamedTuple

from stager.cache.keys import SMALL_FILE
from stager.destination.folder import Folder
from stager.engine.engine import Engine
from stager.engine.jobs import Job, join_neighbours
from stager.engine.pipeline import Failed, File, Outcome, Part, Pipeline
from stager.engine.processes import OpenHandler
from stager.selection.entry import Entry
from stager.staging.landing import Holding, Landing, Rules
from stager.staging.report import Tally
from stager.staging.reuse import CacheAccess, FolderCache
from stager.storage.base import RequestError, Store
from stager.storage.body import Body
from stager.storage.checksums import Check


class _Cached(NamedTuple):
    entry: Entry


class _Unchanged(NamedTuple):
    """The folder's copy has the blob's ETag still."""

    entry: Entry
    etag: str
    size: int


Result = Sequence[Outcome | _Cached | _Unchanged]


class Summary(NamedTuple):
    """Of some jobs. Only what failed, and the ranges of large files, need more of the parent."""

    tally: Tally
    failed: list[Failed]
    ranges: list[Part]


class _AlsoCached:
    """Gives the cache its copy of small files from memory. Others it takes as they land."""

    def __init__(self, landing: Landing, cache: FolderCache) -> None:
        self._landing = landing
        self._cache = cache

    async def put(self, files: list[File]) -> list[Outcome]:
        outcomes, disk = await self._landing.put(files), self._landing.disk
        if rest := files if disk.is_slow else self._cache.put(files, wait=False):
            await disk.on_thread(0, self._cache.put, rest)
        return outcomes

    async def stream(self, part: Part, body: Body, check: Check) -> None:
        await self._landing.stream(part, body, check)


class FolderWorker:
    def __init__(
        self, engine: Engine, store: Store, landing: Landing, pinned: bool, digesting: bool
    ) -> None:
        self.landing = landing
        cache, checksum = landing.cache, landing.rules.checksum
        sink = _AlsoCached(landing, cache) if cache and not cache.shares_space else landing
        self._held = Holding(sink, landing.disk)
        self._not_landed: dict[str, Failed] = {}  # of the files that were held, by path
        into = partial(Pipeline, engine, store.open, pinned=pinned, checksum=checksum)
        self.pipeline, self._holding = into(sink), into(self._held)
        self._pacer = engine.limiter.pacer
        self._cache = landing.cache
        self._pinned = pinned
        self._digesting = digesting

    def in_worker(self) -> OpenHandler:
        """Makes the same in another process, which has inherited the folder's descriptor."""
        folder, access = self.landing.folder, self._cache.access if self._cache else None
        place = folder.path, folder.fd, folder.temporary_prefix
        return partial(_open, place, self.landing.rules, access, self._pinned, self._digesting)

    def handle(self, job: Job) -> Awaitable[Result]:
        if job.unless:
            return self._fetch_if_changed(job, *job.unless)
        if self._cache is None or job.length is not None or job.entries[0].size is None:
            return self._holding.fetch(job)
        return self._fetch_uncached(job, self._cache)

    async def _fetch_if_changed(self, job: Job, etag: str, size: int) -> Result:
        return await self._holding.fetch(job) or [_Unchanged(job.entries[0], etag, size)]

    async def _fetch_uncached(self, job: Job, cache: FolderCache) -> Result:
        cached = await self._from_cache(cache, job.entries)
        have = {part.entry.path for part in cached}
        rest = [entry for entry in job.entries if entry.path not in have]
        outcomes: list[Outcome | _Cached] = [_Cached(part.entry) for part in cached]
        for run in join_neighbours(rest, self._pacer) if have else [rest]:
            outcomes += await self._holding.fetch(job._replace(entries=run))
        return outcomes

    async def _from_cache(self, cache: FolderCache, entries: list[Entry]) -> list[Part]:
        """What fails to land is left for storage's copy, which meets the same and reports it."""
        landing = self.landing
        outcomes: list[Outcome] = []
        files: list[File] = []
        held = 0
        for entry in entries:
            size = entry.size or 0
            if size > SMALL_FILE or (size and cache.shares_space):
                if cache.has(entry):
                    outcomes += await landing.disk.on_thread(size, self._copy_out, cache, entry)
            elif (file := cache.get(entry)) is not None:
                files.append(file)
                if (held := held + size) >= SMALL_FILE:
                    outcomes += await landing.put(files)
                    files, held = [], 0
        if files:
            outcomes += await landing.put(files)
        return [outcome for outcome in outcomes if isinstance(outcome, Part)]

    def _copy_out(self, cache: FolderCache, entry: Entry) -> list[Part]:
        folder, temporary = self.landing.folder, ""
        try:
            temporary = folder.temporary_beside(entry.path)
            if (part := cache.give(entry, temporary)) is None:
                return []
            self.landing.commit(part, temporary, is_new=False)
        except (OSError, RequestError):
            self.landing.discard(temporary)
            return []
        return [part]

    async def _land_held(self) -> None:
        files = self._held.files
        try:
            outcomes = await self._held.release()
        except RequestError:  # too many files are open, which a request knows how to wait out
            outcomes = [(await self.pipeline.fetch(Job([part.entry])))[0] for part, _ in files]
        self._not_landed |= {each.entry.path: each for each in outcomes if isinstance(each, Failed)}

    async def summarize(self, results: list[Result]) -> Summary:
        if self._held.files:
            await self._land_held()
        summary = Summary(tally := Tally(digesting=self._digesting), [], [])
        for outcome in chain.from_iterable(results):
            if self._not_landed:
                outcome = self._not_landed.pop(outcome.entry.path, outcome)
            if isinstance(outcome, Part):
                if outcome.is_whole:
                    tally.land(outcome.entry.path, outcome.length, outcome.found.etag)
                else:
                    summary.ranges.append(outcome)
            elif isinstance(outcome, Failed):
                summary.failed.append(outcome)
            elif isinstance(outcome, _Cached):
                tally.reuse("cached", outcome.entry)
            else:
                tally.skipped += 1
                tally.add(outcome.entry.path, outcome.size, outcome.etag)
        tally.bytes, self._holding.moved = self._holding.moved, 0
        tally.fold()
        return summary


def _open(
    place: tuple[str, int, str],
    rules: Rules,
    access: CacheAccess | None,
    pinned: bool,
    digesting: bool,
    engine: Engine,
    store: Store,
) -> FolderWorker:
    path, fd, prefix = place
    folder = Folder(path, fd=fd)
    folder.temporary_prefix = f"{prefix}{os.getpid()}-"
    landing = Landing(folder, rules, access and FolderCache(access, folder))
    return FolderWorker(engine, store, landing, pinned, digesting)

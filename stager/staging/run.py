"""One run of a download: from taking the folder to leaving its outcome there."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, replace
from functools import partial
from time import monotonic
from typing import Any, NamedTuple, Protocol

from stager.destination.folder import PARTIAL, TEMPORARY, Folder
from stager.destination.journal import JournalWriter
from stager.destination.state import State
from stager.engine.engine import Engine
from stager.engine.workers import WorkerPool
from stager.errors import DiskError
from stager.option_parsing import Options
from stager.progress import Progress, log, seconds_left
from stager.sources.failures import Failure, are_allowed, in_list_order
from stager.sources.first_failures import FirstFailures
from stager.sources.request import EntryStream, Requested
from stager.staging import markers
from stager.staging.fetching import fetch_tasks
from stager.staging.keeping import Keeper
from stager.staging.landing import RangeWriter
from stager.staging.plan import Plan, Task
from stager.staging.pools import open_writing_pool
from stager.staging.pruning import Leftovers, count_outdated, share_of
from stager.staging.report import Report, Tally, Totals
from stager.staging.reuse import CacheAccess, FolderCache, Reuse
from stager.staging.transfer import Attempt
from stager.store.base import Cause, RequestError, Store
from stager.threads import cancel_and_wait, in_thread
from stager.units import MIB

_FLUSH_SECONDS = 30.0
_STALLED_SECONDS = 5.0
_LONG_JOURNAL = 8 * MIB  # taken in now, so that the next run starts quickly


@dataclass(frozen=True)
class Terms:
    """How a run stands to the rest of its folder."""

    selection: dict[str, Any] | None = None  # the options that chose its files, to be recorded
    inputs: tuple[str, ...] = ()  # the local files and folders that it reads
    earlier: Totals | None = None  # for a retry, what is staged of the request that it continues
    unlisted: tuple[Failure, ...] = ()  # for a retry, the failures that it does not try again
    beside: bool = False  # the folder's marker and failures are another request's


class Site(NamedTuple):
    """The parts of a run with which a supplier lands files."""

    plan: Plan
    writer: RangeWriter
    tally: Tally
    attempt: Attempt
    fetch: Callable[[list[Task]], Awaitable[None]]  # from storage, in the ordinary way


class Supplier(Protocol):
    """Brings a run's files, which it has pinned, from wherever it can."""

    async def supply(self, tasks: AsyncIterator[list[Task]], site: Site) -> None:
        """Land each file, or give it to `site.fetch`."""

    def failed(self, path: str) -> None:
        """`site.fetch` has not landed this file."""


class Staging:
    def __init__(
        self,
        engine: Engine,
        store: Store,
        request: Requested,
        entries: EntryStream,
        folder: Folder,
        options: Options,
        *,
        terms: Terms | None = None,
        supplier: Supplier | None = None,
    ) -> None:
        """The caller holds the folder's lock. It takes the staging options."""
        self._engine = engine
        self._store = store
        self._request = request
        self._entries = entries
        self._folder = folder
        self._options = options
        self._terms = terms = terms or Terms()
        self._earlier = terms.earlier or Totals()
        self._state = State(folder)
        self._tally = tally = Tally(digesting=request.source.manifest is None)
        self._keeper = Keeper(folder, self._state)
        self._share = share_of(request.shard, is_automatic=options.shard == "auto")
        self._plan = Plan(
            request.source,
            entries,
            folder,
            self._state,
            tally,
            checksum=options.checksum,
            beside=terms.beside,
            keeper=self._keeper,
        )
        self._supplier = supplier
        if supplier is not None:
            self._plan.pinned = True
        self._first_failures = FirstFailures(
            engine,
            store,
            request.account if request.names_unconfirmed else None,
            tally.failures,
            lambda: self._earlier.files + tally.staged,
            options.allow_missing,
        )
        self._leftovers = Leftovers(
            folder, self._state, terms.inputs, request.source.is_labels, self._share
        )
        self._writer: RangeWriter | None = None
        self._pool: WorkerPool | None = None
        # A run that knows only a part of the request cannot tell what is left over.
        self._knows_all = terms.earlier is None and (request.source.is_labels or not terms.beside)
        self._prunes = options.prune and self._knows_all
        self._blocked: list[Task] | None = [] if self._prunes else None
        self._leftover_count = 0
        self._at_end = False  # every selected name has had its turn
        self._flushing = False
        self._started = monotonic()
        self._last_sign: tuple[object, float] = None, self._started

    async def run(self) -> Report:
        folder, tally = self._folder, self._tally
        with contextlib.closing(self._state), contextlib.ExitStack() as held:
            if not self._terms.beside:
                with folder.writing():
                    folder.withdraw_ready()
                    self._forget_unfinished()
            await in_thread(self._keeper.settle)  # what a run that was cut short left
            await in_thread(self._state.load)
            held.callback(self._keeper.warn_of_pending)
            with folder.writing():
                JournalWriter(folder, self._share).close()
            if cache := await in_thread(self._open_cache):
                held.callback(cache.close)
            checksum = self._options.checksum
            adopts = checksum and not self._options.preserve_times
            self._reuse = Reuse(
                self._engine, self._store, folder, tally, cache, adopts, self._state
            )
            await in_thread(self._plan.clear_temporaries)
            await self._plan.check_room_first(self._reuse)
            self._writer = writer = RangeWriter(
                folder, checksum, cache, self._options.preserve_times
            )
            with contextlib.closing(writer):
                try:
                    await self._stage(writer)
                finally:
                    tally.failures += self._terms.unlisted
                    if tally.failures and not self._terms.beside:  # also of a run that is cut short
                        with contextlib.suppress(OSError):
                            markers.write_failures(folder, tally.failures, self._unfinished())
                await self._first_failures.check_at_end()
                self._flushing = True
                return await in_thread(self._conclude, writer)

    def _open_cache(self) -> FolderCache | None:
        options = self._options
        if (access := CacheAccess.of(options, self._store.url)) is None:
            return None
        opened = FolderCache(access, self._folder)
        opened.cache.space.settle()
        return opened

    def _forget_unfinished(self) -> None:
        """This run may replace the files that an unfinished request counts on."""
        first = markers.read_unfinished(self._folder)
        if first is None or self._terms.earlier is not None:
            return
        if first.request != self._request.fingerprint or first.staged is not None:
            self._folder.remove(markers.UNFINISHED)

    async def _stage(self, writer: RangeWriter) -> None:
        self._pool = pool = open_writing_pool(self._store, writer, self._options.processes)
        jobs = (
            self._fetch_and_prune(pool, writer),
            self._flush_often(writer),
            self._size_pool(pool),
        )
        tasks = list(map(asyncio.create_task, jobs))
        try:
            # The last two end only by failing, which ends the run at once.
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                task.result()
        finally:
            await cancel_and_wait(*tasks)
            await pool.close()

    async def _fetch_and_prune(self, pool: WorkerPool, writer: RangeWriter) -> None:
        manifest = self._request.source.manifest
        parts = self._engine, self._store, pool, writer, self._plan, self._tally
        fetch_all = partial(
            fetch_tasks, *parts, self._failed, packed=bool(manifest and manifest.packed)
        )

        async def fetch(some: list[Task]) -> None:
            await fetch_all(_once(some))

        async with contextlib.aclosing(self._plan.tasks(self._reuse, prune=self._prunes)) as tasks:
            if self._supplier is None:
                await fetch_all(tasks)
            else:
                attempt = partial(self._store.signed, pool.call)
                await self._supplier.supply(
                    tasks, Site(self._plan, writer, self._tally, attempt, fetch)
                )
        blocked, self._blocked = self._blocked, None
        if blocked:
            if self._is_clean():
                await in_thread(self._leftovers.make_way_for, [task[0].path for task in blocked])
            await fetch(blocked)
        if self._prunes and self._is_clean():
            await in_thread(self._leftovers.prune)
        elif self._options.prune:
            why = "some files failed" if self._prunes else "this run only retries failures"
            log.warning("Nothing was pruned, because %s.", why)
        if not self._terms.beside and not self._state.is_empty:
            await in_thread(self._mark_leftovers)
        if self._is_clean():
            missing = [failure.path for failure in self._tally.failures]
            self._leftover_count += await in_thread(count_outdated, self._folder, missing)
        self._at_end = True

    def _mark_leftovers(self) -> None:
        failures = self._tally.failures
        failed = [failure.path for failure in failures if failure.cause != Cause.BAD_NAME]
        self._state.mark_selected(self._share, failed)
        if self._knows_all:
            self._state.mark_unselected(labels=self._request.source.is_labels)
            self._leftover_count = self._leftovers.count()

    def _names(self) -> int:
        """Of the whole request."""
        return self._earlier.files + self._entries.count + len(self._terms.unlisted)

    def _is_clean(self) -> bool:
        return are_allowed(self._tally.failures, self._names(), self._options.allow_missing)

    def _staged(self) -> Totals:
        return self._earlier.plus(self._tally.totals(self._leftover_count))

    def _unfinished(self) -> markers.Unfinished:
        request = self._request
        # A name that was refused does not say what was meant, so only its list can try it again.
        refused = any(failure.cause == Cause.BAD_NAME for failure in self._tally.failures)
        return markers.Unfinished(
            request=request.fingerprint,
            source=request.source.url,
            digest=request.source.digest,
            shard=request.shard,
            selection=self._terms.selection,
            files=self._names(),
            staged=self._staged() if self._at_end and not refused else None,
        )

    async def _failed(self, task: Task, error: RequestError) -> None:
        if self._supplier is not None:
            self._supplier.failed(task[0].path)
        if error.cause is Cause.COLLISION and self._blocked is not None:
            self._blocked.append(task)  # what is in the way may be about to be pruned
            return
        self._tally.fail(task[0], error.cause, error.detail)
        await self._first_failures.check(error.cause)

    async def _flush_often(self, writer: RangeWriter) -> None:
        while True:
            await asyncio.sleep(_FLUSH_SECONDS)
            with self._folder.writing():
                await in_thread(writer.journal.flush)

    async def _size_pool(self, pool: WorkerPool) -> None:
        earlier, left = self.progress(), 0.0
        while True:
            await pool.adjust(self._engine.gate.cpu_share, left)
            await asyncio.sleep(0.1)
            later = self.progress()
            if later.total_files is None:  # a listing that goes on has more to come
                left = 60 if later.bytes > earlier.bytes else 0
            else:
                left = seconds_left(earlier, later, 0.1) or 0
            earlier = later

    def _conclude(self, writer: RangeWriter) -> Report:
        folder, tally, terms = self._folder, self._tally, self._terms
        may_resume = terms.beside or not self._is_clean()
        useless = (TEMPORARY,) if may_resume else (TEMPORARY, PARTIAL)
        # Listing a large folder is slow, and a file that came at the first try leaves nothing.
        had_more_tries = self._engine.last_error or self._engine.requests > tally.downloaded
        with folder.writing():
            if self._plan.leftovers or had_more_tries:
                for name in folder.own_files():
                    if name.startswith(useless):
                        folder.remove(name)
            writer.journal.flush()
            self._keeper.settle()
            if writer.journal.size() > _LONG_JOURNAL:
                with contextlib.suppress(DiskError):  # the journal serves as well
                    self._state.load()
            report = self.report()
            if report.failed or terms.beside:
                return report
            staged = self._staged()
            report = replace(report, digest=report.digest or staged.digest)
            if not report.missing:
                folder.remove(markers.FAILURES)
                folder.remove(markers.UNFINISHED)
            markers.write_ready(folder, report, staged, self._request.fingerprint, terms.selection)
        return report

    def report(self) -> Report:
        source, tally, folder = self._request.source, self._tally, self._folder
        written = tally.failures and not self._terms.beside and folder.status(markers.FAILURES)
        failures, missing = in_list_order(tally.failures), []
        if self._at_end and self._is_clean():
            failures, missing = [], failures
        return Report(
            source=source.url,
            dest=folder.path,
            dataset=source.dataset,
            digest=source.digest,
            shard=self._request.shard,
            files=self._entries.count + len(self._terms.unlisted),
            downloaded=tally.downloaded,
            skipped=tally.skipped,
            cached=tally.reused["cached"],
            adopted=tally.reused["adopted"],
            failed=len(failures),
            missing=len(missing),
            pruned=self._leftovers.removed,
            kept=self._keeper.kept,
            leftovers=self._earlier.leftovers + self._leftover_count,
            bytes=tally.bytes,
            bytes_from_storage=tally.bytes - tally.bytes_from_nodes,
            bytes_from_nodes=tally.bytes_from_nodes,
            seconds=round(monotonic() - self._started, 3),
            requests=self._engine.requests,
            throttled=self._engine.throttled,
            processes=self._pool.processes if self._pool else 1,
            failures_file=f"{folder.path}/{markers.FAILURES}" if written else None,
            rows=account.as_dict() if (account := self._request.account) else None,
            failures=failures,
            missing_names=missing,
            _base=self._request.base,
        )

    def progress(self) -> Progress:
        engine, tally, plan = self._engine, self._tally, self._plan
        now = monotonic()
        received = self._writer.received if self._writer else 0
        sign = engine.policy.answered_at, received, engine.gate.watchdog.arriving
        if sign != self._last_sign[0] or not (engine.gate.pacer.in_flight or engine.sleeping):
            self._last_sign = sign, now
        state, detail = "running", ""
        if self._flushing:
            state = "flushing"
        elif engine.is_throttled:
            state = "throttled"
        elif now - self._last_sign[1] > _STALLED_SECONDS:
            state, detail = "stalled", engine.last_error
        return Progress(
            files=tally.staged + len(tally.failures),
            total_files=self._entries.expected(),
            bytes=tally.bytes,
            total_bytes=plan.expected_bytes(),
            failed=len(tally.failures),
            state=state,
            detail=detail,
        )


async def _once(tasks: list[Task]) -> AsyncIterator[list[Task]]:
    yield tasks

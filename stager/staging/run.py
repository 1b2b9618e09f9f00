"""One run of a download: from taking the folder to leaving its outcome there."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, replace
from time import monotonic
from typing import Any, Protocol

from stager.destination.folder import Folder
from stager.destination.journal import JournalWriter
from stager.destination.state import State
from stager.engine.engine import Engine
from stager.engine.workers import Workers
from stager.errors import DiskError
from stager.options import Options
from stager.progress import Progress, log, seconds_left
from stager.selection.entry import Entry
from stager.sources.failures import Failure, are_allowed, in_list_order
from stager.sources.first_failures import FirstFailures
from stager.sources.request import EntryStream, Requested
from stager.staging import markers
from stager.staging.fetching import Fetcher
from stager.staging.keeping import settle_pending, warn_of_pending
from stager.staging.landing import Landing, Rules
from stager.staging.plan import Plan, Task
from stager.staging.pruning import Leftovers, count_outdated, share_of
from stager.staging.report import Report, Tally, Totals, report_fields
from stager.staging.reuse import CacheAccess, FolderCache
from stager.staging.worker import FolderWorker
from stager.storage.base import Cause, RequestError, Store
from stager.threads import in_thread, task_group
from stager.units import MIB

_FLUSH_SECONDS = 30.0
_STALLED_SECONDS = 5.0
_LONG_JOURNAL = 8 * MIB  # taken in now, so that the next run starts quickly


@dataclass(frozen=True)
class Scope:
    """Which part of its folder a run answers for."""

    selection: dict[str, Any] | None = None  # the options that chose its files, to be recorded
    inputs: tuple[str, ...] = ()  # the local files and folders that it reads
    earlier: Totals | None = None  # for a retry, what is staged of the request that it continues
    unlisted: tuple[Failure, ...] = ()  # for a retry, the failures that it does not try again
    shard_of: str = ""  # a hash of the selection that its shard is cut from
    origin_prefix: str = ""  # marks the records of its files
    outdates: bool = False  # the files that it does not select may not be in its source
    beside: bool = False  # the folder's marker and failures are another request's
    replaces: bool = False  # though `beside`, it may replace that request's files
    # Given the run's files, bytes and missing names, the marker's keys about other shards.
    shards: Callable[[list[int]], dict[str, Any]] = lambda _: {}
    reset_unselected: Callable[[State], None] | None = None  # runs before any pruning


class Supplier(Protocol):
    """Brings a run's pinned files from somewhere else than storage, as other nodes do."""

    async def supply(self, tasks: AsyncIterator[list[Task]], fetcher: Fetcher) -> None:
        """Land each file, or give it to `fetcher.fetch`."""

    def failed(self, path: str) -> None:
        """`fetcher.fetch` has not landed this file."""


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
        scope: Scope | None = None,
        supplier: Supplier | None = None,
    ) -> None:
        """The caller holds the folder's lock. It takes the staging options."""
        self._engine = engine
        self._store = store
        self._request = request
        self._entries = entries
        self._folder = folder
        self._options = options
        self._scope = scope = scope or Scope()
        self._earlier = scope.earlier or Totals()
        self._supplier = supplier
        source = request.source
        # A run that knows only a part of the request cannot tell what is left over.
        self._knows_all = scope.earlier is None and (source.is_labels or not scope.beside)
        self._prunes = prunes = options.prune and self._knows_all
        self._share = share_of(request.shard, is_automatic=options.shard == "auto")
        self._state = state = State(folder)
        self._tally = tally = Tally(digesting=source.manifest is None)
        self._plan = Plan(
            engine,
            store,
            source,
            entries,
            state,
            tally,
            options,
            prunes=prunes,
            beside=scope.beside and not scope.replaces,
            origin_prefix=scope.origin_prefix,
        )
        switches = scope.reset_unselected is not None
        # A blob that changes after the listing may belong to other content than those before it.
        self._plan.pinned |= supplier is not None or switches
        self._first_failures = FirstFailures(
            engine,
            store,
            request.account if request.names_unconfirmed else None,
            tally.failures,
            lambda: self._earlier.files + tally.staged,
            options.allow_missing,
        )
        self._leftovers = Leftovers(
            state, scope.inputs, source.is_labels, self._share, switches=switches
        )
        self._workers: Workers | None = None
        self._blocked: list[Task] | None = [] if prunes else None  # to try again after pruning
        self._kept = self._leftover_count = 0
        self._at_end = False  # every selected name has had its turn
        self._flushing = False
        self._owns_failures = True  # those in the folder are not of another shard that shares it
        self._started = monotonic()
        self._last_progress = Progress(), self._started
        self._last_sign: tuple[object, float] = None, self._started  # of life, and its time

    async def run(self) -> Report:
        folder, tally, scope, options = self._folder, self._tally, self._scope, self._options
        with contextlib.closing(self._state), contextlib.ExitStack() as held:
            if not scope.beside:
                with folder.writing():
                    folder.withdraw_ready()
                    if scope.earlier is None:
                        self._owns_failures = markers.forget_unfinished(folder, self._request)
            self._kept = await in_thread(settle_pending, self._state)  # of a run that was cut short
            await in_thread(self._state.load)
            held.callback(warn_of_pending, folder)
            with folder.writing():
                JournalWriter(folder, self._share).close()
            cache = None
            if access := CacheAccess.of(options, self._store.url):
                cache = await in_thread(FolderCache, access, folder)
                held.callback(cache.close)
                cache.cache.space.settle()
            await self._plan.prepare(cache)
            rules = Rules(self._plan.origin, options.checksum, options.preserve_times)
            landing = held.enter_context(contextlib.closing(Landing(folder, rules, cache)))
            try:
                await self._stage(landing)
            finally:
                tally.failures += scope.unlisted
                if tally.failures and not scope.beside:  # also of a run that is cut short
                    with contextlib.suppress(OSError):
                        markers.write_failures(folder, tally.failures, self._unfinished())
            await self._first_failures.check_at_end()
            self._flushing = True
            return await in_thread(self._conclude, landing.journal)

    async def _stage(self, landing: Landing) -> None:
        engine, folder, plan, tally = self._engine, self._folder, self._plan, self._tally
        own = FolderWorker(engine, self._store, landing, plan.pinned, tally.is_digesting)
        # Workers share the lock, so that the next run cannot start while one still writes.
        fds = [fd for fd in (folder.fd, folder.lock_fd) if fd is not None]
        self._workers = workers = Workers(
            engine, self._store, own, own.in_worker(), self._options.processes, fds
        )
        fetcher = Fetcher(workers, engine.limiter.pacer, own, plan, tally, self._failed)

        async def work() -> None:
            async with task_group() as group:
                flushing = group.create_task(self._flush_often(landing.journal))
                await self._fetch_and_prune(fetcher)
                flushing.cancel()

        with folder.writing():
            folder.expect_temporaries()
        try:
            await workers.run(work(), self._seconds_left)
        finally:
            if not workers.lost_jobs:  # so no temporary file is left
                landing.discard(folder.temporary_prefix)

    async def _fetch_and_prune(self, fetcher: Fetcher) -> None:
        async with contextlib.aclosing(self._plan.tasks()) as tasks:
            if self._supplier is None:
                await fetcher.fetch_all(tasks)
            else:
                await self._supplier.supply(tasks, fetcher)
        blocked, self._blocked = self._blocked, None
        if blocked:
            if self._is_clean():
                await in_thread(self._leftovers.make_way_for, [task[0].path for task in blocked])
            await fetcher.fetch(blocked)
        if self._scope.reset_unselected and self._is_clean():
            await in_thread(self._scope.reset_unselected, self._state)
        if self._prunes and self._is_clean():
            await in_thread(self._leftovers.prune)
        elif self._options.prune:
            why = "some files failed" if self._prunes else "this run only retries failures"
            log.warning("Nothing was pruned, because %s.", why)
        if not self._scope.beside and not self._state.is_empty:
            await in_thread(self._mark_leftovers)
        if self._is_clean() and not self._scope.reset_unselected:  # a switch leaves those out
            missing = [failure.path for failure in self._tally.failures]
            self._leftover_count += await in_thread(count_outdated, self._folder, missing)
        self._at_end = True

    def _mark_leftovers(self) -> None:
        failures = self._tally.failures
        failed = [failure.path for failure in failures if failure.cause != Cause.BAD_NAME]
        self._state.mark_selected(self._share, failed)
        if self._knows_all:
            labels, outdated = self._request.source.is_labels, self._scope.outdates
            self._state.mark_unselected(self._share, labels=labels, outdated=outdated)
            self._leftover_count = self._leftovers.count()

    def _names(self) -> int:
        """How many the whole request has."""
        return self._earlier.files + self._entries.count + len(self._scope.unlisted)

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
            selection=self._scope.selection,
            files=self._names(),
            staged=self._staged() if self._at_end and not refused else None,
            narrowing=request.narrowing,
        )

    async def _failed(self, entry: Entry, error: RequestError) -> None:
        if self._supplier is not None:
            self._supplier.failed(entry.path)
        if error.cause is Cause.COLLISION and self._blocked is not None:
            self._blocked.append((entry, None))  # what is in the way may be about to be pruned
            return
        self._tally.fail(entry, error.cause, error.detail)
        await self._first_failures.check(error.cause)

    async def _flush_often(self, journal: JournalWriter) -> None:
        while True:
            await asyncio.sleep(_FLUSH_SECONDS)
            with self._folder.writing():
                await in_thread(journal.flush)

    def _seconds_left(self) -> float:
        """A guess, from the progress since the last call."""
        (earlier, then), later, now = self._last_progress, self.progress(), monotonic()
        self._last_progress = later, now
        if later.total_files is None:  # a listing that goes on has more to come
            return 60 if later.files > earlier.files or later.bytes > earlier.bytes else 0
        return seconds_left(earlier, later, now - then) or 0

    def _conclude(self, journal: JournalWriter) -> Report:
        folder, scope = self._folder, self._scope
        may_resume = scope.beside or not self._is_clean()
        with folder.writing():
            # Listing a large folder is slow, so it is done only if something may be left.
            if folder.status(folder.temporary_prefix):
                folder.remove_temporaries()
            if not may_resume and (self._plan.leftovers or self._engine.last_error):
                folder.remove_partials()
            journal.flush()
            self._kept += settle_pending(self._state)
            if journal.size() > _LONG_JOURNAL:
                with contextlib.suppress(DiskError):  # the journal serves as well
                    self._state.load()
            report = self.report()
            if report.failed or scope.beside:
                return report
            staged = self._staged()
            report = replace(report, digest=report.digest or staged.digest)
            if not report.missing and self._owns_failures:
                folder.remove(markers.FAILURES)
                folder.remove(markers.UNFINISHED)
            request = self._request.fingerprint
            shards = scope.shards([staged.files, staged.bytes, report.missing])
            facts = request, scope.selection, shards, scope.shard_of, self._request.narrowing
            markers.write_ready(folder, report, staged, *facts)
        return report

    def report(self) -> Report:
        tally, folder = self._tally, self._folder
        written = tally.failures and not self._scope.beside and folder.status(markers.FAILURES)
        failures, are_missing = in_list_order(tally.failures), self._at_end and self._is_clean()
        return Report(
            **report_fields(self._request, tally, failures, are_missing=are_missing),
            dest=folder.path,
            files=self._entries.count + len(self._scope.unlisted),
            downloaded=tally.downloaded,
            pruned=self._leftovers.removed,
            kept=self._kept,
            leftovers=self._earlier.leftovers + self._leftover_count,
            bytes=tally.bytes,
            bytes_from_storage=tally.bytes - tally.bytes_from_nodes,
            bytes_from_nodes=tally.bytes_from_nodes,
            seconds=round(monotonic() - self._started, 3),
            requests=self._engine.requests,
            throttled=self._engine.throttled,
            processes=self._workers.processes if self._workers else 1,
            failures_file=f"{folder.path}/{markers.FAILURES}" if written else None,
        )

    def progress(self) -> Progress:
        engine, tally, plan = self._engine, self._tally, self._plan
        now = monotonic()
        workers = self._workers
        arriving = workers.arriving if workers else 0
        sign = engine.policy.answered_at, tally.staged, tally.bytes, arriving
        is_waiting = (
            engine.limiter.pacer.in_flight or engine.sleeping or (workers and workers.is_busy)
        )
        if sign != self._last_sign[0] or not is_waiting:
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
            arriving=arriving,
        )

"""The hook: a job for each dataset of a config, side by side, on a node that has just started."""

import abc
import asyncio
import contextlib
import os
import random
import stat
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from time import monotonic
from typing import Any, NoReturn

from stager.destination.mount_status import announce_replacement
from stager.engine.activity import Activity
from stager.errors import CredentialError, StagerError, UnavailableError, error_of
from stager.linux import current_umask, with_umask
from stager.node.checking import require_mount
from stager.node.config import STATUS_FILES, Config, reads_from
from stager.node.download_job import DownloadJob, arguments_key
from stager.node.hook_report import (
    CHECK_SECONDS,
    WRITE_SECONDS,
    DatasetOutcome,
    HookReport,
    StatusFiles,
    failed_with,
    notify_systemd,
    rechecked,
)
from stager.node.ranks import SharedRun
from stager.node.readiness import Ready, is_mounted, readiness_of
from stager.node.refusals import recording_refused_hook
from stager.node.restore_job import RestoreJob
from stager.options import (
    ConnectionOptions,
    DownloadOptions,
    MountOptions,
    Options,
    RestoreOptions,
    only,
)
from stager.progress import Progress, ProgressOption, log, reporting
from stager.reading.fuse.launching import start_daemon
from stager.reading.fuse.status import hold_mount
from stager.sources.failures import TEMPORARY
from stager.sources.session import Session
from stager.staging.report import Report
from stager.storage.base import RejectedError
from stager.threads import cancel_and_wait, deadline, in_thread
from stager.units import plural

_JITTER_SECONDS = 3.0
_RETRY_SECONDS = 600.0  # about what Azure allows itself for a new role to take effect
_LONGEST_PAUSE = 30.0
_POLL_SECONDS = 0.1


class _Shared:
    """What the jobs of one hook have in common."""

    def __init__(self, config: Config, timeout: float | None) -> None:
        settings, now = config.settings, monotonic()
        self.config = config
        self.connection = only(ConnectionOptions, settings)
        self.session = Session(Options(ConnectionOptions, self.connection))
        self.timeout = timeout or settings.get("timeout")
        self.start_at = now + random.uniform(0, settings.get("jitter", _JITTER_SECONDS))
        self.retry_until = now + settings.get("retry_for", self.timeout or _RETRY_SECONDS)
        self.locking = asyncio.Lock()  # jobs lock their folders one by one, as they were started


class _Job(abc.ABC):
    run: SharedRun

    def __init__(self, table: dict[str, Any], shared: _Shared) -> None:
        self.dest: str = table["dest"]
        self._table = shared.connection | table
        self._shared = shared
        self._outcome = DatasetOutcome(dest=self.dest, mode=table["mode"])  # without its counts
        self._ended = asyncio.Event()
        self._needs: list[_Job] = []

    def reads_from(self, other: "_Job") -> bool:
        return reads_from(self._table, other.dest)

    def follow(self, jobs: Sequence["_Job"]) -> None:
        """Wait for those that it reads from. A later one must wait for none, or all could hang."""
        for other in filter(self.reads_from, jobs):
            if jobs.index(other) < jobs.index(self) or not any(map(other.reads_from, jobs)):
                self._needs.append(other)

    @property
    def report(self) -> Report | None:
        return None

    @abc.abstractmethod
    def outcome(self) -> DatasetOutcome: ...

    @abc.abstractmethod
    def progress(self) -> Progress: ...

    @abc.abstractmethod
    def _shown(self) -> AbstractContextManager[Activity]:
        """The job in `stager status`, while it waits to try again."""

    @abc.abstractmethod
    async def _stage(self) -> None:
        """Call `_persist`, and leave the outcome in the folder."""

    @abc.abstractmethod
    async def _attempt(self) -> None: ...

    async def _lock(self) -> None:
        async with self._shared.locking:
            await self.run.lock()

    async def work(self) -> None:
        try:
            await self._stage()
            code = int(bool(self.report and self.report.failed))
            state = "failed" if code else "ready"
            self._outcome = replace(self._outcome, state=state, exit_code=code)
        except StagerError as error:
            self._outcome = failed_with(self._outcome, error)
        except BaseException:
            self._outcome = replace(self._outcome, state="stopped")
            raise
        finally:
            self._ended.set()

    async def recheck(self) -> None:
        """A dataset may be lost while the others are still being staged."""
        if self._outcome.state != "ready":
            return
        if (now := await in_thread(rechecked, self._outcome)).state in ("failed", "stopped"):
            gone = "It was ready, but has been removed or unmounted. Run the hook again."
            self._outcome = failed_with(self._outcome, error_of(now.exit_code, now.error or gone))

    async def _persist(self) -> None:
        """Lock the folder, and make attempts until one ends in a way that waiting will not mend."""
        shared, problem, failing_since = self._shared, None, None
        rests = pauses(shared.retry_until)
        try:
            async with deadline(shared.timeout):
                await self._lock()
                require_mount(self._table)
                for other in self._needs:
                    await other._ended.wait()
                    if other._outcome.state != "ready":
                        raise StagerError(f"It reads from {other.dest}, which is not ready.")
                await asyncio.sleep(shared.start_at - monotonic())
                while True:
                    error = None
                    try:
                        await self._attempt()
                    except StagerError as ending:
                        error = ending
                    problem = None if self.run.adopted else _temporary_problem(error, self.report)
                    if problem is None or (pause := next(rests, None)) is None:
                        break
                    log.warning("%s: trying again in %.0f s. %s", self.dest, pause, problem)
                    failing_since = failing_since or monotonic()
                    with self._shown() as activity:
                        activity.note_failure(problem, failing_since)
                        await asyncio.sleep(pause)
                        activity.note_failure(None)
        except UnavailableError as timeout:
            before = f" Before that: {problem}" if problem else ""
            raise UnavailableError(f"{timeout}{before}") from None
        if error:
            raise error


class _DownloadJob(_Job):
    def __init__(self, table: dict[str, Any], shared: _Shared) -> None:
        super().__init__(table, shared)
        source, config = table["source"], shared.config.path
        keywords = self._table | {"timeout": shared.timeout}
        self._job: DownloadJob
        if table["mode"] == "restore":
            self._job = RestoreJob(source, self.dest, only(RestoreOptions, keywords), config)
        else:
            options = Options(DownloadOptions, only(DownloadOptions, keywords))
            self._job = DownloadJob(source, self.dest, options, config=config)
        self.run = self._job.run

    @property
    def report(self) -> Report | None:
        return self._job.report

    def progress(self) -> Progress:
        progress = self._job.progress()
        return progress if self._outcome.state == "running" else replace(progress, state="running")

    def outcome(self) -> DatasetOutcome:
        progress, report = self.progress(), self.report
        return replace(
            self._outcome,
            files=progress.files,
            bytes=progress.bytes,
            missing=report.missing if report else 0,
            report=report,
            job=self._job.activity.job,
        )

    def _shown(self) -> AbstractContextManager[Activity]:
        return contextlib.nullcontext(self._job.activity)

    async def _stage(self) -> None:
        async with self._job:
            await self._persist()

    async def _attempt(self) -> None:
        await self._job.attempt(self._shared.session)


class _MountJob(_Job):
    """Ranks lock the folder that the mount is going to cover.

    If a mount is there already, they announce its replacement instead. So `wait` can tell whether
    anyone is still working on that.
    """

    def __init__(self, table: dict[str, Any], shared: _Shared) -> None:
        super().__init__(table, shared)
        is_public = os.geteuid() == 0 and not current_umask() & stat.S_IROTH
        keywords = {"allow_other": is_public} | only(MountOptions, self._table)
        self._options = Options(MountOptions, keywords)
        self.run = SharedRun(self.dest, arguments_key(table["source"], self._options))
        self._ready = Ready(self.dest)
        self._held = contextlib.ExitStack()

    def progress(self) -> Progress:
        return Progress(self._ready.files or 0, self._ready.files)

    def outcome(self) -> DatasetOutcome:
        return replace(self._outcome, files=self._ready.files or 0, missing=self._ready.missing)

    def _shown(self) -> Activity:
        return Activity("mount", self._table["source"], self.dest, self.progress)

    async def _stage(self) -> None:
        with self._held:
            try:
                await self._persist()
            except BaseException as error:
                self.run.finish(None, error)
                if isinstance(error, StagerError):
                    await in_thread(hold_mount, self.dest, error)
                raise
            self.run.finish(None, None)

    async def _lock(self) -> None:
        if is_mounted(self.dest):
            return await self._withdraw_mount()
        try:
            async with self._shared.locking:
                if not is_mounted(self.dest):
                    await self.run.lock()
        except StagerError:
            if not is_mounted(self.dest):  # otherwise another rank has mounted it just now
                raise

    async def _withdraw_mount(self) -> None:
        """It stays readable, but is not ready until an attempt has confirmed or replaced it."""
        self._held.enter_context(await in_thread(announce_replacement, self.dest))
        await in_thread(hold_mount, self.dest, None)

    async def _attempt(self) -> None:
        if self.run.adopted:
            raise self.run.adopted.as_error()
        await start_daemon(self._table["source"], self.dest, self._options, replace=True)
        self._held.close()
        dest = self.dest
        while (found := await in_thread(readiness_of, dest)).is_under_way and is_mounted(dest):
            await asyncio.sleep(_POLL_SECONDS)
        if found.ready is None:
            raise found.error or StagerError("It was unmounted before it was ready.")
        self._ready = found.ready


async def run_hook(config: Config, timeout: float | None, progress: ProgressOption) -> HookReport:
    files = StatusFiles(config.settings)

    def publish() -> HookReport:
        report = HookReport([job.outcome() for job in jobs])
        files.write(report)
        ready = sum(dataset.state == "ready" for dataset in report.datasets)
        notify_systemd(f"{ready} of {plural(len(jobs), 'dataset')} ready")
        return report

    async def recheck() -> None:
        for job in jobs:
            await job.recheck()

    async def publish_often() -> None:
        while True:
            publish()
            await asyncio.sleep(WRITE_SECONDS)
            await recheck()

    with with_umask(config.settings.get("umask")):  # it also decides who may read a mount
        async with recording_refused_hook(config.path):
            shared = _Shared(config, timeout)
            jobs = [
                (_MountJob if table["mode"] == "mount" else _DownloadJob)(table, shared)
                for table in config.datasets
            ]
        for job in jobs:
            job.follow(jobs)
        publishing = asyncio.create_task(publish_often())
        try:
            async with (
                reporting(progress, lambda: _together([job.progress() for job in jobs])),
                shared.session,
                asyncio.TaskGroup() as group,
            ):
                # Every rank locks in this order, so one rank gets all folders and none deadlocks.
                for job in sorted(jobs, key=lambda job: os.path.realpath(job.run.dest)):
                    group.create_task(job.work())
            await recheck()
        finally:
            await cancel_and_wait(publishing)
            report = publish()
            files.follow_mounts(report)
    if error := report.as_error():
        notify_systemd(str(error))
        raise error
    if report.ready:
        notify_systemd(f"{plural(len(jobs), 'dataset')} ready", ready=True)
    return report


async def supervise(config: Config, report: HookReport, timeout: float | None) -> NoReturn:
    """Mount again what dies. It ends only with the error of a mount that cannot be made again."""
    # The run that mounts again covers only some datasets, so it must not write the status files.
    settings = {key: value for key, value in config.settings.items() if key not in STATUS_FILES}
    mounts = {dataset.dest: dataset for dataset in report.datasets if dataset.mode == "mount"}
    requests: dict[str, str] = {}  # of the mounts that it made
    missed: set[str] = set()
    while True:
        current = [await in_thread(rechecked, dataset) for dataset in mounts.values()]
        for dest, mount in ((dataset.dest, dataset.mount) for dataset in current):
            if mount and requests.setdefault(dest, mount.request) != mount.request:
                log.warning("Another run has replaced %s. To supervise that, start again.", dest)
                del mounts[dest]
        # One that a later run has made not ready is alive, and this config must not undo that.
        current = [d for d in current if d.dest in mounts and not (d.mount and d.mount.hold)]
        # It takes two looks, since a mount is gone for a moment while another run replaces it.
        before, missed = missed, {d.dest for d in current if d.state in ("failed", "stopped")}
        if lost := sorted(before & missed):
            requests = {dest: request for dest, request in requests.items() if dest not in lost}
            log.warning("Mounting %s again.", ", ".join(lost))
            tables = [table for table in config.datasets if table["dest"] in lost]
            await run_hook(replace(config, settings=settings, datasets=tables), timeout, False)
            files = StatusFiles(config.settings)
            with with_umask(config.settings.get("umask")):
                files.write(HookReport([await in_thread(rechecked, d) for d in report.datasets]))
                files.follow_mounts(report)
        await asyncio.sleep(CHECK_SECONDS)


def _together(parts: list[Progress]) -> Progress:
    def total(counts: list[int | None]) -> int | None:
        return None if None in counts else sum(filter(None, counts))

    return replace(
        next((part for part in parts if part.state != "running"), parts[0]),
        files=sum(part.files for part in parts),
        total_files=total([part.total_files for part in parts]),
        bytes=sum(part.bytes for part in parts),
        total_bytes=total([part.total_bytes for part in parts]),
        arriving=sum(part.arriving for part in parts),
        failed=sum(part.failed for part in parts),
    )


def _temporary_problem(error: StagerError | None, report: Report | None) -> str | None:
    """What went wrong in an attempt, if late DNS, a late identity or a late role could be why."""
    if isinstance(error, RejectedError):
        return None
    if error is not None:
        return str(error) if isinstance(error, CredentialError | UnavailableError) else None
    failures = report.failures if report else []
    return next((failure.detail for failure in failures if failure.cause in TEMPORARY), None)


def pauses(until: float) -> Iterator[float]:
    """Seconds to rest before each further attempt. The last attempt starts at `until`."""
    longest = 1.0
    while (left := until - monotonic()) > 0:
        yield min(left, longest * random.uniform(0.5, 1))
        longest = min(2 * longest, _LONGEST_PAUSE)

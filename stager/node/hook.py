"""One run of a hook: a job for each dataset of its config, side by side."""

import abc
import asyncio
import contextlib
import os
import random
import socket
import stat
from collections.abc import Iterator
from contextlib import aclosing
from dataclasses import dataclass, replace
from itertools import pairwise
from time import monotonic
from typing import Any, NoReturn

from stager.engine.reads import probe
from stager.errors import CredentialError, DiskError, StagerError, UnavailableError, UsageError
from stager.files import nearest_existing
from stager.node.config import Config, refuse_moving_shards, written_folder
from stager.node.download_job import DownloadJob, arguments_key
from stager.node.ranks import Turn
from stager.node.readiness import Expectation, Ready, Standing, look
from stager.node.refusals import recording_refusal
from stager.node.restore_job import RestoreJob
from stager.node.status import DatasetOutcome, HookReport, StatusFiles, as_it_stands, start_monitor
from stager.options import (
    ConnectionOptions,
    DownloadOptions,
    MountOptions,
    Options,
    RestoreOptions,
    SourceOptions,
    only,
)
from stager.progress import Progress, ProgressOption, log, reporting
from stager.publishing.checkpoints import Records
from stager.reading.fuse import mount_table
from stager.reading.fuse.launching import start_daemon
from stager.reading.fuse.status import hold_mount
from stager.selection.entry import Entry
from stager.sources.failures import unusable
from stager.sources.session import Session
from stager.sources.subset import Subset
from stager.staging.report import Report
from stager.storage.base import Cause, RejectedError, RequestError
from stager.threads import cancel_and_wait, deadline, in_thread
from stager.units import plural

_JITTER_SECONDS = 3.0
_RETRY_SECONDS = 600.0  # about what Azure allows itself for a new role to take effect
_PUBLISH_SECONDS = 5.0
_POLL_SECONDS = 0.1


@dataclass(frozen=True)
class Deadlines:
    """Moments on the monotonic clock, and the seconds that the whole hook may take."""

    start_at: float
    retry_until: float
    timeout: float | None


def hook_jobs(config: Config, session: Session, schedule: Deadlines) -> list["HookJob"]:
    shared = only(ConnectionOptions, config.settings) | {"config": config.path}
    jobs: list[HookJob] = [
        (_Mount if table["mode"] == "mount" else _Download)(shared | table, session, schedule)
        for table in config.datasets
    ]
    # Folders are taken in one order, so that one rank gets them all and none can deadlock.
    in_order = sorted(jobs, key=lambda job: os.path.realpath(job.turn.dest))
    for before, job in pairwise(in_order):
        job.may_take = before.has_taken
    return jobs


class HookJob(abc.ABC):
    turn: Turn

    def __init__(self, table: dict[str, Any], session: Session, schedule: Deadlines) -> None:
        self.dest: str = table["dest"]
        self.error: StagerError | None = None
        self.may_take: asyncio.Event | None = None
        self.has_taken = asyncio.Event()
        self._table = table
        self._session = session
        self._schedule = schedule
        self._state = "running"
        self._trouble = ""  # of the last attempt, while another is to come or under way

    @property
    def report(self) -> Report | None:
        return None

    async def run(self) -> None:
        try:
            await self._run()
            self._state = "failed" if self.report and self.report.failed else "ready"
        except StagerError as error:
            self._state, self.error = "failed", error
        except BaseException:
            self._state = "stopped"
            raise
        finally:
            self.has_taken.set()

    async def recheck(self) -> None:
        """A dataset may be lost while the others are still being staged."""
        if self._state == "ready":
            try:
                standing = await in_thread(look, self.dest)
            except StagerError as error:
                standing = Standing(trouble=error)
            if standing.trouble or not (standing.ready or standing.is_under_way):
                self._state = "failed"
                self.error = standing.trouble or StagerError(
                    "It was ready, but has been removed or unmounted. Run the hook again."
                )

    @property
    def missing(self) -> int:
        return self.report.missing if self.report else 0

    @abc.abstractmethod
    def progress(self) -> Progress: ...

    def outcome(self) -> DatasetOutcome:
        progress, codes = self.progress(), {"ready": 0, "failed": 1}
        return DatasetOutcome(
            dest=self.dest,
            mode=self._table["mode"],
            state=self._state,
            exit_code=self.error.exit_code if self.error else codes.get(self._state),
            error=str(self.error) if self.error else None,
            files=progress.files,
            bytes=progress.bytes,
            missing=self.missing,
            report=self.report,
        )

    @abc.abstractmethod
    async def _run(self) -> None: ...

    @abc.abstractmethod
    async def _attempt(self) -> None: ...

    async def _take_turn(self) -> None:
        await self.turn.take()

    async def _take_turn_and_persist(self, disk: str) -> None:
        """`disk` is the folder that the data goes to."""
        try:
            async with deadline(self._schedule.timeout):
                if self.may_take:
                    await self.may_take.wait()
                await self._take_turn()
                self.has_taken.set()
                require_mount(disk, self._table.get("require_mount", False))
                await sleep_until(self._schedule.start_at)
                await self._persist()
        except UnavailableError as error:
            if self._trouble:  # so it is the timeout that passed
                raise UnavailableError(f"{error} Before that: {self._trouble}") from None
            raise

    async def _persist(self) -> None:
        rests = pauses(self._schedule.retry_until)
        while True:
            error = None
            try:
                await self._attempt()
            except StagerError as ending:
                error = ending
            trouble = None if self.turn.adopted else passing_trouble(error, self.report)
            if trouble is None or (pause := next(rests, None)) is None:
                self._trouble = ""
                if error:
                    raise error
                return
            self._trouble = trouble
            log.warning("%s: trying again in %.0f s. %s", self.dest, pause, trouble)
            await asyncio.sleep(pause)


class _Download(HookJob):
    def __init__(self, table: dict[str, Any], session: Session, schedule: Deadlines) -> None:
        super().__init__(table, session, schedule)
        source, config, table = (
            table["source"],
            table["config"],
            table | {"timeout": schedule.timeout},
        )
        if table["mode"] == "restore":
            self._job: DownloadJob = RestoreJob(
                source, self.dest, only(RestoreOptions, table), config
            )
        else:
            options = Options(DownloadOptions, only(DownloadOptions, table))
            self._job = DownloadJob(source, self.dest, options, config=config)
        self.turn = self._job.turn

    @property
    def report(self) -> Report | None:
        return self._job.report

    def progress(self) -> Progress:
        progress = self._job.progress()
        return progress if self._state == "running" else replace(progress, state="running")

    def outcome(self) -> DatasetOutcome:
        return replace(super().outcome(), job=self._job.activity.job)

    async def _run(self) -> None:
        async with self._job:
            await self._take_turn_and_persist(self.dest)

    async def _attempt(self) -> None:
        await self._job.attempt(self._session)


class _Mount(HookJob):
    """Ranks take turns in the folder that the mount is going to cover."""

    def __init__(self, table: dict[str, Any], session: Session, schedule: Deadlines) -> None:
        super().__init__(table, session, schedule)
        is_public = os.geteuid() == 0 and not current_umask() & stat.S_IROTH
        keywords = {"allow_other": is_public} | only(MountOptions, table)
        self._options = Options(MountOptions, keywords)
        self.turn = Turn(self.dest, arguments_key(table["source"], self._options))
        self._ready: Ready | None = None

    @property
    def missing(self) -> int:
        return self._ready.missing if self._ready else 0

    def progress(self) -> Progress:
        files = self._ready.files if self._ready else None
        return Progress(files or 0, files)

    async def _run(self) -> None:
        try:
            await self._take_turn_and_persist(self._table.get("cache_dir", self.dest))
        except BaseException as error:
            self.turn.finish(None, error)
            if isinstance(error, StagerError):
                await in_thread(hold_mount, self.dest, error)
            raise
        self.turn.finish(None, None)

    async def _take_turn(self) -> None:
        await self._withdraw_other_mount()
        try:
            if not self._is_covered():
                await self.turn.take()
        except StagerError:
            if not self._is_covered():  # or else another rank has mounted it just now
                raise

    async def _withdraw_other_mount(self) -> None:
        """It would pass for ready while this one is being made. It stays readable until then."""
        table = self._table
        with contextlib.suppress(StagerError):  # the attempt meets the same, and tries again
            found = await in_thread(look, self.dest)
            if found.trouble:  # this run decides anew
                await in_thread(hold_mount, self.dest, None)
            elif found.ready and self._is_covered():
                wanted = Expectation(table["source"], table, table)
                differs = await wanted.difference(found.ready, found)
                if differs and await in_thread(look, self.dest) == found:
                    await in_thread(hold_mount, self.dest, None)

    def _is_covered(self) -> bool:
        return bool(mount_table.own_layers(mount_table.real_path(self.dest)))

    async def _attempt(self) -> None:
        if self.turn.adopted:
            raise self.turn.adopted.as_error()
        await start_daemon(self._table["source"], self.dest, self._options, replace=True)
        while (standing := await in_thread(look, self.dest)).is_under_way and self._is_covered():
            await asyncio.sleep(_POLL_SECONDS)
        if standing.ready is None:
            raise standing.trouble or StagerError("It was unmounted before it was ready.")
        self._ready = standing.ready


async def run_hook(config: Config, timeout: float | None, progress: ProgressOption) -> HookReport:
    settings, now = config.settings, monotonic()
    timeout = timeout or settings.get("timeout")
    schedule = Deadlines(
        start_at=now + random.uniform(0, settings.get("jitter", _JITTER_SECONDS)),
        retry_until=now + settings.get("retry_for", timeout or _RETRY_SECONDS),
        timeout=timeout,
    )
    with umask(settings.get("umask")):  # it also decides who may read a mount
        dests = [table["dest"] for table in config.datasets]
        async with recording_refusal(lambda: dests):
            session = Session(Options(ConnectionOptions, only(ConnectionOptions, settings)))
            jobs = hook_jobs(config, session, schedule)
    files = StatusFiles(settings)

    def publish() -> HookReport:
        report = HookReport([job.outcome() for job in jobs])
        files.write(report)
        ready = sum(dataset.state == "ready" for dataset in report.datasets)
        notify(f"{ready} of {plural(len(jobs), 'dataset')} ready")
        return report

    async def recheck() -> None:
        for job in jobs:
            await job.recheck()

    async def publish_often() -> None:
        while True:
            publish()
            await asyncio.sleep(_PUBLISH_SECONDS)
            await recheck()

    with umask(settings.get("umask")):
        publishing = asyncio.create_task(publish_often())
        try:
            async with (
                reporting(progress, lambda: _together([job.progress() for job in jobs])),
                session,
                asyncio.TaskGroup() as group,
            ):
                for job in jobs:
                    group.create_task(job.run())
            await recheck()
        finally:
            await cancel_and_wait(publishing)
            report = publish()
            start_monitor(files, report)
    if ended := [(job.dest, job.error) for job in jobs if job.error]:
        error = type(ended[0][1])("\n".join(f"{dest}: {error}" for dest, error in ended))
        error.report = report
        notify(str(error))
        raise error
    if report.ready:
        notify(f"{plural(len(jobs), 'dataset')} ready", ready=True)
    return report


def _together(parts: list[Progress]) -> Progress:
    def total(counts: list[int | None]) -> int | None:
        return None if None in counts else sum(filter(None, counts))

    return replace(
        next((part for part in parts if part.state != "running"), parts[0]),
        files=sum(part.files for part in parts),
        total_files=total([part.total_files for part in parts]),
        bytes=sum(part.bytes for part in parts),
        total_bytes=total([part.total_bytes for part in parts]),
        failed=sum(part.failed for part in parts),
    )


_LONGEST_PAUSE = 30.0
# A new role reaches Azure's servers one by one, so some files may be refused while others pass.
_MAY_PASS = (
    Cause.FORBIDDEN,
    Cause.CREDENTIALS,
    Cause.UNREACHABLE,
    Cause.NETWORK,
    Cause.STALLED,
    Cause.THROTTLED,
    Cause.SERVER_ERROR,
)


def passing_trouble(error: StagerError | None, report: Report | None) -> str | None:
    """What went wrong in an attempt, if late DNS, a late identity or a late role could be why."""
    if isinstance(error, RejectedError):
        return None
    if error is not None:
        return str(error) if isinstance(error, CredentialError | UnavailableError) else None
    failures = report.failures if report else []
    return next((failure.detail for failure in failures if failure.cause in _MAY_PASS), None)


def pauses(until: float) -> Iterator[float]:
    """Seconds to rest before each further attempt. The last attempt starts at `until`."""
    longest = 1.0
    while (left := until - monotonic()) > 0:
        yield min(left, longest * random.uniform(0.5, 1))
        longest = min(2 * longest, _LONGEST_PAUSE)


async def sleep_until(moment: float) -> None:
    await asyncio.sleep(max(0, moment - monotonic()))


def require_mount(path: str, volume: bool | str) -> None:
    """Refuse a `path` that would fill the OS disk."""
    if isinstance(volume, str):
        if not os.path.ismount(os.path.realpath(volume)):
            raise DiskError(
                f"No volume is mounted at {volume}, so {path} would fill the OS disk. "
                "Mount the volume first, or remove require_mount."
            )
    elif volume:
        existing = os.path.realpath(path)
        while not os.path.exists(existing):
            existing = os.path.dirname(existing)
        if os.stat(existing).st_dev == os.stat("/").st_dev:
            raise DiskError(
                f"{path} is on the OS disk. Mount its volume first, or remove require_mount."
            )


def current_umask() -> int:
    os.umask(mask := os.umask(0o077))  # it can be read only by setting it
    return mask


@contextlib.contextmanager
def umask(octal: str | None) -> Iterator[None]:
    """Without a config's own, the caller's holds."""
    before = os.umask(current_umask() if octal is None else int(octal, 8))
    try:
        yield
    finally:
        os.umask(before)


def notify(status: str, *, ready: bool = False) -> None:
    """Tell systemd, if it started this process. One line only, since each line is an order."""
    if not (address := os.environ.get("NOTIFY_SOCKET", "")).startswith(("/", "@")):
        return
    message = f"STATUS={' '.join(status.split())[:500]}"
    if ready:
        message += "\nREADY=1"
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel:
        channel.settimeout(5 if ready else 0)
        channel.sendto(
            message.encode(errors="replace"), address if address[0] == "/" else f"\0{address[1:]}"
        )


_LOOK_SECONDS = 1.0


async def supervise(config: Config, report: HookReport, timeout: float | None) -> NoReturn:
    """It ends only with the error of a mount that cannot be made again."""
    # The run that mounts again covers only some datasets, so it must not write the status files.
    settings = {
        key: value
        for key, value in config.settings.items()
        if key not in ("status_file", "prometheus_file")
    }
    mounts = [dataset for dataset in report.datasets if dataset.mode == "mount"]
    while True:
        await asyncio.sleep(_LOOK_SECONDS)
        current = [await in_thread(as_it_stands, dataset) for dataset in mounts]
        # One that a later run has made not ready is alive, and this config must not undo that.
        current = [dataset for dataset in current if not (dataset.mount and dataset.mount.hold)]
        if lost := [dataset.dest for dataset in current if dataset.state in ("failed", "stopped")]:
            log.warning("Mounting %s again.", ", ".join(lost))
            tables = [table for table in config.datasets if table["dest"] in lost]
            await run_hook(replace(config, settings=settings, datasets=tables), timeout, False)
            files = StatusFiles(config.settings)
            with umask(settings.get("umask")):
                files.write(HookReport([await in_thread(as_it_stands, d) for d in report.datasets]))
                start_monitor(files, report)


_NAMES_TRIED = 10


@dataclass(frozen=True)
class HookCheck(HookReport):
    """Each dataset's state is "checked" or "failed". None is ready, since nothing is staged."""

    @property
    def exit_code(self) -> int:
        return next((dataset.exit_code or 1 for dataset in self.datasets if dataset.error), 0)


async def check_hook(config: Config, timeout: float | None) -> HookCheck:
    """Every dataset is checked, and the first one's error is raised with them all."""
    settings, outcomes, errors = config.settings, [], []
    for key in ("status_file", "prometheus_file"):
        if key in settings:
            _require_writable(os.path.dirname(settings[key]))
    connection = only(ConnectionOptions, settings)
    async with deadline(timeout), Session(Options(ConnectionOptions, connection)) as session:
        for table in config.datasets:
            place = {"dest": table["dest"], "mode": table["mode"]}
            try:
                _check_node(table)
                refuse_moving_shards(config, table)
                if table["mode"] == "restore":
                    records = await Records.open(session, table["source"])
                    await records.choose(table.get("name"), if_any=table.get("if_any", False))
                else:
                    # Which share is this node's is known only once the job runs.
                    options = Options(SourceOptions, only(SourceOptions, connection | table))
                    whole = options.replace(shard=None, sample=None)
                    await _check_source(await session.open_subset(table["source"], whole))
            except StagerError as error:
                errors.append(error)
                outcomes.append(
                    DatasetOutcome(
                        **place, state="failed", exit_code=error.exit_code, error=str(error)
                    )
                )
            else:
                outcomes.append(DatasetOutcome(**place, state="checked", exit_code=0))
    report = HookCheck(outcomes)
    if errors:
        ending = type(errors[0])("\n".join(f"{o.dest}: {o.error}" for o in outcomes if o.error))
        ending.report = report
        raise ending
    return report


def _check_node(table: dict[str, Any]) -> None:
    dest, disk = table["dest"], table["dest"]
    if table["mode"] == "mount":
        from stager.reading.fuse.kernel import require_fuse

        require_fuse()
        disk = table.get("cache_dir", dest)
    elif table.get("replicate"):
        from stager.peers.joining import check_needs

        check_needs(Options(DownloadOptions, only(DownloadOptions, table)))
    require_mount(disk, table.get("require_mount", False))
    if "cache_dir" in table:
        _require_writable(table["cache_dir"])
    if table["mode"] != "mount" or not mount_table.own_layers(mount_table.real_path(dest)):
        _require_writable(written_folder(table))


def _require_writable(folder: str) -> None:
    existing = nearest_existing(folder)
    if not os.path.isdir(existing):
        raise UsageError(f"{existing} is not a folder. Choose another place.")
    if not os.access(existing, os.W_OK | os.X_OK):
        raise DiskError(f"This user cannot write to {existing}. Check as the user of the hook.")


async def _check_source(subset: Subset) -> None:
    first: list[Entry] = []
    async with aclosing(subset.entries().batches()) as batches:
        async for batch in batches:
            first += batch[: _NAMES_TRIED - len(first)]
            if subset.names is None:  # a list is read to its end, where a fault may lie
                break
    reasons = []
    for entry in first:
        if entry.problem:
            reasons.append(unusable(entry).detail)
            continue
        try:
            await probe(subset.engine, subset.store, entry)
        except RequestError as error:
            if error.cause is Cause.FORBIDDEN:
                raise error.ending(f"read {subset.store.url}") from None
            reasons.append(error.detail)
        else:
            return
    if first:
        raise UsageError(
            f"None of the first names can be read from {subset.store.url}. One is "
            f"{first[0].path[:200]!r}: {reasons[0]} Names are relative to the source."
        )

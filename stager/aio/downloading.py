"""`download`."""

import asyncio
import contextlib
import os
from typing import Literal, Unpack

from stager.aio.options import Place, SourceOptions, deadline, refuse_unknown
from stager.aio.session import Session
from stager.errors import StagerError, UsageError
from stager.progress import Progress, ProgressOption, log, reporting
from stager.sources.dataset import Dataset
from stager.staging.folder import Folder
from stager.staging.report import Report
from stager.staging.run import Staging, StagingOptions

_MAX_PROCESSES = 256


async def download(
    source: Place,
    dest: Place,
    *,
    prune: bool = False,
    checksum: bool = True,
    timeout: float | None = None,
    processes: int | Literal["auto"] = "auto",
    progress: ProgressOption = True,
    **options: Unpack[SourceOptions],
) -> Report:
    """Stage the selected files of `source` at `dest/name`, skipping those already right.

    `files` is a list file or any iterable of names; the other options are named after the
    command's flags. Files that fail are in the report, and the rest are staged. What ends the
    whole download raises a `StagerError`.
    """
    refuse_unknown(options, SourceOptions)
    job = DownloadJob(dest, staging_options(prune, checksum, processes))
    try:
        async with (
            deadline(timeout),
            reporting(progress, job.progress),
            Session(options) as session,
        ):
            report = await job.run(await session.open_dataset(source, options))
    except StagerError as error:
        error.report = job.report
        raise
    if report.failed:
        log.warning(
            "%d of %d files failed: see %s", report.failed, report.files, report.failures_file
        )
    return report


def staging_options(prune: bool, checksum: bool, processes: int | str) -> StagingOptions:
    if processes == "auto":
        return StagingOptions(prune, checksum, None)
    count = int(processes) if isinstance(processes, str) and processes.isdecimal() else processes
    if type(count) is not int or not 1 <= count <= _MAX_PROCESSES:
        raise UsageError(f"--processes takes auto or 1 to {_MAX_PROCESSES}, not {processes!r}.")
    return StagingOptions(prune, checksum, count)


class DownloadJob:
    """Waits for its turn at the folder, then stages a dataset there."""

    def __init__(self, dest: Place, options: StagingOptions) -> None:
        if not os.fspath(dest) or "://" in os.fspath(dest):
            raise UsageError("DEST must be a local folder. SOURCE comes first, then DEST.")
        self.report: Report | None = None  # also of a run that was cut short
        self._dest = os.path.expanduser(dest)
        self._options = options
        self._staging: Staging | None = None
        self._waiting = False

    def progress(self) -> Progress:
        if self._waiting:
            return Progress(state="waiting", detail="another run is using the folder")
        return self._staging.progress() if self._staging else Progress()

    async def run(self, dataset: Dataset) -> Report:
        source = os.path.realpath(dataset.store.url) + "/"
        if dataset.store.url.startswith("/") and f"{os.path.realpath(self._dest)}/".startswith(
            source
        ):
            raise UsageError("DEST is inside SOURCE. Choose a folder outside it.")
        with contextlib.closing(Folder(self._dest)) as folder:
            while not folder.try_lock():
                self._waiting = True
                await asyncio.sleep(0.1)
            self._waiting = False
            self._staging = Staging(dataset, folder, self._options)
            try:
                self.report = await self._staging.run()
            except BaseException:
                self.report = self._staging.report()
                raise
        return self.report

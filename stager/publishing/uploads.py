"""`upload`: one pass, or a pass every so often and a last one."""

import asyncio
import os
import posixpath
from dataclasses import dataclass, field
from time import monotonic

from stager.engine.activity import Activity
from stager.engine.engine import Engine
from stager.errors import CredentialError, StagerError, UnavailableError, UsageError
from stager.files import Place
from stager.formats import Result
from stager.options import Options, place_text
from stager.progress import Progress, log, reporting
from stager.publishing.local_files import Finder
from stager.publishing.uploader import Pass, Uploader, require_blob_url
from stager.redaction import redact
from stager.sources.failures import Failure, in_list_order
from stager.sources.patterns import split_name
from stager.sources.request import Address
from stager.sources.session import Session
from stager.storage.urls import scheme_of
from stager.threads import deadline
from stager.units import format_size, plural

_STOP_POLL_SECONDS = 0.05
_GRACE_SECONDS = 15.0  # half of the notice that a spot node gets
_GRACE_PAUSE_SECONDS = 0.5


@dataclass(frozen=True, kw_only=True)
class UploadReport(Result):
    """`files`, `skipped` and the failures are those of the last pass. The rest count all passes."""

    source: str
    url: str  # of the folder in storage
    dry_run: bool
    files: int
    uploaded: int  # in a dry run, how many would be
    skipped: int
    failed: int
    bytes: int
    passes: int
    seconds: float
    requests: int
    throttled: int
    names: list[str] = field(repr=False)  # of the files uploaded
    failures: list[Failure] = field(repr=False)


async def upload_files(source: Place, url: Place, options: Options) -> UploadReport:
    path, target = place_text(source, "FOLDER"), place_text(url, "URL")
    if not scheme_of(path):  # or the two are swapped, which is told below
        require_blob_url(target)
    if options.dry_run and options.every:
        raise UsageError("--dry-run looks once, and --every keeps sending. Give either.")
    async with deadline(options.timeout):
        if options.every and not (scheme_of(path) or os.path.lexists(path)):
            # A job may start its uploader before training has made the folder.
            log.warning("There is no %s yet. It is sent once it is there.", redact(path))
            while not (os.path.lexists(path) or _is_stopped(options)):
                await asyncio.sleep(_STOP_POLL_SECONDS)
        return await _upload(path, target, options)


async def _upload(path: str, target: str, options: Options) -> UploadReport:
    if not os.path.isdir(path) and not os.path.isfile(path):
        raise UsageError(
            f"{redact(path)!r} is not a local folder or file. That comes first, then the URL."
        )
    name = None if os.path.isdir(path) else os.path.basename(path)
    if name and (split := split_name(target)) and _names_a_file(split.rest, name):
        target, name = split
    finder = Finder(os.path.abspath(path), name, options)
    async with Session(options) as session:
        engine, store = Engine(session.limiter), await session.open_store(Address(target))
        upload = _Upload(Uploader(session, engine, store, finder, options), options)
        try:
            with Activity("upload", finder.path, target, upload.progress) as activity:
                activity.engine = engine
                await upload.run(activity)
        except StagerError as error:
            error.report = upload.report()
            raise
        return upload.report()


def _is_stopped(options: Options) -> bool:
    return options.stop is not None and bool(options.stop.is_set())


def _names_a_file(last_part: str, name: str) -> bool:
    """A URL is a folder, unless it ends in the file's name or in its extension."""
    extension = posixpath.splitext(name)[1]
    return last_part == name or bool(extension and last_part.endswith(extension))


class _Upload:
    def __init__(self, uploader: Uploader, options: Options) -> None:
        self._uploader = uploader
        self._options = options
        self._latest = Pass(uploader, dry_run=options.dry_run)
        self._names: set[str] = set()
        self._passes = self._uploaded = 0
        self._started = monotonic()

    def progress(self) -> Progress:
        return self._latest.progress()

    async def run(self, activity: Activity) -> None:
        options = self._options
        self._uploader.can_wait = True
        while options.every and not _is_stopped(options):
            due = monotonic() + options.every
            activity.note_failure(await self._pass_that_may_fail())
            while monotonic() < due and not _is_stopped(options):
                await asyncio.sleep(_STOP_POLL_SECONDS)
        self._uploader.can_wait = False
        gives_up_at = monotonic() + (_GRACE_SECONDS if options.every else 0)
        await self._pass()
        # Only now, so that the newest files do not wait for a long listing.
        if self._passes > 1 and await self._uploader.forget_changed_blobs():
            await self._pass()
        # The signal that stops us may also have told the trainer to save a last checkpoint.
        while self._latest.met_a_writer and monotonic() < gives_up_at:
            await asyncio.sleep(_GRACE_PAUSE_SECONDS)
            await self._pass()
        if not self._latest.files and not options.every:
            raise UsageError(
                f"Found no files to upload in {self._uploader.finder.path}. "
                "Check any --include and --exclude."
            )

    async def _pass_that_may_fail(self) -> StagerError | None:
        """Trouble that may pass does not end the upload. A credential that never worked does."""
        try:
            await self._pass()
        except (UnavailableError, CredentialError) as error:
            if isinstance(error, CredentialError) and not self._uploader.in_storage:
                raise
            log.warning("The next pass will try again. %s", error)
            return error
        if failures := self._latest.failures:
            first, count = failures[0], plural(len(failures), "file")
            log.warning("%s not sent in this pass, such as %r: %s", count, first.path, first.detail)
        return None

    async def _pass(self) -> None:
        self._passes += 1
        self._latest = latest = Pass(self._uploader, dry_run=self._options.dry_run)
        try:
            async with reporting(self._options.progress, latest.progress):
                await latest.run()
        finally:
            self._uploaded += len(latest.uploaded)
            self._names.update(latest.uploaded)
        size = format_size(sum(latest.uploaded.values()))
        log.info("Pass %d: %s (%s).", self._passes, plural(len(latest.uploaded), "new file"), size)

    def report(self) -> UploadReport:
        latest, uploader, dry_run = self._latest, self._uploader, self._options.dry_run
        return UploadReport(
            source=uploader.finder.path,
            url=uploader.store.url,
            dry_run=dry_run,
            files=latest.files or 0,
            uploaded=self._uploaded,
            skipped=len(latest.skipped),
            failed=len(latest.failures),
            bytes=sum(latest.uploaded.values()) if dry_run else uploader.writer.sent,
            passes=self._passes,
            seconds=round(monotonic() - self._started, 3),
            requests=uploader.engine.requests,
            throttled=uploader.engine.throttled,
            names=sorted(self._names),
            failures=in_list_order(latest.failures),
        )

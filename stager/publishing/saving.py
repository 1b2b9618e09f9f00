"""`checkpoint save`: claim a place in an attempt, upload, and pin what was uploaded."""

import asyncio
import functools
import io
import os
import threading
from collections import defaultdict
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from time import monotonic
from typing import Unpack

from stager.blocking import run
from stager.engine.activity import Activity
from stager.errors import StagerError, UsageError
from stager.files import Place, is_within
from stager.formats import Result
from stager.launchers import detect_shard
from stager.options import Options, SaveOptions
from stager.progress import Progress, log, reporting
from stager.publishing import attempts, owners, runs
from stager.publishing.checkpoints import (
    Attempt,
    DamagedError,
    Records,
    numbers_in,
    without_numbers,
)
from stager.publishing.joining import KEEP_IN_STEP, Joiner
from stager.publishing.local_checkpoint import LocalCheckpoint
from stager.publishing.uploader import Pass, Uploader
from stager.selection.entry import Entry
from stager.selection.manifest_format import write_manifest
from stager.selection.shards import Shard
from stager.sources.request import request_hash
from stager.sources.session import Session
from stager.storage.access import with_lasting_sas_file
from stager.storage.base import CHECKPOINT_FLAG, RequestError
from stager.threads import deadline, in_thread

_AS_RESTORED = "as-restored"
_POLL_SECONDS = 0.05


@dataclass(frozen=True, kw_only=True)
class SaveReport(Result):
    name: str
    url: str | None  # of the folder that holds its blobs. None if `keep` has deleted these files
    shard: str | None
    whole: bool  # false while other nodes have yet to save theirs
    files: int  # this node's
    bytes: int  # sent by this run
    deleted: list[str]  # the checkpoints that `keep` deleted
    seconds: float
    requests: int
    throttled: int


# By process, each with its folder.
_background: defaultdict[int, list[tuple[Future[SaveReport], str]]] = defaultdict(list)


@functools.cache
def _saving_thread(process: int) -> ThreadPoolExecutor:
    """A process's saves run one at a time, so that the last to be started is the newest."""
    thread = ThreadPoolExecutor(1, "stager-save")
    # Python would wait for it only after it has closed the thread pools that a sign-in may need.
    threading._register_atexit(thread.shutdown)  # type: ignore[attr-defined]
    return thread


def background_saves(folder: str = "/") -> list[Future[SaveReport]]:
    """Those that read from `folder`."""
    saves = _background[os.getpid()]
    return [save for save, read in saves if is_within(read, folder) or is_within(folder, read)]


async def until_ended(saves: list[Future[SaveReport]]) -> None:
    while not all(each.done() for each in saves):
        await asyncio.sleep(_POLL_SECONDS)


async def save(
    local: LocalCheckpoint, url: Place, options: Options, earlier: list[Future[SaveReport]]
) -> SaveReport:
    """The `earlier` saves must end first, or one of them would become the newest."""
    saving = _Save(local, options)
    async with (
        deadline(options.timeout),
        reporting(options.progress, saving.progress),
        Session(options) as session,
    ):
        await until_ended(earlier)
        return await saving.run(session, url)


class _Save:
    def __init__(self, local: LocalCheckpoint, options: Options) -> None:
        self._local = local
        self._options = options
        given = detect_shard(os.environ) if options.shard == "auto" else options.shard
        self._shard: Shard = given or Shard(0, 1)
        if not local.files and self._shard.count == 1:
            raise UsageError(f"Found no files in {local.path}. Check any --include and --exclude.")
        if self._shard.count == 1:
            local.require_all_parts()
        # Nodes that were numbered by hand may each be a job of their own.
        launched = "" if options.attempt and options.shard != "auto" else runs.job_of(os.environ)
        job = " ".join(filter(None, (launched, options.attempt)))
        self._job = "" if self._shard.count == 1 else job
        self._pass: Pass | None = None
        self._sent = 0
        self._takes_turns = False

    def progress(self) -> Progress:
        return self._pass.progress() if self._pass else Progress(total_files=len(self._local.files))

    async def run(self, session: Session, url: Place) -> SaveReport:
        started, options, name = monotonic(), self._options, self._local.name
        self._session = session
        self._records = records = await Records.at(session, url)
        self._writer = records.store.open_writer(records.engine.call)
        session.push_async_callback(self._writer.close)
        # Under the run's URL, so that the next save takes the place of one that was killed.
        activity = Activity("upload", self._local.path, records.store.url, self.progress)
        session.enter_context(activity).engine = records.engine
        self._key = records.store.url, self._local.path, str(self._shard)
        tried = runs.note_try(records.store.url, self._job, self._local.path, str(self._shard))
        await records.load(session, url)
        await in_thread(self._local.require_whole)
        restore = await in_thread(owners.restore_in, self._local.path)
        names = {file.name for file in self._local.files}
        self._local.leave_out(owners.not_own(restore, names, self._shard))
        sizes = {file.name: file.stamp.size for file in self._local.files}
        is_as_restored = not options.attempt and owners.is_as_restored(restore, sizes, self._shard)
        if is_as_restored:  # only nodes whose files are all of the restored step may join
            self._job = f"{self._job} {_AS_RESTORED}".strip()
        times = self._local.asked, self._local.written(), tried
        self._times = await in_thread(runs.times_of, records, self._local.path, *times)
        self._claim = self._local.claim(self._times.restarted)
        if await self._is_outlived():
            log.warning(
                "%r was saved before, and has given way to newer checkpoints. To make it the "
                "newest again, `touch` one of its files.",
                name,
            )
            return self._report(None, False, [], started)
        try:
            attempt = await self._already_saved() or await self._save()
        except RequestError as error:
            raise error.ending(f"save {name!r} in {records.store.url}") from None
        deleted = []
        if attempt.is_complete:
            await records.checked_files(attempt)
            newest = records.newest_first()[0]
            if (self._sent or not self._local.files) and newest.prefix != attempt.prefix:
                log.warning(
                    "%r counts as older than %r. To make it the newest, `touch` one of its files "
                    "and save it again.",
                    *(name, newest.name),
                )
        elif is_as_restored:
            log.warning(
                "These files are as they were restored, so %r is whole only if all nodes' are. If "
                "they belong with other nodes' newer files, give all nodes --attempt STEP.",
                name,
            )
        elif self._takes_turns:
            raise StagerError(
                f"The last three saves up to {name!r} made no checkpoint: {KEEP_IN_STEP}."
            )
        elif attempts.are_fruitless(attempts.tried(records, name, self._shard.count, self._job)):
            log.warning("The last saves of %r made no checkpoint. Check the other nodes.", name)
        if attempt.is_complete and options.keep:
            try:
                written = max(attempt.header.written, self._times.written)
                deleted = await attempts.keep_newest(
                    records, self._writer, options.keep, attempt, written
                )
            except RequestError as error:
                raise error.ending(f"delete older checkpoints, though {name!r} is saved") from None
        return self._report(records.url_of(attempt), attempt.is_complete, deleted, started)

    def _report(
        self, url: str | None, whole: bool, deleted: list[str], started: float
    ) -> SaveReport:
        return SaveReport(
            name=self._local.name,
            url=url,
            shard=self._options.shard and str(self._shard),
            whole=whole,
            files=len(self._local.files),
            bytes=self._sent,
            deleted=deleted,
            seconds=round(monotonic() - started, 3),
            requests=self._records.engine.requests,
            throttled=self._records.engine.throttled,
        )

    async def _is_outlived(self) -> bool:
        """Whether storage has had these very files, and now has a later step that is whole."""
        records, local, url = self._records, self._local, self._records.store.url
        kind, written = without_numbers(local.name), self._times.written
        later = [
            each.name
            for each in records.newest_first()
            if each.name != local.name
            and without_numbers(each.name) == kind
            and each.header.began > written
            # A `chmod -R` leaves the times in any order.
            and (each.header.written > written or numbers_in(each.name) > numbers_in(local.name))
        ]
        if not (local.files and later):
            return False
        is_restored = any(at >= local.written() for at in runs.restored_from(url, Path(local.path)))
        is_deleted = all(each.name != local.name for each in records.attempts)
        if is_restored or (is_deleted and runs.last_save(*self._key).stamp == self._claim.content):
            for name in later:
                if await anext(records.whole(name), None):
                    return True
        return False

    async def _already_saved(self) -> Attempt | None:
        """The attempt in which this node has finished saving these very files."""
        records, (node, nodes) = self._records, self._shard
        tried = attempts.tried(records, self._local.name, nodes, self._job)
        own = [attempt for attempt in tried if node in attempt.claims]
        if not own or node not in (attempt := own[-1]).manifests:
            return None
        if not attempt.is_complete and attempt is not tried[-1]:
            return None  # the others have gone on to a newer one
        if attempt.is_complete and not self._local.files:
            return None  # having no files looks the same each time, and the others need its record
        claim = await records.claim(attempt, node)
        if claim is None or claim.content != self._claim.content:
            return None
        try:  # times do not show every write, so the bytes are compared too
            pinned = set(await records.pinned(attempt))
        except DamagedError:
            return None
        files, sent = await self._upload(attempt, dry_run=True)
        if sent or not pinned.issuperset(files):
            return None
        if attempt is not tried[-1]:
            # They may be of an earlier step, so they cannot join the other nodes' newer files.
            message = (
                f"These files are unchanged, so they complete no newer save of {attempt.name!r}. "
                "If they belong in it, give all nodes --attempt STEP."
            )
            if attempts.are_fruitless(tried):
                raise StagerError(message)
            log.warning("%s", message)
        return attempt

    async def _save(self) -> Attempt:
        records, writer, local, node = self._records, self._writer, self._local, self._shard.index
        joiner = Joiner(
            records, writer, local.path, self._shard, self._job, self._claim, self._times
        )
        attempt = await joiner.join(is_vouched_for=bool(self._options.attempt))
        self._takes_turns = joiner.takes_turns
        async with attempts.running(records, writer, attempt, node, self._claim):
            files, _ = await self._upload(attempt, dry_run=False)
            manifest = io.BytesIO()
            write_manifest(manifest, records.url_of(attempt), [files])
            await self._look_again(attempt)
            # Files that `--keep` has deleted once must not come back as the newest.
            stamps, earlier = (self._claim.content, request_hash(files)), runs.last_save(*self._key)
            sequence = earlier.sequence if earlier[:2] == stamps else records.next_sequence()
            await writer.create(f"{attempt.prefix}{node}-{sequence}.stager", manifest.getvalue())
        await in_thread(local.note_saved, files)
        runs.note_save(runs.Saved(*stamps, sequence), *self._key)
        return await self._look_again(attempt)

    async def _look_again(self, attempt: Attempt) -> Attempt:
        await self._records.refresh()
        for found in self._records.attempts:
            if (found.prefix, found.header) == (attempt.prefix, attempt.header):
                return found
        raise StagerError(
            f"{attempt.name!r} was deleted while it was being saved, as --keep does once a newer "
            "checkpoint is whole. Save it again if it is still wanted."
        )

    async def _upload(self, attempt: Attempt, *, dry_run: bool) -> tuple[list[Entry], int]:
        """The files, pinned by their content, and how many of them storage lacked."""
        local, session = self._local, self._session
        store = self._records.store.subfolder(f"{attempt.header.folder}/")
        session.push_async_callback(store.close)
        uploader = Uploader(session, self._records.engine, store, local, self._options)
        uploader.writer.flag = CHECKPOINT_FLAG
        self._pass = upload = Pass(uploader, dry_run=dry_run)
        await upload.run()
        await in_thread(local.find)
        for failure in upload.failures:
            raise local.not_saved(failure.path, failure.detail)
        self._sent += uploader.writer.sent
        blobs = {file.name: uploader.in_storage[file.name].blob for file in local.files}
        files = [Entry(name, blob.size, md5=blob.md5) for name, blob in blobs.items()]
        return files, len(upload.uploaded)


def save_checkpoint_in_background(
    folder: Place, url: Place, **keywords: Unpack[SaveOptions]
) -> Future[SaveReport]:
    """Start `save_checkpoint`, and return at once. The future has its report, or its error.

    Leave the folder as it is until the future is done, or the save fails. Saves run in the order
    in which they were started, and the program waits for them before it exits.
    """
    options = with_lasting_sas_file(Options(SaveOptions, {"progress": False, **keywords}))
    local = LocalCheckpoint(folder, options)  # now, before the trainer can write the next one

    def work(earlier: list[Future[SaveReport]]) -> SaveReport:
        try:
            return run(save(local, url, options, earlier))
        except Exception as error:
            log.error("The save of %r failed. %s", local.name, error)  # nobody may ask the future
            raise

    saves = _background[os.getpid()]
    try:
        future = _saving_thread(os.getpid()).submit(work, [])
    except RuntimeError:  # the main thread has ended, and Python would wait for no other
        future = Future()
        try:
            future.set_result(work(background_saves()))
        except Exception as error:
            future.set_exception(error)
    saves[:] = [*(each for each in saves if not each[0].done()), (future, local.path)]
    return future

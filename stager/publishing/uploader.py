"""Sending the new and changed files of a folder, for `upload` and `checkpoint save`."""

import asyncio
import functools
import mimetypes
import os
import time
from collections.abc import AsyncGenerator, Callable, Collection, Iterable, Iterator
from contextlib import aclosing
from typing import NamedTuple, TypeVar, cast

from stager.engine.engine import Engine
from stager.engine.scheduler import Scheduler
from stager.errors import CredentialError, UsageError
from stager.linux import usable_cores
from stager.options import Options
from stager.progress import Progress, log
from stager.publishing.fetched import Origin
from stager.publishing.known_hashes import KnownHashes
from stager.publishing.local_files import Finder, LocalFile, Unsent, in_waves
from stager.publishing.snapshots import AbandonedError, Snapshot
from stager.redaction import redact
from stager.sources.azureml.urls import DATASTORE_SCHEMES
from stager.sources.failures import Failure
from stager.sources.listing import look_up
from stager.sources.session import Session
from stager.storage.base import CHECKPOINT_FLAG, Cause, RequestError, Store
from stager.storage.blob_writer import BlobWriter
from stager.storage.body import Properties
from stager.storage.content import BLOCK_SIZE
from stager.storage.open_files import Stamp, changing, is_log
from stager.storage.urls import BLOB_SCHEMES, scheme_of
from stager.threads import Budget, in_thread
from stager.units import MIB

T = TypeVar("T")

_ROUNDS = 3  # how often a pass tries a file that keeps changing
_GROUP_FILES = 500
_GROUP_BYTES = 4 * MIB
_READ_AHEAD = 128 * MIB
_MOST_REFUSALS = 16  # in a row, after which the credential is taken to be at fault
_MORE_TYPES = {
    ".gz": "application/gzip",  # never a Content-Encoding, which would have clients unpack it
    ".jsonl": "application/jsonl",
    ".log": "text/plain",
    ".md": "text/markdown",
    ".parquet": "application/vnd.apache.parquet",
    ".toml": "application/toml",
    ".webp": "image/webp",
    ".yaml": "application/yaml",
    ".yml": "application/yaml",
}

_Job = tuple[LocalFile, Snapshot | RequestError | None]  # a large file is opened only when it goes


class Uploaded(NamedTuple):
    blob: Properties
    stamp: Stamp  # of the file when it was read
    is_tracked: bool  # every write changes that stamp


class Uploader:
    """Where a folder's files go, and which of them earlier passes have found or put there."""

    def __init__(
        self, session: Session, engine: Engine, store: Store, finder: Finder, options: Options
    ) -> None:
        self.engine, self.store, self.finder = engine, store, finder
        self.writer = cast("BlobWriter", store.open_writer(engine.call))
        session.push_async_callback(self.writer.close)
        self.hashes = session.enter_context(KnownHashes(finder.path, rehash=options.rehash))
        self.in_storage: dict[str, Uploaded] = {}
        self.seen_unfinished: dict[str, Stamp] = {}
        self.can_wait = False  # another pass will follow

    async def forget_changed_blobs(self) -> bool:
        """Look at storage again. Say whether any blob has since been deleted or replaced."""
        found = await look_up(self.engine, self.store, self.in_storage, list_first=True)
        count = len(self.in_storage)
        for name, now in found.items():
            sent = self.in_storage[name].blob
            if now is None or (now.size, now.md5) != (sent.size, sent.md5):
                del self.in_storage[name]
        return len(self.in_storage) < count


class Pass:
    """One look at the folder, and the sending of what is new or changed."""

    def __init__(self, uploader: Uploader, *, dry_run: bool) -> None:
        self.files: int | None = None
        self.skipped: set[str] = set()
        self.uploaded: dict[str, int] = {}  # with their sizes
        self.met_a_writer = False  # a file is still changing, or went away, perhaps to a new name
        self._uploader = uploader
        self._dry_run = dry_run
        self._is_save = uploader.writer.flag == CHECKPOINT_FLAG
        self._errors: dict[str, RequestError] = {}
        self._tried: dict[str, LocalFile] = {}
        self._first_seen: Collection[str] = ()
        self._growing: set[str] = set()
        self._open: dict[str, LocalFile] = {}  # in storage as far as they go
        self._blobs: dict[str, Properties | None] = {}
        self._unsent = Unsent([], [], [])
        self._memory = Budget(_READ_AHEAD)
        # Each is hashed on one core. More at once would only make all of them finish late.
        self._large_files = asyncio.Semaphore(min(usable_cores() + 1, 8))
        self._bytes_wanted = 0
        self._sent_before, self._reused_before = uploader.writer.sent, uploader.writer.reused
        self._refusals: list[str] = []  # since the last success

    @property
    def failures(self) -> list[Failure]:
        return [Failure(name, None, e.cause.value, e.detail) for name, e in self._errors.items()]

    def progress(self) -> Progress:
        writer = self._uploader.writer
        return Progress(
            files=len(self.uploaded) + len(self.skipped) + len(self._errors),
            total_files=self.files,
            bytes=writer.sent - self._sent_before,
            total_bytes=self._bytes_wanted - (writer.reused - self._reused_before) or None,
            failed=len(self._errors),
            state="throttled" if self._uploader.engine.is_throttled else "running",
        )

    async def run(self) -> None:
        for _ in range(_ROUNDS):
            await self._send_all(await self._find())
            if not any(error.cause is Cause.CHANGED for error in self._errors.values()):
                break
        else:
            self.met_a_writer = True
        if self._refusals and not self.uploaded:
            raise CredentialError(self._refusals[0])

    async def _find(self) -> list[LocalFile]:
        """The files to send now. If any has only just changed, a second look shows what it does.

        A file that changed between the two looks stays behind, unless it is growing like a log:
        it could point to files that the first look came too early for.
        """
        find, began = self._uploader.finder.find, time.time()
        files, problems = await in_thread(find)
        earlier = {file.name: file.stamp for file in files}
        self._first_seen = self._first_seen or earlier
        if wait := max((file.stamp.seconds_to_settle(began) for file in files), default=0):
            await asyncio.sleep(wait)
            began = time.time()
            files, problems = await in_thread(find)
        errors, self._errors = self._errors, problems
        pending, self._growing = [], set()
        for file in files:
            name, _, stamp = file
            if stamp != earlier.get(name) and stamp.seconds_to_settle(began):
                self.met_a_writer = True
                if name in earlier and stamp.grew_from(earlier[name]):
                    self._growing.add(name)
                    pending.append(file)
                elif name in self._first_seen:
                    self._not_sent(file, changing())
            elif self._tried.get(name) == file:
                # A large file would be read again only to find what was found before.
                if name in errors and errors[name].cause is Cause.CHANGED and _is_small(file):
                    pending.append(file)
                elif name in errors:
                    self._errors[name] = errors[name]
            elif not self._is_unchanged(file) or not self._uploader.in_storage[name].is_tracked:
                pending.append(file)
            elif name not in self.uploaded:
                self.skipped.add(name)
        self.files = len({*self.skipped, *self.uploaded, *self._errors, *(f.name for f in pending)})
        return pending

    def _is_unchanged(self, file: LocalFile) -> bool:
        earlier = self._uploader.in_storage.get(file.name)
        return earlier is not None and earlier.stamp == file.stamp

    async def _send_all(self, files: list[LocalFile]) -> None:
        uploader, known = self._uploader, self._uploader.in_storage
        self._tried |= {file.name: file for file in files}
        self._bytes_wanted += sum(file.stamp.size for file in files)
        # A credential may not be allowed to look, so what was sent earlier stands in.
        self._blobs = {file.name: known[file.name].blob for file in files if file.name in known}
        changed = {file.name for file in files if not self._is_unchanged(file)}
        self._blobs |= await look_up(uploader.engine, uploader.store, changed, list_first=True)
        for wave in await in_thread(in_waves, files):
            errors = {self._tried[n]: e for n, e in self._errors.items() if n in self._tried}
            failed = [file for file in errors if not isinstance(errors[file], AbandonedError)]
            self._unsent = Unsent(failed, list(self._open.values()), list(errors.keys() - failed))
            async with aclosing(self._jobs(wave)) as jobs:
                await Scheduler(uploader.engine, self._handle).run(jobs)

    async def _jobs(self, files: list[LocalFile]) -> AsyncGenerator[list[_Job], None]:
        def read(group: list[LocalFile]) -> list[_Job]:
            return [(file, self._prepare(file) if _is_small(file) else None) for file in group]

        for group in in_groups(files, _bytes_held):
            await self._memory.take(sum(map(_bytes_held, group)))
            yield await in_thread(read, group)

    def _prepare(self, file: LocalFile) -> Snapshot | RequestError:
        """All the blocking work before a file is sent, or the reason why it may not be."""
        try:
            blob = self._blobs.get(file.name)
            snapshot = Snapshot(file, blob, is_growing=file.name in self._growing)
            snapshot.compare(self._uploader.hashes)
            if self._is_save and blob and blob.etag and not self._dry_run:
                snapshot.is_stored &= blob.is_of_checkpoint  # only that keeps uploads off it
            if self._is_save and blob and blob.archived:  # which no restore could read
                snapshot.is_stored = False
            self._spare_own_blob(snapshot)
            if not snapshot.is_stored:
                self._spare_checkpoint(snapshot)
                self._note_writer(snapshot)
                snapshot.look_for_end()
                snapshot.check_may_replace()
                self._hold_back_pointer(snapshot)
                snapshot.wait_for_unseen_writer(can_wait=self._uploader.can_wait)
        except RequestError as error:
            return error
        return snapshot

    def _spare_own_blob(self, snapshot: Snapshot) -> None:
        """A file that stager fetched from this very blob must not undo a later change of it."""
        name, blob, uploader = snapshot.file.name, snapshot.blob, self._uploader
        url, etag, crc32 = uploader.finder.copies_of.get(name, Origin(""))
        if snapshot.is_stored or blob is None or url != uploader.store.url + name:
            return
        if etag is None:
            snapshot.is_stored = True
        elif blob.etag not in (etag, "") and (crc32 is None or snapshot.has_crc32(crc32)):
            way = "`touch` it to replace" if crc32 is None else "delete"
            raise RequestError(
                Cause.REJECTED,
                "Its blob has changed since it was downloaded, and it has not. Download it again, "
                f"or {way} the blob.",
            )

    def _spare_checkpoint(self, snapshot: Snapshot) -> None:
        if snapshot.blob and snapshot.blob.is_of_checkpoint and not self._is_save:
            raise RequestError(
                Cause.REJECTED,
                "Its blob is part of a checkpoint, which replacing it would spoil. Leave the "
                "checkpoint's folder out with --exclude, or upload to another URL.",
            )

    def _note_writer(self, snapshot: Snapshot) -> None:
        """A writer that has gone without another write, far short of the blob, was killed."""
        name, seen = snapshot.file.name, self._uploader.seen_unfinished
        if snapshot.is_unfinished:
            seen[name] = snapshot.stamp
        elif seen.get(name) == snapshot.stamp and snapshot.may_lack_batches:
            raise RequestError(
                Cause.CHANGED,
                "Its writer stopped while it was much shorter than its blob. If it is finished, "
                "`touch` it.",
            )

    def _hold_back_pointer(self, snapshot: Snapshot) -> None:
        file, blob, data = snapshot.file, snapshot.blob, snapshot.data
        if data is None or not (other := self._unsent.holding_back(file, data)):
            return
        has_gained_lines = blob and data.endswith(b"\n", 0, blob.size) and snapshot.extends_blob()
        if snapshot.is_unfinished or is_log(file.name) or has_gained_lines:  # it is no pointer
            return
        error = self._errors.get(other.name)
        raise RequestError(
            error.cause if error else Cause.CHANGED,
            f"It waits for {other.name!r}, which was written before it and is "
            + ("not uploaded." if error else "still open. Upload again once that is closed."),
        )

    async def _handle(self, job: _Job) -> None:
        file, prepared = job
        if prepared is None:
            async with self._large_files:
                return await self._handle((file, await in_thread(self._prepare, file)))
        try:
            while not isinstance(prepared, RequestError):
                if prepared.is_stored or self._dry_run or await self._upload(file.name, prepared):
                    return self._done(file, prepared)
                prepared = await in_thread(self._prepare, file)
            raise prepared
        except RequestError as error:
            self._bytes_wanted -= file.stamp.size
            self._not_sent(file, error)
        finally:
            self._memory.give_back(_bytes_held(file))

    async def _upload(self, name: str, snapshot: Snapshot) -> bool:
        """False if another program has stored a blob since the look, which must be judged too."""
        uploader = self._uploader
        is_new = name in self._blobs and snapshot.blob is None and not self._is_save
        replace = snapshot.may_replace and not is_new
        kind = _content_types().get(name[name.rfind(".") :].lower(), "application/octet-stream")
        try:
            await uploader.writer.upload(name, snapshot, replace=replace, content_type=kind)
        except RequestError as error:
            if error.cause is not Cause.CHANGED or replace:
                raise
            if not is_new:
                raise snapshot.refusal() from None
            found = await look_up(uploader.engine, uploader.store, [name], list_first=True)
            if name not in found:  # the credential may not look
                del self._blobs[name]
                return False
            if (blob := found[name]) is None:
                raise (error if snapshot.may_replace else snapshot.refusal()) from None
            if (blob.size, blob.md5) != (snapshot.size, snapshot.md5):  # else a reply was lost
                self._blobs[name] = blob
                return False
        if snapshot.data is None:
            await in_thread(snapshot.remember, self._uploader.hashes)
        self._refusals.clear()
        self.met_a_writer |= snapshot.is_unfinished
        return True

    def _done(self, file: LocalFile, snapshot: Snapshot) -> None:
        name = file.name
        if snapshot.is_stored:
            self._bytes_wanted -= file.stamp.size
            if name not in self.uploaded:
                self.skipped.add(name)
        else:
            self.skipped.discard(name)
            self.uploaded[name] = snapshot.size
        self._open.pop(name, None)
        if snapshot.is_unfinished:
            self._open[name] = file
        blob = Properties(snapshot.size, "", snapshot.md5)
        self._uploader.in_storage[name] = Uploaded(blob, snapshot.stamp, snapshot.is_tracked)

    def _not_sent(self, file: LocalFile, error: RequestError) -> None:
        self.skipped.discard(file.name)
        if error.cause is Cause.NOT_FOUND and not os.path.exists(file.path):
            log.info("%r was removed before it could be sent.", file.name)
            self.met_a_writer = True
            self.files = (self.files or 1) - 1
            return
        self._errors[file.name] = error
        if error.cause is Cause.FORBIDDEN:
            self._refusals.append(error.detail)
            if len(self._refusals) >= _MOST_REFUSALS:
                raise CredentialError(self._refusals[0])


def require_blob_url(url: str) -> None:
    if scheme_of(url) not in (*BLOB_SCHEMES, *DATASTORE_SCHEMES):
        raise UsageError(
            f"{redact(url)!r} is not in Blob storage. Write the URL as az://CONTAINER/PREFIX or "
            "https://ACCOUNT.blob.core.windows.net/CONTAINER/PREFIX."
        )


def _is_small(file: LocalFile) -> bool:
    return file.stamp.size <= BLOCK_SIZE


def _bytes_held(file: LocalFile) -> int:
    return file.stamp.size if _is_small(file) else 0


def in_groups(files: Iterable[T], size_of: Callable[[T], int]) -> Iterator[list[T]]:
    """Enough files to be worth a trip to a thread, and few enough to hold in memory."""
    group, size = [], 0
    for file in files:
        group.append(file)
        size += size_of(file)
        if len(group) == _GROUP_FILES or size >= _GROUP_BYTES:
            yield group
            group, size = [], 0
    if group:
        yield group


@functools.cache
def _content_types() -> dict[str, str]:
    """Python's own table and not the machine's, so that every node agrees."""
    return mimetypes.MimeTypes().types_map[True] | _MORE_TYPES

"""One pass over the local files: find what is new or changed, and send it."""

import asyncio
import os
import time
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from stager.engine.engine import Engine
from stager.engine.scheduler import Scheduler
from stager.errors import CredentialError
from stager.progress import Progress, log
from stager.publishing.content_types import content_type
from stager.publishing.local_files import Finder, LocalFile
from stager.publishing.ordering import Unsent, in_waves
from stager.publishing.snapshots import Snapshot, changing
from stager.sources.failures import Failure
from stager.sources.listing import look_up
from stager.storage.base import Cause, RequestError, Store
from stager.storage.body import Properties
from stager.storage.content import BLOCK_SIZE
from stager.storage.known_hashes import Known, KnownHashes
from stager.storage.open_files import is_seen_open
from stager.storage.stamps import Stamp
from stager.threads import Budget, in_thread, usable_cores
from stager.units import MIB

if TYPE_CHECKING:
    from stager.storage.blob_writer import BlobWriter

_ROUNDS = 3  # how often a pass tries a file that keeps changing
_GROUP_FILES = 200
_GROUP_BYTES = 8 * MIB
_READ_AHEAD = 128 * MIB
_REFUSALS = 16
# Where the kernel cannot tell whether a file is open, it must stay unchanged for this long.
_QUIET_SECONDS = 5
_QUIET_SECONDS_IF_SHRUNK = 600
_ONE_WRITE = 4096  # bytes that a program's buffer writes together

_Job = tuple[LocalFile, Snapshot | RequestError | None]  # a large file is opened in its turn


@dataclass
class Target:
    """Where the files go, and what earlier passes have learnt about it."""

    engine: Engine
    store: Store
    writer: "BlobWriter | None"  # None in a dry run
    hashes: KnownHashes
    # For each name: its blob, the file's stamp then, and whether every write changes that stamp.
    in_storage: dict[str, tuple[Properties, Stamp, bool]] = field(default_factory=dict)

    async def forget_changed_blobs(self) -> bool:
        """Look at storage again. Say whether any blob has since been deleted or replaced."""
        found = await look_up(self.engine, self.store, self.in_storage, list_first=True)
        changed = [
            name
            for name, (sent, _, _) in self.in_storage.items()
            if (blob := found.get(name, sent)) is None
            or (blob.size, blob.md5) != (sent.size, sent.md5)
        ]
        for name in changed:
            del self.in_storage[name]
        return bool(changed)


class Pass:
    def __init__(self, target: Target, finder: Finder) -> None:
        self.files: int | None = None
        self.skipped: set[str] = set()
        self.uploaded: dict[str, int] = {}  # with their sizes
        self.met_a_writer = False  # a file is still changing, or went away, perhaps to a new name
        self._target = target
        self._finder = finder
        self._errors: dict[str, RequestError] = {}
        self._tried: dict[str, LocalFile] = {}
        self._first_seen: dict[str, Stamp] | None = None
        self._growing: set[str] = set()
        self._open: dict[str, LocalFile] = {}  # in storage as far as they go
        self._blobs: dict[str, Properties | None] = {}
        self._unsent = Unsent([], [])
        self._memory = Budget(_READ_AHEAD)
        # Each is hashed on one core. More at once would only make all of them finish late.
        self._large_files = asyncio.Semaphore(min(usable_cores() + 1, 8))
        self._bytes_wanted = 0
        self._sent_before, self._reused_before = self._sent_and_reused()
        self._refusals = 0  # in a row
        self._refusal = ""

    @property
    def failures(self) -> list[Failure]:
        return [Failure(name, None, e.cause.value, e.detail) for name, e in self._errors.items()]

    def _sent_and_reused(self) -> tuple[int, int]:
        writer = self._target.writer
        return (writer.sent, writer.reused) if writer else (0, 0)

    def progress(self) -> Progress:
        sent, reused = self._sent_and_reused()
        return Progress(
            files=len(self.uploaded) + len(self.skipped) + len(self._errors),
            total_files=self.files,
            bytes=sent - self._sent_before,
            total_bytes=self._bytes_wanted - (reused - self._reused_before) or None,
            failed=len(self._errors),
            state="throttled" if self._target.engine.is_throttled else "running",
        )

    async def run(self) -> None:
        for _ in range(_ROUNDS):
            await self._send_all(await self._find())
            if not any(error.cause is Cause.CHANGED for error in self._errors.values()):
                break
        else:
            self.met_a_writer = True
        if self._refusals and not self.uploaded:
            raise CredentialError(self._refusal)

    async def _find(self) -> list[LocalFile]:
        """The files to send now. If any has only just changed, a second look shows what it does.

        A file that is newer than the last look stays behind, unless it is growing like a log: it
        could point to files that the look came too early for.
        """
        began = time.time()
        files, problems = await in_thread(self._finder.find)
        earlier = {file.name: file.stamp for file in files}
        self._first_seen = self._first_seen or earlier
        if wait := max((file.stamp.seconds_to_settle(began) for file in files), default=0):
            await asyncio.sleep(wait)
            began = time.time()
            files, problems = await in_thread(self._finder.find)
        errors, self._errors = self._errors, problems
        pending, self._growing = [], set()
        for file in files:
            name, stamp = file.name, file.stamp
            _, stored_as, is_tracked = self._target.in_storage.get(name, (None, None, False))
            if stamp != earlier.get(name) and stamp.seconds_to_settle(began):
                self.met_a_writer = True
                if name in earlier and stamp.grew_from(earlier[name]):
                    self._growing.add(name)
                    pending.append(file)
                elif name in self._first_seen:
                    self._not_sent(file, changing())
            elif self._tried.get(name) == file:
                # A large file would be read again only to find what was found before.
                is_small = stamp.size <= BLOCK_SIZE
                if is_small and name in errors and errors[name].cause is Cause.CHANGED:
                    pending.append(file)
                elif name in errors:
                    self._errors[name] = errors[name]
            elif stamp != stored_as or not is_tracked:
                pending.append(file)
            elif name not in self.uploaded:
                self.skipped.add(name)
        self.files = len({*self.skipped, *self.uploaded, *self._errors, *(f.name for f in pending)})
        return pending

    async def _send_all(self, files: list[LocalFile]) -> None:
        engine, known = self._target.engine, self._target.in_storage
        self._tried |= {file.name: file for file in files}
        self._bytes_wanted += sum(file.stamp.size for file in files)
        # A credential may not be allowed to look, so what was sent earlier stands in.
        self._blobs = {file.name: known[file.name][0] for file in files if file.name in known}
        changed = {f.name for f in files if f.name not in known or known[f.name][1] != f.stamp}
        self._blobs |= await look_up(engine, self._target.store, changed, list_first=True)
        for wave in await in_thread(in_waves, files):
            failed = [self._tried[name] for name in self._errors if name in self._tried]
            self._unsent = Unsent(failed, list(self._open.values()))
            async with aclosing(self._jobs(wave)) as jobs:
                await Scheduler(engine, self._handle).run(jobs)

    async def _jobs(self, files: list[LocalFile]) -> AsyncGenerator[list[_Job], None]:
        """Small files are read in groups: a trip to a thread costs more than reading one."""
        for group in _groups(files):
            await self._memory.take(sum(map(_bytes_held, group)))
            yield await in_thread(list, map(self._read_if_small, group))

    def _read_if_small(self, file: LocalFile) -> _Job:
        try:
            return file, self._snapshot(file) if file.stamp.size <= BLOCK_SIZE else None
        except RequestError as error:
            return file, error

    def _snapshot(self, file: LocalFile) -> Snapshot:
        return Snapshot(file, self._blobs.get(file.name), is_growing=file.name in self._growing)

    async def _handle(self, job: _Job) -> None:
        file, read = job
        try:
            if isinstance(read, RequestError):
                raise read
            if read is not None:
                await self._send(file, read)
            else:
                async with self._large_files:
                    await self._send(file, await asyncio.to_thread(self._snapshot, file))
        except RequestError as error:
            self._bytes_wanted -= file.stamp.size
            self._not_sent(file, error)
        finally:
            self._memory.give_back(_bytes_held(file))

    async def _send(self, file: LocalFile, snapshot: Snapshot) -> None:
        name, target = file.name, self._target
        if await self._is_stored(name, snapshot):
            if snapshot.size > _ONE_WRITE:
                await _look_for_writer(file, snapshot)
            self._bytes_wanted -= file.stamp.size
            if name not in self.uploaded:
                self.skipped.add(name)
        else:
            await self._check(file, snapshot)
            if target.writer is not None:
                await _upload(target.writer, name, snapshot)
                if snapshot.data is None:
                    await asyncio.to_thread(self._remember, name, snapshot)
                self._refusals = 0
                self.met_a_writer |= snapshot.is_unfinished
            self.skipped.discard(name)
            self.uploaded[name] = snapshot.size
        self._open.pop(name, None)
        if snapshot.is_unfinished:
            self._open[name] = file
        blob = Properties(snapshot.size, "", snapshot.md5)
        target.in_storage[name] = blob, snapshot.stamp, snapshot.is_tracked

    async def _is_stored(self, name: str, snapshot: Snapshot) -> bool:
        blob = snapshot.blob
        if blob is None or not blob.md5 or blob.size != snapshot.size:
            return False
        if snapshot.data is None:
            await asyncio.to_thread(self._hash_large, name, snapshot)
        return snapshot.md5 == blob.md5

    def _hash_large(self, name: str, snapshot: Snapshot) -> None:
        if known := self._target.hashes.recall(name, snapshot.stamp):
            snapshot.md5 = known.md5
        else:
            snapshot.md5 = snapshot.md5_on_disk(snapshot.size)
            self._remember(name, snapshot)

    def _remember(self, name: str, snapshot: Snapshot) -> None:
        if snapshot.is_tracked:
            self._target.hashes.remember(name, snapshot.stamp, Known(snapshot.md5))

    async def _check(self, file: LocalFile, snapshot: Snapshot) -> None:
        """Raise unless the file may be sent now."""
        if snapshot.is_unfinished or snapshot.is_cut_short:
            await asyncio.to_thread(snapshot.check_may_replace)
        if snapshot.is_unfinished or snapshot.is_log:
            return
        other = self._unsent.holding_back(file, snapshot.data)
        if other and not _has_gained_lines(snapshot):
            error = self._errors.get(other.name)
            raise RequestError(
                error.cause if error else Cause.CHANGED,
                f"It waits for {other.name!r}, which was written before it and is "
                + ("not uploaded." if error else "still open. Upload again once that is closed."),
            )
        if snapshot.has_writer is None:
            await _wait_until_quiet(snapshot)
            if snapshot.blob is not None or snapshot.size > _ONE_WRITE:
                await _look_for_writer(file, snapshot)
            if snapshot.is_unfinished:
                await asyncio.to_thread(snapshot.check_may_replace)

    def _not_sent(self, file: LocalFile, error: RequestError) -> None:
        self.skipped.discard(file.name)
        if error.cause is Cause.NOT_FOUND and not os.path.exists(file.path):
            log.info("%r was removed before it could be sent.", file.name)
            self.met_a_writer = True
            self.files = (self.files or 1) - 1
            return
        self._errors[file.name] = error
        if error.cause is Cause.FORBIDDEN:
            self._refusals += 1
            self._refusal = self._refusal or error.detail
            if self._refusals >= _REFUSALS:
                raise CredentialError(self._refusal)


async def _upload(writer: "BlobWriter", name: str, snapshot: Snapshot) -> None:
    replace, kind = snapshot.may_replace, content_type(name)
    try:
        await writer.upload(name, snapshot, replace=replace, content_type=kind, reuse_blob=True)
    except RequestError as error:
        if error.cause is Cause.CHANGED and not replace:
            raise snapshot.refusal() from None
        raise


def _has_gained_lines(snapshot: Snapshot) -> bool:
    """If so it is a log, and no pointer."""
    blob, data = snapshot.blob, snapshot.data
    return bool(blob and data and data.endswith(b"\n", 0, blob.size) and snapshot.extends_blob())


async def _look_for_writer(file: LocalFile, snapshot: Snapshot) -> None:
    if snapshot.has_writer is None and await asyncio.to_thread(is_seen_open, file.path):
        snapshot.is_unfinished, snapshot.is_tracked = True, False


async def _wait_until_quiet(snapshot: Snapshot) -> None:
    """For a file of which the kernel cannot tell whether it is open."""
    age = time.time() - snapshot.stamp.modified_ns / 1e9
    before = snapshot.blob.size if snapshot.blob else 0
    has_shrunk = before - snapshot.size > (max(_ONE_WRITE, before // 10) if snapshot.size else 0)
    if has_shrunk and abs(age) < _QUIET_SECONDS_IF_SHRUNK:
        raise RequestError(
            Cause.CHANGED,
            "It is much shorter than its blob, and may still be open for writing: that cannot be "
            "seen for another user's file, or on this filesystem. Upload again once it has been "
            f"unchanged for {_QUIET_SECONDS_IF_SHRUNK // 60} minutes, or delete the blob.",
        )
    if abs(age) < _QUIET_SECONDS:
        await asyncio.sleep(_QUIET_SECONDS - max(age, 0))
        if snapshot.data is not None:  # a large file is confirmed once its blocks are sent
            await asyncio.to_thread(snapshot.confirm)


def _bytes_held(file: LocalFile) -> int:
    return file.stamp.size if file.stamp.size <= BLOCK_SIZE else 0


def _groups(files: list[LocalFile]) -> Iterator[list[LocalFile]]:
    group, size = [], 0
    for file in files:
        group.append(file)
        size += _bytes_held(file)
        if len(group) == _GROUP_FILES or size >= _GROUP_BYTES:
            yield group
            group, size = [], 0
    if group:
        yield group

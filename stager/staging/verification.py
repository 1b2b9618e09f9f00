"""Rechecking the files in a folder against what stager recorded when they landed."""

import asyncio
import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import takewhile
from time import monotonic

from stager.destination.folder import JOURNAL, LOCK, READY, Folder
from stager.destination.journal import NO_CRC, UNTRUSTED, FileRecord
from stager.destination.ready import is_needed, lacking_shard, needed_shards, read_ready
from stager.destination.state import STATE, State, copy_of_state, is_unchanged
from stager.errors import UsageError
from stager.formats import Result
from stager.linux import usable_cores
from stager.progress import WAITING, Progress, summary_log
from stager.sources.failures import Failure
from stager.staging.keeping import may_hide_an_edit
from stager.storage.base import Cause
from stager.storage.checksums import matches
from stager.threads import in_thread, iterate_in_thread, task_group
from stager.units import MIB, plural

_JOB_BYTES = 32 * MIB
_MOST_THREADS = 32
_AS_LANDED = (
    "It is as it arrived, but differs from its blob's stored MD5. If a download without "
    "--no-checksum fails too, upload the blob again to correct that MD5."
)


@dataclass(frozen=True, kw_only=True)
class VerifyReport(Result):
    """What became of the files that stager put in a folder."""

    dest: str
    files: int
    bytes: int
    without_md5: int  # staged with no checksum by an earlier release, so passed on size and time
    failed: int
    ready: bool  # the last download finished, and nothing has been found wrong since
    read_only: bool = False  # this user cannot write there, so what failed is not marked
    seconds: float
    failures: list[Failure] = field(repr=False)


class Verification:
    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._files = self._bytes = self._without_md5 = 0
        self._requested = 0  # of the files, those that are no leftovers
        self._expected = 0  # by the ready marker
        self._shards: dict[str, bool] = {}  # that are needed, where several fill the folder
        self._failures: list[Failure] = []
        self._ended = False  # tells the threads to stop reading
        own = ".", *filter(folder.status, (LOCK, JOURNAL))
        self._read_only = not all(map(folder.may_write, own))

    def progress(self) -> Progress:
        if self._folder.is_waiting:
            return WAITING
        total = max(self._expected, self._files) if self._expected else None
        return Progress(self._files, total, self._bytes, failed=len(self._failures))

    async def run(self) -> VerifyReport:
        """Faults are marked for the next download to repair, if this user may write."""
        folder, failures, started = self._folder, self._failures, monotonic()
        if not folder.own_files():
            raise UsageError(f"stager has put nothing in {folder.path}. Give a download's DEST.")
        await (folder.lock_for_reading() if self._read_only else folder.lock())
        marker = read_ready(folder)
        self._expected = (marker or {}).get("files") or 0
        self._shards = needed_shards(marker or {})
        opened = copy_of_state(folder) if self._read_only else contextlib.closing(State(folder))
        with opened as state:
            await in_thread(state.load)
            await self._check_all(state)
        if (lost := self._expected - self._requested) > 0:
            detail = f"The records of {plural(lost, 'file')} are lost, so they cannot be checked."
            self._fail([Failure(STATE, None, Cause.NOT_FOUND.value, detail)])
        if not (marker or failures):
            detail = "The last download did not finish, so the folder may lack files."
            failures.append(Failure(READY, None, Cause.NOT_FOUND.value, detail))
        if lacking := lacking_shard(folder, marker or {}):
            failures.append(Failure(READY, None, Cause.NOT_FOUND.value, lacking))
        if failures:
            summary_log.warning("%d of %d files failed", len(failures), self._files)
        return VerifyReport(
            dest=folder.path,
            files=self._files,
            bytes=self._bytes,
            without_md5=self._without_md5,
            failed=len(failures),
            ready=not failures,
            read_only=self._read_only,
            seconds=round(monotonic() - started, 3),
            failures=sorted(failures),
        )

    async def _check_all(self, state: State) -> None:
        threads = asyncio.Semaphore(
            min(_MOST_THREADS, 2 * usable_cores())
        )  # some wait for the disk
        try:
            async with task_group() as group:
                async for records in iterate_in_thread(_jobs(state)):
                    await threads.acquire()
                    task = group.create_task(self._check(state, records))
                    task.add_done_callback(lambda _: threads.release())
        finally:
            self._ended = True

    async def _check(self, state: State, records: list[FileRecord]) -> None:
        faults = await in_thread(lambda: [(r, self._fault(r)) for r in records if self._matters(r)])
        failures = []
        for record, fault in faults:
            self._files += 1
            self._bytes += record.size
            self._requested += not record.leftover
            if fault:
                failures.append(Failure(record.path, None, fault[0].value, fault[1]))
            elif not record.md5 and record.crc32 == NO_CRC:
                self._without_md5 += 1
        if failures:
            self._fail(failures)
            await in_thread(self._mark, state, [record for record, fault in faults if fault])

    def _mark(self, state: State, records: list[FileRecord]) -> None:
        """The next download replaces them. It keeps a copy of what may be an edit and no decay."""
        untouched = (record for record in records if is_unchanged(self._folder, record))
        state.disown(r.path for r in untouched if may_hide_an_edit(self._folder, r))
        state.distrust(record.path for record in records)

    def _matters(self, record: FileRecord) -> bool:
        """No download repairs a leftover, so one that was edited or deleted is no fault."""
        if is_needed(record, self._shards):
            return True
        return record.trust != UNTRUSTED and is_unchanged(self._folder, record)

    def _fail(self, failures: list[Failure]) -> None:
        self._failures += failures
        if not self._read_only:
            with self._folder.writing():
                self._folder.withdraw_ready()

    def _fault(self, record: FileRecord) -> tuple[Cause, str] | None:
        status = self._folder.status(record.path)
        if status is None:
            return Cause.NOT_FOUND, "The file is gone."
        if status.st_size != record.size:
            return Cause.CHANGED, "Its size has changed."
        if record.md5 or record.crc32 != NO_CRC:
            try:
                if self._has_sums(record, record.md5):
                    return None
                if record.md5 and record.crc32 != NO_CRC and self._has_sums(record, None):
                    return Cause.CHECKSUM, _AS_LANDED
            except OSError as error:
                return Cause.CHECKSUM, f"It cannot be read: {error.strerror}."
            return Cause.CHECKSUM, "Its content does not match its checksum."
        if status.st_mtime_ns != record.mtime_ns:
            return Cause.CHANGED, "It was modified after it landed."
        if record.trust == UNTRUSTED:
            return Cause.CHANGED, "It failed an earlier check, or was being written in a crash."
        return None

    def _has_sums(self, record: FileRecord, md5: str | None) -> bool:
        chunks = takewhile(lambda _: not self._ended, self._folder.chunks(record.path))
        return matches(chunks, md5, None if record.crc32 == NO_CRC else record.crc32)


def _jobs(state: State) -> Iterator[list[FileRecord]]:
    """Small files share a thread, and large ones each get their own."""
    for batch in state.records():
        start = size = 0
        for end, record in enumerate(batch, 1):
            size += record.size
            if size >= _JOB_BYTES or end == len(batch):
                yield batch[start:end]
                start, size = end, 0

"""Rechecking the files in a folder against what stager recorded when they landed."""

import asyncio
import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import takewhile
from time import monotonic

from stager.destination.folder import READY, Folder
from stager.destination.journal import NO_CRC, UNTRUSTED, FileRecord
from stager.destination.ready import read_ready
from stager.destination.state import STATE, State, copy_of_state, is_unchanged
from stager.errors import UsageError
from stager.formats import Result
from stager.progress import WAITING, Progress, summary_log
from stager.sources.failures import Failure
from stager.storage.base import Cause
from stager.storage.checksums import matches
from stager.threads import cancel_and_wait, in_thread, iterate_in_thread, usable_cores
from stager.units import MIB, plural

_JOB_BYTES = 32 * MIB
_MOST_THREADS = 32

Fault = tuple[Cause, str]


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
        self.files = self.bytes = self.without_md5 = 0
        self.failures: list[Failure] = []
        self._folder = folder
        self._state = State(folder)
        self._expected: int | None = None
        self._requested = 0  # of the files, those that are no leftovers
        self._ended = False
        self._read_only = not folder.is_writable()

    def progress(self) -> Progress:
        if self._folder.is_waiting:
            return WAITING
        total = self._expected and max(self._expected, self.files)
        return Progress(self.files, total, self.bytes, failed=len(self.failures))

    async def run(self) -> VerifyReport:
        """Faults are marked for the next download to repair, if this user may write."""
        folder, started = self._folder, monotonic()
        if not folder.own_files():
            raise UsageError(f"stager has put nothing in {folder.path}. Give a download's DEST.")
        await (folder.lock_for_reading() if self._read_only else folder.lock())
        marker = read_ready(self._folder)
        self._expected = marker.get("files") if marker else None
        own = contextlib.closing(self._state)
        with copy_of_state(folder) if self._read_only else own as self._state:
            await in_thread(self._state.load)
            await self._check_all()
        if (lost := (self._expected or 0) - self._requested) > 0:
            detail = f"The records of {plural(lost, 'file')} are lost, so they cannot be checked."
            self._fail([Failure(STATE, None, Cause.NOT_FOUND.value, detail)])
        self.failures.sort()
        if not (marker or self.failures):
            detail = "The last download did not finish, so the folder may lack files."
            self.failures.append(Failure(READY, None, Cause.NOT_FOUND.value, detail))
        if self.failures:
            summary_log.warning("%d of %d files failed", len(self.failures), self.files)
        return VerifyReport(
            dest=folder.path,
            files=self.files,
            bytes=self.bytes,
            without_md5=self.without_md5,
            failed=len(self.failures),
            ready=not self.failures,
            read_only=self._read_only,
            seconds=round(monotonic() - started, 3),
            failures=self.failures,
        )

    async def _check_all(self) -> None:
        threads = min(_MOST_THREADS, 2 * usable_cores())  # some of them wait for the disk
        running: set[asyncio.Task[None]] = set()
        try:
            async for records in iterate_in_thread(_jobs(self._state.records())):
                running.add(asyncio.create_task(self._check(records)))
                while len(running) >= threads:
                    done, _ = await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
                    running.remove(task := done.pop())
                    task.result()
            await asyncio.gather(*running)
        finally:
            self._ended = True
            await cancel_and_wait(*running)

    async def _check(self, records: list[FileRecord]) -> None:
        records = await in_thread(list, filter(self._matters, records))
        faults = await in_thread(lambda: list(map(self._fault, records)))
        self._requested += sum(not record.leftover for record in records)
        self.files += len(records)
        self.bytes += sum(record.size for record in records)
        failures = []
        for record, fault in zip(records, faults, strict=True):
            if fault:
                failures.append(Failure(record.path, None, fault[0].value, fault[1]))
            elif not record.md5 and record.crc32 == NO_CRC:
                self.without_md5 += 1
        if failures:
            self._fail(failures)
            await in_thread(self._state.distrust, [failure.path for failure in failures])

    def _matters(self, record: FileRecord) -> bool:
        """No download repairs a leftover, so one that was edited or deleted is no fault."""
        if not record.leftover:
            return True
        return record.trust != UNTRUSTED and is_unchanged(self._folder, record)

    def _fail(self, failures: list[Failure]) -> None:
        self.failures += failures
        if not self._read_only:
            with self._folder.writing():
                self._folder.withdraw_ready()

    def _fault(self, record: FileRecord) -> Fault | None:
        status = self._folder.status(record.path)
        if status is None:
            return Cause.NOT_FOUND, "The file is gone."
        if status.st_size != record.size:
            return Cause.CHANGED, "Its size has changed."
        if record.md5 or record.crc32 != NO_CRC:
            try:
                same = self._has_checksum(record)
            except OSError as error:
                return Cause.CHECKSUM, f"It cannot be read: {error.strerror}."
            return None if same else (Cause.CHECKSUM, "Its content does not match its checksum.")
        if status.st_mtime_ns != record.mtime_ns:
            return Cause.CHANGED, "It was modified after it landed."
        if record.trust == UNTRUSTED:
            return Cause.CHANGED, "It failed an earlier check, or was being written in a crash."
        return None

    def _has_checksum(self, record: FileRecord) -> bool:
        chunks = takewhile(lambda _: not self._ended, self._folder.chunks(record.path))
        return matches(chunks, record.md5, None if record.crc32 == NO_CRC else record.crc32)


def _jobs(batches: Iterator[list[FileRecord]]) -> Iterator[list[FileRecord]]:
    """Small files share a thread, and large ones each get their own."""
    for batch in batches:
        start = size = 0
        for end, record in enumerate(batch, 1):
            size += record.size
            if size >= _JOB_BYTES or end == len(batch):
                yield batch[start:end]
                start, size = end, 0

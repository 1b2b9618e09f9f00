"""One attempt to bring a range of a blob to the disk. Runs in the main process or in a worker."""

import abc
import asyncio
import contextlib
import hashlib
import os
from collections.abc import Awaitable, Sequence
from functools import cached_property
from typing import Any, NamedTuple, Protocol

from stager.destination.flushing import start_writeback
from stager.destination.folder import Folder
from stager.destination.journal import NO_CRC, TRUSTED, UNCHECKED, Fields, JournalWriter
from stager.manifests.entry import Entry
from stager.staging.disk import Disk
from stager.staging.partial import partial_name
from stager.staging.reuse import FolderCache
from stager.store.base import (
    Cause,
    Get,
    LendingSink,
    Properties,
    Read,
    RequestError,
)
from stager.store.checksums import check_md5, crc32_of
from stager.units import KIB

_WRITE_SIZE = 96 * KIB
_MAX_BACKLOG = 512 * KIB  # of one reply, waiting for a write that is under way
_BUFFER_SIZE = 512 * KIB  # of those that a long reply is received into
_MAX_CHUNKS = 512  # in one write; the system allows 1,024
_LARGEST_BATCH = 16  # files for `land_all`, which holds up the event loop
_BATCH_SHARE = 64  # of the limit on open files, since each of the disk's threads may hold a batch
_NEW_FILE = os.O_WRONLY | os.O_CREAT | os.O_EXCL

WholeFile = tuple[str, list[Any], int, str, str, str]  # path, chunks, size, origin, ETag and MD5


class Delivery(Protocol):
    """What one request brings: a range of a file, or a run of packed files. It can be pickled."""

    def land(self, writer: "RangeWriter", get: Get) -> Awaitable[Any]: ...


class FileRange(NamedTuple):
    path: str
    origin: str
    read: Read
    opening: bool  # the first request for its file; if that holds the whole blob, the file lands
    size: int | None = None  # as pinned
    md5: str | None = None

    def entry(self) -> Entry:
        read = self.read
        blob = None if read.name == self.path else read.name
        return Entry(self.path, md5=self.md5, blob=blob, offset=read.member and read.member.offset)

    def land(self, writer: "RangeWriter", get: Get) -> Awaitable[Properties | None]:
        return FileSink(writer, self).receive(get, self.read)


class RangeWriter:
    def __init__(
        self,
        folder: Folder,
        checksum: bool,
        cache: FolderCache | None = None,
        preserve_times: bool = False,
    ) -> None:
        self.preserve_times = preserve_times
        self.folder = folder
        self.checksum = checksum
        self.cache = cache
        self.lands_batches = cache is None and not preserve_times
        self.batch_size = max(1, min(_LARGEST_BATCH, os.sysconf("SC_OPEN_MAX") // _BATCH_SHARE))
        self.disk = Disk(may_wait=cache is not None)
        self.received = 0

        self.free_buffers: list[Any] = []
        with folder.writing():
            self.journal = JournalWriter(folder)

    @cached_property
    def loop(self) -> asyncio.AbstractEventLoop:
        return asyncio.get_running_loop()  # which costs a system call

    def land(self, get: Get, delivery: Delivery) -> Awaitable[Any]:
        return delivery.land(self, get)

    def commit(
        self, entry: Entry, origin: str, properties: Properties, temporary: str, fd: int
    ) -> None:
        """Record a whole file, give it its name, and keep it in any cache. Closes `fd`.

        `entry` says where the bytes came from, and has their MD5 if that was pinned. Without
        any MD5, the CRC-32 in `properties` is recorded for `verify`.
        """
        path, md5 = entry.path, entry.md5 or properties.md5 or ""
        try:
            status = os.fstat(fd)
            if status.st_size != properties.size:
                raise RequestError(Cause.CHECKSUM, "The file on the disk has the wrong length.")
            if self.preserve_times and properties.modified is not None:
                status = self._backdate(fd, path, properties.modified)
            if self.cache is not None:
                landed = entry._replace(size=properties.size, etag=properties.etag, md5=md5 or None)
                self.cache.take(landed, temporary)
                status = os.lstat(temporary, dir_fd=self.folder.fd)
        finally:
            os.close(fd)
        has_true_md5 = md5 and entry.offset is None
        crc32 = NO_CRC if has_true_md5 or properties.crc32 is None else properties.crc32
        self.journal.add([self._record(path, status, origin, properties.etag, md5, crc32)])
        self.folder.place(temporary, path)
        if status.st_nlink > 2:  # renaming leaves it if both names are links to the cache's file
            self.folder.remove(temporary)

    def land_all(self, files: Sequence[WholeFile]) -> int:
        """Write and commit checked files, each step for all before the next, which is quicker.

        Returns how many have landed, from the first on. The others are left for `commit`, which
        does what is unusual, and says what is wrong.
        """
        if not self.lands_batches:
            return 0
        folder, landed = self.folder, 0
        names = [folder.temporary_name() for _ in files]
        fds: list[int] = []
        records = []
        try:
            for name in names:
                fds.append(folder.open(name, _NEW_FILE))
            for fd, (_, chunks, *_) in zip(fds, files, strict=True):
                os.writev(fd, chunks)
            for fd, (path, chunks, size, origin, etag, md5) in zip(fds, files, strict=True):
                if (status := os.fstat(fd)).st_size != size:
                    return 0
                is_packed = origin == md5
                crc32 = NO_CRC if md5 and not is_packed else crc32_of(chunks)
                records.append(self._record(path, status, origin, etag, md5, crc32))
            while fds:
                os.close(fds.pop())
            self.journal.add(records)
            for name, file in zip(names, files, strict=True):
                folder.place(name, file[0])
                landed += 1
        except OSError:
            pass
        finally:
            for fd in fds:
                with contextlib.suppress(OSError):
                    os.close(fd)
            for name in names[landed:]:
                with contextlib.suppress(OSError):
                    folder.remove(name)
        return landed

    def _record(
        self, path: str, status: os.stat_result, origin: str, etag: str, md5: str, crc32: int
    ) -> Fields:
        trust = UNCHECKED if md5 and not self.checksum else TRUSTED
        md5 = md5 if md5.isprintable() else ""
        return path, status.st_size, status.st_mtime_ns, origin, etag, md5, trust, crc32, 1

    def _backdate(self, fd: int, path: str, modified: float) -> os.stat_result:
        os.utime(fd, (modified, modified))
        new, old = os.fstat(fd), self.folder.status(path)
        # Size and time tell a recorded file. After a kill, an older one must not pass for this.
        if old is not None and (old.st_size, old.st_mtime_ns) == (new.st_size, new.st_mtime_ns):
            self.folder.remove(path)
        return new

    def close(self) -> None:
        self.disk.close()
        self.journal.close()


class DiskSink(abc.ABC):
    """Gathers a reply's chunks into large writes, with at most one under way."""

    __slots__ = ("_chunks", "_has_ended", "_held", "_offset", "_writer", "_writing")

    def __init__(self, writer: RangeWriter, offset: int) -> None:
        self._writer = writer
        self._chunks: list[Any] = []
        self._held = 0
        self._has_ended = False  # the last write has begun
        self._offset = offset
        self._writing: asyncio.Future[None] | None = None

    @abc.abstractmethod
    def begin(self, properties: Properties) -> None: ...

    @abc.abstractmethod
    def _write(self, chunks: list[Any], size: int, offset: int, final: Properties | None) -> None:
        """It may run on a thread. With `final`, the reply has ended."""

    @abc.abstractmethod
    def _discard(self) -> None:
        """Remove what a failed attempt has half written."""

    async def receive(self, get: Get, read: Read) -> Properties | None:
        try:
            properties = await get(read, self)
            if properties is not None:
                if not self._has_ended:
                    if self._writing is not None:
                        await self._settle()
                    self._start_write(properties)
                if self._writing is not None:
                    await self._settle()
        except BaseException:
            await self._abandon()
            raise
        return properties

    def write(self, chunk: bytes) -> asyncio.Future[None] | None:
        self._writer.received += len(chunk)
        return self._take(chunk)

    def _take(self, chunk: bytes | memoryview) -> asyncio.Future[None] | None:
        self._chunks.append(chunk)
        self._held += len(chunk)
        if self._held <= _WRITE_SIZE:
            return None
        if self._writing is not None:
            if not self._writing.done():
                return self._writing if self._held > _MAX_BACKLOG else None
            self._writing.result()
        self._start_write(None)
        return None

    def _start_write(self, final: Properties | None) -> None:
        chunks, size, offset = self._chunks, self._held, self._offset
        self._chunks, self._held, self._offset = [], 0, offset + size
        self._has_ended = final is not None
        self._writing = self._writer.disk.run(size, self._write, chunks, size, offset, final)

    async def _settle(self) -> None:
        if self._writing is not None:
            await asyncio.shield(self._writing)  # a thread cannot be stopped, so never lose track

    async def _abandon(self) -> None:
        """Outlasts a cancellation: a late write must not land on the next attempt's bytes."""
        cancelled = None
        while self._writing is not None and not self._writing.done():
            try:
                with contextlib.suppress(Exception):
                    await self._settle()
            except asyncio.CancelledError as error:
                cancelled = error
        if self._writing is not None:
            self._writing.exception()  # the attempt has failed already
        with contextlib.suppress(OSError):
            self._discard()
        if cancelled is not None:
            raise cancelled


class FileSink(DiskSink, LendingSink):
    __slots__ = (
        "_buffer",
        "_crc32",
        "_fd",
        "_file_range",
        "_filled",
        "_has_lent",
        "_hash",
        "_name",
        "_whole",
    )

    def __init__(self, writer: RangeWriter, file_range: FileRange) -> None:
        DiskSink.__init__(self, writer, file_range.read.offset)
        self._file_range = file_range
        self._fd: int | None = None
        self._whole = False
        self._buffer: memoryview | None = None
        self._has_lent = False
        self._crc32: int | None = None

    async def receive(self, get: Get, read: Read) -> Properties | None:
        properties = await DiskSink.receive(self, get, read)
        return properties and properties._replace(crc32=self._crc32)

    def space(self) -> memoryview:
        if self._buffer is None:
            free = self._writer.free_buffers
            self._buffer = memoryview(free.pop() if free else bytearray(_BUFFER_SIZE))
            self._filled, self._has_lent = 0, True
        return self._buffer[self._filled :]

    def filled(self, count: int) -> asyncio.Future[None] | None:
        self._filled += count
        self._writer.received += count
        if self._filled < _BUFFER_SIZE:
            return None
        buffer, self._buffer = self._buffer, None
        assert buffer is not None
        return self._take(buffer)

    def _start_write(self, final: Properties | None) -> None:
        if final is not None and self._buffer is not None:
            self._chunks.append(self._buffer[: self._filled])
            self._held, self._buffer = self._held + self._filled, None
        DiskSink._start_write(self, final)

    def begin(self, properties: Properties) -> None:
        file_range, writer = self._file_range, self._writer
        if file_range.size is not None and 0 <= properties.size != file_range.size:
            raise RequestError(Cause.CHANGED, "The blob changed.")
        self._whole = whole = file_range.opening and properties.size <= file_range.read.length
        self._name = writer.folder.temporary_name() if whole else partial_name(file_range.path)
        checked = whole and writer.checksum and (file_range.md5 or properties.md5)
        self._hash = hashlib.md5(usedforsecurity=False) if checked else None
        self._crc32 = None if file_range.md5 or properties.md5 else 0

    def _write(self, chunks: list[Any], size: int, offset: int, final: Properties | None) -> None:
        writer, file_range = self._writer, self._file_range
        if self._crc32 is not None:
            self._crc32 = crc32_of(chunks, self._crc32)
        if self._hash is not None:
            for chunk in chunks:
                self._hash.update(chunk)
            if final:
                check_md5(self._hash.digest(), file_range.md5 or final.md5)
        try:
            if (fd := self._fd) is None:
                flags = os.O_WRONLY
                if file_range.opening:
                    flags |= os.O_CREAT | (os.O_EXCL if self._whole else os.O_TRUNC)
                fd = self._fd = writer.folder.open(self._name, flags)
            written = os.pwritev(fd, chunks[:_MAX_CHUNKS], offset) if size else 0
            while written < size:
                written += os.pwrite(fd, b"".join(chunks)[written:], offset + written)
            if self._has_lent:
                writer.free_buffers += [c.obj for c in chunks if isinstance(c, memoryview)]
            if final is not None:
                self._fd = None
                if self._whole:
                    final = final._replace(crc32=self._crc32)
                    writer.commit(file_range.entry(), file_range.origin, final, self._name, fd)
                else:
                    start = file_range.read.offset
                    start_writeback(fd, start, offset + size - start)
                    os.close(fd)
        except OSError as error:
            raise writer.folder.failure(error) from None

    def write_whole(self, properties: Properties, chunks: list[Any]) -> None:
        """A reply that is in memory already."""
        try:
            self.begin(properties)
            self._write(chunks, properties.size, 0, properties)
        except BaseException:
            with contextlib.suppress(OSError):
                self._discard()
            raise

    def _discard(self) -> None:
        if self._whole:
            self._writer.folder.remove(self._name)
        if self._fd is not None:
            os.close(self._fd)

"""One attempt to bring a range of a blob to the disk. Runs in the main process or in a worker."""

import asyncio
import contextlib
import hashlib
import os
from collections.abc import Awaitable, Callable
from functools import partial
from typing import NamedTuple

from stager.staging.disk import Disk
from stager.staging.folder import Folder
from stager.staging.journal import TRUSTED, UNCHECKED, JournalWriter
from stager.staging.partial import partial_name
from stager.store.base import Cause, Properties, Read, RequestError, Sink
from stager.store.blob_rest import BlobRest
from stager.store.checksums import check_md5
from stager.store.signers import Signer
from stager.store.urls import Location
from stager.units import KIB

_WRITE_SIZE = 96 * KIB
_MAX_BACKLOG = 512 * KIB  # of one reply, waiting for a write that is under way
_MAX_CHUNKS = 512  # in one write; the system allows 1,024

Get = Callable[[Read, Sink], Awaitable[Properties | None]]


class Piece(NamedTuple):
    path: str
    origin: str
    read: Read
    opening: bool  # the first request for its file; if that holds the whole blob, the file lands
    size: int | None = None  # as pinned
    md5: str | None = None


class Lander:
    def __init__(self, folder: Folder, checksum: bool) -> None:
        self.folder = folder
        self.checksum = checksum
        self.disk = Disk()
        self.received = 0
        with folder.writing():
            self.journal = JournalWriter(folder)

    async def land(self, get: Get, piece: Piece) -> Properties | None:
        sink = _FileSink(self, piece)
        try:
            properties = await get(piece.read, sink)
            if properties is not None:
                if sink.writing is not None:
                    await sink.settle()
                sink.start_write(properties)
                if sink.writing is not None:
                    await sink.settle()
        except BaseException:
            await sink.abandon()
            raise
        return properties

    def commit(self, piece: Piece, temporary: str, fd: int, properties: Properties) -> None:
        """Record a whole file and give it its name. Closes `fd`."""
        try:
            status = os.fstat(fd)
        finally:
            os.close(fd)
        if status.st_size != properties.size:
            raise RequestError(Cause.CHECKSUM, "The file on the disk has the wrong length.")
        md5 = piece.md5 or properties.md5 or ""
        trust = UNCHECKED if md5 and not self.checksum else TRUSTED
        self.journal.add(
            piece.path,
            status.st_size,
            status.st_mtime_ns,
            piece.origin,
            properties.etag,
            md5 if md5.isprintable() else "",
            trust,
        )
        self.folder.place(temporary, piece.path)

    def close(self) -> None:
        self.disk.close()
        self.journal.close()


class _FileSink:
    """Gathers chunks into large writes, with at most one under way."""

    __slots__ = (
        *("_chunks", "_fd", "_hash", "_held", "_lander", "_name", "_offset", "_piece", "_whole"),
        "writing",
    )

    def __init__(self, lander: Lander, piece: Piece) -> None:
        self._lander = lander
        self._piece = piece
        self._chunks: list[bytes] = []
        self._held = 0
        self._offset = piece.read.offset
        self._fd: int | None = None
        self._whole = False
        self.writing: asyncio.Future[None] | None = None

    def begin(self, properties: Properties) -> None:
        piece, lander = self._piece, self._lander
        if piece.size is not None and 0 <= properties.size != piece.size:
            raise RequestError(Cause.CHANGED, "The blob changed.")
        self._whole = whole = piece.opening and properties.size <= piece.read.length
        self._name = lander.folder.temporary_name() if whole else partial_name(piece.path)
        checked = whole and lander.checksum and (piece.md5 or properties.md5)
        self._hash = hashlib.md5(usedforsecurity=False) if checked else None

    def write(self, chunk: bytes) -> asyncio.Future[None] | None:
        self._chunks.append(chunk)
        self._held += len(chunk)
        self._lander.received += len(chunk)
        if self._held <= _WRITE_SIZE:
            return None
        if self.writing is not None:
            if not self.writing.done():
                return self.writing if self._held > _MAX_BACKLOG else None
            self.writing.result()
        self.start_write(None)
        return None

    def start_write(self, final: Properties | None) -> None:
        """With `final`, the reply has ended, and a whole file lands."""
        chunks, size, offset = self._chunks, self._held, self._offset
        self._chunks, self._held, self._offset = [], 0, offset + size
        self.writing = self._lander.disk.run(size, self._write, chunks, size, offset, final)

    def _write(self, chunks: list[bytes], size: int, offset: int, final: Properties | None) -> None:
        lander, piece = self._lander, self._piece
        if self._hash is not None:
            for chunk in chunks:
                self._hash.update(chunk)
            if final:
                check_md5(self._hash.digest(), piece.md5 or final.md5)
        try:
            if (fd := self._fd) is None:
                fresh = os.O_CREAT | (os.O_EXCL if self._whole else os.O_TRUNC)
                fd = self._fd = lander.folder.open(self._name, os.O_WRONLY | fresh * piece.opening)
            written = os.pwritev(fd, chunks[:_MAX_CHUNKS], offset) if size else 0
            while written < size:
                written += os.pwrite(fd, b"".join(chunks)[written:], offset + written)
            if final is not None:
                self._fd = None
                if self._whole:
                    lander.commit(piece, self._name, fd, final)
                else:
                    os.close(fd)
        except OSError as error:
            raise lander.folder.failure(error) from None

    async def settle(self) -> None:
        if self.writing is not None:
            await asyncio.shield(self.writing)  # a thread cannot be stopped, so never lose track

    async def abandon(self) -> None:
        """Outlasts a cancellation: a late write must not land on the next attempt's bytes."""
        cancelled = None
        while self.writing is not None and not self.writing.done():
            try:
                with contextlib.suppress(Exception):
                    await self.settle()
            except asyncio.CancelledError as error:
                cancelled = error
        if self.writing is not None:
            self.writing.exception()  # the attempt has failed already
        with contextlib.suppress(OSError):
            if self._whole:
                self._lander.folder.remove(self._name)
            if self._fd is not None:
                os.close(self._fd)
        if cancelled is not None:
            raise cancelled


def worker_handler(
    path: str, fd: int, checksum: bool, location: Location
) -> Callable[[Signer, Piece], Awaitable[Properties | None]]:
    """What a worker process runs. The parent sends the current signer with each piece."""
    lander, rest = Lander(Folder(path, fd=fd), checksum), BlobRest(location)
    return lambda signer, piece: lander.land(partial(rest.get, signer), piece)

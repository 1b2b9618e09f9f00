"""Bringing packed files to their places: one request for a run, cut into files as it arrives."""

import asyncio
import os
import zlib
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from typing import NamedTuple

from stager.engine.engine import Engine
from stager.engine.reads import join_neighbours, joins_runs, read_of_run, read_pinned
from stager.manifests.entry import Entry
from stager.staging.landing import DiskSink, RangeWriter, WholeFile
from stager.staging.plan import Task
from stager.staging.report import Tally
from stager.staging.transfer import CHANGED_SINCE_PINNED, Attempt
from stager.store.base import Cause, FanOut, Get, Properties, Read, RequestError

_LARGEST_GROUP = 20_000  # files of one pack that are planned together
_MOST_WAITING = 50_000


class PackedFile(NamedTuple):
    path: str
    offset: int
    size: int
    crc32: int
    md5: str  # its origin too; see `Plan.origin`


class Unpacked(NamedTuple):
    """How far one attempt came."""

    files: int  # from the start of the run
    spoilt: list[int]  # those of them that did not land
    etag: str
    received: int


class PackRange(NamedTuple):
    read: Read
    files: list[PackedFile]

    async def land(self, writer: RangeWriter, get: Get) -> Unpacked:
        """An attempt that lands some files has succeeded. The next one asks for the rest."""
        sink = _RunSink(writer, self)
        try:
            await sink.receive(get, self.read)
        except RequestError:
            if not sink.done:
                raise
        if not sink.done:
            raise RequestError(Cause.CHANGED, "The pack is shorter than its manifest says.")
        return Unpacked(sink.done, sink.spoilt, sink.etag, sink.received)


class _RunSink(DiskSink):
    def __init__(self, writer: RangeWriter, pack_range: PackRange) -> None:
        super().__init__(writer, pack_range.read.offset)
        self.done = self.received = 0
        self.spoilt: list[int] = []
        self.etag = ""
        self._modified: float | None = None
        self._pack = pack_range.read.name
        self._files = pack_range.files
        self._fd: int | None = None  # of the file that the last chunk ended in
        self._temporary = ""
        self._crc32 = 0

    def begin(self, properties: Properties) -> None:
        self.etag, self._modified = properties.etag, properties.modified

    def _write(self, chunks: list[bytes], size: int, offset: int, final: Properties | None) -> None:
        data, end = memoryview(b"".join(chunks)), offset + size
        files, folder, checksum = self._files, self._writer.folder, self._writer.checksum
        self.received += size
        try:
            while self.done < len(files) and (file := files[self.done]).offset <= end:
                if self._fd is None:
                    if landed := self._land_whole_files(data, offset):
                        self.done += landed
                        continue
                    self._temporary, self._crc32 = folder.temporary_name(), 0
                    self._fd = folder.open(self._temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL)
                file_end = file.offset + file.size
                part = data[max(0, file.offset - offset) : file_end - offset]
                if checksum:
                    self._crc32 = zlib.crc32(part, self._crc32)
                while part:
                    part = part[os.write(self._fd, part) :]
                if file_end > end:
                    return
                self._commit(file, self._fd)
        except OSError as error:
            raise folder.failure(error) from None
        finally:
            if final is not None and self._fd is not None:  # the pack ends inside this file
                self._discard()

    def _land_whole_files(self, data: memoryview, offset: int) -> int:
        """The next few, as far as `data` holds them and they are sound. Returns their number."""
        if not self._writer.lands_batches:  # or each file's CRC would be computed many times
            return 0
        whole: list[WholeFile] = []
        batch = self._files[self.done : self.done + self._writer.batch_size]
        for path, start, size, crc32, md5 in batch:
            part = data[start - offset : start - offset + size]
            if start + size > offset + len(data):
                break
            if self._writer.checksum and zlib.crc32(part) != crc32:
                break
            whole.append((path, [part], size, md5, self.etag, md5))
        return self._writer.land_all(whole) if whole else 0

    def _commit(self, file: PackedFile, fd: int) -> None:
        writer, self._fd = self._writer, None
        try:
            if writer.checksum and self._crc32 != file.crc32:
                os.close(fd)
                self._spoil()
            else:
                properties = Properties(
                    file.size, self.etag, modified=self._modified, crc32=file.crc32
                )
                entry = Entry(file.path, md5=file.md5, blob=self._pack, offset=file.offset)
                writer.commit(entry, file.md5, properties, self._temporary, fd)
        except OSError as error:
            if not isinstance(writer.folder.failure(error), RequestError):
                raise
            self._spoil()
        self.done += 1

    def _spoil(self) -> None:
        self._writer.folder.remove(self._temporary)
        self.spoilt.append(self.done)

    def _discard(self) -> None:
        if self._fd is not None:
            os.close(self._fd)
            self._fd = None
        if self._temporary:
            self._writer.folder.remove(self._temporary)


class Unpacker:
    """Takes the packed files out of a stream of tasks, and fetches them a pack at a time.

    A file that does not land with its run is given to `fetch_alone`, which tries it on its own and
    reports it. `fail` reports a file whose run cannot be fetched.
    """

    def __init__(
        self,
        engine: Engine,
        attempt: Attempt,
        fan_out: FanOut,
        tally: Tally,
        fetch_alone: Callable[[Task], Awaitable[None]],
        fail: Callable[[Task, RequestError], Awaitable[None]],
    ) -> None:
        self._engine = engine
        self._attempt = attempt
        self._fan_out = fan_out
        self._tally = tally
        self._fetch_alone = fetch_alone
        self._fail = fail
        self._waiting = 0
        self._progressed = asyncio.Event()

    async def grouped(
        self, tasks: AsyncIterator[list[Task]]
    ) -> AsyncIterator[list[Task | list[Entry]]]:
        """The other tasks as they are, and a list of entries for each pack."""
        async for batch in by_pack(tasks):
            yield batch
            # The scheduler counts a pack as one item, so it would read ahead without end.
            self._waiting += sum(len(item) for item in batch if isinstance(item, list))
            while self._waiting > _MOST_WAITING:
                self._progressed.clear()
                await self._progressed.wait()

    async def fetch(self, entries: list[Entry]) -> None:
        runs = join_neighbours(entries, self._engine.gate.pacer)
        await self._fan_out(partial(self._fetch_run, run) for run in runs)
        self._waiting -= len(entries)
        self._progressed.set()

    async def _fetch_run(self, run: list[Entry]) -> None:
        tally = self._tally
        while run:
            try:
                unpacked = await read_pinned(partial(self._request, run), read_of_run(run), run[0])
            except RequestError as error:
                if error.cause is Cause.CHANGED and run[0].etag:
                    error = RequestError(Cause.CHANGED, CHANGED_SINCE_PINNED)
                elif error.cause is Cause.NOT_FOUND:  # which is damage, and no name to do without
                    error = RequestError(Cause.CHANGED, f"Its pack, {run[0].blob}, is gone.")
                for entry in run:
                    await self._fail((entry, None), error)
                return
            tally.bytes += unpacked.received
            spoilt = set(unpacked.spoilt)
            for number, entry in enumerate(run[: unpacked.files]):
                if number not in spoilt:
                    tally.downloaded += 1
                    tally.add(entry.path, entry.size or 0, unpacked.etag)
            for number in unpacked.spoilt:
                await self._fetch_alone((run[number], None))
            run = run[unpacked.files :]

    async def _request(self, run: list[Entry], read: Read) -> Unpacked:
        files = [
            PackedFile(e.path, e.offset or 0, e.size or 0, e.crc32 or 0, e.md5 or "") for e in run
        ]
        unpacked: Unpacked = await self._engine.call(
            self._attempt,
            PackRange(read, files),
            size=read.length,
            measure=lambda unpacked, _: unpacked.received,
        )
        return unpacked


async def by_pack(tasks: AsyncIterator[list[Task]]) -> AsyncIterator[list[Task | list[Entry]]]:
    """A pack that the latest batch ends in is held back, since the next may go on with it."""
    packs: dict[str, list[Entry]] = {}
    async for batch in tasks:
        items: list[Task | list[Entry]] = []
        latest = None
        for task in batch:
            if joins_runs(entry := task[0]):
                packs.setdefault(latest := entry.blob_name, []).append(entry)
            else:
                items.append(task)
        for name in list(packs):
            if name != latest or len(packs[name]) >= _LARGEST_GROUP:
                items.append(packs.pop(name))
        yield items
    yield list(packs.values())

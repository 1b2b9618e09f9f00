"""Indexing the tars of a source, so that their members become entries."""

import asyncio
import threading
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import aclosing, closing

from stager.engine.engine import Engine
from stager.engine.jobs import range_size
from stager.engine.reads import read_entry
from stager.errors import UsageError
from stager.selection import tar_format
from stager.selection.entry import Entry, mark_problems
from stager.selection.scratch import Deduper, Spool
from stager.sources.failures import Failure, unusable
from stager.sources.listing import PAGE, Batches
from stager.storage.base import Cause, RequestError, Store
from stager.threads import cancel_and_wait, in_thread

_COMPRESSED = (".tgz", ".tbz", ".tbz2", ".txz", ".tzst")
_TARS_AT_ONCE = 3
_RANGES_AHEAD = 2


class TarIndexer:
    """Reads each tar once, for its members' places and checksums, and keeps none of it."""

    def __init__(
        self, engine: Engine, store: Store, failures: list[Failure], *, folders: bool
    ) -> None:
        """With `folders`, each tar's members lie in a folder that is named after it."""
        self._folders = folders
        self._engine = engine
        self._store = store
        self._failures = failures
        self._stopped = threading.Event()

    async def expand(self, pinned: Batches) -> Batches:
        """The same files in the same order, with each tar's members in its place."""
        reading: deque[tuple[Entry, asyncio.Future[Spool] | None]] = deque()
        tars = 0
        try:
            with closing(Deduper()) as seen:
                async with aclosing(pinned):
                    async for batch in pinned:
                        wanted = [(entry, _is_tar(entry.path)) for entry in batch]
                        for entry, is_tar in wanted:
                            tars += 1 if is_tar else 0
                            reading.append((entry, self._start(entry) if is_tar else None))
                            while len(reading) >= _TARS_AT_ONCE:
                                async for members in self._finish(reading, seen):
                                    yield members
                while reading:
                    async for members in self._finish(reading, seen):
                        yield members
        finally:
            self._stopped.set()
            await cancel_and_wait(*(task for _, task in reading if task))
        if not tars and not self._failures:
            raise UsageError(
                f"--inside-tars found no file named *.tar under {self._store.url}. "
                "Check the prefix and the selection, which chooses tars and not their members."
            )

    def _start(self, tar: Entry) -> asyncio.Future[Spool]:
        file = _RemoteFile(self._engine, self._store, tar, self._stopped)
        return asyncio.ensure_future(in_thread(self._read, tar, file))

    def _read(self, tar: Entry, file: "_RemoteFile") -> Spool:
        spool, members = Spool(), []
        try:
            for member in tar_format.members(file, tar.size or 0):
                if member.offset is not None:
                    member = member._replace(
                        etag=tar.etag,
                        version_id=tar.version_id,
                        blob=tar.blob_name,
                        offset=member.offset + (tar.offset or 0),
                    )
                if self._folders:
                    member = member._replace(path=f"{tar.path[: -len('.tar')]}/{member.path}")
                members.append(member)
                if len(members) == PAGE:
                    spool.add(members)
                    members = []
        except tar_format.CompressedTarError:
            raise _compressed(tar.path) from None
        except tar_format.DamagedTarError as error:
            detail = f"The tar {error}. Only the members before that are indexed."
            self._failures.append(Failure(tar.path, tar.row, Cause.REJECTED.value, detail))
        except RequestError as error:
            self._failures.append(Failure(tar.path, tar.row, error.cause.value, error.detail))
        finally:
            file.close()
        spool.add(members)
        return spool

    async def _finish(
        self, reading: deque[tuple[Entry, asyncio.Future[Spool] | None]], seen: Deduper
    ) -> Batches:
        entry, task = reading[0]
        if task is None:
            yield self._usable([entry], None, seen)
        else:
            with closing(await task) as spool:
                for members in spool.batches():
                    yield self._usable(members, entry, seen)
                    await asyncio.sleep(0)
        reading.popleft()

    def _usable(self, batch: list[Entry], tar: Entry | None, seen: Deduper) -> list[Entry]:
        batch = mark_problems(batch)
        firsts = seen.feed([entry for entry in batch if entry.problem is None])
        if len(firsts) < len(batch):
            self._failures += _left_out(batch, firsts, tar)
        return firsts


def _left_out(batch: list[Entry], kept: list[Entry], tar: Entry | None) -> Iterator[Failure]:
    identities = set(map(id, kept))
    for entry in batch:
        if id(entry) not in identities:
            repeated = (
                "An earlier tar or file has the same name, and only that one is indexed. "
                "To keep both, add --tar-folders, which gives each tar a folder."
            )
            failure = Failure(entry.path, None, Cause.COLLISION.value, repeated)
            if entry.problem:
                failure = unusable(entry)
            yield failure._replace(detail=f"In {tar.path}: {failure.detail}") if tar else failure


def _is_tar(path: str) -> bool:
    """Refuses a compressed one before anything of its batch is read."""
    name = path.lower()
    stem, _, extension = name.rpartition(".")
    if name.endswith(_COMPRESSED) or (
        stem.endswith(".tar") and extension in ("gz", "bz2", "xz", "zst", "zstd", "lz4", "lz", "z")
    ):
        raise _compressed(path)
    return extension == "tar"


def _compressed(path: str) -> UsageError:
    return UsageError(
        f"{path} is a compressed tar, so no range of it holds one file. Store it uncompressed, "
        "leave it out with --exclude, or extract it and run `stager publish --pack`."
    )


class _RemoteFile:
    """An entry as a file, for a thread that reads it from start to end. It fetches ahead."""

    def __init__(self, engine: Engine, store: Store, entry: Entry, stop: threading.Event) -> None:
        self._engine = engine
        self._store = store
        self._entry = entry
        self._stop = stop
        self._loop = asyncio.get_running_loop()
        self._position = self._asked = 0
        self._coming: deque[Future[bytes]] = deque()
        self._start, self._held = 0, b""

    def seek(self, offset: int) -> int:
        self._position = offset
        return offset

    def tell(self) -> int:
        return self._position

    def read(self, size: int) -> bytes:
        end = min(self._position + size, self._entry.size or 0)
        while self._start + len(self._held) < end:
            # `tarfile` steps back by a block at most.
            keep = min(len(self._held), max(0, self._position - tar_format.BLOCK - self._start))
            self._start, self._held = self._start + keep, self._held[keep:] + self._next_range()
        if self._position < self._start:
            raise tar_format.DamagedTarError("has a header that points backwards")
        data = self._held[self._position - self._start : end - self._start]
        self._position += len(data)
        return data

    def _next_range(self) -> bytes:
        if self._stop.is_set():
            raise asyncio.CancelledError
        size = self._entry.size or 0
        while len(self._coming) < _RANGES_AHEAD and self._asked < size:
            length = min(range_size(self._engine.gate.pacer), size - self._asked)
            fetch = read_entry(self._engine, self._store, self._entry, self._asked, length)
            self._coming.append(asyncio.run_coroutine_threadsafe(fetch, self._loop))
            self._asked += length
        if not self._coming:
            raise RequestError(Cause.CHANGED, "The blob became shorter.")
        return self._coming.popleft().result()

    def close(self) -> None:
        for fetch in self._coming:
            fetch.cancel()

"""Indexing the tars of a source, so that their members become entries."""

import asyncio
import re
from collections import deque
from collections.abc import AsyncGenerator
from contextlib import aclosing, closing

from stager.engine.engine import Engine
from stager.engine.jobs import RANGE_SIZE
from stager.engine.reads import read_chunks
from stager.errors import UsageError
from stager.selection import tar_format
from stager.selection.entry import Entry, mark_problems
from stager.selection.scratch import Deduper, Spool
from stager.sources.failures import Failure, unusable
from stager.sources.listing import PAGE, Batches
from stager.storage.base import Cause, RequestError, Store
from stager.threads import cancel_and_wait, in_thread

_COMPRESSED = re.compile(r"(?i)\.(tgz|tbz2?|txz|tzst|tar\.(gz|bz2|xz|zstd?|lz4?|z))\Z")
_TARS_AT_ONCE = 3
_REPEATED = (
    "An earlier tar or file has the same name, and only that one is indexed. "
    "To keep both, add --tar-folders, which gives each tar a folder."
)


class TarIndexer:
    """Reads each tar once, for its members' places and checksums, and keeps none of its bytes."""

    def __init__(
        self, engine: Engine, store: Store, failures: list[Failure], *, folders: bool
    ) -> None:
        """With `folders`, each tar's members lie in a folder that is named after it."""
        self._folders = folders
        self._engine = engine
        self._store = store
        self._reported = failures
        self._failures: list[Failure] = []  # reported last, in the order of the tars' members

    async def expand(self, pinned: Batches) -> Batches:
        """The same files in the same order, with each tar's members in its place."""
        reading: deque[asyncio.Task[Spool]] = deque()
        has_tars = False
        try:
            with closing(Deduper()) as seen:
                async with aclosing(pinned):
                    async for batch in pinned:
                        tars = deque(filter(_is_tar, batch))
                        for entry in batch:
                            while tars and len(reading) < _TARS_AT_ONCE:
                                reading.append(asyncio.create_task(self._index(tars.popleft())))
                            if not _is_tar(entry):
                                yield self._usable([entry], seen, "")
                                continue
                            has_tars = True
                            with closing(await reading.popleft()) as spool:
                                for members in spool.batches():
                                    yield self._usable(members, seen, f"In {entry.path}: ")
                                    await asyncio.sleep(0)  # the other tars go on meanwhile
        finally:
            await cancel_and_wait(*reading)
        self._reported += self._failures
        if not has_tars and not self._reported:
            raise UsageError(
                f"--inside-tars found no file named *.tar under {self._store.url}. "
                "Check the prefix and the selection, which chooses tars and not their members."
            )

    async def _index(self, tar: Entry) -> Spool:
        file = _Download(read_chunks(self._engine, self._store, tar, first=RANGE_SIZE))
        async with aclosing(file):
            return await in_thread(self._read, tar, file)

    def _read(self, tar: Entry, file: "_Download") -> Spool:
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
            detail = error.detail
            if error.cause is Cause.CHECKSUM:  # any member may be the damaged one
                spool.close()
                spool, members = Spool(), []
                detail = "The tar does not match its checksum. Store it again."
            self._failures.append(Failure(tar.path, tar.row, error.cause.value, detail))
        spool.add(members)
        return spool

    def _usable(self, batch: list[Entry], seen: Deduper, where: str) -> list[Entry]:
        """Those with a safe name that is new. The others are noted as failures."""
        batch = mark_problems(batch)
        usable = seen.feed([entry for entry in batch if entry.problem is None])
        kept = set(map(id, usable))
        for entry in (entry for entry in batch if id(entry) not in kept):
            repeated = Failure(entry.path, None, Cause.COLLISION.value, _REPEATED)
            failure = unusable(entry) if entry.problem else repeated
            self._failures.append(failure._replace(detail=where + failure.detail))
        return usable


def _is_tar(entry: Entry) -> bool:
    """Refuses a compressed one before anything of its batch is read."""
    if _COMPRESSED.search(entry.path):
        raise _compressed(entry.path)
    return entry.path.lower().endswith(".tar")


def _compressed(path: str) -> UsageError:
    return UsageError(
        f"{path} is a compressed tar, so no range of it holds one file. Store it uncompressed, "
        "leave it out with --exclude, or extract it and run `stager publish --pack`."
    )


class _Download:
    """Chunks that arrive on the event loop, as a file for a thread that reads from start to end."""

    def __init__(self, chunks: AsyncGenerator[bytes, None]) -> None:
        self._chunks = chunks
        self._loop = asyncio.get_running_loop()
        self._fetch: asyncio.Future[bytes] | None = None
        self._position = 0
        self._start, self._held = 0, b""

    def seek(self, offset: int) -> int:
        self._position = offset
        return offset

    def tell(self) -> int:
        return self._position

    def read(self, size: int) -> bytes:
        end = self._position + size
        while self._start + len(self._held) < end:
            if not (chunk := asyncio.run_coroutine_threadsafe(self._next(), self._loop).result()):
                break
            # `tarfile` steps back by a block at most.
            drop = min(len(self._held), max(0, self._position - tar_format.BLOCK - self._start))
            self._start, self._held = self._start + drop, self._held[drop:] + chunk
        if self._position < self._start:
            raise tar_format.DamagedTarError("has a header that points backwards")
        data = self._held[self._position - self._start : end - self._start]
        self._position += len(data)
        return data

    async def _next(self) -> bytes:
        self._fetch = asyncio.ensure_future(anext(self._chunks, b""))
        return await self._fetch

    async def aclose(self) -> None:
        if self._fetch:
            await cancel_and_wait(self._fetch)
        await self._chunks.aclose()

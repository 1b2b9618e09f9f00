"""Reading the files that are being published, from a folder or through the engine."""

import asyncio
import hashlib
import os
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, closing
from typing import NamedTuple, Protocol

from stager.engine.jobs import Job, join_neighbours
from stager.engine.reads import read_entry, read_job, read_whole
from stager.engine.scheduler import Scheduler
from stager.errors import StagerError, UsageError
from stager.publishing.known_hashes import Hashes, KnownHashes
from stager.selection.entry import Entry, name_bytes
from stager.selection.scratch import ScratchTable, Spool
from stager.sources.listing import look_up
from stager.sources.subset import Subset
from stager.storage.base import Cause, RequestError
from stager.storage.content import BLOCK_SIZE, Content, block_count, block_span, changed, md5_of
from stager.storage.open_files import FileState, Stamp, hash_file, is_log, opened, read_exactly
from stager.threads import in_thread, iterate_in_thread


class Loaded(NamedTuple):
    stamp: str  # changes whenever the file does
    md5: str
    content: Content | bytes  # bytes for a file that is to be packed


class Loader(Protocol):
    is_local: bool

    def recall(self, entry: Entry) -> tuple[str, str | None, str | None]:
        """A file's stamp, and its MD5 and SHA-256 if they are known without reading. It blocks."""

    async def load(self, entries: list[Entry], packs: Callable[[Entry], bool]) -> dict[str, Loaded]:
        """Read the files, and return them by path. `packs` says which are to be packed."""

    async def look_again(self, stamped: Spool) -> None:
        """Raise if a file no longer has the stamp that stands as its `etag`.

        Files are read one after another, so without this a version could have the old form of one
        file and the new form of another.
        """


def open_loader(stack: AsyncExitStack, subset: Subset, *, rehash: bool) -> Loader:
    if (root := subset.source.local_path) and subset.manifest is None:
        return _FolderLoader(root, stack.enter_context(KnownHashes(root, rehash=rehash)))
    return _StoreLoader(subset)


class _FolderLoader:
    is_local = True

    def __init__(self, root: str, hashes: KnownHashes) -> None:
        self._root = root
        self._hashes = hashes

    def recall(self, entry: Entry) -> tuple[str, str | None, str | None]:
        stamp = self._stamp(entry)
        md5, sha256 = self._hashes.recall(entry.path, stamp) or (None, None)
        return str(stamp), md5, sha256

    def _stamp(self, entry: Entry) -> Stamp:
        try:
            return Stamp.of(os.stat(self._root + entry.path))
        except OSError:
            raise changed(self._root + entry.path) from None

    async def load(self, entries: list[Entry], packs: Callable[[Entry], bool]) -> dict[str, Loaded]:
        return await in_thread(lambda: {e.path: self._load(e, packs(e)) for e in entries})

    def _load(self, entry: Entry, packed: bool) -> Loaded:
        path = self._root + entry.path
        try:
            with opened(path) as fd:
                stamp, has_writer, is_tracked = FileState.of(fd)
                if has_writer and not is_log(entry.path):
                    raise UsageError(
                        f"{path} is open for writing, so it may be half written, and no version "
                        "was made. Publish again once it is closed, or leave it out with --exclude."
                    )
                if packed and stamp.size != entry.size:
                    raise changed(path)
                content = read_exactly(fd, 0, stamp.size) if packed else hash_file(path)
        except RequestError as error:
            if error.cause is Cause.UNREADABLE:
                raise UsageError(f"{path}: {error}") from None
            raise changed(path) from None
        if isinstance(content, bytes):
            hashes = Hashes(md5_of(content))
        else:
            hashes = Hashes(content.md5, content.sha256)
        # A file that changed meanwhile has another stamp, and so will never match this one.
        if is_tracked:
            self._hashes.remember(entry.path, stamp, hashes)
        return Loaded(str(stamp), hashes.md5, content)

    async def look_again(self, stamped: Spool) -> None:
        def look() -> None:
            for entry in stamped.entries():
                if str(self._stamp(entry)) != entry.etag:
                    raise changed(self._root + entry.path)

        await in_thread(look)


class _StoreLoader:
    is_local = False

    def __init__(self, subset: Subset) -> None:
        self._subset = subset
        self._engine = subset.engine
        self._store = subset.store

    def recall(self, entry: Entry) -> tuple[str, str | None, str | None]:
        # Storage does not check a blob's MD5, so it may be stale. Without an ETag it is a hash
        # that a publisher took.
        return self._stamp(entry), None if entry.etag else entry.md5, None

    def _stamp(self, entry: Entry) -> str:
        version = f"{self._store.url}{entry.blob_name} {entry.offset} {entry.etag or entry.md5}"
        return hashlib.blake2b(name_bytes(version), digest_size=12).hexdigest()

    async def load(self, entries: list[Entry], packs: Callable[[Entry], bool]) -> dict[str, Loaded]:
        small = [entry for entry in entries if (entry.size or 0) <= BLOCK_SIZE]
        fetched = await self._fetch_small(small)

        def hold(entry: Entry) -> Loaded:
            if packs(entry):
                return Loaded(self._stamp(entry), md5_of(fetched[entry.path]), fetched[entry.path])
            content = Content(self._store.url + entry.path)
            content.add(fetched[entry.path])
            return Loaded(self._stamp(entry), content.md5, content)

        held = await in_thread(lambda: {entry.path: hold(entry) for entry in small})
        return {e.path: held.get(e.path) or await self._hash_large(e) for e in entries}

    async def _fetch_small(self, entries: list[Entry]) -> dict[str, bytes]:
        engine, store, fetched = self._engine, self._store, {}

        async def fetch(run: list[Entry]) -> None:
            try:
                if run[0].offset is None:
                    fetched[run[0].path] = await read_whole(engine, store, run[0])
                    return
                outcomes = await read_job(engine, store.open, Job(run))
            except RequestError as error:
                raise self._ending(run[0], error) from None
            for entry, outcome in zip(run, outcomes, strict=True):
                if isinstance(outcome, RequestError):
                    raise self._ending(entry, outcome)
                fetched[entry.path] = bytes(outcome[1])

        async def runs() -> AsyncIterator[list[list[Entry]]]:
            yield [[entry] for entry in entries if entry.offset is None]
            packed = (entry for entry in entries if entry.offset is not None)
            yield list(join_neighbours(packed, engine.limiter.pacer, most=BLOCK_SIZE))

        if entries:
            await Scheduler(engine, fetch).run(runs())
        return fetched

    async def _hash_large(self, entry: Entry) -> Loaded:
        """It is stored under its hash, so it is read once to find that, and again if it is new."""

        async def read(offset: int, length: int) -> bytes:
            try:
                return await read_entry(self._engine, self._store, entry, offset, length)
            except RequestError as error:
                raise self._ending(entry, error) from None

        size, content = entry.size or 0, Content(self._store.url + entry.path, read)
        block = await read(*block_span(size, 0))
        for index in range(1, block_count(size)):
            hashing = in_thread(content.add, block)
            block, _ = await asyncio.gather(read(*block_span(size, index)), hashing)
        await in_thread(content.add, block)
        if content.size != size or entry.md5 not in (None, content.md5):
            raise StagerError(
                f"{content.label} does not match its stored MD5, so no version was made."
            )
        return Loaded(self._stamp(entry), content.md5, content)

    def _ending(self, entry: Entry, error: RequestError) -> StagerError:
        label = self._store.url + entry.path
        if error.cause in (Cause.CHANGED, Cause.NOT_FOUND) and self._subset.manifest is None:
            return changed(label)
        if error.cause in (Cause.CHANGED, Cause.NOT_FOUND, Cause.CHECKSUM, Cause.ARCHIVED):
            return StagerError(f"No version was made, since {label} cannot be read: {error}")
        return error.ending(f"read {label}")

    async def look_again(self, stamped: Spool) -> None:
        if self._subset.manifest is not None:  # every read has asked for the pinned version
            return
        with closing(ScratchTable(2)) as table:
            await in_thread(table.add, ((entry.path, entry.etag) for entry in stamped.entries()))
            async for rows in iterate_in_thread(table.by_key()):  # so neighbours share a listing
                found = await look_up(self._engine, self._store, (path for path, _ in rows))
                for path, stamp in rows:
                    now = found.get(path)
                    if not now or self._stamp(Entry(path, now.size, now.etag, now.md5)) != stamp:
                        raise changed(self._store.url + path)

"""Reading the files that are being published, from a folder or through the engine."""

import asyncio
import hashlib
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import aclosing
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Protocol

from stager.engine.jobs import Job, join_neighbours
from stager.engine.reads import read_entry, read_job, read_whole
from stager.engine.scheduler import Scheduler
from stager.errors import StagerError, UsageError
from stager.lists import ListBase
from stager.selection.entry import Entry, name_bytes
from stager.selection.scratch import Spool
from stager.selection.selection import Selection
from stager.sources.name_lists import NameList
from stager.sources.pinning import Pinning
from stager.sources.subset import NamedSubset, Subset
from stager.storage.base import Cause, RequestError
from stager.storage.content import (
    BLOCK_SIZE,
    Content,
    Hashes,
    HeldContent,
    block_size,
    changed,
    hash_file,
    md5_of,
    read_file,
    state_of,
)
from stager.storage.known_hashes import Known, KnownHashes
from stager.storage.open_files import is_log
from stager.storage.stamps import Stamp
from stager.threads import cancel_and_wait, in_thread


class Loaded(NamedTuple):
    """A file that has been read: `data` if it is to be packed, and otherwise `content`."""

    md5: str
    stamp: str | None  # changes whenever the file does
    data: bytes = b""
    content: Content | None = None


class Loader(Protocol):
    def close(self) -> None: ...

    async def with_known_md5(self, entries: list[Entry]) -> list[Entry]:
        """The entries, with an MD5 wherever that is known without reading."""

    def stamp_without_reading(self, entry: Entry) -> str | None:
        """Its stamp, if an equal one from an earlier run shows that it has not changed."""

    async def load(self, entries: list[Entry], packs: Callable[[Entry], bool]) -> list[Loaded]: ...

    async def look_again(self, stamped: Spool) -> None:
        """Raise if a file no longer has the stamp that stands as its `etag`.

        Files are read one after another, so without this a version could have the old form of one
        file and the new form of another.
        """


def loader_for(subset: Subset, rehash: bool) -> Loader:
    if subset.source.local_path and subset.manifest is None:
        return _FolderLoader(subset.source.local_path, rehash)
    return _StoreLoader(subset)


@dataclass(frozen=True, slots=True)
class _RememberedContent(Content):
    """Hashed by an earlier run. It is read only if the dataset turns out to lack it."""

    known_sha256: str

    @property
    def sha256(self) -> str:
        return self.known_sha256

    async def ready(self) -> Content:
        content = await asyncio.to_thread(hash_file, self.path)
        if content.sha256 != self.known_sha256:
            raise UsageError(f"{changed(self.path)} If nothing did, add --rehash.")
        return content


class _FolderLoader:
    def __init__(self, root: str, rehash: bool) -> None:
        self._root = root
        self._hashes = KnownHashes(root, trusted=not rehash)

    def close(self) -> None:
        self._hashes.close()

    async def with_known_md5(self, entries: list[Entry]) -> list[Entry]:
        def recall(entry: Entry) -> Entry:
            stamp = self._stamp(entry.path)
            known = self._hashes.recall(entry.path, stamp)
            return entry._replace(md5=known.md5, etag=str(stamp)) if known else entry

        return await in_thread(lambda: list(map(recall, entries)))

    def stamp_without_reading(self, entry: Entry) -> str | None:
        return entry.etag if entry.md5 else None  # as `with_known_md5` has left it

    def _stamp(self, name: str) -> Stamp:
        try:
            return Stamp.of(os.stat(self._root + name))
        except OSError:
            raise changed(self._root + name) from None

    async def load(self, entries: list[Entry], packs: Callable[[Entry], bool]) -> list[Loaded]:
        return await in_thread(lambda: [self._load_one(entry, packs(entry)) for entry in entries])

    def _load_one(self, entry: Entry, packed: bool) -> Loaded:
        path, stamp = self._root + entry.path, self._stamp(entry.path)
        known = None if packed else self._hashes.recall(entry.path, stamp)
        if known and known.sha256:
            remembered = _RememberedContent(path, stamp.size, known.md5, [], known.sha256)
            return Loaded(known.md5, str(stamp), content=remembered)
        _, has_writer, is_tracked = state_of(path)
        if has_writer and not is_log(entry.path):
            raise UsageError(
                f"{path} is open for writing, so it may be half written, and no version was made. "
                "Publish again once it is closed, or leave it out with --exclude."
            )
        if packed:
            data = read_file(path, entry.size or 0)
            loaded = Loaded(md5_of(data), str(stamp), data)
        else:
            content = hash_file(path)
            loaded = Loaded(content.md5, str(stamp), content=content)
        # A file that changed meanwhile has another stamp, and so will never match this one.
        if is_tracked:
            sha256 = loaded.content.sha256 if loaded.content else None
            self._hashes.remember(entry.path, stamp, Known(loaded.md5, sha256))
        return loaded

    async def look_again(self, stamped: Spool) -> None:
        def look() -> None:
            for entry in stamped.entries():
                if str(self._stamp(entry.path)) != entry.etag:
                    raise changed(self._root + entry.path)

        await in_thread(look)


class _StoreLoader:
    def __init__(self, subset: Subset) -> None:
        self._subset = subset
        self._engine = subset.engine
        self._store = subset.store

    def close(self) -> None:
        pass

    async def with_known_md5(self, entries: list[Entry]) -> list[Entry]:
        # Storage does not check a blob's MD5, so it may be stale. Without an ETag it is a hash
        # that a publisher took.
        return [entry._replace(md5=None) if entry.etag else entry for entry in entries]

    def stamp_without_reading(self, entry: Entry) -> str | None:
        version = f"{self._store.url}{entry.blob_name} {entry.offset} {entry.etag or entry.md5}"
        return hashlib.blake2b(name_bytes(version), digest_size=12).hexdigest()

    async def load(self, entries: list[Entry], packs: Callable[[Entry], bool]) -> list[Loaded]:
        small = [entry for entry in entries if (entry.size or 0) <= BLOCK_SIZE]
        fetched = await self._fetch_small(small)

        def hold(entry: Entry) -> Loaded:
            data, stamp = fetched[entry.path], self.stamp_without_reading(entry)
            if packs(entry):
                return Loaded(md5_of(data), stamp, data)
            content = HeldContent.of(self._store.url + entry.path, [data])
            return Loaded(content.md5, stamp, content=content)

        loaded = await in_thread(lambda: {entry.path: hold(entry) for entry in small})
        return [loaded.get(entry.path) or await self._hash_large(entry) for entry in entries]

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
            yield list(join_neighbours(packed, engine.gate.pacer, most=BLOCK_SIZE))

        if entries:
            await Scheduler(engine, fetch).run(runs())
        return fetched

    async def _hash_large(self, entry: Entry) -> Loaded:
        """It is stored under its hash, so it is read once to find that, and again if it is new."""
        size, hashes = entry.size or 0, Hashes()
        fetch = partial(self._fetch_block, entry)
        count = -(-size // block_size(size))
        coming = asyncio.ensure_future(fetch(0))
        try:
            for number in range(1, count + 1):
                block = await coming
                if number < count:
                    coming = asyncio.ensure_future(fetch(number))
                await in_thread(hashes.add_block, [block])
        finally:
            await cancel_and_wait(coming)
        label = self._store.url + entry.path
        if hashes.size != size or entry.md5 not in (None, hashes.md5):
            raise StagerError(f"{label} does not match its stored MD5, so no version was made.")
        loop = asyncio.get_running_loop()
        content = _RemoteContent(label, size, hashes.md5, hashes.marks, fetch, loop)
        return Loaded(content.md5, self.stamp_without_reading(entry), content=content)

    async def _fetch_block(self, entry: Entry, number: int) -> bytes:
        size = entry.size or 0
        start = number * block_size(size)
        try:
            length = min(block_size(size), size - start)
            return await read_entry(self._engine, self._store, entry, start, length)
        except RequestError as error:
            raise self._ending(entry, error) from None

    def _ending(self, entry: Entry, error: RequestError) -> StagerError:
        label = self._store.url + entry.path
        if error.cause in (Cause.CHANGED, Cause.NOT_FOUND) and self._subset.manifest is None:
            return changed(label)
        if error.cause in (Cause.CHANGED, Cause.NOT_FOUND, Cause.CHECKSUM, Cause.ARCHIVED):
            return StagerError(f"No version was made, since {label} cannot be read: {error}")
        return error.ending(f"read {label}")

    async def look_again(self, stamped: Spool) -> None:
        first = self._subset
        if first.manifest is not None:  # every read has asked for the pinned version
            return
        names: NameList = _SpooledNames(stamped)
        again = NamedSubset(
            first.source, first.engine, first.store, first.base, Selection(), None, names
        )
        earlier = stamped.entries()
        async with aclosing(Pinning(again).outcomes()) as batches:
            async for batch in batches:
                for now, then in zip(batch, earlier, strict=False):
                    if self.stamp_without_reading(now) != then.etag:
                        raise changed(self._store.url + then.path)


class _SpooledNames(NameList):
    def __init__(self, spool: Spool) -> None:
        super().__init__()
        self._spool = spool

    def read(self, base: ListBase) -> Iterator[list[Entry]]:
        return ([Entry(entry.path) for entry in batch] for batch in self._spool.batches())

    def fingerprint(self) -> str:
        return ""


@dataclass(frozen=True, slots=True)
class _RemoteContent(Content):
    fetch: Callable[[int], Awaitable[bytes]]
    loop: asyncio.AbstractEventLoop

    async def load_block(self, index: int) -> bytes:
        return await in_thread(self.checked, index, await self.fetch(index))

    def read_block(self, index: int) -> bytes:
        return asyncio.run_coroutine_threadsafe(self.load_block(index), self.loop).result()

"""Pinning once for all nodes: the first node pins the selection, and the others copy the result.

The result is two files. One is a manifest, which stays empty if the source has its own. The other
is JSON, with the version that a dataset's name stood for and the names that could not be pinned.
They are sent only to a node that proves that it may read the source.
"""

import asyncio
import heapq
import hmac
import json
import os
import struct
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, aclosing, closing, suppress
from itertools import chain
from operator import attrgetter
from time import monotonic

from stager.engine.reads import read_entry
from stager.errors import StagerError
from stager.peers.group import Group, Peer, Topic
from stager.progress import log
from stager.selection.entry import Entry, mark_problems
from stager.selection.manifest_file import Manifest
from stager.selection.manifest_format import ManifestWriter
from stager.selection.scratch import ScratchTable
from stager.selection.selection import Selection
from stager.sources.pinning import Pinning
from stager.sources.subset import Subset
from stager.storage.base import Cause, RequestError
from stager.storage.body import Bytes
from stager.threads import cancel_and_wait, in_thread
from stager.units import MIB, Allowance

_CHUNK = 4 * MIB
_REQUEST = struct.Struct("<32sBQ")  # a signature, which of the two files, and an offset
_POLL_SECONDS = 0.5
_PROOF_FILES, _PROOF_BYTES = 8, 256
_CAUSES = frozenset(Cause)


class ReadProof:
    """Shows other nodes that this one may read the source, though no credential travels.

    Each node reads the same few bytes from storage itself, and signs its messages with them.
    """

    def __init__(self, subset: Subset, entries: Iterable[Entry]) -> None:
        """It blocks while it goes through `entries`, which are the same on all nodes."""
        self._subset = subset
        files = (entry for entry in entries if entry.size and not entry.problem)
        self.largest = heapq.nlargest(_PROOF_FILES, files, key=attrgetter("size", "path"))
        self.key: bytes | None = None
        self._reading = asyncio.Lock()

    async def read(self) -> None:
        async with self._reading:
            if self.key is None:
                self.key = await self._read_key()

    async def _read_key(self) -> bytes:
        engine, store = self._subset.engine, self._subset.store
        for entry in self.largest:
            start = (entry.size or 0) // 2  # a header would be easy to guess
            length = min(_PROOF_BYTES, (entry.size or 0) - start)
            with suppress(RequestError):  # the download itself reports it
                return await read_entry(engine, store, entry, start, length)
        return os.urandom(32) if self.largest else b""

    def sign(self, *words: object) -> bytes:
        assert self.key is not None
        return hmac.digest(self.key, repr(words).encode(), "sha256")


class Agreement(ExitStack):
    """After `reach`, its public attributes are the same on all nodes."""

    def __init__(self, group: Group, subset: Subset, allowance: Allowance | None) -> None:
        super().__init__()
        self.dataset: str | None = None
        self.manifest: Manifest | None = None
        self.unpinned: list[Entry] = []  # each node's own download tries or reports these
        # Where the source has a manifest, each node reads the names itself, so none needs a proof.
        self.proof = ReadProof(subset, ())
        self._group = group
        self._subset = subset
        self._allowance = allowance
        self._files = [self.enter_context(tempfile.TemporaryFile()) for _ in range(2)]  # noqa: SIM115
        self._rows = self.enter_context(closing(ScratchTable(2)))  # which no manifest keeps
        group.answers[Topic.PROOF] = self._name_proof_files
        group.answers[Topic.PIN] = self._send_chunk

    def batches(self) -> Iterator[list[Entry]]:
        assert self.manifest is not None
        self._rows.index()
        for batch in self.manifest.select(Selection(), spread=True):
            if self._subset.names_unconfirmed:
                rows = dict(self._rows.with_keys([entry.path for entry in batch]))
                batch = [entry._replace(row=rows.get(entry.path)) for entry in batch]
            yield batch
        yield self.unpinned

    async def reach(self, *, alone: bool) -> None:
        """With `alone`, the nodes may have asked for different things, so each pins for itself."""
        if alone or not await self._copy_from_another():
            await self._pin()
        self._group.publish(has_pin=True)

    async def _copy_from_another(self) -> bool:
        """Wait for the first live node to pin, for as long as it makes progress."""
        group, waiting_since, progress = self._group, monotonic(), 0
        while True:
            # Any node that has the pin passes it on, which matters if the first is lost.
            if holder := next((peer for peer in group.live if peer.state.has_pin), None):
                if (is_copied := await self._copy(holder)) or not holder.is_lost:
                    return is_copied
            elif not group.live or (first := group.live[0]).index > group.me:
                return False
            elif first.state.progress != progress:
                waiting_since, progress = monotonic(), first.state.progress
            elif monotonic() - waiting_since > group.wait:
                log.warning("Node %d is slow to pin the files, so this one does.", first.index)
                return False
            else:
                await group.next_change(_POLL_SECONDS)

    async def _pin(self) -> None:
        self._empty_files()
        unpinned = [] if self._subset.manifest else await self._write_manifest()
        self._files[1].write(json.dumps([self._subset.source.dataset, unpinned]).encode())
        await in_thread(self._open)
        if self.manifest:
            entries = chain.from_iterable(self.manifest.select(Selection()))
            self.proof = await in_thread(ReadProof, self._subset, entries)

    async def _write_manifest(self) -> list[tuple[str, int | None, str | None]]:
        pinning = Pinning(self._subset, self._allowance)
        writer = ManifestWriter(self._files[0], self._subset.store.url)
        unpinned = []

        async def tell_progress() -> None:
            while True:
                # A sample gives no file until all is listed, so storage's answers count too.
                answered_at = self._subset.engine.policy.answered_at
                self._group.publish(progress=hash((pinning.entries.count, answered_at)))
                await asyncio.sleep(_POLL_SECONDS)

        telling = asyncio.create_task(tell_progress())
        try:
            async with aclosing(pinning.outcomes()) as outcomes:
                async for batch in outcomes:
                    writer.add([entry for entry in batch if entry.problem is None])
                    await self._note_rows(batch)
                    unpinned += [
                        (entry.path, entry.row, None if entry.problem in _CAUSES else entry.problem)
                        for entry in batch
                        if entry.problem
                    ]
        finally:
            await cancel_and_wait(telling)
        writer.finish()
        return unpinned

    async def _note_rows(self, batch: list[Entry]) -> None:
        if self._subset.names_unconfirmed:
            rows = [(entry.path, entry.row) for entry in batch if entry.problem is None]
            await in_thread(self._rows.add, rows)

    def _empty_files(self) -> None:
        for file in self._files:
            file.seek(0)
            file.truncate()

    async def _copy(self, holder: Peer) -> bool:
        self._empty_files()
        try:
            named = json.loads(bytes(await holder.ask(Topic.PROOF, b"") or b""))
            files = [Entry(str(path), int(size), etag and str(etag)) for path, size, etag in named]
        except (ValueError, TypeError):
            return False
        self.proof = ReadProof(self._subset, mark_problems(files))
        await self.proof.read()
        for number, file in enumerate(self._files):
            while chunk := await holder.ask(Topic.PIN, self._request(number, file.tell())):
                await in_thread(file.write, chunk)
        if holder.is_lost or not self._files[1].tell():  # the second if the proof was refused
            return False
        try:
            await in_thread(self._open)
        except (StagerError, ValueError, TypeError):
            log.warning("What node %d has pinned cannot be read, so this one pins.", holder.index)
            return False
        if self._subset.names_unconfirmed:  # the report accounts for the rows of its own list
            async for batch in self._subset.entries().batches():
                await self._note_rows(batch)
        return True

    def _open(self) -> None:
        """The manifest is read like any other, so it can hold no unsafe name."""
        for file in self._files:
            file.seek(0)  # which also flushes it
        dataset, unpinned = json.load(self._files[1])
        self.dataset = dataset and str(dataset)
        entries = [
            Entry(str(path), row=row and int(row), problem=problem and str(problem))
            for path, row, problem in unpinned
        ]
        self.unpinned = mark_problems(entries)
        if self._subset.manifest is None:
            self.manifest = Manifest(self._files[0], "the first node's manifest")

    def _request(self, number: int, offset: int) -> bytes:
        return _REQUEST.pack(self.proof.sign("pin", number, offset), number, offset)

    async def _name_proof_files(self, request: memoryview) -> list[Bytes]:
        return [json.dumps([(e.path, e.size, e.etag) for e in self.proof.largest]).encode()]

    async def _send_chunk(self, request: memoryview) -> list[Bytes]:
        _, number, offset = _REQUEST.unpack(request)
        await self.proof.read()
        if not hmac.compare_digest(request, self._request(number, offset)):
            return []
        return [await in_thread(os.pread, self._files[number].fileno(), _CHUNK, offset)]

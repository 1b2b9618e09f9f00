"""Pinning once for all nodes. The first node pins, and the others take what it has pinned.

It passes on a manifest, unless the source has its own, and then some JSON. That has the version
that a dataset's name stood for, and the names that could not be pinned. Only a node that
may read the source is sent a manifest.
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
from typing import BinaryIO, NamedTuple

from stager.engine.reads import read_entry
from stager.errors import StagerError
from stager.peers.group import Bytes, Group, Peer, Topic
from stager.progress import log
from stager.selection.entry import Entry, mark_problems
from stager.selection.manifest_file import Manifest
from stager.selection.manifest_writer import ManifestWriter
from stager.selection.scratch import ScratchTable
from stager.selection.selection import Selection
from stager.sources.pinning import Pinning
from stager.sources.subset import Subset
from stager.storage.base import Cause, RequestError
from stager.threads import cancel_and_wait, in_thread
from stager.units import MIB, Allowance

_CHUNK = 4 * MIB
_REQUEST = struct.Struct("<32sQ")  # a signature, and an offset
_TRAILER = struct.Struct("<Q")  # the length of the manifest, which the JSON follows
_BEAT_SECONDS = 0.5
_PROOF_FILES, _PROOF_BYTES = 8, 256
_CAUSES = frozenset(Cause)


class Pinned(NamedTuple):
    dataset: str | None
    manifest: Manifest | None
    unpinned: list[Entry]  # each node's own download tries these, or reports their problem
    rows: ScratchTable | None  # where the node's list has each name, which no manifest keeps

    def batches(self) -> Iterator[list[Entry]]:
        assert self.manifest is not None
        if self.rows:
            self.rows.index()
        for batch in self.manifest.select(Selection(), spread=True):
            if self.rows:
                rows = dict(self.rows.with_keys([entry.path for entry in batch]))
                batch = [entry._replace(row=rows.get(entry.path)) for entry in batch]
            yield batch
        yield self.unpinned


class ReadProof:
    """Shows other nodes that this one may read the source, though no credential travels.

    Each node reads the same few bytes from storage itself, and signs what it says with them.
    """

    def __init__(self, subset: Subset, entries: Iterable[Entry]) -> None:
        """It blocks while it goes through `entries`, which are the same on all nodes."""
        self._subset = subset
        files = (entry for entry in entries if entry.size and not entry.problem)
        self.largest = heapq.nlargest(_PROOF_FILES, files, key=attrgetter("size", "path"))
        self._key: bytes | None = None
        self._reading = asyncio.Lock()

    @property
    def is_read(self) -> bool:
        return self._key is not None

    async def read(self) -> None:
        async with self._reading:
            if self._key is None:
                self._key = await self._read_key()

    async def _read_key(self) -> bytes:
        for entry in self.largest:
            start = (entry.size or 0) // 2  # a header would be easy to guess
            length = min(_PROOF_BYTES, (entry.size or 0) - start)
            with suppress(RequestError):  # the download itself reports it
                engine, store = self._subset.engine, self._subset.store
                return bytes(await read_entry(engine, store, entry, start, length))
        return os.urandom(32) if self.largest else b""

    def sign(self, *words: object) -> bytes:
        assert self._key is not None
        return hmac.digest(self._key, repr(words).encode(), "sha256")


class Agreement(ExitStack):
    def __init__(
        self, group: Group, subset: Subset, wait: float, allowance: Allowance | None
    ) -> None:
        super().__init__()
        self._group = group
        self._subset = subset
        self._wait = wait
        self._allowance = allowance
        # Where the source has a manifest, each node has read the names for itself.
        self.proof = ReadProof(subset, ())
        group.answers[Topic.PROOF] = self._name_proof_files
        group.answers[Topic.PIN] = self._answer
        self._file = self.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        self._rows: ScratchTable | None = None
        if subset.names_unconfirmed:
            self._rows = self.enter_context(closing(ScratchTable(2)))

    async def reach(self, *, alone: bool = False) -> Pinned:
        """With `alone`, the nodes may have asked for different things, so each pins for itself."""
        waiting_since, seen = monotonic(), 0
        while not alone and (first := self._first_node()):
            # Any node that has it can pass it on, which matters if the first is lost meanwhile.
            if holder := next((peer for peer in self._group.live if peer.state.pin_size), None):
                if pinned := await self._take(holder):
                    return pinned
                alone = not holder.is_lost
            elif first.state.progress != seen:
                waiting_since, seen = monotonic(), first.state.progress
            elif monotonic() - waiting_since > self._wait:
                log.warning("Node %d is slow to pin the files, so this one does.", first.index)
                alone = True
            else:
                await self._group.next_change(_BEAT_SECONDS)
        await self._pin()
        size, pinned = self._file.tell(), await in_thread(self._open)
        if pinned.manifest:
            entries = chain.from_iterable(pinned.manifest.select(Selection()))
            self.proof = await in_thread(ReadProof, self._subset, entries)
        self._group.publish(pin_size=size)
        return pinned

    def _first_node(self) -> Peer | None:
        """Of those that it can wait for: the nodes before it, and any that has the pin."""
        live, me = self._group.live, self._group.me
        return next((peer for peer in live if peer.index < me or peer.state.pin_size), None)

    async def _name_proof_files(self, request: memoryview) -> list[Bytes]:
        return [json.dumps([(e.path, e.size, e.etag) for e in self.proof.largest]).encode()]

    async def _answer(self, request: memoryview) -> list[Bytes]:
        signature, offset = _REQUEST.unpack(request)
        await self.proof.read()
        if not hmac.compare_digest(signature, self.proof.sign("pin", offset)):
            return []
        return [await in_thread(os.pread, self._file.fileno(), _CHUNK, offset)]

    async def _pin(self) -> None:
        subset, file = self._subset, self._emptied()
        unpinned = [] if subset.manifest else await self._write_manifest(file)
        manifest_size = file.tell()
        file.write(json.dumps({"dataset": subset.source.dataset, "unpinned": unpinned}).encode())
        file.write(_TRAILER.pack(manifest_size))
        file.flush()

    async def _write_manifest(self, file: BinaryIO) -> list[tuple[str, int | None, str | None]]:
        pinning = Pinning(self._subset, self._allowance)
        writer = ManifestWriter(file, self._subset.store.url)
        unpinned = []

        async def tell_progress() -> None:
            while True:
                # A sample gives no file until all is listed, so storage's answers count too.
                answered_at = self._subset.engine.policy.answered_at
                self._group.publish(progress=hash((pinning.entries.count, answered_at)))
                await asyncio.sleep(_BEAT_SECONDS)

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
        if self._rows:
            rows = [(entry.path, entry.row) for entry in batch if entry.problem is None]
            await in_thread(self._rows.add, rows)

    def _emptied(self) -> BinaryIO:
        self._file.seek(0)
        self._file.truncate()
        return self._file

    async def _take(self, first: Peer) -> Pinned | None:
        file, size = self._emptied(), first.state.pin_size
        if not await self._read_proof(first):
            return None
        while (offset := file.tell()) < size:
            request = _REQUEST.pack(self.proof.sign("pin", offset), offset)
            if not (chunk := await first.ask(Topic.PIN, request)):
                return None
            await in_thread(file.write, chunk)
        file.flush()
        try:
            pinned = await in_thread(self._open)
        except (StagerError, ValueError, LookupError, TypeError, struct.error):
            log.warning("What node %d has pinned cannot be read, so this one pins.", first.index)
            return None
        self._group.publish(pin_size=size)
        if self._subset.names_unconfirmed:  # the report accounts for the rows of its own list
            async for batch in self._subset.entries().batches():
                await self._note_rows(batch)
        return pinned

    async def _read_proof(self, first: Peer) -> bool:
        if not (answer := await first.ask(Topic.PROOF, b"")):
            return False
        try:
            told = json.loads(bytes(answer))
            files = [Entry(str(path), int(size), etag and str(etag)) for path, size, etag in told]
        except (ValueError, TypeError):
            return False
        self.proof = ReadProof(self._subset, mark_problems(files))
        await self.proof.read()
        return True

    def _open(self) -> Pinned:
        """The manifest is read like any other, so it can hold no unsafe name."""
        fd = self._file.fileno()
        end = os.fstat(fd).st_size - _TRAILER.size
        (manifest_size,) = _TRAILER.unpack(os.pread(fd, _TRAILER.size, end))
        told = json.loads(os.pread(fd, max(0, end - manifest_size), manifest_size))
        unpinned = [
            Entry(str(path), row=row and int(row), problem=problem and str(problem))
            for path, row, problem in told["unpinned"]
        ]
        manifest = None
        if self._subset.manifest is None:
            copy = self.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
            for offset in range(0, manifest_size, _CHUNK):
                copy.write(os.pread(fd, min(_CHUNK, manifest_size - offset), offset))
            copy.seek(0)
            manifest = Manifest(copy, "the first node's manifest")
        dataset = told["dataset"] and str(told["dataset"])
        return Pinned(dataset, manifest, mark_problems(unpinned), self._rows)

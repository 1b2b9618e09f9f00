"""A node's folder, seen as pieces: which it lacks, landing them, and reading them for others.

Within a piece, a set of files is an integer with one bit for each.
"""

import asyncio
import contextlib
import os
from collections import Counter
from collections.abc import AsyncIterator, Iterable

from stager.engine.jobs import gaps
from stager.engine.pipeline import Failed, Part
from stager.peers.pieces import Payload, Piece, Pieces, pack_files, unpack_files
from stager.peers.schedule import as_bits, numbers_in
from stager.progress import log
from stager.selection.entry import Entry
from stager.selection.scratch import ScratchTable
from stager.staging.assembly import Assembly, Partial, discard_partial
from stager.staging.fetching import Fetcher
from stager.staging.landing import partial_name
from stager.staging.plan import Task
from stager.storage.base import Cause, RequestError
from stager.storage.body import Body, Bytes, Properties
from stager.threads import in_thread

Span = tuple[int, int]


class _LargeFile:
    """One that is not whole yet."""

    def __init__(self, entry: Entry, resumed: Partial | None) -> None:
        self.entry = entry
        self.resumed = resumed
        size = entry.size or 0
        self.gaps = gaps(size, resumed.done) if resumed else [(0, size)]
        self.bytes_left = sum(end - start for start, end in self.gaps)
        self.assembly: Assembly | None = None
        self.opening = asyncio.Lock()
        self.is_given_up = False  # it is left for the ordinary download

    def lacks(self, span: Span) -> list[Span]:
        overlaps = ((max(start, span[0]), min(end, span[1])) for start, end in self.gaps)
        return [(start, end) for start, end in overlaps if start < end]


class PieceStore:
    def __init__(self, pieces: Pieces, fetcher: Fetcher) -> None:
        self._pieces = pieces
        self._fetcher = fetcher
        self._folder = fetcher.landing.folder
        self._lacking = [0] * len(pieces)  # the files of each piece
        self._lacked: list[int] = []  # the same, as the run began
        # How the files looked when they were known to be right: by piece, or by a large one's name.
        self._stat_hashes: Counter[int | str] = Counter()
        self._large: dict[str, _LargeFile] = {}
        self._failed: set[str] = set()  # what lies under these names is not to be passed on
        self._unpinned: list[Task] = []
        self._has_warned = False

    async def find_lacking(self, tasks: AsyncIterator[list[Task]], unpinned: set[str]) -> int:
        """Note what the run has to fetch. Returns the pieces of which it needs nothing."""
        with contextlib.closing(ScratchTable(1)) as needed:
            async for batch in tasks:
                self._unpinned += [task for task in batch if task[0].path in unpinned]
                await in_thread(needed.add, [(entry.path,) for entry, _ in batch])
            await in_thread(self._note_lacking, needed)
        self._lacked = list(self._lacking)
        self._failed.update(failure.path for failure in self._fetcher.tally.failures)
        held = (number for number, lacking in enumerate(self._lacking) if not lacking)
        return as_bits(held, len(self._pieces))

    def _note_lacking(self, needed: ScratchTable) -> None:
        needed.index()
        for number in range(len(self._pieces)):
            entries, span = self._pieces[number]
            paths = {row[0] for row in needed.with_keys([entry.path for entry in entries])}
            held = (entry for entry in entries if entry.path not in paths)
            self._stat_hashes[entries[0].path if span else number] = self._stat_hash(held)
            if paths and span and not self._large_file(entries[0]).lacks(span):
                continue
            places = (place for place, entry in enumerate(entries) if entry.path in paths)
            self._lacking[number] = as_bits(places, len(entries))

    def _stat_hash(self, entries: Iterable[Entry]) -> int:
        """It changes if one of the files does. A sum, so that they can be added as they land."""
        found = filter(None, (self._folder.status(entry.path) for entry in entries))
        return sum(hash((status.st_ino, status.st_size, status.st_mtime_ns)) for status in found)

    def _large_file(self, entry: Entry) -> _LargeFile:
        if entry.path not in self._large:
            self._large[entry.path] = _LargeFile(entry, self._fetcher.resumable(entry))
        return self._large[entry.path]

    def lacking(self, number: int) -> int:
        return self._lacking[number]

    def requests_for(self, number: int) -> int:
        is_packed = self._pieces[number].entries[0].offset is not None
        return 1 if is_packed else self._lacking[number].bit_count()

    def failed(self, path: str) -> None:
        self._failed.add(path)

    def rest(self) -> list[Task]:
        """What no piece has brought. The ordinary download fetches it, or reports why it cannot."""
        for large in self._large.values():
            large.is_given_up = True
            self._fetcher.plan.leftovers.add(partial_name(large.entry.path))
        return [*self._unpinned, *((large.entry, None) for large in self._large.values())]

    async def fetch(self, number: int) -> None:
        """Complete a piece: bring from storage what is still lacking of it."""
        entries, span = self._pieces[number]
        if span is None:
            if places := numbers_in(self._lacking[number]):
                await self._fetcher.fetch([(entries[place], None) for place in places])
            landed = (entries[place] for place in numbers_in(self._lacked[number]))
            self._stat_hashes[number] += await in_thread(self._stat_hash, landed)
        elif self._lacking[number]:
            await self._add_range(self._large[entries[0].path], span, None)
        self._lacking[number] = 0

    async def receive(self, number: int, answer: memoryview) -> None:
        """Land what another node has sent of a piece. What is unsound stays lacking."""
        piece = self._pieces[number]
        places, sizes = numbers_in(self._lacking[number]), piece.sizes
        sent = unpack_files(answer, [sizes[place] for place in places])
        for place, content in zip(places, sent, strict=False):
            entry = piece.entries[place]
            if content is None:
                continue
            if piece.span:
                await self._add_range(self._large[entry.path], piece.span, content)
            elif not await self._land_file(entry, content):
                continue
            self._lacking[number] &= ~(1 << place)

    def _warn_of_damage(self, entry: Entry) -> None:
        if not self._has_warned:
            self._has_warned = True
            log.warning(
                "%r failed its checksum as the nodes had it. It is fetched again.", entry.path
            )

    async def _deliver(self, entry: Entry, start: int, is_whole: bool, content: Payload) -> Part:
        """Another node is a source like storage, so its bytes are checked and land alike."""
        found = _properties(entry)._replace(modified=content.modified or None)
        body, tally = Body(found, len(content.data), content.data), self._fetcher.tally
        (outcome,) = await self._fetcher.pipeline.deliver(entry, found, start, is_whole, body)
        if isinstance(outcome, Failed):
            raise outcome.error
        tally.bytes += body.length
        tally.bytes_from_nodes += body.length
        return outcome

    async def _land_file(self, entry: Entry, content: Payload) -> bool:
        try:
            await self._deliver(entry, 0, True, content)
        except RequestError as error:
            if error.cause is Cause.CHECKSUM:
                self._warn_of_damage(entry)
            return False
        self._fetcher.tally.land(entry.path, entry.size or 0, entry.etag or "")
        return True

    async def _add_range(self, large: _LargeFile, span: Span, content: Payload | None) -> None:
        """Without `content`, it comes from storage."""
        entry, spans = large.entry, large.lacks(span)
        if large.is_given_up:
            return
        try:
            assembly = await self._assembly(large)
            if content is None:
                await self._fetcher.fetch_ranges(assembly, spans)
            else:
                await assembly.add(await self._deliver(entry, span[0], False, content))
            large.bytes_left -= sum(end - start for start, end in spans)
            if not large.bytes_left:
                await self._fetcher.commit(assembly)
                self._stat_hashes[entry.path] = self._stat_hash([entry])
                del self._large[entry.path]
        except (RequestError, OSError) as error:
            large.is_given_up = True
            if isinstance(error, RequestError) and error.cause is Cause.CHECKSUM:
                self._warn_of_damage(entry)
                assembly.discard()

    async def _assembly(self, large: _LargeFile) -> Assembly:
        async with large.opening:
            if large.assembly is None:
                entry, partial = large.entry, large.resumed
                origin = self._fetcher.plan.origin(entry)
                if partial is None:
                    discard_partial(self._folder, entry.path)
                    os.close(self._folder.open(partial_name(entry.path), os.O_WRONLY | os.O_CREAT))
                    partial = Partial.begin(self._folder, entry.path, origin, _properties(entry))
                large.assembly = Assembly(self._fetcher.landing, entry, partial)
                await large.assembly.reserve()
        return large.assembly

    async def answer(self, number: int, files: int) -> list[Bytes]:
        """These files of a piece, as far as they are known to be right here."""
        piece = self._pieces[number]
        if piece.span and (large := self._large.get(piece.entries[0].path)):
            return await self._answer_unfinished(large, number, piece.span)
        return await in_thread(self._answer_finished, piece, number, files)

    def _answer_finished(self, piece: Piece, number: int, files: int) -> list[Bytes]:
        asked = [place for place in range(len(piece.entries)) if files >> place & 1]
        lacking, sizes = self._lacking[number], piece.sizes
        start = piece.span[0] if piece.span else 0

        def read(place: int) -> Payload | None:
            path = piece.entries[place].path
            if lacking >> place & 1 or path in self._failed or not self._folder.status(path):
                return None
            return self._read(path, start, sizes[place])

        contents = list(map(read, asked))
        # Another program may have written to a file since, and many have no checksum to show it.
        expected = self._stat_hashes[piece.entries[0].path if piece.span else number]
        return pack_files(
            contents if self._stat_hash(piece.entries) == expected else [None] * len(asked)
        )

    async def _answer_unfinished(self, large: _LargeFile, number: int, span: Span) -> list[Bytes]:
        """Until it is whole, what lies under its final name may be an older version."""
        path, size, content = large.entry.path, span[1] - span[0], None
        if not (large.is_given_up or self._lacking[number]):
            content = await in_thread(self._read, partial_name(path), span[0], size)
            if content is None and not large.bytes_left:  # it has just been given its name
                content = await in_thread(self._read, path, span[0], size)
        modified = large.assembly and large.assembly.partial.properties.modified
        content = content and content._replace(modified=modified or 0)
        return await in_thread(pack_files, [None if large.is_given_up else content])

    def _read(self, name: str, start: int, size: int) -> Payload | None:
        try:
            with open(self._folder.open(name, os.O_RDONLY), "rb", buffering=0) as file:
                data = os.pread(file.fileno(), size, start)
                modified = os.fstat(file.fileno()).st_mtime
        except OSError:
            return None
        return Payload(data, modified) if len(data) == size else None


def _properties(entry: Entry) -> Properties:
    return Properties(entry.size or 0, entry.etag or "", entry.md5)

"""Pieces, the units that nodes exchange, and a node's folder seen as pieces.

Every node cuts the pinned selection in the same way, and speaks of pieces by number alone. So no
name or size comes from another node's request. Within a piece, a set of files is an integer with
one bit for each.
"""

import asyncio
import contextlib
import hashlib
import marshal
import os
import struct
import threading
from array import array
from collections import Counter
from collections.abc import AsyncIterator, Iterable, Iterator
from typing import NamedTuple

from zlib_ng import zlib_ng

from stager.destination.journal import NO_CRC
from stager.engine.jobs import RANGE_SIZE, SMALLEST_RANGE, gaps
from stager.engine.pipeline import Failed, Part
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
from stager.storage.checksums import matches
from stager.threads import in_thread
from stager.units import KIB

_FILE_WEIGHT = 16 * KIB  # what a file costs beside its bytes
_PIECES_PER_NODE = 16  # where the selection is small, so that the parts are still even
# Whether a file's bytes follow; their CRC-32, since many files have no stored checksum; its time.
_FILE_HEADER = struct.Struct("<?Id")


Span = tuple[int, int]  # a start and an end


class Piece(NamedTuple):
    """Some small files, or one range of a large file."""

    entries: list[Entry]
    span: Span | None = None

    @property
    def sizes(self) -> list[int]:
        if self.span:
            return [self.span[1] - self.span[0]]
        return [entry.size or 0 for entry in self.entries]

    @property
    def weight(self) -> int:
        return sum(self.sizes) + _FILE_WEIGHT * len(self.entries)


class Payload(NamedTuple):
    """The bytes of a small file or of a range, as they travel."""

    data: Bytes
    modified: float  # as a Unix time; 0 if unknown


def _is_exchanged(entry: Entry) -> bool:
    return entry.problem is None and entry.size is not None


def weight_of(entries: Iterable[Entry]) -> int:
    return Piece(list(filter(_is_exchanged, entries))).weight


def piece_size(total_weight: int, nodes: int) -> int:
    return min(RANGE_SIZE, max(SMALLEST_RANGE, total_weight // (nodes * _PIECES_PER_NODE)))


def cut(entries: Iterable[Entry], most: int) -> Iterator[Piece]:
    """No piece has more than `most` bytes. Neighbours stay together, and so do runs in a pack."""
    small: list[Entry] = []
    weight = 0
    for entry in filter(_is_exchanged, entries):
        size = entry.size or 0
        if size > most:
            count = -(-size // most)
            for number in range(count):
                yield Piece([entry], (size * number // count, size * (number + 1) // count))
            continue
        if small and weight + size + _FILE_WEIGHT > most:
            yield Piece(small)
            small, weight = [], 0
        small.append(entry)
        weight += size + _FILE_WEIGHT
    if small:
        yield Piece(small)


def _encode(contents: Iterable[Payload | None]) -> list[Bytes]:
    """The answer to a request for some files of a piece. None is a file that cannot be sent."""
    parts: list[Bytes] = []
    for content in contents:
        data, modified = content or Payload(b"", 0)
        parts += [_FILE_HEADER.pack(content is not None, zlib_ng.crc32(data), modified), data]
    return parts


def _decode(answer: memoryview, sizes: Iterable[int]) -> Iterator[Payload | None]:
    """Each file of an answer, or None for one that was not sent or was damaged on its way."""
    for size in sizes:
        if len(answer) < _FILE_HEADER.size:
            return
        is_sent, crc32, modified = _FILE_HEADER.unpack_from(answer)
        end = _FILE_HEADER.size + (size if is_sent else 0)
        data, answer = answer[_FILE_HEADER.size : end], answer[end:]
        is_sound = is_sent and len(data) == size and zlib_ng.crc32(data) == crc32
        yield Payload(data, modified) if is_sound else None


class Pieces:
    """All the pieces, in a temporary table. Nodes with the same `digest` number them alike."""

    def __init__(self) -> None:
        self.weights = array("q")
        self.digest = b""
        self._table = ScratchTable(2)

    def fill(self, pieces: Iterable[Piece]) -> None:
        digest = hashlib.sha256()
        for number, piece in enumerate(pieces):
            pins = [(e.path, e.size, e.etag, e.md5) for e in piece.entries]
            digest.update(ascii((pins, piece.span)).encode())
            record = marshal.dumps((list(map(tuple, piece.entries)), piece.span))
            self._table.add([(number, record)])
            self.weights.append(piece.weight)
        self._table.index()
        self.digest = digest.digest()

    def __len__(self) -> int:
        return len(self.weights)

    def __getitem__(self, number: int) -> Piece:
        ((_, record),) = self._table.with_keys([number])
        rows, span = marshal.loads(record)
        return Piece(list(map(Entry._make, rows)), span)

    def close(self) -> None:
        self._table.close()


class _LargeFile:
    """A file that is cut into several pieces, until it is whole."""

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
    """Finds which pieces the folder lacks, lands them, and reads them for other nodes."""

    def __init__(self, pieces: Pieces, fetcher: Fetcher) -> None:
        self._pieces = pieces
        self._fetcher = fetcher
        self._folder = fetcher.landing.folder
        self.lacking = [0] * len(pieces)  # the files of each piece
        self._lacked: list[int] = []  # the same, at the start of the run
        # A hash of the files' stats when they were known to be right, by piece or large file.
        self._stat_hashes: Counter[int | str] = Counter()
        # By piece, the CRC-32 with which each held file landed, if no MD5 would tell the receiver.
        self._crcs: dict[int, array[int]] = {}
        self._is_sound: dict[str, bool] = {}  # of such files that are large, once read
        self._reading_large = threading.Lock()
        self._large: dict[str, _LargeFile] = {}
        self.failed: set[str] = set()  # files under these names may be old, so they are not sent
        self._unpinned: list[Task] = []
        self._has_warned = False

    async def find_lacking(self, tasks: AsyncIterator[list[Task]], unpinned: set[str]) -> int:
        """Note what the run has to fetch. Returns the pieces of which it needs nothing."""
        with contextlib.closing(ScratchTable(1)) as needed:
            async for batch in tasks:
                self._unpinned += [task for task in batch if task[0].path in unpinned]
                await in_thread(needed.add, [(entry.path,) for entry, _ in batch])
            await in_thread(self._note_lacking, needed)
        self._lacked = list(self.lacking)
        self.failed.update(failure.path for failure in self._fetcher.tally.failures)
        held = (number for number, lacking in enumerate(self.lacking) if not lacking)
        return as_bits(held, len(self._pieces))

    def _note_lacking(self, needed: ScratchTable) -> None:
        needed.index()
        for number in range(len(self._pieces)):
            entries, span = self._pieces[number]
            paths = {row[0] for row in needed.with_keys([entry.path for entry in entries])}
            held = [entry for entry in entries if entry.path not in paths]
            if crcs := self._fetcher.plan.landed_crcs([entry for entry in held if not entry.md5]):
                self._crcs[number] = array("q", (crcs.get(e.path, NO_CRC) for e in entries))
            self._stat_hashes[entries[0].path if span else number] = self._stat_hash(held)
            if paths and span and not self._large_file(entries[0]).lacks(span):
                continue
            places = (place for place, entry in enumerate(entries) if entry.path in paths)
            self.lacking[number] = as_bits(places, len(entries))

    def _stat_hash(self, entries: Iterable[Entry]) -> int:
        """It changes if one of the files does. A sum, so that they can be added as they land."""
        found = filter(None, (self._folder.status(entry.path) for entry in entries))
        return sum(hash((status.st_ino, status.st_size, status.st_mtime_ns)) for status in found)

    def _large_file(self, entry: Entry) -> _LargeFile:
        if entry.path not in self._large:
            self._large[entry.path] = _LargeFile(entry, self._fetcher.resumable(entry))
        return self._large[entry.path]

    def requests_for(self, number: int) -> int:
        is_packed = self._pieces[number].entries[0].offset is not None
        return 1 if is_packed else self.lacking[number].bit_count()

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
            if places := numbers_in(self.lacking[number]):
                await self._fetcher.fetch([(entries[place], None) for place in places])
            landed = (entries[place] for place in numbers_in(self._lacked[number]))
            self._stat_hashes[number] += await in_thread(self._stat_hash, landed)
        elif self.lacking[number]:
            await self._add_range(self._large[entries[0].path], span, None)
        self.lacking[number] = 0

    async def receive(self, number: int, answer: memoryview) -> None:
        """Land what another node has sent of a piece. What is unsound stays lacking."""
        piece = self._pieces[number]
        places, sizes = numbers_in(self.lacking[number]), piece.sizes
        sent = _decode(answer, [sizes[place] for place in places])
        for place, content in zip(places, sent, strict=False):
            entry = piece.entries[place]
            if content is None:
                continue
            if piece.span:
                await self._add_range(self._large[entry.path], piece.span, content)
            elif not await self._land_file(entry, content):
                continue
            self.lacking[number] &= ~(1 << place)

    def _warn_of_damage(self, entry: Entry) -> None:
        if not self._has_warned:
            self._has_warned = True
            log.warning(
                "Another node's copy of %r failed its checksum. It comes from storage.", entry.path
            )

    async def _deliver(self, entry: Entry, start: int, is_whole: bool, content: Payload) -> Part:
        """Another node is a source like storage, so its bytes are checked and land alike."""
        found = _properties(entry, content.modified)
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
        lacking, sizes, crcs = self.lacking[number], piece.sizes, self._crcs.get(number)
        start = piece.span[0] if piece.span else 0

        def read(place: int) -> Payload | None:
            path = piece.entries[place].path
            if lacking >> place & 1 or path in self.failed or not self._folder.status(path):
                return None
            content = self._read(path, start, sizes[place])
            if content is None or not crcs or crcs[place] == NO_CRC:
                return content
            if piece.span:
                return content if self._has_crc(path, crcs[place]) else None
            return content if zlib_ng.crc32(content.data) == crcs[place] else None

        contents = list(map(read, asked))
        # Another program may have written to a file since, and many have no checksum to show it.
        expected = self._stat_hashes[piece.entries[0].path if piece.span else number]
        return _encode(
            contents if self._stat_hash(piece.entries) == expected else [None] * len(asked)
        )

    def _has_crc(self, path: str, crc32: int) -> bool:
        with self._reading_large, contextlib.suppress(OSError):
            if path not in self._is_sound:
                self._is_sound[path] = matches(self._folder.chunks(path), crc32=crc32)
        return self._is_sound.get(path, False)

    async def _answer_unfinished(self, large: _LargeFile, number: int, span: Span) -> list[Bytes]:
        """Until it is whole, what lies under its final name may be an older version."""
        path, size, content = large.entry.path, span[1] - span[0], None
        if not (large.is_given_up or self.lacking[number]):
            content = await in_thread(self._read, partial_name(path), span[0], size)
            if content is None and not large.bytes_left:  # it has just been given its name
                content = await in_thread(self._read, path, span[0], size)
        modified = large.assembly and large.assembly.partial.properties.modified
        content = content and content._replace(modified=modified or 0)
        return await in_thread(_encode, [None if large.is_given_up else content])

    def _read(self, name: str, start: int, size: int) -> Payload | None:
        try:
            with open(self._folder.open(name, os.O_RDONLY), "rb", buffering=0) as file:
                data = os.pread(file.fileno(), size, start)
                modified = os.fstat(file.fileno()).st_mtime
        except OSError:
            return None
        return Payload(data, modified) if len(data) == size else None


def _properties(entry: Entry, modified: float = 0) -> Properties:
    return Properties(entry.size or 0, entry.etag or "", entry.md5, modified=modified or None)

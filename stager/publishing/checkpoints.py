"""The checkpoints under one URL, as their records tell. docs/formats.md has the layout.

Each try at saving a name is an attempt, with a number and a folder of its own, so that it never
writes over another. A node claims its place in an attempt, uploads, and then stores a manifest of
its files. An attempt is a checkpoint once every node's manifest is there.
"""

import asyncio
import io
import json
import re
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any, NamedTuple, Self, TypeVar, get_origin
from urllib.parse import quote

from stager.engine.engine import Engine
from stager.engine.reads import read_chunks
from stager.errors import StagerError, UsageError
from stager.files import Place
from stager.formats import Result, refuse_newer
from stager.options import place_text
from stager.progress import log
from stager.publishing.uploader import require_blob_url
from stager.redaction import redact
from stager.selection.entry import Entry, parents
from stager.selection.manifest_file import Manifest
from stager.selection.selection import Selection
from stager.sources.listing import Lister
from stager.sources.patterns import split_name
from stager.sources.request import Address
from stager.sources.session import Session
from stager.storage.base import Cause, RequestError, Store
from stager.storage.checksums import Check
from stager.threads import in_thread

T = TypeVar("T")

VERSION = 1
FORMAT = "stager-checkpoint"
RECORDS = ".checkpoints/"
HEADER = "attempt.json"
_COPY_SECONDS = 10
_RECORD = re.compile(
    re.escape(RECORDS) + r"([^/]+)/([0-9]+)/(?:attempt\.json|([0-9]+)(?:\.json|-([0-9]+)\.stager))"
)


@dataclass(frozen=True, kw_only=True)
class Checkpoint(Result):
    name: str
    url: str  # of the folder that holds its blobs
    completed: str  # UTC, by storage's clock
    nodes: int
    files: int
    bytes: int


class Header(NamedTuple):
    folder: str  # below the URL, without a slash
    nodes: int
    job: str  # only nodes that give the same may join
    began: float  # when its first save was called for, by storage's clock
    written: float = 0.0  # when that node's last file was

    @property
    def older_before(self) -> float:
        return min(self.began, self.written + _COPY_SECONDS)


class Claim(NamedTuple):
    files: dict[str, int]  # the size of each that the node is going to upload
    stamp: str  # equal while those local files are untouched
    process: str
    rank: str = ""  # under a launcher: hashes of the launch and the local rank
    folder: str = ""  # a hash of its path
    restarted: float = 0.0  # when its run began, by storage's clock
    node: str = ""  # under a launcher: a hash of the job, and the launcher's K/N
    links: Mapping[str, str] = {}  # to folders within the saved one

    @property
    def content(self) -> str:
        """The half of the stamp that a `chmod` does not change."""
        return self.stamp.partition(" ")[0]


class Record(NamedTuple):
    modified: float
    sequence: int  # a manifest's time in microseconds, since storage's own are whole seconds
    blob: Entry

    @property
    def stored(self) -> float:
        return min(self.sequence / 1e6, self.modified + 1)

    @property
    def order(self) -> tuple[float, int]:
        """Not by storage's own time alone, which a copy of the run does not keep."""
        return self.stored, self.sequence


@dataclass
class Attempt:
    name: str
    number: int
    header: Header = field(init=False)
    blobs: list[Entry] = field(default_factory=list)  # all of its records
    claims: dict[int, Record] = field(default_factory=dict)  # by node
    manifests: dict[int, Record] = field(default_factory=dict)

    @property
    def prefix(self) -> str:
        return f"{RECORDS}{self.name}/{self.number}/"

    def goes_by(self, name: str | None) -> bool:
        """`last~1` tells the first of several `last` from the others."""
        return name in (None, self.name, f"{self.name}~{self.number}")

    def precedes(self, other: "Attempt") -> bool:
        """A copy or a `chmod -R` leaves the files' times close together, in any order."""
        return 0 < self.header.written < other.header.older_before and self.is_step_before(other)

    def is_step_before(self, other: "Attempt") -> bool:
        is_alike = without_numbers(self.name) == without_numbers(other.name)
        own, theirs = (re.sub(r"\d+\.\d+", "", each.name) for each in (self, other))  # a loss
        return is_alike and numbers_in(own) < numbers_in(theirs)

    @property
    def is_complete(self) -> bool:
        return self.manifests.keys() >= set(range(self.header.nodes))

    @property
    def completed(self) -> tuple[float, int]:
        return max(record.order for record in self.manifests.values())


class DamagedError(UsageError):
    """Storage no longer has what a checkpoint's records say."""


class _NeverWholeError(DamagedError):
    """The nodes' files do not go together, so their save was refused."""


class Records:
    """What storage held at the last `refresh`."""

    def __init__(self, engine: Engine, store: Store) -> None:
        self.engine = engine
        self.store = store
        self.attempts: list[Attempt] = []
        self.last_numbers: defaultdict[str, int] = defaultdict(int)  # by name
        self.last_sequence = 0
        self.clock_offset = 0.0  # how far storage's clock is ahead of ours
        self.saved: set[Entry] = set()  # of the blobs listed so far, those that a save has stored
        self._refused: set[str] = set()  # the prefixes of the attempts that were never whole
        self._read: dict[Entry, bytes] = {}

    @classmethod
    async def open(cls, session: Session, url: Place) -> Self:
        records = await cls.at(session, url)
        await records.load(session, url)
        return records

    @classmethod
    async def at(cls, session: Session, url: Place) -> Self:
        """It asks storage nothing. Call `load` next."""
        require_blob_url(text := place_text(url, "URL"))
        return cls(Engine(session.limiter), await session.open_store(Address(text)))

    async def load(self, session: Session, url: Place) -> None:
        await self.refresh()
        if not self.attempts:
            await self._refuse_a_checkpoints_folder(session, str(url))

    async def _refuse_a_checkpoints_folder(self, session: Session, url: str) -> None:
        """`save` and `list` print such URLs, and one would pass for a run that has yet to start."""
        above = None
        if split := split_name(re.sub(r"/+(?=\?|$)", "", url, count=1)):
            with suppress(StagerError):  # the credential may not reach that far
                above = await self.at(session, split[0])
                await above.refresh()
        if above is None:
            return
        for attempt in above.newest_first():
            if above.url_of(attempt) == self.store.url:
                raise UsageError(
                    f"{self.store.url} is the folder of one checkpoint. Give the run's URL, "
                    f"{above.store.url}, and to restore this one add --name {attempt.name!r}."
                )

    async def refresh(self) -> None:
        found: dict[tuple[str, int], Attempt] = {}
        for blob, modified in await self._list(RECORDS):
            if not (match := _RECORD.fullmatch(blob.path)):
                continue
            name, number, node, sequence = match.groups()
            attempt = found.setdefault((name, int(number)), Attempt(name, int(number)))
            attempt.blobs.append(blob)
            self.last_numbers[name] = max(self.last_numbers[name], attempt.number)
            record = Record(modified, int(sequence or 0), blob)
            self.last_sequence = max(self.last_sequence, record.sequence)
            if sequence:  # several ranks may save one node's files, and the first counts
                first = attempt.manifests.get(int(node), record)
                attempt.manifests[int(node)] = min(record, first)
            elif node:
                attempt.claims[int(node)] = record
        self.attempts = list(filter(None, await together(map(self._with_header, found.values()))))

    async def _with_header(self, attempt: Attempt) -> Attempt | None:
        for blob in attempt.blobs:
            if blob.path.endswith(HEADER) and (header := await self._parse(blob, Header)):
                attempt.header = header
                # A record must not lead `--keep` to another folder than its own.
                if header.folder in (attempt.name, f"{attempt.name}~{attempt.number}"):
                    return attempt
        return None

    def now(self) -> float:
        return time.time() + self.clock_offset

    def next_sequence(self) -> int:
        return max(self.last_sequence + 1, int(self.now() * 1e6))

    def url_of(self, attempt: Attempt) -> str:
        return f"{self.store.url}{quote(attempt.header.folder)}/"

    def newest_first(self) -> list[Attempt]:
        """By when they were completed, but an earlier step with older files goes below a later."""
        ranked: list[Attempt] = []  # the oldest first
        complete, latest = (each for each in self.attempts if each.is_complete), 0.0
        for attempt in sorted(complete, key=lambda attempt: attempt.completed):
            others = ranked if attempt.header.written < latest else ()
            later = (place for place, other in enumerate(others) if attempt.precedes(other))
            ranked.insert(next(later, len(ranked)), attempt)
            latest = max(latest, attempt.header.older_before)
        return ranked[::-1]

    async def whole(self, name: str | None = None) -> AsyncIterator[tuple[Attempt, list[Entry]]]:
        """The checkpoints and their files, newest first."""
        for attempt in self.newest_first():
            if attempt.goes_by(name):
                try:
                    yield attempt, await self.checked_files(attempt)
                except DamagedError as error:
                    log.warning("Passing over a checkpoint. %s", error)
                    if isinstance(error, _NeverWholeError):
                        self._refused.add(attempt.prefix)

    async def choose(self, name: str | None, *, if_any: bool) -> tuple[Attempt, list[Entry]] | None:
        """The checkpoint to restore."""
        tried = None
        # Another node's `--keep` may delete what was listed, once it has saved a newer one.
        while tried != (listed := [attempt.prefix for attempt in self.newest_first()]):
            if found := await anext(self.whole(name), None):
                return found
            tried = listed
            await self.refresh()
        saved = [each for each in self.newest_first() if each.prefix not in self._refused]
        url, names = self.store.url, [attempt.name for attempt in saved]
        named = "" if name is None else f" named {redact(name)!r}"
        if any(each.goes_by(name) for each in saved):  # so this is no first start
            raise UsageError(f"Each checkpoint{named} in {url} is damaged. Restore another one.")
        if if_any:
            return None
        advice = f"The newest is {names[0]!r}." if names else "For a first start, add --if-any."
        raise UsageError(f"There is no whole checkpoint{named} in {url}. {advice}")

    async def has_damage_after(self, attempt: Attempt) -> bool:
        try:
            for newer in takewhile(lambda each: each.prefix != attempt.prefix, self.newest_first()):
                await self.checked_files(newer)
        except DamagedError:
            return True
        return False

    async def checked_files(self, attempt: Attempt) -> list[Entry]:
        """All nodes' files in the order of their names, once each is found to be in storage."""
        pinned, stored = await self.pinned(attempt), await self.blobs_in(attempt.header.folder)
        where = f"{attempt.name!r} in {self.url_of(attempt)}"
        files: dict[str, Entry] = {}
        for entry in pinned:
            if files.setdefault(entry.path, entry) != entry:
                raise _NeverWholeError(
                    f"Two nodes saved different files as {entry.path!r} of {where}. Give each "
                    "node's files their own names, or --exclude it on all nodes but one. If a "
                    "restore left it, use a new folder. Then save on all with a new --attempt."
                )
        if clashes := files.keys() & {folder for path in files for folder in parents(path)}:
            raise _NeverWholeError(
                f"One node saved {min(clashes)!r} of {where} as a file, and another as a folder. "
                "Rename one of them."
            )
        for entry in files.values():
            if entry.path not in stored or not await self._holds(stored[entry.path], entry):
                raise DamagedError(f"{entry.path!r} of {where} has been deleted or replaced.")
        if not files:
            raise _NeverWholeError(f"No node saved any file of {where}. Check FOLDER.")
        return sorted(files.values())

    async def _holds(self, blob: Entry, file: Entry) -> bool:
        """A save gives each blob its MD5. One without was written by another tool, and is read."""
        if blob.md5 or blob.size != file.size:
            return (blob.size, blob.md5) == (file.size, file.md5)
        check = Check(file.md5)
        try:
            async for chunk in read_chunks(self.engine, self.store, blob):
                await in_thread(check.update, chunk)
        except RequestError as error:
            if error.cause in (Cause.NOT_FOUND, Cause.CHANGED):
                return False
            raise error.ending(f"read {self.store.url}{blob.path}") from None
        return check.passes()

    async def pinned(self, attempt: Attempt) -> list[Entry]:
        """The files of the nodes that have finished."""
        blobs = [record.blob for record in attempt.manifests.values()]
        entries: list[Entry] = []
        for blob, data in zip(blobs, await together(map(self._content, blobs)), strict=True):
            try:
                manifest = Manifest(io.BytesIO(data), self.store.url + blob.path)
                entries += [entry for batch in manifest.select(Selection()) for entry in batch]
            except UsageError as error:  # a newer manifest comes with a newer header
                raise DamagedError(str(error)) from None
        return entries

    async def claim(self, attempt: Attempt, node: int) -> Claim | None:
        record = attempt.claims.get(node)
        return await self._parse(record.blob, Claim) if record else None

    async def claimed(self, attempt: Attempt) -> set[tuple[str, int]]:
        """The name and size of each file that any node has set out to upload."""
        claims = await together(self.claim(attempt, node) for node in attempt.claims)
        return {file for claim in claims if claim for file in claim.files.items()}

    async def blobs_in(self, folder: str) -> dict[str, Entry]:
        return {blob.path[len(folder) + 1 :]: blob for blob, _ in await self._list(f"{folder}/")}

    def describe(self, attempt: Attempt, files: list[Entry]) -> Checkpoint:
        return Checkpoint(
            name=attempt.name,
            url=self.url_of(attempt),
            completed=time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(attempt.completed[0])),
            nodes=attempt.header.nodes,
            files=len(files),
            bytes=size_of(files),
        )

    async def _list(self, prefix: str) -> list[tuple[Entry, float]]:
        found, asked = [], time.time()
        try:
            async for page in Lister(self.engine, self.store).pages(prefix):
                found += [(blob, page.modified.get(blob.path, 0)) for blob in page.entries]
                self.saved.update(b for b in page.entries if b.path in page.of_checkpoints)
                if page.now is not None:  # it is cut to the second, and ours is trusted that far
                    self.clock_offset = min(max(0, page.now - time.time()), page.now + 1 - asked)
        except RequestError as error:
            raise error.ending(f"list {self.store.url}{prefix}") from None
        return found

    async def _content(self, blob: Entry) -> bytes:
        """Empty if another node's `--keep` has just deleted it."""
        if blob not in self._read:
            try:  # whichever version is there: a running save rewrites its claim
                chunks = read_chunks(self.engine, self.store, Entry(blob.path))
                self._read[blob] = b"".join([chunk async for chunk in chunks])
            except RequestError as error:
                if error.cause is Cause.NOT_FOUND:
                    return b""
                raise error.ending(f"read {self.store.url}{blob.path}") from None
        return self._read[blob]

    async def _parse(self, blob: Entry, kind: type[T]) -> T | None:
        if not (data := await self._content(blob)):
            return None
        where = self.store.url + blob.path
        hints: dict[str, Any] = kind.__annotations__
        try:
            fields = getattr(kind, "_field_defaults", {}) | json.loads(data)
            refuse_newer(where, fields["version"], VERSION)
            if all(isinstance(fields[k], get_origin(t) or t) for k, t in hints.items()):
                return kind(*(fields[key] for key in hints))
        except (ValueError, LookupError, TypeError):
            pass
        raise UsageError(f"The record {where} is damaged. Delete the folder that it lies in.")


def size_of(files: list[Entry]) -> int:
    return sum(entry.size or 0 for entry in files)


def numbers_in(name: str) -> list[int]:
    return list(map(int, re.findall(r"\d+", name)))


def without_numbers(name: str) -> str:
    return re.sub(r"\d+", "0", name)


def encode(record: Header | Claim) -> bytes:
    fields: dict[str, Any] = {"format": FORMAT, "version": VERSION} | record._asdict()
    return json.dumps(fields).encode() + b"\n"


async def together(work: Iterable[Awaitable[T]]) -> list[T]:
    """All at once, as far as the pacer allows. Nothing is still running when an error is raised."""
    results = []
    for result in await asyncio.gather(*work, return_exceptions=True):
        if isinstance(result, BaseException):
            raise result
        results.append(result)
    return results

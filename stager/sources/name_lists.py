"""The user's list of names, wherever it came from, and picking those names out of a manifest."""

import abc
import asyncio
import glob
import hashlib
import json
import os
import shutil
import stat
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from contextlib import aclosing, closing, contextmanager, nullcontext
from functools import partial
from itertools import filterfalse
from time import monotonic
from typing import IO, BinaryIO

from stager.errors import UsageError
from stager.lists import (
    Account,
    Labels,
    ListBase,
    Part,
    Pattern,
    Query,
    given_blocks,
    in_fixed_order,
    list_parts,
    read_given,
    read_lists,
)
from stager.selection import globs
from stager.selection.entry import NO_MATCH, Entry, has_extension, name_bytes, parents
from stager.selection.manifest_file import Manifest
from stager.selection.scratch import Deduper, EntryTable, ScratchTable, Spool, from_cell
from stager.selection.selection import Selection
from stager.sources.failures import A_FOLDER, NOT_IN_MANIFEST
from stager.sources.listing import Batches
from stager.storage.open_files import is_unfinished_list
from stager.storage.walking import is_dangling
from stager.threads import in_thread

_WRITER_SECONDS = 10.0
_POLL_SECONDS = 0.1
_SLOTS = 1 << 22  # of the filter by hash
_ROW = Entry._fields.index("row")


class NameList(abc.ABC):
    has_listed_parts = False  # a folder or a glob stands for its files
    may_repeat = True  # false once the whole list is known to hold no name twice

    def __init__(self) -> None:
        self.account = Account()

    @abc.abstractmethod
    def read(self, base: ListBase) -> Iterator[list[Entry] | Pattern]:
        """Blocks, so it is iterated on a thread."""

    def share_read(self) -> float | None:
        """How much of the list has been read, where that can be told."""
        return None

    def fingerprint(self) -> str:
        """Equal for equal lists. Empty for one that can be read only once."""
        return ""

    async def without_repeats(self, batches: Batches) -> Batches:
        """The first entry of each name. `batches` are what became of this list's entries."""
        account, names = self.account, 0
        account.repeats = 0
        with closing(Deduper()) as deduper:
            async with aclosing(batches):
                async for batch in batches:
                    first = await in_thread(deduper.feed, batch) if self.may_repeat else batch
                    given = _count_names(batch)
                    names += given
                    if len(first) < len(batch):
                        account.repeats += given - _count_names(first)
                    yield first
        account.given = max(account.given, names)  # a pattern counts once for each of its files


def _count_names(batch: list[Entry]) -> int:
    return [entry.problem in (None, NOT_IN_MANIFEST, A_FOLDER) for entry in batch].count(True)


def parts_in(folder: str, names: list[str]) -> list[str]:
    """Those of a folder's files that make up one list, in order."""
    try:
        return list_parts(names, "Choose the parts with a glob, such as --files 'FOLDER/*.csv'.")
    except UsageError as error:
        raise UsageError(f"Cannot use the folder {folder} as a list: {error}") from None


def local_parts(place: str) -> list[str] | None:
    """The files of a folder or a glob, in order. None if `place` is neither."""
    if os.path.isdir(place):
        _refuse_closed_folders(f"{globs.escape(place)}/**")
        names = glob.glob("**", root_dir=place, recursive=True)
        names = [name for name in names if not os.path.isdir(os.path.join(place, name))]
        return [os.path.join(place, name) for name in parts_in(place, names)]
    if os.path.lexists(place) or globs.escape(place) == place or "\0" in place:
        return None
    _refuse_closed_folders(place)
    found = {*globs.local_matches(place), *globs.spelled_out(place)}
    return sorted(filterfalse(os.path.isdir, found)) or None  # opening one says what is wrong


def _refuse_closed_folders(pattern: str) -> None:
    """A glob passes over a folder that it cannot read, and over a link to one that is away."""
    rights = {}  # that the glob needs, by the start of it that leads to a folder
    for steps in (each.split("/") for each in globs.expand(pattern)):
        for depth, step in enumerate([*steps[1:], *["*"] * (steps[-1] == "**")], 1):
            rights["/".join(steps[:depth])] = os.X_OK | (os.R_OK if glob.has_magic(step) else 0)
    for start, needed in rights.items():
        for path in glob.iglob(start, recursive=True):
            if os.path.isdir(path):
                is_closed = not os.access(path, needed) and "lost+found" not in path
            else:
                is_closed = is_dangling(path) and not (start.endswith("**") and has_extension(path))
            if is_closed:
                raise UsageError(
                    f"Cannot look for lists in {path}, which is unreadable or a link to nothing. "
                    "Repair it, or choose the lists with a narrower glob."
                )


async def until_written(paths: list[str]) -> None:
    """Half of a list looks like a whole one, and `--prune` would remove what it lacks."""
    gives_up_at = monotonic() + _WRITER_SECONDS

    def being_written(some: list[str]) -> list[str]:
        return list(filter(is_unfinished_list, filter(os.path.isfile, some)))

    while paths := await in_thread(being_written, paths):
        if monotonic() > gives_up_at:
            raise UsageError(
                f"The list {paths[0]} is open for writing, so it may be unfinished. Run the "
                "command again once it is closed, or give a copy."
            )
        await asyncio.sleep(_POLL_SECONDS)


def open_part(label: str, stream: BinaryIO) -> Part:
    return Part(label, lambda: nullcontext(stream))


def closed_part(label: str, path: str) -> Part:
    """Opened only while it is read, since a list may have thousands of parts."""
    return Part(label, lambda: open(path, "rb"))


def rereadable(part: Part, new_file: Callable[[], BinaryIO]) -> Part:
    """A pipe is copied to a file, which gives its list a fingerprint."""
    try:
        with part.open() as stream:
            if _size(stream) is not None:
                return part
            shutil.copyfileobj(stream, copy := new_file())
        copy.seek(0)
    except OSError as error:
        raise UsageError(f"Cannot read or copy the list {part.label}: {error.strerror}.") from None
    return open_part(part.label, copy)


class ListedNames(NameList):
    """The names in list files."""

    def __init__(self, parts: Sequence[Part], query: Query, labels: Labels | None = None) -> None:
        super().__init__()
        self.labels = labels
        self._parts = parts
        self._query = query
        self._opened = 0
        self._stream: IO[bytes] | None = None

    def read(self, base: ListBase) -> Iterator[list[Entry] | Pattern]:
        parts = [Part(part.label, partial(self._watched, part)) for part in self._parts]
        return read_lists(parts, base, self._query, self.account, self.labels)

    @contextmanager
    def _watched(self, part: Part) -> Iterator[IO[bytes]]:
        with part.open() as self._stream:
            self._opened += 1
            yield self._stream

    def share_read(self) -> float | None:
        try:
            if self._stream is None or not (size := _size(self._stream)):
                return None
            share = os.lseek(self._stream.fileno(), 0, os.SEEK_CUR) / size
        except (OSError, ValueError):  # the reading thread has closed it
            return None
        return (self._opened - 1 + share) / len(self._parts)

    def fingerprint(self) -> str:
        digests = list(map(self._digest, self._parts))
        if not all(digests):
            return ""
        if len(digests) == 1:
            return digests[0]
        return hashlib.sha256(repr(digests).encode()).hexdigest()

    def _digest(self, part: Part) -> str:
        digest = hashlib.sha256(self._query.fingerprint().encode())
        try:
            with part.open() as stream:
                if (size := _size(stream)) is None:
                    return ""
                for offset in range(0, size, 1 << 20):
                    digest.update(os.pread(stream.fileno(), 1 << 20, offset))
        except OSError as error:
            raise UsageError(f"Cannot read the list {part.label}: {error.strerror}.") from None
        return digest.hexdigest()


def _size(stream: IO[bytes]) -> int | None:
    status = os.fstat(stream.fileno())
    return status.st_size if stat.S_ISREG(status.st_mode) else None


class GivenNames(NameList):
    """The names that a program holds."""

    def __init__(self, names: Iterable[object], query: Query) -> None:
        super().__init__()
        self._names = names
        self._query = query

    def read(self, base: ListBase) -> Iterator[list[Entry] | Pattern]:
        return read_given(self._names, base, self._query, self.account)

    def share_read(self) -> float | None:
        if not isinstance(self._names, Sized):
            return None
        return (self.account.given + self.account.failed) / max(1, len(self._names))

    def fingerprint(self) -> str:
        if not isinstance(self._names, Sized):
            return ""
        digest = hashlib.sha256()
        if self._query != Query():
            digest.update(self._query.fingerprint().encode())
        for name in in_fixed_order(self._names):
            digest.update(ascii(name).encode())
        return digest.hexdigest()


class SpooledNames:
    """A generator's names on disk, where they can be read again and so have a fingerprint."""

    def __init__(self, names: Iterable[object]) -> None:
        self._spool, self._count = Spool(), 0
        weakref.finalize(self, self._spool.close)
        for _, texts in given_blocks(names):
            self._spool.add(list(map(Entry, texts)))
            self._count += len(texts)

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[str]:
        return (entry.path for entry in self._spool.entries())


class ExactNames(NameList):
    """A list that stager made itself, whose names are taken as they are."""

    def __init__(self, entries: list[Entry]) -> None:
        super().__init__()
        self._entries = entries

    def read(self, base: ListBase) -> Iterator[list[Entry]]:
        yield self._entries

    def fingerprint(self) -> str:
        return ascii([entry.path for entry in self._entries])


class ManifestNames(NameList):
    """The paths of a registered version."""

    def __init__(self, manifest: Manifest) -> None:
        super().__init__()
        self._manifest = manifest

    def read(self, base: ListBase) -> Iterator[list[Entry]]:
        self.account.given = 0
        for batch in self._manifest.select(Selection()):
            first = self.account.given + 1
            self.account.given += len(batch)
            yield [Entry(entry.path, row=row) for row, entry in enumerate(batch, first)]

    def share_read(self) -> float:
        return self.account.given / max(1, self._manifest.info.files)

    def fingerprint(self) -> str:
        return self._manifest.info.digest

    def write(self, file: BinaryIO) -> None:
        """As a list file, so that it can be one of several."""
        for batch in self._manifest.select(Selection()):
            file.writelines(json.dumps({"path": entry.path}).encode() + b"\n" for entry in batch)
        file.seek(0)


class PickedNames:
    """The list's names, in its order, as the manifest pins them.

    Memory stays bounded however long either is. All of it blocks.
    """

    def __init__(self, items: Iterable[list[Entry] | Pattern], manifest: Manifest) -> None:
        self._listed = Spool()  # a pattern is a batch of its own, marked with a number
        self._pinned = EntryTable()
        weakref.finalize(self, self._listed.close)
        weakref.finalize(self, self._pinned.close)
        # A filter by hash spares the table most of a large manifest.
        maybe_listed, patterns = bytearray(_SLOTS), []
        with closing(ScratchTable(1)) as hashes:
            for item in items:
                if isinstance(item, Pattern):
                    patterns.append(item)
                    if not item.must_be_empty:
                        self._listed.add([Entry(item.glob, row=item.row)], [item.row])
                    continue
                self._listed.add(item)
                hashes.add((hash(entry.path),) for entry in item)
                for entry in item:
                    maybe_listed[hash(entry.path) % _SLOTS] = True
            self.may_repeat = bool(patterns) or hashes.has_repeats()
        in_pattern = globs.matcher([f"/{pattern.glob}" for pattern in patterns])
        self._folders: set[str] = set()  # those of the manifest that a row may name
        for batch in manifest.select(Selection()):
            for parent in {entry.path.rpartition("/")[0] for entry in batch}:
                above = (parent, *parents(parent))
                self._folders.update(one for one in above if maybe_listed[hash(one) % _SLOTS])
            self._pinned.put(
                entry
                for entry in batch
                if maybe_listed[hash(entry.path) % _SLOTS] or (patterns and in_pattern(entry.path))
            )
        self._pinned.index()
        for folder in patterns:
            for batch in self._matching(folder.glob) if folder.must_be_empty else ():
                if batch:
                    raise folder.refusal(batch[0].path)

    def batches(self) -> Iterator[list[Entry]]:
        for names, is_pattern in self._listed.numbered():
            if not is_pattern:
                pinned = self._pinned.look_up(name.path for name in names)
                yield [self._pick(name, pinned.get(name.path)) for name in names]
                continue
            (pattern,), found = names, False
            for batch in self._matching(pattern.path):
                found = found or bool(batch)
                yield [self._pick(pattern, entry) for entry in batch]
            if not found:
                yield [pattern._replace(problem=NO_MATCH)]

    def _matching(self, glob: str) -> Iterator[list[Entry]]:
        matches = globs.matcher([f"/{glob}"])
        for rows in self._pinned.with_prefix(name_bytes(globs.literal_prefix(f"/{glob}"))):
            entries = (from_cell(cell) for _, cell in rows)
            yield [entry for entry in entries if matches(entry.path)]

    def _pick(self, name: Entry, pinned: Entry | None) -> Entry:
        if name.problem:
            return name
        if pinned is None:
            is_folder = name.path in self._folders
            return name._replace(problem=A_FOLDER if is_folder else NOT_IN_MANIFEST)
        # `_replace` is Python code, and several times slower.
        return tuple.__new__(Entry, (*pinned[:_ROW], name.row, *pinned[_ROW + 1 :]))

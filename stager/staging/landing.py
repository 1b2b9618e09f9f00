"""A folder as the pipeline's sink. Every process of a download has one.

A file lands in four steps. It is written under a temporary name beside its own, checked, recorded
in the journal, and renamed.
"""

import contextlib
import hashlib
import os
from collections.abc import Callable
from typing import NamedTuple

from stager.cache.copying import Opened, write_all
from stager.destination.folder import PARTIAL, Folder, start_writeback
from stager.destination.journal import TRUSTED, UNCHECKED, Fields, JournalWriter
from stager.engine.jobs import RANGE_SIZE
from stager.engine.pipeline import PIECE, Failed, File, Outcome, Part, Sink
from stager.selection.entry import Entry
from stager.staging.disk import Disk
from stager.staging.reuse import FolderCache
from stager.storage.base import Cause, RequestError
from stager.storage.body import Body, Bytes
from stager.storage.checksums import Check
from stager.units import KIB

_NEW_FILE = os.O_WRONLY | os.O_CREAT | os.O_EXCL
_FILES_PER_TURN = 64  # that may hold up the event loop, before the disk's speed is judged again
_LARGEST_HELD = 256 * KIB  # a larger file is written while its bytes are in the CPU's cache

_Written = tuple[str, Fields]  # a temporary name, and the record of its file


def partial_name(path: str) -> str:
    """The hidden file in which a large one is put together."""
    return PARTIAL + hashlib.blake2b(path.encode(), digest_size=16).hexdigest()


class Rules(NamedTuple):
    """How a run's files land. It can be pickled."""

    origin: Callable[[Entry], str]
    checksum: bool = True
    preserve_times: bool = False


class Landing:
    def __init__(self, folder: Folder, rules: Rules, cache: FolderCache | None = None) -> None:
        self.folder = folder
        self.rules = rules
        self.cache = cache
        self.disk = Disk()
        self._shares_with_cache = cache is not None and cache.shares_space
        with folder.writing():
            self.journal = JournalWriter(folder)

    def close(self) -> None:
        self.disk.close()
        self.journal.close()

    async def put(self, files: list[File]) -> list[Outcome]:
        outcomes: list[Outcome] = []
        for first in range(0, len(files), _FILES_PER_TURN):
            some = files[first : first + _FILES_PER_TURN]
            size = sum([len(data) for _, data in some])
            if self._shares_with_cache:
                outcomes += await self.disk.on_thread(size, self._write_all, some)
            else:
                outcomes += await self.disk.run(size, len(some), self._write_all, some)
        return outcomes

    def _write_all(self, files: list[File]) -> list[Outcome]:
        written, troubles = [], {}
        for part, data in files:
            try:
                written.append(self._write(part, data))
            except (OSError, RequestError) as error:
                troubles[part.entry.path] = error
        troubles |= self._name_all(written)
        if not troubles:
            return [part for part, _ in files]
        return [self._outcome(part, troubles.get(part.entry.path)) for part, _ in files]

    def _outcome(self, part: Part, error: OSError | RequestError | None) -> Outcome:
        """Raises what is more than this file's trouble."""
        if error is None:
            return part
        trouble = self.folder.failure(error) if isinstance(error, OSError) else error
        if not isinstance(trouble, RequestError) or trouble.cause is Cause.NETWORK:
            raise trouble
        return Failed(part.entry, trouble)

    def _write(self, part: Part, data: Bytes) -> _Written:
        temporary = self.folder.temporary_beside(part.entry.path)
        fd = self.folder.open(temporary, _NEW_FILE)
        try:
            try:
                write_all(fd, data, 0)
                if self._shares_with_cache and self.cache:
                    self.cache.take(part, temporary)
                return temporary, self._record(part, fd)
            finally:
                os.close(fd)  # a network filesystem may tell of a full disk only now
        except BaseException:
            self.discard(temporary)
            raise

    def _record(self, part: Part, fd: int) -> Fields:
        """What the journal is to say of a file that is whole."""
        entry, found, rules, status = part.entry, part.found, self.rules, os.fstat(fd)
        path, size, md5 = entry.path, found.size, found.md5
        if status.st_size != size:
            raise RequestError(Cause.CHECKSUM, "The file on the disk has the wrong length.")
        if rules.preserve_times and found.modified is not None:
            status = self._backdate(fd, path, found.modified)
        trust = UNCHECKED if md5 and not rules.checksum else TRUSTED
        md5, origin = md5 if md5 and md5.isprintable() else "", rules.origin(entry)
        return path, size, status.st_mtime_ns, origin, found.etag, md5, trust, part.crc32, 1

    def _backdate(self, fd: int, path: str, modified: float) -> os.stat_result:
        os.utime(fd, (modified, modified))
        new, old = os.fstat(fd), self.folder.status(path)
        # Size and time tell a recorded file. After a kill, an older one must not pass for this.
        if old is not None and (old.st_size, old.st_mtime_ns) == (new.st_size, new.st_mtime_ns):
            self.folder.remove(path)
        return new

    def _name_all(self, written: list[_Written]) -> dict[str, OSError]:
        """Record the files, and only then rename them, so that a kill loses track of none."""
        troubles: dict[str, OSError] = {}
        try:
            self.journal.add([record for _, record in written])
        except OSError as error:
            for temporary, _ in written:
                self.discard(temporary)
            raise self.folder.disk_error(error) from None
        is_linked = self.cache is not None and self.cache.hard_links
        for temporary, record in written:
            try:
                self.folder.place(temporary, record[0])
            except OSError as error:
                troubles[record[0]] = error
            # Renaming also leaves the temporary name if both are links to the cache's file.
            if is_linked or record[0] in troubles:
                self.discard(temporary)
        return troubles

    def commit(self, part: Part, temporary: str, *, is_new: bool = True) -> None:
        """Land a checked file that is written already, and keep a new one in any cache."""
        try:
            if is_new and self.cache is not None:
                self.cache.take(part, temporary)
            with Opened(temporary, self.folder.fd) as fd:
                record = self._record(part, fd)
            for trouble in self._name_all([(temporary, record)]).values():
                raise trouble
        except OSError as error:
            raise self.folder.failure(error) from None

    def discard(self, temporary: str) -> None:
        with contextlib.suppress(OSError):
            self.folder.remove(temporary)

    async def stream(self, part: Part, body: Body, check: Check) -> None:
        """A whole file lands. A range goes into the hidden file that is being put together."""
        output, disk = _Output(self.folder, part, check), self.disk

        def write(data: Bytes) -> None:
            disk.at_once(len(data), 1, output.write, data)

        try:
            while left := part.length - check.position:
                if disk.wants_thread(size := min(PIECE, left), 1):
                    await disk.on_thread(size, output.write, await body.read(size))
                else:
                    await body.feed(min(RANGE_SIZE, left), write)
            if part.is_whole:
                check.compare()
                whole = part._replace(crc32=check.crc32)
                copied = part.length if self.cache else 0
                await self.disk.run(copied, 1, self.commit, whole, output.name)
        except BaseException as error:
            output.close()
            if part.is_whole:
                self.discard(output.name)
            if isinstance(error, OSError):
                raise self.folder.failure(error) from None
            raise


class Holding:
    """Keeps small files back from a sink, to which `release` gives them together.

    Python is much quicker in one loop over many files than between replies, and the next request
    need not wait for the disk. Only the outcomes of `release` tell whether a file has landed.
    """

    def __init__(self, sink: Sink, disk: Disk) -> None:
        self.files: list[File] = []
        self._sink = sink
        self._disk = disk

    async def put(self, files: list[File]) -> list[Outcome]:
        if len(files) == 1 and not self._disk.is_slow:
            part, data = files[0]
            if part.length <= _LARGEST_HELD and type(data) is not memoryview:
                self.files += files
                return [part]
        return await self._sink.put(files)

    async def stream(self, part: Part, body: Body, check: Check) -> None:
        await self._sink.stream(part, body, check)

    async def release(self) -> list[Outcome]:
        files, self.files = self.files, []
        return await self._sink.put(files)


class _Output:
    """The file that a long reply goes to. The first write opens it, and the last one closes it."""

    def __init__(self, folder: Folder, part: Part, check: Check) -> None:
        self.name = ""
        self._folder = folder
        self._part = part
        self._check = check
        self._fd: int | None = None

    def write(self, data: Bytes) -> None:
        part, check = self._part, self._check
        if self._fd is None:
            self._fd = self._open()
        offset = part.start + check.position
        check.update(data)
        write_all(self._fd, data, offset)
        if check.position == part.length:
            if not part.is_whole:
                start_writeback(self._fd, part.start, part.length)
            fd, self._fd = self._fd, None
            os.close(fd)

    def _open(self) -> int:
        path = self._part.entry.path
        if self._part.is_whole:
            self.name, flags = self._folder.temporary_beside(path), _NEW_FILE
        else:
            self.name = partial_name(path)
            flags = os.O_WRONLY | (os.O_CREAT | os.O_TRUNC if self._part.opening else 0)
        return self._folder.open(self.name, flags)

    def close(self) -> None:
        if self._fd is not None:
            with contextlib.suppress(OSError):
                os.close(self._fd)

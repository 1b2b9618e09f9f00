"""A selection that blocking code reads at random, from any thread and any process."""

import asyncio
import contextlib
import functools
import mmap
import multiprocessing.context
import multiprocessing.reduction
import os
import pickle
import struct
import tempfile
import threading
import weakref
from array import array
from collections.abc import Callable, Coroutine, Iterable, Sequence
from dataclasses import replace
from typing import Any, BinaryIO, NamedTuple, Self, TypeVar

import uvloop

from stager.blocking import run
from stager.errors import UsageError
from stager.files import Place
from stager.options import Options, ReadOptions, selection_of
from stager.reading.index import Index
from stager.reading.opening import cache_dir_of, open_index, reopen
from stager.reading.reader import Reader
from stager.redaction import redact
from stager.selection.scratch import scratch_error
from stager.sources.failures import Failure
from stager.sources.request import Source
from stager.sources.session import Session
from stager.storage.access import with_lasting_sas_file
from stager.storage.base import Cause
from stager.storage.shared_secrets import SharedSecrets
from stager.storage.urls import BLOB_SCHEMES, scheme_of
from stager.units import Allowance

T = TypeVar("T")
Outcome = bytes | BaseException

# By process id. A forked child keeps its parent's loop untouched: they share one epoll instance,
# so closing anything on it would take the parent's sockets out too.
_loops: dict[int, asyncio.AbstractEventLoop] = {}
_BOUNDS = struct.Struct("=2Q")


class SharedFile:
    """A file with no name, so that even a killed process leaves nothing behind.

    A forked process inherits it, and a spawned one is passed its descriptor. Any other pickle
    may be bound for another machine, and so carries the bytes.
    """

    def __init__(self, file: BinaryIO) -> None:
        self.file = file
        weakref.finalize(self, file.close)

    @classmethod
    def written_by(cls, write: Callable[[BinaryIO], object]) -> Self:
        try:
            shared = cls(tempfile.TemporaryFile())  # noqa: SIM115
            write(shared.file)
            shared.file.flush()
        except OSError as error:
            raise scratch_error(error) from None
        return shared

    def __reduce__(self) -> tuple[Any, ...]:
        fd = self.file.fileno()
        if multiprocessing.context.get_spawning_popen() is not None:
            return _from_descriptor, (multiprocessing.reduction.DupFd(fd),)
        return _from_bytes, (mmap.mmap(fd, 0, access=mmap.ACCESS_READ)[:],)


def _from_descriptor(passed: Any) -> SharedFile:
    return SharedFile(open(passed.detach(), "rb"))


def _from_bytes(content: bytes) -> SharedFile:
    return SharedFile.written_by(lambda file: file.write(content))


class SharedList:
    """Values pickled in one file. A forked worker would copy a list's pages just by reading it."""

    def __init__(self, saved: SharedFile, count: int) -> None:
        self._saved = saved
        self._count = count
        self._bytes = mmap.mmap(saved.file.fileno(), 0, access=mmap.ACCESS_READ)

    @classmethod
    def of(cls, values: Iterable[Any], count: int) -> Self:
        def write(file: BinaryIO) -> None:
            starts = array("Q", [file.seek(8 * (count + 1))])
            for value in values:
                starts.append(starts[-1] + file.write(pickle.dumps(value)))
            file.seek(0)
            file.write(starts)

        return cls(SharedFile.written_by(write), count)

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, position: int) -> Any:
        start, end = _BOUNDS.unpack_from(self._bytes, 8 * position)
        return pickle.loads(self._bytes[start:end])

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._saved, self._count)


class Secret(NamedTuple):
    """Keeps a credential out of pickles, which end up in checkpoints and on other machines.

    The pickle holds only the /proc path of a nameless file that the pickling process keeps open.
    The same user's processes on that machine can read it, for as long as that process runs.
    """

    path: str
    identity: tuple[int, ...]  # of the file, since the process id may have been used again

    @classmethod
    def keep(cls, value: object) -> Self:
        path = f"{os.path.realpath('/proc/self')}/fd/{_secret_file(pickle.dumps(value)).fileno()}"
        return cls(path, _file_identity(path))

    def get(self) -> Any:
        """None where the value is out of reach."""
        with contextlib.suppress(OSError):
            if _file_identity(self.path) == self.identity:
                with open(self.path, "rb") as file:
                    return pickle.load(file)
        return None


@functools.cache
def _secret_file(content: bytes) -> BinaryIO:
    file = tempfile.TemporaryFile(dir="/dev/shm")  # noqa: SIM115
    file.write(content)
    file.flush()
    return file


def _file_identity(path: str) -> tuple[int, ...]:
    status = os.stat(path)
    return status.st_dev, status.st_ino, status.st_ctime_ns


def _background_loop() -> asyncio.AbstractEventLoop:
    """It takes no lock, since a fork could leave one held for ever."""
    if (pid := os.getpid()) not in _loops:
        loop = uvloop.new_event_loop()
        if _loops.setdefault(pid, loop) is loop:
            threading.Thread(target=loop.run_forever, name="stager", daemon=True).start()
        else:
            loop.close()
    return _loops[pid]


def _wait_for(work: Coroutine[Any, Any, T]) -> T:
    future = asyncio.run_coroutine_threadsafe(work, _background_loop())
    try:
        return future.result()
    finally:
        future.cancel()  # after an interrupt


def or_raise(outcome: Outcome) -> bytes:
    if isinstance(outcome, BaseException):
        raise outcome
    return outcome


class Span(NamedTuple):
    position: int
    offset: int = 0
    length: int | None = None


_Openings = dict[int, asyncio.Task[tuple[Reader, Session]]]


class Files:
    """The index is shared between processes. Each connects to storage at its own first read."""

    def __init__(self, saved: SharedFile, source: Source, options: Options, guess: bool) -> None:
        self.index = Index.load(saved.file)
        self.source = source
        self.options = options
        self._saved = saved
        self._guess = guess
        self._openings: _Openings = {}  # by process id
        weakref.finalize(self, _close_soon, self._openings).atexit = False

    @classmethod
    def open(
        cls, source: Place, keywords: ReadOptions, *, guess: bool, with_archived: bool
    ) -> tuple[Self, list[Failure]]:
        """Also gives the names that were left out. `guess` looks for an order in the reads."""
        options = with_lasting_sas_file(Options(ReadOptions, keywords)).replace(
            secrets=SharedSecrets()
        )
        index, failures, resolved = run(open_index(source, options, with_archived=with_archived))
        # The rest of the options goes to other processes, which have other working folders.
        options = options.replace(shard=selection_of(options).shard)  # "auto" is this node's
        options = options.replace(files=None, progress=False, cache_dir=cache_dir_of(options))
        return cls(SharedFile.written_by(index.save), resolved, options, guess), failures

    def __reduce__(self) -> tuple[Any, ...]:
        """Without the credentials, a process falls back on those of its own environment."""
        address, options = self.source.address, self.options
        secret = Secret.keep((address, options.storage_options, options.registry))
        # Only `storage_options` may have said which account az:// stands for.
        url = self.source.url if scheme_of(address.url) in BLOB_SCHEMES else None
        address = address._replace(
            url=url or redact(address.url),
            folder="" if url else address.folder,
            named_in=address.named_in and redact(address.named_in),
        )
        source = replace(self.source, address=address)
        options = options.replace(storage_options=None, registry=None)
        return _restore, (self._saved, source, options, self._guess, secret)

    def read(self, span: Span) -> bytes:
        return or_raise(self.try_read([span])[0])

    def try_read(self, spans: Sequence[Span], then: Iterable[int] = ()) -> list[Outcome]:
        """Fetch these together. The files at the positions in `then` follow in the background."""

        async def read() -> list[Outcome]:
            reader = await self._reader()
            if len(spans) > 1:
                reader.expect(span.position for span in spans if span.length != 0)
            reads = asyncio.gather(*(reader.read(*span) for span in spans), return_exceptions=True)
            asyncio.get_running_loop().call_soon(reader.prefetch, then)  # once the reads have begun
            return await reads

        return _wait_for(read())

    def read_whole(self, positions: list[int], then: list[int]) -> dict[int, Outcome]:
        """Like `try_read`, by position. What is in the cache is read on the calling thread."""
        found: dict[int, Outcome] = {}
        reader = self._open_reader()
        if reader is not None and reader.blocks.cache_keeps_all:
            for file in map(reader.blocks.file, positions):
                if file.is_small and (data := reader.cache.get(file.key)) is not None:
                    found[file.position] = data
        rest = [position for position in positions if position not in found]
        if rest or reader is None:
            found.update(zip(rest, self.try_read(list(map(Span, rest)), then), strict=True))
        elif then:
            _background_loop().call_soon_threadsafe(reader.prefetch, then)
        return found

    def relay(self, positions: list[int], *, if_all_fit: bool) -> bool:
        """Start to fetch these for other processes too. False if the cache is too small for it."""

        async def start() -> bool:
            reader = await self._reader()
            return (reader.blocks.cache_keeps_all or not if_all_fit) and reader.relay(positions)

        if not positions and (reader := self._open_reader()) and reader.blocks.cache_keeps_all:
            return True
        return _wait_for(start())

    def _open_reader(self) -> Reader | None:
        opening = self._openings.get(os.getpid())
        if opening is None or not opening.done() or opening.exception():
            return None
        return opening.result()[0]

    async def _reader(self) -> Reader:
        opening = self._openings.get(pid := os.getpid())
        if opening is None or (opening.done() and opening.exception()):
            work = reopen(self.source, self.index, self.options, guess=self._guess)
            opening = self._openings[pid] = asyncio.create_task(work)
        return (await asyncio.shield(opening))[0]


def _restore(
    saved: SharedFile, source: Source, options: Options, guess: bool, secret: Secret
) -> Files:
    if kept := secret.get():
        address, storage_options, registry = kept
        source = replace(source, address=address)
        options = options.replace(storage_options=storage_options, registry=registry)
    return Files(saved, source, options, guess)


def _close_soon(openings: _Openings) -> None:
    async def close(opening: asyncio.Task[tuple[Reader, Session]]) -> None:
        await asyncio.wait([opening])
        if not opening.exception():
            await opening.result()[1].aclose()

    if opening := openings.pop(os.getpid(), None):
        asyncio.run_coroutine_threadsafe(close(opening), _background_loop())


def refuse_left_out(
    failures: Sequence[Failure], found: int, allowed: Allowance | None, url: str
) -> None:
    """No allowance covers a name that storage refused or did not answer for."""
    names = found + len(failures)
    excusable = Cause.NOT_FOUND, Cause.BAD_NAME, Cause.ARCHIVED
    failed = [each for each in failures if each.cause not in excusable]
    if failed or not (allowed or Allowance()).covers(len(failures), names):
        first = (failed or failures)[0]
        fix = "" if failed else f" To go on without them, give allow_missing={len(failures)}."
        raise UsageError(
            f"{len(failures):,} of {names:,} names cannot be read from {url}. One is "
            f"{first.path!r}{first.where}: {first.detail}{fix}"
        )

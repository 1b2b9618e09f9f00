"""A file's hashes, and reading it again in blocks that are known to match them."""

import asyncio
import hashlib
import os
from binascii import b2a_base64
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Protocol

from stager.errors import UsageError
from stager.storage.open_files import FileState
from stager.units import MIB

BLOCK_SIZE = 8 * MIB
_MAX_BLOCKS = 50_000  # Azure's limit
_READ_SIZE = MIB


class Block(NamedTuple):
    # A hash of all the bytes up to its end, so a stored block with this id is the right one.
    digest: str
    load: Callable[[], Awaitable[bytes]]

    @classmethod
    def holding(cls, digest: str, data: bytes) -> "Block":
        async def load() -> bytes:
            return data

        return cls(digest, load)


class Body(Protocol):
    """The bytes of one blob that is to be uploaded."""

    @property
    def size(self) -> int: ...

    async def block(self, index: int) -> Block:
        """Blocks are asked for in order, and perhaps again from the first."""

    async def confirmed_md5(self) -> str:
        """Asked for after the last block. It raises if the blocks must not become a blob."""


@dataclass(frozen=True, slots=True)
class Content:
    """Of a local file. A subclass may have its bytes elsewhere, and `path` then only names it."""

    path: str
    size: int
    md5: str
    # The SHA-256 as it stood after each block. Each block must lead from one to the next, so
    # blocks are checked in any order, and together against the whole file's hash.
    marks: list["hashlib._Hash"]

    @property
    def sha256(self) -> str:
        return self.marks[-1].hexdigest()

    @property
    def blocks(self) -> int:
        return len(self.marks)

    async def ready(self) -> "Content":
        """The same content, in a form whose blocks can be read."""
        return self

    async def block(self, index: int) -> Block:
        return Block(self.marks[index].hexdigest(), partial(self.load_block, index))

    async def confirmed_md5(self) -> str:
        return self.md5  # each block is checked as it is loaded

    def block_length(self, index: int) -> int:
        step = block_size(self.size)
        return min(step, self.size - index * step)

    def read_block(self, index: int) -> bytes:
        """The bytes that were hashed, or an error. It blocks."""
        with _opened(self.path) as fd:
            data = read_range(fd, index * block_size(self.size), self.block_length(index))
        return self.checked(index, data)

    async def load_block(self, index: int) -> bytes:
        return await asyncio.to_thread(self.read_block, index)

    def checked(self, index: int, data: bytes) -> bytes:
        state = self.marks[index - 1].copy() if index else hashlib.sha256()
        state.update(data)
        if state.digest() != self.marks[index].digest():
            raise changed(self.path)
        return data


@dataclass(frozen=True, slots=True)
class HeldContent(Content):
    """Its blocks are in memory."""

    held: list[bytes]

    @classmethod
    def of(cls, label: str, blocks: list[bytes]) -> "HeldContent":
        """All blocks but the last have BLOCK_SIZE bytes."""
        hashes = Hashes()
        for block in blocks:
            hashes.add_block([block])
        return cls(label, hashes.size, hashes.md5, hashes.marks, blocks)

    def read_block(self, index: int) -> bytes:
        return self.held[index]

    async def load_block(self, index: int) -> bytes:
        return self.held[index]


class Hashes:
    """Those of a `Content`, taken a block at a time."""

    def __init__(self) -> None:
        self.size = 0
        self.marks: list[hashlib._Hash] = []
        self._sha256, self._md5 = hashlib.sha256(), hashlib.md5(usedforsecurity=False)

    def add_block(self, chunks: Iterable[bytes]) -> None:
        for chunk in chunks:
            self._sha256.update(chunk)
            self._md5.update(chunk)
            self.size += len(chunk)
        self.marks.append(self._sha256.copy())

    @property
    def md5(self) -> str:
        return encode_md5(self._md5.digest())


def encode_md5(digest: bytes) -> str:
    return b2a_base64(digest, newline=False).decode()


def md5_of(data: bytes) -> str:
    return encode_md5(hashlib.md5(data, usedforsecurity=False).digest())


def hash_file(path: str) -> Content:
    hashes = Hashes()
    with _opened(path) as fd:
        before = os.fstat(fd)
        size, step = before.st_size, block_size(before.st_size)
        for start in range(0, max(size, 1), step):
            hashes.add_block(_read(fd, start, min(step, size - start)))
        after = os.fstat(fd)
    if (hashes.size, size, before.st_mtime_ns) != (size, after.st_size, after.st_mtime_ns):
        raise changed(path)
    return Content(path, size, hashes.md5, hashes.marks)


def state_of(path: str) -> FileState:
    with _opened(path) as fd:
        return FileState.of(fd)


def read_file(path: str, size: int) -> bytes:
    """All of a small file that is expected to have `size` bytes."""
    with _opened(path) as fd:
        data = read_range(fd, 0, size + 1)
    if len(data) != size:
        raise changed(path)
    return data


def block_size(size: int) -> int:
    return max(BLOCK_SIZE, -(-size // _MAX_BLOCKS))


def read_range(fd: int, offset: int, length: int) -> bytes:
    """It is shorter if the file ends sooner."""
    return b"".join(_read(fd, offset, length, length))


def _read(fd: int, offset: int, length: int, at_once: int = _READ_SIZE) -> Iterator[bytes]:
    end = offset + length
    while offset < end and (chunk := os.pread(fd, min(at_once, end - offset), offset)):
        offset += len(chunk)
        yield chunk


@contextmanager
def _opened(path: str) -> Iterator[int]:
    try:
        fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # it may have become a pipe
        try:
            yield fd
        finally:
            os.close(fd)
    except FileNotFoundError:
        raise changed(path) from None
    except OSError as error:
        raise UsageError(
            f"Cannot read {path}: {error.strerror}. Fix that, or leave it out with --exclude."
        ) from None


def changed(path: str) -> UsageError:
    return UsageError(
        f"{path} changed while it was being published, so no version was made. "
        "Publish again once nothing writes to the source."
    )

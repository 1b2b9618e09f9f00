"""Reading a file as it was at one moment, while others may be writing it.

A file that is open for writing, or that grows meanwhile, is unfinished. It may be half of a
checkpoint, so it replaces its blob only if it starts with all of that blob's bytes, or is named
like a log. A checkpoint that is seen to be cut short replaces nothing.
"""

import asyncio
import contextlib
import hashlib
import os
from collections.abc import Iterator

from stager.publishing.cut_short import is_cut_short
from stager.publishing.local_files import LocalFile
from stager.storage.base import Cause, RequestError
from stager.storage.body import Properties
from stager.storage.checksums import Check, matches
from stager.storage.content import BLOCK_SIZE, Block, block_size, encode_md5, md5_of, read_range
from stager.storage.open_files import FileState, is_log
from stager.storage.stamps import Stamp
from stager.storage.walking import unreadable
from stager.units import KIB

_CHUNK = 512 * KIB


class Snapshot:
    """The first `size` bytes of a file. A small file's are held. Its plain methods block."""

    def __init__(self, file: LocalFile, blob: Properties | None, *, is_growing: bool) -> None:
        self.blob = blob  # the one that it would replace
        self.md5 = ""  # of a large file, once it has been sent
        self.data: bytes | None = None
        self.is_log = is_log(file.name)
        self._path = file.path
        self._sent: Check | None = None
        with self._opened() as fd:
            self.stamp, self.has_writer, self.is_tracked = FileState.of(fd)
            self.size = self.stamp.size
            self.is_unfinished = bool(is_growing or self.has_writer)
            self.is_cut_short = is_cut_short(file.name, fd, self.size)
            self._note(file.stamp, self.stamp)
            if self.size <= BLOCK_SIZE:
                self.data = self._read(fd, 0, self.size)
                self.md5 = md5_of(self.data)
        if self.data is not None and (self.is_unfinished or not self.is_tracked):
            self._look_again()

    def md5_on_disk(self, length: int) -> str:
        """Of the first `length` bytes."""
        digest = hashlib.md5(usedforsecurity=False)
        for chunk in self._chunks(length):
            digest.update(chunk)
        return encode_md5(digest.digest())

    def _chunks(self, length: int) -> Iterator[bytes]:
        with self._opened() as fd:
            for offset in range(0, length, _CHUNK):
                yield self._read(fd, offset, min(_CHUNK, length - offset))

    def extends_blob(self) -> bool:
        if self.blob is None or self.blob.size >= self.size:
            return False
        if self.data is not None:
            return md5_of(self.data[: self.blob.size]) == self.blob.md5
        return self.md5_on_disk(self.blob.size) == self.blob.md5

    def check_may_replace(self) -> None:
        if self.is_cut_short and self.is_unfinished:
            raise changing()
        if self.blob is not None and self._may_be_torn and not self.extends_blob():
            raise self.refusal()

    @property
    def _may_be_torn(self) -> bool:
        return self.is_cut_short or (self.is_unfinished and not self.is_log)

    @property
    def may_replace(self) -> bool:
        """Once it has been checked. A blob that could not be seen may be whole."""
        return self.blob is not None or not self._may_be_torn

    def refusal(self) -> RequestError:
        if self.is_cut_short:
            why = "It is cut short, so its writer has not finished or was killed. Write it again"
        elif self.blob is None:
            why = (
                "It is still being written, and the credential may not see its blob. Upload again "
                "once it is closed, or allow reading"
            )
        else:
            why = (
                "It is still being written, and does not start with its blob's bytes. Upload again "
                "once its writer has closed it"
            )
        return RequestError(Cause.CHANGED, f"{why}, or delete the blob.")

    def confirm(self) -> None:
        """Fail as `CHANGED` unless the bytes that were read as `md5` are fit to be stored."""
        self._look_again()
        self.check_may_replace()

    def _look_again(self) -> None:
        with self._opened() as fd:
            now = FileState.of(fd)
        self.is_unfinished |= bool(now.has_writer)
        self._note(self.stamp, now.stamp)
        if (self.is_unfinished or not self.is_tracked) and not self._reads_the_same():
            raise changing()

    def _reads_the_same(self) -> bool:
        if self._sent is None:
            return self.md5_on_disk(self.size) == self.md5
        return matches(self._chunks(self.size), crc32=self._sent.crc32)  # a tenth of MD5's cost

    async def block(self, index: int) -> Block:
        if self.data is not None:
            return Block.holding(self.md5, self.data)
        return await asyncio.to_thread(self._next_block, index)

    def _next_block(self, index: int) -> Block:
        if index == 0:
            self._digest, self._sent = hashlib.md5(usedforsecurity=False), Check()
        assert self._sent is not None
        step = block_size(self.size)
        with self._opened() as fd:
            data = self._read(fd, index * step, min(step, self.size - index * step))
        self._digest.update(data)
        self._sent.update(data)
        return Block.holding(self._digest.hexdigest(), data)

    async def confirmed_md5(self) -> str:
        if self.data is None:
            self.md5 = encode_md5(self._digest.digest())
            await asyncio.to_thread(self.confirm)
        return self.md5

    def _read(self, fd: int, offset: int, length: int) -> bytes:
        data = read_range(fd, offset, length)
        self._note(self.stamp, Stamp.of(os.fstat(fd)))
        if len(data) != length:
            raise changing()
        return data

    def _note(self, earlier: Stamp, now: Stamp) -> None:
        if now == earlier:
            return
        # An append sets the time before the size, so a log may not have grown yet.
        if not (now.grew_from(earlier) or (self.is_unfinished and now.size == earlier.size)):
            raise changing()
        self.is_unfinished, self.is_tracked = True, False

    @contextlib.contextmanager
    def _opened(self) -> Iterator[int]:
        try:
            fd = os.open(self._path, os.O_RDONLY | os.O_NONBLOCK)  # it may have become a pipe
            try:
                yield fd
            finally:
                os.close(fd)
        except (FileNotFoundError, NotADirectoryError):
            raise RequestError(Cause.NOT_FOUND, "It is gone, or a link to nothing.") from None
        except OSError as error:
            raise unreadable(error) from None


def changing() -> RequestError:
    return RequestError(
        Cause.CHANGED, "It is still being written. Upload again once its writer has closed it."
    )

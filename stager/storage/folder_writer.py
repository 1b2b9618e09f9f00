"""Writing to a registry in a local folder."""

import asyncio
import contextlib
import errno
import os
from collections.abc import Callable, Iterable

from stager.errors import DiskError
from stager.files import atomic_write, writing_to
from stager.storage.base import RequestError
from stager.storage.content import Content, block_count
from stager.storage.open_files import hash_file
from stager.threads import in_thread

_INCOMING = "incoming/"
_AT_ONCE = 8


class FolderWriter:
    soft_deleted = False

    def __init__(self, root: str, etag_of: Callable[[str], str]) -> None:
        self.sent = 0
        self._etag_of = etag_of
        self._root = root
        self._threads = asyncio.Semaphore(_AT_ONCE)
        self._closed = False
        self._unflushed: set[str] = set()  # folders with new names in them
        self._partial: set[str] = set()  # the temporary files that threads are writing

    async def keep(self, name: str, content: Content, *, afresh: bool = False) -> None:
        loop = asyncio.get_running_loop()

        def read_block(index: int) -> bytes:
            return asyncio.run_coroutine_threadsafe(content.block(index), loop).result()[1]

        def write() -> None:
            with contextlib.suppress(RequestError):  # it is not there, or cannot be read
                if not afresh and hash_file(self._root + name).sha256 == content.sha256:
                    return
            blocks = content.held or map(read_block, range(block_count(content.size)))
            with writing_to(self._root):
                self._write(name, blocks, replace=True)

        async with self._threads:
            await in_thread(write)

    async def create(self, name: str, data: bytes) -> bool:
        return await asyncio.to_thread(self._create, name, data)

    async def replace(self, name: str, data: bytes) -> None:
        await asyncio.to_thread(self._replace, name, data)

    async def delete(self, name: str, etag: str | None) -> bool:
        return await asyncio.to_thread(self._delete, name, etag)

    def _replace(self, name: str, data: bytes) -> None:
        with writing_to(self._root):
            self._write(name, [data], replace=True)
            self._flush_folders()

    def _delete(self, name: str, etag: str | None) -> bool:
        """A file cannot be deleted on a condition, so it is moved aside and looked at again."""
        aside = f"{_INCOMING}{os.urandom(12).hex()}"
        with writing_to(self._root), contextlib.suppress(FileNotFoundError):
            if etag not in (None, self._etag_of(name)):
                return False
            os.makedirs(self._root + _INCOMING, exist_ok=True)
            os.rename(self._root + name, self._root + aside)
            if etag in (None, self._etag_of(aside)):
                os.unlink(self._root + aside)
                return True
            os.rename(self._root + aside, self._root + name)  # it was stored afresh just now
        return False

    def _create(self, name: str, data: bytes) -> bool:
        with writing_to(self._root):
            try:
                self._write(name, [data], replace=False)
            except FileExistsError:
                if os.path.lexists(self._root + name):
                    return False
                raise
            except OSError as error:
                if error.errno in (errno.EPERM, errno.EOPNOTSUPP, errno.ENOSYS):
                    raise DiskError(
                        f"{self._root} has no hard links, without which two publishers could "
                        "take the same number. Keep the registry elsewhere."
                    ) from None
                raise
            self._unflushed.add(os.path.dirname(self._root + name))
            self._flush_folders()
        return True

    def _write(self, name: str, blocks: Iterable[bytes], *, replace: bool) -> None:
        path, temporary = self._root + name, f"{self._root}{_INCOMING}{os.urandom(12).hex()}"
        for each in (temporary, path):
            os.makedirs(os.path.dirname(each), exist_ok=True)
        while name:
            name = os.path.dirname(name)
            self._unflushed.add(self._root + name)
        self._partial.add(temporary)
        # Read-only, since a stored file is never edited.
        with atomic_write(path, temporary=temporary, mode=0o444, replace=replace) as out:
            for block in blocks:
                if self._closed:
                    raise asyncio.CancelledError
                self.sent += out.write(block)
            if not replace:  # what a record names must outlast a power cut before it does
                self._flush_folders()
        self._partial.discard(temporary)

    def _flush_folders(self) -> None:
        while self._unflushed:
            fd = os.open(self._unflushed.pop(), os.O_RDONLY)
            try:
                os.fsync(fd)
            finally:
                os.close(fd)

    async def close(self) -> None:
        """The process may end before its other threads have cleared up after themselves."""
        self._closed = True
        for path in list(self._partial):
            with contextlib.suppress(OSError):
                os.unlink(path)

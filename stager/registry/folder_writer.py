"""Writing to a registry in a local folder."""

import asyncio
import contextlib
import errno
import os
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from stager.errors import DiskError
from stager.registry.content import Content

if TYPE_CHECKING:
    from stager.registry.writers import FanOut

_INCOMING = "incoming/"
_AT_ONCE = 8


class FolderWriter:
    def __init__(self, root: str) -> None:
        self.sent = 0
        self._root = root
        self._turns = asyncio.Semaphore(_AT_ONCE)
        self._closed = False
        self._unflushed: set[str] = set()  # folders with new names in them

    async def keep(self, name: str, content: Content, fan_out: "FanOut") -> None:
        async with self._turns:
            await asyncio.to_thread(self._keep, name, content)

    async def create(self, name: str, data: bytes) -> bool:
        return await asyncio.to_thread(self._create, name, data)

    def _keep(self, name: str, content: Content) -> None:
        with contextlib.suppress(OSError):
            if os.path.getsize(self._root + name) == content.size:
                return
        with self._written(name, map(content.read_block, range(content.blocks))) as temporary:
            os.replace(temporary, self._root + name)

    def _create(self, name: str, data: bytes) -> bool:
        with self._written(name, [data]) as temporary:
            self._flush_folders()  # what a record names must outlast a power cut before it does
            try:
                os.link(temporary, self._root + name)  # unlike a rename, it never replaces
            except FileExistsError:
                return False
            except OSError as error:
                if error.errno in (errno.EPERM, errno.EOPNOTSUPP, errno.ENOSYS):
                    raise DiskError(
                        f"{self._root} has no hard links, without which two publishers could "
                        "take the same number. Keep the registry elsewhere."
                    ) from None
                raise
            _flush(os.path.dirname(self._root + name))
        return True

    @contextlib.contextmanager
    def _written(self, name: str, blocks: Iterable[bytes]) -> Iterator[str]:
        """A temporary file with these bytes on the disk, and a folder ready for `name`."""
        temporary = f"{self._root}{_INCOMING}{os.urandom(12).hex()}"
        try:
            for path in (temporary, self._root + name):
                os.makedirs(os.path.dirname(path), exist_ok=True)
            while name:
                name = os.path.dirname(name)
                self._unflushed.add(self._root + name)
            # Read-only, since a stored file is never edited.
            with open(os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o444), "wb") as out:
                for block in blocks:
                    if self._closed:
                        raise asyncio.CancelledError
                    self.sent += out.write(block)
                out.flush()
                os.fsync(out.fileno())
            yield temporary
        except OSError as error:
            raise DiskError(
                f"Cannot write to the registry {self._root}: {error.strerror}. "
                "Fix that, and run the same command again."
            ) from None
        finally:
            with contextlib.suppress(OSError):
                os.unlink(temporary)

    def _flush_folders(self) -> None:
        while self._unflushed:
            _flush(self._unflushed.pop())

    async def close(self) -> None:
        self._closed = True


def _flush(folder: str) -> None:
    fd = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)

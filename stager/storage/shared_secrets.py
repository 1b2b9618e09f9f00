"""Tokens and secrets that one process fetches for itself and for the processes that it starts."""

import asyncio
import base64
import contextlib
import fcntl
import os
import pickle
import weakref
import zlib
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from stager.linux import memory_file

T = TypeVar("T")
_POLL_SECONDS = 0.02
_LONGEST_WAIT = 30.0  # a process that is stopped while it fetches must not stop the others


class Secrets:
    """Values by key, for this process alone."""

    def __init__(self) -> None:
        self._values: dict[str, Any] = {}

    async def update(self, key: str, refresh: Callable[[T | None], Awaitable[T]]) -> T:
        """`refresh` is given the latest value, and returns it if it will still do."""
        value = self._values[key] = await refresh(self._values.get(key))
        return value


class SharedSecrets(Secrets):
    """Kept in memory, in a file with no name. A lock lets one process fetch for all.

    A forked process inherits the file, and a spawned one is passed its descriptor. Any other
    pickle may be saved or sent away, and so carries no secret.
    """

    def __init__(self, fd: int | None = None) -> None:
        super().__init__()
        self._fd = memory_file("stager-secrets") if fd is None else fd
        fcntl.fcntl(self._fd, fcntl.F_SETFL, os.O_APPEND)
        weakref.finalize(self, os.close, self._fd)

    def __reduce__(self) -> tuple[Any, ...]:
        from multiprocessing import context, reduction

        if context.get_spawning_popen() is None:
            return SharedSecrets, ()
        return _from_descriptor, (reduction.DupFd(self._fd),)

    async def update(self, key: str, refresh: Callable[[T | None], Awaitable[T]]) -> T:
        byte = zlib.crc32(key.encode(errors="replace"))  # each key has a lock of its own
        try:
            await self._lock(byte)
            self._read()
            old = self._values.get(key)
            value = await super().update(key, refresh)
            if value is not old:
                with contextlib.suppress(OSError):  # then each process fetches its own
                    os.write(self._fd, b"\n" + base64.b64encode(pickle.dumps((key, value))))
            return value
        finally:
            fcntl.lockf(self._fd, fcntl.LOCK_UN, 1, byte)

    async def _lock(self, byte: int) -> None:
        """Unlike flock, this kind of lock tells apart the processes that share a descriptor."""
        for _ in range(int(_LONGEST_WAIT / _POLL_SECONDS)):
            with contextlib.suppress(BlockingIOError, PermissionError):
                fcntl.lockf(self._fd, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, byte)
                return
            await asyncio.sleep(_POLL_SECONDS)

    def _read(self) -> None:
        for line in os.pread(self._fd, os.fstat(self._fd).st_size, 0).split():
            with contextlib.suppress(ValueError, EOFError, pickle.UnpicklingError):  # half written
                key, value = pickle.loads(base64.b64decode(line))
                self._values[key] = value


def _from_descriptor(passed: Any) -> SharedSecrets:
    return SharedSecrets(passed.detach())

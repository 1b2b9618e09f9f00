"""What all processes must agree on: how much of the cache is in use."""

import contextlib
import errno
import fcntl
import os
import struct
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass

from stager.files import try_lock

_RECORD = struct.Struct("<qd")
_PATIENCE_SECONDS = 2.0  # a process that holds the lock for longer has been stopped
_POLL_SECONDS = 0.001


@dataclass(slots=True)
class Balance:
    used: int  # bytes. A kill leaves it too high, until the files are counted again.
    recount_at: float


class Ledger:
    """Its lock is held only to change the numbers, never while files are written or removed."""

    def __init__(self, fd: int) -> None:
        self._fd = fd
        self._threads = threading.Lock()

    def close(self) -> None:
        with self._threads:
            fd, self._fd = self._fd, -1  # a late write must not find another file there
            os.close(fd)

    def read(self) -> Balance:
        record = os.pread(self._fd, _RECORD.size, 0)
        return Balance(*_RECORD.unpack(record.ljust(_RECORD.size, b"\0")))

    @contextlib.contextmanager
    def editing(self, *, wait: bool = True) -> Iterator[Balance]:
        """Raises `BlockingIOError` if it is held: at once or, with `wait`, after a while."""
        deadline = time.monotonic() + (_PATIENCE_SECONDS if wait else 0)
        while True:
            with self._threads:
                if self._fd < 0:  # work in the background may outlast the cache
                    raise OSError(errno.EBADF, "It is closed")
                if try_lock(self._fd):
                    try:
                        yield (balance := self.read())
                        record = _RECORD.pack(max(0, balance.used), balance.recount_at)
                        os.pwrite(self._fd, record, 0)
                    finally:
                        fcntl.flock(self._fd, fcntl.LOCK_UN)
                    return
            if time.monotonic() >= deadline:
                raise BlockingIOError(0, "Another process holds its ledger")
            time.sleep(_POLL_SECONDS)

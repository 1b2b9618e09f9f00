"""Keeps credentials out of pickles, which end up in checkpoints and on other machines.

A pickle holds only where its maker keeps the secret: an open file with no name. Linux lets the same
user's processes on the same machine open it, for as long as the maker runs.
"""

import contextlib
import functools
import os
import pickle
import tempfile
from typing import Any, BinaryIO, NamedTuple, Self


class Private(NamedTuple):
    path: str
    identity: tuple[int, ...]  # another process may have the maker's id by now

    @classmethod
    def keep(cls, value: object) -> Self:
        path = f"{os.path.realpath('/proc/self')}/fd/{_file_of(pickle.dumps(value)).fileno()}"
        return cls(path, _identity(path))

    def get(self) -> Any:
        """None where the value is out of reach."""
        with contextlib.suppress(OSError):
            if _identity(self.path) == self.identity:
                with open(self.path, "rb") as file:
                    return pickle.load(file)
        return None


@functools.cache
def _file_of(content: bytes) -> BinaryIO:
    file = tempfile.TemporaryFile(dir="/dev/shm")  # noqa: SIM115
    file.write(content)
    file.flush()
    return file


def _identity(path: str) -> tuple[int, ...]:
    status = os.stat(path)
    return status.st_dev, status.st_ino, status.st_ctime_ns

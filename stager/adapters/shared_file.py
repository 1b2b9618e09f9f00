"""Bytes that worker processes map instead of copying."""

import multiprocessing.context
import multiprocessing.reduction
import os
import tempfile
import weakref
from collections.abc import Callable
from typing import Any, BinaryIO, Self

from stager.errors import DiskError

_PIECE = 1 << 30  # one read gives less than 2 GiB


class SharedFile:
    """A file with no name, so that no end of a process leaves it behind.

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
            raise DiskError(
                f"Cannot write an index to a temporary file: {error.strerror}. "
                "Set TMPDIR to a folder with room."
            ) from None
        return shared

    def __reduce__(self) -> tuple[Any, ...]:
        fd = self.file.fileno()
        if multiprocessing.context.get_spawning_popen() is not None:
            return _from_descriptor, (multiprocessing.reduction.DupFd(fd),)
        starts = range(0, os.fstat(fd).st_size, _PIECE)
        size = starts.stop
        return _from_pieces, ([os.pread(fd, min(_PIECE, size - at), at) for at in starts],)


def _from_descriptor(passed: Any) -> SharedFile:
    return SharedFile(open(passed.detach(), "rb"))


def _from_pieces(pieces: list[bytes]) -> SharedFile:
    return SharedFile.written_by(lambda file: file.writelines(pieces))

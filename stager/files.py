"""Local files: atomic writes, locks, and the files that commands are asked to write."""

import contextlib
import errno
import fcntl
import os
import re
from collections.abc import Callable, Iterator
from typing import BinaryIO

from stager.errors import DiskError, UsageError

Place = str | os.PathLike[str]

OUT_TEMPORARY = ".stager-out-"
SWITCH_PREFIX = ".stager-switch-"
_LOCK_POLL_SECONDS = 0.05


def cache_home() -> str:
    return os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")


def nearest_existing(path: str) -> str:
    """`path`, or the closest folder above it that exists, with links followed."""
    path = os.path.realpath(path)
    while not os.path.exists(path):
        path = os.path.dirname(path)
    return path


def steady_path(path: str) -> str:
    """The absolute path. A link of `download --switch` is resolved, since it may move later."""
    real = os.path.realpath(path)
    return real if f"/{SWITCH_PREFIX}" in real else os.path.abspath(path)


def present_path(path: str) -> str:
    """For a `steady_path` that was recorded. If its content has gone, it leads through the link."""
    if os.path.exists(path):
        return path
    return re.sub(f"/{re.escape(SWITCH_PREFIX)}([^/]+)/[0-9]+/", r"/\1/", path)


def try_lock(fd: int, kind: int = fcntl.LOCK_EX) -> bool:
    try:
        fcntl.flock(fd, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
            raise
        raise DiskError(
            f"Cannot lock {os.readlink(f'/proc/self/fd/{fd}')}: its filesystem gives no file "
            "locks. Choose a local disk, or mount it with locks, such as Lustre's -o flock."
        ) from None
    return True


async def wait_for_lock(fd: int, kind: int = fcntl.LOCK_EX) -> None:
    """It polls, since a thread that is blocked on a lock could not be cancelled."""
    import asyncio  # `--help` does without it

    while not try_lock(fd, kind):
        await asyncio.sleep(_LOCK_POLL_SECONDS)


class AbandonWrite(Exception):
    """Raise it inside `atomic_write` to leave the old file as it is."""


@contextlib.contextmanager
def atomic_write(
    path: str,
    *,
    temporary: str | None = None,
    dir_fd: int | None = None,
    mode: int = 0o666,
    flush: bool = True,
    replace: bool = True,
) -> Iterator[BinaryIO]:
    """A file that gets the name `path` only once it is whole.

    With `flush` it is on the disk by then. Without `replace`, a name that is taken raises
    `FileExistsError`.
    """
    temporary = temporary or f"{path}.{os.urandom(6).hex()}.tmp"
    flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
    try:
        with open(os.open(temporary, flags, mode, dir_fd=dir_fd), "wb") as file:
            yield file
            file.flush()
            if flush:
                os.fsync(file.fileno())
        give_name = os.rename if replace else os.link
        give_name(temporary, path, src_dir_fd=dir_fd, dst_dir_fd=dir_fd)
    except AbandonWrite:
        pass
    finally:
        with contextlib.suppress(OSError):
            os.unlink(temporary, dir_fd=dir_fd)


def is_within(path: str, folder: str) -> bool:
    """Whether `path` is `folder` or lies below it, once links are followed."""
    folder = os.path.realpath(folder)
    return os.path.commonpath([os.path.realpath(path), folder]) == folder


def local_path(place: object, complaint: str) -> str:
    """Refuses a URL, also one without its scheme, whose SAS would become a folder's name."""
    text = os.fspath(place) if isinstance(place, str | os.PathLike) else ""
    if not text or re.search(r"://|[?&]sig=|\0", text):
        raise UsageError(complaint)
    return os.path.expanduser(text)


@contextlib.contextmanager
def writing_to(place: str) -> Iterator[None]:
    """Tell a failure of the disk as a `DiskError`."""
    try:
        yield
    except OSError as error:
        denied = isinstance(error, PermissionError) and (error.filename2 or error.filename)
        if isinstance(denied, str) and (inner := os.path.dirname(denied)).startswith(place):
            place = inner  # as one that a colleague has made in a shared folder
        raise DiskError(
            f"Cannot write to {place}: {error.strerror or error}. "
            "Check the folder's permissions and free space, and run the same command again."
        ) from None


def temporary_beside(path: str) -> str:
    """Where a file for the user is written until it is whole."""
    return os.path.join(os.path.dirname(path), OUT_TEMPORARY + os.urandom(6).hex())


class OutFile:
    """A command's output file: written whole or not at all, and never over another kind."""

    def __init__(self, place: Place, kind: str, is_same_kind: Callable[[bytes], bool]) -> None:
        complaint = f"The {kind} is written to a local file. Give its path."
        if (text := local_path(place, complaint)) == "-":
            raise UsageError(complaint)
        self.path = os.path.realpath(text)
        if text.endswith("/") or (os.path.exists(self.path) and not os.path.isfile(self.path)):
            raise UsageError(f"{text} is not a file. Give a name for the {kind}.")
        if not os.path.isdir(folder := os.path.dirname(self.path)):
            raise UsageError(f"There is no folder {folder}. Make it, or choose another place.")
        with (
            writing_to(self.path),
            contextlib.suppress(FileNotFoundError),
            open(self.path, "rb") as old,
        ):
            if (start := old.read(4096)) and not is_same_kind(start):
                raise UsageError(
                    f"{text} exists and is not a {kind}. Remove it, or use a new name."
                )

    @contextlib.contextmanager
    def writing(self) -> Iterator[BinaryIO]:
        temporary = temporary_beside(self.path)
        with writing_to(self.path), atomic_write(self.path, temporary=temporary) as file:
            yield file

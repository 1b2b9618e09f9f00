"""The destination folder. Everything that stager does in it goes through `Folder`."""

import contextlib
import errno
import fcntl
import json
import os
import shutil
import stat
import threading
from collections.abc import Iterable, Iterator
from itertools import count
from typing import Any

from stager.errors import DiskError, UsageError
from stager.files import SWITCH_PREFIX, atomic_write, try_lock, wait_for_lock
from stager.formats import refuse_newer
from stager.linux import call_libc
from stager.selection.entry import RESERVED_PREFIX, parents
from stager.storage.base import Cause, RequestError
from stager.units import MIB

READY = ".stager-ready"
STATUS = ".stager-status"
LOCK = ".stager-lock"
JOURNAL = ".stager-journal"
TEMPORARY = ".stager-tmp-"
PARTIAL = ".stager-part-"
PENDING = ".stager-pending"

Stamp = tuple[str, int, int]  # a file's path, size and modification time

_MAX_KNOWN_FOLDERS = 100_000
_SAFELY = os.O_NOFOLLOW | os.O_NONBLOCK  # a pipe under one of our names must not hang the run
_temporary_numbers = count()


class Folder:
    """Names are relative to one open directory, and no symlink under it is followed."""

    def __init__(self, path: str, *, create: bool = True, fd: int | None = None) -> None:
        """`fd` is the folder as another process opened it, wherever `path` leads by now."""
        self.path = os.path.abspath(path)
        try:
            if create and fd is None:
                os.makedirs(self.path, exist_ok=True)
            self.fd = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY) if fd is None else fd
        except (FileExistsError, NotADirectoryError):
            raise UsageError(f"{self.path} is not a folder. Choose another place.") from None
        except OSError as error:
            if error.errno == errno.ENOENT and not create:
                raise UsageError(f"There is no folder {self.path}.") from None
            raise self.disk_error(error) from None
        self.lock_fd: int | None = None
        self.is_waiting = False  # for another run's lock
        self.temporary_prefix = f"{TEMPORARY}{os.urandom(4).hex()}-"  # a worker adds its pid
        self._real_folders = {""}  # those that are known not to be symlinks
        self._may_be_ready = True
        self._flushing = threading.Lock()
        self._flush_errno = 0

    def close(self) -> None:
        # An abandoned thread must fail, not write to whatever is opened next under this number.
        fd, self.fd = self.fd, -1
        os.close(fd)
        if self.lock_fd is not None:
            with contextlib.suppress(OSError):  # or a child forked meanwhile would keep the lock
                fcntl.flock(self.lock_fd, fcntl.LOCK_UN)
            os.close(self.lock_fd)

    # Errors

    def disk_error(self, error: OSError) -> DiskError:
        advice = "Check the folder's permissions and its disk, or choose another."
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            advice = "Free some space and run the same command again; it resumes."
        elif error.errno in (errno.EMFILE, errno.ENFILE):
            advice = "Raise `ulimit -n`."
        elif error.errno in (errno.EROFS, errno.ENOTCONN):
            advice = "If it is a mount of stager's, run `stager unmount`. Else choose another."
        elif isinstance(error, PermissionError) and (name := _name_within(error)):
            advice = f"Check who owns {name!r} there, as after a run with sudo, and its mode."
        return DiskError(f"Cannot write to {self.path}: {error.strerror}. {advice}")

    def failure(self, error: OSError) -> Exception:
        """What an error in writing one file means: for that file, or for the whole run."""
        if error.errno in (errno.ENOTDIR, errno.EISDIR, errno.ENOTEMPTY, errno.EEXIST):
            detail = (
                "A file, folder or symlink of the same name is in the way. Move it, or add "
                "--prune if an earlier download left it."
            )
            return RequestError(Cause.COLLISION, detail)
        if error.errno in (errno.ENAMETOOLONG, errno.EILSEQ):
            return RequestError(Cause.BAD_NAME, "The destination's filesystem refuses this name.")
        if error.errno in (errno.EMFILE, errno.ENFILE):
            return RequestError(Cause.NETWORK, "Too many files are open. Raise `ulimit -n`.")
        return self.disk_error(error)

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """For stager's own files, any trouble with which ends the run."""
        try:
            yield
        except OSError as error:
            raise self.disk_error(error) from None

    # Locks

    async def lock(self) -> None:
        """Take the folder for this run. The kernel lets go when the run's processes die."""
        is_anothers = self.may_write(".") and self.status(LOCK) and not self.may_write(LOCK)
        with self.writing():
            await self._lock(os.O_RDONLY if is_anothers else os.O_RDWR | os.O_CREAT, fcntl.LOCK_EX)

    async def lock_for_reading(self) -> None:
        """Wait for a run that has the folder, and keep the next one out. It writes nothing."""
        with contextlib.suppress(OSError):  # some filesystems lock only for writers
            await self._lock(os.O_RDONLY, fcntl.LOCK_SH)

    async def _lock(self, flags: int, kind: int) -> None:
        self.lock_fd = self.open(LOCK, flags)
        self.is_waiting = not try_lock(self.lock_fd, kind)
        await wait_for_lock(self.lock_fd, kind)
        self.is_waiting = False

    # Looking

    def open(self, name: str, flags: int) -> int:
        return os.open(name, flags | _SAFELY, 0o666, dir_fd=self.fd)

    def lstat(self, path: str) -> os.stat_result | None:
        try:
            if (parent := path.rpartition("/")[0]) not in self._real_folders:
                self._check_folder(parent, create=False)
            return os.lstat(path, dir_fd=self.fd)
        except (OSError, ValueError):  # a damaged record's name may hold a NUL
            return None

    def status(self, path: str) -> os.stat_result | None:
        """That of the regular file at `path`, if there is one."""
        status = self.lstat(path)
        return status if status and stat.S_ISREG(status.st_mode) else None

    def may_write(self, name: str) -> bool:
        return os.access(name, os.W_OK, dir_fd=self.fd, effective_ids=True)

    def own_files(self) -> list[str]:
        with os.scandir(self.fd) as found:
            return [item.name for item in found if item.name.startswith(RESERVED_PREFIX)]

    def has_data(self) -> bool:
        """Whether it holds anything but stager's own files."""
        with self.writing(), os.scandir(self.fd) as found:
            return any(not item.name.startswith(RESERVED_PREFIX) for item in found)

    def walk(self, prefix: str = "") -> Iterator[list[str]]:
        """The paths of all but folders, one folder at a time. A `prefix` ends with a slash."""
        found = list(os.scandir(f"{self.path}/{prefix}"))
        yield [prefix + item.name for item in found if not item.is_dir(follow_symlinks=False)]
        for item in found:
            if item.is_dir(follow_symlinks=False):
                yield from self.walk(f"{prefix}{item.name}/")

    def chunks(self, path: str) -> Iterator[bytes]:
        with open(self.open(path, os.O_RDONLY), "rb", buffering=0) as file:
            while chunk := file.read(MIB):
                yield chunk

    def read(self, name: str) -> bytes | None:
        """One of stager's own small files, or None if it is not there."""
        with contextlib.suppress(FileNotFoundError):
            return b"".join(self.chunks(name))
        return None

    def read_json(self, name: str, version: int) -> dict[str, Any] | None:
        """None also if the file is damaged. One that is newer than `version` is refused."""
        try:
            found: dict[str, Any] = json.loads(self.read(name) or b"")
            refuse_newer(f"{self.path}/{name}", found["version"], version)
        except (OSError, ValueError, LookupError, TypeError, RecursionError):
            return None
        return found

    # Temporary files

    def temporary_name(self) -> str:
        return f"{self.temporary_prefix}{next(_temporary_numbers)}"

    def temporary_beside(self, path: str) -> str:
        """A name in the folder of `path`, so that writers do not all wait for one folder's lock."""
        parent, slash, _ = path.rpartition("/")
        if parent not in self._real_folders:
            self._check_folder(parent, create=True)
        return f"{parent}{slash}{self.temporary_prefix}{next(_temporary_numbers)}"

    def expect_temporaries(self) -> None:
        """Leave a file named by their prefix. If this run is killed, the next looks for them."""
        os.close(self.open(self.temporary_prefix, os.O_WRONLY | os.O_CREAT))

    def remove_temporaries(self) -> None:
        names = [name for name in self.own_files() if name.startswith(TEMPORARY)]
        if prefixes := tuple(name for name in names if name.endswith("-")):
            for path, _, files, fd in os.fwalk(dir_fd=self.fd):
                for name in files:
                    if path != "." and name.startswith(prefixes):
                        os.unlink(name, dir_fd=fd)
        for name in names:
            self.remove(name)

    def remove_partials(self) -> None:
        for name in self.own_files():
            if name.startswith(PARTIAL):
                self.remove(name)

    # Changing

    def keep_ready(self) -> None:
        """Leave the ready marker alone, since this run's files are not those that it describes."""
        self._may_be_ready = False

    def withdraw_ready(self) -> None:
        """It needs no space, so it works on a full disk."""
        if self._may_be_ready:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(READY, dir_fd=self.fd)
                os.fsync(self.fd)  # or a power cut could bring it back over changed files
            self._may_be_ready = False

    def replace(self, name: str, content: bytes | Iterable[bytes], *, flush: bool = True) -> None:
        """Write one of stager's own files, whole or not at all."""
        temporary = self.temporary_name()
        with atomic_write(name, temporary=temporary, dir_fd=self.fd, flush=flush) as file:
            file.writelines([content] if isinstance(content, bytes) else content)

    def rename(self, old: str, new: str) -> None:
        os.rename(old, new, src_dir_fd=self.fd, dst_dir_fd=self.fd)

    def remove(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(name, dir_fd=self.fd)

    def remove_tree(self, name: str) -> None:
        shutil.rmtree(name, dir_fd=self.fd)
        self._real_folders = {""}

    def remove_with_empty_parents(self, path: str) -> None:
        self.withdraw_ready()
        self.remove(path)
        with contextlib.suppress(OSError):
            for parent in parents(path):
                os.rmdir(parent, dir_fd=self.fd)
                self._real_folders.discard(parent)

    def place(self, temporary: str, path: str) -> None:
        """Give a whole file its final name. A file there that changed in this run is set aside."""
        if os.access(path, os.F_OK, dir_fd=self.fd, follow_symlinks=False):
            # The file that `expect_temporaries` left has the run's start, by the disk's own clock.
            start = self.status("-".join(self.temporary_prefix.split("-")[:3]) + "-")
            if start and (found := self.lstat(path)) and found.st_ctime_ns >= start.st_ctime_ns:
                self.set_aside(path)
        self._move(temporary, path)

    def set_aside(self, path: str) -> None:
        """Give a file that is about to be replaced a second name under PENDING."""
        found = self.lstat(path)
        if found is None or stat.S_ISDIR(found.st_mode) or not found.st_size:
            return
        name = self.temporary_name()
        try:
            os.link(path, name, src_dir_fd=self.fd, dst_dir_fd=self.fd, follow_symlinks=False)
        except OSError:  # not every filesystem has hard links, so the file itself moves
            self._move(path, f"{PENDING}/{path}")
        else:
            self._move(name, f"{PENDING}/{path}")
            self.remove(name)  # renaming leaves it if the file had that second name already

    def link(self, other: "Folder", name: str, path: str) -> None:
        """Make `path` a hard link to a file of another folder."""
        if (parent := path.rpartition("/")[0]) not in self._real_folders:
            self._check_folder(parent, create=True)
        with contextlib.suppress(FileExistsError, FileNotFoundError):  # it may be removed meanwhile
            try:
                os.link(name, path, src_dir_fd=other.fd, dst_dir_fd=self.fd, follow_symlinks=False)
            except PermissionError:  # Linux lets nobody link to another user's file
                shutil.copy2(f"{other.path}/{name}", f"{self.path}/{path}", follow_symlinks=False)

    def make_folder(self, path: str) -> None:
        self._check_folder(path, create=True)

    def _move(self, old: str, new: str) -> None:
        if self._may_be_ready:
            self.withdraw_ready()
        parent = new.rpartition("/")[0]
        try:
            if parent not in self._real_folders:
                self._check_folder(parent, create=True)
            os.rename(old, new, src_dir_fd=self.fd, dst_dir_fd=self.fd)
        except FileNotFoundError:  # a folder was removed since we saw it
            self._real_folders = {""}
            self._check_folder(parent, create=True)
            self.rename(old, new)

    def _check_folder(self, path: str, *, create: bool) -> None:
        """Raise unless `path` and all above it are real folders, and not symlinks."""
        if len(self._real_folders) > _MAX_KNOWN_FOLDERS:
            self._real_folders = {""}
        folder = ""
        for part in path.split("/"):
            folder = f"{folder}/{part}" if folder else part
            if folder in self._real_folders:
                continue
            if create:
                with contextlib.suppress(FileExistsError):
                    os.mkdir(folder, dir_fd=self.fd)
            if part == ".." or not stat.S_ISDIR(os.lstat(folder, dir_fd=self.fd).st_mode):
                raise NotADirectoryError(errno.ENOTDIR, os.strerror(errno.ENOTDIR))
            self._real_folders.add(folder)

    # Flushing

    def flush(self, only: list[Stamp] | None = None) -> None:
        """Put these files on the disk, or by default all that was written to its filesystem."""
        with self._flushing:
            try:
                if not (self._flush_errno or (only is not None and self._flush_each(only))):
                    call_libc("syncfs", self.fd)
            except OSError as error:
                self._flush_errno = error.errno or errno.EIO
        if self._flush_errno:
            # The kernel reports lost writes only once, and not which. So all records go.
            with contextlib.suppress(OSError):
                self.remove(JOURNAL)
                self.remove_partials()
            raise OSError(self._flush_errno, os.strerror(self._flush_errno))

    def _flush_each(self, files: list[Stamp]) -> bool:
        """False if one of them does not have its final name yet, or has been replaced."""
        stamps = {stamp[0]: stamp[1:] for stamp in files}
        for path in stamps:  # so that the disk writes them all at once
            with contextlib.suppress(OSError, ValueError):
                start_writeback(fd := self.open(path, os.O_RDONLY), 0, 0)
                os.close(fd)
        for path in [*stamps, *{parent for file in stamps for parent in parents(file)}, "."]:
            try:
                fd = self.open(path, os.O_RDONLY)
            except (OSError, ValueError):
                return False
            try:
                os.fsync(fd)
                status = os.fstat(fd)
            finally:
                os.close(fd)
            if path in stamps and stamps[path] != (status.st_size, status.st_mtime_ns):
                return False
        return True


def _name_within(error: OSError) -> str:
    """What an error is about, if that lies in the folder. A temporary file stands for its own."""
    names = (name for name in (error.filename, error.filename2) if isinstance(name, str))
    within = (name.partition(TEMPORARY)[0] for name in names if not os.path.isabs(name))
    return next(filter(None, within), "")


def start_writeback(fd: int, start: int, length: int) -> None:
    """Let the disk work while more arrives. A failure is left for the flush to report."""
    with contextlib.suppress(OSError):
        call_libc("sync_file_range", fd, start, length, 2)  # SYNC_FILE_RANGE_WRITE


def link_of(dest: str) -> str:
    """Where the symlink of `--switch` is, also if `dest` is the content that it has led to.

    It is the last link on the way there: the user may have renamed it, or made links to it.
    """
    real = os.path.realpath(dest)
    above, home = os.path.split(os.path.dirname(real))
    if not home.startswith(SWITCH_PREFIX):
        return real
    path, link = os.path.abspath(dest), os.path.join(above, home.removeprefix(SWITCH_PREFIX))
    while os.path.islink(path):
        link = os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path))
        path = os.path.normpath(os.path.join(os.path.dirname(link), os.readlink(link)))
    return link


def home_of(dest: str) -> str:
    """The folder beside that symlink, which holds the contents, the lock and the runs' status."""
    above, name = os.path.split(link_of(dest))
    return os.path.join(above, SWITCH_PREFIX + name)


def is_switched(dest: str) -> bool:
    return os.path.islink(link_of(dest))

"""Whether a local file is open for writing, and whether its stamp will show the next write."""

import contextlib
import fcntl
import functools
import glob
import os
import re
import signal
import stat
import time
from typing import NamedTuple

from stager.storage.stamps import Stamp

# A write through a mapping sets no time on these.
_IN_MEMORY = ("tmpfs", "ramfs", "hugetlbfs")
# These refuse a lease whenever their server has granted none, with or without a writer.
_LEASED_BY_SERVER = ("nfs", "nfs4", "cifs", "smb3")
# A lease on these says nothing about other machines.
_CLUSTERED = ("lustre", "gpfs", "beegfs")
_LOG = re.compile(
    r"\.(log|out|err|wandb)$|\.tfevents\."
    r"|(^|[/_.-])(log|stdout|stderr|metrics|progress)(\.(txt|csv|jsonl))?$"
)


class FileState(NamedTuple):
    stamp: Stamp
    has_writer: bool | None  # None if the kernel cannot tell
    is_tracked: bool  # any later write will change the stamp

    @classmethod
    def of(cls, fd: int) -> "FileState":
        """`fd` is open for reading only. It blocks."""
        stamp = Stamp.of(os.fstat(fd))
        filesystem = _filesystem(stamp.device)
        writer = _has_writer(fd, filesystem)
        if writer is None:
            # Only the first write to a mapped page sets the time. After a flush, the next does.
            with contextlib.suppress(OSError):
                os.fdatasync(fd)
        is_tracked = not (writer or filesystem in _IN_MEMORY or stamp.seconds_to_settle())
        return cls(stamp, writer, is_tracked)


def _has_writer(fd: int, filesystem: str) -> bool | None:
    """Linux refuses a read lease on a file that any process has open or mapped for writing."""
    if filesystem in _LEASED_BY_SERVER:
        return None
    try:
        # A writer that arrives during the lease would raise SIGIO, which kills. SIGURG is ignored.
        fcntl.fcntl(fd, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    except BlockingIOError:
        return True
    except OSError:  # the file is another user's, or the filesystem has no leases
        return None
    return None if filesystem in _CLUSTERED else False


def is_log(name: str) -> bool:
    """A log is of use as far as it goes. Only its name tells it from half of a table."""
    return bool(_LOG.search(name))


def is_seen_open(path: str) -> bool:
    """Whether a process that this user may look into has it open for writing. It needs no lease."""
    return os.path.realpath(path) in _open_for_writing(int(time.monotonic()))


@functools.lru_cache(maxsize=1)
def _open_for_writing(second: int) -> set[str]:
    """One look serves all the files that are asked about within that second."""
    paths = set()
    for link in glob.iglob("/proc/[0-9]*/fd/*"):
        with contextlib.suppress(OSError):
            if os.lstat(link).st_mode & stat.S_IWUSR:
                paths.add(os.readlink(link))
    return paths


@functools.cache
def _filesystem(device: int) -> str:
    number = f"{os.major(device)}:{os.minor(device)}"
    with contextlib.suppress(OSError), open("/proc/self/mountinfo", errors="replace") as mounts:
        for line in mounts:
            if line.split()[2] == number:
                return line.partition(" - ")[2].split()[0]
    return ""

"""What Linux tells about this machine and process, and the system calls that Python lacks."""

import contextlib
import functools
import os
import re
import resource
import time
from collections.abc import Iterator
from typing import Any, NamedTuple


@functools.cache
def boot_id() -> str:
    """Changes at each boot, when unflushed writes may have been lost. Empty if unknown."""
    try:
        with open("/proc/sys/kernel/random/boot_id") as file:
            return file.read().strip()
    except OSError:
        return ""


def current_umask() -> int:
    """`os.umask` would change it for a moment, under other threads."""
    with open("/proc/self/status") as status:
        return next((int(line.split()[1], 8) for line in status if line.startswith("Umask")), 0)


@contextlib.contextmanager
def with_umask(octal: str | None) -> Iterator[None]:
    """None keeps the present one."""
    before = os.umask(current_umask() if octal is None else int(octal, 8))
    try:
        yield
    finally:
        os.umask(before)


def allow_most_open_files() -> None:
    with contextlib.suppress(ValueError, OSError):
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def usable_cores() -> int:
    """The cores that this process may run on, less what its container's quota withholds."""
    cores = len(os.sched_getaffinity(0))
    with contextlib.suppress(OSError, ValueError), open("/sys/fs/cgroup/cpu.max") as file:
        quota, period = map(int, file.read().split())
        return max(1, min(cores, quota // period))
    return cores


def times_slept() -> int:
    """How often this thread has given up its core to wait for something."""
    return resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw


def busy_seconds(task: int | str = "thread-self") -> float:
    """How long a process's main thread, or this thread, has run or waited for a core."""
    try:
        with open(f"/proc/{task}/schedstat", "rb", buffering=0) as file:
            return sum(map(int, file.read().split()[:2])) / 1e9 or time.thread_time()
    except (OSError, ValueError):
        return time.thread_time()


def _process_fact(pid: int | str, field: int) -> int:
    """`field` counts as in proc(5)."""
    with open(f"/proc/{pid}/stat", "rb") as file:
        return int(file.read().rpartition(b")")[2].split()[field - 3])


def parent_of(pid: int) -> int:
    return _process_fact(pid, 4)


def process_age(pid: int | str) -> float:
    """In seconds, rounded down to a tick of the clock."""
    ticks = _process_fact(pid, 22) + 1
    return max(0, time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK"))


class Mount(NamedTuple):
    """One line of the table of mounts."""

    number: str  # the device's, as "major:minor"
    root: str
    mountpoint: str
    filesystem: str
    device: str


def mounts(process: str = "self") -> list[Mount]:
    with open(f"/proc/{process}/mountinfo", "rb") as file:
        lines = [line.rstrip(b"\n").split(b" ") for line in file]
    return [Mount(*map(_unescape, (*line[2:5], *line[-3:-1]))) for line in lines]


def _unescape(field: bytes) -> str:
    return os.fsdecode(re.sub(rb"\\([0-7]{3})", lambda code: bytes([int(code[1], 8)]), field))


def memory_file(name: str) -> int:
    """A file with no path, which other processes can inherit. `name` shows only in /proc."""
    if hasattr(os, "memfd_create"):
        return os.memfd_create(name)
    import tempfile  # some builds of Python lack the call

    with tempfile.TemporaryFile(dir="/dev/shm") as file:
        return os.dup(file.fileno())


def call_libc(function: str, *args: Any) -> None:
    """For functions that return 0 or set errno. Numbers go as 64 bits, so offsets stay whole."""
    import ctypes

    wide = (ctypes.c_int64(arg) if isinstance(arg, int) else arg for arg in args)
    if getattr(_libc(), function)(*wide):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


@functools.cache
def _libc() -> Any:
    import ctypes

    return ctypes.CDLL(None, use_errno=True)

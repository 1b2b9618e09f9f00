"""Putting a run's files on the disk without waiting for what other programs have written."""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor

from stager.destination.folder import Folder, start_writeback
from stager.units import KIB, MIB

_FLUSH_COST = 64 * KIB  # flushing one file on its own takes about as long as writing this much
_WRITTEN_BACK = 8 * MIB  # a larger file goes to the disk while it arrives
_MOST_FILES = 200_000
_THREADS = 16


def unwritten_bytes() -> int:
    """What all programs on this machine have written, and is not yet on a disk."""
    try:
        with open("/proc/meminfo") as file:
            rows = [line.split() for line in file if line.startswith(("Dirty:", "Writeback:"))]
    except OSError:
        return 0
    return sum(int(row[1]) for row in rows) * KIB


def flush_one_by_one(folder: Folder, landed: Iterable[tuple[str, int, int]]) -> bool:
    """Flush these files, given as path, size and time, if that is quicker than flushing all.

    False means that the whole filesystem is to be flushed instead.
    """
    others = unwritten_bytes()
    files: dict[str, tuple[int, int]] = {}
    try:
        for path, size, mtime_ns in landed:
            files[path] = size, mtime_ns
            others -= _FLUSH_COST + (size if size <= _WRITTEN_BACK else 0)
            if others <= 0 or len(files) > _MOST_FILES:
                return False
    except OSError:  # in reading the list, which must not pass for a lost write
        return False

    def visit(action: Callable[[int], object], path: str) -> bool:
        try:
            fd = folder.open(path or ".", os.O_RDONLY)
        except OSError:  # it has not been given its name yet, or is gone again
            return False
        try:
            action(fd)
            status = os.fstat(fd)
        finally:
            os.close(fd)
        return path not in files or files[path] == (status.st_size, status.st_mtime_ns)

    parents = {""}
    for path in files:
        while (path := path.rpartition("/")[0]) not in parents:
            parents.add(path)
    if not all(visit(lambda fd: start_writeback(fd, 0, 0), path) for path in files):
        return False
    with ThreadPoolExecutor(_THREADS, "stager-flush") as threads:
        paths = [*files, *parents]
        shares = (paths[start::_THREADS] for start in range(min(_THREADS, len(paths))))
        return all(threads.map(lambda share: all(visit(os.fsync, path) for path in share), shares))

"""The folders that filled mounts show, and clearing those that nothing shows any more."""

import contextlib
import os
import shutil

from stager.files import try_lock

VIEW = "stager-copy"  # the name by which the table of mounts shows that a folder is ours
_LOCK = ".lock"


class View:
    """An empty folder beside the cache's files. It outlasts its process while it is mounted."""

    def __init__(self, cache_folder: str) -> None:
        self._holder = f"{cache_folder}/views/{os.urandom(8).hex()}"
        self._lock = os.open(self._holder + _LOCK, os.O_RDWR | os.O_CREAT, 0o600)
        try_lock(self._lock)
        self.path = f"{self._holder}/{VIEW}"
        os.makedirs(self.path)

    def grow(self, size: int) -> None:
        """The lock is a sparse file of the view's size, so that nobody has to walk the view."""
        os.ftruncate(self._lock, os.fstat(self._lock).st_size + size)

    def close(self) -> None:
        os.close(self._lock)


def bytes_in(cache_folder: str) -> int:
    with contextlib.suppress(FileNotFoundError), os.scandir(f"{cache_folder}/views") as found:
        return sum(each.stat().st_size for each in found if each.name.endswith(_LOCK))
    return 0


def clear_unused(cache_folder: str) -> int:
    """Remove the views that are neither held by a process nor mounted. Returns their bytes."""
    parent, freed = f"{cache_folder}/views", 0
    with contextlib.suppress(OSError):
        for name in os.listdir(parent):
            if not name.endswith(_LOCK):
                with open(f"{parent}/{name}{_LOCK}", "a") as lock:
                    if try_lock(lock.fileno()) and not _is_mounted(name):
                        shutil.rmtree(f"{parent}/{name}", ignore_errors=True)
                        os.unlink(lock.name)
                        freed += lock.tell()
    return freed


def _is_mounted(holder: str) -> bool:
    with open("/proc/self/mountinfo", "rb") as table:
        return os.fsencode(f"/{holder}/{VIEW} ") in table.read()

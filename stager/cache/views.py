"""The folders that filled mounts show, and when they can go."""

import contextlib
import os
import shutil
from collections.abc import Callable

from stager.files import try_lock
from stager.linux import mounts

VIEW = "stager-copy"  # the name by which the table of mounts shows that a folder is ours


class View:
    """The folder that a filled mount shows. It outlasts its process while it is mounted."""

    def __init__(self, cache_folder: str) -> None:
        holder = f"{cache_folder}/views/{os.urandom(8).hex()}"
        self._lock = os.open(f"{holder}.lock", os.O_RDWR | os.O_CREAT, 0o600)
        try_lock(self._lock)
        self.path = f"{holder}/{VIEW}"
        os.makedirs(self.path)

    def grow(self, size: int) -> None:
        """The lock is a sparse file of the view's size, so that nobody has to walk the view."""
        os.ftruncate(self._lock, os.fstat(self._lock).st_size + size)

    def close(self) -> None:
        os.close(self._lock)


def total_size(cache_folder: str) -> int:
    with contextlib.suppress(FileNotFoundError), os.scandir(f"{cache_folder}/views") as found:
        return sum(each.stat().st_size for each in found if each.name.endswith(".lock"))
    return 0


def clear(cache_folder: str, release: Callable[[int], None]) -> None:
    """Remove those that are neither held by a process nor in use, and `release` their sizes."""
    parent = f"{cache_folder}/views"
    with contextlib.suppress(OSError):
        for name in (name for name in os.listdir(parent) if not name.endswith(".lock")):
            with open(f"{parent}/{name}.lock", "a") as lock:
                if try_lock(lock.fileno()) and not _is_in_use(f"{parent}/{name}"):
                    shutil.rmtree(f"{parent}/{name}", ignore_errors=True)
                    os.unlink(lock.name)
                    release(lock.tell())


def _is_in_use(holder: str) -> bool:
    """Whether a container, or a program's working folder, has a view. It may be unmounted here."""
    top, view = f"/{os.path.basename(holder)}/{VIEW}/", f"{holder}/{VIEW}"
    if not os.path.isdir(view):
        return False
    status, namespaces = os.stat(view), set()
    for process in ("self", *filter(str.isdecimal, os.listdir("/proc"))):
        with contextlib.suppress(OSError):
            if (namespace := os.readlink(f"/proc/{process}/ns/mnt")) not in namespaces:
                if any(top in f"{mount.root}/" for mount in mounts(process)):
                    return True
                namespaces.add(namespace)
            folder = f"/proc/{process}/cwd"
            # Its path does not tell, once the mount is gone. Nor may a hung disk be touched.
            path = os.readlink(folder)
            depth, is_below = path.rstrip("/").count("/"), os.path.isdir(view + path)
            if is_below and os.path.samestat(os.stat(folder + "/.." * depth), status):
                return True
    return False

"""stager's entries in the kernel's table of mounts: finding, adding and removing them.

A mount is a FUSE filesystem and, once filled, a plain folder bound over it. Whatever here names
the mount point to the kernel may make it ask the mount's own processes, which must therefore call
from a thread.
"""

import errno
import os
import subprocess
import tempfile

from stager.cache.views import VIEW
from stager.errors import CredentialError, UsageError
from stager.linux import Mount, call_libc, mounts

SUBTYPE = "stager"
_RDONLY, _NOSUID, _NODEV, _NOEXEC, _REMOUNT, _NOATIME, _BIND = 1, 2, 4, 8, 32, 1024, 4096
_DETACH, _NOFOLLOW = 2, 8


class Layer(Mount):
    @property
    def is_fuse(self) -> bool:
        return self.filesystem == f"fuse.{SUBTYPE}"

    @property
    def is_copy(self) -> bool:
        return self.root.removesuffix("//deleted").endswith(f"/{VIEW}")

    @property
    def is_deleted(self) -> bool:
        """The folder that was bound has been removed, and shows no files."""
        return self.root.endswith("//deleted")


def table() -> list[Layer]:
    return list(map(Layer._make, mounts()))


def real_path(path: str | os.PathLike[str]) -> str:
    """As the table writes it. A mount whose process has died is no obstacle."""
    return os.path.realpath(os.path.expanduser(path))


def own_layers(mountpoint: str) -> list[Layer]:
    """What stager has mounted there and nothing else covers, the top one first."""
    found = []
    for layer in reversed([layer for layer in table() if layer.mountpoint == mountpoint]):
        if not (layer.is_fuse or layer.is_copy):
            break
        found.append(layer)
    return found


def device_name() -> str:
    """For this process's mount. It tells anyone who reads the table who its supervisor is."""
    return f"{SUBTYPE}-{os.getpid()}"


def process_of(layers: list[Layer]) -> int | None:
    numbers = (layer.device.removeprefix(f"{SUBTYPE}-") for layer in layers if layer.is_fuse)
    return next((int(number) for number in numbers if number.isdecimal()), None)


def mount_fuse(mountpoint: str, options: str) -> None:
    flags = _RDONLY | _NOSUID | _NODEV | _NOATIME
    place = device_name().encode(), os.fsencode(mountpoint)
    call_libc("mount", *place, b"fuse", flags, options.encode())


def bind_read_only(folder: str, mountpoint: str | None) -> None:
    """By way of a scratch folder, so that the mount point is never writable. None only tries."""
    flags = _REMOUNT | _BIND | _RDONLY | _NOSUID | _NODEV
    scratch = os.fsencode(tempfile.mkdtemp(prefix=".stager-bind-", dir=os.path.dirname(folder)))
    try:
        call_libc("mount", os.fsencode(folder), scratch, None, _BIND, None)
        try:
            try:
                call_libc("mount", None, scratch, None, flags, None)
            except PermissionError:  # in a user namespace, the cache's `noexec` is locked on
                call_libc("mount", None, scratch, None, flags | _NOEXEC, None)
            if mountpoint is not None:
                call_libc("mount", scratch, os.fsencode(mountpoint), None, _BIND, None)
        finally:
            call_libc("umount2", scratch, _DETACH)
    finally:
        os.rmdir(scratch)


def detach(mountpoint: str) -> None:
    """Take away stager's layers at once. Files that are open stay readable until closed."""
    while layers := own_layers(mountpoint):
        try:
            call_libc("umount2", os.fsencode(mountpoint), _DETACH | _NOFOLLOW)
        except OSError as error:
            reason = error.strerror
            if error.errno == errno.EPERM and layers[0].is_fuse:
                reason = _ask_fusermount(mountpoint)
            if own_layers(mountpoint) == layers:
                kind = CredentialError if error.errno == errno.EPERM else UsageError
                raise kind(
                    f"Cannot unmount {mountpoint}: {reason}. Run this as the user who mounted it."
                ) from None


def _ask_fusermount(mountpoint: str) -> str:
    try:
        argv = ["fusermount3", "-u", "-z", "--", mountpoint]
        return subprocess.run(argv, capture_output=True, errors="replace").stderr.strip()
    except OSError:
        return "fusermount3 is not installed"

"""Seeing that a folder can take a mount, and getting a connection to the kernel there.

Root calls `mount` itself, and other users go through `fusermount3`.
"""

import contextlib
import errno
import os
import socket
import subprocess
from pathlib import Path

from stager.cache.keys import BLOCK_SIZE
from stager.destination.mount_status import MountStatus
from stager.errors import CredentialError, DiskError, UsageError
from stager.progress import log
from stager.reading.fuse import mount_table, protocol
from stager.reading.fuse.status import read_status
from stager.selection.entry import RESERVED_PREFIX
from stager.units import KIB

_DEVICE = "/dev/fuse"
_PRIVILEGE = "--cap-add SYS_ADMIN, and on an Ubuntu host --security-opt apparmor:unconfined"
_INSTEAD = "`stager download` needs neither FUSE nor any privilege."


def require_fuse() -> None:
    """Say what is missing before any time is spent on storage."""
    if not os.path.exists(_DEVICE):
        raise UsageError(
            f"Cannot mount: there is no {_DEVICE}. Run `modprobe fuse`, or start the container "
            f"with --device {_DEVICE} {_PRIVILEGE}. {_INSTEAD}"
        )
    try:
        os.close(os.open(_DEVICE, os.O_RDWR))
    except OSError as error:
        raise CredentialError(
            f"Cannot mount: {_DEVICE} cannot be opened ({error.strerror}). Run as root, or allow "
            f"this user or container to read and write it. {_INSTEAD}"
        ) from None


def prepare_folder(mountpoint: str) -> MountStatus | None:
    """Return the live mount there, or see that the folder can take one. May wait for a mount.

    A dead mount stays, since its errors are safer for readers than an empty folder.
    """
    if any(layer.is_deleted for layer in mount_table.own_layers(mountpoint)):
        log.warning("Clearing the mount at %s, whose cache was deleted.", mountpoint)
        mount_table.detach(mountpoint)
    if mount_table.own_layers(mountpoint):
        if status := read_status(mountpoint):
            return status
        if not _is_dead(mountpoint):
            raise UsageError(
                f"{mountpoint} is in use by another mount. Run `stager unmount` on it."
            )
        return None
    require_empty(mountpoint, create=True)
    return None


def require_empty(mountpoint: str, *, create: bool) -> None:
    try:
        if create:
            os.makedirs(mountpoint, exist_ok=True)
        with os.scandir(mountpoint) as found:
            other = next((f.name for f in found if not f.name.startswith(RESERVED_PREFIX)), None)
    except (FileExistsError, NotADirectoryError):
        raise UsageError(f"{mountpoint} is not a folder. Choose another MOUNTPOINT.") from None
    except OSError as error:
        raise DiskError(
            f"Cannot use {mountpoint}: {error.strerror}. Choose another MOUNTPOINT."
        ) from None
    if other is not None:
        raise UsageError(
            f"{mountpoint} is not empty, and a mount would hide {other!r}. Choose an empty folder."
        )


def _is_dead(mountpoint: str) -> bool:
    try:
        os.statvfs(mountpoint)
    except OSError as error:
        return error.errno in (errno.ENOTCONN, errno.ECONNABORTED)
    return False


def attach(mountpoint: str, *, allow_other: bool) -> int:
    """Mount, and return the device. Whoever uses the mount point now waits for an answer on it.

    A dead mount is covered and not removed, so that no reader finds the folder empty.
    """
    # With default_permissions the kernel asks for a size that it lacks before it opens the file.
    options = f"default_permissions,subtype={mount_table.SUBTYPE}"
    options += ",allow_other" if allow_other else ""
    device = os.open(_DEVICE, os.O_RDWR)
    try:
        owner = f"user_id={os.geteuid()},group_id={os.getegid()}"
        mount_table.mount_fuse(mountpoint, f"fd={device},rootmode=40000,{owner},{options}")
    except OSError as error:
        os.close(device)
        if not isinstance(error, PermissionError):
            raise _refused(mountpoint, str(error.strerror), "Choose another folder.") from None
        mount_table.detach(mountpoint)  # fusermount3 cannot cover a dead one
        device = _ask_fusermount(mountpoint, options)
    protocol.greet(device, BLOCK_SIZE)
    # Only root may let the kernel read more than 128 KiB ahead. The greeting can only lower that.
    for layer in mount_table.own_layers(mountpoint)[:1]:
        with contextlib.suppress(OSError):
            Path(f"/sys/class/bdi/{layer.number}/read_ahead_kb").write_text(str(BLOCK_SIZE // KIB))
    return device


def _ask_fusermount(mountpoint: str, options: str) -> int:
    """It mounts for a user without the privilege, and hands the device over a socket."""
    options += f",ro,noatime,fsname={mount_table.device_name()}"
    ours, theirs = socket.socketpair()
    with ours:
        with theirs:
            try:
                done = subprocess.run(
                    ["fusermount3", "-o", options, "--", mountpoint],
                    env=os.environ | {"_FUSE_COMMFD": str(theirs.fileno())},
                    pass_fds=[theirs.fileno()],
                    capture_output=True,
                    errors="replace",
                )
            except OSError:
                fix = f"Install the package fuse3, or run as root: in a container, {_PRIVILEGE}."
                raise _refused(mountpoint, "there is no fusermount3", fix) from None
        if devices := socket.recv_fds(ours, 1, 1)[1]:
            os.set_inheritable(devices[0], False)
            return devices[0]
    if "allow_other" in done.stderr:
        fix = "--allow-other needs root, or the line user_allow_other in /etc/fuse.conf."
    else:
        fix = f"It takes the privilege to mount: in a container, {_PRIVILEGE}."
    raise _refused(mountpoint, " ".join(done.stderr.split()).rstrip("."), fix)


def _refused(mountpoint: str, complaint: str, fix: str) -> CredentialError:
    return CredentialError(f"Cannot mount {mountpoint}: {complaint}. {fix} {_INSTEAD}")

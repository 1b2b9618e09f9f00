"""Getting a connection to the kernel: as root by `mount`, and otherwise through `fusermount3`."""

import contextlib
import os
import socket
import subprocess

from stager.cache.keys import BLOCK_SIZE
from stager.errors import CredentialError, UsageError
from stager.reading.fuse import mount_table, protocol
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
    _widen_reads(mountpoint)  # after the greeting, which can only narrow them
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


def _widen_reads(mountpoint: str) -> None:
    """Only root may let the kernel read more than 128 KiB ahead."""
    for layer in mount_table.own_layers(mountpoint)[:1]:
        setting = f"/sys/class/bdi/{layer.number}/read_ahead_kb"
        with contextlib.suppress(OSError), open(setting, "w") as file:
            file.write(str(BLOCK_SIZE // KIB))

"""Asking a live mount for its status, and putting a hold on it.

The hold lies among the mount's own files, and the mount repeats it in its status.
"""

import contextlib
import json
import os
import time
from dataclasses import replace
from typing import Any

from stager.destination.mount_status import (
    CHECK_ATTRIBUTE,
    MOUNT_ATTRIBUTE,
    MountStatus,
    as_label,
    read_label,
)
from stager.errors import StagerError
from stager.files import atomic_write
from stager.reading.fuse import mount_table

HOLD = ".hold"
_LONGEST_ERROR = 300  # the status must fit in one block of extended attributes


def read_status(path: str | os.PathLike[str]) -> MountStatus | None:
    """That of the live mount at `path`, or None. It makes no request to storage."""
    mountpoint = mount_table.real_path(path)
    if not (layers := mount_table.own_layers(mountpoint)) or layers[0].is_deleted:
        return None
    status = read_label(mountpoint)
    return status and replace(status, pid=mount_table.process_of(layers))  # a copy is shared


def check_credential(mountpoint: str) -> None:
    """Have any live mount there try storage, so that its status tells of a refusal."""
    with contextlib.suppress(OSError):
        os.getxattr(mountpoint, CHECK_ATTRIBUTE)


def read_hold(path: str) -> dict[str, Any] | None:
    try:
        with open(path, "rb") as file:
            return dict(json.load(file))
    except (OSError, ValueError, TypeError):
        return None


def hold_mount(mountpoint: str, error: StagerError | None) -> bool:
    """Without an `error`, the run is under way. Returns whether a live mount is there."""
    if (status := read_status(mountpoint)) is None:
        return False
    told = {"error": str(error)[:_LONGEST_ERROR], "exit_code": error.exit_code} if error else {}
    _write_hold(status, {"at": time.time(), "error": None, "exit_code": None} | told)
    return True


def release_hold(status: MountStatus) -> MountStatus:
    if status.hold:
        _write_hold(status, None)
    return replace(status, hold=None)


def _write_hold(status: MountStatus, note: dict[str, Any] | None) -> None:
    path = os.path.splitext(status.order_file)[0] + HOLD
    mounts = os.path.dirname(path)
    with contextlib.suppress(OSError):
        if os.lstat(mounts).st_uid != os.geteuid():  # another user's mount is theirs to judge
            return
        with atomic_write(path, flush=False) as file:
            file.write(json.dumps(note).encode())
    with contextlib.suppress(OSError):
        for layer in mount_table.own_layers(status.mountpoint):
            if layer.is_copy:  # its status is an attribute of the folder in the cache
                view = os.path.join(os.path.dirname(mounts), *layer.root.split("/")[-3:])
                os.setxattr(view, MOUNT_ATTRIBUTE, as_label(replace(status, hold=note)))

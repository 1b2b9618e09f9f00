"""A live mount that a later run is to replace, or failed to, stays readable but is not ready.

The note lies among the mount's own files, and the mount repeats it in its status, so that other
users and containers see it too.
"""

import contextlib
import json
import os
import time
from dataclasses import replace
from typing import Any

from stager.errors import StagerError
from stager.formats import MOUNT_ATTRIBUTE
from stager.reading.fuse import mount_table
from stager.reading.fuse.status import MountStatus, as_label, read_status

SUFFIX = ".hold"
_LONGEST_ERROR = 300  # the status must fit in one block of extended attributes


def read_hold(path: str) -> dict[str, Any] | None:
    try:
        with open(path, "rb") as file:
            return dict(json.load(file))
    except (OSError, ValueError, TypeError):
        return None


def hold(mountpoint: str, error: StagerError | None) -> bool:
    """Without an `error`, the run is under way. Returns whether a live mount is there."""
    if (status := read_status(mountpoint)) is None:
        return False
    told = {"error": str(error)[:_LONGEST_ERROR], "exit_code": error.exit_code} if error else {}
    _write(status, {"at": time.time(), "error": None, "exit_code": None} | told)
    return True


def release(status: MountStatus) -> MountStatus:
    if status.hold:
        _write(status, None)
    return replace(status, hold=None)


def _write(status: MountStatus, note: dict[str, Any] | None) -> None:
    path = os.path.splitext(status.order_file)[0] + SUFFIX
    mounts = os.path.dirname(path)
    with contextlib.suppress(OSError):
        if os.lstat(mounts).st_uid != os.geteuid():  # another user's mount is theirs to judge
            return
        with open(temporary := f"{path}.{os.urandom(4).hex()}", "x") as file:
            json.dump(note, file)
        os.replace(temporary, path)
    with contextlib.suppress(OSError):
        for layer in mount_table.own_layers(status.mountpoint):
            if layer.is_copy:  # its status is an attribute of the folder in the cache
                view = os.path.join(os.path.dirname(mounts), *layer.root.split("/")[-3:])
                os.setxattr(view, MOUNT_ATTRIBUTE, as_label(replace(status, hold=note)))

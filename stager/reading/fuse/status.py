"""What a mount says about itself: an extended attribute of its top folder.

So anyone who can read the files can ask, from inside a container too, and it lists no extra name.

A *hold* marks a live mount that a later run is to replace, or failed to: it stays readable but is
not ready. The hold lies among the mount's own files, and the mount repeats it in its status.
"""

import contextlib
import json
import os
import time
from dataclasses import dataclass, fields, replace
from typing import Any

from stager.errors import StagerError
from stager.files import atomic_write
from stager.formats import MOUNT_ATTRIBUTE, Result, refuse_newer
from stager.reading.fuse import mount_table

VERSION = 1
HOLD = ".hold"
_STALLED_SECONDS = 10.0
_LONGEST_ERROR = 300  # the status must fit in one block of extended attributes


@dataclass(frozen=True, kw_only=True)
class MountStatus(Result):
    mountpoint: str
    source: str
    dataset: str | None  # "NAME:3", for a registered one
    digest: str | None  # the manifest's
    shard: str | None
    files: int  # that are listed, whether or not they exist
    bytes: int | None  # None until every name is confirmed
    failed: int  # names left out, and files whose latest request failed
    stale: int = 0  # of those, the ones that were found changed or deleted in storage
    # Every name that was asked for is in one of the three counts. Reads do not change them.
    confirmed: bool  # storage has answered for every name, so that the counts are final
    present: int  # files that exist or, until `confirmed`, may
    absent: int  # names that do not exist
    unusable: int  # names that cannot be files, or that storage will not describe
    allowed_missing: int  # the most that may be absent
    fingerprint: str | None  # of its source and selection, as in a folder's marker
    fill: str  # "off", "running", "failed", "complete" or "bound"
    fill_error: str | None  # why it has failed
    filled: int  # files that a fill has dealt with, also one that an epoch has set off
    cache_dir: str | None
    hits: int  # reads that did not wait for storage
    misses: int
    fetched_bytes: int
    bytes_per_second: int = 0  # lately
    requests: int = 0
    throttled: int = 0
    in_flight: int = 0
    waiting: int = 0  # reads that wait for storage now
    waited_seconds: float = 0  # by the oldest of them
    waiting_for: str | None = None  # why that one waits
    fetchers: int = 1  # processes among which the files are divided
    request: str  # equal for mounts that were asked for the same
    pid: int | None  # of the supervisor
    log: str | None  # of a daemon
    order_file: str  # see `stager.reading.fuse.orders.send_order`
    hold: dict[str, Any] | None = None
    limit: int | None = None  # its --take or --sample

    @property
    def is_stalled(self) -> bool:
        return self.waited_seconds >= _STALLED_SECONDS


def as_label(status: MountStatus) -> bytes:
    return json.dumps({"version": VERSION} | status.as_dict()).encode()


def read_status(path: str | os.PathLike[str]) -> MountStatus | None:
    """That of the live mount at `path`, or None. It makes no request to storage."""
    mountpoint = mount_table.real_path(path)
    if not (layers := mount_table.own_layers(mountpoint)) or layers[0].is_deleted:
        return None
    try:
        label = json.loads(os.getxattr(mountpoint, MOUNT_ATTRIBUTE))
    except OSError:
        return None
    refuse_newer(f"The mount at {mountpoint}", label["version"], VERSION)
    label |= {"mountpoint": mountpoint, "pid": mount_table.process_of(layers)}  # a copy is shared
    return MountStatus(**{f.name: label[f.name] for f in fields(MountStatus) if f.name in label})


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

"""What a mount says about itself: an extended attribute of its top folder.

So anyone who can read the files can ask, from inside a container too, and it lists no extra name.
"""

import json
import os
from dataclasses import dataclass, fields
from typing import Any

from stager.formats import MOUNT_ATTRIBUTE, Result, refuse_newer
from stager.reading.fuse import mount_table

VERSION = 1
_STALLED_SECONDS = 10.0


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
    hold: dict[str, Any] | None = None  # see `stager.reading.fuse.holds`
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
    try:
        return MountStatus(
            **{f.name: label[f.name] for f in fields(MountStatus) if f.name in label}
        )
    except TypeError:  # it lacks some
        return None

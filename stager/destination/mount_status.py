"""What a mount says about itself, in an extended attribute of its top folder, and what that means.

So anyone who can read the files can ask, from inside a container too, and it lists no extra name.

A *hold* marks a live mount that a later run is to replace, or failed to: it stays readable but is
not ready.
"""

import contextlib
import fcntl
import json
import os
import struct
from dataclasses import dataclass, fields
from typing import Any

from stager.errors import CredentialError, StagerError, error_of
from stager.formats import Result, refuse_newer
from stager.launchers import other_shard
from stager.units import plural

VERSION = 1
MOUNT_ATTRIBUTE = b"user.stager"
# Asking for this makes the mount try its credential. A fetcher sees 16 bytes of the name.
CHECK_ATTRIBUTE = b"user.stager.try"
_STALLED_SECONDS = 10.0
_FLOCK = struct.Struct("h30x")  # a `struct flock` for the whole file, of which this is the type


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
    unreadable: str | None = None  # one of them that waiting will not mend
    refused: bool = False  # its credential has expired, or storage has refused it
    expires_at: float | None = None  # its SAS, while it needs that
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
    narrowing: str | None = None  # as in a folder's marker
    is_shard_automatic: bool = False
    versions: int | None = None  # `sum_of_versions` once known, unless a manifest pins them

    @property
    def is_stalled(self) -> bool:
        return self.waited_seconds >= _STALLED_SECONDS


def as_label(status: MountStatus) -> bytes:
    return json.dumps({"version": VERSION} | status.as_dict()).encode()


def read_label(folder: str) -> MountStatus | None:
    """None unless `folder` is the top of a live mount."""
    try:
        label = json.loads(os.getxattr(folder, MOUNT_ATTRIBUTE))
        if not os.statvfs(folder).f_flag & os.ST_RDONLY:
            return None  # `cp -a` of a filled mount takes the label along
    except (OSError, ValueError):
        return None
    refuse_newer(f"The mount at {folder}", label["version"], VERSION)
    label["mountpoint"] = folder  # a filled copy may be bound in several places
    return MountStatus(**{f.name: label[f.name] for f in fields(MountStatus) if f.name in label})


def mount_around(folder: str) -> MountStatus | None:
    """The nearest live mount at or above a real path. The root is ""."""
    return read_label(folder) or mount_around(folder.rpartition("/")[0]) if folder else None


def mount_error(mount: MountStatus) -> StagerError | None:
    """Why the mount is not ready. A hold without an error counts as that of a run that died."""
    dest = mount.mountpoint
    if mount.hold and mount.hold["error"] is not None:
        return error_of(mount.hold["exit_code"], mount.hold["error"])
    if mount.hold:
        return StagerError(f"The hook that was replacing {dest} was stopped. Run it again.")
    return storage_error(mount)


def shard_error(mount: MountStatus) -> StagerError | None:
    """A mount may outlive the job in which this machine had its shard."""
    held = mount.shard or ""
    if own := other_shard(held, is_automatic=mount.is_shard_automatic, of_this_boot=True):
        return StagerError(
            f"The mount at {mount.mountpoint} holds only shard {held}, and this node's is {own}. "
            "Unmount it, and mount that."
        )
    return None


def storage_error(mount: MountStatus) -> StagerError | None:
    """What keeps it from serving all of its names. Mounting again may mend that."""
    dest = mount.mountpoint
    if mount.refused:
        return CredentialError(
            f"The credential of the mount at {dest} has expired or is refused. Run its hook or "
            "`stager mount` again, with one that works."
        )
    if mount.unusable or mount.absent > mount.allowed_missing:
        count = f"{'' if mount.confirmed else 'at least '}{mount.absent + mount.unusable:,}"
        advice = f" See {mount.log}." if mount.log else ""
        if not mount.unusable:
            advice += " They do not exist: correct the list, or mount with --allow-missing."
        return StagerError(f"The mount at {dest} lacks {count} of its names.{advice}")
    if mount.stale:
        return StagerError(
            f"Storage no longer has {plural(mount.stale, 'file')} of the mount at {dest} as it "
            "was mounted. Run its hook or `stager mount` again."
        )
    if mount.unreadable:
        return StagerError(
            f"The mount at {dest} cannot read {mount.unreadable!r}: it is archived, forbidden or "
            "damaged. Mend that, and run its hook or `stager mount` again."
        )
    return None


def has_lost_files(mount: MountStatus) -> bool:
    """A filled mount is a plain folder in the cache, from which a cleaner may have deleted some."""
    found = (len(files) for _, _, files in os.walk(mount.mountpoint))
    return mount.fill == "bound" and sum(found) < mount.files


def announce_replacement(dest: str) -> contextlib.ExitStack:
    """Until the result is closed or this process dies, the hold on a mount counts as under way."""
    held = contextlib.ExitStack()
    _lock_folders(dest, fcntl.F_OFD_SETLK, fcntl.F_RDLCK, held)
    return held


def is_being_replaced(mount: MountStatus) -> bool:
    if not mount.hold or mount.hold["error"] is not None:
        return False
    with contextlib.ExitStack() as held:
        locks = _lock_folders(mount.mountpoint, fcntl.F_OFD_GETLK, fcntl.F_WRLCK, held)
    return fcntl.F_RDLCK in locks


def _lock_folders(dest: str, command: int, kind: int, held: contextlib.ExitStack) -> list[int]:
    """A container may see only the mount, but only the folder above outlasts a new mount or a fill.

    These are record locks, since mounting takes that folder's `flock`.
    """
    kinds = []
    for folder in dest, os.path.dirname(os.path.realpath(dest)):
        with contextlib.suppress(OSError):
            held.callback(os.close, fd := os.open(folder, os.O_RDONLY))
            kinds.append(_FLOCK.unpack(fcntl.fcntl(fd, command, _FLOCK.pack(kind)))[0])
    return kinds

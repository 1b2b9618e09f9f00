"""The one meaning of ready, for a folder or a mount: all of the request that it names is there.

`wait`, the hook, its status files and systemd all go by `readiness_of`.
"""

import contextlib
import errno
import fcntl
import os
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from stager.destination.folder import LOCK, STATUS, Folder, home_of
from stager.destination.mount_status import (
    MountStatus,
    has_lost_files,
    is_being_replaced,
    mount_error,
    shard_error,
)
from stager.destination.ready import (
    find_damage,
    is_finished,
    lacking_shard,
    needed_shards,
    read_ready,
    totals_of,
)
from stager.errors import DiskError, StagerError
from stager.files import steady_path, try_lock
from stager.formats import Result
from stager.linux import boot_id
from stager.node.ranks import RunStatus, read_statuses
from stager.reading.fuse import mount_table
from stager.reading.fuse.status import read_status

_FACTS = ("source", "dataset", "digest", "shard", "files", "bytes", "missing", "leftovers")
_QUICK_CHECK_FILES = 200


@dataclass(frozen=True)
class Ready(Result):
    """What a ready folder holds. After a wait for several, that is the first of `datasets`."""

    dest: str
    source: str | None = None
    dataset: str | None = None
    digest: str | None = None
    shard: str | None = None
    files: int | None = None
    bytes: int | None = None
    missing: int = 0  # names that do not exist, within `allow_missing`
    leftovers: int = 0  # files of earlier selections that lie beside these
    datasets: list["Ready"] = field(default_factory=list, repr=False)

    def as_dict(self) -> dict[str, Any]:
        told = super().as_dict()
        if not self.datasets:
            del told["datasets"]
        return told


class Readiness(NamedTuple):
    """With neither `ready` nor `error`, nothing has been decided yet."""

    ready: Ready | None = None
    error: StagerError | None = None
    failure_id: object = None  # tells one failed run or mount from the next
    is_under_way: bool = False
    request: str | None = None  # the fingerprint of what it is ready for, or of an unfinished run
    limit: int | None = None  # its --take or --sample
    narrowing: str | None = None  # as in `Requested`
    shards: tuple[str, ...] = ()  # those that were checked, if several fill the folder
    is_restore: bool = False


_UNDER_WAY = Readiness(is_under_way=True)


def readiness_of(
    dest: str, *, every_file: bool = False, all_shards: bool = False, shard: str | None = None
) -> Readiness:
    """It blocks, but writes nothing and makes no request to storage.

    Without `all_shards`, a folder that several shards fill stands for the last one only, and
    for `shard` if that has finished there.
    """
    if mount := read_status(dest):
        if every_file and has_lost_files(mount):
            return _not_ready(f"The mount at {dest} has lost files from its cache. Mount it again.")
        found = _mount_readiness(mount, dest)
        error = shard_error(mount) if all_shards and found.ready else None
        return Readiness(error=error) if error else found
    if layers := mount_table.own_layers(mount_table.real_path(dest)):
        return _lost_mount(dest, layers[0])
    found = Readiness()
    if _stat_error(dest) is None:
        # Opened anew each time, since a disk may be mounted over it.
        with contextlib.closing(Folder(steady_path(dest), create=False)) as folder:
            most_files = None if every_file else _QUICK_CHECK_FILES
            found = _folder_readiness(folder, dest, most_files, all_shards, shard)
    # Until the first --switch, DEST is absent or empty, and the run has its status beside it.
    if found == Readiness() and os.path.isdir(home := home_of(dest)):
        return readiness_of(home)
    return found


def is_mounted(dest: str) -> bool:
    return bool(mount_table.own_layers(mount_table.real_path(dest)))


def _stat_error(dest: str) -> int | None:
    """Why `dest` is not there. One that this user may not read is refused."""
    try:
        os.statvfs(dest)  # a dead mount may still answer `stat` from the kernel's cache
        if os.access(dest, os.R_OK):
            return None
    except OSError as error:
        if not isinstance(error, PermissionError):
            return error.errno
    raise DiskError(f"This user may not read {dest}. Check its permissions.")


def _mount_readiness(mount: MountStatus, dest: str) -> Readiness:
    if is_being_replaced(mount):
        return _UNDER_WAY
    if error := mount_error(mount):
        if mount.hold:
            return Readiness(error=error, failure_id=mount.hold["error"] and mount.hold["at"])
        return Readiness(error=error, failure_id=mount.pid, is_under_way=not mount.confirmed)
    if not mount.confirmed:
        return _UNDER_WAY
    facts = mount.as_dict() | {"files": mount.present, "missing": mount.absent}
    return Readiness(
        _ready(dest, facts), request=mount.fingerprint, limit=mount.limit, narrowing=mount.narrowing
    )


def _lost_mount(dest: str, top: mount_table.Layer) -> Readiness:
    if top.is_deleted:
        what = "has lost its files, since its cache was deleted"
    elif _stat_error(dest) in (errno.ENOTCONN, errno.ECONNABORTED):
        what = "is dead, since its process was killed"
    else:
        return _UNDER_WAY  # it is coming or going at this moment
    return _not_ready(f"The mount at {dest} {what}. Run its hook or `stager mount` again.")


def _folder_readiness(
    folder: Folder, dest: str, most_files: int | None, all_shards: bool, shard: str | None
) -> Readiness:
    status = next(iter(read_statuses(folder)), None)
    marker = read_ready(folder)
    if status is not None and status.state != "ready":
        return _unfinished_run(folder, status)._replace(request=status.request)
    if marker is None:
        return _UNDER_WAY if _has_run(folder) or read_ready(folder) else _full_disk(folder)
    shards = needed_shards(marker) if all_shards else {}
    if shard and is_finished(marker, shard):
        shards[shard] = True
    if all_shards and (lacking := lacking_shard(folder, marker)):
        return _not_ready(lacking)
    damage = find_damage(folder, marker, shards, most_files)
    if read_ready(folder) != marker:  # a run began meanwhile
        return _UNDER_WAY
    if damage:
        return _not_ready(f"{folder.path} was ready, but {damage}. Run the download again.")
    selection = marker.get("selection") or {}
    return Readiness(
        _ready(dest, marker | totals_of(folder, marker, shards)),
        request=marker.get("request"),
        limit=selection.get("take") or selection.get("sample"),
        narrowing=marker.get("narrowing"),
        shards=tuple(shards),
        is_restore=status is not None and "name" in (status.report or {}),
    )


def _unfinished_run(folder: Folder, status: RunStatus) -> Readiness:
    if status.state == "running" and _has_run(folder):
        return _UNDER_WAY
    if status.boot != boot_id():
        return Readiness()  # this boot's run is still to come
    if status.state == "failed":
        return Readiness(error=status.as_error(), failure_id=status.started_at)
    if read_statuses(folder)[:1] != [status]:  # it ended after the status was read
        return _UNDER_WAY
    return _not_ready(f"The run that was staging {folder.path} was stopped. Run it again.")


def _full_disk(folder: Folder) -> Readiness:
    """A run with no room for its status empties the file. So can a power cut, before this boot."""
    found = folder.status(STATUS)
    booted_at = time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)
    if not found or found.st_size or found.st_mtime <= booted_at:
        return Readiness()
    error = folder.disk_error(OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)))
    return Readiness(error=error, failure_id=found.st_mtime)


def _ready(dest: str, facts: Mapping[str, Any]) -> Ready:
    return Ready(os.path.abspath(dest), **{name: facts[name] for name in _FACTS if name in facts})


def _not_ready(message: str) -> Readiness:
    return Readiness(error=StagerError(message))


def _has_run(folder: Folder) -> bool:
    """Whether a run holds the folder's lock, or might."""
    try:
        with open(folder.open(LOCK, os.O_RDONLY), "rb") as file:
            return not try_lock(file.fileno(), fcntl.LOCK_SH)
    except OSError as error:
        return not isinstance(error, FileNotFoundError)

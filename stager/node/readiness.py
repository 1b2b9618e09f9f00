"""The one meaning of ready, for a folder or a mount: all of the request that it names is there.

`wait`, the hook, its status files and systemd all go by `look`, which needs no right to write.
"""

import contextlib
import errno
import fcntl
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from stager.destination.folder import LOCK, Folder
from stager.destination.ready import find_damage, read_ready
from stager.destination.switched import home_of
from stager.errors import DiskError, StagerError
from stager.files import boot_id, steady_path, try_lock
from stager.formats import Result
from stager.launchers import own_shard
from stager.node.status import Status, emptied_at, read_statuses
from stager.reading.fuse import mount_table
from stager.reading.fuse.status import MountStatus
from stager.reading.fuse.status import read_status as read_mount
from stager.selection.shards import Shard

GRACE_SECONDS = 10.0
_FACTS = ("source", "dataset", "digest", "shard", "files", "bytes", "missing", "leftovers")
_GLANCE = 200  # files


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


class Standing(NamedTuple):
    """With neither `ready` nor `trouble`, nothing has been decided yet."""

    ready: Ready | None = None
    request: str | None = None  # the fingerprint of what it is ready for, where that is told
    trouble: StagerError | None = None
    failure: object = None  # tells one failed run or mount from the next
    is_under_way: bool = False
    shares: dict[str, bool] | None = None  # as in `Status`
    limit: int | None = None  # the --take or --sample of what it is ready for


def look(dest: str, *, every_file: bool = False) -> Standing:
    """It blocks, and makes no request to storage. Those who look often check only a few files."""
    if mount := read_mount(dest):
        return mount_standing(mount, dest)
    if layers := mount_table.own_layers(mount_table.real_path(dest)):
        return _lost_mount(dest, layers[0])
    try:
        os.stat(dest)
    except PermissionError:
        raise _unreadable(dest) from None
    except OSError:
        return _before_first_switch(dest)
    if not os.access(dest, os.R_OK):
        raise _unreadable(dest)
    # Opened anew each time, since a disk may be mounted over it.
    with contextlib.closing(Folder(steady_path(dest), create=False)) as folder:
        standing = _folder_standing(folder, None if every_file else _GLANCE)
    if standing == Standing():
        return _before_first_switch(dest)
    ready = standing.ready and replace(standing.ready, dest=os.path.abspath(dest))
    return standing._replace(ready=ready)


def _before_first_switch(dest: str) -> Standing:
    """DEST is still absent or empty, and the run has its status beside it."""
    return look(home) if os.path.isdir(home := home_of(dest)) else Standing()


def mount_standing(mount: MountStatus, dest: str) -> Standing:
    if hold := mount.hold:
        if hold["error"] is None:
            return Standing(is_under_way=True)
        failed = Status("failed", hold["at"], exit_code=hold["exit_code"], error=hold["error"])
        return Standing(trouble=failed.as_error(), failure=hold["at"])
    lacking = mount.absent + mount.unusable
    if mount.unusable or mount.absent > mount.allowed_missing:
        count = f"{lacking:,}" if mount.confirmed else f"at least {lacking:,}"
        advice = f" See {mount.log}." if mount.log else ""
        if not mount.unusable:
            advice += " They do not exist: correct the list, or mount with --allow-missing."
        trouble = StagerError(f"The mount at {dest} lacks {count} of its names.{advice}")
        return Standing(trouble=trouble, failure=mount.pid, is_under_way=not mount.confirmed)
    if not mount.confirmed:
        return Standing(is_under_way=True)
    facts = mount.as_dict() | {"files": mount.present, "missing": mount.absent}
    return Standing(_ready(dest, facts), mount.fingerprint, limit=mount.limit)


def _lost_mount(dest: str, top: mount_table.Layer) -> Standing:
    what = "has lost its files, since its cache was deleted"
    if not top.is_deleted:
        try:
            os.statvfs(dest)
            os.stat(dest)
        except OSError as error:
            if error.errno not in (errno.ENOTCONN, errno.ECONNABORTED):
                raise _unreadable(dest) from None
            what = "is dead, since its process was killed"
        else:
            if not os.access(dest, os.R_OK):
                raise _unreadable(dest)
            return Standing(is_under_way=True)  # it is coming or going at this moment
    return Standing(
        trouble=StagerError(f"The mount at {dest} {what}. Run its hook or `stager mount` again.")
    )


def _folder_standing(folder: Folder, most: int | None) -> Standing:
    status = next(iter(read_statuses(folder)), None)
    marker = read_ready(folder)
    if status is not None and status.state != "ready":
        return _run_standing(folder, status)
    if marker is None:
        if _is_locked(folder) or read_ready(folder):
            return Standing(is_under_way=True)
        if (when := emptied_at(folder)) is None:
            return Standing()
        full = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return Standing(trouble=folder.disk_error(full), failure=when)
    damage = find_damage(folder, marker, most)
    if read_ready(folder) != marker:  # a run began meanwhile
        return Standing(is_under_way=True)
    if damage:
        message = f"{folder.path} was ready, but {damage}. Run the download again."
        return Standing(trouble=StagerError(message))
    selection = marker.get("selection") or {}
    return Standing(
        _ready(folder.path, marker),
        marker.get("request"),
        shares=status.shares if status else None,
        limit=selection.get("take") or selection.get("sample"),
    )


def _with_all_shards(standing: Standing, dest: str) -> Standing:
    """Of a folder that several shards fill, a node needs its own, and anyone else all of them."""
    shards = {share.partition(" ")[0]: ok for share, ok in (standing.shares or {}).items()}
    if len(shards) < 2:
        return standing
    count = Shard.parse(next(iter(shards))).count
    own = own_shard() or ""
    needed = [own] if own.endswith(f"/{count}") else (f"{k}/{count}" for k in range(count))
    if lacking := next((shard for shard in needed if not shards.get(shard)), None):
        return Standing(
            trouble=StagerError(
                f"Several shards go into {dest}, and {lacking} has not finished. Download that "
                "shard. To wait for one shard only, set STAGER_SHARD=K/N."
            )
        )
    return standing


def _run_standing(folder: Folder, status: Status) -> Standing:
    if status.state == "running" and _is_locked(folder):
        return Standing(is_under_way=True)
    if status.boot != boot_id():
        return Standing()  # this boot's run is still to come
    if status.state == "failed":
        return Standing(trouble=status.as_error(), failure=status.started_at)
    if read_statuses(folder)[:1] != [status]:  # it ended between the two looks
        return Standing(is_under_way=True)
    message = f"The run that was staging {folder.path} was stopped. Run it again."
    return Standing(trouble=StagerError(message))


def _ready(dest: str, facts: Mapping[str, Any]) -> Ready:
    return Ready(dest, **{name: facts[name] for name in _FACTS if name in facts})


def _unreadable(dest: str) -> DiskError:
    return DiskError(f"This user may not read {dest}. Check its permissions.")


def _is_locked(folder: Folder) -> bool:
    try:
        with open(folder.open(LOCK, os.O_RDONLY), "rb") as lock:
            return not try_lock(lock.fileno(), fcntl.LOCK_SH)
    except OSError as error:
        return not isinstance(error, FileNotFoundError)


class Watch:
    """Follows one folder. Plain code that is handed the time.

    A failure that comes while it watches is final. Any other trouble, like a run that died, stands
    only once no new run has begun for `GRACE_SECONDS`.
    """

    def __init__(self, dest: str, *, all_shards: bool = True) -> None:
        self._all_shards = all_shards
        self.dest = os.path.abspath(dest)
        self.standing = Standing()
        self._first: Standing | None = None
        self._troubled_since: float | None = None

    @property
    def trouble(self) -> StagerError | None:
        """The likely reason, if time runs out now."""
        return self.standing.trouble

    def look(self, now: float) -> Ready | None:
        """Raises the run's own error once it has failed."""
        standing = look(self.dest, every_file=True)
        if self._all_shards:
            standing = _with_all_shards(standing, self.dest)
        self.standing = standing
        self._first = self._first or standing
        if standing.trouble is None:
            self._troubled_since = None
            return standing.ready
        if self._troubled_since is None:
            self._troubled_since = now
        is_news = standing.failure not in (None, self._first.failure)
        if is_news or now - self._troubled_since >= GRACE_SECONDS:
            raise standing.trouble
        return None

"""The one meaning of ready, for a folder or a mount: all of the request that it names is there.

`wait`, the hook, its status files and systemd all go by `look`, which needs no right to write.
"""

import asyncio
import contextlib
import errno
import fcntl
import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from time import monotonic
from typing import Any, NamedTuple
from urllib.parse import quote

from stager.destination.folder import LOCK, Folder, home_of
from stager.destination.ready import find_damage, read_ready
from stager.errors import DiskError, StagerError, UnavailableError, UsageError
from stager.files import Place, boot_id, local_path, steady_path, try_lock
from stager.formats import Result
from stager.launchers import detect_shard, own_shard
from stager.node.config import read_config
from stager.node.ranks import Status, emptied_at, read_statuses
from stager.options import (
    ConnectionOptions,
    Options,
    SelectionOptions,
    only,
    place_text,
    selection_of,
)
from stager.progress import log
from stager.reading.fuse import mount_table
from stager.reading.fuse.status import MountStatus
from stager.reading.fuse.status import read_status as read_mount
from stager.selection.shards import Shard
from stager.sources.registry import NUMBER, Reference, is_reference
from stager.sources.request import Address, Source
from stager.storage.urls import redact
from stager.threads import deadline, in_thread
from stager.units import Allowance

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


_POLL_SECONDS = 0.2


class Expectation:
    """A source, and with `table` the rest of what a hook's config asks for."""

    def __init__(
        self, source: Place, connection: Mapping[str, Any], table: Mapping[str, Any] | None = None
    ) -> None:
        self._source = place_text(source, "--for")
        self._connection = Options(ConnectionOptions, only(ConnectionOptions, connection))
        self._table = table
        self.is_of_config = table is not None

    async def difference(self, ready: Ready, standing: Standing) -> str | None:
        """How a ready folder is not what is wanted, in words that follow its name."""
        from stager.engine.engine import Engine
        from stager.sources.session import Session
        from stager.sources.subset import fingerprint

        if self._table is not None and self._table.get("mode") == "restore":
            return await self._other_checkpoint(ready, self._table.get("name"))
        options = self._selection_for(ready)
        other_source = f"holds {ready.dataset or ready.source}, and not {redact(self._source)}"
        is_exact = self.is_of_config
        async with Session(self._connection) as session:
            if self._is_numbered():  # so a probe needs no registry and no credentials
                if ready.dataset != self._source:
                    return other_source
                names = await session.open_names(options, Engine(session.gate), None)
                asked = await fingerprint(ready.source, ready.digest, selection_of(options), names)
            else:
                subset = await session.open_subset(self._source, options)
                if not _is_source_of(ready, subset.source):
                    return other_source
                asked = (await subset.request()).fingerprint
                # One file or a glob, as SOURCE, is a selection in itself.
                is_exact = is_exact or bool(subset.source.file or subset.selection.include)
        if is_exact and standing.request != asked:
            return "holds another selection than is asked for"
        if self._table is None:
            is_whole = not ready.shard and (ready.files or 0) + ready.missing < (
                standing.limit or 0
            )
            if standing.limit and not is_whole:
                return "holds only a --take or --sample of it. For that, leave out --for"
            return None
        allowance = Allowance.parse(self._table.get("allow_missing", 0), "allow_missing")
        if not allowance.covers(ready.missing, ready.missing + (ready.files or 0)):
            return "lacks more names than the config allows"
        return None

    async def _other_checkpoint(self, ready: Ready, name: str | None) -> str | None:
        """Without a `name` any of the run's will do, since the job goes on to save newer ones."""
        from stager.sources.session import Session

        async with Session(self._connection) as session:
            url = (await session.open_store(Address(self._source))).url
        folder = re.escape(quote(name)) + "(~[0-9]+)?" if name else "[^/]+"
        if re.fullmatch(f"{re.escape(url)}({folder}/)?", ready.source or ""):
            return None
        return f"holds {ready.dataset or ready.source}, and not a checkpoint that is asked for"

    def _is_numbered(self) -> bool:
        if not is_reference(self._source, self._connection.registry):
            return False
        return re.fullmatch(NUMBER, Reference.parse(self._source).version) is not None

    def _selection_for(self, ready: Ready) -> Options:
        """Any shard will do where none is asked for, or only the hook can tell which is meant."""
        if self._table is None:
            return Options(SelectionOptions, {"shard": ready.shard})
        given = only(SelectionOptions, self._table)
        options = Options(SelectionOptions, given)
        if options.shard == "auto":
            try:
                detect_shard(os.environ)
            except UsageError:
                return Options(SelectionOptions, given | {"shard": ready.shard or "0/1"})
        return options


def _is_source_of(ready: Ready, source: Source) -> bool:
    if source.manifest is None:
        return ready.source == source.url
    return ready.digest == source.digest and source.dataset in (None, ready.dataset)


class Awaited(NamedTuple):
    dest: str
    wanted: Expectation | None


def targets_of(places: Sequence[Place], options: Options) -> list[Awaited]:
    """Each of `places` is a folder, or the config of a hook."""
    given = {k: v for k, v in only(ConnectionOptions, vars(options)).items() if v is not None}
    wanted = None if options.for_source is None else Expectation(options.for_source, given)
    targets = []
    for place in places:
        path = local_path(place, "DEST must be a local folder, or the config of a hook.")
        if not os.path.isfile(path) and (os.path.isdir(path) or not path.endswith(".toml")):
            targets.append(Awaited(path, wanted))
        elif wanted:
            raise UsageError("A config says what each folder is to hold. Leave out --for.")
        else:
            config = read_config(path)
            targets += [
                Awaited(table["dest"], Expectation(table["source"], config.settings | given, table))
                for table in config.datasets
            ]
    if not targets:
        raise UsageError("Give a folder to wait for, or the config of a hook.")
    return targets


class _Waiter:
    def __init__(self, target: Awaited) -> None:
        self.watch = Watch(
            target.dest, all_shards=not (target.wanted and target.wanted.is_of_config)
        )
        self._switch = Watch(home_of(target.dest), all_shards=False)
        self.difference: str | None = None
        self._wanted = target.wanted
        self._judged: object = None

    async def look(self, timeout: float | None) -> Ready | None:
        ready = await in_thread(self.watch.look, monotonic())
        if ready is None or self._wanted is None:
            self.difference = self._judged = None
            return ready
        # Storage is asked only when the folder has changed, since many nodes may be waiting.
        if (held := (ready, self.watch.standing)) != self._judged:
            async with deadline(timeout or None):
                self.difference, self._judged = await self._wanted.difference(*held), held
            if self.difference and timeout != 0:
                log.warning("Waiting, since %s %s.", ready.dest, self.difference)
        if self.difference:  # a run with --switch that fails leaves the old content ready
            await in_thread(self._switch.look, monotonic())
        return None if self.difference else ready


async def wait_until_ready(targets: Sequence[Awaited], timeout: float | None) -> Ready:
    """All must be ready at one look."""
    waiters = list(map(_Waiter, targets))
    ends_at = monotonic() + (math.inf if timeout is None else timeout)
    while True:
        began = monotonic()
        found = [await waiter.look(timeout) for waiter in waiters]
        if len(ready := [one for one in found if one]) == len(waiters):
            return replace(ready[0], datasets=ready)
        if (left := ends_at - monotonic()) <= 0:
            late = waiters[found.index(None)]
            after = f" after {timeout:g} s" if timeout else ""
            why = f": it {late.difference}" if late.difference else ""
            message = f"{late.watch.dest} is not ready{after}{why}."
            raise late.watch.trouble or UnavailableError(message)
        await asyncio.sleep(
            min(left, max(_POLL_SECONDS, monotonic() - began))
        )  # a look may be long

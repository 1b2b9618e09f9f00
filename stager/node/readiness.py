"""The one meaning of ready, for a folder or a mount: all of the request that it names is there.

`wait`, the hook, its status files and systemd all go by `readiness_of`.
"""

import asyncio
import contextlib
import errno
import fcntl
import math
import os
import re
import struct
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import quote

from stager.destination.folder import LOCK, Folder, home_of
from stager.destination.ready import (
    find_damage,
    is_finished,
    needed_shards,
    read_ready,
    unfinished_shard,
)
from stager.errors import DiskError, StagerError, UnavailableError, UsageError
from stager.files import Place, boot_id, local_path, steady_path, try_lock
from stager.formats import Result
from stager.launchers import is_renumbered, own_shard
from stager.node.config import read_config
from stager.node.ranks import STATUS, RunStatus, error_of, read_statuses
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
from stager.reading.fuse.status import MountStatus, read_status
from stager.sources.registry import NUMBER, Reference, is_reference
from stager.sources.request import Address, Source
from stager.storage.urls import redact
from stager.threads import deadline, in_thread
from stager.units import Allowance, plural

if TYPE_CHECKING:
    from stager.sources.session import Session

GRACE_SECONDS = 10.0
_FACTS = ("source", "dataset", "digest", "shard", "files", "bytes", "missing", "leftovers")
_POLL_SECONDS = 0.2
_QUICK_CHECK_FILES = 200
_FLOCK = struct.Struct("h30x")  # a `struct flock` for the whole file, of which this is the type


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
    request: str | None = None  # the fingerprint of what it is ready for
    limit: int | None = None  # its --take or --sample
    shards: tuple[str, ...] = ()  # those that were checked, if several fill the folder


_UNDER_WAY = Readiness(is_under_way=True)


def readiness_of(
    dest: str, *, every_file: bool = False, all_shards: bool = False, shard: str | None = None
) -> Readiness:
    """It blocks, but writes nothing and makes no request to storage.

    Without `all_shards`, a folder that several shards fill stands for the last one only, and
    for `shard` if that has finished there.
    """
    if mount := read_status(dest):
        return mount_readiness(mount, dest)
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


def mount_readiness(mount: MountStatus, dest: str) -> Readiness:
    if hold := mount.hold:
        if hold["error"] is not None:
            error = error_of(hold["exit_code"], hold["error"])
            return Readiness(error=error, failure_id=hold["at"])
        if _is_being_replaced(dest):
            return _UNDER_WAY
        return _not_ready(f"The hook that was replacing {dest} was stopped. Run it again.")
    if mount.unusable or mount.absent > mount.allowed_missing:
        count = f"{'' if mount.confirmed else 'at least '}{mount.absent + mount.unusable:,}"
        advice = f" See {mount.log}." if mount.log else ""
        if not mount.unusable:
            advice += " They do not exist: correct the list, or mount with --allow-missing."
        error = StagerError(f"The mount at {dest} lacks {count} of its names.{advice}")
        return Readiness(error=error, failure_id=mount.pid, is_under_way=not mount.confirmed)
    if mount.stale:
        return _not_ready(
            f"Storage no longer has {plural(mount.stale, 'file')} of the mount at {dest} as it "
            "was mounted. Run its hook or `stager mount` again."
        )
    if not mount.confirmed:
        return _UNDER_WAY
    facts = mount.as_dict() | {"files": mount.present, "missing": mount.absent}
    return Readiness(_ready(dest, facts), request=mount.fingerprint, limit=mount.limit)


def announce_replacement(dest: str) -> contextlib.ExitStack:
    """Until the result is closed or this process dies, the hold on a mount counts as under way."""
    held = contextlib.ExitStack()
    _lock_folders(dest, fcntl.F_OFD_SETLK, fcntl.F_RDLCK, held)
    return held


def _is_being_replaced(dest: str) -> bool:
    with contextlib.ExitStack() as held:
        return fcntl.F_RDLCK in _lock_folders(dest, fcntl.F_OFD_GETLK, fcntl.F_WRLCK, held)


def _lock_folders(dest: str, command: int, kind: int, held: contextlib.ExitStack) -> list[int]:
    """A container may see only the mount, but only the folder above outlasts a new mount or a fill.

    These are record locks, since mounting takes that folder's `flock`.
    """
    kinds = []
    for folder in dest, os.path.dirname(mount_table.real_path(dest)):
        with contextlib.suppress(OSError):
            held.callback(os.close, fd := os.open(folder, os.O_RDONLY))
            kinds.append(_FLOCK.unpack(fcntl.fcntl(fd, command, _FLOCK.pack(kind)))[0])
    return kinds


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
        return _unfinished_run(folder, status)
    if marker is None:
        return _UNDER_WAY if _has_run(folder) or read_ready(folder) else _full_disk(folder)
    shards = needed_shards(marker) if all_shards else {}
    if all_shards and not shards and (own := _lacking_own_shard(marker, status)):
        return _not_ready(
            f"{dest} holds only shard {marker['shard']}, and this node's is {own}. Download that."
        )
    if shard and is_finished(marker, shard):
        shards[shard] = True
    if unfinished := unfinished_shard(shards):
        return _not_ready(f"Several shards go into {dest}, and {unfinished}")
    damage = find_damage(folder, marker, shards, most_files)
    if read_ready(folder) != marker:  # a run began meanwhile
        return _UNDER_WAY
    if damage:
        return _not_ready(f"{folder.path} was ready, but {damage}. Run the download again.")
    selection = marker.get("selection") or {}
    return Readiness(
        _ready(dest, marker),
        request=marker.get("request"),
        limit=selection.get("take") or selection.get("sample"),
        shards=tuple(shards),
    )


def _lacking_own_shard(marker: Mapping[str, Any], status: RunStatus | None) -> str | None:
    """This node's shard, if the folder's only one is another node's."""
    held, own = str(marker.get("shard")), own_shard()
    if own is None or own == held or own.partition("/")[2] != held.partition("/")[2]:
        return None
    # This machine may have staged it under the number that it had before torchrun started.
    return None if is_renumbered(os.environ) and status and status.boot == boot_id() else own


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


class Watch:
    """Follows one folder, and decides when an error is final.

    A run that fails during the watch is final at once. Any other error, such as an earlier failure
    or a killed run, is final only once no new run has begun for `GRACE_SECONDS`.
    """

    def __init__(self, dest: str, *, all_shards: bool = True, shard: str | None = None) -> None:
        self.dest = os.path.abspath(dest)
        self.latest = Readiness()
        self._all_shards = all_shards
        self._shard = shard
        self._first: Readiness | None = None
        self._final_at = math.inf

    def look(self, now: float) -> Ready | None:
        self.latest = found = readiness_of(
            self.dest, every_file=True, all_shards=self._all_shards, shard=self._shard
        )
        self._first = self._first or found
        self._final_at = min(self._final_at, now + GRACE_SECONDS) if found.error else math.inf
        is_new = found.failure_id not in (None, self._first.failure_id)
        if found.error and (is_new or now >= self._final_at):
            raise found.error
        return found.ready


class _Waiter:
    """Waits for one folder: with `source` to hold that, and with `table` a config's dataset."""

    def __init__(
        self,
        dest: str,
        source: Place | None,
        connection: Mapping[str, Any],
        table: Mapping[str, Any] | None = None,
    ) -> None:
        self.watch = Watch(dest, all_shards=table is None, shard=_shard_of(table))
        self.difference: str | None = None
        self._switch = Watch(home_of(dest), all_shards=False)
        self._compared: Readiness | None = None
        self._table = table
        self._source = "" if source is None else place_text(source, "--for")
        self._connection = Options(ConnectionOptions, only(ConnectionOptions, connection))

    async def look(self, timeout: float | None) -> Ready | None:
        ready = await in_thread(self.watch.look, time.monotonic())
        if ready is None or not self._source:
            self.difference = self._compared = None
            return ready
        # Storage is asked only when the folder has changed, since many nodes may be waiting.
        if (found := self.watch.latest) != self._compared:
            async with deadline(timeout or None):
                self.difference, self._compared = await self._difference(found), found
            if self.difference and timeout != 0:
                log.warning("Waiting, since %s %s.", ready.dest, self.difference)
        if self.difference:  # a run with --switch that fails leaves the old content ready
            await in_thread(self._switch.look, time.monotonic())
        return None if self.difference else ready

    async def _difference(self, found: Readiness) -> str | None:
        """How a ready folder differs from what is expected, in words that follow its name."""
        from stager.sources.session import Session

        ready, table = found.ready, self._table
        assert ready is not None
        async with Session(self._connection) as session:
            if table and table.get("mode") == "restore":
                url = (await session.open_store(Address(self._source))).url
                return _other_checkpoint(ready, url, table.get("name"))
            if other := await self._other_request(session, ready, found.request):
                return other
        names = (ready.files or 0) + ready.missing
        if table:
            allowance = Allowance.parse(table.get("allow_missing", 0), "allow_missing")
            if not allowance.covers(ready.missing, names):
                return "lacks more names than the config allows"
        elif found.limit and (ready.shard or names >= found.limit):
            return "holds only a --take or --sample of it. For that, leave out --for"
        return None

    async def _other_request(
        self, session: "Session", ready: Ready, held: str | None
    ) -> str | None:
        from stager.engine.engine import Engine
        from stager.sources.subset import fingerprint

        options, is_exact = self._selection_for(ready), self._table is not None
        other_source = f"holds {ready.dataset or ready.source}, and not {redact(self._source)}"
        if self._is_numbered():  # so a probe needs no registry and no credentials
            if ready.dataset != self._source:
                return other_source
            names = await session.open_names(options, Engine(session.limiter), None)
            asked = await fingerprint(ready.source, ready.digest, selection_of(options), names)
        else:
            subset = await session.open_subset(self._source, options)
            if not _is_source_of(ready, subset.source):
                return other_source
            asked = (await subset.request()).fingerprint
            # One file or a glob, as SOURCE, is a selection in itself.
            is_exact = is_exact or bool(subset.source.file or subset.selection.include)
        return "holds another selection than is asked for" if is_exact and held != asked else None

    def _is_numbered(self) -> bool:
        if not is_reference(self._source, self._connection.registry):
            return False
        return re.fullmatch(NUMBER, Reference.parse(self._source).version) is not None

    def _selection_for(self, ready: Ready) -> Options:
        """Any shard will do where none is asked for, or only the hook can tell which is meant.

        So will the last one, where the one that is asked for has finished beside it.
        """
        if self._table is None:
            return Options(SelectionOptions, {"shard": ready.shard})
        given, own = only(SelectionOptions, self._table), _shard_of(self._table)
        if (given.get("shard") == "auto" and own is None) or own in self.watch.latest.shards:
            given |= {"shard": ready.shard or "0/1"}
        return Options(SelectionOptions, given)


def _shard_of(table: Mapping[str, Any] | None) -> str | None:
    """The one that a config asks of this node, where that can be told."""
    with contextlib.suppress(UsageError):
        shard = selection_of(Options(SelectionOptions, only(SelectionOptions, table or {}))).shard
        return shard and str(shard)
    return None


def _is_source_of(ready: Ready, source: Source) -> bool:
    if source.manifest is None:
        return ready.source == source.url
    return ready.digest == source.digest and source.dataset in (None, ready.dataset)


def _other_checkpoint(ready: Ready, url: str, name: str | None) -> str | None:
    """Without a `name` any of the run's will do, since the job goes on to save newer ones."""
    folder = re.escape(quote(name)) + "(~[0-9]+)?" if name else "[^/]+"
    if re.fullmatch(f"{re.escape(url)}({folder}/)?", ready.source or ""):
        return None
    return f"holds {ready.dataset or ready.source}, and not a checkpoint that is asked for"


def _waiters(places: Sequence[Place], options: Options) -> Iterator[_Waiter]:
    given = {k: v for k, v in only(ConnectionOptions, vars(options)).items() if v is not None}
    for place in places:
        path = local_path(place, "DEST must be a local folder, or the config of a hook.")
        if not os.path.isfile(path) and (os.path.isdir(path) or not path.endswith(".toml")):
            yield _Waiter(path, options.for_source, given)
        elif options.for_source is not None:
            raise UsageError("A config says what each folder is to hold. Leave out --for.")
        else:
            config = read_config(path)
            connection = config.settings | given
            for table in config.datasets:
                yield _Waiter(table["dest"], table["source"], connection, table)


async def wait_until_ready(places: Sequence[Place], options: Options) -> Ready:
    """Each of `places` is a folder or a hook's config. All must be ready at the same time."""
    if not (waiters := list(_waiters(places, options))):
        raise UsageError("Give a folder to wait for, or the config of a hook.")
    timeout = options.timeout
    ends_at = time.monotonic() + (math.inf if timeout is None else timeout)
    while True:
        began = time.monotonic()
        found = [await waiter.look(timeout) for waiter in waiters]
        if len(ready := [one for one in found if one]) == len(waiters):
            return replace(ready[0], datasets=ready)
        if (now := time.monotonic()) >= ends_at:
            late = waiters[found.index(None)]
            after = f" after {timeout:g} s" if timeout else ""
            why = f": it {late.difference}" if late.difference else ""
            message = f"{late.watch.dest} is not ready{after}{why}."
            raise late.watch.latest.error or UnavailableError(message)
        # Checking every file may be slow, and should take at most half of the time.
        await asyncio.sleep(min(ends_at - now, max(_POLL_SECONDS, now - began)))

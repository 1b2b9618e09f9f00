"""Prepares a mount, and supervises it in this process."""

import asyncio
import contextlib
import ctypes
import os
import pickle
import select
import socket
from collections import Counter
from collections.abc import Callable
from concurrent.futures import BrokenExecutor
from dataclasses import replace
from functools import partial

import uvloop

from stager.blocking import run
from stager.cache.contents import Cache
from stager.engine.reads import probe
from stager.errors import DiskError, StagerError, UnavailableError, UsageError
from stager.progress import log
from stager.reading.cached import CachedFiles
from stager.reading.fuse import kernel, mount_point, mount_table
from stager.reading.fuse.fetcher import PUBLISH_SECONDS
from stager.reading.fuse.large_index import build_in_parallel
from stager.reading.fuse.launching import MountRequest
from stager.reading.fuse.orders import Orders
from stager.reading.fuse.running import Prepared, mount_identity, run_fetcher
from stager.reading.fuse.server import Server
from stager.reading.fuse.shared import Shared
from stager.reading.fuse.status import HOLD, MountStatus, release_hold
from stager.reading.fuse.supervisor import TICK_SECONDS, Job, Pool, wait_for_change
from stager.reading.index import Index
from stager.reading.indexing import build_index, finish_index, warn_left_out
from stager.reading.opening import cache_dir_of, reading_engine
from stager.selection.entry import Entry
from stager.sources.failures import unusable
from stager.sources.first_failures import likely_mistake
from stager.sources.session import Session
from stager.sources.subset import Subset
from stager.storage.base import Cause, RequestError
from stager.storage.shared_secrets import SharedSecrets
from stager.threads import in_thread
from stager.units import MIB, Allowance

_PINNED_SECONDS = 2.0
_NAMES = 200
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_STARTING_TICK_SECONDS = 0.005
_LONGEST_NEWS = 1 << 17


def serve(
    request: MountRequest,
    on_ready: Callable[[MountStatus], None],
    before_forking: Callable[[MountRequest], None] = lambda _: None,
) -> None:
    """Mount, call `on_ready`, and return once unmounted. An exception unmounts too.

    Call it on the main thread of a process that has no other work, and then end that process.
    """
    # A daemon leaves the working directory.
    options = request.options
    options = options.replace(cache_dir=cache_dir_of(options), secrets=SharedSecrets())
    if options.sas_file:
        options = options.replace(sas_file=os.path.abspath(os.path.expanduser(options.sas_file)))
    request = replace(request, options=options)
    _keep_freed_memory()
    if isinstance(prepared := run(_prepare(request)), MountStatus):
        return on_ready(release_hold(prepared))
    cache = Cache(options.cache_dir, options.cache_size)
    covered: list[mount_table.Layer] = []  # dead mounts, which a plain `umount` leaves behind
    try:
        if isinstance(device := run(_attach(prepared)), MountStatus):
            return on_ready(release_hold(device))
        covered = mount_table.own_layers(request.mountpoint)[1:]
        before_forking(request)
        _supervise(prepared, Shared(device, prepared.index), cache, on_ready)
    finally:
        layers = mount_table.own_layers(request.mountpoint)
        if mount_table.process_of(layers) == os.getpid() or (covered and layers == covered):
            mount_table.detach(request.mountpoint)
            with contextlib.suppress(OSError):
                os.unlink(request.own_file(".order"))


def _keep_freed_memory() -> None:
    """glibc would return each large buffer to the kernel, and fault in pages for the next."""
    with contextlib.suppress(AttributeError):  # another libc
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 32 * MIB)
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 64 * MIB)


def _supervise(
    prepared: Prepared, shared: Shared, cache: Cache, on_ready: Callable[[MountStatus], None]
) -> None:
    url, checksum = prepared.request.source.url, prepared.mount.options.checksum
    news, reporter = socket.socketpair(type=socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
    is_up = False

    def announce(outcome: MountStatus | StagerError) -> None:
        if not is_up:
            reporter.send(pickle.dumps(outcome))

    def fetch(number: int) -> None:
        work = run_fetcher(prepared, shared, number, cache.space.run, announce)
        uvloop.new_event_loop().run_until_complete(work)

    def server_job(number: int) -> Job:
        return Server(shared, number, CachedFiles(prepared.index, cache, url, checksum)).run

    servers = Pool(server_job, shared.servers, TICK_SECONDS)
    fetchers = Pool(lambda number: partial(fetch, number), shared.fetchers, 2 * PUBLISH_SECONDS)
    try:
        while True:
            if not (fetchers.tend() and servers.tend()):
                return
            if is_up:
                wait_for_change()
                servers.grow_if_busy()
                if shared.state.may_add_fetchers:
                    fetchers.grow_if_busy()
            elif select.select([news], [], [], _STARTING_TICK_SECONDS)[0]:
                if isinstance(outcome := pickle.loads(news.recv(_LONGEST_NEWS)), StagerError):
                    raise outcome
                is_up = True
                on_ready(outcome)
    finally:
        fetchers.stop()  # first, since a fill that is being bound needs the servers' answers
        servers.stop()
        os.close(shared.device)  # or unmounting could wait for an answer


async def _prepare(request: MountRequest) -> Prepared | MountStatus:
    """Gives the status instead, if the same mount is there already."""
    options, left_out = request.options, Counter[str]()

    def leave_out(entry: Entry) -> None:
        left_out[unusable(entry).cause] += 1
        warn_left_out(entry)

    mount_point.refuse_inside(request.mountpoint, options.cache_dir, "The cache")
    await in_thread(mount_point.prepare, request.mountpoint)
    kernel.require_fuse()
    async with Session(options) as session:
        subset = await session.open_subset(
            request.source, options, reading_engine(session, options)
        )
        if subset.source.local_path:
            mount_point.refuse_inside(request.mountpoint, subset.source.local_path, "SOURCE")
        wanted = await subset.request()
        if found := await in_thread(_already_there, request, mount_identity(wanted, options)):
            return found
        _make_own_folder(request)
        index = await _index_of(subset, leave_out)
        await _check_storage(subset, index, options.allow_missing or Allowance())
        orders = Orders(index, request.own_file(".order"))
        if options.order is not None:
            await orders.take(session, subset, options)
    return Prepared(request, wanted, index, left_out, orders)


def _make_own_folder(request: MountRequest) -> None:
    folder = os.path.dirname(request.own_file(""))
    try:
        os.makedirs(folder, 0o700, exist_ok=True)
        if os.lstat(folder).st_uid != os.geteuid():
            raise PermissionError(0, "It belongs to another user")
    except OSError as error:
        fix = "Give a cache." if request.options.cache_size == 0 else "Choose another --cache-dir."
        raise DiskError(f"Cannot use {folder}: {error.strerror}. {fix}") from None


async def _index_of(subset: Subset, leave_out: Callable[[Entry], None]) -> Index:
    with contextlib.suppress(OSError, BrokenExecutor):  # no room for more processes
        if builder := await in_thread(build_in_parallel, subset):
            return await finish_index(builder, leave_out)
    modified = subset.lister.modified if subset.is_listed else None
    batches = subset.entries().batches()
    return await build_index(batches, leave_out, by_name=subset.is_listed, modified=modified)


async def _attach(prepared: Prepared) -> int | MountStatus:
    request = prepared.mount
    identity = mount_identity(prepared.request, request.options)
    async with mount_point.turn_at(request.mountpoint):
        found = _already_there(request, identity, clear=True)
        if found:
            return found
        if mount_table.own_layers(request.mountpoint):
            log.warning("Replacing the mount at %s, whose process has died.", request.mountpoint)
        with contextlib.suppress(OSError):  # it was about an earlier mount
            os.unlink(request.own_file(HOLD))
        return kernel.attach(request.mountpoint, allow_other=request.options.allow_other)


def _already_there(
    request: MountRequest, identity: str, *, clear: bool = False
) -> MountStatus | None:
    """With `clear`, a mount that is to be replaced is taken away."""
    found = mount_point.prepare(request.mountpoint)
    if found is None or (found.request == identity and request.lifetime == "daemon"):
        return found
    if not request.replace:
        raise UsageError(
            f"{request.mountpoint} already holds a mount of {found.dataset or found.source}. "
            "Run `stager unmount` on it, or choose another folder."
        )
    if clear:
        mount_table.detach(request.mountpoint)
    return None


async def _check_storage(subset: Subset, index: Index, allowance: Allowance) -> None:
    """A look before mounting, so that a wrong command fails now and not in mid-training."""
    if not len(index):
        return
    if subset.manifest is None:
        await _check_names(subset, index, allowance)
        return
    try:  # a manifest can be listed, and its cached blocks read, while storage is down
        async with asyncio.timeout(_PINNED_SECONDS):
            await _try(subset, index, 0)
    except (TimeoutError, UnavailableError):
        log.warning("Storage has not answered yet. %s", subset.engine.last_error)


async def _try(subset: Subset, index: Index, position: int) -> bool:
    """Whether the name exists."""
    try:
        index.learn(position, await probe(subset.engine, subset.store, index[position]))
    except RequestError as error:
        if error.cause is Cause.FORBIDDEN:
            raise error.ending(f"read {index.path(position)!r}") from None
        return error.cause is not Cause.NOT_FOUND
    return True


async def _check_names(subset: Subset, index: Index, allowance: Allowance) -> None:
    if await _try(subset, index, 0) or subset.names is None:
        return
    first = range(min(_NAMES, len(index)))
    for start in first[1::20]:
        if any(
            await asyncio.gather(*(_try(subset, index, at) for at in first[start : start + 20]))
        ):
            return
    if allowance.covers(len(first), len(index)):
        return
    names = [index.path(position) for position in first]
    advice = await likely_mistake(subset.engine, subset.store, names, subset.names.account) or (
        f"One is {names[0]!r}. Names are relative to SOURCE and case-sensitive: check the prefix "
        "and --column."
    )
    raise UsageError(f"None of the first {len(names)} names is under {subset.store.url}. {advice}")

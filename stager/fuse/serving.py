"""Assembles a mount in this process, and serves it."""

import asyncio
import contextlib
import os
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from stager.cache.keys import BLOCK_SIZE
from stager.errors import DiskError, UnavailableError, UsageError
from stager.fuse import kernel, mount_point, mount_table, orders
from stager.fuse.launching import MountRequest
from stager.fuse.running import RunningMount, mount_identity
from stager.fuse.status import MountStatus
from stager.lists import Pattern, Query
from stager.manifests.entry import Entry
from stager.option_parsing import Options
from stager.options import query_of
from stager.progress import log
from stager.read.indexing import build_index, warn_left_out
from stager.read.opening import cache_dir_of, open_reader, reading_engine
from stager.read.reader import Reader
from stager.session import Session
from stager.sources.failures import unusable
from stager.sources.hints import likely_mistake
from stager.sources.name_lists import GivenNames, ListedNames, NameList, open_part
from stager.sources.request import Requested
from stager.sources.subset import Subset
from stager.store.base import Cause, RequestError
from stager.threads import in_thread
from stager.units import Allowance

_PINNED_SECONDS = 2.0
_NAMES = 200


async def serve(request: MountRequest, on_ready: Callable[[MountStatus], None]) -> None:
    """Mount, call `on_ready`, and return once unmounted. The process must then end."""
    # A daemon leaves the working directory.
    options = request.options.replace(cache_dir=cache_dir_of(request.options))
    if options.sas_file:
        options = options.replace(sas_file=os.path.abspath(os.path.expanduser(options.sas_file)))
    request = replace(request, options=options)
    mount_point.refuse_inside(request.mountpoint, options.cache_dir, "The cache")
    await in_thread(mount_point.prepare, request.mountpoint)
    kernel.require_fuse()
    async with Session(options) as session:
        engine = reading_engine(session, options)
        subset = await session.open_subset(request.source, options, engine)
        if subset.source.local_path:
            mount_point.refuse_inside(request.mountpoint, subset.source.local_path, "SOURCE")
        wanted = await subset.request()
        identity = mount_identity(wanted, options)
        if found := await _already_there(request, identity):
            return on_ready(found)
        running = await _assemble(session, request, wanted, subset)
        async with mount_point.turn_at(request.mountpoint):
            if found := await _already_there(request, identity, replacing=request.replace):
                return on_ready(found)
            running.attach()
        await in_thread(os.statvfs, request.mountpoint)  # it answers
        await in_thread(kernel.widen_reads, request.mountpoint, BLOCK_SIZE)
        on_ready(running.status())
        await running.wait()


async def _already_there(
    request: MountRequest, identity: str, *, replacing: bool = False
) -> MountStatus | None:
    found = await in_thread(mount_point.prepare, request.mountpoint)
    if found is None or (found.request == identity and request.lifetime == "daemon"):
        return found
    if not request.replace:
        raise UsageError(
            f"{request.mountpoint} already holds a mount of {found.dataset or found.source}. "
            "Run `stager unmount` on it, or choose another folder."
        )
    if replacing:
        await in_thread(mount_table.detach, request.mountpoint)
    return None


async def _assemble(
    session: Session, request: MountRequest, wanted: Requested, subset: Subset
) -> RunningMount:
    options = request.options
    left_out: Counter[str] = Counter()

    def leave_out(entry: Entry) -> None:
        left_out[unusable(entry).cause] += 1
        warn_left_out(entry)

    try:
        os.makedirs(os.path.dirname(request.own_file("")), 0o700, exist_ok=True)
    except OSError as error:
        raise DiskError(
            f"Cannot keep a cache in {options.cache_dir}: {error.strerror}. "
            "Choose another --cache-dir."
        ) from None
    modified = subset.lister.modified if subset.is_listed else None
    batches = subset.entries().batches()
    index = await build_index(batches, leave_out, by_name=subset.is_listed, modified=modified)
    reader = await open_reader(session, subset.engine, subset.store, index, options, guess=True)
    await _check_storage(subset, reader, options.allow_missing or Allowance())
    running = RunningMount(request, wanted, subset, reader, left_out)
    session.push_async_callback(running.aclose)
    if options.order is not None:
        await _follow_order(session, running, subset, reader, options)
    return running


async def _follow_order(
    session: Session, running: RunningMount, subset: Subset, reader: Reader, options: Options
) -> None:
    def locate(names: NameList) -> list[int]:
        batches = (item for item in names.read(subset.base) if not isinstance(item, Pattern))
        paths = (entry.path for batch in batches for entry in batch)
        return orders.positions_of(paths, reader.index)

    async def apply(names: NameList) -> None:
        positions = await in_thread(locate, names)
        if len(reader.index) and not positions:
            raise UsageError("--order names no selected file. Write its names as for --files.")
        reader.set_order(positions)

    order, query = options.order, query_of(options)
    if not isinstance(order, str | os.PathLike):
        return await apply(GivenNames(order, Query(strip_prefix=query.strip_prefix)))
    place = os.path.expanduser(order)
    if str(options.files) != str(order):
        query = Query(strip_prefix=query.strip_prefix)

    async def load(path: str) -> None:
        with contextlib.closing(await session.open_file(path, subset.engine)) as stream:
            await apply(ListedNames([open_part("--order", stream)], query))

    await load(place)
    if os.path.isfile(place):
        path = os.path.abspath(place)
        running.run_behind(orders.follow(path, partial(load, path)))


async def _check_storage(subset: Subset, reader: Reader, allowance: Allowance) -> None:
    """A look before mounting, so that a wrong command fails now and not in mid-training."""
    if not len(reader.index):
        return
    if subset.manifest is None:
        await _check_names(subset, reader, allowance)
        return
    try:  # a manifest can be listed, and its cached blocks read, while storage is down
        async with asyncio.timeout(_PINNED_SECONDS):
            await _try(reader, 0)
    except (TimeoutError, UnavailableError):
        log.warning("Storage has not answered yet. %s", subset.engine.last_error)


async def _try(reader: Reader, position: int) -> bool:
    """Whether the name exists."""
    try:
        await reader.probe(position)
    except RequestError as error:
        if error.cause is Cause.FORBIDDEN:
            raise error.ending(f"read {reader.index.path(position)!r}") from None
        return error.cause is not Cause.NOT_FOUND
    return True


async def _check_names(subset: Subset, reader: Reader, allowance: Allowance) -> None:
    if await _try(reader, 0) or subset.names is None:
        return
    first = range(min(_NAMES, len(reader.index)))
    for start in first[1::20]:
        if any(await asyncio.gather(*(_try(reader, at) for at in first[start : start + 20]))):
            return
    if allowance.covers(len(first), len(reader.index)):
        return
    names = [reader.index.path(position) for position in first]
    advice = await likely_mistake(subset.engine, subset.store, names, subset.names.account) or (
        f"One is {names[0]!r}. Names are relative to SOURCE and case-sensitive: check the prefix "
        "and --column."
    )
    raise UsageError(f"None of the first {len(names)} names is under {subset.store.url}. {advice}")

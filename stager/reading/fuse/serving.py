"""A mount from start to end: its index, a look at storage, mounting, and clearing up."""

import asyncio
import contextlib
import hashlib
import math
import os
from collections import Counter, deque
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor
from dataclasses import replace
from itertools import islice
from multiprocessing import get_context

from stager.blocking import run
from stager.cache.contents import Cache
from stager.destination.folder import STATUS
from stager.destination.mount_status import MountStatus, has_lost_files, storage_error
from stager.engine.engine import Engine
from stager.engine.reads import probe, read_chunks, read_range
from stager.errors import CredentialError, DiskError, UnavailableError, UsageError
from stager.files import is_within, wait_for_lock
from stager.linux import usable_cores
from stager.progress import log
from stager.reading.fuse import kernel, mount_table
from stager.reading.fuse.fetcher import Prepared
from stager.reading.fuse.launching import MountRequest
from stager.reading.fuse.orders import Orders
from stager.reading.fuse.status import HOLD, check_credential, read_status, release_hold
from stager.reading.fuse.supervisor import follow_parent, supervise
from stager.reading.index import Index, Part, build_index, join, warn_left_out
from stager.reading.opening import cache_dir_of, reading_engine
from stager.selection.entry import Entry, are_plainly_safe, sum_of_versions
from stager.selection.manifest_file import Manifest
from stager.sources.failures import TEMPORARY, unusable
from stager.sources.first_failures import likely_mistake
from stager.sources.open_subset import open_subset
from stager.sources.pinning import Pinning
from stager.sources.session import Session
from stager.sources.subset import Subset
from stager.storage.access import with_lasting_sas_file
from stager.storage.base import Cause, RequestError
from stager.storage.refusals import archived_error
from stager.storage.shared_secrets import SharedSecrets
from stager.threads import in_thread
from stager.units import Allowance

_MUCH_LATER_SECONDS = 600  # each rank may have made a SAS of its own
_PATIENCE_SECONDS = 5.0
_LARGE_MANIFEST = 100_000  # files
_MOST_WORKERS = 6  # this process, which inflates and hashes a manifest, keeps no more busy

_manifest: Manifest  # in such a worker


def serve(
    request: MountRequest,
    on_ready: Callable[[MountStatus], None],
    before_forking: Callable[[MountRequest], None] = lambda _: None,
) -> None:
    """Mount, call `on_ready`, and return once unmounted. An exception unmounts too.

    Call it on the main thread of a process that has no other work, and then end that process.
    """
    # A daemon leaves the working directory.
    options = with_lasting_sas_file(request.options)
    options = options.replace(cache_dir=cache_dir_of(options), secrets=SharedSecrets())
    request = replace(request, options=options)
    if isinstance(prepared := run(_prepare(request)), MountStatus):
        return on_ready(release_hold(prepared))
    cache = Cache(options.cache_dir, options.cache_size)
    covered: list[mount_table.Layer] = []  # dead mounts, which a plain `umount` leaves behind
    try:
        if isinstance(device := run(_attach(prepared)), MountStatus):
            return on_ready(release_hold(device))
        covered = mount_table.own_layers(request.mountpoint)[1:]
        before_forking(request)
        supervise(prepared, device, cache, on_ready)
    finally:
        layers = mount_table.own_layers(request.mountpoint)
        if mount_table.process_of(layers) == os.getpid() or (covered and layers == covered):
            mount_table.detach(request.mountpoint)
            with contextlib.suppress(OSError):
                os.unlink(request.own_file(".order"))


async def _prepare(request: MountRequest) -> Prepared | MountStatus:
    """Gives the status instead, if the same mount is there already."""
    options, left_out = request.options, Counter[str]()

    def leave_out(entry: Entry) -> None:
        left_out[unusable(entry).cause] += 1
        warn_left_out(entry)

    def refuse_inside(path: str | None, what: str) -> None:
        """A process that reads its own mount waits for itself."""
        if path and is_within(path, request.mountpoint):
            raise UsageError(f"{what} is inside MOUNTPOINT. Choose a place outside it.")

    refuse_inside(options.cache_dir, "The cache")
    await in_thread(kernel.prepare_folder, request.mountpoint)
    if not request.replace:  # the hook keeps its own status there
        with contextlib.suppress(OSError):  # it tells of an earlier mount's failure
            os.unlink(f"{request.mountpoint}/{STATUS}")
    kernel.require_fuse()
    async with Session(options) as session:
        engine = reading_engine(session, options)
        subset = await open_subset(session, request.source, options, engine)
        refuse_inside(subset.source.local_path, "SOURCE")
        folder = subset.source.local_path if subset.is_listed else None
        inside = os.path.relpath(request.mountpoint, os.path.realpath(folder)) if folder else ".."
        if inside.split("/")[0] != ".." and not subset.selection.leaves_out(f"{inside}/"):
            raise UsageError("MOUNTPOINT is inside SOURCE. Choose another, or --exclude it.")
        wanted = await subset.request()
        asked = wanted.fingerprint, options.fill, options.allow_other, options.checksum
        identity = hashlib.sha256(f"{asked!r}{options.allow_missing or ''}".encode()).hexdigest()
        expires_at = subset.store.credential.expires_at
        await in_thread(check_credential, request.mountpoint)
        found = await in_thread(_already_there, request, wanted.source.url, identity, expires_at)
        if found and not await _is_outdated(found, session, request):
            return found
        outdated = found.versions if found else None
        _make_own_folder(request)
        index = await _index_of(subset, leave_out)
        unreadable = await _check_storage(subset, index, options.allow_missing or Allowance())
        old = await in_thread(read_status, request.mountpoint)
        await _retry_unreadable(subset, index, old, options.checksum)
        orders = Orders(index, request.own_file(".order"))
        if options.order is not None:
            await orders.take(session, subset, options)
    return Prepared(
        request, wanted, identity, expires_at, index, left_out, unreadable, orders, outdated
    )


async def _is_outdated(mount: MountStatus, session: Session, request: MountRequest) -> bool:
    """While storage does not say, the mount that is there serves better than none."""
    if mount.versions is None:
        return False
    try:
        engine = Engine(session.limiter, _PATIENCE_SECONDS)
        subset = await open_subset(session, request.source, request.options, engine)
        pinning = Pinning(subset, partial=True)
        async with contextlib.aclosing(pinning.batches()) as batches:
            versions = sum([sum_of_versions(batch) async for batch in batches])
        trouble = next((f.detail for f in pinning.failures if f.cause in TEMPORARY), None)
    except (CredentialError, UnavailableError) as error:
        trouble = str(error)
    if trouble:
        log.warning("Keeping the mount, without knowing if its blobs have changed. %s", trouble)
    return not trouble and versions != mount.versions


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
    manifest = subset.manifest
    if manifest and subset.is_whole and manifest.info.files >= _LARGE_MANIFEST:
        # The first two mean that there is no room for more processes.
        with contextlib.suppress(OSError, BrokenExecutor, _OddName):
            return await in_thread(join, _parts_in_parallel(manifest), leave_out)
    modified = subset.lister.modified if subset.is_listed else None
    return await build_index(subset.entries().batches(), leave_out, modified)


class _OddName(Exception):
    """It may have to be left out, so the manifest must be read entry by entry."""


def _parts_in_parallel(manifest: Manifest) -> Iterator[Part]:
    global _manifest
    _manifest, lines, workers = manifest, manifest.lines(), min(usable_cores(), _MOST_WORKERS)
    pending: deque[Future[list[Part]]] = deque()
    with ProcessPoolExecutor(workers, get_context("fork"), follow_parent) as pool:
        while texts := list(islice(lines, 10)):  # each is a slice, or a MiB of one
            pending.append(pool.submit(_parts_of, texts))
            if len(pending) > 4 * workers:
                yield from pending.popleft().result()
        while pending:
            yield from pending.popleft().result()


def _parts_of(texts: list[bytes]) -> list[Part]:
    parts = []
    for columns in map(_manifest.columns, texts):
        paths, blobs = columns[0], set(columns[5]) - {None}
        if not are_plainly_safe([*paths, *blobs]):
            raise _OddName
        parts.append(Part(columns))
    return parts


async def _attach(prepared: Prepared) -> int | MountStatus:
    request = prepared.mount
    with contextlib.ExitStack() as held:
        # So that of processes that start together, one mounts and the others see it.
        with contextlib.suppress(OSError):  # not every folder can be read, or locked
            parent = os.open(os.path.dirname(request.mountpoint), os.O_RDONLY)
            held.callback(os.close, parent)
            await wait_for_lock(parent)
        source = prepared.request.source.url
        wanted = request, source, prepared.identity, prepared.expires_at, prepared.outdated
        if found := _already_there(*wanted, clear=True):
            return found
        if mount_table.own_layers(request.mountpoint):
            log.warning("Replacing the mount at %s, whose process has died.", request.mountpoint)
        with contextlib.suppress(OSError):  # it was about an earlier mount
            os.unlink(request.own_file(HOLD))
        return kernel.attach(request.mountpoint, allow_other=request.options.allow_other)


def _already_there(
    request: MountRequest,
    source: str,
    identity: str,
    expires_at: float,
    outdated: int | None = None,
    *,
    clear: bool = False,
) -> MountStatus | None:
    """With `clear`, a mount that is to be replaced is taken away."""
    found = kernel.prepare_folder(request.mountpoint)
    if found is None:
        return None
    is_same = found.request == identity and request.lifetime == "daemon"
    is_outlived = (found.expires_at or math.inf) + _MUCH_LATER_SECONDS < expires_at
    is_outdated = outdated is not None and found.versions == outdated
    if is_same and not (
        is_outlived or is_outdated or storage_error(found) or has_lost_files(found)
    ):
        return found
    is_of_source = found.source == source and request.lifetime == "daemon"
    is_corrected = is_of_source and storage_error(found)  # by another list, or an --exclude
    if not (request.replace or is_same or is_corrected):
        raise UsageError(
            f"{request.mountpoint} already holds a mount of {found.dataset or found.source}, which "
            "may be of other files or flags. "
            "Run `stager unmount` on it, or choose another folder."
        )
    if clear:
        mount_table.detach(request.mountpoint)
    return None


async def _check_storage(
    subset: Subset, index: Index, allowance: Allowance
) -> dict[int, RequestError]:
    """A look before mounting, so that a wrong command fails now and not in mid-training.

    Returns the files that are known to be unreadable, by position.
    """
    if not len(index):
        return {}
    if subset.manifest is None:
        await _check_names(subset, index, allowance)
        found = map(index.find, subset.lister.archived)
        return {position: archived_error() for position in found if position is not None}
    try:  # a manifest can be listed, and its cached blocks read, while storage is down
        async with asyncio.timeout(2):
            await read_range(subset.engine, subset.store, index[0], 0, 1)
    except RequestError as error:
        if error.cause is Cause.FORBIDDEN:
            raise error.ending(f"read {index.path(0)!r}") from None
        return {0: error}  # all may be gone, or rewritten
    except (TimeoutError, UnavailableError):
        log.warning("Storage has not answered yet. %s", subset.engine.last_error)
    return {}


async def _retry_unreadable(
    subset: Subset, index: Index, old: MountStatus | None, checksum: bool
) -> None:
    """A new mount would pass for ready until it met the file that the old one could not read."""
    if old and old.unreadable and (position := index.find(old.unreadable)) is not None:
        entry = index[position]
        try:
            async for _ in read_chunks(subset.engine, subset.store, entry, checksum=checksum):
                pass
        except RequestError as error:
            if error.cause is not Cause.NOT_FOUND or entry.size is not None:  # else it is counted
                with subset.ending_on_failure(entry):
                    raise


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
    first = range(min(200, len(index)))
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

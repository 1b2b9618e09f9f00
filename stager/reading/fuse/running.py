"""The life of a fetcher's process: its reader, the work behind the reads, and the status."""

import asyncio
import contextlib
import hashlib
import os
import signal
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace

from stager.cache.space import View
from stager.errors import StagerError
from stager.formats import MOUNT_ATTRIBUTE
from stager.options import Options
from stager.progress import log
from stager.reading.fill import Fill
from stager.reading.fuse import mount_table
from stager.reading.fuse.fetcher import Fetcher, refuse_waiting
from stager.reading.fuse.fill import fill_view, try_binding
from stager.reading.fuse.launching import MountRequest
from stager.reading.fuse.orders import Orders
from stager.reading.fuse.shared import Shared
from stager.reading.fuse.status import HOLD, MountStatus, as_label, read_hold
from stager.reading.index import Index
from stager.reading.opening import reopen
from stager.reading.reader import Reader
from stager.sources.request import Requested
from stager.storage.base import Cause
from stager.threads import cancel_and_wait, in_thread
from stager.units import Allowance, plural


@dataclass(frozen=True, repr=False)
class Prepared:
    """What is settled before anything is mounted."""

    mount: MountRequest
    request: Requested
    index: Index
    left_out: Counter[str]  # by cause, the names that the index does not have
    orders: Orders


def mount_identity(request: Requested, options: Options) -> str:
    """Equal for mounts that were asked for the same files, in the same way."""
    asked = request.fingerprint, options.fill, options.allow_other, options.checksum
    allowed = str(options.allow_missing or "")
    return hashlib.sha256((repr(asked) + allowed).encode()).hexdigest()


async def run_fetcher(
    prepared: Prepared,
    shared: Shared,
    number: int,
    run: int,
    announce: Callable[[MountStatus | StagerError], None],
) -> None:
    """Until SIGTERM. `run` is the mount's in the cache."""
    loop, stopping = asyncio.get_running_loop(), asyncio.Event()
    source, options = prepared.request.source, prepared.mount.options
    try:
        reader, session = await reopen(source, prepared.index, options, guess=True, run=run)
    except StagerError as error:
        log.error("Cannot fetch. %s", error)
        refuse_waiting(shared, number)
        return announce(error)
    async with session:
        shared.state.fetchers = max(shared.state.fetchers, number + 1)
        reader.is_mine = lambda position: shared.fetcher_of(position) == number
        reader.checks.served = shared.served
        running = _RunningMount(prepared, shared, reader, session)
        fetcher = Fetcher(shared, number, reader, lambda: as_label(running.status()))

        async def complete() -> None:
            if await running.complete(is_first=number == 0):
                fetcher.publish()
                shared.fetchers[number].is_full = True

        behind = complete(), prepared.orders.follow(reader.set_order)
        tasks = [asyncio.create_task(work) for work in behind]
        for task in tasks:
            task.add_done_callback(_log_failure)
        tasks.append(answering := asyncio.create_task(fetcher.run()))
        answering.add_done_callback(_log_failure)
        answering.add_done_callback(lambda _: stopping.set())
        loop.add_signal_handler(signal.SIGTERM, stopping.set)
        await asyncio.sleep(0)  # in which a fill that does not fit says so
        announce(running.status())
        await stopping.wait()
        await cancel_and_wait(*tasks)


class _RunningMount:
    def __init__(
        self, prepared: Prepared, shared: Shared, reader: Reader, held: contextlib.AsyncExitStack
    ) -> None:
        self._mount = mount = prepared.mount
        self._request = prepared.request
        self._left_out = prepared.left_out
        self._shared = shared
        self._reader = reader
        self._held = held
        self._supervisor = os.getppid()
        self._bytes = reader.index.total_bytes()
        self._fill_state = "running" if mount.options.fill else "off"
        reader.cache.space.has_default_limit = not mount.options.fill
        self._fill_error: str | None = None
        self._fill: Fill | None = None
        names = len(reader.index) + self._left_out.total()
        self._allowed_missing = (mount.options.allow_missing or Allowance()).limit(names)
        reader.names.finds_folders = self._allowed_missing > 0

    def status(self) -> MountStatus:
        mount, source = self._mount, self._request.source
        lacking = self._reader.names.lacking
        causes = self._left_out + Counter(error.cause.value for error in lacking.values())
        fetchers = self._shared.fetchers
        slowest = max(fetchers, key=lambda counters: counters.waited_seconds)
        return MountStatus(
            mountpoint=mount.mountpoint,
            source=source.url,
            dataset=source.dataset,
            digest=source.digest,
            shard=self._request.shard,
            files=len(self._reader.index),
            bytes=self._bytes,
            failed=self._left_out.total() + sum(counters.failed for counters in fetchers),
            confirmed=self._bytes is not None,
            present=len(self._reader.index) - len(lacking),
            absent=causes[Cause.NOT_FOUND],
            unusable=causes.total() - causes[Cause.NOT_FOUND],
            allowed_missing=self._allowed_missing,
            fingerprint=self._request.fingerprint,
            fill=self._fill_state,
            fill_error=self._fill_error,
            filled=self._fill.files if self._fill else 0,
            cache_dir=mount.options.cache_dir,
            hits=sum(counters.hits for counters in (*self._shared.servers, *fetchers)),
            misses=sum(counters.misses for counters in fetchers),
            fetched_bytes=sum(counters.fetched_bytes for counters in fetchers),
            bytes_per_second=sum(counters.bytes_per_second for counters in fetchers),
            requests=sum(counters.requests for counters in fetchers),
            throttled=sum(counters.throttled for counters in fetchers),
            in_flight=sum(counters.in_flight for counters in fetchers),
            waiting=sum(counters.waiting for counters in fetchers),
            waited_seconds=round(slowest.waited_seconds, 1),
            waiting_for=slowest.waiting_for.decode(errors="ignore") if slowest.waiting else None,
            fetchers=self._shared.state.fetchers,
            request=mount_identity(self._request, mount.options),
            pid=self._supervisor,
            log=mount.log,
            order_file=mount.own_file(".order"),
            hold=read_hold(mount.own_file(HOLD)),
            limit=mount.options.take or mount.options.sample,
        )

    async def complete(self, *, is_first: bool) -> bool:
        """Confirm the names, and fill the cache at once or as an epoch calls for it, if it can."""
        state, options = self._shared.state, self._mount.options
        if is_first:
            if self._bytes is None:
                await self._confirm_names()
            state.total_bytes = self._bytes or 0
            # One pacer must see all requests to keep a user's limit, and one fill all files.
            is_limited = options.max_requests or options.max_bandwidth or options.concurrency
            state.may_add_fetchers = not (is_limited or options.fill)
        is_asked_for = options.fill
        self._fill = fill = Fill(self._reader, state.total_bytes, on_demand=not is_asked_for)
        try:
            if is_asked_for:
                await self._fill_and_bind(fill)
            else:
                await fill.run(self._reader.index.stored_positions)
        except (StagerError, OSError) as error:
            if is_asked_for:
                self._fill_error = str(error)
                log.warning("Not filling, so files are fetched as they are read. %s", error)
            return False
        finally:
            if self._fill_state == "running":
                self._fill_state = "failed"
        return True

    async def _confirm_names(self) -> None:
        index, names = self._reader.index, self._reader.names
        await names.confirm_all()
        self._bytes = await in_thread(sum, filter(None, map(index.size, range(len(index)))))
        if lacking := len(names.lacking):
            log.warning("Every name is checked, and %s cannot be read.", plural(lacking, "file"))

    async def _fill_and_bind(self, fill: Fill) -> None:
        if any(layer.is_copy for layer in mount_table.own_layers(self._mount.mountpoint)):
            self._fill_state = "bound"  # by this process's predecessor
            return
        fill.check_room()  # before the first wait, so that the command can still tell
        view = await in_thread(View, self._reader.cache.folder)
        self._held.callback(view.close)
        refusal = None
        try:
            await in_thread(try_binding, view)
        except OSError as error:
            refusal = error
        shown, hard_links = None if refusal else view, self._mount.options.hard_links
        times = self._shared.inodes.time_ns
        if lacking := await fill_view(fill, self._reader, shown, times, hard_links=hard_links):
            self._fill_error = f"The fill lacks {plural(lacking, 'file')}. Mount again to retry."
            log.warning("%s", self._fill_error)
            return
        binding = asyncio.ensure_future(in_thread(self._bind, view.path, refusal))
        try:
            await asyncio.shield(binding)
        except OSError as error:
            self._fill_state = "complete"
            log.info("Filled, but reads still pass through FUSE: cannot bind (%s).", error.strerror)
        else:
            self._fill_state = "bound"
            log.info("Filled. Reads now go straight to the disk.")
        finally:
            await asyncio.wait([binding])  # an unmount must not overtake it

    def _bind(self, folder: str, refusal: OSError | None) -> None:
        if refusal is not None:
            raise refusal
        mountpoint = self._mount.mountpoint
        os.chmod(folder, 0o755 if self._mount.options.allow_other else 0o700)
        os.setxattr(folder, MOUNT_ATTRIBUTE, as_label(replace(self.status(), fill="bound")))
        if mount_table.process_of(mount_table.own_layers(mountpoint)) == self._supervisor:
            mount_table.bind_read_only(folder, mountpoint)
            if mount_table.process_of(mount_table.own_layers(mountpoint)) is None:
                mount_table.detach(mountpoint)  # it was unmounted in between


def _log_failure(task: asyncio.Future[None]) -> None:
    if not task.cancelled() and (error := task.exception()):
        log.error("Work behind the mount failed unexpectedly.", exc_info=error)

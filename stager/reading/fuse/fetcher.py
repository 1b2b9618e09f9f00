"""A process that answers the requests that wait for storage, and tells the mount's status.

Each request is a task, so a slow one holds up no other.
"""

import asyncio
import contextlib
import errno
import math
import os
import signal
import threading
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass
from time import monotonic, thread_time
from typing import NamedTuple

from stager.destination.mount_status import CHECK_ATTRIBUTE, MountStatus, as_label
from stager.engine.reads import probe
from stager.errors import CredentialError, StagerError
from stager.progress import Pace, Progress, log
from stager.reading.fuse import protocol
from stager.reading.fuse.filling import Fill
from stager.reading.fuse.launching import MountRequest
from stager.reading.fuse.orders import Orders
from stager.reading.fuse.protocol import HEADER, reply
from stager.reading.fuse.shared import GAUGES, LOGGED_READS, TOTALS, Counters, Shared
from stager.reading.fuse.status import HOLD, read_hold
from stager.reading.index import Index
from stager.reading.opening import reopen
from stager.reading.reader import Reader
from stager.selection.entry import sum_of_versions
from stager.sources.request import Requested
from stager.storage.base import Cause, RequestError
from stager.threads import cancel_and_wait, in_thread
from stager.units import Allowance, plural

PUBLISH_SECONDS = 0.1
_LOOK_SECONDS = 0.3  # between looks at the callers that wait
_CHECK_SECONDS = 2.0
_COLD_SECONDS = 10.0  # after a fetch, for which reads that hit the cache are followed too


@dataclass(frozen=True, repr=False)
class Prepared:
    """What is settled before anything is mounted."""

    mount: MountRequest
    request: Requested
    identity: str  # equal for mounts that were asked for the same files, in the same way
    expires_at: float  # its credential
    index: Index
    left_out: Counter[str]  # by cause, the names that the index does not have
    unreadable: dict[int, RequestError]  # by position, as far as that is known
    orders: Orders
    outdated: int | None  # the `versions` of a mount there that no longer matches storage


async def run_fetcher(
    prepared: Prepared,
    shared: Shared,
    number: int,
    run: int,
    announce: Callable[[MountStatus | StagerError], None],
) -> None:
    """Until SIGTERM. `run` is the mount's in the cache."""
    source, options = prepared.request.source, prepared.mount.options
    try:
        reader, session = await reopen(source, prepared.index, options, guess=True, run=run)
    except StagerError as error:
        log.error("Cannot fetch. %s", error)
        queue = shared.queues[number]
        slots = queue.take_over()
        while slots := slots or queue.take():
            reply(shared.device, HEADER.unpack_from(slot := slots.pop())[2], error=errno.EIO)
            queue.release(slot)
        return announce(error)
    async with session:
        await _Fetcher(prepared, shared, number, reader).run(announce)


class _Waiting(NamedTuple):
    slot: memoryview
    task: asyncio.Task[None]
    since: float


class _Fetcher:
    def __init__(self, prepared: Prepared, shared: Shared, number: int, reader: Reader) -> None:
        self._prepared = prepared
        self._shared = shared
        self._number = number
        self._reader = reader
        self._queue = shared.queues[number]
        self._counters = shared.fetchers[number]
        self._before = Counters.from_buffer_copy(self._counters)  # what predecessors have done
        self._loop = asyncio.get_running_loop()
        self._waiting: dict[int, _Waiting] = {}  # by the request's number, the oldest first
        self._interrupted: deque[int] = deque(maxlen=protocol.WAITING_READS)
        self._checks: set[asyncio.Task[None]] = set()
        self._pace = Pace()
        self._reads_seen = shared.state.reads
        self._misses_when_filled = -1
        self._bytes = reader.index.total_bytes()
        self._versions: int | None = None
        self._fill = Fill(prepared.mount, reader, shared.inodes, self._last_status)
        names = len(reader.index) + prepared.left_out.total()
        self._allowed_missing = (prepared.mount.options.allow_missing or Allowance()).limit(names)
        reader.names.finds_folders = self._allowed_missing > 0
        reader.is_mine = lambda position: shared.fetcher_of(position) == number
        for position in filter(reader.is_mine, prepared.unreadable):
            reader.failures.note(position, prepared.unreadable[position])
        reader.checks.served = shared.served
        shared.state.fetchers = max(shared.state.fetchers, number + 1)

    async def run(self, announce: Callable[[MountStatus], None]) -> None:
        """What still waits at the end is left for a successor."""
        self._begin(self._queue.take_over(), self._before.waited_seconds)
        self._listen()
        following = self._prepared.orders.follow(self._reader.set_order)
        work = self._tend(), self._follow_reads(), self._confirm_and_fill(), following
        tasks = [asyncio.create_task(each) for each in work]
        for task in tasks:
            task.add_done_callback(_log_failure)
        self._loop.add_signal_handler(signal.SIGTERM, tasks[0].cancel)
        await asyncio.sleep(0)  # in which a fill that does not fit says so
        announce(self._status())
        await asyncio.wait(tasks[:1])
        self._loop.remove_reader(self._queue.output)
        waiting = (each.task for each in self._waiting.values())
        await cancel_and_wait(*tasks, *self._checks, *waiting)

    # Requests

    def _listen(self) -> None:
        self._loop.add_reader(self._queue.output, self._receive)

    def _receive(self) -> None:
        self._begin(self._queue.take())
        self._note_reads()
        if not self._queue.free:
            self._loop.remove_reader(self._queue.output)
            self._loop.call_later(PUBLISH_SECONDS, self._listen)

    def _begin(self, slots: list[memoryview], waited: float = 0) -> None:
        for slot in slots:
            length, opcode, unique, inode = HEADER.unpack_from(slot)
            if opcode == protocol.INTERRUPT:
                self._interrupted += protocol.INTERRUPTED.unpack_from(slot)
            elif opcode == protocol.GETXATTR and _attribute(slot, length) == CHECK_ATTRIBUTE:
                self._checks.add(task := self._loop.create_task(self._check(slot, unique)))
                task.add_done_callback(self._checks.discard)
                continue
            elif opcode == protocol.GETXATTR:
                self._tell_status(unique, *protocol.XATTR_ROOM.unpack_from(slot))
            # A server that was killed may have passed it on already.
            elif opcode in (protocol.READ, protocol.GETATTR) and unique not in self._waiting:
                self._shared.state.fetched_at = now = monotonic()
                task = self._loop.create_task(self._answer(slot, opcode, unique, inode))
                self._waiting[unique] = _Waiting(slot, task, now - waited)
                continue
            self._queue.release(slot)

    async def _answer(self, slot: memoryview, opcode: int, unique: int, inode: int) -> None:
        device, inodes = self._shared.device, self._shared.inodes
        position = inodes.position(inode)
        try:
            if opcode == protocol.READ:
                body = await self._reader.read_pieces(position, *protocol.RANGE.unpack_from(slot))
            else:
                await self._reader.size(position)
                body = [inodes.attributes(inode) or b""]
        except Exception as error:
            if not (code := getattr(error, "errno", None)):
                log.exception("A read failed unexpectedly.")
            self._condemn_corrupt()
            reply(device, unique, error=code or errno.EIO)
        else:
            reply(device, unique, *body)
        self._queue.release(self._waiting.pop(unique).slot)

    async def _check(self, slot: memoryview, unique: int) -> None:
        """An idle mount would not otherwise learn that its key was rotated."""
        reader = self._reader
        with contextlib.suppress(IndexError, RequestError, StagerError, TimeoutError):
            try:
                async with asyncio.timeout(_CHECK_SECONDS):
                    await probe(reader.engine, reader.store, reader.index[0], urgent=True)
            except CredentialError as error:
                reader.failures.note(0, error)
        reply(self._shared.device, unique, error=errno.ENODATA)
        self._queue.release(slot)

    def _release_interrupted(self) -> None:
        """The kernel tells of few interrupts, and never of which signal, so look at the callers."""
        for unique, (slot, task, since) in list(self._waiting.items()):
            if (waited := monotonic() - since) < _LOOK_SECONDS:
                break
            thread = protocol.CALLER.unpack_from(slot)[0]
            if _has_given_up(thread) if thread else waited > 1 and unique in self._interrupted:
                task.cancel()
                reply(self._shared.device, unique, error=errno.EINTR)
                self._queue.release(self._waiting.pop(unique).slot)

    def _condemn_corrupt(self) -> None:
        """Parts of such a file have been served, and the kernel must not serve them again."""
        shared = self._shared
        for position in self._reader.failures.corrupt:
            if not shared.corrupt[position]:
                shared.corrupt[position] = True
                place = shared.device, shared.inodes.of_file(position)
                threading.Thread(target=protocol.drop_pages, args=place, daemon=True).start()

    # Work behind the requests

    async def _tend(self) -> None:
        while True:
            for _ in range(round(_LOOK_SECONDS / PUBLISH_SECONDS)):
                self._publish()
                await asyncio.sleep(PUBLISH_SECONDS)
                self._condemn_corrupt()
            self._release_interrupted()

    async def _follow_reads(self) -> None:
        while True:
            await asyncio.sleep(0.01 if self._note_reads() else PUBLISH_SECONDS)

    def _note_reads(self) -> bool:
        """Tell the reader what the servers have logged. False in a warm epoch, which needs none."""
        shared, reader = self._shared, self._reader
        start = max(self._reads_seen, (end := shared.state.reads) - LOGGED_READS)
        self._reads_seen = end
        is_warm = monotonic() - shared.state.fetched_at > _COLD_SECONDS
        if is_warm or reader.misses == self._misses_when_filled:
            return False
        for number in range(start, end):
            reader.opened(shared.read_log[number % LOGGED_READS])
        return True

    async def _confirm_and_fill(self) -> None:
        state, options, reader = self._shared.state, self._prepared.mount.options, self._reader
        if self._number == 0:
            if self._bytes is None:
                await reader.names.confirm_all()
                sizes = map(reader.index.size, range(len(reader.index)))
                self._bytes = state.total_bytes = await in_thread(sum, filter(None, sizes))
                if lacking := len(reader.names.lacking):
                    log.warning(
                        "Every name is checked, and %s cannot be read.", plural(lacking, "file")
                    )
            self._checks.add(self._loop.create_task(in_thread(self._sum_versions)))
            # One pacer must see all requests to keep a user's limit, and one fill all files.
            is_limited = options.max_requests or options.max_bandwidth or options.concurrency
            state.may_add_fetchers = not (is_limited or options.fill)
        if await self._fill.run(state.total_bytes):
            self._misses_when_filled = reader.misses

    # The status

    def _sum_versions(self) -> None:
        """Once every name is confirmed. It blocks."""
        index = self._reader.index
        if self._versions is None and self._prepared.request.source.manifest is None:
            self._versions = sum_of_versions(map(index.__getitem__, range(len(index))))

    def _last_status(self) -> MountStatus:
        """For a filled folder, which keeps it."""
        self._sum_versions()
        return self._status()

    def _publish(self) -> None:
        """Bring this process's counters up to date."""
        counters, before, reader, now = self._counters, self._before, self._reader, monotonic()
        engine, fetched = reader.engine, reader.blocks.fetched_bytes
        if before.fetched_bytes + fetched > counters.fetched_bytes:
            self._shared.state.fetched_at = now
        totals = reader.hits, reader.misses, fetched, engine.requests, engine.throttled
        for name, value in zip(TOTALS, totals, strict=True):
            setattr(counters, name, getattr(before, name) + value)
        self._pace.add(now, Progress(bytes=fetched))
        counters.bytes_per_second = round(self._pace.rate)
        counters.in_flight = engine.load().in_flight
        counters.busy_seconds = before.busy_seconds + thread_time()
        counters.failed, counters.stale = len(reader.failures.latest), len(reader.failures.stale)
        counters.unreadable = next(iter(reader.failures.lasting), -1) + 1
        counters.refused = reader.failures.is_refused or reader.store.credential.has_expired()
        counters.waiting, counters.waited_seconds = len(self._waiting), 0
        if oldest := next(iter(self._waiting.values()), None):
            counters.waiting_for = self._why(oldest).encode()[: Counters.waiting_for.size]
            counters.waited_seconds = now - oldest.since

    def _why(self, waiting: _Waiting) -> str:
        engine, inode = self._reader.engine, HEADER.unpack_from(waiting.slot)[3]
        if engine.is_throttled:
            return "Storage is throttling requests."
        if engine.limiter.pacer.free_at > monotonic():
            return "--max-requests or --max-bandwidth is holding requests back."
        path = self._reader.index.path(self._shared.inodes.position(inode))
        failure = f" The last failure was: {engine.last_error}" if engine.last_error else ""
        return f"Storage has not delivered {path!r}.{failure}"

    def _tell_status(self, unique: int, room: int) -> None:
        self._publish()
        device, label = self._shared.device, as_label(self._status())
        if not room:
            reply(device, unique, protocol.XATTR_SIZE.pack(len(label)))
        elif room < len(label):
            reply(device, unique, error=errno.ERANGE)
        else:
            reply(device, unique, label)

    def _status(self) -> MountStatus:
        prepared, shared, lacking = self._prepared, self._shared, self._reader.names.lacking
        mount, request, source = prepared.mount, prepared.request, prepared.request.source
        causes = prepared.left_out + Counter(error.cause.value for error in lacking.values())
        processes = *shared.servers, *shared.fetchers
        sums = {name: sum(getattr(each, name) for each in processes) for name in TOTALS + GAUGES}
        sums["failed"] += prepared.left_out.total()
        slowest = max(shared.fetchers, key=lambda counters: counters.waited_seconds)
        needs_storage = self._fill.state not in ("complete", "bound")
        is_refused = bool(sums.pop("refused")) and needs_storage
        expires_at = prepared.expires_at
        unreadable = max(counters.unreadable for counters in shared.fetchers)
        return MountStatus(
            mountpoint=mount.mountpoint,
            source=source.url,
            dataset=source.dataset,
            digest=source.digest,
            shard=request.shard,
            files=len(prepared.index),
            bytes=self._bytes,
            confirmed=self._bytes is not None,
            present=len(prepared.index) - len(lacking),
            absent=causes[Cause.NOT_FOUND],
            unusable=causes.total() - causes[Cause.NOT_FOUND],
            allowed_missing=self._allowed_missing,
            unreadable=prepared.index.path(unreadable - 1) if unreadable else None,
            refused=is_refused,
            expires_at=expires_at if needs_storage and expires_at < math.inf else None,
            fingerprint=request.fingerprint,
            narrowing=request.narrowing,
            fill=self._fill.state,
            fill_error=self._fill.error,
            filled=self._reader.ahead.filled,
            cache_dir=mount.options.cache_dir,
            waited_seconds=round(slowest.waited_seconds, 1),
            waiting_for=slowest.waiting_for.decode(errors="ignore") if slowest.waiting else None,
            fetchers=shared.state.fetchers,
            request=prepared.identity,
            pid=os.getppid(),
            log=mount.log,
            order_file=mount.own_file(".order"),
            hold=read_hold(mount.own_file(HOLD)),
            limit=mount.options.take or mount.options.sample,
            is_shard_automatic=mount.options.shard == "auto",
            versions=self._versions,
            **sums,
        )


def _attribute(request: memoryview, length: int) -> bytes:
    return bytes(request[protocol.XATTR_NAME : length - 1])


def _log_failure(task: asyncio.Future[None]) -> None:
    if not task.cancelled() and (error := task.exception()):
        log.error("Work behind the mount failed unexpectedly.", exc_info=error)


def _has_given_up(thread: int) -> bool:
    """Whether it has ended, or has got Ctrl-C or a fatal signal, which shows as SIGKILL.

    Other signals must not fail a read: through `mmap`, that would be a SIGBUS.
    """
    try:
        os.getpgid(thread)  # /proc may hide it
        with open(f"/proc/{thread}/status", errors="replace") as file:
            fields = dict(line.partition(":\t")[::2] for line in file)
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    own, common, blocked = (int(fields[name], 16) for name in ("SigPnd", "ShdPnd", "SigBlk"))
    stopping = 1 << signal.SIGKILL - 1 | 1 << signal.SIGINT - 1
    return fields["State"].startswith("Z") or bool((own | common) & ~blocked & stopping)

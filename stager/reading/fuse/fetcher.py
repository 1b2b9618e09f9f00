"""Answers the requests that wait for storage. Each is a task, so a slow one holds up no other."""

import asyncio
import errno
import os
import signal
import threading
from collections import deque
from collections.abc import Callable
from time import monotonic, thread_time
from typing import NamedTuple

from stager.progress import Pace, Progress, log
from stager.reading.fuse import protocol
from stager.reading.fuse.protocol import HEADER, reply
from stager.reading.fuse.shared import OPENED, Counters, Shared
from stager.reading.reader import Reader
from stager.threads import cancel_and_wait

PUBLISH_SECONDS = 0.1
_LOOK_SECONDS = 0.3  # between looks at the callers that wait
_UNSEEN_CALLER_SECONDS = 1.0


class _Waiting(NamedTuple):
    slot: memoryview
    task: asyncio.Task[None]
    since: float


class Fetcher:
    def __init__(
        self, shared: Shared, number: int, reader: Reader, label: Callable[[], bytes]
    ) -> None:
        """`label` gives the mount's status."""
        self._label = label
        self._shared = shared
        self._queue = shared.queues[number]
        self._counters = shared.fetchers[number]
        self._before = Counters.from_buffer_copy(self._counters)  # what predecessors have done
        self._reader = reader
        self._pace = Pace()
        self._looked_at = 0.0
        self._loop = asyncio.get_running_loop()
        self._waiting: dict[int, _Waiting] = {}  # by the request's number, the oldest first
        self._interrupted: deque[int] = deque(maxlen=protocol.WAITING_READS)

    async def run(self) -> None:
        """Until it is cancelled. What waits then is left for a successor."""
        self._begin(self._queue.take_over(), self._before.waited_seconds)
        self._listen()
        try:
            while True:
                self.publish()
                await asyncio.sleep(PUBLISH_SECONDS)
                self._release_interrupted()
                self._condemn_corrupt()
        finally:
            self._loop.remove_reader(self._queue.output)
            await cancel_and_wait(*(waiting.task for waiting in self._waiting.values()))

    def publish(self) -> None:
        """Bring this process's counters up to date."""
        counters, before, reader, now = self._counters, self._before, self._reader, monotonic()
        fetched = before.fetched_bytes + reader.blocks.fetched_bytes
        if fetched > counters.fetched_bytes:
            self._shared.state.fetched_at = now
        counters.fetched_bytes = fetched
        if counters.misses < before.misses + reader.misses:
            counters.is_full = False
        self._pace.add(now, Progress(bytes=fetched))
        counters.bytes_per_second = round(self._pace.rate)
        counters.requests = before.requests + reader.engine.requests
        counters.throttled = before.throttled + reader.engine.throttled
        counters.in_flight = reader.engine.load().in_flight
        counters.hits, counters.misses = before.hits + reader.hits, before.misses + reader.misses
        counters.busy_seconds = before.busy_seconds + thread_time()
        counters.failed = len(reader.failures.by_position)
        counters.waiting, counters.waited_seconds = len(self._waiting), 0
        if oldest := next(iter(self._waiting.values()), None):
            counters.waiting_for = self._hindrance(oldest).encode()[: Counters.waiting_for.size]
            counters.waited_seconds = now - oldest.since

    def _hindrance(self, waiting: _Waiting) -> str:
        engine, inode = self._reader.engine, HEADER.unpack_from(waiting.slot)[3]
        if engine.is_throttled:
            return "Storage is throttling requests."
        if engine.gate.pacer.free_at > monotonic():
            return "--max-requests or --max-bandwidth is holding requests back."
        path = self._reader.index.path(self._shared.inodes.position(inode))
        failure = f" The last failure was: {engine.last_error}" if engine.last_error else ""
        return f"Storage has not delivered {path!r}.{failure}"

    def _listen(self) -> None:
        self._loop.add_reader(self._queue.output, self._receive)

    def _receive(self) -> None:
        self._begin(self._queue.take())
        if not self._queue.free:
            self._loop.remove_reader(self._queue.output)
            self._loop.call_later(PUBLISH_SECONDS, self._listen)

    def _begin(self, slots: list[memoryview], waited: float = 0) -> None:
        for slot in slots:
            _, opcode, unique, inode = HEADER.unpack_from(slot)
            if opcode == OPENED:
                self._reader.opened(self._shared.inodes.position(inode))
            elif opcode == protocol.INTERRUPT:
                self._interrupted += protocol.INTERRUPTED.unpack_from(slot)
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
        inodes = self._shared.inodes
        position = inodes.position(inode)
        try:
            if opcode == protocol.READ:
                body = await self._reader.read(position, *protocol.RANGE.unpack_from(slot))
            else:
                await self._reader.size(position)
                body = inodes.attributes(inode) or b""
        except Exception as error:
            if not (code := getattr(error, "errno", None)):
                log.exception("A read failed unexpectedly.")
            self._condemn_corrupt()
            self._end(unique, error=code or errno.EIO)
        else:
            self._end(unique, body)

    def _end(self, unique: int, body: bytes | memoryview = b"", error: int = 0) -> None:
        reply(self._shared.device, unique, body, error)
        self._queue.release(self._waiting.pop(unique).slot)

    def _tell_status(self, unique: int, room: int) -> None:
        self.publish()
        device, label = self._shared.device, self._label()
        if not room:
            reply(device, unique, protocol.XATTR_SIZE.pack(len(label)))
        elif room < len(label):
            reply(device, unique, error=errno.ERANGE)
        else:
            reply(device, unique, label)

    def _release_interrupted(self) -> None:
        """The kernel tells of few interrupts, and never of which signal, so look at the callers."""
        if (now := monotonic()) < self._looked_at + _LOOK_SECONDS:
            return
        self._looked_at = now
        for unique, (slot, task, since) in list(self._waiting.items()):
            if now - since < _LOOK_SECONDS:
                break
            if thread := protocol.CALLER.unpack_from(slot)[0]:
                gives_up = _has_given_up(thread)
            else:
                gives_up = now - since > _UNSEEN_CALLER_SECONDS and unique in self._interrupted
            if gives_up:
                task.cancel()
                self._end(unique, error=errno.EINTR)

    def _condemn_corrupt(self) -> None:
        """Parts of such a file have been served, and the kernel must not serve them again."""
        shared = self._shared
        for position in self._reader.checks.corrupt:
            if not shared.corrupt[position]:
                shared.corrupt[position] = True
                place = shared.device, shared.inodes.of_file(position)
                threading.Thread(target=protocol.drop_pages, args=place, daemon=True).start()


def refuse_waiting(shared: Shared, number: int) -> None:
    """For a fetcher that cannot start."""
    queue = shared.queues[number]
    slots = queue.take_over()
    while slots := slots or queue.take():
        slot = slots.pop()
        _, opcode, unique, _ = HEADER.unpack_from(slot)
        if opcode in (protocol.READ, protocol.GETATTR, protocol.GETXATTR):
            reply(shared.device, unique, error=errno.EIO)
        queue.release(slot)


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

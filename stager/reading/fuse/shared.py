"""What a mount's processes have in common. It is made before they are forked, and outlives each."""

import contextlib
import ctypes
import fcntl
import mmap
import os
from typing import TypeVar

from stager.linux import usable_cores
from stager.reading.ahead import LARGEST_REQUEST
from stager.reading.checks import shared_numbers
from stager.reading.fuse.protocol import WAITING_READS, Inodes
from stager.reading.index import Index
from stager.units import MIB

RECORD = 64  # bytes: as much of a request as a fetcher needs
LOGGED_READS = 1 << 14
# The status has the sum of each over all fetchers. The first few go on from a predecessor's.
TOTALS = "hits", "misses", "fetched_bytes", "requests", "throttled"
GAUGES = "bytes_per_second", "in_flight", "failed", "stale", "refused", "waiting"
_TAKEN_AT_ONCE = 32
_MOST_SERVERS, _MOST_FETCHERS = 16, 8

T = TypeVar("T", bound=ctypes.Structure)


class Counters(ctypes.Structure):
    """One process's. Only it writes them."""

    _fields_ = (
        *((name, ctypes.c_int64) for name in TOTALS + GAUGES),
        ("unreadable", ctypes.c_int64),  # 1 more than the position of such a file
        ("busy_seconds", ctypes.c_double),
        ("waited_seconds", ctypes.c_double),
        ("waiting_for", ctypes.c_char * 456),
    )


class State(ctypes.Structure):
    _fields_ = (
        ("fetchers", ctypes.c_int64),  # among which the files are divided
        ("total_bytes", ctypes.c_int64),  # 0 until every name is confirmed
        ("may_add_fetchers", ctypes.c_bool),
        ("fetched_at", ctypes.c_double),  # when storage was last needed, on the monotonic clock
        ("reads", ctypes.c_int64),  # that have been put in the `read_log`
    )


def _shared(kind: type[T]) -> T:
    return kind.from_buffer(mmap.mmap(-1, ctypes.sizeof(kind)))


def claim_pages(memory: mmap.mmap) -> None:
    """Map them into this process now. A kill during a page fault would lose the request."""
    for start in range(0, len(memory), mmap.PAGESIZE):
        memory[start] = memory[start]


class Queue:
    """The requests that are passed to one fetcher.

    One system call moves a request from the pipe to a slot of shared memory, where it stays until
    it is answered. So there is no moment at which a kill could lose it.
    """

    def __init__(self) -> None:
        self.output, self.input = os.pipe()
        os.set_blocking(self.output, False)
        with contextlib.suppress(OSError):  # a user's pipes may be limited
            fcntl.fcntl(self.input, fcntl.F_SETPIPE_SZ, MIB)
        self._memory = mmap.mmap(-1, 4 * WAITING_READS * RECORD)
        self.free: list[memoryview] = []

    def take_over(self) -> list[memoryview]:
        """Call once in each fetcher. Returns the requests that the last one left."""
        claim_pages(self._memory)
        whole = memoryview(self._memory)
        slots = [whole[start : start + RECORD] for start in range(0, len(whole), RECORD)]
        self.free = [slot for slot in slots if not any(slot)]
        return [slot for slot in slots if any(slot)]

    def take(self) -> list[memoryview]:
        slots = self.free[-_TAKEN_AT_ONCE:]
        try:
            count = os.readv(self.output, slots) // RECORD
        except BlockingIOError:
            return []
        self.free[-_TAKEN_AT_ONCE:] = slots[count:]
        return slots[:count]

    def release(self, slot: memoryview) -> None:
        slot[:] = bytes(RECORD)
        self.free.append(slot)


class Shared:
    def __init__(self, device: int, index: Index, source: str) -> None:
        self.device = device
        self.index = index
        self.inodes = Inodes(index, source)
        self.state = _shared(State)
        self.state.fetchers, self.state.total_bytes = 1, index.total_bytes() or 0
        self.corrupt = mmap.mmap(-1, len(index) + 1)  # 1 where a file has failed its checksum
        self.served = shared_numbers(len(index))  # so that no kill spares a file its checksum
        # A ring of the files last read, so that each fetcher sees the whole order of reading.
        # It needs no lock: an entry that two servers both write costs only a little reading ahead.
        self.read_log = shared_numbers(LOGGED_READS)
        self._owners = mmap.mmap(-1, len(index) + 1)  # a fetcher's number plus 1, once a read waits
        cores = usable_cores()
        self.servers = [_shared(Counters) for _ in range(min(cores, _MOST_SERVERS))]
        self.fetchers = [_shared(Counters) for _ in range(min(cores, _MOST_FETCHERS))]
        self.queues = [Queue() for _ in self.fetchers]
        self._stripe = 1  # files in a row that one fetcher takes
        if index.has_packs and self.state.total_bytes:  # neighbours share their requests
            self._stripe = max(1, LARGEST_REQUEST * len(index) // self.state.total_bytes)

    def fetcher_of(self, position: int) -> int:
        """Each file has one, which alone fetches it, and so sees all the reads that wait for it."""
        if owner := self._owners[position]:
            return owner - 1
        number: int = self.index.slots[position] // self._stripe % self.state.fetchers
        return number if number and self.index.size(position) is not None else 0

    def assign(self, position: int) -> int:
        """The file's fetcher, from now on: it cannot check a file of which it sees only a part."""
        number = self.fetcher_of(position)
        self._owners[position] = number + 1
        return number

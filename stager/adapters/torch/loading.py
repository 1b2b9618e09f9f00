"""Fetching the chosen tensors' bytes into the memory of a CPU or a GPU."""

import asyncio
import contextlib
import ctypes
import mmap
import os
import re
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from time import monotonic

import torch

from stager.adapters.torch.headers import TensorInfo
from stager.engine.jobs import RANGE_SIZE, Job, range_size, ranges
from stager.engine.reads import SlotWorker
from stager.engine.workers import Workers
from stager.linux import memory_file, usable_cores
from stager.selection.entry import Entry
from stager.sources.subset import Subset
from stager.storage.base import RequestError
from stager.storage.blob import LONGEST_HASHED
from stager.storage.urls import scheme_of
from stager.threads import Budget, task_group
from stager.units import KIB, MIB

Weight = tuple[str, torch.Tensor]
Headers = list[tuple[Entry, list[TensorInfo]]]

_SLOTS_PER_CORE = 48  # of 8 MiB
_MOST_SLOTS = 512
_MOST_COPIERS = 16
_SMALLEST_POOLED = 2 * MIB  # a huge page
_POOL_UNIT = 64 * KIB  # a whole number of pages on any machine


def _groups(tensors: list[TensorInfo], most: int) -> Iterator[list[TensorInfo]]:
    """A large tensor alone, or small ones that lie side by side and fit in one request."""
    group: list[TensorInfo] = []
    for tensor in tensors:
        follows = group and tensor.start == group[-1].start + group[-1].size
        if group and not (follows and tensor.start + tensor.size - group[0].start <= most):
            yield group
            group = []
        group.append(tensor)
    if group:
        yield group


def _huge_pages(size: int) -> mmap.mmap:
    pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):  # a kernel may have none
        pages.madvise(mmap.MADV_HUGEPAGE)
    return pages


class _Pool:
    """Memory for CPU tensors, in which those that the caller has dropped make room for the next.

    The kernel clears a new page before its first use, and that costs as much as decrypting it.
    """

    def __init__(self, size: int) -> None:
        self._pages = _huge_pages(size)
        self._taken = bytearray(size // _POOL_UNIT)
        self._is_closed = False

    def allocate(self, size: int) -> torch.Tensor:
        """It takes the first gap that fits, so that few pages are ever touched."""
        units = -(-size // _POOL_UNIT)
        if (first := self._taken.find(bytes(units))) < 0:
            return torch.frombuffer(_huge_pages(size), dtype=torch.uint8)
        self._taken[first : first + units] = b"\1" * units
        view = memoryview(self._pages)[first * _POOL_UNIT :][:size]  # the tensor keeps it alive
        weakref.finalize(view, self._release, first, units).atexit = False
        return torch.frombuffer(view, dtype=torch.uint8)

    def _release(self, first: int, units: int) -> None:
        self._taken[first : first + units] = bytes(units)
        if self._is_closed:
            self._pages.madvise(mmap.MADV_DONTNEED, first * _POOL_UNIT, units * _POOL_UNIT)

    def close(self) -> None:
        """Give the kernel back all but the tensors that the caller keeps."""
        self._is_closed = True
        for gap in re.finditer(b"\0+", bytes(self._taken)):
            self._release(gap.start(), len(gap[0]))


def _writable(tensor: torch.Tensor) -> memoryview:
    """The bytes of a flat tensor on the CPU, for as long as that lives."""
    return memoryview((ctypes.c_ubyte * len(tensor)).from_address(tensor.data_ptr())).cast("B")


class Loader:
    """The parent receives into a CPU tensor itself. Other bytes pass through a shared slot."""

    def __init__(self, subset: Subset, device: torch.device, processes: int | None) -> None:
        slots = min(_MOST_SLOTS, _SLOTS_PER_CORE * (processes or usable_cores()))
        self.arrived: deque[Weight] = deque()
        self.has_news = asyncio.Event()
        self._bunch = slots * RANGE_SIZE // 8  # bytes that are handed over at once
        self._budget = Budget(slots * RANGE_SIZE - self._bunch)  # of those not yet handed over
        self._subset = subset
        self._device = device
        self._pool = _Pool(slots * RANGE_SIZE)
        self._free: asyncio.LifoQueue[int] = asyncio.LifoQueue()
        for number in reversed(range(slots)):
            self._free.put_nowait(number)
        self._targets: dict[int, Callable[[], list[torch.Tensor]]] = {}  # of each slot's bytes
        self._pinned: set[int] = set()  # the addresses of slots
        self._copying = ThreadPoolExecutor(min(_MOST_COPIERS, usable_cores()), "stager")
        self._fd = memory_file("stager-weights")
        os.ftruncate(self._fd, slots * RANGE_SIZE)
        engine, store = subset.engine, subset.store
        places = self._places if device.type == "cpu" else None
        self._own = SlotWorker(self._fd, engine, store, places)
        in_worker = partial(SlotWorker, self._fd)
        self._workers = Workers(engine, store, self._own, in_worker, processes, [self._fd])
        self._received = 0

    def close(self) -> None:
        self._copying.shutdown()  # a copy may be locking a slot, or reading one
        for address in self._pinned:
            torch.cuda.cudart().cudaHostUnregister(address)  # type: ignore[no-untyped-call]
        self._pool.close()
        os.close(self._fd)

    def take(self) -> deque[Weight]:
        weights = deque([self.arrived.popleft()])
        size = weights[0][1].nbytes
        while self.arrived and size + self.arrived[0][1].nbytes <= self._bunch:
            weights.append(self.arrived.popleft())
            size += weights[-1][1].nbytes
        self._budget.give_back(size)
        return weights

    async def run(self, files: Headers) -> None:
        total, started = sum(t.size for _, tensors in files for t in tensors), monotonic()

        def seconds_left() -> float:
            return (monotonic() - started) * (total - self._received) / max(1, self._received)

        await self._workers.run(self._load_all(files), seconds_left)

    async def _load_all(self, files: Headers) -> None:
        pacer = self._subset.engine.limiter.pacer
        async with task_group() as tasks:
            for entry, tensors in files:
                for group in _groups(tensors, range_size(pacer)):
                    await self._budget.take(sum(tensor.size for tensor in group))
                    tasks.create_task(self._load(entry, group))

    async def _load(self, entry: Entry, group: list[TensorInfo]) -> None:
        @cache  # allocated when the first bytes come, so that waiting requests hold no memory
        def buffers() -> list[torch.Tensor]:
            return [self._allocate(info.size) for info in group]

        def targets(start: int, end: int) -> list[torch.Tensor]:
            parts = (
                data[max(0, start - info.start) : max(0, end - info.start)]
                for info, data in zip(group, buffers(), strict=True)
            )
            return [part for part in parts if len(part)]

        span = group[0].start, group[-1].start + group[-1].size
        # The file's MD5 cannot be compared, so without TLS each range must bring its own.
        most = LONGEST_HASHED if scheme_of(self._subset.store.url) == "http" else RANGE_SIZE
        async with task_group() as tasks:
            for start, end in ranges([span], self._subset.engine.limiter.pacer, most=most):
                slot = await self._free.get()
                self._targets[slot] = partial(targets, start, end)
                tasks.create_task(self._fetch(entry, slot, start, end))
        for info, data in zip(group, buffers(), strict=True):
            tensor = data.view(getattr(torch, info.dtype)).view(info.torch_shape)
            self.arrived.append((info.name, tensor))
        self.has_news.set()

    def _allocate(self, size: int) -> torch.Tensor:
        if self._device.type == "cpu" and size >= _SMALLEST_POOLED:
            return self._pool.allocate(size)
        return torch.empty(size, dtype=torch.uint8, device=self._device)

    async def _fetch(self, entry: Entry, slot: int, start: int, end: int) -> None:
        job = Job([entry._replace(row=slot)], start, end - start)
        with self._subset.ending_on_failure(entry):
            async for (outcome,) in self._workers.do([job]):
                if isinstance(outcome, RequestError):
                    raise outcome
                if outcome:
                    copy = self._copying.submit(self._copy, slot, self._targets[slot]())
                    await asyncio.wrap_future(copy)
        self._received += end - start
        del self._targets[slot]
        self._free.put_nowait(slot)

    def _places(self, slot: int) -> list[memoryview]:
        return list(map(_writable, self._targets[slot]()))

    def _copy(self, slot: int, targets: list[torch.Tensor]) -> None:
        """On a thread, so that it overlaps the fetch."""
        data = torch.frombuffer(self._own.slot(slot), dtype=torch.uint8)
        if self._device.type == "cuda" and data.data_ptr() not in self._pinned:
            with torch.cuda.device(self._device):
                cudart = torch.cuda.cudart()  # type: ignore[no-untyped-call]
                torch.cuda.check_error(cudart.cudaHostRegister(data.data_ptr(), len(data), 0))
            self._pinned.add(data.data_ptr())
        for target in targets:
            target.copy_(data[: len(target)])
            data = data[len(target) :]

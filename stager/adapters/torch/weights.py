"""Weights from safetensors files straight into tensors, with nothing on the disk."""

import asyncio
import contextlib
import ctypes
import json
import mmap
import os
import re
import weakref
from collections import deque
from collections.abc import AsyncGenerator, Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from time import monotonic
from typing import Any

import torch

from stager.adapters.torch.headers import TensorInfo, header_end, read_header
from stager.blocking import iterate
from stager.engine.engine import Engine
from stager.engine.jobs import RANGE_SIZE, Job, range_size, ranges
from stager.engine.reads import SlotWorker, read_chunks, read_entry, read_range
from stager.engine.workers import Workers
from stager.errors import StagerError, UsageError
from stager.files import Place
from stager.linux import memory_file, usable_cores
from stager.options import Options, WeightsOptions
from stager.progress import log
from stager.redaction import redact
from stager.selection.entry import Entry
from stager.selection.model_parts import parts_of_incomplete_models
from stager.sources.name_lists import ExactNames
from stager.sources.session import Session
from stager.sources.subset import Subset
from stager.storage.base import RequestError
from stager.storage.blob import LONGEST_HASHED
from stager.storage.urls import scheme_of
from stager.threads import Budget, cancel_and_wait, task_group
from stager.units import KIB, MIB

Choice = Callable[[str, tuple[int, ...]], bool | slice]
Weight = tuple[str, torch.Tensor]
Headers = list[tuple[Entry, list[TensorInfo]]]

_FIRST_READ = 16 * KIB  # holds the header of most files
_INDEX = re.compile(r"\.safetensors\.index(\.\w+)?\.json$")
_SLOTS_PER_CORE = 48  # of 8 MiB
_MOST_SLOTS = 512
_MOST_COPIERS = 16
_SMALLEST_POOLED = 2 * MIB  # a huge page
_POOL_UNIT = 64 * KIB  # a whole number of pages on any machine


def stream_weights(
    source: Place,
    files: Place | Iterable[Any] | None = None,
    tensors: Choice | None = None,
    device: str | int | torch.device = "cpu",
    **keywords: Any,
) -> Iterator[Weight]:
    """Yield (name, tensor) from the selected safetensors files, in the order of arrival.

    `tensors(name, shape)` gives False, True, or a slice of the first dimension to fetch. It also
    takes `processes`, and the selection and connection keywords of `download`.
    """
    options = Options(WeightsOptions, keywords).replace(files=files)
    if not (tensors is None or callable(tensors)):
        raise UsageError("`tensors` takes a function, such as lambda name, shape: name in wanted.")
    try:  # this also names the current GPU, which is another one on another thread
        place = torch.empty(1, device=device).device
    except (AssertionError, ImportError, RuntimeError, TypeError) as error:
        cause = str(error).partition("\n")[0]
        raise UsageError(
            f"torch cannot use the device {device!r} ({cause}). Give 'cpu', or a GPU that it sees."
        ) from None
    arrivals = _stream(source, options, tensors or (lambda *_: True), place)
    return _one_by_one(iterate(arrivals, must_close=True))


def _one_by_one(arrivals: Generator[deque[Weight], None, None]) -> Iterator[Weight]:
    """Tensors cross between the threads in bunches, since a busy loop is slow to answer."""
    with contextlib.closing(arrivals):
        for weights in arrivals:
            while weights:
                # Else, once dropped, it is filled again before the caller's stream has read it.
                if weights[0][1].is_cuda:
                    weights[0][1].record_stream(torch.cuda.current_stream(weights[0][1].device))
                yield weights.popleft()


async def _stream(
    source: Place, options: Options, choose: Choice, device: torch.device
) -> AsyncGenerator[deque[Weight], None]:
    async with Session(options) as session:
        index = os.fspath(options.files) if isinstance(options.files, str | os.PathLike) else ""
        file_of: dict[str, str] = {}
        if index.partition("?")[0].endswith(".index.json"):
            file_of = await _read_index(session, source, index)
            options = options.replace(files=sorted(set(file_of.values())))
        subset = await session.open_subset(source, options)
        headers = await _read_headers(subset)
        _compare_with_index(headers, file_of)
        wanted = _choose(headers, choose)
        with contextlib.closing(_Loader(subset, device, options.processes)) as loader:
            loading = asyncio.create_task(loader.run(wanted))
            loading.add_done_callback(lambda _: loader.has_news.set())
            try:
                while loader.arrived or not loading.done():
                    if loader.arrived:
                        yield loader.take()
                    else:
                        loader.has_news.clear()
                        await loader.has_news.wait()
                loading.result()
            finally:
                await cancel_and_wait(loading)


async def _read_index(session: Session, source: Place, index: str) -> dict[str, str]:
    """Each tensor's file. Like any list, `index` is a local file or a URL; else it is in SOURCE."""
    if scheme_of(index) or os.path.exists(index):
        text = (await session.open_file(index, Engine(session.limiter))).read()
        file_of = _weight_map(text, "")
    else:
        only_it = Options(WeightsOptions, {}).replace(files=ExactNames([Entry(index)]))
        subset = await session.open_subset(source, only_it)
        (entry,) = await subset.all_entries()
        file_of = await _index_in(subset, entry)
    if not file_of:
        raise UsageError(f"{redact(index)} has no weight_map, so it is no model's index.")
    return file_of


async def _index_in(subset: Subset, entry: Entry) -> dict[str, str]:
    with subset.ending_on_failure(entry):
        chunks = [chunk async for chunk in read_chunks(subset.engine, subset.store, entry)]
    return _weight_map(b"".join(chunks), entry.path[: entry.path.rfind("/") + 1])


def _weight_map(text: bytes, folder: str) -> dict[str, str]:
    try:
        return {name: folder + file for name, file in json.loads(text)["weight_map"].items()}
    except (ValueError, LookupError, TypeError, AttributeError):
        return {}


def _compare_with_index(files: Headers, file_of: dict[str, str]) -> None:
    held = {entry.path: {tensor.name for tensor in tensors} for entry, tensors in files}
    for name, file in file_of.items():
        if file in held and name not in held[file]:
            raise UsageError(f"{file} lacks {name!r}, so the index is another model's.")


async def _read_headers(subset: Subset) -> Headers:
    """Each entry comes pinned to the version whose header was read."""
    entries, named = await subset.all_entries(), set[str]()
    # A model's folder also holds its config and its tokenizer.
    if subset.names is None or _INDEX.search(subset.source.file or ""):
        indexes = [entry for entry in entries if _INDEX.search(entry.path)]
        entries = [entry for entry in entries if entry.path.endswith(".safetensors")]
        if not entries and subset.selection.shard is None:
            raise UsageError(
                f"No .safetensors file is selected in {subset.store.url}. Give the model's folder "
                "as the source, and any index as `files`."
            )
        named = await _require_all_parts({entry.path for entry in entries}, indexes, subset)

    async def read(entry: Entry) -> tuple[Entry, list[TensorInfo]]:
        engine, store = subset.engine, subset.store
        with subset.ending_on_failure(entry):
            head, found = await read_range(engine, store, entry, 0, _FIRST_READ, urgent=True)
            entry = entry._replace(size=found.size, etag=found.etag)
            if (end := header_end(head, found.size, entry.path)) > len(head):
                head += await read_entry(engine, store, entry, len(head), end - len(head))
        return entry, read_header(head[:end], found.size, entry.path)

    async with task_group() as group:
        reading = [group.create_task(read(entry)) for entry in entries]
    files = [task.result() for task in reading]
    if lacking := named - {tensor.name for _, tensors in files for tensor in tensors}:
        # Some published indexes name a tied tensor, which no file holds.
        log.warning("The model's index names %r, which none of its files holds.", min(lacking))
    return files


async def _require_all_parts(names: set[str], indexes: list[Entry], subset: Subset) -> set[str]:
    """Each part of a model must be there, unless the selection leaves it out.

    Returns the tensors that the model's index expects in these files.
    """
    selection = subset.selection
    if selection.take or selection.sample or selection.nodes > 1:
        return set()
    needed, tensors = set(parts_of_incomplete_models(names)), set[str]()
    for index in indexes:
        with contextlib.suppress(StagerError):  # nobody has asked for it
            file_of = await _index_in(subset, index)
            if not names.isdisjoint(file_of.values()):  # else it is an old one
                needed.update(file_of.values())
                tensors.update(name for name, file in file_of.items() if file in names)
    if lacking := min(filter(selection.glob_filter(), needed - names), default=None):
        raise UsageError(
            f"{subset.store.url} lacks {lacking!r}, which is a part of its model. Upload it, "
            "or choose the files with `files`."
        )
    return tensors


def _choose(files: Headers, choose: Choice) -> Headers:
    file_of: dict[str, str] = {}
    chosen = []
    for entry, tensors in files:
        wanted = []
        for tensor in tensors:
            choice = choose(tensor.name, tensor.shape)
            if not isinstance(choice, slice) and choice not in (True, False):
                raise UsageError(f"`tensors` must give True, False or a slice, not {choice!r}.")
            if not choice:
                continue
            if file_of.setdefault(tensor.name, entry.path) != entry.path:
                raise UsageError(
                    f"{file_of[tensor.name]} and {entry.path} both hold {tensor.name!r}. Choose "
                    "the files of one model with `files` or `include`."
                )
            if not hasattr(torch, tensor.dtype):
                raise UsageError(f"{tensor.name!r} is a {tensor.dtype}, which needs a newer torch.")
            wanted.append(tensor.rows(choice) if isinstance(choice, slice) else tensor)
        chosen.append((entry, wanted))
    return chosen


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


class _Loader:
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

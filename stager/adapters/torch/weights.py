"""Weights from safetensors files straight into tensors, with nothing on the disk."""

import asyncio
import contextlib
import json
import os
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator
from functools import partial
from time import monotonic
from typing import Any, NamedTuple

import torch

from stager.adapters.torch.headers import Stored, header_end, read_header
from stager.adapters.torch.tensor_memory import TensorMemory, writable
from stager.blocking import iterate
from stager.engine.engine import Engine
from stager.engine.jobs import RANGE_SIZE, Job, range_size, ranges
from stager.engine.reads import SlotWorker, read_chunks, read_entry, read_range
from stager.engine.workers import Workers
from stager.errors import CredentialError, StagerError, UsageError
from stager.files import Place, memory_file
from stager.options import Options, WeightsOptions
from stager.selection.entry import Entry
from stager.sources.failures import unusable
from stager.sources.name_lists import ExactNames
from stager.sources.session import Session
from stager.sources.subset import Subset
from stager.storage.base import RequestError
from stager.storage.urls import redact, scheme_of
from stager.threads import Budget, cancel_and_wait, task_group, usable_cores
from stager.units import KIB

Choice = Callable[[str, tuple[int, ...]], bool | slice]
Weight = tuple[str, torch.Tensor]

_FIRST_READ = 16 * KIB  # holds the header of most files
_SLOTS_PER_CORE = 48  # of 8 MiB
_MOST_SLOTS = 512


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
    place = torch.device(device)
    if place.type == "cuda" and place.index is None:  # another thread has another current device
        place = torch.device("cuda", torch.cuda.current_device())
    return iterate(_stream(source, options, tensors or (lambda *_: True), place))


async def _stream(
    source: Place, options: Options, choose: Choice, device: torch.device
) -> AsyncGenerator[Weight, None]:
    async with Session(options) as session:
        index = os.fspath(options.files) if isinstance(options.files, str | os.PathLike) else ""
        homes: dict[str, str] = {}
        if index.partition("?")[0].endswith(".index.json"):
            homes = await _read_index(session, source, index)
            options = options.replace(files=sorted(set(homes.values())))
        subset = await session.open_subset(source, options)
        headers = await _read_headers(subset)
        _compare_with_index(headers, homes)
        wanted = _choose(headers, choose)
        with contextlib.closing(_Loader(subset, device, options.processes)) as loader:
            loading = asyncio.create_task(loader.run(wanted))
            loading.add_done_callback(lambda _: loader.arrived.put_nowait(None))
            try:
                while weight := await loader.arrived.get():
                    loader.budget.give_back(weight[1].nbytes)
                    yield weight
                loading.result()
            finally:
                await cancel_and_wait(loading)


async def _read_index(session: Session, source: Place, index: str) -> dict[str, str]:
    """Each tensor's file. Like any list, `index` is a local file or a URL; else it is in SOURCE."""
    folder = ""
    if scheme_of(index) or os.path.exists(index):
        text = (await session.open_file(index, Engine(session.gate))).read()
    else:
        only_it = Options(WeightsOptions, {}).replace(files=ExactNames([Entry(index)]))
        (entry,) = await _entries(subset := await session.open_subset(source, only_it))
        with _naming(subset, entry):
            chunks = [chunk async for chunk in read_chunks(subset.engine, subset.store, entry)]
        folder, text = index[: index.rfind("/") + 1], b"".join(chunks)
    try:
        return {name: folder + file for name, file in json.loads(text)["weight_map"].items()}
    except (ValueError, LookupError, TypeError, AttributeError):
        raise UsageError(f"{redact(index)} has no weight_map, so it is no model's index.") from None


def _compare_with_index(files: list[tuple[Entry, list[Stored]]], homes: dict[str, str]) -> None:
    held = {entry.path: {tensor.name for tensor in tensors} for entry, tensors in files}
    for name, file in homes.items():
        if file in held and name not in held[file]:
            raise UsageError(f"{file} lacks {name!r}, so the index is another model's.")


async def _entries(subset: Subset) -> list[Entry]:
    async with contextlib.aclosing(subset.entries().batches()) as batches:
        return [entry async for batch in batches for entry in batch]


@contextlib.contextmanager
def _naming(subset: Subset, entry: Entry) -> Iterator[None]:
    """A model that lacks a file is of no use, so one failure ends the stream."""
    doing = f"read {entry.path!r} from {subset.source.dataset or subset.store.url}"
    if entry.problem:
        raise StagerError(f"Could not {doing}: {unusable(entry).detail}")
    try:
        yield
    except RequestError as error:
        ending = error.ending(doing)
        raise ending if isinstance(ending, CredentialError) else StagerError(str(ending)) from None


async def _read_headers(subset: Subset) -> list[tuple[Entry, list[Stored]]]:
    """Each entry comes pinned to the version whose header was read."""
    entries = await _entries(subset)
    if subset.names is None:  # a model's folder also holds its config and its tokenizer
        entries = [entry for entry in entries if entry.path.endswith(".safetensors")]
        if not entries and subset.selection.shard is None:
            raise UsageError(
                f"No .safetensors file is selected in {subset.store.url}. Give the model's folder "
                "as the source, and any index as `files`."
            )

    async def read(entry: Entry) -> tuple[Entry, list[Stored]]:
        engine, store = subset.engine, subset.store
        with _naming(subset, entry):
            head, found = await read_range(engine, store, entry, 0, _FIRST_READ, urgent=True)
            entry = entry._replace(size=found.size, etag=found.etag)
            if (end := header_end(head, found.size, entry.path)) > len(head):
                head += await read_entry(engine, store, entry, len(head), end - len(head))
        return entry, read_header(head[:end], found.size, entry.path)

    async with task_group() as group:
        reading = [group.create_task(read(entry)) for entry in entries]
    return [task.result() for task in reading]


def _choose(
    files: list[tuple[Entry, list[Stored]]], choose: Choice
) -> list[tuple[Entry, list[Stored]]]:
    homes: dict[str, str] = {}
    chosen = []
    for entry, tensors in files:
        wanted = []
        for tensor in tensors:
            choice = choose(tensor.name, tensor.shape)
            if not isinstance(choice, slice) and choice not in (True, False):
                raise UsageError(f"`tensors` must give True, False or a slice, not {choice!r}.")
            if not choice:
                continue
            if homes.setdefault(tensor.name, entry.path) != entry.path:
                raise UsageError(
                    f"{homes[tensor.name]} and {entry.path} both hold {tensor.name!r}. Choose the "
                    "files of one model with `files` or `include`."
                )
            if not hasattr(torch, tensor.dtype):
                raise UsageError(f"{tensor.name!r} is a {tensor.dtype}, which needs a newer torch.")
            wanted.append(tensor.rows(choice) if isinstance(choice, slice) else tensor)
        chosen.append((entry, wanted))
    return chosen


def _groups(tensors: list[Stored], most: int) -> Iterator[list[Stored]]:
    """A large tensor alone, or small ones that lie side by side and fit in one request."""
    group: list[Stored] = []
    for tensor in tensors:
        follows = group and tensor.start == group[-1].start + group[-1].size
        if group and not (follows and tensor.start + tensor.size - group[0].start <= most):
            yield group
            group = []
        group.append(tensor)
    if group:
        yield group


class _Filling(NamedTuple):
    stored: Stored
    data: torch.Tensor  # its bytes

    def between(self, start: int, end: int) -> torch.Tensor:
        """Those of its bytes that lie in this range of the file."""
        return self.data[max(0, start - self.stored.start) : max(0, end - self.stored.start)]


class _Loader:
    """The parent receives into a CPU tensor itself. Other bytes pass through a shared slot."""

    def __init__(self, subset: Subset, device: torch.device, processes: int | None) -> None:
        slots = min(_MOST_SLOTS, _SLOTS_PER_CORE * (processes or usable_cores()))
        self.arrived: asyncio.Queue[Weight | None] = asyncio.Queue()
        self.budget = Budget(slots * RANGE_SIZE)  # of tensors that the caller has not yet taken
        self._subset = subset
        self._device = device
        self._memory = TensorMemory(device, slots * RANGE_SIZE)
        self._free: asyncio.LifoQueue[int] = asyncio.LifoQueue()
        for number in reversed(range(slots)):
            self._free.put_nowait(number)
        self._pieces: dict[int, list[torch.Tensor]] = {}  # where each slot's bytes belong
        self._pinned: set[int] = set()  # the addresses of slots
        self._fd = memory_file("stager-weights")
        os.ftruncate(self._fd, slots * RANGE_SIZE)
        engine, store = subset.engine, subset.store
        self._own = SlotWorker(
            self._fd, engine, store, self._places if device.type == "cpu" else None
        )
        in_worker = partial(SlotWorker, self._fd)
        self._workers = Workers(engine, store, self._own, in_worker, processes, [self._fd])
        self._received = 0

    def close(self) -> None:
        for address in self._pinned:
            torch.cuda.cudart().cudaHostUnregister(address)  # type: ignore[no-untyped-call]
        self._memory.close()
        os.close(self._fd)

    async def run(self, files: list[tuple[Entry, list[Stored]]]) -> None:
        total, started = sum(t.size for _, tensors in files for t in tensors), monotonic()

        def seconds_left() -> float:
            return (monotonic() - started) * (total - self._received) / max(1, self._received)

        await self._workers.run(self._load_all(files), seconds_left)

    async def _load_all(self, files: list[tuple[Entry, list[Stored]]]) -> None:
        pacer = self._subset.engine.gate.pacer
        async with task_group() as tasks:
            for entry, tensors in files:
                for group in _groups(tensors, range_size(pacer)):
                    await self.budget.take(sum(tensor.size for tensor in group))
                    tasks.create_task(self._load(entry, group))

    async def _load(self, entry: Entry, group: list[Stored]) -> None:
        fillings = [_Filling(stored, self._memory.allocate(stored.size)) for stored in group]
        span = group[0].start, group[-1].start + group[-1].size
        async with task_group() as tasks:
            for start, end in ranges([span], self._subset.engine.gate.pacer):
                slot = await self._free.get()
                pieces = (filling.between(start, end) for filling in fillings)
                self._pieces[slot] = [piece for piece in pieces if len(piece)]
                tasks.create_task(self._fetch(entry, slot, start, end))
        for stored, data in fillings:
            tensor = data.view(getattr(torch, stored.dtype)).view(stored.torch_shape)
            self.arrived.put_nowait((stored.name, tensor))

    async def _fetch(self, entry: Entry, slot: int, start: int, end: int) -> None:
        job = Job([entry._replace(row=slot)], start, end - start)
        with _naming(self._subset, entry):
            async for (outcome,) in self._workers.do([job]):
                if isinstance(outcome, RequestError):
                    raise outcome
                if outcome:
                    await asyncio.to_thread(self._copy, slot)
        self._received += end - start
        del self._pieces[slot]
        self._free.put_nowait(slot)

    def _places(self, slot: int) -> list[memoryview]:
        return list(map(writable, self._pieces[slot]))

    def _copy(self, slot: int) -> None:
        """On a thread, so that it overlaps the fetch."""
        data = torch.frombuffer(self._own.slot(slot), dtype=torch.uint8)
        if self._device.type == "cuda" and data.data_ptr() not in self._pinned:
            with torch.cuda.device(self._device):
                cudart = torch.cuda.cudart()  # type: ignore[no-untyped-call]
                torch.cuda.check_error(cudart.cudaHostRegister(data.data_ptr(), len(data), 0))
            self._pinned.add(data.data_ptr())
        for piece in self._pieces[slot]:
            piece.copy_(data[: len(piece)])
            data = data[len(piece) :]

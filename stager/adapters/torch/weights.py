"""Weights from safetensors files straight into tensors, with nothing on the disk."""

import asyncio
import contextlib
import json
import os
import re
from collections import deque
from collections.abc import AsyncGenerator, Callable, Generator, Iterable, Iterator
from typing import Any

import torch

from stager.adapters.torch.headers import TensorInfo, header_end, read_header
from stager.adapters.torch.loading import Headers, Loader, Weight
from stager.blocking import iterate
from stager.engine.engine import Engine
from stager.engine.reads import read_chunks, read_entry, read_range
from stager.errors import StagerError, UsageError
from stager.files import Place
from stager.options import Options, WeightsOptions
from stager.progress import log
from stager.redaction import redact
from stager.selection.entry import Entry
from stager.selection.model_parts import parts_of_incomplete_models
from stager.sources.name_lists import ExactNames
from stager.sources.open_subset import open_subset
from stager.sources.session import Session
from stager.sources.subset import Subset
from stager.storage.urls import scheme_of
from stager.threads import cancel_and_wait, task_group
from stager.units import KIB

Choice = Callable[[str, tuple[int, ...]], bool | slice]

_FIRST_READ = 16 * KIB  # holds the header of most files
_INDEX = re.compile(r"\.safetensors\.index(\.\w+)?\.json$")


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
        subset = await open_subset(session, source, options)
        headers = await _read_headers(subset)
        _compare_with_index(headers, file_of)
        wanted = _choose(headers, choose)
        with contextlib.closing(Loader(subset, device, options.processes)) as loader:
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
        subset = await open_subset(session, source, only_it)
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

"""What the page of `inspect` shows of a few files: thumbnails, and the tokens in HDF5 shards."""

import asyncio
import concurrent.futures
import hashlib
import io
import json
import math
from base64 import b64encode
from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec
from statistics import median_low
from typing import Any, NamedTuple

from stager.diagnostics.markup import Html, bar_chart, figures, note, table, tag
from stager.engine.reads import read_entry
from stager.errors import StagerError
from stager.selection.entry import Entry
from stager.selection.selection import Selection
from stager.sources.subset import Subset
from stager.storage.base import RequestError
from stager.threads import in_thread
from stager.units import KIB, MIB, format_size, plural

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".gif", ".webp", ".bmp", ".tif", ".tiff")
_FORMATS = ("JPEG", "PNG", "GIF", "WEBP", "BMP", "TIFF")  # some others would run outside programs
_LARGEST_IMAGE = 16 * MIB
_MOST_PIXELS = 64_000_000
_THUMBNAIL_SIDE = 200

SHARD_SUFFIXES = (".h5", ".hdf5")
_PARAMETERS = "data_params.json"
_BLOCK = 128 * KIB
_MOST_FETCHED = 32 * MIB  # of each shard
_LARGEST_CHUNK = 256 * MIB
_RUNS, _RUN_ROWS = 8, 16  # rows are read in runs, since neighbours share a request

_TIMES = " \N{MULTIPLICATION SIGN} "


class FileSample:
    """Up to `count` files with one of `suffixes`, drawn at random but the same every time."""

    def __init__(self, suffixes: tuple[str, ...], count: int) -> None:
        self.total = 0
        self._suffixes = suffixes
        self._count = count
        self._drawn: list[tuple[bytes, Entry]] = []

    def feed(self, batch: list[Entry]) -> None:
        fitting = [entry for entry in batch if entry.path.lower().endswith(self._suffixes)]
        self.total += len(fitting)
        ranked = [(hashlib.blake2s(entry.path.encode()).digest(), entry) for entry in fitting]
        self._drawn = sorted(self._drawn + ranked, key=lambda pair: pair[0])[: self._count]

    @property
    def entries(self) -> list[Entry]:
        return sorted((entry for _, entry in self._drawn), key=lambda entry: entry.path)


def _install(what: str, extra: str) -> Html:
    return note(f"To see {what}, run ", tag("code", f"pip install 'stager[{extra}]'"), ".")


async def show_images(subset: Subset, sample: FileSample) -> list[Html]:
    if not sample.total:
        return []
    if not find_spec("PIL"):
        return [_install("thumbnails", "thumbnails")]
    pictures = []
    for entry in sample.entries:
        jpeg, remark = await _thumbnail(subset, entry)
        source = f"data:image/jpeg;base64,{b64encode(jpeg).decode()}"
        caption = tag("figcaption", tag("div", entry.path), tag("div", remark))
        image = tag("img", src=source, alt=entry.path) if jpeg else ""
        pictures.append(tag("figure", image, caption))
    count = note(f"{len(pictures)} of {plural(sample.total, 'image')}.")
    return [count, tag("div", *pictures, class_="gallery")]


async def _thumbnail(subset: Subset, entry: Entry) -> tuple[bytes, str]:
    """A JPEG and the image's dimensions, or no bytes and the reason."""
    if not entry.size or entry.size > _LARGEST_IMAGE:
        return b"", f"Not fetched: it has {format_size(entry.size or 0)}."
    try:
        data = await read_entry(subset.engine, subset.store, entry, 0, entry.size)
    except RequestError as error:
        return b"", error.detail
    try:
        return await in_thread(_shrink, data)
    except Exception:  # each decoder raises its own kinds
        return b"", "Not a readable image."


def _shrink(data: bytes) -> tuple[bytes, str]:
    from PIL import Image, ImageOps

    image: Image.Image = Image.open(io.BytesIO(data), formats=_FORMATS)
    dimensions = f"{image.width}{_TIMES}{image.height}"
    image.draft(None, (2 * _THUMBNAIL_SIDE, 2 * _THUMBNAIL_SIDE))
    if image.width * image.height > _MOST_PIXELS:
        return b"", f"{dimensions}: too large to show."
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):  # more than 8 bits deep, and would be clipped to white
        image = image.convert("F")
        brightest = image.getextrema()[1]
        scale = 255 / brightest if isinstance(brightest, float) and brightest > 0 else 1
        image = image.point(lambda value: value * scale)
    image = image.convert("RGBA")
    image.thumbnail((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE))
    out = io.BytesIO()
    flat = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    flat.convert("RGB").save(out, "JPEG", quality=80)
    return out.getvalue(), dimensions


class _RangeFile(io.RawIOBase):
    """An entry as a file, for a library on another thread. It fetches only what is read."""

    def __init__(self, subset: Subset, entry: Entry) -> None:
        self._fetch = partial(read_entry, subset.engine, subset.store, entry)
        self._loop = asyncio.get_running_loop()
        self._size = entry.size or 0
        self._position = 0
        self._blocks: dict[int, bytes] = {}

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        start, end = self._position, min(self._size, self._position + len(buffer))
        if end <= start:
            return 0
        numbers = range(start // _BLOCK, (end - 1) // _BLOCK + 1)
        if missing := [number for number in numbers if number not in self._blocks]:
            self._load(range(missing[0], missing[-1] + 1))
        data = b"".join(self._blocks[number] for number in numbers)[start % _BLOCK :][: end - start]
        memoryview(buffer)[: len(data)] = data
        self._position += len(data)
        return len(data)

    def _load(self, numbers: range) -> None:
        if (len(self._blocks) + len(numbers)) * _BLOCK > _MOST_FETCHED:
            raise OSError(f"a sample of it would take more than {format_size(_MOST_FETCHED)}")
        fetch = self._fetch(numbers[0] * _BLOCK, len(numbers) * _BLOCK)
        future = asyncio.run_coroutine_threadsafe(fetch, self._loop)
        while not concurrent.futures.wait([future], 0.2).done:
            if self.closed:  # the loop may be gone, and the library holds a lock meanwhile
                raise OSError("the inspection was stopped")
        data = future.result()
        for at, number in enumerate(numbers):
            self._blocks[number] = data[at * _BLOCK : (at + 1) * _BLOCK]


class _Padding(NamedTuple):
    pad_id: int
    max_length: int | None


class _Shard(NamedTuple):
    path: str
    arrays: list[tuple[str, str, str]]  # the name, type and shape of each
    rows: dict[int, tuple[int, list[int]]]  # the length and first tokens of each sampled row
    padding: _Padding | None = None
    problem: str | None = None


async def show_shards(subset: Subset, sample: FileSample) -> list[Html]:
    if not sample.total:
        return []
    if not find_spec("h5py"):
        return [_install("what is inside them", "hdf5")]
    parameters = await in_thread(_locate, subset, set(map(_parameters_of, sample.entries)))
    paddings = {entry.path: await _read_padding(subset, entry) for entry in parameters}
    shards = []
    for entry in sample.entries:
        with _RangeFile(subset, entry) as file:
            padding = paddings[_parameters_of(entry)]
            try:
                shards.append(await in_thread(_read_shard, entry.path, file, padding))
            except StagerError:
                raise
            except Exception as error:  # h5py raises many kinds for a damaged file
                problem = f"Cannot read it: {str(error)[:200]}"
                shards.append(_Shard(entry.path, [], {}, problem=problem))
    count = note(f"{len(shards)} of {plural(sample.total, 'shard')}, read by ranges.")
    return [count, *_describe(shards)]


def _parameters_of(shard: Entry) -> str:
    return shard.path[: shard.path.rfind("/") + 1] + _PARAMETERS


def _locate(subset: Subset, paths: set[str]) -> list[Entry]:
    """They need not be selected. A manifest may know them by other names in storage."""
    entries = {path: Entry(path) for path in paths}
    if subset.manifest is not None:
        for batch in subset.manifest.select(Selection(include=(_PARAMETERS,))):
            entries |= {
                item.path: item for item in batch if item.path in paths and not item.problem
            }
    return list(entries.values())


async def _read_padding(subset: Subset, entry: Entry) -> _Padding | None:
    try:
        text = await read_entry(subset.engine, subset.store, entry, 0, 4 * MIB)
        settings = json.loads(text)["processing"]
        pad_id, longest = settings["pad_id"], settings.get("max_seq_length")
    except (RequestError, ValueError, LookupError, TypeError, RecursionError):
        return None
    longest = longest if type(longest) is int and 0 < longest < 1 << 40 else None
    return _Padding(pad_id, longest) if type(pad_id) is int and abs(pad_id) < 1 << 63 else None


def _read_shard(path: str, file: _RangeFile, padding: _Padding | None) -> _Shard:
    import h5py

    found: dict[str, Any] = {}

    def visit(name: str, item: Any) -> bool | None:
        if isinstance(item, h5py.Dataset):
            found[str(name)] = item
        return len(found) == 20 or None  # True ends the visit

    with h5py.File(file, "r") as content:
        if isinstance(content.get("data", getlink=True), h5py.HardLink):
            visit("data", content["data"])
        content.visititems(visit)
        arrays = [
            (name, str(item.dtype), _TIMES.join(f"{n:,}" for n in item.shape or ()) or "scalar")
            for name, item in found.items()
        ]
        if problem := _unlike_tokens(found.get("data")):
            return _Shard(path, arrays, {}, problem=problem)
        try:
            rows = _sample_rows(found["data"])
        except OSError as error:
            return _Shard(path, arrays, {}, problem=f"Cannot read its tokens: {str(error)[:200]}")
    if padding:
        rows = {number: _unpadded(row, padding.pad_id) for number, row in rows.items()}
    starts = {number: (len(row), row[:24].tolist()) for number, row in rows.items()}
    return _Shard(path, arrays, starts, padding)


def _unlike_tokens(data: Any) -> str | None:
    if data is None or data.ndim != 3 or data.dtype.kind not in "iu" or not data.size:
        return "It has no tokens in data[:, 0, :]."
    if data.is_virtual or data.external:
        return "Its tokens are kept in other files."
    if max(math.prod(data.chunks or ()), math.prod(data.shape[1:])) * 8 > _LARGEST_CHUNK:
        return "Its chunks are too large to sample."
    return None


def _sample_rows(data: Any) -> dict[int, Any]:
    """Runs of rows from the whole length of the shard, which may be sorted."""
    row_bytes = math.prod(data.shape[1:]) * data.dtype.itemsize
    run = max(1, min(_RUN_ROWS, MIB // row_bytes))
    last = max(0, len(data) - run)
    rows: dict[int, Any] = {}
    for start in sorted({last * number // (_RUNS - 1) for number in range(_RUNS)}):
        rows.update(enumerate(data[start : start + run, 0, :], start))
    return rows


def _unpadded(tokens: Any, pad_id: int) -> Any:
    """Only the padding at the end goes: the same id often separates documents too."""
    (kept,) = (tokens != pad_id).nonzero()
    return tokens[: kept[-1] + 1 if len(kept) else 0]


def _describe(shards: list[_Shard]) -> Iterator[Html]:
    if arrays := [(shard.path, *array) for shard in shards for array in shard.arrays]:
        yield table(["Shard", "Array", "Type", "Shape"], arrays, labels=3)
    yield from (note(f"{shard.path}: {shard.problem}") for shard in shards if shard.problem)
    if tokenized := [shard for shard in shards if shard.rows]:
        yield tag("h3", "Sequence lengths before padding")
        yield from _lengths(tokenized)
        yield tag("h3", "Sample sequences")
        yield table(["Shard", "First tokens", "Row", "Length"], _examples(tokenized[:3]), labels=2)


def _lengths(shards: list[_Shard]) -> Iterator[Html]:
    if unknown := [shard.path for shard in shards if shard.padding is None]:
        yield note(
            f"Lengths are unknown for {plural(len(unknown), 'shard')}, such as {unknown[0]}: "
            f"no {_PARAMETERS} beside it gives processing.pad_id."
        )
    lengths = [length for shard in shards if shard.padding for length, _ in shard.rows.values()]
    if not lengths:
        return
    paddings = [shard.padding for shard in shards if shard.padding]
    limits = {padding.max_length for padding in paddings if padding.max_length}
    yield figures(
        [
            ("Sequences read", f"{len(lengths):,}"),
            ("Shortest", f"{min(lengths):,}"),
            ("Median", f"{median_low(lengths):,}"),
            ("Longest", f"{max(lengths):,}"),
            ("Maximum length", ", ".join(f"{limit:,}" for limit in sorted(limits)) or "not given"),
            ("Pad id", ", ".join(map(str, sorted({padding.pad_id for padding in paddings})))),
        ]
    )
    top = max(1, *lengths, *limits)
    width = -(-top // 32)
    counts = [0] * -(-top // width)
    for length in lengths:
        counts[max(0, length - 1) // width] += 1
    labels = [f"{min(top, width * (number + 1)):,}" for number in range(len(counts))]
    yield bar_chart(labels, counts, "Tokens, up to", "Sequences")


def _examples(shards: list[_Shard]) -> Iterator[tuple[object, ...]]:
    for shard in shards:
        for number, (length, tokens) in list(shard.rows.items())[:: math.ceil(len(shard.rows) / 3)]:
            first_tokens = tag("code", " ".join(map(str, tokens)))
            yield shard.path, first_tokens, number, f"{length:,}" if shard.padding else ""

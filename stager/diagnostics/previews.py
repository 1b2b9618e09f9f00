"""What a page shows of a few files: thumbnails of images, and the tokens in HDF5 shards."""

import asyncio
import concurrent.futures
import hashlib
import io
import json
import math
from functools import partial
from importlib.util import find_spec
from typing import Any, NamedTuple

from stager.engine.reads import read_entry
from stager.errors import StagerError
from stager.selection.entry import Entry
from stager.selection.selection import Selection
from stager.sources.subset import Subset
from stager.storage.base import RequestError
from stager.threads import in_thread
from stager.units import KIB, MIB, format_size

_BLOCK = 128 * KIB
_BUDGET = 32 * MIB

_IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".gif", ".webp", ".bmp", ".tif", ".tiff")
_FORMATS = ("JPEG", "PNG", "GIF", "WEBP", "BMP", "TIFF")  # some others would run outside programs
_IMAGES = 18
_LARGEST_IMAGE = 16 * MIB
_MOST_PIXELS = 64_000_000
_THUMBNAIL_SIDE = 200

_SHARD_SUFFIXES = (".h5", ".hdf5")
PARAMETERS = "data_params.json"
_SHARDS = 8
_RUNS, _RUN_ROWS = 8, 16  # neighbouring rows share a request
_RUN_BYTES = MIB
_LARGEST_CHUNK = 256 * MIB
_MAX_ARRAYS = 20
_EXAMPLES, _SHOWN_TOKENS = 3, 24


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


class RangeFile(io.RawIOBase):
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
        if (len(self._blocks) + len(numbers)) * _BLOCK > _BUDGET:
            raise OSError(f"a sample of it would take more than {format_size(_BUDGET)}")
        fetch = self._fetch(numbers[0] * _BLOCK, len(numbers) * _BLOCK)
        future = asyncio.run_coroutine_threadsafe(fetch, self._loop)
        while not concurrent.futures.wait([future], 0.2).done:
            if self.closed:  # the loop may be gone, and the library holds a lock meanwhile
                raise OSError("the inspection was stopped")
        data = future.result()
        for at, number in enumerate(numbers):
            self._blocks[number] = data[at * _BLOCK : (at + 1) * _BLOCK]


class Thumbnail(NamedTuple):
    path: str
    jpeg: bytes | None
    remark: str  # the image's dimensions, or why there is no picture


class Gallery:
    def __init__(self) -> None:
        self.sample = FileSample(_IMAGE_SUFFIXES, _IMAGES)
        self.thumbnails: list[Thumbnail] = []

    async def fetch(self, subset: Subset) -> None:
        if find_spec("PIL"):
            self.thumbnails = [await _thumbnail(subset, entry) for entry in self.sample.entries]


async def _thumbnail(subset: Subset, entry: Entry) -> Thumbnail:
    if not entry.size or entry.size > _LARGEST_IMAGE:
        return Thumbnail(entry.path, None, f"Not fetched: it has {format_size(entry.size or 0)}.")
    try:
        data = await read_entry(subset.engine, subset.store, entry, 0, entry.size)
    except RequestError as error:
        return Thumbnail(entry.path, None, error.detail)
    try:
        return await in_thread(_shrink, entry.path, data)
    except Exception:  # each decoder raises its own kinds
        return Thumbnail(entry.path, None, "Not a readable image.")


def _shrink(path: str, data: bytes) -> Thumbnail:
    from PIL import Image, ImageOps

    image: Image.Image = Image.open(io.BytesIO(data), formats=_FORMATS)
    dimensions = f"{image.width} \N{MULTIPLICATION SIGN} {image.height}"
    image.draft(None, (2 * _THUMBNAIL_SIDE, 2 * _THUMBNAIL_SIDE))
    if image.width * image.height > _MOST_PIXELS:
        return Thumbnail(path, None, f"{dimensions}: too large to show.")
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
    return Thumbnail(path, out.getvalue(), dimensions)


class Padding(NamedTuple):
    pad_id: int
    max_length: int | None


class Array(NamedTuple):
    name: str
    shape: tuple[int, ...]
    type: str


class Example(NamedTuple):
    row: int
    length: int | None
    tokens: list[int]  # its first few


class TokenShard(NamedTuple):
    path: str
    arrays: list[Array]
    problem: str | None = None
    padding: Padding | None = None
    lengths: tuple[int, ...] = ()
    examples: tuple[Example, ...] = ()


class TokenShards:
    def __init__(self) -> None:
        self.sample = FileSample(_SHARD_SUFFIXES, _SHARDS)
        self.shards: list[TokenShard] = []

    async def fetch(self, subset: Subset) -> None:
        if not (self.sample.total and find_spec("h5py")):
            return
        wanted = {_parameters_of(entry) for entry in self.sample.entries}
        parameters = await in_thread(_locate, subset, wanted)
        paddings = {entry.path: await _read_padding(subset, entry) for entry in parameters}
        for entry in self.sample.entries:
            with RangeFile(subset, entry) as file:
                try:
                    shard = await in_thread(
                        _read_shard, entry.path, file, paddings[_parameters_of(entry)]
                    )
                except StagerError:
                    raise
                except Exception as error:  # h5py raises many kinds for a damaged file
                    shard = TokenShard(entry.path, [], f"Cannot read it: {str(error)[:200]}")
            self.shards.append(shard)


def _parameters_of(shard: Entry) -> str:
    return shard.path[: shard.path.rfind("/") + 1] + PARAMETERS


def _locate(subset: Subset, paths: set[str]) -> list[Entry]:
    """They need not be selected. A manifest may know them by other names in storage."""
    entries = {path: Entry(path) for path in paths}
    if subset.manifest is not None:
        for batch in subset.manifest.select(Selection(include=(PARAMETERS,))):
            entries |= {
                item.path: item for item in batch if item.path in paths and not item.problem
            }
    return list(entries.values())


async def _read_padding(subset: Subset, entry: Entry) -> Padding | None:
    try:
        text = await read_entry(subset.engine, subset.store, entry, 0, 4 * MIB)
        settings = json.loads(text)["processing"]
        pad_id, longest = settings["pad_id"], settings.get("max_seq_length")
    except (RequestError, ValueError, LookupError, TypeError, RecursionError):
        return None
    longest = longest if type(longest) is int and 0 < longest < 1 << 40 else None
    return Padding(pad_id, longest) if type(pad_id) is int and abs(pad_id) < 1 << 63 else None


def _read_shard(path: str, file: RangeFile, padding: Padding | None) -> TokenShard:
    import h5py

    arrays: dict[str, Any] = {}

    def note(name: str, item: Any) -> bool | None:
        if isinstance(item, h5py.Dataset):
            arrays[str(name)] = item
        return len(arrays) == _MAX_ARRAYS or None

    with h5py.File(file, "r") as content:
        if isinstance(content.get("data", getlink=True), h5py.HardLink):
            note("data", content["data"])
        content.visititems(note)
        shapes = [Array(name, item.shape or (), str(item.dtype)) for name, item in arrays.items()]
        if problem := _unlike_tokens(arrays.get("data")):
            return TokenShard(path, shapes, problem)
        try:
            rows = _sample_rows(arrays["data"])
        except OSError as error:
            return TokenShard(path, shapes, f"Cannot read its tokens: {str(error)[:200]}")
    lengths = {row: _length(rows[row], padding.pad_id) for row in rows} if padding else {}
    examples = tuple(
        Example(row, lengths.get(row), rows[row][: lengths.get(row)][:_SHOWN_TOKENS].tolist())
        for row in list(rows)[:: math.ceil(len(rows) / _EXAMPLES)]
    )
    return TokenShard(path, shapes, None, padding, tuple(lengths.values()), examples)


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
    run = max(1, min(_RUN_ROWS, _RUN_BYTES // row_bytes))
    last = max(0, len(data) - run)
    rows: dict[int, Any] = {}
    for start in sorted({last * number // (_RUNS - 1) for number in range(_RUNS)}):
        rows.update(enumerate(data[start : start + run, 0, :], start))
    return rows


def _length(tokens: Any, pad_id: int) -> int:
    """Only the padding at the end counts: the same id often separates documents too."""
    (kept,) = (tokens != pad_id).nonzero()
    return int(kept[-1]) + 1 if len(kept) else 0

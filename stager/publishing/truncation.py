"""Telling from its bytes that a file's writer was killed. Everything here blocks."""

import ast
import bz2
import contextlib
import functools
import gzip
import io
import json
import lzma
import math
import os
import pickle
import re
import tarfile
import zipfile
import zlib
from codecs import BOM_UTF8
from collections.abc import Callable
from typing import Any

from stager.publishing.local_files import LocalFile
from stager.storage.open_files import Stamp, is_log
from stager.units import KIB, MIB

_ZIPS = (".pt", ".pth", ".pth.tar", ".ckpt", ".bin", ".distcp", ".npz", ".keras", ".zip")
_NEVER_EMPTY = re.compile(
    r"\.(safetensors|npy|pkl|pickle|joblib|h5|hdf5|msgpack|onnx|gguf|pdparams|tar|metadata)$"
    r"|(state|config|index)\.json$|(^|/)latest(_[^/]*\.txt)?$"
)
_ZIP_START, _ZIP_END = b"PK\x03\x04", b"PK\x05\x06"
_ZIP_TAIL = 65 * KIB  # the end record, and the longest comment that may follow it
_LONGEST_HEADER = 100 * MIB
_TORCH_START = re.compile(rb"PK\x03\x04.{26}[^/]*/data\.pkl", re.DOTALL)
_PARQUET = b"PAR1"
_PICKLES = (".pkl", ".pickle", ".joblib", ".sav", ".p", ".pdparams", ".pdopt")
_JSON = (".json", ".geojson", ".ipynb")
_PICKLE_START = re.compile(rb"\x80[\x02-\x05]|(\([dl]|c[\w.]+\n\w+\n)p\d\n")
_FRAMED_PICKLE = re.compile(rb"\x80[\x04\x05]\x95...\0{5}", re.DOTALL)  # needs no such name
_OLD_TORCH = b"l\xfc\x9cF\xf9 j\xa8P\x19"  # whose pickles are followed by raw data
_ELEMENT_BYTES = {"Double": 8, "Long": 8, "Float": 4, "Int": 4, "Half": 2, "BFloat16": 2}
_LARGEST_METADATA = 16 * MIB  # a larger one takes too long to read
_HDF5 = b"\x89HDF\r\n\x1a\n"
# By name, since the first part of a split archive starts alike.
_COMPRESSED_NAMES = (".gz", ".tgz", ".bz2", ".xz", *_PICKLES)
_JSON_STRING = re.compile(rb'"[^"\\]*(?:\\.[^"\\]*)*"?', re.DOTALL)
_BRACKETS = bytes.maketrans(b"{}", b"[]")
_LARGEST_JSON = 256 * MIB
_TAR_END = bytes(KIB)
_COMPRESSED: dict[bytes, Callable[..., Any]] = {
    b"\x1f\x8b\x08": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7z": lzma.open,
}


def is_cut_short(file: LocalFile, fd: int, size: int) -> bool:
    """No lease shows a writer that was killed, but the usual checkpoint formats say where they end.

    `torch.save` writes a zip under any name. Safetensors and .npy files start with their layout.
    """
    name, start = file.name, os.pread(fd, KIB, 0)
    if size < least_size(file) or (size == 0 and _NEVER_EMPTY.search(name)):
        return True
    if name.endswith(".safetensors"):
        return size < _safetensors_size(fd)
    if name.endswith(".npy"):
        is_open_pickle = (
            b"'|O'" in start[10:].partition(b"\n")[0] and os.pread(fd, 1, size - 1) != b"."
        )
        return size < _npy_size(fd, start) or is_open_pickle
    if name.endswith(".parquet") and _PARQUET.startswith(start[:4]):
        return size < 12 or os.pread(fd, 4, size - 4) != _PARQUET
    if _OLD_TORCH in start[:32]:
        return size < _old_torch_size(fd, size)
    framed = _FRAMED_PICKLE.match(start)
    if framed or (name.endswith(_PICKLES) and _PICKLE_START.match(start)):
        # A whole first frame may be the header of raw data, or in a .pkl of another pickle.
        length = int.from_bytes(start[3:11], "little")
        joint = os.pread(fd, 2, framed.end() + length - 1) if framed else b""
        has_more = joint == b".\x80" and name.endswith(_PICKLES)
        is_header = joint[:1] == b"." and not has_more
        end = os.pread(fd, 3, max(0, size - 3))  # an editor may add a line end to one in text
        return not is_header and not (end if start[0] == 0x80 else end.rstrip()).endswith(b".")
    if _TORCH_START.match(start) or (name.endswith(_ZIPS) and _ZIP_START.startswith(start[:4])):
        return _ZIP_END not in os.pread(fd, _ZIP_TAIL, max(0, size - _ZIP_TAIL))
    if start.startswith(_HDF5):
        return _is_unclosed_hdf5(start, size)
    if _is_tar(name, start):
        return os.pread(fd, KIB, max(0, size - KIB)) != _TAR_END
    return False


def ends_early(file: LocalFile, fd: int) -> bool:
    """Like `is_cut_short`, for what shows only when all of a file is read."""
    name, start = file.name, os.pread(fd, KIB, 0)
    if _is_compressed_log(name):  # it has no end yet
        return False
    with open(fd, "rb", closefd=False) as stream:
        first = start.removeprefix(BOM_UTF8).lstrip()[:1]
        if name.endswith(_JSON) and first in b"{[" and file.stamp.size <= _LARGEST_JSON:
            marks = _JSON_STRING.sub(b"", text := stream.read()).translate(_BRACKETS)
            # A comment or a Chrome trace may leave a bracket open, but ends its line.
            is_open = marks.count(b"[") > marks.count(b"]") and not text.endswith(b"\n")
            return is_open or not start
        try:
            if name.endswith(_COMPRESSED_NAMES) and (unpack := _COMPRESSED.get(start[:3])):
                with unpack(stream) as unpacked:
                    while unpacked.read(MIB):
                        pass
            elif _is_tar(name, start):  # a member's own zeros can pass for its end
                with tarfile.open(fileobj=stream, mode="r:") as tar:
                    tar.getmembers()
                    return tar.offset + len(_TAR_END) > file.stamp.size
            elif name.endswith(".zip") and start.startswith(_ZIP_START):  # or a member's own end
                with zipfile.ZipFile(stream) as archive:
                    return all(member.header_offset for member in archive.infolist())
        except (EOFError, tarfile.ReadError):
            return True
        except (OSError, ValueError, zlib.error, lzma.LZMAError, zipfile.BadZipFile):
            pass  # it only starts like one
    return False


def begins_stream_at(file: LocalFile, fd: int, offset: int) -> bool:
    """Whether a compressed file was whole at this length, and has been appended to."""
    is_compressed = file.name.endswith(_COMPRESSED_NAMES) and not _is_compressed_log(file.name)
    return is_compressed and offset > 0 and os.pread(fd, 3, offset) in _COMPRESSED


def _is_compressed_log(name: str) -> bool:
    return name.endswith(_COMPRESSED_NAMES) and bool(is_log(name.rpartition(".")[0]))


def _is_tar(name: str, start: bytes) -> bool:
    return name.endswith(".tar") and start[257:262] == b"ustar"


def _is_unclosed_hdf5(start: bytes, size: int) -> bool:
    """Its superblock says whether it is open and where it ends. Old writers never cleared that."""
    if len(start) < 56:
        return True
    version = start[8]
    width, flags, addresses = (13, 20, 24 + 4 * version) if version < 2 else (9, 11, 12)
    end = int.from_bytes(start[addresses + 2 * start[width] :][: start[width]], "little")
    return size < end or bool(start[flags] & 1 and (version >= 3 or size != end))


def _npy_size(fd: int, start: bytes) -> int:
    """The least that its header promises, or 0 if it has none."""

    def item_size(kind: Any, shape: Any = ()) -> int:
        if not isinstance(kind, str):  # a record's fields
            return math.prod(shape) * sum(item_size(*field[1:]) for field in kind)
        width = int(kind[2:].partition("[")[0])
        return math.prod(shape) * width * (4 if kind[1] == "U" else 1)

    if not start.startswith(b"\x93NUMPY"):
        return 0
    offset = 10 if start[6:7] == b"\1" else 12
    end = offset + int.from_bytes(start[8:offset], "little")
    try:
        text = os.pread(fd, min(end - offset, MIB), offset).decode("latin-1")
        header = ast.literal_eval(text)
        return end + (0 if "'|O'" in text else item_size(header["descr"], header["shape"]))
    except (ValueError, SyntaxError, LookupError, TypeError, RecursionError):
        return end


def _safetensors_size(fd: int) -> int:
    """The least that its header promises, or 0 if it has none."""
    start = os.pread(fd, 9, 0)
    length = int.from_bytes(start[:8], "little")
    if start[8:] != b"{" or length > _LONGEST_HEADER:
        return 0
    try:
        header = json.loads(os.pread(fd, length, 8))
        ends = [each["data_offsets"][1] for key, each in header.items() if key != "__metadata__"]
        return 8 + length + int(max(ends, default=0))
    except (ValueError, LookupError, TypeError, RecursionError):
        return 8 + length


class _Inert:
    """Stands for every class and function in a pickle, so that loading it runs nothing."""

    def __init__(self, *_: object) -> None:
        pass

    def __setitem__(self, key: object, value: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        vars(self).update(state if isinstance(state, dict) else {})


class _InertUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return _Inert


class _StorageCounter(pickle.Unpickler):
    """Notes the least size of each of torch's storages that a pickle refers to."""

    sizes: dict[str, int]

    def find_class(self, module: str, name: str) -> Any:
        kind = name.removesuffix("Storage")
        return _ELEMENT_BYTES.get(kind, 1) if module == "torch" and kind != name else _Inert

    def persistent_load(self, pid: Any) -> Any:
        if pid[0] == "storage":
            self.sizes[pid[2]] = 8 + pid[1] * pid[4]  # after its length
        return _Inert


def _old_torch_size(fd: int, size: int) -> int:
    """The least that the five pickles of `torch.save`'s old format promise, or 0 if unknown."""
    stream = io.BytesIO(os.pread(fd, min(size, _LARGEST_METADATA), 0))
    sizes: dict[str, int] = {}
    try:
        for _ in range(5):
            counter = _StorageCounter(stream)
            counter.sizes = sizes
            counter.load()
    except (EOFError, pickle.UnpicklingError):
        return size + 1 if stream.tell() == size else 0
    except Exception:  # a stand-in may not do for every class
        return 0
    return stream.tell() + sum(sizes.values())


def least_size(file: LocalFile) -> int:
    """How long a file of torch.distributed.checkpoint must be, by the `.metadata` beside it.

    Each tensor in it is a zip file of its own, so its bytes look whole after any tensor.
    """
    if not file.path.endswith(".distcp"):
        return 0
    folder, name = os.path.split(file.path)
    with contextlib.suppress(OSError):
        stamp = Stamp.of(os.stat(metadata := f"{folder}/.metadata"))
        if stamp.size <= _LARGEST_METADATA:
            return _distcp_sizes(metadata, stamp).get(name, 0)
    return 0


@functools.lru_cache(maxsize=4)
def _distcp_sizes(metadata: str, _stamp: Stamp) -> dict[str, int]:
    sizes: dict[str, int] = {}
    try:
        with open(metadata, "rb") as file:
            places = _InertUnpickler(file).load().storage_data.values()
        for place in places:
            end = place.offset + place.length
            sizes[place.relative_path] = max(end, sizes.get(place.relative_path, 0))
    except Exception:  # another program's file of that name may be anything
        return {}
    return sizes

"""Telling from its bytes that a file's writer was killed. Everything here blocks."""

import bz2
import contextlib
import functools
import gzip
import json
import lzma
import math
import os
import pickle
import re
import zlib
from collections.abc import Callable
from typing import Any

from stager.publishing.local_files import LocalFile
from stager.storage.open_files import Stamp, is_log
from stager.units import KIB, MIB

_ZIPS = (".pt", ".pth", ".pth.tar", ".ckpt", ".bin", ".distcp", ".npz", ".keras", ".zip")
_ZIP_START, _ZIP_END = b"PK\x03\x04", b"PK\x05\x06"
_ZIP_TAIL = 65 * KIB  # the end record, and the longest comment that may follow it
_LONGEST_HEADER = 100 * MIB
_TORCH_START = re.compile(rb"PK\x03\x04.{26}[^/]*/data\.pkl", re.DOTALL)
_PARQUET = b"PAR1"
_PICKLES = (".pkl", ".pickle", ".joblib", ".sav", ".p")
_PICKLE_START = re.compile(rb"\x80[\x02-\x05]")
_FRAMED_PICKLE = re.compile(rb"\x80[\x04\x05]\x95...\0{5}", re.DOTALL)  # needs no such name
_OLD_TORCH = b"l\xfc\x9cF\xf9 j\xa8P\x19"  # whose pickles are followed by raw data
_NPY_HEADER = re.compile(rb"\{'descr': '.(\w)(\d+)[^']*', [^(]*\(([\d, ]*)\), \} *\n")
_LARGEST_METADATA = 16 * MIB  # a larger one takes too long to read
_HDF5 = b"\x89HDF\r\n\x1a\n"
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
    if size < least_size(file):
        return True
    if name.endswith(".safetensors"):
        return size == 0 or size < _safetensors_size(fd)
    if name.endswith(".npy"):
        return size == 0 or size < _npy_size(start)
    if name.endswith((".pkl", ".pickle", ".joblib")) and size == 0:
        return True
    if name.endswith(".parquet") and _PARQUET.startswith(start[:4]):
        return size < 12 or os.pread(fd, 4, size - 4) != _PARQUET
    framed = _FRAMED_PICKLE.match(start)
    if framed or (name.endswith(_PICKLES) and _PICKLE_START.match(start)):
        # A whole first frame may be the header of raw data, or in a .pkl of another pickle.
        length = int.from_bytes(start[3:11], "little")
        joint = os.pread(fd, 2, framed.end() + length - 1) if framed else b""
        has_more = joint == b".\x80" and name.endswith(_PICKLES)
        is_header = _OLD_TORCH in start[:32] or (joint[:1] == b"." and not has_more)
        return not is_header and os.pread(fd, 1, size - 1) != b"."
    if _TORCH_START.match(start) or (name.endswith(_ZIPS) and _ZIP_START.startswith(start[:4])):
        return _ZIP_END not in os.pread(fd, _ZIP_TAIL, max(0, size - _ZIP_TAIL))
    if start.startswith(_HDF5):
        return _is_unclosed_hdf5(start, size)
    if start[257:262] == b"ustar":
        return os.pread(fd, KIB, max(0, size - KIB)) != _TAR_END
    if name.endswith(".json") and start.startswith((b"{", b"[")):
        return os.pread(fd, 1, size - 1) not in b"}]\n\r\t \0"
    return False


def is_cut_stream(file: LocalFile, fd: int) -> bool:
    """Only unpacking all of a compressed file shows whether it ends. A log may not have yet."""
    unpack = _COMPRESSED.get(os.pread(fd, 3, 0))
    if unpack is None or is_log(file.name.rpartition(".")[0]):
        return False
    try:
        with open(fd, "rb", closefd=False) as packed, unpack(packed) as stream:
            while stream.read(MIB):
                pass
    except EOFError:
        return True
    except (OSError, zlib.error, lzma.LZMAError):  # it only starts like one
        pass
    return False


def _is_unclosed_hdf5(start: bytes, size: int) -> bool:
    """Its superblock says whether it is open and where it ends. Old writers never cleared that."""
    if len(start) < 56:
        return True
    version = start[8]
    width, flags, addresses = (13, 20, 24 + 4 * version) if version < 2 else (9, 11, 12)
    end = int.from_bytes(start[addresses + 2 * start[width] :][: start[width]], "little")
    return size < end or bool(start[flags] & 1 and (version >= 3 or size != end))


def _npy_size(start: bytes) -> int:
    """What its header promises, or 0 for an array of objects or records."""
    if not (header := _NPY_HEADER.search(start)):
        return 0
    kind, width, shape = header.groups()
    items = math.prod(map(int, re.findall(rb"\d+", shape)))
    return header.end() + items * int(width) * (4 if kind == b"U" else 1)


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

    def __setstate__(self, state: object) -> None:
        vars(self).update(state if isinstance(state, dict) else {})


class _InertUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return _Inert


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

"""Telling from its bytes that a file's writer was killed or interrupted. Everything here blocks."""

import ast
import bz2
import gzip
import json
import lzma
import math
import os
import re
import tarfile
import zipfile
import zlib
from codecs import BOM_UTF8
from collections.abc import Callable
from functools import partial
from typing import IO, Any

from stager.publishing.local_files import LocalFile
from stager.publishing.torch_files import (
    LARGEST_PICKLE,
    distcp_size,
    lacks_tensors,
    old_format_size,
)
from stager.storage.open_files import Stamp, is_log, opened
from stager.units import KIB, MIB

_ZIPS = (".pt", ".pth", ".pth.tar", ".ckpt", ".bin", ".distcp", ".npz", ".keras", ".zip")
_NEVER_EMPTY = re.compile(
    r"\.(safetensors|npy|pkl|pickle|joblib|h5|hdf5|msgpack|onnx|gguf|pdparams|tar|metadata)$"
    r"|(state|config|index)\.json$|(^|/)latest(_[^/]*\.txt)?$"
)
_ZIP_START, _ZIP_END = b"PK\x03\x04", b"PK\x05\x06"
_ZIP_END_BYTES = 22
_ZIP_TAIL = 65 * KIB  # the end record, and the longest comment that may follow it
_LONGEST_HEADER = 100 * MIB
_TORCH_START = re.compile(rb"PK\x03\x04.{26}[^/]*/(data\.pkl|version)", re.DOTALL)
_ARROW = b"ARROW1"
_PARQUET = b"PAR1"
_PICKLES = (".pkl", ".pickle", ".joblib", ".sav", ".p", ".pdparams", ".pdopt")
_JSON = (".json", ".geojson", ".ipynb")
_JSON_LINES = (".jsonl", ".ndjson")
_PICKLE_START = re.compile(rb"\x80[\x02-\x05]|(\([dl]|c[\w.]+\n\w+\n)p\d\n")
_FRAMED_PICKLE = re.compile(rb"\x80[\x04\x05]\x95...\0{5}", re.DOTALL)  # needs no such name
_OLD_TORCH = b"l\xfc\x9cF\xf9 j\xa8P\x19"  # whose pickles are followed by raw data
_HDF5 = b"\x89HDF\r\n\x1a\n"
# By name, since the first part of a split archive starts alike.
_COMPRESSED_NAMES = (".gz", ".tgz", ".bz2", ".xz", *_PICKLES)
_ZLIB_START = re.compile(rb"x[\x01\x5e\x9c\xda]")
_COMPRESSED_START = re.compile(rb"\x1f\x8b\x08|BZh\d1AY&SY|\xfd7zXZ")
_JSON_STRING = re.compile(rb'"[^"\\]*(?:\\.[^"\\]*)*"?', re.DOTALL)
_BRACKETS = bytes.maketrans(b"{}", b"[]")
_LARGEST_JSON = 256 * MIB
_EDGE = MIB  # bytes at each end, where the middle is not looked at
_LARGEST_QUICK = 8 * MIB
_TAR_END = bytes(KIB)
_COMPRESSED: dict[bytes, Callable[..., Any]] = {
    b"\x1f\x8b\x08": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7z": lzma.open,
}

_Read = Callable[[int, int], bytes]  # of a length and an offset, like `os.pread`


def is_cut_short(file: LocalFile, fd: int, size: int) -> bool:
    """No lease shows a writer that was killed, but the usual formats say where they end."""
    return size < distcp_size(file.path) or _is_cut(file.name, size, partial(os.pread, fd))


def holds_weights(file: LocalFile, fd: int) -> bool:
    return file.name.endswith(".safetensors") or bool(_TORCH_START.match(os.pread(fd, KIB, 0)))


def _is_cut(name: str, size: int, read: _Read) -> bool:
    """`torch.save` writes a zip under any name. Safetensors and .npy start with their layout."""

    def last(length: int) -> bytes:
        return read(length, max(0, size - length))

    start = read(KIB, 0)
    if size == 0 and _NEVER_EMPTY.search(name):
        return True
    if name.endswith(".safetensors"):
        return size < _safetensors_size(read)
    if name.endswith(".npy"):
        is_open_pickle = b"'|O'" in start[10:].partition(b"\n")[0] and last(1) != b"."
        return size < _npy_size(read, start) or is_open_pickle
    if name.endswith(".parquet") and _PARQUET.startswith(start[:4]):
        return size < 12 or last(4) != _PARQUET
    if name.endswith((".feather", ".arrow", ".ipc")) and start.startswith(_ARROW):
        return last(len(_ARROW)) != _ARROW
    if _OLD_TORCH in start[:32]:
        return size < old_format_size(read(min(size, LARGEST_PICKLE), 0), size)
    framed = _FRAMED_PICKLE.match(start)
    if framed or (name.endswith(_PICKLES) and _PICKLE_START.match(start)):
        # A whole first frame may be the header of raw data, or in a .pkl of another pickle.
        length = int.from_bytes(start[3:11], "little")
        joint = read(2, framed.end() + length - 1) if framed else b""
        has_more = joint == b".\x80" and name.endswith(_PICKLES)
        is_header = joint[:1] == b"." and not has_more
        end = last(3)  # an editor may add a line end to one in text
        return not is_header and not (end if start[0] == 0x80 else end.rstrip()).endswith(b".")
    if _TORCH_START.match(start) or (name.endswith(_ZIPS) and _ZIP_START.startswith(start[:4])):
        return _ZIP_END not in last(_ZIP_END_BYTES if name.endswith(".distcp") else _ZIP_TAIL)
    if start.startswith(_HDF5):
        return _is_unclosed_hdf5(start, size)
    if _is_tar(name, start):
        return last(KIB) != _TAR_END
    return False


def ends_early(file: LocalFile, fd: int, *, is_quick: bool = False) -> bool:
    """Like `is_cut_short`, for what takes longer to see.

    `is_quick` is for a checkpoint, whose tables may be large, or of use as far as they go.
    """
    name, size, start = file.name, file.stamp.size, os.pread(fd, KIB, 0)
    if _is_compressed_log(name):  # it has no end yet
        return False
    may_read = not is_quick or size <= _LARGEST_QUICK
    with open(fd, "rb", closefd=False) as stream:
        if name.endswith(_JSON) and _starts_like_json(start) and may_read and size <= _LARGEST_JSON:
            return not start or _is_open_json(stream.read())
        if name.endswith(_JSON_LINES) and not is_quick:
            stream.seek(max(0, size - _EDGE))
            return _ends_within_record(name, stream.read(), size)
        try:
            if name.endswith((".z", *_PICKLES)) and _ZLIB_START.match(start):  # as by joblib
                return _holds_cut_file(name.removesuffix(".z"), _Inflating(stream))
            if name.endswith(_COMPRESSED_NAMES) and _COMPRESSED_START.match(start):
                inner = re.sub(r"\.(gz|bz2|xz)$", "", re.sub(r"\.tgz$", ".tar", name))
                with _COMPRESSED[start[:3]](stream) as unpacked:
                    return _holds_cut_file(inner, unpacked)
            if _is_tar(name, start) and may_read:  # a member's own zeros can pass for its end
                with tarfile.open(fileobj=stream, mode="r:") as tar:
                    tar.getmembers()
                    return tar.offset + len(_TAR_END) > size
            if _TORCH_START.match(start) or (name.endswith(_ZIPS) and start[:4] == _ZIP_START):
                with zipfile.ZipFile(stream) as archive:
                    return _is_unfinished_zip(name, archive)
        except tarfile.ReadError:
            return True
        except (OSError, ValueError, RuntimeError, zipfile.BadZipFile):
            pass  # it only starts like one
    return False


def looks_unfinished(name: str, path: str) -> bool:
    """By both tests."""
    with opened(path) as fd:
        file = LocalFile(name, path, Stamp.of(os.fstat(fd)))
        return is_cut_short(file, fd, file.stamp.size) or ends_early(file, fd)


def _holds_cut_file(name: str, unpacked: "IO[bytes] | _Inflating") -> bool:
    """A writer that ends in an exception closes the stream properly, around half of a file.

    It may also drop bytes that it had just compressed, which breaks the stream. Without a `name`,
    only that is looked for.
    """
    try:
        head = tail = unpacked.read(_EDGE)
        size = len(head)
        while more := unpacked.read(_EDGE):
            size, tail = size + len(more), (tail + more)[-_EDGE:]
    except (EOFError, OSError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
        return "Not a gzipped file" not in str(error)  # that is about bytes after a whole stream

    def read(length: int, offset: int) -> bytes:
        place = offset - (size - len(tail))
        return tail[place : place + length] if place >= 0 else head[offset : offset + length]

    if name.endswith(_JSON) and _starts_like_json(head):
        return _is_open_json(head) if size <= _EDGE else tail.rstrip(b" ")[-1:] not in b"]}\n"
    if name.endswith(_JSON_LINES):
        return _ends_within_record(name, tail, size)
    return bool(name) and _is_cut(name, size, read)


class _Inflating:
    """Reads a zlib stream as `gzip.open` reads its own."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream, self._inflater = stream, zlib.decompressobj()

    def read(self, length: int) -> bytes:
        while not self._inflater.eof:
            packed = self._inflater.unconsumed_tail or self._stream.read(length)
            if data := self._inflater.decompress(packed, length):
                return data
            if not (packed or self._inflater.eof):
                raise EOFError
        return b""


def _ends_within_record(name: str, tail: bytes, size: int) -> bool:
    _, line_end, line = tail.rpartition(b"\n")
    return not is_log(name) and bool(line_end or size == len(tail)) and _is_open_json(line)


def _is_unfinished_zip(name: str, archive: zipfile.ZipFile) -> bool:
    members = archive.infolist()
    if name.endswith(".zip") and all(member.header_offset for member in members):
        return True  # what ends is a zip within it
    if name.endswith((".npz", ".zip")) and members:  # an exception closes it within a member
        with archive.open(members[-1]) as last:
            if _holds_cut_file(last.name if last.name.endswith(".npy") else "", last):
                return True
    return lacks_tensors(archive)


def _starts_like_json(start: bytes) -> bool:
    return start.removeprefix(BOM_UTF8).lstrip()[:1] in b"{["


def _is_open_json(text: bytes) -> bool:
    """A comment or a Chrome trace may leave a bracket open, but ends its line."""
    marks = _JSON_STRING.sub(b"", text).translate(_BRACKETS)
    return marks.count(b"[") > marks.count(b"]") and not text.endswith(b"\n")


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


def _npy_size(read: _Read, start: bytes) -> int:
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
        text = read(min(end - offset, MIB), offset).decode("latin-1")
        header = ast.literal_eval(text)
        return end + (0 if "'|O'" in text else item_size(header["descr"], header["shape"]))
    except (ValueError, SyntaxError, LookupError, TypeError, RecursionError):
        return end


def _safetensors_size(read: _Read) -> int:
    """The least that its header promises, or 0 if it has none."""
    start = read(9, 0)
    length = int.from_bytes(start[:8], "little")
    if start[8:] != b"{" or length > _LONGEST_HEADER:
        return 0
    try:
        header = json.loads(read(length, 8))
        ends = [each["data_offsets"][1] for key, each in header.items() if key != "__metadata__"]
        return 8 + length + int(max(ends, default=0))
    except (ValueError, LookupError, TypeError, RecursionError):
        return 8 + length

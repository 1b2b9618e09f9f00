"""What the manifest reader and writer share. docs/formats.md is the specification."""

import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

FORMAT = "stager-manifest"
VERSION = 2  # the newest; only a manifest with packed entries is written in it
GZIP = 31  # zlib's `wbits` for a gzip member

MAX_LINE_BYTES = 64 << 10
MAX_SLICES = 250_000
MAX_INDEX_BYTES = 32 << 20
MAX_FILE_SIZE = 2**63 - 1

# An entry's keys, in the order of both the line and the fields of Entry.
KEYS = ("path", "size", "etag", "md5", "version_id", "blob")
PACK_KEYS = ("offset", "crc32")  # since version 2; the last fields of Entry

# The trailer is an empty gzip member that carries its payload in the header's extra field.
_TRAILER_START = bytes.fromhex("1f8b 08 04 00000000 00 ff 2c00") + b"SM\x28\x00"
_TRAILER_END = bytes.fromhex("0300 00000000 00000000")
TRAILER = struct.Struct("<16sQ32s10s")


class ManifestInfo(NamedTuple):
    """What a manifest says about itself."""

    source: str
    digest: str  # SHA-256 of the entry lines, in hex
    files: int
    bytes: int
    slice_size: int
    slices: int
    packed: bool = False  # some entries lie in packs


class SliceRecord(NamedTuple):
    """One slice, as the index describes it."""

    offset: int
    length: int
    files: int
    bytes: int
    largest: int
    sha256: str


def trailer(index_offset: int, checksum: bytes) -> bytes:
    """The last bytes of a file, where `checksum` covers the header and index members."""
    return TRAILER.pack(_TRAILER_START, index_offset, checksum, _TRAILER_END)


def field_fault(columns: Sequence[Sequence[Any]]) -> str | None:
    """Say what is wrong with one or more entries, given as one column for each of KEYS."""
    paths, sizes, etags, md5s, version_ids, blobs = columns
    if not _only(paths, str) or not _only(blobs, str, type(None)):
        return "a name that is not text"
    if not _only(sizes, int) or min(sizes) < 0 or max(sizes) > MAX_FILE_SIZE:
        return "no valid size"
    for key, column in (("etag", etags), ("md5", md5s), ("version_id", version_ids)):
        if not _only(column, str, type(None)):
            return f"a value of {key} that is not text"
        # These go into request headers, where a line break would start another header.
        text = "".join(filter(None, column))
        if not (text.isascii() and text.isprintable()):
            return f"a value of {key} that is not printable ASCII"
    if not all(etags) and not all(etag or md5 for etag, md5 in zip(etags, md5s, strict=True)):
        return "neither an ETag nor an MD5"
    return None


def pack_fault(columns: Sequence[Sequence[Any]]) -> str | None:
    """Like `field_fault`, given the columns of `md5`, `blob` and PACK_KEYS."""
    for md5, blob, offset, crc32 in zip(*columns, strict=True):
        if offset is None and crc32 is None:
            continue
        if type(offset) is not int or not 0 < offset <= MAX_FILE_SIZE or not blob:
            return "no valid place in a pack"
        if type(crc32) is not int or not 0 <= crc32 < 1 << 32 or not md5:
            return "no valid checksums for a packed file"
    return None


def _only(column: Sequence[object], *types: type) -> bool:
    return set(map(type, column)).issubset(types)

"""Writing a manifest in one pass, to a stream that must seek only if there are packs."""

import json
import os
import re
import zlib
from collections.abc import Iterable
from hashlib import sha256
from json.encoder import encode_basestring_ascii as quote
from typing import BinaryIO

from stager.errors import UsageError
from stager.selection import manifest_layout as layout
from stager.selection.entry import Entry
from stager.selection.manifest_layout import ManifestInfo, SliceRecord

DEFAULT_SLICE_SIZE = 1000

_LEVEL = 4  # ETags and MD5s barely compress, so more effort buys little
_SECRET = r"(?i)(?:^|[?&])sig=|AccountKey=|://[^/@]*:[^/@]*@"


def write_manifest(
    out: BinaryIO, source: str, batches: Iterable[list[Entry]], slice_size: int | None = None
) -> ManifestInfo:
    """Write pinned entries, none repeated, as a manifest of `source`."""
    writer = ManifestWriter(out, source, slice_size)
    for batch in batches:
        writer.add(batch)
    return writer.finish()


class ManifestWriter:
    """Call `add` with each batch, then `finish`. Until then, readers refuse the output."""

    def __init__(self, out: BinaryIO, source: str, slice_size: int | None = None) -> None:
        if slice_size is None:
            slice_size = DEFAULT_SLICE_SIZE
        if type(slice_size) is not int or slice_size < 1:
            raise UsageError(f"--slice-size takes a whole number, 1 or more, not {slice_size!r}")
        if re.search(_SECRET, source):
            raise UsageError("a manifest's source may not hold a secret; give it as a credential")
        self._out = out
        self._source = source
        self._slice_size = slice_size
        self._packed = False
        self._header = self._header_member(version=1)
        if len(self._header) > layout.MAX_LINE_BYTES // 2:
            raise UsageError("the source's address is too long for a manifest; use a shorter one")
        self._digest = sha256()
        self._records: list[SliceRecord] = []
        self._slice: _OpenSlice | None = None
        self._offset = len(self._header)
        out.write(self._header)

    def _header_member(self, version: int) -> bytes:
        line = _json_line(
            format=layout.FORMAT, version=version, source=self._source, slice_size=self._slice_size
        )
        # Left uncompressed, so that the first few bytes are enough to recognise the file.
        return zlib.compress(line, 0, layout.GZIP)

    def add(self, batch: list[Entry]) -> None:
        """Append entries. One that is unpinned or has a problem raises UsageError."""
        if not batch:
            return
        lines = _entry_lines(batch)
        self._packed = self._packed or any(entry.offset is not None for entry in batch)
        start = 0
        while start < len(batch):
            current = self._slice or self._open_slice()
            end = start + self._slice_size - current.files
            text = "".join(lines[start:end]).encode()
            self._digest.update(text)
            current.add(text, [entry.size or 0 for entry in batch[start:end]])
            if current.files == self._slice_size:
                self._close_slice()
            start = end

    def finish(self) -> ManifestInfo:
        """Write the index and the trailer. The stream is left open."""
        self._close_slice()
        if self._packed:  # both headers have the same length
            self._header = self._header_member(version=2)
            self._out.seek(-self._offset, os.SEEK_CUR)
            self._out.write(self._header)
            self._out.seek(self._offset - len(self._header), os.SEEK_CUR)
        records = self._records
        info = ManifestInfo(
            source=self._source,
            digest=self._digest.hexdigest(),
            files=sum(record.files for record in records),
            bytes=sum(record.bytes for record in records),
            slice_size=self._slice_size,
            slices=len(records),
            packed=self._packed,
        )
        columns = {
            key: [getattr(record, key) for record in records]
            for key in ("length", "bytes", "largest", "sha256")
        }
        line = _json_line(digest=info.digest, files=info.files, bytes=info.bytes, slices=columns)
        index = zlib.compress(line, _LEVEL, layout.GZIP)
        self._out.write(index + layout.trailer(self._offset, sha256(self._header + index).digest()))
        return info

    def _open_slice(self) -> "_OpenSlice":
        if len(self._records) == layout.MAX_SLICES:
            raise UsageError(
                f"a manifest holds at most {layout.MAX_SLICES:,} slices; "
                f"raise --slice-size above {self._slice_size}"
            )
        self._slice = _OpenSlice(self._out)
        return self._slice

    def _close_slice(self) -> None:
        if self._slice:
            record = self._slice.close(self._offset)
            self._records.append(record)
            self._offset += record.length
            self._slice = None


class _OpenSlice:
    """A gzip member being written, with the totals that the index needs."""

    def __init__(self, out: BinaryIO) -> None:
        self._out = out
        self._compressor = zlib.compressobj(_LEVEL, wbits=layout.GZIP)
        self._checksum = sha256()
        self.files = self._length = self._bytes = self._largest = 0

    def add(self, text: bytes, sizes: list[int]) -> None:
        self._write(self._compressor.compress(text))
        self.files += len(sizes)
        self._bytes += sum(sizes)
        self._largest = max(self._largest, *sizes)

    def close(self, offset: int) -> SliceRecord:
        self._write(self._compressor.flush())
        checksum = self._checksum.hexdigest()
        return SliceRecord(offset, self._length, self.files, self._bytes, self._largest, checksum)

    def _write(self, data: bytes) -> None:
        self._out.write(data)
        self._checksum.update(data)
        self._length += len(data)


def _json_line(**fields: object) -> bytes:
    return json.dumps(fields, separators=(",", ":")).encode() + b"\n"


def _entry_lines(batch: list[Entry]) -> list[str]:
    """Spell each entry in the one way that the digest is defined on."""
    if _fault(batch):
        entry = next(entry for entry in batch if _fault([entry]))
        raise UsageError(f"cannot pin {entry.path!r}: {_fault([entry])}; leave it out")
    lines = []
    for entry in batch:
        line = f'{{"path":{quote(entry.path)},"size":{entry.size}'
        if entry.etag:
            line += f',"etag":{quote(entry.etag)}'
        if entry.md5:
            line += f',"md5":{quote(entry.md5)}'
        if entry.version_id:
            line += f',"version_id":{quote(entry.version_id)}'
        if entry.offset is not None:
            line += (
                f',"blob":{quote(entry.blob_name)},"offset":{entry.offset},"crc32":{entry.crc32}'
            )
        elif entry.blob is not None and entry.blob != entry.path:
            line += f',"blob":{quote(entry.blob)}'
        if len(line) + 2 > layout.MAX_LINE_BYTES:
            raise UsageError(f"cannot pin {entry.path[:80]!r}: its entry is too long; leave it out")
        lines.append(line + "}\n")
    return lines


def _fault(batch: list[Entry]) -> str | None:
    for entry in batch:
        if entry.problem:
            return entry.problem
    columns = list(zip(*batch, strict=True))
    fault = layout.field_fault(columns[: len(layout.KEYS)])
    if columns[-2].count(None) < len(batch):
        fault = fault or layout.pack_fault([columns[3], columns[5], *columns[-2:]])
    return fault and f"it has {fault}"

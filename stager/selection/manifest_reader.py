"""Reading the parts of a manifest. Nothing in the file is trusted, and memory stays bounded."""

import json
import os
import re
from collections.abc import Callable, Iterator
from hashlib import sha256
from itertools import accumulate, repeat
from typing import Any, BinaryIO

from zlib_ng import zlib_ng

from stager.errors import UsageError
from stager.formats import refuse_newer
from stager.selection import manifest_layout as layout
from stager.selection.entry import Entry
from stager.selection.manifest_layout import ManifestInfo, SliceRecord

_CHUNK_BYTES = 1 << 20

# A line as stager writes it for a name that needs no escape. Matching it is twice as fast as
# parsing it, and checks it too.
_TEXT = r'"([^"]++)"'
_NEED_NO_ESCAPE = bytes(range(0x20, 0x7F)).replace(b"\\", b"")
_NUMBER = "(0|[1-9][0-9]{0,17}+)"
_USUAL_LINE = (
    rf'\{{"path":{_TEXT},"size":{_NUMBER}(?=,"etag"|,"md5")(?:,"etag":{_TEXT})?+(?:,"md5":{_TEXT})?+'
    rf'(?:,"version_id":{_TEXT})?+(?:,"blob":{_TEXT})?+%s\}}\n'
)
_USUAL_PLACE = f'(?:,"offset":{_NUMBER},"crc32":{_NUMBER})?+'


def looks_like_manifest(first_bytes: bytes) -> bool:
    """Tell a manifest of any version, sound or not, from other files. Give it 512 bytes or more."""
    pattern = rb'\{\s*"format"\s*:\s*"%s"' % layout.FORMAT.encode()
    return re.match(pattern, _first_member(first_bytes, 48)[0]) is not None


def _first_member(data: bytes, limit: int = layout.MAX_LINE_BYTES) -> tuple[bytes, int]:
    """Return the start of the first gzip member's text, and how much of `data` that took."""
    inflater = zlib_ng.decompressobj(layout.GZIP)
    try:
        text = inflater.decompress(data, limit)
    except zlib_ng.error:  # type: ignore[misc]
        return b"", 0
    return text, len(data) - len(inflater.unused_data)


class ManifestReader:
    """Checks the header and index when built, and each slice as it is read."""

    def __init__(self, stream: BinaryIO, label: str) -> None:
        self._stream = stream
        self._label = label
        header, header_member = self._read_header()
        index, index_offset = self._read_index(header_member)
        try:
            self.info, self.slices = _interpret(header, index, len(header_member), index_offset)
        except (KeyError, TypeError, ValueError):
            raise self.damaged("its header or index is not valid") from None

    def damaged(self, cause: str) -> UsageError:
        return UsageError(
            f"the manifest {self._label} is damaged: {cause}. "
            "Copy it again unchanged, or make a new one with `stager manifest`"
        )

    def check(self, record: SliceRecord) -> None:
        """Compare a slice with its checksum, at a small part of the cost of reading it."""
        for _ in self._stored_chunks(record):
            pass

    def entries(
        self, record: SliceRecord, on_text: Callable[[bytes], object] | None = None
    ) -> Iterator[list[Entry]]:
        """Yield a slice's entries in batches, passing their lines to `on_text`."""
        files = total = largest = 0
        for text in self.whole_lines(record):
            if on_text:
                on_text(text)
            columns = self.columns(text)
            sizes = columns[1]
            files, total, largest = files + len(sizes), total + sum(sizes), max(largest, max(sizes))
            if files > record.files:
                break
            no_rows = no_problems = repeat(None)
            in_pack: list[Any] = columns[6:]
            in_pack = in_pack or [repeat(None), repeat(None)]
            rows = zip(*columns[:6], no_rows, no_problems, *in_pack, strict=False)
            yield list(map(tuple.__new__, repeat(Entry), rows))  # Entry() itself is Python code
        if (files, total, largest) != (record.files, record.bytes, record.largest):
            raise self.damaged("a slice does not agree with the index")

    def _read_header(self) -> tuple[dict[str, Any], bytes]:
        data = self._read(0, layout.MAX_LINE_BYTES)
        if not looks_like_manifest(data):
            raise UsageError(
                f"{self._label} is not a stager manifest, or is damaged or decompressed. "
                "Make one with `stager manifest`; give a list of names with --files"
            )
        text, length = _first_member(data)
        header = self._json(text.partition(b"\n")[0])
        version = header.get("version")
        if type(version) is not int or version < 1:
            raise self.damaged("it has no valid format version")
        refuse_newer(f"The manifest {self._label}", version, layout.VERSION)
        return header, data[:length]

    def _read_index(self, header_member: bytes) -> tuple[Any, int]:
        end = self._size() - layout.TRAILER.size
        last = self._read(max(end, 0), layout.TRAILER.size).ljust(layout.TRAILER.size)
        _, offset, checksum, _ = layout.TRAILER.unpack(last)
        if (
            last != layout.trailer(offset, checksum)
            or not 0 < end - offset <= layout.MAX_INDEX_BYTES
        ):
            raise self.damaged("it was cut short, added to, or compressed again")
        member = self._read(offset, end - offset)
        if sha256(header_member + member).digest() != checksum:
            raise self.damaged("its header or index fails its checksum")
        text = b""
        for piece in self._inflate(iter([member])):
            text += piece
            if len(text) > layout.MAX_INDEX_BYTES:
                raise self.damaged("its index is too large")
        # Parsed, a text of tiny values would take dozens of times its own size.
        if text.count(b",") > 5 * layout.MAX_SLICES or text.count(b"[") + text.count(b"{") > 100:
            raise self.damaged("its index is too large")
        return self._json(text), offset

    def _stored_chunks(self, record: SliceRecord) -> Iterator[bytes]:
        checksum = sha256()
        end = record.offset + record.length
        for offset in range(record.offset, end, _CHUNK_BYTES):
            chunk = self._read(offset, min(_CHUNK_BYTES, end - offset))
            checksum.update(chunk)
            if offset + _CHUNK_BYTES >= end and checksum.hexdigest() != record.sha256:
                raise self.damaged(f"the slice at byte {record.offset:,} fails its checksum")
            yield chunk

    def _inflate(self, chunks: Iterator[bytes]) -> Iterator[bytes]:
        """Decompress exactly one gzip member, a bounded piece at a time."""
        inflater = zlib_ng.decompressobj(layout.GZIP)
        try:
            for chunk in chunks:
                while chunk and not inflater.unused_data:
                    yield inflater.decompress(chunk, _CHUNK_BYTES)
                    chunk = inflater.unconsumed_tail
        except zlib_ng.error:  # type: ignore[misc]
            raise self.damaged("a part of it cannot be decompressed") from None
        if not inflater.eof or inflater.unused_data:
            raise self.damaged("a part of it does not end where the index says")

    def whole_lines(self, record: SliceRecord) -> Iterator[bytes]:
        rest = b""
        for piece in self._inflate(self._stored_chunks(record)):
            lines, newline, rest = (rest + piece).rpartition(b"\n")
            if len(rest) > layout.MAX_LINE_BYTES:
                raise self.damaged("a line is too long")
            if newline:
                yield lines + newline
        if rest:
            raise self.damaged("a slice ends in the middle of a line")

    def columns(self, text: bytes) -> list[list[Any]]:
        """The entries of whole lines, as one list for each key."""
        keys = layout.KEYS + layout.PACK_KEYS if self.info.packed else layout.KEYS
        columns, fault = _match_usual_lines(text, self.info.packed), None
        if columns is None:
            rows = self._json(b"[%s]" % text[:-1].replace(b"\n", b","))
            if len(rows) != text.count(b"\n") or set(map(type, rows)) != {dict}:
                raise self.damaged("a line is not one JSON object")
            columns = [list(map(dict.get, rows, repeat(key))) for key in keys]
            fault = layout.field_fault(columns[: len(layout.KEYS)])
        if self.info.packed:
            fault = fault or layout.pack_fault([columns[3], *columns[5:]])
        if fault:
            raise self.damaged(f"an entry has {fault}")
        return columns

    def _json(self, text: bytes) -> Any:
        try:
            return json.loads(text.decode())
        except (ValueError, RecursionError):
            raise self.damaged("a line is not valid JSON") from None

    def _size(self) -> int:
        try:
            return self._stream.seek(0, os.SEEK_END)
        except OSError as error:
            raise self._unreadable(error) from error

    def _read(self, offset: int, length: int) -> bytes:
        try:
            self._stream.seek(offset)
            data = self._stream.read(length)
            while len(data) < length and (more := self._stream.read(length - len(data))):
                data += more
        except OSError as error:
            raise self._unreadable(error) from error
        return data

    def _unreadable(self, error: OSError) -> UsageError:
        cause = error.strerror or type(error).__name__  # the full text may hold a signed URL
        return UsageError(f"cannot read the manifest {self._label} ({cause}); try a local copy")


def _match_usual_lines(text: bytes, packed: bool) -> list[list[Any]] | None:
    """A column for each key, unless some line is not of the usual form."""
    line = re.compile(_USUAL_LINE % (_USUAL_PLACE if packed else ""))
    parts, step = line.split(text.decode("latin-1")), line.groups + 1
    if any(parts[::step]):  # what lies between the matches
        return None
    if len(text.translate(None, _NEED_NO_ESCAPE)) != len(parts) // step:  # but for the lines' ends
        return None
    columns = [parts[start::step] for start in range(1, step)]
    columns[1] = list(map(int, columns[1]))
    for numbers in columns[len(layout.KEYS) :]:
        numbers[:] = [number and int(number) for number in numbers]
    return columns


def _interpret(
    header: Any, index: Any, start: int, end: int
) -> tuple[ManifestInfo, list[SliceRecord]]:
    """Check that slices fill the file from `start` to `end`, and that the totals add up."""
    columns = index["slices"]
    lengths, totals, largest = columns["length"], columns["bytes"], columns["largest"]
    info = ManifestInfo(
        header["source"],
        index["digest"],
        index["files"],
        index["bytes"],
        header["slice_size"],
        len(lengths),
        packed=header["version"] >= 2,
    )
    numbers = [info.files, info.bytes, info.slice_size, *lengths, *totals, *largest]
    if not (
        set(map(type, numbers)) == {int}
        and min(numbers) >= 0
        and isinstance(info.source, str)
        and re.fullmatch("[0-9a-f]{64}", info.digest)
        and info.slice_size > 0
        and info.slices == -(-info.files // info.slice_size) <= layout.MAX_SLICES
        and all(lengths)
        and start + sum(lengths) == end
        and sum(totals) == info.bytes <= info.files * layout.MAX_FILE_SIZE
        and info.files <= layout.MAX_FILE_SIZE
    ):
        raise ValueError
    offsets = list(accumulate(lengths, initial=start))[:-1]
    files = [min(info.slice_size, info.files - n) for n in range(0, info.files, info.slice_size)]
    rows = zip(offsets, lengths, files, totals, largest, columns["sha256"], strict=True)
    return info, list(map(SliceRecord._make, rows))

"""The bytes of a manifest: reading and writing them. docs/formats.md is the specification."""

import json
import os
import re
import struct
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from hashlib import sha256
from itertools import accumulate, groupby, repeat
from json.encoder import encode_basestring_ascii as quote
from operator import itemgetter
from typing import Any, BinaryIO, NamedTuple

from zlib_ng import zlib_ng

from stager.errors import UsageError
from stager.formats import refuse_newer
from stager.selection.entry import Entry, weak_etag

FORMAT = "stager-manifest"
VERSION = 2  # the newest; only a manifest with packed entries is written in it
DEFAULT_SLICE_SIZE = 1000
MAX_LINE_BYTES = 64 << 10
MAX_SLICES = 250_000
MAX_INDEX_BYTES = 32 << 20
MAX_FILE_SIZE = 2**63 - 1

_GZIP = 31  # zlib's `wbits` for a gzip member
_LEVEL = 4  # ETags and MD5s barely compress, so more effort buys little
_CHUNK_BYTES = 1 << 20
_SECRET = r"(?i)(?:^|[?&])sig=|AccountKey=|://[^/@]*:[^/@]*@"

# An entry's keys, in the order of both the line and the fields of Entry.
KEYS = ("path", "size", "etag", "md5", "version_id", "blob")
PACK_KEYS = ("offset", "crc32")  # since version 2; the last fields of Entry

# The trailer is an empty gzip member that carries its payload in the header's extra field.
_TRAILER_START = bytes.fromhex("1f8b 08 04 00000000 00 ff 2c00") + b"SM\x28\x00"
_TRAILER_END = bytes.fromhex("0300 00000000 00000000")
TRAILER = struct.Struct("<16sQ32s10s")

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


def looks_like_manifest(first_bytes: bytes) -> bool:
    """Tell a manifest of any version, sound or not, from other files. Give it 512 bytes or more."""
    pattern = rb'\{\s*"format"\s*:\s*"%s"' % FORMAT.encode()
    return re.match(pattern, _first_member(first_bytes, 48)[0]) is not None


def _first_member(data: bytes, limit: int = MAX_LINE_BYTES) -> tuple[bytes, int]:
    """Return the start of the first gzip member's text, and how much of `data` that took."""
    inflater = zlib_ng.decompressobj(_GZIP)
    try:
        text = inflater.decompress(data, limit)
    except zlib_ng.error:  # type: ignore[misc]
        return b"", 0
    return text, len(data) - len(inflater.unused_data)


class ManifestReader:
    """Checks the header and index when built, and each slice as it is read, in bounded memory.

    The caller owns `stream`. `label` names it in errors.
    """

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

    def entries(self, records: list[SliceRecord]) -> Iterator[list[Entry]]:
        """Yield the entries of some slices, in batches."""
        nothing: Any = repeat(None)
        for record, texts in groupby(self._texts(records), itemgetter(0)):
            total = largest = 0
            for _, text in texts:
                columns = self.columns(text)
                total, largest = total + sum(columns[1]), max(largest, *columns[1])
                in_pack = columns[6:] or [nothing, nothing]
                rows = zip(*columns[:6], nothing, nothing, *in_pack, strict=False)
                yield list(map(tuple.__new__, repeat(Entry), rows))  # Entry() itself is Python code
            if (total, largest) != (record.bytes, record.largest):
                raise self.damaged("a slice does not agree with the index")

    def lines(self) -> Iterator[bytes]:
        """Yield the text of all entries, for callers that give it to `columns` elsewhere."""
        return (text for _, text in self._texts(self.slices))

    def _read_header(self) -> tuple[dict[str, Any], bytes]:
        data = self._read(0, MAX_LINE_BYTES)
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
        refuse_newer(f"The manifest {self._label}", version, VERSION)
        return header, data[:length]

    def _read_index(self, header_member: bytes) -> tuple[Any, int]:
        with self._reading():
            end = self._stream.seek(0, os.SEEK_END) - TRAILER.size
        last = self._read(max(end, 0), TRAILER.size).ljust(TRAILER.size)
        _, offset, checksum, _ = TRAILER.unpack(last)
        if last != trailer(offset, checksum) or not 0 < end - offset <= MAX_INDEX_BYTES:
            raise self.damaged("it was cut short, added to, or compressed again")
        member = self._read(offset, end - offset)
        if sha256(header_member + member).digest() != checksum:
            raise self.damaged("its header or index fails its checksum")
        text = b""
        for piece in self._inflate(iter([member])):
            text += piece
            if len(text) > MAX_INDEX_BYTES:
                raise self.damaged("its index is too large")
        # Parsed, a text of tiny values would take dozens of times its own size.
        if text.count(b",") > 5 * MAX_SLICES or text.count(b"[") + text.count(b"{") > 100:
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
        inflater = zlib_ng.decompressobj(_GZIP)
        try:
            for chunk in chunks:
                while chunk and not inflater.unused_data:
                    yield inflater.decompress(chunk, _CHUNK_BYTES)
                    chunk = inflater.unconsumed_tail
        except zlib_ng.error:  # type: ignore[misc]
            raise self.damaged("a part of it cannot be decompressed") from None
        if not inflater.eof or inflater.unused_data:
            raise self.damaged("a part of it does not end where the index says")

    def _texts(self, records: list[SliceRecord]) -> Iterator[tuple[SliceRecord, bytes]]:
        """Runs of whole lines, each with its slice."""
        digest = sha256()
        for record in records:
            rest, files = b"", 0
            for piece in self._inflate(self._stored_chunks(record)):
                lines, newline, rest = (rest + piece).rpartition(b"\n")
                if len(rest) > MAX_LINE_BYTES:
                    raise self.damaged("a line is too long")
                if (files := files + piece.count(b"\n")) > record.files:
                    break
                if text := lines + newline:
                    digest.update(text)
                    yield record, text
            if rest or files != record.files:
                raise self.damaged("a slice does not agree with the index")
        if records == self.slices and digest.hexdigest() != self.info.digest:
            raise self.damaged("its entries do not match its digest")

    def columns(self, text: bytes) -> list[list[Any]]:
        """The entries of whole lines, as one list for each key."""
        keys = KEYS + PACK_KEYS if self.info.packed else KEYS
        columns, fault = _match_usual_lines(text, self.info.packed), None
        if columns is None:
            rows = self._json(b"[%s]" % text[:-1].replace(b"\n", b","))
            if len(rows) != text.count(b"\n") or set(map(type, rows)) != {dict}:
                raise self.damaged("a line is not one JSON object")
            columns = [list(map(dict.get, rows, repeat(key))) for key in keys]
            fault = field_fault(columns[: len(KEYS)])
        if self.info.packed:
            fault = fault or pack_fault([columns[3], *columns[5:]])
        if fault:
            raise self.damaged(f"an entry has {fault}")
        return columns

    def _json(self, text: bytes) -> Any:
        try:
            return json.loads(text.decode())
        except (ValueError, RecursionError):
            raise self.damaged("a line is not valid JSON") from None

    def _read(self, offset: int, length: int) -> bytes:
        with self._reading():
            self._stream.seek(offset)
            data = self._stream.read(length)
            while len(data) < length and (more := self._stream.read(length - len(data))):
                data += more
        return data

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            cause = error.strerror or type(error).__name__  # the full text may hold a signed URL
            raise UsageError(
                f"cannot read the manifest {self._label} ({cause}); try a local copy"
            ) from error


def _match_usual_lines(text: bytes, packed: bool) -> list[list[Any]] | None:
    """A column for each key, unless some line is not of the usual form."""
    line = re.compile(_USUAL_LINE % (_USUAL_PLACE if packed else ""))
    parts, step = line.split(text.decode("latin-1")), line.groups + 1
    if any(parts[::step]):  # what lies between the matches
        return None
    if len(text.translate(None, _NEED_NO_ESCAPE)) != len(parts) // step:  # only line ends remain
        return None
    columns = [parts[start::step] for start in range(1, step)]
    columns[1] = list(map(int, columns[1]))
    for numbers in columns[len(KEYS) :]:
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
        and info.slices == -(-info.files // info.slice_size) <= MAX_SLICES
        and all(lengths)
        and start + sum(lengths) == end
        and sum(totals) == info.bytes <= info.files * MAX_FILE_SIZE
        and info.files <= MAX_FILE_SIZE
    ):
        raise ValueError
    offsets = list(accumulate(lengths, initial=start))[:-1]
    files = [min(info.slice_size, info.files - n) for n in range(0, info.files, info.slice_size)]
    rows = zip(offsets, lengths, files, totals, largest, columns["sha256"], strict=True)
    return info, list(map(SliceRecord._make, rows))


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
        if len(self._header) > MAX_LINE_BYTES // 2:
            raise UsageError("the source's address is too long for a manifest; use a shorter one")
        self._digest = sha256()
        self._records: list[SliceRecord] = []
        self._offset = len(self._header)
        self._start_slice()
        out.write(self._header)

    def _start_slice(self) -> None:
        self._compressor = zlib.compressobj(_LEVEL, wbits=_GZIP)
        self._checksum = sha256()
        self._length = self._files = self._bytes = self._largest = 0

    def _header_member(self, version: int) -> bytes:
        line = _json_line(
            format=FORMAT, version=version, source=self._source, slice_size=self._slice_size
        )
        # Left uncompressed, so that the first few bytes are enough to recognise the file.
        return zlib.compress(line, 0, _GZIP)

    def add(self, batch: list[Entry]) -> None:
        """Append entries. One that is unpinned or has a problem raises UsageError."""
        if not batch:
            return
        lines = _entry_lines(batch)
        self._packed = self._packed or any(entry.offset is not None for entry in batch)
        start = 0
        while start < len(batch):
            if len(self._records) == MAX_SLICES:
                raise UsageError(
                    f"a manifest holds at most {MAX_SLICES:,} slices; "
                    f"raise --slice-size above {self._slice_size}"
                )
            end = start + self._slice_size - self._files
            text = "".join(lines[start:end]).encode()
            self._digest.update(text)
            self._write(self._compressor.compress(text))
            sizes = [entry.size or 0 for entry in batch[start:end]]
            self._files += len(sizes)
            self._bytes += sum(sizes)
            self._largest = max(self._largest, *sizes)
            if self._files == self._slice_size:
                self._end_slice()
            start = end

    def finish(self) -> ManifestInfo:
        """Write the index and the trailer. The stream is left open."""
        if self._files:
            self._end_slice()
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
        index = zlib.compress(line, _LEVEL, _GZIP)
        self._out.write(index + trailer(self._offset, sha256(self._header + index).digest()))
        return info

    def _end_slice(self) -> None:
        self._write(self._compressor.flush())
        totals = self._length, self._files, self._bytes, self._largest
        self._records.append(SliceRecord(self._offset, *totals, self._checksum.hexdigest()))
        self._offset += self._length
        self._start_slice()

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
            line += f',"etag":{quote(weak_etag(entry.etag))}'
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
        if len(line) + 2 > MAX_LINE_BYTES:
            raise UsageError(f"cannot pin {entry.path[:80]!r}: its entry is too long; leave it out")
        lines.append(line + "}\n")
    return lines


def _fault(batch: list[Entry]) -> str | None:
    for entry in batch:
        if entry.problem:
            return entry.problem
    columns = list(zip(*batch, strict=True))
    fault = field_fault(columns[: len(KEYS)])
    if columns[-2].count(None) < len(batch):
        fault = fault or pack_fault([columns[3], columns[5], *columns[-2:]])
    return fault and f"it has {fault}"

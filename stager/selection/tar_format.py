"""Plain uncompressed tars: writing a pack's members, and finding those of anyone's tar."""

import hashlib
import tarfile
import zlib
from base64 import b64encode
from collections.abc import Iterator
from contextlib import closing
from typing import Any, Protocol

from stager.selection.entry import Entry, name_bytes
from stager.selection.scratch import ScratchTable, from_cell, to_cell

BLOCK = tarfile.BLOCKSIZE
END = bytes(2 * BLOCK)

_TIME = 946_684_800  # of every member, so that equal files make equal packs; tar warns of 0
_READ_SIZE = 256 << 10  # also the most that a header, with its long names, may take
_COMPRESSED = (b"\x1f\x8b", b"BZh9", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd", b"\x04\x22\x4d\x18")
_MAGIC, _PREFIX = slice(257, 265), slice(345, 500)  # of a header
GNU_FOLDER, GNU_LABEL = b"D", b"V"
_FOLDER = "it is a folder"


class DamagedTarError(Exception):
    """The rest of the tar cannot be read. The message completes "The tar ..."."""


class CompressedTarError(Exception):
    pass


class Seekable(Protocol):
    def read(self, size: int, /) -> bytes: ...

    def seek(self, offset: int, /) -> int: ...

    def tell(self) -> int: ...


def header(path: str, size: int) -> bytes:
    member = tarfile.TarInfo(path)
    member.size, member.mtime = size, _TIME
    return member.tobuf(tarfile.PAX_FORMAT, "utf-8")


def padding(size: int) -> bytes:
    return bytes(-size % BLOCK)


def members(file: Seekable, size: int) -> Iterator[Entry]:
    """What tar would extract, but the folders: each with its place and checksums, or a `problem`.

    It reads `file` once, from start to end. If that fails, what came before is yielded first.
    """
    with closing(ScratchTable(3)) as found:  # the name, the member's number, its entry
        found.index()
        failure = None
        try:
            for number, member in enumerate(_headers(file, size)):
                entry = _entry(member, file, found)
                found.add([(name_bytes(entry.path), number, to_cell(entry))])
        except Exception as error:
            failure = error
        for rows in found.with_prefix(b""):
            namesakes = found.with_keys(list({name for name, _, _ in rows}))
            last = {name: number for name, number, _ in sorted(namesakes)}
            entries = (from_cell(cell) for name, number, cell in rows if number == last[name])
            yield from (entry for entry in entries if entry.problem != _FOLDER)
        if failure:
            raise failure


def _headers(file: Seekable, size: int) -> Iterator[tarfile.TarInfo]:
    """Zeros end a tar. If more follows them, nothing tells a lost member from a second tar."""
    bounded: Any = _Bounded(file)
    position = 0
    end: int | None = None
    while position < size:
        file.seek(position)
        block = file.read(BLOCK)
        if not block.strip(b"\0"):
            end = position if end is None else end
            position += BLOCK
            continue
        if end is not None:
            raise DamagedTarError(
                f"goes on after zeros at byte {end:,}, so members may be lost. If tars were joined "
                "with `cat`, store them apart, or join them with `tar --concatenate`"
            )
        start = file.seek(position)
        try:
            tar = tarfile.TarFile(fileobj=bounded, encoding="utf-8")
            while member := tar.next():
                tar.members.clear()  # type: ignore[attr-defined]  # it would keep millions
                if member.size < 0 or not position < member.offset_data <= tar.offset:
                    raise tarfile.ReadError
                if tar.offset - BLOCK >= size:
                    raise DamagedTarError(f"is cut short, inside {member.name[:200]!r}")
                position = tar.offset
                if member.type != GNU_LABEL:
                    yield member
            if position == start:  # past the first block, `tarfile` takes damage for the end
                raise tarfile.ReadError
        except (tarfile.TarError, ValueError, LookupError, RecursionError, OverflowError):
            if position == 0 and block.startswith(_COMPRESSED):
                raise CompressedTarError from None
            raise DamagedTarError(f"has no valid header at byte {position:,}") from None
    if end is None:
        raise DamagedTarError("lacks its end marker, so it may be cut short")


def extracted_name(name: str) -> str:
    return "/".join(part for part in name.split("/") if part not in ("", "."))


def real_name(member: tarfile.TarInfo, file: Seekable) -> str:
    """GNU's incremental tars keep times where others keep a prefix, and `tarfile` joins them on."""
    file.seek(member.offset_data - BLOCK)
    block = file.read(BLOCK)
    times = block[_PREFIX].partition(b"\0")[0].decode(errors="surrogateescape")
    is_gnu = block[_MAGIC] == tarfile.GNU_MAGIC
    return member.name.removeprefix(f"{times}/") if is_gnu and times else member.name


def _entry(member: tarfile.TarInfo, file: Seekable, earlier: ScratchTable) -> Entry:
    if member.issparse():
        detail = "it is stored sparse inside its tar; make the tar again without --sparse"
        return Entry(extracted_name(member.name), problem=detail)
    name = real_name(member, file)
    path = extracted_name(name)
    if member.isdir() or member.type == GNU_FOLDER or name.endswith("/"):
        return Entry(path, problem=_FOLDER)
    if member.islnk():
        targets = earlier.with_keys([name_bytes(extracted_name(member.linkname))])
        if (last := max(targets, default=None)) and from_cell(last[2]).problem != _FOLDER:
            return from_cell(last[2])._replace(path=path)
        return Entry(path, problem="it is a hard link to a file that its tar lacks")
    if member.issym():
        return Entry(path, problem="it is a symbolic link inside its tar")
    if not member.isreg():
        return Entry(path, problem="it is not a plain file inside its tar")
    md5, crc32, left = hashlib.md5(usedforsecurity=False), 0, member.size
    file.seek(member.offset_data)
    while left:
        if not (chunk := file.read(min(left, _READ_SIZE))):
            raise DamagedTarError(f"is cut short, inside {path[:200]!r}")
        md5.update(chunk)
        crc32, left = zlib.crc32(chunk, crc32), left - len(chunk)
    digest = b64encode(md5.digest()).decode()
    return Entry(path, member.size, md5=digest, offset=member.offset_data, crc32=crc32)


class _Bounded:
    """`tarfile` reads into memory whatever length a header claims for its extension."""

    def __init__(self, file: Seekable) -> None:
        self._file = file
        self.seek, self.tell = file.seek, file.tell

    def read(self, size: int) -> bytes:
        if not 0 <= size <= _READ_SIZE:
            raise tarfile.ReadError
        return self._file.read(size)

"""Putting small files into packs, which are plain tars.

Beside each pack lies an index of its members. A publisher reads them all, so it reuses the packs of
earlier versions, and of a run that was killed before it made one.
"""

import contextlib
import json
import zlib
from typing import NamedTuple

from stager.engine.jobs import estimate_runs
from stager.formats import refuse_newer
from stager.selection import tar_format
from stager.selection.entry import Entry
from stager.selection.manifest_format import field_fault, pack_fault
from stager.storage.content import BLOCK_SIZE, Content
from stager.units import MIB

PACK_SIZE = 32 * MIB
LARGEST_PACKED = MIB  # above it, a request's cost is small beside the bytes

_WORTH_PACKING = 1000  # files; fewer arrive within a second or two either way
_INDEX_VERSION = 1
_SAMPLE_ROOM = 2 * MIB  # in a pack with less left, no new sample begins


class Packing(NamedTuple):
    """So many `files` take a request each, and would take about `requests` in all if packed."""

    files: int
    requests: int

    @classmethod
    def of(cls, files: int, size: int) -> "Packing | None":
        """Given the files that `would_pack`, and their bytes. None if it would hardly help."""
        return cls(files, estimate_runs(files, size)) if files >= _WORTH_PACKING else None

    def __str__(self) -> str:
        return (
            f"Packing would help: {self.files:,} small files take a request each, and would take "
            f"about {self.requests:,} in all after `stager publish SOURCE NAME --pack`."
        )


def would_pack(entry: Entry) -> bool:
    return entry.offset is None and (entry.size or 0) <= LARGEST_PACKED


class OpenPack:
    """A tar being filled, in blocks that are ready to upload."""

    def __init__(self) -> None:
        self.members: list[Entry] = []
        self._size = 0
        self._content = Content("a pack")
        self._pieces: list[bytes] = []  # of the last block

    def has_room_for(self, path: str, size: int) -> bool:
        """The files of one WebDataset sample, such as a.jpg and a.json, stay together."""
        if not self.members:
            return True
        # The longest header takes 6 KiB, for a name of 1,024 characters.
        left = PACK_SIZE - self._size - size - (8 << 10)
        if left >= _SAMPLE_ROOM:
            return True
        return left >= 0 and _sample_of(path) == _sample_of(self.members[-1].path)

    def add(self, path: str, data: bytes, md5: str, stamp: str | None) -> Entry:
        """The entry's `etag` is the stamp, and it has no `blob` until the pack is closed."""
        self._write(tar_format.header(path, len(data)))
        entry = Entry(path, len(data), stamp, md5, offset=self._size, crc32=zlib.crc32(data))
        self._write(data)
        self._write(tar_format.padding(len(data)))
        self.members.append(entry)
        return entry

    def _write(self, data: bytes) -> None:
        room = self._content.size + BLOCK_SIZE - self._size
        self._size += len(data)
        if len(data) > room:
            self._content.add(b"".join([*self._pieces, data[:room]]))
            self._pieces, data = [], data[room:]
        self._pieces.append(data)

    def close(self) -> tuple[Content, bytes]:
        """The tar, and its index."""
        self._write(tar_format.END)
        self._content.add(b"".join(self._pieces))
        return self._content, encode_index(self.members, self._content.size, self._content.md5)


def encode_index(members: list[Entry], size: int, md5: str) -> bytes:
    files = [[e.path, e.size, e.md5, e.offset, e.crc32, e.etag] for e in members]
    crc32 = zlib.crc32(_compact(files))
    return _compact(
        {"version": _INDEX_VERSION, "size": size, "md5": md5, "crc32": crc32, "files": files}
    )


def read_index(pack: str, pack_size: int, index: bytes) -> tuple[list[Entry], object]:
    """The members, and the pack's MD5 if the index has it.

    An index that is damaged or not of this pack has no members, which means packing again.
    """
    with contextlib.suppress(ValueError, LookupError, TypeError, RecursionError):
        found = json.loads(index)
        refuse_newer(f"The index of {pack}", found["version"], _INDEX_VERSION)
        members = [
            Entry(path, size, stamp, md5, blob=pack, offset=offset, crc32=crc32)
            for path, size, md5, offset, crc32, stamp in found["files"]
        ]
        columns = list(zip(*members, strict=True))
        if (
            (found["version"], found["size"]) == (_INDEX_VERSION, pack_size)
            # A wrong offset would go into every later version, and show only at a download.
            and found["crc32"] == zlib.crc32(_compact(found["files"]))
            and not field_fault(columns[:6])
            and not pack_fault([columns[3], columns[5], *columns[-2:]])
        ):
            return members, found.get("md5")
    return [], None


def _compact(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


def _sample_of(path: str) -> tuple[str, str]:
    folder, _, name = path.rpartition("/")
    return folder, name.partition(".")[0]

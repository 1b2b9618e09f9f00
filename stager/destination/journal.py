"""The log of files that have landed, appended to by every process of a run.

A record is written before its file gets its name, so a kill at any moment loses track of nothing.
Items end with NUL, which no name holds. docs/failures.md describes them.
"""

import contextlib
import errno
import math
import os
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from stager.destination.folder import JOURNAL, Folder
from stager.formats import refuse_newer
from stager.linux import boot_id

VERSION = 2
NO_CRC = -1
LABELS = "labels-"  # starts the origin of a version's labels file
RESTORED = "restored-"  # and that of a checkpoint's file
UNTRUSTED, UNCHECKED, TRUSTED = range(3)  # UNCHECKED: its stored MD5 was not compared
_FEW_FILES = 64  # are flushed one by one, so as not to wait for what other programs have written
_BLOCK = 1 << 20

# A `FileRecord` as far as `written`. A plain tuple is quicker to make.
Fields = tuple[str, int, int, str, str, str, int, int, int]


class FileRecord(NamedTuple):
    """A file that stager put in the folder."""

    path: str
    size: int
    mtime_ns: int
    origin: str  # a hash of the source and the blob's name, since ETags are not unique
    etag: str
    md5: str  # as stored with the blob, or ""
    trust: int
    crc32: int = NO_CRC  # of its bytes as they landed
    written: int = 1  # 0 for a file of the user's that was found to be right
    share: str = ""  # the shard whose run last selected it; see `pruning.share_of`
    leftover: int = 0  # 1 if the latest request does not hold it

    @property
    def is_labels(self) -> bool:
        return self.origin.startswith(LABELS)


def are_siblings(one: str, other: str) -> bool:
    """Whether two shares may be those of two nodes that fill one folder together."""
    (shard, _, job), (other_shard, _, other_job) = one.partition(" "), other.partition(" ")
    if shard == other_shard or (job and other_job and job != other_job):
        return False
    return shard.partition("/")[2] == other_shard.partition("/")[2]


class JournalWriter:
    def __init__(self, folder: Folder, share: str = "") -> None:
        """The writer that creates the journal gives the `share` of all its records."""
        self._folder = folder
        self._fd = folder.open(JOURNAL, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        self._flushed = 0
        self._is_torn = False
        if not self.size():
            self._append(f"stager-journal {VERSION} {boot_id() or 'unknown'} {share}\0")

    def add(self, records: list[Fields]) -> None:
        items = [
            f"{size}\t{mtime_ns}\t{origin}\t{etag}\t{md5}\t{trust}\t{crc32}\t{written}\t{path}\0"
            for path, size, mtime_ns, origin, etag, md5, trust, crc32, written in records
        ]
        # A full disk may have cut another process's item short, which must not swallow ours.
        self._append("\0" + "".join(items))

    def size(self) -> int:
        return os.fstat(self._fd).st_size

    def flush(self) -> None:
        """Make everything recorded so far survive a loss of power."""
        size = self.size()
        _flush_files(self._folder, self._flushed)
        self._flushed = size
        self._append(f"flushed {size}\0")
        os.fsync(self._fd)

    def close(self) -> None:
        fd, self._fd = self._fd, -1  # see `Folder.close`
        os.close(fd)

    def _append(self, item: str) -> None:
        data = item.encode()
        if self._is_torn or os.write(self._fd, data) < len(data):
            self._is_torn = True  # the next item would be read as the rest of this one
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def _flush_files(folder: Folder, start: int) -> None:
    """Flush the files that are recorded from byte `start` on."""
    few = None
    with contextlib.suppress(OSError):  # failing to read the journal is no lost write
        few = [record[:3] for record in islice(read_records(folder, start), _FEW_FILES + 1)]
    folder.flush(few if few is not None and len(few) <= _FEW_FILES else None)


def _items(folder: Folder, start: int = 0) -> Iterator[bytes]:
    with open(folder.open(JOURNAL, os.O_RDONLY), "rb") as file:
        file.seek(start)
        rest = b""
        while block := file.read(_BLOCK):
            *items, rest = (rest[-_BLOCK:] + block).split(b"\0")
            yield from items


def read_header(folder: Folder) -> tuple[int, str, str]:
    """The version, which is 0 if the header is damaged, the boot and the share."""
    header = next(_items(folder), b"").decode(errors="replace")
    name, version, boot, share = [*header.split(" ", 3), "", "", ""][:4]
    if name != "stager-journal" or not version.isdecimal() or len(version) > 9:
        return 0, "", ""
    refuse_newer(f"{folder.path}/{JOURNAL}", int(version), VERSION)
    return int(version), boot, share


def recover_records(folder: Folder, *, flush: bool) -> Iterator[FileRecord]:
    """What an earlier run left. After a reboot, the files that it had not flushed are untrusted."""
    marks = (item[8:] for item in _items(folder) if item.startswith(b"flushed "))
    flushed = max((int(mark) for mark in marks if mark.isdigit() and len(mark) < 20), default=0)
    if read_header(folder)[1] != boot_id():
        return read_records(folder, flushed=flushed)
    if flush:
        _flush_files(folder, flushed)
    return read_records(folder)


def read_records(folder: Folder, start: int = 0, flushed: float = math.inf) -> Iterator[FileRecord]:
    """Those from byte `start` on, without the damaged ones. Past `flushed`, they are untrusted."""
    version, _, share = read_header(folder)
    position = start
    for item in _items(folder, start) if version else ():
        position += len(item) + 1
        try:
            fields = item.decode().split("\t", 8 if version > 1 else 6)
            if version == 1:
                fields[6:6] = str(NO_CRC), "1"
            size, mtime_ns, origin, etag, md5, trust, crc32, written, path = fields
            stamp = int(size), int(mtime_ns)
            checks = int(trust) if position <= flushed else UNTRUSTED, int(crc32), int(written)
        except ValueError:
            continue
        if max(map(abs, stamp + checks)) < 1 << 63:  # SQLite holds nothing larger
            yield tuple.__new__(FileRecord, (path, *stamp, origin, etag, md5, *checks, share, 0))

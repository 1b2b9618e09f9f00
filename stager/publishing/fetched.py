"""Rules for an upload of files that stager downloaded or mounted. Everything here blocks.

Such a file must not undo a later change in storage, nor pass for all of an unfinished request.
"""

import functools
from contextlib import closing
from typing import NamedTuple

from stager.destination.folder import JOURNAL, Folder
from stager.destination.journal import UNTRUSTED, FileRecord
from stager.destination.mount_status import mount_around, mount_error
from stager.destination.ready import is_copy, needed_shards, read_ready
from stager.destination.state import OUTDATED, STATE, read_only_records
from stager.selection.entry import RESERVED_PREFIX
from stager.sources.staged import staged_top
from stager.storage.base import Cause, RequestError
from stager.storage.open_files import Stamp


class _Download(NamedTuple):
    source: str | None  # None unless it is ready
    records: dict[str, FileRecord]  # by name in the download
    is_copy: bool  # so its files' times prove nothing


class Origin(NamedTuple):
    """The blob that a file was fetched from."""

    url: str
    etag: str | None = None  # None for a mounted file, which cannot have been edited
    crc32: int | None = None  # where only its bytes can tell whether it has been edited


def _download_in(top: str, prefix: str) -> _Download:
    """With the records under `prefix`. Later passes read them again only after another run."""
    with closing(Folder(top or "/", create=False)) as folder:
        marker = read_ready(folder)
        is_ready = marker is not None and all(needed_shards(marker).values())
        written = (folder.status(name) for name in (JOURNAL, STATE))
        records = _records(top, prefix, *(status and Stamp.of(status) for status in written))
        copied = marker is not None and is_copy(folder, marker)
    return _Download(str(marker.get("source")) if marker and is_ready else None, records, copied)


@functools.lru_cache(maxsize=4)
def _records(top: str, prefix: str, *_stamps: Stamp | None) -> dict[str, FileRecord]:
    with closing(Folder(top or "/", create=False)) as folder:
        return {r.path: r for r in read_only_records(folder) if r.path.startswith(prefix)}


class FetchedFiles:
    """One look at the downloads and mounts that lie above or below `root`, a real path."""

    def __init__(self, root: str, *, sends_leftovers: bool) -> None:
        self.copies_of: dict[str, Origin] = {}
        self.problems: dict[str, RequestError] = {}
        self.leftovers = 0  # that were left out, since they could replace newer blobs
        self._root = root
        self._sends_leftovers = sends_leftovers
        self._top_of = functools.cache(staged_top)
        self._mount_around = functools.cache(mount_around)
        self._download_in = functools.cache(_download_in)

    def is_to_send(self, name: str, path: str, stamp: Stamp) -> bool:
        """The files of an unfinished request are whole, so they go although it is reported."""
        folder, _, base = path.rpartition("/")
        if base.startswith(f"{RESERVED_PREFIX}-"):
            return False
        if mount := self._mount_around(folder):
            self.copies_of[name] = Origin(mount.source + path[len(mount.mountpoint) + 1 :])
            if error := mount_error(mount):
                self._note_not_ready(mount.mountpoint, str(error))
            return True
        if (top := self._top_of(folder)) is None:
            return True
        if (inner := path[len(top) + 1 :]).startswith(RESERVED_PREFIX):
            return False
        source, records, copied = self._download_in(top, self._root[len(top) + 1 :])
        if (record := records.get(inner)) is None:
            return True
        if source is None:
            self._note_not_ready(
                top,
                f"{top} is not ready: its last download has not finished, so files may be "
                "lacking. Run the download again, or leave its files out with --exclude.",
            )
        if record[1:3] != stamp[:2]:
            if source and copied and record.size == stamp.size:
                self.copies_of[name] = Origin(source + inner, record.etag, record.crc32)
            return True
        if record.trust == UNTRUSTED:
            detail = "It has failed a check. Run its download again, or `touch` it to send it."
            self.problems[name] = RequestError(Cause.CHECKSUM, detail)
            return False
        if record.written and record.leftover in (1, OUTDATED) and not self._sends_leftovers:
            self.leftovers += 1
            return False
        if source:
            self.copies_of[name] = Origin(source + inner, record.etag)
        return True

    def _note_not_ready(self, top: str, detail: str) -> None:
        self.problems[top[len(self._root) + 1 :] or "./"] = RequestError(Cause.REJECTED, detail)

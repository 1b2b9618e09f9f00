"""A local SOURCE that a download filled stands for that download's files, once it is ready.

The staged folder may be SOURCE itself, or lie above or below it.
"""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path

from stager.destination.folder import JOURNAL, Folder
from stager.destination.journal import are_siblings
from stager.destination.ready import read_ready
from stager.destination.state import STATE, read_only_records
from stager.errors import UsageError
from stager.formats import MOUNT_ATTRIBUTE
from stager.launchers import own_shard
from stager.progress import log
from stager.selection.entry import RESERVED_PREFIX, Entry
from stager.sources.failures import OF_OTHER_SHARD
from stager.threads import in_thread
from stager.units import plural


def is_staged(folder: str) -> bool:
    return any(os.path.isfile(f"{folder}/{name}") for name in (JOURNAL, STATE))


def unfinished_files(top: str) -> set[str]:
    """The names that a download has put in `top`, unless that is ready."""
    with contextlib.closing(Folder(top or "/", create=False)) as folder:
        if read_ready(folder) is not None:
            return set()
        return {record.path for record in read_only_records(folder)}


class StagedFolders:
    """Every method but `wait_for_download` blocks."""

    def __init__(self, source: str, *, is_split: bool) -> None:
        """`is_split` says that only a shard of SOURCE is selected."""
        self._is_split = is_split
        self.allows_deletions = False  # as when the user has weeded a folder to publish it
        self._source = os.path.join(os.path.realpath(source), "")
        self._by_folder: dict[str, _Staged | None] = {}

    async def wait_for_download(self) -> None:
        """Call it before listing. One rank may recheck the folder while another opens it."""
        for top in (Path(self._source), *Path(self._source).parents) if self._is_split else ():
            with contextlib.suppress(OSError, ValueError):  # it is not the top of a mount
                status = json.loads(await in_thread(os.getxattr, top, MOUNT_ATTRIBUTE))
                _require_unsplit(str(top), status["shard"])
        staged = await in_thread(self._around, self._source[:-1])
        if staged and self._is_split and not staged.is_unfinished:  # even if the share is empty
            staged.require_whole(self.allows_deletions)
            _require_unsplit(staged.top, staged.shard)
        if staged is None or not staged.is_unfinished:
            return
        with contextlib.closing(Folder(staged.top or "/", create=False)) as folder:
            log.info("Waiting for any download into %s to end.", folder.path)
            await folder.lock_for_reading()
            self._by_folder.clear()
            await in_thread(self._around, self._source[:-1])

    def without_leftovers(self, listed: list[Entry]) -> list[Entry]:
        return [
            entry
            for entry, staged, name in self._locate(listed)
            if not (staged and (name in staged.leftovers or name.startswith(RESERVED_PREFIX)))
        ]

    def checked(self, selected: list[Entry]) -> list[Entry]:
        """A list may name the files of an earlier selection, but not those of another shard."""
        entries = []
        for entry, staged, name in self._locate(selected):
            if staged:
                staged.require_whole(self.allows_deletions)
                if self._is_split:
                    _require_unsplit(staged.top, staged.shard)
            is_foreign = staged and name in staged.of_other_shards
            entries.append(entry._replace(problem=OF_OTHER_SHARD) if is_foreign else entry)
        return entries

    def mention_leftovers(self) -> None:
        for staged in set(self._by_folder.values()):
            if staged and staged.leftovers:
                log.warning(
                    "Leaving out %s in %s that its last download did not select. To use them, "
                    "download all that you want in one request, which fetches nothing twice.",
                    *(plural(len(staged.leftovers), "file"), staged.top),
                )

    def _locate(self, entries: list[Entry]) -> Iterator[tuple[Entry, "_Staged | None", str]]:
        """Each with the staged folder that holds it, and its name there."""
        for entry in entries:
            path = self._source + entry.path
            staged = self._around(self._source[:-1] if entry.problem else path.rpartition("/")[0])
            yield entry, staged, path[len(staged.top) + 1 :] if staged else ""

    def _around(self, folder: str) -> "_Staged | None":
        if folder not in self._by_folder:
            if is_staged(folder):
                self._by_folder[folder] = _Staged(folder, self._source[len(folder) + 1 :])
            else:
                self._by_folder[folder] = (
                    self._around(folder.rpartition("/")[0]) if folder else None
                )
        return self._by_folder[folder]


class _Staged:
    def __init__(self, top: str, prefix: str) -> None:
        """Only the files under `prefix` matter. If stager has put none there, nothing does."""
        self.top = top
        self.leftovers: set[str] = set()
        self.of_other_shards: set[str] = set()
        self.is_unfinished = False
        self.shard: str | None = None
        self._trouble = self._gone = ""
        self._contested: str | None = None  # the last shard, unless it is this node's own
        own_share, other_shares = "", set()
        with contextlib.closing(Folder(top or "/", create=False)) as folder:
            marker = read_ready(folder)
            for record in read_only_records(folder):
                if not record.path.startswith(prefix):
                    continue
                if marker is None:
                    self.is_unfinished = True
                    self._trouble = "its last download or `verify` did not succeed"
                    return
                if "sample" in marker and marker.get("leftovers"):  # records of version 1
                    self._trouble = "it holds files of earlier selections"
                    return
                if folder.status(record.path) is None:
                    if not (record.leftover or record.is_labels):
                        self._gone = f"{record.path!r} is gone"
                elif record.leftover:
                    self.leftovers.add(record.path)
                    shard, held = record.share.partition(" ")[0], marker.get("shard")
                    if held not in (None, "0/1", shard):
                        self.of_other_shards.add(record.path)
                        other_shares.add(record.share)
                elif not record.is_labels:
                    own_share, self.shard = record.share, marker.get("shard")
        last = marker.get("shard") if marker else None
        is_shared = last and any(are_siblings(own_share or last, one) for one in other_shares)
        self._contested = last if is_shared and last != own_shard() else None

    def require_whole(self, allows_deletions: bool) -> None:
        if self._contested:
            raise UsageError(
                f"{self.top} holds several shards, and is ready only for the last, "
                f"{self._contested}. To use all of them, download once more without --shard, which "
                f"fetches nothing twice. To use that one, set STAGER_SHARD={self._contested}."
            )
        if trouble := self._trouble or ("" if allows_deletions else self._gone):
            raise UsageError(
                f"{self.top} is not ready: {trouble}. Run the download again. To use the folder as "
                f"it is, delete {JOURNAL} and {STATE} in it."
            )


def _require_unsplit(top: str, shard: str | None) -> None:
    """Each node would take a share of its own share, and the rest would be on no node."""
    if shard not in (None, "0/1"):
        raise UsageError(f"{top} holds only shard {shard} already. Leave out --shard.")

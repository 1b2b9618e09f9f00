"""Rules for a local SOURCE that a download filled, so that nothing is trained on half of it.

It must be ready, and then stands for the files of its last download. The staged folder may be
SOURCE itself, or lie above or below it.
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
    """The staged folders that SOURCE touches. Every method but `wait_for_download` blocks."""

    def __init__(self, source: str, *, is_split: bool) -> None:
        """`is_split` says that only a shard of SOURCE is selected."""
        self.allows_deletions = False  # as when the user has weeded a folder to publish it
        self._is_split = is_split
        self._source = os.path.realpath(source).rstrip("/")
        self._by_folder: dict[str, _Staged | None] = {}

    async def wait_for_download(self) -> None:
        """Call it before listing. One rank may recheck the folder while another opens it."""
        source = Path(self._source or "/")
        for top in (source, *source.parents) if self._is_split else ():
            with contextlib.suppress(OSError, ValueError):  # it is not the top of a mount
                status = json.loads(await in_thread(os.getxattr, top, MOUNT_ATTRIBUTE))
                _require_unsplit(str(top), status["shard"])
        staged = await in_thread(self._around, self._source)
        if staged and staged.is_unfinished:
            with contextlib.closing(Folder(staged.top or "/", create=False)) as folder:
                log.info("Waiting for any download into %s to end.", folder.path)
                await folder.lock_for_reading()
                self._by_folder.clear()
                await in_thread(self._around, self._source)
        elif staged and self._is_split:  # now, since this node's share may be empty
            self._require_usable(staged)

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
                self._require_usable(staged)
            is_foreign = staged and name in staged.of_other_shards
            entries.append(entry._replace(problem=OF_OTHER_SHARD) if is_foreign else entry)
        return entries

    def mention_leftovers(self) -> None:
        for staged in set(self._by_folder.values()):
            if staged and staged.leftovers:
                log.warning(
                    "Leaving out %s in %s that its last download did not select. To use them, "
                    "download all that you want in one request, which fetches nothing twice.",
                    plural(len(staged.leftovers), "file"),
                    staged.top,
                )

    def _require_usable(self, staged: "_Staged") -> None:
        if shard := staged.contested_shard:
            raise UsageError(
                f"{staged.top} holds several shards, and is ready only for the last, {shard}. To "
                "use all of them, download once more without --shard, which fetches nothing "
                f"twice. To use that one, set STAGER_SHARD={shard}."
            )
        if trouble := staged.trouble or ("" if self.allows_deletions else staged.deletion):
            raise UsageError(
                f"{staged.top} is not ready: {trouble}. Run the download again. To use the folder "
                f"as it is, delete {JOURNAL} and {STATE} in it."
            )
        if self._is_split:
            _require_unsplit(staged.top, staged.shard)

    def _locate(self, entries: list[Entry]) -> Iterator[tuple[Entry, "_Staged | None", str]]:
        """Each with the staged folder that holds it, and its name there."""
        for entry in entries:
            path = f"{self._source}/{entry.path}"
            staged = self._around(self._source if entry.problem else path.rpartition("/")[0])
            yield entry, staged, path[len(staged.top) + 1 :] if staged else ""

    def _around(self, folder: str) -> "_Staged | None":
        """The nearest staged folder at or above `folder`. The root is ""."""
        if folder not in self._by_folder:
            if is_staged(folder):
                staged: _Staged | None = _Staged(folder, f"{self._source}/"[len(folder) + 1 :])
            else:
                staged = self._around(folder.rpartition("/")[0]) if folder else None
            self._by_folder[folder] = staged
        return self._by_folder[folder]


class _Staged:
    """What a folder's records say of its files under `prefix`."""

    def __init__(self, top: str, prefix: str) -> None:
        self.top = top
        self.leftovers: set[str] = set()
        self.of_other_shards: set[str] = set()
        self.is_unfinished = False
        self.trouble = self.deletion = ""  # why it is not ready
        self.shard: str | None = None
        # The last shard, if others of its kind lie there too and it is not this node's own.
        self.contested_shard: str | None = None
        own_share, other_shares = "", set()
        with contextlib.closing(Folder(top or "/", create=False)) as folder:
            marker = read_ready(folder)
            last = marker.get("shard") if marker else None
            for record in read_only_records(folder):
                if not record.path.startswith(prefix):
                    continue
                if marker is None:
                    self.is_unfinished = True
                    self.trouble = "its last download or `verify` did not succeed"
                    return
                if "sample" in marker and marker.get("leftovers"):  # records of version 1
                    self.trouble = "it holds files of earlier selections"
                    return
                if folder.status(record.path) is None:
                    if not (record.leftover or record.is_labels):
                        self.deletion = f"{record.path!r} is gone"
                elif record.leftover:
                    self.leftovers.add(record.path)
                    if last not in (None, "0/1", record.share.partition(" ")[0]):
                        self.of_other_shards.add(record.path)
                        other_shares.add(record.share)
                elif not record.is_labels:
                    own_share, self.shard = record.share, last
        is_shared = last and any(are_siblings(own_share or last, one) for one in other_shares)
        if is_shared and last != own_shard():
            self.contested_shard = last


def _require_unsplit(top: str, shard: str | None) -> None:
    """Each node would take a share of its own share, and the rest would be on no node."""
    if shard not in (None, "0/1"):
        raise UsageError(f"{top} holds only shard {shard} already. Leave out --shard.")

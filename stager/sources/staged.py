"""Rules for a local SOURCE that stager filled or mounted, so that nothing is trained on half of it.

It must be ready, and then stands for the files of its last download. If several shards fill it,
it stands for those that `wait` needs: this node's, or else all. The staged folder may be SOURCE
itself, or lie above or below it.
"""

import asyncio
import contextlib
import functools
import glob
import os
from collections import Counter
from collections.abc import AsyncIterator, Callable, Container, Iterator

from stager.destination.folder import JOURNAL, LOCK, READY, STATUS, Folder
from stager.destination.journal import UNTRUSTED
from stager.destination.mount_status import (
    MountStatus,
    is_being_replaced,
    mount_around,
    mount_error,
    read_label,
    shard_error,
)
from stager.destination.ready import (
    damage_of,
    is_copy,
    is_needed,
    lacking_shard,
    needed_shards,
    read_ready,
)
from stager.destination.state import OF_OTHER_NODE, OUTDATED, STATE, read_only_records
from stager.errors import UsageError
from stager.files import SWITCH_PREFIX
from stager.progress import log
from stager.selection import globs
from stager.selection.entry import RESERVED_PREFIX, Entry
from stager.selection.selection import Selection
from stager.sources.failures import LEFT_OVER
from stager.threads import in_thread
from stager.units import plural

_POLL_SECONDS = 0.2


def has_records(folder: str) -> bool:
    return any(os.path.isfile(f"{folder}/{name}") for name in (JOURNAL, STATE))


def is_staged(folder: str) -> bool:
    """A first run that fails, or is still listing, has left only its status."""
    is_begun = os.path.isfile(f"{folder}/{STATUS}") and not os.path.exists(f"{folder}/{READY}")
    return is_begun or has_records(folder)


def current_parts(parts: list[str], own: Container[str], *, is_split: bool) -> list[str]:
    """The files of a folder or glob of lists, by the rules for a SOURCE, but edits are allowed.

    Those in the run's `own` DEST are taken as they are, since that run keeps it from being ready.
    """
    top = os.path.commonpath([os.path.abspath(os.path.dirname(part)) for part in parts])
    if staged_top(os.path.realpath(top)) in own:
        return parts
    staged = StagedFolders(top, is_split=is_split)
    kinds = {os.path.splitext(part)[1] for part in parts}
    staged.allows_edits, staged.must_have = True, lambda name: os.path.splitext(name)[1] in kinds
    by_name = {os.path.relpath(part, top): part for part in parts}
    current = staged.checked(staged.without_leftovers(list(map(Entry, by_name)), Selection()))
    for message in staged.left_out() if 0 < len(current) < len(parts) else ():
        log.warning("Of the list: %s", message)
    return [by_name[entry.path] for entry in current] or parts


class StagedFolders:
    """The staged folders that SOURCE touches. Every method but `while_ready` blocks."""

    def __init__(self, source: str, *, is_split: bool) -> None:
        """`is_split` says that only a shard of SOURCE is selected."""
        self.allows_edits = False  # as when the user has corrected a folder to publish it
        self.must_have: Callable[[str], bool] = lambda name: True  # of the downloaded files
        self.dests: Container[str] = ()  # folders that this very run keeps from being ready
        self.shard: str | None = None  # set by `while_ready`, if SOURCE has only a part
        self.is_empty_shard = False  # likewise
        self.shards_met = Counter[str | None]()  # how many files `checked` has seen of each
        self._is_split = is_split
        self._has_seen_top = False
        self._source = os.path.realpath(source).rstrip("/")
        self._real_path = functools.cache(self._follow_links)
        self._mounts: list[MountStatus] = []  # that names have led into
        self._by_folder: dict[str, _Staged | None] = {}

    @contextlib.asynccontextmanager
    async def while_ready(self) -> AsyncIterator[None]:
        """List inside it. One rank may recheck the folder while another opens it."""
        await self._require_ready_mount()
        with contextlib.ExitStack() as held:
            if (top := await in_thread(staged_top, self._source)) is not None:
                folder = held.enter_context(contextlib.closing(Folder(top or "/", create=False)))
                if (marker := await in_thread(read_ready, folder)) is None:
                    log.info("Waiting for any download into %s to end.", folder.path)
                if marker is None or _part(marker.get("shard")):
                    await folder.lock_for_reading()
                    self._by_folder.clear()
                staged = await in_thread(self._around, self._source)
                if staged and staged.shard:  # the lock stays, since another node's shard may come
                    self.shard, self.is_empty_shard = staged.shard, staged.is_empty_shard
                else:
                    held.close()
                if staged and self._is_split:  # now, since this node's share may be empty
                    self._require_usable(staged)
            yield
        await self._require_ready_mount()  # listing it may have shown names to be missing

    async def _require_ready_mount(self) -> None:
        """Its listing leaves out the names that it lacks, so nothing else would tell of them."""
        while (mount := await in_thread(mount_around, self._source)) and is_being_replaced(mount):
            await asyncio.sleep(_POLL_SECONDS)
        if mount is not None:
            self.shard = _part(mount.shard)
            self.is_empty_shard = bool(self.shard) and not mount.files
            self._require_usable_mount(mount)

    def _require_usable_mount(self, mount: MountStatus) -> None:
        if error := mount_error(mount) or shard_error(mount):
            raise UsageError(f"{mount.mountpoint} is not ready. {error}")
        if self._is_split:
            _require_unsplit(mount.mountpoint, _part(mount.shard))

    def without_leftovers(self, listed: list[Entry], selection: Selection) -> list[Entry]:
        """It refuses a download below SOURCE that has no file yet, since no name would show it."""
        folders = [e.path.removesuffix(LOCK) for e in listed if e.path.endswith(f"/{LOCK}")]
        if not self._has_seen_top:  # a listing leaves out stager's own names there
            self._has_seen_top = True
            folders += glob.glob(f"{SWITCH_PREFIX}*/", root_dir=self._source or "/")
        for folder in folders:
            names = os.listdir(path := f"{self._source}/{folder}")
            is_bare = READY not in names and all(name.startswith(RESERVED_PREFIX) for name in names)
            if SWITCH_PREFIX in folder:
                is_bare = _awaits_first_switch(path)
                folder = folder.replace(SWITCH_PREFIX, "")
            if is_bare and not globs.matcher(selection.exclude)(folder):
                raise UsageError(
                    f"{path[:-1]} is not ready: its download has brought no file. Run that again, "
                    "remove the folder, or leave it out with --exclude."
                )
        return [
            entry
            for entry, staged, name in self._locate(listed)
            if not (staged and (name in staged.leftovers or name.startswith(RESERVED_PREFIX)))
        ]

    def checked(self, selected: list[Entry]) -> list[Entry]:
        """A list may name the files of an earlier selection from the same source and shard."""
        entries = []
        for entry, staged, name in self._locate(selected):
            if staged:
                self._require_usable(staged, name)
            if not entry.problem:
                self.shards_met[staged.shard if staged else None] += 1
            if not entry.problem and os.path.islink(path := f"{self._source}/{entry.path}"):
                folder, base = os.path.split(os.path.realpath(path))  # as in a split made of links
                if (target := self._around(folder.rstrip("/"))) and target.top not in self.dests:
                    self._require_sound(target, f"{folder}/{base}"[len(target.top) + 1 :])
            folder = self._real_path(entry.path.rpartition("/")[0]) if not entry.problem else ""
            for mount in self._mounts:
                if f"{folder}/".startswith(f"{mount.mountpoint}/"):
                    self._require_usable_mount(mount)
            is_foreign = staged and name in staged.withheld
            entries.append(entry._replace(problem=LEFT_OVER) if is_foreign else entry)
        return entries

    def left_out(self) -> list[str]:
        """What to tell the user of the leftovers that a listing has met."""
        return [
            f"Leaving out {plural(staged.outdated, 'file')} in {staged.top} that its last download "
            "did not select. To use them, download all that you want in one request, which fetches "
            "nothing twice, or give each download a folder of its own."
            for staged in set(self._by_folder.values())
            if staged and staged.outdated
        ]

    def _require_usable(self, staged: "_Staged", name: str = "") -> None:
        if staged.lacking_shard:
            raise UsageError(staged.lacking_shard)
        self._require_sound(staged, name, staged.deletion)
        if self._is_split:
            _require_unsplit(staged.top, staged.shard)

    def _require_sound(self, staged: "_Staged", name: str, deletion: str = "") -> None:
        edit = "" if self.allows_edits else staged.changes.get(name)
        if trouble := staged.trouble or edit or deletion:
            raise UsageError(
                f"{staged.top} is not ready: {trouble}. Run the download again. To use the folder "
                f"as it is, delete {JOURNAL}, {STATE} and {STATUS} in it."
            )

    def _locate(self, entries: list[Entry]) -> Iterator[tuple[Entry, "_Staged | None", str]]:
        """Each with the staged folder that holds it, and its name there."""
        for entry in entries:
            parent, _, base = ("", "", entry.path) if entry.problem else entry.path.rpartition("/")
            folder = self._real_path(parent)
            staged = self._around(folder)
            yield entry, staged, f"{folder}/{base}"[len(staged.top) + 1 :] if staged else ""

    def _follow_links(self, parent: str) -> str:
        return os.path.realpath(f"{self._source}/{parent}").rstrip("/")

    def _around(self, folder: str) -> "_Staged | None":
        """The nearest staged folder at or above `folder`. The root is ""."""
        if folder not in self._by_folder:
            is_above = f"{self._source}/".startswith(f"{folder}/")
            if not is_above and (mount := read_label(folder)):
                self._mounts.append(mount)
            if is_staged(folder):
                prefix = f"{self._source}/"[len(folder) + 1 :] if is_above else ""
                staged: _Staged | None = _Staged(folder, prefix, self.must_have)
            else:
                staged = self._around(folder.rpartition("/")[0]) if folder else None
            self._by_folder[folder] = staged
        return self._by_folder[folder]


class _Staged:
    """What a folder's records say of its files under `prefix`."""

    def __init__(self, top: str, prefix: str, must_have: Callable[[str], bool]) -> None:
        self._must_have = must_have
        self.top = top
        self.leftovers: set[str] = set()  # all that it does not stand for
        self.withheld: set[str] = set()  # leftovers that not even a list may name
        self.outdated = 0  # leftovers that are not simply another node's
        self.trouble = self.deletion = ""  # why it is not ready
        self.changes: dict[str, str] = {}  # by name. They matter only if the file is selected
        self.lacking_shard: str | None = None
        self.shard: str | None = None  # set if it stands for only a part
        self.is_empty_shard = False
        with contextlib.closing(Folder(top or "/", create=False)) as folder:
            self._read(folder, prefix)

    def _read(self, folder: Folder, prefix: str) -> None:
        marker = read_ready(folder) or {}
        shards, last = needed_shards(marker), marker.get("shard")
        part = None if len(shards) > 1 else _part(next(iter(shards), last))
        lacking = lacking_shard(folder, marker)
        has_own_times = not is_copy(folder, marker)
        missing = set(marker.get("missing_names") or ())
        # A file that every shard selects is recorded as the last one's.
        is_everywhere = globs.matcher((marker.get("selection") or {}).get("everywhere", ()))
        records = (r for r in read_only_records(folder) if r.path.startswith(prefix))
        if not marker:  # a folder below, without any of its files, is the user's own
            if not prefix or next(records, None):
                self.trouble = "its last download or `verify` did not succeed"
            return
        if part and marker.get("files") == 0:
            self.shard, self.is_empty_shard = part, True
        for record in records:
            if "sample" in marker and marker.get("leftovers"):  # records of version 1
                self.trouble = "it holds files of earlier selections"
                return
            self.lacking_shard = lacking
            is_held = is_needed(record, shards)
            if shards and last not in shards and not (record.leftover or record.is_labels):
                is_held = bool(is_everywhere(record.path))
            if (status := folder.status(record.path)) is None:
                if is_held and not record.is_labels and self._must_have(record.path):
                    self.deletion = f"{record.path!r} is gone"
            elif not is_held:
                self.leftovers.add(record.path)
                self.outdated += not (shards and record.leftover in (0, OF_OTHER_NODE))
                is_foreign = part not in (None, record.share.partition(" ")[0])
                is_wrong = record.leftover == OUTDATED or record.trust == UNTRUSTED
                if is_foreign or is_wrong or record.path in missing:
                    self.withheld.add(record.path)
            elif not record.is_labels:
                self.shard = part
                if change := damage_of(record, status, has_own_times):
                    self.changes[record.path] = change


def staged_top(folder: str) -> str | None:
    """The nearest staged folder at or above `folder`. The root is ""."""
    if is_staged(folder):
        return folder
    return staged_top(folder.rpartition("/")[0]) if folder else None


def _awaits_first_switch(home: str) -> bool:
    """For a path that ends with a slash."""
    above, name = os.path.split(home[:-1])
    link = f"{above}/{name.removeprefix(SWITCH_PREFIX)}"
    if not name.startswith(SWITCH_PREFIX) or os.path.islink(link):
        return False
    if os.path.isdir(link) and os.listdir(link):  # it goes on serving
        return False
    return not any(os.path.exists(f"{home}{content}/{READY}") for content in os.listdir(home))


def _part(shard: str | None) -> str | None:
    return None if shard == "0/1" else shard


def _require_unsplit(top: str, shard: str | None) -> None:
    """Each node would take a share of its own share, and the rest would be on no node."""
    if shard:
        raise UsageError(f"{top} holds only shard {shard} already. Leave out --shard.")

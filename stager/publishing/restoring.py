"""Clearing DEST for a restore.

The files of other checkpoints are all set aside first, so that a restore which ends half-way leaves
no mix. One is deleted only once a restore has succeeded, and only if it came from a checkpoint or
one has its bytes. A name that is like no checkpoint's is the user's, and is not touched.
"""

import contextlib
import os
import re
import stat
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import chain

from stager.destination.folder import Folder
from stager.destination.journal import RESTORED
from stager.destination.state import is_unchanged, read_only_records
from stager.publishing.checkpoints import (
    RECORDS,
    Records,
    together,
    without_numbers,
)
from stager.publishing.folder_links import remove_links
from stager.publishing.known_hashes import KnownHashes
from stager.publishing.owners import restored_links
from stager.selection.entry import RESERVED_PREFIX, Entry, parents, path_problem
from stager.staging.keeping import KEPT, kept_name
from stager.storage.checksums import matches
from stager.storage.content import md5_of_chunks
from stager.storage.open_files import is_log
from stager.threads import in_thread

_OF_A_STEP = re.compile(
    r"(?i)(step|epoch|iter|iteration|checkpoint|ckpt|model)[-_= ]?\d[^/]*$|(^|/)\d+$"
    r"|\d[^/]*\.(pt|pth|ckpt|safetensors|distcp|bin|h5|keras|npz|pkl|tar)$"
)


async def set_others_aside(records: Records, folder: Folder, files: list[Entry]) -> dict[str, bool]:
    """`files` are to be restored. Returns the others' new names, and whether each may go."""
    with folder.writing():
        if all(name.startswith(RESERVED_PREFIX) for name in os.listdir(folder.fd)):
            return {}
    claimed = await together(map(records.claimed, records.attempts))
    names = {name for files in claimed for name, _ in files if not path_problem(name)}
    return await in_thread(_set_aside, folder, names, {entry.path: entry for entry in files})


def _set_aside(folder: Folder, names: set[str], wanted: dict[str, Entry]) -> dict[str, bool]:
    remove_links(restored_links(folder), folder)
    staged = {r.path: r for r in read_only_records(folder) if not path_problem(r.path)}
    with saved_from(folder.path) as saved:
        names |= {name for name in saved.names() if not path_problem(name)}
    aside = {}
    with folder.writing():
        # A save follows a link such as `last -> 500`, and a download does not.
        for path in sorted({parent for name in wanted for parent in parents(name)}):
            if (found := folder.lstat(path)) and stat.S_ISLNK(found.st_mode):
                aside[name := kept_name(folder, path)] = False
                folder.rename(path, name)
        for path in sorted(names | staged.keys()):
            status, entry, record = folder.status(path), wanted.get(path), staged.get(path)
            if status is None:
                continue
            may_go = False
            if record and record.written and is_unchanged(folder, record):
                if entry and entry.md5 == record.md5:
                    continue
                # As in any download, a file of stager's gives way to one of the same name.
                may_go = entry is not None or record.origin.startswith(RESTORED)
            elif entry and entry.size == status.st_size and matches(folder.chunks(path), entry.md5):
                continue
            folder.withdraw_ready()
            name = kept_name(folder, path)
            aside[name] = may_go
            folder.rename(path, name)
            folder.remove_with_empty_parents(path)
        for step in list(_other_steps(folder, _with_folders(names), _with_folders(wanted))):
            folder.withdraw_ready()
            is_folder = _is_folder(folder, step)
            for path in chain.from_iterable(folder.walk(f"{step}/")) if is_folder else [step]:
                aside[name := kept_name(folder, path)] = False
                folder.rename(path, name)
            if is_folder:
                folder.remove_tree(step)
    return aside


def _is_folder(folder: Folder, path: str) -> bool:
    return bool((found := folder.lstat(path)) and stat.S_ISDIR(found.st_mode))


def _with_folders(names: Iterable[str]) -> set[str]:
    return {path for name in names for path in (name, *parents(name))}


def _other_steps(folder: Folder, known: set[str], wanted: set[str]) -> Iterator[str]:
    """Files and folders that differ from a checkpoint's only by the step, and are not `wanted`.

    A trainer would resume from such a `checkpoint-4`, though it was killed while writing it.
    """
    kinds = {without_numbers(path) for path in known if _OF_A_STEP.search(path)}
    for parent in ("", *(f"{path}/" for path in wanted)):
        if _is_folder(folder, parent[:-1] or "."):
            for path in (parent + name for name in os.listdir(f"{folder.path}/{parent}")):
                if path not in wanted and without_numbers(path) in kinds and not is_log(path):
                    yield path


async def drop_stored(records: Records, folder: Folder, aside: dict[str, bool]) -> None:
    """Delete the files set aside that storage has, also by a restore that ended half-way."""
    with folder.writing():
        kept = [name for name in folder.own_files() if name.startswith(KEPT)]
    if not kept:
        return
    md5s: defaultdict[int | None, set[str | None]] = defaultdict(set)  # by size
    async for _, files in records.whole():
        for entry in files:
            md5s[entry.size].add(entry.md5)

    def drop() -> None:
        for name in kept:
            with contextlib.suppress(OSError):
                status = folder.status(name)
                stored = md5s[status.st_size] if status else ()
                if aside.get(name) or (stored and md5_of_chunks(folder.chunks(name)) in stored):
                    folder.remove(name)
                    aside.pop(name, None)

    await in_thread(drop)


def saved_from(path: str) -> KnownHashes:
    """The files that were saved from a folder. Storage forgets them when `--keep` deletes them."""
    return KnownHashes(f"{path}/{RECORDS}")

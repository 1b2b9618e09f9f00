"""Clearing DEST of other checkpoints' files, where the trainer wrote them and stager did not.

Such a file may never have been saved. So it is first set aside, and deleted only once the restore
has succeeded and a whole checkpoint in storage has its bytes. A name that no checkpoint has is the
user's, and is not touched.
"""

import contextlib
import hashlib
import os
from collections import defaultdict

from stager.checkpoints.records import Records, together
from stager.destination.folder import Folder
from stager.destination.state import is_unchanged, read_only_records
from stager.manifests.entry import RESERVED_PREFIX, Entry, path_problem
from stager.staging.keeping import kept_name
from stager.store.checksums import matches
from stager.store.content import encode_md5
from stager.threads import in_thread


async def set_others_aside(records: Records, folder: Folder, files: list[Entry]) -> set[str]:
    """`files` are those of the checkpoint to restore. Returns the others' new names."""
    with folder.writing():
        if all(name.startswith(RESERVED_PREFIX) for name in os.listdir(folder.fd)):
            return set()
    claimed = await together(map(records.claimed, records.attempts))
    names = {name for files in claimed for name, _ in files if not path_problem(name)}
    return await in_thread(_set_aside, folder, names, {entry.path: entry for entry in files})


def _set_aside(folder: Folder, names: set[str], wanted: dict[str, Entry]) -> set[str]:
    staged = {r.path: r for r in read_only_records(folder) if not path_problem(r.path)}
    aside = set()
    with folder.writing():
        for path in sorted(names | staged.keys()):
            status, entry, record = folder.status(path), wanted.get(path), staged.get(path)
            if status is None:
                continue
            if record and record.written and is_unchanged(folder, record):
                # The download replaces or prunes it, unless it is of another node's shard.
                if not record.share or (entry and entry.md5 == record.md5):
                    continue
            elif entry and entry.size == status.st_size and matches(folder.chunks(path), entry.md5):
                continue
            folder.withdraw_ready()
            aside.add(name := kept_name(folder, path))
            folder.rename(path, name)
            folder.remove_with_empty_parents(path)
    return aside


async def drop_stored(records: Records, folder: Folder, aside: set[str]) -> None:
    """Delete those of the files set aside that storage has, and take them out of `aside`."""
    md5s: defaultdict[int | None, set[str | None]] = defaultdict(set)  # by size
    async for _, files in records.whole():
        for entry in files:
            md5s[entry.size].add(entry.md5)

    def drop() -> None:
        for name in list(aside):
            with contextlib.suppress(OSError):
                status = folder.status(name)
                if status and md5s[status.st_size] and _md5(folder, name) in md5s[status.st_size]:
                    folder.remove(name)
                    aside.remove(name)

    await in_thread(drop)


def _md5(folder: Folder, name: str) -> str:
    with open(folder.open(name, os.O_RDONLY), "rb") as file:
        digest = hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False))
    return encode_md5(digest.digest())

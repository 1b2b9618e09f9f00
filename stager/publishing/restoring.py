"""Clearing DEST for a restore, and the traces that restores and saves leave on a node.

The files of other checkpoints are all set aside first, so that a restore which ends half-way leaves
no mix. One is deleted only once a restore has succeeded, and only if it came from storage or
storage has its bytes. A name that no checkpoint has is the user's, and is not touched.
"""

import contextlib
import hashlib
import json
import os
import re
import stat
from collections import defaultdict
from contextlib import closing, suppress
from itertools import chain
from pathlib import Path

from stager.destination.folder import READY, Folder
from stager.destination.state import is_unchanged, read_only_records
from stager.errors import UsageError
from stager.files import cache_home
from stager.publishing.checkpoints import (
    RECORDS,
    VERSION,
    Attempt,
    Records,
    together,
    without_numbers,
)
from stager.publishing.known_hashes import KnownHashes
from stager.selection.entry import RESERVED_PREFIX, Entry, parents, path_problem
from stager.selection.shards import Shard
from stager.staging.keeping import KEPT, kept_name
from stager.storage.checksums import matches
from stager.storage.content import md5_of_chunks
from stager.storage.open_files import is_log
from stager.threads import in_thread
from stager.units import plural

_OWNERS = ".stager-owners"
_OF_A_RANK = re.compile(r"(rank|node|rng_state|random_states)[-_]?\d+")


async def set_others_aside(records: Records, folder: Folder, files: list[Entry]) -> dict[str, bool]:
    """`files` are to be restored. Returns the others' new names, and whether each was staged."""
    with folder.writing():
        if all(name.startswith(RESERVED_PREFIX) for name in os.listdir(folder.fd)):
            return {}
    claimed = await together(map(records.claimed, records.attempts))
    names = {name for files in claimed for name, _ in files if not path_problem(name)}
    return await in_thread(_set_aside, folder, names, {entry.path: entry for entry in files})


def _set_aside(folder: Folder, names: set[str], wanted: dict[str, Entry]) -> dict[str, bool]:
    staged = {r.path: r for r in read_only_records(folder) if not path_problem(r.path)}
    with saved_from(folder.path) as saved:
        names |= {name for name in saved.names() if not path_problem(name)}
    aside = {}
    with folder.writing():
        # A save follows a link such as `last -> 500`, and a download does not.
        for path in sorted({parent for name in wanted for parent in parents(name)}):
            if (found := folder.lstat(path)) and stat.S_ISLNK(found.st_mode):
                folder.rename(path, kept_name(folder, path))
        for path in sorted(names | staged.keys()):
            status, entry, record = folder.status(path), wanted.get(path), staged.get(path)
            if status is None:
                continue
            staged_md5 = None
            if record and record.written and is_unchanged(folder, record):
                staged_md5 = record.md5
                if entry and entry.md5 == staged_md5:
                    continue
            elif entry and entry.size == status.st_size and matches(folder.chunks(path), entry.md5):
                continue
            folder.withdraw_ready()
            name = kept_name(folder, path)
            aside[name] = staged_md5 is not None
            folder.rename(path, name)
            folder.remove_with_empty_parents(path)
    return aside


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


async def note_owners(records: Records, attempt: Attempt, folder: Folder) -> None:
    """Record which node saved each file, for the saves that will be made from this folder."""
    claims = await together(records.claim(attempt, k) for k in range(attempt.header.nodes))
    owners = {"version": VERSION, "files": [list(claim.files if claim else ()) for claim in claims]}
    with folder.writing():
        folder.replace(_OWNERS, json.dumps(owners).encode())


def not_own(path: str, names: set[str], shard: Shard) -> set[str]:
    """Of a folder's `names`, those that a restore brought and that this node is not to save.

    A restore brings every node's files, and those of the others are stale by the next save. With
    another number of nodes, ranks move, so `rank1` is also stale beside a rewritten `rank0`.
    """
    with closing(Folder(path, create=False)) as folder:
        if not (owned := (folder.read_json(_OWNERS, VERSION) or {}).get("files")):
            return set()
        records = read_only_records(folder)
        restored = {r.path for r in records if not r.share and is_unchanged(folder, r)}
    own = set(owned[shard.index] if shard.index < len(owned) else ())
    if shard.index == 0:  # it takes over from nodes that the job no longer has
        own.update(*owned[shard.count :])
    rewritten, is_resized = set(map(_kind, names - restored)), shard.count != len(owned)
    for name in sorted(own & restored & names):
        if _kind(name) not in rewritten or is_log(name):
            continue
        # torch.distributed.checkpoint rewrites every file that it still needs.
        if name.endswith(".distcp") or (is_resized and shard.count > 1 and _OF_A_RANK.search(name)):
            own.remove(name)
        elif is_resized:
            raise UsageError(
                f"{path} was restored from {plural(len(owned), 'node')}, and {name!r} has not been "
                "rewritten, unlike others of its kind. If it is stale, delete it. To save it, "
                "`touch` it."
            )
    return restored.intersection(chain(*owned)) - own


def _kind(name: str) -> str:
    """Equal for the files of different ranks, but not for those in different steps' folders."""
    folder, _, base = name.rpartition("/")
    return f"{_OF_A_RANK.sub('rank', folder)}/{without_numbers(base)}"


def _source_of(folder: Path) -> str | None:
    with suppress(OSError, ValueError, LookupError, TypeError):
        return str(json.loads((folder / READY).read_bytes())["source"])
    return None


def note_restore(url: str) -> None:
    with suppress(OSError):
        (trace := _trace_of(url)).parent.mkdir(0o700, parents=True, exist_ok=True)
        trace.touch()


def last_restore(url: str) -> list[float]:
    """When this user last restored from `url` on this machine, if ever."""
    return _times([_trace_of(url)])


def restored_at(path: str) -> list[float]:
    return _times([Path(path, READY)])


def restores_beside(path: str, url: str) -> list[float]:
    """When this folder, and those beside it, were last restored from `url`."""
    with suppress(OSError):
        beside = Path(path).parent.iterdir()
        return _times([each / READY for each in beside if (_source_of(each) or "").startswith(url)])
    return []


def _times(files: list[Path]) -> list[float]:
    return [file.stat().st_mtime for file in files if os.path.exists(file)]


def _trace_of(url: str) -> Path:
    """Nodes may share a home folder."""
    name = hashlib.sha256(url.encode()).hexdigest()[:32]
    return Path(cache_home(), "stager", "restores", os.uname().nodename, name)

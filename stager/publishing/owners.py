"""Which node saves each file of a folder that a restore has filled."""

import json
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable
from contextlib import closing
from itertools import chain, filterfalse
from typing import NamedTuple

from stager.destination.folder import Folder
from stager.destination.journal import RESTORED
from stager.destination.state import is_unchanged, read_only_records
from stager.errors import UsageError
from stager.publishing.checkpoints import (
    VERSION,
    Attempt,
    Records,
    together,
    without_numbers,
)
from stager.selection.shards import Shard
from stager.storage.open_files import is_log
from stager.units import plural

_OWNERS = ".stager-owners"
_SETTINGS = (".json", ".toml", ".txt", ".yaml", ".yml")
_OF_A_RANK = re.compile(r"(rank|node|rng_state|random_states)[-_]?(\d+)")


async def note_owners(records: Records, attempt: Attempt, folder: Folder, links: list[str]) -> None:
    """Record which node saved each file, for the saves that will be made from this folder."""
    folder.read_json(_OWNERS, VERSION)  # which refuses a newer one
    claims = await together(records.claim(attempt, k) for k in range(attempt.header.nodes))
    owners = {"version": VERSION, "files": [list(claim.files if claim else ()) for claim in claims]}
    with folder.writing():
        folder.replace(_OWNERS, json.dumps(owners | {"links": links}).encode())


def restored_links(folder: Folder) -> list[str]:
    return list(map(str, (folder.read_json(_OWNERS, VERSION) or {}).get("links", ())))


class Restore(NamedTuple):
    """What a restore left in the folder at `path`. It is empty if there was none."""

    path: str
    owned: list[list[str]]  # the files of each node
    unchanged: set[str]
    dealt: set[str]  # by `restore --shard`, so that no other node has them


def restore_in(path: str) -> Restore:
    with closing(Folder(path, create=False)) as folder:
        if not (owned := (folder.read_json(_OWNERS, VERSION) or {}).get("files")):
            return Restore(path, [], set(), set())
        records = list(read_only_records(folder))
        dealt = {r.path for r in records if r.share and r.origin.startswith(RESTORED)}
        return Restore(path, owned, {r.path for r in records if is_unchanged(folder, r)}, dealt)


def is_as_restored(restore: Restore, sizes: dict[str, int], shard: Shard) -> bool:
    """Whether the files to save are of the restored step, while other nodes' may be newer.

    A trainer may write its log and its config on starting, and some files are frozen. So most of
    the bytes must be as restored, and all of the ranks' own state.
    """
    _, owned, restored, dealt = restore
    state = set(filterfalse(is_log, sizes))
    if dealt or not state or shard.count == 1 or sum(map(bool, owned)) < 2:
        return False
    of_ranks = {name for name in state if _OF_A_RANK.search(name) or name.endswith(".distcp")}
    of_ranks = {name for name in of_ranks if not name.endswith(_SETTINGS)}
    old, new = (sum(sizes[name] for name in some) for some in (state & restored, state - restored))
    return old >= new and (of_ranks or state) <= restored


def not_own(restore: Restore, names: set[str], shard: Shard) -> set[str]:
    """Of a folder's `names`, those that a restore brought and that this node is not to save.

    A restore brings every node's files, and those of the others are stale by the next save. With
    another number of nodes or GPUs, ranks move, so `rank1` may be stale beside a new `rank0`.
    """
    _, owned, restored, dealt = restore
    if not owned:
        return set()
    if dealt:
        return _stale_in_share(restore, names)
    own = set(owned[shard.index] if shard.index < len(owned) else ())
    if shard.index == 0:  # it takes over from nodes that the job no longer has
        own.update(*owned[shard.count :])
    rewritten, is_resized = set(map(_kind, names - restored)), shard.count != len(owned)
    before, new, own_ranks = _ranks(chain(*owned)), _ranks(names - restored), _ranks(own)
    for name in sorted(own & restored & names):
        if _kind(name) not in rewritten or is_log(name):
            continue
        kind = _without_rank(name)
        if before[kind] and not new[kind] and not name.endswith(".distcp"):
            continue  # another number, such as a step's, tells it from the new files
        # Ranks count from 0, unlike the numbers in `lora_rank8` and `lora_rank16`.
        is_of_rank = any(0 in numbers for numbers in before[kind])
        has_moved = is_resized or not new[kind] <= own_ranks[kind]
        # torch.distributed.checkpoint rewrites every file that it still needs.
        if name.endswith(".distcp") or (is_of_rank and has_moved and shard.count > 1):
            own.remove(name)
        elif is_resized or (is_of_rank and min(_ranks([name])[kind]) > max(new[kind])):
            raise _in_doubt(restore, name)
    return restored.intersection(chain(*owned)) - own


def _stale_in_share(restore: Restore, names: set[str]) -> set[str]:
    """A share has files of any rank, and each may be the only copy."""
    new, stale = names - restore.unchanged, set()
    folders = {posixpath.dirname(name) for name in new if name.endswith(".distcp")}
    before, rewritten, added = map(_ranks, (chain(*restore.owned), new, new - restore.dealt))
    for name in sorted(filterfalse(is_log, restore.dealt & restore.unchanged & names)):
        kind = _without_rank(name)
        if name.endswith((".distcp", ".metadata")) and posixpath.dirname(name) in folders:
            stale.add(name)
        elif rewritten[kind] and any(0 in numbers for numbers in before[kind]):
            if not added[kind]:  # the node may be working on the files that it was dealt
                raise _in_doubt(restore, name)
            stale.add(name)
    return stale


def _in_doubt(restore: Restore, name: str) -> UsageError:
    return UsageError(
        f"{restore.path} was restored from {plural(len(restore.owned), 'node')}, and {name!r} has "
        "not been rewritten, unlike others of its kind. If it is stale, delete it. To save it, "
        "`touch` it."
    )


def _ranks(names: Iterable[str]) -> defaultdict[str, set[tuple[int, ...]]]:
    """By the rest of the name. DeepSpeed's files have two ranks each."""
    ranks = defaultdict(set)
    for name in names:
        if found := _OF_A_RANK.findall(name):
            ranks[_without_rank(name)].add(tuple(int(number) for _, number in found))
    return ranks


def _without_rank(name: str) -> str:
    return _OF_A_RANK.sub("\0", name)


def _kind(name: str) -> str:
    """Equal for the files of different ranks, but not for those in different steps' folders."""
    folder, _, base = name.rpartition("/")
    return f"{_OF_A_RANK.sub('rank', folder)}/{without_numbers(base)}"

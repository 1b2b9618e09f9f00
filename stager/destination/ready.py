"""Whether a folder still holds all that its ready marker says. It needs no right to write."""

import contextlib
import os
import stat
from collections.abc import Collection, Container, Mapping
from itertools import islice
from typing import Any

from stager.destination.folder import LOCK, READY, STATUS, Folder
from stager.destination.journal import UNTRUSTED, FileRecord
from stager.destination.state import OF_OTHER_NODE, read_only_records
from stager.errors import DiskError
from stager.launchers import other_shard, own_shard
from stager.linux import boot_id
from stager.selection import globs
from stager.selection.shards import Shard

VERSION = 1
STATUS_VERSION = 1


def read_ready(folder: Folder) -> dict[str, Any] | None:
    """The marker, or None if there is none or it is damaged."""
    return folder.read_json(READY, VERSION)


def lock_time(folder: Folder) -> int:
    """The marker records it, for `is_copy`."""
    status = folder.status(LOCK)
    return status.st_mtime_ns if status else -1


def is_copy(folder: Folder, marker: Mapping[str, Any]) -> bool:
    """Whether the folder was copied without its times, which then prove nothing."""
    return lock_time(folder) != marker.get("lock_time")


def is_of_labels(marker: Mapping[str, Any]) -> bool:
    return str(marker.get("dataset")).endswith("/labels")


def needed_shards(marker: Mapping[str, Any]) -> dict[str, bool]:
    """Of a folder that several shards fill, a node needs its own, and anyone else all of them.

    It gives whether each has finished.
    """
    if not isinstance(marker.get("shards"), dict):
        return {}
    count, own = Shard.parse(str(marker.get("shard"))).count, own_shard() or ""
    needed = [own] if own.endswith(f"/{count}") else [f"{k}/{count}" for k in range(count)]
    return {shard: is_finished(marker, shard) for shard in needed}


def totals_of(folder: Folder, marker: Mapping[str, Any], shards: Collection[str]) -> dict[str, int]:
    """What `shards` have together, where the marker's own counts are the last shard's alone."""
    with contextlib.suppress(LookupError, TypeError, ValueError):
        counts = [marker["counts"][shard] for shard in shards]
        if len(shards) > 1 and (patterns := (marker["selection"] or {}).get("everywhere")):
            in_all = globs.matcher(patterns)
            common = [
                r.size for r in read_only_records(folder) if not r.leftover and in_all(r.path)
            ]
            absent = list(filter(in_all, marker["missing_names"]))
            counts += [[-len(common), -sum(common), -len(absent)]] * (len(shards) - 1)
        files, size, missing = map(sum, zip(*counts, strict=True))
        leftovers = max(0, marker["leftovers"] + marker["files"] - files)
        return {"files": files, "bytes": size, "missing": missing, "leftovers": leftovers}
    return {}


def is_finished(marker: Mapping[str, Any], shard: str) -> bool:
    """Whether it is one of several that fill the folder, and has finished the latest request."""
    return isinstance(finished := marker.get("shards"), dict) and bool(finished.get(shard))


def lacking_shard(folder: Folder, marker: Mapping[str, Any]) -> str | None:
    """What is wrong, if the folder lacks a shard that this node needs."""
    shards = needed_shards(marker)
    if lacking := next((shard for shard in shards if not shards[shard]), None):
        return (
            f"Several shards go into {folder.path}, and {lacking} has not finished. Download that "
            "shard. To use one shard only, set STAGER_SHARD=K/N."
        )
    if shards:
        return None
    is_automatic = (marker.get("selection") or {}).get("shard") == "auto"
    is_recent = (folder.read_json(STATUS, STATUS_VERSION) or {}).get("boot") == boot_id()
    held = str(marker.get("shard"))
    if own := other_shard(held, is_automatic=is_automatic, of_this_boot=is_recent):
        return f"{folder.path} holds only shard {held}, and this node's is {own}. Download that."
    return None


def is_needed(record: FileRecord, shards: Container[str]) -> bool:
    """Whether the latest request holds the file, or that of one of `shards` does."""
    if record.leftover == OF_OTHER_NODE:
        return record.share.partition(" ")[0] in shards
    return not record.leftover


def damage_of(record: FileRecord, status: os.stat_result | None, has_own_times: bool) -> str | None:
    if status is None:
        return f"{record.path!r} is gone"
    if status.st_size != record.size or (has_own_times and status.st_mtime_ns != record.mtime_ns):
        return f"{record.path!r} has changed"
    return f"{record.path!r} failed a check" if record.trust == UNTRUSTED else None


def find_damage(
    folder: Folder, marker: Mapping[str, Any], shards: Container[str], most: int | None
) -> str | None:
    """What has happened to the needed files, or the first `most`, by their size and time."""
    has_own_times, labels = not is_copy(folder, marker), is_of_labels(marker)
    # Labels beside data are no part of its request. Alone, their records may not say what they are.
    needed = (record for record in read_only_records(folder) if is_needed(record, shards))
    held = (record for record in needed if labels or not record.is_labels)
    found, user = 0, os.geteuid()
    for record in islice(held, most):
        status = folder.status(record.path)
        if not (status and (status.st_mode & stat.S_IROTH or status.st_uid == user)):
            _refuse_unreadable(folder, record.path)
        if damage := damage_of(record, status, has_own_times):
            return damage
        found += not record.leftover
    if found != most and isinstance(marker.get("files"), int) and found < marker["files"]:
        return "the records of its files are gone"
    return None


def _refuse_unreadable(folder: Folder, path: str) -> None:
    """A later run under another umask leaves the files that are right as they are."""
    try:
        os.close(folder.open(path, os.O_RDONLY))
    except PermissionError:
        raise DiskError(
            f"This user may not read {path!r} in {folder.path}. Its owner can allow that, as with "
            "`chmod -R a+rX`."
        ) from None
    except (OSError, ValueError):
        pass

"""Whether a folder still holds all that its ready marker says. It needs no right to write."""

import json
from collections.abc import Mapping
from itertools import islice
from typing import Any

from stager.destination.folder import LOCK, READY, Folder
from stager.destination.state import read_only_records
from stager.formats import refuse_newer

VERSION = 1


def read_ready(folder: Folder) -> dict[str, Any] | None:
    """The marker, or None if there is none or it is damaged."""
    try:
        marker: dict[str, Any] = json.loads(folder.read(READY) or b"")
        refuse_newer(f"{folder.path}/{READY}", marker["version"], VERSION)
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        return None
    return marker


def lock_time(folder: Folder) -> int:
    """The marker holds it. A copy of the whole folder has other times throughout, also here."""
    status = folder.status(LOCK)
    return status.st_mtime_ns if status else -1


def is_of_labels(marker: Mapping[str, Any]) -> bool:
    return str(marker.get("dataset")).endswith("/labels")


def find_damage(folder: Folder, marker: Mapping[str, Any], most: int | None = None) -> str | None:
    """What has happened to the request's files, by their size and time. `most` are looked at."""
    has_own_times, labels = lock_time(folder) == marker.get("lock_time"), is_of_labels(marker)
    held = (r for r in read_only_records(folder) if not r.leftover and r.is_labels == labels)
    found = 0
    for record in islice(held, most):
        status = folder.status(record.path)
        if status is None:
            return f"{record.path!r} is gone"
        if status.st_size != record.size or (
            has_own_times and status.st_mtime_ns != record.mtime_ns
        ):
            return f"{record.path!r} has changed"
        found += 1
    if found != most and isinstance(marker.get("files"), int) and found < marker["files"]:
        return "the records of its files are gone"
    return None

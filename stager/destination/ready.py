"""Whether a folder still holds all that its ready marker says. It needs no right to write."""

from collections.abc import Mapping
from itertools import islice
from typing import Any

from stager.destination.folder import LOCK, READY, Folder
from stager.destination.state import read_only_records

VERSION = 1


def read_ready(folder: Folder) -> dict[str, Any] | None:
    """The marker, or None if there is none or it is damaged."""
    return folder.read_json(READY, VERSION)


def lock_time(folder: Folder) -> int:
    """The marker records it. If it differs, the folder is a copy, whose times prove nothing."""
    status = folder.status(LOCK)
    return status.st_mtime_ns if status else -1


def is_of_labels(marker: Mapping[str, Any]) -> bool:
    return str(marker.get("dataset")).endswith("/labels")


def find_damage(folder: Folder, marker: Mapping[str, Any], most: int | None = None) -> str | None:
    """What has happened to the request's files, or the first `most`, by their size and time."""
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

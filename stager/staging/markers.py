"""The files in which a run leaves its outcome: the ready marker, and what it could not stage."""

import contextlib
import json
import os
from typing import Any, NamedTuple

from stager.destination import ready
from stager.destination.folder import READY, Folder
from stager.destination.journal import are_siblings
from stager.sources.failures import Failure, in_list_order
from stager.sources.request import Requested
from stager.staging.report import Report, Totals

FAILURES = ".stager-failures.jsonl"
UNFINISHED = ".stager-request"
VERSION = 1
_MISSING_NAMED = 100


class Unfinished(NamedTuple):
    """The request that left the failures, so that a retry of them can finish it."""

    request: str  # its fingerprint
    source: str
    digest: str | None  # the manifest's
    shard: str | None
    selection: dict[str, Any] | None
    files: int  # selected, as far as it got
    staged: Totals | None  # None if fetching the failures would not be enough
    narrowing: str = ""


def write_ready(
    folder: Folder,
    report: Report,
    staged: Totals,
    request: str,
    selection: dict[str, Any] | None,
    shards: dict[str, Any] | None = None,
    shard_of: str = "",
    narrowing: str = "",
) -> None:
    """Only for a folder that is complete and flushed. `request` is the dataset's fingerprint."""
    marker = {
        "version": ready.VERSION,
        "source": report.source,
        "dataset": report.dataset,
        "digest": report.digest,
        "shard": report.shard,
        "files": staged.files,
        "bytes": staged.bytes,
        "missing": report.missing,
        "missing_names": [failure.path for failure in report.missing_names[:_MISSING_NAMED]],
        "leftovers": staged.leftovers,
        "request": request,
        "selection": selection,
        "shard_of": shard_of,
        "narrowing": narrowing,
        "lock_time": ready.lock_time(folder),
    } | (shards or {})
    folder.replace(READY, json.dumps(marker).encode() + b"\n")
    os.fsync(folder.fd)


def write_failures(folder: Folder, failures: list[Failure], request: Unfinished) -> None:
    folder.remove(UNFINISHED)  # it must never be paired with another run's failures
    lines = (json.dumps({"version": VERSION} | failure._asdict()) + "\n" for failure in failures)
    folder.replace(FAILURES, map(str.encode, lines))
    write_unfinished(folder, request)


def write_unfinished(folder: Folder, request: Unfinished) -> None:
    folder.replace(UNFINISHED, json.dumps({"version": VERSION} | request._asdict()).encode())


def forget_unfinished(folder: Folder, request: Requested) -> bool:
    """Before a run that is no retry. Returns False if the failures are another shard's."""
    if (first := read_unfinished(folder)) is None:
        return True
    if are_siblings(first.shard or "", request.shard or ""):
        # That shard's failures stay, and a retry of them goes through all of it again.
        write_unfinished(folder, first._replace(staged=None))
        return False
    if first.request != request.fingerprint or first.staged is not None:
        folder.remove(UNFINISHED)  # the run may replace the files that it counts on
    return True


def read_unfinished(folder: Folder) -> Unfinished | None:
    """None also if it is damaged."""
    fields = Unfinished._field_defaults | (folder.read_json(UNFINISHED, VERSION) or {})
    try:
        found = Unfinished(*(fields[name] for name in Unfinished._fields))
        if found.staged is None:
            return found
        files, size, digest, *_, leftovers = fields["staged"]
        staged = Totals(files, size, digest, leftovers).plus(Totals())  # which checks their types
    except (ValueError, LookupError, TypeError):
        return None
    return found._replace(staged=staged)


def read_failures(folder: Folder) -> list[Failure]:
    """In the order of a report. A line that is damaged is left out."""
    failures = []
    with contextlib.suppress(OSError):
        for line in (folder.read(FAILURES) or b"").splitlines():
            with contextlib.suppress(ValueError, LookupError, TypeError):
                record = json.loads(line)
                failures.append(Failure(*(record[name] for name in Failure._fields)))
    return in_list_order(failures)

"""The status file: how the latest run in a folder stands, for people, `wait` and other ranks."""

import contextlib
import json
import os
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from stager import errors
from stager.destination.folder import Folder
from stager.formats import refuse_newer

STATUS = ".stager-status"
VERSION = 1

_ERRORS = (errors.UsageError, errors.CredentialError, errors.DiskError, errors.UnavailableError)


class Status(NamedTuple):
    state: str  # "running", "ready", "failed" or "stopped"
    started_at: float
    finished_at: float | None = None
    exit_code: int | None = None
    error: str | None = None  # what ended the run; None when it ran to its end
    report: dict[str, Any] | None = None
    # The rest tells another rank whether this outcome is its own too.
    boot: str = ""
    began: float = 0.0  # on that boot's monotonic clock
    ended: float = 0.0
    arguments: str = ""
    request: str | None = None  # None until the source has been opened
    launch: str | None = None
    rank: str = ""
    # The shards that fill this folder together, and whether the latest run of each succeeded.
    shares: dict[str, bool] | None = None

    def as_error(self) -> errors.StagerError:
        kind = next((e for e in _ERRORS if e.exit_code == self.exit_code), errors.StagerError)
        report = self.report or {}
        return kind(
            self.error
            or f"{report.get('failed')} of {report.get('files')} files failed: "
            f"see {report.get('failures_file')}."
        )


def read_statuses(folder: Folder) -> list[Status]:
    """The latest run's, then those of some before it. A damaged file counts as none."""
    try:
        latest = json.loads(folder.read(STATUS) or b"")
        refuse_newer(f"{folder.path}/{STATUS}", latest["version"], VERSION)
        return [_parse(fields) for fields in (latest, *latest["earlier"])]
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        return []


def _parse(fields: dict[str, Any]) -> Status:
    fields = {"shares": None} | fields
    status = Status(*(fields[name] for name in Status._fields))
    if not (
        isinstance(status.ended, int | float)
        and isinstance(status.began, int | float)
        and isinstance(status.report, dict | None)
        and isinstance(status.shares, dict | None)
    ):
        raise ValueError
    return status


def write_statuses(folder: Folder, statuses: Sequence[Status]) -> None:
    """It is not flushed: the ready marker is what must last.

    On a full disk the file is emptied instead, which takes no space and tells `wait` why.
    """
    latest, *earlier = (status._asdict() for status in statuses)
    content = json.dumps({"version": VERSION} | latest | {"earlier": earlier}) + "\n"
    try:
        folder.replace(STATUS, content.encode(), flush=False)
    except OSError:
        with contextlib.suppress(OSError):
            os.close(folder.open(STATUS, os.O_WRONLY | os.O_CREAT | os.O_TRUNC))


def emptied_at(folder: Folder) -> float | None:
    """When a run of this boot found no room for its status. A power cut can empty the file too."""
    found = folder.status(STATUS)
    booted_at = time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)
    return found.st_mtime if found and not found.st_size and found.st_mtime > booted_at else None

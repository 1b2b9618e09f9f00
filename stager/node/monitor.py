"""Keeps a hook's status files true while its mounts live, and says so when one dies.

It is a process of its own, since the hook ends and a mount that is killed can write nothing. It
leaves once no mount is left, or once another hook has written the files.
"""

import os
import pickle
import subprocess
import sys
import threading
import time
from dataclasses import replace

from stager.errors import StagerError
from stager.node.outcome import DatasetOutcome, HookReport, StatusFiles
from stager.node.readiness import Standing, look
from stager.progress import log
from stager.reading.fuse.status import read_status

_LOOK_SECONDS = 1.0
_WRITE_SECONDS = 5.0


def start_monitor(files: StatusFiles, report: HookReport) -> None:
    """Call it once `files` has been written for the last time."""
    if not files.is_latest() or not any(map(_is_mounted, report.datasets)):
        return
    try:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            cwd="/",
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        assert process.stdin is not None
        with process.stdin:
            pickle.dump((files, report), process.stdin)
    except OSError as error:
        log.warning("The status files will not follow the mounts: %s.", error.strerror)
        return
    threading.Thread(target=process.wait, name="stager", daemon=True).start()  # leaves no zombie


def _is_mounted(dataset: DatasetOutcome) -> bool:
    return dataset.mode == "mount" and read_status(dataset.dest) is not None


def as_it_stands(dataset: DatasetOutcome) -> DatasetOutcome:
    if dataset.state != "ready":
        return dataset
    try:
        standing = look(dataset.dest)
    except StagerError as error:
        standing = Standing(trouble=error)
    mount = read_status(dataset.dest) if dataset.mode == "mount" else None
    dataset = replace(dataset, mount=mount, bytes=mount.fetched_bytes if mount else dataset.bytes)
    if standing.ready:
        return dataset
    if error_now := standing.trouble:
        return replace(dataset, state="failed", exit_code=error_now.exit_code, error=str(error_now))
    return replace(dataset, state="running" if standing.is_under_way else "stopped", exit_code=None)


def _follow(files: StatusFiles, report: HookReport) -> None:
    written, written_at = report, time.monotonic()
    is_mounted = True
    while is_mounted:
        time.sleep(_LOOK_SECONDS)
        is_mounted = any(map(_is_mounted, report.datasets))
        current = HookReport(list(map(as_it_stands, report.datasets)))
        if not files.is_latest():
            return
        if current != written or time.monotonic() - written_at >= _WRITE_SECONDS:
            files.write(current)
            written, written_at = current, time.monotonic()


if __name__ == "__main__":
    _follow(*pickle.load(sys.stdin.buffer))

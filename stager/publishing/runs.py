"""What this node remembers and can see of its job: when it restarted, restored and saved."""

import json
import os
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from stager.destination.folder import READY
from stager.files import cache_home
from stager.linux import process_age
from stager.publishing.checkpoints import Records
from stager.sources.request import request_hash


class Times(NamedTuple):
    """By storage's clock. The last four are each the last of its kind before `written`, or 0."""

    asked: float  # the save was called for, which may be long before it runs
    written: float  # its last file
    restarted: float  # the node, torchrun's workers, or a restore in or beside the saved folder
    restored: float  # anywhere on the machine, perhaps only to look at a checkpoint
    program: float  # this process or its parent started, which may or may not be a new run
    tried: float  # a save of the same folder began, so its name is being used again


def job_of(environ: Mapping[str, str]) -> str:
    """What all nodes of one run of a job share.

    torchrun's count of restarts is no part of it, since each node counts for itself.
    """
    names = ["AZUREML_RUN_ID", "SLURM_RESTART_COUNT"]
    names += ["SLURM_ARRAY_JOB_ID" if "SLURM_ARRAY_JOB_ID" in environ else "SLURM_JOB_ID"]
    if "TORCHELASTIC_RUN_ID" in environ:
        names += ["TORCHELASTIC_RUN_ID", "MASTER_PORT"]
    return " ".join(f"{name}={environ[name]}" for name in names if environ.get(name))


def times_of(
    records: Records, path: str, asked: float, written: float, tried: list[float]
) -> Times:
    """For a save of the folder at `path`. The arguments are by this machine's clock."""
    # Files that a restore has left in place belong to the run that it began.
    written = max([written, *_modified(Path(path, READY))])
    restarts = [*_started(1), *_restores_beside(path, records.store.url)]
    if error_file := os.environ.get("TORCHELASTIC_ERROR_FILE"):
        restarts += _modified(Path(error_file).parent.parent)  # made whenever its workers start
    restores = _modified(_trace_of("restores", records.store.url))
    signs = [written], restarts, restores, _started("self", os.getppid()), tried

    def last(times: list[float]) -> float:
        return max((at + records.clock_offset for at in times if at <= written), default=0.0)

    return Times(max(asked, written) + records.clock_offset, *map(last, signs))


def note_restore(url: str) -> None:
    _write(_trace_of("restores", url), "")


def note_try(*key: str) -> list[float]:
    """A save may fail before storage hears of it. Returns when the last one began, if any."""
    earlier = _modified(trace := _trace_of("tries", *key))
    _write(trace, "")
    return earlier


class Saved(NamedTuple):
    """A folder's last save, which storage forgets once `--keep` deletes it."""

    stamp: str = ""  # of the files' names, sizes and times
    digest: str = ""  # of their bytes
    sequence: int = 0


def note_save(saved: Saved, *key: str) -> None:
    _write(_trace_of("saves", *key), json.dumps(saved))


def last_save(*key: str) -> Saved:
    with suppress(OSError, ValueError, TypeError):
        return Saved(*json.loads(_trace_of("saves", *key).read_text()))
    return Saved()


def _trace_of(kind: str, *key: str) -> Path:
    """Nodes may share a home folder."""
    return Path(cache_home(), "stager", kind, os.uname().nodename, request_hash(*key)[:32])


def _write(trace: Path, text: str) -> None:
    with suppress(OSError):
        trace.parent.mkdir(0o700, parents=True, exist_ok=True)
        trace.write_text(text)


def restored_from(url: str, folder: Path) -> list[float]:
    """When the folder was last restored from `url`, if it was."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        if str(json.loads((folder / READY).read_bytes())["source"]).startswith(url):
            return _modified(folder / READY)
    return []


def _restores_beside(path: str, url: str) -> list[float]:
    with suppress(OSError):
        return [at for folder in Path(path).parent.iterdir() for at in restored_from(url, folder)]
    return []


def _modified(path: Path) -> list[float]:
    with suppress(OSError):
        return [path.stat().st_mtime]
    return []


def _started(*processes: int | str) -> list[float]:
    times = []
    for pid in processes:
        with suppress(OSError):
            times.append(time.time() - process_age(pid))
    return times

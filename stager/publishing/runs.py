"""Which nodes' saves belong together, though nodes do not talk and a killed save leaves no trace.

They must be of one run of one job. Within a run, nodes train in step, so files are of the same step
if they were written before the job could have got any further, or got there a second time. In doubt
a node begins a new attempt. All times are by storage's clock, unless they are files' own.
"""

import hashlib
import json
import math
import os
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from stager.destination.folder import READY
from stager.files import cache_home
from stager.linux import process_age
from stager.publishing.checkpoints import Attempt, Records, without_numbers

# Seconds by which a node's files may come after the first save began.
_SKEW = 10  # under a name such as `last`
_LEAST_LAG, _MOST_LAG = 60, 600  # under a step's name
_STEP = re.compile(r"(step|epoch|iter|iteration)[-_= ]?\d", re.IGNORECASE)
_COUNTER = re.compile(r"(checkpoint|ckpt)?[-_]?\d+", re.IGNORECASE)


class Times(NamedTuple):
    """What happened on this node. Each is the last of its kind before `written`, or 0."""

    written: float  # its files
    restarted: float  # the node, torchrun's workers, or a restore in or beside the saved folder
    restored: float  # anywhere on the machine, perhaps only to look at a checkpoint
    program: float  # this process or its parent started, which may or may not be a new run


def job_of(environ: Mapping[str, str]) -> str:
    """What all nodes of one run of a job share.

    torchrun's count of restarts is no part of it, since each node counts for itself.
    """
    names = ["AZUREML_RUN_ID", "SLURM_RESTART_COUNT"]
    names += ["SLURM_ARRAY_JOB_ID" if "SLURM_ARRAY_JOB_ID" in environ else "SLURM_JOB_ID"]
    if "TORCHELASTIC_RUN_ID" in environ:
        names += ["TORCHELASTIC_RUN_ID", "MASTER_PORT"]
    return " ".join(f"{name}={environ[name]}" for name in names if environ.get(name))


def times_of(records: Records, path: str, written: float) -> Times:
    """For the folder at `path`, whose last file was `written` by this machine's clock."""
    # Files that a restore has left in place belong to the run that it began.
    written = max([written, *_modified(Path(path, READY))])
    restarts = [*_started(1), *_restores_beside(path, records.store.url)]
    if error_file := os.environ.get("TORCHELASTIC_ERROR_FILE"):
        restarts += _modified(Path(error_file).parent.parent)  # made whenever its workers start
    restores, programs = _modified(_trace_of(records.store.url)), _started("self", os.getppid())

    def last(times: list[float]) -> float:
        return max((each + records.clock_offset for each in times if each <= written), default=0)

    return Times(last([written]), last(restarts), last(restores), last(programs))


def attempts_since(records: Records, job: str, began: float) -> list[Attempt]:
    """The latest is the last."""
    run = (each for each in records.attempts if each.header.job == job)
    return sorted((e for e in run if e.header.began >= began), key=lambda e: e.header.began)


def named_alike(run: list[Attempt], name: str) -> list[Attempt]:
    return [each for each in run if without_numbers(each.name) == without_numbers(name)]


async def is_too_late(records: Records, attempt: Attempt, began: float, times: Times) -> bool:
    """Whether files may be of another step or run than `attempt`. This run `began` before it."""
    run = attempts_since(records, attempt.header.job, began)
    lag = _lag_allowed(attempt, run, max(began, times.program))
    newest = max((each.header.began for each in records.newest_first()), default=0)
    for node in attempt.claims:
        ended = attempt.manifests[node].stored if node in attempt.manifests else math.inf
        if times.written <= min(ended, attempt.header.began + _SKEW):
            continue
        claim = await records.claim(attempt, node)
        if claim and not claim.files:  # it has none to mix with
            continue
        if not (claim and lag) or times.written > attempt.header.began + lag:
            return True
        if (claim.restarted / 1e6 > newest) != (times.restarted > newest):
            return True  # nodes restart one by one, and the old run may still be saving
    return False


def _lag_allowed(attempt: Attempt, run: list[Attempt], began: float) -> float:
    """A restart may leave no sign, but the job then needs as long again to get to the same step."""
    name = attempt.name
    alike = named_alike(run, name)
    if any(each.is_complete for each in alike if each.name == name):
        return 0
    if not _STEP.search(name):
        # A number alone shows no step: a trainer may save as `resnet50` again and again.
        counts_saves = _COUNTER.fullmatch(name) or any(each.name != name for each in alike)
        # A counter may come round again, but only after another name.
        if not counts_saves or run[-1].name != name:
            return 0
    saves = [each.header.began for each in alike if each.header.began < attempt.header.began]
    trained = attempt.header.began - max([began, *saves])
    return min(max(trained / 2, _LEAST_LAG), _MOST_LAG)


def note_restore(url: str) -> None:
    with suppress(OSError):
        (trace := _trace_of(url)).parent.mkdir(0o700, parents=True, exist_ok=True)
        trace.touch()


def _trace_of(url: str) -> Path:
    """Nodes may share a home folder."""
    name = hashlib.sha256(url.encode()).hexdigest()[:32]
    return Path(cache_home(), "stager", "restores", os.uname().nodename, name)


def _restores_beside(path: str, url: str) -> list[float]:
    """When this folder, and those beside it, were last restored from `url`."""
    times = []
    with suppress(OSError):
        for marker in (folder / READY for folder in Path(path).parent.iterdir()):
            with suppress(OSError, ValueError, LookupError, TypeError):
                if str(json.loads(marker.read_bytes())["source"]).startswith(url):
                    times += _modified(marker)
    return times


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

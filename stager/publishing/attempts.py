"""Which attempt a node's files belong to, whether one is still running, and deleting old ones.

A save that is killed early leaves no trace, so their order cannot tell which saves belong together.
`--attempt` tells, and so does a step's name within one run of a job. Under any other name, a node
joins only if it had its files before any other node's save ended, and soon after the first began.
Nodes train in step, so it cannot have had the next ones by then. In doubt it begins a new attempt.
"""

import asyncio
import contextlib
import math
import os
import re
import time
from collections.abc import AsyncIterator, Mapping

from stager.errors import StagerError, UnavailableError
from stager.linux import boot_id, process_age
from stager.progress import log
from stager.publishing.checkpoints import (
    HEADER,
    Attempt,
    Claim,
    DamagedError,
    Header,
    Records,
    encode,
    together,
    without_numbers,
)
from stager.selection.shards import Shard
from stager.storage.base import Cause, RequestError, Writer
from stager.threads import cancel_and_wait

# A restart may leave no sign, so even under a step's name files come at most so many seconds late.
_LONGEST_LAG = 600
_LONGEST_SKEW = 10  # between nodes that write the same step, under any other name
_STEP = re.compile(r"(step|epoch|iter|iteration)[-_= ]?\d", re.IGNORECASE)
_COUNTER = re.compile(r"(checkpoint|ckpt)?[-_]?\d+", re.IGNORECASE)
_TRIES = 20
_HEARTBEAT_SECONDS = 30
_SILENT_SECONDS = 300

_running: list[str] = []  # the claims of this process's saves


def job_of(environ: Mapping[str, str]) -> str:
    """What all nodes of one run of a job share.

    torchrun's count of restarts is no part of it, since each node counts for itself.
    """
    names = ["AZUREML_RUN_ID", "SLURM_RESTART_COUNT"]
    names += ["SLURM_ARRAY_JOB_ID" if "SLURM_ARRAY_JOB_ID" in environ else "SLURM_JOB_ID"]
    if "TORCHELASTIC_RUN_ID" in environ:
        names += ["TORCHELASTIC_RUN_ID", "MASTER_PORT"]
    return " ".join(f"{name}={environ[name]}" for name in names if environ.get(name))


def run_began(written: float, restores: list[float]) -> float:
    """The last sign that the job had started anew, before this node's files were `written`."""
    starts = list(restores)  # a run begins with one, whatever started it
    with contextlib.suppress(OSError):
        starts.append(time.time() - process_age(1))  # the node or container
    with contextlib.suppress(OSError):  # torchrun makes this folder whenever it starts its workers
        ranks = os.path.dirname(os.path.dirname(os.environ.get("TORCHELASTIC_ERROR_FILE", "")))
        starts.append(os.stat(ranks).st_mtime)
    return max((start for start in starts if start <= written), default=0)


def _names_a_step(name: str, run: list[Attempt]) -> bool:
    """A number alone does not show that: a trainer may save as `resnet50` again and again."""
    if any(attempt.is_complete for attempt in run if attempt.name == name):
        return False
    if _STEP.search(name):
        return True
    alike = {each.name for each in run if without_numbers(each.name) == without_numbers(name)}
    counts_saves = bool(_COUNTER.fullmatch(name)) or len(alike) > 1
    # A counter may come round again, but only after another name.
    return counts_saves and max(run, key=lambda each: each.header.began).name == name


async def is_too_late(records: Records, attempt: Attempt, began: float, written: float) -> bool:
    """Whether files may be of a later step than `attempt`. This run of the job `began` earlier."""
    of_job = (each for each in records.attempts if each.header.job == attempt.header.job)
    run = [each for each in of_job if each.header.began >= began]
    is_step = _names_a_step(attempt.name, run)
    for node in attempt.claims:
        ended = attempt.manifests[node].stored if node in attempt.manifests else math.inf
        in_step = min(ended, attempt.header.began + _LONGEST_SKEW)
        if written > (ended + _LONGEST_LAG if is_step else in_step):
            claim = await records.claim(attempt, node)
            if claim is None or claim.files:  # a node that saved none has none to mix with
                return True
    return False


def tried(records: Records, name: str, nodes: int, job: str) -> list[Attempt]:
    """A job's attempts at a name. The latest is the last."""
    alike = [
        attempt
        for attempt in records.attempts
        if (attempt.name, attempt.header.nodes, attempt.header.job) == (name, nodes, job)
    ]
    return sorted(alike, key=lambda attempt: attempt.number)


async def join(
    records: Records, writer: Writer, name: str, shard: Shard, job: str, claim: Claim, is_open: bool
) -> Attempt:
    """Claim this node's place: in the latest attempt if that `is_open` to it, or in a newer one."""
    known = records.last_numbers[name]
    for _ in range(_TRIES):
        for attempt in tried(records, name, shard.count, job)[-1:]:
            is_new = attempt.number > known  # begun since this save first looked
            if theirs := await records.claim(attempt, shard.index):
                # A save of these very files, which was cut short or is another rank's.
                if theirs.stamp == claim.stamp and (is_new or shard.index not in attempt.manifests):
                    return attempt
            elif is_new or is_open:
                if await writer.create(_claim_name(attempt, shard.index), encode(claim)):
                    return attempt
                known = attempt.number - 1  # another rank was quicker, or the reply was lost
                break
        else:
            await _begin(records, writer, name, shard.count, job, claim)
        await records.refresh()
    raise UnavailableError(
        f"Other saves of {name!r} keep getting in the way. Let one job at a time use a name."
    )


async def _begin(
    records: Records, writer: Writer, name: str, nodes: int, job: str, claim: Claim
) -> None:
    """If nodes do this at once, one of them makes the attempt and all then find it."""
    attempt = Attempt(name, records.last_numbers[name] + 1)
    is_taken = any(other.header.folder == name for other in records.attempts)
    if not is_taken and (there := await records.blobs_in(name)):  # somebody's own blobs
        is_taken = nodes > 1 or not there.keys().isdisjoint(claim.files)
    while is_taken and await records.blobs_in(f"{name}~{attempt.number}"):
        await records.refresh()
        if records.last_numbers[name] >= attempt.number:
            return  # they are another node's, which has just begun
        attempt.number += 1
    folder = f"{name}~{attempt.number}" if is_taken else name
    await writer.create(attempt.prefix + HEADER, encode(Header(folder, nodes, job, records.now())))


def _claim_name(attempt: Attempt, node: int) -> str:
    return f"{attempt.prefix}{node}.json"


def this_process() -> str:
    """All but the last word say who else can see it in /proc."""
    return f"{boot_id()} {os.geteuid()} {os.stat('/proc/self/ns/pid').st_ino} {os.getpid()}"


async def has_neighbour(records: Records, attempt: Attempt, own: Claim) -> bool:
    """Another node on this machine. A claim for the same folder is this node's, renumbered."""
    claims = await together(records.claim(attempt, node) for node in attempt.claims)
    here = (claim for claim in claims if claim and claim.process.startswith(f"{boot_id()} "))
    return any(claim.folder != own.folder for claim in here)


@contextlib.asynccontextmanager
async def running(
    records: Records, writer: Writer, attempt: Attempt, node: int, claim: Claim
) -> AsyncIterator[None]:
    """Rewrites the node's claim now and then, which tells `--keep` to leave the attempt alone."""
    name = _claim_name(attempt, node)

    async def heartbeat() -> None:
        while True:
            await asyncio.sleep(_HEARTBEAT_SECONDS)
            with contextlib.suppress(RequestError, StagerError):  # the upload meets the same
                await writer.replace(name, encode(claim))

    if node in attempt.claims:  # it names a process that has ended
        await writer.replace(name, encode(claim))
    _running.append(records.store.url + name)
    beating = asyncio.create_task(heartbeat())
    try:
        yield
    finally:
        _running.remove(records.store.url + name)
        await cancel_and_wait(beating)


async def is_running(records: Records, attempt: Attempt) -> bool:
    """A save on this machine is looked for. One elsewhere counts until it has long been silent."""
    here, _, own_pid = this_process().rpartition(" ")
    for node, record in attempt.claims.items():
        if node in attempt.manifests or not (claim := await records.claim(attempt, node)):
            continue
        machine, _, pid = claim.process.rpartition(" ")
        is_recent = records.now() - record.modified < _SILENT_SECONDS
        if (machine, pid) == (here, own_pid):
            if records.store.url + record.blob.path in _running:
                return True
        elif is_recent and (machine != here or os.path.exists(f"/proc/{pid}")):
            return True
    return False


async def keep_newest(records: Records, writer: Writer, count: int, saved: Attempt) -> list[str]:
    """`saved` has just become whole. Returns the names of the checkpoints that were deleted."""
    older: list[Attempt] = []
    whole = 0
    async for attempt, _ in records.whole():
        if (whole := whole + 1) == count:
            older = [each for each in records.newest_first() if each.completed < attempt.completed]
            older = [each for each in older if each.prefix != saved.prefix]  # a repeat may be old
            break
    abandoned = [
        attempt
        for attempt in records.attempts
        if not attempt.is_complete
        and attempt.header.began < saved.header.began
        and not await is_running(records, attempt)
    ]
    deleted = []
    for attempt in [*reversed(older), *abandoned]:
        try:
            if await _delete(records, writer, attempt) and attempt.is_complete:
                deleted.append(attempt.name)
        except RequestError as error:
            if error.cause is not Cause.REJECTED:  # as for a blob with a lease or a snapshot
                raise
            log.warning("Cannot delete all of %s. %s", records.url_of(attempt), error)
    return deleted


async def _delete(records: Records, writer: Writer, attempt: Attempt) -> bool:
    """The records go last and the header last of all, so that the next `--keep` can finish this."""
    stored = await records.blobs_in(attempt.header.folder)
    own_records = await records.blobs_in(attempt.prefix.rstrip("/"))
    if (header := own_records.get(HEADER)) is None or header not in attempt.blobs:
        return True  # another node has deleted it, and the folder may be a new save's by now
    if {blob.path for blob in own_records.values()} - {blob.path for blob in attempt.blobs}:
        return False  # it has gone on since it was judged, and may be the newest by now
    try:
        pinned = {entry.path: entry.md5 for entry in await records.pinned(attempt)}
    except DamagedError as error:
        # If some of its records have gone, another node is deleting it.
        if len(await records.blobs_in(attempt.prefix.rstrip("/"))) >= len(attempt.blobs):
            log.warning("Not deleting %s. %s", records.url_of(attempt), error)
        return False
    claimed = await records.claimed(attempt)
    # Somebody may have added a blob to the folder, or replaced one, and that is theirs.
    files = [
        blob
        for name, blob in stored.items()
        if (name, blob.size) in claimed
        and (pinned[name] == blob.md5 if name in pinned else blob in records.saved)
    ]
    for blobs in (files, set(attempt.blobs) - {header}, [header]):
        await together(writer.delete(blob.path, blob.etag) for blob in blobs)
    return True

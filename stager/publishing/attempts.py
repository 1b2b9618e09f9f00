"""Claiming a place in an attempt, telling whether one is still running, and deleting old ones."""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator

from stager.errors import StagerError
from stager.linux import boot_id
from stager.progress import log
from stager.publishing.checkpoints import (
    HEADER,
    Attempt,
    Claim,
    DamagedError,
    Header,
    Records,
    encode,
    size_of,
    together,
    without_numbers,
)
from stager.selection.entry import Entry
from stager.storage.base import Cause, RequestError, Writer
from stager.threads import cancel_and_wait
from stager.units import KIB

_HEARTBEAT_SECONDS = 30
_SILENT_SECONDS = 300

_Whole = tuple[Attempt, list[Entry]]  # with its files

_running: list[str] = []  # the claims of this process's saves


def tried(records: Records, name: str, nodes: int, job: str) -> list[Attempt]:
    """A job's attempts at a name. The latest is the last."""
    alike = [
        attempt
        for attempt in records.attempts
        if (attempt.name, attempt.header.nodes, attempt.header.job) == (name, nodes, job)
    ]
    return sorted(alike, key=lambda attempt: attempt.number)


def are_fruitless(tried: list[Attempt]) -> bool:
    """Whether the last three made no checkpoint."""
    return len(tried) >= 3 and not any(attempt.is_complete for attempt in tried[-3:])


async def take_place(writer: Writer, attempt: Attempt, node: int, claim: Claim) -> bool:
    """False if another rank of the node was quicker, or the reply was lost."""
    return await writer.create(_claim_name(attempt, node), encode(claim))


async def begin(records: Records, writer: Writer, name: str, header: Header, claim: Claim) -> None:
    """It chooses the header's folder. If nodes do this at once, only one makes the attempt."""
    attempt = Attempt(name, records.last_numbers[name] + 1)
    is_taken = any(other.header.folder == name for other in records.attempts)
    if not is_taken and (there := await records.blobs_in(name)):  # somebody's own blobs
        is_taken = header.nodes > 1 or not there.keys().isdisjoint(claim.files)
    while is_taken and await records.blobs_in(f"{name}~{attempt.number}"):
        await records.refresh()
        if records.last_numbers[name] >= attempt.number:
            return  # they are another node's, which has just begun
        attempt.number += 1
    folder = f"{name}~{attempt.number}" if is_taken else name
    await writer.create(attempt.prefix + HEADER, encode(header._replace(folder=folder)))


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


async def keep_newest(
    records: Records, writer: Writer, count: int, saved: Attempt, written: float
) -> list[str]:
    """`saved`, whose files were `written` then, has just become whole. Returns what was deleted."""
    whole = [each async for each in records.whole()]
    kept, older = whole[:count], []
    if len(kept) == count:
        ranked = records.newest_first()
        older = [
            each
            for each in ranked[ranked.index(kept[-1][0]) + 1 :]
            # A repeat may be old, and a slow or retried save may end after a later step's.
            if each.prefix != saved.prefix
            and each.header.written <= written
            # After a slow copy, an earlier step may have the newer files.
            and not (each.header.began > written and saved.is_step_before(each))
        ]
    for attempt in _spared([each for each in whole if each[0] in older], kept):
        older.remove(attempt)
        log.warning(
            "--keep spares %s, which has more files or bytes than the newer checkpoints. If they "
            "lack nothing, delete its blobs.",
            records.url_of(attempt),
        )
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


def _spared(older: list[_Whole], kept: list[_Whole]) -> list[Attempt]:
    """Of the older ones that are fuller than those after them, the nearest and the largest."""
    fuller: list[_Whole] = []
    for each in older:
        if _is_fuller(*each, kept + fuller):
            fuller.append(each)
    by_size = sorted(fuller[1:], key=lambda each: size_of(each[1]))
    return [attempt for attempt, _ in fuller[:1] + by_size[-1:]]


def _is_fuller(attempt: Attempt, files: list[Entry], kept: list[_Whole]) -> bool:
    """Than the kept ones of its kind, or else all. A killed trainer's folder looks finished."""
    alike = [k for k in kept if without_numbers(k[0].name) == without_numbers(attempt.name)]
    return all(
        size_of(files) > size_of(theirs) * 1.1 + 4 * KIB
        or (len(files) > len(theirs) and attempt.header.nodes == other.header.nodes)
        for other, theirs in alike or kept
    )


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

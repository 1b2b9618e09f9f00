"""`--keep`: deleting older checkpoints, and what abandoned saves have left."""

from stager.progress import log
from stager.publishing.attempts import is_running
from stager.publishing.checkpoints import HEADER, Attempt, DamagedError, Records, together
from stager.storage.base import Writer


async def keep_newest(records: Records, writer: Writer, count: int, saved: Attempt) -> list[str]:
    """`saved` has just become whole. Returns the names of the checkpoints that were deleted."""
    older: list[Attempt] = []
    whole = 0
    async for attempt, _ in records.whole():
        if (whole := whole + 1) == count:
            older = [each for each in records.newest_first() if each.completed < attempt.completed]
            break
    abandoned = [
        attempt
        for attempt in records.attempts
        if not attempt.is_complete
        and attempt.header.began < saved.header.began
        and not await is_running(records, attempt)
    ]
    for attempt in [*reversed(older), *abandoned]:
        await _delete(records, writer, attempt)
    return [attempt.name for attempt in reversed(older)]


async def _delete(records: Records, writer: Writer, attempt: Attempt) -> None:
    """The records go last and the header last of all, so that the next `--keep` can finish this."""
    stored = await records.blobs_in(attempt.header.folder)
    header = (await records.blobs_in(attempt.prefix.rstrip("/"))).get(HEADER)
    if header is None or header not in attempt.blobs:
        return  # another node has deleted it, and the folder may be a new save's by now
    try:
        pinned = {entry.path: entry.md5 for entry in await records.pinned(attempt)}
    except DamagedError as error:
        log.warning("Not deleting %s. %s", records.url_of(attempt), error)
        return
    claimed = await records.claimed(attempt)
    # Somebody may have added a blob to the folder, or replaced one, and that is theirs.
    files = [
        blob
        for name, blob in stored.items()
        if (name, blob.size) in claimed and pinned.get(name, blob.md5) == blob.md5
    ]
    for blobs in (files, set(attempt.blobs) - {header}, [header]):
        await together(writer.delete(blob.path, blob.etag) for blob in blobs)

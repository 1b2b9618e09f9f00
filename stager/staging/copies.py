"""A folder that was copied without its times, or touched, still holds stager's files."""

import contextlib
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import chain, islice

from stager.destination.folder import Folder
from stager.destination.journal import NO_CRC, FileRecord
from stager.destination.state import State
from stager.storage.checksums import matches

_THREADS = 4
_SAMPLE = 900


def has_new_times(folder: Folder, records: Iterable[FileRecord]) -> bool:
    """Whether most of the first files of the latest request have."""
    sample = islice((record for record in records if not record.leftover), _SAMPLE)
    statuses = ((record, folder.status(record.path)) for record in sample)
    are_new = [found.st_mtime_ns != record.mtime_ns for record, found in statuses if found]
    return 2 * sum(are_new) > len(are_new)


def recognise_copies(state: State) -> None:
    """If most files have new times, record those of the ones whose bytes are as they landed."""
    if not has_new_times(state.folder, chain.from_iterable(state.records())):
        return
    batches = state.records()
    first = next(batches)
    with ThreadPoolExecutor(_THREADS) as pool:
        for records in chain(batches, [first]):  # last, so that a run after a kill goes on
            times = pool.map(partial(_new_time, state.folder), records)
            state.set_times([(at, r.path) for at, r in zip(times, records, strict=True) if at])


def _new_time(folder: Folder, record: FileRecord) -> int | None:
    found = folder.status(record.path)
    if not found or found.st_size != record.size or found.st_mtime_ns == record.mtime_ns:
        return None
    md5, crc32 = (record.md5, None) if record.crc32 == NO_CRC else (None, record.crc32)
    with contextlib.suppress(OSError):
        if (md5 or crc32 is not None) and matches(folder.chunks(record.path), md5, crc32):
            return found.st_mtime_ns
    return None

"""The user's files that are in a blob's way. None is lost when the blob lands.

Before a name is fetched, the user's file gets a second name in a pending folder, and so does one
that has changed by the time the blob lands. Afterwards that name is dropped again, unless other
bytes have really taken the file's place.
"""

import contextlib
import os
import stat
from itertools import chain, count, zip_longest

from stager.destination.folder import JOURNAL, PENDING, Folder, Stamp
from stager.destination.journal import NO_CRC, UNTRUSTED, FileRecord, read_records
from stager.destination.state import State
from stager.progress import log
from stager.storage.checksums import matches
from stager.units import MIB, plural

KEPT = ".stager-kept-"
_LONGEST_TAIL = 220  # bytes of a path that fit in a file's name
_NAMED = 10
_LANDING_NS = 10_000_000  # between the write and the rename, which sets the ctime
_LARGEST_LINKED = 64 * MIB  # every --switch links files anew, and must not reread a whole model


def settle_pending(state: State) -> int:
    """Keep the pending files that were replaced, and count them. Nothing may be landing."""
    folder, kept, equal = state.folder, 0, []
    if not _has_pending(folder):
        return 0
    state.load(with_journal=False)  # the records from before the run that set these aside
    with folder.writing():
        found = chain.from_iterable(folder.walk(f"{PENDING}/"))
        paths = sorted(name.removeprefix(f"{PENDING}/") for name in found)
        own = _replaced_records(state, paths)
        for path in paths:
            aside, now = f"{PENDING}/{path}", folder.lstat(path)
            was = os.lstat(aside, dir_fd=folder.fd)
            if now is None:
                with contextlib.suppress(NotADirectoryError):  # a blob has its folder's name
                    folder.place(aside, path)
                    continue
            if now and os.path.samestat(was, now):
                continue
            record = own.get((path, was.st_size, was.st_mtime_ns))
            if record and not hides_an_edit(folder, record, aside):
                continue
            if _have_same_bytes(folder, aside, path):
                equal.append(path)
            else:
                folder.rename(aside, name := kept_name(folder, path))
                if (kept := kept + 1) <= _NAMED:
                    log.warning(
                        "The source's %r replaced your own, which is kept as %r.", path, name
                    )
        folder.remove_tree(PENDING)
    if kept > _NAMED:
        log.warning("In all, %s of yours are kept as %s*.", plural(kept, "file"), KEPT)
    if equal:  # these stand for the user's files, so pruning must spare them
        earlier = state.look_up(equal)
        state.load()
        state.disown(path for path in equal if not (path in earlier and earlier[path].written))
    return kept


def may_hide_an_edit(folder: Folder, record: FileRecord, name: str = "") -> bool:
    """A tool such as `exiftool -P` keeps a file's size and time, but cannot keep its ctime."""
    status = folder.status(name or record.path)
    if not status or record.crc32 == NO_CRC:
        return False
    if record.trust == UNTRUSTED:  # it is known to be damaged, by `verify` or a power cut
        return False
    if status.st_nlink > 1 and record.size > _LARGEST_LINKED:
        return False
    return abs(status.st_ctime_ns - status.st_mtime_ns) >= _LANDING_NS


def hides_an_edit(folder: Folder, record: FileRecord, name: str = "") -> bool:
    if not may_hide_an_edit(folder, record, name):
        return False
    try:
        return not matches(folder.chunks(name or record.path), crc32=record.crc32)
    except OSError:
        return True


def warn_of_pending(folder: Folder) -> None:
    if _has_pending(folder):
        log.warning(
            "Your own files that this run may have replaced are in %s/%s. The next run sorts "
            "them out.",
            *(folder.path, PENDING),
        )


def kept_name(folder: Folder, path: str, other: Folder | None = None) -> str:
    """It has no folder and ends in `~`, or loaders would take it for a class or a sample."""
    tail = path.replace("/", "%2F").encode()[-_LONGEST_TAIL:].decode(errors="ignore")
    names = (f"{KEPT}{number}-{tail}~" for number in count(1))
    return next(name for name in names if not (folder.lstat(name) or (other and other.lstat(name))))


def _has_pending(folder: Folder) -> bool:
    found = folder.lstat(PENDING)
    return found is not None and stat.S_ISDIR(found.st_mode)


def _replaced_records(state: State, paths: list[str]) -> dict[Stamp, FileRecord]:
    """Of the files that stager wrote at these paths before the present ones."""
    latest, replaced, wanted = state.look_up(paths), {}, set(paths)
    for record in read_records(state.folder) if state.folder.status(JOURNAL) else ():
        if record.path in wanted:
            if (earlier := latest.get(record.path)) and earlier.written:
                replaced[earlier[:3]] = earlier
            latest[record.path] = record
    return replaced


def _have_same_bytes(folder: Folder, one: str, other: str) -> bool:
    if not (folder.status(one) and folder.status(other)):
        return False
    try:
        return all(a == b for a, b in zip_longest(folder.chunks(one), folder.chunks(other)))
    except PermissionError:
        return False

"""The user's files that are in a blob's way. None is lost when the blob lands.

Before a name is fetched, the user's file gets a second name in a pending folder, and so does one
that has changed by the time the blob lands. Afterwards that name is dropped again, unless other
bytes have really taken the file's place.
"""

import os
import shutil
import stat
from collections.abc import Iterator
from itertools import count, zip_longest

from stager.destination.folder import JOURNAL, PENDING, Folder
from stager.destination.journal import read_records
from stager.destination.state import State, is_unchanged
from stager.progress import log
from stager.selection.entry import RESERVED_PREFIX
from stager.units import plural

KEPT = ".stager-kept-"
_LONGEST_TAIL = 220  # bytes of a path that fit in a file's name
_NAMED = 10


class Keeper:
    """For the holder of the folder's lock. Every method blocks."""

    def __init__(self, folder: Folder, state: State) -> None:
        self.kept = 0
        self._folder = folder
        self._state = state
        with folder.writing(), os.scandir(folder.fd) as found:
            has_files = any(not item.name.startswith(RESERVED_PREFIX) for item in found)
        self.is_needed = has_files or self._has_pending()

    def protect(self, paths: list[str]) -> None:
        """Call it before these are fetched."""
        folder, records = self._folder, self._state.look_up(paths)
        for path in paths:
            record = records.get(path)
            if not (record and record.written and is_unchanged(folder, record)):
                with folder.writing():
                    folder.set_aside(path)

    def settle(self) -> None:
        """Keep the pending files that were replaced, and name them. Nothing may be landing."""
        folder, equal = self._folder, []
        if not self._has_pending():
            return
        with folder.writing():
            paths = sorted(self._pending())
            own = self._replaced_stamps(paths)
            for path in paths:
                aside, now = f"{PENDING}/{path}", folder.lstat(path)
                was = os.lstat(aside, dir_fd=folder.fd)
                if now is None:
                    folder.place(aside, path)
                elif os.path.samestat(was, now) or (path, was.st_size, was.st_mtime_ns) in own:
                    continue
                elif self._is_same_content(aside, path):
                    equal.append(path)
                else:
                    self._keep(path)
            shutil.rmtree(PENDING, dir_fd=folder.fd)
        if self.kept > _NAMED:
            log.warning("In all, %s of yours are kept as %s*.", plural(self.kept, "file"), KEPT)
        if equal:  # the user's files in all but inode, so pruning must spare them
            earlier = self._state.look_up(equal)
            self._state.load()
            self._state.disown(p for p in equal if not (p in earlier and earlier[p].written))

    def _replaced_stamps(self, paths: list[str]) -> set[tuple[str, int, int]]:
        """Path, size and time of the files that stager wrote there before the present ones."""
        latest, replaced, wanted = self._state.look_up(paths), set(), set(paths)
        for record in read_records(self._folder) if self._folder.status(JOURNAL) else ():
            if record.path in wanted:
                if (earlier := latest.get(record.path)) and earlier.written:
                    replaced.add(earlier[:3])
                latest[record.path] = record
        return replaced

    def warn_of_pending(self) -> None:
        if self._has_pending():
            log.warning(
                "Your own files that this run may have replaced are in %s/%s. The next run sorts "
                "them out.",
                *(self._folder.path, PENDING),
            )

    def _has_pending(self) -> bool:
        found = self._folder.lstat(PENDING)
        return found is not None and stat.S_ISDIR(found.st_mode)

    def _pending(self, prefix: str = "") -> Iterator[str]:
        for item in list(os.scandir(f"{self._folder.path}/{PENDING}/{prefix}")):
            if item.is_dir(follow_symlinks=False):
                yield from self._pending(f"{prefix}{item.name}/")
            else:
                yield prefix + item.name

    def _is_same_content(self, one: str, other: str) -> bool:
        folder = self._folder
        if not (folder.status(one) and folder.status(other)):
            return False
        try:
            return all(a == b for a, b in zip_longest(folder.chunks(one), folder.chunks(other)))
        except PermissionError:
            return False

    def _keep(self, path: str) -> None:
        name = kept_name(self._folder, path)
        self._folder.rename(f"{PENDING}/{path}", name)
        self.kept += 1
        if self.kept <= _NAMED:
            log.warning("The source's %r replaced your own, which is kept as %r.", path, name)


def kept_name(folder: Folder, path: str) -> str:
    """In a folder, or with its usual ending, loaders would take it for a class or a sample."""
    tail = path.replace("/", "%2F").encode()[-_LONGEST_TAIL:].decode(errors="ignore")
    names = (f"{KEPT}{number}-{tail}~" for number in count(1))
    return next(name for name in names if folder.lstat(name) is None)

"""`--switch`: fill a copy of DEST, made of hard links, and then point DEST at it in one step.

A download replaces files and never writes into them, so the copy can change while DEST is read.
If `models` points to `.stager-switch-models/4`, then 3 is the content before it and 5 is the copy.
"""

import contextlib
import fcntl
import functools
import os
import shutil
import stat
import time
from collections.abc import Callable, Iterator

from stager.destination.folder import (
    JOURNAL,
    LOCK,
    PENDING,
    READY,
    TEMPORARY,
    Folder,
    home_of,
    link_of,
)
from stager.destination.journal import UNTRUSTED, FileRecord
from stager.destination.ready import is_of_labels, read_ready
from stager.destination.state import STATE, State, copy_of_state, is_unchanged, read_only_records
from stager.errors import UsageError
from stager.files import SWITCH_PREFIX, is_within, try_lock
from stager.linux import call_libc, mounts
from stager.progress import log
from stager.selection.entry import RESERVED_PREFIX, parents, path_problem
from stager.staging.copies import has_new_times, recognise_copies
from stager.staging.keeping import KEPT, hides_an_edit, kept_name, settle_pending
from stager.staging.markers import FAILURES, UNFINISHED
from stager.staging.pruning import names_within
from stager.staging.report import Report
from stager.units import plural

_RECORDS = (LOCK, JOURNAL, STATE, f"{STATE}-journal", READY, FAILURES, UNFINISHED)
_SCRATCH = "scratch"  # what is half made or half removed must not have a number
_RENAME_EXCHANGE = 2
_QUIET_SECONDS = 600
_HERE = "/proc/self/cwd"  # unlike ".", it resolves after the folder is deleted


class Switch(contextlib.ExitStack):
    """With the lock of `home`: `prepare`, stage, `commit`, and at last `tidy`. They all block."""

    folder: Folder  # the one to fill

    def __init__(self, dest: str) -> None:
        super().__init__()
        self.home = home_of(dest)
        self._link = link = link_of(dest)
        self.dest = link if SWITCH_PREFIX in os.path.abspath(dest) else os.path.abspath(dest)
        self.is_beside = False  # the run adds labels to data
        self.dataset: str | None = None  # the version that is being served
        self._old: Folder | None = None
        self._number = 0
        self.is_continued = False  # an earlier run has left the copy
        self._served: int | None = None  # once this run has succeeded
        inside = f"{os.path.realpath(link)}/"
        if mount := next((m.mountpoint for m in mounts() if m.mountpoint.startswith(inside)), None):
            raise UsageError(f"--switch cannot carry over the mount at {mount}. Unmount it.")
        if os.path.islink(link):
            return
        if os.path.lexists(link) and not os.path.isdir(link):
            raise UsageError(f"{link} is not a folder. Choose another place.")
        if os.path.ismount(link) or is_within(_HERE, link):
            raise UsageError(
                f"--switch makes DEST a symlink, but {link} is a mount point or holds the working "
                f"folder. Choose a name inside it, such as {os.path.join(link, 'current')}."
            )

    def prepare(self, home: Folder, *, labels: bool) -> None:
        """Make the copy, or continue the one that a failed run has left."""
        self.close()
        self._home = home
        with home.writing():
            self._number, served = self._next_number(), os.path.realpath(self._link)
            if not os.path.isdir(served) and os.path.exists(f"{self.copy}/{READY}"):
                # The link is gone. If it was renamed, this content is still being read.
                served = self.copy
                self._number += 1
            path = self.copy
            if os.path.isdir(served):
                self._old = old = self._open(served)
                _settle_interrupted_run(old)
                marker = read_ready(old)
                self.dataset = (marker or {}).get("dataset")
                self.is_beside = labels and not (marker and is_of_labels(marker))
                if self.is_beside and os.path.isdir(path):  # or half of other data would be served
                    self._remove(path)
            self.is_continued = os.path.exists(path)
            if self._old and not self.is_continued:
                self._copy(self._old, path)
            self.folder = self._open(path)
            if self.is_beside:
                self.folder.keep_ready()
            if self._old and self.is_continued:  # `verify` may have marked files since the copy
                damaged = (r.path for r in read_only_records(self._old) if r.trust == UNTRUSTED)
                with contextlib.closing(State(self.folder)) as state:
                    state.load()
                    state.distrust(damaged)

    @property
    def copy(self) -> str:
        return f"{self.home}/{self._number}"

    def in_copy(self, paths: tuple[str, ...]) -> tuple[str, ...]:
        """Adds the places in the copy of those that lie in DEST."""
        names = names_within(self._old, paths) if self._old else []
        return *paths, *(f"{self.folder.path}/{name}" for name in names)

    def _open(self, path: str) -> Folder:
        return self.enter_context(contextlib.closing(Folder(path)))

    def _next_number(self) -> int:
        link, home = self._link, self.home
        if os.path.islink(link) and (name := os.path.basename(os.readlink(link))).isdecimal():
            return int(name) + 1
        last = max((int(name) for name in os.listdir(home) if name.isdecimal()), default=1)
        # A plain folder at DEST will take the number before.
        return last + 2 if os.path.isdir(link) and os.path.isdir(f"{home}/{last - 1}") else last

    def _copy(self, old: Folder, path: str) -> None:
        scratch = f"{self.home}/{_SCRATCH}"
        shutil.rmtree(scratch, ignore_errors=True)
        with contextlib.closing(Folder(scratch)) as copy:
            for name in filter(old.status, _RECORDS):
                shutil.copy2(f"{old.path}/{name}", scratch)
            folders = {"."}
            for name, record in _files(old):
                if record:
                    copy.link(old, name, name)
                    folders.add(os.path.dirname(name) or ".")
            folders.update(*map(parents, list(folders)))
            _copy_rights(old, copy, folders, also=stat.S_IRWXU)  # until it is filled
        os.rename(scratch, path)

    def reset_unselected(self, state: State) -> None:
        """Undo what failed runs did in the copy to the names that this run does not select."""
        if not self.is_continued:
            return
        old, new = self._old, self.folder
        with new.writing():
            for records in state.records(unselected=True):
                for record in records:
                    if is_unchanged(new, record):
                        new.remove_with_empty_parents(record.path)
                state.forget(record.path for record in records)
            if old is None:
                return
            with copy_of_state(old) as served:
                served.load()
                for records in served.records():
                    state.add_unselected([r for r in records if is_unchanged(old, r)])
            for records in state.records(unselected=True):
                for record in records:
                    with contextlib.suppress(NotADirectoryError):  # a selected file has its place
                        new.link(old, record.path, record.path)

    def commit(self, report: Report, prunes: bool) -> None:
        """Call it after a run in which nothing failed. If nothing changed, DEST stays as it is."""
        old, new = self._old, self.folder
        changed = report.skipped - report.cached != report.files - report.missing or report.pruned
        changed = changed or not (os.path.islink(self._link) and os.path.isdir(self._link))
        changed = changed or (old is not None and has_new_times(old, read_only_records(old)))
        if old and not (self.is_continued or changed) and _say_the_same(old, new):
            self._served = self._number - 1
            return
        with new.writing():
            _set_missing_aside(new, old, {failure.path for failure in report.missing_names})
            if prunes:
                _remove_outdated_shards(new)
            if old and os.path.isdir(self._link):  # else the user has removed or renamed DEST
                _carry_users_files(old, new)
            new.flush()
            self._point_at(os.path.join(os.path.basename(self.home), str(self._number)))
        self._served, self.is_continued = self._number, False
        if old and is_within(_HERE, old.path):
            log.warning("The working folder has the old content. `cd %s` again.", self._link)

    def _point_at(self, target: str) -> None:
        """The link is relative, so that it also works where a container mounts the folder above."""
        link, home = self._link, self._home
        is_plain = os.path.isdir(link) and not os.path.islink(link)
        name = str(self._number - 1) if is_plain else "link"
        home.remove(name)
        os.symlink(target, made := f"{home.path}/{name}")
        if not is_plain:
            os.rename(made, link)
        else:
            try:  # the paths are absolute, so they need no folder
                call_libc("renameat2", 0, os.fsencode(made), 0, os.fsencode(link), _RENAME_EXCHANGE)
            except OSError:  # as on NFS, where DEST is then absent for a moment
                home.remove(name)
                os.rename(link, made)
                os.symlink(target, link)
        home.flush()  # before anything that the old link led to is removed

    def tidy(self) -> None:
        """Remove all but the content that is served and the one before it.

        Shards that share DEST each switch it once, so that one lies as many folders back.
        """
        if (served := self._served) is None:
            return
        oldest = served - len((read_ready(self.folder) or {}).get("shards") or [served])
        try:
            beside = list(os.scandir(os.path.dirname(self.home)))
            linked = {os.path.realpath(item) for item in beside if item.is_symlink()}  # as by `mv`
            for name in filter(str.isdecimal, os.listdir(self.home)):
                path = f"{self.home}/{name}"
                if not (oldest <= int(name) <= served or path in linked or is_within(_HERE, path)):
                    self._remove(path)
        except OSError as error:
            log.warning("Cannot remove old content from %s: %s.", self.home, error.strerror)

    def _remove(self, path: str) -> None:
        """A file of the user's that exists nowhere else stays, and so does the folder."""
        stays = None
        with (
            contextlib.closing(Folder(path, create=False)) as folder,
            contextlib.closing(Folder(os.path.realpath(self._link), create=False)) as served,
        ):
            staged = functools.cache(lambda: {r.path for r in read_only_records(served)})
            for name, record in _files(folder):
                if (record and record.written) or _is_dispensable(folder, name, served, staged):
                    folder.remove(name)
                else:
                    stays = name
        if stays:
            log.warning("%s stays, since it holds files of yours, such as %r.", path, stays)
            return
        shutil.rmtree(scratch := f"{self.home}/{_SCRATCH}", ignore_errors=True)
        os.rename(path, scratch)
        shutil.rmtree(scratch)


def _settle_interrupted_run(old: Folder) -> None:
    """A plain download may have left the only copy of a user's file pending."""
    if not (old.lstat(PENDING) and old.status(LOCK)):
        return
    with open(old.open(LOCK, os.O_RDONLY), "rb") as lock, contextlib.closing(State(old)) as state:
        if try_lock(lock.fileno(), fcntl.LOCK_SH):  # else that run goes on, and sees to it
            old.keep_ready()
            settle_pending(state)


def _is_dispensable(old: Folder, name: str, served: Folder, staged: Callable[[], set[str]]) -> bool:
    """Whether a user's file has another name, holds no data of its own, or was rewritten."""
    found = os.lstat(name, dir_fd=old.fd)
    if found.st_nlink > 1 or stat.S_ISLNK(found.st_mode) or "__pycache__/" in name:
        return True
    now = served.status(name)
    return now is not None and now.st_mtime_ns > found.st_mtime_ns and name not in staged()


def _files(folder: Folder) -> Iterator[tuple[str, FileRecord | None]]:
    """All but stager's records. A file that is as a download left it comes with its record."""
    with copy_of_state(folder) as state:
        state.load()
        recognise_copies(state)
        for found in folder.walk():
            names = [name for name in found if not _is_own(name)]
            records = state.look_up([name for name in names if not path_problem(name)])
            for name in names:
                record = records.get(name)
                yield name, record if record and is_unchanged(folder, record) else None


def _say_the_same(old: Folder, new: Folder) -> bool:
    """Their ready markers. Once all shards have finished, it is no matter which ran last."""
    before, now = read_ready(old) or {}, read_ready(new) or {}
    if (shards := now.get("shards")) and all(shards.values()):
        return all(before.get(key) == now[key] for key in ("shards", "source", "dataset"))
    return before == now


def _set_missing_aside(folder: Folder, old: Folder | None, names: set[str]) -> None:
    """An earlier copy of a name that the source lacks is of other content, but may be the last."""
    kept = []
    for record in read_only_records(folder) if names else ():
        if record.path not in names or not folder.status(record.path):
            continue
        if not is_unchanged(folder, record):
            folder.remove(record.path)  # an edit that shows is carried over afterwards
        elif not hides_an_edit(folder, record):
            folder.rename(record.path, kept_name(folder, record.path, old))
            kept.append(record.path)
    if kept:
        log.warning(
            "The earlier copy of %s, such as %r, stays as %s* until you delete it.",
            *(plural(len(kept), "missing name"), kept[0], KEPT),
        )


def _remove_outdated_shards(folder: Folder) -> None:
    """The files of shards that share DEST, and have yet to fetch the new content."""
    shards = (read_ready(folder) or {}).get("shards") or {}
    outdated = {shard for shard, is_finished in shards.items() if not is_finished}
    for record in read_only_records(folder) if outdated else ():
        is_theirs = record.leftover and record.share.partition(" ")[0] in outdated
        if is_theirs and is_unchanged(folder, record):
            folder.remove(record.path)


def _is_own(path: str) -> bool:
    parent, _, name = path.rpartition("/")
    return name.startswith(TEMPORARY if parent else ".stager-") and not name.startswith(KEPT)


def _carry_users_files(old: Folder, new: Folder) -> None:
    """Link the user's files into `new`. One whose name is taken there is kept, as in any run."""
    new.keep_ready()
    folders = {"."}
    for name, record in _files(old):
        folders.update(parents(name))
        if record is None and not name.startswith(PENDING):
            _refuse_copy_of_busy_file(old, name)
            new.link(old, name, pending := f"{PENDING}/{name}")
            if target := _moved_target(old, new, name):
                new.remove(pending)
                os.symlink(target, pending, dir_fd=new.fd)
    with contextlib.closing(State(new)) as state:
        settle_pending(state)
    for name in _empty_folders(old):
        with contextlib.suppress(NotADirectoryError):  # a selected file has its place
            new.make_folder(name)
            folders.update([name, *parents(name)])
    _copy_rights(old, new, folders)


def _may_change(status: os.stat_result) -> bool:
    return os.geteuid() in (0, status.st_uid)


def _refuse_copy_of_busy_file(old: Folder, name: str) -> None:
    """Another user's file cannot be linked, nor seen to be open. A copy would miss later writes."""
    status = old.status(name)
    if not status or _may_change(status) or old.may_write(name):
        return
    if abs(time.time() - status.st_mtime) < _QUIET_SECONDS:
        raise UsageError(
            f"DEST is unchanged, since another user may still be writing {name!r} in it. Have them "
            f"run the command, or run it {_QUIET_SECONDS // 60} minutes after their last write."
        )


def _copy_rights(old: Folder, new: Folder, folders: set[str], also: int = 0) -> None:
    """A private folder stays private, and whoever could read one still can."""
    for name in folders:
        # One that another user's unfinished run made has had them from that run.
        if os.path.isdir(copy := f"{new.path}/{name}") and _may_change(os.stat(copy)):
            status = os.stat(original := f"{old.path}/{name}")
            for user in (status.st_uid, -1):  # only root may give a folder away
                with contextlib.suppress(OSError):
                    os.chown(copy, user, status.st_gid)
            shutil.copystat(original, copy)  # with its ACL
            os.utime(copy)  # its files may have changed
            if also & ~status.st_mode:
                os.chmod(copy, status.st_mode | also)


def _moved_target(old: Folder, new: Folder, name: str) -> str | None:
    """For a relative link that leads out of `old`, since a plain DEST lies one folder higher."""
    if not os.path.islink(path := f"{old.path}/{name}") or os.path.isabs(text := os.readlink(path)):
        return None
    target = os.path.normpath(os.path.join(os.path.dirname(path), text))
    if f"{target}/".startswith(f"{old.path}/"):
        return None
    moved = os.path.relpath(target, os.path.dirname(f"{new.path}/{name}"))
    return None if moved == text else moved


def _empty_folders(folder: Folder) -> Iterator[str]:
    """They are the user's, since a download makes none."""
    for path, below, files in os.walk(folder.path):
        name = os.path.relpath(path, folder.path)
        if not (below or files or name.startswith(RESERVED_PREFIX)):
            yield name

"""Leftovers: files that stager put in a folder and that the latest request does not select."""

import functools
import os
from collections.abc import Iterable, Iterator
from urllib.parse import quote

from stager.destination.folder import Folder
from stager.destination.journal import FileRecord, are_siblings
from stager.destination.state import State, is_unchanged
from stager.launchers import JOB_VARIABLE
from stager.progress import log
from stager.selection.entry import parents, path_problem
from stager.sources.staged import has_records
from stager.staging.keeping import hides_an_edit
from stager.units import plural


class Leftovers:
    """Use it once `state.select` has had the whole selection. Every method blocks."""

    def __init__(
        self, state: State, inputs: Iterable[str], labels: bool, share: str, *, switches: bool
    ) -> None:
        """`inputs` are the files and folders that the run reads. They are never leftovers.

        A run for a version's `labels` sees only labels, and any other run only data. One that
        `switches` works on a copy, so it can leave out adopted files too and lose none.
        """
        self.removed = 0
        self._folder = folder = state.folder
        self._state = state
        self._labels = labels
        self._share = share
        self._switches = switches
        self._is_dest = functools.cache(lambda name: has_records(f"{folder.path}/{name}"))
        self._inputs = tuple(os.path.join(name, "") for name in names_within(folder, inputs))

    def count(self) -> int:
        records = (record for batch in self._batches() for record in batch)
        return sum(self._folder.status(record.path) is not None for record in records)

    def removable(self) -> list[str]:
        """Those that `prune` would remove."""
        return [r.path for records in self._batches() for r in records if self._is_removable(r)]

    def prune(self) -> None:
        others = 0
        for records in self._batches():
            self._remove(records)
            others += sum(are_siblings(record.share, self._share) for record in records)
        if others:
            log.warning(
                "--prune left %s of other shards, since other nodes may share %s. If none does, "
                "empty the folder when this node's shard changes.",
                *(plural(others, "file"), self._folder.path),
            )

    def make_way_for(self, paths: list[str]) -> None:
        """Remove only those that stand where one of `paths`, or one of its folders, belongs."""
        files = set(paths)
        folders = {parent for path in paths for parent in parents(path)}
        for records in self._batches():
            self._remove(
                [r for r in records if r.path in folders or not files.isdisjoint(parents(r.path))]
            )

    def _batches(self) -> Iterator[list[FileRecord]]:
        for records in self._state.records(unselected=True):
            yield [
                record
                for record in records
                if record.is_labels == self._labels
                and not f"{record.path}/".startswith(self._inputs)
            ]

    def _is_removable(self, record: FileRecord) -> bool:
        """A file that was adopted, or edited or replaced since, is somebody's work, and stays."""
        if not (record.written or self._switches) or are_siblings(record.share, self._share):
            return False
        if path_problem(record.path) or not is_unchanged(self._folder, record):
            return False
        if not self._switches and any(map(self._is_dest, parents(record.path))):
            return False  # another download has adopted it
        return not hides_an_edit(self._folder, record)

    def _remove(self, records: list[FileRecord]) -> None:
        with self._folder.writing():
            for record in records:
                if self._is_removable(record):
                    self._folder.remove_with_empty_parents(record.path)
                    self.removed += 1
        # Without its record, a leftover that stays would pass for a file that the user added.
        self._state.forget(r.path for r in records if not self._folder.status(r.path))


def share_of(shard: str | None, *, is_automatic: bool) -> str:
    """What a record says of the shard that selected its file: `K/N`, and perhaps the job.

    A launcher deals shards anew in each job, so those of an earlier job belong to no node.
    """
    launched = os.environ.get("SLURM_JOB_ID") or os.environ.get("AZUREML_RUN_ID")
    job = os.environ.get(JOB_VARIABLE) or (is_automatic and launched)
    return f"{shard} {quote(job, errors='replace')}" if shard and job else shard or ""


def count_outdated(folder: Folder, missing: list[str]) -> int:
    """Count the earlier copies of names that storage no longer has, and warn of them."""
    outdated = [path for path in missing if folder.status(path)]
    if outdated:
        log.warning(
            "%s still holds an earlier copy of %s, such as %r. --prune keeps those, since storage "
            "has none. Remove them if they are not to be used.",
            *(folder.path, plural(len(outdated), "missing name"), outdated[0]),
        )
    return len(outdated)


def names_within(folder: Folder, paths: Iterable[str]) -> list[str]:
    """The names in `folder` of those `paths` that lead into it, once links are followed.

    The folder itself has the name "".
    """
    top = os.path.join(os.path.realpath(folder.path), "")
    return [path[len(top) :] for path in map(os.path.realpath, paths) if f"{path}/".startswith(top)]

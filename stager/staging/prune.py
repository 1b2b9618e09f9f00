"""Removing the files that stager put in a folder and the selection no longer names."""

from stager.manifests.names import path_problem
from stager.staging.folder import Folder
from stager.staging.journal import Record
from stager.staging.state import State, is_unchanged
from stager.threads import in_thread, iterate_in_thread


async def prune(folder: Folder, state: State) -> int:
    """Call once `state.select` has had the whole selection. Returns how many files went."""

    def remove(records: list[Record]) -> int:
        # A file that was edited or replaced since is somebody's work, and stays.
        ours = [r.path for r in records if not path_problem(r.path) and is_unchanged(folder, r)]
        with folder.writing():
            for path in ours:
                folder.remove_with_empty_parents(path)
        state.forget(record.path for record in records)
        return len(ours)

    await in_thread(state.select, [])
    batches = iterate_in_thread(state.records(unselected=True))
    return sum([await in_thread(remove, records) async for records in batches])

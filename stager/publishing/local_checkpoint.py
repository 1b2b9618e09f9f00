"""The folder that `checkpoint save` is given, and whether its files are fit to be saved."""

import hashlib
import os
import re
from contextlib import suppress
from time import monotonic, time

from stager.errors import StagerError, UsageError
from stager.files import Place, local_path
from stager.launchers import asked_at, launch_of, own_shard
from stager.options import Options
from stager.publishing import attempts, restoring, runs
from stager.publishing.checkpoints import RECORDS, Claim
from stager.publishing.folder_links import find_links
from stager.publishing.known_hashes import Hashes
from stager.publishing.local_files import Finder, LocalFile, name_problem
from stager.publishing.torch_files import distcp_parts, distcp_size
from stager.publishing.truncation import ends_early, is_cut_short
from stager.selection.entry import Entry
from stager.selection.model_parts import has_whole_model, parts_of_incomplete_models
from stager.sources.request import request_hash
from stager.storage.base import RequestError
from stager.storage.open_files import FileState, opened

_CUT_SHORT = "It is cut short, as when its writer is killed. Write it again"
_OR_EXCLUDE = "or leave it out with --exclude."
# A rank that has nothing to write leaves an empty .distcp, and .bin need not be torch's.
_MAY_BE_EMPTY = re.compile(r"\.distcp$|(?<!model)\.bin$")


class LocalCheckpoint(Finder):
    """A folder's files as they are when this is made. Any later change ends the save. It blocks."""

    sends_leftovers = True  # a checkpoint replaces no blob

    def __init__(self, folder: Place, options: Options) -> None:
        self.asked = time() - (monotonic() - asked_at())
        self.path = os.path.abspath(local_path(folder, "FOLDER comes first, then the URL."))
        if os.path.isfile(self.path):
            folder, name = os.path.split(self.path)
            raise UsageError(
                f"{self.path} is a file, and a checkpoint is a folder. Save {folder}, "
                f"with --include {'/' + name!r} for that file alone."
            )
        if not os.path.isdir(self.path):
            raise UsageError(f"There is no folder {self.path}. FOLDER comes first, then the URL.")
        self.name = os.path.basename(self.path)
        is_reserved = f"{self.name}/" == RECORDS or re.search(r"~[0-9]+$", self.name)
        if why := "stager uses such names itself" if is_reserved else name_problem(self.name):
            raise UsageError(
                f"A checkpoint cannot be named {self.name!r}: {why}. Rename the folder."
            )
        super().__init__(self.path, None, options)
        self._left_out: set[str] = set()
        self.files, problems = super().find()
        for name, problem in problems.items():
            raise self.not_saved(name, problem.detail)
        for file in self.files:
            if why := _why_unfinished(file):
                raise self.not_saved(file.name, f"{why}, {_OR_EXCLUDE}")

    def find(self) -> tuple[list[LocalFile], dict[str, RequestError]]:
        files, problems = super().find()
        files = [file for file in files if file.name not in self._left_out]
        if changed := set(files) ^ set(self.files):
            raise self.not_saved(
                min(changed).name, "It changed during the save. Leave the folder alone until then."
            )
        return files, problems

    def require_whole(self) -> None:
        """It may unpack whole files, so a save in the background does it on its own thread."""
        for file in self.files:
            with suppress(RequestError), opened(file.path) as fd:
                if file.stamp.size and ends_early(file, fd, is_quick=True):
                    self.find()  # it may rather have changed
                    raise self.not_saved(file.name, f"{_CUT_SHORT}, {_OR_EXCLUDE}")

    def require_all_parts(self) -> None:
        """Of a model, for a node that saves alone."""
        names = {file.name for file in self.files}
        parts = set() if has_whole_model(names) else set(parts_of_incomplete_models(names))
        parts |= distcp_parts(self.path, names)
        needed = filter(self._selection.glob_filter(), parts - names)
        if lacking := min(needed, default=None):
            advice = "Write it, or save with --shard if another node has it."
            raise self.not_saved(lacking, f"Its model lacks that part. {advice}")

    def leave_out(self, names: set[str]) -> None:
        self._left_out = names
        self.files = [file for file in self.files if file.name not in names]

    def note_saved(self, entries: list[Entry]) -> None:
        with restoring.saved_from(self.path) as saved:
            for file, entry in zip(self.files, entries, strict=True):
                saved.remember(file.name, file.stamp, Hashes(entry.md5 or ""))

    def not_saved(self, name: str, why: str) -> StagerError:
        return StagerError(f"{self.path} is not saved, because of {name!r}. {why}")

    def written(self) -> float:
        """Not the time of modification, which a copy may keep."""
        return max((file.stamp.changed_ns / 1e9 for file in self.files), default=time())

    def claim(self, restarted: float) -> Claim:
        """The first half of its stamp lacks the times of change, which a `chmod` moves too."""
        halves = ([(file.name, file.stamp[:fields]) for file in self.files] for fields in (2, 3))
        stamp = " ".join(hashlib.sha256(ascii(half).encode()).hexdigest()[:32] for half in halves)
        sizes = {file.name: file.stamp.size for file in self.files}
        launch, rank = launch_of(os.environ)
        hashes = " ".join(request_hash(each)[:12] for each in (launch, rank) if launch)
        folder = request_hash(self.path)[:12]
        node = f"{request_hash(runs.job_of(os.environ))[:12]} {own}" if (own := own_shard()) else ""
        process, links = attempts.this_process(), find_links(self.path, sizes)
        return Claim(sizes, stamp, process, hashes, folder, restarted, node, links)


def _why_unfinished(file: LocalFile) -> str | None:
    with suppress(RequestError), opened(file.path) as fd:  # the upload says why it cannot read
        if FileState.of(fd).has_writer:
            return "It is open for writing. Close it"
        may_be_empty = _MAY_BE_EMPTY.search(file.name) and not distcp_size(file.path)
        size = file.stamp.size
        if (size or not may_be_empty) and is_cut_short(file, fd, size):
            return _CUT_SHORT
    return None

"""Names that could not be staged or pinned."""

import sys
from collections.abc import Iterable
from typing import NamedTuple

from stager.selection.entry import NO_MATCH, Entry
from stager.storage.base import Cause
from stager.units import Allowance

NOT_IN_MANIFEST = "the manifest has no such name"
LEFT_OVER = "it is left over, and is damaged or of another shard, source or version"
A_FOLDER = "this is a folder. Name its files, or use --include"
_CAUSES = {
    NOT_IN_MANIFEST: Cause.NOT_FOUND,
    LEFT_OVER: Cause.NOT_FOUND,
    NO_MATCH: Cause.NOT_FOUND,
    A_FOLDER: Cause.FOLDER,
}
# A new role reaches Azure's servers one by one, so some files may be refused while others pass.
TEMPORARY = (
    Cause.FORBIDDEN,
    Cause.CREDENTIALS,
    Cause.UNREACHABLE,
    Cause.NETWORK,
    Cause.STALLED,
    Cause.THROTTLED,
    Cause.SERVER_ERROR,
)


class Failure(NamedTuple):
    """A name that was asked for and not delivered."""

    path: str
    row: int | None  # of the list that named it
    cause: str
    detail: str

    @property
    def where(self) -> str:
        """What follows the name in a message. A row without a name is already called `(row 2)`."""
        return f" (row {self.row})" if self.row and not self.path.startswith("(row ") else ""


def unusable(entry: Entry) -> Failure:
    """The failure of an entry that has a `problem`."""
    problem = entry.problem or ""
    cause = _CAUSES.get(problem, Cause.BAD_NAME)
    sentence = f"{problem[:1].upper()}{problem[1:].rstrip('.')}."
    detail = sys.intern(sentence)  # a million rows may share it
    return Failure(entry.path, entry.row, cause.value, detail)


def are_allowed(failures: list[Failure], names: int, allowance: Allowance | None) -> bool:
    """Whether these, out of so many `names`, only do not exist, and are few enough."""
    within = (allowance or Allowance()).covers(len(failures), names)
    return within and all(failure.cause == Cause.NOT_FOUND for failure in failures)


def in_list_order(failures: Iterable[Failure]) -> list[Failure]:
    # Two sorts, since a key of both would take as much memory as the failures themselves.
    ordered = sorted(failures, key=lambda failure: failure.path)
    ordered.sort(key=lambda failure: failure.row or 0)
    return ordered

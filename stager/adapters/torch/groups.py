"""Which files make one sample, under `group_by_stem`."""

from collections.abc import Callable

from stager.errors import UsageError
from stager.manifests.shards import stem
from stager.read.index import Index

Group = dict[str, int]  # positions by extension


def group_files(index: Index) -> list[Group]:
    """A stem's files are one sample, in any folders, as images/1.jpg and masks/1.png are.

    If that gives a sample two files of one extension, each folder has samples of its own.
    """
    groups, clash = _grouped(index, stem)
    if clash:
        groups, in_folder = _grouped(index, lambda path: (path.rpartition("/")[0], stem(path)))
        if in_folder or len(groups) == len(index):
            one, other = in_folder or clash
            raise UsageError(
                f"{one!r} and {other!r} have the same stem and extension, so group_by_stem cannot "
                "tell which files make a sample. Make a Dataset of each folder, or select fewer."
            )
    return groups


def _grouped(index: Index, key: Callable[[str], object]) -> tuple[list[Group], list[str]]:
    """The groups, or else two names that would take the same place in one."""
    groups: dict[object, Group] = {}
    for position in range(len(index)):
        path = index.path(position)
        extension = path.rpartition("/")[2].removeprefix(stem(path)).removeprefix(".")
        first = groups.setdefault(key(path), {}).setdefault(extension, position)
        if first != position:
            return [], [index.path(first), path]
    return list(groups.values()), []

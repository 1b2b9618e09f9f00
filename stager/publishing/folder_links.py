"""Links such as `latest -> step-500` within a checkpoint's folder. Everything here blocks.

They are stored as copies. A restore makes them links again, or the trainer could not move them.
"""

import os
import stat
from collections import defaultdict
from collections.abc import Iterable, Mapping

from stager.destination.folder import Folder
from stager.files import is_within
from stager.selection.entry import Entry, parents, path_problem
from stager.staging.keeping import kept_name


def find_links(root: str, names: Iterable[str]) -> dict[str, str]:
    """The links above the files `names`, and the folders that they lead to, relative to `root`."""
    top = os.path.join(os.path.realpath(root), "")
    folders = {folder for name in names for folder in parents(name)}
    found = {name: os.path.realpath(top + name) for name in folders if os.path.islink(top + name)}
    return {
        name: target.removeprefix(top)
        for name, target in sorted(found.items())
        if target.startswith(top) and found.keys().isdisjoint(parents(name))
    }


def restorable(links: Mapping[str, str], files: list[Entry], folder: Folder) -> dict[str, str]:
    """Those whose target has the same files in the checkpoint, and whose name no folder has."""
    below: dict[str, set[tuple[str, str | None]]] = defaultdict(set)
    for entry in files if links else ():
        for name in parents(entry.path):
            below[name].add((entry.path[len(name) :], entry.md5))
    return {
        name: target
        for name, target in links.items()
        if not (path_problem(name) or path_problem(str(target)) or target in links)
        and not ((found := folder.lstat(name)) and stat.S_ISDIR(found.st_mode))
        and below[name] == below[target]
    }


def remove_links(names: Iterable[str], folder: Folder) -> None:
    """Those that an earlier restore made, unless they now lead out of the folder."""
    with folder.writing():
        for name in names:
            found = None if path_problem(name) else folder.lstat(name)
            is_link = found is not None and stat.S_ISLNK(found.st_mode)
            if is_link and is_within(f"{folder.path}/{name}", folder.path):
                folder.remove_with_empty_parents(name)


def make_links(links: Mapping[str, str], folder: Folder) -> list[str]:
    """Returns the new names of what was in their way."""
    kept = []
    with folder.writing():
        for name, target in links.items():
            parent = os.path.dirname(name)
            now, wanted = (os.path.realpath(f"{folder.path}/{each}") for each in (name, target))
            if now == wanted:
                continue
            if folder.lstat(name):
                kept.append(kept_name(folder, name))
                folder.rename(name, kept[-1])
            folder.make_folder(parent)
            os.symlink(os.path.relpath(f"/{target}", f"/{parent}"), name, dir_fd=folder.fd)
    return kept

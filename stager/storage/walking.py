"""Listing a local folder. Everything here blocks."""

import errno
import functools
import os
import stat
from collections.abc import Callable, Iterator

from stager.files import is_within
from stager.selection.entry import DANGLING, RESERVED_PREFIX, Entry, parents
from stager.storage.base import Cause, RequestError

LEADS_OUT = (
    "A link takes it out of the folder. Add --follow-links to send what such links lead "
    "to, as a Hugging Face snapshot needs, or leave it out with --exclude."
)

Walked = tuple[str, os.stat_result | RequestError]  # a folder's name ends with a slash


def walk(
    root: str, enters: Callable[[str], bool], *, follow_links: bool, folder: str = ""
) -> Iterator[Walked]:
    """The files and folders below `root` in the order of their names, or what is wrong with each.

    It starts at `folder`, and goes into the folders that `enters` allows. Links that stay inside
    `root` are always followed. Pipes, devices and stager's own files are left out.
    """

    def walk_from(folder: str, above: tuple[str, ...]) -> Iterator[Walked]:
        path = os.path.join(root, folder)
        try:
            children = {_name(folder, child): child for child in os.scandir(path)}
        except (FileNotFoundError, NotADirectoryError):
            if any(is_dangling(os.path.join(root, above)) for above in parents(folder)):
                yield folder, RequestError(Cause.NOT_FOUND, DANGLING)
            return
        except OSError as error:
            yield folder, unreadable(error)
            return
        for name in sorted(children):
            if name.startswith(f"{RESERVED_PREFIX}-"):
                continue
            child = children[name]
            try:
                status = child.stat()
            except OSError as error:
                if child.is_symlink() and error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
                    yield name, RequestError(Cause.NOT_FOUND, DANGLING)
                elif not isinstance(error, FileNotFoundError):
                    yield name, unreadable(error)
                continue
            if not (stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode)):
                continue
            if child.is_symlink() and not follow_links and not is_within(child.path, root):
                yield name, RequestError(Cause.REJECTED, LEADS_OUT)
            elif child.is_symlink() and any(is_within(each, child.path) for each in (*above, path)):
                yield name, RequestError(Cause.FOLDER, "It is a link to a folder that holds it.")
            else:
                yield name, status
                if name.endswith("/") and enters(name):
                    yield from walk_from(name, (*above, path))

    return walk_from(folder, (root,))


def is_dangling(path: str) -> bool:
    return os.path.islink(path) and not os.path.exists(path)


def _name(folder: str, child: os.DirEntry[str]) -> str:
    is_folder = os.path.isdir(child) if child.is_symlink() else child.is_dir()
    return folder + child.name + ("/" if is_folder else "")


def first_outside(root: str, entries: list[Entry]) -> str | None:
    """The path of an entry that a link takes out of `root`, which ends with a slash."""
    is_inside = functools.cache(lambda path: is_within(path, root))
    for path in (root + entry.blob_name for entry in entries):
        if not is_inside(path if os.path.islink(path) else os.path.dirname(path)):
            return path
    return None


def unreadable(error: OSError) -> RequestError:
    return RequestError(
        Cause.UNREADABLE, f"Cannot read it: {error.strerror}. Fix that, or use --exclude."
    )

"""Finding the files to send. Everything here blocks."""

import functools
import os
from collections.abc import Iterable
from typing import NamedTuple

from stager.files import is_within
from stager.options import Options
from stager.selection.entry import RESERVED_PREFIX, path_problem
from stager.selection.globs import literal_prefixes, matcher
from stager.sources.staged import is_staged, unfinished_files
from stager.storage.base import Cause, RequestError
from stager.storage.stamps import Stamp
from stager.storage.walking import Walked, unreadable, walk


class LocalFile(NamedTuple):
    name: str  # in storage, below the URL
    path: str
    stamp: Stamp


class Finder:
    def __init__(self, path: str, name: str | None, options: Options) -> None:
        """`name` is the blob's, if `path` is one file."""
        self._path = path
        self._name = name
        self._follow_links = options.follow_links
        include = options.include or ["*"]
        self._included = matcher(include)
        self._excluded = matcher(options.exclude or [])
        self._prefixes = [prefix for glob in include for prefix in literal_prefixes(glob)]

    def find(self) -> tuple[list[LocalFile], dict[str, RequestError]]:
        """The selected files, and the selected names that cannot be sent."""
        files, problems = [], {}
        for name, found in self._walk():
            path = self._path if self._name else os.path.join(self._path, name)
            if isinstance(found, RequestError):
                # The files behind a link back into the folder are found anyway.
                is_loop = found.cause is Cause.FOLDER and is_within(path, self._path)
                bare = name.removesuffix("/")
                if not is_loop and self._is_wanted(name) and not self._excluded(bare):
                    problems[bare or "./"] = found
            elif not name.endswith("/") and self._is_wanted(name):
                if problem := name_problem(name):
                    detail = f"{problem[0].upper()}{problem[1:]}. Rename it."
                    problems[name] = RequestError(Cause.BAD_NAME, detail)
                else:
                    files.append(LocalFile(name, path, Stamp.of(found)))
        return (files if self._name else self._beside_downloads(files, problems)), problems

    def _beside_downloads(
        self, files: list[LocalFile], problems: dict[str, RequestError]
    ) -> list[LocalFile]:
        """Leave out downloads' state files, and report each download that is sent only in part.

        Its files are whole, so they go all the same, as do the results that lie among them.
        """

        @functools.cache
        def staged_around(folder: str) -> str | None:
            if is_staged(folder):
                return folder
            return staged_around(folder.rpartition("/")[0]) if folder else None

        root, kept = os.path.realpath(self._path).rstrip("/"), []
        unfinished = functools.cache(unfinished_files)
        for file in files:
            path = f"{root}/{file.name}"
            if (top := staged_around(path.rpartition("/")[0])) is not None:
                name = path[len(top) + 1 :]
                if name.startswith(RESERVED_PREFIX):
                    continue
                if name in unfinished(top):
                    problems[top[len(root) + 1 :] or "./"] = _not_ready(top)
            kept.append(file)
        return kept

    def _walk(self) -> Iterable[Walked]:
        if self._name is None:
            return walk(self._path, self._is_wanted, follow_links=self._follow_links)
        try:
            return [(self._name, os.stat(self._path))]
        except OSError as error:
            return [(self._name, unreadable(error))]

    def _is_wanted(self, name: str) -> bool:
        """A folder's name ends with a slash. It is wanted if it may hold included files."""
        if self._excluded(name):
            return False
        if name[-1:] in ("", "/"):
            return any(name.startswith(each) or each.startswith(name) for each in self._prefixes)
        return bool(self._included(name))


def _not_ready(top: str) -> RequestError:
    return RequestError(
        Cause.REJECTED,
        f"{top} is not ready: its last download has not finished, so files may be lacking. Run the "
        "download again, or leave its files out with --exclude.",
    )


def name_problem(name: str) -> str | None:
    if "\\" in name or "./" in f"{name}/":
        return "storage would change a name with a backslash, or with a part that ends in a dot"
    if not name.isprintable() and any(c < " " or "\x7f" <= c <= "\x9f" for c in name):
        return "the name holds a control character"
    return None if name.isascii() and len(name) < 256 else path_problem(name)

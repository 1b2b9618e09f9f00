"""The local files that an upload sends, and their order. Everything here blocks.

A small file waits for the larger ones that were written before it. A trainer writes its shards and
then a pointer to them, such as `latest`, and whoever finds the pointer must find the shards too.
"""

import contextlib
import heapq
import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from stager.files import is_within
from stager.options import Options
from stager.progress import log
from stager.publishing.fetched import FetchedFiles, Origin
from stager.selection.entry import DANGLING, RESERVED_PREFIX, path_problem
from stager.selection.globs import matcher
from stager.selection.selection import Selection
from stager.storage.access import Access
from stager.storage.base import Cause, RequestError
from stager.storage.content import BLOCK_SIZE
from stager.storage.open_files import Stamp, is_log
from stager.storage.walking import Walked, unreadable, walk
from stager.units import MIB, plural

_NEVER_WAITS = 256 * MIB
_MUCH_LARGER = 16  # times
_COMPARED = 100  # unsent files with each small one, which keeps a pass with many failures quick
_LONGEST_NAME = 255
_LONGEST_SAS = 4096
_POINTER = re.compile(r"latest|latest.*\.(txt|json)|\.metadata")


class LocalFile(NamedTuple):
    name: str  # in storage, below the URL
    path: str
    stamp: Stamp


class SasFile:
    """The run's own, which must not be stored with its folder, by whichever link it is reached."""

    def __init__(self, options: Options) -> None:
        settings = Access(options.storage_options, options.sas_file, "").settings
        self._path = os.path.expanduser(settings.sas_file)
        self._is_told = False

    def is_at(self, path: str, size: int | None) -> bool:
        if not self._path or (size or 0) > _LONGEST_SAS:
            return False
        with contextlib.suppress(OSError):  # it is looked at anew, since a SAS is renewed by rename
            if os.path.samefile(path, self._path):
                if not self._is_told:
                    self._is_told = True
                    log.warning("Leaving out %s, which holds the SAS.", path)
                return True
        return False


class Finder:
    sends_leftovers = False

    def __init__(self, path: str, name: str | None, options: Options) -> None:
        """`name` is the blob's, if `path` is one file."""
        self.path = path
        self.copies_of: dict[str, Origin] = {}
        self._name = name
        self._left_out_count = 0  # that the user has been told of
        self._follow_links = options.follow_links
        include = options.include or ["*"]
        self._selection = Selection(tuple(include), tuple(options.exclude or ()))
        self._included = matcher(include)
        self._excluded = matcher(options.exclude or [])
        self._sas_file = SasFile(options)
        self._prefixes = self._selection.prefixes()

    def find(self) -> tuple[list[LocalFile], dict[str, RequestError]]:
        """The selected files, and the selected names that cannot be sent."""
        files, problems, root = [], {}, os.path.join(self.path, "")
        for name, found in self._walk():
            path = self.path if self._name else root + name
            if isinstance(found, RequestError):
                # The files behind a link back into the folder are found anyway.
                is_loop = found.cause is Cause.FOLDER and is_within(path, root)
                if not is_loop and not self._leaves_out(name, found):
                    problems[name.removesuffix("/") or "./"] = found
            elif not name.endswith("/") and self._is_wanted(name):
                if problem := name_problem(name):
                    detail = f"{problem[0].upper()}{problem[1:]}. Rename it."
                    problems[name] = RequestError(Cause.BAD_NAME, detail)
                elif self._name or not self._sas_file.is_at(path, found.st_size):
                    files.append(LocalFile(name, path, Stamp.of(found)))
        return self._without_outdated(files, problems), problems

    def _without_outdated(
        self, files: list[LocalFile], problems: dict[str, RequestError]
    ) -> list[LocalFile]:
        root = os.path.realpath(self.path).rstrip("/")
        fetched = FetchedFiles(root, sends_leftovers=self.sends_leftovers)
        kept = []
        for file in files:
            path = root if self._name else f"{root}/{file.name}"
            if fetched.is_to_send(file.name, path, file.stamp):
                kept.append(file)
        self.copies_of = fetched.copies_of
        if self._name:  # a file that is asked for by name goes, whatever its download's state
            return files
        problems |= fetched.problems
        if fetched.leftovers > self._left_out_count:
            self._left_out_count = fetched.leftovers
            log.warning(
                "Leaving out %s that the last download did not select. To send them, download "
                "all that you want in one request.",
                plural(fetched.leftovers, "file"),
            )
        return kept

    def _walk(self) -> Iterable[Walked]:
        if self._name is None:
            return walk(self.path, self._is_wanted, follow_links=self._follow_links)
        try:
            return [(self._name, os.stat(self.path))]
        except OSError as error:
            return [(self._name, unreadable(error))]

    def _leaves_out(self, name: str, error: RequestError) -> bool:
        if error.detail == DANGLING:
            return self._selection.leaves_out(name)
        return not self._is_wanted(name) or bool(self._excluded(name.removesuffix("/")))

    def _is_wanted(self, name: str) -> bool:
        """A folder's name ends with a slash. It is wanted if it may hold included files."""
        if self._excluded(name):
            return False
        if name[-1:] in ("", "/"):
            return any(name.startswith(each) or each.startswith(name) for each in self._prefixes)
        return bool(self._included(name))


def name_problem(name: str) -> str | None:
    if "\\" in name or "./" in f"{name}/":
        return "storage would change a name with a backslash, or with a part that ends in a dot"
    if not name.isprintable() and any(c < " " or "\x7f" <= c <= "\x9f" for c in name):
        return "the name holds a control character"
    is_plain = name.isascii() and len(name) < 256 and not name.startswith(RESERVED_PREFIX)
    return None if is_plain else path_problem(name)


def in_waves(files: list[LocalFile]) -> list[list[LocalFile]]:
    """Each wave is sent at once, when the one before it has ended.

    Sizes count only by their power of two, so that a million files make a few waves.
    """
    waves: defaultdict[int, list[LocalFile]] = defaultdict(list)
    first_free = [0] * (_NEVER_WAITS.bit_length() + 1)  # the wave, for each power of two
    for file in sorted(files, key=lambda file: (file.stamp.modified_ns, -file.stamp.size)):
        power = min(file.stamp.size, _NEVER_WAITS).bit_length()
        wave = first_free[power]
        waves[wave].append(file)
        for smaller in reversed(range(power)):
            if first_free[smaller] > wave:
                break
            first_free[smaller] = wave + 1
    # Within a wave small files go first, so that they do not queue behind a checkpoint.
    return [
        sorted(waves[wave], key=lambda file: (file.stamp.size > BLOCK_SIZE, file.name))
        for wave in sorted(waves)
    ]


class Unsent:
    """Files that storage lacks, in whole or in part. Pointers to them stay behind.

    Any small file above one that has failed may be its pointer. Elsewhere, and for a file that is
    open, as some are for a whole run, only one that looks like a pointer waits. For one that its
    writer abandoned, which may stay for good, only a file that names it waits.
    """

    def __init__(
        self, failed: list[LocalFile], still_open: list[LocalFile], abandoned: list[LocalFile]
    ) -> None:
        self._abandoned = abandoned[:_COMPARED]
        shards = (file for file in failed + still_open if not is_log(file.name))
        self._largest = heapq.nlargest(_COMPARED, shards, lambda file: file.stamp.size)
        self._below: defaultdict[str, list[LocalFile]] = defaultdict(list)  # by folder
        for file in failed:
            folder = file.name
            while folder:
                folder = posixpath.dirname(folder)
                self._below[folder].append(file)

    def holding_back(self, file: LocalFile, data: bytes | None) -> LocalFile | None:
        """A larger one that was written before `file`. Only a small file has `data`."""
        if data is None:
            return None
        size, modified_ns = file.stamp[:2]
        least = _MUCH_LARGER * max(size, _MUCH_LARGER)
        for other in self._below.get(posixpath.dirname(file.name), ()):
            if other.stamp.size > least and other.stamp.modified_ns <= modified_ns:
                return other
        for other in self._largest:
            is_earlier = other.stamp.size > size and other.stamp.modified_ns <= modified_ns
            if is_earlier and _points_to(file.name, data, other.name):
                return other
        earlier = (other for other in self._abandoned if other.stamp.modified_ns <= modified_ns)
        return next((other for other in earlier if _names(data, other.name)), None)


def _points_to(name: str, data: bytes, other: str) -> bool:
    """By its name, as an empty marker above `other`, or by naming `other` or one of its folders."""
    if _POINTER.fullmatch(posixpath.basename(name)):
        return True
    if not data:
        return other.startswith(name[: name.rfind("/") + 1])
    return _names(data, other)


def _names(data: bytes, other: str) -> bool:
    *folders, last = os.fsencode(other).split(b"/")
    named = data[-_LONGEST_NAME:].rstrip(b"/\r\n ").rpartition(b"/")[2]
    return named in (*folders, last) or (b"." in last and last in data[:MIB])

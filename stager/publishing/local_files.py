"""The local files that an upload sends, and their order. Everything here blocks.

A small file waits for the larger ones that were written before it. A trainer writes its shards and
then a pointer to them, such as `latest`, and whoever finds the pointer must find the shards too.
"""

import functools
import heapq
import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable
from contextlib import closing
from typing import NamedTuple

from stager.destination.folder import JOURNAL, Folder
from stager.destination.journal import UNTRUSTED, FileRecord
from stager.destination.ready import needed_shards, read_ready
from stager.destination.state import STATE, read_only_records
from stager.files import is_within
from stager.options import Options
from stager.progress import log
from stager.selection.entry import RESERVED_PREFIX, path_problem
from stager.selection.globs import literal_prefixes, matcher
from stager.sources.staged import staged_top
from stager.storage.base import Cause, RequestError
from stager.storage.content import BLOCK_SIZE
from stager.storage.open_files import Stamp, is_log
from stager.storage.walking import Walked, unreadable, walk
from stager.units import MIB, plural

_NEVER_WAITS = 256 * MIB
_MUCH_LARGER = 16  # times
_COMPARED = 100  # unsent files with each small one, which keeps a pass with many failures quick
_LONGEST_NAME = 255
_POINTER = re.compile(r"latest|latest.*\.(txt|json)|\.metadata")


class LocalFile(NamedTuple):
    name: str  # in storage, below the URL
    path: str
    stamp: Stamp


class _Download(NamedTuple):
    source: str | None  # None unless it is ready
    records: dict[str, FileRecord]  # by name in the download


def _download_in(top: str, prefix: str) -> _Download:
    """With the records under `prefix`. Later passes read them again only after another run."""
    with closing(Folder(top or "/", create=False)) as folder:
        marker = read_ready(folder)
        is_ready = marker is not None and all(needed_shards(marker).values())
        written = (folder.status(name) for name in (JOURNAL, STATE))
        records = _records(top, prefix, *(status and Stamp.of(status) for status in written))
    return _Download(str(marker.get("source")) if marker and is_ready else None, records)


@functools.lru_cache(maxsize=4)
def _records(top: str, prefix: str, *_stamps: Stamp | None) -> dict[str, FileRecord]:
    with closing(Folder(top or "/", create=False)) as folder:
        return {r.path: r for r in read_only_records(folder) if r.path.startswith(prefix)}


class Finder:
    sends_leftovers = False

    def __init__(self, path: str, name: str | None, options: Options) -> None:
        """`name` is the blob's, if `path` is one file."""
        self.path = path
        self.copies_of: dict[str, tuple[str, str]] = {}  # each untouched download's URL and ETag
        self._name = name
        self._left_out_count = 0  # that the user has been told of
        self._follow_links = options.follow_links
        include = options.include or ["*"]
        self._included = matcher(include)
        self._excluded = matcher(options.exclude or [])
        self._prefixes = [prefix for glob in include for prefix in literal_prefixes(glob)]

    def find(self) -> tuple[list[LocalFile], dict[str, RequestError]]:
        """The selected files, and the selected names that cannot be sent."""
        files, problems, root = [], {}, os.path.join(self.path, "")
        for name, found in self._walk():
            path = self.path if self._name else root + name
            if isinstance(found, RequestError):
                # The files behind a link back into the folder are found anyway.
                is_loop = found.cause is Cause.FOLDER and is_within(path, root)
                bare = name.removesuffix("/")
                if not is_loop and self._is_wanted(name) and not self._excluded(bare):
                    problems[bare or "./"] = found
            elif not name.endswith("/") and self._is_wanted(name):
                if problem := name_problem(name):
                    detail = f"{problem[0].upper()}{problem[1:]}. Rename it."
                    problems[name] = RequestError(Cause.BAD_NAME, detail)
                else:
                    files.append(LocalFile(name, path, Stamp.of(found)))
        if self._name:  # a file that is asked for by name goes, whatever its download's state
            self._check_downloads(files, {})
            return files, problems
        return self._check_downloads(files, problems), problems

    def _walk(self) -> Iterable[Walked]:
        if self._name is None:
            return walk(self.path, self._is_wanted, follow_links=self._follow_links)
        try:
            return [(self._name, os.stat(self.path))]
        except OSError as error:
            return [(self._name, unreadable(error))]

    def _is_wanted(self, name: str) -> bool:
        """A folder's name ends with a slash. It is wanted if it may hold included files."""
        if self._excluded(name):
            return False
        if name[-1:] in ("", "/"):
            return any(name.startswith(each) or each.startswith(name) for each in self._prefixes)
        return bool(self._included(name))

    def _is_left_out(self, record: FileRecord) -> bool:
        return bool(record.written) and record.leftover == 1 and not self.sends_leftovers

    def _check_downloads(
        self, files: list[LocalFile], problems: dict[str, RequestError]
    ) -> list[LocalFile]:
        """Leave out the state files and leftovers of downloads, and report any that is not ready.

        Its files are whole, so they go all the same, as do the results that lie among them.
        """
        root, kept, left_out = os.path.realpath(self.path).rstrip("/"), [], 0
        top_of, download_in = functools.cache(staged_top), functools.cache(_download_in)
        self.copies_of = {}
        for file in files:
            path = root if self._name else f"{root}/{file.name}"
            if (top := top_of(path.rpartition("/")[0])) is None:
                kept.append(file)
                continue
            if (name := path[len(top) + 1 :]).startswith(RESERVED_PREFIX):
                continue
            source, records = download_in(top, root[len(top) + 1 :])
            record = records.get(name)
            is_as_staged = record is not None and record[1:3] == file.stamp[:2]
            if record and is_as_staged and record.trust == UNTRUSTED:
                detail = "It has failed a check. Run its download again, or `touch` it to send it."
                problems[file.name] = RequestError(Cause.CHECKSUM, detail)
            elif record and is_as_staged and self._is_left_out(record):
                left_out += 1  # it could replace a newer blob
            else:
                kept.append(file)
                if record and is_as_staged and source:
                    self.copies_of[file.name] = source + name, record.etag
            if record and source is None:
                problems[top[len(root) + 1 :] or "./"] = RequestError(
                    Cause.REJECTED,
                    f"{top} is not ready: its last download has not finished, so files may be "
                    "lacking. Run the download again, or leave its files out with --exclude.",
                )
        if left_out > self._left_out_count and not self._name:
            self._left_out_count = left_out
            log.warning(
                "Leaving out %s that the last download did not select. To send them, download "
                "all that you want in one request.",
                plural(left_out, "file"),
            )
        return kept


def name_problem(name: str) -> str | None:
    if "\\" in name or "./" in f"{name}/":
        return "storage would change a name with a backslash, or with a part that ends in a dot"
    if not name.isprintable() and any(c < " " or "\x7f" <= c <= "\x9f" for c in name):
        return "the name holds a control character"
    return None if name.isascii() and len(name) < 256 else path_problem(name)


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
    open, as some are for a whole run, only one that looks like a pointer waits.
    """

    def __init__(self, failed: list[LocalFile], still_open: list[LocalFile]) -> None:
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
        return None


def _points_to(name: str, data: bytes, other: str) -> bool:
    """By its name, as an empty marker above `other`, or by naming `other` or one of its folders."""
    if _POINTER.fullmatch(posixpath.basename(name)):
        return True
    if not data:
        return other.startswith(name[: name.rfind("/") + 1])
    *folders, last = os.fsencode(other).split(b"/")
    named = data[-_LONGEST_NAME:].rstrip(b"/\r\n ").rpartition(b"/")[2]
    return named in (*folders, last) or (b"." in last and last in data[:MIB])

"""The order of an upload: a small file waits for the larger ones that were written before it.

A trainer writes its shards and then a pointer to them, such as `latest` or `.metadata`. Whoever
finds the pointer in storage must find the shards too.
"""

import heapq
import os
import posixpath
import re
from collections import defaultdict

from stager.publishing.local_files import LocalFile
from stager.storage.content import BLOCK_SIZE
from stager.storage.open_files import is_log
from stager.units import MIB

_NEVER_WAITS = 256 * MIB
_MUCH_LARGER = 16  # times
_COMPARED = 100  # with each small file, which keeps a pass with many failures quick
_LONGEST_NAME = 255
_POINTER = re.compile(r"latest|latest.*\.(txt|json)|\.metadata")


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

"""The order of an upload: a small file waits for the larger ones that were written before it.

A trainer writes its shards and then a pointer to them, such as `latest` or `.metadata`. Whoever
finds the pointer in storage must find the shards too.
"""

import posixpath
from collections import defaultdict
from collections.abc import Iterable

from stager.store.content import BLOCK_SIZE
from stager.units import MIB
from stager.uploading.finding import LocalFile

_NEVER_WAITS = 256 * MIB
_MUCH_LARGER = 16  # times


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
    """Files that have failed. What may be a pointer to one of them stays behind with it."""

    def __init__(self, files: Iterable[LocalFile]) -> None:
        self._below: defaultdict[str, list[LocalFile]] = defaultdict(list)  # by folder
        for file in files:
            folder = file.name
            while folder:
                folder = posixpath.dirname(folder)
                self._below[folder].append(file)

    def holding_back(self, file: LocalFile) -> LocalFile | None:
        """A much larger one that was written before `file`, in or below its folder."""
        size, modified_ns = file.stamp[:2]
        if size <= BLOCK_SIZE:
            least = _MUCH_LARGER * max(size, _MUCH_LARGER)
            for other in self._below.get(posixpath.dirname(file.name), ()):
                if other.stamp.size > least and other.stamp.modified_ns <= modified_ns:
                    return other
        return None

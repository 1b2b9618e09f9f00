"""Dealing whole groups of files that share a stem, such as an image and its mask."""

import zlib
from collections.abc import Iterator

from stager.manifests.entry import Entry
from stager.manifests.names import name_bytes
from stager.manifests.shards import Shard, deal_all
from stager.manifests.spool import Spool

# Later stems join one of these groups by hash, which bounds memory.
MAX_GROUPS = 1 << 17

_COMPRESSED = (".gz", ".bz2", ".xz", ".zst")


def stem(path: str) -> str:
    """The name without its folders and its extension, where `.nii.gz` is one extension."""
    name = path.rpartition("/")[2]
    if name.endswith(_COMPRESSED):
        name = name.rpartition(".")[0] or name
    return name.rpartition(".")[0] or name


class StemDealer:
    """Holds everything back, because a group's last file may be the last of the input."""

    def __init__(self, shard: Shard, spool: Spool, *, sized: bool) -> None:
        self._shard = shard
        self._spool = spool
        self._sized = sized
        self._groups: dict[str, int] = {}
        self._files = [0] * MAX_GROUPS
        self._bytes = [0] * MAX_GROUPS

    def feed(self, batch: list[Entry]) -> list[Entry]:
        for entry in batch:
            group = self._group(stem(entry.path))
            self._files[group] += 1
            self._bytes[group] += entry.size or 0
            self._spool.add(group, entry)
        return []

    def finish(self) -> Iterator[list[Entry]]:
        # Groups in one round then have about as many files, whichever node gets which.
        order = sorted(self._groups.values(), key=self._files.__getitem__, reverse=True)
        weights = self._bytes if self._sized else self._files
        hand = deal_all([weights[group] for group in order], self._shard.count)[self._shard.index]
        mine = {order[position] for position in hand}
        for block in self._spool.replay():
            yield [entry for group, entry in block if group in mine]

    def _group(self, name: str) -> int:
        if len(self._groups) < MAX_GROUPS:
            return self._groups.setdefault(name, len(self._groups))
        group = self._groups.get(name)
        return zlib.crc32(name_bytes(name)) % MAX_GROUPS if group is None else group

"""A container: stored blobs laid over generated ones, with their old versions."""

import heapq
import sys
import threading
from bisect import bisect_left, insort
from collections.abc import Iterator
from itertools import groupby

from stager.simulator.blobs import Blob, GeneratedBlob, StoredBlob
from stager.simulator.generated import GeneratedBlobs


class Container:
    def __init__(self) -> None:
        self.generated: list[GeneratedBlobs] = []
        self.uncommitted: dict[str, dict[str, bytes]] = {}
        # None marks a deleted blob, and so hides a generated one of that name.
        self._stored: dict[str, StoredBlob | None] = {}
        self._stored_names: list[str] = []
        self._old_versions: dict[tuple[str, str], Blob] = {}
        # The simulator's owner writes from its own thread while the service lists.
        self._lock = threading.Lock()

    def find(self, name: str) -> Blob | None:
        if name in self._stored:
            return self._stored[name]
        for blobs in self.generated:
            if (index := blobs.index(name)) is not None:
                return GeneratedBlob(blobs, index)
        return None

    def find_version(self, name: str, version_id: str) -> Blob | None:
        current = self.find(name)
        if current and current.version_id == version_id:
            return current
        return self._old_versions.get((name, version_id))

    def replace(self, name: str, blob: StoredBlob | None, *, keep_version: bool) -> None:
        """Store a blob, or with None delete it."""
        with self._lock:
            if keep_version and (old := self.find(name)):
                self._old_versions[name, old.version_id] = old
            if name not in self._stored:
                insort(self._stored_names, name)
            self._stored[name] = blob
            self.uncommitted.pop(name, None)

    def page(
        self, prefix: str, delimiter: str, start: str, limit: int | None
    ) -> tuple[list[tuple[str, Blob | None]], str | None]:
        """Up to `limit` blobs and folders (None), and the name at which the next page starts."""
        entries: list[tuple[str, Blob | None]] = []
        with self._lock:
            names = self._names(max(prefix, start))
            while (name := next(names, None)) is not None and name.startswith(prefix):
                if (blob := self.find(name)) is None:
                    continue
                if len(entries) == limit:
                    return entries, name
                end = name.find(delimiter, len(prefix)) if delimiter else -1
                if end < 0:
                    entries.append((name, blob))
                else:
                    folder = name[: end + len(delimiter)]
                    entries.append((folder, None))
                    names = self._names(folder + chr(sys.maxunicode))
        return entries, None

    def _names(self, start: str) -> Iterator[str]:
        names = self._stored_names
        stored = (names[i] for i in range(bisect_left(names, start), len(names)))
        merged = heapq.merge(stored, *(blobs.names(start) for blobs in self.generated))
        return (name for name, _ in groupby(merged))

"""Which files lie behind each index of a Dataset, or of a Subset or a ConcatDataset of them.

An *index* is what the loader asks for. It leads to an *item* of one Dataset, whose files are known
by their *positions* in that Dataset's selection.
"""

import contextlib
import errno
import operator
import os
from array import array
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from io import FileIO
from itertools import accumulate
from pathlib import Path
from time import monotonic, time
from typing import Any, NamedTuple, SupportsIndex
from zlib import crc32

from torch.utils.data import ConcatDataset, Subset

from stager.adapters.files import Files, Outcome, SharedList, or_raise
from stager.destination.folder import Folder
from stager.destination.mount_status import MountStatus, read_label
from stager.destination.ready import read_ready
from stager.progress import log
from stager.reading.fuse import orders
from stager.reading.fuse.status import read_status
from stager.sources.staged import staged_top
from stager.storage.filesystem import has_weak_etag
from stager.storage.open_files import is_being_written, is_log
from stager.units import KIB, MIB

RUN_BYTES = 4 * MIB  # of neighbours in the packs, which a worker fetches whole
_MOUNT_THREADS = 16
_FILES_SAMPLED = 32
_GLIMPSE_BYTES = 4096
_CLOCK_SLACK_SECONDS = 60
_MOUNT_TRUSTED_SECONDS = 0.05

Positions = dict["Items", list[int]]


class Origin(NamedTuple):
    """Where a dataset's files were mounted, downloaded or read from."""

    source: str  # NAME:3, or a URL
    shard_of: str | None = None  # as in the ready marker


class LocalFolder:
    """`path` may lie below the top of the mount or the staged folder."""

    def __init__(self, path: str, files: Files) -> None:
        self.path = Path(path).resolve()
        mounts = map(read_status, (self.path, *self.path.parents))
        self.mount = next(filter(None, mounts), None)
        self._files = files
        self._is_staged: dict[str, bool] = {}  # by folder
        self._untouched_before = time() - _CLOCK_SLACK_SECONDS  # such files need no closer look
        self._mount_seen_at = monotonic()

    def read(self, position: int) -> bytes:
        """A later download or mount in the same place must not change a running job's data."""
        path = f"{self.path}/{self._files.index.path(position)}"
        with open(path, "rb", buffering=0) as file:
            if self._is_remounted() if self.mount else self._has_changed(position, path, file):
                raise OSError(errno.ESTALE, "It has changed since the dataset was made", path)
            return file.readall()

    def _has_changed(self, position: int, path: str, file: FileIO) -> bool:
        if is_being_written(file.fileno(), status := os.fstat(file.fileno())) and not is_log(path):
            raise OSError(errno.ESTALE, "It is open for writing. Close it, or exclude it", path)
        if status.st_ctime < self._untouched_before:
            return False
        if (folder := os.path.dirname(path)) not in self._is_staged:
            self._is_staged[folder] = staged_top(os.path.realpath(folder)) is not None
        if not self._is_staged[folder]:
            return False
        return not has_weak_etag(status, self._files.index[position].etag or "")

    def _is_remounted(self) -> bool:
        """Asking costs more than a read, so it is done only now and then."""
        assert self.mount is not None
        if monotonic() - self._mount_seen_at < _MOUNT_TRUSTED_SECONDS:
            return False
        now = read_label(self.mount.mountpoint)
        if now and now.fingerprint != self.mount.fingerprint:
            return True
        self._mount_seen_at = monotonic()
        return False

    def origins(self) -> dict[str, Origin]:
        """Of the folder itself, as "", or else of the staged ones in it that a sample meets."""
        if self.mount:
            return {"": Origin(self.mount.dataset or self.mount.source)}
        return {name: _origin_of(top or "/") for name, top in self._staged_tops().items()}

    def _staged_tops(self) -> dict[str, str]:
        if (own := staged_top(str(self.path))) is not None:
            return {"": own}
        folders = {name.rpartition("/")[0] for name in self._some_names()}
        found = (staged_top(os.path.realpath(self.path / folder)) for folder in folders)
        return {os.path.relpath(top, self.path): top for top in found if top}

    def glimpses(self) -> dict[str, int]:
        """A CRC of a bit of some staged files, to tell copies apart where sizes do not."""
        if self.mount or not self._staged_tops():
            return {}
        sums = {}
        for name in self._some_names():
            with contextlib.suppress(OSError), open(self.path / name, "rb", buffering=0) as file:
                file.seek(file.seek(0, os.SEEK_END) // 2)
                sums[name] = crc32(file.read(_GLIMPSE_BYTES))
        return sums

    def _some_names(self) -> list[str]:
        index = self._files.index
        return list(map(index.path, spread(len(index), _FILES_SAMPLED)))

    @cached_property
    def prefix(self) -> str:
        """What the mount puts before this folder's names."""
        assert self.mount is not None
        return "".join(f"{part}/" for part in self.path.relative_to(self.mount.mountpoint).parts)


def spread(count: int, most: int) -> range:
    return range(0, count, 1 + count // most)


def _origin_of(top: str) -> Origin:
    with contextlib.closing(Folder(top, create=False)) as folder:
        marker = read_ready(folder) or {}
    return Origin(marker.get("dataset") or marker.get("source") or "", marker.get("shard_of"))


def announce_order(files: Iterable[tuple[LocalFolder, str]]) -> None:
    """Tell each mount in which order its files will be read."""
    mounts: dict[str, tuple[MountStatus, list[str]]] = {}
    for folder, name in files:
        assert folder.mount is not None
        _, names = mounts.setdefault(folder.mount.mountpoint, (folder.mount, []))
        names.append(folder.prefix + name)
    for mount, names in mounts.values():
        try:
            orders.send_order(mount, names)
        except OSError as error:
            log.warning(
                "Cannot tell the mount at %s this epoch's order (%s), so it will not fetch ahead. "
                "Mount as the user who trains, or with --fill.",
                *(mount.mountpoint, error.strerror),
            )


class View:
    """The base class stands for a dataset whose files are unknown, such as another library's."""

    def __init__(self, length: int, sources: "Sequence[Items]" = ()) -> None:
        self.length = length
        self.sources = sources

    def locate(self, index: int) -> "tuple[Items | None, int]":
        return None, index

    def slot(self, index: int) -> int:
        """Sorts the indexes into the order of storage."""
        return index

    def stored_at(self, place: int) -> int:
        """The index that comes at this place in the order of storage."""
        return self._as_stored[place]

    @cached_property
    def _as_stored(self) -> Sequence[int]:
        return array("Q", sorted(range(self.length), key=self.slot))

    def size(self, index: int) -> int:
        source, item = self.locate(index)
        return (
            sum(source.files.index.size(at) or 0 for at in source.files_of(item)) if source else 0
        )

    def positions(self, indexes: Iterable[int]) -> Positions:
        found: Positions = {}
        for source, item in map(self.locate, indexes):
            if source is not None:
                found.setdefault(source, []).extend(source.files_of(item))
        return found


class Items(View):
    """The items of one Dataset. Each is a file or, with `groups`, several by extension."""

    def __init__(
        self, files: Files, folder: LocalFolder | None, groups: SharedList | None, shard: str
    ) -> None:
        self.length = len(files.index if groups is None else groups)
        self.files = files
        self.folder = folder
        self.groups = groups
        self.shard = shard  # "" unless other nodes have the rest
        self.least_in_all = 0  # files that the shards must have between them, for the list
        self.fetched: dict[int, Outcome] = {}  # by position, until they are read

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"fetched": {}}

    @property
    def sources(self) -> "Sequence[Items]":  # type: ignore[override]
        return [self]

    def origins(self) -> dict[str, Origin]:
        source = self.files.source
        found = self.folder.origins() if self.folder else {"": Origin(source.dataset or source.url)}
        if source.shard_of:  # it has taken the shard itself
            own = found.get("", Origin(""))
            return found | {"": own._replace(shard_of=source.shard_of)}
        return found

    def locate(self, index: int) -> "tuple[Items, int]":
        return self, index

    def checked(self, index: SupportsIndex) -> int:
        item = operator.index(index)
        if not -self.length <= item < self.length:
            raise IndexError(f"There is no item {item} in a dataset of {self.length:,}.")
        return item % self.length

    def files_of(self, item: int) -> list[int]:
        return [item] if self.groups is None else list(self.groups[item].values())

    def path(self, item: int) -> str:
        return self.files.index.path(self.files_of(item)[0])

    def slot(self, index: int) -> int:
        files = self.files.index
        return (files.slots if files.has_packs else files.ranks)[self.files_of(index)[0]]

    def stored_at(self, place: int) -> int:
        return (self.files.index.as_stored if self.groups is None else self._as_stored)[place]

    @cached_property
    def _files_per_run(self) -> int:
        index = self.files.index
        return max(1, RUN_BYTES // ((index.total_bytes() or 0) // len(index) + KIB))  # with headers

    def run_of(self, position: int) -> int:
        return self.files.index.slots[position] // self._files_per_run

    def files_in_run(self, run: int) -> Sequence[int]:
        start = run * self._files_per_run
        return self.files.index.stored_positions[start : start + self._files_per_run]

    def fetch(self, positions: list[int], then: list[int]) -> None:
        """Get these together, for `read` to find. Those in `then` follow in the background."""
        self.fetched = {}
        if self.folder is None:
            self.fetched = self.files.read_whole(positions, then)
        elif (mount := self.folder.mount) and mount.fill != "bound" and len(positions) > 1:
            # Each read may wait for storage. An error is raised again when its item is read.
            with contextlib.suppress(OSError), ThreadPoolExecutor(_MOUNT_THREADS) as threads:
                contents = threads.map(self.folder.read, positions)
                self.fetched = dict(zip(positions, contents, strict=True))

    def read(self, item: int) -> bytes | dict[str, bytes]:
        if self.groups is None:
            return self._read_file(item)
        return {extension: self._read_file(at) for extension, at in self.groups[item].items()}

    def _read_file(self, position: int) -> bytes:
        if (outcome := self.fetched.pop(position, None)) is not None:
            return or_raise(outcome)
        if self.folder is not None:
            return self.folder.read(position)
        return or_raise(self.files.read_whole([position], [])[position])


class _Chosen(View):
    def __init__(self, whole: View, indexes: Sequence[int]) -> None:
        super().__init__(len(indexes), whole.sources)
        self._whole, self._indexes = whole, indexes

    def locate(self, index: int) -> tuple[Items | None, int]:
        return self._whole.locate(int(self._indexes[index]) % self._whole.length)

    def slot(self, index: int) -> int:
        return self._whole.slot(int(self._indexes[index]) % self._whole.length)


class _Joined(View):
    def __init__(self, parts: list[View]) -> None:
        self._parts = parts
        self._starts = list(accumulate((part.length for part in parts), initial=0))
        super().__init__(self._starts[-1], [each for part in parts for each in part.sources])

    def _part(self, index: int) -> tuple[View, int]:
        number = bisect_right(self._starts, index) - 1
        return self._parts[number], self._starts[number]

    def locate(self, index: int) -> tuple[Items | None, int]:
        part, start = self._part(index)
        return part.locate(index - start)

    def slot(self, index: int) -> int:
        part, start = self._part(index)
        return (start << 32) + part.slot(index - start)

    def stored_at(self, place: int) -> int:
        part, start = self._part(place)
        return start + part.stored_at(place - start)


def view_of(dataset: Any) -> View:
    if isinstance(dataset, ConcatDataset):
        view: View = _Joined(list(map(view_of, dataset.datasets)))
    elif isinstance(dataset, Subset):
        view = _Chosen(view_of(dataset.dataset), dataset.indices)
    elif isinstance(items := getattr(dataset, "_stager_items", None), Items):
        view = items
    else:
        view = View(len(dataset))
    # A subclass with a length of its own gives its indexes a meaning of its own.
    return view if view.length == len(dataset) else View(len(dataset), view.sources)

"""The map-style dataset."""

import contextlib
import json
import operator
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, SupportsIndex, Unpack

import torch.utils.data

from stager.adapters.files import Files, FilesOptions, Span, refuse_left_out
from stager.adapters.torch.labels import LabelTable, from_column, paired
from stager.adapters.torch.order import Lookahead, Relay
from stager.destination.folder import READY
from stager.errors import UsageError
from stager.files import Place
from stager.fuse import orders
from stager.fuse.status import MountStatus, read_status
from stager.progress import log

_THREADS = 16


class LocalFolder:
    """`path` may lie below the top of the mount or the staged folder."""

    def __init__(self, path: str) -> None:
        self.path = Path(path).resolve()
        self.mount: MountStatus | None = None
        self.shard: str | None = None  # set if it holds only a part of a dataset
        self.leftovers = 0  # files of earlier selections
        for top in (self.path, *self.path.parents):
            self.mount = read_status(top)
            marker = {} if self.mount else _marker(top)
            shard = self.mount.shard if self.mount else marker.get("shard")
            self.leftovers = self.leftovers or marker.get("leftovers", 0)
            if self.mount or shard:
                self.shard = None if shard == "0/1" else shard
                break

    def read(self, names: list[str]) -> list[bytes]:
        if self.mount is None or self.mount.fill == "bound" or len(names) == 1:
            return list(map(self._read_one, names))
        with ThreadPoolExecutor(_THREADS) as threads:  # each read may wait for storage
            return list(threads.map(self._read_one, names))

    def _read_one(self, name: str) -> bytes:
        with open(f"{self.path}/{name}", "rb", buffering=0) as file:
            return file.readall()

    def announce(self, names: Iterable[str]) -> None:
        """Tell the mount in which order its files will be read."""
        assert self.mount is not None
        inside = "".join(f"{part}/" for part in self.path.relative_to(self.mount.mountpoint).parts)
        try:
            orders.send_order(self.mount, (inside + name for name in names))
        except OSError as error:
            log.warning(
                "Cannot tell the mount at %s this epoch's order (%s), so it will not fetch ahead. "
                "Mount as the user who trains, or with --fill.",
                *(self.mount.mountpoint, error.strerror),
            )


def _marker(folder: Path) -> dict[str, Any]:
    with contextlib.suppress(OSError, ValueError, TypeError):
        return dict(json.loads((folder / READY).read_bytes()))
    return {}


class Dataset(torch.utils.data.Dataset[Any]):
    """The selected files of a staged folder, a mount or any other source.

    An item is `transform(the file's bytes)`, or with `labels` a pair of that and its label.
    `labels` is the name of a column of the list file in `files`, a column beside the column of
    names in `files`, or a function of a file's name. A name that cannot be read is refused. With
    `allow_missing` it is left out, with its label, and listed in `failures`. The other options are
    named after the flags of `stager mount`.
    """

    def __init__(
        self,
        source: Place,
        *,
        labels: str | Iterable[Any] | Callable[[str], Any] | None = None,
        transform: Callable[[bytes], Any] | None = None,
        **options: Unpack[FilesOptions],
    ) -> None:
        by_row: list[Any] = []
        if isinstance(labels, str):
            options["files"], labels = from_column(options.get("files"), labels)
        elif labels is not None and not callable(labels):
            options["files"], by_row = paired(options.get("files"), labels)
        # A worker that guessed from the order of the names would fetch the other workers' files.
        self._files, self.failures = Files.open(source, options, guess=False)
        index, url = self._files.index, self._files.source.url
        # A manifest vouches for its files, so they are read through the checks even when local.
        folder = None if self._files.source.manifest else self._files.source.local_path
        self._folder = LocalFolder(folder) if folder else None
        held = self._folder and self._folder.shard
        if held and options.get("shard") is not None:
            raise UsageError(f"{url} holds only shard {held} already. Leave out `shard`.")
        if self._folder and self._folder.leftovers and options.get("files") is None:
            log.warning(
                "%s has files left over from earlier selections (%s), and this dataset takes them "
                "in too. Download with --prune, or choose the files with `files`.",
                *(url, self._folder.leftovers),
            )
        if not held:  # else the other nodes have the rest
            refuse_left_out(self.failures, len(index), options.get("allow_missing"), url)
        self._labels = None
        if labels is not None:
            entries = map(index.__getitem__, range(len(index)))
            values = (
                labels(entry.path) if callable(labels) else by_row[(entry.row or 0) - 1]
                for entry in entries
            )
            self._labels = LabelTable.of(values, len(index))
        self.transform = transform
        self._lookaheads: dict[int | None, Lookahead] = {}  # by worker: a fork copies its parent's
        self._relays: dict[int, Relay] = {}

    def __len__(self) -> int:
        return len(self._files.index)

    def path(self, index: SupportsIndex) -> str:
        """The name of an item's file."""
        return self._files.index.path(self._position(index))

    def __getitem__(self, index: SupportsIndex) -> Any:
        return self.__getitems__([index])[0]

    def __getitems__(self, indexes: Sequence[SupportsIndex]) -> list[Any]:
        """A DataLoader asks for a whole batch, whose files are fetched together."""
        positions = list(map(self._position, indexes))
        samples: list[Any]
        if self._folder is not None:
            samples = self._folder.read(list(map(self._files.index.path, positions)))
        else:
            samples = self._files.read(list(map(Span, positions)), self._next_files(indexes))
        if self.transform is not None:
            samples = list(map(self.transform, samples))
        if self._labels is None:
            return samples
        return list(zip(samples, map(self._labels.__getitem__, positions), strict=True))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_lookaheads": {}, "_relays": {}}

    def _position(self, index: SupportsIndex) -> int:
        position, count = operator.index(index), len(self)
        if not -count <= position < count:
            raise IndexError(f"There is no item {position} in a dataset of {count:,}.")
        return position % count

    def _next_files(self, batch: Sequence[SupportsIndex]) -> list[int]:
        worker = torch.utils.data.get_worker_info()
        who, workers = (worker.id, worker.num_workers) if worker else (None, 1)
        index = self._files.index
        if not len(batch):
            return []
        if who is not None and workers > 1 and index.has_packs:
            relay = self._relays.setdefault(who, Relay(index.as_stored, who, workers))
            if (runs := relay.after(batch)) is not None and self._files.relay(runs):
                return []
        if who not in self._lookaheads:
            self._lookaheads[who] = Lookahead(index.size, index.as_stored)
        return self._lookaheads[who].after(batch, workers)

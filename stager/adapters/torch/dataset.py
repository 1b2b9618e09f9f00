"""The map-style dataset."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, SupportsIndex, Unpack

import torch.utils.data

from stager.adapters.files import Files, SharedList, refuse_left_out
from stager.adapters.torch.feeding import fetch_batch
from stager.adapters.torch.folders import LocalFolder
from stager.adapters.torch.groups import group_files
from stager.adapters.torch.labels import from_columns, label_of, names_columns, paired
from stager.adapters.torch.views import Items
from stager.errors import UsageError
from stager.files import Place
from stager.options import ReadOptions
from stager.read.opening import ANY
from stager.units import Allowance


class Dataset(torch.utils.data.Dataset[Any]):
    """The selected files of a staged folder, a mount or any other source.

    An item is `transform(the file's bytes)`, or with `labels` a pair of that and its label. With
    `group_by_stem`, `transform` is given the bytes of a sample's files by extension.

    `labels` is the heading of a column of the list file in `files` or several headings, a column
    beside the column of names in `files`, or a function of a file's name.

    A name that cannot be read is refused. With `allow_missing` it is left out, with its label, and
    listed in `failures`. The other options are named after the flags of `stager mount`.
    """

    def __init__(
        self,
        source: Place,
        *,
        labels: str | Iterable[Any] | Callable[[str], Any] | None = None,
        transform: Callable[[Any], Any] | None = None,
        **options: Unpack[ReadOptions],
    ) -> None:
        by_row: list[Any] = []
        by_name = None
        if names_columns(options.get("files"), labels):
            options["files"], by_name = from_columns(options.get("files"), labels)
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
        # Other nodes have the rest of a list's names. The sampler checks that they add up.
        allowed = self._files.options.allow_missing
        refuse_left_out(self.failures, len(index), ANY if held else allowed, url)
        groups = None
        if options.get("group_by_stem"):
            found = group_files(index)
            groups = SharedList.of(found, len(found))
        shard = held or str(self._files.options.shard or "")
        items = Items(self._files, self._folder, groups, "" if shard == "0/1" else shard)
        self._stager_items = items
        if held:
            names = len(index) + len(self.failures)
            items.least_in_all = names - (allowed or Allowance()).limit(names)

        def label(item: int) -> Any:
            name = items.path(item)
            if callable(labels):  # asked once for a sample
                return label_of([labels(name)], name)
            entries = map(index.__getitem__, items.positions(item))
            own = (by_name(e.path) if by_name else by_row[(e.row or 0) - 1] for e in entries)
            return label_of(own, name)

        self._labels = None
        if labels is not None:
            self._labels = SharedList.of(map(label, range(items.length)), items.length)
        self.transform = transform

    def __len__(self) -> int:
        return self._stager_items.length

    def path(self, index: SupportsIndex) -> str:
        """The name of an item's file, or of the first of its files."""
        return self._stager_items.path(self._stager_items.checked(index))

    def __getitem__(self, index: SupportsIndex) -> Any:
        if self._overrides("__getitems__") and not self._overrides("__getitem__"):
            return self.__getitems__([index])[0]
        fetch_batch(self, self._stager_items, [index])
        return self._sample(index)

    def __getitems__(self, indexes: Sequence[SupportsIndex]) -> list[Any]:
        """A DataLoader asks for a whole batch, whose files are fetched together."""
        is_own_item = self._overrides("__getitem__") and not self._overrides("__getitems__")
        if len(indexes) and (not is_own_item or len(self) == self._stager_items.length):
            fetch_batch(self, self._stager_items, indexes)
        return list(map(self.__getitem__ if is_own_item else self._sample, indexes))

    def _overrides(self, method: str) -> bool:
        return getattr(type(self), method) is not getattr(Dataset, method)

    def _sample(self, index: SupportsIndex) -> Any:
        item = self._stager_items.checked(index)
        data = self._stager_items.read(item)
        sample = data if self.transform is None else self.transform(data)
        return sample if self._labels is None else (sample, self._labels[item])

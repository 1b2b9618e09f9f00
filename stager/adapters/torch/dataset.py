"""The map-style dataset: which files make an item, and which label belongs to it."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from functools import partial
from itertools import combinations
from typing import Any, SupportsIndex, Unpack

import torch
import torch.utils.data

from stager import lists
from stager.adapters.files import Files, SharedList, refuse_left_out
from stager.adapters.torch.prefetch import fetch_batch
from stager.adapters.torch.views import Items, LocalFolder
from stager.errors import UsageError
from stager.files import Place
from stager.lists import ListBase, plain_value, read_names
from stager.options import ListFiles, ReadOptions
from stager.reading.index import Index
from stager.reading.opening import ANY
from stager.redaction import redact
from stager.selection.entry import Entry
from stager.selection.shards import stem
from stager.units import Allowance

Group = dict[str, int]  # positions by extension

_LIST = (str, os.PathLike, ListFiles)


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
        if _are_headings(options.get("files"), labels):
            options["files"], by_name = _from_columns(options.get("files"), labels)
        elif labels is not None and not callable(labels):
            options["files"], by_row = _paired(options.get("files"), labels)
        # A worker that guessed from the order of the names would fetch the other workers' files.
        self._files, self.failures = Files.open(source, options, guess=False, with_archived=False)
        index, url = self._files.index, self._files.source.url
        # A manifest vouches for its files, so they are read through the checks even when local.
        folder = None if self._files.source.manifest else self._files.source.local_path
        self._folder = LocalFolder(folder, self._files) if folder else None
        held = self._files.source.shard
        # Other nodes have the rest of a list's names, or all. The sampler checks that they add up.
        allowed = self._files.options.allow_missing
        refuse_left_out(self.failures, len(index) + bool(held), ANY if held else allowed, url)
        groups = None
        if options.get("group_by_stem"):
            found = _group_files(index)
            groups = SharedList.of(found, len(found))
        shard = held or self._files.source.shard_below or str(self._files.options.shard or "")
        items = Items(self._files, self._folder, groups, "" if shard == "0/1" else shard)
        self._stager_items = items
        if held:
            names = len(index) + len(self.failures)
            items.least_in_all = names - (allowed or Allowance()).limit(names)

        def label(item: int) -> Any:
            name = items.path(item)
            if callable(labels):  # asked once for a sample
                return _label_of([labels(name)], name)
            entries = map(index.__getitem__, items.files_of(item))
            own = (by_name(e.path) if by_name else by_row[(e.row or 0) - 1] for e in entries)
            return _label_of(own, name)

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


def _group_files(index: Index) -> list[Group]:
    """A stem's files are one sample, in any folders, as images/1.jpg and masks/1.png are.

    Where that mixes samples up, the folders may differ at only one level, as those of
    images/val/1.jpg and labels/val/1.txt do, or else not at all.
    """
    groups, clash = _grouped(index, stem)
    if not clash:
        return groups
    depth = max(index.path(position).count("/") for position in range(len(index)))
    for level in range(depth + 1):
        groups, _ = _grouped(index, partial(_without_folder, level))
        if 0 < len(groups) < len(index):
            return groups
    raise UsageError(
        f"{clash[0]!r} and {clash[1]!r} have the same stem and extension, or their folders hold "
        "the same kind of file, so group_by_stem cannot tell which files make a sample. Make a "
        "Dataset of each folder, or select fewer."
    )


def _without_folder(level: int, path: str) -> tuple[str, ...]:
    folders = path.split("/")[:-1]
    return *folders[:level], *folders[level + 1 :], stem(path)


def _grouped(index: Index, key: Callable[[str], object]) -> tuple[list[Group], list[str]]:
    """The groups, or else two names that would be put in one and may not belong together."""
    groups: dict[object, Group] = {}
    held: dict[str, set[str]] = defaultdict(set)  # extensions, by folder
    for position in range(len(index)):
        path = index.path(position)
        folder, _, name = path.rpartition("/")
        extension = name.removeprefix(stem(path)).removeprefix(".")
        held[folder].add(extension.lower())
        first = groups.setdefault(key(path), {}).setdefault(extension, position)
        if first != position:
            return [], [index.path(first), path]
    for group in groups.values():
        paths = {extension: index.path(position) for extension, position in group.items()}
        folders = {extension: path.rpartition("/")[0] for extension, path in paths.items()}
        for one, other in combinations(group, 2):
            # As with cat/1.jpg and dog/1.png, where both folders have photos of both kinds.
            here, there = held[folders[one]], held[folders[other]]
            if here is not there and (one.lower() in there or other.lower() in here):
                return [], [paths[one], paths[other]]
    return list(groups.values()), []


def _paired(files: Any, labels: Any) -> tuple[list[Any], list[Any]]:
    """Names and labels as lists of one length. Refuses whatever could pair them wrongly."""
    if not _is_column(files) or not _is_column(labels):
        raise UsageError(
            "`files` and `labels` must be two columns in the same order, such as "
            'files=table["path"], labels=table["label"]. Or give `labels` as a function of a name.'
        )
    indexes = [getattr(column, "index", None) for column in (files, labels)]
    if all(hasattr(index, "equals") for index in indexes) and not files.index.equals(labels.index):
        raise UsageError(
            "`files` and `labels` have different pandas indexes, so their rows may not match. "
            "Take both from one table, after any sorting or filtering."
        )
    names, values = list(files), list(labels)
    if len(names) != len(values):
        raise UsageError(
            f"There are {len(names):,} names and {len(values):,} labels. Give one label a name."
        )
    first_rows: dict[str, int] = {}
    for batch in read_names(names, ListBase()):
        for entry in batch:
            row = entry.row or 0
            first = first_rows.setdefault(entry.path, row)
            if first != row and _plain(values[first - 1]) != _plain(values[row - 1]):
                raise UsageError(
                    f"Items {first} and {row} of `files` both name {entry.path!r}, with different "
                    "labels. A file is one sample: drop a row, or group its labels into one."
                )
    return names, values


def _are_headings(files: object, labels: object) -> bool:
    """Beside a list file, several texts are headings. Beside names, they are the labels."""
    are_texts = isinstance(labels, list | tuple) and all(isinstance(one, str) for one in labels)
    return isinstance(labels, str) or (are_texts and bool(labels) and isinstance(files, _LIST))


def _from_columns(files: Any, column: Any) -> tuple[ListFiles, Callable[[str], Any]]:
    """The lists to read, and a function that gives each name's label once they have been read.

    That is the cell of one column, or the cells of several by heading.
    """
    if not isinstance(files, _LIST):
        raise UsageError(
            f"labels={redact(repr(column))} names a column of a list file. Give the file as "
            '`files`, or pass two columns, such as files=table["path"], labels=table["label"].'
        )
    labels: dict[str, Any] = {}

    def take(entry: Entry, cells: dict[str, object]) -> None:
        if isinstance(column, str):
            label = plain_value(cells[column])
        else:
            label = {heading: plain_value(cells[heading]) for heading in column}
        if _plain(labels.setdefault(entry.path, label)) != _plain(label):
            raise UsageError(
                f"row {entry.row} names {entry.path!r} again, with a different label. A file is "
                "one sample: drop a row, or group its labels into one."
            )

    listed = ListFiles(*files) if isinstance(files, ListFiles) else ListFiles(files)
    listed.labels = lists.Labels(column, take)
    return listed, labels.__getitem__


def _is_column(column: object) -> bool:
    """A table and a dict give their keys when iterated, and a set has no order."""
    is_other = isinstance(column, str | bytes | Mapping | Set) or hasattr(type(column), "columns")
    return isinstance(column, Iterable) and not is_other


def _plain(label: Any) -> str:
    """Text that is equal for equal labels, arrays and NaN included."""
    return repr(label.tolist() if hasattr(label, "tolist") else label)


def _label_of(labels: Iterable[Any], name: str) -> Any:
    """The label of the item whose files have these."""
    label, *others = labels
    if any(_plain(other) != _plain(label) for other in others):
        raise UsageError(
            f"{name!r} and another file with its stem have different labels. With group_by_stem "
            "they are one sample: give them one label."
        )
    # The pickle of a tensor's row would hold the whole tensor.
    return label.clone() if isinstance(label, torch.Tensor) else label

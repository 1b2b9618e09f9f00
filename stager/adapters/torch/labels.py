"""Each file's label, tied to it by the row that named it."""

import os
from collections.abc import Callable, Iterable, Mapping, Set
from typing import Any

import torch

from stager import lists
from stager.errors import UsageError
from stager.lists import ListBase, plain_value, read_names
from stager.manifests.entry import Entry
from stager.options import ListFiles

_LIST = (str, os.PathLike, ListFiles)


def paired(files: Any, labels: Any) -> tuple[list[Any], list[Any]]:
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


def names_columns(files: object, labels: object) -> bool:
    """Beside a list file, several texts are headings. Beside names, they are the labels."""
    are_texts = isinstance(labels, list | tuple) and all(isinstance(one, str) for one in labels)
    return isinstance(labels, str) or (are_texts and bool(labels) and isinstance(files, _LIST))


def from_columns(files: Any, column: Any) -> tuple[ListFiles, Callable[[str], Any]]:
    """The lists to read, and a function that gives each name's label once they have been read.

    That is the cell of one column, or the cells of several by heading.
    """
    if not isinstance(files, _LIST):
        raise UsageError(
            f"labels={column!r} names a column of a list file. Give the file as `files`, or pass "
            'two columns, such as files=table["path"], labels=table["label"].'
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


def label_of(labels: Iterable[Any], name: str) -> Any:
    """The label of the item whose files have these."""
    label, *others = labels
    if any(_plain(other) != _plain(label) for other in others):
        raise UsageError(
            f"{name!r} and another file with its stem have different labels. With group_by_stem "
            "they are one sample: give them one label."
        )
    # The pickle of a tensor's row would hold the whole tensor.
    return label.clone() if isinstance(label, torch.Tensor) else label

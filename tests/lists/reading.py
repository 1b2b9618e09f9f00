"""Reads a list the way a pipe delivers it, for a SOURCE of photos/v1."""

import io
from functools import partial
from urllib.parse import unquote

import pytest

from stager.errors import UsageError
from stager.lists import Account, ListBase, Part, Pattern, Query, read_lists

SOURCE = "https://acct.blob.core.windows.net/photos/v1/"
SAS = "?sv=2024-11-04&sp=r&sig=SECRET"


def locate(url):
    for root in (SOURCE, "AmlDatastore://store/v1/"):
        if url.startswith(root):
            return unquote(url.partition("?")[0].removeprefix(root))
    return None


BASE = ListBase("photos", "v1/", locate)


class Pipe(io.RawIOBase):
    """Cannot seek, returns short reads, and counts what was taken."""

    def __init__(self, data):
        self._data = io.BytesIO(data.encode() if isinstance(data, str) else data)

    @property
    def taken(self):
        return self._data.tell()

    def read(self, size):
        return self._data.read(min(size, 4093))


def read_all(files, account=None, labels=None, **flags):
    """The entries of several lists, given by their labels."""
    parts = [Part(label, partial(Pipe, data)) for label, data in files.items()]
    found = []
    for batch in read_lists(parts, BASE, Query.of(**flags), account, labels):
        found += [batch] if isinstance(batch, Pattern) else batch
    return found


def first_batch(pipe):
    return next(read_lists([Part("-", lambda: pipe)], BASE, Query()))


def read(data, label="-", column=None, **flags):
    return read_all({label: data}, column=column, **flags)


def paths(*args, **flags):
    entries = read(*args, **flags)
    assert [entry.problem for entry in entries] == [None] * len(entries)
    return [entry.path for entry in entries]


def rows(*args, **flags):
    return [(entry.row, entry.path) for entry in read(*args, **flags)]


def counts(data, label="-", **flags):
    """The account's entries that are not zero."""
    account = Account()
    read_all({label: data}, account, **flags)
    return {key: value for key, value in account.as_dict().items() if value}


def refusal(*args, **flags):
    with pytest.raises(UsageError) as caught:
        read(*args, **flags)
    assert "SECRET" not in str(caught.value)
    return str(caught.value)

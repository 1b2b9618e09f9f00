import os

import pytest

from stager.errors import UsageError
from stager.reading.index import Index
from stager.reading.indexing import index_of
from stager.selection.entry import Entry


def test_an_index_is_the_same_once_saved_and_mapped(tmp_path):
    entries = [
        Entry("b/é", 5, "e", "m", "v", "blob", 7),
        Entry("a"),
        Entry("b.c", 0, "e", offset=512, crc32=0),
    ]
    with open(tmp_path / "index", "w+b") as file:
        index_of(entries).save(file)
        index = Index.load(file)
        assert list(index) == entries
        assert [index.find(path) for path in ("a", "b", "b/é")] == [1, None, 0]
        assert list(index.list_folder("")) == [("a", 1), ("b.c", 2), ("b", None)]
        assert (index.is_folder("b"), index.is_folder("a")) == (True, False)
        os.pwrite(file.fileno(), b"\x63", 8)
        with pytest.raises(UsageError, match="Upgrade"):
            Index.load(file)

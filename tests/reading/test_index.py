import os

import pytest

from stager.errors import UsageError
from stager.reading.index import Index, Part, join
from stager.selection.entry import Entry


def test_an_index_is_the_same_once_saved_and_mapped(tmp_path):
    entries = [
        Entry("b/é", 5, "e", "m", "v", "blob", 7),
        Entry("a"),
        Entry("b.c", 0, "e", offset=512, crc32=0),
    ]
    with open(tmp_path / "index", "w+b") as file:
        join([Part.of(entries)]).save(file)
        index = Index.load(file)
        assert list(index) == entries
        assert [index.find(path) for path in ("a", "b", "b/é")] == [1, None, 0]
        assert list(index.list_folder("")) == [("a", 1), ("b.c", 2), ("b", None)]
        assert (index.is_folder("b"), index.is_folder("a")) == (True, False)
        os.pwrite(file.fileno(), b"\x63", 8)
        with pytest.raises(UsageError, match="Upgrade"):
            Index.load(file)


@pytest.mark.parametrize("cut", [1, 2, 3])
def test_parts_are_joined_whatever_lies_at_their_edges(cut):
    entries = [
        Entry("a", 1, "e"),
        Entry("a/b", 2, "e", blob="2.tar", offset=2048, crc32=0),
        Entry("c", 3, "e", blob="1.tar", offset=512, crc32=0),
        Entry("d", 4, "e", blob="2.tar", offset=512, crc32=0),
    ]
    left_out = []
    index = join([Part.of(entries[:cut]), Part.of(entries[cut:])], left_out.append)
    assert ([entry.path for entry in left_out], list(index)) == (["a"], entries[1:])
    assert (list(index.as_stored), index.total_bytes()) == ([2, 0, 1], 9)

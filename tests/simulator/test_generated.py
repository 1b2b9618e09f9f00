import hashlib
import pickle
import random

import pytest

from stager.simulator import GeneratedBlobs


@pytest.mark.parametrize("per_folder", [None, 1, 7])
def test_names_are_sorted_and_lead_back_to_their_index(per_folder):
    blobs = GeneratedBlobs(12_000, prefix="p/", per_folder=per_folder)
    names = list(blobs.names())
    assert names == sorted(names)
    assert [blobs.index(name) for name in names] == list(range(12_000))
    assert next(blobs.names(names[77] + "x")) == names[78]


@pytest.mark.parametrize("name", ["", "00000010.jpg", "00000001", "x00000001.jpg", "1.jpg", "²"])
def test_other_names_have_no_index(name):
    assert GeneratedBlobs(10).index(name) is None
    with pytest.raises(KeyError):
        GeneratedBlobs(10).content(name)


def test_any_range_is_that_part_of_the_whole():
    blobs, chance = GeneratedBlobs(3, 200_000), random.Random(0)
    whole = blobs.content(2)
    assert len(whole) == 200_000
    assert blobs.digest(2) == hashlib.md5(whole).digest()
    edges = [0, 1, 15, 16, 17, 65_535, 65_536, 65_540, 199_999, 200_000, 300_000]
    edges += [chance.randrange(200_000) for _ in range(10)]
    for start in edges:
        for stop in edges:
            assert blobs.content(2, start, stop) == whole[start:stop]


def test_no_two_blobs_or_offsets_are_alike():
    tiny, huge = GeneratedBlobs(10_000, 4), GeneratedBlobs(2, 1 << 36)
    assert len({tiny.content(index) for index in range(10_000)}) == 10_000
    starts = [*range(0, 1 << 36, 1 << 26), *range(1, 1000)]
    pieces = {huge.content(index, start, start + 32) for index in (0, 1) for start in starts}
    assert len(pieces) == 2 * len(starts)
    assert GeneratedBlobs(1, seed=1).content(0) != GeneratedBlobs(1, seed=2).content(0)


def test_sizes_vary_and_a_pickled_copy_agrees():
    blobs = GeneratedBlobs(500, (10, 20))
    assert {blobs.size_of(index) for index in range(500)} == set(range(10, 21))
    assert pickle.loads(pickle.dumps(blobs)).content(9) == blobs.content(blobs.name(9))

import pytest

from stager.engine.jobs import gaps, join_neighbours, ranges
from stager.engine.pacer import Pacer
from stager.selection.entry import Entry
from stager.units import KIB, MIB


def members(numbers, size=16 * KIB, blob="p"):
    return [Entry(str(n), size, blob=blob, offset=512 + n * (size + 512), crc32=0) for n in numbers]


@pytest.mark.parametrize(
    ("entries", "limits", "lengths"),
    [
        (members(range(10)), {}, [10]),
        (members([5, 0, 2, 1]), {}, [4]),
        (members([0, 1, 30, 31]), {}, [2, 2]),
        (members([0, 1, 30, 31]), {"max_requests": 100}, [4]),
        (members([0, 1, 30, 31]), {"max_requests": 100, "max_bandwidth": 1e9}, [2, 2]),
        (members([*range(100), 170]), {"max_requests": 100}, [100, 1]),
        (members([0, 1]) + members([2, 3], blob="q"), {}, [2, 2]),
        (members([0, 0]), {}, [1, 1]),
        (members(range(1000)), {}, [496, 496, 8]),
        (members(range(300), 128 * KIB), {}, [200, 100]),
        (members(range(40), MIB), {}, [31, 9]),
        (members(range(100)), {"max_bandwidth": MIB}, [62, 38]),
        (members(range(0, 60, 2), 0), {}, [30]),
        ([], {}, []),
    ],
)
def test_neighbours_are_joined(entries, limits, lengths):
    runs = list(join_neighbours(entries, Pacer(**limits)))
    assert list(map(len, runs)) == lengths
    assert sorted(entry for run in runs for entry in run) == sorted(entries)


@pytest.mark.parametrize(
    ("size", "done", "options", "planned"),
    [
        (20, {}, {}, [(0, 8), (8, 16), (16, 20)]),
        (20, {0: 8, 12: 16}, {}, [(8, 12), (16, 20)]),
        (8, {0: 8}, {}, []),
        (10, {}, {"most": 5 * MIB, "unit": 2 * MIB}, [(0, 4), (4, 8), (8, 10)]),
    ],
)
def test_what_is_missing_is_cut_into_ranges(size, done, options, planned):
    missing = gaps(size * MIB, {start * MIB: end * MIB for start, end in done.items()})
    assert [(a // MIB, b // MIB) for a, b in ranges(missing, Pacer(), **options)] == planned

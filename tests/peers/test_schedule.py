import pytest

from stager.peers.pieces import cut
from stager.peers.schedule import Schedule, as_bits, deal, numbers_in
from stager.selection.entry import Entry

GRACE = 10


def bits(*numbers):
    return as_bits(numbers, 64)


def schedule(me=0, nodes=4, pieces=8, held=0):
    return Schedule(me, range(nodes), [1] * pieces, held, now=0, grace=GRACE)


def fetch_all(plan):
    numbers = list(iter(plan.next_fetch, None))
    for number in numbers:
        plan.finish(number)
    return numbers


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [
        ([], []),
        ([0, 10, 20], [[0, 10, 20]]),
        ([40_000, 40_000, 100_000], [[40_000], [40_000], [100_000]]),
        ([5, 200_001, 6], [[66_667], [66_667], [66_667], [5, 6]]),
        ([None, 7], [[7]]),
    ],
)
def test_cutting(sizes, expected):
    entries = [Entry(str(number), size) for number, size in enumerate(sizes)]
    assert [piece.sizes for piece in cut(entries, 100_000)] == expected


@pytest.mark.parametrize(
    ("weights", "nodes", "parts"),
    [
        ([1, 1, 1, 1], [0, 1], {0: [0, 2], 1: [1, 3]}),
        ([9, 1, 9, 1], [0, 1], {0: [0, 3], 1: [1, 2]}),
        ([1], [5, 2], {2: [0], 5: []}),
    ],
)
def test_dealing(weights, nodes, parts):
    dealt = deal(bits(*range(len(weights))), weights, nodes)
    assert {node: numbers_in(part) for node, part in dealt.items()} == parts


@pytest.mark.parametrize(
    ("held", "elsewhere", "lost", "fetched", "asked"),
    [
        ([], [], [], [0, 4], []),
        ([0], [], [], [4], []),
        ([], [0, 1], [], [4], [0, 1]),
        ([1], [0, 1], [], [4], [0]),
        ([], [], [3], [0, 3, 4], []),
        ([], [3], [3], [0, 4], [3]),
        ([], [0], [1], [0, 1, 4], []),
        ([], [], [1, 2, 3], list(range(8)), []),
    ],
)
def test_what_is_fetched_and_what_is_asked_of_node_1(held, elsewhere, lost, fetched, asked):
    plan = schedule(held=bits(*held))
    plan.heard(1, bits(*elsewhere))
    for node in lost:
        plan.lost(node)
    plan.review(0)
    assert fetch_all(plan) == fetched
    assert list(iter(lambda: plan.next_ask(1), None)) == asked


def test_the_survivors_share_a_lost_part_without_a_word():
    plans = [schedule(me, nodes=8, pieces=64) for me in range(7)]
    for plan in plans:
        plan.lost(7)
        plan.review(0)
    parts = [fetch_all(plan) for plan in plans]
    assert sorted(number for part in parts for number in part) == list(range(64))
    assert {len(part) for part in parts} == {9, 10}


@pytest.mark.parametrize(
    ("done", "own_took", "now", "overdue"),
    [
        ([1, 2], 2, 11.9, []),
        ([1, 2], 2, 12, [3]),
        ([1, 2], 100, 199, []),
        ([1, 2], 100, 200, [3]),
        ([1], 100, 200, [2, 3]),
        ([], 100, 400, []),  # most are slow, so storage is
    ],
)
def test_when_a_node_is_overdue(done, own_took, now, overdue):
    plan = schedule()
    fetch_all(plan)
    for node in done:
        plan.heard(node, bits(node, node + 4))
    plan.review(own_took)
    assert plan.review(now) == overdue
    assert bool(fetch_all(plan)) == bool(overdue)


def test_a_node_waits_no_longer_than_it_would_have_taken_alone():
    plan = schedule()
    fetch_all(plan)
    plan.review(100)
    plan.review(400 + GRACE)
    assert fetch_all(plan) == [7, 6, 5, 3, 2, 1]
    assert plan.is_complete


@pytest.mark.parametrize(
    ("received", "piece_takes", "from_storage"), [(5, 0.5, 0), (1, 0.5, 7), (1, 4, 1)]
)
def test_a_replaced_node_is_not_held_up_by_slow_neighbours(received, piece_takes, from_storage):
    plan = schedule()
    plan.heard(1, bits(*range(8)))
    for _ in range(received):
        plan.finish(plan.next_ask(1))
    plan.review(GRACE - 1)
    fetched = fetch_all(plan)
    assert not fetched
    for now in (GRACE, GRACE + piece_takes, 1.5 * GRACE):
        plan.review(now)
        fetched += fetch_all(plan)
    assert len(fetched) == from_storage

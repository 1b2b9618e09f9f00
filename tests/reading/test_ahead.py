"""What is fetched ahead, read by read. Each row pairs a read with what it sets off."""

import pytest

from stager.reading.ahead import Flight, GivenOrder, Order, ReadAhead, Run
from stager.reading.index import Part, join
from stager.selection.entry import Entry
from stager.units import KIB, MIB

NOTHING = range(0)
BLOCK = 10
FILES = 1000

WITHIN_A_FILE = {
    "four times what was read in a row, once half of that is new": [
        ((0, 10), NOTHING),
        ((10, 20), range(20, 60)),
        ((20, 30), range(60, 110)),
        ((30, 40), NOTHING),
        ((40, 50), range(110, 210)),
    ],
    "small reads must first add up to a block": [
        ((0, 4), NOTHING),
        ((4, 8), NOTHING),
        ((8, 12), NOTHING),
        ((12, 16), range(16, 64)),
    ],
    "reads that come a little mixed are one run": [
        ((0, 10), NOTHING),
        ((20, 30), range(30, 70)),
        ((10, 20), range(70, 150)),
    ],
    "a distant seek starts afresh": [
        ((0, 10), NOTHING),
        ((500, 510), NOTHING),
        ((510, 520), range(520, 560)),
    ],
    "once a reader has skipped what was fetched, a run is taken to be as long as the last": [
        ((0, 20), NOTHING),
        ((20, 40), range(40, 120)),
        ((500, 510), NOTHING),
        ((510, 520), range(520, 540)),
        ((520, 540), NOTHING),
    ],
    "unless it proves much longer": [
        ((0, 10), NOTHING),
        ((10, 20), range(20, 60)),
        ((500, 560), NOTHING),
        ((560, 570), range(570, 650)),
    ],
    "a return to the start begins anew": [
        ((500, 510), NOTHING),
        ((510, 520), range(520, 560)),
        ((0, 10), NOTHING),
        ((10, 20), range(20, 60)),
    ],
    "scattered reads": [((start, start + 10), NOTHING) for start in (700, 100, 400, 0, 900)],
    "the same bytes again and again": [((0, 5), NOTHING)] * 5,
}


@pytest.mark.parametrize("rows", WITHIN_A_FILE.values(), ids=WITHIN_A_FILE)
def test_within_a_file(rows):
    run = Run(BLOCK, largest_step=80)
    assert [(read, run.advance(*read, most=1000)) for read, _ in rows] == rows


@pytest.mark.parametrize(
    ("most", "largest_step", "expected"),
    [
        pytest.param(0, 80, [NOTHING, NOTHING, NOTHING], id="no budget"),
        pytest.param(30, 80, [range(20, 50), NOTHING, range(50, 70)], id="a small budget"),
        pytest.param(
            1000,
            20,
            [range(20, 60), range(60, 110), range(110, 160)],
            id="a full request is enough",
        ),
    ],
)
def test_the_limits_of_a_run(most, largest_step, expected):
    run = Run(BLOCK, largest_step)
    run.advance(0, 10, most)
    assert [run.advance(start, start + 10, most) for start in (10, 20, 30)] == expected


def unproven(*positions):
    return [(position, NOTHING) for position in positions]


# The most files that may be ahead, and the rows.
ACROSS_FILES = {
    "two steps forward prove the order, and each further one doubles the window": (
        100,
        [*unproven(0, 1), (2, range(3, 7)), (3, range(7, 12)), (4, range(12, 21))],
    ),
    "the budget caps the window": (
        6,
        [*unproven(0, 1), (2, range(3, 7)), (3, range(7, 10)), (4, [10])],
    ),
    "readers side by side share the budget": (
        8,
        [
            *unproven(0, 500, 1, 501),
            (2, range(3, 7)),
            (502, range(503, 507)),
            (3, [7]),
            (503, [507]),
        ],
    ),
    "a reader may start anywhere": (100, [*unproven(14, 15), (16, range(17, 21))]),
    "a reader may skip a few": (100, [*unproven(0, 5), (10, range(11, 15))]),
    "a file opened again fetches nothing twice": (
        100,
        [*unproven(0, 1), (2, range(3, 7)), (2, NOTHING), (1, NOTHING)],
    ),
    "nothing lies past the last file": (100, [*unproven(996, 997), (998, [999]), (999, NOTHING)]),
    "scattered": (100, unproven(700, 100, 400, 0, 900, 250)),
    "long strides": (100, unproven(0, 40, 80, 120, 160)),
    "backwards": (100, unproven(9, 8, 7, 6, 5)),
    "one file again and again": (100, unproven(3, 3, 3, 3)),
}


def check(order, most, rows):
    def opened(position):
        return list(order.extend(stream, most)) if (stream := order.follow(position)) else []

    fetched = [(position, opened(position)) for position, _ in rows]
    assert fetched == [(position, list(ahead)) for position, ahead in rows]


@pytest.mark.parametrize(("most", "rows"), ACROSS_FILES.values(), ids=ACROSS_FILES)
def test_a_guessed_order(most, rows):
    check(Order(range(FILES), range(FILES)), most, rows)


def test_a_guessed_order_need_not_be_that_of_the_positions():
    backwards = range(FILES - 1, -1, -1)
    check(Order(backwards, backwards), 100, [*unproven(9, 8), (7, [6, 5, 4, 3])])


# The order, what is fetched before the first read with a budget of two files, and the rows.
GIVEN = {
    "the window moves with the reader": ([5, 3, 8, 1, 9], [5, 3], [(5, [8]), (3, [1]), (8, [9])]),
    "a file outside the order changes nothing": ([5, 3, 8], [5, 3], [(7, NOTHING), (5, [8])]),
    "a reader that is early is not fetched for twice": (
        [5, 3, 8, 1, 9],
        [5, 3],
        [(3, [8, 1]), (5, NOTHING), (8, [9])],
    ),
    "a second epoch follows its own order": (
        [1, 2, 3, 3, 1, 2, 4],
        [1, 2],
        [(1, [3]), (2, [3]), (3, [1]), (3, [2]), (1, [4]), (2, NOTHING)],
    ),
    "an empty order": ([], NOTHING, unproven(0, 1, 2)),
}


@pytest.mark.parametrize(("positions", "first", "rows"), GIVEN.values(), ids=GIVEN)
def test_a_given_order(positions, first, rows):
    order = GivenOrder(positions, FILES)
    assert list(order.begin(2)) == list(first)
    check(order, 2, rows)


def test_a_given_order_joined_in_the_middle_needs_one_step_as_proof():
    order = GivenOrder(range(FILES), FILES)
    check(order, 100, [*unproven(500), (501, range(502, 534))])


def filled_after(reads):
    """How many files an epoch's fill may fetch after these reads."""
    index = join([Part.of([Entry(f"{number:05}", 100) for number in range(10_000)])])
    ahead, filled = ReadAhead(index, MIB, True, lambda _: True), 0
    ahead.start_fill(range(len(index)), on_demand=True)
    for position in reads:
        ahead.opened(position, 100)
    while wanted := ahead.next():
        if wanted.is_fill:
            filled += 1
            ahead.filling(100)
            ahead.flight.ended(100, 0, 0, arrived=True)
    return filled


@pytest.mark.parametrize(("files", "filled"), [(10, 0), (32, 0), (33, 16), (42, 160)])
def test_a_fill_grows_with_the_files_that_are_read_past_a_glance(files, filled):
    assert filled_after([*range(0, 100 * files, 100)] * 2) == filled


def test_files_that_are_read_in_order_set_off_no_fill():
    assert filled_after(range(100)) == 0


@pytest.mark.parametrize("rate", [12 * MIB, 1000 * MIB])
def test_the_queue_on_a_link_settles_near_half_a_second(rate):
    flight, queue, now = Flight(), [], 0.0
    while now < 5:
        while flight.has_room:
            queue.append((flight.request_size, now))
            flight.started(flight.request_size)
        size, started = queue.pop(0)
        now += size / rate
        flight.ended(size, started, now, arrived=True)
    assert 0.25 < sum(size for size, _ in queue) / rate < 0.7
    assert flight.request_size == (512 * KIB if rate < 100 * MIB else 4 * MIB)

"""How much a fill may ask for, as plain code."""

import pytest

from stager.reading.ahead import Demand
from stager.reading.fill import Flight
from stager.units import KIB, MIB


@pytest.mark.parametrize(("files", "allowed"), [(10, 0), (32, 0), (33, 1600), (42, 16_000)])
def test_demand_grows_with_the_files_that_are_read_past_a_glance(files, allowed):
    demand = Demand(100)
    for position in [*range(files), *range(files)]:
        demand.read(position, 100)
    assert demand.allowed == allowed


def test_files_that_an_order_foretold_make_no_demand():
    demand = Demand(100)
    for position in range(100):
        demand.foretold(position)
        demand.read(position, 100)
    assert demand.allowed == 0


@pytest.mark.parametrize("rate", [12 * MIB, 1000 * MIB])
def test_the_queue_on_a_link_settles_near_half_a_second(rate):
    flight, queue, now = Flight(), [], 0.0
    while now < 5:
        while flight.has_room:
            queue.append((flight.request_size, now))
            flight.started(flight.request_size)
        size, started = queue.pop(0)
        now += size / rate
        flight.arrived(size, started, now)
    assert 0.25 < sum(size for size, _ in queue) / rate < 0.7
    assert flight.request_size == (512 * KIB if rate < 100 * MIB else 4 * MIB)

"""Whole worlds drawn at random, so that the pacer is not fitted to a list of them."""

import math
import random
from dataclasses import replace
from statistics import mean

import pytest

from stager.engine.pacer import DEFAULT_CONCURRENCY
from stager.storage.base import Limit
from stager.units import KIB
from tests.harness.virtual_cluster import World, simulate

SECONDS = 25  # of each world; the next one follows in mid-run
MOST_REQUESTS = 500  # a second, which keeps the test quick


def between(chance, low, high):
    return math.exp(chance.uniform(math.log(low), math.log(high)))


def draw(chance, nodes, start):
    sizes = chance.choice([[4 * KIB], [128 * KIB], [4 * KIB] * 9 + [512 * KIB], [1024 * KIB]])
    world = World(
        start=start,
        kind=chance.choice(list(Limit)),
        burst=between(chance, 0.05, 1),
        noise=chance.choice([0, between(chance, 0.005, 0.1)]),
        latency=between(chance, 0.005, 0.25),
        tail_share=chance.choice([0, between(chance, 0.001, 0.05)]),
        tail_latency=between(chance, 0.2, 1.5),
        sizes=sizes,
        connection=chance.choice([math.inf, between(chance, 1e6, 2e7)]),
    )
    requests = between(chance, 25 * nodes, MOST_REQUESTS)
    # Files of unknown size cannot be spaced out, so they overrun an allowance of only a few.
    is_tight = world.burst * requests * mean(sizes) < 8 * max(sizes)
    world = replace(world, sizes_known=chance.random() < 0.5 or is_tight)
    if chance.random() < 0.25:
        return replace(world, link=requests * mean(sizes) / nodes)
    return replace(world, limit=requests * (mean(sizes) if world.kind is Limit.BANDWIDTH else 1))


def allowed(world, nodes):
    """Bytes a second, for clients that knew the world."""
    size = mean(world.sizes)
    seconds = world.latency + world.tail_share * world.tail_latency + size / world.connection
    in_flight = nodes * DEFAULT_CONCURRENCY * (1 - world.noise) * size / seconds
    limit = world.limit * (1 if world.kind is Limit.BANDWIDTH else size)
    return min(in_flight, limit, nodes * world.link)


def shares_of_what_is_allowed(seed):
    chance = random.Random(seed)
    nodes = chance.choice([1, 1, 3, 8])
    worlds = [draw(chance, nodes, start) for start in (0, SECONDS)]
    outcome = simulate(worlds, nodes, 2 * SECONDS, stagger=chance.uniform(0, 2), seed=seed)
    return [
        outcome.byte_rate(world.start, world.start + SECONDS) / allowed(world, nodes)
        for world in worlds
    ]


@pytest.mark.parametrize("seed", range(16))
def test_throughput_is_at_least_half_of_what_the_world_allows(seed):
    assert min(shares_of_what_is_allowed(seed)) >= 0.5

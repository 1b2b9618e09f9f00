"""The real pacer against a modelled account. No test here sleeps."""

import pytest

from stager.engine.pacer import DEFAULT_CONCURRENCY, Pacer
from stager.storage.base import Cause, Limit, RequestError
from stager.units import KIB, MIB
from tests.harness.virtual_cluster import World, simulate


@pytest.mark.parametrize("limit", [50, 300, 1000])
def test_one_client_uses_its_limit_with_few_refusals(limit):
    outcome = simulate(World(limit=limit), 1, 20)
    assert outcome.rate(0, 20) >= 0.95 * limit
    assert outcome.refused_share <= 0.05


@pytest.mark.parametrize("kind", [Limit.REQUESTS, Limit.UNSTATED])
@pytest.mark.parametrize(("limit", "nodes", "stagger"), [(300, 8, 0.5), (800, 8, 2), (1600, 24, 0)])
def test_a_crowd_shares_a_limit(limit, nodes, stagger, kind):
    outcome = simulate(World(limit=limit, kind=kind), nodes, 20, stagger=stagger)
    assert outcome.rate(0, 20) >= 0.95 * limit
    assert outcome.refused_share <= 0.1
    assert outcome.shares[0] >= 1 / 3


def test_a_crowd_with_few_requests_each_does_not_take_its_own_refusals_for_noise():
    outcome = simulate(World(limit=50), 8, 30)
    assert outcome.rate(0, 30) >= 0.95 * 50
    assert outcome.refused_share <= 0.3


@pytest.mark.parametrize(("skew", "date_lag"), [(5, 0), (600, 1), (0.01, 1)])
def test_a_crowd_needs_neither_good_clocks_nor_exact_dates(skew, date_lag):
    outcome = simulate(World(limit=300, date_lag=date_lag), 8, 25, skew=skew)
    assert outcome.rate(0, 25) >= 0.95 * 300
    assert outcome.refused_share <= 0.1


@pytest.mark.parametrize("seed", range(8))
def test_light_noise_does_not_hold_the_rate_where_a_past_limit_left_it(seed):
    worlds = [World(limit=30), World(start=15, limit=200, noise=0.01)]
    assert simulate(worlds, 1, 40, seed=seed).rate(15, 40) >= 200 / 2


def test_replies_that_were_far_larger_than_guessed_do_not_stop_the_next_for_long():
    pacer = Pacer(clock_offset=0)
    pacer.observe(0, 0, 0, False)
    for _ in range(200):
        pacer.start(0.5, KIB)
    for _ in range(50):
        pacer.failed()
        error = RequestError(Cause.THROTTLED, "", limit=Limit.BANDWIDTH)
        pacer.throttled(0.6, 0.5, KIB, error, "", True)
    for _ in range(150):
        pacer.succeeded(1, 0.5, KIB, 8 * MIB, "")
    assert 1 < pacer.free_at < 2


@pytest.mark.parametrize(("size", "nodes"), [(128 * KIB, 1), (128 * KIB, 8), (MIB, 1)])
def test_a_limit_on_bandwidth_is_found_too(size, nodes):
    outcome = simulate(World(limit=60 * MIB, kind=Limit.BANDWIDTH, sizes=[size]), nodes, 25)
    assert outcome.byte_rate(0, 25) >= 0.95 * 60 * MIB
    assert outcome.refused_share <= (0.05 if nodes == 1 else 0.1)


@pytest.mark.parametrize("seed", range(2))
def test_refusals_behind_large_files_are_not_taken_for_noise(seed):
    sizes = [4 * KIB] * 20 + [8 * MIB]
    world = World(limit=50 * MIB, kind=Limit.BANDWIDTH, sizes=sizes, sizes_known=True)
    outcome = simulate(world, 1, 40, seed=seed)
    assert outcome.byte_rate(0, 40) >= 0.9 * world.limit
    assert outcome.refused_share <= 0.15


@pytest.mark.parametrize(("before", "after"), [(200, 1000), (1000, 200)])
def test_a_limit_that_moves_is_followed(before, after):
    outcome = simulate([World(limit=before), World(start=6, limit=after)], 1, 20)
    assert outcome.rate(15, 20) >= 0.9 * after
    assert outcome.refused_share <= 0.05


@pytest.mark.parametrize("noise", [0.005, 0.03, 0.1])
@pytest.mark.parametrize("kind", [Limit.REQUESTS, Limit.UNSTATED])
def test_refusals_at_random_cost_little(noise, kind):
    def rate(share):
        pacer = Pacer(32, clock_offset=noise * 10)
        return simulate(World(noise=share, kind=kind), [pacer], 4).rate(0, 4)

    assert rate(noise) >= 0.7 * rate(0)


@pytest.mark.parametrize("rival", [450, 1200])
def test_a_client_that_never_backs_off_does_not_get_everything(rival):
    assert simulate(World(limit=300, rival=rival), 1, 25).rate(0, 25) >= 300 / 4


@pytest.mark.parametrize("seed", range(5))
def test_half_of_an_even_share_is_won_soon_beside_such_a_client(seed):
    assert simulate(World(limit=200, rival=800), 1, 15, seed=seed).rate(0, 15) >= 200 / 4


def test_an_outage_meets_few_requests_and_speed_returns_after_it():
    worlds = [World(limit=500), World(start=3, noise=1), World(start=33, limit=500)]
    outcome = simulate(worlds, 1, 38)
    # A window of requests, each tried every few seconds.
    refused = sum(outcome.refused[second] for second in range(23, 33))
    assert refused / 10 <= DEFAULT_CONCURRENCY / 2
    assert outcome.rate(36, 38) >= 400


@pytest.mark.parametrize(
    "world",
    [
        World(link=2e6, latency=0.08, sizes=[4 * KIB] * 20 + [500_000]),
        World(link=2e6, latency=0.08, sizes=[8 * MIB]),
        World(link=5e7, connection=2e6, sizes=[4 * KIB] * 20 + [8 * MIB]),
    ],
    ids=["slow link", "slow link and large files", "capped connections"],
)
def test_the_link_is_filled(world):
    assert simulate(world, 1, 20).byte_rate(0, 20) >= 0.85 * world.link


def test_the_window_shrinks_when_the_link_slows_down():
    fast = World(latency=0.25, sizes=[100_000])
    slow = World(start=6, link=2e6, latency=0.25, sizes=[100_000])
    pacer, windows = Pacer(), []
    observe = pacer.observe
    pacer.observe = lambda *args: (observe(*args), windows.append(pacer.window))
    outcome = simulate([fast, slow], [pacer], 90)
    assert max(windows) == 256
    assert sorted(windows[-100:])[50] <= 64
    assert outcome.byte_rate(30, 90) >= 0.85 * slow.link


def test_the_users_own_ceilings_hold():
    assert 190 <= simulate(World(), [Pacer(max_requests=200)], 10).rate(0, 10) <= 201
    by_bytes = simulate(World(sizes=[MIB]), [Pacer(max_bandwidth=10 * MIB)], 10)
    assert 9 <= by_bytes.rate(2, 10) <= 10.2


def test_a_ceiling_on_bandwidth_holds_when_larger_files_follow_a_cut():
    worlds = [World(limit=MIB, kind=Limit.BANDWIDTH), World(start=10, sizes=[8 * MIB])]
    outcome = simulate(worlds, [Pacer(max_bandwidth=10 * MIB)], 40)
    assert 9 * MIB <= outcome.byte_rate(10, 40) <= 10.5 * MIB


def test_a_ceiling_outlasts_an_outage():
    worlds = [World(), World(start=1, noise=1), World(start=5)]
    assert 150 <= simulate(worlds, [Pacer(max_requests=200)], 12).rate(7, 12) <= 201


@pytest.mark.parametrize(("refused_folders", "slowed"), [({3}, False), (range(4), True)])
def test_a_hot_range_of_names_does_not_slow_the_others(refused_folders, slowed):
    pacer = Pacer(clock_offset=0)
    pacer.observe(0, 0, 0, False)
    for number in range(400):
        now, folder = number / 1000, number % 4
        name = f"/data/{folder}/{number}"
        pacer.start(now, KIB)
        # Both cases refuse one request in three, or nearly.
        if folder in refused_folders and (not slowed or number % 3 == 0):
            pacer.failed()
            pacer.throttled(now, now, KIB, RequestError(Cause.THROTTLED, ""), name, True)
        else:
            pacer.succeeded(now, now, KIB, KIB, name)
    assert (pacer.requests.rate < 1000) == slowed

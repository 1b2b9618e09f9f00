import time

import pytest

from stager.simulator.network import Link
from stager.simulator.service import TokenBucket


@pytest.mark.parametrize("cost", [1, 250])
def test_a_bucket_admits_its_rate_and_one_burst(cost):
    bucket, spent = TokenBucket(), 0
    for millisecond in range(10_000):
        if bucket.has_room(300, 0.25, millisecond / 1000):
            bucket.spend(cost)
            spent += cost
    assert spent == pytest.approx(3075, abs=cost + 1)


def test_a_link_is_shared():
    link = Link()
    delays = [link.delay(100, 100, now=50) for _ in range(3)]
    assert delays == pytest.approx([1, 2, 3], abs=0.01)


@pytest.mark.parametrize(
    ("limit", "cause"), [("request_limit", b"Operations per second"), ("egress_limit", b"Egress")]
)
def test_account_limits_refuse_until_lifted(sim, fetch, limit, cause):
    sim.put("a", b"data")
    sim.configure(**{limit: 0.001}, retry_after=2)
    assert fetch(sim.url("a")).status == 200
    refused = fetch(sim.url("a"))
    assert (refused.status, refused.getheader("x-ms-error-code")) == (503, "ServerBusy")
    assert refused.getheader("Retry-After") == "2"
    assert cause + b" is over the account limit" in refused.read()
    sim.configure(**{limit: None})
    assert fetch(sim.url("a")).status == 200
    stats = sim.stats
    assert (stats.get, stats.throttled, stats.bytes_sent, stats.connections) == (3, 1, 8, 3)
    sim.reset_stats()
    assert (sim.stats.requests, sim.log) == (0, [])


@pytest.mark.parametrize(
    "setting", [{"latency": 0.2}, {"connection_speed": 50_000}, {"link_speed": 100_000}]
)
def test_latency_and_links_slow_down_without_refusing(sim, fetch, setting):
    sim.put("a", bytes(10_000))
    sim.configure(**setting)
    began = time.monotonic()
    replies = [fetch(sim.url("a")) for _ in range(2)]
    assert [len(reply.read()) for reply in replies] == [10_000, 10_000]
    assert time.monotonic() - began > 0.18


def test_a_partition_refuses_only_its_own_names(sim, fetch):
    sim.put_all({"hot/a": b"", "hot/b": b"", "cold/a": b""})
    sim.configure(partition_limits={"hot/": 0.001})
    replies = [fetch(sim.url(name)) for name in ("hot/a", "cold/a", "hot/b", "cold/a")]
    assert [reply.status for reply in replies] == [200, 200, 503, 200]
    assert b"account limit" not in replies[2].read()


def test_replies_in_the_tail_are_late(sim, fetch):
    sim.put("a", b"")
    sim.configure(tail_share=1, tail_latency=0.2)
    began = time.monotonic()
    assert fetch(sim.url("a")).status == 200
    assert time.monotonic() - began > 0.18


def test_mistaken_settings_are_refused(sim):
    with pytest.raises(ValueError, match="request_limit must be above zero"):
        sim.configure(request_limit=0)
    with pytest.raises(AttributeError):
        sim.latency = 1

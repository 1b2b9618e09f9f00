"""The command against a simulator that throttles. Shares of refusals are for the virtual clock."""

from stager.simulator import GeneratedBlobs
from stager.units import KIB
from tests.harness import tree, wait_until


def listed(tmp_path, blobs):
    (tmp_path / "names.txt").write_text("\n".join(blobs.names()))
    return "--files", tmp_path / "names.txt"


def contents(blobs):
    return {name: blobs.content(name) for name in blobs.names()}


def test_eight_processes_share_a_limit_and_all_finish(stager, simulate, tmp_path):
    blobs = GeneratedBlobs(60, 100)
    sim = simulate(blobs, request_limit=0.001)
    files = listed(tmp_path, blobs)
    runs = [
        stager.start("download", sim.url(), tmp_path / str(n), *files, "--json") for n in range(8)
    ]
    wait_until(lambda: sim.stats.throttled)  # so that there are refusals however slow the machine
    sim.configure(request_limit=500, burst=0.05)
    reports = [run.finish().json for run in runs]
    assert all(tree(tmp_path / str(n)) == contents(blobs) for n in range(8))
    # A request that was made again because a starved simulator was silent never sees its refusal.
    unseen = sim.stats.throttled - sum(report["throttled"] for report in reports)
    assert 0 <= unseen < sim.stats.throttled


def test_a_limit_on_bandwidth_is_waited_out(stager, simulate, tmp_path):
    blobs = GeneratedBlobs(60, 64 * KIB)
    sim = simulate(blobs, egress_limit=1)
    run = stager.start("download", sim.url(), tmp_path / "out", *listed(tmp_path, blobs))
    wait_until(lambda: sim.stats.throttled)
    sim.configure(egress_limit=4 << 20)
    run.finish()
    assert tree(tmp_path / "out") == contents(blobs)


def test_retry_after_is_honoured(stager, sim, tmp_path):
    sim.put("a", b"1")
    sim.fail("a", status=503, times=1, headers={"Retry-After": "2"})
    stager("download", sim.url(), tmp_path, "--files", "-", input="a")
    refused, repeated = sim.log
    assert repeated.time - refused.time >= 2


def test_own_ceilings_are_never_exceeded(stager, simulate, tmp_path):
    blobs = GeneratedBlobs(60, 64 * KIB)
    sim = simulate(blobs)
    for flag, value in (("--max-requests", 40), ("--max-bandwidth", "2560K")):
        sim.reset_stats()
        stager("download", sim.url(), tmp_path / flag, *listed(tmp_path, blobs), flag, value)
        # The first few may be held up on their way, which would shorten the span.
        assert sim.log[-1].time - sim.log[0].time >= 40 / 40


def test_requests_are_spread_over_the_name_range(stager, simulate, tmp_path):
    blobs = GeneratedBlobs(900, 10)
    sim = simulate(blobs)
    stager("download", sim.url(), tmp_path / "out", *listed(tmp_path, blobs))
    assert {blobs.index(request.name) // 100 for request in sim.log[:100]} == set(range(9))

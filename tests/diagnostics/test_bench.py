"""Real runs are held to what a busy machine cannot change. Verdicts come from given trials."""

import os
import subprocess
import sys

import pytest

from stager.diagnostics.bench import diagnose
from stager.diagnostics.trial import Trial
from stager.simulator import GeneratedBlobs
from stager.units import KIB, MIB
from tests.harness.slow_disk import WRITE_SECONDS

BLOBS = GeneratedBlobs(400, 16 * KIB)


@pytest.fixture
def bench(stager, tmp_path):
    def run(sim, *flags, dest=tmp_path, **options):
        command = ["bench", sim.url(), "--seconds", 6, "--dest", dest, "--json", *flags]
        report = stager(*command, **options).json
        assert not os.listdir(dest)
        assert {request.method for request in sim.log} == {"GET"}
        return report

    return run


def test_a_sweep_reports_its_trials(bench, simulate):
    report = bench(simulate(BLOBS, latency=0.2), "--concurrency", 16)
    assert (report["files"], report["bytes"], report["counted"]) == (400, 400 * 16 * KIB, True)
    assert report["estimated_seconds"] >= 400 / 16 * 0.2 * 0.9
    assert all(200 <= trial["p50_ms"] <= trial["p99_ms"] for trial in report["trials"])
    swept = {
        (trial["concurrency"], trial["processes"], trial["disk"]) for trial in report["trials"]
    }
    assert {(1, 1, False), (4, 1, False), (16, 1, False)} < swept
    assert any(disk for *_, disk in swept)
    assert any(processes > 1 for _, processes, _ in swept) == (len(os.sched_getaffinity(0)) > 1)


def trial(concurrency, ms, *, disk=False, cpu_share=0.1, throttled_share=0):
    rate = concurrency * 1000 / ms
    speeds = dict.fromkeys(["files_per_second", "mib_per_second", "requests_per_second"], rate)
    times = dict.fromkeys(["p50_ms", "p90_ms", "p99_ms"], ms)
    shares = {"throttled_share": throttled_share, "cpu_share": cpu_share}
    counts = {"concurrency": concurrency, "processes": 1, "requests": 100, "bytes": 100 * MIB}
    return Trial(disk=disk, **speeds, **times, **shares, **counts)


@pytest.mark.parametrize(
    ("wide_ms", "disk_ms", "seen", "bottleneck", "flags"),
    [
        (210, 210, {}, "latency", ["--concurrency"]),
        (800, 800, {}, "network", ["--concurrency"]),
        (210, 800, {}, "disk", []),
        (210, 800, {"cpu_share": 0.95}, "cpu", ["--processes"]),
        (800, 800, {"throttled_share": 0.05}, "account limit", ["--max-requests"]),
        (210, 800, {"throttled_share": 0.05}, "disk", []),
    ],
)
def test_the_verdict(wide_ms, disk_ms, seen, bottleneck, flags):
    trials = [trial(1, 200), trial(16, wide_ms, **seen), trial(16, disk_ms, disk=True, **seen)]
    found = diagnose(trials, capped=False, on_bandwidth=False, checksum=True)
    assert (found.bottleneck, found.flags[:1]) == (bottleneck, flags)


@pytest.mark.parametrize(
    ("limit", "flag"),
    [({"request_limit": 60}, "--max-requests"), ({"egress_limit": MIB}, "--max-bandwidth")],
)
def test_an_account_limit(bench, simulate, limit, flag):
    report = bench(simulate(BLOBS, latency=0.01, **limit))
    # A disk that is busy with other work is rightly named first.
    verdict = (report["bottleneck"], report["suggested_flags"][:1])
    assert verdict in [("account limit", [flag]), ("disk", [])]
    assert any(trial["throttled_share"] for trial in report["trials"])


def test_the_network(bench, simulate):
    report = bench(simulate(BLOBS, link_speed=MIB), "--concurrency", 16, "--take", 50)
    assert all(trial["mib_per_second"] < 1.5 for trial in report["trials"])
    assert not any(trial["throttled_share"] for trial in report["trials"])


def test_the_cpu(bench, simulate):
    core = {min(os.sched_getaffinity(0))}

    def starve():
        os.sched_setaffinity(0, core)
        os.nice(3)

    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as rival:
        try:
            os.sched_setaffinity(rival.pid, core)
            sim = simulate(GeneratedBlobs(4, 4 * MIB, md5=True))
            trials = bench(sim, preexec_fn=starve)["trials"]
            # It never has half of the core, so this counts its waiting as well.
            assert max(trial["cpu_share"] for trial in trials) > 0.5
        finally:
            rival.kill()


def test_the_disk(bench, simulate, slow_disk):
    report = bench(simulate(BLOBS), "--concurrency", 4, dest=slow_disk[0])
    written = [trial for trial in report["trials"] if trial["disk"]]
    assert written
    assert all(trial["p50_ms"] >= 1000 * WRITE_SECONDS for trial in written)


def test_the_budget_of_bytes_holds_for_a_list_read_without_listing(stager, simulate, tmp_path):
    blobs = GeneratedBlobs(3, 64 * MIB)
    sim = simulate(blobs)
    flags = ["--files", "-", "--max-bytes", "20M", "--dest", tmp_path, "--json"]
    report = stager("bench", sim.url(permissions="r"), *flags, input="\n".join(blobs.names())).json
    assert 10 * MIB < sim.stats.bytes_sent <= 20 * MIB
    assert report["bytes"] == 3 * 64 * MIB


def test_a_simulated_run_prints_a_table_and_writes_a_page(stager, tmp_path):
    result = stager("bench", "--simulate", "--seconds", 3, "--html", "page.html", cwd=tmp_path)
    assert all(word in result.stdout for word in ("Files/s", "p99", "Bottleneck:", "simulator's"))
    assert os.listdir(tmp_path) == ["page.html"]
    assert (tmp_path / "page.html").read_text().count("<svg") == 2


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        ([], "--simulate"),
        (["--simulate", "--seconds", "0"], "--seconds"),
        (["--simulate", "--max-bytes", "lots"], "--max-bytes"),
        (["--simulate", "--dest", "/nowhere"], "--dest"),
    ],
)
def test_bad_usage(stager, flags, advice):
    assert advice in stager("bench", *flags, code=2).stderr

"""`--processes`: workers change the speed, and nothing else."""

import os
import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from stager import download
from stager.engine.workers import IdleCores, workers_wanted
from stager.units import KIB, MIB
from tests.harness import wait_until
from tests.harness.folders import (
    WorkerWait,
    assert_staged,
    has_open,
    is_running,
    key_of,
    workers_of,
    write_list,
)


@pytest.fixture
def start(stager, sim, dest):
    """Starts a download with two processes, and gives it and its worker's id."""

    def start(*flags, rules=lambda: None):
        wait = WorkerWait(sim)
        rules()
        wait.process = stager.start("download", sim.url(), dest, "--processes", 2, "--json", *flags)
        return wait.process, wait_until(lambda: wait.workers)[0]

    return start


def end_stalls(sim):
    sim.clear_faults()
    sim.stop_listening()
    sim.listen()


def bytes_written(pid):
    counts = dict(line.split(": ") for line in Path(f"/proc/{pid}/io").read_text().splitlines())
    return int(counts["wchar"])


@pytest.mark.parametrize(("count", "size"), [(200, 64 * KIB), (1, 39 * MIB)])
def test_a_worker_brings_its_share_of_the_right_bytes(start, sim, dest, count, size):
    blobs = {f"{n % 7}/{n}": random.Random(n).randbytes(size) for n in range(count)}
    sim.put_all(blobs)
    blobs["last"] = sim.put("last", b"x").data
    # The stall keeps the worker there to be looked at.
    process, worker = start("--max-bandwidth", "40M", rules=lambda: sim.fail("last", stall=True))
    wait_until(lambda: len(list(dest.glob("?/*"))) == count)
    assert bytes_written(worker) > count * size / 6
    end_stalls(sim)
    report = process.finish().json
    assert (report["processes"], report["downloaded"]) == (2, count + 1)
    assert not is_running(worker)
    assert_staged(dest, blobs)


def test_a_killed_worker_loses_nothing_and_leaves_nothing(stager, start, sim, small, dest):
    stager("download", sim.url(), dest)  # so that most files need no request
    blobs = {f"new/{n}": random.Random(n).randbytes(3 * MIB) for n in range(12)}
    sim.put_all(blobs)
    process, worker = start("--concurrency", 4, rules=lambda: sim.fail(skip=2, stall=True))
    wait_until(lambda: has_open_temporary(worker))
    os.kill(worker, signal.SIGKILL)
    end_stalls(sim)
    process.finish()
    assert_staged(dest, small | blobs)


def has_open_temporary(pid):
    return any(".stager-tmp-" in os.path.realpath(fd) for fd in Path(f"/proc/{pid}/fd").iterdir())


def test_no_worker_outlives_a_killed_parent(start, sim, small):
    process, worker = start(rules=lambda: sim.fail(skip=10, stall=True))
    wait_until(lambda: sim.stats.get > 18)
    process.kill()
    wait_until(lambda: not is_running(worker), 10)


def test_the_processes_share_one_budget(start, sim, dest):
    blobs = {str(n): b"x" for n in range(100)}
    sim.put_all(blobs)
    process, _ = start("--max-requests", 60, "--concurrency", 8)
    worker_seen = time.monotonic()
    report = process.finish().json
    later = [request.time for request in sim.log if request.time > worker_seen]
    assert len(later) - 12 < 60 * (later[-1] - worker_seen)  # 8 were on their way, and a burst
    assert report["requests"] == sim.stats.requests
    assert_staged(dest, blobs)


def test_the_processes_together_keep_to_the_concurrency(stager, sim, dest):
    sim.put_all(blobs := {str(n): b"x" for n in range(24)})
    sim.fail(delay=0.8)
    stager("download", sim.url(), dest, "--processes", 4, "--concurrency", 8)
    assert sim.stats.peak_in_flight <= 8
    assert_staged(dest, blobs)


def test_a_small_job_stays_in_one_process(stager, sim, small, dest, tmp_path):
    names = write_list(tmp_path / "list", small)
    assert stager("download", sim.url(), dest, "--files", names, "--json").json["processes"] == 1


@pytest.mark.parametrize(
    ("wanted", "most", "cpu_shares", "seconds_left", "next_wanted"),
    [
        pytest.param(0, 31, [0.99], 60, 7, id="a busy loop gets workers"),
        pytest.param(0, 31, [0.99], 1.3, 3, id="as many as the rest is worth"),
        pytest.param(0, 31, [0.5], 60, 0, id="a loop that waits for storage gets none"),
        pytest.param(0, 31, [0.99], 0.5, 0, id="a job that is nearly over gets none"),
        pytest.param(0, 0, [0.99], 60, 0, id="one core gets none"),
        pytest.param(7, 31, [0.9, 0.9, 0.95, 0.99] * 2, 60, 15, id="busy workers are doubled"),
        pytest.param(3, 5, [0.9, 0.9, 0.95, 0.99], 60, 5, id="up to the cores"),
        pytest.param(3, 31, [0.99, 0.99, 0.4, 0.4], 60, 3, id="workers with time to spare do"),
        pytest.param(3, 31, [0.99], 60, 3, id="the last ones must have started first"),
        pytest.param(1, 31, [0.99], 60, 1, id="also the very first"),
    ],
)
def test_when_auto_adds_workers(wanted, most, cpu_shares, seconds_left, next_wanted):
    assert workers_wanted(wanted, most, cpu_shares, seconds_left) == next_wanted


@pytest.mark.parametrize(
    ("idle_ticks", "free"),
    [([0, 100, 100, 100], 2), ([0, 80, 0, 100], 1), ([0, 40, 10, 100], 0), ([], 3)],
    ids=["idle", "nearly idle", "busy, but for one that is not ours", "unknown"],
)
def test_which_cores_are_free(tmp_path, monkeypatch, idle_ticks, free):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1, 2})
    statistics = tmp_path / "stat"
    statistics.write_text("")
    cores = IdleCores(statistics)
    rows = [f"cpu{n} {100 - idle} 0 0 {idle} 0 0 0 0 0 0\n" for n, idle in enumerate(idle_ticks)]
    statistics.write_text("".join(["cpu  9 0 0 999 0 0 0 0 0 0\n", *rows, "intr 5 0\n"]))
    assert cores.lately() == free


@pytest.mark.parametrize("idle", [0, 1])
def test_a_busy_loop_gets_a_worker_only_for_an_idle_core(sim, small, dest, monkeypatch, idle):
    monkeypatch.setattr("stager.engine.workers.usable_cores", lambda: 2)
    monkeypatch.setattr("stager.engine.workers.workers_wanted", lambda *_: 1)
    monkeypatch.setattr(IdleCores, "lately", lambda _: idle)
    sim.fail("0/00.bin", delay=1, times=1)
    assert download(sim.url(), dest).processes == 1 + idle


def has_connected(pid):
    """Whether it has a TCP connection, which it opens only for a job."""
    inodes = {row.split()[9] for row in Path("/proc/net/tcp").read_text().splitlines()[1:]}
    return any(has_open(pid, f"socket:[{inode}]") for inode in inodes)


def test_a_frozen_worker_is_killed_and_its_jobs_are_dealt_again(sim, small, dest, monkeypatch):
    sim.fail(status=500)
    with ThreadPoolExecutor() as pool:
        run = pool.submit(download, sim.url(), dest, files=list(small), processes=2, timeout=60)
        (worker,) = wait_until(lambda: workers_of(os.getpid()))
        wait_until(lambda: has_connected(worker))
        os.kill(worker, signal.SIGSTOP)
        with monkeypatch.context() as patch:
            patch.setattr("stager.engine.workers._FROZEN_TICKS", 5)
            wait_until(lambda: not is_running(worker))
        sim.clear_faults()
    assert run.result().downloaded == len(small)
    assert_staged(dest, small)


def test_workers_get_their_credential_from_the_parent(stager, sim, dest):
    """Its key is refused until it signs with storage's time."""
    sim.put_all(blobs := {str(n): b"x" for n in range(200)})
    flags = "--processes", 2, "--max-requests", 150, "-vv"
    process = stager.start("download", sim.url(sas=False), dest, *flags, env=key_of(sim))
    (worker,) = wait_until(lambda: workers_of(process.pid))
    wait_until(lambda: has_connected(worker) or process.poll() is not None)
    sim.configure(clock_offset=3600)
    log = process.finish().stderr
    assert sum(line.count(" get ") for line in log.splitlines() if "done in" in line) == len(blobs)
    assert_staged(dest, blobs)


@pytest.mark.parametrize(("limit", "most"), [({}, 63), ({"max_requests": 10_000}, 1)])
def test_under_a_limit_workers_only_double(sim, small, dest, monkeypatch, limit, most):
    offered = set()
    monkeypatch.setattr("stager.engine.workers.usable_cores", lambda: 64)
    monkeypatch.setattr("stager.engine.workers.workers_wanted", lambda *a: offered.add(a[1]) or 0)
    sim.fail("0/00.bin", delay=0.5, times=1)
    download(sim.url(), dest, **limit)
    assert offered == {most}

"""`stager status` and `stager cache`."""

import os
import signal
import subprocess
import sys

import pytest
from prometheus_client.parser import text_string_to_metric_families

import stager as library
from stager.reading.fuse.status import read_status
from stager.units import KIB
from tests.harness import wait_until

FILES = {f"{number}.jpg": bytes([number]) * 7 * KIB for number in range(10)}


def transfers():
    """Every test sees the machine's mounts, also those of the tests that run beside it."""
    return [job for job in library.status().jobs if job.mode != "mount"]


@pytest.mark.root
def test_status_shows_a_mount_until_it_is_dead(sim, stager, cache, tmp_path):
    sim.put_all(FILES)

    def health(node):
        return [mount.health for mount in node.mounts if mount.mountpoint == str(folder)]

    options = {"cache_dir": cache, "cache_size": "40K", "fill": True}
    with library.mount(sim.url(), tmp_path / "mount", **options) as folder:
        (folder / "3.jpg").read_bytes()
        assert health(library.status()) == ["degraded"]
        shown = stager("status", code=None).stdout
        assert f"Mount {folder}: degraded\n  10 files (70.0 KiB)" in shown
        assert "Hit rate 0% of 1 read, 7.0 KiB fetched" in shown
        assert "Fill failed. The files take 70.0 KiB, and the cache can hold 40.0 KiB" in shown
        assert f"Cache {cache}: 8.0 KiB in 1 file, default limit" in shown
        assert "sig=" not in shown
        assert "0 requests in flight, 0% throttled" in shown
        assert [job.requests > 0 for job in library.status().jobs if job.dest == str(folder)] == [1]
        os.kill(read_status(folder).pid, signal.SIGKILL)
        wait_until(lambda: health(library.status()) == ["dead"])
        assert f"Mount {folder}: dead" in stager("status", code=1).stdout


def test_clean_frees_what_is_idle_and_leaves_what_folders_share(sim, stager, cache, tmp_path):
    assert library.list_cache(cache_dir=cache).limit is None
    assert not cache.exists()
    sim.put_all(FILES)
    library.download(sim.url(), tmp_path / "dest", cache_dir=cache, hard_links=True, progress=False)
    for name in list(FILES)[:6]:
        (tmp_path / "dest" / name).unlink()
    listed = stager("cache", "list", "--cache-dir", cache, "--json").json
    assert (listed["files"], listed["idle_bytes"], listed["linked_bytes"]) == (
        10,
        72 * KIB,
        32 * KIB,
    )
    trimmed = library.clean_cache(cache_dir=cache, cache_size="96K")
    assert (trimmed.files, trimmed.freed_bytes) == (8, 24 * KIB)
    cleaned = stager("cache", "clean", "--cache-dir", cache)
    assert "Freed 48.0 KiB" in cleaned.stderr
    assert "48.0 KiB in 4 files" in cleaned.stdout


def only_job(is_wanted=lambda job: True):
    def look():
        jobs = transfers()
        return len(jobs) == 1 and is_wanted(jobs[0]) and jobs[0]

    return wait_until(look)


def test_a_download_is_shown_stuck_then_dead_until_it_is_run_again(sim, stager, home, tmp_path):
    sim.put_all(FILES)
    sim.fail("3.jpg", stall=True)
    sim.fail("4.jpg", status=503, code="ServerBusy", times=1)
    dest = tmp_path / 'a "b" \\'
    run = stager.start("download", sim.url(), dest, "--processes", 2)
    job = only_job(lambda job: job.stuck and job.in_flight and job.files == 9)
    assert (job.dest, job.pid, job.files_left, job.throttled) == (str(dest), run.pid, 1, 1)
    assert "3.jpg" in job.stuck and job.stuck_seconds >= 3 and job.throttled_share > 0
    shown = stager("status", code=None).stdout
    assert "9 files done (63.0 KiB), 1 left" in shown and "Stuck for" in shown
    (record,) = home.rglob("jobs/*/*")
    assert "sig=" not in record.read_text()

    run.kill_group()
    only_job(lambda job: job.state == "dead")
    assert f"Download {dest}: dead" in stager("status", code=1).stdout
    families = text_string_to_metric_families(stager("status", "--prometheus").stdout)
    gauges = {s.name: s.value for f in families for s in f.samples if s.labels["dest"] == str(dest)}
    assert (gauges["stager_dead"], gauges["stager_files_left"]) == (1, 1)
    sim.clear_faults()
    library.download(sim.url(), dest)
    assert not record.exists()


@pytest.mark.parametrize("command", ["upload", "publish"])
def test_an_upload_is_shown_while_it_runs(sim, stager, registry, write, command):
    sim.fail(on="put", delay=30)
    run = stager.start(command, write({"a": b"a"}), registry if command == "upload" else "photos")
    job = only_job(lambda job: job.in_flight and job.files_left is not None)  # past the listing
    assert (job.mode, job.files_left) == ("upload", 1) and "sig=" not in str(job)
    run.terminate()
    run.finish(code=None)
    assert not [job for job in transfers() if job.mode == "upload"]


def test_a_killed_save_is_shown_until_the_next_step_is_saved(sim, stager, write):
    url = sim.url("run", permissions="rlw")
    sim.fail("run/step-1/a", on="put", delay=30)
    run = stager.start("checkpoint", "save", write({"a": b"1"}, "step-1"), url)
    only_job()
    run.kill_group()
    only_job(lambda job: job.state == "dead" and job.source.endswith("step-1"))
    library.save_checkpoint(write({"a": b"2"}, "step-2"), url)
    assert not [job for job in transfers() if job.mode == "upload"]


def test_a_download_needs_no_folder_for_its_status(sim, stager, tmp_path):
    sim.put_all(FILES)
    sim.fail("3.jpg", delay=0.5)
    (tmp_path / "file").touch()
    env = {"XDG_CACHE_HOME": tmp_path / "file"}
    assert stager("download", sim.url(), tmp_path / "d", "--json", env=env).json["downloaded"] == 10


def test_an_upload_whose_passes_are_refused_is_stalled(sim, stager, write):
    def states():
        return [(job.state, bool(job.stuck)) for job in transfers()]

    upload = stager.start("upload", write({"a": b"1"}), sim.url(permissions="rwl"), "--every", 0.1)
    wait_until(sim.names)
    sim.fail(on=("put", "list", "head"), status=403, code="AuthenticationFailed")
    write({"b": b"2"})
    wait_until(lambda: states() == [("stalled", True)])
    sim.clear_faults()
    wait_until(lambda: states() == [("running", False)])
    upload.terminate()
    upload.wait()


@pytest.mark.parametrize("command", ["save", "restore", "publish"])
def test_a_job_is_shown_while_storage_has_yet_to_answer(sim, stager, write, command):
    folder, url = write({"a": b"1"}), sim.url("run", permissions="rwl")
    sim.fail(on=("list", "get", "head"), stall=True)
    words = {
        "save": ("checkpoint", "save", folder, url),
        "restore": ("checkpoint", "restore", url, folder),
        "publish": ("publish", folder, "d", "--registry", url),
    }
    job = stager.start(*words[command])
    wait_until(lambda: [each.in_flight for each in transfers()] == [1])
    wait_until(lambda: transfers()[0].stuck)
    job.kill_group()


def test_a_killed_job_is_dead_though_its_child_lives(sim, write):
    sim.fail(on="put", stall=True)
    script = """
import os, signal, sys, time, stager
stager.save_checkpoint_in_background(*sys.argv[1:])
while not any(job.mode == "upload" for job in stager.status().jobs):
    time.sleep(0.05)
if os.fork():
    os.kill(os.getpid(), signal.SIGKILL)
sys.stdin.read()
os._exit(0)
"""
    command = sys.executable, "-c", script, write({"a": b"1"}), sim.url(permissions="rwl")
    with subprocess.Popen(command, stdin=subprocess.PIPE) as job:
        job.wait()
        wait_until(lambda: [each.state for each in transfers()] == ["dead"])


@pytest.mark.parametrize("mode", ["download", pytest.param("mount", marks=pytest.mark.root)])
def test_a_hook_that_waits_to_try_again_is_stalled(sim, stager, tmp_path, mode):
    sim.fail(on=("list", "get", "head"), status=403, code="AuthorizationFailure")
    dataset = f'source = "{sim.url()}"\ndest = "data"\nmode = "{mode}"\n'
    (config := tmp_path / "node.toml").write_text(f"jitter = 0\n[[dataset]]\n{dataset}")
    hook = stager.start("hook", config)
    wait_until(lambda: "AuthorizationFailure" in stager("status", code=None).stdout)
    hook.terminate()
    hook.wait()


def test_the_rate_counts_a_reply_that_is_still_arriving(simulate, stager, tmp_path):
    sim = simulate(connection_speed=100 * KIB)
    sim.put("large", bytes(8000 * KIB))
    run = stager.start("download", sim.url(), tmp_path)
    wait_until(lambda: any(job.bytes_per_second and not job.bytes for job in transfers()))
    run.terminate()
    run.wait()

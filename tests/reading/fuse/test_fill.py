"""--fill, and who may read a mount."""

import errno
import os
import random
import shutil
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

import stager as library
from stager.reading.fuse import mount_table
from stager.reading.fuse.status import read_status
from stager.simulator import GeneratedBlobs
from tests.harness import tree, wait_until
from tests.harness.folders import disk_use
from tests.reading.fuse.support import KIB, error_of, is_running, walk

FILES = {f"d{number % 3}/{number}.jpg": bytes([number]) * 100 * KIB for number in range(10)}
LEDGER_AND_LOG = 8 * KIB


@pytest.fixture(autouse=True)
def _blobs(sim):
    sim.put_all(FILES)


def fill_ended(mnt):
    return wait_until(lambda: (state := read_status(mnt).fill) != "running" and state)


def nobody_reads(mnt):
    """By a descriptor, since the test's folders are closed to other users."""
    folder = os.open(mnt, os.O_RDONLY)
    try:
        argv = ["cat", f"/proc/self/fd/{folder}/d0/0.jpg"]
        result = subprocess.run(
            argv, user=65534, group=65534, pass_fds=[folder], capture_output=True
        )
    finally:
        os.close(folder)
    return result.stdout == FILES["d0/0.jpg"]


def test_a_filled_mount_needs_no_python_and_shows_no_stale_file(sim, mount, mnt):
    pid = mount(sim.url(), "--fill").json["pid"]
    assert fill_ended(mnt) == "bound"
    os.kill(pid, signal.SIGSTOP)
    try:
        assert walk(mnt) == set(FILES)
        assert tree(mnt) == FILES
        assert error_of((mnt / "new").touch) == errno.EROFS
        assert not nobody_reads(mnt)
    finally:
        os.kill(pid, signal.SIGCONT)
    os.kill(pid, signal.SIGTERM)
    wait_until(lambda: not is_running(pid))
    assert mount_table.own_layers(str(mnt)) == []

    sim.delete("d1/1.jpg")
    sim.reset_stats()
    pid = mount(sim.url(), "--fill").json["pid"]
    assert fill_ended(mnt) == "bound"
    assert walk(mnt) == set(FILES) - {"d1/1.jpg"}
    assert sim.stats.bytes_sent < 100 * KIB
    library.unmount(mnt)
    assert os.listdir(mnt) == []
    wait_until(lambda: not is_running(pid))


def test_allow_other_holds_before_and_after_the_fill(sim, mount, mnt, list_of):
    fault = sim.fail("d2/*", status=503)
    mount(sim.url(), "--files", list_of(FILES), "--fill", "--allow-other", umask=0o077)
    assert nobody_reads(mnt)
    wait_until(lambda: fault.hits)
    assert read_status(mnt).fill == "running"
    sim.clear_faults()
    assert fill_ended(mnt) == "bound"
    assert nobody_reads(mnt)
    assert read_status(mnt).bytes == 1000 * KIB


def test_a_fill_that_lacks_a_file_serves_the_rest_from_the_disk(sim, mount, mnt, list_of):
    mount(sim.url(), "--files", list_of([*FILES, "gone.jpg"]), "--fill", code=None)
    assert fill_ended(mnt) == "failed"
    assert read_status(mnt).failed == 1
    assert not nobody_reads(mnt)
    sim.reset_stats()
    assert {name: (mnt / name).read_bytes() for name in FILES} == FILES
    assert sim.stats.bytes_sent == 0


def test_a_fill_is_complete_without_a_name_that_may_be_missing(sim, mount, mnt, list_of):
    mount(sim.url(), "--files", list_of([*FILES, "gone.jpg"]), "--fill", "--allow-missing", "1")
    assert (fill_ended(mnt), read_status(mnt).fill_error) == ("complete", None)


def test_a_fill_never_replaces_the_version_that_the_mount_shows(sim, mount, mnt):
    sim.fail("d1/1.jpg", times=1, callback=lambda _: sim.put("d1/1.jpg", bytes(100 * KIB)))
    mount(sim.url(), "--fill", code=None)
    assert fill_ended(mnt) == "failed"
    assert error_of((mnt / "d1/1.jpg").read_bytes) == errno.ESTALE


def test_a_fill_obeys_the_cache_size(sim, mount, mnt, cache, list_of):
    for half in (list(FILES)[:5], list(FILES)[5:]):  # the second takes the first one's room
        pid = mount(sim.url(), "--files", list_of(half), "--fill", "--cache-size", "700K").json[
            "pid"
        ]
        assert fill_ended(mnt) == "bound"
        library.unmount(mnt)
        wait_until(lambda pid=pid: not is_running(pid))
        assert disk_use(cache) <= 700 * KIB + LEDGER_AND_LOG
    status = mount(sim.url(), "--fill", "--cache-size", "700K").json
    assert "can hold 700.0 KiB" in status["fill_error"]
    assert fill_ended(mnt) == "failed"
    assert tree(mnt) == FILES
    assert disk_use(cache) <= 700 * KIB + LEDGER_AND_LOG
    with open(status["log"]) as log:
        assert "Not filling" in log.read()


def test_a_copy_that_cannot_be_bound_is_served_through_fuse(sim, mount, mnt, cache):
    cache.mkdir()
    subprocess.run(["mount", "-t", "ramfs", "none", cache], check=True)  # it has no attributes
    try:
        mount(sim.url(), "--fill")
        assert fill_ended(mnt) == "complete"
        sim.stop_listening()
        assert tree(mnt) == FILES
    finally:
        subprocess.run(["umount", "--lazy", cache], check=True)


def test_a_killed_mount_whose_cache_is_deleted_is_mounted_afresh(sim, mount, mnt, cache):
    pid = mount(sim.url(), "--fill").json["pid"]
    assert fill_ended(mnt) == "bound"
    os.kill(pid, signal.SIGKILL)
    wait_until(lambda: not is_running(pid))
    shutil.rmtree(cache)
    assert read_status(mnt) is None
    assert "whose cache was deleted" in mount(sim.url(), "--fill").stderr
    assert tree(mnt) == FILES


def read_all(mnt, names, readers=8):
    with ThreadPoolExecutor(readers) as threads:
        return list(threads.map(lambda name: (mnt / name).read_bytes(), names))


def test_readers_and_the_fill_share_one_fetch_of_each_file(sim, mount, mnt, list_of):
    files = FILES | {"large": random.Random(0).randbytes(5000 * KIB)}
    sim.put_all(files)
    sim.configure(latency=0.05)
    mount(sim.url(), "--fill")
    assert read_all(mnt, reversed(files)) == list(reversed(files.values()))
    assert fill_ended(mnt) == "bound"
    assert sim.stats.bytes_sent < 6050 * KIB
    library.unmount(mnt)

    sim.put("new", bytes(100 * KIB))
    sim.reset_stats()
    mount(sim.url(), "--fill", "--files", list_of(["large", "new", "d0/0.jpg"]))
    assert fill_ended(mnt) == "bound"
    assert (mnt / "large").read_bytes() == files["large"]
    assert sim.stats.bytes_sent < 110 * KIB


def test_a_large_file_that_is_damaged_in_a_fill_is_fetched_again(sim, mount, mnt):
    sim.put("large", data := random.Random(0).randbytes(3000 * KIB))
    fault = sim.fail("large", corrupt=True, times=1)
    mount(sim.url(), "--fill")
    assert fill_ended(mnt) == "bound"
    assert fault.hits == 1
    assert (mnt / "large").read_bytes() == data


def test_an_epoch_is_noticed_and_a_glance_is_not(simulate, mount, mnt):
    sim = simulate()
    blobs = sim.generate(GeneratedBlobs(600, size=4 * KIB))
    names = random.Random(0).sample(list(blobs.names()), 600)
    mount(sim.url(), "--concurrency", 256)  # so one fetcher: a second would count reads anew
    sim.reset_stats()
    read_all(mnt, names[:10], 1)
    assert (sim.stats.get, read_status(mnt).filled) == (10, 0)
    read_all(mnt, names[10:40], 1)
    wait_until(lambda: sim.stats.get > 100)
    assert sim.stats.get < 250
    read_all(mnt, names[40:100])
    wait_until(lambda: read_status(mnt).fetched_bytes == 600 * 4 * KIB)
    before = read_status(mnt)
    assert read_all(mnt, names) == list(map(blobs.content, names))
    after = read_status(mnt)
    assert (sim.stats.get, after.misses, after.hits) == (600, before.misses, before.hits + 500)


def test_an_epoch_that_does_not_fit_the_cache_is_not_fetched_ahead(simulate, mount, mnt):
    sim = simulate()
    names = list(sim.generate(GeneratedBlobs(5000, size=4 * KIB)).names())
    mount(sim.url(), "--cache-size", "1M")
    read_all(mnt, random.Random(0).sample(names, 100))
    assert sim.stats.get < 115


def test_many_readers_are_not_held_to_the_kernel_s_twelve(simulate, mount, mnt):
    sim = simulate()
    names = list(sim.generate(GeneratedBlobs(3000, size=400 * KIB)).names())[::75]
    mount(sim.url(), "--cache-size", "1M")
    sim.fail(delay=3600)
    argv = ["sh", "-c", 'for name; do cat "$name" & done; wait', "-", *names]
    with subprocess.Popen(argv, cwd=mnt, stdout=subprocess.DEVNULL, start_new_session=True) as cats:
        try:
            wait_until(lambda: {request.name for request in sim.log} >= set(names))
        finally:
            os.killpg(cats.pid, signal.SIGKILL)
            os.kill(read_status(mnt).pid, signal.SIGTERM)

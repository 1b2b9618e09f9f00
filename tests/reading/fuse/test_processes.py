"""A mount's several processes: their deaths, their sharing of the work, and readers that wait."""

import contextlib
import errno
import os
import random
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import stager as library
from stager.reading.fuse.status import read_status
from stager.simulator import GeneratedBlobs
from tests.harness import tree, wait_until
from tests.reading.fuse import reference
from tests.reading.fuse.support import KIB, MIB, error_of, is_running

# The command as it runs on a busy machine with three cores: three servers and three fetchers.
ON_A_LARGE_MACHINE = """
from stager.reading.fuse import shared, supervisor
shared.usable_cores, supervisor._BUSY = lambda: 3, -1
supervisor.IdleCores.lately = lambda _: 3
from stager.cli.main import main
main()
"""


def children(pid):
    listed = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    return [int(child) for child in listed if is_running(child)]


@pytest.fixture
def mount_widely(mnt, cache):
    with contextlib.ExitStack() as started:

        def run(source, *flags, processes=6):
            argv = [sys.executable, "-c", ON_A_LARGE_MACHINE, "mount", source, mnt, *flags]
            argv += ["--cache-dir", cache, "--quiet"]
            process = started.enter_context(subprocess.Popen(list(map(str, argv))))
            started.callback(process.terminate)
            wait_until(lambda: process.poll() or len(children(process.pid)) == processes)
            assert process.poll() is None
            return process.pid

        yield run


def test_readers_notice_nothing_of_a_hundred_kills(sim, mount_widely, mnt, tmp_path, list_of):
    sim.put_all(files := reference.plant(tmp_path / "plain", seed=3))
    sim.configure(latency=0.01)
    supervisor = mount_widely(sim.url(), "--files", list_of(files), "--cache-size", "8M")
    done = threading.Event()

    def read(seed):
        chance = random.Random(seed)
        while not done.is_set():
            with open(mnt / (name := chance.choice(list(files))), "rb") as file:
                assert file.read() == files[name]
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            assert error_of((mnt / f"absent {chance.random()}").stat) == errno.ENOENT

    chance = random.Random(0)
    with ThreadPoolExecutor() as threads:
        readers = threads.map(read, range(4))
        try:
            for _ in range(100):
                victim = chance.choice(wait_until(lambda: children(supervisor)))
                with contextlib.suppress(ProcessLookupError):
                    os.kill(victim, signal.SIGKILL)
                time.sleep(chance.uniform(0, 0.06))
        finally:
            done.set()
        list(readers)
    reference.compare(mnt, tmp_path / "plain", seed=3)


def test_a_list_s_file_keeps_its_version_when_every_process_is_killed(sim, mount, mnt, list_of):
    sim.put_all({"a": b"one", "b": b"two"})
    supervisor = mount(sim.url(), "--files", list_of("ab")).json["pid"]
    wait_until(lambda: read_status(mnt).confirmed)
    sim.put("b", b"newer")
    for child in children(supervisor):
        os.kill(child, signal.SIGKILL)
    assert (mnt / "a").read_bytes() == b"one"
    assert error_of((mnt / "b").read_bytes) == errno.ESTALE


def test_a_dead_supervisor_gives_errors_until_the_next_mount_is_up(sim, mount, mnt):
    sim.put("a", b"one")
    supervisor = mount(sim.url()).json["pid"]
    processes = [supervisor, *children(supervisor)]
    assert os.listdir(mnt) == ["a"]
    os.kill(supervisor, signal.SIGKILL)
    wait_until(lambda: not any(map(is_running, processes)))
    assert error_of((mnt / "a").read_bytes) in (errno.ENOTCONN, errno.ECONNABORTED)
    mount(sim.url(lifetime=-60), code=3)
    assert error_of(lambda: os.listdir(mnt)) == errno.ENOTCONN
    listings, done = set(), threading.Event()

    def look():
        while not done.is_set():
            with contextlib.suppress(OSError):
                listings.add(tuple(os.listdir(mnt)))

    with ThreadPoolExecutor() as threads:
        threads.submit(look)
        try:
            mount(sim.url())
        finally:
            done.set()
    assert () not in listings
    assert tree(mnt) == {"a": b"one"}
    subprocess.run(["umount", "--lazy", mnt], check=True)
    wait_until(lambda: str(mnt) not in Path("/proc/self/mounts").read_text())


@pytest.mark.parametrize("flags", [[], ["--cache-size", "0"]])
@pytest.mark.parametrize("md5", [True, "wrong"])
def test_a_kill_in_a_large_file_does_not_spare_it_its_md5(sim, mount, mnt, flags, md5):
    sim.put("large", data := random.Random(0).randbytes(24 * MIB), md5=md5)
    supervisor = mount(sim.url(), *flags).json["pid"]
    with open(mnt / "large", "rb") as file:
        start = file.read(2 * MIB)
        for child in children(supervisor):
            os.kill(child, signal.SIGKILL)
        if md5 == "wrong":
            assert error_of(file.read) == errno.EIO
        else:
            assert start + file.read() == data


def test_a_wait_is_counted_on_after_a_kill(sim, mount, mnt):
    sim.put("a", b"one")
    supervisor = mount(sim.url()).json["pid"]
    sim.fail(stall=True)
    with subprocess.Popen(["cat", mnt / "a"]) as reader:
        try:
            wait_until(lambda: read_status(mnt).waited_seconds >= 1)
            for child in (killed := children(supervisor)):
                os.kill(child, signal.SIGKILL)
            wait_until(lambda: not any(map(is_running, killed)))
            assert wait_until(lambda: read_status(mnt)).waited_seconds >= 1
        finally:
            reader.kill()


def test_several_processes_fetch_ahead_of_a_reader_and_each_file_once(simulate, mount_widely, mnt):
    sim = simulate(latency=0.02)
    blobs = sim.generate(GeneratedBlobs(900, size=4 * KIB))
    mount_widely(sim.url())
    wait_until(lambda: read_status(mnt).fetchers == 3)
    sim.reset_stats()
    for name in list(blobs.names())[:30]:  # too few to be taken for an epoch
        assert (mnt / name).read_bytes() == blobs.content(name)
    wait_until(lambda: sim.stats.get == 900)
    assert tree(mnt) == {name: blobs.content(name) for name in blobs.names()}
    assert sim.stats.get == 900
    wait_until(lambda: read_status(mnt).fetched_bytes == 900 * 4 * KIB)


def test_the_files_ahead_are_renewed_by_reads_that_the_cache_answers(simulate, mount, mnt):
    sim = simulate()
    names = list(sim.generate(GeneratedBlobs(1500, size=KIB)).names())
    mount(sim.url(), "--cache-size", "5M", "--concurrency", 64)  # no fill, and one fetcher
    for name in names[:30]:
        (mnt / name).read_bytes()
    wait_until(lambda: read_status(mnt).fetched_bytes > 1000 * KIB)
    for name in names[30:600]:
        (mnt / name).read_bytes()
    wait_until(lambda: names[-1] in {request.name for request in sim.log})


def test_a_limit_holds_for_the_whole_mount(simulate, mount_widely, mnt):
    sim = simulate()
    names = list(sim.generate(GeneratedBlobs(150, size=KIB)).names())
    mount_widely(sim.url(), "--max-requests", 100, processes=4)
    started = time.monotonic()
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(lambda name: (mnt / name).read_bytes(), names))
    assert len(names) < 1.3 * 100 * (time.monotonic() - started)
    assert read_status(mnt).fetchers == 1


READER = """
import signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits none
try:
    open(sys.argv[1], "rb").read()
except KeyboardInterrupt:
    sys.exit(7)
"""


def test_readers_of_hung_blobs_can_be_stopped_hold_up_no_other_and_show_in_status(
    sim, stager, mount, mnt
):
    sim.put_all({"a": b"fine", "slow/1": b"1", "slow/2": bytes(3 * MIB), "z": b"fine too"})
    sim.fail("slow/*", delay=3600)
    mount(sim.url(), "--read-timeout", 3600)

    def health():
        return [m.health for m in library.status().mounts if m.mountpoint == str(mnt)]

    with contextlib.ExitStack() as started:
        readers = []
        for name in ("slow/1", "slow/2"):
            argv = [sys.executable, "-c", READER, mnt / name]
            readers.append(started.enter_context(subprocess.Popen(argv)))
            started.callback(readers[-1].kill)
            wait_until(lambda name=name: name in {request.name for request in sim.log})
        assert (mnt / "z").read_bytes() == b"fine too"
        assert health() == ["ok"]
        wait_until(lambda: health() == ["stalled"], timeout=60)
        shown = stager("status", code=1).stdout
        assert f"{read_status(mnt).waiting} reads waiting, for up to 1" in shown
        assert "Storage has not delivered 'slow/1'" in shown
        readers[0].send_signal(signal.SIGINT)
        readers[1].terminate()
        assert [reader.wait(20) for reader in readers] == [7, -signal.SIGTERM]
    wait_until(lambda: health() == ["ok"])

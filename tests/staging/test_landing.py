"""Small files land many at a time, and long replies a piece at a time."""

import asyncio
import errno
import os
import random
import threading

import pytest

from stager import CredentialError, DiskError, aio, download
from stager.staging.disk import Disk
from stager.staging.landing import Landing
from stager.staging.report import Tally
from stager.units import KIB, MIB
from tests.harness import wait_until
from tests.harness.folders import assert_staged, failures, gets, leftovers, tree, write_list

LATE = "z/late.bin"  # asked for when connections are open and storage has answered


@pytest.fixture
def many(sim):
    blobs = {f"a/{n:03}.bin": random.Random(n).randbytes(n) for n in range(200)}
    blobs[LATE] = random.Random(0).randbytes(5000)
    sim.put_all(blobs)
    return blobs


def stage(sim, dest, **options):
    return download(sim.url(), dest, concurrency=4, **options)


def test_the_report_counts_each_file_and_byte_once(sim, many, dest):
    report = stage(sim, dest)
    assert_staged(dest, many)
    assert (report.downloaded, report.bytes) == (len(many), sum(map(len, many.values())))


@pytest.mark.parametrize(
    "fault",
    [{"reset": True}, {"cut": True}, {"corrupt": True}, {"status": 500}, {"status": 503}],
    ids=str,
)
def test_a_failed_attempt_is_made_once_more(sim, many, dest, fault):
    sim.fail(LATE, **fault, times=1)
    report = stage(sim, dest)
    assert_staged(dest, many)
    assert len(gets(sim, LATE)) == 2
    assert report.throttled == (fault.get("status") == 503)


def test_a_damaged_file_is_given_up_after_three_attempts(stager, sim, many, dest, tmp_path):
    sim.fail(LATE, corrupt=True)
    names = write_list(tmp_path / "names.txt", [*many, "z/missing.bin"])
    stager("download", sim.url(), dest, "--files", names, "--concurrency", 4, code=1)
    assert failures(dest) == {LATE: "checksum", "z/missing.bin": "not_found"}
    assert len(gets(sim, LATE)) == 3


def test_a_file_that_turns_out_large_keeps_its_first_range(sim, many, large, dest):
    stage(sim, dest)
    assert_staged(dest, many | {"large": large})
    assert sorted(gets(sim, "large"))[:2] == [0, 8 * MIB]


def test_long_replies_are_whole_at_every_edge_of_a_buffer(sim, dest):
    sizes = [base + step for base in (256 * KIB, 512 * KIB, MIB, 2 * MIB) for step in (-1, 0, 1)]
    blobs = {f"{n:02}": random.Random(n).randbytes(size) for n, size in enumerate(sizes * 2)}
    sim.put_all(blobs, md5=False)  # so that no checksum mends a mistake
    cuts = sim.fail("?1", cut=True, times=1, per_name=True)
    stage(sim, dest)
    assert cuts.hits == 3
    assert_staged(dest, blobs)


@pytest.fixture
def on_threads(monkeypatch):
    """As on a slow disk."""
    monkeypatch.setattr(Disk, "is_slow", True)


@pytest.mark.parametrize(
    "fault",
    [
        {"cut": True, "at": 1300 * KIB},
        {"reset": True, "at": 700 * KIB},
        {"chunked": True},
        {"chunked": True, "cut": True, "at": 1300 * KIB},
        {"body": bytes(2 * MIB)},
        {"body": bytes(MIB)},
    ],
    ids=["cut", "reset", "chunked", "chunked and cut", "too long", "too short"],
)
def test_a_bad_long_reply_spoils_no_file_while_threads_write(sim, dest, on_threads, fault):
    blobs = {f"{n:02}": random.Random(n).randbytes(1500 * KIB + n) for n in range(16)}
    sim.put_all(blobs, md5=False)
    rule = sim.fail("1?", **fault, times=1, per_name=True)
    stage(sim, dest)
    assert rule.hits == 6
    assert_staged(dest, blobs)


def test_a_write_that_fails_on_a_thread_fails_its_file(sim, many, dest, on_threads):
    (dest / LATE / "in the way").mkdir(parents=True)
    assert stage(sim, dest).downloaded == len(many) - 1
    assert failures(dest) == {LATE: "collision"}


def test_a_refused_credential_ends_the_run(sim, many, dest):
    sim.fail(LATE, status=403, code="AuthenticationFailed")
    with pytest.raises(CredentialError):
        stage(sim, dest)


@pytest.mark.parametrize(
    ("owner", "method"), [(Tally, "add"), (Tally, "merge"), (Landing, "_write_all")]
)
def test_an_exception_anywhere_ends_the_run(sim, many, dest, monkeypatch, owner, method):
    def failing(*_):
        raise MemoryError

    monkeypatch.setattr(owner, method, failing)
    with pytest.raises(MemoryError):
        stage(sim, dest, timeout=20)


def test_a_program_can_end_while_a_thread_writes(sim, many, dest, on_threads, monkeypatch):
    """`asyncio.run` then cancels every task, and waits for them."""
    write, holding, may_write = os.pwrite, threading.Event(), threading.Event()

    def held_write(*args):
        if threading.current_thread() is not threading.main_thread():  # the loop writes its status
            holding.set()
            may_write.wait()
        return write(*args)

    monkeypatch.setattr(os, "pwrite", held_write)

    async def play():
        run = asyncio.create_task(aio.download(sim.url(), dest, concurrency=4))
        while not (holding.is_set() or run.done()):
            await asyncio.sleep(0.01)
        for task in asyncio.all_tasks() - {asyncio.current_task()}:
            task.cancel()
        ended_early, _ = await asyncio.wait([run], timeout=0.1)
        may_write.set()
        await asyncio.wait([run], timeout=60)
        assert not ended_early  # or a late write could land on the bytes of the next run
        assert run.cancelled()

    asyncio.run(play())
    assert not leftovers(dest)


@pytest.mark.parametrize("room", [3, 60])
def test_a_torn_record_ends_the_run_though_space_comes_back(sim, many, dest, monkeypatch, room):
    """A record that followed it would be joined to it, and its file would land unrecorded."""
    write, name_all = os.write, Landing._name_all

    def on_a_full_disk(*args):
        with monkeypatch.context() as patch:
            patch.setattr(os, "write", lambda fd, data: write(fd, data[:room]))
            monkeypatch.setattr(Landing, "_name_all", name_all)
            return name_all(*args)

    monkeypatch.setattr(Disk, "is_slow", False)
    monkeypatch.setattr(Landing, "_name_all", on_a_full_disk)
    with pytest.raises(DiskError, match="No space left"):
        stage(sim, dest, processes=1)
    landed = len(tree(dest))
    assert stage(sim, dest).downloaded == len(many) - landed
    assert_staged(dest, many)


@pytest.mark.parametrize("size", [100, 2 * MIB])
def test_a_file_that_fails_to_close_gets_no_name(sim, dest, monkeypatch, size):
    """A network filesystem tells of a full disk only then."""
    close = os.close

    def failing_close(fd):
        name = os.readlink(f"/proc/self/fd/{fd}")
        close(fd)
        if name.startswith(f"{dest}/a/"):
            raise OSError(errno.EDQUOT, "over the quota")

    sim.put("a/file", bytes(size))
    monkeypatch.setattr(os, "close", failing_close)
    with pytest.raises(DiskError, match="over the quota"):
        stage(sim, dest)
    assert (tree(dest), leftovers(dest)) == ({}, [])


def test_the_temporary_files_of_a_killed_run_go_wherever_they_lie(stager, sim, dest):
    blobs = {"a/b/long": random.Random(0).randbytes(3 * MIB)}
    sim.put_all(blobs)
    sim.fail(stall=True, at=2 * MIB, times=1)
    process = stager.start("download", sim.url(), dest)
    wait_until(lambda: list(dest.glob("a/b/.stager-tmp-*")))
    process.kill_group()
    (dest / "a/.stager-tmp-0badf00d-7").write_bytes(b"of a run that has a/ as its DEST")
    stager("download", sim.url(), dest)
    assert leftovers(dest) == [".stager-tmp-0badf00d-7"]
    assert tree(dest) == blobs

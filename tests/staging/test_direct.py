"""Once a run is under way, small files land without a task and long replies bypass the parser."""

import asyncio
import errno
import os
import random
import threading

import pytest

from harness.folders import assert_staged, failures, gets, tree, write_list
from stager import CredentialError, DiskError, aio, download, publish
from stager.destination.folder import JOURNAL, Folder
from stager.staging.direct import DirectFetcher
from stager.staging.disk import Disk
from stager.staging.landing import FileSink, RangeWriter
from stager.staging.report import Tally
from stager.staging.transfer import Transfer
from stager.units import KIB, MIB

LATE = "z/late.bin"  # asked for when connections are open and storage has answered


@pytest.fixture
def many(sim):
    blobs = {f"a/{n:03}.bin": random.Random(n).randbytes(n) for n in range(200)}
    blobs[LATE] = random.Random(0).randbytes(5000)
    sim.put_all(blobs)
    return blobs


@pytest.fixture
def in_tasks(monkeypatch):
    """The files that a task fetched, each with whether its first attempt was made without one."""
    seen, fetch = {}, Transfer.fetch

    def spy(self, entry, have_etag, opened=None):
        seen[entry.path] = opened is not None
        return fetch(self, entry, have_etag, opened)

    monkeypatch.setattr(Transfer, "fetch", spy)
    return seen


def stage(sim, dest, **options):
    return download(sim.url(), dest, concurrency=4, **options)


def test_a_plain_success_needs_no_task(sim, many, dest, in_tasks):
    report = stage(sim, dest)
    assert_staged(dest, many)
    assert (report.downloaded, report.bytes) == (len(many), sum(map(len, many.values())))
    assert len(in_tasks) < len(many) / 4


@pytest.mark.parametrize(
    "fault",
    [{"reset": True}, {"cut": True}, {"corrupt": True}, {"status": 500}, {"status": 503}],
    ids=str,
)
def test_a_failed_first_attempt_is_handed_to_the_retry_loop(sim, many, dest, in_tasks, fault):
    sim.fail(LATE, **fault, times=1)
    report = stage(sim, dest)
    assert_staged(dest, many)
    assert in_tasks[LATE]
    assert len(gets(sim, LATE)) == 2
    assert report.throttled == (fault.get("status") == 503)


def test_the_first_attempt_counts_towards_giving_up(stager, sim, many, dest, tmp_path):
    sim.fail(LATE, corrupt=True)
    names = write_list(tmp_path / "names.txt", [*many, "z/missing.bin"])
    stager("download", sim.url(), dest, "--files", names, "--concurrency", 4, code=1)
    assert failures(dest) == {LATE: "checksum", "z/missing.bin": "not_found"}
    assert len(gets(sim, LATE)) == 3


def test_a_file_that_turns_out_large_keeps_its_first_range(sim, many, large, dest, in_tasks):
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
    monkeypatch.setattr(Disk, "wants_thread", lambda *_: True)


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


def test_a_write_that_fails_on_a_thread_fails_its_file(sim, many, dest, on_threads, in_tasks):
    (dest / LATE / "in the way").mkdir(parents=True)
    assert stage(sim, dest).downloaded == len(many) - 1
    assert in_tasks[LATE]
    assert failures(dest) == {LATE: "collision"}


def test_a_refused_credential_ends_the_run(sim, many, dest, in_tasks):
    sim.fail(LATE, status=403, code="AuthenticationFailed")
    with pytest.raises(CredentialError):
        stage(sim, dest)
    assert in_tasks[LATE]


@pytest.mark.parametrize(("owner", "method"), [(Tally, "add"), (DirectFetcher, "start")])
def test_an_exception_in_a_callback_ends_the_run(sim, many, dest, monkeypatch, owner, method):
    usual = getattr(owner, method)

    def failing(*args):
        if asyncio.current_task() is None:
            raise MemoryError
        return usual(*args)

    monkeypatch.setattr(owner, method, failing)
    with pytest.raises(MemoryError):
        stage(sim, dest, timeout=20)


def test_a_program_can_end_while_a_thread_writes(sim, many, dest, on_threads, monkeypatch):
    """`asyncio.run` then cancels every task, and waits for them."""
    write_whole, write = FileSink.write_whole, os.pwritev
    holding, may_write = threading.Event(), threading.Event()

    def hold(*args):
        holding.set()
        write_whole(*args)

    def held_write(*args):
        if holding.is_set():
            may_write.wait()
        return write(*args)

    monkeypatch.setattr(FileSink, "write_whole", hold)
    monkeypatch.setattr(os, "pwritev", held_write)

    async def play():
        run = asyncio.create_task(aio.download(sim.url(), dest, concurrency=4))
        while not (holding.is_set() or run.done()):
            await asyncio.sleep(0.01)
        for task in asyncio.all_tasks() - {asyncio.current_task()}:
            task.cancel()
        may_write.set()
        await asyncio.wait([run], timeout=60)
        assert run.cancelled()

    asyncio.run(play())


@pytest.mark.parametrize("room", [3, 60])
def test_a_torn_record_ends_the_run_though_space_comes_back(sim, many, dest, monkeypatch, room):
    """A record that followed it would be joined to it, and its file would land unrecorded."""
    write, land_all = os.write, RangeWriter.land_all

    def on_a_full_disk(*args):
        with monkeypatch.context() as patch:
            patch.setattr(os, "write", lambda fd, data: write(fd, data[:room]))
            monkeypatch.setattr(RangeWriter, "land_all", land_all)
            return land_all(*args)

    monkeypatch.setattr(Disk, "wants_thread", lambda *_: False)
    monkeypatch.setattr(RangeWriter, "land_all", on_a_full_disk)
    with pytest.raises(DiskError, match="No space left"):
        stage(sim, dest, processes=1)
    landed = len(tree(dest))
    assert stage(sim, dest).downloaded == len(many) - landed
    assert_staged(dest, many)


def test_a_batch_that_fails_to_close_leaves_nothing_open_or_behind(dest, monkeypatch):
    """A network filesystem tells of a full disk only then."""
    folder, opened, close = Folder(str(dest)), [], os.close
    writer, open_file = RangeWriter(folder, checksum=True), folder.open

    def noting_open(*args):
        opened.append(open_file(*args))
        return opened[-1]

    def failing_close(fd):
        close(fd)
        if fd in opened:
            opened.remove(fd)
            raise OSError(errno.EDQUOT, "over the quota")

    with monkeypatch.context() as patch:
        patch.setattr(folder, "open", noting_open)
        patch.setattr(os, "close", failing_close)
        assert writer.land_all([(name, [b"x"], 1, "origin", "0x1", "") for name in "abc"]) == 0
    writer.close()
    folder.close()
    assert not opened
    assert os.listdir(dest) == [JOURNAL]


def test_batches_shrink_when_few_files_may_be_open(registry, write, dest, monkeypatch):
    """Or the threads that unpack would use them all up, and packs would be fetched many times."""
    given, sizes = {f"{n:02}": bytes([n]) * 100 for n in range(40)}, []
    publish(write(given), "photos", pack=True)
    land_all, sysconf = RangeWriter.land_all, os.sysconf

    def spy(self, files):
        sizes.append(len(files))
        return land_all(self, files)

    monkeypatch.setattr(RangeWriter, "land_all", spy)
    monkeypatch.setattr(os, "sysconf", lambda key: 128 if key == "SC_OPEN_MAX" else sysconf(key))
    download("photos:1", dest)
    assert_staged(dest, given)
    assert max(sizes) == 2

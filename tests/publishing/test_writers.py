"""`upload` beside programs that write."""

import contextlib
import errno
import fcntl
import mmap
import os
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

import stager as library
from tests.harness import wait_until
from tests.publishing.uploading import LARGE, SIZES, causes, written_in_order


@SIZES
@pytest.mark.parametrize("permissions", ["rwl", "w"])
def test_a_file_that_is_open_for_writing_replaces_nothing(sim, upload, write, whole, permissions):
    torn = {"empty": b"", "half": whole[:3], "in place": b"X" + whole[1:], "longer": b"X" + whole}
    sim.put_all(dict.fromkeys(torn, whole))
    folder = write(torn)
    files = [(folder / name).open("r+b") for name in torn]
    assert causes(upload(folder, permissions)) == dict.fromkeys(torn, "changed")
    assert {sim.content(name) for name in torn} == {whole}
    torn["empty"] = b"written at last"
    files[0].write(torn["empty"])
    for file in files:
        file.close()
    with (folder / "half").open("rb"):
        assert upload(folder, permissions).failed == 0
    assert {name: sim.content(name) for name in torn} == torn


@SIZES
def test_an_open_file_is_sent_if_it_is_new_or_has_only_grown(sim, upload, write, whole):
    folder = write({"rows": whole})
    with (folder / "rows").open("ab", buffering=0) as log:
        assert (upload(folder).uploaded, upload(folder).skipped) == (1, 1)
        log.write(b"more")
        assert (upload(folder).failed, sim.content("rows")) == (0, whole + b"more")


def test_an_open_log_replaces_only_its_own_start(sim, upload, write):
    earlier = dict.fromkeys(["train.log", "scores.out", "a/log.txt"], b"of the earlier run\n")
    sim.put_all(earlier | {"grown.log": b"1\n"})
    folder = write({"train.log": LARGE, "scores.out": b"", "a/log.txt": b"1", "grown.log": b"1\n2"})
    with contextlib.ExitStack() as stack:
        for name in [*earlier, "grown.log"]:
            stack.enter_context((folder / name).open("ab"))
        assert causes(upload(folder)) == dict.fromkeys(earlier, "changed")
        assert {name: sim.content(name) for name in earlier} == earlier
        assert sim.content("grown.log") == b"1\n2"


def test_a_credential_that_cannot_see_blobs_sends_an_open_file_only_if_a_log(sim, upload, write):
    sim.put_all({"train.log": b"1\n", "catalog.txt": b"1\n"})
    folder = write({"train.log": b"1\n2\n", "catalog.txt": b"hal"})
    with (folder / "train.log").open("ab"), (folder / "catalog.txt").open("ab"):
        assert causes(upload(folder, "w")) == {"catalog.txt": "changed"}
    assert (sim.content("train.log"), sim.content("catalog.txt")) == (b"1\n2\n", b"1\n")


@SIZES
def test_a_log_that_never_pauses_is_sent(sim, upload, write, whole):
    path = write({"log": whole}) / "log"
    # It opens the file for each line, so it also breaks leases.
    script = (
        "import sys, time\nwhile True: open(sys.argv[1], 'ab').write(b'line'); time.sleep(0.001)"
    )
    with subprocess.Popen([sys.executable, "-c", script, path]) as writer:
        try:
            wait_until(lambda: path.stat().st_size > len(whole))
            for _ in range(2):
                size = path.stat().st_size
                assert upload(path.parent).failed == 0
                assert len(sim.content("log")) >= size
                assert path.read_bytes().startswith(sim.content("log"))
        finally:
            writer.kill()


def test_a_writer_that_breaks_the_lease_does_not_kill_the_process(sim, upload, write, monkeypatch):
    path, usual, broken = write({"a": b"1"}) / "a", fcntl.fcntl, []

    def interrupted(fd, command, argument=0):
        result = usual(fd, command, argument)
        if (command, argument) == (fcntl.F_SETLEASE, fcntl.F_RDLCK):
            with pytest.raises(BlockingIOError):
                os.open(path, os.O_WRONLY | os.O_NONBLOCK)
            broken.append(fd)
        return result

    monkeypatch.setattr(fcntl, "fcntl", interrupted)
    assert (upload(path.parent).uploaded, bool(broken)) == (1, True)


@pytest.fixture(params=[errno.EACCES, errno.EINVAL])
def no_leases(request, monkeypatch):
    usual = fcntl.fcntl

    def without_leases(fd, command, *argument):
        if command == fcntl.F_SETLEASE:
            raise OSError(request.param, "no lease")
        return usual(fd, command, *argument)

    monkeypatch.setattr(fcntl, "fcntl", without_leases)


def test_without_leases_a_writer_that_pauses_tears_nothing(sim, upload, write, no_leases):
    sim.put_all({"weights": b"whole", "log": b"1\n", "read": b"old"})
    folder = written_in_order(write, {"weights": b"WHole", "log": b"1\n2\n", "read": b"new"})
    with (folder / "weights").open("r+b"), (folder / "log").open("a"), (folder / "read").open():
        time.sleep(1)  # for so long a look at the processes is remembered
        report = upload(folder)
    assert (causes(report), report.names) == ({"weights": "changed"}, ["log", "read"])


def test_without_leases_a_file_that_has_shrunk_waits(sim, upload, write, no_leases):
    sim.put_all({"last.pt": bytes(100_000), "notes": b"an earlier note"})
    folder = written_in_order(write, {"notes": b"a note", "last.pt": bytes(50_000)})
    assert causes(upload(folder)) == {"last.pt": "changed"}
    assert (sim.content("notes"), len(sim.content("last.pt"))) == (b"a note", 100_000)
    os.utime(folder / "last.pt", (time.time() - 3600,) * 2)
    assert upload(folder).names == ["last.pt"]


@SIZES
def test_a_write_through_a_mapping_is_sent_once_it_is_closed(sim, upload, write, whole):
    folder, stop = write({"vectors": whole}), threading.Event()
    with (folder / "vectors").open("r+b") as file:
        mapped = mmap.mmap(file.fileno(), 0)
    mapped[0] = 1

    def write_after_the_first_pass(progress):
        if progress.files and not mapped.closed:
            mapped[1] = 2  # which sets no time
            mapped.close()
            stop.set()

    upload(folder, every=60, stop=stop, progress=write_after_the_first_pass)
    assert sim.content("vectors") == b"\1\2" + whole[2:]


def test_no_hash_is_remembered_for_a_file_in_memory(sim, upload):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        path = Path(folder, "vectors")
        path.write_bytes(LARGE)
        upload(folder)
        with path.open("r+b") as file, mmap.mmap(file.fileno(), 0) as mapped:
            mapped[0] ^= 1
        upload(folder)
        assert sim.content("vectors") == path.read_bytes()


def test_publish_refuses_a_file_that_is_open_unless_it_is_a_log(registry, sim, write):
    folder = write({"weights": b"hal", "train.log": b"1\n"})
    with (folder / "train.log").open("ab"):
        with (folder / "weights").open("ab"):
            for pack in False, True:
                with pytest.raises(library.UsageError, match="weights is open for writing"):
                    library.publish(folder, "model", pack=pack)
        assert library.publish(folder, "model").files == 2


def test_a_download_that_is_not_ready_is_reported(sim, upload, write, tmp_path):
    source, work = write({"sub/a": b"1"}, "source"), write({"data/out/result": b"2"}, "work")
    library.download(source, work / "data", files=["sub/a", "sub/b"])
    assert (causes(upload(work)), sim.names()) == (
        {"data": "rejected"},
        ["data/out/result", "data/sub/a"],
    )
    assert [upload(work / part).failed for part in ("data", "data/sub", "data/out")] == [1, 1, 0]
    assert upload(work, exclude="sub").failed == 0
    write({"sub/b": b"3"}, "source")
    library.download(source, work / "data", files=["sub/a", "sub/b"])
    assert (upload(work).failed, sim.names("data/.")) == (0, [])


CHECKPOINT = {"config": b"early", "step/0": LARGE, "step/1": bytes(9000), "latest": b"step"}


def test_a_pointer_follows_its_shards_and_an_earlier_file_does_not_wait(sim, upload, write):
    there = {}
    sim.fail("step/*", on="put", delay=0.1)
    sim.fail(on="put", callback=lambda request: there.update({request.name: sim.names()}))
    upload(written_in_order(write, CHECKPOINT))
    assert there == {"config": [], "latest": ["config", "step/0", "step/1"]}


@pytest.mark.parametrize("trouble", ["refused", "open"])
def test_a_pointer_stays_behind_with_a_shard_that_fails(sim, upload, write, trouble):
    sim.put_all({"step/1": b"old", "log": b"1\n"})
    folder = written_in_order(write, CHECKPOINT | {"log": b"1\n2\n", "plots/a": b"png"})
    if trouble == "refused":
        sim.fail("step/1", on="put", status=400)
    with (folder / "step/1").open("ab" if trouble == "open" else "rb"):
        report = upload(folder)
    assert set(causes(report)) == {"step/1", "latest"}
    assert report.names == ["config", "log", "plots/a", "step/0"]
    sim.clear_faults()
    assert upload(folder).names == ["latest", "step/1"]


@pytest.mark.parametrize("trouble", ["refused", "open"])
def test_a_pointer_in_any_folder_waits_for_a_shard_of_any_format(sim, upload, write, trouble):
    pointers = {"latest": b"2", "a/best": b"/out/step2\n", "b/index": b'{"w": "0.raw"}'}
    pointers |= {"step2/.metadata": b"?", "step2/DONE": b""}
    files = {"step2/0.raw": bytes(9000)} | pointers | {"plots/a": b"png", "plots/empty": b""}
    folder = written_in_order(write, files)
    if trouble == "refused":
        sim.fail("step2/0.raw", on="put", status=400)
    with (folder / "step2/0.raw").open("ab" if trouble == "open" else "rb"):
        for _ in range(2):
            assert set(causes(upload(folder))) - {"step2/0.raw"} == set(pointers)
    assert set(sim.names()) - {"step2/0.raw"} == {"plots/a", "plots/empty"}
    sim.clear_faults()
    assert (upload(folder).failed, set(sim.names())) == (0, set(files))


def test_a_file_that_stays_open_holds_back_no_results(sim, upload, write):
    folder = written_in_order(write, {"run.log": bytes(9000), "latest": b"2"})
    with (folder / "run.log").open("ab"):
        assert upload(folder).failed == 0
    folder = written_in_order(write, {"rows.h5": bytes(9000), "result.json": b"{}"})
    with (folder / "rows.h5").open("ab"):
        assert upload(folder).failed == 0


def test_a_file_with_a_reserved_name_is_reported(sim, upload, write):
    report = upload(write({".stager.toml": b"mine", ".stager-lock": b"", "a": b"a"}))
    assert (causes(report), sim.names()) == ({".stager.toml": "bad_name"}, ["a"])


def test_a_file_that_is_closed_between_chunks_does_not_replace_its_blob(
    sim, upload, write, monkeypatch
):
    def append_while_it_waits(seconds):
        with (folder / "table.csv").open("ab") as file:
            file.write(b"new\n")

    sim.put("table.csv", whole := b"old\n" * 5000)
    folder = write({"table.csv": b"new\n"})
    os.utime(folder / "table.csv")
    clock = SimpleNamespace(time=time.time, sleep=append_while_it_waits)
    monkeypatch.setattr("stager.publishing.snapshots.time", clock)
    assert causes(upload(folder)) == {"table.csv": "changed"}
    assert sim.content("table.csv") == whole


@pytest.mark.parametrize("finishes", [False, True])
def test_the_last_pass_tells_a_writer_that_died_from_one_that_finished(
    stager, sim, write, finishes
):
    sim.put("out.csv", whole := b"old,row\n" * 9000)
    folder = write({"out.csv": b""})
    with (folder / "out.csv").open("wb", buffering=0) as file:
        file.write(b"new,r")
        sending = stager.start("upload", folder, sim.url(permissions="rwl"), "--every", "0.2")
        wait_until(lambda: "still being written" in sending.stderr_so_far())
        if finishes:
            file.write(b"ow\n")
    sending.terminate()
    sending.finish(code=0 if finishes else 1)
    assert sim.content("out.csv") == (b"new,row\n" if finishes else whole)


def test_a_finished_document_goes_though_it_was_seen_open(stager, sim, write):
    sim.put("out.json", bytes(9000))
    folder = write({"out.json": b"{}"})
    with (folder / "out.json").open("ab"):
        sending = stager.start("upload", folder, sim.url(permissions="rwl"), "--every", "0.2")
        wait_until(lambda: "still being written" in sending.stderr_so_far())
    sending.terminate()
    sending.finish()
    assert sim.content("out.json") == b"{}"

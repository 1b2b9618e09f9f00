"""Disks that are full, slow or failing, few open files, and links in the destination."""

import asyncio
import contextlib
import errno
import os
import random
import re
import resource
import shutil
import subprocess
import sys

import pytest

import stager as library
from stager.destination.folder import LOCK, Folder
from stager.destination.journal import JournalWriter
from stager.files import try_lock
from stager.staging.landing import partial_name
from stager.units import KIB, MIB
from tests.harness import tree
from tests.harness.folders import assert_staged, failures, is_ready, key_of, pin, write_list


@pytest.fixture
def three_mib(sim):
    blobs = {f"{n}.bin": random.Random(n).randbytes(100 * KIB) for n in range(30)}
    return blobs, {name: sim.put(name, data) for name, data in blobs.items()}


@pytest.mark.parametrize(
    ("limit", "pinned", "named"),
    [
        ("size=1m", True, "of space"),
        ("size=1m", False, "of space"),
        ("nr_inodes=20", True, "inodes"),
    ],
)
def test_room_is_checked_before_anything_is_fetched(
    stager, sim, three_mib, tmpfs, tmp_path, limit, pinned, named
):
    source = pin(tmp_path / "m.stager", sim, three_mib[1]) if pinned else sim.url()
    assert named in stager("download", source, tmpfs(limit), env=key_of(sim), code=4).stderr
    assert not sim.stats.get


@pytest.mark.parametrize("limit", ["size=1m", "nr_inodes=20"])
def test_a_full_disk_gives_exit_4_and_a_rerun_finishes(
    stager, sim, three_mib, tmpfs, tmp_path, limit
):
    blobs, disk = three_mib[0], tmpfs(limit)
    command = ["download", sim.url(), disk, "--files", write_list(tmp_path / "list", blobs)]
    assert "Free some space" in stager(*command, code=4).stderr
    landed = tree(disk)
    assert landed
    assert landed.items() < blobs.items()
    assert not is_ready(disk)
    tmpfs("size=8m,nr_inodes=100")
    assert stager(*command, "--json").json["skipped"] == len(landed)
    assert_staged(disk, blobs)


def test_files_that_will_be_replaced_count_as_room(stager, sim, three_mib, tmpfs):
    disk = tmpfs("size=4m,nr_inodes=50")
    sim.put_all(dict.fromkeys(three_mib[0], bytes(100 * KIB)))
    stager("download", sim.url(), disk)
    sim.put_all(three_mib[0])
    stager("download", sim.url(), disk, "--concurrency", 2)
    assert_staged(disk, three_mib[0])


def test_a_low_limit_on_open_files_lowers_concurrency(stager, sim, small, large, dest):
    sim.configure(latency=0.01)
    stager(
        "download",
        sim.url(),
        dest,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (48, 48)),
    )
    assert sim.stats.peak_in_flight < 8
    assert_staged(dest, small | {"large": large})


def test_replies_keep_coming_while_a_slow_disk_writes(stager, sim, small, slow_disk):
    disk, peak = slow_disk
    stager("download", sim.url(), disk)
    assert int(peak.read_text()) >= 4
    assert_staged(disk, small)


def test_links_in_the_destination_are_never_followed(stager, sim, large, dest, tmp_path):
    outside = tmp_path / "outside"
    outside.mkdir()
    (outside / "precious").write_bytes(b"mine")
    (dest / "real").mkdir(parents=True)
    (dest / "linked").symlink_to(outside)
    (dest / "real/linked").symlink_to(outside)
    own = ["journal", "state", "state-journal", "failures.jsonl"]
    for name in ["file", partial_name("large"), *(f".stager-{name}" for name in own)]:
        (dest / name).symlink_to(outside / "precious")
    (dest / "dangling").symlink_to(outside / "new")
    os.link(outside / "precious", dest / "hard")
    os.mkfifo(dest / ".stager-ready")
    blocked, placed = ["linked/precious", "real/linked/new/x"], ["file", "dangling", "hard"]
    sim.put_all(dict.fromkeys(blocked + placed, b"blob"))
    stager("download", sim.url(), dest, code=1)
    assert failures(dest) == dict.fromkeys(blocked, "collision")
    assert [(dest / name).read_bytes() for name in placed] == [b"blob"] * 3
    assert (os.listdir(outside), tree(outside)) == (["precious"], {"precious": b"mine"})
    assert (dest / "large").stat().st_size == len(large)


@pytest.mark.parametrize("files", [0, 100])
def test_after_lost_writes_nothing_is_ready_or_remembered(dest, monkeypatch, files):
    errors = [errno.EIO]  # the kernel tells only once

    def fsync(*_):
        if errors:
            raise OSError(errors[0], os.strerror(errors.pop()))

    monkeypatch.setattr(
        "stager.destination.folder.call_libc", lambda name, *_: name == "syncfs" and fsync()
    )
    monkeypatch.setattr(os, "fsync", fsync)
    with contextlib.closing(Folder(dest)) as folder:
        (dest / partial_name("large")).touch()
        with contextlib.closing(JournalWriter(folder)) as journal:
            journal.add([("a", 1, 1, "", "", "", 2, 0, 1)] * files)
            for _ in range(2):
                with pytest.raises(OSError, match="Input/output error"):
                    journal.flush()
    assert not os.listdir(dest)


def test_a_thread_that_outlives_its_run_writes_nowhere_else(dest, tmp_path):
    folder = Folder(dest)
    journal = JournalWriter(folder)
    journal.close()
    folder.close()
    elsewhere = tmp_path / "elsewhere"
    elsewhere.mkdir()
    reused = os.open(elsewhere, os.O_RDONLY), os.open(elsewhere / "log", os.O_WRONLY | os.O_CREAT)
    for late in (
        lambda: folder.replace("ready", b""),
        lambda: journal.add([("a", 1, 1, "", "", "", 2, 0, 1)]),
    ):
        with pytest.raises(OSError, match="Bad file descriptor"):
            late()
    for fd in reused:
        os.close(fd)
    assert tree(elsewhere) == {"log": b""}


def test_a_child_that_inherited_the_lock_does_not_keep_it(dest):
    folder = Folder(dest)
    asyncio.run(folder.lock())
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, pass_fds=[folder.lock_fd]):
        folder.close()
        with contextlib.closing(Folder(dest)) as next_run:
            assert try_lock(next_run.open(LOCK, os.O_RDWR))


def test_a_full_disk_leaves_the_old_version_unready(write, tmpfs, registry):
    disk = tmpfs("size=256k")
    for content in (b"1", b"2" * 100 * KIB):
        library.publish(write({"file": content}), "d")
    library.download("d:1", disk / "d")
    with contextlib.suppress(OSError):
        (disk / "filler").write_bytes(bytes(MIB))
    with pytest.raises(library.DiskError):
        library.download("d:2", disk / "d")
    with pytest.raises(library.StagerError):
        library.wait(disk / "d", timeout=0)


def test_a_flush_that_fails_ends_the_run_at_once(sim, small, dest, monkeypatch):
    def lose_writes(*_):
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    monkeypatch.setattr("stager.staging.run._FLUSH_SECONDS", 0.01)
    monkeypatch.setattr(Folder, "flush", lose_writes)
    sim.fail(stall=True)  # so the run has no end to report it at
    with pytest.raises(library.DiskError, match="Input/output error"):
        library.download(sim.url(), dest, timeout=60)


def test_where_nothing_can_be_withdrawn_wait_for_tells(write, tmpfs, registry):
    disk = tmpfs("size=1m")
    for content in (b"1", b"2"):
        library.publish(write({"file": content}), "d")
    library.download("d:1", disk)
    tmpfs("ro")
    with pytest.raises(library.DiskError):
        library.download("d:2", disk)
    with pytest.raises(library.UnavailableError, match="holds d:1, and not d:2"):
        library.wait(disk, for_source="d:2", timeout=0)


def test_too_few_open_files_are_named_at_once(stager, sim, small, dest):
    def limit():
        resource.setrlimit(resource.RLIMIT_NOFILE, (16, 16))

    assert "ulimit -n" in stager("download", sim.url(), dest, preexec_fn=limit, code=2).stderr
    assert not sim.stats.requests


@pytest.mark.parametrize("is_first", [False, True])
def test_a_switch_that_filled_the_disk_names_what_holds_the_space(stager, sim, tmpfs, is_first):
    large = {f"large/{number}": bytes(100_000) for number in range(30)}
    sim.put_all(large | {"old/a": b"old", "small/a": bytes(1_200_000)})
    dest, names = tmpfs("size=2m") / "d", "\n".join(large)
    if not is_first:
        stager("download", sim.url("old"), dest, "--switch")
    stager("download", sim.url(), dest, "--switch", "--files", "-", input=names, code=4)
    error = stager("download", sim.url("small"), dest, "--switch", code=4).stderr
    shutil.rmtree(re.search(r"Nothing reads (\S+),", error)[1])
    assert is_first or tree(dest) == {"a": b"old"}
    stager("download", sim.url("small"), dest, "--switch")
    assert tree(dest) == {"a": bytes(1_200_000)}


def test_a_switch_names_what_holds_the_space_when_even_its_records_do_not_fit(stager, sim, tmpfs):
    names = [f"f{number}" for number in range(600)]
    sim.put_all({f"{v}/{name}": v.encode() * 2000 for v in ("v1", "v2") for name in names})
    dest, listed = tmpfs("size=4m") / "d", {"input": "\n".join(names)}
    stager("download", sim.url("v1"), dest, "--switch", "--files", "-", **listed)
    stager("download", sim.url("v2"), dest, "--files", "-", code=4, **listed)
    # The run gave back the room of the files that were on their way, however many those were.
    (dest.parent / "filler").write_bytes(bytes(shutil.disk_usage(dest).free))
    error = stager("download", sim.url("v1"), dest, "--files", "-", code=4, **listed).stderr
    assert "delete that file" not in error
    shutil.rmtree(re.search(r"Nothing reads (\S+),", error)[1])
    stager("download", sim.url("v1"), dest, "--files", "-", **listed)


def test_many_downloads_at_once_outgrow_the_usual_limit_on_open_files(sim, tmp_path):
    sim.put_all(dict.fromkeys("abc", b"x"))
    program = """
import asyncio, resource, sys, stager.aio
resource.setrlimit(resource.RLIMIT_NOFILE, (128, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
async def main():
    await asyncio.gather(*(stager.aio.download(sys.argv[1], str(n)) for n in range(40)))
asyncio.run(main())
"""
    subprocess.run([sys.executable, "-c", program, sim.url()], cwd=tmp_path, check=True)
    assert [tree(tmp_path / str(n)) for n in range(40)] == [dict.fromkeys("abc", b"x")] * 40

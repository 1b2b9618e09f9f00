"""What a mount shows, and what reads give."""

import errno
import mmap
import os
import random
import subprocess

import pytest

import stager as library
from stager.reading.fuse.status import read_status
from stager.selection.entry import Entry
from stager.selection.manifest_format import write_manifest
from stager.simulator import GeneratedBlobs
from tests.harness import tree, wait_until
from tests.reading.fuse import reference
from tests.reading.fuse.support import MIB, error_of, walk

FILES = {
    "a.txt": b"one",
    "a/b/c.jpg": random.Random(0).randbytes(3 * MIB + 5),
    "a/empty": b"",
    **{name: name.encode() for name in ("50%.jpg", "a#b.jpg", "a%20b.jpg", "a b.jpg", "é+.jpg")},
}


@pytest.fixture
def pinned(sim, tmp_path):
    sim.put_all(FILES)
    library.manifest(sim.url(), tmp_path / "m.stager", progress=False)
    return tmp_path / "m.stager"


def read_if_possible(path):
    try:
        return path.read_bytes()
    except OSError:
        return None


def test_azurite_serves_a_mount_that_is_read_only_and_can_be_mapped(container, mount, mnt):
    container.upload(FILES)
    status = mount(container.sas_url()).json
    assert (status["files"], status["bytes"]) == (len(FILES), sum(map(len, FILES.values())))
    with open(mnt / "a/b/c.jpg") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as view:
        assert view[2 * MIB - 9 : 2 * MIB + 9] == FILES["a/b/c.jpg"][2 * MIB - 9 : 2 * MIB + 9]
    assert tree(mnt) == FILES
    assert error_of((mnt / "absent").stat) == errno.ENOENT
    for write in (
        lambda: (mnt / "a.txt").write_text("x"),
        (mnt / "new").touch,
        (mnt / "new").mkdir,
        (mnt / "a.txt").unlink,
    ):
        assert error_of(write) == errno.EROFS


def test_a_manifest_lists_with_storage_down_and_reads_recover(sim, pinned, signed, mount, mnt):
    sim.stop_listening()
    status = mount(pinned, "--read-timeout", 0.3, env=signed).json
    assert {name: (mnt / name).stat().st_size for name in walk(mnt)} == {
        name: len(data) for name, data in FILES.items()
    }
    assert error_of((mnt / "a.txt").read_bytes) == errno.EIO
    with open(status["log"]) as log:
        assert "Cannot read 'a.txt': Storage served nothing" in log.read()
    sim.listen()
    assert wait_until(lambda: read_if_possible(mnt / "a.txt")) == b"one"


def test_a_changed_or_corrupt_blob_is_never_served(sim, pinned, signed, mount, mnt):
    status = mount(pinned, env=signed).json
    sim.reset_stats()
    assert all((mnt / name).stat() for name in walk(mnt))
    assert sim.stats.requests == 0
    sim.put("a.txt", b"two")
    sim.delete("a b.jpg")
    sim.fail("a#b.jpg", corrupt=True, times=1)
    sim.fail("50%.jpg", corrupt=True)
    sim.fail("a/b/c.jpg", corrupt=True, times=1)
    assert error_of((mnt / "a.txt").read_bytes) == errno.ESTALE
    assert error_of((mnt / "a b.jpg").read_bytes) == errno.ESTALE
    assert (mnt / "a#b.jpg").read_bytes() == FILES["a#b.jpg"]
    assert error_of((mnt / "50%.jpg").read_bytes) == errno.EIO
    assert (mnt / "a/b/c.jpg").read_bytes() == FILES["a/b/c.jpg"]
    after = read_status(mnt)
    assert (after.failed, after.present, after.absent, after.unusable) == (3, len(FILES), 0, 0)
    with open(status["log"]) as log:
        assert "'a.txt', changed" in log.read()


def test_a_large_blob_that_fails_its_md5_cannot_be_read_again_in_any_part(sim, mount, mnt):
    sound = FILES["a/b/c.jpg"]
    blob = sim.put("large", sound)
    blob.data = bytes(9) + sound[9:]
    mount(sim.url())

    def is_start_refused():  # the kernel had those pages
        with open(mnt / "large", "rb") as file:
            try:
                return not file.read(9)
            except OSError as error:
                return error.errno == errno.EIO

    for _ in range(2):
        assert error_of((mnt / "large").read_bytes) == errno.EIO
    wait_until(is_start_refused)
    library.unmount(mnt)
    blob.data = sound
    mount(sim.url())
    assert (mnt / "large").read_bytes() == sound


def test_a_plain_list_shows_every_name_and_reports_the_missing(sim, mount, mnt):
    sim.put_all(FILES)
    names = ["a.txt", "gone/x.jpg", "a/empty", "a/b/c.jpg", "a", "../out.jpg"]
    result = mount(sim.url(), "--files", "-", input="\n".join(names), code=1)
    assert "'a' (row 5): a folder has the same name" in result.stderr
    assert "(row 6)" in result.stderr
    assert walk(mnt) == set(names[:4])
    assert (mnt / "a/b/c.jpg").read_bytes() == FILES["a/b/c.jpg"]
    wait_until(lambda: read_status(mnt).confirmed)
    status = read_status(mnt)
    assert (status.failed, status.present, status.absent, status.unusable) == (3, 3, 1, 2)
    assert error_of((mnt / "gone/x.jpg").stat) == errno.ENOENT
    assert error_of((mnt / "gone/x.jpg").read_bytes) == errno.ENOENT
    assert (mnt / "a/empty").read_bytes() == b""
    assert walk(mnt) == set(names[:4])
    assert sim.stats.list == 0
    with open(result.json["log"]) as file:
        log = file.read()
    assert "'gone/x.jpg' (row 2), not_found" in log
    assert "(row 5)" in log
    assert "sig=" not in log + result.stdout + result.stderr


def test_listing_does_not_wait_for_sizes_and_a_waiting_stat_can_be_killed(sim, mount, mnt, list_of):
    names = [f"{number}.jpg" for number in range(50)]
    sim.put_all(dict.fromkeys(names, b"x"))
    sim.fail(on=("head", "list"), delay=3600)
    mount(sim.url(), "--files", list_of(names), "--read-timeout", 3600)
    assert walk(mnt) == set(names)
    assert not read_status(mnt).confirmed
    with subprocess.Popen(["stat", mnt / "49.jpg"]) as waiting:
        wait_until(lambda: read_status(mnt).waiting)
        waiting.kill()
        waiting.wait(10)


def test_a_list_is_confirmed_by_listing_and_sizes_cost_no_bytes(sim, mount, mnt, list_of):
    names = list(sim.generate(GeneratedBlobs(500, size=1000)).names())
    mount(sim.url(), "--files", list_of([*names, "gone/1", "gone/2"]))
    assert sum((mnt / name).stat().st_size for name in names[-5:]) == 5000
    wait_until(lambda: read_status(mnt).confirmed)
    status = read_status(mnt)
    assert (status.files, status.present, status.absent, status.bytes) == (502, 500, 2, 500_000)
    assert sim.stats.requests < 30
    assert sim.stats.get == 1


@pytest.mark.parametrize(("seed", "cache_size"), [(0, "1G"), (1, "4M"), (2, "0")])
def test_random_use_of_a_random_tree_matches_a_plain_folder(
    sim, mount, mnt, tmp_path, list_of, seed, cache_size
):
    sim.put_all(files := reference.plant(tmp_path / "plain", seed))
    mount(
        sim.url(), "--cache-size", cache_size, *(["--files", list_of(files)] if seed == 1 else [])
    )
    reference.compare(mnt, tmp_path / "plain", seed)


@pytest.mark.parametrize("flags", [[], ["--fill"]])
def test_scripts_run_and_modes_and_times_are_those_of_a_plain_folder(sim, mount, mnt, flags):
    blob = sim.put("bin/hello", b"#!/bin/sh\necho hello\n")
    blob.modified -= 5000
    mount(sim.url(), *flags)
    wait_until(lambda: read_status(mnt).fill in ("off", "bound"))
    assert subprocess.check_output([mnt / "bin/hello"]) == b"hello\n"
    assert subprocess.check_output(["ls", "-a", mnt / "bin"]).split() == [b".", b"..", b"hello"]
    assert {(mnt / name).stat().st_mode & 0o777 for name in ("bin", "bin/hello")} == {0o755}
    assert (mnt / "bin/hello").stat().st_mtime == blob.modified


def test_refused_credentials_deny_reads_until_they_are_renewed(sim, mount, mnt, tmp_path):
    sim.put_all(FILES)
    (sas_file := tmp_path / "sas").write_text(sim.sas(lifetime=1000))
    status = mount(sim.url(sas=False), "--sas-file", sas_file, "--read-timeout", 0.3).json
    sim.configure(clock_offset=2000)
    assert error_of((mnt / "a.txt").read_bytes) == errno.EACCES
    with open(status["log"]) as file:
        log = file.read()
    assert "Cannot read 'a.txt'" in log
    assert "sig=" not in log
    sas_file.write_text(sim.sas(lifetime=9000))
    assert wait_until(lambda: read_if_possible(mnt / "a.txt")) == b"one"


@pytest.mark.parametrize("listed", [0, 2, 40])  # a few names are asked for, and many are listed
def test_a_file_shows_its_blob_s_time(sim, mount, mnt, list_of, listed):
    blobs = {f"d/{number}": sim.put(f"d/{number}", b"x") for number in range(listed or 2)}
    for number, blob in enumerate(blobs.values()):
        blob.modified -= 1000 * number
    mount(sim.url(), *(["--files", list_of(blobs)] if listed else []))
    wait_until(lambda: read_status(mnt).confirmed)
    assert [(mnt / name).stat().st_mtime for name in blobs] == [b.modified for b in blobs.values()]


def test_cp_u_takes_a_changed_file_from_a_manifest_s_mount(sim, signed, mount, mnt, tmp_path):
    contents = b"one", b"two", b"six"
    for content in contents:
        sim.put("a.txt", content)
        library.manifest(sim.url(), tmp_path / "m.stager", progress=False)
        mount(tmp_path / "m.stager", env=signed)
        subprocess.run(["cp", "-u", mnt / "a.txt", tmp_path], check=True)
        assert (tmp_path / "a.txt").read_bytes() == content
        library.unmount(mnt)


@pytest.mark.parametrize(("step", "odd"), [(1, "d/5"), (7919, "d/5"), (1, "../out")])
def test_a_large_manifest_shows_every_name_that_can_be_a_file(
    sim, signed, mount, mnt, tmp_path, step, odd
):
    names = [f"d/{number // 1000}/{number}é" for number in range(100_000)]
    names = sorted([*names, odd])
    blob = sim.put("blob", b"x")
    shuffled = (names[at * step % len(names)] for at in range(len(names)))
    with open(tmp_path / "m.stager", "wb") as out:
        entries = [Entry(name, 1, blob.etag, blob="blob") for name in shuffled]
        write_manifest(out, sim.url(sas=False), [entries])
    result = mount(tmp_path / "m.stager", env=signed, code=1)
    assert (result.json["files"], result.json["bytes"]) == (100_000, 100_000)
    assert f"Left out {odd!r}" in result.stderr
    assert len(os.listdir(mnt / "d")) == 100
    assert set(os.listdir(mnt / "d/99")) == {f"{number}é" for number in range(99_000, 100_000)}
    assert {(mnt / name).read_bytes() for name in names[1::9973]} == {b"x"}


def test_an_empty_shard_is_an_empty_folder(sim, pinned, signed, mount, mnt):
    assert mount(pinned, "--take", 1, "--shard", "0/2", env=signed).json["files"] == 0
    assert (os.listdir(mnt), (mnt / "a.txt").exists()) == ([], False)

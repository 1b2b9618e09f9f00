"""`stager verify`, and the repair that follows it."""

import fcntl
import os
import random

import pytest

import stager as library
from tests.harness import tree


def overwrite_unnoticed(path):
    before = path.stat()
    with path.open("r+b") as file:
        file.write(b"!")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize("pinned", [False, True])
def test_finds_damage_offline_and_the_next_download_repairs_it(stager, sim, tmp_path, pinned):
    summed = {f"d/{name}": name.encode() * 9 for name in ("rotten", "gone", "short", "ok", "link")}
    plain = {"edited": b"12345", "plain": b"67890", "empty": b""}
    sim.put_all(summed)
    sim.put_all(plain, md5=False)
    sim.configure(anonymous=True)
    source, dest = sim.url(), tmp_path / "dest"
    if pinned:
        source = library.manifest(source, tmp_path / "m.stager").path
    library.download(source, dest)
    sim.reset_stats()
    sound = stager("verify", dest, "--json")
    assert (sound.json["files"], sound.json["without_md5"], sound.json["ready"]) == (8, 0, True)

    overwrite_unnoticed(dest / "d/rotten")
    (dest / "d/gone").unlink()
    os.truncate(dest / "d/short", 3)
    (dest / "d/link").rename(tmp_path / "outside")
    (dest / "d/link").symlink_to(tmp_path / "outside")
    overwrite_unnoticed(dest / "edited")
    found = stager("verify", dest, "--json", code=1).json
    assert {failure["path"]: failure["cause"] for failure in found["failures"]} == {
        "d/rotten": "checksum",
        "d/gone": "not_found",
        "d/short": "changed",
        "d/link": "not_found",
        "edited": "checksum",
    }
    assert not (dest / ".stager-ready").exists()
    assert library.verify(dest).failed == 5
    assert sim.stats.requests == 0

    assert library.download(source, dest).downloaded == 5
    assert tree(dest) == summed | plain
    assert library.verify(dest).ready


@pytest.mark.parametrize("way", ["md5", "no md5", "workers", "resumed", "cached"])
def test_checks_the_whole_of_a_file_that_came_in_ranges(sim, tmp_path_factory, tmp_path, way):
    sim.put("big.bin", random.Random(0).randbytes((25 << 20) + 7), md5=way == "md5")
    options = {"processes": 2} if way == "workers" else {}
    if way == "resumed":
        sim.fail("big.bin", skip=2, status=400)
        assert library.download(sim.url(), tmp_path).failed
        sim.clear_faults()
    elif way == "cached":
        options = {"cache_dir": tmp_path_factory.mktemp("cache")}
        library.download(sim.url(), tmp_path_factory.mktemp("first"), **options)
    library.download(sim.url(), tmp_path, **options)
    assert library.verify(tmp_path).ready
    overwrite_unnoticed(tmp_path / "big.bin")
    assert library.verify(tmp_path).failed == 1


def test_a_ready_folder_that_lost_its_records_does_not_pass(sim, tmp_path):
    sim.put("a.jpg", b"a")
    library.download(sim.url(), tmp_path)
    for path in tmp_path.glob(".stager*"):
        if path.name != ".stager-ready":
            path.unlink()
    assert "cannot be checked" in library.verify(tmp_path).failures[0].detail
    assert not (tmp_path / ".stager-ready").exists()


def test_says_when_the_download_never_finished(stager, sim, tmp_path):
    sim.put("a.jpg", b"a")
    library.download(sim.url(), tmp_path, files=["a.jpg", "b.jpg"])
    assert "did not finish" in stager("verify", tmp_path, code=1).stderr


def test_waits_for_a_download_that_holds_the_folder(sim, tmp_path):
    sim.put("a.jpg", b"a")
    library.download(sim.url(), tmp_path)
    with (tmp_path / ".stager-lock").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        with pytest.raises(library.UnavailableError):
            library.verify(tmp_path, timeout=0.2)


def test_refuses_and_leaves_alone_a_folder_that_it_never_filled(tmp_path):
    for dest in (tmp_path, tmp_path / "absent", "az://photos"):
        with pytest.raises(library.UsageError):
            library.verify(dest)
    assert not list(tmp_path.iterdir())


def test_an_outdated_stored_md5_is_told_from_damage(sim, tmp_path):
    sim.put_all({"stale": b"123", "rotten": b"456"}, md5="wrong")
    library.download(sim.url(), tmp_path / "d", checksum=False)
    overwrite_unnoticed(tmp_path / "d/rotten")
    failures = library.verify(tmp_path / "d").failures
    assert {f.path: "as it arrived" in f.detail for f in failures} == {"stale": 1, "rotten": 0}

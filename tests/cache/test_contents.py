"""What the cache keeps, what it gives up, and what it never serves."""

import errno
import fcntl
import hashlib
import os
import random
import signal
import subprocess
import sys

import pytest

import stager as library
from stager.adapters.fsspec import StagerFileSystem
from stager.cache.space import Space
from stager.units import KIB, MIB
from tests.harness import tree, wait_until
from tests.harness.folders import disk_use

SMALL = {f"{n}.jpg": random.Random(n).randbytes(30 * KIB) for n in range(20)}
LARGE = random.Random(0).randbytes(3 * MIB)
LEDGER = 4 * KIB
READ_A_LITTLE = """
import sys
from stager.adapters.fsspec import StagerFileSystem

(files := StagerFileSystem(sys.argv[1], cache_dir=sys.argv[2])).cat_file("large", 0, 99)
sys.stdin.read()
"""


def download(source, dest, cache, **options):
    return library.download(source, dest, cache_dir=cache, progress=False, **options)


def held(cache):
    return list(cache.glob("files-*/[0-9]*/*"))


@pytest.mark.parametrize("hard_links", [False, True])
@pytest.mark.parametrize(
    "damage",
    [lambda data: data[:-1], lambda data: b"!" + data[1:], lambda data: bytes(len(data))],
)
def test_a_torn_or_edited_file_is_fetched_again(sim, cache, tmp_path, damage, hard_links):
    def spoil():
        for file in held(cache):
            file.chmod(0o600)
            file.write_bytes(damage(file.read_bytes()))

    sim.put_all(files := {"small": b"content", "large": LARGE})
    download(sim.url(), tmp_path / "a", cache, hard_links=hard_links)
    spoil()
    assert download(sim.url(), tmp_path / "b", cache, hard_links=hard_links).cached == 0
    assert tree(tmp_path / "b") == files
    assert download(sim.url(), tmp_path / "c", cache).cached == 2
    spoil()
    reader = StagerFileSystem(sim.url(), cache_dir=cache)
    assert {name: reader.cat(name) for name in files} == files


@pytest.mark.parametrize("old", [b"old", LARGE], ids=["small", "large"])
@pytest.mark.parametrize("name", ["a", "other"])
def test_a_stale_or_copied_md5_does_not_stand_for_content(sim, cache, tmp_path, old, name):
    claimed = sim.put("a", old).md5
    download(sim.url(), tmp_path / "first", cache)
    sim.put(name, old[::-1]).md5 = claimed
    for folder in ("second", "first"):
        assert download(sim.url(), tmp_path / folder, cache, include=[name]).failed == 1
    assert tree(tmp_path / "second") == {}
    with pytest.raises(OSError, match="stored MD5"):
        StagerFileSystem(sim.url(), cache_dir=cache).cat(name)


def test_a_pack_s_claim_to_an_md5_poisons_neither_cache_nor_folder(write, cache, tmp_path):
    one = bytes.fromhex(  # the first published pair of messages with one MD5
        "d131dd02c5e6eec4693d9a0698aff95c2fcab58712467eab4004583eb8fb7f89"
        "55ad340609f4b30283e488832571415a085125e8f7cdc99fd91dbdf280373c5b"
        "d8823e3156348f5bae6dacd436c919c6dd53e2b487da03fd02396306d248cda0"
        "e99f33420f577ee8ce54b67080a80d1ec69821bcb6a8839396f9652b6ff72a70"
    )
    other = bytes(b ^ 128 * (at % 64 in (19, 45, 59)) for at, b in enumerate(one))
    assert hashlib.md5(one).digest() == hashlib.md5(other).digest()
    for name, data in {"one": one, "other": other}.items():
        where = {"registry": tmp_path / f"registry of {name}"}
        library.publish(write({"a": data}, name), "d", pack=True, progress=False, **where)
        download("d:1", tmp_path / "cached", cache, **where)
        download("d:1", tmp_path / "plain", None, **where)
        assert tree(tmp_path / "cached") == tree(tmp_path / "plain") == {"a": data}


def test_a_blob_whose_md5_is_in_hex_is_cached_without_checksums(sim, cache, tmp_path):
    sim.put("a", b"content").md5 = hashlib.md5(b"content").hexdigest()
    download(sim.url(), tmp_path / "a", cache, checksum=False)
    assert download(sim.url(), tmp_path / "b", cache, checksum=False).cached == 1


def test_what_was_not_checked_is_not_served_to_a_run_that_checks(sim, cache, tmp_path):
    sim.put("a", b"content")
    sim.fail("a", corrupt=True, times=1)
    download(sim.url(), tmp_path / "a", cache, checksum=False)
    download(sim.url(), tmp_path / "b", cache)
    assert tree(tmp_path / "a") != tree(tmp_path / "b") == {"a": b"content"}


@pytest.mark.parametrize("md5", [True, False])
def test_an_unchecked_block_does_not_outlive_its_reader(sim, cache, md5):
    sim.put("large", LARGE, md5=md5)
    sim.fail("large", corrupt=True, times=1)
    argv = [sys.executable, "-c", READ_A_LITTLE, sim.url(), cache]
    with subprocess.Popen(argv, stdin=subprocess.PIPE):
        wait_until(lambda: len([file for file in held(cache) if file.stat().st_size]) == 2)
    assert StagerFileSystem(sim.url(), cache_dir=cache).cat_file("large", 0, MIB) == LARGE[:MIB]


def test_a_size_holds_for_its_own_run(sim, cache, tmp_path):
    sim.put_all(SMALL)
    download(sim.url(), tmp_path / "a", cache, cache_size="128K")
    assert 64 * KIB < disk_use(cache) <= 128 * KIB + LEDGER
    download(sim.url(), tmp_path / "b", cache)
    assert download(sim.url(), tmp_path / "c", cache).cached == len(SMALL)


def test_a_full_cache_makes_way_for_a_new_run(sim, cache, tmp_path):
    sim.put_all({f"{part}/{name}": data for part in "ab" for name, data in SMALL.items()})
    for part in "ab":
        download(sim.url(part), tmp_path / part, cache, cache_size="640K")
    assert download(sim.url("b"), tmp_path / "again", cache).cached == len(SMALL)
    assert disk_use(cache) <= 640 * KIB + LEDGER


def test_the_files_of_a_running_reader_are_spared(sim, cache, tmp_path):
    sim.put_all(SMALL)
    download(sim.url(), tmp_path / "a", cache)
    reader = StagerFileSystem(sim.url(), cache_dir=cache)
    reader.cat("3.jpg")
    assert library.clean_cache(cache_dir=cache).files == 1


@pytest.mark.parametrize("options", [{"cache_dir": False}, {"cache_size": 0}, {"cache_size": "0"}])
def test_nothing_is_kept_on_disk_if_so_asked(sim, tmp_path, monkeypatch, options):
    def kept():  # a download that takes a while leaves the empty folder that `status` reads
        return [path for path in home.glob("*/**/*") if path.is_file() or "jobs" not in path.parts]

    monkeypatch.setenv("XDG_CACHE_HOME", str(home := tmp_path / "caches"))
    sim.put_all(files := SMALL | {"large": LARGE})
    reader = StagerFileSystem(sim.url(), **options)
    assert {name: reader.cat(name) for name in files} == files
    library.download(sim.url(), tmp_path / "dest", progress=False, **options)
    assert not kept()
    with library.mount(sim.url(), **options) as folder:
        assert tree(folder) == files
    assert not kept()


def test_downloads_side_by_side_and_a_kill_leave_it_sound_and_small(sim, cache, tmp_path):
    sim.put_all(files := {str(n): bytes([n]) * 20_000 for n in range(200)})

    def start(name):
        argv = [sys.executable, "-m", "stager", "download", sim.url(), tmp_path / name]
        return subprocess.Popen([*argv, "--cache-dir", cache, "--cache-size", "1M"])

    sim.fail("199", times=1, callback=lambda _: doomed.kill())
    with start("doomed") as doomed:
        assert doomed.wait() == -signal.SIGKILL
    with start("a") as one, start("b") as two:
        assert [one.wait(), two.wait()] == [0, 0]
    assert tree(tmp_path / "a") == tree(tmp_path / "b") == files
    assert disk_use(cache) <= MIB + LEDGER


def test_any_refusal_of_a_reflink_gives_a_copy(sim, cache, tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EBADF, "Bad file descriptor")

    sim.put_all(files := {"small": b"content", "large": LARGE})
    monkeypatch.setattr(fcntl, "ioctl", refuse)
    download(sim.url(), tmp_path / "a", cache)
    assert download(sim.url(), tmp_path / "b", cache).cached == 2
    assert tree(tmp_path / "b") == files


def test_a_filesystem_without_locks_is_named(sim, cache, tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    sim.put("a", b"content")
    monkeypatch.setattr(fcntl, "flock", refuse)
    with pytest.raises(library.DiskError, match="no file locks"):
        download(sim.url(), tmp_path / "dest", None)
    with pytest.raises(library.DiskError, match=f"{cache}.*no file locks"):
        StagerFileSystem(sim.url(), cache_dir=cache).cat("a")


@pytest.mark.root
def test_each_user_has_a_closed_folder_and_trusts_no_other(sim, cache, tmp_path):
    sim.put("a", b"content")
    download(sim.url(), tmp_path / "a", cache)
    (folder,) = cache.iterdir()
    assert folder.stat().st_mode & 0o777 == 0o700
    os.chown(folder, 65534, 65534)
    with pytest.raises(library.DiskError, match="belongs to another user"):
        download(sim.url(), tmp_path / "b", cache)


def test_tidying_that_outlasts_the_cache_fails_as_a_disk_does(tmp_path):
    (space := Space(str(tmp_path), None, None)).close()
    with pytest.raises(OSError, match="closed"):
        space.tidy()

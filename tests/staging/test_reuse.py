"""Downloads that take files from the cache, or find them in DEST."""

import os
import random
import shutil
import subprocess

import pytest

import stager as library
from stager.adapters.fsspec import StagerFileSystem
from stager.reading.fuse.status import read_status
from stager.units import KIB, MIB
from tests.harness import tree, wait_until

SMALL = {f"d/{n}.jpg": random.Random(n).randbytes(100 * KIB) for n in range(30)}
FILES = SMALL | {
    "large": random.Random(0).randbytes(9 * MIB),
    "empty": b"",
    "twin": SMALL["d/0.jpg"],
}


def download(source, dest, **options):
    return library.download(source, dest, progress=False, **options)


def used(disk):
    status = os.statvfs(disk)
    return (status.f_blocks - status.f_bfree) * status.f_frsize


@pytest.fixture(params=["ext4", "tmpfs", "xfs"])
def disk(request, tmp_path):
    (folder := tmp_path / request.param).mkdir()
    source = ["-t", "tmpfs", "none"]
    if request.param != "tmpfs":
        (image := tmp_path / "image").touch()
        os.truncate(image, 300 * MIB)
        subprocess.run([f"mkfs.{request.param}", "-q", image], check=True)
        source = ["-o", "loop", image]
    subprocess.run(["mount", *source, folder], check=True)
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)
    (tmp_path / "image").unlink(missing_ok=True)


@pytest.mark.root
@pytest.mark.parametrize("is_link", [False, True])
def test_a_second_folder_takes_no_request_and_no_edit(sim, disk, is_link):
    sim.put_all(FILES)
    cache = disk / "cache"
    download(sim.url(), disk / "one", cache_dir=cache, hard_links=is_link)
    before = used(disk)
    sim.reset_stats()
    report = download(sim.url(), disk / "two", cache_dir=cache, hard_links=is_link)
    assert (report.cached, report.skipped, sim.stats.get) == (len(FILES), len(FILES), 0)
    assert tree(disk / "two") == FILES
    assert (used(disk) - before < MIB) == (is_link or disk.name == "xfs")
    assert download(sim.url(), disk / "one", cache_dir=cache).downloaded == 0
    for name in ("large", "twin"):
        status = (disk / "two" / name).stat()
        assert is_link == (status.st_nlink > 1) == (not status.st_mode & 0o222)

    for name in ("d/5.jpg", "large"):  # as root may, and leaving no trace in the file's time
        status = (path := disk / "two" / name).stat()
        with open(path, "r+b") as file:
            file.seek(status.st_size // 2)
            file.write(b"edited")
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    shutil.copytree(cache, disk / "same cache")
    reader = StagerFileSystem(sim.url(), cache_dir=disk / "same cache")
    assert [reader.cat(name) == FILES[name] for name in ("d/5.jpg", "large")] == [True, True]
    report = download(sim.url(), disk / "three", cache_dir=cache)
    assert tree(disk / "three") == FILES
    assert report.downloaded == (2 if is_link else 0)
    assert (tree(disk / "one") == FILES) != is_link


@pytest.mark.root
def test_linked_overlapping_subsets_cost_only_their_union(sim, tmpfs):
    sim.put_all(SMALL)
    disk, names = tmpfs("size=4800k"), list(SMALL)
    linked = {"cache_dir": disk / "cache", "hard_links": True}
    download(sim.url(), disk / "a", files=names[:20], **linked)
    download(sim.url(), disk / "b", files=names[5:25], **linked)
    with library.mount(sim.url(), files=names[10:], fill=True, **linked) as folder:
        wait_until(lambda: read_status(folder).fill != "running")
        assert read_status(folder).fill == "bound"
    download(sim.url(), disk / "c", **linked)
    assert tree(disk / "c") == SMALL
    assert sim.stats.bytes_sent < 3050 * KIB


def test_idle_files_of_the_cache_make_way_for_a_download(sim, tmpfs):
    sim.put_all(SMALL)
    disk, names = tmpfs("size=2200k"), list(SMALL)
    download(sim.url(), disk / "a", include=names[:15], cache_dir=disk / "cache")
    shutil.rmtree(disk / "a")
    assert download(sim.url(), disk / "b", include=names[15:], cache_dir=disk / "cache").failed == 0


def test_a_cache_on_another_disk_is_copied_and_fed_by_workers(sim, tmpfs, dest, tmp_path):
    sim.put_all(SMALL, md5=False)
    cache = tmpfs("size=20m")
    download(sim.url(), dest, cache_dir=cache, processes=2)
    sim.put("d/1.jpg", b"new", md5=False)
    report = download(sim.url(), tmp_path / "two", cache_dir=cache)
    assert (report.cached, report.downloaded) == (29, 1)
    assert tree(tmp_path / "two") == SMALL | {"d/1.jpg": b"new"}


def test_a_pack_s_files_are_cached_for_that_pack_only(sim, registry, write, dest, cache, tmp_path):
    version = library.publish(write(SMALL), "photos", pack=True, progress=False).dataset
    download(version, dest, cache_dir=cache)
    sim.put_all({f"plain/{name}": data for name, data in SMALL.items()})
    assert download(sim.url("plain"), tmp_path / "two", cache_dir=cache).cached == 0
    assert download(version, tmp_path / "three", cache_dir=cache).cached == 30


def test_a_strict_umask_is_not_undone_by_a_link(sim, stager, dest, cache):
    sim.put_all(SMALL)
    stager("download", sim.url(), dest, "--cache-dir", cache, "--hard-links", umask=0o077)
    assert (dest / "d/1.jpg").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("listed", [False, True])
def test_another_tool_s_files_are_adopted_if_they_match_the_stored_md5(simulate, write, listed):
    sim = simulate(clock_offset=-60)  # only a file newer than its blob is adopted
    sim.put_all(SMALL)
    sim.put("no md5", b"same", md5=False)
    right = SMALL | {"no md5": b"same"}
    dest = write(right | {"d/3.jpg": bytes(100 * KIB)})
    options = {"files": list(right)} if listed else {}
    report = download(sim.url(), dest, **options)
    assert (report.adopted, report.downloaded, sim.stats.get) == (29, 2, 2)
    assert tree(dest) == right
    again = download(sim.url(), dest, **options)
    assert (again.skipped, again.adopted, again.digest) == (31, 0, report.digest)


def test_a_misplaced_cache_is_refused(sim, dest):
    with pytest.raises(library.UsageError, match="inside DEST"):
        download(sim.url(), dest, cache_dir=dest / "cache")
    with pytest.raises(library.UsageError, match="local folder"):  # its SAS would name a folder
        download(sim.url(), dest, cache_dir=sim.url())
    for option in ({"cache_size": "1G"}, {"hard_links": True}):
        with pytest.raises(library.UsageError, match="--cache-dir"):
            download(sim.url(), dest, **option)


@pytest.mark.parametrize(
    "change",
    [pytest.param(("chown", "1234"), marks=pytest.mark.root), ("chmod", "u+w"), ("chmod", "go-r")],
)
def test_a_change_of_owner_or_mode_stays_in_its_folder(sim, tmpfs, change):
    def rights(folder):
        return {(s.st_uid, s.st_mode) for s in (os.stat(disk / folder / name) for name in SMALL)}

    sim.put_all(SMALL)
    disk = tmpfs("size=20m")
    download(sim.url(), disk / "a", cache_dir=disk / "cache", hard_links=True)
    subprocess.run([*change, *SMALL], cwd=disk / "a", check=True)
    changed = rights("a")
    report = download(sim.url(), disk / "b", cache_dir=disk / "cache", hard_links=True)
    assert report.cached == (0 if "chown" in change else len(SMALL))
    assert rights("a") == changed
    (disk / "a/d/1.jpg").write_bytes(b"edited")
    assert tree(disk / "b") == SMALL
    assert {uid for uid, _ in rights("b")} == {os.geteuid()}


def test_a_cache_that_runs_out_of_inodes_makes_way_and_can_be_cleaned(sim, tmpfs, tmp_path):
    sim.put_all({f"{part}/{n}": f"{part} {n}".encode() for part in "ab" for n in range(100)})
    cache = tmpfs("size=20m,nr_inodes=200")
    for part, folder in ("a1", "b2"):
        download(sim.url(part), tmp_path / folder, cache_dir=cache)
    assert download(sim.url("b"), tmp_path / "3", cache_dir=cache).cached > 90
    with pytest.raises(OSError, match="No space"):
        for number in range(200):
            (cache / f"other {number}").touch()
    assert library.clean_cache(cache_dir=cache).files == 0


@pytest.mark.parametrize("listed", [False, True])
def test_the_cache_leaves_a_shared_disk_to_the_download(sim, tmpfs, listed):
    sim.put_all(files := {str(n): bytes([n]) * 100 * KIB for n in range(180)})
    disk, options = tmpfs("size=20m"), {"files": list(files)} if listed else {}
    download(sim.url(), disk / "a", cache_dir=disk / "cache", processes=1, **options)
    assert tree(disk / "a") == files


@pytest.mark.root
@pytest.mark.parametrize("cache_size", ["100M", "14M"])
def test_each_file_of_a_filled_mount_is_its_own(registry, write, cache, cache_size):
    version = library.publish(write(FILES), "photos", progress=False).dataset
    with library.mount(version, fill=True, cache_dir=cache, cache_size=cache_size) as folder:
        wait_until(lambda: read_status(folder).fill != "running")
        assert read_status(folder).fill == "bound"
        assert tree(folder) == FILES
        assert {(folder / name).stat().st_nlink for name in FILES} == {1}
        assert library.list_cache(cache_dir=cache).bytes < int(cache_size[:-1]) * MIB


def test_a_replaced_file_that_the_cache_has_is_counted_once(sim, dest, cache, tmp_path):
    sim.put("a", b"old")
    download(sim.url(), dest, files=["a"])
    sim.put("a", b"new")
    download(sim.url(), tmp_path / "other", cache_dir=cache)
    for files in (None, ["a"]):
        report = download(sim.url(), dest, files=files, cache_dir=cache)
        assert (report.files, report.downloaded + report.skipped) == (1, 1)
    assert tree(dest) == {"a": b"new"}


@pytest.mark.parametrize("way", ["listing", "list", "manifest"])
def test_a_file_from_before_its_blob_is_not_adopted(stager, sim, write, tmp_path, way):
    dest = write({"stale": b"old", "right": b"same"})
    os.utime(dest / "right", (0, 0))  # as rclone leaves it
    sim.put("right", b"same").modified -= 60
    md5 = sim.put("stale", b"old").md5
    replaced = sim.put("stale", b"new")
    replaced.md5, replaced.modified = md5, replaced.modified + 60
    words = [sim.url(), dest]
    if way == "list":
        words += ["--files", write({"l.txt": b"stale\nright\n"}, "lists") / "l.txt"]
    elif way == "manifest":
        stager("manifest", sim.url(), manifest := tmp_path / "m.stager")
        sim.put("m.stager", manifest.read_bytes())
        words[0] = sim.url("m.stager")
    for adopted in (1, 0):
        report = stager("download", *words, "--json", code=1).json
        assert (report["adopted"], report["downloaded"], report["failed"]) == (adopted, 0, 1)

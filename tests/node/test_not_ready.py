"""What is not all there now is not ready, and is not read as if it were."""

import os
import shutil
import subprocess
import time

import pytest

import stager as library
from tests.harness import edit_keeping_time, tree, wait_until
from tests.node.data import BLOBS
from tests.node.readiness import is_ready, listed
from tests.node.test_wait import wait_while


@pytest.mark.parametrize(
    ("words", "stays_ready"),
    [
        ("SOURCE DEST --inclde cam0/", False),
        ("--shrad 0/2 --json SOURCE --take 3 DEST", False),
        ("SOURCE DEST --take many", False),
        ("SOURCE DEST --shard 2/2", False),
        ("SOURCE DEST --dry-run --inclde cam0/", True),
        ("DEST elsewhere --inclde cam0/", True),
    ],
)
def test_a_refused_command(stager, photos, dest, words, stays_ready):
    library.download(photos.url(), dest)
    places = {"SOURCE": photos.url(), "DEST": dest}
    stager("download", *(places.get(word, word) for word in words.split()), code=2)
    assert (is_ready(dest), tree(dest)) == (stays_ready, BLOBS)


@pytest.mark.parametrize(
    "mistake",
    [{"inclde": "a"}, {"shard": "auto"}, {"cache_size": "1G"}, {"sas_file": "/absent"}, {}],
    ids=str,
)
def test_a_refused_call(write, dest, registry, mistake):
    library.publish(write({"a": b"a"}), "d")
    library.download("d:1", dest)
    with pytest.raises(library.StagerError) as refusal:
        library.download("d:3", dest, **mistake)
    with pytest.raises(library.StagerError) as told:
        library.wait(dest, timeout=0)
    assert str(told.value) == str(refusal.value)


@pytest.mark.parametrize("line", ["inclde = 'a'", "take = [", "cache_size = '1G'"])
def test_a_refused_config(photos, dest, write_config, line):
    library.hook(config := write_config({"source": photos.url(), "dest": dest}))
    config.write_text(f"{config.read_text()}\n{line}\n")
    with pytest.raises(library.UsageError):
        library.hook(config, check=True, tmeout=1)
    assert is_ready(dest)
    with pytest.raises(library.UsageError):
        library.hook(config)
    assert not is_ready(dest)


@pytest.mark.parametrize("runs", [1, 2])
def test_wait_misses_no_file(write, dest, runs):
    source = write({f"{number:04}": b"x" for number in range(1000)})
    for _ in range(runs):
        library.download(source, dest)
    for name in ("0001", "0501", "0998"):
        (dest / name).rename(dest / "away")
        with pytest.raises(library.StagerError, match=f"'{name}' is gone"):
            library.wait(dest, timeout=0)
        (dest / "away").rename(dest / name)
    assert is_ready(dest)


def test_wait_ends_when_the_disk_fills(sim, dest):
    sim.put_all(blobs := {f"{number}": bytes(4096) for number in range(100)})
    dest.mkdir(parents=True)
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=128k", "small", dest], check=True)
    try:
        work = library.aio.download(sim.url(), dest, files=list(blobs), concurrency=1)
        error = wait_while(dest, work)
    finally:
        subprocess.run(["umount", "--lazy", dest], check=True)
    assert (error.exit_code, "No space left" in str(error)) == (4, True)


def test_a_staged_folder_stands_for_its_last_request(photos, dest, caplog):
    first, second = ([name for name in sorted(BLOBS) if cam in name] for cam in ("cam0", "cam1"))
    library.download(photos.url(), dest, files=[*first, second[0]])
    library.download(photos.url(), dest, files=second[1:])
    (dest / "notes.txt").write_text("mine")
    assert listed(dest) == [*second[1:], "notes.txt"]
    assert "Leaving out 7 files" in caplog.text
    assert len(listed(dest / "cam1")) == 5
    assert listed(dest.parent, include=f"{dest.name}/") == [
        f"{dest.name}/{n}" for n in listed(dest)
    ]
    assert listed(dest, files=first) == first
    (dest / first[0]).unlink()
    assert is_ready(dest) and library.verify(dest).ready
    library.download(photos.url(), dest)
    assert listed(dest) == [*sorted(BLOBS), "notes.txt"]


def test_a_source_of_nothing_but_leftovers_is_explained(photos, dest):
    for folder in ("cam0/", "cam1/"):
        library.download(photos.url(), dest, include=folder)
    for source, include in (dest / "cam0", ()), (dest, "cam0/"), (dest, "cam0"):
        with pytest.raises(library.UsageError, match=r"last download did not select.*one request"):
            listed(source, include=include)


def test_an_edited_leftover_does_not_join_the_next_request(photos, dest):
    first, *others = sorted(BLOBS)
    library.download(photos.url(), dest)
    (dest / first).write_text("corrected")
    assert library.download(photos.url(), dest, files=others, prune=True).leftovers == 1
    assert (listed(dest), (dest / first).read_text()) == (others, "corrected")


@pytest.mark.parametrize("how", ["cut short", "deleted from"])
def test_a_folder_that_lacks_files_is_no_source(photos, dest, tmp_path, how):
    victim = max(BLOBS)
    if how == "cut short":
        photos.fail(victim, status=400)
    library.download(photos.url(), dest)
    (dest / victim).unlink(missing_ok=True)
    for source in (dest, (dest / victim).parent, f"{dest}/*/*.jpg"):
        with pytest.raises(library.UsageError, match="is not ready"):
            library.download(source, tmp_path / "copy")
    (dest / "mine").mkdir()
    (dest / "mine/a").write_text("mine")
    assert listed(dest / "mine") == ["a"]
    (dest / ".stager-journal").unlink()
    (dest / ".stager-status").unlink()
    assert len(listed(dest)) == len(BLOBS)


def test_a_download_under_way_is_waited_for(stager, photos, dest):
    photos.fail(max(BLOBS), status=503)
    run = stager.start("download", photos.url(), dest)
    wait_until(lambda: dest.exists() and len(tree(dest)) == len(BLOBS) - 1)
    reader = stager.start("ls", "-r", "-v", dest)
    wait_until(lambda: "Waiting for" in reader.stderr_so_far())
    photos.clear_faults()
    run.finish()
    assert len(reader.finish().stdout.splitlines()) == len(BLOBS)


def test_a_folder_may_be_weeded_and_published(photos, dest, registry):
    library.download(photos.url(), dest)
    (dest / max(BLOBS)).unlink()
    assert library.publish(dest, "weeded").files == len(BLOBS) - 1


@pytest.mark.parametrize(
    ("selection", "passes"),
    [({"take": 2}, False), ({"sample": 2}, False), ({"take": 99}, True), ({"shard": "0/2"}, True)],
)
def test_a_trial_is_not_the_source(photos, dest, selection, passes):
    library.download(photos.url(), dest, **selection)
    assert is_ready(dest, for_source=photos.url()) == passes and is_ready(dest)


@pytest.mark.parametrize("pinned", [False, True])
def test_a_folder_is_no_missing_name(photos, write, dest, tmp_path, pinned):
    source = library.manifest(write(BLOBS), tmp_path / "m").path if pinned else photos.url()
    options = {"files": [max(BLOBS), "cam0", "gone"], "allow_missing": 2}
    for report in (
        library.download(source, dest, **options),
        library.manifest(source, tmp_path / "some", **options),
    ):
        assert {f.path: f.cause for f in report.failures} == {"cam0": "folder", "gone": "not_found"}


@pytest.mark.parametrize("step", [1, -1])
def test_a_hooks_dataset_waits_for_the_one_that_has_its_list(
    photos, dest, tmp_path, write_config, step
):
    datasets = [
        {"source": photos.url("lists"), "dest": tmp_path / "lists"},
        {"source": photos.url(), "dest": dest, "files": tmp_path / "lists/a.txt", "prune": True},
    ]
    config = write_config(*datasets[::step])
    photos.put("lists/a.txt", b"")
    assert library.hook(config, check=True).exit_code == 0
    photos.fail("lists/a.txt", delay=0.3)
    for name in sorted(BLOBS)[:2]:
        photos.put("lists/a.txt", name.encode())
        assert library.hook(config).ready
        assert list(tree(dest)) == [name]


def test_a_link_into_an_unfinished_download_is_refused(photos, dest, tmp_path):
    photos.fail(min(BLOBS), status=400)
    library.download(photos.url(), dest)
    (tmp_path / "data").mkdir()
    (tmp_path / "data/train").symlink_to(dest / "cam0")
    with pytest.raises(library.UsageError, match="is not ready"):
        listed(tmp_path / "data")


def test_a_download_below_source_that_has_no_file_yet_is_refused(photos, tmp_path):
    library.download(photos.url("cam0"), tmp_path / "data/cats")
    with pytest.raises(library.CredentialError):
        library.download(photos.url("cam1", permissions="r"), tmp_path / "data/dogs")
    with pytest.raises(library.UsageError, match="dogs is not ready"):
        listed(tmp_path / "data")
    assert len(listed(tmp_path / "data", exclude="dogs/")) == 6


def test_a_list_does_not_revive_a_name_that_the_source_has_lost(photos, dest):
    library.download(photos.url(), dest)
    photos.delete(gone := min(BLOBS))
    library.download(photos.url(), dest, files=list(BLOBS), allow_missing=1)
    copy = library.download(dest, dest.with_name("copy"), files=list(BLOBS))
    assert [failure.path for failure in copy.failures] == [gone]


def test_half_of_a_lists_parts_are_refused(photos, dest, tmp_path, caplog):
    photos.put_all({"parts/1.txt": min(BLOBS).encode(), "parts/2.txt": max(BLOBS).encode()})
    photos.fail("parts/2.txt", status=400, times=1)
    library.download(photos.url("parts"), parts := tmp_path / "parts")
    with pytest.raises(library.UsageError, match="parts is not ready"):
        library.download(photos.url(), dest, files=parts)
    library.download(photos.url("parts"), parts)
    library.download(photos.url("parts"), parts, include="2.txt")
    assert listed(photos.url(), files=parts) == [max(BLOBS)]
    assert "Of the list: Leaving out 1 file" in caplog.text
    assert library.download(photos.url(), parts, files=parts / "*.txt").downloaded == 2


def test_leftovers_are_not_uploaded_over_newer_blobs(photos, dest):
    library.download(photos.url(), dest)
    photos.put(max(BLOBS), b"newer")
    library.download(photos.url(), dest, include="cam0/")
    (dest / "notes").write_bytes(b"mine")
    assert library.upload(dest, photos.url(permissions="rwl")).names == ["notes"]


def test_a_copy_of_a_download_undoes_no_newer_blob(sim, dest, tmp_path):
    sim.put_all({"same": b"old", "edited": b"old"})
    library.download(sim.url(), dest)
    time.sleep(0.02)  # a tick of the files' clock
    copy = shutil.copytree(dest, tmp_path / "copy", copy_function=shutil.copy)
    (copy / "edited").write_bytes(b"own")
    sim.put_all({"same": b"newer", "edited": b"newer"})
    report = library.upload(copy, sim.url(permissions="rwl"))
    assert (report.names, sim.content("same")) == (["edited"], b"newer")
    assert "has changed since it was downloaded" in report.failures[0].detail


def test_a_local_file_without_a_time_can_be_pinned(write, dest, tmp_path):
    os.utime((source := write({"a": b"a"})) / "a", (0, 0))
    library.manifest(source, tmp_path / "m.stager")
    assert library.download(tmp_path / "m.stager", dest).downloaded == 1
    edit_keeping_time(source / "a", b"b")
    assert library.download(tmp_path / "m.stager", tmp_path / "later").failed == 1


def test_a_download_that_is_uploaded_back_undoes_nothing(photos, dest):
    library.download(photos.url(), dest)
    photos.put(newer := max(BLOBS), theirs := b"!" * len(BLOBS[newer]), md5=False)
    assert [each.path for each in library.upload(dest, photos.url(permissions="rwl")).failures] == [
        newer
    ]
    folder = photos.url(f"{os.path.dirname(newer)}/", permissions="rwl")
    assert library.upload(dest / newer, folder).failed
    was = (rotten := dest / min(BLOBS)).stat()
    rotten.write_bytes(b"?" * was.st_size)
    os.utime(rotten, ns=(was.st_atime_ns, was.st_mtime_ns))
    assert library.verify(dest).failed
    library.upload(dest, photos.url(permissions="rwl"), exclude=newer)
    assert [photos.content(name) for name in (min(BLOBS), newer)] == [
        BLOBS[min(BLOBS)],
        theirs,
    ]


def test_a_folder_of_lists_may_lose_its_readme(photos, tmp_path):
    photos.put_all({"l/1.txt": min(BLOBS).encode(), "l/README.md": b"hello"})
    library.download(photos.url("l"), tmp_path / "l")
    (tmp_path / "l/README.md").unlink()
    assert listed(photos.url(), files=tmp_path / "l") == [min(BLOBS)]


def test_a_folder_whose_first_download_failed_is_not_read(photos, write):
    dest = write({"cam0/00.jpg": b"half of an earlier copy"})
    with pytest.raises(library.CredentialError):
        library.download(photos.url(lifetime=-60), dest)
    with pytest.raises(library.UsageError, match="did not succeed"):
        listed(dest)
    for name in ("journal", "state", "status"):
        (dest / f".stager-{name}").unlink(missing_ok=True)
    assert listed(dest) == ["cam0/00.jpg"]


@pytest.mark.parametrize(
    "since", ["nothing", "deleted", "another prefix", "a version", "pinned", "damaged"]
)
def test_a_list_gets_a_leftover_only_if_its_source_still_has_it(
    sim, registry, dest, tmp_path, since
):
    sim.put_all({"v1/a": b"1", "v1/b": b"1", "v2/a": b"2", "v2/b": b"2"})
    first = last = sim.url("v1")
    if since == "a version":
        first, last = (library.publish(sim.url(v), "photos").dataset for v in ("v1", "v2"))
    elif since == "pinned":
        first = library.manifest(first, tmp_path / "1.stager").path
        sim.put("v1/b", b"2")
        last = library.manifest(last, tmp_path / "2.stager").path
    library.download(first, dest)
    if since == "deleted":
        sim.delete("v1/b")
        library.download(first, dest)
    elif since == "another prefix":
        last = sim.url("v2")
    elif since == "damaged":
        (dest / "b").write_bytes(b"?")
        assert library.verify(dest).failed
    library.download(last, dest, files=["a"])
    report = library.download(dest, tmp_path / "copy", files=["a", "b"])
    assert [failure.path for failure in report.failures] == ([] if since == "nothing" else ["b"])


def test_a_report_does_not_vouch_for_leftovers(sim, dest):
    sim.put_all({"v1/a": b"1", "v1/b": b"1", "v2/a": b"2"})
    library.download(sim.url("v1"), dest)
    assert library.download(sim.url("v2"), dest).staged(["a", "b"]) == [True, False]


@pytest.mark.root
def test_a_failed_mount_shows_in_its_empty_folder(stager, photos, write):
    (dest := write({"other/a": b"a"}) / "mounted").mkdir()
    stager("mount", photos.url(permissions="w"), dest, "--daemon", code=3)
    stager("wait", dest, "--timeout", "0", code=3)
    with pytest.raises(library.UsageError, match="not ready"):
        listed(dest.parent)
    with library.mount(photos.url(), dest):
        assert len(listed(dest.parent)) == len(BLOBS) + 1
    stager("wait", dest, "--timeout", "0", code=5)


def test_links_to_the_files_of_a_folder_that_is_not_ready_are_refused(photos, dest, tmp_path):
    library.download(photos.url(), dest)
    (split := tmp_path / "split").mkdir()
    (split / "a.jpg").symlink_to(dest / min(BLOBS))
    (dest / max(BLOBS)).unlink()
    assert len(listed(split)) == 1
    photos.put(max(BLOBS), b"newer")
    photos.fail(max(BLOBS), status=400)
    assert library.download(photos.url(), dest).failed
    with pytest.raises(library.UsageError, match="not ready"):
        listed(split)


def test_a_glob_that_the_shell_has_expanded_leaves_dest_not_ready(stager, photos, dest):
    library.download(photos.url(), dest)
    stager("download", photos.url(), f"{dest}-new", "--exclude", "a", dest, code=2)
    assert is_ready(dest)
    stager("download", photos.url(), "--include", "a.py", __file__, dest, code=2)
    assert not is_ready(dest)

"""A part of a source or a list that cannot be read never passes for an empty one."""

import os
import shutil
import subprocess

import pytest

import stager as library
from stager.linux import with_umask
from stager.staging.landing import partial_name
from tests.harness import tree
from tests.harness.command import EXECUTABLE

FILES = {"a/1.jpg": b"1", "b/x/2.jpg": b"2"}


def as_plain_user(*command):
    without_rights = "setpriv", "--bounding-set=-all", "--inh-caps=-all"
    return subprocess.run([*without_rights, EXECUTABLE, *command], capture_output=True, text=True)


@pytest.fixture
def linked(write, dest):
    """A staged source whose folder `b` was a link to a disk that is now away."""
    source, disk = write({"a/1.jpg": b"1"}), write({"x/2.jpg": b"2"}, "disk")
    (source / "b").symlink_to(disk)
    (source / "notes.txt").symlink_to("nowhere")
    library.download(source, dest, include="*.jpg")
    shutil.rmtree(disk)
    return source


@pytest.mark.parametrize("glob", ["*.jpg", "*/*/*.jpg", "b/", "b/x/*.jpg", "b*/x/"])
def test_a_dead_link_that_may_hold_included_files_is_reported(linked, dest, glob):
    report = library.download(linked, dest, include=["a/", glob], prune=True)
    assert [failure.path[0] for failure in report.failures] == ["b"]
    assert tree(dest) == FILES


@pytest.mark.parametrize(
    "selection",
    [
        {"include": "a/"},
        {"include": ["a/*", "/*.jpg"]},
        {"include": "*.jpg", "exclude": "b"},
        {"include": "*.jpg", "exclude": "b/"},
    ],
    ids=str,
)
def test_a_dead_link_that_cannot_is_not(linked, dest, selection):
    assert library.download(linked, dest, **selection).failures == []


@pytest.mark.parametrize(
    ("lists", "trouble"),
    [
        ("", "closed"),
        ("*/*.txt", "closed"),
        ("**/*.txt", "dead folder"),
        ("{a,b}/*.txt", "dead folder"),
        ("*/*.txt", "dead file"),
        ("{a,b}/list.txt", "gone"),
    ],
)
def test_a_part_of_a_list_that_cannot_be_read_is_refused(stager, write, dest, lists, trouble):
    folder = write({"a/list.txt": b"a/1.jpg", "b/list.txt": b"b/x/2.jpg"}, "lists")
    command = "download", write(FILES), dest, "--files", folder / lists, "--prune"
    stager(*command)
    if trouble == "closed":
        (folder / "b").chmod(0)
    else:
        (part := folder / ("b" if trouble == "dead folder" else "b/list.txt")).rename(dest / ".b")
        if trouble != "gone":
            part.symlink_to("nowhere")
    done = as_plain_user(*command)
    assert (done.returncode, "lists/b" in done.stderr) == (2, True)
    assert tree(dest).items() >= FILES.items()


def test_a_list_in_storage_that_braces_name_must_exist(sim, dest):
    sim.put_all({"a.txt": b"1.jpg", "1.jpg": b"1"})
    with pytest.raises(library.UsageError, match=r"no file .*b\.txt"):
        library.download(sim.url(), dest, files=sim.url("{a,b}.txt"))


def test_an_upload_reports_a_dead_link_that_may_hold_included_files(sim, linked):
    url = sim.url(permissions="rwl")
    assert [each.path for each in library.upload(linked, url, include="*.jpg").failures] == ["b"]
    assert library.upload(linked, url, include="*.jpg", exclude="b/").failures == []


@pytest.mark.parametrize("selection", [{"shard": "0/2"}, {"shard": "1/2"}, {"sample": 1}], ids=str)
def test_a_dead_link_is_no_other_nodes_matter(linked, dest, selection):
    with pytest.raises(library.UsageError, match="in 'b'"):
        library.download(linked, dest, include="*.jpg", prune=True, **selection)
    assert tree(dest) == FILES


def test_a_closed_folder_of_a_source_is_refused_unless_it_is_left_out(write, dest):
    (source := write(FILES)).joinpath("b").chmod(0)
    for flags, code in {"--include=*.jpg": 3, "--exclude=b": 0, "--include=[a]/*": 0}.items():
        assert as_plain_user("download", source, dest, flags).returncode == code
    assert tree(dest) == {"a/1.jpg": b"1"}


@pytest.mark.root
@pytest.mark.parametrize("closed", ["a/1.jpg", "b/x"])
def test_files_that_the_trainer_may_not_read_are_not_ready_for_it(write, dest, closed):
    library.download(write(FILES), dest)
    shutil.chown(dest / closed, 1234, 1234)
    (dest / closed).chmod(0o750)
    done = as_plain_user("wait", dest, "--timeout", "0")
    assert done.returncode == 4 and "may not read" in done.stderr
    assert library.wait(dest, timeout=0).files == len(FILES)


@pytest.mark.root
def test_a_folder_whose_state_another_user_made_still_knows_its_leftovers(write, dest):
    source, state = write(FILES), dest / ".stager-state"
    with with_umask("002"):
        for _ in range(2):
            library.download(source, dest)
    assert state.stat().st_mode & 0o777 == 0o664
    os.chown(state, 65534, 65534)
    assert as_plain_user("download", source, dest, "--include", "a/", "--prune").returncode == 0
    assert tree(dest) == {"a/1.jpg": b"1"}


@pytest.mark.root
def test_another_user_s_lock_and_half_of_a_file_stop_no_run(write, dest):
    library.download(source := write(FILES), dest)
    write({"big": (data := bytes(20 << 20))}, source)
    (dest / partial_name("big")).write_bytes(b"half")
    for own in dest.glob(".stager-*"):
        os.chown(own, 65534, 65534)
    assert as_plain_user("download", source, dest).returncode == 0
    assert tree(dest) == FILES | {"big": data}
    os.chown(dest / "a", 65534, 65534)
    write({"a/new.jpg": b"3"}, source)
    assert "Check who owns 'a/" in as_plain_user("download", source, dest).stderr

"""A part of a source or a list that cannot be read never passes for an empty one."""

import shutil
import subprocess

import pytest

import stager as library
from tests.harness import tree
from tests.harness.command import EXECUTABLE

FILES = {"a/1.jpg": b"1", "b/x/2.jpg": b"2"}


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
    as_plain_user = "setpriv", "--bounding-set=-all", "--inh-caps=-all"
    done = subprocess.run([*as_plain_user, EXECUTABLE, *command], capture_output=True, text=True)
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

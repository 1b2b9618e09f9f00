"""One file, or a glob, as SOURCE."""

import pytest

import stager as library
from tests.harness import tree

FILES = {"d/a b.jpg": b"1", "d/c.txt": b"2", "d/e/f.jpg": b"3", "d[1]/g.jpg": b"4", "top": b"5"}


@pytest.fixture(params=["blob", "folder", "file-url"])
def place(request, sim, write):
    if request.param == "blob":
        sim.put_all(FILES)
        return sim.url
    scheme = "file://" if request.param == "file-url" else ""
    return lambda path: f"{scheme}{write(FILES)}/{path}"


@pytest.mark.parametrize(
    ("path", "staged"),
    [
        ("d/a b.jpg", {"a b.jpg"}),
        ("top", {"top"}),
        ("d/*.jpg", {"a b.jpg"}),
        ("d/*", {"a b.jpg", "c.txt", "e/f.jpg"}),
        ("d/**/*.jpg", {"a b.jpg", "e/f.jpg"}),
        ("*/e/", {"d/e/f.jpg"}),
        ("d[1]", {"g.jpg"}),
    ],
)
def test_a_source_is_a_folder_or_else_a_file_or_else_a_glob(place, tmp_path, path, staged):
    library.download(place(path), tmp_path / "dest", progress=False)
    assert tree(tmp_path / "dest").keys() == staged


def test_a_folder_costs_no_request_more_and_wins_over_a_blob_of_its_name(sim, tmp_path):
    sim.put_all({"d": b"blob", "d/a": b"1"})
    assert library.download(sim.url("d"), tmp_path, progress=False).requests == 2
    assert tree(tmp_path) == {"a": b"1"}


def test_one_blob_needs_no_listing_and_can_be_pinned(sim, tmp_path):
    sim.put_all(FILES)
    pinned = library.manifest(sim.url("d/c.txt", permissions="r"), tmp_path / "m.stager")
    library.download(sim.url("d/a b.jpg", permissions="r"), tmp_path / "dest")
    assert tree(tmp_path / "dest") == {"a b.jpg": b"1"}
    assert (pinned.files, pinned.source) == (1, sim.url("d/", sas=False))


def test_a_local_file_may_land_beside_itself(write):
    folder = write(FILES)
    library.download(folder / "top", folder / "out", progress=False)
    assert tree(folder / "out") == {"top": b"5"}


def test_a_glob_narrows_a_list_and_is_refused_beside_include(place, tmp_path):
    library.download(place("d/*.jpg"), tmp_path / "dest", files=["a b.jpg", "c.txt"])
    assert tree(tmp_path / "dest").keys() == {"a b.jpg"}
    with pytest.raises(library.UsageError, match=r"--include '/\*\.jpg'"):
        library.download(place("d/*.jpg"), tmp_path / "dest", include="*.txt")


def test_a_glob_that_matches_only_folders_names_the_slash(sim, tmp_path):
    sim.put("cam0/a.jpg", b"a")
    with pytest.raises(library.UsageError, match="end the glob with a slash"):
        library.download(sim.url().replace("?", "/cam*?"), tmp_path / "d")
    assert library.download(sim.url().replace("?", "/cam*/?"), tmp_path / "d").files == 1

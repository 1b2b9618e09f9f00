"""`--prune` removes what stager put there and is no longer selected, and nothing else."""

import contextlib

import pytest

import stager as library
from stager.simulator import GeneratedBlobs
from tests.harness import edit_keeping_time, tree


def test_removes_only_its_own_unselected_files(stager, sim, tmp_path):
    names = ["keep.jpg", "old/a.jpg", "shared/b.jpg", "edited.jpg", "swapped.jpg", "moved/c.jpg"]
    sim.put_all(dict.fromkeys(names, b"blob"))
    dest, outside = tmp_path / "dest", tmp_path / "outside"
    library.download(sim.url(), dest)
    (dest / "shared/notes.txt").write_bytes(b"mine")
    (dest / "edited.jpg").write_bytes(b"my edit")
    (dest / "empty").mkdir()
    (dest / "moved").rename(outside)
    (dest / "moved").symlink_to(outside)
    (dest / "swapped.jpg").unlink()
    (dest / "swapped.jpg").symlink_to("keep.jpg")

    assert library.download(sim.url(), dest, files=["keep.jpg"]).pruned == 0
    result = stager("download", sim.url(), dest, "--include", "keep.jpg", "--prune", "--json")
    assert result.json["pruned"] == 2
    assert set(tree(dest)) == {"keep.jpg", "edited.jpg", "swapped.jpg", "shared/notes.txt"}
    assert tree(outside) == {"c.jpg": b"blob"}
    assert (dest / "empty").is_dir() and not (dest / "old").exists()
    assert library.verify(dest).files == 1


@pytest.mark.parametrize("switch", [False, True])
def test_spares_an_edit_that_kept_the_size_and_the_time(sim, dest, switch):
    sim.put_all(dict.fromkeys(["keep", "edited", "chmod"], b"blob"))
    library.download(sim.url(), dest, switch=switch)
    edit_keeping_time(dest / "edited", b"mine")
    (dest / "chmod").chmod(0o600)
    library.download(sim.url(), dest, include="keep", prune=True)
    assert tree(dest) == {"keep": b"blob", "edited": b"mine"}


@pytest.mark.parametrize("flags", ["-r", "-rl"])
def test_the_output_of_an_ls_that_failed_removes_nothing(stager, sim, dest, flags):
    sim.put("z", b"last")
    library.download(sim.url(), dest)
    sim.generate(GeneratedBlobs(5001, size=1))
    sim.fail(on="list", skip=1, status=403, delay=0.5)
    listed = stager("ls", flags, sim.url(), code=3).stdout
    assert listed.count("\n") > 5000
    prune = "--files", "-", "--include", "*00", "--prune"
    assert "List again" in stager("download", sim.url(), dest, *prune, input=listed, code=2).stderr
    assert tree(dest)["z"] == b"last"


def test_a_file_becomes_a_folder_and_back(stager, sim, tmp_path):
    for name in ("a", "a/b/c", "a"):
        for old in list(sim.names()):
            sim.delete(old)
        sim.put(name, name.encode())
        stager("download", sim.url(), tmp_path, "--prune")
        assert tree(tmp_path) == {name: name.encode()}


def test_keeps_a_selected_file_that_could_not_be_fetched(sim, tmp_path):
    sim.put_all({"a.jpg": b"a", "b.jpg": b"b"})
    library.download(sim.url(), tmp_path)
    sim.delete("b.jpg")
    assert library.download(sim.url(), tmp_path, files=["a.jpg", "b.jpg"], prune=True).failed == 1
    assert set(tree(tmp_path)) == {"a.jpg", "b.jpg"}


@pytest.mark.parametrize(
    "mistake",
    [{"include": "typo/"}, {"files": []}, {"files": ["data/a.jpg"]}, {"files": ["typo.jpg"]}],
    ids=str,
)
def test_a_mistaken_selection_removes_nothing(sim, tmp_path, mistake):
    sim.put_all({"a.jpg": b"a", "b.jpg": b"b"})
    library.download(sim.url(), tmp_path)
    with contextlib.suppress(library.UsageError):
        assert library.download(sim.url(), tmp_path, prune=True, **mistake).failed
    assert set(tree(tmp_path)) == {"a.jpg", "b.jpg"}


def test_a_listing_that_breaks_off_removes_nothing(simulate, tmp_path):
    sim = simulate(page_size=1)
    sim.put_all({"a.jpg": b"a", "b.jpg": b"b"})
    library.download(sim.url(), tmp_path)
    sim.fail(on="list", skip=1, status=400)
    with pytest.raises(library.StagerError):
        library.download(sim.url(), tmp_path, prune=True)
    assert set(tree(tmp_path)) == {"a.jpg", "b.jpg"}


@pytest.mark.parametrize("kind", ["prefix", "list", "manifest"])
def test_a_glob_that_matches_nothing_is_refused_with_a_shard_too(tmp_path, kind):
    folder, dest = tmp_path / "source", tmp_path / "dest"
    folder.mkdir()
    (folder / "a.jpg").write_bytes(b"a")
    source, options = folder, {"files": ["a.jpg"]} if kind == "list" else {}
    if kind == "manifest":
        source = library.manifest(folder, tmp_path / "m.stager").path
    library.download(source, dest, **options)
    shares = []
    for shard in ("0/2", "1/2"):
        with pytest.raises(library.UsageError, match="is selected"):
            library.download(source, dest, include="*.JPG", shard=shard, prune=True, **options)
        assert tree(dest) == {"a.jpg": b"a"}
        assert not (dest / ".stager-ready").exists()
        shares.append(library.inspect(source, include="*.jpg", shard=shard, **options).files)
    assert sorted(shares) == [0, 1]


def test_a_list_that_is_mostly_wrong_removes_nothing(sim, small, dest):
    library.download(sim.url(), dest)
    report = library.download(sim.url(), dest, files=["0/00.bin", "typo", "typo2"], prune=True)
    assert (report.failed, report.pruned, tree(dest)) == (2, 0, small)


def test_a_linked_folder_that_is_away_removes_nothing(write, dest, tmp_path):
    source, disk = write({"a": b"a"}), write({"b": b"b"}, "other disk")
    (source / "linked").symlink_to(disk)
    library.download(source, dest)
    disk.rename(tmp_path / "away")
    assert library.download(source, dest, prune=True, allow_missing=1).failed
    assert set(tree(dest)) == {"a", "linked/b"}


def test_a_collision_that_lasts_removes_nothing(sim, dest):
    sim.put("old", b"1")
    library.download(sim.url(), dest)
    sim.put_all({"a": b"2", "a/b": b"3"})
    assert library.download(sim.url(), dest, exclude="old", prune=True).failed == 1
    assert "old" in tree(dest)


@pytest.mark.parametrize("inside", ["source", "list", "open list", "manifest", "link"])
def test_the_runs_own_inputs_stay(write, dest, inside):
    outside = write({"x": b"x"}, "outside")
    first = write({"raw/x": b"x", "list.txt": b"x\n", "old": b"old"})
    library.manifest(outside, first / "m.stager")
    library.download(first, dest)
    opened = (dest / "list.txt").open()
    source, options, kept = {
        "source": (dest / "raw", {}, "raw/x"),
        "list": (outside, {"files": dest / "list.txt"}, "list.txt"),
        "open list": (outside, {"files": opened}, "list.txt"),
        "manifest": (dest / "m.stager", {}, "m.stager"),
        "link": (outside, {}, "raw/x"),
    }[inside]
    if inside == "link":
        (outside / "x").unlink()
        (outside / "x").symlink_to(dest / "raw/x")
    with opened:
        library.download(source, dest, prune=True, **options)
    assert set(tree(dest)) == {"x", kept}


def test_spares_the_files_of_another_download_inside_dest(sim, dest):
    sim.put_all({"train/a": b"a", "val/b": b"b", "c": b"c"})
    library.download(sim.url(), dest)
    library.download(sim.url("train"), dest / "train")
    assert library.download(sim.url(), dest, include="val/", prune=True).pruned == 1
    assert library.wait(dest / "train", timeout=0).files == 1


def test_a_registry_that_is_dest_itself_is_not_pruned(write, tmp_path):
    library.publish(write({"a.jpg": b"a"}), "photos", registry=tmp_path / "registry")
    library.download(tmp_path / "registry", dest := tmp_path / "copy")
    for _ in range(2):
        assert library.download("photos:1", dest, registry=dest, prune=True).pruned == 0

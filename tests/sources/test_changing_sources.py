"""Shards add up to the selection though the source changes, and groups stay whole."""

import os
import time

import fsspec
import pytest

import stager as library
from tests.harness import tree

FILES = {f"photos/{n:03}.jpg": b"x" for n in range(60)}
ADDED = {"photos/000-new.jpg": b"x"}
PAIRS = {
    form % n: b"x" for form in ("a/%03d.jpg", "b/%03d.seg.png", "c/%03d.txt") for n in range(20)
}


@pytest.fixture
def staged(tmp_path_factory):
    def download(source, **options):
        dest = tmp_path_factory.mktemp("node")
        library.download(source, dest, progress=False, **options)
        return set(tree(dest))

    return download


@pytest.mark.parametrize(
    "options", [{}, {"take": 40}, {"sample": 40}, {"include": "*.jpg"}, {"group_by_stem": True}]
)
def test_an_added_blob_moves_no_other(sim, staged, options):
    sim.put_all(FILES)
    first = staged(sim.url(), shard="0/2", **options)
    sim.put_all(ADDED)
    second = staged(sim.url(), shard="1/2", **options)
    assert first and second and not first & second
    assert staged(sim.url(), **options) - first - second <= set(ADDED)


@pytest.mark.parametrize("kind", ["folder", "glob", "parts", "mltable"])
def test_whatever_is_found_by_listing_is_dealt_by_name(write, staged, kind):
    source, options = write(FILES), {}
    if kind == "parts":
        options["files"] = write({"1.txt": "\n".join(FILES).encode()}, "parts")
    elif kind == "mltable":
        options["files"] = write({"MLTable": b"paths:\n- pattern: ./photos/*.jpg\n"}) / "MLTable"
    url = source / "*/*.jpg" if kind == "glob" else source
    first = staged(url, shard="0/2", **options)
    assert library.inspect(url, nodes=2, **options).nodes[0].files == len(first)
    write(ADDED)
    write({"0.txt": "\n".join(ADDED).encode()}, "parts")
    second = staged(url, shard="1/2", **options)
    assert not first & second and first | second >= set(FILES)


@pytest.mark.parametrize("pack", [False, True])
def test_a_name_that_moves_needs_stable_shards(write, staged, tmp_path, monkeypatch, pack):
    monkeypatch.setenv("STAGER_REGISTRY", str(tmp_path / "registry"))
    library.publish(write(FILES), "d", pack=pack, progress=False)
    for source, files in (("d:latest", None), (write(FILES), "d:latest"), ("d:1", "d:latest")):
        with pytest.raises(library.UsageError, match=r"version's number.* --stable-shards"):
            staged(source, files=files, shard="0/2")
    assert staged("d:latest", shard="0/1") == set(FILES)
    first = staged("d:latest", shard="0/2", stable_shards=True)
    assert library.inspect("d:1", nodes=2, stable_shards=True).nodes[0].files == len(first)
    library.publish(write(ADDED), "d", pack=pack, progress=False)
    second = staged("d:latest", shard="1/2", stable_shards=True)
    assert not first & second and first | second >= set(FILES)


@pytest.mark.parametrize("pinned", [False, True])
@pytest.mark.parametrize("options", [{"sample": 10}, {"take": 10}, {"sample": 30, "take": 10}])
def test_groups_stay_whole(write, staged, tmp_path, caplog, pinned, options):
    source = write(PAIRS)
    if pinned:
        source = library.manifest(source, tmp_path / "all.stager", progress=False).path
    shards = [staged(source, group_by_stem=True, shard=f"{k}/2", **options) for k in range(2)]
    assert sum(map(len, shards)) == 12
    assert all(len(names) == 3 * len({name[2:5] for name in names}) for names in shards)
    assert "--group-by-stem" not in caplog.text
    staged(source, **options)
    assert "Add --group-by-stem" in caplog.text


def test_equal_names_in_two_folders_are_no_pair(write, staged, caplog):
    staged(write({f"{kind}/{n}.jpg": b"x" for kind in "ab" for n in range(20)}), sample=5)
    assert "--group-by-stem" not in caplog.text


@pytest.mark.parametrize("files", [None, ["a"]])
def test_other_bytes_under_the_same_size_and_time_are_not_missed(write, tmp_path, cache, files):
    def unpack(data):
        time.sleep(0.02)  # a file's times move in ticks
        os.utime((source := write({"a": data})) / "a", (1, 1))
        return source

    library.download(unpack(b"cat"), tmp_path / "one", files=files, cache_dir=cache)
    for dest in (tmp_path / "two", tmp_path / "one"):
        library.download(unpack(b"dog"), dest, files=files, cache_dir=cache)
        assert tree(dest) == {"a": b"dog"}
    for data in (b"cow", b"hen"):
        fs = fsspec.filesystem("stager", source=unpack(data), files=files, cache_dir=cache)
        assert fs.cat_file("a") == data


def test_a_change_of_mode_spoils_no_manifest_and_no_digest(write, tmp_path):
    library.manifest(source := write({"a": b"a"}), pinned := tmp_path / "m.stager")
    digest = library.download(source, tmp_path / "one").digest
    time.sleep(0.02)
    (source / "a").chmod(0o400)
    assert library.download(pinned, tmp_path / "two").downloaded == 1
    assert library.download(source, tmp_path / "three").digest == digest


def test_a_local_file_that_is_being_written_replaces_nothing(write, tmp_path):
    library.download(source := write({"model": b"whole"}), dest := tmp_path / "dest")
    with (source / "model").open("wb"), (source / "train.log").open("wb"):
        report = library.download(source, dest)
    assert [(failure.path, failure.cause) for failure in report.failures] == [("model", "changed")]
    assert tree(dest) == {"model": b"whole", "train.log": b""}


def test_a_pinned_local_file_that_is_open_for_writing_is_not_read(write, tmp_path):
    from stager.adapters.torch import Dataset

    with (write({"a": b"half"}) / "a").open("ab"):
        library.manifest(tmp_path / "photos", pinned := tmp_path / "pinned.stager")
        (failure,) = library.download(pinned, tmp_path / "out").failures
        assert failure.cause == "changed"
        with pytest.raises(OSError, match="open for writing"):
            Dataset(tmp_path / "photos")[0]
    assert not library.download(pinned, tmp_path / "out").failed

"""`publish --onto`."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import stager as library
from tests.harness import tree

OLD = {"a": b"one", "m/b": b"two", "z": b"three"}
NEW = {"m/b": b"replaced", "m/c": b"added"}


def staged(dataset, tmp_path):
    assert not library.download(dataset, tmp_path / "out" / dataset).failed
    return tree(tmp_path / "out" / dataset)


@pytest.mark.parametrize("pack", [False, True])
def test_files_are_added_and_replaced_and_outlive_their_base(
    stager, sim, write, tmp_path, monkeypatch, pack
):
    monkeypatch.setenv("STAGER_REGISTRY", sim.url("reg", permissions="rlwd"))
    library.publish(write(OLD, "old"), "photos", pack=pack)
    made = stager("publish", write(NEW), "photos", "--onto", "photos:1", "--json").json
    assert (made["dataset"], made["uploaded"], made["packed"]) == ("photos:2", 2, pack)
    assert not library.publish(write(NEW), "photos", onto="photos:1").new
    assert not library.publish(write(OLD | NEW, "whole"), "photos", pack=pack).new
    assert staged("photos:1", tmp_path) == OLD
    library.delete_dataset("photos:1")
    library.gc_datasets(older_than=0)
    assert staged("photos:2", tmp_path) == OLD | NEW


def test_of_several_at_once_one_wins_and_the_others_are_told(any_registry, write, tmp_path):
    library.publish(write(OLD), "photos")

    def add(name, onto="photos:1"):
        try:
            return library.publish(write({name: name.encode()}, name), "photos", onto=onto).dataset
        except library.StagerError as error:
            return str(error)

    with ThreadPoolExecutor() as threads:
        told = list(threads.map(add, "pqr"))
    assert told.count("photos:2") == 1
    assert sum("--onto photos:2" in text for text in told) == 2
    for name in "pqr":
        add(name, "photos:latest")
    assert staged("photos:4", tmp_path) == OLD | {"p": b"p", "q": b"q", "r": b"r"}


def test_labels_are_carried_over_or_replaced_by_a_whole_list(any_registry, write, tmp_path):
    lists = write({"1.txt": b"a\nm/b\nz\n", "2.txt": b"m/c\n", "3.txt": b"a\nm/b\nm/c\nz\n"}, "l")
    library.publish(write(OLD, "old"), "photos", files=lists / "1.txt")
    with pytest.raises(library.StagerError, match="whole list"):
        library.publish(write(NEW), "photos", onto="photos:1", files=lists / "2.txt")
    with pytest.raises(library.StagerError, match="nowhere"):
        library.publish(write(NEW), "photos", onto="photos:1", files=["a", "m/c", "nowhere"])
    assert library.publish(write(NEW), "photos", onto="photos:1").labels == "1.txt"
    made = library.publish(write(NEW), "photos", onto="photos:2", files=lists / "3.txt")
    assert made.labels == "3.txt"
    assert staged(made.dataset, tmp_path) == OLD | NEW


@pytest.mark.parametrize("make", [library.publish, library.register])
def test_no_version_has_a_file_where_it_needs_a_folder(sim, registry, tmp_path, make):
    sim.put_all({"a": b"file", "a/b/c": b"below", "marker": b"", "marker/d": b"d"})
    with pytest.raises(library.UsageError, match="'a' would be both a file and a folder"):
        make(sim.url(), "photos")
    assert make(sim.url(), "photos", exclude="a/b/").dataset == "photos:1"
    assert staged("photos:1", tmp_path) == {"a": b"file", "marker/d": b"d"}


def test_what_cannot_be_built_on_is_refused(any_registry, write):
    library.publish(write(OLD), "photos")
    library.register(write(OLD), "pinned")
    for number, (name, onto, file, cause) in enumerate(
        [
            ("photos", "photos:1", "m", "both a file and a folder"),
            ("photos", "photos:1", "a/x", "both a file and a folder"),
            ("photos", "photos:7", "x", "no version"),
            ("photos", "", "x", "cannot name"),
            ("other", "photos:1", "x", "stager publish photos:1 other"),
            ("pinned", "pinned:1", "x", "stager publish pinned:1 pinned"),
        ]
    ):
        with pytest.raises(library.errors.UsageError, match=cause):
            library.publish(write({file: b"x"}, str(number)), name, onto=onto)
    assert len(library.list_datasets()) == 2


@pytest.mark.parametrize("pack", [False, True])
def test_a_base_that_has_lost_a_file_makes_no_version(sim, write, tmp_path, monkeypatch, pack):
    monkeypatch.setenv("STAGER_REGISTRY", sim.url("reg", permissions="rlwd"))
    library.publish(write({"a": b"lost"}, "old"), "photos", pack=pack)
    sim.delete(next(name for name in sim.names("reg/objects") if b"lost" in sim.content(name)))
    with pytest.raises(library.StagerError, match="stored 'a' of photos:1 is gone"):
        library.publish(write(NEW), "photos", onto="photos:1")
    library.publish(write({"a": b"lost"}), "photos", onto="photos:1")
    assert staged("photos:2", tmp_path) == NEW | {"a": b"lost"}


def test_a_version_that_is_published_again_keeps_its_labels(registry, write, tmp_path):
    (labels := tmp_path / "labels.csv").write_bytes(b"path,label\na,cat\nz,dog\n")
    library.publish(write(OLD), "photos", files=labels)
    packed = library.publish("photos:1", "photos", pack=True).dataset
    assert staged(f"{packed}/labels", tmp_path) == {"labels.csv": labels.read_bytes()}


@pytest.mark.parametrize("make", [library.publish, library.register])
def test_a_whole_copy_under_another_name_has_its_own_labels(
    sim, write, tmp_path, monkeypatch, caplog, make
):
    monkeypatch.setenv("STAGER_REGISTRY", sim.url("reg", permissions="rlwd"))
    (labels := tmp_path / "labels.csv").write_bytes(b"path,label\na,cat\nz,dog\n")
    library.publish(write(OLD), "photos", files=labels)
    assert make("photos:1", "part", include="a").labels is None
    assert "photos:1/labels is not carried over" in caplog.text
    assert make("photos:1", "copy").labels == "labels.csv"
    assert not make("photos:1", "copy").new
    library.delete_dataset("photos:1")
    library.gc_datasets(older_than=0)
    assert staged("copy:1/labels", tmp_path) == {"labels.csv": labels.read_bytes()}


def test_a_source_with_none_of_the_lists_files_must_be_an_empty_folder(
    sim, registry, write, tmp_path
):
    library.publish(write(OLD, "old"), "photos")
    (labels := tmp_path / "labels.txt").write_text("\n".join(OLD))
    for mistaken in (sim.url("typo"), write({"too deep/a": b"new"})):
        with pytest.raises(library.UsageError, match="None of the list's files"):
            library.publish(mistaken, "photos", onto="photos:1", files=labels)
    (empty := tmp_path / "empty").mkdir()
    assert library.publish(empty, "photos", onto="photos:1", files=labels).labels == labels.name


@pytest.mark.parametrize("link", ["m", "m/b"])
def test_a_link_to_nothing_does_not_pass_for_a_file_to_carry_over(registry, write, link):
    library.publish(write(OLD, "old"), "photos")
    new = write({"y": b"added"})
    (new / link).parent.mkdir(exist_ok=True)
    (new / link).symlink_to("absent")
    with pytest.raises(library.StagerError, match="m/b"):
        library.publish(new, "photos", onto="photos:1", files=[*OLD, "y"])


def test_a_cut_file_replaces_nothing_through_a_manifest_either(registry, write, tmp_path):
    library.publish(write({"a.json": b'{"a": [1, 2]}'}), "photos")
    library.manifest(write({"a.json": b'{"a": [1'}), tmp_path / "m.stager")
    with pytest.raises(library.UsageError, match="cut short"):
        library.publish(tmp_path / "m.stager", "photos")


@pytest.mark.parametrize("name", ["labels.csv", "meta/labels.csv"])
def test_a_corrected_list_in_the_source_does_not_become_a_data_file(registry, write, name):
    old = write({"labels.csv": b"path,label\na,cat\nz,dog\n"}, "lists") / "labels.csv"
    library.publish(write(OLD), "photos", files=old)
    new = write({"c": b"c", name: (rows := old.read_bytes() + b"c,fox\n")}, "new")
    with pytest.raises(library.UsageError, match="differs from photos:1/labels"):
        library.publish(new, "photos", onto="photos:1")
    made = library.publish(new, "photos", onto="photos:1", files=new / name)
    assert library.cat(f"{made.dataset}/labels") == rows


def test_a_folder_may_bring_its_own_labels_where_others_have_theirs(registry, write):
    old = write({"labels.csv": b"path\nday1/labels.csv\n"}, "lists") / "labels.csv"
    library.publish(write({"day1/labels.csv": b"1"}), "photos", files=old)
    made = library.publish(write({"day2/labels.csv": b"2"}, "new"), "photos", onto="photos:1")
    assert made.files == 2

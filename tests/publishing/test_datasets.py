"""Listing, showing and comparing versions, and the registry's stored form."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import stager as library
from tests.harness import tree

LAYOUT_1 = Path(__file__).with_name("data") / "layout-1"


@pytest.fixture
def filled(tmp_path, write, monkeypatch):
    monkeypatch.setenv("STAGER_REGISTRY", str(tmp_path / "registry"))
    folder = write({"same": b"1", "edited": b"2", "gone": b"3"})
    library.publish(folder, "photos", tags={"site": "north", "split": "train"})
    (folder / "gone").unlink()
    write({"edited": b"4", "new\x1b[2J": b"5"})
    library.publish(folder, "photos", tags={"site": "south", "split": "train"}, description="Mai")
    library.publish(folder, "birds")
    return tmp_path / "registry"


def test_list_filters_by_name_and_by_every_tag(stager, filled):
    def listed(*args, **options):
        return [version.dataset for version in library.list_datasets(*args, **options)]

    assert listed() == ["birds:1", "photos:1", "photos:2"]
    assert listed("photos") == listed(tags={"split": "train"}) == ["photos:1", "photos:2"]
    assert listed(tags={"split": "test"}) == []
    found = stager("datasets", "list", "--tag", "split=train", "--tag", "site=south", "--json")
    assert found.json == {"versions": [library.show_dataset("photos:2").as_dict()]}
    lines = stager("datasets", "list").stdout.splitlines()
    assert [line.split()[0] for line in lines] == ["DATASET", *listed()]
    assert "KEY=VALUE" in stager("datasets", "list", "--tag", "split", code=2).stderr


def test_show_and_diff(stager, filled):
    shown = stager("datasets", "show", "photos:latest").stdout
    assert all(text in shown for text in ("photos:2", "Mai", "site=south", "bytes kept"))
    difference = stager("datasets", "diff", "photos:1", "photos:latest")
    assert difference.stdout == "+ new\\x1b[2J\n- gone\n~ edited\n"
    assert "1 added, 1 removed, 1 changed, 1 unchanged" in difference.stderr
    assert library.diff_datasets("photos:2", "birds:1").unchanged == 3


def test_latest_goes_by_number_not_by_spelling(filled):
    for number in (9, 10):
        shutil.copy(filled / "versions/photos/1.json", filled / f"versions/photos/{number}.json")
    assert library.show_dataset("photos").version == 10


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("photos:3", "no version '3'. It has 2, 1;"),
        ("photos:v1", "no version 'v1'. It has 2, 1;"),
        ("photos:0", "no version '0'. It has 2, 1;"),
        ("Photos:1", "no dataset Photos. .* has photos:2, birds:1"),
        ("my photos:1", "cannot name a dataset. .* has photos:2, birds:1"),
        ("photos-only", "NAME:latest"),
    ],
)
def test_what_does_not_exist_is_answered_with_what_does(filled, tmp_path, source, message):
    with pytest.raises(library.UsageError, match=message):
        library.download(source, tmp_path / "out")


def rewrite(path, data):
    path.unlink()
    path.write_bytes(data)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"layout": 3}, "layout 3, .* Upgrade"),
        ({"manifest": "../../elsewhere"}, "damaged"),
        ({"source": "objects/../../"}, "damaged"),
        ({"tags": ["a"]}, "damaged"),
        ({"files": "3"}, "damaged"),
        ({"labels": {"name": "x"}}, "damaged"),
        ({"digest": "0" * 64}, "not the manifest"),
    ],
)
def test_a_record_is_checked(filled, tmp_path, change, message):
    path = filled / "versions/photos/2.json"
    rewrite(path, json.dumps(json.loads(path.read_text()) | change).encode())
    with pytest.raises(library.UsageError, match=message):
        library.download("photos:latest", tmp_path / "out")
    assert library.download("photos:1", tmp_path / "out").files == 3


def test_nothing_is_added_to_a_dataset_of_a_newer_layout(filled, write):
    rewrite(filled / "versions/photos/2.json", b'{"format": "stager-registry", "layout": 3}')
    before = tree(filled)
    with pytest.raises(library.UsageError, match="layout 3"):
        library.publish(write({"more": b"6"}), "photos")
    assert tree(filled) == before


def test_layout_1_is_still_read(tmp_path):
    version = library.show_dataset("sample:1", registry=LAYOUT_1)
    assert (version.description, version.tags) == ("Two files", {"split": "train"})
    library.download("sample:1", tmp_path, registry=LAYOUT_1)
    assert tree(tmp_path) == {"a.txt": b"alpha\n", "b/c.txt": b"gamma\n"}


def test_only_writing_loads_the_sdk_and_only_versions_load_the_registry(
    registry, sim, write, tmp_path
):
    library.publish(write({"a": b"1"}), "photos")
    script = """if True:
        import sys, stager
        def loaded(*parts): return [m for m in sys.modules if any(p in m for p in parts)]
        stager.download(sys.argv[1], "plain")
        assert not loaded("sources.catalog", "azureml.rest", "workspaces")
        stager.download("photos:latest", "version")
        assert not loaded("azure.")
    """
    subprocess.run([sys.executable, "-c", script, sim.url("reg")], cwd=tmp_path, check=True)

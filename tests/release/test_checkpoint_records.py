"""Checkpoints of format version 1 open whole, also once copied to another account."""

from pathlib import Path

import pytest

import stager
from tests.harness import tree

STORED = tree(Path(__file__).with_name("checkpoints-1") / "run")


@pytest.fixture
def url(sim):
    sim.put_all({f"copy/{name}": data for name, data in STORED.items()})
    return sim.url("copy", permissions="rwld")


def test_they_are_listed_restored_and_deleted(sim, url, write, tmp_path):
    assert [(each.name, each.nodes) for each in stager.list_checkpoints(url)] == [
        ("last", 1),
        ("last", 2),
    ]
    stager.restore_checkpoint(url, tmp_path / "dest")
    assert tree(tmp_path / "dest") == {"rank0": b"zero\n", "rank1": b"one\n"}
    assert stager.save_checkpoint(write({"f": b""}, "new"), url, keep=1).deleted == ["last", "last"]
    assert not sim.names("copy/last")


def test_a_newer_version_is_refused_by_name(sim, url, tmp_path):
    sim.put("copy/.checkpoints/next/1/attempt.json", b'{"version": 2}')
    with pytest.raises(stager.UsageError, match="format version 2"):
        stager.restore_checkpoint(url, tmp_path, if_any=True)


def test_a_restored_folder_with_owners_of_version_1(sim, url, tmp_path):
    stager.restore_checkpoint(url, folder := tmp_path / "next")
    (folder / ".stager-owners").write_text('{"version": 1, "files": [["rank0", "rank1"], []]}')
    saves = [stager.save_checkpoint(folder, url, shard=f"{node}/2") for node in range(2)]
    assert [save.files for save in saves] == [2, 0]

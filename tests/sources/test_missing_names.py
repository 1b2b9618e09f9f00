"""`allow_missing` where names are pinned."""

import pytest

import stager as library
from tests.harness.folders import write_list


@pytest.fixture
def labels(sim, tmp_path):
    sim.put_all({"a": b"1", "b": b"2", "c": b"3"})
    return write_list(tmp_path / "labels.txt", ["a", "gone", "b", "c"])


def test_a_manifest_leaves_out_what_may_be_missing(stager, sim, labels, tmp_path):
    out = tmp_path / "m.stager"
    result = stager("manifest", sim.url(), out, "--files", labels, "--allow-missing", 1, "--json")
    assert [result.json[key] for key in ("files", "failed", "missing")] == [3, 0, 1]
    assert "gone (row 2)" in result.stderr
    assert library.manifest(sim.url(), out, files=labels, allow_missing="24%").failed == 1


def test_a_version_leaves_out_what_may_be_missing(stager, sim, labels, registry):
    with pytest.raises(library.StagerError, match="--allow-missing"):
        library.register(sim.url(), "d", files=labels)
    result = stager(
        "register", sim.url(), "d", "--files", labels, "--allow-missing", "25%", "--json"
    )
    assert (result.json["files"], result.json["missing"]) == (3, 1)
    assert "gone (row 2)" in result.stderr

"""A version serves as SOURCE beyond `download`."""

import json

import pytest

import stager as library
from tests.harness import tree

FILES = {"a.jpg": b"first", "cam/b.jpg": b"second", "cam/twin.jpg": b"first"}


@pytest.fixture
def version(any_registry, write):
    first = library.publish(write(FILES), "photos")
    library.publish(write({"a.jpg": b"edited"}), "photos")
    return first


@pytest.mark.root
def test_mount(version, tmp_path):
    (tmp_path / "mnt").mkdir()
    with library.mount("photos:1", tmp_path / "mnt"):
        assert tree(tmp_path / "mnt") == FILES


def test_hook_and_verify(stager, version, tmp_path):
    config, dest = tmp_path / "hook.toml", tmp_path / "out"
    config.write_text(f'[[dataset]]\nsource = "photos:1"\ndest = "{dest}"\n')
    stager("hook", config)
    assert tree(dest) == FILES
    marker = json.loads((dest / ".stager-ready").read_text())
    assert (marker["dataset"], marker["digest"]) == ("photos:1", version.digest)
    stager("verify", dest)


def test_manifest(version, tmp_path):
    assert library.manifest("photos:1", tmp_path / "copy.stager").digest == version.digest
    library.download(tmp_path / "copy.stager", tmp_path / "out")
    assert tree(tmp_path / "out") == FILES

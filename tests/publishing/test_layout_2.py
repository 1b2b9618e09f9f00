"""A registry with packs, as the first release that had them wrote it: layout 2, manifest 2."""

import shutil
from pathlib import Path

import stager
from tests.harness import tree

STORED = Path(__file__).parent / "data/layout-2"
DIGEST = "7fe4b0b8ffa5c855aa5a9a79cc2f461e23057c4d31620f2f5dbc51cd0c2a1a23"
FILES = {"a.txt": b"alpha\n", "b/\u00e9.txt": b"gamma\n", "empty": b""}


def test_it_opens_whole_and_its_packs_are_reused(tmp_path, write):
    options = {"registry": shutil.copytree(STORED, tmp_path / "registry"), "progress": False}
    report = stager.download("sample:1", tmp_path / "dest", **options)
    assert (tree(tmp_path / "dest"), report.digest) == (FILES, DIGEST)
    assert (
        stager.publish(write(FILES | {"new": b"1"}), "sample", pack=True, **options).uploaded == 1
    )

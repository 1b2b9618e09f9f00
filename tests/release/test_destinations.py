"""A destination opens whole with each version of its records."""

import os
from pathlib import Path

import stager
from tests.harness import tree
from tests.release.destinations import BLOBS, SELECTED, source
from tests.release.stored import restore


def test_it_is_ready_and_goes_on_with_no_transfer(tmp_path):
    for version in (1, 2):  # in one test, since they share a port
        check(tmp_path / str(version), version)


def check(tmp_path, version):
    restore(Path(__file__).with_name(f"records-{version}"), tmp_path)
    ready, failed = tmp_path / "ready", tmp_path / "failed"
    assert stager.wait(ready, timeout=0).files == 3
    checked = stager.verify(ready)
    assert (checked.files, checked.ready, checked.without_md5) == (4, True, int(version == 1))
    with source() as (sim, url):
        assert stager.download(url, ready, files=SELECTED).skipped == 3
        assert sim.stats.bytes_sent == 0
        assert sorted(file.path for file in stager.ls(ready, recursive=True)) == SELECTED
        stager.download(url, ready, files=SELECTED[1:], prune=True)
        assert os.path.exists(ready / "adopted")
        assert not os.path.exists(ready / "leftover")

        sim.put("late", b"late")
        assert stager.download(url, failed, files=failed / ".stager-failures.jsonl").files == 1
    assert stager.wait(failed, timeout=0).files == 4
    assert tree(failed) == BLOBS | {"late": b"late"}

"""A dry run, `preserve_times`, and `verify` for a user who cannot write."""

import os
import subprocess
from datetime import datetime

import pytest

import stager as library
from stager.engine.jobs import RANGE_SIZE
from tests.harness import tree

COUNTS = ("files", "downloaded", "skipped", "cached", "failed", "pruned", "bytes", "requests")


def snapshot(folder):
    paths = [folder, *folder.rglob("*")] if folder.exists() else []
    return {path: (path.stat().st_size, path.stat().st_ctime_ns) for path in paths}


def foreseen(source, dest, counts=COUNTS, **options):
    """The preview, once the download that follows it has ended with the same counts."""
    before = snapshot(dest)
    preview = library.download(source, dest, dry_run=True, progress=False, **options)
    assert snapshot(dest) == before
    report = library.download(source, dest, progress=False, **options)
    assert {key: getattr(preview, key) for key in counts} == {
        key: getattr(report, key) for key in counts
    }
    return preview


def test_a_dry_run_foretells_what_is_fetched_kept_and_pruned(sim, tmp_path):
    dest = tmp_path / "dest"
    sim.put_all({"kept": b"1", "changed": b"2", "old": b"3", "edited": b"4", "empty": b""})
    sim.put("large", bytes(RANGE_SIZE + 1))
    assert foreseen(sim.url(), dest).requests == 8
    sim.put("changed", b"22")
    (dest / "edited").write_bytes(b"mine")
    preview = foreseen(sim.url(), dest, exclude=["old", "edited"], prune=True)
    assert (preview.to_fetch, preview.to_prune) == (["changed"], ["old"])
    preview = foreseen(sim.url(), dest, files=["kept", "old", "absent"], prune=True)
    assert (preview.failed, preview.to_prune) == (1, [])


def test_a_dry_run_counts_packs_and_the_cache(registry, write, tmp_path, cache):
    folder = write({f"{n}": b"%d" % n for n in range(50)})
    library.publish(folder, "photos", pack=True, progress=False)
    counts = [key for key in COUNTS if key != "bytes"]
    assert foreseen("photos:1", tmp_path / "one", counts, cache_dir=cache).requests == 3
    assert foreseen("photos:1", tmp_path / "two", cache_dir=cache).cached == 50


def test_the_command_prints_the_names(stager, write, tmp_path):
    result = stager("download", write({"a": b"1"}), tmp_path / "dest", "--dry-run")
    assert (result.stdout, (tmp_path / "dest").exists()) == ("+ a\n", False)
    assert "would fetch 1 (1 B), keep 0, prune 0" in result.stderr


@pytest.mark.parametrize("options", [{}, {"files": ["small", "large"], "processes": 2}])
def test_preserved_times_are_the_blobs_and_the_files_count_as_right(sim, tmp_path, options):
    sim.put("small", b"1")
    sim.put("large", bytes(RANGE_SIZE + 1))
    for downloaded in (2, 0):
        report = library.download(sim.url(), tmp_path, preserve_times=True, **options)
        assert report.downloaded == downloaded
    times = [os.path.getmtime(tmp_path / name) for name in ("small", "large")]
    listed = {item.path: datetime.fromisoformat(item.modified) for item in library.ls(sim.url())}
    assert times == [listed["small"].timestamp(), listed["large"].timestamp()]


def test_packed_files_get_the_time_of_their_pack(write, tmp_path):
    options = {"registry": tmp_path / "registry", "progress": False}
    library.publish(write({"a": b"1", "b": b"2", "empty": b""}), "set", pack=True, **options)
    (pack,) = options["registry"].rglob("*.tar")
    os.utime(pack, (1e9, 1e9))
    library.download("set:1", tmp_path / "dest", preserve_times=True, **options)
    assert {os.path.getmtime(tmp_path / "dest" / name) for name in ("a", "b", "empty")} == {1e9}


def test_verify_reads_a_folder_that_it_cannot_write(sim, tmp_path):
    dest, view = tmp_path / "dest", tmp_path / "view"
    sim.put_all({"a": b"1", "b": b"2"})
    library.download(sim.url(), dest, progress=False)
    view.mkdir()
    subprocess.run(["mount", "--bind", "-o", "ro", dest, view], check=True)
    try:
        report = library.verify(view)
        assert (report.files, report.ready, report.read_only) == (2, True, True)
        (dest / "b").write_bytes(b"3")
        assert [failure.path for failure in library.verify(view).failures] == ["b"]
    finally:
        subprocess.run(["umount", view], check=True)
    assert tree(dest) == {"a": b"1", "b": b"3"}

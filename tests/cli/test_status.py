"""`stager status` and `stager cache`."""

import os
import signal

import pytest

import stager as library
from harness import wait_until
from stager.fuse.status import read_status
from stager.units import KIB

FILES = {f"{number}.jpg": bytes([number]) * 7 * KIB for number in range(10)}


@pytest.mark.root
def test_status_shows_a_mount_until_it_is_dead(sim, stager, cache, tmp_path):
    sim.put_all(FILES)

    def health(node):
        return [mount.health for mount in node.mounts if mount.mountpoint == str(folder)]

    options = {"cache_dir": cache, "cache_size": "40K", "fill": True}
    with library.mount(sim.url(), tmp_path / "mount", **options) as folder:
        (folder / "3.jpg").read_bytes()
        assert health(library.status()) == ["degraded"]
        shown = stager("status", code=None).stdout
        assert f"Mount {folder}: degraded\n  10 files (70.0 KiB)" in shown
        assert "Hit rate 0% of 1 read, 7.0 KiB fetched" in shown
        assert "Fill failed. The files take 70.0 KiB, and the cache can hold 40.0 KiB" in shown
        assert f"Cache {cache}: 8.0 KiB in 1 file, default limit" in shown
        assert "sig=" not in shown
        os.kill(read_status(folder).pid, signal.SIGKILL)
        wait_until(lambda: health(library.status()) == ["dead"])
        assert f"Mount {folder}: dead" in stager("status", code=1).stdout


def test_clean_frees_what_is_idle_and_leaves_what_folders_share(sim, stager, cache, tmp_path):
    assert library.list_cache(cache_dir=cache).limit is None
    assert not cache.exists()
    sim.put_all(FILES)
    library.download(sim.url(), tmp_path / "dest", cache_dir=cache, hard_links=True, progress=False)
    for name in list(FILES)[:6]:
        (tmp_path / "dest" / name).unlink()
    listed = stager("cache", "list", "--cache-dir", cache, "--json").json
    assert (listed["files"], listed["idle_bytes"], listed["linked_bytes"]) == (
        10,
        72 * KIB,
        32 * KIB,
    )
    trimmed = library.clean_cache(cache_dir=cache, cache_size="96K")
    assert (trimmed.files, trimmed.freed_bytes) == (8, 24 * KIB)
    cleaned = stager("cache", "clean", "--cache-dir", cache)
    assert "Freed 48.0 KiB" in cleaned.stderr
    assert "48.0 KiB in 4 files" in cleaned.stdout

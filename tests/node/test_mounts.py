"""A mount's readiness, as `wait`, the hook and its status files tell it."""

import contextlib
import json
import os
import signal
import socket
import subprocess

import pytest

import stager as library
from stager.reading.fuse import mount_table
from stager.reading.fuse.status import read_status
from tests.harness import tree, wait_until
from tests.harness.folders import write_list
from tests.node.data import BLOBS


@pytest.fixture
def mounted(photos, dest, cache):
    """A dataset of a config. Whatever is mounted there is taken away afterwards."""
    yield {"source": photos.url(), "dest": dest, "mode": "mount", "cache_dir": cache}
    mount_table.detach(str(dest))


def test_it_is_ready_only_once_every_name_is_confirmed(
    photos, dest, mounted, tmp_path, write_config
):
    mounted["files"] = write_list(tmp_path / "l.txt", [*BLOBS, "gone.jpg", "lost.jpg"])
    photos.fail("lost.jpg", delay=0.5)
    with pytest.raises(library.StagerError, match=r"lacks .*2 of its names"):
        library.hook(write_config(mounted | {"allow_missing": 1}))
    with pytest.raises(library.StagerError, match="2 of its names"):
        library.wait(dest, timeout=0)
    config = write_config(mounted | {"allow_missing": "15%"})
    (outcome,) = library.hook(config).datasets
    ready = library.wait(config, timeout=0)
    assert (outcome.files, outcome.missing) == (ready.files, ready.missing) == (12, 2)


def test_a_killed_mount_shows_in_wait_and_in_the_status_files(
    dest, mounted, tmp_path, write_config
):
    metrics, status = tmp_path / "stager.prom", tmp_path / "status.json"
    library.hook(write_config(mounted, prometheus_file=metrics, status_file=status))
    labels = f'{{dest="{dest}",mode="mount"}}'
    assert {f"stager_ready{labels} 1", f"stager_files{labels} 12"} <= {
        *metrics.read_text().splitlines()
    }
    next(path for path in dest.rglob("*") if path.is_file() and path.stat().st_size).read_bytes()
    wait_until(lambda: f"stager_cache_misses{labels} 1" in metrics.read_text())
    os.kill(read_status(dest).pid, signal.SIGKILL)
    wait_until(lambda: f"stager_ready{labels} 0" in metrics.read_text())
    told = json.loads(status.read_text())
    assert not told["ready"] and "killed" in told["datasets"][0]["error"]
    with pytest.raises(library.StagerError, match="its process was killed"):
        library.wait(dest, timeout=0)


def test_the_status_files_follow_a_mount_beside_a_first_start(sim, mounted, tmp_path, write_config):
    first = {"source": sim.url("run"), "dest": tmp_path / "ck", "mode": "restore", "if_any": True}
    status = tmp_path / "status.json"
    assert library.hook(write_config(mounted, first, status_file=status)).ready
    library.unmount(mounted["dest"])
    wait_until(lambda: not json.loads(status.read_text())["ready"])


def test_a_mount_of_other_content_is_withdrawn_first(photos, dest, mounted, write_config):
    library.hook(write_config(mounted))
    with pytest.raises(library.UnavailableError, match="another selection"):
        library.wait(write_config(mounted | {"shard": "0/2"}), timeout=0)
    expired = {"source": photos.url("cam1", lifetime=-60)}
    with pytest.raises(library.CredentialError):
        library.hook(write_config(mounted | expired, retry_for=0))
    with pytest.raises(library.CredentialError):
        library.wait(dest, timeout=0)


@pytest.mark.parametrize("line", ["inclde = 'cam0/'", "take = [", "include = 'typo/'"])
def test_a_refused_config_leaves_the_mount_readable(dest, mounted, write_config, line):
    library.hook(config := write_config(mounted))
    pid = read_status(dest).pid
    config.write_text(f"{config.read_text()}\n{line}\n")
    with contextlib.suppress(library.UsageError):
        library.hook(config, check=True)
    assert library.wait(dest, timeout=0)
    with pytest.raises(library.UsageError) as refusal:
        library.hook(config)
    with pytest.raises(library.UsageError) as told:
        library.wait(dest, timeout=0)
    assert str(told.value) in str(refusal.value) and tree(dest) == BLOBS
    library.hook(write_config(mounted))
    assert library.wait(dest, timeout=0) and read_status(dest).pid == pid


@pytest.mark.parametrize(("fill", "mistake"), [("off", "--inclde=a"), ("bound", "--take=2")])
def test_so_does_a_refused_mount_command(stager, photos, dest, mounted, cache, fill, mistake):
    words = ["mount", photos.url(), dest, "--daemon", "--cache-dir", cache]
    words += ["--fill"] if fill == "bound" else []
    stager(*words)
    wait_until(lambda: read_status(dest).fill == fill)
    stager(*words, mistake, code=2)
    with pytest.raises(library.UsageError):
        library.wait(dest, timeout=0)
    assert tree(dest) == BLOBS
    stager(*words)
    assert library.wait(dest, timeout=0)


def test_a_part_of_a_source_does_not_pass_for_it(photos, dest, mounted, tmp_path, write_config):
    library.hook(write_config(mounted | {"take": 4, "shard": "0/2"}))
    with pytest.raises(library.UnavailableError, match="only a --take"):
        library.wait(dest, for_source=photos.url(), timeout=0)
    with pytest.raises(library.UsageError, match="only shard 0/2"):
        library.download(dest, tmp_path / "copy", shard="0/2")


def test_a_folder_is_no_missing_name(photos, mounted, tmp_path, write_config):
    mounted["files"] = write_list(tmp_path / "l.txt", [max(BLOBS), "cam0"])
    with pytest.raises(library.StagerError, match="1 of its names"):
        library.hook(write_config(mounted | {"allow_missing": 1}))


@pytest.mark.parametrize("fill", ["off", "bound"])
def test_wait_ends_if_the_hook_that_replaces_a_mount_is_killed(
    stager, photos, dest, mounted, write_config, fill
):
    library.hook(write_config(mounted | {"fill": fill == "bound"}))
    wait_until(lambda: read_status(dest).fill == fill)
    stall = photos.fail(on="list", stall=True)
    config = write_config(mounted | {"include": "cam1/"})
    hook = stager.start("hook", config)
    wait_until(lambda: stall.hits and read_status(dest).hold)
    with pytest.raises(library.UnavailableError, match="not ready"):
        library.wait(dest, timeout=0)
    hook.kill_group()
    hook.wait()
    with pytest.raises(library.StagerError, match="was stopped"):
        library.wait(dest, timeout=0)
    with pytest.raises(library.UsageError, match="was stopped"):
        library.manifest(dest, config.parent / "m.stager")
    assert tree(dest) == BLOBS
    photos.clear_faults()
    library.hook(config)
    assert library.wait(config, timeout=0).files == 6


def test_the_old_mount_is_not_ready_while_another_source_is_resolved(
    stager, photos, dest, mounted, write_config
):
    library.hook(write_config(mounted))
    stall = photos.fail("next.stager", stall=True)
    photos.put("next.stager", b"a manifest")
    hook = stager.start("hook", write_config(mounted | {"source": photos.url("next.stager")}))
    wait_until(lambda: stall.hits)
    stager("wait", dest, "--timeout", "0", code=5)
    hook.kill_group()


def test_a_mount_that_is_not_ready_is_no_source(stager, photos, dest, mounted, cache, tmp_path):
    names = write_list(tmp_path / "l.txt", [*BLOBS, "gone.jpg"])
    mount = ("mount", photos.url(), dest, "--daemon", "--cache-dir", cache, "--files", names)
    photos.fail("gone.jpg", on=("get", "head"), delay=0.5)
    stager(*mount)
    with pytest.raises(library.UsageError, match=r"lacks .*1 of its names"):
        library.manifest(dest, tmp_path / "m.stager")
    library.unmount(dest)
    stager(*mount, "--allow-missing", "1")
    assert library.manifest(dest, tmp_path / "m.stager").files == len(BLOBS)
    stager(*mount, "--take", "1", code=2)
    with pytest.raises(library.UsageError, match="is not ready"):
        library.manifest(dest / "cam0", tmp_path / "m.stager")


def test_a_mount_whose_blob_has_changed_is_no_source(photos, dest, mounted, write_config, tmp_path):
    library.hook(write_config(mounted))
    photos.put(min(BLOBS), b"newer")
    with pytest.raises(OSError, match="Stale"):
        (dest / min(BLOBS)).read_bytes()
    with pytest.raises(library.UsageError, match="no longer has 1 file"):
        library.download(dest, tmp_path / "copy", include=max(BLOBS))
    with pytest.raises(library.UsageError, match="no longer has 1 file"):
        list(library.ls(dest.parent, include=f"{dest.name}/"))


def test_a_download_that_meets_a_mount_leaves_it_not_ready(photos, dest, mounted, write_config):
    library.hook(write_config(mounted))
    with pytest.raises(library.DiskError):
        library.download(photos.url("cam0"), dest)
    with pytest.raises(library.DiskError):
        library.wait(dest, timeout=0)


def test_a_sharded_mount_is_not_sharded_again_through_its_parent(dest, mounted, write_config):
    library.hook(write_config(mounted | {"shard": "0/2"}))
    with pytest.raises(library.UsageError, match="only shard 0/2"):
        list(library.ls(dest.parent, include=f"{dest.name}/", shard="0/2"))


@pytest.mark.parametrize("files", [None, "list"])
def test_an_archived_blob_is_found_before_any_read(photos, mounted, write_config, tmp_path, files):
    photos.put(max(BLOBS), b"cold", tier="Archive")
    if files:
        mounted["files"] = write_list(tmp_path / "l.txt", BLOBS)
    with pytest.raises(library.StagerError, match="it is archived"):
        library.hook(write_config(mounted))


def test_a_filled_mount_that_has_lost_a_file_is_mounted_again(dest, mounted, write_config, cache):
    library.hook(config := write_config(mounted | {"fill": True, "cache_dir": cache}))
    wait_until(lambda: read_status(dest).fill == "bound")
    next(cache.rglob(f"stager-copy/{min(BLOBS)}")).unlink()
    with pytest.raises(library.StagerError, match="has lost files"):
        library.wait(dest, timeout=0)
    library.hook(config)
    assert tree(dest) == BLOBS


@pytest.mark.parametrize("below", ["", "photos"])
def test_a_mount_that_is_uploaded_back_undoes_nothing(photos, dest, mounted, write_config, below):
    photos.put("photos/a", b"old")
    library.hook(write_config(mounted | {"source": photos.url("photos")}))
    assert (dest / "a").read_bytes() == b"old"
    photos.put("photos/a", b"new")
    report = library.upload(dest.parent / below, photos.url(below, permissions="rwl"))
    assert (report.skipped, photos.content("photos/a")) == (1, b"new")


def test_an_upload_reports_a_mount_that_is_not_ready(photos, dest, mounted, write_config):
    library.hook(write_config(mounted))
    assert not library.upload(dest, url := photos.url("copy", permissions="rwl")).failed
    with pytest.raises(library.UsageError):
        library.hook(write_config(mounted | {"inclde": "cam0/"}))
    assert "inclde" in library.upload(dest, url).failures[0].detail


def test_a_copy_of_a_filled_mount_is_an_ordinary_folder(photos, dest, mounted, write_config):
    library.hook(write_config(mounted | {"fill": True}))
    wait_until(lambda: (status := read_status(dest)) and status.fill == "bound")
    subprocess.run(["cp", "-a", dest, copy := dest.with_name("copy")], check=True)
    (copy / min(BLOBS)).write_bytes(b"edited")
    assert library.upload(copy, photos.url(permissions="rwl")).names == [min(BLOBS)]


def test_a_mount_of_another_nodes_shard_is_not_ready(dest, mounted, write_config, monkeypatch):
    def run_as(node, nodes):
        monkeypatch.setenv("SLURM_NODEID", str(node))
        monkeypatch.setenv("SLURM_STEP_NUM_NODES", str(nodes))

    run_as(1, 2)
    library.hook(write_config(mounted | {"shard": "auto"}))
    assert library.wait(dest, timeout=0).shard == "1/2"
    for place in (0, 2), (3, 4), (0, 1):
        run_as(*place)
        with pytest.raises(library.StagerError, match="only shard 1/2"):
            library.wait(dest, timeout=0)
        with pytest.raises(library.UsageError, match="only shard 1/2"):
            library.inspect(dest)


def test_supervising_brings_back_only_the_hooks_own_mounts(
    stager, dest, mounted, tmp_path, write_config
):
    def kill_and_see_it_return(folder):
        os.kill(killed := read_status(folder).pid, signal.SIGKILL)
        wait_until(lambda: (status := read_status(folder)) and status.pid != killed)

    config = write_config(mounted, mounted | {"dest": (own := tmp_path / "own")})
    notices = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    notices.bind(address := f"\0stager-{os.getpid()}")
    notices.settimeout(60)
    running = stager.start("hook", config, "--supervise", env={"NOTIFY_SOCKET": f"@{address[1:]}"})
    try:
        wait_until(lambda: b"READY=1" in notices.recv(4096))
        kill_and_see_it_return(own)
        library.hook(write_config(mounted | {"take": 1}))
        wait_until(lambda: "Another run has replaced" in running.stderr_so_far())
        os.kill(read_status(dest).pid, signal.SIGKILL)
        kill_and_see_it_return(own)
        assert tree(own) == BLOBS
        with pytest.raises(library.StagerError, match="is dead"):
            library.wait(dest, timeout=0)
    finally:
        notices.close()
        running.kill_group()
        mount_table.detach(str(own))

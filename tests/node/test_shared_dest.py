"""A folder that shards are staged into is ready only for what they have all finished."""

import os
import subprocess
import sys

import pytest

import stager as library
from stager.linux import boot_id
from tests.harness import tree, wait_until
from tests.harness.folders import write_list
from tests.node.data import BLOBS
from tests.node.readiness import is_ready, listed


def test_a_shared_folder_gives_a_node_its_shard_and_others_all(
    photos, dest, tmp_path, monkeypatch, caplog, write_config
):
    selection = {"everywhere": max(BLOBS), "stable_shards": True}
    config = write_config({"source": photos.url(), "dest": dest, "shard": "auto", **selection})
    for shard in ("0/3", "1/3"):
        library.download(photos.url(), dest, shard=shard, **selection)
    for node in ("", "2/3"):
        monkeypatch.setenv("STAGER_SHARD", node)
        with pytest.raises(library.UsageError, match="2/3 has not finished"):
            listed(dest)
    assert not is_ready(config)
    library.hook(config)
    for node in ("0/3", "1/3", "2/3"):
        monkeypatch.setenv("STAGER_SHARD", node)
        share = listed(photos.url(), shard=node, **selection)
        assert listed(dest) == share and is_ready(config)
        copy = library.download(dest, tmp_path / node, files=list(BLOBS))
        assert copy.downloaded == len(share)
    monkeypatch.delenv("STAGER_SHARD")
    assert listed(dest) == sorted(BLOBS) and "Leaving out" not in caplog.text
    (dest / listed(photos.url(), shard="0/3")[0]).unlink()
    monkeypatch.setenv("STAGER_SHARD", "0/3")
    assert not is_ready(config)
    with pytest.raises(library.UsageError, match="is gone"):
        listed(dest)


@pytest.mark.parametrize("is_torchrun", [False, True])
def test_another_nodes_shard_does_not_end_a_wait(photos, dest, monkeypatch, is_torchrun):
    library.download(photos.url(), dest, shard="0/2")
    monkeypatch.setenv("GROUP_RANK" if is_torchrun else "SLURM_NODEID", "1")
    monkeypatch.setenv("GROUP_WORLD_SIZE" if is_torchrun else "SLURM_STEP_NUM_NODES", "2")
    if is_torchrun:
        assert is_ready(dest)  # it may have given this machine a new number
        status = dest / ".stager-status"
        status.write_text(status.read_text().replace(boot_id(), "another machine"))
    with pytest.raises(library.StagerError, match="only shard 0/2, and this node's is 1/2"):
        library.wait(dest, timeout=0)
    with pytest.raises(library.UsageError, match="only shard 0/2, and this node's is 1/2"):
        listed(dest)
    assert not library.verify(dest).ready
    library.download(photos.url(), dest, shard="auto")
    assert is_ready(dest)


@pytest.mark.parametrize(
    ("held", "nodes", "is_own"),
    [("0/4", 2, False), ("0/2", 3, False), ("0/1", 2, True), ("3/16", 2, True), ("2/4", 1, True)],
)
def test_a_shard_for_another_number_of_nodes_is_not_ready(
    photos, dest, monkeypatch, held, nodes, is_own
):
    library.download(photos.url(), dest, files=list(BLOBS), shard=held)
    for name, value in {"GROUP_RANK": 0, "GROUP_WORLD_SIZE": nodes, "WORLD_SIZE": 16}.items():
        monkeypatch.setenv(name, str(value))
    assert is_ready(dest) == library.verify(dest).ready == is_own
    if not is_own:
        with pytest.raises(library.UsageError, match=f"only shard {held}, and this node's is 0/"):
            listed(dest)


def test_a_job_that_has_shrunk_to_one_node_is_not_ready(photos, dest, monkeypatch):
    monkeypatch.setenv("SLURM_NODEID", "0")
    monkeypatch.setenv("SLURM_STEP_NUM_NODES", "2")
    library.download(photos.url(), dest, shard="auto")
    with monkeypatch.context() as torchrun:  # one of its own on each node
        for name, value in {"GROUP_RANK": "0", "GROUP_WORLD_SIZE": "1", "WORLD_SIZE": "1"}.items():
            torchrun.setenv(name, value)
        assert is_ready(dest)
    monkeypatch.setenv("SLURM_STEP_NUM_NODES", "1")
    assert not is_ready(dest)


def test_the_shard_of_an_earlier_job_is_only_left_out(photos, dest, monkeypatch):
    with monkeypatch.context() as job:
        for number in (0, 1):
            job.setenv("SLURM_JOB_ID", f"7{number}")
            job.setenv("STAGER_SHARD", f"{number}/2")
            staged = library.download(photos.url(), dest, files=list(BLOBS), shard="auto")
    assert len(listed(dest)) == staged.files


@pytest.mark.parametrize("how", ["a file fails", "refused", "not begun"])
def test_a_shared_folder_waits_for_every_shard(photos, dest, monkeypatch, how):
    def stage(shard, **options):
        return library.download(photos.url(**options), dest, files=list(BLOBS), shard=shard)

    if how == "a file fails":
        photos.fail("*", status=400)
        assert stage("0/3").failed
        photos.clear_faults()
    elif how == "refused":
        with pytest.raises(library.CredentialError):
            stage("0/3", lifetime=-60)
    stage("1/3"), stage("2/3")
    with pytest.raises(library.StagerError, match="0/3 has not finished"):
        library.wait(dest, timeout=0)
    with monkeypatch.context() as node:
        node.setenv("STAGER_SHARD", "2/3")
        assert is_ready(dest)
    if how == "a file fails":
        library.download(photos.url(), dest, files=list(BLOBS), shard="0/3")
    else:
        library.download(photos.url(), dest)
    assert is_ready(dest)


@pytest.mark.parametrize("shard", ["0/2", "1/2", "99/100"])
def test_a_shard_is_not_split_again(photos, dest, tmp_path, shard):
    library.download(photos.url(), dest, shard="0/2")
    with pytest.raises(library.UsageError, match="only shard 0/2"):
        library.download(dest, tmp_path / "copy", shard=shard)
    with pytest.raises(library.UsageError, match="only shard 0/2"):
        library.manifest(dest, tmp_path / "m.stager", shard=shard)


def test_shards_of_two_sources_do_not_make_a_folder_ready(sim, tmp_path):
    sim.put_all({f"{source}/{number}": b"x" for source in "ab" for number in range(9)})
    for source, shard in ("a", "0/2"), ("a", "1/2"), ("b", "0/2"):
        library.download(sim.url(source), tmp_path, shard=shard)
    with pytest.raises(library.StagerError, match="1/2 has not finished"):
        library.wait(tmp_path, timeout=0)
    library.download(sim.url("b"), tmp_path, shard="1/2")
    library.wait(tmp_path, timeout=0)


@pytest.mark.parametrize("switch", [False, True])
def test_every_shard_of_a_shared_folder_is_rechecked(stager, photos, dest, monkeypatch, switch):
    def stage(shard, names=BLOBS):
        options = {"shard": shard, "stable_shards": True, "switch": switch}
        library.download(photos.url(), dest, files=list(names), **options)
        return set(tree(dest))

    victim = min(stage("0/3"))
    stage("1/3")
    assert "2/3 has not finished" in stager("wait", dest, "--timeout", "0", code=1).stderr
    assert not library.verify(dest).ready
    stage("2/3")
    assert is_ready(dest) and library.verify(dest).ready
    (dest / victim).unlink()
    assert f"{victim!r} is gone" in stager("wait", dest, "--timeout", "0", code=1).stderr
    with monkeypatch.context() as node:
        for shard in ("0/3", "1/3", "2/3"):
            node.setenv("STAGER_SHARD", shard)
            assert is_ready(dest) == (shard != "0/3")
    assert [failure.path for failure in library.verify(dest).failures] == [victim]
    for shard in ("0/3", "1/3", "2/3"):  # no shard asks for it any longer
        stage(shard, sorted(set(BLOBS) - {victim}))
    assert is_ready(dest) and library.verify(dest).ready


def test_one_shard_does_not_make_up_for_what_verify_found_in_another(photos, dest):
    library.download(photos.url(), dest, shard="0/2")
    was = (victim := dest / min(tree(dest))).stat()
    victim.write_bytes(bytes(was.st_size))
    os.utime(victim, ns=(was.st_atime_ns, was.st_mtime_ns))
    assert library.verify(dest).failed == 1
    for shard in ("1/2", "0/2"):
        library.download(photos.url(), dest, shard=shard)
        assert is_ready(dest) == (shard == "0/2")


@pytest.mark.parametrize("change", ["list", "glob"])
def test_nor_do_shards_of_two_selections(stager, photos, dest, tmp_path, change):
    def stage(shard, camera):
        names = write_list(tmp_path / "l.txt", [name for name in BLOBS if camera in name])
        flags = ["--files", names] if change == "list" else ["--include", camera]
        stager("download", photos.url(), dest, "--shard", shard, *flags)

    stage("0/2", "cam0"), stage("1/2", "cam0"), stage("0/2", "cam1")
    assert "1/2 has not finished" in stager("wait", dest, "--timeout", "0", code=1).stderr
    stage("1/2", "cam1")
    assert is_ready(dest)


def test_a_killed_run_for_other_content_undoes_every_shard(stager, photos, dest):
    for shard in "0/2", "1/2":
        library.download(photos.url(), dest, shard=shard)
    photos.put("next/a", b"a")
    stall = photos.fail("next/a", stall=True)
    run = stager.start("download", photos.url("next"), dest)
    wait_until(lambda: stall.hits)
    run.kill_group()
    photos.delete("next/a")
    library.download(photos.url(), dest, shard="1/2")
    assert not is_ready(dest)


def test_shards_of_different_piped_lists_do_not_add_up(stager, photos, dest):
    def download(names, shard):
        stager(
            "download", photos.url(), dest, "--files", "-", "--shard", shard, input="\n".join(names)
        )

    for shard in "0/2", "1/2":
        download(sorted(BLOBS)[:6], shard)
    assert is_ready(dest)
    download(sorted(BLOBS)[6:], "0/2")
    assert not is_ready(dest)


@pytest.mark.parametrize("switch", [False, True])
def test_a_shared_folder_is_not_ready_until_every_shard_is_refreshed(photos, dest, switch):
    def stage(shard):
        library.download(photos.url(), dest, shard=f"{shard}/2", switch=switch)
        return is_ready(dest)

    stage(0)
    photos.put("added meanwhile", b"1")
    assert stage(1)
    photos.put_all(newer := dict.fromkeys([*BLOBS, "added meanwhile"], b"newer"))
    assert not stage(0)
    assert not switch or set(tree(dest).values()) == {b"newer"}
    assert stage(1) and stage(0) and tree(dest) == newer


def test_a_blob_that_no_shard_selects_outdates_none(photos, dest):
    for shard in "0/2", "1/2", "0/2":
        photos.put("notes.log", shard.encode())
        library.download(photos.url(), dest, shard=shard, exclude="*.log")
    assert is_ready(dest)


@pytest.mark.parametrize("flags", [{}, {"switch": True}, {"everywhere": [max(BLOBS), "absent"]}])
@pytest.mark.parametrize("order", [("0/2", "1/2"), ("1/2", "0/2")])
def test_wait_counts_all_the_shards_that_it_vouches_for(photos, dest, monkeypatch, order, flags):
    request = {"files": [*BLOBS, "absent"], "allow_missing": 1, **flags}
    reports = [library.download(photos.url(), dest, shard=shard, **request) for shard in order]
    ready = library.wait(dest, timeout=0)
    assert (ready.files, ready.missing, ready.leftovers) == (len(BLOBS), 1, 0)
    assert ready.bytes == sum(map(len, BLOBS.values()))
    monkeypatch.setenv("STAGER_SHARD", order[0])
    ready = library.wait(dest, timeout=0)
    assert (ready.files, ready.missing) == (reports[0].downloaded, reports[0].missing)


@pytest.mark.parametrize("is_same_order", [False, True])
def test_shards_of_generators_add_up_or_are_not_ready(photos, dest, is_same_order):
    library.download(photos.url(), dest, files=iter(BLOBS), shard="0/2")
    library.download(
        photos.url(), dest, files=(iter if is_same_order else reversed)(BLOBS), shard="1/2"
    )
    assert is_ready(dest) == is_same_order


def test_shards_of_one_set_add_up_whatever_its_order_in_each_process(photos, dest):
    program = "import stager, sys; _, url, to, k, *names = sys.argv; "
    program += "stager.download(url, to, files=set(names), shard=f'{k}/2')"
    for node in "01":
        argv = [sys.executable, "-c", program, photos.url(), dest, node, *BLOBS]
        subprocess.run(argv, env=os.environ | {"PYTHONHASHSEED": node}, check=True)
    assert is_ready(dest)

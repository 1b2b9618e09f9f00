"""A download loses nothing of the user's, or of another node's."""

import os
import shutil
import subprocess
import sys

import pytest

import stager as library
from tests.harness import edit_keeping_time, kept, tree, wait_until


@pytest.fixture(params=["hard links", "no hard links"])
def any_disk(request, monkeypatch):
    def refuse(*_, **__):
        raise PermissionError

    if request.param == "no hard links":
        monkeypatch.setattr(os, "link", refuse)


def test_each_edit_is_kept_and_named(stager, sim, dest):
    sim.put("meta/labels.csv", b"stored")
    library.download(sim.url(), dest)
    for edit in (b"first!", b"second"):
        (dest / "meta/labels.csv").write_bytes(edit)
        result = stager("download", sim.url(), dest, "--json", "--prune")
        assert result.json["kept"] == 1
        assert "'meta/labels.csv'" in result.stderr
    assert (tree(dest), kept(dest)) == ({"meta/labels.csv": b"stored"}, [b"first!", b"second"])
    assert [path.name for path in dest.iterdir() if path.is_dir()] == ["meta"]


@pytest.mark.parametrize("files", [None, ["edited", "chmod", "same"]])
@pytest.mark.parametrize("size", [4, 65 << 20])
def test_an_edit_that_kept_the_size_and_the_time_is_kept(sim, dest, files, size):
    sim.put_all({"edited": bytes(size), "chmod": b"blob", "same": b"blob"}, md5=False)
    library.download(sim.url(), dest, files=files)
    edit_keeping_time(dest / "edited", mine := b"m" * size)
    for name in ("chmod", "same"):
        (dest / name).chmod(0o600)
    sim.put_all({"edited": b"newer", "chmod": b"newer"})
    assert library.download(sim.url(), dest, files=files).downloaded == 2
    assert kept(dest) == [mine]


@pytest.mark.parametrize("md5", [True, False])
def test_only_what_differs_is_kept_and_what_was_equal_is_never_pruned(sim, write, any_disk, md5):
    blobs = {"equal": b"same", "other": b"blob", "x/" + "é" * 120: b"long", "new": b"new"}
    sim.put_all(blobs, md5=md5)
    dest = write({"equal": b"same", "other": b"mine", "x/" + "é" * 120: b"own", "absent": b"stays"})
    report = library.download(sim.url(), dest, files=[*blobs, "absent"], allow_missing=1)
    assert (report.kept, kept(dest)) == (2, [b"mine", b"own"])
    assert tree(dest) == blobs | {"absent": b"stays"}
    library.download(sim.url(), dest, files=["new"], prune=True)
    assert set(tree(dest)) == {"equal", "new", "absent"}


@pytest.mark.parametrize("files", [None, ["a"]])
def test_an_adopted_file_is_kept_when_its_blob_changes(sim, write, any_disk, files):
    sim.put("a", b"old")
    dest = write({"a": b"old"})
    for _ in range(2):
        assert library.download(sim.url(), dest, files=files).kept == 0
    sim.put("a", b"new")
    library.download(sim.url(), dest, files=files)
    assert (tree(dest), kept(dest)) == ({"a": b"new"}, [b"old"])


@pytest.mark.parametrize("md5", [True, False])
def test_a_copy_of_a_staged_folder_is_still_stagers(sim, dest, tmp_path, md5):
    sim.put_all({"a": b"a", "b": b"b"}, md5=md5)
    library.download(sim.url(), dest)
    copy = shutil.copytree(dest, tmp_path / "copy", copy_function=shutil.copyfile)
    assert library.download(sim.url(), copy).kept == 0
    assert library.download(sim.url(), copy, files=["a"], prune=True).pruned == 1


def test_an_edit_outlives_a_run_that_is_killed(sim, interrupted):
    assert (library.download(sim.url(), interrupted).kept, kept(interrupted)) == (1, [b"mine"])


def test_the_run_after_a_kill_sets_aside_edits_in_any_folder(stager, sim, write):
    sim.put_all({"a/f": b"blob", "slow": b"blob"})
    dest = write({"a/f": b"mine"})
    sim.fail("slow", stall=True)
    run = stager.start("download", sim.url(), dest)
    wait_until(lambda: (dest / "a/f").read_bytes() == b"blob")
    run.kill_group()
    sim.clear_faults()
    sim.put("b/f", b"blob")
    write({"b/f": b"mine too"})
    assert (library.download(sim.url(), dest).kept, kept(dest)) == (2, [b"mine", b"mine too"])


def test_after_a_kill_a_replaced_link_to_the_cache_is_not_kept(stager, sim, dest, tmp_path):
    command = "download", sim.url(), dest, "--cache-dir", tmp_path / "cache", "--hard-links"
    sim.put("a", b"old")
    stager(*command)
    sim.put_all({"a": b"new", "slow": b"blob"})
    sim.fail("slow", stall=True)
    run = stager.start(*command)
    wait_until(lambda: (dest / "a").read_bytes() == b"new")
    run.kill_group()
    sim.clear_faults()
    stager(*command)
    assert kept(dest) == []


def test_a_kill_just_before_a_rename_leaves_the_earlier_file_stagers(sim, dest):
    sim.put_all({"replaced": b"old", "pruned": b"old"})
    library.download(sim.url(), dest)
    sim.put_all({"replaced": b"newer", "pruned": b"newer"})
    script = """if True:
        import os, sys, stager
        sys.addaudithook(lambda e, a: e == "os.rename" and a[1] == sys.argv[3] and os._exit(9))
        stager.download(*sys.argv[1:3], include=sys.argv[3])
    """
    for name in ("replaced", "pruned"):
        assert subprocess.run([sys.executable, "-c", script, sim.url(), dest, name]).returncode == 9
    library.download(sim.url(), dest, exclude="pruned", prune=True)
    assert (tree(dest), kept(dest)) == ({"replaced": b"newer"}, [])


def test_shards_that_share_a_folder_prune_only_their_own(sim, small, dest):
    for shard in ("0/2", "1/2", "1/2", "0/2"):
        assert library.download(sim.url(), dest, shard=shard, prune=True).pruned == 0
    assert tree(dest) == small
    for shard in ("0/2", "1/2"):
        library.download(sim.url(), dest, shard=shard, include="0/", prune=True)
    assert set(tree(dest)) == {name for name in small if name.startswith("0/")}
    assert library.download(sim.url(), dest, shard="0/3", prune=True).files == len(tree(dest))


def test_the_shard_of_an_earlier_job_is_pruned(sim, small, dest, monkeypatch):
    monkeypatch.setenv("SLURM_STEP_NUM_NODES", "2")
    for job in ("0", "1"):
        monkeypatch.setenv("SLURM_JOB_ID", job)
        monkeypatch.setenv("SLURM_NODEID", job)
        report = library.download(sim.url(), dest, shard="auto", prune=True)
    assert report.files == len(tree(dest)) < len(small)


def test_names_that_differ_only_in_case_collide_where_case_is_ignored(sim, dest):
    sim.put_all({"A.jpg": b"upper", "a.jpg": b"lower", "b.jpg": b"b"})
    dest.mkdir()
    (dest / ".STAGER-LOCK").touch()  # which is how such a disk shows itself
    report = library.download(sim.url(), dest)
    assert [(failure.path, failure.cause) for failure in report.failures] == [
        ("a.jpg", "collision")
    ]
    assert library.download(sim.url(), dest, files=report.failures_file).failed == 1
    assert tree(dest)["A.jpg"] == b"upper"


@pytest.mark.parametrize("form", ["lines", "names"])
def test_a_retry_of_some_failures_does_not_finish_the_request(sim, small, dest, tmp_path, form):
    late = {f"late/{number}": b"late" for number in range(10)}
    first = library.download(sim.url(), dest, files=[*small, *late])
    sim.put_all(late)
    some = list(late)[:3]
    if form == "lines":
        lines = (dest / ".stager-failures.jsonl").read_text().splitlines(keepends=True)
        (some := tmp_path / "some.jsonl").write_text("".join(lines[:3]))
    report = library.download(sim.url(), dest, files=some, prune=True)
    assert (report.downloaded, report.failed, len(tree(dest))) == (3, 7, len(small) + 3)
    with pytest.raises(library.StagerError):
        library.wait(dest, timeout=0)
    assert library.download(sim.url(), dest, files=first.failures_file).downloaded == 7
    assert library.wait(dest, timeout=0).files == len(tree(dest)) == 50


def test_saved_failures_are_no_request_of_their_own(sim, small, dest, tmp_path):
    first = library.download(sim.url(), dest, files=[*small, "late"])
    saved = shutil.copy(first.failures_file, tmp_path / "saved.jsonl")
    sim.put("late", b"late")
    sim.fail("late", status=403)
    with pytest.raises(library.CredentialError):
        library.download(sim.url(), dest, files=[*small, "late"])
    sim.clear_faults()
    with pytest.raises(library.StagerError, match="Run the first command again"):
        library.download(sim.url(), dest, files=saved, prune=True)
    assert len(tree(dest)) == len(small) + 1
    assert library.download(sim.url(), tmp_path / "new", files=saved).downloaded == 1


@pytest.mark.parametrize("processes", [1, 2])
def test_an_edit_during_the_run_is_kept(sim, dest, tmp_path, processes):
    names = ["edited", "moved in", "only linked"]
    sim.put_all(dict.fromkeys(names, b"old"))
    library.download(sim.url(), dest)
    sim.put_all(blobs := dict.fromkeys([*names, "added"], b"new"))
    (tmp_path / "prepared").write_bytes(b"3")
    sim.fail("added", callback=lambda _: (dest / "added").write_bytes(b"1"))
    sim.fail("edited", callback=lambda _: (dest / "edited").write_bytes(b"2"))
    sim.fail("moved in", callback=lambda _: (tmp_path / "prepared").rename(dest / "moved in"))
    sim.fail("only linked", callback=lambda _: os.link(dest / "only linked", tmp_path / "link"))
    library.download(sim.url(), dest, processes=processes)
    assert (tree(dest), kept(dest)) == (blobs, [b"1", b"2", b"3"])


def test_a_retry_can_be_run_again(sim, small, dest):
    first = library.download(sim.url(), dest, files=[*small, "late"])
    sim.put_all({"late": b"late", "not asked for": b"x"})
    for downloaded in (1, 0, 0):
        report = library.download(sim.url(), dest, files=first.failures_file, prune=True)
        assert report.downloaded == downloaded
        assert library.wait(dest, timeout=0).files == len(tree(dest)) == len(small) + 1
    with pytest.raises(library.UsageError, match="No such file"):
        library.download(sim.url("other"), dest, files=first.failures_file)


def test_a_file_that_another_source_has_reused_is_still_pruned(sim, dest, tmp_path):
    options = {"registry": tmp_path / "registry", "prune": True}
    sim.put_all({"a.jpg": b"a", "bad.jpg": b"b", "edited.jpg": b"e"}, md5=False)
    library.download(sim.url(), dest)
    library.publish(sim.url(), "d", registry=options["registry"])
    assert library.download("d:1", dest, **options).downloaded == 0
    edit_keeping_time(dest / "edited.jpg", b"E")
    assert library.download("d:1", dest, include="a.jpg", **options).pruned == 1
    assert tree(dest) == {"a.jpg": b"a", "edited.jpg": b"E"}


def test_an_empty_shard_is_an_empty_source(sim, tmp_path):
    sim.put("a.tar", b"x")
    counts = []
    for shard in range(2):
        library.download(sim.url(), staged := tmp_path / f"a{shard}", shard=f"{shard}/2")
        counts.append(library.download(staged, tmp_path / f"b{shard}").files)
    assert sorted(counts) == [0, 1]

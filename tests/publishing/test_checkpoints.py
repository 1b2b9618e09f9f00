"""`checkpoint save`, `restore` and `list`, against the simulator and Azurite."""

import json
import random
import subprocess
import sys
import threading
import time

import pytest

import stager as library
from tests.harness import free_port, tree, wait_until

LARGE = random.Random(0).randbytes(9 << 20)


@pytest.fixture
def url(sim):
    return sim.url("run", permissions="rwld")


@pytest.fixture
def save(url, write, tmp_path_factory):
    """Saves {name: bytes} from a new folder called `name`."""

    def save_files(name, files, **options):
        folder = write(files, tmp_path_factory.mktemp("node") / name)
        return library.save_checkpoint(folder, url, progress=False, **options)

    return save_files


@pytest.fixture
def save_step(url, write, tmp_path):
    """Two nodes write `step` in their folders, and then these `nodes` save, in that order."""

    def save_nodes(step, nodes, name="last"):
        time.sleep(0.02)  # a tick of the files' clock
        folders = {node: write({node: step}, f"node{node}/{name}") for node in "01"}
        return [library.save_checkpoint(folders[n], url, shard=f"{n}/2").whole for n in nodes]

    return save_nodes


@pytest.fixture
def restored(url, tmp_path_factory):
    """The name and the files that a new node gets."""

    def restore(**options):
        dest = tmp_path_factory.mktemp("dest")
        return library.restore_checkpoint(url, dest, if_any=True, **options).name, tree(dest)

    return restore


def blobs(sim):
    return [name[4:] for name in sim.names() if not name.startswith("run/.checkpoints/")]


def kept(folder):
    return sorted(path.read_bytes() for path in folder.glob(".stager-kept-*"))


def test_the_commands_on_azurite(stager, container, write, tmp_path):
    url, dest = container.sas_url("rwld", prefix="run"), tmp_path / "dest"
    files = {"model.pt": LARGE, "a b%/é.json": b"{}", "empty": b""}
    assert "--if-any" in stager("checkpoint", "restore", url, dest, code=2).stderr
    assert stager("checkpoint", "restore", url, dest, "--if-any", "--json").json["name"] is None
    stager("checkpoint", "save", write({"old": b"1"}, "step-9"), url)
    saved = stager("checkpoint", "save", write(files, "step 10%"), url, "--keep", "1", "--json")
    assert (saved.json["deleted"], saved.json["throttled"]) == (["step-9"], 0)
    assert saved.json["requests"] > len(files)
    assert container.client.download_blob("run/step 10%/model.pt").readall() == LARGE
    (listed,) = stager("checkpoint", "list", url, "--json").json["checkpoints"]
    assert (listed["name"], listed["files"], listed["bytes"]) == ("step 10%", 3, len(LARGE) + 2)
    assert stager("checkpoint", "restore", url, dest, "--json").json["name"] == "step 10%"
    assert tree(dest) == files
    stager("verify", dest)


def test_the_newest_is_the_last_completed(save, restored, url):
    save("step-1", {"0": b"z0"}, shard="0/2")
    assert restored() == (None, {})
    save("b", {"f": b"b"})
    save("a", {"f": b"a", "g": b"a"})
    assert restored(include="g") == ("a", {"g": b"a"})
    assert save("step-1", {"1": b"step-1"}, shard="1/2").whole
    assert [each.name for each in library.list_checkpoints(url)] == ["b", "a", "step-1"]
    assert restored() == ("step-1", {"0": b"z0", "1": b"step-1"})
    assert restored(name="b") == ("b", {"f": b"b"})


def test_repeating_an_earlier_save_does_not_put_it_before_later_ones(url, write, restored):
    folders = [write({"model": name.encode()}, name) for name in ("best", "step-2", "step-3")]
    for folder in folders:
        library.save_checkpoint(folder, url)
    (folders[0] / "model").chmod(0o400)
    again = library.save_checkpoint(folders[0], url, keep=3)
    assert (again.bytes, again.deleted) == (0, [])
    assert restored() == ("step-3", {"model": b"step-3"})


def test_a_repeated_save_does_not_delete_its_own_checkpoint(url, write, save, restored):
    library.save_checkpoint(last := write({"f": b"100"}, "last"), url)
    save("best", {"f": b"40"})
    assert library.save_checkpoint(last, url, keep=1).deleted == []
    assert restored(name="last") == ("last", {"f": b"100"})


def test_a_failed_save_leaves_the_one_of_its_name_and_finishes_later(sim, url, restored, write):
    folder = write({"a": b"1", "b": b"1"}, "last")
    library.save_checkpoint(folder, url)
    write({"a": b"2", "b": b"2"}, "last")
    sim.fail("run/last*/b", on="put", status=400)
    with pytest.raises(library.StagerError, match="not saved"):
        library.save_checkpoint(folder, url, keep=1)
    assert restored() == ("last", {"a": b"1", "b": b"1"})
    sim.clear_faults()
    assert library.save_checkpoint(folder, url, keep=1).bytes == 1
    assert library.save_checkpoint(folder, url, keep=1).bytes == 0
    assert restored() == ("last", {"a": b"2", "b": b"2"})
    assert blobs(sim) == ["last~2/a", "last~2/b"]


@pytest.mark.parametrize("sign", ["claim", "attempt", "slurm", "torchrun", "long ago"])
def test_nodes_of_two_attempts_make_no_checkpoint(sign, sim, save, restored, monkeypatch, tmp_path):
    first, second = ({"attempt": n} if sign == "attempt" else {} for n in "12")
    sim.configure(clock_offset=-850 if sign == "long ago" else 0)
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    save("step-1", {"0": b"old"}, shard="0/2", **first)
    sim.configure(clock_offset=0)
    if sign == "claim":
        sim.fail("run/step-1/1", on="put", status=400)
        with pytest.raises(library.StagerError):
            save("step-1", {"1": b"old"}, shard="1/2")
    elif sign == "slurm":
        monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    elif sign == "torchrun":
        (tmp_path / "attempt_1/0").mkdir(parents=True)
        monkeypatch.setenv("TORCHELASTIC_ERROR_FILE", str(tmp_path / "attempt_1/0/error.json"))
        time.sleep(0.02)  # a tick of the files' clock
    assert not save("step-1", {"1": b"new"}, shard="1/2", **second).whole
    assert restored() == (None, {})
    assert save("step-1", {"0": b"new"}, shard="0/2", **second).whole
    assert restored() == ("step-1", {"0": b"new", "1": b"new"})


@pytest.mark.parametrize(
    ("name", "missed"),
    [
        ("last", 0),
        ("last", 1),
        ("llama3-last", 0),
        ("llama3", 0),
        ("sft-epochs3", 0),
        ("step-1", 1),
    ],
)
def test_a_node_that_missed_a_save_does_not_complete_it_with_the_next(
    name, missed, save_step, restored
):
    for _ in range(missed):
        assert save_step(b"1", "01", name) == [False, True]
    before = restored()
    save_step(b"2", "0", name)
    assert save_step(b"3", "1", name) == [False]
    assert restored() == before
    for step, nodes in ((b"4", "01"), (b"5", "10")):
        assert save_step(step, nodes, name) == [False, True]
        assert restored() == (name, {"0": step, "1": step})


@pytest.mark.parametrize("name", ["step-5", "epoch=3-val", "iter_007", "checkpoint-500", "500"])
def test_a_slow_node_joins_under_the_name_of_a_step(name, save, restored):
    save(name, {"0": b"1"}, shard="0/2")
    time.sleep(0.02)  # a tick of the files' clock
    assert save(name, {"1": b"1"}, shard="1/2").whole
    assert restored() == (name, {"0": b"1", "1": b"1"})


def test_a_number_counts_saves_once_it_has_changed_and_until_it_comes_round(save_step, restored):
    assert save_step(b"1", "01", "slot-1") == [False, True]
    save_step(b"2", "0", "slot-2")
    assert save_step(b"2", "1", "slot-2") == [True]
    save_step(b"3", "0", "slot-3")
    assert save_step(b"4", "01", "slot-1") == [False, True]
    assert save_step(b"5", "1", "slot-3") == [False]
    assert restored() == ("slot-1", {"0": b"4", "1": b"4"})


def test_nodes_that_take_turns_under_one_name_are_told_what_to_do(save, restored):
    def save_late(node, **options):
        time.sleep(0.02)  # a tick of the files' clock
        return save("last", {node: b"1"}, shard=f"{node}/2", **options).whole

    assert [save_late(node) for node in "010"] == [False] * 3
    with pytest.raises(library.StagerError, match=r"made no checkpoint.*--attempt STEP"):
        save_late("1")
    assert restored() == (None, {})
    assert [save_late(node, attempt="1") for node in "01"] == [False, True]


@pytest.mark.parametrize("attempt", [None, "1"])
@pytest.mark.parametrize("dest", ["step-1", "resume", "else/where"])
def test_a_restore_shows_that_the_job_has_restarted(
    dest, attempt, restored, url, write, tmp_path, monkeypatch
):
    def save(node, data):
        if dest == "else/where":
            monkeypatch.setattr("stager.publishing.attempts.boot_id", lambda: f"machine-{node}")
        time.sleep(0.02)  # a tick of the files' clock
        folder = write({node: data}, f"{node}/step-1")
        return library.save_checkpoint(folder, url, shard=f"{node}/2", attempt=attempt).whole

    def restart():
        time.sleep(0.02)
        for node in "01":
            library.restore_checkpoint(url, tmp_path / node / dest, if_any=True)

    for run in (b"first", b"second", b"third run"):
        restart()
        save("0", b"evicted")
        restart()
        assert [save("1", run), save("0", run)] == [False, True]
        assert restored() == ("step-1", {"0": run, "1": run})


def test_nodes_save_from_the_folders_that_they_restored_into(save, restored, url, write, tmp_path):
    save("last", {"0": b"0", "config": b"{}"}, shard="0/2", attempt="0")
    save("last", {"1": b"0"}, shard="1/2", attempt="0")
    for node in "01":
        library.restore_checkpoint(url, tmp_path / node / "last")
    for step in (b"1", b"22"):
        for node, folder in enumerate([write({n: step}, f"{n}/last") for n in "01"]):
            library.save_checkpoint(folder, url, shard=f"{node}/2", keep=1)
        assert restored() == ("last", {"0": step, "1": step, "config": b"{}"})


@pytest.mark.parametrize(("nodes", "run"), [(2, "run"), (4, "run"), (3, "branch")])
def test_a_restored_job_may_change_its_size_or_url(sim, save, url, write, tmp_path, nodes, run):
    for node in range(3):
        own = {f"rank{node}": b"old"} | ({} if node else {"config": b"1"})
        save("last", own, shard=f"{node}/3", attempt="1")
    for node in range(nodes):
        library.restore_checkpoint(url, tmp_path / f"{node}/last")
    folders = [write({f"rank{node}": b"new"}, f"{node}/last") for node in range(nodes)]
    target = sim.url(run, permissions="rwl")
    for node, folder in enumerate(folders):
        library.save_checkpoint(folder, target, shard=f"{node}/{nodes}")
    library.restore_checkpoint(target, tmp_path / "dest")
    assert tree(tmp_path / "dest") == {f"rank{n}": b"new" for n in range(nodes)} | {"config": b"1"}


@pytest.mark.parametrize("name", ["model.pt", "a.safetensors", "pytorch_model.bin"])
def test_weights_that_were_never_written_are_not_saved(name, save):
    assert save("a", {"__1_0.distcp": b"", "empty.bin": b""}).whole
    with pytest.raises(library.StagerError, match="cut short"):
        save("b", {name: b""}, keep=1)


def test_keep_spares_a_blob_that_took_the_place_of_an_unfinished_saves(sim, save):
    sim.fail("run/final/b", on="put", status=400)
    with pytest.raises(library.StagerError, match="not saved"):
        save("final", {"a": b"1", "b": b"1"})
    sim.put("run/final/b", b"2")
    save("next", {"f": b"1"}, keep=5)
    assert blobs(sim) == ["final/b", "next/f"]


def test_each_checkpoint_of_one_name_can_be_restored(save, restored):
    for data in b"1", b"2", b"3":
        save("last", {"f": data})
    found = [restored(name=name)[1]["f"] for name in ("last~1", "last~2", "last")]
    assert found == [b"1", b"2", b"3"]


@pytest.mark.parametrize(
    ("before", "after"), [("01 23", "0 1 2 3"), ("0 1 2 3", "0 1"), ("0 1", "0"), ("01 23", "0 1")]
)
def test_ranks_that_have_moved_or_gone_leave_no_stale_file(
    save, restored, url, write, tmp_path, before, after
):
    form = "__{}_0.distcp" if after.count(" ") in (0, before.count(" ")) else "rank{}"

    def files(ranks, step):
        return {form.format(rank): step for rank in ranks.replace(" ", "")}

    for node, ranks in enumerate(nodes := before.split()):
        save(
            "last",
            files(ranks, b"1") | {f"notes-{'abcd'[node]}": b""},
            shard=f"{node}/{len(nodes)}",
            attempt="1",
        )
    notes = {f"notes-{letter}": b"" for letter in "abcd"[: len(nodes)]}
    for node in range(len(nodes := after.split())):
        library.restore_checkpoint(url, tmp_path / f"{node}/last")
    for step in b"2", b"3":
        folders = [write(files(ranks, step), f"{node}/last") for node, ranks in enumerate(nodes)]
        for node, folder in enumerate(folders):
            library.save_checkpoint(folder, url, shard=f"{node}/{len(nodes)}", keep=1)
        assert restored() == ("last", files(after, step) | notes)


def test_a_node_does_not_join_an_unfinished_save_of_long_ago(sim, save_step, restored):
    sim.configure(clock_offset=-60)
    sim.fail("run/last/0", on="put", status=400, times=1)
    with pytest.raises(library.StagerError, match="not saved"):
        save_step(b"1", "0")
    sim.configure(clock_offset=0)
    assert save_step(b"2", "10") == [False, True]
    assert restored() == ("last", {"0": b"2", "1": b"2"})


def test_a_run_that_was_copied_keeps_its_order(sim, save, restored):
    for name in "step-900", "step-1000":
        save(name, {"f": name.encode()})
    for later, name in enumerate(sorted(sim.names())):
        sim.configure(clock_offset=200 + later)
        sim.put(name, sim.content(name))
    assert restored() == ("step-1000", {"f": b"step-1000"})


def test_a_checkpoint_that_is_replaced_during_a_restore_is_no_first_start(sim, save, restored):
    save("a", {"f": b"a"})
    sim.fail("run/.checkpoints/a/1/attempt.json", status=404, times=1)
    assert restored() == ("a", {"f": b"a"})


@pytest.mark.parametrize("restart", ["none", "in place", "new node"])
def test_unchanged_files_do_not_complete_a_later_step(
    save_step, restored, url, write, tmp_path, restart
):
    save_step(b"5", "01")
    library.save_checkpoint(write({"0": b"6"}, "node0/last"), url, shard="0/2")
    folder = tmp_path / ("new/last" if restart == "new node" else "node1/last")
    if restart != "none":
        library.restore_checkpoint(url, folder)
    library.save_checkpoint(folder, url, shard="1/2", keep=1)
    assert restored() == ("last", {"0": b"5", "1": b"5"})


def test_a_smaller_job_is_asked_whether_a_file_is_frozen_or_stale(
    save, restored, url, write, tmp_path
):
    for node in range(2):
        save("last", {f"layer_{node}": b"old"}, shard=f"{node}/2", attempt="1")
    library.restore_checkpoint(url, tmp_path / "last")
    with pytest.raises(library.UsageError, match="'layer_1' has not been rewritten"):
        library.save_checkpoint(write({"layer_0": b"new"}, "last"), url, keep=1)
    (folder := tmp_path / "last").joinpath("layer_1").touch()
    library.save_checkpoint(folder, url, keep=1)
    assert restored() == ("last", {"layer_0": b"new", "layer_1": b"old"})


def test_a_job_of_the_same_size_keeps_a_frozen_rank(save, restored, url, write, tmp_path):
    save("last", {"rank0": b"old", "rank1": b"old"})
    library.restore_checkpoint(url, tmp_path / "last")
    library.save_checkpoint(write({"rank1": b"new"}, "last"), url, keep=1)
    assert restored() == ("last", {"rank0": b"old", "rank1": b"new"})


def test_a_node_whose_files_never_change_is_told_what_to_do(save_step, url, write, tmp_path):
    def step(number):
        library.save_checkpoint(write({"0": b"%d" % number}, "node0/last"), url, shard="0/2")
        library.save_checkpoint(tmp_path / "node1/last", url, shard="1/2")

    save_step(b"first", "01")
    step(1)
    step(2)
    with pytest.raises(library.StagerError, match=r"are unchanged.*--attempt STEP"):
        step(3)


def test_a_folder_with_a_link_to_its_subfolder_can_be_restored_into(url, write):
    folder = write({"500/model": b"1"}, "run")
    (folder / "last").symlink_to("500")
    library.save_checkpoint(folder, url)
    library.restore_checkpoint(url, folder)
    assert (folder / "last/model").read_bytes() == b"1"


def test_ranks_with_a_folder_each_are_not_taken_for_one_node(save, restored, monkeypatch):
    def save_as(rank, **options):
        monkeypatch.setenv("LOCAL_RANK", rank)
        return save("step-1", {rank: b"1"}, **options)

    monkeypatch.setenv("SLURM_JOB_ID", "7")
    save_as("0")
    with pytest.raises(library.UsageError, match="--shard RANK/WORLD_SIZE"):
        save_as("1")
    assert [save_as(rank, shard=f"{rank}/2").whole for rank in "01"] == [False, True]
    assert restored() == ("step-1", {"0": b"1", "1": b"1"})


@pytest.mark.parametrize("is_auto", [True, False])
def test_an_attempt_joins_jobs_only_if_nodes_are_numbered_by_hand(save, monkeypatch, is_auto):
    for node in "01":
        monkeypatch.setenv("SLURM_JOB_ID", node)
        monkeypatch.setenv("STAGER_SHARD", f"{node}/2")
        saved = save("last", {node: b"1"}, shard="auto" if is_auto else f"{node}/2", attempt="5")
    assert saved.whole != is_auto


def test_a_restored_folder_keeps_earlier_steps_beside_a_download(
    sim, save, restored, url, write, tmp_path
):
    save("run", old := {"step-1/__0_0.distcp": b"1", "frozen": b"1"})
    library.restore_checkpoint(url, folder := tmp_path / "run")
    sim.put("extra/tokenizer", b"t")
    library.download(sim.url("extra"), folder)
    library.save_checkpoint(write(new := {"step-2/__0_0.distcp": b"2"}, "run"), url, keep=1)
    assert restored() == ("run", old | new | {"tokenizer": b"t"})


def test_a_node_without_files_takes_part_in_each_save(save, restored):
    for step in (b"1", b"2"):
        save("last", {"log": b""}, shard="1/2", exclude="log")
        assert save("last", {"model": step}, shard="0/2").whole
        assert restored() == ("last", {"model": step})


def test_a_restore_that_fails_leaves_no_mix_and_loses_nothing(sim, save, url, tmp_path):
    save("one", {"a": b"1", "b": b"1", "c": b"1"})
    library.restore_checkpoint(url, tmp_path / "dest")
    save("two", {"a": b"2", "b": b"2"})
    sim.fail("run/two/b", status=400)
    with pytest.raises(library.StagerError):
        library.restore_checkpoint(url, tmp_path / "dest")
    assert (tree(tmp_path / "dest"), kept(tmp_path / "dest")) == ({"a": b"2"}, [b"1"] * 3)
    sim.clear_faults()
    library.restore_checkpoint(url, tmp_path / "dest")
    assert (tree(tmp_path / "dest"), kept(tmp_path / "dest")) == ({"a": b"2", "b": b"2"}, [])


def test_a_restore_leaves_no_file_of_a_checkpoint_that_keep_has_deleted(save, url, write):
    last = write({"model-1": b"1"}, "last")
    library.save_checkpoint(last, url)
    save("last", {"model-2": b"2"}, keep=1)
    library.restore_checkpoint(url, last)
    assert (tree(last), kept(last)) == ({"model-2": b"2"}, [b"1"])


def test_a_first_start_leaves_no_file_of_another_run(sim, save, url, write):
    save("step-4", {"step": b"4"})
    dest = write({"notes": b"mine"}, "resume")
    library.restore_checkpoint(url, dest)
    assert library.restore_checkpoint(sim.url("another run"), dest, if_any=True).kept == 1
    assert (tree(dest), kept(dest)) == ({"notes": b"mine"}, [b"4"])
    assert library.wait(dest, timeout=0).files == 0


def test_the_url_of_one_checkpoint_is_no_first_start(sim, save, tmp_path):
    for step in (b"1", b"2"):
        url = f"{save('la st é', {'f': step}).url}?{sim.sas()}"
        with pytest.raises(library.UsageError, match=r"/run/, and .* --name 'la st é'"):
            library.restore_checkpoint(url, tmp_path, if_any=True)
    sim.fail("run/.checkpoints/", on="list", status=403)
    assert library.restore_checkpoint(sim.url("run/next"), tmp_path, if_any=True).name is None


def test_a_refused_restore_leaves_dest_not_ready_and_stores_no_secret(stager, save, url, tmp_path):
    save("one", {"f": b"1"})
    for flag in ("--nmae", "--name"):
        library.restore_checkpoint(url, tmp_path)
        stager("checkpoint", "restore", url, tmp_path, flag, url, code=2)
        stager("wait", tmp_path, "--timeout", "0", code=2)
        assert url.partition("sig=")[2][:20] not in (tmp_path / ".stager-status").read_text()


def test_a_name_that_is_saved_again_passes_over_the_users_folders(sim, save, restored):
    sim.put("run/last~2/f", b"mine")
    for step in (b"1", b"2", b"3"):
        save("last", {"f": step}, keep=1)
        assert restored() == ("last", {"f": step})
    assert (len(blobs(sim)), sim.content("run/last~2/f")) == (2, b"mine")


def test_nodes_may_share_a_file_or_have_none_but_not_disagree(save, restored):
    save("1", {"config": b"1"}, shard="0/3")
    save("1", {"config": b"1"}, shard="1/3")
    assert save("1", {"log": b""}, shard="2/3", exclude="log").whole
    save("2", {"config": b"1"}, shard="0/2")
    with pytest.raises(library.UsageError, match="Two nodes saved different files as 'config'"):
        save("2", {"config": b"2"}, shard="1/2", keep=1)
    save("3", {"config": b"1"}, shard="0/2")
    with pytest.raises(library.UsageError, match=r"'config' of .* as a file, and another as a fo"):
        save("3", {"config/a/b": b"2"}, shard="1/2", keep=1)
    assert restored() == ("1", {"config": b"1"})


def test_a_blob_without_an_md5_counts_only_if_it_has_the_bytes(stager, sim, url, save, tmp_path):
    save("one", {"f": b"1"})
    save("two", {"f": b"2"})
    sim.put_all({"run/one/f": b"1", "run/two/f": b"3"}, md5=False)
    done = stager("checkpoint", "restore", url, tmp_path / "dest")
    assert "Passing over a checkpoint. 'f' of 'two'" in done.stderr
    assert tree(tmp_path / "dest") == {"f": b"1"}


def test_a_damaged_checkpoint_is_passed_over_and_is_no_first_start(sim, save, restored):
    save("one", {"f": b"1"})
    save("two", {"f": b"2"})
    sim.put("run/two/f", b"3")
    assert restored() == ("one", {"f": b"1"})
    sim.fail("run/one/f", corrupt=True)
    with pytest.raises(library.StagerError, match="not restored"):
        restored()
    sim.delete("run/one/f")
    with pytest.raises(library.UsageError, match="damaged"):
        restored()


def test_keep_deletes_only_what_was_saved_and_only_after_a_whole_one(sim, save, url):
    sim.put_all({"run/notes": b"mine", "run/theirs/f": b"mine"})
    save("theirs", {"f": b"0"})
    save("one", {"f": b"1", "g": b"1"})
    sim.put_all({"run/one/g": b"2", "run/one/eval": b"mine"})
    save("abandoned", {"0": b"0"}, shard="0/2")
    save("two", {"f": b"2"})
    assert not save("3", {"0": b"3"}, shard="0/2", keep=1).deleted
    assert save("3", {"1": b"3"}, shard="1/2", keep=2).deleted == ["theirs", "one"]
    assert blobs(sim) == ["3/0", "3/1", "notes", "one/eval", "one/g", "theirs/f", "two/f"]
    assert {name.split("/")[2] for name in sim.names("run/.checkpoints/")} == {"two", "3"}


def test_keep_spares_a_running_save_and_deletes_a_dead_one(stager, sim, url, save, write):
    def record(name, **changes):
        fields = json.loads(sim.content(f"run/.checkpoints/slow/1/{name}.json"))
        return json.dumps(fields | changes).encode()

    sim.fail("run/slow/small", on="put", status=503)
    slow = stager.start(
        "checkpoint", "save", write({"big": b"12" * 999, "small": b"1"}, "slow"), url
    )
    wait_until(lambda: "slow/big" in blobs(sim))
    save("one", {"f": b"1"}, keep=1)
    assert blobs(sim) == ["one/f", "slow/big"]
    slow.kill()
    slow.wait()
    sim.put("run/far/f", b"1", metadata={"stager_checkpoint": "true"})
    far = {
        "run/.checkpoints/far/1/attempt.json": record("attempt", folder="far"),
    }
    sim.put_all(
        far | {"run/.checkpoints/far/1/0.json": record("0", files={"f": 1}, process="far 1")}
    )
    save("two", {"f": b"2"}, keep=1)
    assert blobs(sim) == ["far/f", "two/f"], "a save on another machine may still be running"
    sim.configure(clock_offset=400)
    save("three", {"f": b"3"}, keep=1)
    assert blobs(sim) == ["three/f"]


def test_restoring_into_the_trainers_folder_loses_nothing(url, write):
    folder = write({"model": b"1", "same": b"s"}, "first")
    library.save_checkpoint(folder, url)
    last = write({"model": b"2", "same": b"s", "more/shard": b"2", "optimizer": b"2"}, "last")
    library.save_checkpoint(last, url)
    write({"optimizer": b"never saved", "notes": b"mine"}, "last")
    assert library.restore_checkpoint(url, last, name="first").kept == 1
    assert tree(last) == {"model": b"1", "same": b"s", "notes": b"mine"}
    assert not (last / "more").exists()
    library.restore_checkpoint(url, last)
    assert tree(last).keys() == {"model", "same", "more/shard", "optimizer", "notes"}
    library.restore_checkpoint(url, last, name="first")
    assert tree(last) == {"model": b"1", "same": b"s", "notes": b"mine"}
    assert kept(last) == [b"never saved"]


def test_a_file_that_is_open_or_changes_is_not_saved(sim, url, write, restored):
    folder = write({"big": b"12" * 999, "small": b"1"}, "last")
    with open(folder / "big", "ab"), pytest.raises(library.StagerError, match="open for writing"):
        library.save_checkpoint(folder, url)
    with pytest.raises(library.StagerError, match="cut short"):
        library.save_checkpoint(write({"model.pt": b"PK\3\4 and no end"}, "torn"), url)
    sim.fail("run/last/small", on="put", callback=lambda _: write({"big": b"next"}, "last"))
    with pytest.raises(library.StagerError, match="changed during the save"):
        library.save_checkpoint(folder, url)
    assert restored() == (None, {})


def test_background_saves_run_in_order(sim, url, write, restored):
    training = threading.Event()
    sim.fail(on="list", times=1, callback=lambda _: training.wait(60))
    folders = [write({"f": name.encode()}, name) for name in "ba"]
    saves = [library.save_checkpoint_in_background(folder, url) for folder in folders]
    assert not saves[0].done()
    training.set()
    assert all(save.result().whole for save in saves)
    assert restored() == ("a", {"f": b"a"})


def test_a_final_save_waits_for_one_in_the_background(sim, url, write, restored):
    sim.fail("run/step-1/f", on="put", delay=0.5)
    earlier = library.save_checkpoint_in_background(write({"f": b"1"}, "step-1"), url, keep=1)
    library.save_checkpoint(write({"f": b"2"}, "step-2"), url, keep=1)
    assert earlier.result().whole
    assert restored() == ("step-2", {"f": b"2"})


def test_a_forked_process_saves_in_the_background_too(url, write, restored):
    program = """if True:
        import multiprocessing, stager, sys
        def save(folder):
            stager.save_checkpoint_in_background(folder, sys.argv[3]).result(20)
        save(sys.argv[1])
        multiprocessing.get_context("fork").Process(target=save, args=[sys.argv[2]]).start()
    """
    folders = [write({"f": name.encode()}, name) for name in "ab"]
    subprocess.run([sys.executable, "-c", program, *folders, url], check=True)
    assert restored() == ("b", {"f": b"b"})


def test_a_program_waits_for_its_background_save(url, write, restored):
    program = "import stager, sys; stager.save_checkpoint_in_background(*sys.argv[1:])"
    subprocess.run([sys.executable, "-c", program, write({"f": LARGE}, "last"), url], check=True)
    assert restored() == ("last", {"f": LARGE})


def test_the_ranks_of_a_node_may_all_save_and_restore(stager, sim, url, write, tmp_path):
    files, dest = {"model": LARGE, "config": b"{}"}, tmp_path / "dest"
    for command in (("save", write(files, "last"), url, "--keep", "1"), ("restore", url, dest)):
        for rank in [stager.start("checkpoint", *command, "--json") for _ in range(3)]:
            assert rank.finish().json["name"] == "last"
    assert blobs(sim) == ["last/config", "last/model"]
    assert tree(dest) == files


def test_nodes_restore_shares_or_replicate(stager, url, save, restored, tmp_path):
    files = {str(number): bytes([number]) * (1 << 20) for number in range(8)}
    save("step", files)
    (_, one), (_, other) = restored(shard="0/2"), restored(shard="1/2")
    assert (one | other, len(one) + len(other)) == (files, 8)
    job = {"STAGER_NODE_COUNT": "2", "MASTER_ADDR": "127.0.0.1"}
    job["STAGER_REPLICATE_PORT"] = str(free_port())
    command = "checkpoint", "restore", url, "--replicate", "--json"
    nodes = [stager.start(*command, tmp_path / n, env=job | {"NODE_RANK": n}) for n in "01"]
    assert sum(node.finish().json["bytes_from_nodes"] for node in nodes)
    assert tree(tmp_path / "0") == tree(tmp_path / "1") == files


def test_a_hook_restores_at_boot(stager, url, save, tmp_path):
    config = tmp_path / "hook.toml"
    table = f'jitter = 0\n[[dataset]]\nmode = "restore"\nsource = "{url}"\ndest = "resume"\n'
    config.write_text(table + "if_any = true")
    stager("hook", config, "--check")
    assert "no checkpoint yet" in stager("hook", config).stderr
    stager("wait", config, "--timeout", "0")
    save("one", {"f": b"1"})
    save("two", {"g": b"2"})
    assert stager("hook", config, "--json").json["datasets"][0]["report"]["name"] == "two"
    config.write_text(table + 'name = "one"')
    stager("wait", config, "--timeout", "0", code=5)
    assert "Restored one." in stager("hook", config).stderr
    stager("wait", config, "--timeout", "0")
    assert tree(tmp_path / "resume") == {"f": b"1"}


@pytest.mark.parametrize("has_attempt", [True, False])
def test_a_kill_at_any_request_leaves_a_whole_checkpoint(
    has_attempt, stager, sim, url, write, restored
):
    """Two nodes save `last` again and again. One is killed at a drawn request, or before any."""
    draw, whole, kills, victim = random.Random(1), None, 0, 0
    # After three saves in a row that made no checkpoint, the next would rightly fail.
    steps = [None, "drawn", "early", None, "drawn", "drawn", None, "early", None]
    for step, kill in enumerate(steps):
        parts = [{f"{node}/{n}": b"%d" % step * 20**n for n in range(3)} for node in (0, 1)]
        folders = [write(files, f"node{node}/last") for node, files in enumerate(parts)]
        flags = ["--keep", "1", *(["--attempt", step] if has_attempt else [])]
        nodes = {}
        order = victim, 1 - victim  # the one that may have missed a save comes first
        if kill:
            victim = draw.randrange(2)
        if kill == "drawn":
            end = lambda _, nodes=nodes, n=victim: n in nodes and nodes[n].kill()  # noqa: E731
            sim.fail(on=("put", "list", "delete"), skip=draw.randrange(30), times=1, callback=end)
        for node in order:
            command = "checkpoint", "save", folders[node], url, "--shard", f"{node}/2"
            nodes[node] = stager.start(*command, *flags)
            if (kill, node) == ("early", victim):
                nodes[node].kill()
            if not kill:
                nodes[node].wait()
        codes = [node.wait() for node in nodes.values()]
        assert set(codes) <= {0, -9}
        sim.clear_faults()
        _, found = restored()
        assert found == parts[0] | parts[1] or (found == whole and any(codes))
        whole, kills = found, kills + any(codes)
    assert kills > 2
    assert len(blobs(sim)) == 6


@pytest.mark.parametrize(
    ("folder", "place", "cause"),
    [
        ("absent", None, "no folder"),
        ("a~2", None, "uses such names itself. Rename"),
        ("a", "here", "not in Blob storage"),
        ("a/f", None, "is a file"),
    ],
)
def test_wrong_arguments_are_refused(folder, place, cause, url, write, tmp_path):
    write({"a/f": b"", "a~2/f": b""}, ".")
    with pytest.raises(library.UsageError, match=cause):
        library.save_checkpoint(tmp_path / folder, place or url)

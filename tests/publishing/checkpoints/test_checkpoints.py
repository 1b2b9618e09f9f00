"""`checkpoint save`, also in the background, against the simulator and Azurite."""

import pickle
import random
import subprocess
import sys
import threading
from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor

import pytest

import stager as library
from tests.harness import edit_keeping_time, tree, wait_until
from tests.publishing.checkpoints.stored import blobs

LARGE = random.Random(0).randbytes(9 << 20)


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


@pytest.mark.parametrize("keep", [1, 2])
def test_a_loop_over_all_folders_brings_no_deleted_checkpoint_back(url, write, restored, keep):
    folders = []
    for step in "123":
        folders.append(write({"w": step.encode()}, f"step-{step}"))
        for folder in [*folders, *folders]:
            library.save_checkpoint(folder, url, keep=keep)
        assert restored()[0] == f"step-{step}"
    assert [each.name for each in library.list_checkpoints(url)] == ["step-2", "step-3"][-keep:]
    assert library.save_checkpoint(folders[0], url).url is None
    (folders[0] / "w").touch()
    assert library.save_checkpoint(folders[0], url).whole


def test_an_unchanged_best_is_stored_again_once_keep_has_deleted_it(url, write, save):
    best = write({"w": b"best"}, "best")
    for epoch in b"123":
        save("last", {"w": bytes([epoch])}, keep=1)
        assert library.save_checkpoint(best, url).whole


def test_a_restored_folder_does_not_displace_a_newer_checkpoint(url, save, restored, tmp_path):
    save("step-1", {"w": b"1"})
    library.restore_checkpoint(url, tmp_path / "step-1")
    save("step-2", {"w": b"2"})
    assert library.save_checkpoint(tmp_path / "step-1", url, keep=1).url is None
    assert restored() == ("step-2", {"w": b"2"})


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


@pytest.mark.parametrize(
    "name",
    [
        "model.pt",
        "a.safetensors",
        "pytorch_model.bin",
        "a.h5",
        "trainer_state.json",
        ".metadata",
        "latest",
    ],
)
def test_weights_that_were_never_written_are_not_saved(name, save):
    assert save("a", {"__1_0.distcp": b"", ".metadata": b"m", "empty.bin": b""}).whole
    with pytest.raises(library.StagerError, match="cut short"):
        save("b", {name: b""}, keep=1)


def test_a_run_that_was_copied_keeps_its_order(sim, save, restored):
    for name in "step-900", "step-1000":
        save(name, {"f": name.encode()})
    for later, name in enumerate(sorted(sim.names())):
        sim.configure(clock_offset=200 + later)
        sim.put(name, sim.content(name))
    assert restored() == ("step-1000", {"f": b"step-1000"})


def test_a_name_that_is_saved_again_passes_over_the_users_folders(sim, save, restored):
    sim.put("run/last~2/f", b"mine")
    for step in (b"1", b"2", b"3"):
        save("last", {"f": step}, keep=1)
        assert restored() == ("last", {"f": step})
    assert (len(blobs(sim)), sim.content("run/last~2/f")) == (2, b"mine")


def test_a_blob_without_an_md5_counts_only_if_it_has_the_bytes(stager, sim, url, save, tmp_path):
    save("one", {"f": b"1"})
    save("two", {"f": b"2"})
    sim.put_all({"run/one/f": b"1", "run/two/f": b"3"}, md5=False)
    done = stager("checkpoint", "restore", url, tmp_path / "dest")
    assert "Passing over a checkpoint. 'f' of 'two'" in done.stderr
    assert tree(tmp_path / "dest") == {"f": b"1"}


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


def test_a_restore_waits_for_a_save_in_the_background(sim, url, write):
    library.save_checkpoint(folder := write({"f": b"1"}, "last"), url)
    sim.fail("run/*/f", on="put", delay=0.5)
    save = library.save_checkpoint_in_background(write({"f": b"22"}, "last"), url)
    library.restore_checkpoint(url, folder)
    assert save.result().whole and (folder / "f").read_bytes() == b"22"


def test_a_restore_does_not_wait_for_another_runs_save(sim, url, write, restored):
    library.save_checkpoint(write({"f": b"1"}, "teacher"), url)
    sim.fail("other/*/f", on="put", status=503)
    other = sim.url("other", permissions="rwl")
    save = library.save_checkpoint_in_background(write({"f": b"2"}, "student"), other)
    assert restored() == ("teacher", {"f": b"1"}) and not save.done()
    sim.clear_faults()
    assert save.result().whole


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


@pytest.mark.parametrize(
    "saving",
    [
        "stager.save_checkpoint_in_background(*sys.argv[1:])",
        "atexit.register(lambda: stager.save_checkpoint_in_background(*sys.argv[1:]))",
        "atexit.register(stager.save_checkpoint, *sys.argv[1:])",
        "atexit.register(lambda: stager.save_checkpoint(*sys.argv[1:]))",
    ],
)
def test_a_program_that_is_ending_finishes_its_save(url, write, restored, saving):
    program = f"import atexit, stager, sys; {saving}"
    subprocess.run([sys.executable, "-c", program, write({"f": LARGE}, "last"), url], check=True)
    assert restored() == ("last", {"f": LARGE})


def test_the_ranks_of_a_node_may_all_save_and_restore(stager, sim, url, write, tmp_path):
    files, dest = {"model": LARGE, "config": b"{}"}, tmp_path / "dest"
    for command in (("save", write(files, "last"), url, "--keep", "1"), ("restore", url, dest)):
        for rank in [stager.start("checkpoint", *command, "--json") for _ in range(3)]:
            assert rank.finish().json["name"] == "last"
    assert blobs(sim) == ["last/config", "last/model"]
    assert tree(dest) == files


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


@pytest.mark.parametrize("permissions", ["rwl", "rw"])
def test_an_upload_does_not_spoil_a_checkpoint(sim, url, write, restored, permissions):
    library.save_checkpoint(write({"run/last/model": b"saved"}) / "run/last", url)
    report = library.upload(write({"run/last/model": b"later"}), sim.url(permissions=permissions))
    assert "part of a checkpoint" in report.failures[0].detail
    assert restored() == ("last", {"model": b"saved"})


def test_ranks_that_each_save_their_own_file_are_not_taken_for_one_node(url, write, monkeypatch):
    folder = write({"rank0": b"0", "rank1": b"1"}, "step-2")
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setenv("LOCAL_RANK", "0")
    library.save_checkpoint(folder, url, include="rank0")
    monkeypatch.setenv("LOCAL_RANK", "1")
    with pytest.raises(library.UsageError, match="RANK/WORLD_SIZE"):
        library.save_checkpoint(folder, url, include="rank1")
    (folder / "rank0").unlink()
    assert library.save_checkpoint(folder, url).whole


@pytest.mark.parametrize("first", ["upload", "save"])
def test_an_upload_that_races_with_a_save_leaves_its_blobs_protected(
    sim, url, write, restored, first
):
    folder, sends = write({"last/model": b"saved"}, "outputs"), {}
    sends["upload"] = lambda: library.upload(folder, url)
    sends["save"] = lambda: library.save_checkpoint(folder / "last", url)
    # It has found no blob there, and the other overtakes it.
    held = "run/last/model" if first == "upload" else "run/.checkpoints/last/1/0.json"
    fault = sim.fail(held, on="put", times=1, status=500, delay=2)
    with ThreadPoolExecutor(1) as thread:
        slow = thread.submit(sends.pop(first))
        wait_until(lambda: fault.hits)
        sends.popitem()[1]()
        slow.result()
    assert library.upload(write({"last/model": b"later"}, "outputs"), url).failed == 1
    assert restored() == ("last", {"model": b"saved"})


def test_an_earlier_step_is_stored_again_unless_a_later_one_is_whole(sim, url, write, restored):
    steps = []
    for step in "12":
        steps.append(write({"model": step.encode()}, f"step-{step}"))
        library.save_checkpoint(steps[-1], url, keep=1)
    assert library.save_checkpoint(steps[0], url).url is None
    sim.delete("run/step-2/model")
    assert library.save_checkpoint(steps[0], url).whole
    for name in sim.names():
        sim.delete(name)
    assert [library.save_checkpoint(step, url).whole for step in steps] == [True, True]
    assert restored() == ("step-2", {"model": b"2"})


def test_an_earlier_step_stays_earlier_when_the_times_are_equal(url, write, restored):
    ninth, tenth = write({"model": b"1"}, "step-9"), write({"model": b""}, "step-10")
    (tenth / "model").unlink()
    (tenth / "model").hardlink_to(ninth / "model")
    for step in ninth, tenth, ninth:
        library.save_checkpoint(step, url, keep=1)
    assert restored()[0] == "step-10"


def test_an_unchanged_best_does_not_come_back_as_the_newest(url, write, restored):
    best = write({"epoch": b"0"}, "best")
    for epoch in b"0", b"1", b"2", b"3":
        library.save_checkpoint(write({"epoch": epoch}, "last"), url, keep=2)
        library.save_checkpoint(best, url, keep=2)
        assert restored()[1] == {"epoch": epoch}
    assert restored(name="best")[1] == {"epoch": b"0"}


def test_a_run_that_is_copied_at_once_keeps_its_order(sim, save, tmp_path):
    for step in "step-900", "step-1000":
        save(step, {"model": step.encode()})
    for name in sorted(sim.names()):
        sim.configure(clock_offset=sim.settings.clock_offset + 2)
        sim.put(f"copy/{name}", sim.content(name))
    assert library.restore_checkpoint(sim.url("copy/run"), tmp_path / "d").name == "step-1000"


def test_a_repeat_keeps_its_place_after_a_step_that_was_saved_late(sim, url, write, restored):
    steps = [write({"model": step.encode()}, f"step-{step}") for step in "12"]
    for step in steps:
        library.save_checkpoint(step, url)
    sim.delete("run/step-2/model")
    library.save_checkpoint(steps[1], url)
    assert restored() == ("step-2", {"model": b"2"})


def test_other_bytes_under_the_same_times_are_no_repeat(url, write, restored):
    library.save_checkpoint(last := write({"model": b"old"}, "last"), url)
    edit_keeping_time(last / "model", b"new")
    library.save_checkpoint(last, url)
    assert restored() == ("last", {"model": b"new"})


def test_a_model_that_lacks_a_part_is_no_checkpoint(save):
    first, second = (f"model-0000{part}-of-00002.safetensors" for part in "12")
    with pytest.raises(library.StagerError, match=f"{second}.*lacks that part"):
        save("step-1", {first: b"1"})
    assert save("step-1", {first: b"1"}, exclude=second).whole
    assert not save("step-2", {first: b"1"}, shard="0/2").whole
    assert save("step-3", {f"rank0/{first}": b"1", f"rank1/{second}": b"2"}).whole
    stale = "model-00003-of-00003.safetensors"
    assert save("step-4", dict.fromkeys([first, second, stale], b"1")).whole


@pytest.mark.parametrize("lost", [".metadata", "__0_1.distcp"])
def test_a_distributed_checkpoint_that_lacks_a_file_is_not_saved(url, write, lost):
    parts = {f"__0_{n}.distcp": b"part" for n in range(2)}
    places = {name: Namespace(relative_path=name, offset=0, length=4) for name in parts}
    folder = write(parts | {".metadata": pickle.dumps(Namespace(storage_data=places))})
    assert library.save_checkpoint(folder, url).whole
    (folder / lost).unlink()
    with pytest.raises(library.StagerError, match=f"'{lost}'. Its model lacks"):
        library.save_checkpoint(folder, url)


def test_an_upload_that_may_only_list_spares_a_checkpoint(sim, url, write, restored):
    library.save_checkpoint(write({"m": b"1"}, "out/last"), url)
    out = write({"m": b"2"}, "out/last").parent
    assert library.upload(out, sim.url("run", permissions="wl")).failed == 1
    assert restored() == ("last", {"m": b"1"})


def test_a_first_start_s_own_files_are_not_sent(sim, url, write, tmp_path):
    library.restore_checkpoint(url, tmp_path / "out/last", if_any=True)
    out = write({"m": b"1"}, "out/last").parent
    assert library.upload(out, sim.url("results", permissions="rwl")).names == ["last/m"]
    assert [item.path for item in library.ls(out, recursive=True)] == ["last/m"]


def test_a_repeated_save_stores_an_archived_checkpoint_again(sim, url, write, restored):
    library.save_checkpoint(folder := write({"f": b"weights"}, "step-1"), url)
    sim.put("run/step-1/f", b"weights", tier="Archive")
    assert library.save_checkpoint(folder, url).bytes == 7
    assert restored() == ("step-1", {"f": b"weights"})

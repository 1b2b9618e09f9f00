"""The saves of several nodes make a checkpoint only if they are of one step."""

import contextlib
import threading
import time
from types import SimpleNamespace

import pytest

import stager as library
from tests.harness import free_port, tree


@pytest.fixture
def save_step(url, write, tmp_path):
    """Two nodes write `step` in their folders, and then these `nodes` save, in that order."""

    def save_nodes(step, nodes, name="last"):
        time.sleep(0.02)  # a tick of the files' clock
        folders = {node: write({node: step}, f"node{node}/{name}") for node in "01"}
        return [library.save_checkpoint(folders[n], url, shard=f"{n}/2").whole for n in nodes]

    return save_nodes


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


@pytest.mark.parametrize("first", ["old", "new"])
def test_nodes_that_restart_one_by_one_do_not_mix_two_runs(first, restored, url, write, tmp_path):
    def save(node, step, data):
        time.sleep(0.02)  # a tick of the files' clock
        folder = write({node: data}, f"{node}/step-{step}")
        return library.save_checkpoint(folder, url, shard=f"{node}/2", keep=1).whole

    def restart(node):
        time.sleep(0.02)
        library.restore_checkpoint(url, tmp_path / node / "resume")

    assert [save(node, 1, b"old") for node in "01"] == [False, True]
    restart("1")
    if first == "old":
        save("0", 2, b"old")
        restart("0")
        assert not save("1", 2, b"new")
    else:
        save("1", 2, b"new")
        assert not save("0", 2, b"old")
        restart("0")
    assert restored() == ("step-1", {"0": b"old", "1": b"old"})
    assert [save(node, 3, b"new") for node in "01"] == [False, True]


@pytest.mark.parametrize(("trained", "joins"), [(100, False), (400, True)])
def test_a_node_is_too_late_once_the_job_could_have_repeated_the_step(
    trained, joins, sim, save, monkeypatch
):
    monkeypatch.setattr("stager.publishing.runs.process_age", lambda pid: 3600)
    sim.configure(clock_offset=-100 - trained)
    assert [save("step-1", {n: b"1"}, shard=f"{n}/2").whole for n in "01"] == [False, True]
    sim.configure(clock_offset=-100)
    save("step-2", {"0": b"2"}, shard="0/2")
    sim.configure(clock_offset=0)
    assert save("step-2", {"1": b"2"}, shard="1/2").whole == joins


def test_a_program_that_began_after_a_save_has_only_a_minute_to_join(sim, save, monkeypatch):
    ages = {1: 3600}  # only the machine has been up for long
    monkeypatch.setattr("stager.publishing.runs.process_age", lambda pid: ages.get(pid, 5))
    sim.configure(clock_offset=-100)
    save("step-1", {"0": b"old"}, shard="0/2")
    sim.configure(clock_offset=0)
    assert not save("step-1", {"1": b"new"}, shard="1/2").whole


@pytest.mark.parametrize("missed", [False, True])
def test_a_save_that_has_waited_does_not_join_a_later_step(
    missed, stager, url, write, save_step, restored, monkeypatch
):
    assert save_step(b"1", "01") == [False, True]
    monkeypatch.setattr("stager.publishing.matching._SKEW", 0.2 if missed else 10)
    is_held, waiting = threading.Event(), threading.Event()

    def hold(progress):
        is_held.set()
        waiting.wait()

    folders = [write({node: b"2"}, f"node{node}/last") for node in "01"]
    saving = library.save_checkpoint_in_background(folders[0], url, shard="0/2", progress=hold)
    is_held.wait()
    try:
        if not missed:
            stager("checkpoint", "save", folders[1], url, "--shard", "1/2")
        time.sleep(0.3)
        stager("checkpoint", "save", write({"1": b"3"}, "node1/last"), url, "--shard", "1/2")
    finally:
        waiting.set()
    assert saving.result().whole != missed
    assert restored() == ("last", dict.fromkeys("01", b"1" if missed else b"2"))


def test_a_node_whose_save_never_reached_storage_knows_the_name_is_reused(
    sim, url, save_step, restored, tmp_path
):
    save_step(b"1", "0", "epoch-1")
    sim.fail(on="list", status=403, times=1)
    with pytest.raises(library.StagerError):
        library.save_checkpoint(tmp_path / "node1/epoch-1", url, shard="1/2")
    assert save_step(b"2", "10", "epoch-1") == [False, True]
    assert restored() == ("epoch-1", {"0": b"2", "1": b"2"})


def test_a_restore_on_one_node_alone_costs_a_slow_job_one_checkpoint(url, write, tmp_path):
    def save(node, step):
        time.sleep(0.02)  # a tick of the files' clock
        folder = write({node: b"1"}, f"{node}/step-{step}")
        return library.save_checkpoint(folder, url, shard=f"{node}/2").whole

    assert [save(node, 1) for node in "01"] == [False, True]
    library.restore_checkpoint(url, tmp_path / "0/resume")
    assert [save(node, step) for step in (2, 3) for node in "01"] == [False, False, False, True]


def test_another_run_may_use_the_same_local_folders(sim, write):
    for run in ("first", "second"):
        url = sim.url(run, permissions="rwl")
        for node in "01":
            time.sleep(0.02)  # a tick of the files' clock
            folder = write({node: run.encode()}, f"{node}/step-1")
            assert library.save_checkpoint(folder, url, shard=f"{node}/2").whole == (node == "1")


@pytest.mark.parametrize("name", ["epoch-1", "last"])
def test_a_late_node_lets_the_others_save_the_name_again(
    name, sim, url, write, restored, monkeypatch
):
    if name == "last":  # whose save must not have ended
        sim.fail("run/last/0", on="put", status=400, times=1)
    with contextlib.suppress(library.StagerError):
        library.save_checkpoint(write({"0": b"1"}, f"node0/{name}"), url, shard="0/2")
    time.sleep(0.02)  # a tick of the files' clock
    folders = [write({node: b"2"}, f"node{node}/{name}") for node in "01"]

    async def pause(_):
        await library.aio.save_checkpoint(folders[0], url, shard="0/2")

    monkeypatch.setattr("stager.publishing.joining.asyncio", SimpleNamespace(sleep=pause))
    assert library.save_checkpoint(folders[1], url, shard="1/2").whole
    assert restored() == (name, {"0": b"2", "1": b"2"})


def test_a_node_does_not_join_an_unfinished_save_of_long_ago(sim, save_step, restored):
    sim.configure(clock_offset=-60)
    sim.fail("run/last/0", on="put", status=400, times=1)
    with pytest.raises(library.StagerError, match="not saved"):
        save_step(b"1", "0")
    sim.configure(clock_offset=0)
    assert save_step(b"2", "10") == [False, True]
    assert restored() == ("last", {"0": b"2", "1": b"2"})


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


def test_a_node_whose_files_never_change_is_told_what_to_do(save_step, url, write, tmp_path):
    def step(number):
        library.save_checkpoint(write({"0": b"%d" % number}, "node0/last"), url, shard="0/2")
        library.save_checkpoint(tmp_path / "node1/last", url, shard="1/2")

    save_step(b"first", "01")
    step(1)
    step(2)
    with pytest.raises(library.StagerError, match=r"are unchanged.*--attempt STEP"):
        step(3)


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


def test_a_node_without_files_takes_part_in_each_save(save, restored):
    for step in (b"1", b"2"):
        save("last", {"log": b""}, shard="1/2", exclude="log")
        assert save("last", {"model": step}, shard="0/2").whole
        assert restored() == ("last", {"model": step})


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


def test_a_refused_first_save_does_not_stop_the_next_start(save, restored):
    save("1", {"host": b"a"}, shard="0/2")
    with pytest.raises(library.UsageError, match="Two nodes"):
        save("1", {"host": b"b"}, shard="1/2")
    assert restored() == (None, {})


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


@pytest.mark.parametrize("attempt", [None, "2"])
def test_a_survivor_with_a_new_number_does_not_complete_its_own_save(url, write, tmp_path, attempt):
    def save(node, data):
        time.sleep(0.02)  # a tick of the files' clock
        folder = write({"state": data}, "out/step-2")
        return library.save_checkpoint(folder, url, shard=f"{node}/2", attempt=attempt).whole

    save(0, b"the same size")
    time.sleep(0.02)
    library.restore_checkpoint(url, tmp_path / "resume", if_any=True)
    assert not save(1, b"the same size")


def test_a_node_that_has_written_nothing_this_time_is_refused(save, restored):
    for node in "01":
        save("step-1", {node: b"1"}, shard=f"{node}/2")
    save("step-2", {"0": b"2"}, shard="0/2", keep=1)
    with pytest.raises(library.UsageError, match="saved some for 'step-1'"):
        save("step-2", {"log": b""}, shard="1/2", exclude="log", keep=1)
    assert restored()[0] == "step-1"
    save("step-2", {"0": b"2"}, shard="0/2", attempt="2")
    assert save("step-2", {"log": b""}, shard="1/2", exclude="log", attempt="2").whole


def test_nodes_that_forget_the_shard_are_told(save, monkeypatch):
    def save_as(node, name, files):
        monkeypatch.setenv("NODE_RANK", node)
        return save(name, files)

    monkeypatch.setenv("STAGER_NODE_COUNT", "2")
    assert all(save_as(node, "step-1", {"model": b"1"}).whole for node in "01")
    save_as("0", "step-2", {"rank0": b"2"})
    with pytest.raises(library.UsageError, match="--shard auto"):
        save_as("1", "step-2", {"rank1": b"2"})

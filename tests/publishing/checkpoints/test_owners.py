"""Which node saves each file of a folder that a restore has filled."""

import shutil
import time

import pytest

import stager as library
from tests.harness import tree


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


@pytest.mark.parametrize(
    ("before", "after"), [("01 23", "0 1 2 3"), ("0 1 2 3", "0 1"), ("0 1", "0"), ("01 23", "0 1")]
)
def test_ranks_that_have_moved_or_gone_leave_no_stale_file(
    save, restored, url, write, tmp_path, before, after
):
    form = "__{}_0.distcp" if after.count(" ") in (0, before.count(" ")) else "rank{}"

    def files(ranks, step):
        index = {".metadata": step} if "0" in ranks and "distcp" in form else {}
        return {form.format(rank): step for rank in ranks.replace(" ", "")} | index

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


@pytest.mark.parametrize(
    ("before", "nodes", "rewritten", "unclear"),
    [
        (["rank0 rank1 rank2"], 1, "rank0 rank1", "rank2"),  # fewer GPUs
        (["rank_0_mp_rank_0 rank_0_mp_rank_1"], 1, "rank_0_mp_rank_0", "rank_0_mp_rank_1"),
        (["lora_rank8 lora_rank16", "other"], 3, "lora_rank16", "lora_rank8"),
    ],
)
def test_a_file_that_may_be_stale_is_neither_dropped_nor_mixed_in(
    save, url, write, tmp_path, before, nodes, rewritten, unclear
):
    for node, names in enumerate(before):
        save("last", dict.fromkeys(names.split(), b"1"), shard=f"{node}/{len(before)}", attempt="1")
    library.restore_checkpoint(url, tmp_path / "last")
    folder = write(dict.fromkeys(rewritten.split(), b"new"), "last")
    with pytest.raises(library.UsageError, match=f"'{unclear}' has not been rewritten"):
        library.save_checkpoint(folder, url, shard=f"0/{nodes}", keep=1)


@pytest.mark.parametrize(
    ("old", "new", "nodes"), [("step1_rank0", "step2_rank0", 3), ("lora_rank1", "lora_rank4", 2)]
)
def test_a_file_of_another_step_or_kind_stays_in_the_checkpoint(
    save, url, write, tmp_path, old, new, nodes
):
    for node, name in enumerate([old, "other"]):
        save("last", {name: b"1"}, shard=f"{node}/2", attempt="1")
    library.restore_checkpoint(url, tmp_path / "last")
    assert library.save_checkpoint(write({new: b"2"}, "last"), url, shard=f"0/{nodes}").files == 2


def test_nodes_may_resume_with_more_gpus(save, restored, url, write, tmp_path):
    for node in "01":
        save("last", {f"rank{node}": b"1"}, shard=f"{node}/2", attempt="1")
    for node in "01":
        library.restore_checkpoint(url, tmp_path / f"{node}/last")
    files = [dict.fromkeys(names, b"new") for names in (["rank0", "rank1"], ["rank2", "rank3"])]
    for node, folder in enumerate([write(own, f"{k}/last") for k, own in enumerate(files)]):
        library.save_checkpoint(folder, url, shard=f"{node}/2")
    assert restored() == ("last", files[0] | files[1])


def test_a_job_of_the_same_size_keeps_a_frozen_rank(save, restored, url, write, tmp_path):
    save("last", {"rank0": b"old", "rank1": b"old"})
    library.restore_checkpoint(url, tmp_path / "last")
    library.save_checkpoint(write({"rank1": b"new"}, "last"), url, keep=1)
    assert restored() == ("last", {"rank0": b"old", "rank1": b"new"})


@pytest.mark.parametrize(
    ("order", "form", "side"), [("01", "rank{}", "config"), ("10", "{}", "rank1.log")]
)
def test_files_as_restored_do_not_join_rewritten_ones(
    restored, url, write, tmp_path, order, form, side
):
    def save_all(step, writers):
        time.sleep(0.02)  # a tick of the files' clock
        for node in order:
            write(
                {side: b""} | ({form.format(node): step} if node in writers else {}),
                f"{node}/last",
            )
        for node in order:
            library.save_checkpoint(tmp_path / node / "last", url, shard=f"{node}/2", keep=1)
        return [restored()[1][form.format(node)] for node in "01"]

    save_all(b"1", "01")
    for node in "01":
        shutil.rmtree(folder := tmp_path / node / "last")
        library.restore_checkpoint(url, folder)
    assert save_all(b"2", "0") == [b"1", b"1"]
    assert save_all(b"3", "01") == [b"3", b"3"]


def test_files_as_restored_join_a_node_that_has_none(sim, save, url, tmp_path):
    save("last", {"model": b"1"}, shard="0/2")
    save("last", {"log": b""}, shard="1/2", exclude="log")
    folders, branch = [tmp_path / node / "last" for node in "01"], sim.url("b", permissions="rwl")
    for folder in folders:
        library.restore_checkpoint(url, folder)
    saves = [library.save_checkpoint(folders[k], branch, shard=f"{k}/2") for k in (0, 1)]
    assert [saved.whole for saved in saves] == [False, True]


def test_a_small_file_of_a_rank_that_never_changes_holds_no_save_back(url, write, tmp_path):
    def save_all(files):
        time.sleep(0.02)  # a tick of the files' clock
        folders = [write(files(node), f"{node}/last") for node in (0, 1)]
        return [library.save_checkpoint(folders[k], url, shard=f"{k}/2").whole for k in (0, 1)]

    save_all(lambda node: {f"shard_{node}": b"first"} | ({} if node else {"env_rank0": b"1"}))
    for node in "01":
        shutil.rmtree(folder := tmp_path / node / "last")
        library.restore_checkpoint(url, folder)
    assert save_all(lambda node: {f"shard_{node}": b"second"}) == [False, True]


@pytest.mark.parametrize(("own", "whole"), [("rng_state_0", False), ("node0.yaml", True)])
def test_a_frozen_model_is_of_the_restored_step_if_its_ranks_state_is(
    url, write, tmp_path, own, whole
):
    def save_all(*files):
        time.sleep(0.02)  # a tick of the files' clock
        folders = [write(files[node], f"{node}/last") for node in (0, 1)]
        return [library.save_checkpoint(folders[k], url, shard=f"{k}/2").whole for k in (0, 1)]

    save_all({"model": bytes(500), own: b"1", "small": bytes(50)}, {"rng_state_1": b"1"})
    for node in "01":
        shutil.rmtree(folder := tmp_path / node / "last")
        library.restore_checkpoint(url, folder)
    assert save_all({"small": bytes(50)}, {"rng_state_1": b"2"}) == [False, whole]


@pytest.mark.parametrize(("before", "after"), [(2, 2), (3, 3), (2, 3), (4, 3), (5, 2)])
@pytest.mark.parametrize("name", ["rank{}.bin", "model/__{}_0.distcp"])
def test_a_save_after_a_sharded_restore_has_no_stale_file(
    url, save, write, restored, tmp_path, before, after, name
):
    def files(node, step):
        pointer = {"model/.metadata": step} if name.endswith(".distcp") and not node else {}
        return {name.format(node): step} | pointer

    for node in range(before):
        frozen = {} if node else {"vocabulary": b"frozen"}
        save("last", files(node, b"old") | frozen, shard=f"{node}/{before}", attempt="1")
    folders, wanted = [tmp_path / f"{node}/last" for node in range(after)], {}
    for node, folder in enumerate(folders):
        library.restore_checkpoint(url, folder, shard=f"{node}/{after}")
        dealt = {path.name for path in folder.glob("rank*")}
        if (own := name.format(node)) in dealt and dealt != {own}:
            write(files(node, b"newer"), folder)
            with pytest.raises(library.UsageError, match="If it is stale, delete it"):
                library.save_checkpoint(folder, url, shard=f"{node}/{after}", attempt="2")
            for other in dealt - {own}:
                (folder / other).unlink()
        write(files(node, b"newer"), folder)
        wanted |= files(node, b"newer")
    for node, folder in enumerate(folders):
        library.save_checkpoint(folder, url, shard=f"{node}/{after}", attempt="2")
    assert restored() == ("last", wanted | {"vocabulary": b"frozen"})


def test_nodes_may_rewrite_some_of_the_parts_that_they_were_dealt(url, save, restored, tmp_path):
    save("last", wanted := {f"part-{n}.dat": b"old" for n in range(6)})
    for node in range(2):
        library.restore_checkpoint(url, folder := tmp_path / f"{node}/last", shard=f"{node}/2")
        (part := min(folder.glob("part*"))).write_bytes(b"newer")
        wanted[part.name] = b"newer"
    for node in range(2):
        library.save_checkpoint(tmp_path / f"{node}/last", url, shard=f"{node}/2", attempt="2")
    assert restored() == ("last", wanted)

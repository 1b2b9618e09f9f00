"""Which checkpoint `restore` takes, and what becomes of the files already in DEST."""

import os
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

import stager as library
from tests.harness import kept, tree, wait_until


def test_each_checkpoint_of_one_name_can_be_restored(save, restored):
    for data in b"1", b"2", b"3":
        save("last", {"f": data})
    found = [restored(name=name)[1]["f"] for name in ("last~1", "last~2", "last")]
    assert found == [b"1", b"2", b"3"]


def test_a_checkpoint_that_is_replaced_during_a_restore_is_no_first_start(sim, save, restored):
    save("a", {"f": b"a"})
    sim.fail("run/.checkpoints/a/1/attempt.json", status=404, times=1)
    assert restored() == ("a", {"f": b"a"})


def test_a_restored_folder_keeps_earlier_steps_beside_a_download(
    sim, save, restored, url, write, tmp_path
):
    save("run", old := {"step-1/__0_0.distcp": b"1", "step-1/.metadata": b"1", "frozen": b"1"})
    library.restore_checkpoint(url, folder := tmp_path / "run")
    sim.put("extra/tokenizer", b"t")
    library.download(sim.url("extra"), folder)
    new = {"step-2/__0_0.distcp": b"2", "step-2/.metadata": b"2"}
    library.save_checkpoint(write(new, "run"), url, keep=1)
    assert restored() == ("run", old | new | {"tokenizer": b"t"})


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


def test_a_restore_deletes_another_runs_checkpoint_but_no_download(sim, save, url, tmp_path):
    save("one", {"adapter": b"1"})
    sim.put("base/model", b"base")
    library.download(sim.url("base"), dest := tmp_path / "dest")
    assert library.restore_checkpoint(url, dest).kept == 1
    (tmp_path / "two").mkdir()
    (tmp_path / "two/weights").write_bytes(b"2")
    library.save_checkpoint(tmp_path / "two", other := sim.url("other", permissions="rwl"))
    with pytest.raises(library.UsageError):
        library.restore_checkpoint(other, dest, name="mistyped")
    library.restore_checkpoint(other, dest)
    assert (tree(dest), kept(dest)) == ({"weights": b"2"}, [b"base"])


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


def test_the_ranks_of_a_first_start_all_find_nothing(stager, sim, url, tmp_path):
    sim.fail(on="list", delay=1)  # so that the others wait for the first
    command = "checkpoint", "restore", url, tmp_path / "dest", "--if-any", "--json"
    for rank in [stager.start(*command) for _ in range(3)]:
        assert rank.finish().json["name"] is None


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


def test_a_restore_sets_aside_steps_that_were_never_saved(save, url, write):
    saved = {"checkpoint-2/model": b"2", "sub/0100.pt": b"0", "config_v1.yaml": b"x"}
    save("out", saved)
    own = {"notes-1.txt": b"mine", "config_v2.yaml": b"x"}
    dest = write(saved | own | {"checkpoint-4/half.tmp": b"4", "sub/0200.pt": b"1"}, "out")
    (dest / "checkpoint-6").mkdir()
    assert library.restore_checkpoint(url, dest).kept == 2
    assert tree(dest) == saved | own and not list(dest.glob("checkpoint-[46]"))
    assert (dest / ".stager-kept-1-checkpoint-4%2Fhalf.tmp~").read_bytes() == b"4"


def test_ranks_may_restore_their_own_files_into_one_folder(save, url, tmp_path):
    save("last", files := {"rank0": b"0", "rank1": b"1"})
    for name in files:
        library.restore_checkpoint(url, tmp_path / "dest", include=name)
    assert tree(tmp_path / "dest") == files


def test_a_checkpoint_that_is_deleted_while_it_is_fetched_gives_way(sim, save, url, tmp_path):
    save("step-1", {"a": b"1", "b": b"1"})
    refusal = sim.fail("run/step-1/b", status=500)
    with ThreadPoolExecutor() as threads:
        restoring = threads.submit(library.restore_checkpoint, url, tmp_path / "dest")
        wait_until(lambda: refusal.hits)
        save("step-2", {"a": b"2", "b": b"2"}, keep=1)
        sim.clear_faults()
    assert (restoring.result().name, tree(tmp_path / "dest")) == ("step-2", {"a": b"2", "b": b"2"})


@pytest.mark.parametrize("name", [None, "step-1"])
def test_a_restore_that_falls_back_keeps_a_later_steps_only_copy(sim, save, url, tmp_path, name):
    save("step-1", {"model": b"1"}), save("step-2", {"model": b"2"})
    library.restore_checkpoint(url, dest := tmp_path / "dest")
    sim.delete("run/step-2/model")
    assert library.restore_checkpoint(url, dest, name=name).name == "step-1"
    assert [kept.read_bytes() for kept in dest.glob(".stager-kept-*")] == [b"2"]


def test_wait_wants_the_newest_checkpoint_of_a_config(stager, sim, url, save, tmp_path):
    config = tmp_path / "node.toml"
    table = f'source = "{url}"\ndest = "resume"\nmode = "restore"\nif_any = true'
    config.write_text(f"jitter = 0\n[[dataset]]\n{table}\n")
    for step in "step-1", "step-2":
        library.hook(config)
        library.wait(config, timeout=0)
        save(step, {"model": step.encode()})
        assert f"and not {url.partition('?')[0]}/{step}/" in (
            stager("wait", config, "--timeout", "0", code=5).stderr
        )
    fault = sim.fail("run/step-2/model", delay=1)
    with ThreadPoolExecutor(2) as threads:
        waiting = threads.submit(library.wait, config, timeout=30)
        threads.submit(library.hook, config)
        wait_until(lambda: fault.hits)
        save("step-3", {"model": b"3"})
        assert waiting.result().source.endswith("/step-2/")


def test_a_link_to_a_step_comes_back_as_a_link(url, write, tmp_path):
    folder = write({"steps/1/model": b"1"}, "out")
    (folder / "latest").symlink_to("steps/1")
    library.save_checkpoint(folder, url)
    for dest in folder, tmp_path / "new/out":
        assert library.restore_checkpoint(url, dest).kept == 0
        assert os.readlink(dest / "latest") == "steps/1"
        assert (dest / "latest/model").read_bytes() == b"1"
        library.wait(dest, timeout=0)
    write({"steps/2/model": b"2"}, "new/out")
    subprocess.run(["ln", "-sfn", "steps/2", dest / "latest"], check=True)
    library.save_checkpoint(dest, url)
    library.restore_checkpoint(url, folder)
    assert (folder / "latest/model").read_bytes() == b"2"
    library.restore_checkpoint(url, tmp_path / "part", include="latest/")
    assert tree(tmp_path / "part") == {"latest/model": b"2"}


def test_a_restored_link_goes_with_its_checkpoint(url, save, write, tmp_path):
    (write({"step-1/model": b"1"}, "out") / "best").symlink_to("step-1")
    library.save_checkpoint(tmp_path / "out", url)
    library.restore_checkpoint(url, dest := tmp_path / "dest")
    save("out", {"step-2/model": b"2"})
    library.restore_checkpoint(url, dest)
    assert [name for name in os.listdir(dest) if "best" in name or "step" in name] == ["step-2"]

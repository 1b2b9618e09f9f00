"""`download --switch`."""

import os
import shutil
import subprocess

import pytest

import stager as library
from stager.destination.folder import Folder
from tests.harness import edit_keeping_time, kept, tree, wait_until
from tests.harness.command import EXECUTABLE

ONE = {"same": b"same", "d/changed": b"one", "gone/file": b"gone"}
TWO = {"same": b"same", "d/changed": b"two", "new": b"new"}


@pytest.fixture
def dest(tmp_path):
    return tmp_path / "node/model"


@pytest.fixture
def url(sim, dest):
    """DEST serves ONE, and storage has TWO."""
    sim.put_all(ONE)
    library.download(sim.url(), dest, switch=True)
    sim.delete("gone/file")
    sim.put_all({name: TWO[name] for name in ("d/changed", "new")})
    return sim.url()


def contents(dest):
    return sorted(path.name for path in dest.resolve().parent.iterdir() if path.is_dir())


def test_the_link_moves_the_previous_content_stays_and_older_ones_go(stager, sim, url, dest):
    first = dest.resolve()
    report = stager("download", url, dest, "--switch", "--json").json
    assert (report["dest"], report["downloaded"], report["skipped"]) == (str(dest), 2, 1)
    assert (tree(dest), tree(first)) == (TWO, ONE)
    assert library.wait(dest, timeout=0).dest == library.verify(dest).dest == str(dest)
    library.download(url, dest, switch=True)  # nothing has changed
    assert contents(dest) == ["1", "2"]
    sim.put("new", b"newer")
    library.download(url, dest)
    assert contents(dest) == ["2", "3"]
    assert (tree(dest), tree(first.with_name("2"))) == (TWO | {"new": b"newer"}, TWO)


def test_the_old_content_is_served_until_a_run_succeeds(stager, sim, url, dest):
    sim.fail("new", status=404)
    assert library.download(url, dest, switch=True).failed == 1
    said = stager("download", url, dest, "--switch", code=1).stderr
    assert f"{dest} is unchanged" in said and "Staged" not in said and "--files" not in said
    stager("download", url, dest, "--swich", code=2)
    sim.clear_faults()
    sim.reset_stats()
    sim.fail("new", stall=True)
    run = stager.start("download", url, dest, "--switch")
    wait_until(lambda: any(request.name == "new" for request in sim.log))
    run.kill_group()
    assert tree(dest) == ONE
    assert library.wait(dest, timeout=0).files == 3
    sim.clear_faults()
    assert library.download(url, dest, switch=True).downloaded == 1
    assert tree(dest) == TWO


@pytest.mark.parametrize("is_first", [True, False])
def test_wait_is_told_of_a_failure(sim, dest, monkeypatch, is_first):
    monkeypatch.setattr("stager.node.waiting.GRACE_SECONDS", 0)
    sim.put_all({"1/a": b"a", "2/a": b"b"})
    if not is_first:
        library.download(sim.url("1"), dest, switch=True)
    sim.fail("2/a", status=404)
    library.download(sim.url("2"), dest, switch=True)
    with pytest.raises(library.StagerError, match="1 of 1 files failed"):
        library.wait(dest, for_source=sim.url("2"), timeout=30)


def test_ranks_and_the_hook_switch_once(stager, url, dest, tmp_path):
    config = tmp_path / "hook.toml"
    config.write_text(f'jitter = 0\n[[dataset]]\nsource = "{url}"\ndest = "{dest}"\nswitch = true')
    runs = [stager.start("download", url, dest, "--switch") for _ in range(2)]
    for run in [*runs, stager.start("hook", config)]:
        run.finish()
    assert (tree(dest), contents(dest)) == (TWO, ["1", "2"])
    assert library.wait(config, timeout=0).files == 3


def test_a_plain_folder_becomes_a_link_and_none_of_the_users_files_is_lost(sim, dest, tmp_path):
    sim.put_all(ONE)
    library.download(sim.url(), dest)
    (alias := tmp_path / "alias").symlink_to(dest)
    (dest / "own").mkdir(0o700)
    (dest / "own/notes").write_bytes(b"mine")
    (dest / "d/changed").write_bytes(b"edited")
    assert library.download(sim.url(), alias, switch=True).downloaded == 1
    assert dest.is_symlink() and os.readlink(alias) == str(dest)
    (first := dest.resolve().with_name("0") / "late").write_bytes(b"late")
    for data in (b"2", b"3"):
        sim.put("same", data)
        library.download(sim.url(), alias, switch=True)
    assert tree(dest) == ONE | {"same": b"3", "own/notes": b"mine"}
    assert (dest / "own").stat().st_mode & 0o777 == 0o700
    assert kept(dest) == [b"edited"]
    assert (tree(first.parent), contents(dest)) == ({"late": b"late"}, ["0", "2", "3"])


def test_the_users_files_are_carried_over_when_an_adopted_one_is_replaced(sim, write):
    own = {"notes": b"mine", "results/1": b"mine"}
    sim.put("model", b"1").modified -= 60  # only a file newer than its blob is adopted
    dest = write(own | {"model": b"1"}, "served")
    assert library.download(sim.url(), dest).adopted == 1
    sim.put("model", b"2")
    library.download(sim.url(), dest, switch=True)
    assert tree(dest) == own | {"model": b"2"}


def test_the_users_empty_folders_are_carried_over(url, dest):
    for name in ("runs/logs", "new"):
        (dest / name).mkdir(0o700, parents=True)
    library.download(url, dest, switch=True)
    assert (tree(dest), (dest / "gone").exists()) == (TWO, False)
    assert (dest / "runs/logs").stat().st_mode & 0o777 == 0o700


def test_damage_is_repaired(url, dest):
    library.download(url, dest, switch=True)
    (dest / "new").unlink()
    assert library.verify(dest).failed == 1
    assert library.download(url, dest, switch=True).downloaded == 1
    dest.unlink()
    assert library.download(url, dest, switch=True).downloaded == 0
    shutil.rmtree(dest.resolve().parent)
    library.download(url, dest, switch=True)
    assert tree(dest) == TWO


def test_labels_are_added_beside_the_data(registry, write, dest):
    library.publish(write(ONE), "m", pack=True, files=write({"l.txt": b"same\n"}, "l") / "l.txt")
    library.download("m:1", dest, switch=True)
    library.download("m:1/labels", dest)
    assert tree(dest) == {"same": b"same", "l.txt": b"same\n"}
    assert library.wait(dest, timeout=0).dataset == "m:1"


def test_the_working_folder_is_refused(stager, sim, tmp_path):
    assert "/current" in stager("download", sim.url(), ".", "--switch", cwd=tmp_path, code=2).stderr


@pytest.mark.parametrize("flags", [[], ["--switch", "--shard", "1/2"]])
def test_nothing_of_a_failed_run_is_served_unless_it_is_selected(stager, sim, dest, flags):
    old, failed = ({f"{n}": data for n in range(count)} for data, count in [(b"1", 9), (b"2", 30)])
    sim.put_all({f"old/{name}": data for name, data in old.items()})
    sim.put_all({f"failed/{name}": data for name, data in failed.items()})
    library.download(sim.url("old"), dest, switch=True, shard="0/2" if flags else None)
    before = tree(dest)
    sim.fail("failed/[12]?", status=400)
    assert library.download(sim.url("failed"), dest, shard="0/2" if flags else None).failed
    sim.put_all(later := {f"later {n}": b"3" for n in range(9)})
    report = stager("download", sim.url(), dest, "--include", "later*", "--json", *flags).json
    served = tree(dest)
    if flags:  # --switch also drops the shard that has other content
        assert served.keys() <= later.keys()
        return
    assert {name: served[name] for name in served.keys() - later.keys()} == before
    assert report["leftovers"] == len(before)
    assert library.download(sim.url("old"), dest, files=list(before), prune=True).downloaded == 0
    assert tree(dest) == before


def test_the_list_that_a_run_reads_stays(sim, dest):
    sim.put_all(ONE | {"list.txt": b"same\n"})
    library.download(sim.url(), dest, switch=True, include="list.txt")
    for _ in range(2):
        library.download(sim.url(), dest, switch=True, files=dest / "list.txt")
    assert tree(dest) == {"list.txt": b"same\n", "same": b"same"}


def test_a_blob_may_take_the_name_of_a_folder_with_a_users_file(sim, url, dest):
    (dest / "gone/.DS_Store").write_bytes(b"mine")
    sim.put("gone", b"a file")
    library.download(url, dest, switch=True)
    assert (dest / "gone").read_bytes() == b"a file"
    assert kept(dest) == [b"mine"]


def test_what_verify_finds_after_a_failed_switch_is_fetched_again(sim, url, dest):
    sim.fail("new", status=404, times=1)
    assert library.download(url, dest, switch=True).failed
    was = (dest / "same").stat()
    (dest / "same").write_bytes(b"SAME")
    os.utime(dest / "same", ns=(was.st_atime_ns, was.st_mtime_ns))
    assert library.verify(dest).failed
    library.download(url, dest, switch=True)
    assert tree(dest) == TWO


def test_a_link_that_was_renamed_keeps_its_content(sim, url, dest):
    (dest / "notes").write_bytes(b"mine")
    backup = dest.rename(dest.with_name("backup"))
    assert library.download(url, dest, switch=True).skipped == 1
    assert tree(dest) == TWO
    sim.put("later", b"3")
    library.download(url, dest, switch=True)
    assert tree(backup) == ONE | {"notes": b"mine"}


def test_a_version_registered_from_dest_outlasts_its_content(sim, url, dest, registry, tmp_path):
    library.download(url, dest, switch=True)
    library.register(dest, "p")
    for name in "34":
        sim.put(name, b"more")
        library.download(url, dest, switch=True)
    library.download("p:1", tmp_path / "again")
    assert tree(tmp_path / "again") == TWO


def test_the_folder_above_a_first_switch_is_refused_until_it_succeeds(sim, tmp_path):
    sim.put_all(ONE)
    library.download(sim.url(), tmp_path / "all/cats")
    sim.fail("same", status=404, times=1)
    assert library.download(sim.url(), tmp_path / "all/dogs", switch=True).failed
    with pytest.raises(library.UsageError, match="dogs is not ready"):
        library.inspect(tmp_path / "all")
    assert library.inspect(tmp_path / "all", exclude="dogs/").files == len(ONE)
    library.download(sim.url(), tmp_path / "all/dogs", switch=True)
    assert library.inspect(tmp_path / "all").files == 2 * len(ONE)


def test_the_users_links_and_settings_outlast_every_switch(sim, dest):
    sim.put_all(ONE)
    library.download(sim.url(), dest)
    dest.with_name("outside").write_bytes(b"mine")
    (dest / "d/link").symlink_to("../../outside")
    (dest / ".stager.toml").write_bytes(b"mine")
    for number in range(3):
        sim.put("new", b"%d" % number)
        library.download(sim.url(), dest, switch=True)
    assert [(dest / name).read_bytes() for name in ("d/link", ".stager.toml")] == [b"mine"] * 2
    assert len(contents(dest)) == 2


def test_a_file_that_comes_back_from_the_cache_is_served(url, dest, cache):
    library.download(url, dest, switch=True, cache_dir=cache)
    (dest / "new").unlink()
    assert library.download(url, dest, switch=True, cache_dir=cache).cached == 1
    assert tree(dest) == TWO


def test_waiting_for_a_prefix_waits_for_its_new_content(sim, url, dest):
    sim.fail("new", status=404, times=1)
    library.download(url, dest, switch=True)
    assert library.wait(dest, timeout=0)
    with pytest.raises(library.StagerError, match="1 of 3 files failed"):
        library.wait(dest, for_source=url, timeout=0)
    library.download(url, dest, switch=True)
    assert library.wait(dest, for_source=url, timeout=0)


@pytest.mark.parametrize("is_pinned", [False, True])
def test_wait_for_waits_for_a_new_selection(sim, dest, tmp_path, monkeypatch, is_pinned):
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", sim.connection_string)
    sim.put_all({"1/a": b"a", "1/b": b"b", "2/b": b"b"})
    source = sim.url("1")
    if is_pinned:
        source = library.manifest(source, tmp_path / "m.stager").path
    library.download(source, dest, files=["a"], switch=True)
    for name in ("1/b", "2/b"):
        sim.fail(name, status=404)
    assert library.download(source, dest, files=["a", "b"], switch=True).failed
    with pytest.raises(library.StagerError, match="1 of 2 files failed"):
        library.wait(dest, for_source=source, timeout=0)
    assert library.download(sim.url("2"), dest, switch=True).failed
    assert library.wait(dest, for_source=source, timeout=0).files == 1


def test_a_plain_folder_that_is_up_to_date_becomes_a_link_too(sim, dest):
    sim.put_all(ONE)
    library.download(sim.url(), dest)
    assert library.download(sim.url(), dest, switch=True).downloaded == 0
    assert dest.is_symlink() and tree(dest) == ONE and library.wait(dest, timeout=0)


def test_a_missing_name_is_no_leftover_of_a_switch(sim, dest):
    sim.put_all({"a": b"a", "b": b"b", "c": b"c"})
    library.download(sim.url(), dest, switch=True)
    edit_keeping_time(dest / "c", b"!")
    sim.delete("b")
    sim.delete("c")
    report = library.download(sim.url(), dest, files=list("abc"), switch=True, allow_missing=2)
    assert (tree(dest), report.leftovers) == ({"a": b"a", "c": b"!"}, 0)


@pytest.mark.root
def test_a_mount_inside_dest_is_named(url, dest):
    with library.mount(url, dest / "inner"), pytest.raises(library.UsageError, match="/inner"):
        library.download(url, dest, switch=True)


@pytest.mark.parametrize("switch", [True, False])
def test_the_content_that_dest_leads_to_stands_for_dest(url, dest, switch):
    first = dest.resolve()
    assert library.download(url, first, switch=switch, prune=True).dest == str(dest)
    assert (tree(dest), tree(first), contents(dest)) == (TWO, ONE, ["1", "2"])


def test_a_link_that_was_renamed_switches_under_its_new_name(url, dest):
    renamed = dest.rename(dest.with_name("renamed"))
    library.download(url, renamed, switch=True)
    assert (tree(renamed), dest.exists()) == (TWO, False)


def test_a_first_switch_that_was_given_up_holds_up_no_wait(sim, dest):
    sim.put_all(ONE)
    library.download(sim.url(), dest)
    sim.put("new", b"new")
    sim.fail("new", status=404, times=1)
    assert library.download(sim.url(), dest, switch=True).failed
    library.download(sim.url(), dest)
    assert library.wait(dest, for_source=sim.url(), timeout=0).files == 4


def test_old_contents_go_though_a_server_rewrites_files_of_its_own(sim, url, dest):
    for number in range(4):
        (dest / "__pycache__").mkdir(exist_ok=True)
        for name in "pid", "__pycache__/handler.pyc":
            (dest / "next").write_bytes(b"%d" % number)
            (dest / "next").rename(dest / name)
        sim.put("new", b"%d" % number)
        library.download(url, dest, switch=True)
    assert (len(contents(dest)), (dest / "pid").read_bytes()) == (2, b"3")


def test_shards_that_share_dest_serve_no_mix(sim, dest):
    sim.put_all({f"{version}/{n}": b"%d" % version for version in (1, 2) for n in range(9)})
    for version, shard in (1, 0), (1, 1), (2, 0), (2, 1):
        library.download(sim.url(str(version)), dest, switch=True, shard=f"{shard}/2")
        assert set(tree(dest).values()) == {b"%d" % version}
    assert len(tree(dest)) == 9 and library.wait(dest, timeout=0)


def test_shards_that_share_dest_keep_the_previous_content(sim, dest):
    def switch(version):
        for shard in range(3):
            library.download(sim.url(str(version)), dest, switch=True, shard=f"{shard}/3")
        return dest.resolve()

    sim.put_all({f"{version}/{n}": b"%d" % version for version in (1, 2, 3) for n in range(9)})
    first = switch(1)
    assert switch(1) == first
    second = switch(2)
    assert (list(tree(first).values()), switch(2)) == ([b"1"] * 9, second)
    switch(3)
    assert (first.exists(), list(tree(second).values())) == (False, [b"2"] * 9)


def test_a_copy_of_a_folder_that_switches_is_not_made_again(url, dest, tmp_path):
    for expected in (len(TWO), 0):
        library.download(url, dest, switch=True)
        assert library.download(dest, tmp_path / "copy").downloaded == expected


def test_another_tools_copy_is_not_served_with_the_next_version(sim, write):
    sim.put_all({"1/model.bin": b"1", "2/model.safetensors": b"2"})
    dest = write({"model.bin": b"1"}, "served")
    library.download(sim.url("1"), dest, switch=True)
    before = dest.resolve()
    library.download(sim.url("2"), dest, switch=True)
    assert (tree(dest), tree(before)) == ({"model.safetensors": b"2"}, {"model.bin": b"1"})


def test_a_prefix_that_is_overwritten_during_the_run_is_not_served(sim, dest):
    sim.put_all({"a": b"1", "b": b"1"})
    library.download(sim.url(), dest, switch=True)
    sim.put_all({"a": b"2", "b": b"2"})
    sim.fail("b", times=1, callback=lambda _: sim.put_all({"a": b"3", "b": b"3"}))
    assert library.download(sim.url(), dest).failed
    assert tree(dest) == {"a": b"1", "b": b"1"}
    library.download(sim.url(), dest)
    assert tree(dest) == {"a": b"3", "b": b"3"}


@pytest.mark.root
def test_folders_keep_their_owners(sim, dest):
    def rights(path):
        return (status := path.stat()).st_uid, status.st_gid, status.st_mode & 0o7777

    sim.put("sub/deep/a", b"1")
    library.download(sim.url(), dest)
    for folder in (folders := [dest, dest / "sub", dest / "sub/deep"]):
        os.chown(folder, 1234, 5678)
        folder.chmod(0o2750)
    sim.put("sub/deep/a", b"2")
    library.download(sim.url(), dest, switch=True)
    assert set(map(rights, folders)) == {(1234, 5678, 0o2750)}
    assert (dest / "sub/deep/a").stat().st_gid == 5678


@pytest.mark.root
def test_a_read_only_folder_and_another_users_file_stop_no_switch(sim, dest):
    sim.put_all({"a": b"1", "sub/b": b"1"})
    library.download(sim.url(), dest)
    (dest / "sub/theirs").write_bytes(b"theirs")
    os.chown(dest / "sub/theirs", 1234, 1234)
    (dest / "sub").chmod(0o555)
    sim.put("a", b"2")
    as_plain_user = "setpriv", "--bounding-set=-all", "--inh-caps=-all"
    subprocess.run(
        [*as_plain_user, EXECUTABLE, "download", sim.url(), dest, "--switch"], check=True
    )
    assert tree(dest) == {"a": b"2", "sub/b": b"1", "sub/theirs": b"theirs"}
    assert (dest / "sub").stat().st_mode & 0o777 == 0o555


def test_the_last_copy_of_a_name_that_storage_has_lost_is_kept(sim, dest):
    sim.put_all({"a": b"0", "b": b"only copy"})
    library.download(sim.url(), dest, files=["a", "b"], switch=True)
    sim.delete("b")
    for step in b"1", b"2", b"3":
        sim.put("a", step)
        library.download(sim.url(), dest, files=["a", "b"], switch=True, allow_missing=1)
    assert tree(dest) == {"a": b"3"}
    assert kept(dest) == [b"only copy"]
    sim.put("b", b"again")
    library.download(sim.url(), dest, files=["a", "b"])
    sim.delete("b")
    library.download(sim.url(), dest, files=["a", "b"], allow_missing=1)
    assert (dest / ".stager-kept-2-b~").read_bytes() == b"again"


@pytest.mark.parametrize("switch", [False, True])
def test_a_copy_without_times_still_holds_stager_s_files(url, dest, tmp_path, switch):
    shutil.copytree(dest, copy := tmp_path / "copy", copy_function=shutil.copy)
    (copy / "same").write_bytes(b"mine")
    report = library.download(url, copy, switch=switch, prune=True)
    assert (tree(copy), report.kept + switch) == (TWO, 1)
    assert kept(copy) == [b"mine"]


def test_verify_does_not_cost_an_edit_that_kept_size_and_time(sim, url, dest):
    edit_keeping_time(dest / "same", b"mine")
    assert library.verify(dest).failed == 1
    library.download(url, dest)
    assert kept(dest) == [b"mine"]


def test_the_working_folder_outlives_switches(sim, url, dest, monkeypatch, caplog):
    monkeypatch.chdir(dest)
    for content in b"one", b"two":
        sim.put("new", content)
        library.download(url, dest)
    assert "`cd " in caplog.text
    assert tree(dest)["new"] == b"two"
    assert os.path.isfile("gone/file")


def test_a_touched_folder_gets_ready_again_without_a_fetch(url, dest):
    library.download(url, dest, switch=True)
    for name in TWO:
        os.utime(dest / name, (1, 1))
    assert library.download(url, dest).downloaded == 0
    assert library.wait(dest, timeout=0).files == len(TWO)


def test_a_first_switch_keeps_a_file_that_an_interrupted_run_replaced(stager, sim, interrupted):
    assert "replaced your own" in stager("download", sim.url(), interrupted, "--switch").stderr
    assert kept(interrupted) == [b"mine"]


def test_a_second_user_finishes_a_switch_but_copies_no_busy_file(sim, tmp_path, monkeypatch):
    def switch():
        return library.download(sim.url(), dest, switch=True)

    sim.put("a/1", b"old")
    dest = tmp_path / "d"
    switch()
    sim.put("a/1", b"newer")
    sim.fail("a/1", status=400, times=1)
    assert switch().failed
    (dest / "results.csv").write_bytes(b"so far")
    monkeypatch.setattr("stager.staging.switching._may_change", lambda status: False)
    monkeypatch.setattr(Folder, "may_write", lambda self, name: name != "results.csv")
    monkeypatch.setattr("shutil.copystat", lambda *_: pytest.fail("Only its owner may do that."))
    with pytest.raises(library.UsageError, match=r"may still be writing 'results\.csv'"):
        switch()
    os.utime(dest / "results.csv", (1, 1))
    switch()
    assert tree(dest) == {"a/1": b"newer", "results.csv": b"so far"}

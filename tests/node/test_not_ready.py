"""What is not all there now is not ready, and is not read as if it were."""

import os
import subprocess

import pytest

import stager as library
from stager.linux import boot_id
from tests.harness import tree, wait_until
from tests.harness.folders import write_list
from tests.node.data import BLOBS
from tests.node.test_wait import wait_while


def listed(source, **options):
    return sorted(file.path for file in library.ls(source, recursive=True, **options))


def is_ready(dest, **options):
    try:
        return bool(library.wait(dest, timeout=0, **options))
    except library.StagerError:
        return False


@pytest.mark.parametrize(
    ("words", "stays_ready"),
    [
        ("SOURCE DEST --inclde cam0/", False),
        ("--shrad 0/2 --json SOURCE --take 3 DEST", False),
        ("SOURCE DEST --take many", False),
        ("SOURCE DEST --shard 2/2", False),
        ("SOURCE DEST --dry-run --inclde cam0/", True),
        ("DEST elsewhere --inclde cam0/", True),
    ],
)
def test_a_refused_command(stager, photos, dest, words, stays_ready):
    library.download(photos.url(), dest)
    places = {"SOURCE": photos.url(), "DEST": dest}
    stager("download", *(places.get(word, word) for word in words.split()), code=2)
    assert (is_ready(dest), tree(dest)) == (stays_ready, BLOBS)


@pytest.mark.parametrize(
    "mistake",
    [{"inclde": "a"}, {"shard": "auto"}, {"cache_size": "1G"}, {"sas_file": "/absent"}, {}],
    ids=str,
)
def test_a_refused_call(write, dest, registry, mistake):
    library.publish(write({"a": b"a"}), "d")
    library.download("d:1", dest)
    with pytest.raises(library.StagerError) as refusal:
        library.download("d:3", dest, **mistake)
    with pytest.raises(library.StagerError) as told:
        library.wait(dest, timeout=0)
    assert str(told.value) == str(refusal.value)


@pytest.mark.parametrize("line", ["inclde = 'a'", "take = [", "cache_size = '1G'"])
def test_a_refused_config(photos, dest, write_config, line):
    library.hook(config := write_config({"source": photos.url(), "dest": dest}))
    config.write_text(f"{config.read_text()}\n{line}\n")
    with pytest.raises(library.UsageError):
        library.hook(config, check=True, tmeout=1)
    assert is_ready(dest)
    with pytest.raises(library.UsageError):
        library.hook(config)
    assert not is_ready(dest)


@pytest.mark.parametrize("runs", [1, 2])
def test_wait_misses_no_file(write, dest, runs):
    source = write({f"{number:04}": b"x" for number in range(1000)})
    for _ in range(runs):
        library.download(source, dest)
    for name in ("0001", "0501", "0998"):
        (dest / name).rename(dest / "away")
        with pytest.raises(library.StagerError, match=f"'{name}' is gone"):
            library.wait(dest, timeout=0)
        (dest / "away").rename(dest / name)
    assert is_ready(dest)


def test_wait_ends_when_the_disk_fills(sim, dest):
    sim.put_all(blobs := {f"{number}": bytes(4096) for number in range(100)})
    dest.mkdir(parents=True)
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=128k", "small", dest], check=True)
    try:
        work = library.aio.download(sim.url(), dest, files=list(blobs), concurrency=1)
        error = wait_while(dest, work)
    finally:
        subprocess.run(["umount", "--lazy", dest], check=True)
    assert (error.exit_code, "No space left" in str(error)) == (4, True)


def test_a_staged_folder_stands_for_its_last_request(photos, dest, caplog):
    first, second = ([name for name in sorted(BLOBS) if cam in name] for cam in ("cam0", "cam1"))
    library.download(photos.url(), dest, files=[*first, second[0]])
    library.download(photos.url(), dest, files=second[1:])
    (dest / "notes.txt").write_text("mine")
    assert listed(dest) == [*second[1:], "notes.txt"]
    assert "Leaving out 7 files" in caplog.text
    assert len(listed(dest / "cam1")) == 5
    assert listed(dest.parent, include=f"{dest.name}/") == [
        f"{dest.name}/{n}" for n in listed(dest)
    ]
    assert listed(dest, files=first) == first
    (dest / first[0]).unlink()
    assert is_ready(dest) and library.verify(dest).ready
    library.download(photos.url(), dest)
    assert listed(dest) == [*sorted(BLOBS), "notes.txt"]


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


def test_a_source_of_nothing_but_leftovers_is_explained(photos, dest):
    for folder in ("cam0/", "cam1/"):
        library.download(photos.url(), dest, include=folder)
    for source, include in (dest / "cam0", ()), (dest, "cam0/"), (dest, "cam0"):
        with pytest.raises(library.UsageError, match=r"last download did not select.*one request"):
            listed(source, include=include)


def test_the_shard_of_an_earlier_job_is_only_left_out(photos, dest, monkeypatch):
    with monkeypatch.context() as job:
        for number in (0, 1):
            job.setenv("SLURM_JOB_ID", f"7{number}")
            job.setenv("STAGER_SHARD", f"{number}/2")
            staged = library.download(photos.url(), dest, files=list(BLOBS), shard="auto")
    assert len(listed(dest)) == staged.files


def test_an_edited_leftover_does_not_join_the_next_request(photos, dest):
    first, *others = sorted(BLOBS)
    library.download(photos.url(), dest)
    (dest / first).write_text("corrected")
    assert library.download(photos.url(), dest, files=others, prune=True).leftovers == 1
    assert (listed(dest), (dest / first).read_text()) == (others, "corrected")


@pytest.mark.parametrize("how", ["cut short", "deleted from"])
def test_a_folder_that_lacks_files_is_no_source(photos, dest, tmp_path, how):
    victim = max(BLOBS)
    if how == "cut short":
        photos.fail(victim, status=400)
    library.download(photos.url(), dest)
    (dest / victim).unlink(missing_ok=True)
    for source in (dest, (dest / victim).parent, f"{dest}/*/*.jpg"):
        with pytest.raises(library.UsageError, match="is not ready"):
            library.download(source, tmp_path / "copy")
    (dest / "mine").mkdir()
    (dest / "mine/a").write_text("mine")
    assert listed(dest / "mine") == ["a"]
    (dest / ".stager-journal").unlink()
    assert len(listed(dest)) == len(BLOBS)


def test_a_download_under_way_is_waited_for(stager, photos, dest):
    photos.fail(max(BLOBS), status=503)
    run = stager.start("download", photos.url(), dest)
    wait_until(lambda: dest.exists() and len(tree(dest)) == len(BLOBS) - 1)
    reader = stager.start("ls", "-r", "-v", dest)
    wait_until(lambda: "Waiting for" in reader.stderr_so_far())
    photos.clear_faults()
    run.finish()
    assert len(reader.finish().stdout.splitlines()) == len(BLOBS)


def test_a_folder_may_be_weeded_and_published(photos, dest, registry):
    library.download(photos.url(), dest)
    (dest / max(BLOBS)).unlink()
    assert library.publish(dest, "weeded").files == len(BLOBS) - 1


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


@pytest.mark.parametrize(
    ("selection", "passes"),
    [({"take": 2}, False), ({"sample": 2}, False), ({"take": 99}, True), ({"shard": "0/2"}, True)],
)
def test_a_trial_is_not_the_source(photos, dest, selection, passes):
    library.download(photos.url(), dest, **selection)
    assert is_ready(dest, for_source=photos.url()) == passes and is_ready(dest)


@pytest.mark.parametrize("pinned", [False, True])
def test_a_folder_is_no_missing_name(photos, write, dest, tmp_path, pinned):
    source = library.manifest(write(BLOBS), tmp_path / "m").path if pinned else photos.url()
    options = {"files": [max(BLOBS), "cam0", "gone"], "allow_missing": 2}
    for report in (
        library.download(source, dest, **options),
        library.manifest(source, tmp_path / "some", **options),
    ):
        assert {f.path: f.cause for f in report.failures} == {"cam0": "folder", "gone": "not_found"}


def test_a_retry_cannot_change_the_selection(photos, dest):
    photos.fail(max(BLOBS), status=400)
    failures = library.download(photos.url(), dest, include="*.jpg").failures_file
    photos.clear_faults()
    for change in ({"include": "cam0/"}, {"take": 1}, {"shard": "0/2"}):
        with pytest.raises(library.UsageError, match="cannot change its --"):
            library.download(photos.url(), dest, files=failures, **change)
    library.download(photos.url(), dest, files=failures, include="*.jpg")
    assert library.wait(dest, timeout=0).files == len(BLOBS)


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


def test_failures_from_a_pipe_are_never_a_new_request(stager, photos, dest):
    for name in (failing := sorted(BLOBS)[:2]):
        photos.fail(name, status=400)
    library.download(photos.url(), dest)
    line = (dest / ".stager-failures.jsonl").read_text().splitlines()[0]
    photos.clear_faults()
    photos.fail(failing[1], status=400)
    retry = "download", photos.url(), dest, "--files", "-", "--prune"
    assert stager(*retry, "--dry-run", "--json", input=line).json["to_prune"] == []
    for _ in range(2):
        stager(*retry, input=line, code=1)
    assert (is_ready(dest), len(tree(dest))) == (False, len(BLOBS) - 1)


def test_a_retry_that_was_killed_is_still_one(stager, photos, dest, tmp_path):
    names = write_list(tmp_path / "retry.txt", failing := sorted(BLOBS)[:2])
    photos.fail(failing[0], status=400, times=1)
    photos.fail(failing[1], status=400, times=2)
    library.download(photos.url(), dest)
    assert library.download(photos.url(), dest, files=names).failed == 1
    stall = photos.fail(failing[1], stall=True)
    run = stager.start("download", photos.url(), dest, "--files", names)
    wait_until(lambda: stall.hits)
    run.kill_group()
    photos.clear_faults()
    library.download(photos.url(), dest, files=names, prune=True)
    assert tree(dest) == BLOBS and is_ready(dest)


def test_a_shard_leaves_the_failures_of_another_for_its_retry(photos, dest):
    photos.fail(listed(photos.url(), shard="0/2")[0], status=400, times=1)
    reports = [library.download(photos.url(), dest, shard=f"{k}/2") for k in range(2)]
    assert library.download(photos.url(), dest, files=reports[0].failures_file).downloaded == 1
    assert tree(dest) == BLOBS and is_ready(dest)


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


@pytest.mark.parametrize("step", [1, -1])
def test_a_hooks_dataset_waits_for_the_one_that_has_its_list(
    photos, dest, tmp_path, write_config, step
):
    datasets = [
        {"source": photos.url("lists"), "dest": tmp_path / "lists"},
        {"source": photos.url(), "dest": dest, "files": tmp_path / "lists/a.txt", "prune": True},
    ]
    config = write_config(*datasets[::step])
    photos.put("lists/a.txt", b"")
    assert library.hook(config, check=True).exit_code == 0
    photos.fail("lists/a.txt", delay=0.3)
    for name in sorted(BLOBS)[:2]:
        photos.put("lists/a.txt", name.encode())
        assert library.hook(config).ready
        assert list(tree(dest)) == [name]


def test_a_list_beside_the_failures_is_not_dropped(photos, dest, tmp_path):
    photos.fail(min(BLOBS), status=400, times=1)
    failures = library.download(photos.url(), dest, include="cam0/").failures_file
    more = write_list(tmp_path / "more.txt", [max(BLOBS)])
    with pytest.raises(library.StagerError, match="are staged, but"):
        library.download(photos.url(), dest, files=library.ListFiles(failures, more))
    assert tree(dest)[max(BLOBS)] == BLOBS[max(BLOBS)]


def test_a_list_that_was_a_retry_still_follows_its_blob(photos, dest):
    photos.fail(name := min(BLOBS), status=400, times=1)
    library.download(photos.url(), dest)
    for data in BLOBS[name], b"newer":
        photos.put(name, data)
        library.download(photos.url(), dest, files=[name], prune=True)
        assert tree(dest) == BLOBS | {name: data}


def test_a_retry_does_not_count_on_a_shard_of_other_content(photos, dest):
    photos.put_all({f"{version}/{n}": b"%d" % version for version in (1, 2) for n in range(9)})
    photos.fail("1/*", status=400, times=1)
    failures = library.download(photos.url("1"), dest, shard="0/2").failures_file
    library.download(photos.url("2"), dest, shard="1/2")
    library.download(photos.url("1"), dest, files=failures)
    assert not is_ready(dest)


def test_a_link_into_an_unfinished_download_is_refused(photos, dest, tmp_path):
    photos.fail(min(BLOBS), status=400)
    library.download(photos.url(), dest)
    (tmp_path / "data").mkdir()
    (tmp_path / "data/train").symlink_to(dest / "cam0")
    with pytest.raises(library.UsageError, match="is not ready"):
        listed(tmp_path / "data")


def test_a_download_below_source_that_has_no_file_yet_is_refused(photos, tmp_path):
    library.download(photos.url("cam0"), tmp_path / "data/cats")
    with pytest.raises(library.CredentialError):
        library.download(photos.url("cam1", permissions="r"), tmp_path / "data/dogs")
    with pytest.raises(library.UsageError, match="dogs is not ready"):
        listed(tmp_path / "data")
    assert len(listed(tmp_path / "data", exclude="dogs/")) == 6


def test_a_list_does_not_revive_a_name_that_the_source_has_lost(photos, dest):
    library.download(photos.url(), dest)
    photos.delete(gone := min(BLOBS))
    library.download(photos.url(), dest, files=list(BLOBS), allow_missing=1)
    copy = library.download(dest, dest.with_name("copy"), files=list(BLOBS))
    assert [failure.path for failure in copy.failures] == [gone]


def test_half_of_a_lists_parts_are_refused(photos, dest, tmp_path, caplog):
    photos.put_all({"parts/1.txt": min(BLOBS).encode(), "parts/2.txt": max(BLOBS).encode()})
    photos.fail("parts/2.txt", status=400, times=1)
    library.download(photos.url("parts"), parts := tmp_path / "parts")
    with pytest.raises(library.UsageError, match="parts is not ready"):
        library.download(photos.url(), dest, files=parts)
    library.download(photos.url("parts"), parts)
    library.download(photos.url("parts"), parts, include="2.txt")
    assert listed(photos.url(), files=parts) == [max(BLOBS)]
    assert "Of the list: Leaving out 1 file" in caplog.text
    assert library.download(photos.url(), parts, files=parts / "*.txt").downloaded == 2


def test_leftovers_are_not_uploaded_over_newer_blobs(photos, dest):
    library.download(photos.url(), dest)
    photos.put(max(BLOBS), b"newer")
    library.download(photos.url(), dest, include="cam0/")
    (dest / "notes").write_bytes(b"mine")
    assert library.upload(dest, photos.url(permissions="rwl")).names == ["notes"]


def test_a_local_file_without_a_time_can_be_pinned(write, dest, tmp_path):
    os.utime((source := write({"a": b"a"})) / "a", (0, 0))
    library.manifest(source, tmp_path / "m.stager")
    assert library.download(tmp_path / "m.stager", dest).downloaded == 1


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


def test_a_download_that_is_uploaded_back_undoes_nothing(photos, dest):
    library.download(photos.url(), dest)
    photos.put(newer := max(BLOBS), theirs := b"!" * len(BLOBS[newer]), md5=False)
    assert [each.path for each in library.upload(dest, photos.url(permissions="rwl")).failures] == [
        newer
    ]
    folder = photos.url(f"{os.path.dirname(newer)}/", permissions="rwl")
    assert library.upload(dest / newer, folder).failed
    was = (rotten := dest / min(BLOBS)).stat()
    rotten.write_bytes(b"?" * was.st_size)
    os.utime(rotten, ns=(was.st_atime_ns, was.st_mtime_ns))
    assert library.verify(dest).failed
    library.upload(dest, photos.url(permissions="rwl"), exclude=newer)
    assert [photos.content(name) for name in (min(BLOBS), newer)] == [
        BLOBS[min(BLOBS)],
        theirs,
    ]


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


def test_a_folder_of_lists_may_lose_its_readme(photos, tmp_path):
    photos.put_all({"l/1.txt": min(BLOBS).encode(), "l/README.md": b"hello"})
    library.download(photos.url("l"), tmp_path / "l")
    (tmp_path / "l/README.md").unlink()
    assert listed(photos.url(), files=tmp_path / "l") == [min(BLOBS)]

import asyncio
import contextlib
import json
import shutil

import pytest

import stager as library
from stager.node.waiting import GRACE_SECONDS, Watch
from tests.harness import tree, wait_until
from tests.node.data import BLOBS, status


def fail(photos, dest):
    with pytest.raises(library.CredentialError):
        library.download(photos.url(lifetime=-60), dest)


def wait_while(dest, work):
    """What a wait that began just before `work` ends with."""

    async def both():
        waiting = asyncio.create_task(library.aio.wait(dest, timeout=60))
        await asyncio.sleep(0.3)
        assert not waiting.done()
        return (await asyncio.gather(waiting, work, return_exceptions=True))[0]

    return asyncio.run(both())


def test_it_blocks_until_ready_and_is_a_probe(stager, photos, dest):
    assert "not ready" in stager("wait", dest, "--timeout", 0, code=5).stderr
    assert not dest.exists()
    waiting = stager.start("wait", dest, "--json")
    report = library.download(photos.url(), dest, shard="1/2")
    ready = waiting.finish().json
    assert (ready["digest"], ready["shard"], ready["files"]) == (report.digest, "1/2", 3)
    assert ready["bytes"] == sum(map(len, tree(dest).values()))
    stager("wait", dest, "--timeout", 0)


def test_its_timeout_passes(dest):
    with pytest.raises(library.UnavailableError, match=r"not ready after 0\.2 s"):
        library.wait(dest, timeout=0.2)
    with pytest.raises(library.UsageError, match="--timeout"):
        library.wait(dest, timeout=-1)


@pytest.mark.parametrize(
    ("lifetime", "files", "code", "said"),
    [
        (-60, None, 3, "AuthenticationFailed"),
        (60, "/absent/list.csv", 2, "Cannot read /absent/list.csv"),
        (60, [*BLOBS, "absent.jpg"], 1, "1 of 13 files failed"),
    ],
)
def test_it_ends_as_the_run_fails(photos, dest, lifetime, files, code, said):
    error = wait_while(dest, library.aio.download(photos.url(lifetime=lifetime), dest, files=files))
    assert (error.exit_code, said in str(error)) == (code, True)
    assert not (dest / ".stager-ready").exists()
    assert "sig=" not in (dest / ".stager-status").read_text()


def test_an_earlier_failure_leaves_time_for_a_new_run(photos, dest):
    fail(photos, dest)
    assert wait_while(dest, library.aio.download(photos.url(), dest)).files == len(BLOBS)


def test_an_earlier_failure_stands_if_no_run_follows(photos, dest):
    fail(photos, dest)
    watch = Watch(dest)
    assert watch.look(0) is watch.look(GRACE_SECONDS - 1) is None
    with pytest.raises(library.CredentialError):
        watch.look(GRACE_SECONDS)
    with pytest.raises(library.CredentialError):
        library.wait(dest, timeout=0)


def test_a_failure_of_an_earlier_boot_is_no_verdict(photos, dest):
    fail(photos, dest)
    (dest / ".stager-status").write_text(json.dumps(status(dest) | {"boot": "another"}))
    watch = Watch(dest)
    assert watch.look(0) is watch.look(1e6) is None


def test_old_content_is_not_ready_once_other_content_was_asked_for(photos, dest):
    library.download(photos.url(), dest)
    with pytest.raises(library.UsageError):
        library.download(photos.url(), dest, files="/absent/list.csv")
    with pytest.raises(library.UsageError, match="Cannot read"):
        library.wait(dest, timeout=0)


def test_a_run_under_way_is_waited_for_and_a_dead_one_is_not(stager, photos, dest):
    library.download(photos.url(), dest, shard="0/2")
    stall = photos.fail(stall=True)
    worker = stager.start("download", photos.url(), dest, "--shard", "1/2")
    wait_until(lambda: stall.hits)
    assert not (dest / ".stager-ready").exists()
    watch = Watch(dest)
    assert watch.look(0) is watch.look(1000) is None
    worker.kill_group()
    wait_until(lambda: watch.look(1000) or watch.latest.error)
    with pytest.raises(library.StagerError, match="was stopped"):
        watch.look(1000 + GRACE_SECONDS)


def test_a_folder_whose_files_were_removed_is_not_ready(photos, dest):
    library.download(photos.url(), dest)
    copy = shutil.copytree(dest, dest.with_name("copy"), copy_function=shutil.copyfile)
    assert library.wait(copy, timeout=0).files == len(BLOBS)
    shutil.rmtree(dest / "cam1")
    with pytest.raises(library.StagerError, match=r"gone\. Run the download again"):
        library.wait(dest, timeout=0)


def test_it_waits_for_several_folders_or_for_what_a_config_asks(stager, photos, dest, write_config):
    second = dest.with_name("second")
    tables = [
        {"source": photos.url(), "dest": dest},
        {"source": photos.url("cam1"), "dest": second},
    ]
    library.download(photos.url(), dest)
    with pytest.raises(library.UnavailableError, match="second is not ready"):
        library.wait([dest, second], timeout=0)
    library.hook(config := write_config(*tables))
    told = stager("wait", dest, second, "--json").json
    assert told == library.wait(config, timeout=0).as_dict()
    assert (told["files"], [one["files"] for one in told["datasets"]]) == (12, [12, 6])
    for change in ({"shard": "0/2"}, {"source": photos.url("cam0")}):
        with pytest.raises(library.UnavailableError, match="it holds"):
            library.wait(write_config(tables[0], tables[1] | change), timeout=0)


def test_it_waits_for_that_very_source(stager, write, dest, tmp_path, any_registry):
    for number in (1, 2):
        library.publish(write({"file": b"%d" % number}), "d")
        library.manifest(f"d:{number}", tmp_path / f"{number}.stager")
    library.download("d:1", dest)
    told = stager("wait", dest, "--for", "d:2", "--timeout", 0, code=5).stderr
    assert "it holds d:1, and not d:2" in told
    for other in ("d:latest", tmp_path / "2.stager", tmp_path / "photos"):
        with pytest.raises(library.UnavailableError, match="it holds d:1"):
            library.wait(dest, for_source=other, timeout=0)
    library.download("d:2", dest)
    for same in ("d:2", "d:latest", tmp_path / "2.stager"):
        assert library.wait(dest, for_source=same, timeout=0).dataset == "d:2"


@pytest.mark.parametrize("make", [library.publish, library.register])
def test_it_tells_two_registries_apart(make, write, dest, tmp_path):
    for registry, data in {"dev": b"1", "prod": b"22"}.items():
        make(write({"a": data}, f"{registry}-files"), "ds", registry=tmp_path / registry)
    library.download("ds:1", dest, registry=tmp_path / "dev")
    assert library.wait(dest, for_source="ds:1", registry=tmp_path / "dev", timeout=0).files == 1
    with pytest.raises(library.UnavailableError, match="another registry's ds:1"):
        library.wait(dest, for_source="ds:1", registry=tmp_path / "prod", timeout=0)


@pytest.mark.parametrize("numbered", [False, True])
def test_a_configs_list_is_compared_by_its_content(
    write, dest, tmp_path, write_config, registry, numbered
):
    source = write({"a": b"a", "b": b"b"})
    library.publish(source, "d")
    (names := tmp_path / "list.txt").write_text("a\n")
    config = write_config({"source": "d:1" if numbered else source, "dest": dest, "files": names})
    library.hook(config)
    assert library.wait(config, timeout=0).files == 1
    names.write_text("b\n")
    with pytest.raises(library.UnavailableError, match="another selection"):
        library.wait(config, timeout=0)


def test_an_old_manifest_does_not_pass_for_its_folder(write, dest, tmp_path, write_config):
    source = write({"a": b"a"})
    library.download(library.manifest(source, tmp_path / "m.stager").path, dest)
    with pytest.raises(library.UnavailableError, match="another selection"):
        library.wait(write_config({"source": source, "dest": dest}), timeout=0)


@pytest.mark.parametrize(("held", "other"), [("a.bin", "b.txt"), ("*.bin", "*.txt")])
def test_it_tells_files_and_globs_of_one_folder_apart(write, dest, held, other):
    source = write({"a.bin": b"a", "b.txt": b"b"})
    library.download(source / held, dest, shard="0/1")
    assert library.wait(dest, for_source=source / held, timeout=0).files == 1
    with pytest.raises(library.UnavailableError, match="another selection"):
        library.wait(dest, for_source=source / other, timeout=0)


def test_an_automatic_shard_is_compared_where_it_can_be_told(
    photos, dest, write_config, monkeypatch
):
    library.download(photos.url(), dest, shard="0/2")
    config = write_config({"source": photos.url(), "dest": dest, "shard": "auto"})
    assert library.wait(config, timeout=0).shard == "0/2"
    monkeypatch.setenv("SLURM_NODEID", "1")
    monkeypatch.setenv("SLURM_STEP_NUM_NODES", "2")
    with pytest.raises(library.UnavailableError, match="another selection"):
        library.wait(config, timeout=0)


@pytest.mark.parametrize("flags", [{"exclude": "1.*"}, {"shard": "0/2", "group_by_stem": True}])
@pytest.mark.parametrize("is_mount", [False, True], ids=["download", "mount"])
def test_for_a_glob_accepts_a_selection_from_it(sim, dest, flags, is_mount):
    sim.put_all({f"v/{n}.{kind}": b"x" for n in range(6) for kind in ("jpg", "txt")})
    images, texts = (sim.url("v").replace("/v?", f"/v/*.{kind}?") for kind in ("jpg", "txt"))
    with contextlib.ExitStack() as held:
        if is_mount:
            dest = held.enter_context(library.mount(images, **flags))
        else:
            library.download(images, dest, **flags)
        assert library.wait(dest, for_source=images, timeout=5).files == len(tree(dest))
        with pytest.raises(library.UnavailableError, match="another selection"):
            library.wait(dest, for_source=texts, timeout=0)


def test_for_a_run_accepts_only_its_newest_checkpoint(sim, dest, write):
    run = sim.url("run", permissions="rwld")
    for step in 1, 2:
        library.restore_checkpoint(run, dest, if_any=True)
        assert library.wait(dest, for_source=run, timeout=0).files == step - 1
        library.save_checkpoint(write({"w": b"%d" % step}, f"step-{step}"), run)
        with pytest.raises(library.UnavailableError, match=f"step-{step}/. Restore it again"):
            library.wait(dest, for_source=run, timeout=0)
    assert library.wait(dest, for_source=sim.url("run/step-1"), timeout=0).files == 1
    library.download(sim.url("run/step-2"), plain := dest.parent / "plain")
    for folder, other in (dest, sim.url("run/step-2")), (dest, sim.url("else")), (plain, run):
        with pytest.raises(library.UnavailableError, match="and not"):
            library.wait(folder, for_source=other, timeout=0)

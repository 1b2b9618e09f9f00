import io
import json
import socket
import stat
import tempfile
import zipfile
from contextlib import closing
from itertools import islice
from time import monotonic

import pytest
from prometheus_client.parser import text_string_to_metric_families

import stager as library
from stager.node import hook
from tests.harness import tree, wait_until
from tests.node.data import BLOBS, status


@pytest.fixture
def systemd(monkeypatch):
    """Listens where NOTIFY_SOCKET says. Calling it gives the lines sent so far."""
    with (
        tempfile.TemporaryDirectory() as folder,  # a socket's path must be short
        closing(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)) as listener,
    ):
        listener.bind(f"{folder}/notify")
        listener.setblocking(False)
        monkeypatch.setenv("NOTIFY_SOCKET", f"{folder}/notify")

        def lines():
            try:
                return listener.recv(4096).decode().splitlines() + lines()
            except BlockingIOError:
                return []

        yield lines


def test_the_callers_umask_holds(stager, photos, tmp_path, write_config):
    table = {"source": photos.url(), "dest": tmp_path / "nvme/a"}
    stager("hook", write_config(table, status_file="nvme/out/status.json"), umask=0o077)
    assert tree(table["dest"])
    assert not [path for path in tmp_path.glob("nvme/**/*") if path.stat().st_mode & 0o077]


@pytest.mark.parametrize("key", ["status_file", "prometheus_file"])
def test_a_status_file_replaces_only_its_own_kind(photos, dest, tmp_path, write_config, key):
    table = {"source": photos.url(), "dest": dest}
    (tmp_path / "mine.json").write_text('{"version": 1}')
    (tmp_path / "link").symlink_to("absent")
    for name in "node.toml", "mine.json", "link":
        config = write_config(table, **{key: name})
        for check in True, False:
            with pytest.raises(library.UsageError, match="not a file that stager wrote"):
                library.hook(config, check=check)
        assert key in config.read_text()
    assert (tmp_path / "mine.json").read_text() == '{"version": 1}'
    (tmp_path / "emptied").touch()
    for _ in range(2):
        assert library.hook(write_config(table, **{key: "emptied"})).ready
    assert "ready" in (tmp_path / "emptied").read_text()


def test_a_boot(stager, photos, tmp_path, write_config, systemd):
    first, second = tmp_path / "nvme/a", tmp_path / 'nvme/b "é" \\'
    (tmp_path / "labels.csv").write_text("file,label\ncam0/00.jpg,fox\ncam0/02.jpg,deer\n")
    config = write_config(
        {"source": photos.url(), "dest": first, "files": "labels.csv", "shard": "auto"},
        {"source": photos.url("cam1"), "dest": second},
        umask="022",
        status_file="out/status.json",
        prometheus_file="out/stager.prom",
    )
    node = {"JOB_COMPLETION_INDEX": 1, "STAGER_NODE_COUNT": 2}
    result = stager("hook", config, "--json", env=node, umask=0o077).json

    assert (len(tree(first)), len(tree(second))) == (1, 6)
    assert json.loads((first / ".stager-ready").read_text())["shard"] == "1/2"
    assert systemd()[-1] == "READY=1"
    for path in [*tmp_path.glob("nvme/**/*"), tmp_path / "nvme", *tmp_path.glob("out/*")]:
        needed = stat.S_IROTH | stat.S_IXOTH * path.is_dir()
        assert path.stat().st_mode & needed == needed, path
    assert (result["ready"], result["exit_code"]) == (True, 0)
    assert json.loads((tmp_path / "out/status.json").read_text()).items() > result.items()
    metrics = {
        (sample.name, sample.labels["dest"]): sample.value
        for family in text_string_to_metric_families((tmp_path / "out/stager.prom").read_text())
        for sample in family.samples
    }
    assert metrics["stager_ready", str(second)] == 1
    assert metrics["stager_files", str(second)] == 6

    again = stager("hook", config, "--json", env=node).json
    assert [dataset["report"]["skipped"] for dataset in again["datasets"]] == [1, 6]


def test_all_datasets_share_one_pacer(photos, tmp_path, write_config):
    photos.configure(latency=0.03)
    datasets = [{"source": photos.url(), "dest": tmp_path / name} for name in "abc"]
    assert library.hook(write_config(*datasets, concurrency=2)).ready
    assert photos.stats.peak_in_flight <= 2


def test_one_datasets_error_spares_the_others(stager, photos, dest, write_config, systemd):
    bad = {"source": photos.url(lifetime=-60), "dest": f"{dest}-bad"}
    config = write_config(bad, {"source": photos.url(), "dest": dest}, retry_for=0)
    result = stager("hook", config, "--json", code=3)
    assert [dataset["exit_code"] for dataset in result.json["datasets"]] == [3, 0]
    assert f"{dest}-bad: " in result.stderr
    assert "sig=" not in result.stdout + result.stderr
    assert tree(dest) == BLOBS
    assert "READY=1" not in systemd()


def test_it_waits_out_a_late_identity(stager, photos, dest, write_config):
    faults = [
        photos.fail(on="token", status=400, times=2),
        photos.fail(on="token", status=410, times=1),
    ]
    config = write_config({"source": photos.url(sas=False), "dest": dest}, timeout=100)
    result = stager("hook", config, env=photos.identity_env("imds"))
    assert [fault.hits for fault in faults] == [2, 1]
    assert "trying again" in result.stderr
    assert tree(dest) == BLOBS


@pytest.mark.parametrize("name", ["*", "cam0/00.jpg"])
def test_it_waits_out_a_late_role(photos, dest, write_config, name):
    refusal = {"status": 403, "code": "AuthorizationPermissionMismatch"}
    photos.fail(name, times=1, per_name=True, **refusal)
    assert library.hook(write_config({"source": photos.url(), "dest": dest})).ready
    assert tree(dest) == BLOBS


@pytest.mark.parametrize(("kind", "exit_code"), [("list", 5), ("get", 1)])
def test_a_request_that_storage_rejects_fails_at_once(
    stager, photos, dest, write_config, kind, exit_code
):
    photos.fail(on=kind, status=400, code="InvalidQueryParameterValue")
    config = write_config({"source": photos.url(), "dest": dest}, retry_for=600)
    stderr = stager("hook", config, code=exit_code).stderr
    assert "InvalidQueryParameterValue" in stderr
    assert "trying again" not in stderr


def test_it_waits_out_a_host_that_cannot_be_reached(photos, dest, write_config, monkeypatch):
    """As with late DNS, and for longer than a plain download would bear."""
    monkeypatch.setattr("stager.engine.retries._FIRST_CONTACT_SECONDS", 0)
    url = photos.url()
    photos.stop_listening()

    def come_up(message, *_):
        assert "trying again" in message
        photos.listen()

    monkeypatch.setattr("stager.node.hook.log.warning", come_up)
    assert library.hook(write_config({"source": url, "dest": dest}, retry_for=20)).ready


def test_the_deadline_ends_the_waiting_and_names_the_cause(photos, dest, write_config):
    config = write_config({"source": photos.url(lifetime=-60), "dest": dest}, retry_for=600)
    with pytest.raises(library.UnavailableError, match=r"timeout of 1\.5 s.*AuthenticationFailed"):
        library.hook(config, timeout=1.5)
    assert status(dest)["exit_code"] == 5


def test_storage_that_is_down_holds_back_training(stager, photos, dest, write_config, systemd):
    photos.put("l.txt", b"cam0/00.jpg")
    dataset = {"source": photos.url(), "dest": dest}
    library.hook(write_config(dataset))
    assert "READY=1" in systemd()
    photos.stop_listening()
    stager("hook", write_config(dataset | {"files": photos.url("l.txt")}, timeout=1), code=5)
    assert "READY=1" not in systemd()
    assert not (dest / ".stager-ready").exists()
    stager("wait", dest, "--timeout", 0, code=5)


def test_a_missing_blob_is_not_waited_for(photos, dest, tmp_path, write_config):
    (tmp_path / "l.txt").write_text("cam0/00.jpg\nabsent.jpg\n")
    report = library.hook(write_config({"source": photos.url(), "dest": dest, "files": "l.txt"}))
    assert (report.exit_code, report.datasets[0].report.failed) == (1, 1)


def test_require_mount_keeps_data_off_the_os_disk(photos, dest, write_config):
    config = write_config({"source": photos.url(), "dest": dest, "require_mount": dest.parent})
    with pytest.raises(library.DiskError, match="No volume is mounted"):
        library.hook(config)
    assert (photos.stats.requests, tree(dest)) == (0, {})
    with pytest.raises(library.DiskError, match="No volume is mounted"):
        library.wait(dest, timeout=0)
    with pytest.raises(library.DiskError, match="on the OS disk"):
        hook.require_mount({"mode": "download", "dest": "/no such/photos", "require_mount": True})


@pytest.mark.parametrize("volume", [True, "/dev/shm"])
def test_require_mount_accepts_a_volume(photos, write_config, volume):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        dataset = {"source": photos.url(), "dest": f"{folder}/a", "require_mount": volume}
        assert library.hook(write_config(dataset)).ready


def test_the_first_request_waits_for_the_jitter(photos, dest, write_config, monkeypatch):
    monkeypatch.setattr("random.uniform", lambda low, high: high)
    started = monotonic()
    library.hook(write_config({"source": photos.url(), "dest": dest}, jitter=0.5))
    assert photos.log[0].time - started >= 0.49


def test_pauses_grow_to_a_limit_and_end_with_the_deadline():
    pauses = list(islice(hook.pauses(monotonic() + 1000), 9))
    assert pauses[0] <= 1 < 15 <= pauses[-1] <= 30
    assert list(hook.pauses(monotonic())) == []


def test_a_stopped_hook_says_so(stager, photos, dest, tmp_path, write_config):
    stall = photos.fail(stall=True)
    config = write_config({"source": photos.url(), "dest": dest}, status_file="status.json")
    hook = stager.start("hook", config)
    wait_until(lambda: stall.hits)
    assert json.loads((tmp_path / "status.json").read_text())["exit_code"] is None
    hook.terminate()
    hook.finish(code=143)
    assert json.loads((tmp_path / "status.json").read_text())["datasets"][0]["state"] == "stopped"


@pytest.mark.root
def test_ranks_mount_once_and_a_failure_to_mount_reaches_wait(stager, photos, dest, write_config):
    dataset = {"source": photos.url(lifetime=-60), "dest": dest, "mode": "mount"}
    stager("hook", write_config(dataset, retry_for=0), code=3)
    with pytest.raises(library.CredentialError):
        library.wait(dest, timeout=0)
    config = write_config(dataset | {"source": photos.url()})
    try:
        for rank in [stager.start("hook", config) for _ in range(2)]:
            rank.finish()
        assert library.hook(config).ready
        assert library.wait(dest, timeout=0).files == len(BLOBS)
        assert tree(dest) == BLOBS
    finally:
        library.unmount(dest)
    with pytest.raises(library.UnavailableError, match="not ready"):
        library.wait(dest, timeout=0)


def test_a_dataset_waits_for_the_one_that_brings_its_archive(sim, dest, tmp_path, write_config):
    raw = tmp_path / "raw"
    unpacked = {"source": f"zip://::{raw.as_uri()}/a.zip", "dest": dest}
    config = write_config(unpacked, {"source": sim.url(), "dest": raw})
    for content in b"old", b"newer":
        with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
            archive.writestr("a", content)
        sim.put("a.zip", data.getvalue())
        assert library.hook(config).ready
        assert tree(dest) == {"a": content}


def test_a_credential_that_is_no_text_is_a_usage_error(stager, dest, tmp_path):
    table = f'[[dataset]]\nsource = "az://c@account"\ndest = "{dest}"\n'
    (config := tmp_path / "c.toml").write_text("storage_options = {account_key = 5}\n" + table)
    assert "must be text" in stager("hook", config, code=2).stderr


@pytest.mark.parametrize("typo", ["sampel = 3", "sample =", "hard_links = true"])
def test_a_refused_config_shows_to_monitors_and_other_users(
    stager, photos, dest, tmp_path, write_config, typo
):
    files = {"status_file": "s.json", "prometheus-file": "s.prom"}
    config = write_config({"source": photos.url(), "dest": dest}, umask="022", **files)
    library.hook(config)
    config.write_text(f"{config.read_text()}{typo}\n")
    stager("hook", config, umask=0o077, code=2)
    assert json.loads((tmp_path / "s.json").read_text())["exit_code"] == 2
    families = text_string_to_metric_families((tmp_path / "s.prom").read_text())
    assert [s.value for each in families for s in each.samples if s.name == "stager_ready"] == [0]
    assert all(
        p.stat().st_mode & stat.S_IROTH for p in (dest / ".stager-status", tmp_path / "s.prom")
    )


def test_a_variable_in_a_path_is_refused(photos, tmp_path, write_config):
    config = write_config({"source": photos.url(), "dest": "${SCRATCH}/photos"})
    with pytest.raises(library.UsageError, match="not expanded"):
        library.hook(config)
    assert list(tmp_path.iterdir()) == [config]


def test_a_relative_sas_file_lies_beside_the_config(photos, dest, tmp_path, write_config):
    (tmp_path / "sas").write_text(photos.sas())
    table = {"source": photos.url(sas=False), "dest": dest}
    assert library.hook(write_config(table, sas_file="sas", retry_for=0)).ready

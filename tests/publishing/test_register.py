"""Versions of blobs that stay where they are."""

import gzip
import json
import os

import pytest

import stager as library
from tests.harness import tree

BLOBS = {"raw/a.jpg": b"a", "raw/b.jpg": b"bb", "raw/c.jpg": b"ccc"}
LABELS = b"\xef\xbb\xbffile,species\r\nb.jpg,fox\r\na.jpg,deer\r\n"


@pytest.fixture
def labels(sim, tmp_path):
    sim.put_all(BLOBS)
    (tmp_path / "labels.csv").write_bytes(LABELS)
    return tmp_path / "labels.csv"


def test_only_the_labels_are_copied_and_they_can_be_staged(stager, registry, sim, labels, tmp_path):
    source = sim.url("raw", sas=False)  # the registry's SAS serves its whole container
    done = stager("register", source, "kill", "--files", labels, "--column", "file")
    assert done.stdout == "kill:1\n"
    assert [sim.content(name) for name in sim.names("reg/objects/")] == [LABELS]
    assert sim.stats.get == 0
    assert "changes detected" in stager("datasets", "show", "kill").stdout
    library.download("kill:1", tmp_path / "out")
    assert tree(tmp_path / "out") == {"a.jpg": b"a", "b.jpg": b"bb"}
    assert library.download("kill:latest/labels", tmp_path / "list").dataset == "kill:1/labels"
    assert tree(tmp_path / "list") == {"labels.csv": LABELS}


def test_a_blob_that_changed_since_fails_by_name(registry, sim, labels, tmp_path):
    library.register(sim.url("raw"), "kill")
    sim.put("raw/b.jpg", b"BB")
    report = library.download("kill:1", tmp_path / "out")
    assert [(failure.path, failure.cause) for failure in report.failures] == [("b.jpg", "changed")]
    library.register(sim.url("raw"), "kill")
    assert library.diff_datasets("kill:1", "kill:2").changed == ["b.jpg"]
    assert library.download("kill:2", tmp_path / "out").downloaded == 1


def test_new_labels_for_the_same_files_make_a_version(registry, sim, labels):
    options = {"files": labels, "column": "file"}
    assert library.register(sim.url("raw"), "kill", **options).new
    assert not library.register(sim.url("raw"), "kill", **options).new
    labels.write_bytes(LABELS.replace(b"fox", b"cat"))
    assert library.register(sim.url("raw"), "kill", **options).dataset == "kill:2"
    difference = library.diff_datasets("kill:1", "kill:2")
    assert (difference.unchanged, difference.labels_changed) == (2, True)


def test_a_missing_file_stops_the_version(stager, registry, sim, labels):
    names = "a.jpg\ngone.jpg\n"
    result = stager("register", sim.url("raw"), "kill", "--files", "-", input=names, code=1)
    assert "'gone.jpg' (row 2)" in result.stderr
    assert not sim.names("reg/")


@pytest.mark.parametrize(
    "save",
    [str.encode, lambda text: text.encode("utf-16"), lambda text: gzip.compress(text.encode())],
)
def test_a_list_with_a_sas_in_it_is_not_kept(registry, sim, labels, save):
    labels.write_bytes(save(sim.url("raw/a.jpg") + "\n"))
    with pytest.raises(library.UsageError, match="holds a SAS"):
        library.register(sim.url("raw"), "kill", files=labels)
    assert not sim.names("reg/")


def test_a_list_too_large_to_keep_is_refused_unread(registry, sim, labels):
    os.truncate(labels, 5 << 30)
    with pytest.raises(library.UsageError, match="over 4 GiB"):
        library.register(sim.url("raw"), "kill", files=labels)


def test_a_subset_of_a_published_version_keeps_its_bytes(any_registry, write, tmp_path):
    library.publish(write(BLOBS), "all")
    subset = library.register("all:1", "some", files=["raw/c.jpg"])
    assert (subset.guarantee, subset.labels) == ("bytes_kept", None)
    library.publish(write({"raw/c.jpg": b"new"}), "all")
    library.download("some:1", tmp_path / "old")
    assert tree(tmp_path / "old") == {"raw/c.jpg": b"ccc"}
    library.download("all:2", tmp_path / "new", files="some:1")
    assert tree(tmp_path / "new") == {"raw/c.jpg": b"new"}
    with pytest.raises(library.UsageError, match="no labels file"):
        library.download("some:1/labels", tmp_path / "list")


@pytest.mark.parametrize("credential", ["sas", "key", "identity"])
def test_a_host_that_a_record_names_gets_no_credential(
    sim, simulate, labels, tmp_path, monkeypatch, credential
):
    variables = {
        "sas": {"STAGER_REGISTRY": sim.url("reg", permissions="rlw")},
        "key": {"AZURE_STORAGE_CONNECTION_STRING": sim.connection_string},
        "identity": sim.identity_env(),
    }[credential]
    for name, value in ({"STAGER_REGISTRY": sim.url("reg", sas=False)} | variables).items():
        monkeypatch.setenv(name, value)
    library.register(sim.url("raw", sas=False), "kill")
    stranger, path = simulate(), "reg/versions/kill/1.json"
    record = json.loads(sim.content(path)) | {"source": stranger.url("raw/", sas=False)}
    sim.put(path, json.dumps(record).encode())
    with pytest.raises(library.CredentialError, match="No credential was sent"):
        library.download("kill:1", tmp_path / "out")
    assert stranger.log
    assert not any("authorization" in got.headers or "sig" in got.query for got in stranger.log)

"""What the first release stored opens whole.

The ranges of an unfinished file are in tests/staging/version1, and the hook's config is run with
the commands, in `outputs`.
"""

import json
from pathlib import Path

import pytest

import stager
from tests.harness import tree
from tests.release.stored import ABSENT, LABELS, NAMES, PUBLISHED, keywords, restore, source_of

RELEASE = Path(__file__).with_name("release-1")


@pytest.fixture(autouse=True)
def _among_the_stored_files(tmp_path, monkeypatch):
    restore(RELEASE / "stored", tmp_path)
    monkeypatch.chdir(tmp_path)


def blobs(sim):
    return {name: sim.content(f"pairs/{name}") for name in NAMES}


def test_a_manifest_gives_its_files_and_still_pins_them():
    with source_of("manifest") as (sim, _):
        stager.download("pairs.stager", "data", **keywords(sim))
        assert tree("data") == blobs(sim)
        sim.put(f"pairs/{NAMES[1]}", bytes(len(blobs(sim)[NAMES[1]])))
        report = stager.download("pairs.stager", "later", **keywords(sim))
    assert [(failure.path, failure.cause) for failure in report.failures] == [(NAMES[1], "changed")]


def test_a_registry_gives_its_versions_and_takes_more():
    registry = {"registry": "registry"}
    versions = stager.list_datasets(**registry)
    assert [(it.dataset, it.guarantee, it.labels, it.tags, it.description) for it in versions] == [
        ("pairs:1", "bytes_kept", None, {"site": "north"}, "Spring"),
        ("pairs:2", "changes_detected", "labels.csv", {"site": "north"}, "Spring"),
    ]
    with source_of("registry") as (sim, url):
        held = {"1": PUBLISHED, "latest": blobs(sim), "2/labels": {"labels.csv": LABELS.encode()}}
        for version, files in held.items():
            stager.download(f"pairs:{version}", version, **registry, **keywords(sim))
            assert tree(version) == files
        again = stager.register(
            url, "pairs", files="2/labels/labels.csv", **registry, **keywords(sim)
        )
    assert (again.dataset, again.new) == ("pairs:2", False)
    added = stager.publish("1", "pairs", **registry)
    assert (added.dataset, added.digest, added.uploaded) == ("pairs:3", versions[0].digest, 0)


def test_a_ready_folder_is_ready_and_needs_no_bytes():
    marker = json.loads(Path("ready/.stager-ready").read_text())
    ready = stager.wait("ready", timeout=0)
    assert (ready.digest, ready.files, ready.bytes) == (marker["digest"], 3, marker["bytes"])
    checked = stager.verify("ready")
    assert (checked.files, checked.failed, checked.ready) == (3, 0, True)
    with source_of("ready") as (sim, url):
        report = stager.download(url, "ready", files=NAMES, **keywords(sim))
        assert (report.skipped, report.digest, sim.stats.bytes_sent) == (3, marker["digest"], 0)
        assert (
            stager.download(url, "ready", files=NAMES[1:2], prune=True, **keywords(sim)).pruned == 2
        )


def test_a_failed_folder_is_not_ready_and_its_failures_serve_as_a_list():
    with pytest.raises(stager.StagerError):
        stager.wait("failed", timeout=0)
    with source_of("failed") as (sim, url):
        sim.put(f"pairs/{ABSENT}", b"late")
        failures = "failed/.stager-failures.jsonl"
        with pytest.raises(stager.StagerError, match="Run the first command again") as told:
            stager.download(url, "failed", files=failures, prune=True, **keywords(sim))
        assert (told.value.report.files, told.value.report.downloaded) == (1, 1)
        assert stager.download(url, "failed", files=[*NAMES, ABSENT], **keywords(sim)).skipped == 4
        assert tree("failed") == blobs(sim) | {ABSENT: b"late"}


def test_a_folder_of_labels_is_ready_though_its_records_do_not_say_what_they_are():
    stager.download("pairs:2/labels", "labels", registry="registry")
    journal = Path("labels/.stager-journal")
    journal.write_bytes(journal.read_bytes().replace(b"\tlabels-", b"\t"))  # as 58637db wrote it
    assert stager.wait("labels", timeout=0).files == 1

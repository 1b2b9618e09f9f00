"""Whole downloads against the simulator, on nodes that are linked by queues."""

import asyncio
import os
import shutil
import tempfile
from pathlib import Path

import pytest

import stager
from stager.peers import exchange, group
from stager.peers.group import Topic
from stager.staging.assembly import Assembly
from stager.threads import deadline
from tests.harness import tree
from tests.peers.data import BLOBS, LARGE, SIZE, SMALL
from tests.peers.queues import Cluster

PIECE = 50_000  # no other message is as long


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    monkeypatch.setattr(exchange, "GRACE_SECONDS", 100)
    return Cluster(tmp_path, 3)


@pytest.fixture
def url(sim):
    sim.put_all(BLOBS)
    return sim.url()


def from_storage(reports):
    return sum(report.bytes_from_storage for report in reports)


def assert_whole(dests, blobs=BLOBS):
    for dest in dests:
        assert tree(dest) == blobs
        assert stager.wait(dest, timeout=0).files == len(blobs)
        assert not list(dest.glob(".stager-part*"))


@pytest.mark.parametrize(
    "kind", ["listing", "no checksums", "list", "manifest", "version", "packs"]
)
def test_storage_is_read_once(cluster, sim, registry, write, tmp_path, kind):
    sim.put_all({f"set/{name}": data for name, data in BLOBS.items()}, md5=kind != "no checksums")
    source, options = sim.url("set"), {"files": list(BLOBS)} if kind == "list" else {}
    if kind == "manifest":
        source = stager.manifest(source, tmp_path / "set.stager", progress=False).path
    elif kind in ("version", "packs"):
        stager.publish(write(BLOBS), "set", pack=kind == "packs", progress=False)
        source = "set:latest"
    sim.reset_stats()
    reports = cluster.download(source, **options)
    assert_whole(cluster.dests)
    assert SIZE <= sim.stats.bytes_sent < 1.05 * SIZE
    for report in reports:
        assert (report.downloaded, report.skipped, report.failed) == (len(BLOBS), 0, 0)
        assert 0.25 * SIZE < report.bytes_from_storage < 0.42 * SIZE
        assert report.bytes == report.bytes_from_storage + report.bytes_from_nodes >= SIZE
    assert not any(b"sig=" in message for message in cluster.sent)
    assert not stager.verify(cluster.dests[1], progress=False).failed

    alone = stager.download(source, cluster.dests[2], progress=False, **options)
    assert (alone.bytes, alone.digest, alone.rows) == (0, reports[2].digest, reports[2].rows)


def test_what_a_node_holds_is_neither_fetched_nor_sent(cluster, url, sim):
    cluster.download(url)
    shutil.rmtree(cluster.dests[0])
    (cluster.dests[1] / "small/07.bin").write_bytes(b"spoilt")
    sim.reset_stats()
    reports = cluster.download(url)
    assert_whole(cluster.dests)
    assert [report.bytes_from_nodes for report in reports] == [SIZE, len(SMALL["small/07.bin"]), 0]
    assert sim.stats.get == 3  # each node shows that it may read


@pytest.mark.parametrize("permissions", [None, "l"])
def test_a_node_that_may_not_read_is_sent_nothing(cluster, url, sim, permissions):
    stager.download(url, cluster.dests[0], progress=False)  # so no part is left for it to fetch
    options = {"sas_token": sim.sas(permissions)} if permissions else {}
    each = {node: {"storage_options": {"sas_token": sim.sas()}} for node in (0, 1)}
    heard = []

    def listen(sender, receiver, message):
        heard.extend([message] if receiver == 2 else [])
        return message

    cluster.on_wire = listen
    outcomes = cluster.download(sim.url(sas=False), each, storage_options=options)
    assert_whole(cluster.dests[:2])
    if not permissions:  # one that may list has the names anyway
        assert heard
        assert not any(b"\x1f\x8b\x08" in message for message in heard)  # a manifest's start
    assert isinstance(outcomes[2], stager.CredentialError)
    assert not tree(cluster.dests[2])


def test_received_files_feed_the_cache_and_keep_their_times(cluster, url, sim, tmp_path):
    cluster.download(url, {1: {"cache_dir": tmp_path / "cache"}})
    again = stager.download(url, tmp_path / "again", cache_dir=tmp_path / "cache", progress=False)
    assert (again.bytes, tree(tmp_path / "again")) == (0, BLOBS)

    sim.configure(clock_offset=-600)
    sim.put_all(BLOBS)
    sim.configure(clock_offset=0)
    timed = Cluster(tmp_path / "timed", 3)
    timed.download(url, preserve_times=True)
    stager.download(url, tmp_path / "plain", preserve_times=True, progress=False)
    for name in BLOBS:
        times = {os.path.getmtime(dest / name) for dest in (*timed.dests, tmp_path / "plain")}
        assert len(times) == 1


def test_all_take_the_first_nodes_version(cluster, registry, write):
    stager.publish(write(BLOBS), "set", progress=False)
    newer = write({"other.bin": b"new"}, "newer")
    cluster.before[1] = lambda: stager.publish(newer, "set", progress=False)
    reports = cluster.download("set:latest")
    assert_whole(cluster.dests)
    assert [report.dataset for report in reports] == ["set:1"] * 3


def test_a_blob_that_changes_after_pinning_fails_everywhere(cluster, url, sim):
    changed = ["small/09.bin", "large/1.bin"]
    sim.fail(on="get", times=1, callback=lambda _: sim.put_all(dict.fromkeys(changed, b"new")))
    for report in cluster.download(url):
        assert {(f.path, f.cause) for f in report.failures} == {(n, "changed") for n in changed}
        assert tree(report.dest).keys() == BLOBS.keys() - changed
    assert sim.stats.list == 1


def test_a_listed_name_that_fails_after_pinning_keeps_its_row(cluster, url, sim):
    names, changed = sorted(BLOBS, reverse=True), ["small/09.bin", "large/1.bin"]
    sim.fail(on="get", times=1, callback=lambda _: sim.put_all(dict.fromkeys(changed, b"new")))
    for report in cluster.download(url, files=names):
        assert [(f.row, f.path) for f in report.failures] == [
            (names.index(n) + 1, n) for n in changed
        ]


def test_every_node_reports_the_names_that_cannot_be_staged(cluster, url):
    names = [*BLOBS, "absent.bin", "../outside"]
    for report in cluster.download(url, files=names):
        failures = [(failure.row, failure.cause) for failure in report.failures]
        assert failures == [(len(BLOBS) + 1, "not_found"), (len(BLOBS) + 2, "bad_name")]
        assert (report.files, tree(report.dest)) == (len(names), BLOBS)
    assert [r.missing for r in cluster.download(url, files=names[:-1], allow_missing=1)] == [1] * 3


def test_nodes_with_different_lists_each_get_their_own(cluster, url, caplog):
    lists = [SMALL, SMALL, LARGE]
    cluster.download(url, {node: {"files": iter(names)} for node, names in enumerate(lists)})
    assert [tree(dest) for dest in cluster.dests] == lists


def test_bytes_damaged_on_their_way_come_from_storage(cluster, sim):
    sim.put_all(BLOBS, md5=False)
    cluster.on_wire = lambda sender, receiver, message: (
        message[:-1] + bytes([message[-1] ^ 1]) if len(message) > PIECE else message
    )
    reports = cluster.download(sim.url())
    assert_whole(cluster.dests)
    assert from_storage(reports) > SIZE


@pytest.mark.parametrize("md5", [True, False])
def test_a_file_that_has_rotted_on_one_node_does_not_spread(cluster, sim, caplog, md5):
    sim.put_all(BLOBS, md5=md5)
    stager.download(url := sim.url(), cluster.dests[0], progress=False)
    for name in ("small/05.bin", "large/0.bin"):
        path = cluster.dests[0] / name
        before = path.stat()
        path.write_bytes(bytes(before.st_size))
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    reports = cluster.download(url)
    assert_whole(cluster.dests[1:])
    assert ("failed its checksum" in caplog.text) == md5
    assert all(report.bytes_from_nodes > SIZE / 2 for report in reports[1:])


def test_a_file_that_is_edited_during_the_exchange_does_not_spread(cluster, sim):
    sim.put_all(BLOBS, md5=False)
    stager.download(sim.url(), cluster.dests[0], progress=False)
    to_edit = ["small/05.bin", "large/0.bin"]

    def edit_before_the_first_request(sender, receiver, message):
        while to_edit and message[0] == Topic.PIECE:
            name = to_edit.pop()
            (cluster.dests[0] / name).write_bytes(bytes(len(BLOBS[name])))
        return message

    cluster.on_wire = edit_before_the_first_request
    reports = cluster.download(sim.url())
    assert_whole(cluster.dests[1:])
    assert all(report.bytes_from_nodes > SIZE / 2 for report in reports[1:])


def test_a_node_with_no_room_for_temporary_files_downloads_alone(cluster, url, monkeypatch, caplog):
    real = tempfile.TemporaryFile

    def full_once():
        monkeypatch.setattr(tempfile, "TemporaryFile", real)
        return open("/dev/full", "w+b")

    monkeypatch.setattr(tempfile, "TemporaryFile", full_once)
    reports = cluster.download(url)
    assert_whole(cluster.dests)
    assert sorted(report.bytes_from_nodes > 0 for report in reports) == [False, True, True]
    assert "set TMPDIR" in caplog.text


@pytest.mark.parametrize("ending", ["timeout", "signal"])
def test_a_node_that_only_serves_others_stays_ready(cluster, url, monkeypatch, ending):
    async def stay(self):
        if ending == "signal":
            raise asyncio.CancelledError
        async with deadline(0):
            await asyncio.Event().wait()

    monkeypatch.setattr(exchange.Exchange, "stay", stay)
    outcomes = cluster.download(url)
    assert_whole(cluster.dests)
    expected = stager.Report if ending == "timeout" else asyncio.CancelledError
    assert all(isinstance(outcome, expected) for outcome in outcomes)


def test_waiting_for_the_others_leaves_time_to_download(cluster, url):
    cluster.download(url, replicate_wait=1000, timeout=400)
    assert cluster.waits == [200] * 3


@pytest.mark.parametrize("moment", ["while pinning", "half way"])
def test_the_others_finish_when_a_node_dies(cluster, url, sim, moment, caplog):
    def on_wire(sender, receiver, message):
        if sender == 0 and (moment == "while pinning" or len(message) > PIECE):
            cluster.tasks[0].cancel()
            return None
        return message

    cluster.on_wire = on_wire
    reports = cluster.download(url)
    assert_whole(cluster.dests[1:])
    assert from_storage(reports[1:]) < 1.4 * SIZE
    assert "Node 0 is lost" in caplog.text

    # What it had of its large files is kept, and serves an ordinary run or another exchange.
    if moment == "half way":
        shutil.copytree(cluster.dests[0], copy := cluster.dests[0].with_name("copy"))
        stager.download(url, copy, progress=False)
        cluster.on_wire = lambda sender, receiver, message: message
        resumed = cluster.download(url)[0]
        assert resumed.bytes_from_storage == 0 < resumed.bytes < SIZE
        assert_whole([cluster.dests[0], copy])


def test_a_file_that_lacked_only_its_name_is_finished_from_the_others(cluster, url, monkeypatch):
    def killed(*_):
        raise MemoryError

    with monkeypatch.context() as patch:
        patch.setattr(Assembly, "commit", killed)
        assert any(isinstance(outcome, MemoryError) for outcome in cluster.download(url))
    whole = stager.download(url, cluster.dests[0].with_name("whole"), progress=False).dest
    cluster.dests.append(Path(whole))
    assert from_storage(cluster.download(url)) == 0
    assert_whole(cluster.dests)


def test_a_silent_node_is_given_up(cluster, url, monkeypatch):
    monkeypatch.setattr(group, "SILENT_SECONDS", 1.5)
    monkeypatch.setattr(exchange, "GRACE_SECONDS", 0.5)
    cluster.on_wire = lambda sender, receiver, message: None if 2 in (sender, receiver) else message
    reports = cluster.download(url, replicate_wait=1.5)
    assert_whole(cluster.dests)
    assert reports[2].bytes_from_nodes == 0


def test_a_slow_node_is_not_waited_for(cluster, url, monkeypatch, caplog):
    monkeypatch.setattr(exchange, "GRACE_SECONDS", 0.3)

    def on_wire(sender, receiver, message):
        if all(task.done() for task in cluster.tasks[:2]) or all(
            (dest / ".stager-ready").exists() for dest in cluster.dests[:2]
        ):
            cluster.tasks[2].cancel()
        return message

    cluster.on_wire = on_wire
    cluster.download(url, {2: {"max_bandwidth": 1000}})
    assert_whole(cluster.dests[:2])
    assert "slow" in caplog.text

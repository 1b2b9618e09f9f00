"""Patience and reissuing belong to the engine, so every front end has them."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

import stager as library
from stager.reading.fuse import mount_table
from stager.storage import http
from stager.units import KIB, MIB
from tests.harness import tree, wait_until
from tests.harness.folders import gets

BLOBS = {f"{n}.bin": bytes([n]) * 1000 for n in range(6)}
FAILURES = 9  # in a row


@pytest.fixture
def mounted(stager, sim, tmp_path):
    sim.put_all(BLOBS)
    folder = tmp_path / "mnt"
    stager("mount", sim.url(), folder, "--daemon", "--cache-dir", tmp_path / "cache")
    yield folder
    mount_table.detach(os.fspath(folder))


def test_readers_of_a_mount_do_not_wait_for_each_other(sim, mounted):
    hangs = sim.fail("[1-5].bin", delay=3600)
    with ThreadPoolExecutor() as pool:
        reads = {n: pool.submit((mounted / f"{n}.bin").read_bytes) for n in (5, 3, 1, 4)}
        wait_until(lambda: hangs.hits >= 4)
        try:
            assert (mounted / "0.bin").read_bytes() == BLOBS["0.bin"]
            assert not any(read.done() for read in reads.values())
        finally:
            sim.clear_faults()
    assert all(read.result() == BLOBS[f"{n}.bin"] for n, read in reads.items())
    first, second, *_ = (request.time for request in sim.log if request.name == "5.bin")
    assert second - first < http.STALL_SECONDS


@pytest.mark.parametrize("fault", [{"status": 502}, {"reset": True}])
def test_a_lone_reader_of_a_mount_outlasts_a_spell_of_errors(sim, mounted, fault):
    rule = sim.fail("3.bin", times=FAILURES, **fault)
    assert (mounted / "3.bin").read_bytes() == BLOBS["3.bin"]
    assert rule.hits == FAILURES


def test_the_last_file_of_a_download_outlasts_a_spell_of_errors(sim, tmp_path):
    sim.put_all(BLOBS)
    sim.fail("5.bin", status=500, times=FAILURES)
    assert library.download(sim.url(), tmp_path / "out").failed == 0
    assert tree(tmp_path / "out") == BLOBS


def test_a_long_range_among_tiny_files_is_fetched_once(sim, tmp_path):
    blobs = {f"tiny/{n}": bytes(KIB) for n in range(100)} | {"large": bytes(3 * MIB)}
    sim.put_all(blobs)
    sim.configure(connection_speed=MIB)
    library.download(sim.url(), tmp_path / "out")
    assert tree(tmp_path / "out") == blobs
    assert gets(sim, "large") == [0]


def test_an_upload_that_hangs_is_made_again(sim, tmp_path):
    folder = tmp_path / "data"
    folder.mkdir()
    for name, content in BLOBS.items():
        (folder / name).write_bytes(content)
    rule = sim.fail("*objects/*", on="put", skip=3, times=1, delay=3600)
    library.publish(folder, "set", registry=sim.url("registry/", permissions="racwl"))
    assert rule.hits
    assert sim.log[-1].time - sim.log[0].time < 55  # before the transport's own limit


def test_a_read_from_another_cloud_that_hangs_is_made_again(tmp_path):
    calls, over = [], threading.Event()

    class Hanging(MemoryFileSystem):
        async_impl = True

        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(path.removeprefix("hanging://"))

        def cat_file(self, path, **options):
            calls.append(path)
            if len(calls) == 1:
                over.wait(60)
            return super().cat_file(path, **options)

    fsspec.register_implementation("hanging", Hanging, clobber=True)
    Hanging().pipe({f"/hanging/{name}": content for name, content in BLOBS.items()})
    try:
        library.download("hanging:///hanging", tmp_path / "out")
    finally:
        over.set()
        Hanging().rm("/hanging", recursive=True)
    assert tree(tmp_path / "out") == BLOBS
    assert calls.count(calls[0]) > 1


def test_a_slow_listing_is_neither_hurried_nor_called_stalled(sim, tmp_path, monkeypatch):
    sim.put("a", b"1")
    monkeypatch.setattr(http, "STALL_SECONDS", 2)
    rule = sim.fail(on="list", delay=3, times=1)
    library.download(sim.url(), tmp_path / "out")
    assert rule.hits
    assert sim.stats.list == 1

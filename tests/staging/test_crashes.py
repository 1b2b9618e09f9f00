"""Signals, kills, power cuts and second runs."""

import signal

import pytest

from stager.units import MIB
from tests.harness import tree, wait_until
from tests.harness.folders import (
    assert_staged,
    finished_ranges,
    gets,
    has_open,
    is_ready,
    key_of,
    lose_content,
    pin,
    reboot,
    write_list,
)


@pytest.fixture
def kill_at_80_percent(stager, sim, large, dest):
    sim.fail("large", offset=32 * MIB, stall=True)
    process = stager.start("download", sim.url(), dest)
    wait_until(lambda: finished_ranges(dest) == 4)
    process.kill_group()
    assert (tree(dest), is_ready(dest)) == ({}, False)
    sim.clear_faults()
    sim.reset_stats()


def kill_with_one_folder_missing(stager, sim, dest):
    """For the `small` blobs. Returns the files that landed."""
    sim.fail("1/*", stall=True)
    process = stager.start("download", sim.url(), dest)
    wait_until(lambda: len(list(dest.glob("?/*.bin"))) >= 14)
    process.kill_group()
    sim.clear_faults()
    sim.reset_stats()
    return tree(dest)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_does_not_wait_for_stalled_requests(stager, sim, small, dest, number):
    sim.fail(stall=True)
    process = stager.start("download", sim.url(), dest)
    wait_until(lambda: sim.stats.get)
    process.send_signal(number)
    assert number.name in process.finish(code=128 + number, timeout=10).stderr
    assert (tree(dest), is_ready(dest)) == ({}, False)


def test_after_a_kill_only_missing_files_are_fetched(stager, sim, small, dest):
    landed = kill_with_one_folder_missing(stager, sim, dest)
    assert landed.items() < small.items()
    (dest / ".stager-tmp-0badf00d-7").write_bytes(b"half a file")
    stager("download", sim.url(), dest)
    assert {r.name for r in sim.log if r.kind == "get"} == small.keys() - landed.keys()
    assert_staged(dest, small)


def test_a_large_file_resumes_in_the_room_that_it_reserved(stager, sim, large, tmpfs, tmp_path):
    disk = tmpfs("size=40m")
    command = "download", sim.url(), disk, "--files", write_list(tmp_path / "list", ["large"])
    sim.fail("large", offset=32 * MIB, stall=True)
    process = stager.start(*command)
    wait_until(lambda: finished_ranges(disk) == 4)
    process.kill_group()
    (ranges,) = disk.glob(".stager-part-*.ranges")
    status = ranges.with_suffix("").stat()
    assert (status.st_size < len(large), status.st_blocks * 512) == (True, len(large))
    sim.clear_faults()
    assert stager(*command, "--json").json["bytes"] == 7 * MIB
    assert_staged(disk, {"large": large})


@pytest.mark.usefixtures("kill_at_80_percent")
class TestALargeFileKilledAt80Percent:
    def test_needs_only_its_unfinished_range(self, stager, sim, large, dest):
        report = stager("download", sim.url(), dest, "--json").json
        assert (gets(sim, "large"), report["bytes"]) == ([32 * MIB], 7 * MIB)
        assert_staged(dest, {"large": large})

    def test_starts_afresh_if_the_blob_was_replaced(self, stager, sim, large, dest, tmp_path):
        sim.put("large", large[::-1], md5=False)
        stager("download", sim.url(), dest, "--files", write_list(tmp_path / "list", ["large"]))
        assert_staged(dest, {"large": large[::-1]})

    def test_starts_afresh_after_a_power_cut(self, stager, sim, large, dest):
        reboot(dest)
        assert stager("download", sim.url(), dest, "--json").json["bytes"] == len(large)
        assert_staged(dest, {"large": large})

    def test_is_rechecked_even_if_its_ranges_overlap_and_are_all_there(
        self, stager, sim, large, dest, tmp_path
    ):
        (ranges,) = dest.glob(".stager-part-*.ranges")
        ranges.with_suffix("").write_bytes(large)
        with ranges.open("a") as file:  # as left by reruns under different limits on bandwidth
            file.write(f"[{32 * MIB}, {39 * MIB}]\n[{33 * MIB}, {34 * MIB}]\n")
        sim.put("large", b"new")
        stager("download", sim.url(), dest, "--files", write_list(tmp_path / "list", ["large"]))
        assert_staged(dest, {"large": b"new"})


def test_after_a_power_cut_unflushed_files_are_fetched_again(stager, sim, small, dest):
    for name in kill_with_one_folder_missing(stager, sim, dest):
        lose_content(dest / name)
    reboot(dest)
    stager("download", sim.url(), dest)
    assert_staged(dest, small)


def test_after_a_power_cut_flushed_files_are_kept(stager, sim, small, dest):
    stager("download", sim.url(), dest)
    reboot(dest)
    assert stager("download", sim.url(), dest, "--json").json["skipped"] == len(small)


def test_the_marker_goes_once_a_file_is_known_to_be_missing(stager, sim, dest, tmp_path):
    manifest = pin(tmp_path / "m.stager", sim, {name: sim.put(name, b"x") for name in "ab"})
    stager("download", manifest, dest, env=key_of(sim))
    (dest / "a").unlink()
    rule = sim.fail(status=503)
    stager.start("download", manifest, dest, env=key_of(sim))
    wait_until(lambda: rule.hits)
    assert not is_ready(dest)


def test_a_second_run_waits_for_the_first(stager, sim, small, dest):
    sim.fail("1/01.bin", status=503)
    first = stager.start("download", sim.url(), dest, "--json")
    wait_until(lambda: gets(sim, "1/01.bin"))
    second = stager.start("download", sim.url(), dest, "--json")
    wait_until(lambda: has_open(second.pid, ".stager-lock"))
    sim.clear_faults()
    first.finish()
    second.finish()
    served = [r.name for r in sim.log if r.kind == "get" and r.status < 300]
    assert sorted(served) == sorted(small)
    assert_staged(dest, small)

"""Whatever storage and the network do, a download ends in the right bytes or a named failure."""

import random
import signal
from subprocess import TimeoutExpired

import pytest

from stager import download
from stager.units import MIB
from tests.harness import tree, wait_until
from tests.harness.command import EXECUTABLE, Background
from tests.harness.folders import (
    assert_staged,
    failures,
    gets,
    is_ready,
    key_of,
    leftovers,
    pin,
    write_list,
)


def test_resets_cuts_corruption_and_errors_are_retried(stager, sim, small, large, dest):
    kinds = [{"reset": True}, {"cut": True}, {"corrupt": True}, {"status": 500}]
    rules = [sim.fail("?/*", **kind, times=1, per_name=True) for kind in kinds]
    rules += [
        sim.fail("large", **kind, offset=place * 8 * MIB, times=1)
        for place, kind in enumerate(kinds)
    ]
    rules.append(sim.fail(on="list", cut=True, times=1))
    stager("download", sim.url(), dest)
    assert_staged(dest, small | {"large": large})
    assert [rule.hits for rule in rules] == [40] * 4 + [1] * 5


def test_bytes_that_never_match_their_md5_get_no_name(stager, sim, small, large, dest):
    sim.fail("0/00.bin", corrupt=True)
    sim.fail("large", corrupt=True, offset=16 * MIB)
    result = stager("download", sim.url(), dest, code=1)
    assert failures(dest) == {"0/00.bin": "checksum", "large": "checksum"}
    assert "--no-checksum" in result.stderr
    assert tree(dest).keys() == small.keys() - {"0/00.bin"}
    assert len(gets(sim, "0/00.bin")) == gets(sim, "large").count(16 * MIB) == 3
    assert not is_ready(dest)
    assert leftovers(dest) == [".stager-failures.jsonl"]


def test_a_range_of_another_length_under_the_same_etag_leaves_no_hole(stager, sim, dest):
    data = random.Random(0).randbytes(17 * MIB)
    sim.put("large", data, md5=False)
    short = {"Content-Range": f"bytes {8 * MIB}-{8 * MIB + 3}/{8 * MIB + 4}"}
    rule = sim.fail(offset=8 * MIB, times=1, headers=short, body=data[8 * MIB :][:4])
    stager("download", sim.url(), dest)
    assert rule.hits
    assert_staged(dest, {"large": data})


def test_a_stalled_body_is_noticed_and_fetched_again(stager, sim, dest):
    sim.put("a", b"x" * 5000)
    sim.fail(stall=True, times=1)
    stager("download", sim.url(), dest)
    assert_staged(dest, {"a": b"x" * 5000})


@pytest.mark.parametrize("processes", [1, 2])
def test_a_request_that_hangs_is_made_again(stager, sim, small, dest, processes):
    sim.fail("1/01.bin", delay=100, times=1)
    stager("download", sim.url(), dest, "--processes", processes)
    first, *_, last = (request.time for request in sim.log if request.name == "1/01.bin")
    assert last - first < 14  # before it would count as stalled
    assert_staged(dest, small)


def test_a_blob_that_always_answers_500_fails_by_name(sim, small, dest, monkeypatch):
    monkeypatch.setattr("stager.engine.retries.PATIENCE_SECONDS", 1)
    sim.fail("1/01.bin", status=500)
    assert download(sim.url(), dest).failed == 1
    assert failures(dest) == {"1/01.bin": "server_error"}
    del small["1/01.bin"]
    assert tree(dest) == small
    assert not is_ready(dest)


def test_a_run_of_bad_blobs_does_not_keep_the_good_ones_waiting(stager, sim, small, dest):
    sim.put_all({f"-bad/{n}": b"x" for n in range(8)})  # these are listed first
    sim.fail("-bad/*", status=500)
    process = stager.start("download", sim.url(), dest, "--concurrency", 1)
    wait_until(lambda: len(list(dest.glob("?/*.bin"))) == len(small), 40)
    process.send_signal(signal.SIGTERM)
    process.finish(code=143)
    assert tree(dest) == small


def test_archived_blobs_are_named_and_not_retried(stager, sim, dest):
    for n in range(10):
        sim.put(f"{n}.bin", b"x", tier="Archive" if n in (3, 7) else "Hot")
    result = stager("download", sim.url(), dest, code=1)
    assert "2 failed, archived" in result.stderr
    assert failures(dest) == {"3.bin": "archived", "7.bin": "archived"}
    assert (sim.stats.get, len(tree(dest))) == (10, 8)


@pytest.mark.parametrize("kind", ["refused", 500, 503])
def test_a_short_outage_is_waited_out(stager, sim, small, dest, kind):
    if kind == "refused":
        rule = sim.fail(skip=10, times=1, callback=lambda _: sim.stop_listening())
    else:
        rule = sim.fail(skip=10, seconds=0.7, status=kind)
    process = stager.start("download", sim.url(), dest)
    if kind == "refused":
        wait_until(lambda: rule.hits)
        with pytest.raises(TimeoutExpired):
            process.wait(0.7)
        sim.listen()
    process.finish()
    assert rule.hits
    assert_staged(dest, small)


def test_a_blob_replaced_in_mid_read_arrives_as_the_new_one(stager, sim, dest):
    old, new = (random.Random(seed).randbytes(17 * MIB) for seed in (1, 2))
    sim.put("large", old, md5=False)
    sim.fail(skip=2, times=1, callback=lambda _: sim.put("large", new, md5=False))
    stager("download", sim.url(), dest)
    assert_staged(dest, {"large": new})


def test_a_blob_deleted_in_mid_read_fails_by_name(stager, sim, large, dest):
    sim.put("other", b"x")
    sim.fail("large", skip=2, times=1, callback=lambda _: sim.delete("large"))
    stager("download", sim.url(), dest, code=1)
    assert failures(dest) == {"large": "not_found"}
    assert tree(dest) == {"other": b"x"}
    assert leftovers(dest) == [".stager-failures.jsonl"]


@pytest.mark.parametrize("versioning", [False, True])
def test_a_pinned_blob_never_arrives_as_another(stager, sim, dest, tmp_path, versioning):
    sim.configure(versioning=versioning)
    old, new = (random.Random(seed).randbytes(17 * MIB) for seed in (1, 2))
    manifest = pin(tmp_path / "m.stager", sim, {"large": sim.put("large", old, md5=False)})
    sim.fail(skip=2, times=1, callback=lambda _: sim.put("large", new, md5=False))
    stager("download", manifest, dest, env=key_of(sim), code=0 if versioning else 1)
    if versioning:
        assert_staged(dest, {"large": old})
    else:
        assert (failures(dest), tree(dest)) == ({"large": "changed"}, {})


def test_a_wrong_clock_is_corrected_for(stager, sim, small, dest):
    sim.configure(clock_offset=3600)
    stager("download", sim.url(sas=False), dest, env=key_of(sim))
    assert 403 in {request.status for request in sim.log}
    assert_staged(dest, small)


def test_a_missing_permission_stops_the_run_early(stager, sim, dest):
    sim.put_all({str(n): b"x" for n in range(1000)})
    result = stager("download", sim.url(permissions="l"), dest, code=3)
    assert "read" in result.stderr.lower()
    assert sim.stats.get < 100


def test_an_expired_sas_stops_the_run_at_once(stager, sim, small, dest):
    assert "expired" in stager("download", sim.url(lifetime=-60), dest, code=3).stderr
    assert sim.stats.requests <= 1


def test_an_untrusted_certificate_is_named(stager, simulate, tls, dest, tmp_path):
    sim = simulate(tls=(tls.cert, tls.key))
    names = write_list(tmp_path / "list", ["a"])
    result = stager("download", sim.url(), dest, "--files", names, code=5)
    assert "certificate" in result.stderr
    assert not sim.stats.requests


def test_a_name_that_does_not_resolve_is_tried_until_it_does(sim, small, dest, tmp_path):
    """In a mount namespace whose only name service is a hosts file of the test's own."""
    hosts, services = tmp_path / "hosts", tmp_path / "nsswitch.conf"
    hosts.touch()
    services.write_text("hosts: files\n")
    script = 'mount --bind "$0" /etc/hosts && mount --bind "$1" /etc/nsswitch.conf && shift'
    url = sim.url().replace("127.0.0.1", "storage.localhost")
    command = ["unshare", "--mount", "sh", "-c", f'{script} && exec "$@"', hosts, services]
    names = write_list(tmp_path / "list", small)
    process = Background([*command, EXECUTABLE, "download", url, dest, "--files", names], tmp_path)
    try:
        wait_until(lambda: "DNS" in process.stderr_so_far() or process.poll() is not None)
        hosts.write_text("127.0.0.1 storage.localhost\n")
        assert "DNS has no address for storage.localhost" in process.finish().stderr
    finally:
        process.kill_group()
    assert_staged(dest, small)


def test_the_timeout_gives_exit_5_and_a_rerun_finishes(stager, sim, small, dest):
    sim.fail("1/*", stall=True)
    result = stager("download", sim.url(), dest, "--timeout", 1, "--json", code=5)
    assert "timeout" in result.json["error"]
    assert not is_ready(dest)
    sim.clear_faults()
    stager("download", sim.url(), dest)
    assert_staged(dest, small)

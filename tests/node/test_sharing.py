"""Several ranks on one node ask for the same folder."""

import asyncio
import json
import signal

import pytest

import stager as library
from tests.node.data import BLOBS, gets, status
from tests.support import tree, wait_until

ONCE = dict.fromkeys(BLOBS, 1)


def together(count, source, dest, **options):
    async def ranks():
        calls = (library.aio.download(source, dest, **options) for _ in range(count))
        return await asyncio.gather(*calls, return_exceptions=True)

    return asyncio.run(ranks())


def test_one_rank_works_and_all_get_its_report(photos, dest):
    reports = together(8, photos.url(), dest, files=list(BLOBS))
    assert gets(photos) == ONCE
    assert all(report == reports[0] and report.downloaded == len(BLOBS) for report in reports)
    assert reports[-1].paths(["cam0/00.jpg"]) == [dest / "cam0/00.jpg"]


def test_failed_files_reach_all_ranks(photos, dest):
    reports = together(3, photos.url(), dest, files=[*BLOBS, "absent.jpg"])
    assert gets(photos) == ONCE | {"absent.jpg": 1}
    assert [report.failures for report in reports] == [reports[0].failures] * 3
    assert [(failure.path, failure.row) for failure in reports[0].failures] == [("absent.jpg", 13)]


@pytest.mark.parametrize("files", [lambda sim: None, lambda sim: sim.url("l.txt", lifetime=-60)])
def test_an_error_reaches_all_ranks(photos, dest, files):
    url = photos.url(lifetime=-60)
    together(1, url, dest, files=files(photos))
    alone = photos.stats.requests
    errors = together(4, url, dest, files=files(photos))
    assert [type(error) for error in errors] == [library.CredentialError] * 4
    assert len(set(map(str, errors))) == 1
    assert photos.stats.requests == 2 * alone


def test_the_workers_timeout_reaches_ranks_that_have_none(photos, dest):
    photos.fail(stall=True)

    async def ranks():
        calls = (library.aio.download(photos.url(), dest, timeout=limit) for limit in (0.5, None))
        return await asyncio.gather(*calls, return_exceptions=True)

    assert [type(error) for error in asyncio.run(ranks())] == [library.UnavailableError] * 2


def test_another_request_runs_afterwards(photos, dest):
    async def ranks():
        calls = (library.aio.download(photos.url(), dest, include=f"cam{n}/*") for n in (0, 1))
        return await asyncio.gather(*calls)

    assert [report.downloaded for report in asyncio.run(ranks())] == [6, 6]
    assert tree(dest) == BLOBS


def test_a_late_rank_adopts_and_a_rerun_rechecks(photos, dest, monkeypatch):
    def requests_of(job, rank, names=tuple(BLOBS)):
        monkeypatch.setenv("SLURM_JOB_ID", job)
        monkeypatch.setenv("SLURM_LOCALID", rank)
        photos.reset_stats()
        assert not library.download(photos.url(), dest, files=names).failed
        return photos.stats.requests

    assert requests_of("7", "0")
    assert requests_of("7", "0", ["cam0/00.jpg"])  # the first rank has gone on to another list
    assert not requests_of("7", "1")
    assert not requests_of("7", "1", ["cam0/00.jpg"])
    assert requests_of("7", "1")  # the same rank again
    assert requests_of("8", "2")  # another launch
    (dest / ".stager-ready").unlink()
    assert requests_of("8", "3")
    assert requests_of("", "")
    assert requests_of("", "")


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM])
def test_a_waiting_rank_takes_over(stager, photos, dest, how):
    stall = photos.fail("cam0/00.jpg", stall=True)
    worker = stager.start("download", photos.url(), dest)
    wait_until(lambda: stall.hits)

    def end_the_worker(progress):
        if progress.state == "waiting":
            photos.clear_faults()
            worker.send_signal(how)

    assert not library.download(photos.url(), dest, progress=end_the_worker).failed
    assert worker.wait() != 0
    assert tree(dest) == BLOBS


def test_seven_hooks_wait_for_a_slow_one_and_share_its_failure(stager, photos, dest, write_config):
    photos.put("frozen.jpg", b"x", tier="Archive")
    photos.configure(latency=0.3)
    second = dest.with_name("second")
    config = write_config(
        {"source": photos.url(), "dest": dest, "exclude": "cam1/*"},
        {"source": photos.url("cam1"), "dest": second},
    )
    launch = {"SLURM_JOB_ID": 7}
    ranks = [
        stager.start("hook", config, "--json", env=launch | {"SLURM_LOCALID": n}) for n in range(8)
    ]
    results = [rank.finish(code=1) for rank in ranks]
    assert {name: count for name, count in gets(photos).items() if name in BLOBS} == ONCE
    assert all("frozen.jpg" in result.stderr for result in results)
    assert all(result.json == results[0].json for result in results)
    assert (status(dest)["state"], status(second)["state"]) == ("failed", "ready")


def test_a_damaged_status_is_ignored_and_a_newer_one_refused(photos, dest):
    library.download(photos.url(), dest)
    good = status(dest)
    for damaged in ("{", "[]", json.dumps(good | {"ended": "x"})):
        (dest / ".stager-status").write_text(damaged)
        assert library.download(photos.url(), dest).skipped == len(BLOBS)
    (dest / ".stager-status").write_text(json.dumps(good | {"version": 2}))
    with pytest.raises(library.UsageError, match="format version 2"):
        library.download(photos.url(), dest)

"""Several ranks on one node ask for the same folder."""

import asyncio
import json
import os
import shlex
import signal
import subprocess
from unittest import mock

import pytest

import stager as library
from tests.harness import tree, wait_until
from tests.harness.command import EXECUTABLE
from tests.node.data import BLOBS, gets, status

ONCE = dict.fromkeys(BLOBS, 1)


async def as_rank(rank, *args, **options):
    os.environ.update(SLURM_JOB_ID="7", SLURM_LOCALID=str(rank))  # read before the first pause
    return await library.aio.download(*args, **options)


@pytest.fixture(autouse=True)
def _own_environment():
    with mock.patch.dict(os.environ):
        yield


def together(count, source, dest, **options):
    async def ranks():
        calls = (as_rank(rank, source, dest, **options) for rank in range(count))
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
        calls = (
            as_rank(n, photos.url(), dest, timeout=limit) for n, limit in enumerate((0.5, None))
        )
        return await asyncio.gather(*calls, return_exceptions=True)

    assert [type(error) for error in asyncio.run(ranks())] == [library.UnavailableError] * 2


def test_another_request_runs_afterwards(photos, dest):
    async def ranks():
        calls = (library.aio.download(photos.url(), dest, include=f"cam{n}/*") for n in (0, 1))
        return await asyncio.gather(*calls)

    assert [report.downloaded for report in asyncio.run(ranks())] == [6, 6]
    assert tree(dest) == BLOBS


def test_versions_with_the_same_files_keep_their_own_numbers(dest, tmp_path):
    folder, registry = tmp_path / "folder", tmp_path / "registry"
    folder.mkdir()
    for text in "aba":
        (folder / "file").write_text(text)
        library.publish(folder, "notes", registry=registry)

    async def ranks():
        return await asyncio.gather(
            *(as_rank(n, f"notes:{n}", dest, registry=registry) for n in (1, 3))
        )

    assert [report.dataset for report in asyncio.run(ranks())] == ["notes:1", "notes:3"]
    assert library.wait(dest, timeout=0).dataset == "notes:3"


def test_a_rank_that_comes_after_the_end_sees_what_has_changed(photos, dest):
    names = [*BLOBS, "late.jpg"]
    assert asyncio.run(as_rank(0, photos.url(), dest, files=names)).failed
    photos.put("late.jpg", b"old")
    assert not asyncio.run(as_rank(1, photos.url(), dest, files=names)).failed
    photos.put("late.jpg", b"new")
    asyncio.run(as_rank(2, photos.url(), dest, files=names))
    assert tree(dest) == BLOBS | {"late.jpg": b"new"}


def test_a_rerun_that_overlaps_the_run_sees_what_has_changed(photos, dest):
    async def runs():
        photos.fail("cam1/11.jpg", times=1, delay=1)
        first = asyncio.create_task(library.aio.download(photos.url(), dest))
        while not (dest / "cam0/00.jpg").exists():
            await asyncio.sleep(0.01)
        photos.put("cam0/00.jpg", b"new")
        await asyncio.gather(first, *(library.aio.download(photos.url(), dest) for _ in range(4)))

    asyncio.run(runs())
    assert tree(dest) == BLOBS | {"cam0/00.jpg": b"new"}
    assert photos.stats.list == 2  # the four that waited share one recheck


def test_a_good_credential_is_not_handed_a_bad_ones_failure(photos, dest):
    async def runs():
        urls = [photos.url(lifetime=-60), photos.url(lifetime=-60), photos.url()]
        calls = (library.aio.download(url, dest) for url in urls)
        return await asyncio.gather(*calls, return_exceptions=True)

    assert asyncio.run(runs())[-1].downloaded == len(BLOBS)


def test_a_shell_that_becomes_the_second_download_rechecks(photos, dest):
    download = shlex.join([str(EXECUTABLE), "download", photos.url(), str(dest)])
    script = f"{download} && rm {shlex.quote(str(dest))}/cam0/00.jpg && exec {download}"
    subprocess.run(["sh", "-c", script], check=True, capture_output=True, timeout=120)
    assert tree(dest) == BLOBS


def test_commands_that_start_together_share_a_run_without_a_launcher(stager, photos, dest):
    ranks = [stager.start("download", photos.url(), dest, "--json") for _ in range(3)]
    for rank in ranks:
        rank.finish()
    assert gets(photos) == ONCE
    assert photos.stats.list <= 2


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

"""What a folder's latest request is: retries, labels, leftovers and names that may be missing."""

import asyncio
import json
import os
import shutil

import pytest

import stager as library
from stager.lists import ListBase, Query
from stager.node.retries import _Peeked
from stager.sources.name_lists import GivenNames
from stager.units import Allowance
from tests.harness import tree
from tests.harness.folders import is_ready, write_list

FAILURES = ".stager-failures.jsonl"
REFUSED, STALLED = "0/00.bin", "1/01.bin"


def cut_short(sim, dest, **options):
    """One file fails, and the run is stopped while another hangs."""

    async def run():
        def stop(progress):
            if progress.failed:
                task.get_loop().call_soon_threadsafe(task.cancel)

        task = asyncio.create_task(library.aio.download(sim.url(), dest, progress=stop, **options))
        await asyncio.wait([task])

    sim.fail(REFUSED, status=400)
    sim.fail(STALLED, stall=True)
    asyncio.run(run())
    sim.clear_faults()


@pytest.mark.parametrize("listed", [False, True])
def test_a_retry_finishes_a_request_that_was_cut_short(sim, small, dest, tmp_path, listed):
    wanted = {name: data for name, data in small.items() if not name.startswith("2/")}
    selection = {"files": write_list(tmp_path / "l.txt", wanted)} if listed else {"exclude": "2/*"}
    cut_short(sim, dest, **selection)
    library.download(sim.url(), dest, files=dest / FAILURES, prune=True)
    assert tree(dest) == wanted
    ready, whole = library.wait(dest, timeout=0), library.download(sim.url(), dest, **selection)
    assert (ready.files, ready.digest) == (len(wanted), whole.digest)


def test_a_request_that_cannot_be_repeated_stays_unready(sim, small, dest):
    cut_short(sim, dest, files=iter(small))
    before = tree(dest)
    with pytest.raises(library.StagerError, match="Run the first command again"):
        library.download(sim.url(), dest, files=dest / FAILURES, prune=True)
    assert tree(dest) == before | {REFUSED: small[REFUSED]}
    assert not is_ready(dest)


@pytest.mark.parametrize("form", ["file", "copy", "names"])
def test_a_retry_fetches_only_the_failures_and_prunes_nothing(sim, small, dest, tmp_path, form):
    sim.fail(REFUSED, status=400, times=1)
    first = library.download(sim.url(), dest, files=iter(small), shard="0/1")
    files = {
        "file": dest / FAILURES,
        "copy": shutil.copy(dest / FAILURES, tmp_path / "again.jsonl"),
        "names": (failure.path for failure in first.failures),
    }[form]
    again = library.download(sim.url(), dest, files=files, prune=True)
    assert (again.requests, again.pruned, tree(dest)) == (1, 0, small)
    assert not (dest / FAILURES).exists() and not (dest / ".stager-request").exists()
    ready = library.wait(dest, timeout=0)
    assert (ready.files, ready.shard) == (40, "0/1")
    assert ready.digest == again.digest == library.download(sim.url(), dest).digest


@pytest.mark.parametrize("pinned", [False, True])
@pytest.mark.parametrize("form", ["copy", "names"])
def test_the_same_retry_may_be_run_again_and_again(sim, small, dest, tmp_path, form, pinned):
    source = library.manifest(sim.url(), tmp_path / "m.stager").path if pinned else sim.url()
    options = {"storage_options": {"connection_string": sim.connection_string}}
    sim.fail(REFUSED, status=400, times=1)
    sim.fail(STALLED, status=400, times=2)
    library.download(source, dest, files=iter(small), **options)
    copy = shutil.copy(dest / FAILURES, tmp_path / "again.jsonl")
    options |= {"files": copy if form == "copy" else [REFUSED, STALLED], "prune": True}
    assert library.download(source, dest, **options).failed == 1
    seen = []
    for _ in range(3):
        assert library.download(source, dest, **options).failed == 0
        seen.append(library.wait(dest, timeout=0))
    assert (tree(dest), seen[0].files, seen) == (small, 40, seen[:1] * 3)


def test_a_copy_of_failures_that_were_mended_since_prunes_nothing(sim, small, dest, tmp_path):
    sim.fail(REFUSED, status=400, times=1)
    library.download(sim.url(), dest)
    copy = shutil.copy(dest / FAILURES, tmp_path / "again.jsonl")
    library.download(sim.url(), dest)
    library.download(sim.url(), dest, files=copy, prune=True)
    assert (tree(dest), library.wait(dest, timeout=0).files) == (small, 40)
    elsewhere = tmp_path / "elsewhere"
    library.download(sim.url(), elsewhere, include="1/*")
    before = tree(elsewhere)
    with pytest.raises(library.StagerError, match="The listed files are staged, but"):
        library.download(sim.url(), elsewhere, files=copy, prune=True)
    assert tree(elsewhere) == before | {REFUSED: small[REFUSED]} != before


def test_a_retry_fetches_what_verify_has_found_damaged(sim, small, dest):
    sim.fail(REFUSED, status=400, times=1)
    library.download(sim.url(), dest)
    before = (dest / STALLED).stat()
    (dest / STALLED).write_bytes(bytes(before.st_size))
    os.utime(dest / STALLED, ns=(before.st_atime_ns, before.st_mtime_ns))
    library.verify(dest)
    library.download(sim.url(), dest, files=dest / FAILURES)
    assert tree(dest) == small


def test_a_retry_notices_files_that_have_gone_since(sim, small, dest):
    sim.fail(REFUSED, status=400, times=1)
    library.download(sim.url(), dest)
    shutil.rmtree(dest / "1")
    library.download(sim.url(), dest, files=dest / FAILURES)
    assert tree(dest) == small


def test_labels_lie_beside_their_data_and_change_neither(sim, small, dest, tmp_path, registry):
    library.register(sim.url(), "d", files=write_list(tmp_path / "labels.txt", small))
    sim.fail(REFUSED, status=400, times=1)
    assert library.download("d:1", dest).failed == 1
    library.download("d:1/labels", dest, prune=True)
    assert len(tree(dest)) == 40
    with pytest.raises(library.StagerError, match="1 of 40 files failed"):
        library.wait(dest, timeout=0)
    library.download("d:1", dest, files=dest / FAILURES)
    library.download("d:1/labels", dest, prune=True)
    assert library.wait(dest, timeout=0).dataset == "d:1"
    again = library.download("d:1", dest, prune=True)
    assert (again.pruned, again.leftovers, len(tree(dest))) == (0, 0, 41)
    library.download("d:1/labels", tmp_path / "alone")
    assert library.wait(tmp_path / "alone", timeout=0).dataset == "d:1/labels"


def test_labels_never_replace_a_file_of_the_data(sim, dest, tmp_path, registry):
    sim.put("labels.txt", b"data")
    library.register(sim.url(), "d", files=write_list(tmp_path / "labels.txt", ["labels.txt"]))
    library.download("d:1", dest)
    assert [failure.cause for failure in library.download("d:1/labels", dest).failures] == [
        "collision"
    ]
    assert (tree(dest), is_ready(dest)) == ({"labels.txt": b"data"}, True)


def test_leftovers_are_counted(stager, sim, small, dest):
    library.download(sim.url(), dest, include="0/*")
    (dest / REFUSED).unlink()
    result = stager("download", sim.url(), dest, "--include", "1/*", "--json")
    assert "13 files left over" in result.stderr
    assert result.json["leftovers"] == library.wait(dest, timeout=0).leftovers == 13
    assert library.download(sim.url(), dest, include="1/*", prune=True).leftovers == 0


def test_missing_names_within_the_allowance(stager, sim, small, dest, tmp_path):
    library.download(sim.url(), dest)
    names = write_list(tmp_path / "l.txt", ["gone", *list(small)[:9]])
    command = "download", sim.url(), dest, "--files", names, "--prune", "--json", "--allow-missing"
    over = stager(*command, "9.9%", code=1)
    assert "Nothing was pruned" in over.stderr and tree(dest) == small
    result = stager(*command, "10%")
    assert "1 missing, within --allow-missing:\n  gone (row 1)" in result.stderr
    assert [result.json[key] for key in ("files", "failed", "missing", "pruned")] == [10, 0, 1, 31]
    marker = json.loads((dest / ".stager-ready").read_text())
    assert (marker["files"], marker["missing"], marker["missing_names"]) == (9, 1, ["gone"])
    assert library.verify(dest).ready
    sim.put("gone", b"back")
    library.download(sim.url(), dest, files=dest / FAILURES)
    ready = library.wait(dest, timeout=0)
    assert (ready.files, ready.missing) == (10, 0)


def test_an_earlier_copy_of_a_missing_name_is_kept_and_told(stager, sim, small, dest, tmp_path):
    library.download(sim.url(), dest)
    sim.delete(REFUSED)
    names = write_list(tmp_path / "l.txt", small)
    result = stager("download", sim.url(), dest, "--files", names, "--allow-missing", 1, "--prune")
    assert library.download(sim.url(), dest, files=names, allow_missing=1).leftovers == 1
    assert f"an earlier copy of 1 missing name, such as '{REFUSED}'" in result.stderr
    assert (tree(dest), library.wait(dest, timeout=0).leftovers) == (small, 1)


def test_the_allowance_covers_no_failed_transfer_and_no_wholly_wrong_list(sim, small, dest):
    sim.fail(REFUSED, status=400)
    report = library.download(sim.url(), dest, files=[*small, "gone"], allow_missing="100%")
    assert (report.failed, report.missing, is_ready(dest)) == (2, 0, False)
    assert library.download(sim.url(), dest, files=["gone"], allow_missing=5, prune=True).failed
    assert len(tree(dest)) == 39


def test_a_list_may_begin_with_all_of_its_missing_names(sim, small, dest):
    names = [*(f"gone{n}" for n in range(210)), REFUSED]
    sim.fail(REFUSED, delay=0.3)
    assert library.download(sim.url(), dest, files=names, allow_missing=210).missing == 210


@pytest.mark.parametrize("given", [-1, 1.5, True, "", "101%", "%", "nan%", "1e3", "5 files"])
def test_a_bad_allowance_is_refused(given):
    with pytest.raises(library.UsageError, match="such as 20 or"):
        Allowance.parse(given, "--allow-missing")


def test_a_list_that_was_checked_for_failures_is_whole_at_each_reading():
    """A node reads it a second time when it gives up replicating."""
    names = [f"{number}.jpg" for number in range(20_000)]
    peeked = _Peeked(GivenNames(names, Query()), ListBase())
    peeked.names_if(lambda _: False)
    for _ in range(2):
        assert [entry.path for batch in peeked.read(ListBase()) for entry in batch] == names


def test_failed_rows_that_differ_only_in_their_query_are_each_reported(sim, small, dest):
    elsewhere = [f"https://example.com/get?id={number}" for number in range(3)]
    report = library.download(sim.url(), dest, files=[REFUSED, *elsewhere])
    assert [failure.row for failure in report.failures] == [2, 3, 4]
    names = [REFUSED, "https://example.com/b.mp4?v=2"]
    assert library.download(sim.url(), dest, files=names, exclude="*.mp4").failed == 0

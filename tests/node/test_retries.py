"""A retry of the failures finishes the request that failed, and no other."""

import pytest

import stager as library
from tests.harness import tree, wait_until
from tests.harness.folders import write_list
from tests.node.data import BLOBS
from tests.node.readiness import is_ready, listed


def test_a_retry_cannot_change_the_selection(photos, dest):
    photos.fail(max(BLOBS), status=400)
    failures = library.download(photos.url(), dest, include="*.jpg").failures_file
    photos.clear_faults()
    for change in ({"include": "cam0/"}, {"take": 1}, {"shard": "0/2"}):
        with pytest.raises(library.UsageError, match="cannot change its --"):
            library.download(photos.url(), dest, files=failures, **change)
    with pytest.raises(library.UsageError, match="cannot change its --take"):
        library.download(photos.url(), dest, files=[max(BLOBS)], take=1, prune=True)
    library.download(photos.url(), dest, files=failures, include="*.jpg")
    assert library.wait(dest, timeout=0).files == len(BLOBS)


def test_a_retry_is_ready_for_the_glob_of_the_first_request(photos, dest):
    first, other = (photos.url().replace("?", f"/cam*/*.{kind}?") for kind in ("jpg", "png"))
    photos.fail(min(BLOBS), status=400, times=1)
    failures = library.download(first, dest, exclude="*.tmp").failures_file
    assert library.download(other, dest, files=failures).downloaded == 1
    library.wait(dest, for_source=first, timeout=0)
    with pytest.raises(library.UnavailableError, match="another selection"):
        library.wait(dest, for_source=other, timeout=0)


def test_failures_from_a_pipe_are_never_a_new_request(stager, photos, dest):
    for name in (failing := sorted(BLOBS)[:2]):
        photos.fail(name, status=400)
    library.download(photos.url(), dest)
    line = (dest / ".stager-failures.jsonl").read_text().splitlines()[0]
    photos.clear_faults()
    photos.fail(failing[1], status=400)
    retry = "download", photos.url(), dest, "--files", "-", "--prune"
    assert stager(*retry, "--dry-run", "--json", input=line).json["to_prune"] == []
    for _ in range(2):
        stager(*retry, input=line, code=1)
    assert (is_ready(dest), len(tree(dest))) == (False, len(BLOBS) - 1)


def test_a_retry_that_was_killed_is_still_one(stager, photos, dest, tmp_path):
    names = write_list(tmp_path / "retry.txt", failing := sorted(BLOBS)[:2])
    photos.fail(failing[0], status=400, times=1)
    photos.fail(failing[1], status=400, times=2)
    library.download(photos.url(), dest)
    assert library.download(photos.url(), dest, files=names).failed == 1
    stall = photos.fail(failing[1], stall=True)
    run = stager.start("download", photos.url(), dest, "--files", names)
    wait_until(lambda: stall.hits)
    run.kill_group()
    photos.clear_faults()
    library.download(photos.url(), dest, files=names, prune=True)
    assert tree(dest) == BLOBS and is_ready(dest)


def test_a_shard_leaves_the_failures_of_another_for_its_retry(photos, dest):
    photos.fail(listed(photos.url(), shard="0/2")[0], status=400, times=1)
    reports = [library.download(photos.url(), dest, shard=f"{k}/2") for k in range(2)]
    assert library.download(photos.url(), dest, files=reports[0].failures_file).downloaded == 1
    assert tree(dest) == BLOBS and is_ready(dest)


def test_a_list_beside_the_failures_is_not_dropped(photos, dest, tmp_path):
    photos.fail(min(BLOBS), status=400, times=1)
    failures = library.download(photos.url(), dest, include="cam0/").failures_file
    more = write_list(tmp_path / "more.txt", [max(BLOBS)])
    with pytest.raises(library.StagerError, match="are staged, but"):
        library.download(photos.url(), dest, files=library.ListFiles(failures, more))
    assert tree(dest)[max(BLOBS)] == BLOBS[max(BLOBS)]


@pytest.mark.parametrize("files", [None, sorted(BLOBS)], ids=["listing", "names"])
def test_a_list_that_was_a_retry_still_follows_its_blob(photos, dest, tmp_path, files):
    def retry(**options):
        return library.download(photos.url(), dest, files=[name], prune=True, **options)

    photos.fail(name := min(BLOBS), status=400, times=1)
    library.download(photos.url(), dest, files=files)
    for data in BLOBS[name], b"newer":
        photos.put(name, data)
        assert retry().files == 1
        assert tree(dest) == BLOBS | {name: data}
    (dest / name).unlink()
    photos.fail(name, stall=True)
    with pytest.raises(library.UnavailableError):
        retry(timeout=0.3)
    photos.clear_faults()
    assert not retry().failed and tree(dest) == BLOBS | {name: b"newer"}
    whole = library.download(photos.url(), tmp_path / "whole", files=files)
    assert library.wait(dest, timeout=0).digest == whole.digest
    photos.delete(name)
    assert [failure.cause for failure in retry().failures] == ["not_found"]


@pytest.mark.parametrize(
    "flags", [{"include": "*"}, {"include": "*", "take": 1}, {"where": "late=1"}]
)
@pytest.mark.parametrize("switch", [False, True])
def test_failed_names_with_a_filter_are_a_new_request(photos, dest, tmp_path, flags, switch):
    photos.fail(late := min(BLOBS), status=400, times=1)
    rows = [f"{name},{int(name == late)}" for name in BLOBS]
    labels = write_list(tmp_path / "labels.csv", ["path,late", *rows])
    assert library.download(photos.url(), dest, files=labels, switch=switch).failed == 1
    files = labels if "where" in flags else [late]
    library.download(photos.url(), dest, files=files, prune=True, switch=switch, **flags)
    assert tree(dest) == {late: BLOBS[late]} and is_ready(dest)


def test_a_retry_does_not_count_on_a_shard_of_other_content(photos, dest):
    photos.put_all({f"{version}/{n}": b"%d" % version for version in (1, 2) for n in range(9)})
    photos.fail("1/*", status=400, times=1)
    failures = library.download(photos.url("1"), dest, shard="0/2").failures_file
    library.download(photos.url("2"), dest, shard="1/2")
    library.download(photos.url("1"), dest, files=failures)
    assert not is_ready(dest)


@pytest.mark.parametrize("naming", [{"column": "file"}, {"name": "{cam}/{path}"}])
def test_a_retry_may_keep_the_flags_of_the_first_list(photos, dest, tmp_path, naming):
    rows = [f"{name},{name.replace('/', ',')},train" for name in BLOBS]
    labels = write_list(tmp_path / "labels.csv", ["file,cam,path,split", *rows])
    flags = naming | {"where": "split=train"}
    photos.fail(max(BLOBS), status=400, times=1)
    failures = library.download(photos.url(), dest, files=labels, **flags).failures_file
    assert library.download(photos.url(), dest, files=failures, **flags).downloaded == 1
    assert listed(dest) == sorted(BLOBS)


@pytest.mark.parametrize("is_corrected", [True, False])
def test_a_copy_of_failures_is_no_new_request_in_a_ready_folder(photos, dest, is_corrected):
    late, options = max(BLOBS), {"allow_missing": 1, "prune": True}
    names = [*sorted(BLOBS)[:-1], late.upper() if is_corrected else late]
    if not is_corrected:
        photos.fail(late, status=400, times=1)
    library.download(photos.url(), dest, files=names, **options)
    failures = (dest / ".stager-failures.jsonl").read_text()
    (copy := dest.parent / "copy.jsonl").write_text(failures.replace(late.upper(), late))
    if not is_corrected:
        library.download(photos.url(), dest, files=copy)
        (dest / late).unlink()
    with pytest.raises(library.StagerError, match="Run the first command again"):
        library.download(photos.url(), dest, files=copy, **options)
    assert tree(dest) == BLOBS


def test_a_replicated_request_that_ended_early_is_not_finished_by_older_failures(
    photos, dest, monkeypatch
):
    def give_up(*_):
        raise library.UnavailableError("The other nodes are away.")

    first, *_, last = sorted(BLOBS)
    photos.fail(last, status=400, times=1)
    failures = library.download(photos.url(), dest, files=[first, last]).failures_file
    with monkeypatch.context() as patch, pytest.raises(library.UnavailableError):
        patch.setattr("stager.peers.joining.launcher_links", lambda options: give_up)
        library.download(photos.url(), dest, files=sorted(BLOBS), replicate=True)
    with pytest.raises(library.StagerError, match="Run the first command again"):
        library.download(photos.url(), dest, files=failures)
    assert not is_ready(dest)


def test_the_failures_of_a_first_switch_make_no_folder_of_their_own(photos, dest):
    photos.fail(min(BLOBS), status=400, times=1)
    failures = library.download(photos.url(), dest, switch=True).failures_file
    with pytest.raises(library.UsageError, match="Run the first command again"):
        library.download(photos.url(), dest, files=failures)
    assert not dest.exists()

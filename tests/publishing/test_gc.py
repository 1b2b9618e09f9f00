"""`datasets delete`, `gc` and `alias`, also beside a publisher and after a kill."""

import asyncio
import os
import pty
import shutil
import signal
import time
from pathlib import Path

import pytest

import stager as library
from stager.publishing import notices
from stager.sources.registry import VERSIONS
from stager.storage.blob_writer import BlobWriter
from stager.storage.folder_writer import FolderWriter
from tests.harness import tree

OLD = {"kept": b"kept", "old": b"old"}
NEW = {"kept": b"kept", "new": b"newer"}


@pytest.fixture
def registry(sim, monkeypatch):
    url = sim.url("reg", permissions="rlwd")
    monkeypatch.setenv("STAGER_REGISTRY", url)
    return url


@pytest.fixture
def publish(write):
    def publish_files(files, name="photos", **options):
        return library.publish(write(files, "-".join(files)), name, progress=False, **options)

    return publish_files


def content(dataset):
    return {item.path: library.cat(dataset, item.path) for item in library.ls(dataset)}


def gc(**options):
    return library.gc_datasets(**{"older_than": 0, "progress": False} | options)


def once_before(monkeypatch, method, prefix, action):
    """Run `action` to its end just before a writer first uses `method` on such a name."""
    pending = [action]
    for writer in (BlobWriter, FolderWriter):

        async def held(self, name, *args, usual=getattr(writer, method)):  # noqa: B008
            if name.startswith(prefix) and pending:
                await asyncio.to_thread(pending.pop())
            return await usual(self, name, *args)

        monkeypatch.setattr(writer, method, held)
    return pending


def test_gc_frees_what_only_deleted_versions_had(any_registry, publish):
    publish(OLD), publish(NEW)
    assert gc().deleted == 0
    assert library.delete_dataset("photos:1", dry_run=True).files == 2
    assert content("photos:1") == OLD
    library.delete_dataset("photos:1")
    with pytest.raises(library.UsageError, match="photos:1 was deleted"):
        content("photos:1")

    young = library.gc_datasets(progress=False)
    assert (young.deleted, young.recent) == (0, 2)
    preview = gc(dry_run=True)
    assert [name.split("/")[0] for name in preview.names] == ["manifests", "objects"]
    assert gc().names == preview.names
    assert (gc().deleted, content("photos:2")) == (0, NEW)


def test_a_number_is_never_used_again(any_registry, publish):
    publish(OLD), publish(NEW)
    library.delete_dataset("photos:2")
    gc()
    assert library.show_dataset("photos").dataset == "photos:1"
    assert publish(NEW).dataset == "photos:3"
    for number in (1, 3):
        library.delete_dataset(f"photos:{number}")
    assert library.list_datasets() == []
    assert publish(OLD).dataset == "photos:4"


def test_a_gap_below_a_deleted_version_is_not_filled(sim, registry, publish):
    publish(OLD)
    publish(NEW)
    sim.delete("reg/versions/photos/1.json")
    library.delete_dataset("photos:2")
    assert publish(NEW).version == 3


@pytest.mark.parametrize("pack", [False, True])
def test_a_subset_keeps_what_it_needs_of_another_dataset(any_registry, publish, tmp_path, pack):
    publish(OLD, pack=pack), publish({"other": b"other"}, pack=pack)
    (tmp_path / "list.txt").write_text("old\n")
    library.register("photos:1", "subset", files=tmp_path / "list.txt", progress=False)
    for number in (1, 2):
        library.delete_dataset(f"photos:{number}")
    assert gc().deleted == 4  # two manifests, and two objects or a pack with its index
    assert (content("subset:1"), library.cat("subset:1/labels")) == ({"old": b"old"}, b"old\n")


def test_gc_leaves_strangers_alone_and_stops_at_what_it_cannot_read(sim, registry, publish):
    publish(OLD), publish(NEW)
    sim.put_all({"reg/objects/photos/README": b"mine", "reg/notes.txt": b"mine"})
    sim.put(f"reg/objects/ab/cd/{'abcd' * 16}", b"git-lfs")
    assert gc().deleted == 0
    library.delete_dataset("photos:1")
    sim.put("reg/versions/other/1.json", b'{"format": "stager-registry", "layout": 99}')
    before = sim.names()
    with pytest.raises(library.UsageError, match="Upgrade"):
        gc()
    assert sim.names() == before


@pytest.mark.parametrize("pack", [False, True])
@pytest.mark.parametrize("moment", [notices.INTENTS, VERSIONS])
def test_a_whole_gc_runs_while_a_publisher_reuses_garbage(
    any_registry, publish, monkeypatch, moment, pack
):
    publish(OLD, pack=pack)
    library.delete_dataset("photos:1")
    pending = once_before(monkeypatch, "create", moment, gc)
    assert content(publish(OLD | NEW, pack=pack).dataset) == OLD | NEW
    assert not pending


@pytest.mark.parametrize("pack", [False, True])
@pytest.mark.parametrize(("method", "moment"), [("create", notices.SWEEPS), ("delete", "")])
def test_a_whole_publish_runs_while_gc_is_about_to_delete(
    any_registry, publish, monkeypatch, method, moment, pack
):
    publish(OLD, pack=pack)
    library.delete_dataset("photos:1")
    time.sleep(0.02)  # a folder's ETags come from its clock
    pending = once_before(monkeypatch, method, moment, lambda: publish(OLD, pack=pack))
    gc(concurrency=1)
    assert not pending
    assert content("photos:2") == OLD


def test_a_subset_of_what_is_collected_meanwhile_makes_no_version(registry, publish, monkeypatch):
    publish(OLD)
    once_before(
        monkeypatch, "create", notices.INTENTS, lambda: (library.delete_dataset("photos:1"), gc())
    )
    with pytest.raises(library.StagerError, match="deleted"):
        library.register("photos:1", "subset", progress=False)
    assert library.list_datasets() == []


def test_what_a_killed_gc_and_a_killed_publisher_leave_is_cleared(
    sim, registry, publish, monkeypatch
):
    def die():
        raise library.UnavailableError("killed")

    publish(OLD)
    library.delete_dataset("photos:1")
    for method, moment, work in ("delete", "", gc), ("create", "versions/", lambda: publish(NEW)):
        with monkeypatch.context() as patch, pytest.raises(library.UnavailableError):
            once_before(patch, method, moment, die)
            work()
    assert sum("/notices/" in name for name in sim.names()) == 2
    monkeypatch.setattr(notices, "INTENT_SECONDS", -5)
    gc()
    assert sim.names() == ["reg/versions/photos/1.json"]


@pytest.mark.parametrize("moment", ["reg/notices/gc/*", "reg/manifests/*", "reg/objects/*"])
def test_a_publisher_reuses_what_a_gc_was_deleting_at_sigkill(
    stager, sim, registry, publish, moment
):
    publish(OLD)
    library.delete_dataset("photos:1")
    sim.fail(moment, on="delete", stall=True, callback=lambda _: running.kill())
    running = stager.start("datasets", "gc", "--yes", "--older-than", "0")
    running.finish(code=-signal.SIGKILL)
    sim.clear_faults()
    assert publish(OLD).version == 2
    gc()
    assert content("photos:2") == OLD
    assert sim.names("reg/notices/") == []


@pytest.mark.parametrize("link", ["versions", "versions/photos", "versions/photos/1.json"])
def test_records_behind_a_link_that_is_away_are_not_taken_for_gone(publish, tmp_path, link):
    folder = tmp_path / "registry"
    publish(OLD, registry=folder)
    (folder / link).rename(tmp_path / "elsewhere")
    (folder / link).symlink_to(tmp_path / "not-mounted")
    with pytest.raises(library.UsageError, match="cannot follow"):
        gc(registry=folder)
    (tmp_path / "elsewhere").rename(tmp_path / "not-mounted")
    assert gc(registry=folder).deleted == 0
    assert library.cat("photos:1", "old", registry=folder) == b"old"


def test_an_alias_moves_and_guards_its_version(any_registry, publish, tmp_path):
    publish(OLD, "photos.v2"), publish(NEW, "photos.v2")
    library.alias_dataset("photos.v2:1", "prod")
    assert library.download("photos.v2:prod", tmp_path / "dest").dataset == "photos.v2:1"
    assert tree(tmp_path / "dest") == OLD
    assert library.alias_dataset("photos.v2:latest", "prod").previous == "photos.v2:1"
    assert [version.aliases for version in library.list_datasets()] == [[], ["prod"]]
    with pytest.raises(library.UsageError, match=r"in use as photos\.v2:prod"):
        library.delete_dataset("photos.v2:2")
    library.alias_dataset("photos.v2:2", "prod", remove=True)
    library.delete_dataset("photos.v2:2")
    for dataset, alias in ("1", "latest"), ("1", "7"), ("1", "../x"), ("2", "a"), ("prod", "a"):
        with pytest.raises(library.UsageError):
            library.alias_dataset(f"photos.v2:{dataset}", alias)


def test_the_commands_ask_first(stager, registry, publish):
    publish(OLD)
    assert "--yes" in stager("datasets", "delete", "photos:1", code=2).stderr
    for answer, code in (b"n\n", 1), (b"y\n", 0):
        assert content("photos:1") == OLD
        ours, theirs = pty.openpty()
        os.write(ours, answer)
        stager.start("datasets", "delete", "photos:1", stdin=theirs).finish(code)
        os.close(ours), os.close(theirs)
    assert "--yes" in stager("datasets", "gc", "--older-than", 0, code=2).stderr
    assert stager("datasets", "gc", "--older-than", 0, "--yes", "--json").json["deleted"] == 3


def test_gc_deletes_on_azurite_with_an_account_key(container, publish):
    options = {
        "registry": f"az://{container.name}/reg",
        "storage_options": {"connection_string": container.connection_string},
    }
    publish(OLD | {"empty": b""}, **options)
    library.delete_dataset("photos:1", **options)
    assert gc(**options).deleted == 4
    assert [blob.name for blob in container.client.list_blobs()] == ["reg/versions/photos/1.json"]


def test_gc_goes_past_a_lease_and_a_snapshot_and_names_them(container, publish):
    registry = container.sas_url("rlwd")
    publish(OLD, registry=registry)
    library.delete_dataset("photos:1", registry=registry)
    blobs = container.client.list_blob_names(name_starts_with="objects/")
    leased, with_snapshot = map(container.client.get_blob_client, blobs)
    leased.acquire_lease(), with_snapshot.create_snapshot()
    report = gc(registry=registry)
    details = {failure.path: failure.detail for failure in report.failures}
    assert (report.deleted, report.kept_by) == (1, None)
    assert "holds a lease" in details[leased.blob_name]
    assert "has snapshots" in details[with_snapshot.blob_name]
    assert publish(OLD, registry=registry).uploaded == 0


@pytest.mark.parametrize("kept_by", ["versioning", "soft delete"])
def test_gc_says_what_storage_keeps(stager, sim, registry, publish, kept_by):
    sim.configure(versioning=kept_by == "versioning")
    if kept_by == "soft delete":
        sim.fail(on="delete", headers={"x-ms-delete-type-permanent": "false"})
    publish(OLD)
    library.delete_dataset("photos:1")
    result = stager("datasets", "gc", "--older-than", 0, "--yes")
    assert f"frees no space yet: the account has {kept_by}" in result.stderr


def test_ages_are_by_storages_clock_on_every_page(sim, registry, publish):
    sim.configure(clock_offset=-600, page_size=1)
    publish({str(n): b"%d" % n for n in range(20)})
    library.delete_dataset("photos:1")
    assert gc(older_than=300).recent == 21
    sim.configure(clock_offset=0)
    assert gc(older_than=300).deleted == 21


def test_gc_names_its_rule_for_unfinished_files(stager, write):
    folder = write({f"incoming/{'0' * 24}": b"half"})
    result = stager("datasets", "gc", "--older-than", 0, "--yes", "--registry", folder)
    assert "12 hours" in result.stderr
    assert "--older-than" not in result.stderr


def test_stored_aliases_deletions_and_notices_are_still_read(tmp_path):
    data, registry = Path(__file__).with_name("data"), tmp_path / "registry"
    for part in ("layout-1", "cleanup-1"):
        shutil.copytree(data / part, registry, dirs_exist_ok=True)
    (version,) = library.list_datasets(registry=registry)
    assert (version.dataset, version.aliases) == ("sample:1", ["prod"])
    assert gc(registry=registry).deleted == 0
    assert not list(registry.glob("notices/gc/*"))


def test_a_version_whose_record_is_listed_but_not_found_loses_nothing(sim, registry, publish):
    publish(OLD)
    sim.fail(f"reg/{VERSIONS}*", status=404, times=1)
    with pytest.raises(library.UnavailableError, match="is listed, but cannot be read"):
        gc()
    assert content("photos:1") == OLD


def test_a_registry_whose_records_are_yet_to_be_copied_is_left_alone(write, tmp_path):
    library.publish(write(OLD), "photos", registry=(folder := tmp_path / "registry"))
    library.alias_dataset("photos:1", "prod", registry=folder)
    shutil.rmtree(folder / VERSIONS)
    before = tree(folder)
    with pytest.raises(library.UsageError, match="photos:1 has an alias but no record"):
        gc(registry=folder)
    assert tree(folder) == before


def test_a_registry_that_is_being_moved_with_its_times_is_left_alone(write, tmp_path, monkeypatch):
    library.publish(write(OLD), "photos", registry=(folder := tmp_path / "registry"))
    shutil.rmtree(folder / VERSIONS)
    for path in folder.rglob("*"):
        os.utime(path, (1e9, 1e9))
    before = tree(folder)
    assert library.gc_datasets(registry=folder).recent == len(OLD) + 1
    assert tree(folder) == before
    monkeypatch.setattr(time, "time", lambda later=time.time() + 2 * 86400: later)  # noqa: B008
    assert library.gc_datasets(registry=folder).deleted == len(OLD) + 1


def test_a_strangers_file_among_the_notices_stops_nothing(sim, registry, publish):
    strays = [f"reg/{folder}.DS_Store" for folder in (notices.SWEEPS, notices.INTENTS)]
    sim.put_all(dict.fromkeys(strays, b"\0"))
    publish(OLD)
    assert gc().versions == 1
    assert sim.names("reg/notices/") == strays

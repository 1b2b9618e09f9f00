"""Publishers that are refused, cut off, killed, or not alone."""

import hashlib
import random
import re
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import stager as library
from stager.storage.content import BLOCK_SIZE
from tests.harness import tree, wait_until

FILES = {f"d{n % 3}/f{n}": b"content %d" % n for n in range(12)}
LARGE = random.Random(1).randbytes(3 * BLOCK_SIZE)


def publish_at_once(folders, **options):
    start = threading.Barrier(len(folders))

    def publish(folder):
        start.wait()
        return library.publish(folder, "photos", progress=False, **options)

    with ThreadPoolExecutor(len(folders)) as pool:
        return list(pool.map(publish, folders))


@pytest.mark.parametrize("place", ["azurite", "folder"])
def test_publishers_at_once_get_different_versions(place, request, write, tmp_path):
    registry = tmp_path / "registry"
    if place == "azurite":
        registry = request.getfixturevalue("container").sas_url("rlw")
    folders = [write(FILES | {"own": b"%d" % n}, f"folder{n}") for n in range(4)]
    results = publish_at_once(folders, registry=registry)
    assert sorted(result.version for result in results) == [1, 2, 3, 4]
    for folder, result in zip(folders, results, strict=True):
        library.download(result.dataset, tmp_path / "out", registry=registry)
        assert tree(tmp_path / "out") == tree(folder)


def test_a_number_taken_at_the_last_moment_is_not_overwritten(registry, sim, write):
    library.publish(write({"x": b"theirs"}, "theirs"), "other")
    theirs = sim.content("reg/versions/other/1.json")
    sim.fail("reg/versions/*", on="put", times=1, callback=lambda put: sim.put(put.name, theirs))
    assert library.publish(write(FILES), "photos").dataset == "photos:2"
    assert sim.content("reg/versions/photos/1.json") == theirs


def test_publishers_of_the_same_large_file_share_one_version(registry, write, tmp_path):
    folder = write({"big": LARGE})
    assert {result.dataset for result in publish_at_once([folder] * 2)} == {"photos:1"}
    library.download("photos:1", tmp_path / "out")
    assert tree(tmp_path / "out") == {"big": LARGE}


@pytest.mark.parametrize(("step", "skip"), [("objects", 5), ("manifests", 0), ("versions", 0)])
def test_a_killed_publisher_leaves_no_version_and_the_next_resumes(
    stager, registry, sim, write, tmp_path, step, skip
):
    folder = write(FILES)
    refusal = sim.fail(f"reg/{step}/*", on="put", skip=skip, status=503)
    publisher = stager.start("publish", folder, "photos")
    wait_until(lambda: refusal.hits)
    publisher.kill_group()
    sim.stop_listening()  # its last requests may lie unread
    wait_until(lambda: not sim.stats.in_flight)
    sim.clear_faults()
    sim.listen()
    assert library.list_datasets() == []
    stored = len(sim.names("reg/objects/"))
    assert stored == (skip or len(FILES))
    result = library.publish(folder, "photos")
    assert (result.dataset, result.uploaded) == ("photos:1", len(FILES) - stored)
    library.download("photos:1", tmp_path / "out")
    assert tree(tmp_path / "out") == FILES


def test_a_large_file_resumes_from_its_blocks(registry, sim, write, tmp_path):
    folder = write({"big": LARGE})
    sim.fail("reg/objects/*", on="put", skip=2, status=400)
    with pytest.raises(library.StagerError, match=r"Could not upload .*big"):
        library.publish(folder, "photos")
    sim.clear_faults()
    sim.reset_stats()
    library.publish(folder, "photos")
    assert [request.query.get("comp") for request in sim.log].count("block") == 1
    library.download("photos:1", tmp_path / "out")
    assert tree(tmp_path / "out") == {"big": LARGE}


def test_lost_answers_make_one_version(registry, sim, write):
    sim.fail(on="put", reset=True, times=1, per_name=True)
    result = library.publish(write(FILES), "photos")
    assert (result.dataset, result.new) == ("photos:1", True)
    assert sim.names("reg/versions/") == ["reg/versions/photos/1.json"]


def test_the_engine_alone_retries_and_counts(registry, sim, write):
    sim.fail(on="put", status=503, times=2)
    sim.fail(on="put", status=500, times=1)
    sim.fail(on="put", status=400, code="Md5Mismatch", times=1)
    result = library.publish(write(FILES), "photos", concurrency=3)
    assert (result.requests, result.throttled) == (sim.stats.requests, 2)
    assert sim.stats.peak_in_flight <= 3


def test_a_redirect_is_not_followed(registry, sim, simulate, write):
    elsewhere = simulate()
    sim.fail(on="put", redirect=elsewhere.url("x"))
    with pytest.raises(library.StagerError, match="Redirects are never followed"):
        library.publish(write(FILES), "photos")
    assert elsewhere.stats.requests == 0


def test_a_sas_that_cannot_write_is_named_but_not_shown(stager, sim, write):
    url = sim.url("reg", permissions="rl")
    result = stager("publish", write(FILES), "photos", "--registry", url, "--json", code=3)
    assert "write permission" in result.json["error"]
    assert "sig=" not in result.stdout + result.stderr


@pytest.mark.parametrize("data", [b"small", LARGE], ids=["small", "large"])
def test_a_file_edited_after_it_was_hashed_is_never_stored(registry, sim, write, data):
    folder = write({"a": b"goes first", "b": data})
    edit = {"b": data[:-1] + b"!"}
    sim.fail("reg/objects/*", on="put", times=1, callback=lambda _: write(edit))
    with pytest.raises(library.UsageError, match="b changed while"):
        library.publish(folder, "photos", concurrency=1)
    for name in sim.names():
        assert name.endswith(hashlib.sha256(sim.content(name)).hexdigest())


def test_blocks_that_a_delete_has_dropped_are_sent_again(registry, sim, write):
    def collect(request):
        sim.put(request.name, b"garbage"), sim.delete(request.name)

    dropped = sim.fail("reg/objects/*", on="put", skip=3, times=1, callback=collect)
    library.publish(write({"big": LARGE}), "photos")
    assert [request.query.get("comp") for request in sim.log].count("block") == 6
    assert (dropped.hits, library.cat("photos:1", "big")) == (1, LARGE)


@pytest.mark.root
def test_a_full_folder_registry_keeps_no_partial_file(stager, write, tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=12m", "tmpfs", disk], check=True)
    try:
        folder = write({str(n): LARGE[n:] for n in range(3)})
        result = stager("publish", folder, "photos", "--registry", disk, code=4)
        assert ("No space left" in result.stderr, tree(disk)) == (True, {})
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)


def damage(sim, folder, suffix, how):
    """Of the one object, pack or manifest whose name matches `suffix`."""
    if folder.exists():
        (path,) = [path for path in folder.rglob("*") if re.search(suffix, str(path))]
        path.chmod(0o644)
        path.write_bytes(path.read_bytes()[::-1])
        return
    (name,) = [name for name in sim.names() if re.search(suffix, name)]
    if how == "archived":
        sim.put(name, sim.content(name), tier="Archive")
    else:
        sim.put(name, sim.content(name)[::-1], md5=how == "rewritten")


@pytest.mark.parametrize("suffix", [r"/[0-9a-f]{64}$", r"\.tar$", r"\.stager$"])
@pytest.mark.parametrize("how", ["rewritten", "without MD5", "archived", "in a folder"])
def test_what_is_damaged_or_archived_is_stored_again(registry, sim, write, tmp_path, suffix, how):
    place = tmp_path / "registry"
    options = {"registry": place if how == "in a folder" else registry}
    folder = write({"a": b"content"})
    library.publish(folder, "photos", pack="tar" in suffix, **options)
    damage(sim, place, suffix, how)
    library.publish(folder, "photos", pack="tar" in suffix, **options)
    assert library.cat("photos:1", "a", **options) == b"content"


@pytest.mark.parametrize("is_damaged", [False, True])
def test_a_pack_whose_index_has_no_md5_is_read_once(registry, sim, write, is_damaged):
    library.publish(write(FILES), "photos", pack=True)
    index, _ = sim.names("reg/objects/")
    whole = sim.content(index)
    sim.put(index, re.sub(rb'"md5":"[^"]*",', b"", whole))
    if is_damaged:
        damage(sim, write({}, "absent"), r"\.tar$", "rewritten")
    made = library.publish(write({"new": b"1"}), "photos", pack=True)
    assert (made.uploaded, sim.content(index) == whole) == (13 if is_damaged else 1, not is_damaged)
    assert library.cat("photos:2", "d0/f0") == FILES["d0/f0"]


def test_an_archived_object_that_storage_will_not_replace_is_named(container, write):
    registry = container.sas_url("rlwd")
    library.publish(write({"a": b"content"}), "photos", registry=registry)
    (name,) = container.client.list_blob_names(name_starts_with="objects/")
    container.client.get_blob_client(name).set_standard_blob_tier("Archive")
    with pytest.raises(library.StagerError, match=f"{name}.*Rehydrate or delete it"):
        library.publish(write({"new": b"1"}), "photos", registry=registry)


def test_a_stale_md5_at_the_source_does_not_stand_for_content(registry, sim):
    md5 = sim.put("source/a", b"old").md5
    library.publish(sim.url("source"), "photos", pack=True)
    sim.put("source/a", b"new").md5 = md5
    with pytest.raises(library.StagerError, match="MD5"):
        library.publish(sim.url("source"), "photos", pack=True)

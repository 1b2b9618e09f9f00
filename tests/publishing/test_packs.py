import io
import json
import random
import subprocess
import tarfile

import pytest

import stager as library
from stager.publishing import packs
from stager.simulator import GeneratedBlobs
from stager.staging import plan
from stager.storage.content import BLOCK_SIZE
from stager.units import KIB, MIB
from tests.harness import folders, tree, wait_until

QUIET = {"progress": False}
ODD = {"empty": b"", "é/" + "long" * 50 + ".txt": b"pax", "a b/#%?.x": b"odd", "z": b""}


def files(count, size=2 * KIB, seed=0):
    chance = random.Random(seed)
    return {f"c{n * 10 // count}/{n:05}.jpg": chance.randbytes(size) for n in range(count)}


def packs_in(sim):
    return [name for name in sim.names("reg/objects/") if name.endswith(".tar")]


def pack_gets(sim):
    return [r for r in sim.log if r.kind == "get" and r.name.endswith(".tar")]


@pytest.fixture
def small_packs(monkeypatch):
    monkeypatch.setattr(packs, "PACK_SIZE", 256 * KIB)
    monkeypatch.setattr(packs, "_SAMPLE_ROOM", 16 * KIB)


def test_a_packed_version_comes_back_whole(stager, any_registry, write, tmp_path):
    given = files(300) | ODD | {"large": random.Random(1).randbytes(MIB + 1)}
    made = stager("publish", write(given), "photos", "--pack", "--json").json
    assert (made["packed"], made["files"], made["uploaded"]) == (True, 305, 305)
    report = stager("download", "photos:1", tmp_path / "dest", "--json").json
    folders.assert_staged(tmp_path / "dest", given)
    assert report["requests"] <= 6
    assert stager("download", "photos:1", tmp_path / "dest", "--json").json["downloaded"] == 0
    assert stager("verify", tmp_path / "dest", "--json").json["without_md5"] == 0


def test_a_pack_is_a_plain_tar_of_a_fixed_size(registry, sim, write, tmp_path, small_packs):
    given = {
        f"{n:03}.{kind}": bytes([n]) * 3000 for n in range(90) for kind in ("cls", "jpg", "x.y")
    }
    library.publish(write(given | ODD), "photos", pack=True, **QUIET)
    (out := tmp_path / "out").mkdir()
    homes = {}
    for name in packs_in(sim):
        data = sim.content(name)
        assert len(data) <= 256 * KIB
        done = subprocess.run(["tar", "-xC", out], input=data, capture_output=True, check=True)
        assert not done.stderr
        with tarfile.open(fileobj=io.BytesIO(data)) as archive:
            members = archive.getnames()
        for member in members:
            assert homes.setdefault(member.partition(".")[0], name) == name, "a sample is split"
    assert len(packs_in(sim)) >= 4
    assert tree(out) == given | ODD


def test_the_formats_are_newer_only_where_there_are_packs(registry, sim, write, tmp_path):
    def versions(name):
        record = json.loads(sim.content(f"reg/versions/{name}/1.json"))
        (manifest,) = sim.names(f"reg/manifests/{name}/")
        return record["layout"], int(sim.content(manifest).partition(b'"version":')[2][:1])

    folder = write({"small": b"1", "large": bytes(MIB + 1)})
    library.publish(folder, "packed", pack=True, **QUIET)
    library.publish(folder, "plain", **QUIET)
    library.publish(folder, "large", pack=True, include="large", **QUIET)
    library.register("packed:1", "part", include="small", **QUIET)
    library.register("packed:1", "rest", include="large", **QUIET)
    assert list(map(versions, ["packed", "part"])) == [(2, 2)] * 2
    assert list(map(versions, ["plain", "large", "rest"])) == [(1, 1)] * 3
    assert library.diff_datasets("plain:1", "packed:1").unchanged == 2
    library.download("part:1", tmp_path / "part", **QUIET)
    assert tree(tmp_path / "part") == {"small": b"1"}


def test_the_next_version_uploads_and_fetches_only_what_changed(
    registry, sim, write, tmp_path, small_packs
):
    first = files(400)
    library.publish(write(first), "photos", pack=True, **QUIET)
    library.download("photos:1", tmp_path / "dest", **QUIET)
    assert not library.publish(write(first), "photos", pack=True, **QUIET).new
    changes = {"c3/00130.jpg": bytes(2 * KIB), "c0/000.jpg": b"new"}
    before = packs_in(sim)
    made = library.publish(write(changes), "photos", pack=True, **QUIET)
    assert (made.uploaded, len(packs_in(sim))) == (2, len(before) + 1)
    difference = library.diff_datasets("photos:1", "photos:2")
    assert (difference.added, difference.changed) == (["c0/000.jpg"], ["c3/00130.jpg"])
    assert library.download("photos:2", tmp_path / "dest", **QUIET).downloaded == 2
    assert tree(tmp_path / "dest") == first | changes
    library.download("photos:1", tmp_path / "old", **QUIET)
    assert tree(tmp_path / "old") == first


@pytest.mark.parametrize("pack", [True, False])
def test_a_subset_in_storage_is_frozen(stager, any_registry, sim, tmp_path, pack):
    given = files(40) | {"large": random.Random(2).randbytes(BLOCK_SIZE + 5), "empty": b""}
    sim.put_all({f"raw/{name}": data for name, data in given.items()}, md5=False)
    sim.put("raw/unwanted", b"x")
    labels = folders.write_list(tmp_path / "labels.txt", reversed(given))
    stager("publish", sim.url("raw"), "frozen", "--files", labels, *(["--pack"] if pack else []))
    for name in sim.names("raw/"):
        sim.delete(name)
    library.download("frozen:1", tmp_path / "dest", **QUIET)
    assert tree(tmp_path / "dest") == given
    assert library.show_dataset("frozen:1").labels == "labels.txt"
    library.publish("frozen:1", "again", pack=True, take=5, **QUIET)
    library.download("again:1", tmp_path / "again", **QUIET)
    assert tree(tmp_path / "again") == dict(list(reversed(given.items()))[:5])


def test_a_publish_that_was_cut_short_reads_and_sends_only_the_rest(registry, sim, small_packs):
    sim.generate(GeneratedBlobs(600, 2 * KIB, prefix="raw/"))
    sim.fail("reg/objects/*.tar", on="put", skip=4, status=400)
    with pytest.raises(library.StagerError):
        library.publish(sim.url("raw"), "photos", pack=True, concurrency=1, **QUIET)
    indexes = [name for name in sim.names("reg/objects/") if name.endswith(".json")]
    kept = sum(len(json.loads(sim.content(name))["files"]) for name in indexes)
    sim.clear_faults()
    sim.reset_stats()
    made = library.publish(sim.url("raw"), "photos", pack=True, **QUIET)
    reads = [r for r in sim.log if r.kind == "get" and r.name.startswith("raw/")]
    assert 0 < len(reads) == made.uploaded == 600 - kept < 600


def test_a_missing_name_makes_no_version(stager, registry, sim, tmp_path):
    sim.put("raw/a", b"a")
    labels = folders.write_list(tmp_path / "labels.txt", ["a", "b"])
    result = stager("publish", sim.url("raw"), "photos", "--files", labels, "--pack", code=1)
    assert "'b' (row 2)" in result.stderr
    assert not sim.names("reg/versions/")


@pytest.mark.parametrize("pack", [True, False])
@pytest.mark.parametrize("local", [True, False])
def test_files_that_are_rewritten_together_make_no_version(registry, sim, write, pack, local):
    def rewrite(_request, data=b"new"):
        write({"a": data, "b": data})
        sim.put_all({"raw/a": data, "raw/b": data})

    rewrite(None, b"old")
    source = write({}) if local else sim.url("raw")
    # Once the bytes of both are on their way, only a second look can tell.
    sim.fail("reg/objects/*", on="put", times=1, callback=rewrite)
    with pytest.raises(library.UsageError, match="changed while it was being published"):
        library.publish(source, "photos", pack=pack, **QUIET)
    assert not sim.names("reg/versions/")


@pytest.fixture
def published(registry, sim, write):
    """2,000 files of 2 KiB in one pack."""
    given = files(2000)
    library.publish(write(given), "photos", pack=True, **QUIET)
    sim.reset_stats()
    return given


@pytest.mark.parametrize(
    ("selection", "count", "most_requests", "most_bytes"),
    [
        ({}, 2000, 20, 1.3),
        ({"sample": 1000}, 1000, 50, 2.7),
        ({"sample": 20}, 20, 20, 2),
        ({"include": "c3/"}, 200, 1, 1.3),
        ({"shard": "1/2"}, 1000, 40, 2.6),
        ({"files": random.Random(0).sample(list(files(2000, 0)), 1000)}, 1000, 50, 2.7),
    ],
)
def test_a_selection_shares_its_requests(
    published, sim, tmp_path, selection, count, most_requests, most_bytes
):
    report = library.download("photos:1", tmp_path / "dest", **selection, **QUIET)
    staged = tree(tmp_path / "dest")
    assert len(staged) == count and staged.items() <= published.items()
    assert len(pack_gets(sim)) <= most_requests
    assert report.bytes <= most_bytes * count * 2 * KIB


def test_a_version_in_another_order_than_its_packs_shares_its_requests(
    registry, sim, write, tmp_path, small_packs, monkeypatch
):
    monkeypatch.setattr(plan, "_SPREAD_WINDOW", 1000)  # in place of a larger dataset
    given = files(3000, 100)
    library.publish(write(given), "photos", pack=True, **QUIET)
    shuffled = random.Random(0).sample(list(given), len(given))
    library.register("photos:1", "shuffled", files=shuffled, **QUIET)
    sim.reset_stats()
    library.download("shuffled:1", tmp_path / "dest", **QUIET)
    assert tree(tmp_path / "dest") == given
    assert len(pack_gets(sim)) == len(packs_in(sim))


@pytest.mark.parametrize("damage", [(b",512,", b",513,"), (b"]]", b"")])
def test_a_damaged_pack_index_is_not_believed_and_is_written_again(
    registry, sim, write, tmp_path, damage
):
    folder = write(files(5))
    library.publish(folder, "photos", pack=True, **QUIET)
    (index,) = [name for name in sim.names("reg/objects/") if name.endswith(".json")]
    sim.put(index, sim.content(index).replace(*damage))
    assert not library.publish(folder, "photos", pack=True, **QUIET).new
    assert library.publish(write({"new": b"1"}), "photos", pack=True, **QUIET).uploaded == 1


def test_a_damaged_byte_fails_only_its_own_file(published, sim, tmp_path):
    (name,) = packs_in(sim)
    data = bytearray(sim.content(name))
    data[data.index(published["c2/00500.jpg"]) + 7] ^= 1
    sim.put(name, bytes(data))
    report = library.download("photos:1", tmp_path / "dest", **QUIET)
    assert [failure[::2] for failure in report.failures] == [("c2/00500.jpg", "checksum")]
    del published["c2/00500.jpg"]
    assert tree(tmp_path / "dest") == published


@pytest.mark.parametrize("fault", [{"cut": True}, {"corrupt": True}, {"chunked": True}])
def test_a_run_goes_on_from_where_it_broke(published, sim, tmp_path, fault):
    sim.fail("*.tar", times=2, at=1_000_000 if "chunked" not in fault else None, **fault)
    report = library.download("photos:1", tmp_path / "dest", **QUIET)
    folders.assert_staged(tmp_path / "dest", published)
    assert report.bytes < 1.05 * len(sim.content(packs_in(sim)[0]))


def test_a_killed_download_resumes_in_mid_pack(stager, published, sim, tmp_path):
    dest = tmp_path / "dest"
    sim.fail("*.tar", stall=True, at=3 * MIB, times=1)
    sim.fail("*.tar", stall=True, at=0)
    run = stager.start("download", "photos:1", dest)
    wait_until(lambda: any(dest.glob("c4/[!.]*")))
    run.kill_group()
    landed = tree(dest)
    assert 800 <= len(landed) < 2000 and landed.items() <= published.items()
    sim.clear_faults()
    assert library.download("photos:1", dest, **QUIET).downloaded == 2000 - len(landed)
    folders.assert_staged(dest, published)


@pytest.mark.parametrize("cut", [0, 2 * MIB])
def test_a_lost_or_shortened_pack_fails_its_files_by_name(published, sim, tmp_path, cut):
    (name,) = packs_in(sim)
    sim.put(name, sim.content(name)[:cut]) if cut else sim.delete(name)
    report = library.download("photos:1", tmp_path / "dest", allow_missing="100%", **QUIET)
    staged = tree(tmp_path / "dest")
    assert staged.items() <= published.items() and bool(staged) == bool(cut)
    assert {failure.path for failure in report.failures} == published.keys() - staged.keys()
    assert not [name for name in folders.leftovers(tmp_path / "dest") if "tmp" in name]


def test_a_name_that_is_in_the_way_fails_alone(published, tmp_path):
    (tmp_path / "dest/c0/00003.jpg/x").mkdir(parents=True)
    report = library.download("photos:1", tmp_path / "dest", processes=2, **QUIET)
    assert [failure[::2] for failure in report.failures] == [("c0/00003.jpg", "collision")]
    assert report.downloaded == 1999


def test_inspect_says_when_packing_would_help(stager, published, write):
    result = stager("inspect", write({}))
    assert "2,000 small files take a request each, and would take about 1 " in result.stdout
    assert library.inspect("photos:1", **QUIET).packing is None


def test_a_newer_index_is_refused_and_left_alone(registry, sim, write):
    library.publish(folder := write({"a": b"1", "b": b"2"}), "photos", pack=True)
    (index,) = (name for name in sim.names("reg/objects/") if name.endswith(".json"))
    sim.put(index, newer := b'{"version": 7}')
    with pytest.raises(library.UsageError, match="format version 7"):
        library.publish(folder, "photos", pack=True)
    assert sim.content(index) == newer

"""Downloading what a manifest pins, and sharding every kind of source."""

import pytest

import stager as library
from stager.simulator import GeneratedBlobs
from tests.harness import tree

BLOBS = {"a.jpg": b"first", "d/b.jpg": b"second", "d/c.jpg": b""}


@pytest.fixture
def pinned(sim, tmp_path):
    sim.configure(anonymous=True)
    sim.put_all(BLOBS)
    library.manifest(sim.url(), tmp_path / "m.stager")
    sim.reset_stats()
    return tmp_path / "m.stager"


def test_stages_only_what_was_pinned_and_a_rerun_needs_no_storage(stager, sim, pinned, tmp_path):
    sim.put("later.jpg", b"added since")
    stager("download", pinned, tmp_path / "dest")
    assert tree(tmp_path / "dest") == BLOBS
    assert sim.stats.requests == sim.stats.get == 3
    sim.stop_listening()
    again = stager("download", pinned, tmp_path / "dest", "--json").json
    assert (again["skipped"], again["requests"]) == (3, 0)


def test_the_sas_of_a_manifests_url_serves_its_files(stager, sim, pinned, tmp_path):
    sim.configure(anonymous=False)
    sim.put("sets/m.stager", pinned.read_bytes())
    stager("download", sim.url("sets/m.stager", permissions="r"), tmp_path / "dest")
    assert tree(tmp_path / "dest") == BLOBS


def test_a_list_picks_from_a_manifest(stager, sim, pinned, tmp_path):
    sim.put("later.jpg", b"added since")
    text = "d\\b.jpg\nlater.jpg\nd/b.jpg\n"
    result = stager("download", pinned, tmp_path / "dest", "--files", "-", input=text, code=1)
    assert tree(tmp_path / "dest") == {"d/b.jpg": b"second"}
    assert "no such name" in result.stderr and "later.jpg (row 2)" in result.stderr
    assert sim.stats.requests == 1


def test_a_long_list_keeps_its_order_and_can_be_read_from_a_manifest(simulate, tmp_path):
    blobs = GeneratedBlobs(5000)
    url, names = simulate(blobs).url(), list(blobs.names())[:100:-1]
    whole = library.manifest(url, tmp_path / "m.stager").path
    picked = library.manifest(whole, tmp_path / "a.stager", files=iter(names))
    assert picked.requests == 0
    assert picked.digest == library.manifest(url, tmp_path / "b.stager", files=names).digest


@pytest.mark.parametrize("at", [None, 250], ids=["cut short", "altered"])
def test_a_damaged_manifest_is_refused_before_any_request(stager, sim, pinned, tmp_path, at):
    data = pinned.read_bytes()
    pinned.write_bytes(data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :] if at else data[:-9])
    assert "damaged" in stager("download", pinned, tmp_path / "dest", code=2).stderr
    assert sim.stats.requests == 0


def test_a_blob_that_changed_is_a_named_failure(stager, sim, pinned, tmp_path):
    sim.put("a.jpg", b"FIRST")
    result = stager("download", pinned, tmp_path / "dest", code=1)
    assert "changed since it was pinned" in result.stderr and "a.jpg" in result.stderr
    assert list(tree(tmp_path / "dest")) == ["d/b.jpg", "d/c.jpg"]


def test_a_changed_or_deleted_blob_is_fetched_by_its_version(stager, simulate, tmp_path):
    sim = simulate(versioning=True, anonymous=True)
    sim.put_all(BLOBS)
    library.manifest(sim.url(), tmp_path / "m.stager", files=list(BLOBS))
    sim.put_all({"a.jpg": b"FIRST", "d/c.jpg": b"no longer empty"})
    sim.delete("d/b.jpg")
    stager("download", tmp_path / "m.stager", tmp_path / "dest")
    assert tree(tmp_path / "dest") == BLOBS


@pytest.mark.parametrize("kind", ["list", "prefix", "manifest"])
def test_shards_are_disjoint_complete_and_even(stager, simulate, tmp_path, kind):
    blobs = GeneratedBlobs(100, size=(1, 9000), per_folder=25)
    source, flags = simulate(blobs, anonymous=True).url(), ["--files", "-"] * (kind == "list")
    if kind == "manifest":
        source = library.manifest(source, tmp_path / "m.stager").path
    text = "\n".join(blobs.names())
    for k in range(2):
        stager("download", source, tmp_path / str(k), "--shard", f"{k}/2", *flags, input=text)
    first, second = (tree(tmp_path / str(k)) for k in range(2))
    assert len(first) + len(second) == 100
    assert abs(len(first) - 50) <= (10 if kind == "prefix" else 0)  # a listing is dealt by name
    assert first | second == {name: blobs.content(name) for name in blobs.names()}
    assert len({name.partition("/")[0] for name in first}) == 4


def test_nodes_agree_however_their_listings_are_paged(simulate, tmp_path):
    sim = simulate(GeneratedBlobs(7000, per_folder=1500), GeneratedBlobs(9, prefix="top"))
    digests = set()
    for settings in ({}, {"page_size": 1234}, {"page_size": 4999, "empty_pages": True}):
        sim.configure(**settings)
        digests.add(library.manifest(sim.url(), tmp_path / "m.stager", shard="1/3").digest)
    assert len(digests) == 1


def test_a_node_with_no_share_is_ready_all_the_same(sim, pinned, tmp_path):
    counts = [library.download(pinned, tmp_path / str(k), shard=f"{k}/4").files for k in range(4)]
    assert sorted(counts) == [0, 1, 1, 1]
    assert library.verify(tmp_path / str(counts.index(0))).ready

"""`stager manifest`: what it pins, what that costs, and what it leaves on disk."""

import gzip
import json
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

import stager as library
from stager.selection.entry import shared_start
from stager.simulator import GeneratedBlobs
from stager.sources.listing import by_prefix
from tests.harness.folders import write_list


def entries(path):
    return [json.loads(line) for line in gzip.decompress(path.read_bytes()).splitlines()[1:-1]]


def pin(url, out, names, **options):
    return library.manifest(url, out, files=names, progress=False, **options)


def test_pins_size_etag_md5_and_version_without_the_secret(stager, simulate, tmp_path):
    sim, out = simulate(versioning=True), tmp_path / "m.stager"
    blobs = {name: sim.put(f"set/{name}", name.encode()) for name in ("a.jpg", "b/é.jpg", "c.jpg")}
    report = stager("manifest", sim.url("set"), out, "--slice-size", 2, "--json").json
    assert entries(out) == [
        {"path": name, "size": len(name.encode()), "etag": blob.etag, "md5": blob.md5}
        | {"version_id": blob.version_id}
        for name, blob in blobs.items()
    ]
    assert (report["files"], report["slices"], report["requests"]) == (3, 2, 1)
    assert b"sig=" not in gzip.decompress(out.read_bytes())
    assert list(tmp_path.iterdir()) == [out]


def test_listing_and_asking_give_one_digest_in_the_order_of_the_list(simulate, tmp_path):
    blobs = GeneratedBlobs(300, size=(0, 99), per_folder=100, md5=True)
    sim, out = simulate(blobs, versioning=True, empty_pages=True), tmp_path / "m.stager"
    sim.put("0001/stored.jpg", b"versioned")
    names = random.Random(0).sample([*blobs.names(), "0001/stored.jpg"], 301)
    listed = pin(sim.url(), out, names)
    assert sim.stats.head == 1
    asked = pin(sim.url(permissions="r"), out, names)
    assert sim.stats.head == 1 + 301
    assert listed.digest == asked.digest
    assert [entry["path"] for entry in entries(out)] == names


def test_azurite_gives_one_digest_both_ways(container, tmp_path):
    names = [f"{n:02} é+%.jpg" for n in range(70)]
    container.upload({name: name.encode() for name in names})
    listed = pin(container.sas_url(), tmp_path / "a.stager", names)
    asked = pin(container.sas_url("r"), tmp_path / "b.stager", names)
    whole = pin(container.sas_url(), tmp_path / "c.stager", None)
    assert listed.requests == 2 and asked.requests > 70
    assert listed.digest == asked.digest == whole.digest


def test_a_few_names_cost_the_same_in_any_container(simulate, tmp_path):
    for count in (4, 2_000_000):
        blobs = GeneratedBlobs(count)
        sim = simulate(blobs)
        pin(sim.url(), tmp_path / "m.stager", [blobs.name(n) for n in range(4)])
        assert (sim.stats.head, sim.stats.requests) == (4, 4)


def test_lists_dense_parts_and_asks_for_sparse_ones(simulate, tmp_path):
    blobs = GeneratedBlobs(2_000_000, per_folder=1000)
    sim = simulate(blobs)
    dense = [*range(5000, 5500), *range(1_700_000, 1_701_000, 2)]
    sparse = range(100_000, 900_000, 4000)
    report = pin(sim.url(), tmp_path / "m.stager", map(blobs.name, [*dense, *sparse]))
    assert report.files == 1200
    assert 200 <= sim.stats.head <= 220
    assert sim.stats.list <= 8


def test_missing_names_are_reported_with_rows_and_left_out(stager, sim, tmp_path):
    names = [f"{n:03}.jpg" for n in range(100)]
    sim.put_all({name: b"x" for name in names if name not in names[::40]})
    out, text = tmp_path / "m.stager", "\n".join([*names, "../up.jpg"])
    result = stager("manifest", sim.url(), out, "--files", "-", "--json", input=text, code=1)
    assert [(item["row"], item["cause"]) for item in result.json["failures"]] == [
        *[(row, "not_found") for row in (1, 41, 81)],
        (101, "bad_name"),
    ]
    assert "040.jpg (row 41)" in result.stderr
    assert len(entries(out)) == result.json["files"] == 97


def test_a_list_that_repeats_the_prefix_stops_early_and_keeps_the_old_manifest(simulate, tmp_path):
    blobs = GeneratedBlobs(1_000_000, prefix="photos/")
    sim, out = simulate(blobs), tmp_path / "m.stager"
    pin(sim.url(), out, [blobs.name(0)])
    before, names = out.read_bytes(), iter(blobs.names())
    with pytest.raises(library.UsageError, match="repeat the prefix"):
        pin(sim.url("photos"), out, names)
    assert sim.stats.requests < 220
    assert blobs.index(next(names)) < 100_000
    assert pin(sim.url(), out, ["nowhere.jpg"]).path is None
    assert out.read_bytes() == before
    assert list(tmp_path.iterdir()) == [out]


def test_without_permission_to_read_it_is_a_credential_error(sim, tmp_path):
    sim.put("a.jpg", b"x")
    with pytest.raises(library.CredentialError):
        pin(sim.url(permissions="w"), tmp_path / "m.stager", ["a.jpg"])


@pytest.mark.parametrize(
    ("out", "said"),
    [
        ("labels.csv", "is not a manifest"),
        (".", "is not a file"),
        ("no/m.stager", "no folder"),
        ("az://c/m.stager", "local file"),
    ],
)
def test_refuses_an_out_that_it_should_not_write(sim, tmp_path, monkeypatch, out, said):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "labels.csv").write_text("path\na.jpg\n")
    with pytest.raises(library.UsageError, match=said):
        pin(sim.url(), out, "labels.csv")
    assert (tmp_path / "labels.csv").read_text() == "path\na.jpg\n"
    assert sim.stats.requests == 0


def test_a_manifest_inside_its_folder_does_not_pin_itself(tmp_path):
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub/a.jpg").write_bytes(b"a")
    out = tmp_path / "sub/m[1].stager"
    digests = {pin(tmp_path, out, names).digest for names in (None, None, ["sub/a.jpg"])}
    assert len(digests) == 1


@given(st.sets(st.text("ab/é", min_size=1, max_size=5)), st.integers(1, 6), st.integers(1, 9))
def test_groups_are_complete_bounded_and_alone_under_their_prefix(names, most, step):
    wanted = [(name, 0, None) for name in sorted(names)]
    batches = (wanted[start : start + step] for start in range(0, len(wanted), step))
    groups = [group for some in by_prefix(batches, most) for group in some]
    assert [name for group in groups for name in group] == wanted
    for group in groups:
        prefix = shared_start(group[0][0], group[-1][0])
        assert len(group) == 1 or len(group) == sum(n.startswith(prefix) for n in names) <= most


@pytest.mark.parametrize("count", [3, 300])
def test_a_stored_link_fails_whether_its_name_is_listed_or_asked_for(sim, tmp_path, count):
    names = [f"{n:03}.jpg" for n in range(count)]
    sim.put_all(dict.fromkeys(names, b"x"))
    sim.put(names[-1], b"000.jpg", metadata={"is_symlink": "true"})
    report = pin(sim.url(), tmp_path / "m.stager", names)
    assert [(failure.path, failure.cause) for failure in report.failures] == [
        (names[-1], "bad_name")
    ]


@pytest.fixture
def labels(sim, tmp_path):
    sim.put_all({"a": b"1", "b": b"2", "c": b"3"})
    return write_list(tmp_path / "labels.txt", ["a", "gone", "b", "c"])


def test_a_manifest_leaves_out_what_may_be_missing(stager, sim, labels, tmp_path):
    out = tmp_path / "m.stager"
    result = stager("manifest", sim.url(), out, "--files", labels, "--allow-missing", 1, "--json")
    assert [result.json[key] for key in ("files", "failed", "missing")] == [3, 0, 1]
    assert "gone (row 2)" in result.stderr
    assert library.manifest(sim.url(), out, files=labels, allow_missing="24%").failed == 1


def test_a_version_leaves_out_what_may_be_missing(stager, sim, labels, registry):
    with pytest.raises(library.StagerError, match="--allow-missing"):
        library.register(sim.url(), "d", files=labels)
    result = stager(
        "register", sim.url(), "d", "--files", labels, "--allow-missing", "25%", "--json"
    )
    assert (result.json["files"], result.json["missing"]) == (3, 1)
    assert "gone (row 2)" in result.stderr


def test_a_failure_that_may_pass_spares_the_earlier_manifest(sim, tmp_path):
    sim.put_all({"a": b"1", "b": b"2"})
    library.manifest(sim.url(), out := tmp_path / "m.stager", files=["a", "b"])
    whole = out.read_bytes()
    sim.fail("b", on=("head", "get"), status=403, code="AuthorizationPermissionMismatch")
    report = library.manifest(sim.url(), out, files=["a", "b"])
    assert (report.failed, report.path, out.read_bytes()) == (1, None, whole)

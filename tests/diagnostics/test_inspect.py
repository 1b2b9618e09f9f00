"""`stager inspect`: its figures, and each node's share."""

import pytest

import stager as library
from stager.diagnostics import inspection
from stager.selection.entry import Entry
from stager.simulator import GeneratedBlobs


def test_counts_sizes_types_and_folders_without_fetching(stager, sim):
    sim.put_all({f"cam/{n}.JPG": b"x" * n for n in range(1, 101)})
    sim.put_all({"scan.nii.gz": b"y" * 4096, "LICENSE": b""})
    found = stager("inspect", sim.url(), "--nodes", 2, "--json").json
    assert (found["files"], found["bytes"], found["slices"]) == (102, 9146, 1)
    assert found["sizes"] == {"min": 0, "p05": 5, "median": 50, "p95": 96, "max": 4096}
    assert found["types"] == [
        {"name": ".JPG", "files": 100, "bytes": 5050},
        {"name": ".nii.gz", "files": 1, "bytes": 4096},
        {"name": "", "files": 1, "bytes": 0},
    ]
    assert [(folder["name"], folder["files"]) for folder in found["folders"]] == [
        ("cam/", 100),
        ("", 2),
    ]
    assert {"low": 32, "files": 32} in found["histogram"]
    text = stager("inspect", sim.url(), "--nodes", 2).stdout
    assert all(part in text for part in ("9,146", "median 50 B", ".nii.gz", "cam/", "1/2"))
    assert "sig=" not in text
    assert sim.stats.requests == sim.stats.list == 2


def test_missing_names_are_reported_and_not_counted(stager, sim):
    sim.put("a.jpg", b"abc")
    result = stager("inspect", sim.url(), "--files", "-", "--json", input="a.jpg\nb.jpg", code=1)
    assert (result.json["files"], result.json["bytes"], result.json["failed"]) == (1, 3, 1)
    assert "b.jpg (row 2)" in result.stderr


@pytest.mark.parametrize("kind", ["prefix", "list", "manifest", "slices", "manifest and list"])
@pytest.mark.parametrize("options", [{}, {"group_by_stem": True}, {"sample": 50}], ids=str)
def test_shares_are_what_download_deals(simulate, tmp_path, kind, options):
    images = GeneratedBlobs(150, size=(1, 3000), prefix="images/")
    masks = GeneratedBlobs(50, size=(1, 300), prefix="masks/", suffix=".png")
    source = simulate(images, masks, anonymous=True).url()
    if kind not in ("prefix", "list"):
        size = 2 if kind == "slices" else None
        source = library.manifest(source, tmp_path / "m.stager", slice_size=size).path
    if "list" in kind:
        options = options | {"files": [*masks.names(), "gone.jpg", "../up.jpg", *images.names()]}
    reports = [
        library.download(source, tmp_path / str(k), shard=f"{k}/3", **options) for k in range(3)
    ]
    shares = library.inspect(source, nodes=3, **options).nodes
    assert shares == [(report.downloaded, report.bytes) for report in reports]


@pytest.mark.parametrize("options", [{"nodes": 0}, {"nodes": 10**9}, {"nodes": 2, "shard": "0/2"}])
def test_refuses_nodes_that_make_no_sense(sim, options):
    with pytest.raises(library.UsageError, match="--nodes"):
        library.inspect(sim.url(), **options)


def test_countless_folders_and_sizes_are_merged(monkeypatch):
    monkeypatch.setattr(inspection, "_MAX_GROUPS", 10)
    monkeypatch.setattr(inspection, "_MAX_SIZES", 10)
    totals = inspection.Survey()
    for n in range(1, 1001):
        totals.feed([Entry(f"{'ab'[n % 2]}/{n}/x.jpg", n * 100_003)])
    assert [(name, files) for name, files, _ in totals.folders.largest()] == [
        ("a/", 500),
        ("b/", 500),
    ]
    assert totals.spread().median == pytest.approx(500 * 100_003, rel=0.001)
    assert totals.spread().max == 1000 * 100_003


def test_extensions_keep_their_case_and_close_sizes_get_several_bars(write, tmp_path):
    files = {f"{n}.JPG": bytes(1100 + n) for n in range(24)} | {"a.jpg": bytes(1100)}
    report = library.inspect(write(files), html=tmp_path / "page.html", progress=False)
    assert [(group.name, group.files) for group in report.types] == [(".JPG", 24), (".jpg", 1)]
    assert report.even_histogram == [(1100, 3), *((low, 2) for low in range(1102, 1124, 2))]
    assert "1,100 B" in (tmp_path / "page.html").read_text()

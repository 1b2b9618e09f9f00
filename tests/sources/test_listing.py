import asyncio

import pytest

import stager
from stager.options import Options, SourceOptions
from stager.simulator import GeneratedBlobs
from stager.sources import listing
from stager.sources.open_subset import open_subset
from stager.sources.session import Session
from tests.harness import tree


@pytest.fixture(autouse=True)
def small_pages(monkeypatch):
    """The same decisions as with pages of 5,000, on a fiftieth of the names."""
    monkeypatch.setattr(listing, "PAGE", 100)
    monkeypatch.setattr(listing, "_SMALLEST_USEFUL_FOLDER", 10)
    monkeypatch.setattr(listing.Lister.in_order, "__defaults__", (100,))
    monkeypatch.setattr(listing.Lister.pages, "__kwdefaults__", {"shallow": False, "most": 100})


def listed(url):
    async def names():
        async with Session(Options(SourceOptions, {})) as session:
            dataset = await open_subset(session, url, Options(SourceOptions, {}))
            return [entry.path async for batch in dataset.entries().batches() for entry in batch]

    return asyncio.run(names())


@pytest.mark.parametrize(
    ("folder", "per_folder", "parallel"),
    [("v/", 130, True), ("v/only/one/", 130, True), ("v/", 2, False), ("v/", None, False)],
)
def test_any_paging_gives_every_name_once_in_one_order(simulate, folder, per_folder, parallel):
    sim = simulate(GeneratedBlobs(650, prefix=folder, per_folder=per_folder), latency=0.005)
    sim.put_all({folder + name: b"" for name in ("0001.txt", "z/é\uffff", "zz")} | {"v2/a": b""})
    first = listed(sim.url("v"))
    assert sorted(first) == sorted(name[2:] for name in sim.names("v/"))
    assert (len({request.query["prefix"] for request in sim.log}) > 5) == parallel
    assert (sim.stats.peak_in_flight > 1) == parallel

    sim.configure(page_size=37, empty_pages=True, latency=0)
    sim.fail(on="list", cut=True, skip=5, times=1)
    sim.fail(f"{folder}0001/", on="list", delay=0.1, times=1)
    assert listed(sim.url("v/")) == first


@pytest.mark.parametrize("page_size", [1, 2, 100])
def test_an_empty_blob_does_not_keep_out_its_folder(sim, tmp_path, page_size):
    files = {"a.txt": b"", "a/b/c": b"c", "a/d": b"d", "e": b"", "e1": b"1"}
    sim.put_all(files | {"a": b"", "a/b": b""})
    sim.put("empty", b"", metadata={"is_directory": "true"})
    sim.configure(page_size=page_size)
    assert not stager.download(sim.url(), tmp_path).failed
    assert tree(tmp_path) == files


@pytest.mark.parametrize("before", [97, 98, 99, 100])
def test_nor_at_the_end_of_a_batch(sim, before):
    files = [*(f"a/{number:03}" for number in range(before)), "b.txt", "b/1", "c.txt", "c/1"]
    sim.put_all(dict.fromkeys(files, b"x") | {"b": b"", "c": b""})
    assert sorted(listed(sim.url())) == files

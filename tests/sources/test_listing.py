import asyncio

import pytest

from stager.options import Options, SourceOptions
from stager.simulator import GeneratedBlobs
from stager.sources import listing
from stager.sources.session import Session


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
            dataset = await session.open_subset(url, Options(SourceOptions, {}))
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

"""Which requests reads cause. No FUSE here, so that the kernel's own cache does not count."""

import asyncio
import contextlib
import random
import threading

import pytest

from stager.cache.contents import Cache
from stager.cache.keys import BLOCK_SIZE
from stager.options import Options, SourceOptions
from stager.reading.index import build_index
from stager.reading.reader import Reader
from stager.simulator import GeneratedBlobs
from stager.sources.open_subset import open_subset
from stager.sources.session import Session
from stager.units import KIB, MIB
from tests.harness.folders import disk_use


@pytest.fixture
def reading(sim, cache):
    """Runs `await work(reader)` on a new reader, and returns the result."""

    async def run(work, cache_size, memory, options):
        options = Options(SourceOptions, options)
        async with Session(options) as session:
            dataset = await open_subset(session, sim.url(), options)
            modified = dataset.lister.modified if dataset.is_listed else None
            index = await build_index(dataset.entries().batches(), modified=modified)
            blocks = session.enter_context(contextlib.closing(Cache(cache, cache_size)))
            blocks.space.tidy()
            reader = Reader(index, dataset.engine, dataset.store, blocks, memory=memory)
            session.push_async_callback(reader.aclose)
            sim.reset_stats()
            result = await work(reader)
            await until(lambda: not any(fetch.data for fetch in reader.blocks.running))
            return result

    def start(work, cache_size=None, memory=64 * MIB, **options):
        return asyncio.run(run(work, cache_size, memory, options))

    return start


async def until(predicate):
    async with asyncio.timeout(60):
        while not predicate():
            await asyncio.sleep(0.01)


def test_readers_of_one_block_share_one_request_for_only_that_block(sim, reading):
    blobs = sim.generate(GeneratedBlobs(1, size=1000 * MIB))
    offsets = [500 * MIB + 1000 * number for number in range(8)]
    pieces = reading(lambda reader: asyncio.gather(*(reader.read(0, at, 99) for at in offsets)))
    assert pieces == [blobs.content(0, at, at + 99) for at in offsets]
    assert (sim.stats.get, sim.stats.bytes_sent) == (1, BLOCK_SIZE)


def test_a_long_read_runs_ahead_and_stays_under_the_cap(sim, reading, cache):
    blobs = sim.generate(GeneratedBlobs(1, size=100 * MIB))

    async def scan(reader):
        for at in range(0, 100 * MIB, MIB):
            assert await reader.read(0, at, MIB) == blobs.content(0, at, at + MIB)
            if at == 10 * MIB:
                await until(lambda: sim.stats.bytes_sent > 20 * MIB)

    reading(scan, cache_size=10 * MIB)
    assert sim.stats.bytes_sent == 100 * MIB
    assert sim.stats.get < 50
    assert 8 * MIB < disk_use(cache) <= 10 * MIB


def test_a_file_gives_way_to_a_folder_of_its_name_in_a_sorted_list(sim, reading):
    async def paths(reader):
        return [entry.path for entry in reader.index]

    assert reading(paths, files=["a", "a.txt", "a/b", "c"]) == ["a.txt", "a/b", "c"]


def test_a_slow_disk_holds_back_the_reader_instead_of_filling_memory(sim, reading, monkeypatch):
    sim.generate(GeneratedBlobs(1, size=100 * MIB))
    disk_works = threading.Event()
    monkeypatch.setattr(Cache, "put_blocks", lambda *_: disk_works.wait(60))

    async def read_slowly(reader):
        """So that what is read ahead has arrived before it is asked for."""
        size = 0
        while data := await reader.read(0, size, 4 * MIB):
            size += len(data)
            await asyncio.sleep(0.02)
        return size

    async def scan(reader):
        whole = asyncio.create_task(read_slowly(reader))
        await until(lambda: sim.stats.bytes_sent >= 32 * MIB)
        await asyncio.wait([whole], timeout=1)
        sent = sim.stats.bytes_sent
        disk_works.set()
        assert await whole == 100 * MIB
        return sent

    assert reading(scan) < 70 * MIB


@pytest.mark.parametrize("order", ["list", "name", "given"])
def test_files_are_fetched_ahead_in_any_order_that_is_followed(sim, reading, order):
    blobs = sim.generate(GeneratedBlobs(2000))
    listed, given = (random.Random(seed).sample(list(blobs.names()), 2000) for seed in (1, 2))
    names = {"list": listed, "name": sorted(listed), "given": given}[order][1000:]

    async def follow(reader):
        if order == "given":
            reader.set_order(map(reader.index.find, names))
        for name in names[:8]:
            assert await reader.read(reader.index.find(name)) == blobs.content(name)
        await until(lambda: set(names[:60]) <= {request.name for request in sim.log})

    reading(follow, files=listed)
    fetched = [request.name for request in sim.log if request.kind == "get"]
    assert len(set(fetched)) == len(fetched)


def test_scattered_reads_fetch_nothing_more(sim, reading):
    sim.generate(GeneratedBlobs(5000))

    async def scatter(reader):
        for position in random.Random(0).sample(range(5000), 100):
            await reader.read(position)

    reading(scatter)
    assert sim.stats.get <= 110


def test_a_waiting_reader_goes_before_prefetches_even_its_own(sim, reading):
    blobs = sim.generate(GeneratedBlobs(100))

    async def overtake(reader):
        reader.prefetch(range(50))
        await asyncio.sleep(0.01)  # they are now queued behind the limit
        await asyncio.gather(reader.read(6), reader.read(90))

    reading(overtake, max_requests=10, files=blobs.names())
    assert [blobs.index(request.name) for request in sim.log][:3] == [0, 6, 90]


def test_a_scan_twice_the_size_of_the_cache_keeps_finding_its_share(sim, reading):
    sim.generate(GeneratedBlobs(200, size=15 * KIB))

    async def scans(reader):
        counts = []
        for _ in range(3):
            sim.reset_stats()
            for position in range(200):
                await reader.read(position)
            counts.append(sim.stats.get)
        return counts

    first, *later = reading(scans, cache_size=100 * 16 * KIB, memory=512 * KIB)
    later += reading(scans, cache_size=100 * 16 * KIB, memory=512 * KIB)
    assert first == 200
    assert max(later) < 140


def test_a_pinned_version_is_read_after_its_blob_is_replaced(sim, reading):
    sim.configure(versioning=True)
    sim.put("a", b"old")

    async def replace_and_read(reader):
        sim.put("a", b"new")
        return await reader.read(0)

    assert reading(replace_and_read) == b"old"
    assert reading(lambda reader: reader.read(0)) == b"new"


def test_a_damaged_block_is_found_in_any_order_and_not_kept(sim, reading):
    sim.put("a", data := random.Random(0).randbytes(6 * BLOCK_SIZE))
    sim.fail("a", corrupt=True, times=1, headers={"Content-MD5": ""})  # as if it had rotted

    def blocks(*numbers):
        async def read(reader):
            return [await reader.read(0, n * BLOCK_SIZE + 1, 1) for n in numbers]

        return read

    with pytest.raises(OSError, match="stored MD5"):
        reading(blocks(5, 1, 4, 0, 3, 2))
    assert reading(lambda reader: reader.read(0)) == data


@pytest.mark.parametrize("size", [1000, 6 * BLOCK_SIZE])
def test_without_tls_damage_on_the_way_is_found_though_no_md5_is_stored(sim, reading, size):
    sim.put("a", data := random.Random(0).randbytes(size), md5=False)
    rule = sim.fail("a", corrupt=True, times=1)
    assert reading(lambda reader: reader.read(0)) == data
    assert rule.hits == 1

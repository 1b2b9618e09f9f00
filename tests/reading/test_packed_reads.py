"""Reading packed files at random: which requests it takes, and what damage does."""

import errno
import io
import os
import random
import tarfile

import pytest
from torch.utils.data import BatchSampler, DataLoader

import stager as library
from stager.adapters.fsspec import StagerFileSystem
from stager.adapters.torch import Dataset, Sampler
from stager.reading.fuse.status import read_status
from stager.units import KIB, MIB
from tests.harness import wait_until

FILES = {f"d/{n:04}.jpg": random.Random(n).randbytes(16 * KIB) for n in range(600)}
NAMES = list(FILES)
SHUFFLED = random.Random(0).sample(NAMES, len(NAMES))


@pytest.fixture
def packed(registry, write):
    return library.publish(write(FILES), "photos", pack=True, progress=False).dataset


@pytest.mark.root
def test_a_miss_brings_its_neighbours_and_an_epoch_fetches_each_byte_once(sim, packed):
    with library.mount(packed) as folder:
        sim.reset_stats()
        assert (folder / NAMES[308]).read_bytes() == FILES[NAMES[308]]
        assert sim.stats.get == 1
        assert 16 * KIB < read_status(folder).fetched_bytes < 300 * KIB
        assert all((folder / name).read_bytes() == FILES[name] for name in SHUFFLED)
    assert sim.stats.get < 50
    assert sim.stats.bytes_sent < 1.05 * 600 * 16 * KIB


@pytest.mark.root
def test_a_fill_fetches_runs(sim, packed):
    sim.reset_stats()
    with library.mount(packed, fill=True) as folder:
        wait_until(lambda: read_status(folder).fill == "bound")
        assert all((folder / name).read_bytes() == data for name, data in FILES.items())
    assert sim.stats.get < 30


def test_neighbours_are_left_where_the_cache_could_not_keep_them(sim, packed):
    files = StagerFileSystem(packed, cache_size="1M")
    sim.reset_stats()
    assert all(files.cat(name) == FILES[name] for name in SHUFFLED[:5])
    assert sim.stats.bytes_sent < 6 * 16 * KIB


def test_a_damaged_byte_of_a_tar_fails_only_its_file(tmp_path):
    members = {name: FILES[name] for name in NAMES[:20]} | {"large": os.urandom(3 * MIB)}
    with tarfile.open(fileobj=(tar := io.BytesIO()), mode="w") as archive:
        for name, data in members.items():
            (info := tarfile.TarInfo(name)).size = len(data)
            archive.addfile(info, io.BytesIO(data))
    (tmp_path / "source").mkdir()
    (shard := tmp_path / "source/a.tar").write_bytes(tar.getvalue())
    library.manifest(shard.parent, tmp_path / "m.stager", inside_tars=True, progress=False)
    good = StagerFileSystem(tmp_path / "m.stager", cache_dir=tmp_path / "good")
    paths = {name: next(p for p in good.find("") if p.endswith(name)) for name in members}
    assert good.cat_file(paths["large"], 2 * MIB, 2 * MIB + 9) == members["large"][2 * MIB :][:9]
    assert good.cat_ranges(list(paths.values()), None, None) == list(members.values())

    before, damaged = shard.stat(), bytearray(tar.getvalue())
    for name in (NAMES[7], "large"):
        damaged[damaged.index(members[name][-99:])] ^= 1
    shard.write_bytes(damaged)
    os.utime(shard, ns=(before.st_atime_ns, before.st_mtime_ns))
    read = StagerFileSystem(tmp_path / "m.stager").cat_ranges(list(paths.values()), None, None)
    errors = {
        name: got.errno for name, got in zip(members, read, strict=True) if got != members[name]
    }
    assert errors == {NAMES[7]: errno.EIO, "large": errno.EIO}


def test_ranges_asked_for_together_share_a_request(sim, packed):
    files = StagerFileSystem(packed)
    sim.reset_stats()
    names = NAMES[100:0:-1]  # in no order that would set off reading ahead
    assert files.cat_ranges(names, 0, 9) == [FILES[name][:9] for name in names]
    assert sim.stats.get == 1


def test_reading_in_order_what_the_cache_cannot_keep_wastes_little(sim, packed):
    files = StagerFileSystem(packed, cache_size="1M")
    sim.reset_stats()
    assert all(files.cat(name) == data for name, data in FILES.items())
    assert sim.stats.bytes_sent < 1.5 * 600 * 16 * KIB


@pytest.mark.parametrize("shuffled", [False, True])
def test_a_sampler_s_lookahead_is_fetched_in_runs(sim, registry, write, shuffled):
    files = {f"{number:04}": b"%4000d" % number for number in range(3000)}
    names = random.Random(0).sample(list(files), 3000) if shuffled else list(files)
    version = library.publish(write(files), "tiny", pack=True, files=names).dataset
    dataset = Dataset(version, labels=str, cache_size="2M")
    sim.reset_stats()
    batches = BatchSampler(Sampler(dataset, shuffle_buffer=1000), 8, drop_last=False)
    read = {name: data for batch in batches for data, name in dataset.__getitems__(batch)}
    assert read == files
    assert sim.stats.get < 150


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.parametrize("cache_size", ["100M", "6M"])
def test_workers_fetch_whole_runs_for_each_other(sim, registry, write, cache_size):
    files = {f"{number:04}": b"%4000d" % number for number in range(3000)}
    version = library.publish(write(files), "tiny", pack=True).dataset
    dataset = Dataset(version, labels=str, cache_size=cache_size)
    sim.reset_stats()
    sampler = Sampler(dataset, shuffle_buffer=500)
    loader = DataLoader(dataset, 8, sampler=sampler, num_workers=4, collate_fn=list)
    assert {name: data for batch in loader for data, name in batch} == files
    assert sim.stats.get < 900
    assert sim.stats.bytes_sent < 1.5 * 3000 * (4096 + 512)  # as they lie in the tar


def test_a_dataset_s_shuffled_epoch_takes_a_request_for_many_files(sim, packed):
    dataset = Dataset(packed, labels=str)
    sim.reset_stats()
    order = random.Random(0).sample(range(len(dataset)), len(dataset))
    assert {name: data for data, name in map(dataset.__getitem__, order)} == FILES
    assert sim.stats.get < 50
    assert sim.stats.bytes_sent < 1.05 * 600 * 16 * KIB


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_a_full_shuffle_fetches_whole_runs_only_where_that_pays(sim, packed, tmp_path):
    def epoch(cache, cache_size="100M", workers=0, **options):
        dataset = Dataset(packed, labels=str, cache_dir=tmp_path / cache, cache_size=cache_size)
        sim.reset_stats()
        sampler = Sampler(dataset, **options)
        loader = DataLoader(dataset, 8, sampler=sampler, num_workers=workers, collate_fn=list)
        read = {name: data for batch in loader for data, name in batch}
        assert len(read) == len(sampler) and read.items() <= FILES.items()
        return sim.stats.get, sim.stats.bytes_sent / (len(FILES) * 16 * KIB)

    requests, share = epoch("alone")
    assert requests < 30 and share < 1.1
    requests, share = epoch("workers", workers=2)
    assert requests < 300 and share < 1.6
    assert epoch("a few", num_samples=5)[1] < 0.2
    assert epoch("too small", cache_size="1M")[1] < 1.6

import json
import multiprocessing
import os
import statistics

import pytest
import torch.distributed
from hypothesis import given
from hypothesis import strategies as st

import stager
from stager.adapters.torch import Dataset, Sampler
from stager.adapters.torch.order import Deal, Epoch
from stager.adapters.torch.prefetch import OrderedIndex, OwnBatches
from tests.adapters.data import NAMES


def alone(files, key):
    return Epoch(files, key, 0, (Deal(1, 0, files, files),))


def on_ranks(count, folder, work):
    """Calls `work(rank)` in each process of a new group, and returns their exit codes."""

    def join_group(rank):
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        store = f"file://{folder}/store"
        torch.distributed.init_process_group("gloo", store, rank=rank, world_size=count)
        work(rank)
        torch.distributed.barrier()

    fork = multiprocessing.get_context("fork")
    ranks = [fork.Process(target=join_group, args=[rank], daemon=True) for rank in range(count)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    return [process.exitcode for process in ranks]


@given(st.integers(1, 600), st.integers().map(str))
def test_a_shuffle_has_every_file_once(files, key):
    epoch = alone(files, key)
    assert sorted(map(epoch.position, range(files))) == list(range(files))


@pytest.mark.parametrize("files", [5_000, 10_000_000])
def test_a_shuffle_mixes(files):
    first, second = ([*map(alone(files, key).position, range(5_000))] for key in "ab")
    for other in (range(4_999), first[1:], second[1:]):
        assert abs(statistics.correlation(first[:-1], list(other))) < 0.05


def batch_at(epoch, start, size):
    return [OrderedIndex(epoch.position(turn), epoch, turn) for turn in range(start, start + size)]


def predicted(starts, workers, size=16 << 20):
    """What a worker starts to fetch after each of its batches of two."""
    batches = [batch_at(alone(10_000, None), start, 2) for start in starts]
    own = OwnBatches(batches[0], workers)
    return [list(own.after(batch, int, lambda _: size)) for batch in batches]


def test_a_worker_stays_a_bounded_way_ahead():
    assert predicted([2, 8], workers=3) == [[8, 9, 14, 15], [20, 21]]
    assert len(*predicted([0], workers=1, size=1)) == 512


def test_a_worker_learns_a_pace_that_is_not_the_usual_one():
    assert predicted([0, 10, 20], workers=1)[1:] == [[], [30, 31, 40, 41]]


def test_the_order_follows_seed_and_epoch(photos):
    dataset = Dataset(photos.url())

    def order(epoch, **options):
        sampler = Sampler(dataset, **options)
        sampler.set_epoch(epoch)
        return tuple(sampler)

    assert order(1, seed=5) == order(1, seed=5)
    assert len({order(0), order(1), order(0, seed=1), order(1, seed=1)}) == 4
    assert order(3, shuffle=False) == tuple(range(len(NAMES)))
    shares = [order(2, rank=rank, num_replicas=5) for rank in range(5)]
    assert {*map(len, shares)} == {20} and len({*sum(shares, ())}) == len(NAMES)
    shares = [order(2, rank=rank, num_replicas=5, drop_last=True) for rank in range(5)]
    assert {*map(len, shares)} == {19} and len({*sum(shares, ())}) == 95


def test_mistakes_are_refused(photos, monkeypatch):
    dataset = Dataset(photos.url(), take=1)
    with pytest.raises(stager.UsageError, match="together"):
        Sampler(dataset, rank=0)
    with pytest.raises(stager.UsageError, match="not this list"):
        Sampler([dataset])
    empty = min((Dataset(photos.url(), take=1, shard=f"{k}/2") for k in range(2)), key=len)
    with pytest.raises(stager.UsageError, match="empty"):
        Sampler(empty)
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(stager.UsageError, match="init_process_group"):
        Sampler(dataset)


def test_a_list_is_refused_if_the_job_lacks_a_whole_shard(photos, tmp_path):
    stager.download(photos.url(), tmp_path, files=NAMES, shard="0/2")
    with pytest.raises(stager.UsageError, match="in no node's shard"):
        Sampler(Dataset(tmp_path, files=NAMES))
    assert len(Sampler(Dataset(tmp_path, files=NAMES, allow_missing="60%")))


def test_a_shard_is_not_split_among_the_ranks_of_all_nodes(photos, monkeypatch):
    dataset = Dataset(photos.url(), shard="0/2")
    monkeypatch.setenv("WORLD_SIZE", "4")
    with pytest.raises(stager.UsageError, match="holds only a shard"):
        Sampler(dataset, rank=0, num_replicas=4)
    assert len(Sampler(dataset, rank=0, num_replicas=2)) == -(-len(dataset) // 2)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    assert len(Sampler(dataset, rank=0, num_replicas=4)) == -(-len(dataset) // 4)


@pytest.mark.parametrize(
    ("held", "message"),
    [
        ({"p:1": "0/2", "p:2": "1/2"}, "another's are of"),
        ({"p:1": None, "p:2": None}, "another's are of"),
        ({"v1": "0/2", "v2": "1/2"}, "another's are of"),
        ({"v1": "0/3", "v1/": "1/3"}, "only 2 of 3 shards"),
        ({"v1": "0/2", "v1/": "1/2"}, "different lists"),
        ({"v1": None, "v2": None}, "has other bytes"),
    ],
)
def test_nodes_that_do_not_add_up_to_one_dataset_are_refused(
    sim, registry, tmp_path, held, message
):
    for version in ("v1", "v2"):
        sim.put_all({f"{version}/{name}": version.encode() for name in NAMES})
        stager.publish(sim.url(version), "p")
    for rank, (source, shard) in enumerate(held.items()):
        source = source if ":" in source else sim.url(source)
        names = NAMES[rank:] if "lists" in message else None
        stager.download(source, tmp_path / f"{rank}/train", files=names, shard=shard)

    def run_rank(rank):
        for folder in f"{rank}/train", str(rank):
            with pytest.raises(stager.UsageError, match=message):
                Sampler(Dataset(tmp_path / folder))

    assert on_ranks(2, tmp_path, run_rank) == [0, 0]


def test_files_that_every_shard_holds_are_split_among_the_nodes(sim, tmp_path):
    sim.put_all({f"{part}/{name}": b"x" for part in ("train", "val") for name in NAMES})
    for rank in range(2):
        stager.download(sim.url(), tmp_path / f"{rank}/d", shard=f"{rank}/2", everywhere="val/")

    def run_rank(rank):
        for folder in f"{rank}/d", str(rank):
            assert len(Sampler(Dataset(tmp_path / folder, include="val"))) == -(-len(NAMES) // 2)

    assert on_ranks(2, tmp_path, run_rank) == [0, 0]


def test_nodes_that_all_hold_the_same_shard_are_refused(photos, tmp_path):
    stager.download(photos.url(), tmp_path / "data", shard="0/2")

    def run_rank(rank):
        assert len(Sampler(Dataset(tmp_path / "data")))  # two ranks of one node
        os.environ["GROUP_WORLD_SIZE"] = "2"
        with pytest.raises(stager.UsageError, match="only 1 of 2 shards"):
            Sampler(Dataset(tmp_path / "data"))

    assert on_ranks(2, tmp_path, run_rank) == [0, 0]


def test_ranks_with_a_seed_each_are_refused(photos, tmp_path):
    stager.download(photos.url(), tmp_path / "data")

    def run_rank(rank):
        dataset = Dataset(tmp_path / "data")
        assert len(Sampler(dataset, shuffle=False, seed=rank))
        with pytest.raises(stager.UsageError, match=f"seed={rank} and another's {1 - rank}"):
            Sampler(dataset, seed=rank)

    assert on_ranks(2, tmp_path, run_rank) == [0, 0]


def test_ranks_on_unequal_shards_take_the_same_number_of_steps(photos, tmp_path):
    """Two ranks share one node's folder, and the third has another, less one file."""
    for node in range(2):
        stager.download(photos.url(), tmp_path / f"node{node}", take=21, shard=f"{node}/2")
    held = [sorted(os.listdir(tmp_path / f"node{node}/cam")) for node in range(2)]
    left_out = held[1].pop()

    def run_rank(rank):
        dataset = Dataset(tmp_path / f"node{rank % 2}/cam", exclude=left_out)
        orders = [[*map(dataset.path, Sampler(dataset, drop_last=drop))] for drop in (False, True)]
        (tmp_path / f"{rank}.json").write_text(json.dumps(orders))

    on_ranks(3, tmp_path, run_rank)

    orders = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(3))
    padded, cut = zip(*orders, strict=True)
    assert {*map(len, padded)} == {len(held[1])}
    assert [sorted({*padded[0], *padded[2]}), sorted(padded[1])] == held
    assert {*map(len, cut)} == {len(held[0]) // 2}
    assert len({*cut[0], *cut[1], *cut[2]}) == 3 * len(cut[0])


def test_shards_that_datasets_cut_from_lists_in_two_orders_are_refused(photos, tmp_path):
    def run_rank(rank):
        share = {"files": NAMES[:: 1 - 2 * rank], "shard": f"{rank}/2"}
        assert len(Sampler(Dataset(photos.url(), stable_shards=True, **share)))
        assert len(Sampler(Dataset(photos.url(), seed=rank, **share | {"files": NAMES})))
        with pytest.raises(stager.UsageError, match="in the same order"):
            Sampler(Dataset(photos.url(), **share))
        with pytest.raises(stager.UsageError, match="or flags"):
            Sampler(Dataset(photos.url(), sample=10, seed=rank, shard=f"{rank}/2"))

    assert on_ranks(2, tmp_path, run_rank) == [0, 0]


def test_shards_of_different_counts_are_refused(photos, tmp_path):
    def work(rank):
        with pytest.raises(stager.UsageError, match="0/2, 1/3, which do not add up"):
            Sampler(Dataset(photos.url(), files=NAMES[:60], shard=["0/2", "1/3"][rank]))

    assert on_ranks(2, tmp_path, work) == [0, 0]

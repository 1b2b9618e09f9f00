from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import ConcatDataset, DataLoader, Subset
from torchdata.stateful_dataloader import StatefulDataLoader

from stager import UsageError
from stager.adapters.torch import Dataset, Sampler
from stager.adapters.torch.order import Deal, Epoch, Mix

NAMES = [f"{n:04}" for n in range(2001)]


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    """Its positions are not in the order of the names, as with a labels file."""
    folder = tmp_path_factory.mktemp("files")
    for name in NAMES:
        (folder / name).write_text(name)
    return Dataset(folder, files=NAMES[1::2] + NAMES[::2], transform=int, progress=False)


def numbers(dataset, sampler):
    return [int(dataset.path(index)) for index in sampler]


def test_a_shuffle_by_runs_covers_all_and_keeps_each_buffer_to_a_few_runs(dataset):
    samplers = [Sampler(dataset, shuffle_buffer=320, rank=r, num_replicas=2) for r in (0, 1)]
    orders = [numbers(dataset, sampler) for sampler in samplers]
    assert {*orders[0], *orders[1]} == set(range(2001)) and len(orders[0] + orders[1]) == 2002
    buffer = orders[0][:320]
    assert 8 <= sum(n - 1 not in buffer for n in buffer) <= 18
    assert sum(abs(a - b) == 1 for a, b in zip(buffer, buffer[1:], strict=False)) < 20  # noqa: RUF007
    samplers[0].set_epoch(1)
    assert set(numbers(dataset, samplers[0])[:320]) != set(buffer)


@pytest.mark.parametrize("options", [{}, {"shuffle_buffer": 100}, {"shuffle": False}])
def test_an_epoch_resumes_where_it_stopped(dataset, options):
    sampler = Sampler(dataset, seed=3, **options)
    sampler.set_epoch(2)
    whole, indexes = list(sampler), iter(sampler)
    for _ in range(700):
        next(indexes)
    resumed = Sampler(dataset, seed=3, **options)
    resumed.load_state_dict(sampler.state_dict())
    resumed.set_epoch(2)
    assert list(resumed) == whole[700:]
    assert resumed.state_dict()["samples_seen"] == 2001
    assert list(resumed) == whole
    resumed.load_state_dict(sampler.state_dict())
    resumed.set_epoch(3)
    assert len(list(resumed)) == 2001


def test_a_loader_with_workers_resumes_from_what_was_trained_on(dataset):
    sampler = Sampler(dataset, num_samples=200)
    whole = numbers(dataset, sampler)
    state = sampler.state_dict(samples_seen=30)
    sampler.load_state_dict(state)
    loader = DataLoader(dataset, batch_size=10, sampler=sampler, num_workers=1)
    assert [number for batch in loader for number in batch.tolist()] == whole[30:]


def test_the_state_of_another_order_is_refused(dataset):
    with pytest.raises(UsageError, match="seed=1"):
        Sampler(dataset).load_state_dict(Sampler(dataset, seed=1).state_dict())
    with pytest.raises(UsageError, match="other files"):
        Sampler(Subset(dataset, range(2000))).load_state_dict(Sampler(dataset).state_dict(5))
    with pytest.raises(UsageError, match="Upgrade stager"):
        Sampler(dataset).load_state_dict(Sampler(dataset).state_dict() | {"version": 2})


def test_a_state_that_may_be_ahead_of_training_is_refused(dataset):
    sampler = Sampler(dataset)
    next(iter(DataLoader(dataset, 10, sampler=sampler, num_workers=1)))
    sampler.load_state_dict(sampler.state_dict())
    with pytest.raises(UsageError, match="without `samples_seen`"):
        list(sampler)


def test_a_state_of_the_last_release_resumes(dataset):
    state = {"seed": 0, "shuffle": True, "shuffle_buffer": None, "num_replicas": 2}
    state |= {"num_samples": 1001, "epoch": 1, "samples_seen": 997}
    sampler = Sampler(dataset, rank=1, num_replicas=2)
    sampler.load_state_dict(state)
    assert numbers(dataset, sampler) == [1298, 690, 1422, 1471]


@settings(max_examples=40, derandomize=True, deadline=None)
@given(
    st.integers(1, 150),
    st.lists(st.tuples(st.integers(1, 5), st.integers(0, 20)), min_size=2, max_size=4),
    st.sampled_from([{}, {"shuffle": False}, {"shuffle_buffer": 32}, {"weights": [1]}]),
)
def test_an_epoch_resumes_on_any_number_of_ranks(dataset, count, runs, options):
    whole, state, left = ConcatDataset([Subset(dataset, range(count))]), None, set(range(count))
    for ranks, steps in [*runs, (runs[0][0], count)]:
        samplers = [Sampler(whole, rank=r, num_replicas=ranks, **options) for r in range(ranks)]
        for sampler in samplers:
            sampler.set_epoch(3)
            if state:
                sampler.load_state_dict(state)
        orders = [list(sampler) for sampler in samplers]
        # Only padding repeats: the fewest turns that give every rank as many.
        assert {*map(len, orders)} == {-(-len(left) // ranks)} or "shuffle_buffer" in options
        assert len({*map(len, orders)}) == 1 and sum(map(len, orders)) < len(left) + 2 * ranks
        seen = (state["samples_seen"] if state else 0) + len(orders[0][:steps])
        state = samplers[-1].state_dict(seen)
        left -= {index for order in orders for index in order[:steps]}
    assert not left


@pytest.mark.parametrize("options", [{}, {"shuffle_buffer": 64}])
def test_weights_set_each_part_s_share_and_epochs_go_through_all_of_it(dataset, options):
    parts = [range(1000), range(1000, 1040), range(1040, 1100)]
    whole, seen = ConcatDataset([Subset(dataset, part) for part in parts]), set()
    options = options | {"weights": [5, 1, 0], "num_samples": 300, "num_replicas": 2}
    for epoch in (0, 1):
        drawn = Counter()
        for rank in (0, 1):
            sampler = Sampler(whole, rank=rank, **options)
            sampler.set_epoch(epoch)
            drawn.update(sampler)
        assert [sum(drawn[index] for index in part) for part in parts] == [500, 100, 0]
        assert {drawn[index] for index in parts[1]} == {2, 3}
        seen |= drawn.keys()
    assert seen == set(range(1040))


def test_the_padding_of_a_small_shard_follows_the_weights():
    mix = Mix.of([1, 9], (0, 500, 1000), 1000, None, 0)
    epoch = Epoch(1000, None, 0, (Deal(1, 0, 1100, 1000),), mix=mix)
    assert 108 <= sum(epoch.position(draw) < 500 for draw in range(1100)) <= 112


@pytest.mark.parametrize("weights", [[1], [1, -1], [0, 0], [1, float("nan")], "12", 3])
def test_weights_that_make_no_mix_are_refused(dataset, weights):
    with pytest.raises(UsageError, match="takes 2 numbers"):
        Sampler(ConcatDataset([dataset, dataset]), weights=weights)


@pytest.mark.parametrize(
    "options", [{}, {"num_workers": 1}, {"num_workers": 1, "persistent_workers": True}]
)
def test_a_stateful_loader_resumes_within_an_epoch_and_between_two(dataset, options):
    def new_loader(state=None):
        sampler = Sampler(dataset, num_samples=43)
        loader = StatefulDataLoader(dataset, 4, sampler=sampler, drop_last=True, **options)
        loader.load_state_dict(state or {})
        return loader

    def run(loader, epoch, states=None):
        if epoch is not None:
            loader.sampler.set_epoch(epoch)
        batches = []
        for batch in loader:
            batches.append(batch.tolist())
            if states is not None:
                states.append(loader.state_dict())
        return batches

    loader, states = new_loader(), []
    first = run(loader, 1, states)
    after = loader.state_dict()
    second = run(loader, 2)
    assert first != second
    for epoch in (1, None):
        resumed = new_loader(states[2])
        assert (run(resumed, epoch), run(resumed, 2)) == (first[3:], second)
    assert run(new_loader(after), 2) == run(new_loader(states[-1]), 2) == second
    assert run(new_loader(states[-1]), 1) == []


def test_a_share_of_under_one_sample_is_drawn_in_some_epochs(dataset):
    size = len(dataset)
    sampler = Sampler(ConcatDataset([dataset] * 3), weights=[50, 1, 49], num_samples=10)
    drawn = []
    for epoch in range(50):
        sampler.set_epoch(epoch)
        drawn += sampler
    assert len(drawn) == 500
    for part, share in enumerate([250, 5, 245]):
        own = [int(index) for index in drawn if index // size == part]
        assert abs(len(own) - share) <= 2
        counts = [own.count(part * size + index) for index in range(size)]
        assert max(counts) - min(counts) <= 1

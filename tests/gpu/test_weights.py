"""`stream_weights` into a GPU's memory. Only `make test-gpu` runs these."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from stager.adapters.torch import stream_weights
from stager.units import MIB
from tests.adapters.test_weights import DTYPES, as_bytes, end_in_mid_stream, noise, store


def fetched(weights):
    found = dict(weights)
    assert {tensor.device.type for tensor in found.values()} == {"cuda"}
    return as_bytes({name: tensor.cpu() for name, tensor in found.items()})


@pytest.fixture
def model(sim):
    return store(sim, "m.safetensors", {str(n): noise(10, MIB, seed=n) for n in range(20)})


@pytest.mark.parametrize("device", ["cuda", 0, torch.device("cuda:0")])
def test_every_dtype_and_shape_arrives_as_it_was_saved(sim, device):
    tensors = {
        d: noise(3, 16, below=2 if d == "bool" else 256).view(getattr(torch, d)) for d in DTYPES
    }
    tensors |= {"scalar": torch.tensor(1.5), "empty": torch.zeros(0, 4), "large": noise(9, MIB)}
    store(sim, "m.safetensors", tensors)
    assert fetched(stream_weights(sim.url(), device=device)) == as_bytes(tensors)


def test_workers_bring_a_ranks_rows(sim, model):
    found = stream_weights(sim.url(), tensors=lambda *_: slice(1, 10), device="cuda", processes=4)
    assert fetched(found) == as_bytes({name: tensor[1:] for name, tensor in model.items()})


def test_streams_that_are_left_early_do_not_harm_the_next(sim, model):
    for taken in range(1, 12):
        weights = stream_weights(sim.url(), device="cuda")
        assert fetched(itertools.islice(weights, taken)).items() <= as_bytes(model).items()
        weights.close()
    assert fetched(stream_weights(sim.url(), device="cuda")) == as_bytes(model)


def test_several_streams_at_once(sim, model):
    with ThreadPoolExecutor(3) as pool:
        found = pool.map(lambda _: fetched(stream_weights(sim.url(), device="cuda")), range(3))
        assert list(found) == [as_bytes(model)] * 3


def test_a_dropped_tensor_keeps_its_bytes_until_the_callers_own_stream_has_read_them(sim):
    model = store(sim, "m.safetensors", {str(n): noise(MIB * 8, seed=n) for n in range(64)})
    parameters = {name: torch.empty_like(t, device="cuda") for name, t in model.items()}
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(5 * 10**9)  # seconds of earlier work
        for name, tensor in stream_weights(sim.url(), device="cuda", processes=1):
            parameters[name].copy_(tensor)
    torch.cuda.synchronize()
    assert [name for name, t in model.items() if not torch.equal(parameters[name].cpu(), t)] == []


def test_a_program_may_end_in_mid_stream(sim, model):
    assert end_in_mid_stream(sim, "cuda") == (7, "")

"""A `Dataset` on a folder that `download --switch` moves on."""

import stager as library
from stager.adapters.torch import Dataset


def test_an_open_dataset_keeps_its_version(sim, tmp_path):
    sim.put_all({"a": b"one", "b": b"gone"})
    library.download(sim.url(), dest := tmp_path / "data", switch=True)
    dataset = Dataset(dest)
    before = [dataset[0], dataset[1]]
    sim.put("a", b"two")
    sim.delete("b")
    library.download(sim.url(), dest, switch=True)
    assert [dataset[0], dataset[1]] == before
    assert len(newer := Dataset(dest)) == 1
    assert newer[0] != before[0]

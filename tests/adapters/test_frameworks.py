"""The sampler on two ranks, inside the real Accelerate and Lightning."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

import stager

ALL = list(range(101))


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    top = tmp_path_factory.mktemp("job")
    (top / "whole").mkdir()
    for number in ALL:
        (top / f"whole/{number:03}").write_text(str(number))
    for node in (0, 1):
        stager.download(top / "whole", top / f"node{node}", shard=f"{node}/2", progress=False)
    script = Path(__file__).with_name("two_ranks.py")
    done = subprocess.run([sys.executable, script, top], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return [json.loads((top / f"{rank}.json").read_text()) for rank in (0, 1)]


def test_a_prepared_loader_gives_every_sample_once(ranks):
    for rank in ranks:
        got = rank["accelerate"]
        assert {name: sorted(order) for name, order in got.items()} == dict.fromkeys(got, ALL)
        assert got["default"] != got["second epoch"]
        assert rank["steps"] == 7


@pytest.mark.parametrize("case", ["resumed in accelerate", "after an epoch in accelerate"])
def test_accelerate_counts_epochs_on_from_a_loaded_state(ranks, case):
    for rank in ranks:
        got, wanted = rank[case]
        assert got == wanted


def test_lightning_gives_every_sample_and_resumes(ranks):
    for epoch in "012":
        orders = [rank["lightning"][epoch] for rank in ranks]
        assert sorted({*orders[0], *orders[1]}) == ALL and [*map(len, orders)] == [51, 51]
    for rank in ranks:
        _, second, third = rank["lightning"].values()
        assert second != third
        assert rank["after an epoch"] == rank["after its last step"] == {"1": second, "2": third}
        assert rank["within an epoch"] == {"1": second[3 * 8 :], "2": third}
        assert rank["timed"] == rank["within an epoch"]
        assert rank["within that"] == {"1": rank["named late"]["1"][3 * 8 :], "2": third}


def test_one_state_serves_all_shards(ranks):
    assert all(rank["resumes on shards"] for rank in ranks)


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("accelerate on shards", "out of accelerator.prepare()"),
        ("skipped twice", "skip_first_batches would lose"),
        ("other shards", "the same shards"),
        ("other splits", "seed any random split"),
        ("on no node", "in no node's shard"),
        ("more ranks", "Lightning counts the steps"),
        ("made early", "before the process group"),
    ],
)
def test_what_would_lose_or_repeat_samples_is_refused(ranks, case, message):
    assert all(message in rank[case] for rank in ranks)

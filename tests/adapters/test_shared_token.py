"""DataLoader workers use their parent's token and datastore, and one of them renews for all."""

import pickle

import pytest
from torch.utils.data import DataLoader

from stager.adapters.torch import Dataset
from stager.simulator import GeneratedBlobs
from tests.sources.azureml.management import LONG, running_management

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")

BLOBS = GeneratedBlobs(24, size=8)


@pytest.fixture
def sim(simulate, monkeypatch):
    running = simulate(BLOBS)
    for variable in running.identity_env("imds").items():
        monkeypatch.setenv(*variable)
    return running


def epoch(dataset, part, workers=3, start="fork"):
    loader = DataLoader(
        dataset, None, sampler=part, num_workers=workers, multiprocessing_context=start
    )
    assert len(list(loader)) == len(part)


def test_workers_share_one_token_and_one_renewal(sim):
    dataset = Dataset(sim.url(sas=False), progress=False)
    epoch(dataset, [9, 2, 5])
    assert sim.stats.token == 1
    sim.revoke_tokens()
    sim.fail(on="token", delay=0.2)
    epoch(dataset, [20, 13, 17])
    epoch(dataset, [23], workers=1, start="spawn")
    assert sim.stats.token == 2
    assert b"simulated-token" not in pickle.dumps(dataset)


@pytest.mark.filterwarnings("ignore::marshmallow.warnings.Marshmallow4Warning")
def test_workers_ask_azureml_nothing(sim, monkeypatch):
    with running_management(sim) as management:
        monkeypatch.setenv("STAGER_ARM_ENDPOINT", management.url)
        monkeypatch.setenv("AZURE_STORAGE_SERVICE_ENDPOINT", sim.account_url)
        epoch(Dataset(f"{LONG}/datastores/blobs/paths/", progress=False), [9, 2, 5])
    assert management.calls == ["datastores_get", "datastores_list_secrets"]
    assert (sim.stats.token, sim.stats.get >= 3) == (1, True)

import pytest

from tests.sources.azureml.management import running_management


@pytest.fixture
def management(sim, monkeypatch, tmp_path):
    """A workspace whose datastores are on the simulator, and an identity to ask it with."""
    with running_management(sim) as service:
        variables = sim.identity_env("azureml") | {
            "STAGER_ARM_ENDPOINT": service.url,
            "AZURE_STORAGE_SERVICE_ENDPOINT": sim.account_url,
        }
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        monkeypatch.chdir(tmp_path)
        yield service
    assert not service.misfits

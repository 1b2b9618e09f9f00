import pytest

from tests.registry.management import running_management


@pytest.fixture
def registry(sim, monkeypatch):
    """STAGER_REGISTRY names a prefix on the simulator, with a SAS that may write."""
    url = sim.url("reg", permissions="rlw")
    monkeypatch.setenv("STAGER_REGISTRY", url)
    return url


@pytest.fixture(params=["blob", "folder"])
def any_registry(request, tmp_path, monkeypatch):
    if request.param == "blob":
        return request.getfixturevalue("registry")
    monkeypatch.setenv("STAGER_REGISTRY", str(tmp_path / "registry"))
    return str(tmp_path / "registry")


@pytest.fixture
def write(tmp_path):
    """Writes {name: bytes} into a folder, and returns the folder."""

    def write_files(files, folder="photos"):
        for name, data in files.items():
            path = tmp_path / folder / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data)
        return tmp_path / folder

    return write_files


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

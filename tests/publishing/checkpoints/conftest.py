"""Saving and restoring against the simulator."""

import pytest

import stager as library
from tests.harness import tree


@pytest.fixture(autouse=True)
def no_pause(monkeypatch):
    """Most tests let their nodes take turns."""
    monkeypatch.setattr("stager.publishing.joining._PAUSE_SECONDS", 0)


@pytest.fixture
def url(sim):
    return sim.url("run", permissions="rwld")


@pytest.fixture
def save(url, write, tmp_path_factory):
    """Saves {name: bytes} from a new folder called `name`."""

    def save_files(name, files, **options):
        folder = write(files, tmp_path_factory.mktemp("node") / name)
        return library.save_checkpoint(folder, url, progress=False, **options)

    return save_files


@pytest.fixture
def restored(url, tmp_path_factory):
    """The name and the files that a new node gets."""

    def restore(**options):
        dest = tmp_path_factory.mktemp("dest")
        return library.restore_checkpoint(url, dest, if_any=True, **options).name, tree(dest)

    return restore

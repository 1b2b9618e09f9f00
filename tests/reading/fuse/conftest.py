import os
from pathlib import Path

import pytest

from stager.reading.fuse import mount_table


@pytest.fixture(autouse=True)
def _nothing_stays_mounted(tmp_path):
    yield
    for layer in mount_table.table():
        if layer.mountpoint.startswith(f"{tmp_path}/"):
            mount_table.detach(layer.mountpoint)


@pytest.fixture
def mnt(tmp_path):
    return tmp_path / "mount point"


@pytest.fixture
def mount(stager, mnt, cache):
    """Runs `stager mount SOURCE mnt --daemon --json`, and returns the result."""

    def run(source, *flags, **options):
        fixed = ("--daemon", "--json", "--cache-dir", cache)
        return stager("mount", source, mnt, *fixed, *flags, **options)

    return run


@pytest.fixture
def list_of(tmp_path):
    def write(names, file="list.txt"):
        Path(tmp_path, "new").write_text("".join(f"{name}\n" for name in names))
        os.replace(tmp_path / "new", tmp_path / file)
        return tmp_path / file

    return write


@pytest.fixture
def signed(sim):
    return {"AZURE_STORAGE_CONNECTION_STRING": sim.connection_string}

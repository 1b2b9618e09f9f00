"""The contract of a store, and the run against a real account, with Azurite in its place."""

import os
import subprocess
import sys

import pytest

from tests.harness import ROOT
from tests.harness.store_contract import StoreContract


class TestSimulator(StoreContract):
    @pytest.fixture
    def put(self, sim):
        return sim.put_all

    @pytest.fixture
    def url(self, sim):
        return sim.url(permissions="rlw")


class TestFolder(StoreContract):
    @pytest.fixture
    def put(self, write):
        return write

    @pytest.fixture
    def url(self, write):
        return str(write({}))


@pytest.mark.root  # it mounts
def test_the_run_for_a_real_account_passes_on_azurite_and_leaves_nothing(container, tmp_path):
    container.upload({"stager-test-of-someone-else": b"kept"})
    done = subprocess.run(
        [
            sys.executable,
            "-m",
            "pytest",
            "-p",
            "no:cacheprovider",
            "--basetemp",
            tmp_path,
            "--noconftest",
            "tests/acceptance",
        ],
        env=os.environ | {"STAGER_TEST_AZURE_URL": container.sas_url("rwld")},
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout
    assert list(container.client.list_blob_names()) == ["stager-test-of-someone-else"]

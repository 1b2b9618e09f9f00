"""`make test-azure`: stager against the container that STAGER_TEST_AZURE_URL names.

Everything is written under a new prefix, which is removed at the end. Microsoft's SDK fills and
empties it, so that stager is never the judge of its own requests.
"""

import os
import random
import uuid
from contextlib import closing

import pytest
from azure.identity import DefaultAzureCredential
from azure.storage.blob import ContainerClient

from stager.storage.settings import read_settings
from tests.harness import tree
from tests.harness.command import Command
from tests.harness.store_contract import AWKWARD, StoreContract

VARIABLE = "STAGER_TEST_AZURE_URL"
FILES = {f"d/{name}": name.encode() for name in AWKWARD}
FILES |= {"empty": b"", "large": random.Random(0).randbytes((17 << 20) + 1)}


def container_url():
    if not (url := os.environ.get(VARIABLE, "").strip()):
        pytest.exit(f"Set {VARIABLE} to https://ACCOUNT.blob.core.windows.net/CONTAINER.", 2)
    address, mark, sas = url.partition("?")
    return address.rstrip("/"), mark + sas


@pytest.fixture(scope="session")
def client():
    address, query = container_url()
    settings = read_settings({})
    credential = None if query else settings.sas or settings.key
    if not query and (settings.login or not credential):
        credential = DefaultAzureCredential()
    with ContainerClient.from_container_url(address + query, credential) as opened:
        yield opened


@pytest.fixture(scope="session")
def root(client):
    name = f"stager-test-{uuid.uuid4().hex}"
    yield name
    # Backwards, since with a hierarchical namespace a folder is a blob that must be empty.
    for blob in sorted(client.list_blob_names(name_starts_with=name), reverse=True):
        client.delete_blob(blob)


@pytest.fixture
def prefix(root):
    return f"{root}/{uuid.uuid4().hex[:8]}"


@pytest.fixture
def url(prefix, monkeypatch):
    address, query = container_url()
    if query:  # out of the URL, which the report of a failure would print
        for name in ("CONNECTION_STRING", "AUTH_MODE", "ACCOUNT", "ACCOUNT_NAME"):
            monkeypatch.delenv(f"AZURE_STORAGE_{name}", raising=False)
        monkeypatch.setenv("AZURE_STORAGE_SAS_TOKEN", query)
    return f"{address}/{prefix}"


@pytest.fixture
def put(client, prefix):
    def put_all(files):
        for name, data in files.items():
            client.upload_blob(f"{prefix}/{name}", data, overwrite=True)

    return put_all


@pytest.fixture
def stager(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
    with closing(Command(tmp_path_factory.mktemp("output"))) as command:
        yield command


@pytest.fixture
def folder(tmp_path):
    for name, data in FILES.items():
        (tmp_path / "files" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "files" / name).write_bytes(data)
    return tmp_path / "files"


class TestStore(StoreContract):
    pass


def test_download_and_mount(stager, put, url, tmp_path):
    put(FILES)
    stager("download", url, tmp_path / "downloaded")
    assert tree(tmp_path / "downloaded") == FILES
    stager("mount", url, tmp_path / "mounted", "--daemon")
    try:
        assert tree(tmp_path / "mounted") == FILES
    finally:
        stager("unmount", tmp_path / "mounted")


def test_upload(stager, client, prefix, url, folder):
    stager("upload", folder, url)
    for name, data in FILES.items():
        assert client.download_blob(f"{prefix}/{name}").readall() == data


def test_publish(stager, url, folder, tmp_path):
    stager("publish", folder, "photos", "--registry", url)
    stager("download", "photos:1", tmp_path / "downloaded", "--registry", url)
    assert tree(tmp_path / "downloaded") == FILES

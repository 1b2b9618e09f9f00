"""The installed command against Microsoft's emulator, filled by Microsoft's SDK."""

import gzip
import json
import random
from contextlib import closing
from datetime import UTC, datetime, timedelta

import pytest
from azure.storage.blob import ContentSettings, generate_blob_sas

from tests.harness import tree
from tests.harness.azurite import Container

AWKWARD = ["50%.jpg", "a#b.jpg", "a%20b.jpg", "a b.jpg", "é+.jpg", "k=v,w.jpg", "q?&<x>.jpg"]
PREFIX = "v 1%"


@pytest.fixture(scope="module")
def photos(azurite):
    """A container, and the files that its prefix stands for."""
    with closing(Container(azurite, max_single_put_size=4 << 20)) as container:

        def upload(blobs, **options):
            container.upload({f"{PREFIX}/{name}": data for name, data in blobs.items()}, **options)
            return blobs

        files = upload({name: name.encode() for name in AWKWARD} | {"d/x.jpg": b"x", "e.txt": b""})
        files |= upload({"large.bin": random.Random(0).randbytes((17 << 20) + 1)})
        labelled = ContentSettings(content_encoding="gzip")
        files |= upload({"packed.json": gzip.compress(b"{}")}, content_settings=labelled)
        upload({"d": b""}, metadata={"hdi_isfolder": "true"})
        container.upload({f"{PREFIX}0/beside.jpg": b"not under the prefix"})
        yield container, files


@pytest.mark.parametrize("credential", ["key", "sas", "connection string"])
def test_a_prefix_arrives_unchanged_and_a_rerun_skips_it(stager, photos, tmp_path, credential):
    container, files = photos
    url, env = {
        "key": (f"{container.url}/v%201%25", {"AZURE_STORAGE_KEY": container.key}),
        "sas": (container.sas_url(prefix="v%201%25/"), {}),
        "connection string": (
            f"abfss://{container.name}@{container.account}.dfs.core.windows.net/{PREFIX}",
            {"AZURE_STORAGE_CONNECTION_STRING": container.connection_string},
        ),
    }[credential]
    first = stager("download", url, tmp_path, "--json", env=env).json
    assert tree(tmp_path) == files
    assert (first["downloaded"], first["bytes"]) == (len(files), sum(map(len, files.values())))
    assert first["requests"] > len(files) + 1  # the large one came in ranges

    (tmp_path / "a b.jpg").write_bytes(b"edited")
    again = stager("download", url, tmp_path, "--json", env=env).json
    assert (again["downloaded"], again["skipped"], again["requests"]) == (1, len(files) - 1, 2)
    assert tree(tmp_path) == files


@pytest.mark.parametrize("credential", ["key", "read-only sas"])
def test_a_list_is_rechecked_without_listing(stager, container, tmp_path, credential):
    files = container.upload({name: name.encode() for name in AWKWARD} | {"e.txt": b""})
    container.upload({"unlisted": b"x"})
    env = {"AZURE_STORAGE_SERVICE_ENDPOINT": container.url.rpartition("/")[0]}
    if credential == "key":
        env["AZURE_STORAGE_ACCOUNT_KEY"] = container.key
    else:
        env["AZURE_STORAGE_SAS_TOKEN"] = container.sas("r")
    command = "download", f"az://{container.name}", tmp_path, "--files", "-", "--json"
    assert stager(*command, env=env, input=json.dumps(list(files))).json["requests"] == len(files)
    assert tree(tmp_path) == files

    files |= container.upload({"é+.jpg": b"new"})
    again = stager(*command, env=env, input=json.dumps(list(files))).json
    assert (again["downloaded"], again["bytes"], again["requests"]) == (1, 3, len(files))
    assert tree(tmp_path) == files


def test_a_wrong_stored_md5_fails_unless_waived(stager, container, tmp_path):
    wrong = container.upload({"small": b"a", "large": bytes(9 << 20)})
    for name in wrong:
        settings = ContentSettings(content_md5=bytearray(16))
        container.client.get_blob_client(name).set_http_headers(settings)
    good = container.upload({"good": b"b"})
    result = stager("download", container.sas_url(), tmp_path, code=1)
    assert "2 failed, checksum" in result.stderr
    assert "--no-checksum" in result.stderr
    assert tree(tmp_path) == good
    stager("download", container.sas_url(), tmp_path, "--no-checksum")
    assert tree(tmp_path) == good | wrong


def test_a_public_container_needs_no_credential(stager, container, tmp_path):
    files = container.upload({"a": b"a"})
    assert "not public" in stager("download", container.url, tmp_path, code=3).stderr
    container.client.set_container_access_policy({}, public_access="container")
    stager("download", container.url, tmp_path)
    assert tree(tmp_path) == files


@pytest.mark.parametrize("scope", ["container", "blob"])
def test_a_single_blob_is_a_source(stager, container, tmp_path, scope):
    container.upload({"d/a.tar": b"a"})
    expiry = datetime.now(UTC) + timedelta(hours=1)
    place = container.account, container.name, "d/a.tar"
    for_blob = generate_blob_sas(*place, account_key=container.key, permission="r", expiry=expiry)
    sas = for_blob if scope == "blob" else container.sas()
    stager("download", f"{container.url}/d/a.tar?{sas}", tmp_path)
    assert tree(tmp_path) == {"a.tar": b"a"}

"""Datastore URLs and data assets, against a management endpoint on loopback."""

import asyncio
import json
import pickle
import re

import pytest

import stager as library
from stager.blocking import run
from stager.engine.engine import Engine
from stager.launchers import detect_shard
from stager.options import Options, SourceOptions
from stager.sources.azureml.workspaces import AssetRecorder
from stager.sources.request import Address
from stager.sources.session import Session
from stager.storage.signers import Withheld
from stager.storage.urls import parse_location
from tests.harness import ROOT, tree
from tests.sources.azureml.management import CONFIG, GROUP, JOB, LONG, SUBSCRIPTION

pytestmark = pytest.mark.filterwarnings("ignore::marshmallow.warnings.Marshmallow4Warning")

FILES = {"a.jpg": b"a", "cam 1/50%.jpg": b"b", "c.jpg": b"c"}
SOURCE = f"{LONG}/datastores/blobs/paths/raw"
SHORT = "azureml://datastores/blobs/paths/raw/"


@pytest.fixture(autouse=True)
def blobs(sim):
    sim.put_all({f"raw/{name}": data for name, data in FILES.items()})


@pytest.fixture
def in_job(monkeypatch):
    for name, value in JOB.items():
        monkeypatch.setenv(name, value)


def reads(sim):
    return [request for request in sim.log if request.kind in ("get", "list")]


def test_a_blob_datastore_is_read_with_its_own_secret(stager, management, sim):
    result = stager("download", SOURCE.replace("resourcegroups", "resourceGroups"), "out", "--json")
    assert tree("out") == FILES
    assert management.calls == ["datastores_get", "datastores_list_secrets"]
    assert all("sig" in got.query and "authorization" not in got.headers for got in reads(sim))
    assert [got.query["resource"] for got in sim.log if got.kind == "token"] == [management.url]
    assert "sig=" not in result.stdout + result.stderr


def test_a_datastore_may_hand_out_its_key(management, sim):
    management.secret = lambda: management.models.AccountKeyDatastoreSecrets(key=sim.key)
    library.download(SOURCE, "out")
    assert tree("out") == FILES
    assert all(got.headers["authorization"].startswith("SharedKey") for got in reads(sim))


@pytest.mark.parametrize("datastore", ["lake", "blobs"])
def test_without_a_secret_the_callers_identity_serves(management, sim, datastore):
    management.refusals["datastores_list_secrets"] = [403]
    library.download(f"{LONG}/datastores/{datastore}/paths/raw", "out")
    assert tree("out") == FILES
    assert all(got.headers["authorization"].startswith("Bearer") for got in reads(sim))


def test_login_passes_over_the_key_of_an_account_that_refuses_keys(management, sim, monkeypatch):
    sim.configure(key_access=False)
    with pytest.raises(library.CredentialError, match=r"AUTH_MODE=login.*AzureML datastore blobs"):
        library.download(SOURCE, "out")
    monkeypatch.setenv("AZURE_STORAGE_AUTH_MODE", "login")
    assert library.download(SOURCE, "out").downloaded == 3
    assert management.calls.count("datastores_list_secrets") == 2  # both in the first run


def add_asset(management, name, version, uri, kind="uri_folder"):
    management.assets[name, version] = {"properties": {"dataType": kind, "dataUri": uri}}


def test_a_data_asset_is_a_source_or_a_list(management, in_job, registry, sim, write):
    sim.put_all({"old/x": b"x", "names.txt": b"a.jpg\n", "table/MLTable": b"paths:\n- file: c.jpg"})
    add_asset(management, "photos", "1", sim.url("old", sas=False))
    add_asset(management, "photos", "spring", SHORT)
    add_asset(management, "names", "1", f"{LONG}/datastores/blobs/paths/names.txt", "uri_file")
    add_asset(management, "table", "1", f"{LONG}/datastores/blobs/paths/table/", "mltable")
    library.download("azureml:photos:1", "one")
    library.download("azureml:photos@latest", "two")
    library.download("azureml:photos:spring", "three", files="azureml:names:1")
    library.download("azureml:photos:spring", "four", files="azureml:table:1")
    assert list(map(tree, ("one", "two"))) == [{"x": b"x"}, FILES]
    assert list(map(tree, ("three", "four"))) == [{"a.jpg": b"a"}, {"c.jpg": b"c"}]
    assert library.wait("two", for_source="azureml:photos@latest", timeout=0).files == 3
    config = b'jitter = 0\n[[dataset]]\nsource = "azureml:photos:1"\ndest = "five"'
    assert library.hook(write({"node.toml": config}, ".") / "node.toml").ready


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("azureml:web:2", "has no data asset azureml:web:2"),
        ("azureml:absent@latest", "has no data asset"),
        ("azureml:web:1", "not in Azure Blob storage"),
        ("azureml:table:1", "--files azureml:table:1"),
        ("azureml:..:1", "names no data asset"),
        ("azureml:web@newest", "azureml:NAME@latest"),
    ],
)
def test_an_asset_that_cannot_serve_says_why(management, in_job, source, message):
    add_asset(management, "web", "1", "https://example.invalid/data/")
    add_asset(management, "table", "1", SHORT, "mltable")
    with pytest.raises(library.UsageError, match=message):
        library.download(source, "out")


def test_a_secret_that_ends_is_fetched_again_once(management, sim):
    tokens, models = [sim.sas(lifetime=-60), sim.sas()], management.models
    management.secret = lambda: models.SasDatastoreSecrets(sas_token=tokens.pop(0))
    assert library.download(SOURCE, "out", files=list(FILES)).downloaded == 3
    assert management.calls.count("datastores_list_secrets") == 2


def test_a_secret_that_never_works_ends_the_run(management, sim):
    models = management.models
    management.secret = lambda: models.SasDatastoreSecrets(sas_token=sim.sas(lifetime=-60))
    with pytest.raises(library.CredentialError, match="expired"):
        library.download(SOURCE, "out")


@pytest.mark.parametrize(
    ("path", "content"),
    [
        ("config.json", json.dumps(CONFIG).encode("utf-8-sig")),
        (".azureml/config.json", json.dumps(CONFIG).encode("utf-16")),
        (
            ".azureml/config.json",
            b'{"Scope": "/subscriptions/%s/resourceGroups/%s/providers/'
            b'Microsoft.MachineLearningServices/workspaces/lab"}'
            % (SUBSCRIPTION.encode(), GROUP.encode()),
        ),
    ],
    ids=["bom", "utf-16", "scope"],
)
def test_the_workspace_comes_from_a_config_above(management, write, monkeypatch, path, content):
    project = write({path: content, "model/config.json": b'{"hidden_size": 8}'}, "project")
    monkeypatch.chdir(project / "model")
    assert library.download(SHORT, "out").downloaded == 3


def test_a_jobs_workspace_wins_over_a_config(management, in_job, write):
    write({"config.json": json.dumps(CONFIG | {"workspace_name": "old"}).encode()}, ".")
    assert library.download(SHORT, "out").downloaded == 3


@pytest.mark.parametrize("text", [b'{"workspace_name": "lab",', b'{"resource_group": "vision"}'])
def test_a_broken_config_is_not_passed_over(management, write, text):
    write({"config.json": text}, ".")
    with pytest.raises(library.UsageError, match=r"config\.json must be JSON"):
        library.download(SHORT, "out")


def test_a_list_and_its_cells_may_be_datastore_urls(management, sim):
    cells = [
        f"{SOURCE}/a.jpg",
        "AmlDatastore://lake/raw/cam 1/50%.jpg",  # another datastore on the same container
        f"{SHORT}c.jpg",
        "azureml://datastores/other/paths/raw/a.jpg",
        "azureml://datastores/absent/paths/raw/a.jpg",
    ]
    sim.put("labels.jsonl", "".join(json.dumps({"image_url": c}) + "\n" for c in cells).encode())
    report = library.download(SOURCE, "out", files=f"{LONG}/datastores/blobs/paths/labels.jsonl")
    assert tree("out") == FILES
    assert [failure.row for failure in report.failures] == [4, 5]
    assert management.calls.count("datastores_get") == 4
    assert management.calls.count("datastores_list_secrets") == 1
    assert pickle.loads(pickle.dumps(report)).staged(cells) == [True, True, True, False, False]


def test_cells_are_resolved_for_a_plain_source_too(management, in_job, sim):
    library.download(sim.url("raw"), "out", files=[f"{SHORT}a.jpg"])
    assert tree("out") == {"a.jpg": b"a"}


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (f"{LONG}/datastores/share/paths/x", r"mount -t cifs //simulated\.file\.core\.\S+/code "),
        (f"{LONG}/datastores/blob/paths/x", "no datastore blob. It has blobs, lake, other, share"),
        (f"{LONG}2/datastores/blobs/paths/x", "no workspace lab2"),
        (f"{LONG}/datastores/../paths/x", "names no path in a datastore"),
        ("azureml://jobs/17/outputs/model", "names no path in a datastore"),
        (SHORT, "Found no AzureML workspace"),
    ],
)
def test_errors_say_what_to_do(management, source, message):
    with pytest.raises(library.UsageError, match=message):
        library.download(source, "out")


def test_passing_refusals_are_retried_and_a_missing_role_is_not(management):
    management.refusals["datastores_get"] = [429, 500, 403]
    with pytest.raises(library.CredentialError, match="role on the workspace"):
        library.download(SOURCE, "out")
    assert len(management.calls) == 3


def test_a_host_that_a_datastore_names_gets_no_credential_of_the_users(management, sim):
    async def signer_for(url):
        async with Session(Options(SourceOptions, {})) as session:
            store = await session.open_store(Address(url))
            return await store.signed(lambda signer: asyncio.sleep(0, signer))

    management.datastores["lake"].update({"accountName": "x", "endpoint": "example.invalid"})
    assert isinstance(run(signer_for(f"{LONG}/datastores/lake/paths/raw")), Withheld)


def test_a_job_stages_the_asset_that_publish_recorded(stager, management, in_job, sim, write):
    registry = ["--registry", "azureml://datastores/blobs/paths/reg"]
    notes = ["--description", "Three photos", "--tag", "split=train"]
    made = stager("publish", write(FILES), "photos", "--azureml", "--json", *registry, *notes).json
    asset = management.asset("photos", "1")
    assert (made["asset"], asset.name, asset.version) == ("azureml:photos:1", "photos", "1")
    assert (asset.type, asset.description) == ("uri_file", "Three photos")
    assert (asset.tags, asset.properties) == ({"split": "train"}, {"stager.digest": made["digest"]})

    name = asset.path.removeprefix(f"{LONG}/datastores/blobs/paths/")
    copy = write({"INPUT_photos/manifest": sim.content(name)}, "job") / "INPUT_photos/manifest"
    for dest, source in {"mounted": copy, "direct": asset.path, "named": made["asset"]}.items():
        assert library.download(source, dest).digest == made["digest"]
        assert tree(dest) == FILES


def test_an_asset_that_failed_is_recorded_by_running_again(management, in_job, registry, sim):
    management.refusals["data_versions_create_or_update"] = [403]
    with pytest.raises(library.CredentialError, match="kill:1, which is in the registry"):
        library.register(SHORT, "kill", azureml=True)
    for _ in range(2):
        again = library.register(SHORT, "kill", azureml=True)
        assert (again.new, again.asset) == (False, "azureml:kill:1")
    assert management.calls.count("data_versions_create_or_update") == 2
    assert management.asset("kill", "1").path == again.manifest
    assert again.source == f"{SOURCE}/"
    assert library.download("kill:1", "out").downloaded == 3


def test_an_asset_outside_a_datastore_has_a_wasbs_url(management, in_job, registry, sim, write):
    made = library.publish(write(FILES), "photos")
    in_azure = f"https://{sim.account}.blob.core.windows.net/{sim.container}/reg"

    async def record():
        async with Session(Options(SourceOptions, {})) as session:
            catalog = await session.open_catalog(Engine(session.limiter))
            recorder = await AssetRecorder.open(
                session.workspaces(), in_azure, parse_location(in_azure, None).url
            )
            await recorder.record(await catalog.latest("photos"))

    run(record())
    path = management.asset("photos", "1").path
    assert path.startswith("wasbs://data@simulated.blob.core.windows.net/reg/manifests/photos/")
    assert library.download(path, "out").digest == made.digest  # at the configured endpoint


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_documented_job_loads_and_knows_its_shard(tmp_path):
    from azure.ai.ml import load_job

    page = (ROOT / "docs/azureml.md").read_text()
    (tmp_path / "job.yml").write_text(re.search(r"```yaml\n(.*?)```", page, re.DOTALL)[1])
    job = load_job(tmp_path / "job.yml")
    assert job.distribution.type == "pytorch"  # which sets NODE_RANK
    shard = detect_shard(job.environment_variables | {"NODE_RANK": "1"})
    assert shard.count == job.resources.instance_count


def test_someone_elses_asset_is_left_alone(management, in_job, registry, write):
    theirs = {"properties": {"dataType": "uri_folder", "dataUri": SOURCE}}
    management.assets["photos", "1"] = theirs
    with pytest.raises(library.UsageError, match="holds something else"):
        library.publish(write(FILES), "photos", azureml=True)
    assert management.assets == {("photos", "1"): theirs}


def test_an_asset_that_cannot_work_is_refused_before_any_upload(management, registry, sim, write):
    with pytest.raises(library.UsageError, match="Found no AzureML workspace"):
        library.publish(write(FILES), "photos", azureml=True)
    with pytest.raises(library.UsageError, match="registry that jobs can read"):
        library.publish(write(FILES), "photos", azureml=True, registry="local")
    assert sim.stats.put == 0

"""Credentials that are wrong, that expire, and that must stay where they belong."""

import asyncio
import base64
import threading
import time
from types import SimpleNamespace

import pytest

import stager as library
from stager.engine.engine import Engine
from stager.errors import CredentialError
from stager.options import Options, SourceOptions
from stager.selection.entry import Entry
from stager.selection.manifest_format import write_manifest
from stager.simulator import GeneratedBlobs
from stager.simulator.auth import CLIENT_ID
from stager.sources.session import Session
from stager.storage import entra
from stager.storage.blob import BlobStore
from stager.storage.settings import Settings
from stager.storage.shared_secrets import Secrets
from stager.storage.signers import Signer
from stager.storage.urls import parse_location
from tests.harness import tree, wait_until

BLOBS = GeneratedBlobs(120, size=64)
FILES = {name: BLOBS.content(name) for name in BLOBS.names()}


@pytest.fixture
def sim(simulate):
    return simulate(BLOBS)


@pytest.fixture
def download(sim, tmp_path, monkeypatch):
    """In this process, which has azure-identity loaded already."""

    def run(env=(), url=None, **options):
        for name, value in dict(env).items():
            monkeypatch.setenv(name, value)
        url = url or sim.url(sas=False)
        return library.download(url, tmp_path / "dest", progress=False, **options)

    return run


def gets(sim):
    return [request for request in sim.log if request.kind == "get"]


@pytest.mark.parametrize("kind", ["app-service", "azureml", "azureml-user", "imds"])
def test_a_managed_identity_is_asked_once(sim, download, kind):
    assert download(sim.identity_env(kind)).downloaded == len(FILES)
    (asked,) = (request for request in sim.log if request.kind == "token")
    assert asked.name == kind
    assert asked.query.get("clientid") == (CLIENT_ID if kind == "azureml" else None)


def test_a_workload_identity_and_no_token_left_behind(stager, sim, tmp_path):
    env = sim.identity_env("workload")
    result = stager("download", sim.url(sas=False), tmp_path, "--json", env=env)
    assert tree(tmp_path) == FILES
    assert [request.name for request in sim.log if request.kind == "token"] == ["workload"]
    token = gets(sim)[0].headers["authorization"].removeprefix("Bearer ")
    assert token not in result.stdout + result.stderr
    assert not any(token.encode() in path.read_bytes() for path in tmp_path.glob(".stager*"))


def test_short_tokens_are_refreshed_once_for_all_processes(stager, sim, tmp_path):
    sim.configure(token_lifetime=3, latency=0.1)
    flags = "--processes", 2, "--max-requests", 24, "--json"
    report = stager("download", sim.url(sas=False), tmp_path, *flags, env=sim.identity_env()).json
    assert tree(tmp_path) == FILES
    assert report["processes"] == 2
    assert 2 <= sim.stats.token <= report["seconds"] / 1.5 + 1


def test_a_token_is_replaced_early_and_an_outage_meanwhile_costs_nothing(monkeypatch):
    fetches, now = [], [0.0]

    async def fetch_token(*_):
        fetches.append(None)
        if len(fetches) == 2:
            raise entra.NoTokenError("down")
        return entra.Token(f"token {len(fetches)}", 3600, "")

    async def scenario():
        tokens = entra.Tokens(Settings(), Secrets(), "storage")
        for now[0], asked, token in (
            (0, 1, 1),
            (3299, 1, 1),
            (3301, 2, 1),
            (3302, 2, 1),
            (3304, 3, 3),
        ):
            await asyncio.gather(*(tokens.current() for _ in range(9)))
            await asyncio.sleep(0)
            assert len(fetches) == asked
            assert (await tokens.current()).token == f"token {token}"

    monkeypatch.setattr(entra, "fetch_token", fetch_token)
    monkeypatch.setattr(entra, "monotonic", lambda: now[0])
    asyncio.run(scenario())


def test_a_revoked_token_is_replaced_once_even_if_entra_falters(sim, download):
    def revoke(_):
        sim.revoke_tokens()
        sim.fail(on="token", status=400, times=1)

    sim.fail(skip=20, times=1, callback=revoke)
    assert download(sim.identity_env("imds")).downloaded == len(FILES)
    assert sim.stats.token == 3


@pytest.mark.parametrize("public", [True, False])
def test_with_nothing_configured_sign_in_waits_for_a_refusal(sim, monkeypatch, public):
    sim.configure(anonymous=public)
    for name, value in sim.identity_env("imds").items():
        monkeypatch.setenv(name, value)

    async def size():
        credential = entra.EntraCredential(
            entra.Tokens(Settings(), Secrets(), "storage"), Signer(), eager=False
        )
        store = BlobStore(parse_location(sim.url(sas=False), None), credential)
        async with Session(Options(SourceOptions, {})) as session:
            session.push_async_callback(store.close)
            return (await Engine(session.limiter).call(store.properties, BLOBS.name(0))).size

    assert asyncio.run(size()) == 64
    assert sim.stats.token == (not public)


def test_reads_go_on_in_all_processes_when_the_sas_file_is_replaced(stager, sim, tmp_path):
    def rotate(_):
        sas_file.write_text(new + "\n")
        sim.configure(clock_offset=2000)  # the old one has lapsed

    sas_file, dest, new = tmp_path / "sas", tmp_path / "dest", sim.sas(lifetime=9000)
    sas_file.write_text(sim.sas(lifetime=1000))
    sim.configure(latency=0.1)
    sim.fail(skip=80, times=1, callback=rotate)
    flags = "--sas-file", sas_file, "--processes", 2, "--concurrency", 6, "--json"
    assert stager("download", sim.url(sas=False), dest, *flags).json["processes"] == 2
    assert tree(dest) == FILES
    assert gets(sim)[0].query["se"] != gets(sim)[-1].query["se"]


def test_a_sas_that_lapses_waits_for_its_replacement(sim, download, tmp_path):
    def replace_late():
        wait_until(lambda: any(request.status == 403 for request in sim.log))
        time.sleep(0.3)
        sas_file.write_text(sim.sas(lifetime=9000))

    sas_file = tmp_path / "sas"
    sas_file.write_text(sim.sas(lifetime=1000))
    sim.fail(skip=20, times=1, callback=lambda _: sim.configure(clock_offset=2000))
    threading.Thread(target=replace_late, daemon=True).start()
    assert download(sas_file=sas_file).downloaded == len(FILES)
    assert any(request.status == 403 for request in sim.log)


@pytest.mark.parametrize(("offset", "processes"), [(3600, 1), (-3600, 2)])
def test_a_key_signs_by_the_clock_of_storage(sim, download, offset, processes):
    sim.configure(clock_offset=offset)
    env = {"AZURE_STORAGE_CONNECTION_STRING": sim.connection_string}
    assert download(env, files=FILES, processes=processes).downloaded == len(FILES)


def test_a_token_that_this_clock_thinks_expired_is_used(sim, download):
    class Own:
        async def get_token(self, scope):
            asked.append(scope)
            return SimpleNamespace(token=sim.token(), expires_on=time.time() - 3600)

    asked = []
    assert download(storage_options={"credential": Own()}).downloaded == len(FILES)
    assert asked == ["https://storage.azure.com/.default"]


WRONG = {
    "none": (lambda sim: {}, "not public"),
    "key": (lambda sim: {"account_key": base64.b64encode(b"x").decode()}, "the current one"),
    "expired": (lambda sim: {"sas_token": sim.sas(lifetime=-60)}, "SAS expired at 20"),
    "signature": (lambda sim: {"sas_token": sim.sas().replace("sp=rl", "sp=r")}, "cut short"),
    "no read": (lambda sim: {"sas_token": sim.sas("l")}, r"read permission \(sp=r\)"),
    "no role": (lambda sim: own(sim.token(role=None)), "Storage Blob Data Reader"),
    "tenant": (lambda sim: own("foreign"), "Sign in to the tenant"),
}


def own(token):
    token = SimpleNamespace(token=token, expires_on=time.time() + 3600)
    return {"credential": SimpleNamespace(get_token=lambda scope: token)}


@pytest.mark.parametrize("kind", WRONG)
def test_a_wrong_credential_stops_a_long_list_early(sim, download, kind):
    options, words = WRONG[kind]
    with pytest.raises(CredentialError, match=words):
        download(files=map(str, range(5000)), storage_options=options(sim), concurrency=8)
    assert sim.stats.requests < 100


def test_a_sas_that_cannot_list_says_so(stager, sim, tmp_path):
    message = stager("download", sim.url(permissions="r"), tmp_path, code=3).stderr
    assert "list permission (sp=l)" in message
    assert "--files" in message


def test_a_sas_file_that_is_stale_from_the_start_is_not_waited_for(sim, download, tmp_path):
    (tmp_path / "sas").write_text(sim.sas(lifetime=-60))
    with pytest.raises(CredentialError, match="expired"):
        download(sas_file=tmp_path / "sas")
    assert sim.stats.requests == 1


@pytest.mark.parametrize("kind", ["sas", "key", "token"])
def test_no_credential_follows_a_list_a_redirect_or_a_manifest(
    sim, simulate, download, tmp_path, kind
):
    other = simulate(BLOBS)  # the same account's name, and the same key
    env = {
        "sas": {"AZURE_STORAGE_SAS_TOKEN": sim.sas()},
        "key": {"AZURE_STORAGE_ACCOUNT": sim.account, "AZURE_STORAGE_KEY": sim.key},
        "token": sim.identity_env(),
    }[kind]
    first, second, third, *_ = FILES
    sim.fail(second, redirect=other.url(second, sas=False))
    report = download(env, files=[first, second, other.url(third, sas=False)])
    assert [failure.cause for failure in report.failures] == ["rejected", "bad_name"]
    assert other.stats.connections == 0

    manifest = tmp_path / "other.stager"
    with manifest.open("wb") as out:
        write_manifest(out, other.url(sas=False), [[Entry(third, 64, "0x1")]])
    with pytest.raises(CredentialError, match="No credential was sent"):
        download(env, manifest)
    assert other.log
    assert not any("sig" in sent.query or "authorization" in sent.headers for sent in other.log)


def test_a_manifest_cannot_hand_the_environment_to_adlfs(download, tmp_path):
    with (manifest := tmp_path / "chain.stager").open("wb") as out:
        write_manifest(out, "simplecache::az://c::memory://x", [[Entry("a", 1, "0x1")]])
    with pytest.raises(library.UsageError, match="inside a chain"):
        download(url=manifest)

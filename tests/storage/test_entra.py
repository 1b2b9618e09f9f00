"""What a real account and its identity endpoints do on the first day."""

import asyncio
import base64
import json
import re
import time
from types import SimpleNamespace

import certifi
import pytest

import stager
from stager.engine.retries import History, RetryPolicy
from stager.errors import CredentialError
from stager.simulator import GeneratedBlobs
from stager.simulator.auth import shared_key_text, sign
from stager.simulator.settings import TENANT_ID
from stager.storage import entra, sign_in
from stager.storage.base import RequestError
from stager.storage.settings import Settings
from stager.storage.shared_secrets import Secrets
from stager.storage.signers import SharedKey
from tests.harness import free_port

BLOBS = GeneratedBlobs(200, size=8)
NAMES = list(BLOBS.names())
OTHER_TENANT = "99999999-9999-9999-9999-999999999999"


@pytest.fixture
def sim(simulate):
    return simulate(BLOBS)


@pytest.fixture
def setenv(monkeypatch):
    monkeypatch.setenv("PATH", "")  # no az command, unless a test makes one
    monkeypatch.setattr(entra, "_REFETCH_SECONDS", 0.05)
    monkeypatch.setattr(entra, "_FIRST_TOKEN_SECONDS", 0.3)
    return lambda env: [monkeypatch.setenv(*variable) for variable in env.items()]


@pytest.fixture
def download(sim, tmp_path, setenv):
    def run(env=(), url=None, **options):
        setenv(dict(env))
        return stager.download(
            url or sim.url(sas=False), tmp_path / "dest", progress=False, **options
        )

    return run


@pytest.fixture
def az_login(tmp_path):
    """Variables under which `az` gives one token by default, and another for a named tenant."""

    def variables(default, for_tenant=""):
        def reply(token):
            fields = {"expires_on": int(time.time()) + 3600, "expiresOn": "2099-01-01 00:00:00.0"}
            return json.dumps({"accessToken": token, **fields})

        (tmp_path / "az").write_text(
            f'#!/bin/sh\ncase "$*" in *"--tenant {TENANT_ID}"*) echo \'{reply(for_tenant)}\' ;;\n'
            f"*) echo '{reply(default)}' ;; esac\n"
        )
        (tmp_path / "az").chmod(0o755)
        return {"PATH": str(tmp_path)}

    return variables


@pytest.mark.parametrize(
    ("kind", "status"), [("imds", 429), ("imds", 410), ("azureml", 503), ("azureml-user", 429)]
)
def test_a_busy_identity_endpoint_is_waited_out(sim, download, az_login, kind, status):
    sim.fail(on="token", status=status, times=4)
    env = sim.identity_env(kind) | az_login("another identity, which must not stand in")
    assert download(env, take=3).downloaded == 3
    assert sim.stats.token == 5


@pytest.mark.parametrize(
    ("patience", "spell", "served", "longest"),
    [(60, 70, True, 81), (60, 20, True, 28), (60, 999, False, 81), (5, 70, False, 6)],
)
def test_a_read_outlasts_an_update_of_the_identity_endpoint(
    monkeypatch, patience, spell, served, longest
):
    now = 0.0

    async def fetch_token(*_):
        if now < spell:
            raise entra.NoTokenError("410", busy=True)
        return entra.Token("token", 3600, "")

    async def read():
        nonlocal now
        tokens = entra.Tokens(Settings(), Secrets(), "storage")
        policy, history = RetryPolicy(patience), History(now)
        while True:
            try:
                return bool(await tokens.current())
            except RequestError as error:
                try:
                    now += policy.delay(now, error, history)
                except CredentialError:
                    return False

    monkeypatch.setattr(entra, "monotonic", lambda: now)
    monkeypatch.setattr(entra, "fetch_token", fetch_token)
    assert asyncio.run(read()) == served
    assert now < longest


@pytest.mark.parametrize("status", [404, 500])
def test_a_late_identity_is_waited_for(sim, download, monkeypatch, status):
    monkeypatch.setattr(entra, "_FIRST_TOKEN_SECONDS", 60)
    sim.fail(on="token", status=status, times=3)
    assert download(sim.identity_env("imds"), take=3).downloaded == 3


@pytest.mark.parametrize("trouble", ["down", "silent", 400, 500])
def test_an_identity_endpoint_that_never_works_ends_the_run(sim, download, monkeypatch, trouble):
    env = sim.identity_env("imds")
    if trouble == "down":
        env["AZURE_POD_IDENTITY_AUTHORITY_HOST"] = f"http://127.0.0.1:{free_port()}"
    elif trouble == "silent":
        monkeypatch.setattr(sign_in, "_FETCH_SECONDS", 0.5)
        sim.fail(on="token", delay=2)
    else:
        sim.fail(on="token", status=trouble)
    words = "nothing for 0.5 s" if trouble == "silent" else "ManagedIdentityCredential"
    with pytest.raises(CredentialError, match=f"az login.*{words}"):
        download(env)


@pytest.mark.parametrize("status", [400, 500])
def test_an_error_in_plain_text_does_not_hide_az_login(sim, download, az_login, status):
    sim.fail(on="token", status=status)
    assert download(sim.identity_env("azureml") | az_login(sim.token()), take=3).downloaded == 3


def test_the_jobs_user_comes_before_the_clusters_identity(sim, download):
    env = sim.identity_env("azureml") | sim.identity_env("azureml-user")
    download(env, take=1)
    sim.fail("azureml-user", on="token", status=400)
    download(env, take=2)
    asked = [request.name for request in sim.log if request.kind == "token"]
    assert asked == ["azureml-user", "azureml-user", "azureml"]


def test_a_token_is_fetched_for_the_tenant_that_storage_names(sim, download, az_login):
    sim.fail(on="token", status=400)
    env = sim.identity_env("imds") | az_login(sim.token(tenant=OTHER_TENANT), sim.token())
    assert download(env, take=3).downloaded == 3


@pytest.mark.parametrize("identity", ["foreign", "without a role", "broken"])
@pytest.mark.parametrize("level", ["blob", True])
def test_public_data_is_read_whatever_the_identity(sim, download, tmp_path, identity, level):
    if identity == "broken":
        sim.fail(on="token", status=400)
    settings = {"foreign": {"token_tenant": OTHER_TENANT}, "without a role": {"token_role": None}}
    sim.configure(anonymous=level, **settings.get(identity, {}))
    files = NAMES if level == "blob" else None
    assert download(sim.identity_env("azureml"), files=files).downloaded == len(NAMES)
    pinned = stager.manifest(sim.url(sas=False), tmp_path / "m.stager", files=files, progress=False)
    assert pinned.files == len(NAMES)  # which tries a listing, where one could save requests


def test_a_foreign_identity_is_told_the_tenant(sim, download):
    sim.configure(token_tenant=OTHER_TENANT)
    with pytest.raises(CredentialError) as refused:
        download(sim.identity_env("azureml"))
    order = f"{TENANT_ID}.*managed identity with the client id 2222.*request id 0000.*Issuer"
    assert re.search(order, str(refused.value))
    assert sim.stats.token == 2


def test_a_missing_role_names_the_object_id(sim, download):
    claims = base64.urlsafe_b64encode(b'{"oid": "the-object"}').decode().rstrip("=")
    token = SimpleNamespace(token=f"head.{claims}.signature", expires_on=time.time() + 3600)
    with pytest.raises(CredentialError, match=r"storage_options \(object id the-object\)"):
        download(storage_options={"credential": SimpleNamespace(get_token=lambda scope: token)})


@pytest.mark.parametrize("credential", ["none", "sas", "identity"])
def test_a_firewall_is_named_first(sim, download, credential):
    sim.configure(firewall=True)
    env = sim.identity_env() if credential == "identity" else {}
    with pytest.raises(CredentialError, match=r"^The account's firewall.*dfs") as refused:
        download(env, sim.url(sas=credential == "sas"))
    assert "new one" not in str(refused.value)
    assert sim.stats.requests == 1


@pytest.mark.parametrize("variable", ["KEY", "ACCESS_KEY", "CONNECTION_STRING", "SAS_TOKEN"])
def test_a_refusal_names_the_variable_and_quotes_no_signature(sim, download, variable):
    value = {"CONNECTION_STRING": sim.connection_string, "SAS_TOKEN": sim.sas()}
    env = {f"AZURE_STORAGE_{variable}": value.get(variable, sim.key)}
    sim.configure(key="b3RoZXI=")
    with pytest.raises(CredentialError, match=f"from AZURE_STORAGE_{variable}\\.") as refused:
        download(env)
    (request,) = sim.log
    assert re.search(r"request id 0+-.*Its detail: .*ignature", str(refused.value))
    assert (request.query.get("sig") or request.headers["authorization"])[-30:] not in str(
        refused.value
    )


def test_shared_key_sorts_by_name_and_lowers_query_names(sim):
    headers = "x-ms-meta-a1: 1\r\nx-ms-meta-a: 2\r\nx-ms-meta-a_: 3\r\nx-ms-meta-a-b: 4\r\n"
    signer = SharedKey("simulated", base64.b64decode(sim.key))
    lines = signer.sign("GET", "/c/b", "versionId=7&Zone=1&comp=a%20b", headers)[1].splitlines()
    sent = dict(line.split(": ") for line in lines)
    query = {"versionId": "7", "Zone": "1", "comp": "a b"}
    request = SimpleNamespace(method="GET", path="/c/b", query=query, headers=sent)
    assert sent["authorization"].endswith(sign(sim.key, shared_key_text(request, "simulated")))


@pytest.mark.parametrize("trust", ["REQUESTS_CA_BUNDLE", "certifi"])
def test_an_image_without_system_certificates(
    simulate, tls, download, tmp_path, monkeypatch, trust
):
    secure = simulate(BLOBS, tls=(tls.cert, tls.key))
    env = {"SSL_CERT_FILE": str(tmp_path / "none"), "SSL_CERT_DIR": str(tmp_path / "none")}
    for variable in ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"):
        monkeypatch.delenv(variable, raising=False)
    if trust == "certifi":
        monkeypatch.setattr(certifi, "where", lambda: str(tls.ca))
    else:
        env[trust] = str(tls.ca)
    assert download(env, secure.url(), take=1).downloaded == 1

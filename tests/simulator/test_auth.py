import asyncio
import base64
import json
import os
import time
from datetime import UTC, datetime, timedelta

import pytest
from azure.core.exceptions import HttpResponseError
from azure.identity import ManagedIdentityCredential, WorkloadIdentityCredential, aio
from azure.storage import blob as azure

STORAGE = "https://storage.azure.com/.default"


@pytest.fixture(autouse=True)
def one_blob_and_no_outside_identity(sim, monkeypatch):
    sim.put("a", b"data")
    for name in list(os.environ):
        if name.startswith(("AZURE_", "IDENTITY_", "MSI_", "IMDS_")):
            monkeypatch.delenv(name)


@pytest.fixture
def outcome(sim, fetch):
    def outcome(query="", token=None, name="a", method="GET"):
        headers = {"x-ms-version": "2025-11-05"}
        if token:
            headers["Authorization"] = f"Bearer {token}"
        reply = fetch(f"{sim.url(name, sas=False)}?{query}", headers, method)
        return reply.status, reply.getheader("x-ms-error-code")

    return outcome


def test_anonymous_access_is_off_until_allowed_and_never_writes(sim, outcome):
    assert outcome() == (401, "NoAuthenticationInformation")
    sim.configure(anonymous=True)
    assert outcome() == (200, None)
    assert outcome(method="DELETE") == (401, "NoAuthenticationInformation")


def test_shared_key_checks_the_key_and_the_clock(sim, sdk):
    sim.configure(clock_offset=600)
    assert sdk.download_blob("a").readall() == b"data"
    sim.configure(clock_offset=1000)
    with pytest.raises(HttpResponseError, match="date header too old"):
        sdk.download_blob("a")
    sim.configure(clock_offset=0, key=base64.b64encode(b"rotated").decode())
    with pytest.raises(HttpResponseError, match="MAC signature"):
        sdk.download_blob("a")


def test_sas_checks_signature_permission_and_expiry(sim, outcome, fetch):
    sas, listing = sim.sas("r", lifetime=100), "restype=container&comp=list"
    assert outcome(sas) == (200, None)
    assert outcome(f"{sas}&{listing}", name="") == (403, "AuthorizationPermissionMismatch")
    assert outcome(sas.replace("sp=r", "sp=rl")) == (403, "AuthenticationFailed")
    assert outcome(sim.sas(container="other")) == (403, "AuthenticationFailed")
    sim.configure(clock_offset=200)
    assert outcome(sas) == (403, "AuthenticationFailed")
    assert b"not valid in the specified time frame" in fetch(sim.url("a", lifetime=-5)).read()


def test_sas_made_by_the_sdk_is_accepted(sim, outcome):
    expiry = datetime.now(UTC) + timedelta(hours=1)
    terms = {"account_key": sim.key, "permission": "r", "expiry": expiry}
    for_blob = azure.generate_blob_sas(sim.account, sim.container, "a", **terms)
    for_container = azure.generate_container_sas(sim.account, sim.container, **terms)
    for_account = azure.generate_account_sas(sim.account, resource_types="o", **terms)
    assert {outcome(sas) for sas in (for_blob, for_container, for_account)} == {(200, None)}
    assert outcome(for_blob, name="b") == (403, "AuthenticationFailed")


def test_bearer_tokens_have_a_role_and_a_lifetime(sim, outcome):
    invalid, forbidden = (
        (401, "InvalidAuthenticationInfo"),
        (403, "AuthorizationPermissionMismatch"),
    )
    reader = sim.token(role="reader")
    assert outcome(token=reader) == (200, None)
    assert outcome(token=reader, method="DELETE") == forbidden
    assert outcome(token=sim.token(role=None)) == forbidden
    assert outcome(token=sim.token(lifetime=-1)) == invalid
    sim.revoke_tokens()
    assert outcome(token=reader) == invalid


@pytest.mark.parametrize("kind", ["app-service", "azureml", "imds", "workload"])
@pytest.mark.parametrize("asynchronous", [False, True])
def test_azure_identity_gets_a_token_that_works(sim, outcome, monkeypatch, kind, asynchronous):
    env = sim.identity_env(kind)
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    sim.configure(token_lifetime=900)

    async def get_token():
        if kind == "workload":
            # aiohttp read SSL_CERT_FILE when it was imported.
            credential = aio.WorkloadIdentityCredential(connection_verify=env["SSL_CERT_FILE"])
        else:
            credential = aio.ManagedIdentityCredential()
        async with credential:
            return await credential.get_token(STORAGE)

    if asynchronous:
        token = asyncio.run(get_token())
    else:
        make = WorkloadIdentityCredential if kind == "workload" else ManagedIdentityCredential
        with make() as credential:
            token = credential.get_token(STORAGE)
    assert 800 < token.expires_on - time.time() <= 901
    assert [request.name for request in sim.log if request.status == 200] == [kind]
    assert outcome(token=token.token) == (200, None)


def test_identity_checks_its_caller_and_fails_to_a_script(sim, fetch, outcome):
    env = sim.identity_env()
    url = f"{env['IDENTITY_ENDPOINT']}?resource=https://management.azure.com"
    proof = {"X-IDENTITY-HEADER": env["IDENTITY_HEADER"]}
    assert fetch(url).status == 401
    sim.fail(on="token", status=400, times=1)
    sim.fail(on="token", status=410, times=2)
    replies = [fetch(url, proof) for _ in range(4)]
    assert [reply.status for reply in replies] == [400, 410, 410, 200]
    assert (sim.stats.token, sim.stats.requests) == (5, 0)
    for_management = json.load(replies[-1])["access_token"]
    assert outcome(token=for_management) == (401, "InvalidAuthenticationInfo")

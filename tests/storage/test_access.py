"""Which credential a host gets. Nothing here makes a request."""

import pytest

from stager.errors import CredentialError, UsageError
from stager.storage.access import Access
from stager.storage.entra import EntraCredential
from stager.storage.signers import Sas, SharedKey, Signer, Withheld
from stager.storage.urls import parse_location

AZURE = "https://acct.blob.core.windows.net"
KEY = SharedKey("acct", b"key")
SAS = Sas("sp=r&sig=x")
STRING = "AccountName=acct;AccountKey=a2V5"
WITH_SAS = {"ACCOUNT": "acct", "SAS_TOKEN": SAS.token}


@pytest.fixture
def choose(monkeypatch):
    """Keywords in capitals are AZURE_STORAGE_ variables, and the others storage_options."""

    def chosen(url="az://c", trusted=True, **given):
        for name in [name for name in given if name.isupper()]:
            monkeypatch.setenv(f"AZURE_STORAGE_{name}", given.pop(name))
        access = Access(given, None, "")
        location = parse_location(url, access.settings.endpoint)
        credential = access.credential(location, trusted=trusted)
        if isinstance(credential, EntraCredential):
            return location.endpoint.url, "entra" if credential.renew_at == 0 else "entra if asked"
        return location.endpoint.url, credential.signer

    return chosen


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"ACCOUNT": "acct", "KEY": "a2V5"}, KEY),
        ({"ACCOUNT_NAME": "acct", "ACCOUNT_KEY": "a2V5\n"}, KEY),
        ({"BLOB_ENDPOINT": "acct.blob.core.windows.net", "ACCESS_KEY": "a2V5"}, KEY),
        ({"SERVICE_ENDPOINT": f"{AZURE}/", "SAS_TOKEN": f'"?{SAS.token}"'}, SAS),
        ({"CONNECTION_STRING": f"{STRING};EndpointSuffix=core.windows.net;"}, KEY),
        ({"CONNECTION_STRING": f"BlobEndpoint={AZURE}/;SharedAccessSignature={SAS.token}"}, SAS),
        ({"CONNECTION_STRING": STRING, "ACCOUNT": "other", "SAS_TOKEN": "sig=other"}, KEY),
        ({**WITH_SAS, "KEY": "a2V5"}, SAS),
        ({**WITH_SAS, "ANON": "true"}, Signer()),
        ({**WITH_SAS, "AUTH_MODE": "login"}, "entra"),
        ({"ACCOUNT": "acct", "CLIENT_ID": "c", "TENANT_ID": "t", "CLIENT_SECRET": "s"}, "entra"),
        ({"ACCOUNT": "acct"}, "entra if asked"),
        ({**WITH_SAS, "account_key": "a2V5"}, KEY),
        ({**WITH_SAS, "credential": "a2V5"}, KEY),
        ({**WITH_SAS, "credential": object()}, "entra"),
        ({**WITH_SAS, "ANON": "true", "account_name": "acct", "anon": False}, SAS),
        ({"ACCOUNT": "other", "SAS_TOKEN": "sig=x", "account_name": "acct"}, "entra if asked"),
        (
            {"CONNECTION_STRING": "AccountName=b;AccountKey=", "account_name": "acct"},
            "entra if asked",
        ),
        ({"CONNECTION_STRING": f"{STRING};BlobEndpoint=http://a:1/acct", "endpoint": AZURE}, KEY),
        ({"SERVICE_ENDPOINT": "http://a:1/other", "connection_string": STRING}, KEY),
    ],
)
def test_variables_and_options(choose, given, expected):
    assert choose(**given) == (AZURE, expected)


def test_a_sas_in_the_url_comes_first(choose):
    assert choose(f"az://c?{SAS.token}", ACCOUNT="acct", KEY="a2V5", ANON="1") == (AZURE, SAS)


def test_the_sas_file_variable(choose, monkeypatch, tmp_path):
    (tmp_path / "sas").write_text(f"\ufeff{AZURE}/c?{SAS.token}\r\n")
    monkeypatch.setenv("STAGER_SAS_FILE", str(tmp_path / "sas"))
    assert choose(ACCOUNT="acct", SAS_TOKEN="sig=other") == (AZURE, SAS)


def test_development_storage(choose):
    url, signer = choose(CONNECTION_STRING="UseDevelopmentStorage=true")
    assert (url, signer.account) == ("http://127.0.0.1:10000/devstoreaccount1", "devstoreaccount1")


@pytest.mark.parametrize("given", [WITH_SAS, {"SAS_TOKEN": SAS.token}, {"AUTH_MODE": "login"}])
@pytest.mark.parametrize(
    ("endpoint", "trusted"),
    [
        ("https://www.example.test", True),
        ("https://www.example.test", False),
        ("https://acct.blob.core.windows.net.example.test", False),
        ("http://acct.blob.core.windows.net", False),
        ("http://127.0.0.1:1/acct", False),
    ],
)
def test_a_host_that_was_not_meant_gets_nothing(choose, given, endpoint, trusted):
    assert choose(f"{endpoint}/c", trusted, **given)[1] == Withheld(endpoint)


def test_a_secret_goes_to_its_own_account_only(choose):
    assert choose(f"{AZURE}/c", False, **WITH_SAS)[1] == SAS
    assert choose("http://azurite:1/acct/c", **WITH_SAS)[1] == SAS
    assert choose("https://other.blob.core.windows.net/c", **WITH_SAS)[1] == "entra if asked"
    custom = "https://data.example.test"
    assert choose(f"{custom}/c", False, SERVICE_ENDPOINT=custom, **WITH_SAS)[1] == SAS


@pytest.mark.parametrize(
    "given",
    [
        {"SAS_TOKEN": SAS.token},
        {"KEY": "a2V5"},
        {"sas_token": SAS.token},
        {"sas_file": "/never/read"},
        {"SERVICE_ENDPOINT": "data.example.test", "SAS_TOKEN": SAS.token},
        {"SERVICE_ENDPOINT": "acct.blob.core.chinacloudapi.cn", "SAS_TOKEN": SAS.token},
    ],
)
def test_a_secret_never_goes_to_an_account_that_only_a_file_names(choose, given):
    assert choose(f"{AZURE}/c", False, **given)[1] == "entra if asked"


def test_a_secret_without_an_account_serves_a_typed_url(choose):
    assert choose(f"{AZURE}/c", SAS_TOKEN=SAS.token)[1] == SAS


def test_a_token_never_travels_in_the_clear(choose):
    assert choose("http://acct.blob.core.windows.net/c", AUTH_MODE="login")[1] == Signer()


@pytest.mark.parametrize(
    ("given", "error", "words"),
    [
        ({"ACCOUNT": "acct", "KEY": "SECRET!"}, CredentialError, "not base64"),
        ({"SERVICE_ENDPOINT": "data.example.test", "KEY": "a2V5"}, CredentialError, "its account"),
        ({"url": f"{AZURE}/c?sv=SECRET"}, CredentialError, "cut short"),
        ({"ACCOUNT": "acct", "sas_file": "/missing"}, CredentialError, "No such file"),
        ({"CONNECTION_STRING": "AccountKey=SECRET"}, UsageError, "semicolons"),
        ({"ACCOUNT": f"{AZURE}?sig=SECRET"}, UsageError, "not a URL"),
        ({"acount_key": "SECRET"}, UsageError, "no 'acount_key'"),
    ],
)
def test_a_mistake_is_named_without_the_secret(choose, given, error, words):
    with pytest.raises(error, match=words) as caught:
        choose(**given)
    assert "SECRET" not in str(caught.value)

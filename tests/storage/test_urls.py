import pytest

from stager.errors import UsageError
from stager.redaction import redact
from stager.storage.urls import parse_endpoint, parse_location

PUBLIC = "https://acct.blob.core.windows.net"
DEFAULT = parse_endpoint(PUBLIC)


@pytest.mark.parametrize(
    "url",
    [
        "az://photos/v 1",
        "abfs://photos/v 1/",
        "az://photos@acct/v 1",
        "abfs://photos@acct.dfs.core.windows.net/v 1",
        "abfss://photos@acct.dfs.core.windows.net/v 1",
        "wasb://photos@acct.blob.core.windows.net/v 1",
        "wasbs://photos@acct.blob.core.windows.net/v 1",
        "https://acct.blob.core.windows.net/photos/v%201",
        "HTTPS://ACCT.dfs.core.windows.net:443/photos/v 1/",
    ],
)
@pytest.mark.parametrize("sas", ["", "sp=r&sig=a%2Bb"])
def test_every_form_means_the_same_place(url, sas):
    location = parse_location(f"{url}?{sas}" if sas else url, DEFAULT)
    assert (location.url, location.endpoint.account) == (f"{PUBLIC}/photos/v%201/", "acct")
    assert location.sas == sas
    assert "sig" not in repr(location)


@pytest.mark.parametrize(
    ("endpoint", "account", "azure"),
    [
        ("https://acct.blob.core.usgovcloudapi.net", "acct", True),
        ("https://acct.blob.core.chinacloudapi.cn", "acct", True),
        ("https://acct.z12.blob.storage.azure.net", "acct", True),
        ("https://acct-secondary.blob.core.windows.net", "acct", True),
        ("https://onelake.blob.fabric.microsoft.com", "onelake", True),
        ("https://acct.blob.core.windows.net.example.test", "acct", False),
        ("https://data.example.test", "", False),
        ("http://127.0.0.1:10000/acct", "acct", False),
        ("http://[::1]:10000/acct", "acct", False),
        ("http://azurite:10000/acct", "acct", False),
    ],
)
def test_hosts(endpoint, account, azure):
    location = parse_location(f"{endpoint}/photos/v1", None)
    assert (location.endpoint.url, location.container, location.path) == (endpoint, "photos", "v1")
    assert (location.endpoint.account, location.endpoint.is_azure) == (account, azure)


def test_a_full_host_keeps_its_cloud_but_yields_to_an_emulator():
    url = "abfss://photos@acct.dfs.core.chinacloudapi.cn/"
    assert parse_location(url, DEFAULT).endpoint.host == "acct.blob.core.chinacloudapi.cn"
    emulator = parse_endpoint("http://127.0.0.1:1/acct")
    assert parse_location(url, emulator).endpoint == emulator


def test_only_http_forms_are_percent_encoded():
    assert parse_location("az://photos/a%20b?c#d", DEFAULT).path == "a%20b?c#d"
    assert parse_location(f"{PUBLIC}/photos/a%2520b#c", None).path == "a%20b#c"


def test_a_sas_is_taken_as_people_paste_it():
    assert parse_location(f"{PUBLIC}/c?sp=r&amp;sig=a+b=\n", None).sas == "sp=r&sig=a%2Bb="


@pytest.mark.parametrize(
    ("url", "words"),
    [
        ("az://acct/photos", "az://CONTAINER@ACCOUNT"),
        (f"{PUBLIC}/", "names no container"),
        ("https:///photos", "no valid host"),
        ("https://acct:port/photos", "no valid host"),
        ("https://acct.file.core.windows.net/share", "Azure Files"),
        (f"{PUBLIC}/photos/\udce9", "UTF-8"),
    ],
)
def test_a_wrong_url_is_explained(url, words):
    with pytest.raises(UsageError, match=words) as caught:
        parse_location(f"{url}?sig=SECRET", None)
    assert "SECRET" not in str(caught.value)


@pytest.mark.parametrize(
    ("url", "name"),
    [
        (f"{PUBLIC}/photos/v1/a%20b?sig=x", "a b"),
        ("http://acct.blob.core.windows.net/photos/v1/a", "a"),
        ("az://photos/v1/a", "a"),
        (f"{PUBLIC}/photos/v10/a", None),
        (f"{PUBLIC}/other/v1/a", None),
        ("https://other.blob.core.windows.net/photos/v1/a", None),
        ("s3://photos/v1/a", None),
    ],
)
def test_a_url_in_a_list_counts_only_under_the_source(url, name):
    assert parse_location(f"{PUBLIC}/photos/v1", None).relative(url) == name


@pytest.mark.parametrize(
    "text",
    [
        f"{PUBLIC}/c?sp=r&sig=SECRET&se=1",
        "sp=r&SIG%3DSECRET",
        "AccountName=a;AccountKey=SECRET==;",
        "sftp://me:SECRET@host/a",
        "s3://bucket/a?X-Amz-Signature=SECRET",
        "ftp://me:p@SECRET@host/a",
    ],
)
def test_secrets_are_redacted(text):
    assert "SECRET" not in redact(f"Cannot open {text} now")

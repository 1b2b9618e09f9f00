"""Listings and refusals as Azure words them, which the emulators do not all do."""

import pytest

from stager.errors import UsageError
from stager.selection.entry import Entry
from stager.storage.base import Cause, Limit, Page, RequestError
from stager.storage.refusals import classify
from stager.storage.replies import parse_listing
from stager.storage.signers import Bearer, Sas, Signer

SAS = Sas("se=2999-01-01&sig=SECRET")


def listing(rows, marker=""):
    return (
        '\ufeff<?xml version="1.0" encoding="utf-8"?><EnumerationResults>'
        f"<Blobs>{rows}</Blobs><NextMarker>{marker}</NextMarker></EnumerationResults>"
    ).encode()


def blob(name, size=0, encoded=False, properties="", metadata=""):
    attribute = ' Encoded="true"' * encoded
    return (
        f"<Blob><Name{attribute}>{name}</Name><Properties><Etag>0x1</Etag><Content-MD5 />"
        f"<Content-Length>{size}</Content-Length>{properties}</Properties>"
        f"<Metadata>{metadata}</Metadata></Blob>"
    )


def test_names_are_decoded_only_when_marked_and_folders_are_left_out():
    rows = [
        blob("v/ a%20b&amp;c ", 1),
        blob("v/a%EF%BF%BF%25", encoded=True),
        blob("v/"),
        blob("v/slash/"),
        blob("v/marked", metadata="<Hdi_IsFolder>True</Hdi_IsFolder>"),
        blob("v/hns", properties="<ResourceType>directory</ResourceType>"),
        '<BlobPrefix><Name Encoded="true">v/%01/</Name></BlobPrefix>',
    ]
    entries = [Entry(" a%20b&c ", 1, "0x1"), Entry("a\uffff%", 0, "0x1")]
    assert parse_listing(listing("".join(rows), "2!x"), "v/") == Page(entries, ["\x01/"], "2!x")


@pytest.mark.parametrize(
    "xml",
    [
        b"",
        b"<html><body>Sign in</body></html>",
        listing(blob("v/a"))[:-30],
        listing(blob("elsewhere/a")),
        listing(blob("v/a", -1)),
        listing(blob("v/%FF", encoded=True)),
    ],
)
def test_a_damaged_listing_never_passes_for_a_short_one(xml):
    with pytest.raises(RequestError, match="cannot be read"):
        parse_listing(xml, "v/")


def refusal(status, code, signer=SAS, message="", **headers):
    sent = {name.replace("_", "-").encode(): value.encode() for name, value in headers.items()}
    body = f"<Error><Code>{code}</Code><Message>{message}\nRequestId:1</Message></Error>"
    return classify(status, sent, body.encode(), signer, "read")


@pytest.mark.parametrize(
    ("status", "code", "signer", "cause", "words"),
    [
        (500, "OperationTimedOut", SAS, Cause.THROTTLED, "500"),
        (500, "InternalError", SAS, Cause.SERVER_ERROR, "InternalError"),
        (404, "BlobNotFound", Signer(), Cause.NOT_FOUND, "No blob"),
        (404, "ResourceNotFound", Signer(), Cause.CREDENTIALS, "not public"),
        (409, "PublicAccessNotPermitted", Signer(), Cause.CREDENTIALS, "not public"),
        (409, "BlobBeingRehydrated", SAS, Cause.ARCHIVED, "Rehydrate"),
        (412, "ConditionNotMet", SAS, Cause.CHANGED, "changed"),
        (403, "AuthorizationFailure", SAS, Cause.CREDENTIALS, "firewall"),
        (403, "KeyBasedAuthenticationNotPermitted", SAS, Cause.CREDENTIALS, "AUTH_MODE=login"),
        (409, "BlobUsesCustomerSpecifiedEncryption", SAS, Cause.REJECTED, "sig=…"),
    ],
)
def test_refusals(status, code, signer, cause, words):
    error = refusal(status, code, signer, "See sig=SECRET")
    assert error.cause is cause
    assert words in error.detail
    assert "SECRET" not in error.detail


def test_a_refused_token_names_the_tenant_that_storage_wants():
    tenant = "11111111-2222-3333-4444-555555555555"
    challenge = f"Bearer authorization_uri=https://login.example.test/{tenant}/oauth2/authorize"
    error = refusal(401, "InvalidAuthenticationInfo", Bearer("x"), www_authenticate=challenge)
    assert tenant in error.detail


@pytest.mark.parametrize("answer", [(404, "ContainerNotFound"), (400, "AccountRequiresHttps")])
def test_a_wrong_source_ends_the_run(answer):
    assert isinstance(refusal(*answer), UsageError)


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"retry_after": "3"}, 3),
        ({"x_ms_retry_after_ms": "250"}, 0.25),
        ({"retry_after": "1 Jan 2024 00:00:09 GMT", "date": "1 Jan 2024 00:00:00 GMT"}, 9),
        ({"retry_after": "1e9"}, 120),
        ({"retry_after": "nan"}, 0),
    ],
)
def test_retry_after(headers, seconds):
    error = refusal(503, "ServerBusy", message="Egress is over the account limit.", **headers)
    assert (error.cause, error.limit, error.retry_after) == (
        Cause.THROTTLED,
        Limit.BANDWIDTH,
        seconds,
    )

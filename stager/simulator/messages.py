"""Requests as the simulator records them, replies before they are sent, and Azure's errors."""

import re
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from email.utils import formatdate
from functools import lru_cache
from typing import Literal
from urllib.parse import parse_qsl, unquote
from xml.sax.saxutils import escape

from aiohttp import web

Kind = Literal["get", "head", "list", "put", "delete", "other", "token"]

_RANGE = re.compile(r"bytes=(\d{1,19})-(\d{0,19})")
_KINDS: dict[tuple[str, str | None], Kind] = {
    ("GET", None): "get",
    ("HEAD", None): "head",
    ("PUT", None): "put",
    ("PUT", "block"): "put",
    ("PUT", "blocklist"): "put",
    ("DELETE", None): "delete",
}

_ERRORS = {
    "InvalidUri": (400, "The requested URI does not represent any resource on the server."),
    "InvalidBlockList": (400, "The specified block list is invalid."),
    "InvalidBlobOrBlock": (400, "The specified blob or block content is invalid."),
    "InvalidHeaderValue": (400, "The value for one of the HTTP headers is not in the correct "
                                "format."),
    "InvalidQueryParameterValue": (400, "Value for one of the query parameters specified in the "
                                        "request URI is invalid."),
    "InvalidXmlDocument": (400, "XML specified is not syntactically valid."),
    "Md5Mismatch": (400, "The MD5 value specified in the request did not match with the MD5 "
                         "value calculated by the server."),
    "MissingRequiredHeader": (400, "An HTTP header that's mandatory for this request is not "
                                   "specified."),
    "InvalidAuthenticationInfo": (401, "Server failed to authenticate the request. Please refer "
                                       "to the information in the www-authenticate header."),
    "NoAuthenticationInformation": (401, "Server failed to authenticate the request. Please refer "
                                         "to the information in the www-authenticate header."),
    "AuthenticationFailed": (403, "Server failed to authenticate the request. Make sure the value "
                                  "of Authorization header is formed correctly including the "
                                  "signature."),
    "AuthorizationFailure": (403, "This request is not authorized to perform this operation."),
    "KeyBasedAuthenticationNotPermitted": (403, "Key based authentication is not permitted on "
                                                "this storage account."),
    "AuthorizationPermissionMismatch": (403, "This request is not authorized to perform this "
                                             "operation using this permission."),
    "AuthorizationResourceTypeMismatch": (403, "This request is not authorized to perform this "
                                               "operation using this resource type."),
    "BlobNotFound": (404, "The specified blob does not exist."),
    "ContainerNotFound": (404, "The specified container does not exist."),
    "UnsupportedHttpVerb": (405, "The resource doesn't support the specified HTTP verb."),
    "BlobArchived": (409, "This operation is not permitted on an archived blob."),
    "BlobAlreadyExists": (409, "The specified blob already exists."),
    "ContainerAlreadyExists": (409, "The specified container already exists."),
    "ConditionNotMet": (412, "The condition specified using HTTP conditional header(s) is not "
                             "met."),
    "InvalidRange": (416, "The range specified is invalid for the current size of the resource."),
    "InternalError": (500, "The server encountered an internal error. Please retry the request."),
    "OperationTimedOut": (500, "Operation could not be completed within the specified time."),
    "ServerBusy": (503, "The server is busy."),
}  # fmt: skip


@dataclass(slots=True)
class Stats:
    """Counts of requests as they arrive, refused ones included."""

    get: int = 0
    head: int = 0
    list: int = 0
    put: int = 0
    delete: int = 0
    other: int = 0
    token: int = 0
    throttled: int = 0
    faults: int = 0
    bytes_sent: int = 0
    bytes_received: int = 0
    in_flight: int = 0
    peak_in_flight: int = 0
    connections: int = 0

    @property
    def requests(self) -> int:
        """All requests to storage. Those for tokens go to another service."""
        return self.get + self.head + self.list + self.put + self.delete + self.other

    def count(self, kind: Kind) -> None:
        setattr(self, kind, getattr(self, kind) + 1)


@dataclass(slots=True, kw_only=True)
class Request:
    """One request. `name` is the blob's name, or a listing's prefix."""

    time: float
    method: str
    kind: Kind
    name: str
    container: str = ""
    range: tuple[int, int | None] | None = None
    status: int | None = None
    path: str = field(repr=False)
    query: Mapping[str, str] = field(repr=False)
    headers: Mapping[str, str] = field(repr=False)


def parse(http: web.BaseRequest) -> Request:
    # aiohttp's own view of the URL is normalised, but names and signatures need it as sent.
    path, _, query_string = http.raw_path.partition("?")
    query = dict(parse_qsl(query_string, keep_blank_values=True))
    headers = {name.lower(): value for name, value in http.headers.items()}
    container, _, name = path[1:].partition("/")[2].partition("/")
    if name:
        kind, name = _KINDS.get((http.method, query.get("comp")), "other"), unquote(name)
    elif container and (http.method, query.get("comp")) == ("GET", "list"):
        kind, name = "list", query.get("prefix", "")
    else:
        kind = "other"
    return Request(
        time=time.monotonic(),
        method=http.method,
        kind=kind,
        name=name,
        container=container,
        range=_range(headers),
        path=path,
        query=query,
        headers=headers,
    )


def _range(headers: Mapping[str, str]) -> tuple[int, int | None] | None:
    match = _RANGE.fullmatch(headers.get("x-ms-range") or headers.get("range", ""))
    return (int(match[1]), int(match[2]) if match[2] else None) if match else None


@dataclass(slots=True)
class Reply:
    """The body is produced piece by piece, by `read(start, stop)`, so it can be of any length."""

    status: int
    headers: dict[str, str] = field(default_factory=dict)
    length: int = 0
    read: Callable[[int, int], bytes] = lambda start, stop: b""

    @classmethod
    def of(cls, status: int, headers: dict[str, str], body: bytes) -> "Reply":
        return cls(status, headers, len(body), lambda start, stop: body[start:stop])


class Refusal(Exception):
    """Ends a request with one of Azure's errors. `details` become elements of its XML."""

    def __init__(self, code: str, headers: dict[str, str] | None = None, **details: str) -> None:
        super().__init__(code)
        self.reply = error_reply(_ERRORS[code][0], code, **details)
        self.reply.headers.update(headers or {})


def error_reply(status: int, code: str | None = None, **details: str) -> Reply:
    """An error as Azure words it. Without a code, it gets the usual one for its status."""
    if code is None:
        code = next((code for code, known in _ERRORS.items() if known[0] == status), "Unknown")
    message = _ERRORS[code][1] if code in _ERRORS else "The request failed."
    fields = {"Code": code, "Message": message, **details}
    reply = xml_reply(f"<Error>{''.join(element(*item) for item in fields.items())}</Error>")
    reply.status = status
    reply.headers["x-ms-error-code"] = code
    return reply


def xml_reply(document: str) -> Reply:
    body = f'\ufeff<?xml version="1.0" encoding="utf-8"?>{document}'.encode(errors="replace")
    return Reply.of(200, {"Content-Type": "application/xml"}, body)


def element(tag: str, text: str | None) -> str:
    return f"<{tag}>{escape(text)}</{tag}>" if text else f"<{tag} />"


@lru_cache(maxsize=256)
def http_date(seconds: int) -> str:
    return formatdate(seconds, usegmt=True)

"""Turn an HTTP request into the record that the rest of the simulator works on."""

import re
import time
from collections.abc import Mapping
from urllib.parse import parse_qsl, unquote

from aiohttp import web

from stager.simulator.stats import Kind, Request

_RANGE = re.compile(r"bytes=(\d{1,19})-(\d{0,19})")
_KINDS: dict[tuple[str, str | None], Kind] = {
    ("GET", None): "get",
    ("HEAD", None): "head",
    ("PUT", None): "put",
    ("PUT", "block"): "put",
    ("PUT", "blocklist"): "put",
    ("DELETE", None): "delete",
}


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

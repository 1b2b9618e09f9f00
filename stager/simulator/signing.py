"""The signatures of Shared Key requests and of SAS tokens."""

import base64
import hmac
from collections.abc import Mapping
from datetime import UTC, datetime
from urllib.parse import urlencode

from stager.simulator.settings import Settings
from stager.simulator.stats import Request

API_VERSION = "2025-11-05"
_SIGNED_HEADERS = (
    *("content-encoding", "content-language", "content-length", "content-md5", "content-type"),
    *("date", "if-modified-since", "if-match", "if-none-match", "if-unmodified-since", "range"),
)
_ACCOUNT_SAS = ("sp", "ss", "srt", "st", "se", "sip", "spr", "sv", "ses")
_SERVICE_SAS = (
    *("sp", "st", "se", "resource", "si", "sip", "spr", "sv", "sr", "snapshot", "ses"),
    *("rscc", "rscd", "rsce", "rscl", "rsct"),
)


def sign(key: str, text: str) -> str:
    message = text.encode(errors="replace")
    return base64.b64encode(hmac.digest(base64.b64decode(key), message, "sha256")).decode()


def shared_key_text(request: Request, account: str) -> str:
    headers = dict(request.headers)
    if headers.get("content-length") == "0":
        del headers["content-length"]
    if "x-ms-date" in headers:
        headers.pop("date", None)
    custom = sorted((name for name in headers if name.startswith("x-ms-")), key=_header_order)
    query = sorted((name.lower(), value) for name, value in request.query.items())
    return "\n".join(
        [
            request.method,
            *(headers.get(name, "") for name in _SIGNED_HEADERS),
            *(f"{name}:{headers[name]}" for name in custom),
            f"/{account}{request.path}",
            *(f"{name}:{value}" for name, value in query),
        ]
    )


def sas_text(fields: Mapping[str, str], account: str, container: str, name: str) -> str:
    """What a SAS signs, in the layout that versions from 2020-12-06 use."""
    if "ss" in fields:
        return "\n".join([account, *(fields.get(field, "") for field in _ACCOUNT_SAS), ""])
    resource = f"/blob/{account}/{container}" + (f"/{name}" if fields.get("sr") == "b" else "")
    fields = {**fields, "resource": resource}
    return "\n".join(fields.get(field, "") for field in _SERVICE_SAS)


def container_sas(settings: Settings, container: str, permissions: str, lifetime: float) -> str:
    expiry = datetime.fromtimestamp(settings.now() + lifetime, UTC)
    fields = {"sv": API_VERSION, "sr": "c", "sp": permissions, "se": f"{expiry:%Y-%m-%dT%H:%M:%SZ}"}
    fields["sig"] = sign(settings.key, sas_text(fields, settings.account, container, ""))
    return urlencode(fields)


def _header_order(name: str) -> str:
    # Azure skips hyphens, and puts the underscore before digits.
    return name.replace("-", "").replace("_", "!")

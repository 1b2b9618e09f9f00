"""The account and credentials that the user configured, in options or in the environment."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from stager.errors import UsageError
from stager.store.urls import Endpoint, clean_sas, parse_endpoint

# Option names are adlfs's. Each maps to the az CLI's, adlfs's and blobfuse2's variables.
_VARIABLES = {
    "account_name": ("AZURE_STORAGE_ACCOUNT", "AZURE_STORAGE_ACCOUNT_NAME"),
    "endpoint": ("AZURE_STORAGE_SERVICE_ENDPOINT", "AZURE_STORAGE_BLOB_ENDPOINT"),
    "account_key": ("AZURE_STORAGE_KEY", "AZURE_STORAGE_ACCOUNT_KEY", "AZURE_STORAGE_ACCESS_KEY"),
    "sas_token": ("AZURE_STORAGE_SAS_TOKEN",),
    "sas_file": ("STAGER_SAS_FILE",),
    "connection_string": ("AZURE_STORAGE_CONNECTION_STRING",),
    "anon": ("AZURE_STORAGE_ANON",),
    "auth_mode": ("AZURE_STORAGE_AUTH_MODE",),
    "tenant_id": ("AZURE_STORAGE_TENANT_ID",),
    "client_id": ("AZURE_STORAGE_CLIENT_ID",),
    "client_secret": ("AZURE_STORAGE_CLIENT_SECRET",),
    "credential": (),
}
_PLACE = ("account_name", "endpoint")
# Azurite's published development account.
_DEVELOPMENT = {
    "accountname": "devstoreaccount1",
    "accountkey": "Eby8vdM02xNOcqFlqUwJPLlmEtlCDXJ1OUzFT50uSRZ6IFsuFq2UVErCz4I6tq/K1SZFPTOtr/"
    "KBHBeksoGMGw==",
    "blobendpoint": "http://127.0.0.1:10000/devstoreaccount1",
}


@dataclass(frozen=True, repr=False)
class Settings:
    account: str = ""
    endpoint: Endpoint | None = None
    key: str = ""
    sas: str = ""
    sas_file: str = ""
    anonymous: bool = False
    login: bool = False  # use Entra, whatever else is set
    identity: Mapping[str, Any] = field(default_factory=dict)


def read_settings(options: Mapping[str, Any]) -> Settings:
    """Options win. Once they hold a credential, none is taken from the environment."""
    if unknown := options.keys() - _VARIABLES.keys():
        raise UsageError(
            f"storage_options has no {min(unknown)!r} for Blob storage. "
            f"It takes {', '.join(_VARIABLES)}."
        )
    given = {name: value for name, value in options.items() if value not in (None, "")}
    values: dict[str, Any] = {}
    for name, variables in _VARIABLES.items():
        if name in _PLACE or given.keys() <= set(_PLACE):
            found = (os.environ.get(variable, "").strip() for variable in variables)
            values[name] = next(filter(None, found), "")
    values |= given

    parts = _parse_connection_string(values.get("connection_string", ""))
    account = parts.get("accountname") or values["account_name"]
    if account and not re.fullmatch(r"[A-Za-z0-9-]+", account):
        raise UsageError("The storage account's name must be letters and digits alone, not a URL.")
    url = parts.get("blobendpoint") or values["endpoint"]
    if account and not url:
        scheme = parts.get("defaultendpointsprotocol", "https")
        url = f"{scheme}://{account}.blob.{parts.get('endpointsuffix', 'core.windows.net')}"
    endpoint = parse_endpoint(url) if url else None
    names = ("credential", "tenant_id", "client_id", "client_secret")
    return Settings(
        account=account.lower() or (endpoint.account if endpoint else ""),
        endpoint=endpoint,
        key=parts.get("accountkey") or values.get("account_key", ""),
        sas=clean_sas(parts.get("sharedaccesssignature") or values.get("sas_token", "")),
        sas_file=os.fspath(values.get("sas_file", "")),
        anonymous=str(values.get("anon", "")).lower() in ("true", "1", "t", "yes"),
        login=values.get("auth_mode", "").lower() == "login" or "credential" in given,
        identity={name: values[name] for name in names if values.get(name)},
    )


def _parse_connection_string(text: str) -> dict[str, str]:
    pairs = (part.strip().partition("=") for part in text.strip("\"'").split(";"))
    parts = {name.lower(): value for name, _, value in pairs if name}
    if parts.get("usedevelopmentstorage", "").lower() == "true":
        return _DEVELOPMENT
    if text and not parts.keys() & {"accountname", "blobendpoint"}:
        raise UsageError(
            "The connection string has neither AccountName nor BlobEndpoint. "
            "Copy it whole, and quote it so that the shell keeps its semicolons."
        )
    return parts

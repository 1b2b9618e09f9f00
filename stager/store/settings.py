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
_ANY_ACCOUNT = ("anon", "auth_mode", "tenant_id", "client_id", "client_secret")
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
    if isinstance(given.get("credential"), str):  # as adlfs and the SDK take it
        secret = given.pop("credential")
        given["sas_token" if "sig=" in secret else "account_key"] = secret
    values = _from_environment(given) | given

    parts = _parse_connection_string(values.get("connection_string", ""))
    if parts:  # it names the account whole, and no part of another may mix with it
        values |= {"account_name": parts.get("accountname"), "endpoint": parts.get("blobendpoint")}
    if parts.get("accountkey") or parts.get("sharedaccesssignature"):
        values["account_key"] = parts.get("accountkey", "")
        values["sas_token"] = parts.get("sharedaccesssignature", "")
    account = values.get("account_name") or ""
    if account and not re.fullmatch(r"[A-Za-z0-9-]+", account):
        raise UsageError("The storage account's name must be letters and digits alone, not a URL.")
    url = values.get("endpoint")
    if account and not url:
        scheme = parts.get("defaultendpointsprotocol", "https")
        url = f"{scheme}://{account}.blob.{parts.get('endpointsuffix', 'core.windows.net')}"
    endpoint = parse_endpoint(url if "://" in url else f"https://{url}") if url else None
    names = ("credential", "tenant_id", "client_id", "client_secret")
    return Settings(
        account=account.lower() or (endpoint.account if endpoint else ""),
        endpoint=endpoint,
        key=values.get("account_key", "").strip(),
        sas=clean_sas(values.get("sas_token", "")),
        sas_file=os.fspath(values.get("sas_file", "")),
        anonymous=_is_true(values.get("anon")),
        login=values.get("auth_mode", "").lower() == "login" or "credential" in given,
        identity={name: values[name] for name in names if values.get(name)},
    )


def _from_environment(given: Mapping[str, Any]) -> dict[str, Any]:
    """The variables that do not contradict the options."""
    values = {
        name: next(filter(None, (os.environ.get(each, "").strip() for each in variables)), "")
        for name, variables in _VARIABLES.items()
    }
    if given.keys() - {*_PLACE, "anon"} or _is_true(given.get("anon")):
        values = {name: values[name] for name in _PLACE}
    parts = _parse_connection_string(values.get("connection_string", ""))
    account = parts.get("accountname") or values["account_name"]
    if account and given.get("account_name", account).lower() != account.lower():
        return {name: values[name] for name in _ANY_ACCOUNT if name in values}
    if parts and "endpoint" in given:
        return values | {
            "connection_string": "",
            "account_name": account,
            "account_key": parts.get("accountkey", ""),
            "sas_token": parts.get("sharedaccesssignature", ""),
        }
    return values


def _is_true(value: object) -> bool:
    return str(value).lower() in ("true", "1", "t", "yes")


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

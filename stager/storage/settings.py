"""The account and credentials that the user configured, in options or in the environment."""

import inspect
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from stager.errors import UsageError
from stager.storage.urls import BLOB_SCHEMES, Endpoint, clean_sas, parse_endpoint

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
# adlfs's options for its own caches and requests, which say nothing of who is asking.
_ADLFS_TUNING = (
    *("assume_container_exists", "asynchronous", "blocksize", "connection_timeout", "loop"),
    *("default_cache_type", "default_fill_cache", "listings_expiry_time", "location_mode"),
    *("max_concurrency", "max_paths", "read_timeout", "request_session", "skip_instance_cache"),
    *("socket_timeout", "timeout", "use_listings_cache", "version_aware"),
)
_ADLFS_SECRETS = ("account_key", "sas_token", "connection_string", "client_secret")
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
    origin: str = ""  # the variable or option that holds the SAS, or else the key
    anonymous: bool = False
    keyless: bool = False  # not even a datastore's key or SAS may be used
    login: bool = False  # use Entra, whatever else is set
    identity: Mapping[str, Any] = field(default_factory=dict)


def as_storage_options(given: Any) -> dict[str, Any]:
    """`given` is a mapping, or an adlfs filesystem whose account and credential are to be used."""
    if given is None or isinstance(given, Mapping):
        return dict(given or {})
    if not hasattr(given, "service_client"):
        raise UsageError(
            f"storage_options takes a dict or an AzureBlobFileSystem, not {type(given).__name__}."
        )
    names = ("account_name", "account_host", "tenant_id", "client_id", *_ADLFS_SECRETS)
    options = {name: value for name in names if (value := getattr(given, name, None))}
    # One that adlfs made by itself is left out, since stager makes the same.
    if credential := given.storage_options.get("credential"):
        is_async = inspect.iscoroutinefunction(getattr(credential, "get_token", None))
        options["credential"] = _OnFsspecLoop(credential) if is_async else credential
    elif given.anon and options.keys().isdisjoint(_ADLFS_SECRETS):
        options["anon"] = True
    return options


class _OnFsspecLoop:
    """An async credential keeps its connections on the loop where adlfs has used it."""

    def __init__(self, credential: Any) -> None:
        self._credential = credential

    def get_token(self, *scopes: str, **options: Any) -> Any:
        from fsspec.asyn import get_loop, sync

        return sync(get_loop(), self._credential.get_token, *scopes, **options)


def _normalized(options: Mapping[str, Any]) -> dict[str, Any]:
    """Accepts options as adlfs and the SDK do, also nested under a protocol's name."""
    own: dict[str, Any] = {}
    for name, value in options.items():
        if value is None:
            continue
        if name in BLOB_SCHEMES and isinstance(value, Mapping):
            own |= _normalized(value)
        elif name == "credential" and value:
            own |= _credential_options(value)
        elif name not in _ADLFS_TUNING and not isinstance(value, Mapping):  # another protocol's
            own["endpoint" if name == "account_host" else name] = value
    return own


def _credential_options(credential: Any) -> dict[str, Any]:
    credential = getattr(credential, "signature", credential)  # of an AzureSasCredential
    if isinstance(credential, str):
        return {"sas_token" if "sig=" in credential else "account_key": credential}
    if named_key := getattr(credential, "named_key", None):
        return {"account_name": named_key.name, "account_key": named_key.key}
    return dict(credential) if isinstance(credential, Mapping) else {"credential": credential}


def read_settings(options: Mapping[str, Any]) -> Settings:
    """Options win. Once they hold a credential, none is taken from the environment."""
    options = _normalized(options)
    if unknown := options.keys() - _VARIABLES.keys():
        raise UsageError(
            f"storage_options has no {min(unknown)!r} for Blob storage. "
            f"It takes {', '.join(_VARIABLES)}."
        )
    given = {name: value for name, value in options.items() if value not in (None, "")}
    for name in given.keys() - {"credential", "anon"}:
        if not isinstance(given[name], str | os.PathLike):
            raise UsageError(f"{name} in storage_options must be text.")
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
    keyless = values.get("auth_mode", "").lower() == "login"
    names = ("credential", "tenant_id", "client_id", "client_secret")
    return Settings(
        account=account.lower() or (endpoint.account if endpoint else ""),
        endpoint=endpoint,
        key=values.get("account_key", "").strip(),
        sas=clean_sas(values.get("sas_token", "")),
        sas_file=os.fspath(values.get("sas_file", "")),
        origin=_origin(values.get("sas_token") or values.get("account_key", ""), options),
        anonymous=_is_true(values.get("anon")),
        keyless=keyless,
        login=keyless or "credential" in given,
        identity={name: values[name] for name in names if values.get(name)},
    )


def _origin(secret: str, options: Mapping[str, Any]) -> str:
    holders = ("connection_string", "sas_token", "account_key")
    places = {f"{name} in storage_options": options.get(name) for name in holders}
    places |= {each: os.environ.get(each) for name in holders for each in _VARIABLES[name]}
    holding = (place for place, text in places.items() if isinstance(text, str) and secret in text)
    return next(holding, "the storage settings")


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

"""Which credential each container gets in one session, and which hosts may see one at all."""

import base64
import contextlib
import os
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from stager.errors import CredentialError, UsageError
from stager.files import Place
from stager.storage.base import Credential, NotAuthenticatedError
from stager.storage.blob import BlobStore
from stager.storage.settings import Settings, as_storage_options, read_settings
from stager.storage.shared_secrets import Secrets
from stager.storage.signers import Sas, SharedKey, Signer, Withheld
from stager.storage.urls import (
    BLOB_SCHEMES,
    Endpoint,
    Location,
    clean_sas,
    is_loopback,
    parse_location,
    scheme_of,
)

if TYPE_CHECKING:
    from stager.storage.entra import Tokens


class Access:
    def __init__(
        self,
        storage_options: Mapping[str, Any] | None,
        sas_file: Place | None,
        registry: Place,
        secrets: Secrets | None = None,
    ) -> None:
        self.secrets = secrets or Secrets()
        self.storage_options = as_storage_options(storage_options)
        self._sas_file = sas_file
        self._registry = registry
        self._credentials: dict[tuple[Endpoint, bool, str], Credential] = {}
        self._tokens: dict[Endpoint, Tokens] = {}
        # What came with one URL, a SAS or a datastore's secret, serves its neighbours too.
        self._grants: list[tuple[Location, Credential]] = []

    @property
    def settings(self) -> Settings:
        settings = read_settings(self.storage_options)
        if self._sas_file:
            return replace(settings, sas_file=os.fspath(self._sas_file), login=False)
        return settings

    def blob_store(
        self, location: Location, *, trusted: bool, credential: Credential | None = None
    ) -> BlobStore:
        """`trusted` is false for a location that came out of a file or a service's reply."""
        if credential is not None:
            self._grants.append((replace(location, path=""), credential))
        elif location.sas:
            credential = _sas_credential(location.sas, "the URL")
            if trusted and (scope := _scope_of_sas(location)):
                self._grants.append((scope, credential))
        return BlobStore(
            location, credential or self._granted(location) or self._configured(location, trusted)
        )

    def _granted(self, location: Location) -> Credential | None:
        for scope, credential in self._grants:
            if _covers(scope, location):
                return credential
        settings = self.settings
        if settings.key or settings.sas or settings.sas_file or settings.login:
            return None
        # Where the registry is not itself in use, its SAS yields to a configured credential.
        with contextlib.suppress(UsageError):
            registry = parse_location(str(self._registry), settings.endpoint)
            if (reach := _scope_of_sas(registry)) and _covers(reach, location):
                return _sas_credential(registry.sas, "the registry's URL")
        return None

    def _configured(self, location: Location, trusted: bool) -> Credential:
        endpoint = location.endpoint
        trusted = trusted or any(key[:2] == (endpoint, True) for key in self._credentials)
        key = endpoint, trusted, location.container  # one may be public, and the next not
        if key not in self._credentials:
            self._credentials[key] = choose_credential(
                location, self.settings, trusted=trusted, tokens_for=self._tokens_for
            )
        return self._credentials[key]

    def _tokens_for(self, endpoint: Endpoint) -> "Tokens":
        from stager.storage.entra import Tokens

        if endpoint not in self._tokens:
            self._tokens[endpoint] = Tokens(self.settings, self.secrets, endpoint.url)
        return self._tokens[endpoint]

    def is_blob(self, url: str) -> bool:
        """Any web server may hold a list, and only storage gets credentials."""
        if scheme_of(url) not in ("http", "https"):
            return scheme_of(url) in BLOB_SCHEMES
        try:
            endpoint = parse_location(url, None).endpoint
        except UsageError:
            return False
        known = [self.settings.endpoint, *(scope.endpoint for scope, _ in self._grants)]
        known += [endpoint for endpoint, *_ in self._credentials]
        with contextlib.suppress(UsageError):
            known.append(parse_location(str(self._registry), None).endpoint)
        return endpoint.is_azure or endpoint in known or "sig=" in url


def _scope_of_sas(location: Location) -> Location | None:
    fields = location.sas.split("&")
    if not location.sas or "sr=b" in fields:
        return None
    depth = next((field[4:] for field in fields if field.startswith("sdd=")), "")
    folders = location.path.split("/")[: int(depth)] if depth.isdecimal() else []
    return replace(location, path="/".join(folders))


def _covers(scope: Location, location: Location) -> bool:
    same = (scope.endpoint, scope.container) == (location.endpoint, location.container)
    return same and location.prefix.startswith(scope.prefix)


def choose_credential(
    location: Location,
    settings: Settings,
    *,
    trusted: bool,
    tokens_for: "Callable[[Endpoint], Tokens] | None" = None,
) -> Credential:
    """`trusted` is false for a location that came out of a file, which anyone may have written."""
    endpoint = location.endpoint
    if location.sas:
        return _sas_credential(location.sas, "the URL")
    if settings.anonymous:
        return Credential(Signer())
    if not _is_meant(endpoint, settings, trusted):
        return Credential(Withheld(endpoint.url))

    account = endpoint.account or settings.account
    has_secret = bool(settings.sas_file or settings.sas or settings.key) and not settings.login
    if has_secret and _is_own_account(endpoint, settings, trusted):
        if settings.sas_file:
            return SasFileCredential(settings.sas_file)
        if settings.sas:
            return _sas_credential(settings.sas, settings.origin)
        if not account:
            raise CredentialError("The key needs its account's name. Set AZURE_STORAGE_ACCOUNT.")
        key = _decode_key(settings.key, settings.origin)
        return KeyCredential(SharedKey(account, key, origin=settings.origin))

    from stager.storage.entra import EntraCredential, Tokens, identity_is_configured

    origin = "the SAS file" if settings.sas_file else settings.origin
    anonymous = Withheld(endpoint.url, origin=origin) if has_secret else Signer()
    eager = settings.login or identity_is_configured(settings)
    if (endpoint.secure or is_loopback(endpoint.host)) and (eager or endpoint.is_azure):
        tokens = tokens_for(endpoint) if tokens_for else Tokens(settings, Secrets(), endpoint.url)
        return EntraCredential(tokens, anonymous, eager=eager)
    return Credential(anonymous)


def _is_meant(endpoint: Endpoint, settings: Settings, trusted: bool) -> bool:
    """Whether the host may see credentials. On a shared machine, anyone can listen on loopback."""
    if endpoint == settings.endpoint or (endpoint.is_azure and endpoint.secure):
        return True
    own_account = bool(endpoint.account) and endpoint.account == settings.account
    return trusted and (endpoint.is_azure or is_loopback(endpoint.host) or own_account)


def _is_own_account(endpoint: Endpoint, settings: Settings, trusted: bool) -> bool:
    """Whether the configured key or SAS is for it. An account's owner can log a SAS, and use it."""
    own = settings.endpoint
    if endpoint == own:
        return True
    if trusted:
        return settings.account in ("", endpoint.account or settings.account)
    return own is not None and (endpoint.account, endpoint.cloud) == (settings.account, own.cloud)


def _sas_credential(token: str, origin: str) -> Credential:
    if "sig=" not in token:
        raise CredentialError(
            "The SAS has no signature (sig=), so it was cut short. Copy it whole, and quote it so "
            f"that the shell keeps each &. It came from {origin}."
        )
    return Credential(Sas(token, origin=origin))


def _decode_key(key: str, origin: str) -> bytes:
    try:
        return base64.b64decode(key, validate=True)
    except ValueError:
        raise CredentialError(
            "The account key is not base64. Copy it whole from the account's Access keys page. "
            f"It came from {origin}."
        ) from None


_SAS_FILE_POLL = 1.0
_SAS_ROTATION_GRACE = 30.0
_START_SECONDS = 10.0
_NOTABLE_SKEW = 120.0


class KeyCredential(Credential):
    async def recover(self, refused: Signer, refusal: NotAuthenticatedError) -> bool:
        assert isinstance(refused, SharedKey)
        server_time = refusal.server_time
        offset = refused.clock_offset if server_time is None else server_time - time.time()
        if abs(offset - refused.clock_offset) < _NOTABLE_SKEW:
            return False
        self.signer = replace(refused, clock_offset=offset)
        return True


class SasFileCredential(Credential):
    """A SAS in a file that something else replaces from time to time."""

    def __init__(self, path: str) -> None:
        self._path = Path(path).absolute()
        self._started = time.time()
        self._first_refused: dict[Signer, float] = {}
        try:
            super().__init__(self._read())
        except (OSError, ValueError) as error:
            reason = error.strerror if isinstance(error, OSError) else "it holds no SAS"
            if "sig=" in path:
                raise CredentialError(
                    "A SAS was given in place of the file that holds it. "
                    "Give the file's path, or set AZURE_STORAGE_SAS_TOKEN."
                ) from None
            raise CredentialError(f"Cannot use the SAS file {path}: {reason}.") from None

    def _read(self) -> Sas:
        self.renew_at = time.monotonic() + _SAS_FILE_POLL
        with self._path.open(encoding="utf-8-sig") as file:
            token = clean_sas(file.read(16_384).rpartition("?")[2])
        if "sig=" not in token:
            raise ValueError
        return Sas(token, origin=f"the SAS file {self._path}")

    async def renew(self) -> None:
        try:
            self.signer = self._read()
        except (OSError, ValueError):
            return  # caught half written: the old token serves until the next look

    async def recover(self, refused: Signer, refusal: NotAuthenticatedError) -> bool:
        await self.renew()
        now = time.time()
        since = self._first_refused.setdefault(refused, now)
        # A token that was bad from the start is a mistake; one that lapsed may be replaced soon.
        assert isinstance(refused, Sas)
        ran_out = self._started < refused.expiry() <= (refusal.server_time or now) + 1
        lapsed = ran_out or since - self._started > _START_SECONDS
        return self.signer != refused or (lapsed and now - since < _SAS_ROTATION_GRACE)

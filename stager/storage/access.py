"""Which credential each container gets in one session, and which hosts may see one at all.

A location is `trusted` if the user gave it. One that came out of a file or a service's reply is
not, since anyone may have written it. docs/credentials.md has the rules.
"""

import base64
import contextlib
import os
import time
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from stager.errors import CredentialError, UsageError
from stager.files import Place
from stager.options import Options
from stager.storage.base import Credential, NotAuthenticatedError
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

_NOTABLE_SKEW = 120.0  # seconds between this machine's clock and storage's
_SAS_FILE_POLL = 1.0
_SAS_ROTATION_GRACE = 30.0
_START_SECONDS = 10.0


def with_lasting_sas_file(options: Options) -> Options:
    """For options that are used later, when the working folder may be another."""
    with contextlib.suppress(UsageError):  # it is raised when storage is needed
        settings = Access(options.storage_options, options.sas_file, "").settings
        path = os.path.expanduser(settings.sas_file)
        if path and not (settings.login or os.path.isabs(path)):
            return options.replace(sas_file=os.path.abspath(path))
    return options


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

    @cached_property
    def settings(self) -> Settings:
        settings = read_settings(self.storage_options)
        if self._sas_file:
            return replace(settings, sas_file=os.fspath(self._sas_file), login=False)
        return settings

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

    def credential(
        self, location: Location, *, trusted: bool, own: Credential | None = None
    ) -> Credential:
        """`own` is the secret of the location's datastore."""
        if own is not None:
            self._grants.append((replace(location, path=""), own))
            return own
        if location.sas:
            credential = _sas_credential(location.sas, "the URL")
            if trusted and (scope := _scope_of_sas(location)):
                self._grants.append((scope, credential))
            return credential
        if granted := self._granted(location):
            return granted
        endpoint = location.endpoint
        trusted = trusted or any(key[:2] == (endpoint, True) for key in self._credentials)
        key = endpoint, trusted, location.container  # one may be public, and the next not
        if key not in self._credentials:
            self._credentials[key] = self._configured(endpoint, trusted)
        return self._credentials[key]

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

    def _configured(self, endpoint: Endpoint, trusted: bool) -> Credential:
        settings = self.settings
        if settings.anonymous:
            return Credential(Signer())
        if not _may_see_credentials(endpoint, settings, trusted):
            return Credential(Withheld(endpoint.url))
        has_secret = bool(settings.sas_file or settings.sas or settings.key) and not settings.login
        if has_secret and _is_own_account(endpoint, settings, trusted):
            if settings.sas_file:
                return _SasFileCredential(settings.sas_file)
            if settings.sas:
                return _sas_credential(settings.sas, settings.origin)
            return _KeyCredential(endpoint.account or settings.account, settings)

        from stager.storage.entra import EntraCredential, Tokens
        from stager.storage.sign_in import identity_is_configured

        origin = "the SAS file" if settings.sas_file else settings.origin
        anonymous = Withheld(endpoint.url, origin=origin) if has_secret else Signer()
        eager = settings.login or identity_is_configured(settings)
        if (endpoint.secure or is_loopback(endpoint.host)) and (eager or endpoint.is_azure):
            tokens = self._tokens.setdefault(endpoint, Tokens(settings, self.secrets, endpoint.url))
            return EntraCredential(tokens, anonymous, eager=eager)
        return Credential(anonymous)


def _scope_of_sas(location: Location) -> Location | None:
    """The container or folder that a URL's SAS is for. None if it is for one blob."""
    sas = Sas(location.sas)
    if not location.sas or sas.field("sr") == "b":
        return None
    depth = int(sas.field("sdd")) if sas.field("sdd").isdecimal() else 0
    return replace(location, path="/".join(location.path.split("/")[:depth]))


def _covers(scope: Location, location: Location) -> bool:
    same = (scope.endpoint, scope.container) == (location.endpoint, location.container)
    return same and location.prefix.startswith(scope.prefix)


def _may_see_credentials(endpoint: Endpoint, settings: Settings, trusted: bool) -> bool:
    """Loopback needs trust too: on a shared machine, anyone can listen there."""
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


class _KeyCredential(Credential):
    """An account key. If this machine's clock is wrong, it signs by storage's."""

    def __init__(self, account: str, settings: Settings) -> None:
        if not account:
            raise CredentialError("The key needs its account's name. Set AZURE_STORAGE_ACCOUNT.")
        try:
            key = base64.b64decode(settings.key, validate=True)
        except ValueError:
            raise CredentialError(
                "The account key is not base64. Copy it whole from the account's Access keys page. "
                f"It came from {settings.origin}."
            ) from None
        super().__init__(SharedKey(account, key, origin=settings.origin))

    async def recover(self, refused: Signer, refusal: NotAuthenticatedError) -> bool:
        assert isinstance(refused, SharedKey)
        server_time = refusal.server_time
        offset = refused.clock_offset if server_time is None else server_time - time.time()
        if abs(offset - refused.clock_offset) < _NOTABLE_SKEW:
            return False
        self.signer = replace(refused, clock_offset=offset)
        return True


class _SasFileCredential(Credential):
    """A SAS in a file that something else replaces from time to time."""

    def __init__(self, path: str) -> None:
        self._path = Path(path).absolute()
        self._started = time.time()
        self._first_refused: dict[Signer, float] = {}
        try:
            super().__init__(self._read())
        except (OSError, ValueError) as error:
            if "sig=" in path or path.endswith("=="):
                raise CredentialError(
                    "A SAS or a key was given in place of the file that holds it. "
                    "Give the file's path, or set AZURE_STORAGE_SAS_TOKEN."
                ) from None
            reason = error.strerror if isinstance(error, OSError) else "it holds no SAS"
            raise CredentialError(f"Cannot use the SAS file {path}: {reason}.") from None

    def _read(self) -> Sas:
        self.renew_at = time.monotonic() + _SAS_FILE_POLL
        with self._path.open(encoding="utf-8-sig") as file:
            token = clean_sas(file.read(16_384).rpartition("?")[2])
        if "sig=" not in token:
            raise ValueError
        return Sas(token, origin=f"the SAS file {self._path}")

    def _read_again(self) -> None:
        with contextlib.suppress(OSError, ValueError):  # if it is half written, the old one serves
            self.signer = self._read()

    async def renew(self) -> None:
        self._read_again()

    def has_expired(self) -> bool:
        """Whatever replaces the file may be a little late."""

        def is_too_old() -> bool:
            assert isinstance(self.signer, Sas)
            return self.signer.expiry() + _SAS_ROTATION_GRACE < time.time()

        if is_too_old():
            self._read_again()
        return is_too_old()

    async def recover(self, refused: Signer, refusal: NotAuthenticatedError) -> bool:
        assert isinstance(refused, Sas)
        await self.renew()
        now = time.time()
        since = self._first_refused.setdefault(refused, now)
        # A token that was bad from the start is a mistake; one that lapsed may be replaced soon.
        ran_out = self._started < refused.expiry() <= (refusal.server_time or now) + 1
        lapsed = ran_out or since - self._started > _START_SECONDS
        return self.signer != refused or (lapsed and now - since < _SAS_ROTATION_GRACE)

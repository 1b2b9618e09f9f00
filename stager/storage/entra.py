"""Signing in to Entra.

`fetch_token` makes one attempt, with the first identity that this machine offers. `Tokens` keeps
the token fresh for all requests and processes. `EntraCredential` chooses between it and none.
"""

import asyncio
import base64
import inspect
import json
import logging
import math
import os
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import partial
from time import monotonic
from typing import Any, NamedTuple

from stager.errors import CredentialError
from stager.storage.base import Cause, Credential, NotAuthenticatedError, RequestError
from stager.storage.settings import Settings
from stager.storage.shared_secrets import Secrets
from stager.storage.signers import Bearer, Signer, Withheld
from stager.storage.urls import redact
from stager.threads import in_thread

_STORAGE_SCOPE = "https://storage.azure.com/.default"
_NO_CREDENTIAL = (
    "Found no credential that works. Add a SAS to the URL, set AZURE_STORAGE_SAS_TOKEN or "
    "AZURE_STORAGE_KEY, run `az login`, or give this machine a managed identity."
)
_FETCH_SECONDS = 20.0
_RENEW_EARLY_SECONDS = 300.0
_REFETCH_SECONDS = 2.0  # after a failure; identity endpoints have low limits
_FRESH_SECONDS = 10.0
# As long as azure-identity tries. After that, an endpoint that never worked is likely a mistake.
_FIRST_TOKEN_SECONDS = 25.0
_BUSY = (410, 429, 503)  # 410 is how a VM's endpoint says that it is starting or being updated
_IDENTITY_VARIABLES = (
    *("IDENTITY_ENDPOINT", "MSI_ENDPOINT", "OBO_ENDPOINT", "AZURE_POD_IDENTITY_AUTHORITY_HOST"),
    *("AZURE_CLIENT_ID", "AZURE_FEDERATED_TOKEN_FILE", "DEFAULT_IDENTITY_CLIENT_ID"),
)
# By the name of the credential's class.
_ORIGINS = {
    "EnvironmentCredential": "the service principal in AZURE_CLIENT_ID",
    "ClientSecretCredential": "the service principal in the storage settings",
    "WorkloadIdentityCredential": "the workload identity in AZURE_FEDERATED_TOKEN_FILE",
    "ManagedIdentityCredential": "the managed identity",
    "AzureCliCredential": "`az login`",
}
# The user set these up on purpose, so no other identity may stand in when they fail.
_DELIBERATE = ("AZURE_CLIENT_SECRET", "AZURE_CLIENT_CERTIFICATE_PATH", "AZURE_FEDERATED_TOKEN_FILE")


class Token(NamedTuple):
    text: str
    lifetime: float  # the seconds that it has left
    origin: str


class NoTokenError(Exception):
    """`busy`: the endpoint asked to be tried later. `may_pass`: it failed, or did not answer."""

    def __init__(self, reason: str, busy: bool = False, may_pass: bool = False) -> None:
        super().__init__(reason, busy, may_pass)
        self.reason = reason
        self.busy = busy
        self.may_pass = may_pass


def identity_is_configured(settings: Settings) -> bool:
    return bool(settings.identity) or any(map(os.environ.get, _IDENTITY_VARIABLES))


async def fetch_token(settings: Settings, scope: str, tenant: str = "") -> Token:
    """`tenant` is the one that the service asked for, if it is not the identity's own."""
    wanted = {"tenant_id": tenant} if tenant else {}
    try:
        async with asyncio.timeout(_FETCH_SECONDS):
            if own := settings.identity.get("credential"):
                token = await in_thread(lambda: own.get_token(scope, **wanted))
                token = await token if inspect.isawaitable(token) else token
                origin = f"the {type(own).__name__} in storage_options"
            else:
                token, origin = await in_thread(_SignIn(settings, scope, wanted).ask)
        return Token(token.token, token.expires_on - time.time(), origin + _holder(token.token))
    except NoTokenError:
        raise
    except TimeoutError:
        raise NoTokenError(f"nothing for {_FETCH_SECONDS:g} s.", may_pass=True) from None
    except Exception as error:
        raise NoTokenError(_one_line(error)) from None


def _claims_of(token: str) -> dict[str, Any]:
    """What a token says about itself, unchecked. Empty unless it is a JWT."""
    try:
        claims = json.loads(base64.urlsafe_b64decode(token.split(".")[1] + "=="))
    except (ValueError, IndexError):
        return {}
    return claims if isinstance(claims, dict) else {}


def _holder(token: str) -> str:
    """A role is assigned to an object id, so that is what an administrator asks for."""
    claims = _claims_of(token)
    labels = {"oid": "object id", "tid": "tenant"}
    parts = [
        f"{label} {_one_line(claims[name])}" for name, label in labels.items() if name in claims
    ]
    return f" ({', '.join(parts)})" if parts else ""


def _one_line(said: object) -> str:
    return redact(" ".join(str(said).partition("\nTo mitigate")[0].split()))[:300]


class _SignIn:
    """DefaultAzureCredential, with AzureML's identities and with the endpoint's status noted.

    It is made anew for each token, because a credential's cache would hand back the old one.
    """

    def __init__(self, settings: Settings, scope: str, wanted: dict[str, Any]) -> None:
        self._settings = settings
        self._scope = scope
        self._wanted = wanted
        self._chosen_id = settings.identity.get("client_id") or os.environ.get("AZURE_CLIENT_ID")
        # azure-identity does not know the variable in which AzureML names a cluster's identity.
        self._client_id = self._chosen_id or os.environ.get("DEFAULT_IDENTITY_CLIENT_ID")
        self._status: int | None = None  # of the latest request: 0 until it is answered
        self._complaint = ""  # azure-identity drops an error that is in plain text
        self._http: dict[str, Any] = {
            "retry_total": 0,  # the engine retries
            "raw_request_hook": lambda _: self._note(0),
            "raw_response_hook": self._note_reply,
        }

    def ask(self) -> tuple[Any, str]:
        """An access token, and the words for where it came from."""
        reasons: list[str] = []
        may_pass = False
        for attempt in self._attempts():
            self._note(None)
            try:
                found = attempt()
            except Exception as error:
                found = None
                reasons += _reasons(error)
            if (status := self._status) in _BUSY:  # another identity would have other rights
                raise NoTokenError(self._complaint or f"HTTP {status}.", busy=True)
            if found:
                return found
            reasons.append(self._complaint)
            if status == 0:  # outside Azure, no endpoint will ever answer
                may_pass = may_pass or identity_is_configured(self._settings)
            elif status is not None:
                may_pass = may_pass or status in (404, 408) or status >= 500
        raise NoTokenError(" ".join(filter(None, dict.fromkeys(reasons))), may_pass=may_pass)

    def _note(self, status: int | None, text: str = "") -> None:
        self._status = status
        self._complaint = text and _one_line(f"The endpoint answered {status}: {text}")

    def _note_reply(self, reply: Any) -> None:
        status = reply.http_response.status_code
        self._note(status, reply.http_response.text() if status >= 400 else "")

    def _attempts(self) -> list[Callable[[], tuple[Any, str]]]:
        from azure.identity import ClientSecretCredential, DefaultAzureCredential

        for logger in map(logging.getLogger, ("azure.identity", "msal")):
            if not logger.handlers:  # they log every way that they try; our error says it once
                logger.addHandler(logging.NullHandler())
        given = self._settings.identity
        if secret := given.get("client_secret"):
            names = given.get("tenant_id", ""), given.get("client_id", "")
            return [partial(self._ask_sdk, ClientSecretCredential, *names, secret)]
        default = partial(
            self._ask_sdk, DefaultAzureCredential, managed_identity_client_id=self._client_id
        )
        attempts: list[Callable[[], tuple[Any, str]]] = [default]
        if self._chosen_id and any(map(os.environ.get, _DELIBERATE)):
            return attempts
        if url := os.environ.get("OBO_ENDPOINT"):
            attempts.insert(1 if self._chosen_id else 0, partial(self._ask_as_job_user, url))
        if identity_is_configured(self._settings):  # a broken endpoint would hide `az login`
            attempts.append(partial(default, exclude_managed_identity_credential=True))
        return attempts

    def _ask_sdk(self, kind: Any, *args: Any, **options: Any) -> tuple[Any, str]:
        with (credential := kind(*args, **options, **self._http)):
            token = credential.get_token(self._scope, **self._wanted)
        name = type(getattr(credential, "_successful_credential", credential)).__name__
        if name == "ManagedIdentityCredential" and self._client_id:
            return token, f"{_ORIGINS[name]} with the client id {_one_line(self._client_id)}"
        return token, _ORIGINS.get(name, name)

    def _ask_as_job_user(self, url: str) -> tuple[Any, str]:
        """For an AzureML job with `identity: user_identity`, which azure-identity lacks."""
        from azure.core import PipelineClient
        from azure.core.credentials import AccessToken
        from azure.core.rest import HttpRequest

        request = HttpRequest(
            "GET", url, params={"resource": self._scope.removesuffix("/.default")}
        )
        client: Any = PipelineClient(url, permit_redirects=False, **self._http)
        with client:
            reply = client.send_request(request)
        if reply.status_code != 200:
            raise OSError(reply.text())
        fields = reply.json()
        if "expiresOn" in fields:
            moment = datetime.fromisoformat(fields["expiresOn"])
            expires = moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
        else:
            expires = fields.get("expires_on") or time.time() + int(fields["expires_in"])
        token = AccessToken(fields.get("access_token") or fields["token"], int(expires))
        return token, "the identity of the AzureML job's user, from OBO_ENDPOINT"


def _reasons(error: Exception) -> list[str]:
    """A chain's message has a line for each credential, most of which were never set up."""
    *passed, last = str(error).split("\n\t")
    lines = [line for line in passed if line.startswith(("Managed", "AzureCli"))]
    if not passed or last.startswith(tuple(_ORIGINS)):
        lines.append(last)
    return list(map(_one_line, lines))


@dataclass(frozen=True)
class _State:
    """The latest token and the latest failure. Times are on the machine's monotonic clock."""

    bearer: Bearer | None = None
    tenant: str = ""
    renew_at: float = -math.inf
    expires_at: float = -math.inf
    replaced_at: float = -math.inf  # when it took the place of a refused one
    failure: NoTokenError | None = None
    failed_at: float = -math.inf
    failing_since: float = math.inf


class Tokens:
    """The token for one service, shared through `secrets` with other processes."""

    def __init__(
        self,
        settings: Settings,
        secrets: Secrets,
        service: str,
        scope: str = _STORAGE_SCOPE,
        advice: str = _NO_CREDENTIAL,
    ) -> None:
        self._settings = settings
        self._secrets = secrets
        self._key = f"token for {service}"
        self._scope = scope
        self._advice = advice
        self._state = _State()
        self._fetch: asyncio.Task[None] | None = None
        self._refused: Bearer | None = None
        self._wanted_tenant = ""

    @property
    def renew_at(self) -> float:
        return self._state.renew_at

    async def current(self) -> Bearer:
        """A token that is due for renewal still serves, while the next one is fetched."""
        if monotonic() >= self._state.renew_at or self._is_unusable(self._state):
            fetch = self._shared_fetch()
            if self._is_unusable(self._state):
                await asyncio.shield(fetch)
        state = self._state
        if state.failure and self._is_unusable(state):
            raise self._error(state, state.failure)
        assert state.bearer
        return state.bearer

    def give_up(self, refused: Bearer, tenant: str) -> bool:
        """Say whether another token may do better. `tenant` is the one that the refusal named."""
        if refused != self._state.bearer or refused == self._refused:
            return True
        if monotonic() - self._state.replaced_at < _FRESH_SECONDS:
            return False  # it has just replaced a refused token, and a third is no better
        self._refused = refused
        if tenant != _claims_of(refused.token).get("tid"):
            self._wanted_tenant = tenant
        return True

    def _is_unusable(self, state: _State) -> bool:
        return state.bearer == self._refused or monotonic() >= state.expires_at - 1

    def _error(self, state: _State, failure: NoTokenError) -> Exception:
        said = f"Entra said: {failure.reason}"
        if failure.busy:
            # A VM's endpoint is back within 70 s of an update, and a read gives up after 60. So
            # a request that has waited most of that time is told to come back at the end of it.
            busy_for = monotonic() - state.failing_since
            retry_after = 75 - busy_for if 50 <= busy_for < 75 else 0
            detail = f"The identity endpoint stays busy. {said}"
            return RequestError(Cause.CREDENTIALS, detail, retry_after)
        is_early = state.failed_at - state.failing_since < _FIRST_TOKEN_SECONDS
        if state.bearer or (failure.may_pass and is_early):
            return RequestError(Cause.CREDENTIALS, f"{self._advice} {said}")
        return CredentialError(f"{self._advice} {said}")

    def _shared_fetch(self) -> asyncio.Task[None]:
        rested = monotonic() - self._state.failed_at >= _REFETCH_SECONDS
        if self._fetch is None or (self._fetch.done() and rested):
            self._fetch = asyncio.create_task(self._update())
        return self._fetch

    async def _update(self) -> None:
        self._state = await self._secrets.update(self._key, self._refresh)
        if self._state.failure is None:
            self._refused = None  # an endpoint with a cache hands out the same token again

    async def _refresh(self, state: _State | None) -> _State:
        state, started = state or _State(), monotonic()
        if started < state.renew_at and not self._is_unusable(state):
            return replace(state, failure=None) if state.failure else state
        if started - state.failed_at < _REFETCH_SECONDS:
            return state
        try:
            token, tenant = await self._ask(state.tenant)
        except NoTokenError as failure:
            since = min(state.failing_since, started)
            return replace(state, failure=failure, failed_at=monotonic(), failing_since=since)
        # If this machine's clock is ahead, go on until the service refuses the token.
        lifetime = token.lifetime if token.lifetime > 0 else 2 * _RENEW_EARLY_SECONDS
        now = monotonic()
        return _State(
            bearer=Bearer(token.text, origin=token.origin),
            tenant=tenant,
            renew_at=now + lifetime - min(_RENEW_EARLY_SECONDS, lifetime / 4),
            expires_at=now + lifetime,
            replaced_at=now if self._refused else -math.inf,
        )

    async def _ask(self, tenant: str) -> tuple[Token, str]:
        if (wanted := self._wanted_tenant) not in ("", tenant):
            try:
                return await fetch_token(self._settings, self._scope, wanted), wanted
            except NoTokenError as failure:
                if failure.busy or failure.may_pass:
                    raise
                self._wanted_tenant = ""  # the identity is no guest there
        return await fetch_token(self._settings, self._scope, tenant), tenant


class EntraCredential(Credential):
    """A token or no credential, whichever one container accepts. `eager` tries the token first.

    A public container refuses a token from another tenant or without a role. It may also allow
    anyone to read and not to list, so listings make their own choice.
    """

    def __init__(self, tokens: Tokens, anonymous: Signer, *, eager: bool) -> None:
        super().__init__(anonymous)
        self._tokens = tokens
        self._anonymous = anonymous
        self._eager = eager
        self._may_be_public = True
        self._for_listing: Credential | None = None
        if eager:
            self.renew_at = 0

    def for_listing(self) -> Credential:
        if self._for_listing is None:
            self._for_listing = EntraCredential(self._tokens, self._anonymous, eager=self._eager)
        return self._for_listing

    async def renew(self) -> None:
        try:
            bearer = await self._tokens.current()
        except (CredentialError, RequestError) as error:
            if self._go_anonymous():
                return
            if isinstance(error, CredentialError) and isinstance(self._anonymous, Withheld):
                raise CredentialError(
                    f"The key or SAS in {self._anonymous.origin} was not sent to "
                    f"{self._anonymous.host}. If it is for that account, name the account in "
                    f"AZURE_STORAGE_ACCOUNT. {error}"
                ) from None
            raise
        if self.renew_at < math.inf:  # no other request has gone anonymous meanwhile
            self.signer, self.renew_at = bearer, self._tokens.renew_at

    async def recover(self, refused: Signer, refusal: NotAuthenticatedError) -> bool:
        if refusal.by_firewall:
            return False
        if not isinstance(refused, Bearer):
            self._may_be_public, self.renew_at = False, 0
            return True
        if refused != self.signer:
            return True
        if self._tokens.give_up(refused, refusal.tenant):
            self.renew_at = 0
            return True
        return self._go_anonymous()

    async def do_without(self, forbidden: Signer) -> bool:
        return isinstance(forbidden, Bearer) and self._go_anonymous()

    def _go_anonymous(self) -> bool:
        if self._may_be_public:
            self.signer, self.renew_at = self._anonymous, math.inf
        return self._may_be_public

"""Entra tokens as a credential.

`Tokens` keeps one fresh for all requests and processes. `EntraCredential` chooses between it and
none.
"""

import asyncio
import math
from dataclasses import dataclass, replace
from time import monotonic

from stager.errors import CredentialError
from stager.storage.base import Cause, Credential, NotAuthenticatedError, RequestError
from stager.storage.settings import Settings
from stager.storage.shared_secrets import Secrets
from stager.storage.sign_in import NoTokenError, Token, claims_of, fetch_token
from stager.storage.signers import Bearer, Signer, Withheld

_STORAGE_SCOPE = "https://storage.azure.com/.default"
_NO_CREDENTIAL = (
    "Found no credential that works. Add a SAS to the URL, set AZURE_STORAGE_SAS_TOKEN or "
    "AZURE_STORAGE_KEY, run `az login`, or give this machine a managed identity."
)
_RENEW_EARLY_SECONDS = 300.0
_REFETCH_SECONDS = 2.0  # after a failure; identity endpoints have low limits
_FRESH_SECONDS = 10.0
# As long as azure-identity tries. After that, an endpoint that never worked is likely a mistake.
_FIRST_TOKEN_SECONDS = 25.0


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
        if tenant != claims_of(refused.token).get("tid"):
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

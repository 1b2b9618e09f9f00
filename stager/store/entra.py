"""Entra tokens through azure-identity: one fetch at a time, shared by all requests."""

import asyncio
import inspect
import logging
import math
import os
import re
import time
from typing import Any

from stager.errors import CredentialError
from stager.store.base import Cause, RequestError
from stager.store.credentials import Credential
from stager.store.settings import Settings
from stager.store.signers import Bearer, Signer, Withheld
from stager.store.urls import redact
from stager.threads import in_thread

STORAGE_SCOPE = "https://storage.azure.com/.default"
_EARLY = 300.0
_FETCH_SECONDS = 20.0
_REFETCH_SECONDS = 2.0
_FRESH_SECONDS = 10.0
# By itself azure-identity would retry for over a minute. Later fetches are retried by the engine.
_RETRIES: dict[str, Any] = {"retry_total": 2, "retry_backoff_max": 2}
# What DefaultAzureCredential says of ways to sign in that the user has not set up.
_NOISE = re.compile(
    r"(SharedTokenCache|VisualStudioCode|AzurePowerShell|AzureDeveloperCli|Broker)Credential"
    r"|.* not fully configured"
)
_MANAGED_IDENTITY = ("IDENTITY_ENDPOINT", "MSI_ENDPOINT", "AZURE_POD_IDENTITY_AUTHORITY_HOST")
_OTHER_IDENTITY = ("AZURE_CLIENT_ID", "AZURE_FEDERATED_TOKEN_FILE", "DEFAULT_IDENTITY_CLIENT_ID")


def identity_is_configured(settings: Settings) -> bool:
    return bool(settings.identity) or any(map(os.environ.get, _MANAGED_IDENTITY + _OTHER_IDENTITY))


def _new_identity(settings: Settings) -> Any:
    from azure import identity

    for logger in map(logging.getLogger, ("azure.identity", "msal")):
        if not logger.handlers:  # they log every way that they try; our error says the same once
            logger.addHandler(logging.NullHandler())
    given, environ = settings.identity, os.environ
    if "client_secret" in given:
        return identity.ClientSecretCredential(
            given.get("tenant_id", ""),
            given.get("client_id", ""),
            given["client_secret"],
            **_RETRIES,
        )
    # azure-identity does not know the variable in which AzureML names a cluster's identity.
    client_id = (
        given.get("client_id")
        or environ.get("AZURE_CLIENT_ID")
        or environ.get("DEFAULT_IDENTITY_CLIENT_ID")
    )
    return identity.DefaultAzureCredential(managed_identity_client_id=client_id, **_RETRIES)


def _ask_new_identity(settings: Settings, scope: str) -> Any:
    # A new object each time, because its cache would hand back the token being replaced.
    with _new_identity(settings) as identity:
        return identity.get_token(scope)


async def fetch_token(settings: Settings, scope: str) -> tuple[str, float]:
    """A token, and the seconds that it has left."""
    try:
        async with asyncio.timeout(_FETCH_SECONDS):
            if own := settings.identity.get("credential"):
                token = await in_thread(own.get_token, scope)
                token = await token if inspect.isawaitable(token) else token
            else:
                token = await in_thread(_ask_new_identity, settings, scope)
        return token.token, token.expires_on - time.time()
    except Exception as error:
        raise CredentialError(
            "Found no credential that works. Add a SAS to the URL, set AZURE_STORAGE_SAS_TOKEN or "
            "AZURE_STORAGE_KEY, run `az login`, or give this machine a managed identity. "
            f"Entra said: {_reason(error)}"
        ) from None


def _reason(error: Exception) -> str:
    attempts = str(error).partition("\nTo mitigate")[0].split("\n\t")
    telling = [attempt for attempt in attempts[1:] if not _NOISE.match(attempt)] or attempts[:1]
    reason = " ".join(redact(" ".join(attempt.split()))[:300] for attempt in telling)
    return reason or f"nothing for {_FETCH_SECONDS:g} s."


class EntraCredential(Credential):
    """Unless `eager`, it stays anonymous until storage refuses, so public data needs no sign-in."""

    def __init__(self, settings: Settings, anonymous: Signer, *, eager: bool) -> None:
        super().__init__(anonymous)
        self._settings = settings
        self._fetch: asyncio.Task[None] | None = None
        self._fetched_at = self._expires_at = self._failed_at = self._refused_at = -math.inf
        if eager:
            self.renew_at = 0

    async def renew(self) -> None:
        fetch = self._shared_fetch()
        if time.monotonic() >= self._expires_at - 1:
            await asyncio.shield(fetch)

    async def recover(self, refused: Signer, server_time: float | None) -> bool:
        if refused is not self.signer:
            return True
        if isinstance(refused, Bearer):
            now = time.monotonic()
            if now - _FRESH_SECONDS < self._refused_at < self._fetched_at:
                return False  # it has just replaced a refused token, and a third is no better
            self._refused_at = now
        await asyncio.shield(self._shared_fetch())
        return True

    def _shared_fetch(self) -> asyncio.Task[None]:
        """A failed fetch answers for a while, since identity endpoints have low rate limits."""
        rested = time.monotonic() - self._failed_at >= _REFETCH_SECONDS
        if self._fetch is None or (self._fetch.done() and rested):
            self._fetch = asyncio.create_task(self._replace_token())
            self._fetch.add_done_callback(lambda task: task.cancelled() or task.exception())
        return self._fetch

    async def _replace_token(self) -> None:
        try:
            token, lifetime = await fetch_token(self._settings, STORAGE_SCOPE)
        except CredentialError as error:
            self._failed_at = time.monotonic()
            if isinstance(self.signer, Bearer):  # it worked before, so it may again
                raise RequestError(Cause.CREDENTIALS, str(error)) from None
            if isinstance(self.signer, Withheld):
                other = f"The key or SAS that is set is for the account {self._settings.account!r}."
                raise CredentialError(f"{other} {error}") from None
            raise
        if lifetime <= 0:  # this machine's clock is ahead: go on until storage refuses the token
            lifetime = 2 * _EARLY
        self.signer = Bearer(token)
        self._fetched_at = time.monotonic()
        self._expires_at = self._fetched_at + lifetime
        self.renew_at = self._expires_at - min(_EARLY, lifetime / 4)

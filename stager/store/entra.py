"""Entra tokens through azure-identity: one fetch at a time, shared by all requests."""

import asyncio
import inspect
import logging
import os
import time
from typing import Any

from stager.errors import CredentialError
from stager.store.base import Cause, RequestError
from stager.store.credentials import Credential
from stager.store.settings import Settings
from stager.store.signers import Bearer, Signer
from stager.store.urls import redact
from stager.threads import in_thread

STORAGE_SCOPE = "https://storage.azure.com/.default"
_EARLY = 300.0
_MANAGED_IDENTITY = ("IDENTITY_ENDPOINT", "MSI_ENDPOINT", "AZURE_POD_IDENTITY_AUTHORITY_HOST")
_OTHER_IDENTITY = ("AZURE_CLIENT_ID", "AZURE_FEDERATED_TOKEN_FILE", "DEFAULT_IDENTITY_CLIENT_ID")


def identity_is_configured(settings: Settings) -> bool:
    return bool(settings.identity) or any(map(os.environ.get, _MANAGED_IDENTITY + _OTHER_IDENTITY))


def _new_identity(settings: Settings) -> Any:
    from azure import identity

    # The library logs every credential that it tries; our error says the same once.
    logging.getLogger("azure.identity").addHandler(logging.NullHandler())
    given, environ = settings.identity, os.environ
    if "client_secret" in given:
        return identity.ClientSecretCredential(
            given.get("tenant_id", ""), given.get("client_id", ""), given["client_secret"]
        )
    # azure-identity does not know the variable in which AzureML names a cluster's identity.
    client_id = (
        given.get("client_id")
        or environ.get("AZURE_CLIENT_ID")
        or environ.get("DEFAULT_IDENTITY_CLIENT_ID")
    )
    return identity.DefaultAzureCredential(managed_identity_client_id=client_id)


def _ask_new_identity(settings: Settings, scope: str) -> Any:
    # A new object each time, because its cache would hand back the token being replaced.
    with _new_identity(settings) as identity:
        return identity.get_token(scope)


async def fetch_token(settings: Settings, scope: str) -> tuple[str, float]:
    """A token, and the seconds that it has left."""
    try:
        if own := settings.identity.get("credential"):
            token = await in_thread(own.get_token, scope)
            token = await token if inspect.isawaitable(token) else token
        else:
            token = await in_thread(_ask_new_identity, settings, scope)
        return token.token, token.expires_on - time.time()
    except Exception as error:
        reason = redact(" ".join(str(error).split()))[:600]
        raise CredentialError(
            "Found no credential that works. Add a SAS to the URL, set AZURE_STORAGE_SAS_TOKEN or "
            "AZURE_STORAGE_KEY, run `az login`, or give this machine a managed identity. "
            f"Entra said: {reason}"
        ) from None


class EntraCredential(Credential):
    """Unless `eager`, it stays anonymous until storage refuses, so public data needs no sign-in."""

    def __init__(self, settings: Settings, anonymous: Signer, *, eager: bool) -> None:
        super().__init__(anonymous)
        self._settings = settings
        self._fetch: asyncio.Task[None] | None = None
        self._fetched_at = self._expires_at = 0.0
        if eager:
            self.renew_at = 0

    async def renew(self) -> None:
        fetch = self._shared_fetch()
        if time.monotonic() >= self._expires_at - 1:
            await asyncio.shield(fetch)

    async def recover(self, refused: Signer, server_time: float | None) -> bool:
        if refused is not self.signer:
            return True
        if isinstance(refused, Bearer) and time.monotonic() - self._fetched_at < 2:
            return False  # a new token would be no better
        await asyncio.shield(self._shared_fetch())
        return True

    def _shared_fetch(self) -> asyncio.Task[None]:
        if self._fetch is None or self._fetch.done():
            self._fetch = asyncio.create_task(self._replace_token())
            self._fetch.add_done_callback(lambda task: task.cancelled() or task.exception())
        return self._fetch

    async def _replace_token(self) -> None:
        try:
            token, lifetime = await fetch_token(self._settings, STORAGE_SCOPE)
        except CredentialError as error:
            if not self._fetched_at:
                raise
            self.renew_at = time.monotonic() + 2
            raise RequestError(Cause.UNREACHABLE, str(error)) from None
        if lifetime <= 0:  # this machine's clock is ahead: go on until storage refuses the token
            lifetime = 2 * _EARLY
        self.signer = Bearer(token)
        self._fetched_at = time.monotonic()
        self._expires_at = self._fetched_at + lifetime
        self.renew_at = self._expires_at - min(_EARLY, lifetime / 4)

"""One attempt to get an Entra token, with the first identity that this machine offers."""

import asyncio
import base64
import inspect
import json
import logging
import os
import time
from collections.abc import Callable
from datetime import UTC, datetime
from functools import partial
from typing import Any, NamedTuple

from stager.redaction import redact
from stager.storage.settings import Settings
from stager.threads import in_thread

_FETCH_SECONDS = 20.0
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


def claims_of(token: str) -> dict[str, Any]:
    """What a token says about itself, unchecked. Empty unless it is a JWT."""
    try:
        claims = json.loads(base64.urlsafe_b64decode(token.split(".")[1] + "=="))
    except (ValueError, IndexError):
        return {}
    return claims if isinstance(claims, dict) else {}


def _holder(token: str) -> str:
    """A role is assigned to an object id, so that is what an administrator asks for."""
    claims = claims_of(token)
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

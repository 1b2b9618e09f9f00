"""AzureML's management API. Every call is one attempt, and fails like a store's."""

import json
import os
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote, urlsplit

from stager.errors import UsageError
from stager.storage.base import Cause, RequestError
from stager.storage.client import Client
from stager.storage.connection import Reply
from stager.storage.entra import Tokens
from stager.storage.refusals import challenged_tenant, classify, request_id
from stager.storage.settings import Settings
from stager.storage.shared_secrets import Secrets
from stager.storage.signers import Bearer, Signer
from stager.storage.urls import is_loopback, parse_endpoint, redact

ENDPOINT_VARIABLE = "STAGER_ARM_ENDPOINT"
_PUBLIC_CLOUD = "https://management.azure.com"
_API_VERSION = "2024-10-01-preview"
_NO_SIGN_IN = (
    "AzureML needs an Entra sign-in, which a SAS or key cannot replace. Run `az login`, or give "
    "this machine a managed identity."
)


class ManagementRest:
    """The host comes from the environment alone, so no URL or file can direct the token."""

    def __init__(self, settings: Settings, secrets: Secrets) -> None:
        url = urlsplit(os.environ.get(ENDPOINT_VARIABLE, "").strip() or _PUBLIC_CLOUD)
        endpoint = parse_endpoint(f"{url.scheme}://{url.netloc}")
        if not (endpoint.secure or is_loopback(endpoint.host)):
            raise UsageError(
                f"{ENDPOINT_VARIABLE} must start with https://, since it gets a token."
            )
        scope = f"{endpoint.origin}/.default"
        self._tokens = Tokens(settings, secrets, endpoint.origin, scope, _NO_SIGN_IN)
        self._http = Client(endpoint)

    async def request(
        self, method: str, resource: str, body: Mapping[str, Any] | None = None
    ) -> dict[str, Any]:
        bearer = await self._tokens.current()
        headers = f"authorization: Bearer {bearer.token}\r\n"
        headers += "accept: application/json\r\n"
        data = b"" if body is None else json.dumps(body).encode()
        if data:
            headers += f"content-type: application/json\r\ncontent-length: {len(data)}\r\n"
        target = f"{quote(resource)}?api-version={_API_VERSION}"
        reply = await self._http.request(method, target, headers, data, slow=True)
        if reply.status not in (200, 201):
            error = _refusal(reply, bearer)
            if reply.status == 401 and self._tokens.give_up(
                bearer, challenged_tenant(reply.headers)
            ):
                raise RequestError(Cause.CREDENTIALS, error.detail)
            raise error
        if not (answer := _json_object(reply)):
            raise RequestError(Cause.SERVER_ERROR, "AzureML's reply is not a JSON object.")
        return answer

    async def close(self) -> None:
        await self._http.close()


def _json_object(reply: Reply) -> dict[str, Any]:
    try:
        value = json.loads(bytes(reply.content))
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}


def _refusal(reply: Reply, bearer: Bearer) -> RequestError:
    error = _json_object(reply).get("error")
    message = str(error.get("message") or "") if isinstance(error, dict) else ""
    said = f"AzureML answered {reply.status}{request_id(reply.headers)}. {redact(message)[:400]}"
    said = said.rstrip()
    if reply.status in (401, 403):
        advice = "The identity needs a role on the workspace, such as AzureML Data Scientist."
        if reply.status == 401:
            advice = "The Entra token was refused. Sign in to the tenant that owns the workspace."
        origin = f"The credential came from {bearer.origin}."
        return RequestError(Cause.FORBIDDEN, f"{advice} {origin} {said}")
    if reply.status in (408, 429) or reply.status >= 500:
        passing = classify(reply.status, reply.headers, b"", Signer(), "read")
        assert isinstance(passing, RequestError)
        return RequestError(passing.cause, said, passing.retry_after)
    return RequestError(Cause.NOT_FOUND if reply.status == 404 else Cause.REJECTED, said)

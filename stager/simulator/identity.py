"""The endpoints from which managed and workload identities get their tokens."""

import asyncio
import json
import math
import time
from collections import deque
from pathlib import Path
from typing import Literal
from urllib.parse import parse_qsl

from aiohttp import web

from stager.simulator.messages import Reply, Request, Stats, parse
from stager.simulator.network import ReplySender
from stager.simulator.service import Service
from stager.simulator.settings import TENANT_ID

IdentityKind = Literal["app-service", "azureml", "azureml-user", "imds", "workload"]

CLIENT_ID = "22222222-2222-2222-2222-222222222222"
_SECRET = "simulated-identity-secret"
_ASSERTION = "simulated-federated-token"
# For each path: the kind of identity, and the field and value with which a caller proves itself.
_ENDPOINTS = {
    "/app-service/token": ("app-service", "x-identity-header", _SECRET),
    "/azureml/token": ("azureml", "secret", _SECRET),
    "/azureml-user/token": ("azureml-user", "", None),
    "/metadata/identity/oauth2/token": ("imds", "metadata", "true"),
    f"/{TENANT_ID}/oauth2/v2.0/token": ("workload", "client_assertion", _ASSERTION),
}


def managed_identity_env(kind: IdentityKind, origin: str) -> dict[str, str]:
    variables = {
        "app-service": {
            "IDENTITY_ENDPOINT": f"{origin}/app-service/token",
            "IDENTITY_HEADER": _SECRET,
        },
        "azureml": {
            "MSI_ENDPOINT": f"{origin}/azureml/token",
            "MSI_SECRET": _SECRET,
            "DEFAULT_IDENTITY_CLIENT_ID": CLIENT_ID,
        },
        "azureml-user": {"OBO_ENDPOINT": f"{origin}/azureml-user/token"},
        "imds": {},
    }[kind]
    # Always set, so that no credential falls back to the real metadata service.
    return variables | {"AZURE_POD_IDENTITY_AUTHORITY_HOST": origin}


def workload_identity_env(origin: str, certificate: Path, folder: Path) -> dict[str, str]:
    token_file = folder / "federated-token"
    token_file.write_text(_ASSERTION)
    return {
        "AZURE_AUTHORITY_HOST": origin,
        "AZURE_TENANT_ID": TENANT_ID,
        "AZURE_CLIENT_ID": CLIENT_ID,
        "AZURE_FEDERATED_TOKEN_FILE": str(token_file),
        "SSL_CERT_FILE": str(certificate),
        "REQUESTS_CA_BUNDLE": str(certificate),
    }


class MetadataLimits:
    """A VM's endpoint takes 20 requests a second, and 5 at once."""

    def __init__(self) -> None:
        self._starts: deque[float] = deque(maxlen=20)
        self._ends: deque[float] = deque(maxlen=5)

    def admit(self, now: float, seconds: float) -> bool:
        if len(self._starts) == self._starts.maxlen and now - self._starts[0] < 1:
            return False
        if len(self._ends) == self._ends.maxlen and min(self._ends) > now:
            return False
        self._starts.append(now)
        self._ends.append(now + seconds)
        return True


async def handle_identity(
    service: Service, limits: MetadataLimits, http: web.BaseRequest
) -> web.StreamResponse:
    request = parse(http)
    if request.path not in _ENDPOINTS:
        return web.Response(status=404)
    request.kind, request.name, request.container = "token", _ENDPOINTS[request.path][0], ""
    request.query = {**request.query, **dict(parse_qsl(await http.text()))}
    service.record(request)
    fault = service.fault_for(request)
    reply = fault.reply(lambda: _token_reply(service, request))
    if fault.status and fault.body is None:
        reply = _error(fault.status, fault.code or "unavailable", "No identity is available.")
        if request.name == "azureml":  # it does not always answer in JSON
            reply = Reply.of(fault.status, {"Content-Type": "text/plain"}, b"SSO failure")
        reply.headers.update(fault.headers)
    if request.name == "imds" and not limits.admit(request.time, fault.delay):
        reply = _error(429, "too_many_requests", "Too many requests.")
    await asyncio.sleep(fault.delay)
    request.status = None if fault.reset else reply.status
    # Tokens take no share of the storage link, and are not counted among its bytes.
    return await ReplySender(Stats()).send(http, reply, fault, service.settings)


def _token_reply(service: Service, request: Request) -> Reply:
    _, field, proof = _ENDPOINTS[request.path]
    if proof not in (request.headers.get(field), request.query.get(field)):
        return _error(401, "invalid_client", f"{field} is missing or wrong.")
    if not (resource := request.query.get("resource") or request.query.get("scope")):
        return _error(400, "invalid_request", "No resource or scope was named.")
    settings = service.settings
    lifetime = math.ceil(settings.token_lifetime)
    # Only a workload names a tenant. The other endpoints know just the identity's own.
    tenant = TENANT_ID if request.name == "workload" else settings.token_tenant
    token = service.authorizer.issue(
        settings.now() + lifetime, settings.token_role, resource, tenant
    )
    return _json(
        200,
        access_token=token,
        token_type="Bearer",
        resource=resource,
        expires_in=lifetime,
        expires_on=int(time.time()) + lifetime,
    )


def _error(status: int, code: str, description: str) -> Reply:
    return _json(status, error=code, error_description=description)


def _json(status: int, **fields: object) -> Reply:
    return Reply.of(status, {"Content-Type": "application/json"}, json.dumps(fields).encode())

"""The endpoints from which managed and workload identities get their tokens."""

import asyncio
import json
import math
import time
from pathlib import Path
from typing import Literal
from urllib.parse import parse_qsl

from aiohttp import web

from stager.simulator.auth import TENANT_ID
from stager.simulator.parsing import parse
from stager.simulator.replies import Reply
from stager.simulator.sending import Sender
from stager.simulator.service import Service
from stager.simulator.stats import Request, Stats

IdentityKind = Literal["app-service", "azureml", "imds", "workload"]

CLIENT_ID = "22222222-2222-2222-2222-222222222222"
_SECRET = "simulated-identity-secret"
_ASSERTION = "simulated-federated-token"
# For each path: the kind of identity, and the field and value with which a caller proves itself.
_ENDPOINTS = {
    "/app-service/token": ("app-service", "x-identity-header", _SECRET),
    "/azureml/token": ("azureml", "secret", _SECRET),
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


async def handle_identity(service: Service, http: web.BaseRequest) -> web.StreamResponse:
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
        reply.headers.update(fault.headers)
    await asyncio.sleep(fault.delay)
    request.status = None if fault.reset else reply.status
    # Tokens take no share of the storage link, and are not counted among its bytes.
    return await Sender(Stats()).send(http, reply, fault, service.settings)


def _token_reply(service: Service, request: Request) -> Reply:
    _, field, proof = _ENDPOINTS[request.path]
    if proof not in (request.headers.get(field), request.query.get(field)):
        return _error(401, "invalid_client", f"{field} is missing or wrong.")
    if not (resource := request.query.get("resource") or request.query.get("scope")):
        return _error(400, "invalid_request", "No resource or scope was named.")
    settings = service.settings
    lifetime = math.ceil(settings.token_lifetime)
    token = service.gate.issue(settings.now() + lifetime, settings.token_role, resource)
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

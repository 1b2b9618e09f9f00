"""Who may do what: anonymous access, Shared Key, SAS, and bearer tokens with their endpoints."""

import base64
import hmac
import json
import math
import secrets
import time
from collections import deque
from collections.abc import Mapping
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from pathlib import Path
from typing import Literal, NamedTuple
from urllib.parse import urlencode

from stager.simulator.messages import Refusal, Reply, Request, http_date
from stager.simulator.settings import TENANT_ID, Fault, Role, Settings

STORAGE_RESOURCE = "https://storage.azure.com"
_MAX_SKEW = 15 * 60
_ROLE_PERMISSIONS: dict[Role, str] = {None: "", "reader": "rl", "contributor": "rlwd"}
_WRITES = {"PUT": "w", "DELETE": "d"}
_CHALLENGE = {
    "WWW-Authenticate": "Bearer authorization_uri=https://login.microsoftonline.com/"
    f"{TENANT_ID}/oauth2/authorize resource_id={STORAGE_RESOURCE}"
}

API_VERSION = "2025-11-05"
_SIGNED_HEADERS = (
    *("content-encoding", "content-language", "content-length", "content-md5", "content-type"),
    *("date", "if-modified-since", "if-match", "if-none-match", "if-unmodified-since", "range"),
)
_ACCOUNT_SAS = ("sp", "ss", "srt", "st", "se", "sip", "spr", "sv", "ses")
_SERVICE_SAS = (
    *("sp", "st", "se", "resource", "si", "sip", "spr", "sv", "sr", "snapshot", "ses"),
    *("rscc", "rscd", "rsce", "rscl", "rsct"),
)

IdentityKind = Literal["app-service", "azureml", "azureml-user", "imds", "workload"]

CLIENT_ID = "22222222-2222-2222-2222-222222222222"
_SECRET = "simulated-identity-secret"
_ASSERTION = "simulated-federated-token"
# For each path: the kind of identity, and the field and value with which a caller proves itself.
TOKEN_PATHS = {
    "/app-service/token": ("app-service", "x-identity-header", _SECRET),
    "/azureml/token": ("azureml", "secret", _SECRET),
    "/azureml-user/token": ("azureml-user", "", None),
    "/metadata/identity/oauth2/token": ("imds", "metadata", "true"),
    f"/{TENANT_ID}/oauth2/v2.0/token": ("workload", "client_assertion", _ASSERTION),
}


class _Grant(NamedTuple):
    expires: float
    role: Role
    resource: str
    tenant: str


class Authorizer:
    """Issues bearer tokens, and checks every request's credentials."""

    def __init__(self) -> None:
        self._grants: dict[str, _Grant] = {}

    def issue(
        self, expires: float, role: Role, resource: str = STORAGE_RESOURCE, tenant: str = TENANT_ID
    ) -> str:
        token = f"simulated-token-{secrets.token_hex(16)}"
        resource = resource.removesuffix(".default").rstrip("/")
        self._grants[token] = _Grant(expires, role, resource, tenant)
        return token

    def revoke_all(self) -> None:
        self._grants.clear()

    def check(self, request: Request, settings: Settings) -> None:
        scheme, _, credential = request.headers.get("authorization", "").partition(" ")
        needed = _WRITES.get(request.method, "l" if request.kind == "list" else "r")
        if settings.firewall:
            raise Refusal("AuthorizationFailure")
        if not settings.key_access and (scheme == "SharedKey" or "sig" in request.query):
            raise Refusal("KeyBasedAuthenticationNotPermitted")
        if scheme and "x-ms-version" not in request.headers:
            raise Refusal("MissingRequiredHeader", HeaderName="x-ms-version")
        if scheme == "SharedKey":
            _check_shared_key(credential, request, settings)
            return
        if scheme:
            permissions = self._token_permissions(scheme, credential, settings)
        elif "sig" in request.query:
            permissions = _sas_permissions(request, settings)
        elif settings.anonymous and needed in ("r" if settings.anonymous == "blob" else "rl"):
            return
        else:
            raise Refusal("NoAuthenticationInformation", _CHALLENGE)
        if needed not in permissions:
            raise Refusal("AuthorizationPermissionMismatch")

    def _token_permissions(self, scheme: str, token: str, settings: Settings) -> str:
        grant = self._grants.get(token) if scheme == "Bearer" else None
        if grant is None:
            detail = "Signature validation failed. Signature verification failed."
        elif grant.expires <= settings.now():
            detail = "Lifetime validation failed. The token is expired."
        elif grant.tenant != TENANT_ID:
            detail = "Issuer validation failed. Issuer did not match."
        elif grant.resource != STORAGE_RESOURCE:
            detail = "Audience validation failed. Audience did not match."
        else:
            return _ROLE_PERMISSIONS[grant.role]
        raise Refusal("InvalidAuthenticationInfo", _CHALLENGE, AuthenticationErrorDetail=detail)


def _failed(detail: str) -> Refusal:
    return Refusal("AuthenticationFailed", AuthenticationErrorDetail=detail)


def _check_shared_key(credential: str, request: Request, settings: Settings) -> None:
    date = request.headers.get("x-ms-date") or request.headers.get("date", "")
    try:
        sent = parsedate_to_datetime(date).timestamp()
    except ValueError:
        raise _failed("The Date header in the request is incorrect.") from None
    if abs(settings.now() - sent) > _MAX_SKEW:
        raise _failed(f"Request date header too old: '{date}'")
    text = shared_key_text(request, settings.account)
    if credential != f"{settings.account}:{sign(settings.key, text)}":
        raise _failed(
            f"The MAC signature found in the HTTP request '{credential.partition(':')[2]}' is not "
            f"the same as any computed signature. Server used following string to sign: '{text}'."
        )


def _sas_permissions(request: Request, settings: Settings) -> str:
    fields = request.query
    try:
        start, expiry = _timestamp(fields.get("st", "1970-01-01")), _timestamp(fields["se"])
    except (KeyError, ValueError):
        raise _failed("Signature fields not well formed.") from None
    text = _sas_text(fields, settings.account, request.container, request.name)
    if fields["sig"] != sign(settings.key, text):
        raise _failed(f"Signature did not match. String to sign used was {text}")
    if not start <= (now := settings.now()) < expiry:
        raise _failed(
            f"Signature not valid in the specified time frame: Start [{http_date(start)}] - "
            f"Expiry [{http_date(expiry)}] - Current [{http_date(int(now))}]"
        )
    resource_type = "o" if request.name and request.kind != "list" else "c"
    if "ss" in fields and resource_type not in fields.get("srt", ""):
        raise Refusal("AuthorizationResourceTypeMismatch")
    return fields.get("sp", "")


def _timestamp(text: str) -> int:
    moment = datetime.fromisoformat(text)
    return int(moment.replace(tzinfo=moment.tzinfo or UTC).timestamp())


def sign(key: str, text: str) -> str:
    message = text.encode(errors="replace")
    return base64.b64encode(hmac.digest(base64.b64decode(key), message, "sha256")).decode()


def shared_key_text(request: Request, account: str) -> str:
    headers = dict(request.headers)
    if headers.get("content-length") == "0":
        del headers["content-length"]
    if "x-ms-date" in headers:
        headers.pop("date", None)
    custom = sorted((name for name in headers if name.startswith("x-ms-")), key=_header_order)
    query = sorted((name.lower(), value) for name, value in request.query.items())
    return "\n".join(
        [
            request.method,
            *(headers.get(name, "") for name in _SIGNED_HEADERS),
            *(f"{name}:{headers[name]}" for name in custom),
            f"/{account}{request.path}",
            *(f"{name}:{value}" for name, value in query),
        ]
    )


def _sas_text(fields: Mapping[str, str], account: str, container: str, name: str) -> str:
    """What a SAS signs, in the layout that versions from 2020-12-06 use."""
    if "ss" in fields:
        return "\n".join([account, *(fields.get(field, "") for field in _ACCOUNT_SAS), ""])
    resource = f"/blob/{account}/{container}" + (f"/{name}" if fields.get("sr") == "b" else "")
    fields = {**fields, "resource": resource}
    return "\n".join(fields.get(field, "") for field in _SERVICE_SAS)


def container_sas(settings: Settings, container: str, permissions: str, lifetime: float) -> str:
    expiry = datetime.fromtimestamp(settings.now() + lifetime, UTC)
    fields = {"sv": API_VERSION, "sr": "c", "sp": permissions, "se": f"{expiry:%Y-%m-%dT%H:%M:%SZ}"}
    fields["sig"] = sign(settings.key, _sas_text(fields, settings.account, container, ""))
    return urlencode(fields)


def _header_order(name: str) -> str:
    # Azure skips hyphens, and puts the underscore before digits.
    return name.replace("-", "").replace("_", "!")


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


class TokenEndpoint:
    """Answers the requests of managed and workload identities."""

    def __init__(self, authorizer: Authorizer) -> None:
        self._authorizer = authorizer
        # A VM's metadata service takes 20 requests a second, and 5 at once.
        self._starts: deque[float] = deque(maxlen=20)
        self._ends: deque[float] = deque(maxlen=5)

    def answer(self, request: Request, settings: Settings, fault: Fault) -> Reply:
        if request.name == "imds" and not self._admit(request.time, fault.delay):
            return _error(429, "too_many_requests", "Too many requests.")
        if not fault.status or fault.body is not None:
            return fault.reply(lambda: self._token(request, settings))
        if request.name == "azureml":  # it does not always answer in JSON
            reply = Reply.of(fault.status, {"Content-Type": "text/plain"}, b"SSO failure")
        else:
            reply = _error(fault.status, fault.code or "unavailable", "No identity is available.")
        reply.headers.update(fault.headers)
        return reply

    def _admit(self, now: float, seconds: float) -> bool:
        if len(self._starts) == self._starts.maxlen and now - self._starts[0] < 1:
            return False
        if len(self._ends) == self._ends.maxlen and min(self._ends) > now:
            return False
        self._starts.append(now)
        self._ends.append(now + seconds)
        return True

    def _token(self, request: Request, settings: Settings) -> Reply:
        _, field, proof = TOKEN_PATHS[request.path]
        if proof not in (request.headers.get(field), request.query.get(field)):
            return _error(401, "invalid_client", f"{field} is missing or wrong.")
        if not (resource := request.query.get("resource") or request.query.get("scope")):
            return _error(400, "invalid_request", "No resource or scope was named.")
        lifetime = math.ceil(settings.token_lifetime)
        # Only a workload names a tenant. The other endpoints know just the identity's own.
        tenant = TENANT_ID if request.name == "workload" else settings.token_tenant
        expires = settings.now() + lifetime
        return _json(
            200,
            access_token=self._authorizer.issue(expires, settings.token_role, resource, tenant),
            token_type="Bearer",
            resource=resource,
            expires_in=lifetime,
            expires_on=int(time.time()) + lifetime,
        )


def _error(status: int, code: str, description: str) -> Reply:
    return _json(status, error=code, error_description=description)


def _json(status: int, **fields: object) -> Reply:
    return Reply.of(status, {"Content-Type": "application/json"}, json.dumps(fields).encode())

"""What each of the Blob service's error replies means."""

import contextlib
import re

from stager.errors import UsageError
from stager.store.base import Cause, Limit, RequestError
from stager.store.http import Headers
from stager.store.signers import Bearer, Sas, Signer, Withheld
from stager.store.urls import redact

_LONGEST_RETRY_AFTER = 120.0
_ARCHIVED = ("BlobArchived", "BlobBeingRehydrated")
_LACKS_PERMISSION = (
    "AuthorizationPermissionMismatch",
    "AuthorizationResourceTypeMismatch",
    "InsufficientAccountPermissions",
)
_HIDDEN_FROM_ANONYMOUS = ("PublicAccessNotPermitted", "ResourceNotFound")


class NotAuthenticatedError(RequestError):
    """The credential itself was refused, so a fresher one may pass."""

    server_time: float | None = None


def classify(status: int, headers: Headers, body: bytes, signer: Signer, action: str) -> Exception:
    """`action` is the permission that the request needs: read, list or write."""
    text = body.decode(errors="replace")
    code = headers.get(b"x-ms-error-code", b"").decode(errors="replace") or _element(text, "Code")
    code = re.sub(r"\W", "", code)[:80]
    said = f"Storage answered {status} {code}".rstrip() + "."

    if status in (429, 503) or code == "OperationTimedOut":
        return RequestError(Cause.THROTTLED, said, _retry_after(headers), _limit(text))
    if status >= 500 or status == 408:
        return RequestError(Cause.SERVER_ERROR, said, _retry_after(headers))
    anonymous = type(signer) in (Signer, Withheld)
    if code in _LACKS_PERMISSION and not anonymous:
        return RequestError(Cause.FORBIDDEN, f"{said} {signer.missing_permission(action)}")
    hidden = anonymous and code in _HIDDEN_FROM_ANONYMOUS
    if status in (401, 403) or hidden or code == "InvalidAuthenticationInfo":
        advice = signer.refusal()
        tenant = re.search(rb"/([0-9a-f-]{36})/", headers.get(b"www-authenticate", b""))
        if code == "KeyBasedAuthenticationNotPermitted":
            advice = "The account refuses keys and their SAS. Set AZURE_STORAGE_AUTH_MODE=login."
        elif isinstance(signer, Bearer) and tenant:
            advice += f" That is {tenant[1].decode()}."
        elif code in ("AuthorizationFailure", "AuthorizationSourceIPMismatch") and not anonymous:
            advice += " The account's firewall may also keep this machine out."
        elif isinstance(signer, Sas) and "time" in _element(text, "AuthenticationErrorDetail"):
            advice += " Its start time must have passed on Azure's clock."
        error = NotAuthenticatedError(Cause.CREDENTIALS, f"{said} {advice}")
        error.server_time = _parse_date(headers.get(b"date", b""))
        return error
    if code in ("ContainerNotFound", "FilesystemNotFound"):
        return UsageError(
            "The container does not exist. Check its name; in an az:// URL it comes first, "
            "without the account."
        )
    if code == "AccountRequiresHttps":
        return UsageError(f"{said} Write the URL with https://.")
    if status == 407:
        return RequestError(Cause.UNREACHABLE, "The proxy wants a password. Put it in HTTP_PROXY.")
    if status == 404 and action == "list":
        return UsageError(f"{said} Check that SOURCE is a Blob container; a web page is not.")
    if status == 404:
        return RequestError(Cause.NOT_FOUND, "No blob has this name.")
    if status == 412 or code == "BlobAlreadyExists":
        return RequestError(Cause.CHANGED, "The blob changed.")
    if code in _ARCHIVED:
        return RequestError(Cause.ARCHIVED, "The blob is in the archive tier. Rehydrate it first.")
    if 300 <= status < 400:
        return RequestError(Cause.REJECTED, f"{said} Redirects are never followed.")
    message = redact(_element(text, "Message").partition("\n")[0])[:200]
    return RequestError(Cause.REJECTED, f"{said} {message}".rstrip())


def _element(xml: str, name: str) -> str:
    return xml.partition(f"<{name}>")[2].partition("<")[0]


def _limit(text: str) -> Limit:
    # Azure tells its limits apart only in the message.
    if "over the account limit" not in text:
        return Limit.UNSTATED
    return Limit.BANDWIDTH if "Egress" in text or "Ingress" in text else Limit.REQUESTS


def _retry_after(headers: Headers) -> float:
    seconds = 0.0
    for name, unit in (
        (b"retry-after", 1),
        (b"retry-after-ms", 1e-3),
        (b"x-ms-retry-after-ms", 1e-3),
    ):
        with contextlib.suppress(KeyError, ValueError):
            seconds = max(seconds, float(headers[name]) * unit)
    if not seconds and (until := _parse_date(headers.get(b"retry-after", b""))):
        seconds = max(0, until - (_parse_date(headers.get(b"date", b"")) or until))
    return min(seconds, _LONGEST_RETRY_AFTER)


def _parse_date(value: bytes) -> float | None:
    if not value:
        return None
    from email.utils import parsedate_to_datetime

    try:
        return parsedate_to_datetime(value.decode()).timestamp()
    except (ValueError, OverflowError):
        return None

"""What each of the Blob service's error replies means."""

import contextlib
import re
import time

from stager.errors import UsageError
from stager.redaction import redact
from stager.storage.base import Cause, Limit, NotAuthenticatedError, RequestError
from stager.storage.http import Headers
from stager.storage.signers import Bearer, Sas, Signer, Withheld

_LONGEST_RETRY_AFTER = 120.0
_ARCHIVED = ("BlobArchived", "BlobBeingRehydrated")
_LACKS_PERMISSION = (
    "AuthorizationPermissionMismatch",
    "AuthorizationResourceTypeMismatch",
    "InsufficientAccountPermissions",
)
_HIDDEN_FROM_ANONYMOUS = ("PublicAccessNotPermitted", "ResourceNotFound")
_FIREWALL = (
    "The account's firewall or a network rule keeps this machine out. Allow its network or address "
    "under the account's Networking. stager uses the blob endpoint, for dfs and abfss URLs too, so "
    "a private endpoint must be for blob. `stager doctor SOURCE` shows which address is used."
)
# Refusals of a write or a delete that are due to the blob that is there.
_IN_THE_WAY = {
    "InvalidBlobType": "An append or page blob has this name, and a block blob cannot replace it. "
    "Delete it, or use another name.",
    "LeaseIdMissing": "Another program holds a lease on the blob. Wait for it, or break the lease.",
    "SnapshotsPresent": "The blob has snapshots. Delete them first, if they are not needed.",
}


class BlocksGoneError(RequestError):
    """Storage drops a blob's uncommitted blocks when the blob is deleted or written."""


class OverwriteRefusedError(RequestError):
    """The name is taken, and the credential may only create blobs."""


def archived_error() -> RequestError:
    return RequestError(Cause.ARCHIVED, "The blob is in the archive tier. Rehydrate it first.")


def classify(status: int, headers: Headers, body: bytes, signer: Signer, action: str) -> Exception:
    """`action` is the permission that the request needs: read, list or write."""
    text = body.decode(errors="replace")
    code = headers.get(b"x-ms-error-code", b"").decode(errors="replace") or _element(text, "Code")
    code = re.sub(r"\W", "", code)[:80]
    said = f"Storage answered {status} {code}".rstrip() + f"{request_id(headers)}."

    if status in (429, 503) or code == "OperationTimedOut":
        error = RequestError(Cause.THROTTLED, said, retry_after(headers), _limit(text))
        error.server_time = parse_date(headers.get(b"date", b""))
        return error
    if status >= 500 or status == 408:
        return RequestError(Cause.SERVER_ERROR, said, retry_after(headers))
    anonymous = type(signer) in (Signer, Withheld)
    if code in _LACKS_PERMISSION and not anonymous:
        advice = signer.missing_permission(action)
        return RequestError(Cause.FORBIDDEN, _refusal_text(advice, signer, said, text))
    if code == "UnauthorizedBlobOverwrite":
        advice = "The credential may create blobs, but not replace one. "
        advice += signer.missing_permission(action)
        return OverwriteRefusedError(Cause.FORBIDDEN, _refusal_text(advice, signer, said, text))
    hidden = anonymous and code in _HIDDEN_FROM_ANONYMOUS
    if status in (401, 403) or hidden or code == "InvalidAuthenticationInfo":
        return _not_authenticated(code, headers, signer, said, text)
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
    if code in _IN_THE_WAY:
        return RequestError(Cause.REJECTED, f"{_IN_THE_WAY[code]} {said}")
    if code == "InvalidBlockList":
        return BlocksGoneError(Cause.REJECTED, f"Another program keeps writing this blob. {said}")
    if status == 412 or code == "BlobAlreadyExists":
        return RequestError(Cause.CHANGED, "The blob changed.")
    if code in _ARCHIVED and action == "write":
        advice = "An archived blob has this name, and cannot be replaced. Rehydrate or delete it."
        return RequestError(Cause.ARCHIVED, advice)
    if code in _ARCHIVED:
        return archived_error()
    if 300 <= status < 400:
        return RequestError(Cause.REJECTED, f"{said} Redirects are never followed.")
    message = redact(_element(text, "Message").partition("\n")[0])[:200]
    return RequestError(Cause.REJECTED, f"{said} {message}".rstrip())


def _not_authenticated(
    code: str, headers: Headers, signer: Signer, said: str, text: str
) -> NotAuthenticatedError:
    advice, tenant = signer.refusal(), challenged_tenant(headers)
    expired = isinstance(signer, Sas) and signer.expiry() < time.time()
    # Azurite answers any wrong key or SAS with the code that Azure keeps for its firewall.
    emulated = headers.get(b"server", b"").startswith(b"Azurite")
    by_firewall = code == "AuthorizationFailure" and not (expired or emulated)
    if by_firewall:
        advice = _FIREWALL
    elif code == "KeyBasedAuthenticationNotPermitted":
        advice = "The account refuses keys and their SAS. Set AZURE_STORAGE_AUTH_MODE=login."
    elif code == "AuthorizationSourceIPMismatch":
        advice = "The SAS is limited to other IP addresses (sip=). Make one for this machine's."
    elif code == "AuthorizationProtocolMismatch":
        advice = "The SAS is limited to TLS (spr=https). Write the URL with https://."
    elif isinstance(signer, Bearer) and tenant:
        advice += f" That is {tenant}."
    error = NotAuthenticatedError(Cause.CREDENTIALS, _refusal_text(advice, signer, said, text))
    error.server_time = parse_date(headers.get(b"date", b""))
    error.tenant, error.by_firewall = tenant, by_firewall
    return error


def _refusal_text(advice: str, signer: Signer, said: str, text: str) -> str:
    """The likeliest cause, then whose credential it was, then what support asks for."""
    parts = [advice]
    if signer.origin and not isinstance(signer, Withheld):
        parts.append(f"The credential came from {signer.origin}.")
    parts.append(said)
    # Azure quotes the request's signature, which would let a reader repeat the request.
    detail = re.sub(
        r" (['\"]|&apos;)[\w+/=]{20,}\1", "", _element(text, "AuthenticationErrorDetail")
    )
    detail = re.split(r"(?i)(Server used following )?string to sign", detail)[0]
    if detail := "".join(filter(str.isprintable, " ".join(redact(detail).split())))[:300]:
        parts.append(f"Its detail: {detail}")
    return " ".join(parts)


def request_id(headers: Headers) -> str:
    found = re.fullmatch(rb"[\w:.-]{1,80}", headers.get(b"x-ms-request-id", b""))
    return f" (request id {found[0].decode()})" if found else ""


def challenged_tenant(headers: Headers) -> str:
    found = re.search(rb"/([0-9a-f-]{36})\b", headers.get(b"www-authenticate", b""))
    return found[1].decode() if found else ""


def _element(xml: str, name: str) -> str:
    return xml.partition(f"<{name}>")[2].partition("<")[0]


def _limit(text: str) -> Limit:
    # Azure tells its limits apart only in the message.
    if "over the account limit" not in text:
        return Limit.UNSTATED
    return Limit.BANDWIDTH if "Egress" in text or "Ingress" in text else Limit.REQUESTS


def retry_after(headers: Headers) -> float:
    seconds = 0.0
    for name, unit in (
        (b"retry-after", 1),
        (b"retry-after-ms", 1e-3),
        (b"x-ms-retry-after-ms", 1e-3),
    ):
        with contextlib.suppress(KeyError, ValueError):
            seconds = max(seconds, float(headers[name]) * unit)
    if not seconds and (until := parse_date(headers.get(b"retry-after", b""))):
        seconds = max(0, until - (parse_date(headers.get(b"date", b"")) or until))
    return min(seconds, _LONGEST_RETRY_AFTER)


def parse_date(value: bytes) -> float | None:
    if not value:
        return None
    from email.utils import parsedate_to_datetime

    try:
        return parsedate_to_datetime(value.decode()).timestamp()
    except (ValueError, OverflowError):
        return None

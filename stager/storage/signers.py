"""Authorization of one request. A signer is a plain value, so worker processes can hold one."""

import base64
import hmac
import math
import time
from dataclasses import dataclass, field
from itertools import repeat
from urllib.parse import unquote

_SIGNED_HEADERS = (
    *("content-encoding", "content-language", "content-length", "content-md5", "content-type"),
    *("date", "if-modified-since", "if-match", "if-none-match", "if-unmodified-since", "range"),
)


@dataclass(frozen=True, repr=False)
class Signer:
    """Anonymous access, and the base of the other kinds."""

    origin: str = field(default="", compare=False, kw_only=True)  # who supplied it, for messages

    def sign(self, method: str, path: str, query: str, headers: str) -> tuple[str, str]:
        """The request target and header lines to send. `headers` is lower-case lines with CRLF."""
        return f"{path}?{query}" if query else path, headers

    def missing_permission(self, action: str) -> str:
        return (
            "The container is not public. Add a SAS to the URL, set AZURE_STORAGE_SAS_TOKEN, "
            "AZURE_STORAGE_KEY or AZURE_STORAGE_CONNECTION_STRING, or sign in with `az login`."
        )

    def refusal(self) -> str:
        return self.missing_permission("read")


@dataclass(frozen=True, repr=False)
class Withheld(Signer):
    """Anonymous, because the configured credentials are not meant for this host."""

    host: str

    def missing_permission(self, action: str) -> str:
        return (
            f"No credential was sent, since none is configured for {self.host}. If you trust it, "
            "name it in AZURE_STORAGE_ACCOUNT, AZURE_STORAGE_SERVICE_ENDPOINT or a connection "
            "string, beside its credential."
        )


@dataclass(frozen=True, repr=False)
class Sas(Signer):
    token: str

    def sign(self, method: str, path: str, query: str, headers: str) -> tuple[str, str]:
        return f"{path}?{query}&{self.token}" if query else f"{path}?{self.token}", headers

    def missing_permission(self, action: str) -> str:
        advice = " A download needs none if --files has the names." if action == "list" else ""
        return f"The SAS needs the {action} permission (sp={action[0]}) on this container.{advice}"

    def field(self, name: str) -> str:
        return unquote(f"&{self.token}".partition(f"&{name}=")[2].partition("&")[0])

    def expiry(self) -> float:
        """As a Unix time. A SAS that leaves it to a stored policy counts as endless."""
        return self._time("se", math.inf)

    def _time(self, name: str, default: float) -> float:
        from datetime import UTC, datetime

        try:
            return datetime.fromisoformat(self.field(name)).replace(tzinfo=UTC).timestamp()
        except ValueError:
            return default

    def refusal(self) -> str:
        if self.expiry() < time.time():
            return f"The SAS expired at {self.field('se')}. Make a new one."
        if self._time("st", -math.inf) > time.time():
            return f"The SAS starts only at {self.field('st')}. Make one without a start time."
        return (
            "The SAS is cut short, revoked, expired on Azure's clock, or for another container. "
            "Make a new one with the read permission, and quote the URL in the shell."
        )


@dataclass(frozen=True, repr=False)
class Bearer(Signer):
    token: str

    def sign(self, method: str, path: str, query: str, headers: str) -> tuple[str, str]:
        return super().sign(method, path, query, f"{headers}authorization: Bearer {self.token}\r\n")

    def missing_permission(self, action: str) -> str:
        role = "Contributor" if action in ("write", "delete") else "Reader"
        return (
            f"The identity needs the role Storage Blob Data {role} on the container or account. "
            "A new assignment can take minutes to apply."
        )

    def refusal(self) -> str:
        return "The Entra token was refused. Sign in to the tenant that owns the storage account."


@dataclass(frozen=True, repr=False)
class SharedKey(Signer):
    """A content-length of zero must be left out of the headers, since it is signed as blank."""

    account: str
    key: bytes
    clock_offset: float = 0

    def sign(self, method: str, path: str, query: str, headers: str) -> tuple[str, str]:
        from wsgiref.handlers import format_date_time

        headers += f"x-ms-date: {format_date_time(time.time() + self.clock_offset)}\r\n"
        values = dict(line.split(": ", 1) for line in headers.splitlines())
        custom = sorted((name for name in values if name[:5] == "x-ms-"), key=_header_order)
        parameters: dict[str, list[str]] = {}
        for name, _, value in (part.partition("=") for part in query.split("&") if part):
            parameters.setdefault(unquote(name).lower(), []).append(unquote(value))
        lines = [
            method,
            *map(values.get, _SIGNED_HEADERS, repeat("")),
            *(f"{name}:{values[name]}" for name in custom),
            f"/{self.account}{path}",
            *(f"{name}:{','.join(sorted(parameters[name]))}" for name in sorted(parameters)),
        ]
        signature = base64.b64encode(hmac.digest(self.key, "\n".join(lines).encode(), "sha256"))
        headers += f"authorization: SharedKey {self.account}:{signature.decode()}\r\n"
        return super().sign(method, path, query, headers)

    def missing_permission(self, action: str) -> str:
        return self.refusal()

    def refusal(self) -> str:
        return (
            f"Check that the key is the current one of the account {self.account!r}, and that the "
            "account allows key access."
        )


def _header_order(name: str) -> str:
    """Azure sorts by name without regard to hyphens, and puts an underscore before digits."""
    return name.replace("-", "").replace("_", " ")

"""Every way to write a place in Blob storage."""

import ipaddress
import re
from dataclasses import dataclass, field, replace
from urllib.parse import quote, unquote, urlsplit

from stager.errors import UsageError
from stager.redaction import redact

BLOB_SCHEMES = ("az", "abfs", "abfss", "wasb", "wasbs", "http", "https")
_AZURE_HOSTS = (
    ".blob.core.windows.net",
    ".blob.core.usgovcloudapi.net",
    ".blob.core.chinacloudapi.cn",
    ".blob.storage.azure.net",
    ".blob.fabric.microsoft.com",
)
_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*)://")
_SAS = re.compile(r"&sig=|sig=[^&]+&s[a-z]+=")  # its signature is any parameter, even the first


def scheme_of(text: str) -> str:
    """The URL's scheme in lower case, or "" for a path."""
    match = _URL.match(text)
    return match[1].lower() if match else ""


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


@dataclass(frozen=True)
class Endpoint:
    """One account's Blob service. `base` is the account's path on an emulator, else ""."""

    secure: bool
    host: str
    port: int
    base: str
    account: str

    @property
    def authority(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return host if self.port == (443 if self.secure else 80) else f"{host}:{self.port}"

    @property
    def origin(self) -> str:
        return f"{'https' if self.secure else 'http'}://{self.authority}"

    @property
    def url(self) -> str:
        return self.origin + self.base

    @property
    def is_azure(self) -> bool:
        return self.host.endswith(_AZURE_HOSTS)

    @property
    def cloud(self) -> str:
        """Empty for the public one. An account's name is unique only within a cloud."""
        return next(filter(self.host.endswith, (".usgovcloudapi.net", ".chinacloudapi.cn")), "")


@dataclass(frozen=True)
class Location:
    """A container, and a blob's name or a prefix in it."""

    endpoint: Endpoint
    container: str
    path: str
    sas: str = field(default="", repr=False, compare=False)

    @property
    def prefix(self) -> str:
        return self.path if self.path.endswith("/") or not self.path else self.path + "/"

    @property
    def url(self) -> str:
        return f"{self.endpoint.url}/{quote(self.container, safe='$')}/{quote(self.prefix)}"

    def split(self) -> tuple["Location", str]:
        """The folder that holds this blob, and the blob's name in it."""
        folder, _, name = self.path.rpartition("/")
        return replace(self, path=folder), name

    def relative(self, url: str) -> str | None:
        """The name under this prefix that `url` points to, if it points under it."""
        try:
            return self.name_of(parse_location(url, self.endpoint))
        except UsageError:
            return None

    def name_of(self, other: "Location") -> str | None:
        """The name of `other` under this prefix, if it lies under it."""
        here, there = self.endpoint, other.endpoint
        # In Azure, wasb:// and http:// differ from https:// only in the port.
        is_inside = (
            (here.host, here.base, self.container) == (there.host, there.base, other.container)
            and (here.port == there.port or here.is_azure)
            and other.path.startswith(self.prefix)
        )
        return other.path[len(self.prefix) :] if is_inside else None


def parse_endpoint(url: str) -> Endpoint:
    return _split_endpoint(url)[0]


def _split_endpoint(url: str) -> tuple[Endpoint, str]:
    """The endpoint in an http(s) URL, and the still encoded path after it."""
    try:
        parts = urlsplit(url, allow_fragments=False)
        host, port = parts.hostname or "", parts.port
    except ValueError:
        host = ""
    if not re.fullmatch(r"[a-z0-9_.:-]{1,253}", host) or parts.scheme not in ("http", "https"):
        raise UsageError(
            f"{redact(url)!r} has no valid host. "
            "Write it as https://ACCOUNT.blob.core.windows.net/CONTAINER/PREFIX."
        )
    secure = parts.scheme == "https"
    port = port or (443 if secure else 80)
    path = parts.path.removeprefix("/")
    if (blob_host := host.replace(".dfs.", ".blob.", 1)).endswith(_AZURE_HOSTS):
        host = blob_host
    # An emulator has the account in its path. A custom domain has a name, and the usual port.
    by_address = "." not in host or host.replace(".", "").isdigit() or port not in (80, 443)
    if ".blob." not in host and (by_address or path.startswith("devstoreaccount")):
        account, _, path = path.partition("/")
        return Endpoint(secure, host, port, f"/{quote(account, errors='replace')}", account), path
    account = host.split(".")[0].removesuffix("-secondary") if ".blob." in host else ""
    return Endpoint(secure, host, port, "", account), path


def parse_location(url: str, default: Endpoint | None) -> Location:
    """`default` is the configured account, for the forms that name only a container."""
    scheme = scheme_of(url)
    if scheme not in BLOB_SCHEMES:
        raise UsageError(f"{redact(url)!r} is not a Blob storage URL.")
    rest, _, sas = url[len(scheme) + 3 :].partition("?")
    if _SAS.search(unquote(rest)):  # as part of a prefix, it would be shown, recorded and uploaded
        raise UsageError("A URL has its SAS inside its path. Put a plain ? before the SAS.")
    if scheme in ("http", "https"):
        endpoint, encoded = _split_endpoint(f"{scheme}://{rest}")
        container, _, path = unquote(encoded).partition("/")
    else:
        if "sig=" not in sas:  # these forms are not encoded, so "?" may be part of a name
            rest, sas = url[len(scheme) + 3 :], ""
        authority, _, path = rest.partition("/")
        container, _, host = authority.partition("@")
        endpoint = _endpoint_for(host, default, url)
    if ".file.core." in endpoint.host:
        raise UsageError(f"{redact(url)!r} is an Azure Files share. Mount it, and give the folder.")
    if re.search("[\ud800-\udfff]", url):
        raise UsageError(f"{redact(url)!r} is not valid UTF-8. Check the terminal's encoding.")
    if not re.fullmatch(r"[\w$][\w. -]*", container):
        raise UsageError(f"{redact(url)!r} names no container. Add it after the account.")
    return Location(endpoint, container, path, clean_sas(sas))


def _endpoint_for(host: str, default: Endpoint | None, url: str) -> Endpoint:
    if host:
        named = parse_endpoint(f"https://{host if '.' in host else host + _AZURE_HOSTS[0]}")
        # A full host in another Azure cloud is another account, though the name is the same.
        if default and default.account == named.account != "":
            return named if "." in host and default.is_azure else default
        return named
    if default is None:
        raise UsageError(
            f"{redact(url)!r} names no account: its first part is the container. Write "
            "az://CONTAINER@ACCOUNT/PREFIX or the full https:// URL, or set AZURE_STORAGE_ACCOUNT."
        )
    return default


def clean_sas(token: str) -> str:
    """A token as pasted, made safe for a request line without changing what it signs."""
    token = token.strip().strip("\"'").removeprefix("?").replace("&amp;", "&")
    return quote(token, safe="%&=:/,;@$!*'()", errors="replace")


def innermost(place: str) -> str:
    """The last link of an fsspec chain, as a path if it is local. Other places have one link."""
    return place.rpartition("::")[2].removeprefix("file://")

"""A Blob container as a store: the REST calls, with a credential that is kept fresh."""

import logging
import re
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import replace
from functools import partial
from time import monotonic
from typing import Any, TypeVar
from urllib.parse import quote

from stager.errors import CredentialError
from stager.storage.base import (
    Call,
    Cause,
    Credential,
    NotAuthenticatedError,
    Page,
    Read,
    RequestError,
    Store,
    Writer,
)
from stager.storage.body import Body, Properties
from stager.storage.checksums import matches
from stager.storage.client import Client
from stager.storage.connection import Reply
from stager.storage.http import VERSION, condition
from stager.storage.refusals import classify, parse_date
from stager.storage.replies import (
    MAX_LISTING_BYTES,
    blob_body,
    parse_listing,
    read_properties,
    unexpected,
)
from stager.storage.signers import Signer
from stager.storage.urls import Location
from stager.units import MIB

T = TypeVar("T")

_log = logging.getLogger("stager.requests")
_SAMPLE_SECONDS = 1.0
_told_at: dict[Cause, float] = {}
LONGEST_HASHED = 4 * MIB
_needs_no_quoting = re.compile(r"[A-Za-z0-9_./~-]*").fullmatch


class BlobStore:
    local_path: str | None = None
    lists_by_prefix = True
    place_of: Callable[[str], int] | None = None

    def __init__(self, location: Location, credential: Credential) -> None:
        self.url = location.url
        self._location = location
        self.credential = credential
        self._container = f"{location.endpoint.base}/{quote(location.container, safe='$')}"
        self._root = f"{self._container}/{quote(location.prefix)}"
        self._is_secure = location.endpoint.secure
        self._client = Client(location.endpoint)
        self.in_worker: Callable[[Credential], Store] | None = partial(BlobStore, location)
        self.may_be_file = bool(location.split()[1])

    def subfolder(self, prefix: str) -> "BlobStore":
        location = replace(self._location, path=self._location.prefix + prefix)
        return BlobStore(location, self.credential)

    def open_writer(self, call: Call) -> Writer:
        from stager.storage.blob_writer import BlobWriter

        return BlobWriter(call, self, self._location)

    def signed(self, attempt: Callable[..., Awaitable[T]], *args: Any) -> Coroutine[Any, Any, T]:
        return self._signed_by(self.credential, attempt, args)

    async def _signed_by(
        self, credential: Credential, attempt: Callable[..., Awaitable[T]], args: tuple[Any, ...]
    ) -> T:
        if credential.renew_at <= (started := monotonic()):
            await credential.renew()
        signer = credential.signer
        try:
            result = await attempt(signer, *args)
        except RequestError as error:
            _log_failure(error, started, self.url, attempt, args)
            if isinstance(error, NotAuthenticatedError):
                raise await self._after_refusal(credential, signer, error) from None
            if error.cause is Cause.FORBIDDEN and await credential.do_without(signer):
                raise RequestError(Cause.CREDENTIALS, error.detail) from None
            raise
        if _log.isEnabledFor(logging.DEBUG):
            what = _describe(self.url, attempt, args)
            _log.debug("%s: done in %.3f s.", what, monotonic() - started)
        return result

    async def _after_refusal(
        self, credential: Credential, signer: Signer, error: NotAuthenticatedError
    ) -> Exception:
        if await credential.recover(signer, error):
            return RequestError(Cause.CREDENTIALS, error.detail)
        detail = error.detail
        if self._location.container == self._location.endpoint.account:
            detail += " In an az:// URL the container comes first, without the account."
        return CredentialError(detail)

    def open(self, read: Read) -> Coroutine[Any, Any, Body | None]:
        return self._signed_by(self.credential, self._get, (read,))

    async def properties(self, name: str) -> Properties:
        return await self.signed(self._properties, name)

    async def list_page(self, prefix: str, marker: str, shallow: bool, most: int) -> Page:
        credential = self.credential.for_listing()
        return await self._signed_by(credential, self._list_page, (prefix, marker, shallow, most))

    async def close(self) -> None:
        await self._client.close()

    async def _get(self, signer: Signer, read: Read) -> Body | None:
        """A length of 0 asks for an empty blob, of which Azure serves no range."""
        # TLS guards bytes on their way. Without it, storage can send a short range's checksum.
        is_hashed = not self._is_secure and 0 < read.length <= LONGEST_HASHED
        target, headers = self._sign_get(signer, read, is_hashed)
        most = read.length + MIB  # an error has a body too
        reply = await self._client.request("GET", target, headers, most=most, streams=not is_hashed)
        if reply.status in (200, 206):
            md5 = reply.headers.get(b"content-md5") if is_hashed and reply.status == 206 else None
            if md5 and not matches([reply.content], md5.decode("latin-1")):
                raise RequestError(Cause.CHECKSUM, "The bytes were damaged on their way.")
            return blob_body(reply, read)
        if reply.status == 304 and read.if_none_match is not None:
            return None
        if reply.status == 416 and read.length:
            if read.offset:
                raise RequestError(Cause.CHANGED, "The blob became shorter.")
            return await self._get(signer, read._replace(length=0))
        raise classify(reply.status, reply.headers, bytes(reply.content), signer, "read")

    def _sign_get(self, signer: Signer, read: Read, is_hashed: bool) -> tuple[str, str]:
        name, offset, length, if_match, if_none_match, version_id = read
        headers = VERSION
        if length:
            headers += f"x-ms-range: bytes={offset}-{offset + length - 1}\r\n"
        if is_hashed:
            headers += "x-ms-range-get-content-md5: true\r\n"
        if if_match is not None:
            headers += condition("if-match", if_match)
        if if_none_match is not None:
            headers += condition("if-none-match", if_none_match)
        return signer.sign(
            "GET",
            self._root + (name if _needs_no_quoting(name) else quote(name)),
            f"versionid={quote(version_id, safe='')}" if version_id else "",
            headers,
        )

    async def _properties(self, signer: Signer, name: str) -> Properties:
        """An empty name asks for the blob that has the location's own path."""
        path = self._root + quote(name) if name else self._root.removesuffix("/")
        reply = await self._ask(signer, "HEAD", path, "", "read")
        length = reply.headers.get(b"content-length", b"")
        if not length.isdigit() or len(length) > 18:
            raise unexpected("a blob of unknown length")
        return read_properties(reply.headers, int(length), reply.headers.get(b"content-md5"))

    async def _list_page(
        self, signer: Signer, prefix: str, marker: str, shallow: bool, most: int
    ) -> Page:
        root = self._location.prefix
        optional = {"prefix": root + prefix, "marker": marker, "delimiter": "/" if shallow else ""}
        query = f"restype=container&comp=list&include=metadata&maxresults={most}" + "".join(
            f"&{name}={quote(value, safe='')}" for name, value in optional.items() if value
        )
        reply = await self._ask(signer, "GET", self._container, query, "list")
        page = parse_listing(reply.content, root)
        if marker and page.marker == marker:
            raise unexpected("a listing that does not advance")
        return page._replace(now=parse_date(reply.headers.get(b"date", b"")))

    async def _ask(self, signer: Signer, method: str, path: str, query: str, action: str) -> Reply:
        target, headers = signer.sign(method, path, query, VERSION)
        slow = action == "list"
        reply = await self._client.request(
            method, target, headers, most=MAX_LISTING_BYTES, slow=slow
        )
        if reply.status != 200:
            raise classify(reply.status, reply.headers, bytes(reply.content), signer, action)
        return reply


def _log_failure(
    error: RequestError, started: float, url: str, action: Any, args: tuple[Any, ...]
) -> None:
    """Each at DEBUG, and a sample of them at INFO."""
    now, level = monotonic(), logging.DEBUG
    if now - _told_at.get(error.cause, -_SAMPLE_SECONDS) >= _SAMPLE_SECONDS:
        _told_at[error.cause], level = now, logging.INFO
    if _log.isEnabledFor(level):
        what = _describe(url, action, args)
        _log.log(level, "%s: %s after %.3f s. %s", what, error.cause, now - started, error)


def _describe(url: str, action: Any, args: tuple[Any, ...]) -> str:
    """The blob's address and the range. Queries and headers, where secrets travel, stay out."""
    for read in args:
        if isinstance(read, Read):
            return f"get {url}{read.name}, up to {read.length:,} bytes from {read.offset:,}"
    name = next((arg for arg in args if isinstance(arg, str)), "")
    return f"{getattr(action, '__name__', 'request').strip('_').replace('_', ' ')} {url}{name}"

"""The Blob REST calls that stager reads with. The caller supplies the signer."""

import re
from typing import TYPE_CHECKING
from urllib.parse import quote

from stager.store.base import (
    Cause,
    OnGathered,
    Page,
    Properties,
    Read,
    RequestError,
    Sink,
    StartGet,
)
from stager.store.http import proxy_for
from stager.store.refusals import classify, parse_date
from stager.store.replies import (
    MAX_LISTING_BYTES,
    BlobReply,
    Reply,
    parse_listing,
    read_properties,
    unexpected,
)
from stager.store.signers import Signer
from stager.store.small_gets import SmallGets
from stager.store.tuned_http import TunedTransport
from stager.store.urls import Location

if TYPE_CHECKING:
    from stager.store.general_http import GeneralTransport

_VERSION = "x-ms-version: 2023-11-03\r\n"
_needs_no_quoting = re.compile(r"[A-Za-z0-9_./~-]*").fullmatch


class BlobRest:
    def __init__(self, location: Location) -> None:
        self._location = location
        self._container = f"{location.endpoint.base}/{quote(location.container, safe='$')}"
        self._root = f"{self._container}/{quote(location.prefix)}"
        self._proxy = proxy_for(location.endpoint)
        self._tuned = None if self._proxy else TunedTransport(location.endpoint)

        self._general: GeneralTransport | None = None

    def _general_transport(self) -> "GeneralTransport":
        if self._general is None:  # importing aiohttp takes as long as thousands of GETs
            from stager.store.general_http import GeneralTransport

            self._general = GeneralTransport(self._location.endpoint, self._proxy)
        return self._general

    async def get(self, signer: Signer, read: Read, sink: Sink) -> Properties | None:
        """A length of 0 asks for an empty blob, of which Azure serves no range."""
        target, headers = self._sign_get(signer, read)
        reply = BlobReply(read, sink)
        await (self._tuned or self._general_transport()).request("GET", target, headers, reply)
        return await self._conclude(signer, read, sink, reply)

    async def _conclude(
        self, signer: Signer, read: Read, sink: Sink, reply: BlobReply
    ) -> Properties | None:
        if reply.properties is not None:
            return reply.checked(reply.properties)
        if reply.status == 304 and read.if_none_match is not None:
            return None
        if reply.status == 416 and read.length:
            if read.offset:
                raise RequestError(Cause.CHANGED, "The blob became shorter.")
            return await self.get(signer, read._replace(length=0), sink)
        raise classify(reply.status, reply.headers, bytes(reply.content), signer, "read")

    def open_small_gets(self, on_end: OnGathered) -> StartGet | None:
        if self._tuned is None:
            return None
        return SmallGets(self._tuned, self._sign_get, self._conclude, on_end).start

    def _sign_get(self, signer: Signer, read: Read) -> tuple[str, str]:
        name, offset, length, if_match, if_none_match, version_id, _ = read
        headers = _VERSION
        if length:
            headers += f"x-ms-range: bytes={offset}-{offset + length - 1}\r\n"
        if if_match is not None:
            headers += _condition("if-match", if_match)
        if if_none_match is not None:
            headers += _condition("if-none-match", if_none_match)
        return signer.sign(
            "GET",
            self._root + (name if _needs_no_quoting(name) else quote(name)),
            f"versionid={quote(version_id, safe='')}" if version_id else "",
            headers,
        )

    async def properties(self, signer: Signer, name: str) -> Properties:
        """An empty name asks for the blob that has the location's own path."""
        path = self._root + quote(name) if name else self._root.removesuffix("/")
        reply = await self._ask(signer, "HEAD", path, "", "read")
        length = reply.headers.get(b"content-length", b"")
        if not length.isdigit() or len(length) > 18:
            raise unexpected("a blob of unknown length")
        return read_properties(reply.headers, int(length), reply.headers.get(b"content-md5"))

    async def list_page(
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
        reply = Reply(MAX_LISTING_BYTES)
        target, headers = signer.sign(method, path, query, _VERSION)
        await self._general_transport().request(
            method, target, headers, reply, slow=action == "list"
        )
        if reply.status != 200:
            raise classify(reply.status, reply.headers, bytes(reply.content), signer, action)
        return reply

    async def close(self) -> None:
        for transport in (self._tuned, self._general):
            if transport is not None:
                await transport.close()


def _condition(header: str, etag: str) -> str:
    if not etag.isprintable():
        raise RequestError(Cause.REJECTED, "The recorded ETag is not valid. Pin the files again.")
    return f'{header}: "{etag}"\r\n'

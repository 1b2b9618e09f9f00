"""The Blob REST calls that stager reads with. The caller supplies the signer."""

import re
from urllib.parse import quote

from stager.storage.base import Cause, Page, Read, RequestError
from stager.storage.body import Body, Properties
from stager.storage.checksums import matches
from stager.storage.client import Client
from stager.storage.connection import Reply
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

VERSION = "x-ms-version: 2023-11-03\r\n"
_LONGEST_HASHED = 4 * MIB
_needs_no_quoting = re.compile(r"[A-Za-z0-9_./~-]*").fullmatch


class BlobRest:
    def __init__(self, location: Location) -> None:
        self._location = location
        self._container = f"{location.endpoint.base}/{quote(location.container, safe='$')}"
        self._root = f"{self._container}/{quote(location.prefix)}"
        self._is_secure = location.endpoint.secure
        self._client = Client(location.endpoint)

    async def get(self, signer: Signer, read: Read) -> Body | None:
        """A length of 0 asks for an empty blob, of which Azure serves no range."""
        # TLS guards bytes on their way. Without it, storage can send a short range's checksum.
        is_hashed = not self._is_secure and 0 < read.length <= _LONGEST_HASHED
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
            return await self.get(signer, read._replace(length=0))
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
        target, headers = signer.sign(method, path, query, VERSION)
        slow = action == "list"
        reply = await self._client.request(
            method, target, headers, most=MAX_LISTING_BYTES, slow=slow
        )
        if reply.status != 200:
            raise classify(reply.status, reply.headers, bytes(reply.content), signer, action)
        return reply

    async def close(self) -> None:
        await self._client.close()


def condition(header: str, etag: str) -> str:
    if not etag.isprintable():
        raise RequestError(Cause.REJECTED, "The recorded ETag is not valid. Pin the files again.")
    return f'{header}: "{etag}"\r\n'

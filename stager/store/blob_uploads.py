"""Blob writes through Microsoft's SDK. Every call is one attempt, signed like a read."""

import re
from base64 import b64decode
from contextvars import ContextVar
from typing import Any
from urllib.parse import quote

from azure.core.pipeline.transport import AsyncHttpResponse, AsyncHttpTransport
from azure.storage.blob import BlobBlock, ContentSettings
from azure.storage.blob.aio import BlobClient

from stager.store.base import Cause, RequestError
from stager.store.http import Transport, proxy_for
from stager.store.refusals import classify
from stager.store.replies import MAX_LISTING_BYTES, Reply, unexpected
from stager.store.signers import Signer
from stager.store.tuned_http import TunedTransport
from stager.store.urls import Location

_API_VERSION = "2023-11-03"
_METHODS = {"GET": ("read", 200), "PUT": ("write", 201), "DELETE": ("delete", 202)}
# The transport and the signer write their own, as for a read.
_NOT_THE_SDKS = ("content-length", "user-agent", "x-ms-client-request-id", "x-ms-date")
_CREATE_ONLY = {"If-None-Match": "*"}
_BLOCK_ID = re.compile(rb"<Name>([^<]*)</Name>")

# Who signs the current task's request, and which blob it is for. None only builds it.
_route: ContextVar[tuple[Signer, str] | None] = ContextVar("route")


class _NotSentError(Exception):
    def __init__(self, lines: str) -> None:
        self.lines = lines


class BlobUploads:
    """Storage checks each body against its MD5. A name that is taken fails as `CHANGED`."""

    def __init__(self, location: Location) -> None:
        self._put_headers: dict[tuple[bool, str | None], str] = {}
        self._transport = _SigningTransport(location)
        # One client serves every blob, and the transport puts in the name.
        self._client = BlobClient(
            location.endpoint.url,
            location.container,
            "any",
            api_version=_API_VERSION,
            transport=self._transport,
            retry_total=0,  # the engine retries
        )

    async def put(
        self,
        signer: Signer,
        name: str,
        data: bytes,
        md5: str,
        replace: bool,
        content_type: str | None = None,
    ) -> None:
        kind = replace, content_type
        if kind not in self._put_headers:
            self._put_headers[kind] = await self._headers_of_put(*kind)
        lines = f"{self._put_headers[kind]}content-md5: {md5}\r\nx-ms-blob-content-md5: {md5}\r\n"
        await self._transport.exchange(signer, "PUT", name, "", lines, data)

    async def _headers_of_put(self, replace: bool, content_type: str | None) -> str:
        """The SDK builds each kind of Put Blob once, since that costs far more than sending one."""
        _route.set(None)
        try:
            await self._client.upload_blob(
                b"any",
                overwrite=True,
                content_settings=ContentSettings(content_type),
                headers={} if replace else dict(_CREATE_ONLY),
            )
        except _NotSentError as built:
            return built.lines
        raise AssertionError("The SDK made no request.")

    async def put_block(
        self, signer: Signer, name: str, block_id: str, data: bytes, md5: str | None
    ) -> None:
        _route.set((signer, name))
        headers = {"Content-MD5": md5} if md5 else {}
        await self._client.stage_block(block_id, data, headers=headers)

    async def blocks(self, signer: Signer, name: str, committed_too: bool) -> set[str]:
        """Not through the SDK, which hides the length of an id that is not text, or fails."""
        query = f"comp=blocklist&blocklisttype={'all' if committed_too else 'uncommitted'}"
        version = f"x-ms-version: {_API_VERSION}\r\n"
        try:
            reply = await self._transport.exchange(signer, "GET", name, query, version, b"")
            return {b64decode(id_).decode("latin-1") for id_ in _BLOCK_ID.findall(reply.content)}
        except RequestError as error:
            if error.cause is Cause.NOT_FOUND:
                return set()
            raise
        except ValueError:
            raise unexpected("a block list that cannot be read") from None

    async def commit(
        self,
        signer: Signer,
        name: str,
        block_ids: list[str],
        md5: str,
        replace: bool,
        content_type: str | None = None,
    ) -> None:
        _route.set((signer, name))
        await self._client.commit_block_list(
            list(map(BlobBlock, block_ids)),
            content_settings=_stored(md5, content_type),
            headers={} if replace else dict(_CREATE_ONLY),
        )

    async def delete(self, signer: Signer, name: str, etag: str | None) -> bool:
        """Say whether it is gone for good. With soft delete, storage keeps it for a while."""
        lines = f"x-ms-version: {_API_VERSION}\r\n" + (f'if-match: "{etag}"\r\n' if etag else "")
        reply = await self._transport.exchange(signer, "DELETE", name, "", lines, b"")
        return reply.headers.get(b"x-ms-delete-type-permanent") != b"false"

    async def close(self) -> None:
        await self._transport.close()


def _stored(md5: str, content_type: str | None) -> ContentSettings:
    return ContentSettings(content_type, content_md5=bytearray(b64decode(md5)))


class _SigningTransport(AsyncHttpTransport[Any, AsyncHttpResponse]):
    """Sends the SDK's requests with stager's signer, and raises refusals as the engine's errors."""

    def __init__(self, location: Location) -> None:
        endpoint = location.endpoint
        self._root = location.url.removeprefix(endpoint.origin)
        self._http: Transport = TunedTransport(endpoint)
        if proxy := proxy_for(endpoint):
            from stager.store.general_http import GeneralTransport

            self._http = GeneralTransport(endpoint, proxy)

    async def send(self, request: Any, **options: Any) -> AsyncHttpResponse:
        fields = {name.lower(): value for name, value in request.headers.items()}
        lines = "".join(f"{k}: {v}\r\n" for k, v in fields.items() if k not in _NOT_THE_SDKS)
        if (route := _route.get()) is None:
            raise _NotSentError(lines)
        signer, blob = route
        body = request.body.encode() if isinstance(request.body, str) else request.body
        query = request.url.partition("?")[2]
        reply = await self.exchange(signer, request.method, blob, query, lines, body or b"")
        return _Response(request, reply)

    async def exchange(
        self, signer: Signer, method: str, blob: str, query: str, lines: str, body: bytes
    ) -> Reply:
        if body:  # a length of zero is signed as no length
            lines += f"content-length: {len(body)}\r\n"
        target, lines = signer.sign(method, self._root + quote(blob), query, lines)
        action, success = _METHODS[method]
        reply = Reply(MAX_LISTING_BYTES)
        await self._http.request(method, target, lines, reply, body, slow="comp=blocklist" in query)
        if reply.status == success:
            return reply
        if reply.headers.get(b"x-ms-error-code") == b"Md5Mismatch":
            raise RequestError(Cause.CHECKSUM, "The bytes were damaged on their way to storage.")
        raise classify(reply.status, reply.headers, bytes(reply.content), signer, action)

    async def open(self) -> None:
        """Connections are made as they are needed."""

    async def close(self) -> None:
        await self._http.close()

    async def __aexit__(self, *_: object) -> None:
        await self.close()


class _Response(AsyncHttpResponse):
    """A reply's status and body. Its headers are of no use here, and dear for the SDK to parse."""

    def __init__(self, request: Any, reply: Reply) -> None:
        super().__init__(request, None)
        self.status_code = reply.status
        self.content_type = self.headers["content-type"] = "application/xml"
        self._body = bytes(reply.content)

    def body(self) -> bytes:
        return self._body

    async def load_body(self) -> None:
        """Older releases of the SDK ask for this. The body is here already."""

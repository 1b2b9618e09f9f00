"""The Blob REST calls that stager writes with. Each is one attempt, with the caller's signer."""

import re
from base64 import b64decode, b64encode
from urllib.parse import quote

from stager.storage.base import Cause, RequestError
from stager.storage.blob_rest import VERSION, condition
from stager.storage.client import Client
from stager.storage.connection import Reply
from stager.storage.refusals import classify
from stager.storage.replies import MAX_LISTING_BYTES, unexpected
from stager.storage.signers import Signer
from stager.storage.urls import Location

_METHODS = {"GET": ("read", 200), "PUT": ("write", 201), "DELETE": ("delete", 202)}
_BLOCK_ID = re.compile(rb"<Name>([^<]*)</Name>")


class BlobUploads:
    """Storage checks each body against its MD5. A name that is taken fails as `CHANGED`."""

    def __init__(self, location: Location) -> None:
        self._root = location.url.removeprefix(location.endpoint.origin)
        self._client = Client(location.endpoint)

    async def put(
        self,
        signer: Signer,
        name: str,
        data: bytes,
        md5: str,
        replace: bool,
        content_type: str | None = None,
    ) -> None:
        headers = f"x-ms-blob-type: BlockBlob\r\ncontent-md5: {md5}\r\n"
        headers += _blob_headers(md5, replace, content_type)
        await self._request(signer, "PUT", name, "", headers, data)

    async def put_block(
        self, signer: Signer, name: str, block_id: str, data: bytes, md5: str | None
    ) -> None:
        query = f"comp=block&blockid={quote(_encoded(block_id), safe='')}"
        await self._request(
            signer, "PUT", name, query, f"content-md5: {md5}\r\n" if md5 else "", data
        )

    async def blocks(self, signer: Signer, name: str, committed_too: bool) -> set[str]:
        """The ids of the blocks that a commit may use."""
        query = f"comp=blocklist&blocklisttype={'all' if committed_too else 'uncommitted'}"
        try:
            reply = await self._request(signer, "GET", name, query)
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
        blocks = "".join(f"<Latest>{_encoded(block_id)}</Latest>" for block_id in block_ids)
        body = f'<?xml version="1.0" encoding="utf-8"?><BlockList>{blocks}</BlockList>'
        headers = "content-type: application/xml\r\n" + _blob_headers(md5, replace, content_type)
        await self._request(signer, "PUT", name, "comp=blocklist", headers, body.encode())

    async def delete(self, signer: Signer, name: str, etag: str | None) -> bool:
        """Say whether it is gone for good. With soft delete, storage keeps it for a while."""
        headers = condition("if-match", etag) if etag else ""
        reply = await self._request(signer, "DELETE", name, "", headers)
        return reply.headers.get(b"x-ms-delete-type-permanent") != b"false"

    async def _request(
        self,
        signer: Signer,
        method: str,
        name: str,
        query: str,
        headers: str = "",
        body: bytes = b"",
    ) -> Reply:
        if body:  # a length of zero is signed as no length
            headers += f"content-length: {len(body)}\r\n"
        target, headers = signer.sign(method, self._root + quote(name), query, VERSION + headers)
        action, success = _METHODS[method]
        slow = "comp=blocklist" in query
        reply = await self._client.request(
            method, target, headers, body, most=MAX_LISTING_BYTES, slow=slow
        )
        if reply.status == success:
            return reply
        if reply.headers.get(b"x-ms-error-code") == b"Md5Mismatch":
            raise RequestError(Cause.CHECKSUM, "The bytes were damaged on their way to storage.")
        raise classify(reply.status, reply.headers, bytes(reply.content), signer, action)

    async def close(self) -> None:
        await self._client.close()


def _blob_headers(md5: str, replace: bool, content_type: str | None) -> str:
    headers = f"x-ms-blob-content-md5: {md5}\r\n"
    if content_type:
        headers += f"x-ms-blob-content-type: {content_type}\r\n"
    return headers if replace else headers + "if-none-match: *\r\n"


def _encoded(block_id: str) -> str:
    return b64encode(block_id.encode()).decode()

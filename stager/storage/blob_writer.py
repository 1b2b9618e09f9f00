"""Writing to Blob storage, for uploads, checkpoints and the registry.

The engine paces and retries each request. A name that is taken fails as `CHANGED`.
"""

import re
from base64 import b64decode, b64encode
from collections.abc import Awaitable
from urllib.parse import quote

from stager.storage.base import Call, Cause, RequestError, Store
from stager.storage.client import Client
from stager.storage.connection import Reply
from stager.storage.content import Content, Payload, block_count, block_span, md5_of
from stager.storage.http import VERSION, condition
from stager.storage.refusals import BlocksGoneError, OverwriteRefusedError, classify
from stager.storage.replies import MAX_LISTING_BYTES, unexpected
from stager.storage.signers import Signer
from stager.storage.urls import Location
from stager.threads import Budget, in_thread, task_group
from stager.units import MIB

_METHODS = {"GET": ("read", 200), "PUT": ("write", 201), "DELETE": ("delete", 202)}
_BLOCKS_IN_MEMORY = 192 * MIB
_COMMITS = 3
_ID_LENGTH = 32
_SHORTEST_ID = 16  # with less of the hash, two blocks could share an id


class BlobWriter:
    def __init__(self, call: Call, store: Store, location: Location) -> None:
        self.sent = 0
        self.reused = 0  # bytes of the blocks that storage already had
        self.soft_deleted = False
        self.flag: str | None = None  # is set to "true" in the metadata of every blob
        self._call = call
        self._store = store
        self._root = location.url.removeprefix(location.endpoint.origin)
        self._client = Client(location.endpoint)
        self._memory = Budget(_BLOCKS_IN_MEMORY)

    async def upload(
        self, name: str, payload: Payload, *, replace: bool, content_type: str | None = None
    ) -> None:
        """In one request if it is small, and otherwise in blocks that a later run can reuse."""
        if payload.data is not None:
            await self._put(name, payload.data, payload.md5, replace, content_type)
            self.sent += payload.size
            return
        for commits_left in reversed(range(_COMMITS)):
            # The registry replaces a blob only if it is damaged or doomed, and reuses none of it.
            stored, id_length = await self._stored_blocks(name, not isinstance(payload, Content))
            ids = await self._put_blocks(name, payload, stored, id_length)
            await payload.confirm()
            blocks = "".join(f"<Latest>{_encoded(block_id)}</Latest>" for block_id in ids)
            body = f'<?xml version="1.0" encoding="utf-8"?><BlockList>{blocks}</BlockList>'
            headers = "content-type: application/xml\r\n"
            headers += self._blob_headers(payload.md5, replace, content_type)
            try:
                await self._request("PUT", name, "comp=blocklist", headers, body.encode())
                return
            except BlocksGoneError:  # a delete or another's commit has dropped them
                if not commits_left:
                    raise

    async def keep(self, name: str, content: Content, *, afresh: bool = False) -> None:
        try:
            # Replacing a blob would break the downloads that are reading it.
            await self.upload(name, content, replace=afresh)
        except RequestError as error:
            if not _is_taken(error) and error.cause not in (Cause.REJECTED, Cause.ARCHIVED):
                raise
            try:
                there = await self._call(self._store.properties, name)
            except RequestError:
                raise error from None
            if afresh or there.archived or (there.size, there.md5) != (content.size, content.md5):
                await self.upload(name, content, replace=True)

    async def create(self, name: str, data: bytes) -> bool:
        try:
            await self._put(name, data, md5_of(data), replace=False)
        except RequestError as error:
            if _is_taken(error):
                return False
            raise
        return True

    async def replace(self, name: str, data: bytes) -> None:
        await self._put(name, data, md5_of(data), replace=True)

    async def delete(self, name: str, etag: str | None) -> bool:
        headers = condition("if-match", etag) if etag else ""
        try:
            reply = await self._request("DELETE", name, "", headers)
        except RequestError as error:
            if error.cause in (Cause.CHANGED, Cause.NOT_FOUND):
                return False
            raise
        self.soft_deleted |= reply.headers.get(b"x-ms-delete-type-permanent") == b"false"
        return True

    async def close(self) -> None:
        await self._client.close()

    def _put(
        self, name: str, data: bytes, md5: str, replace: bool, content_type: str | None = None
    ) -> Awaitable[Reply]:
        headers = f"x-ms-blob-type: BlockBlob\r\ncontent-md5: {md5}\r\n"
        headers += self._blob_headers(md5, replace, content_type)
        return self._request("PUT", name, "", headers, data)

    def _blob_headers(self, md5: str, replace: bool, content_type: str | None) -> str:
        headers = f"x-ms-blob-content-md5: {md5}\r\n"
        if content_type:
            headers += f"x-ms-blob-content-type: {content_type}\r\n"
        if self.flag:
            headers += f"x-ms-meta-{self.flag}: true\r\n"
        return headers if replace else headers + "if-none-match: *\r\n"

    async def _put_blocks(
        self, name: str, payload: Payload, stored: set[str], id_length: int
    ) -> list[str]:
        ids = [""] * block_count(payload.size)

        async def put_block(index: int) -> None:
            digest, data = await payload.block(index)
            ids[index] = digest[:id_length].ljust(id_length, "-")
            if ids[index] in stored:
                self.reused += len(data)
                return
            query, headers = f"comp=block&blockid={quote(_encoded(ids[index]), safe='')}", ""
            if not self._store.url.startswith("https:"):  # TLS already guards the bytes
                headers = f"content-md5: {await in_thread(md5_of, data)}\r\n"
            await self._request("PUT", name, query, headers, data)
            self.sent += len(data)

        _, block_size = block_span(payload.size, 0)
        async with task_group() as tasks:
            for index in range(len(ids)):
                await self._memory.take(block_size)
                task = tasks.create_task(put_block(index))
                task.add_done_callback(lambda _: self._memory.give_back(block_size))
        return ids

    async def _stored_blocks(self, name: str, committed_too: bool) -> tuple[set[str], int]:
        """The ids that a commit may use, and the length that new ones need.

        Storage allows one length for a blob, so another tool's ids are in the way for a week after
        its upload was cut short.
        """
        stored = await self._block_ids(name, "all" if committed_too else "uncommitted")
        if all(len(block_id) == _ID_LENGTH for block_id in stored):
            return stored, _ID_LENGTH
        waiting = await self._block_ids(name, "uncommitted")
        length = len(next(iter(waiting or stored)))
        if length >= _SHORTEST_ID:
            return stored, length
        if waiting:
            raise RequestError(
                Cause.REJECTED,
                "Another tool's unfinished upload of this name is in the way. Finish that, or "
                "clear it by uploading a small file under the name.",
            )
        return stored, _ID_LENGTH

    async def _block_ids(self, name: str, kind: str) -> set[str]:
        try:
            reply = await self._request("GET", name, f"comp=blocklist&blocklisttype={kind}", "")
            found = re.findall(rb"<Name>([^<]*)</Name>", reply.content)
            return {b64decode(block_id).decode("latin-1") for block_id in found}
        except RequestError as error:
            if error.cause in (Cause.NOT_FOUND, Cause.FORBIDDEN):  # it may be allowed only to write
                return set()
            raise
        except ValueError:
            raise unexpected("a block list that cannot be read") from None

    def _request(
        self, method: str, name: str, query: str, headers: str, body: bytes = b""
    ) -> Awaitable[Reply]:
        if body:  # a length of zero is signed as no length
            headers += f"content-length: {len(body)}\r\n"
        arguments = name, method, query, VERSION + headers, body
        return self._call(self._store.signed, self._send, *arguments, size=len(body))

    async def _send(
        self, signer: Signer, name: str, method: str, query: str, headers: str, body: bytes
    ) -> Reply:
        """One attempt."""
        target, headers = signer.sign(method, self._root + quote(name), query, headers)
        reply = await self._client.request(
            method, target, headers, body, most=MAX_LISTING_BYTES, slow="comp=blocklist" in query
        )
        action, success = _METHODS[method]
        if reply.status == success:
            return reply
        if reply.headers.get(b"x-ms-error-code") == b"Md5Mismatch":
            raise RequestError(Cause.CHECKSUM, "The bytes were damaged on their way to storage.")
        raise classify(reply.status, reply.headers, bytes(reply.content), signer, action)


def _encoded(block_id: str) -> str:
    return b64encode(block_id.encode()).decode()


def _is_taken(error: RequestError) -> bool:
    return error.cause is Cause.CHANGED or isinstance(error, OverwriteRefusedError)

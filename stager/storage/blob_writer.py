"""Writing to Blob storage, for `upload` and the registry. The engine paces and retries it."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from stager.storage.base import Call, Cause, RequestError, Store
from stager.storage.blob_uploads import BlobUploads
from stager.storage.content import BLOCK_SIZE, Block, Body, Content, block_size, md5_of
from stager.storage.refusals import BlocksGoneError, OverwriteRefusedError
from stager.storage.signers import Signer
from stager.storage.urls import Location
from stager.threads import Budget, cancel_and_wait
from stager.units import MIB

T = TypeVar("T")

_MEMORY = 192 * MIB
_COMMITS = 3
_ID_LENGTH = 32
_SHORTEST_ID = 16  # with less of the hash, two blocks could share an id


class BlobWriter:
    def __init__(self, call: Call, store: Store, location: Location) -> None:
        self.sent = 0
        self.reused = 0  # bytes of the blocks that storage already had
        self.soft_deleted = False
        self._engine_call = call
        self._store = store
        self._uploads = BlobUploads(location)
        self._memory = Budget(_MEMORY)

    async def upload(
        self,
        name: str,
        body: Body,
        *,
        replace: bool,
        content_type: str | None = None,
        reuse_blob: bool = False,
    ) -> None:
        """Send `body` whole if it is small, and otherwise in blocks that a later run can reuse.

        Without `replace`, a name that is taken fails as `CHANGED`. With `reuse_blob`, the blocks
        of the blob that is being replaced are reused too.
        """
        if body.size <= BLOCK_SIZE:
            await self._put_whole(name, body, replace, content_type)
            return
        for commits_left in reversed(range(_COMMITS)):
            ids = await self._put_blocks(name, body, *await self._stored_blocks(name, reuse_blob))
            md5 = await body.confirmed_md5()
            try:
                await self._call(self._uploads.commit, name, ids, md5, replace, content_type)
                return
            except BlocksGoneError:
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
                there = await self._engine_call(self._store.properties, name)
            except RequestError:
                raise error from None
            if afresh or there.archived or (there.size, there.md5) != (content.size, content.md5):
                await self.upload(name, content, replace=True)

    async def create(self, name: str, data: bytes) -> bool:
        try:
            await self._call(self._uploads.put, name, data, md5_of(data), False)
        except RequestError as error:
            if _is_taken(error):
                return False
            raise
        return True

    async def replace(self, name: str, data: bytes) -> None:
        await self._call(self._uploads.put, name, data, md5_of(data), True)

    async def delete(self, name: str, etag: str | None) -> bool:
        try:
            is_permanent = await self._call(self._uploads.delete, name, etag)
        except RequestError as error:
            if error.cause in (Cause.CHANGED, Cause.NOT_FOUND):
                return False
            raise
        self.soft_deleted |= not is_permanent
        return True

    async def _put_whole(
        self, name: str, body: Body, replace: bool, content_type: str | None
    ) -> None:
        block, md5 = await body.block(0), await body.confirmed_md5()

        # The attempt loads the bytes itself: the pacer widens only while all its slots are taken.
        async def attempt(signer: Signer) -> None:
            await self._uploads.put(signer, name, await block.load(), md5, replace, content_type)

        await self._memory.take(body.size)
        try:
            await self._call(attempt, size=body.size)
        finally:
            self._memory.give_back(body.size)
        self.sent += body.size

    async def _stored_blocks(self, name: str, committed_too: bool) -> tuple[set[str], int]:
        """Their ids, and the length that new ids need: storage allows a blob only one.

        Another tool's ids are in the way for a week after it was cut short.
        """
        try:
            stored = await self._call(self._uploads.blocks, name, committed_too)
        except RequestError as error:
            if error.cause is not Cause.FORBIDDEN:  # a credential may allow writing alone
                raise
            stored = set()
        if all(len(block_id) == _ID_LENGTH for block_id in stored):
            return stored, _ID_LENGTH
        waiting = await self._call(self._uploads.blocks, name, False)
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

    async def _put_blocks(
        self, name: str, body: Body, stored: set[str], id_length: int
    ) -> list[str]:
        ids: list[str] = []
        sending: set[asyncio.Task[None]] = set()
        step = block_size(body.size)
        try:
            for index, offset in enumerate(range(0, body.size, step)):
                length, task = min(step, body.size - offset), None
                await self._memory.take(step)
                try:
                    block = await body.block(index)
                    ids.append(block.digest[:id_length].ljust(id_length, "-"))
                    if ids[-1] in stored:
                        self.reused += length
                    else:
                        task = asyncio.create_task(self._put_block(name, ids[-1], block, length))
                        task.add_done_callback(lambda _: self._memory.give_back(step))
                        sending.add(task)
                finally:
                    if task is None:
                        self._memory.give_back(step)
                for ended in [task for task in sending if task.done()]:
                    sending.remove(ended)
                    ended.result()
            await asyncio.gather(*sending)
        finally:
            await cancel_and_wait(*sending)
        return ids

    async def _put_block(self, name: str, block_id: str, block: Block, length: int) -> None:
        async def attempt(signer: Signer) -> None:
            data, md5 = await block.load(), None
            if not self._store.url.startswith("https:"):  # TLS already guards the bytes
                md5 = await asyncio.to_thread(md5_of, data)
            await self._uploads.put_block(signer, name, block_id, data, md5)

        await self._call(attempt, size=length)
        self.sent += length

    async def _call(self, attempt: Callable[..., Awaitable[T]], *args: Any, size: int = 0) -> T:
        result: T = await self._engine_call(self._store.signed, attempt, *args, size=size)
        return result

    async def close(self) -> None:
        await self._uploads.close()


def _is_taken(error: RequestError) -> bool:
    return error.cause is Cause.CHANGED or isinstance(error, OverwriteRefusedError)

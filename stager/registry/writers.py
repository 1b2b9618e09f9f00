"""What publishing needs from the place that holds a registry."""

from collections.abc import Awaitable, Callable, Iterable
from typing import Protocol

from stager.engine.engine import Engine
from stager.engine.scheduler import Job
from stager.errors import UsageError
from stager.registry.content import Content
from stager.store.base import Store
from stager.store.blob import BlobStore

FanOut = Callable[[Iterable[Job]], Awaitable[None]]


class Writer(Protocol):
    """Names are relative to the registry. A name appears only with all of its bytes."""

    sent: int  # bytes so far

    async def keep(self, name: str, content: Content, fan_out: FanOut) -> None:
        """Store `content`, whose hash is in `name`, so that whoever else does so agrees."""

    async def create(self, name: str, data: bytes) -> bool:
        """Store `data` unless the name is taken, and say whether that was done."""

    async def close(self) -> None: ...


def open_writer(engine: Engine, store: Store) -> Writer:
    if isinstance(store, BlobStore):
        from stager.registry.blob_writer import BlobWriter

        return BlobWriter(engine, store)
    if store.url.startswith("/"):
        from stager.registry.folder_writer import FolderWriter

        return FolderWriter(store.url)
    raise UsageError(
        f"{store.url} can only be read as a registry. Publish to Blob storage or a local folder."
    )

"""Making a version: data first, then the manifest, then the record that makes both visible."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import aclosing, closing

from stager.engine.scheduler import Scheduler
from stager.errors import StagerError, UnavailableError
from stager.progress import Progress
from stager.publishing.contents import Contents, Upload
from stager.publishing.holdings import Holdings
from stager.publishing.loading import loader_for
from stager.publishing.notices import Condemned, shielded
from stager.publishing.packs import PACK_SIZE
from stager.selection.manifest_file import Manifest
from stager.selection.manifest_format import ManifestWriter
from stager.sources import registry
from stager.sources.catalog import Catalog, Version
from stager.sources.listing import Batches
from stager.sources.registry import Record
from stager.sources.subset import Subset
from stager.storage.base import RequestError, Writer
from stager.storage.content import Content, HeldContent
from stager.threads import iterate_in_thread, usable_cores

_MOST_HASHERS = 16
_GROUPS_IN_MEMORY = 3
_MOST_HELD = PACK_SIZE  # bytes that wait for their upload; with more, reading waits


class Publisher:
    def __init__(self, catalog: Catalog, writer: Writer, name: str, condemned: Condemned) -> None:
        """What is `condemned` does not count as stored, and is written afresh if it is needed."""
        self._condemned = condemned
        self._afresh = {name for name, _ in condemned}
        self.uploaded = self.uploaded_bytes = 0
        self._catalog = catalog
        self._engine = catalog.engine
        self._writer = writer
        self._name = name
        self._objects = registry.objects_folder(name)
        self._contents: Contents | None = None
        self._held = 0
        self._released = asyncio.Event()

    def progress(self) -> Progress:
        if (contents := self._contents) is None:
            return Progress()
        return Progress(
            files=self.uploaded + contents.needless,
            total_files=contents.found if contents.all_found else None,
            bytes=min(self._writer.sent, contents.bytes_needed),  # the manifest is not counted
            total_bytes=contents.bytes_needed if contents.all_loaded else None,
            state="throttled" if self._engine.is_throttled else "running",
            detail="" if contents.all_loaded else "still reading",
        )

    async def store_files(
        self, subset: Subset, pinned: Batches, manifest: ManifestWriter, *, pack: bool, rehash: bool
    ) -> None:
        """Upload those of the subset's files that the dataset lacks, and add all to `manifest`."""
        holds_files = pack or subset.source.local_path is None
        at_once = _GROUPS_IN_MEMORY if holds_files else min(usable_cores(), _MOST_HASHERS)
        loader = loader_for(subset, rehash)
        holdings = Holdings(self._catalog, self._name, rehash=rehash)
        self._contents = contents = Contents(holdings, self._name, loader, pack=pack)
        with closing(loader), holdings, contents:
            await holdings.survey(self._condemned, self._writer, packs=pack)
            async with aclosing(contents.lacking(pinned, at_once)) as uploads:
                await self._upload(self._within_memory(uploads))
            await contents.write(manifest)

    async def _within_memory(
        self, batches: AsyncIterator[list[Upload]]
    ) -> AsyncIterator[list[Upload]]:
        async for uploads in batches:
            self._held += sum(map(_held_by, uploads))
            yield uploads
            del uploads  # or the last pack would stay in memory while the next is filled
            while self._held > _MOST_HELD:
                self._released.clear()
                await self._released.wait()

    async def store_object(self, content: Content) -> None:
        await self._store(self._objects + registry.object_name(content.sha256), content)

    async def _store(self, name: str, content: Content) -> None:
        await self._upload(iterate_in_thread(iter([[Upload(name, content)]])))

    async def _upload(self, uploads: AsyncIterator[list[Upload]]) -> None:
        async def keep(upload: Upload) -> None:
            try:
                content, afresh = await upload.content.ready(), upload.name in self._afresh
                await self._writer.keep(upload.name, content, afresh=afresh)
                if upload.pack_index is not None:  # one that is there already was of no use
                    await self._writer.replace(
                        registry.pack_index_name(upload.name), upload.pack_index
                    )
            except RequestError as error:
                what = f"{upload.content.path} as " if upload.files else ""
                raise error.ending(f"upload {what}{self._catalog.store.url}{upload.name}") from None
            self.uploaded += upload.files
            self.uploaded_bytes += upload.size
            self._held -= _held_by(upload)
            self._released.set()

        await Scheduler(self._engine, keep).run(uploads)

    async def commit(
        self, record: Record, manifest: Content, base: Version | None
    ) -> tuple[Version, bool]:
        """The next version, or the latest if it has the same content; and whether it is new.

        No other version may lie between `base` and the new one, which would lack its files.
        """
        catalog, name = self._catalog, self._name
        numbers = (await catalog.numbers(name)).get(name, [])
        latest = await catalog.newest_of(name, numbers)
        path = registry.manifest_path(name, manifest.sha256)
        if latest is not None and latest.record.has_content_of(record):
            if latest.manifest_path == path and not await self._holds(path, manifest):
                await self._store(path, manifest)
            return latest, False
        if base and latest and latest.number > base.number:
            raise _overtaken(base, latest)
        await self._store(path, manifest)
        with open(manifest.path, "rb") as file:
            async with shielded(catalog, self._writer, name, record, Manifest(file, manifest.path)):
                version, is_new = await self._take_number(record, max(numbers, default=0), base)
        if base and not version.record.has_content_of(record):
            raise _overtaken(base, version)
        return version, is_new

    async def _holds(self, name: str, content: Content) -> bool:
        try:
            there = await self._engine.call(self._catalog.store.properties, name)
        except RequestError:
            return False
        return (there.size, there.md5, there.archived) == (content.size, content.md5, False)

    async def _take_number(
        self, record: Record, number: int, base: Version | None
    ) -> tuple[Version, bool]:
        """The first that is free after `number`. With a `base`, it stops at another's version."""
        catalog, name = self._catalog, self._name
        while True:
            number += 1
            path = registry.record_path(name, number)
            try:
                if await self._writer.create(path, registry.encode(record)):
                    return Version(name, number, record), True
            except RequestError as error:
                raise error.ending(f"write {catalog.store.url}{path}") from None
            # Another publisher took the number; or this one did, and the answer was lost.
            taken = await catalog.read(name, number)
            if taken is None:
                raise UnavailableError(f"Cannot make or read {catalog.store.url}{path}. Try again.")
            if taken.record.has_content_of(record) or (base and not taken.record.deleted):
                return taken, taken.record == record


def _overtaken(base: Version, newer: Version) -> StagerError:
    return StagerError(
        f"No version was made, because {newer} came after {base}, and its changes would be lost. "
        f"Run the command again with --onto {newer}; nothing is sent twice. To undo those changes "
        f"instead, first run `stager publish {base} {base.name}`."
    )


def _held_by(upload: Upload) -> int:
    return upload.content.size if isinstance(upload.content, HeldContent) else 0

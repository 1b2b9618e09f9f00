"""Storing a version's files: each becomes an object or part of a pack, unless it is there."""

import asyncio
import zlib
from collections import deque
from collections.abc import AsyncGenerator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, aclosing, closing
from typing import NamedTuple

from stager.engine.scheduler import Scheduler
from stager.linux import usable_cores
from stager.progress import Progress
from stager.publishing.loading import Loaded, Loader
from stager.publishing.objects import Objects
from stager.publishing.packs import LARGEST_PACKED, PACK_SIZE, OpenPack
from stager.publishing.uploader import in_groups
from stager.selection.entry import Entry
from stager.selection.manifest_format import ManifestWriter
from stager.selection.scratch import Deduper, Spool
from stager.sources import registry
from stager.sources.listing import Batches
from stager.storage.content import Content
from stager.threads import Budget, cancel_and_wait, in_thread

_NO_NEW_PACK = -1


class _Upload(NamedTuple):
    name: str  # under the objects folder
    content: Content
    files: int  # the data files in it, and their bytes
    size: int
    pack_index: bytes | None = None

    @property
    def bytes_held(self) -> int:
        return self.content.size if self.content.held else 0


class _Group(NamedTuple):
    entries: list[Entry]
    members: dict[str, list[Entry]]  # of stored packs, by path
    reused: dict[str, Entry]  # where the files lie that did not have to be read
    loaded: dict[str, Loaded]  # the other files


class Publisher(ExitStack):
    """Until the manifest is written, each entry has its file's stamp as its `etag`."""

    def __init__(self, objects: Objects, loader: Loader, *, pack: bool) -> None:
        super().__init__()
        self.uploaded = self.uploaded_bytes = 0
        self._found = self._needless = self._bytes_needed = 0
        self._all_found = self._all_loaded = False
        self._objects = objects
        self._loader = loader
        self._packing = pack
        self._placed = self.enter_context(closing(Spool()))  # each with the number of its new pack
        self._new_objects = self.enter_context(closing(Deduper()))
        # Always the same thread, since the C allocator keeps freed blocks apart for each.
        self._packer = self.enter_context(ThreadPoolExecutor(1, "stager-pack"))
        self._pack = OpenPack()
        self._pack_names: list[str] = []
        self._memory = Budget((2 if pack else 4) * PACK_SIZE)  # of uploads that have not ended

    def progress(self) -> Progress:
        return Progress(
            files=self.uploaded + self._needless,
            total_files=self._found if self._all_found else None,
            bytes=min(self._objects.writer.sent, self._bytes_needed),  # without the manifest
            total_bytes=self._bytes_needed if self._all_loaded else None,
            state="throttled" if self._objects.catalog.engine.is_throttled else "running",
            detail="" if self._all_loaded else "still reading",
        )

    async def store(self, pinned: Batches, manifest: ManifestWriter) -> None:
        """Upload what the dataset lacks, make sure that no file has changed, and list them all."""

        def write() -> None:
            for batch, numbers in self._placed.numbered():
                manifest.add(list(map(self._manifest_entry, batch, numbers)))

        async with aclosing(self._uploads(pinned)) as uploads:
            await Scheduler(self._objects.catalog.engine, self._upload).run(uploads)
        await self._loader.look_again(self._placed)
        await in_thread(write)

    def _manifest_entry(self, entry: Entry, pack: int) -> Entry:
        blob = entry.blob if pack == _NO_NEW_PACK else self._pack_names[pack]
        return entry._replace(etag=None, blob=blob)

    async def _upload(self, upload: _Upload) -> None:
        objects = self._objects
        await objects.store(objects.prefix + upload.name, upload.content, upload.pack_index)
        self.uploaded += upload.files
        self.uploaded_bytes += upload.size
        self._memory.give_back(upload.bytes_held)

    async def _uploads(self, pinned: Batches) -> AsyncGenerator[list[_Upload], None]:
        """Several groups of files are read at once, and placed in order."""
        at_once = min(usable_cores(), 16) if self._loader.is_local and not self._packing else 3
        loading: deque[asyncio.Task[_Group]] = deque()

        async def place(group: _Group) -> list[_Upload]:
            uploads = await asyncio.wrap_future(self._packer.submit(self._place, group))
            await self._memory.take(sum(upload.bytes_held for upload in uploads))
            return uploads

        try:
            async with aclosing(pinned):
                async for batch in pinned:
                    self._found += len(batch)
                    for entries in in_groups(batch, lambda entry: entry.size or 0):
                        loading.append(asyncio.create_task(self._load(entries)))
                        if len(loading) >= at_once:
                            yield await place(await loading.popleft())
            self._all_found = True
            while loading:
                yield await place(await loading.popleft())
        finally:
            await cancel_and_wait(*loading)
        if self._pack.members:
            yield [await asyncio.wrap_future(self._packer.submit(self._close_pack))]
        self._all_loaded = True

    def _packs(self, entry: Entry) -> bool:
        return self._packing and (entry.size or 0) <= LARGEST_PACKED

    async def _load(self, entries: list[Entry]) -> _Group:
        members, reused = await in_thread(self._find_stored, entries)
        to_read = [entry for entry in entries if entry.path not in reused]
        return _Group(entries, members, reused, await self._loader.load(to_read, self._packs))

    def _find_stored(self, entries: list[Entry]) -> tuple[dict[str, list[Entry]], dict[str, Entry]]:
        """The packed files of these names, and the entries that are stored as they are now."""
        members = self._objects.members(entry.path for entry in entries if self._packs(entry))
        reused: dict[str, Entry] = {}
        unpacked = []
        for entry in entries:
            if self._packs(entry) and entry.path not in members:
                continue
            stamp, md5, sha256 = self._loader.recall(entry)
            for member in members.get(entry.path, ()):
                if member.size == entry.size and (
                    md5 == member.md5 if md5 else stamp == member.etag
                ):
                    reused.setdefault(entry.path, member._replace(etag=stamp))
            if sha256 and not self._packs(entry):
                blob = registry.object_name(sha256)
                unpacked.append(Entry(entry.path, entry.size, stamp, md5, blob=blob))
        return members, reused | self._objects.holding(unpacked)

    def _place(self, group: _Group) -> list[_Upload]:
        """Decide where each file will lie, and return what must be uploaded for that."""
        uploads, placed, numbers = [], [], []
        unpacked: dict[Entry, Content] = {}
        for path, *_ in group.entries:
            entry, number = group.reused.get(path), _NO_NEW_PACK
            if entry is None:
                stamp, md5, content = group.loaded[path]
                if isinstance(content, Content):
                    blob = registry.object_name(content.sha256)
                    unpacked[entry := Entry(path, content.size, stamp, md5, blob=blob)] = content
                elif member := _equal_member(group.members.get(path, []), md5, content):
                    entry = member._replace(etag=stamp)
                else:
                    if not self._pack.has_room_for(path, len(content)):
                        uploads.append(self._close_pack())
                    # A local file's stamp is of no use to another machine, so the index has none.
                    kept = None if self._loader.is_local else stamp
                    entry = self._pack.add(path, content, md5, kept)._replace(etag=stamp)
                    number = len(self._pack_names)
            placed.append(entry)
            numbers.append(number)
        self._placed.add(placed, numbers)
        new = self._lacking(unpacked)
        self._needless += numbers.count(_NO_NEW_PACK) - len(new)
        self._bytes_needed += sum(upload.size for upload in new)
        return uploads + new

    def _lacking(self, files: dict[Entry, Content]) -> list[_Upload]:
        """Files with equal content go once."""
        there = self._objects.holding(list(files))
        wanted = {file.blob_name: files[file] for file in files if file.path not in there}
        names = (entry.path for entry in self._new_objects.feed(list(map(Entry, wanted))))
        return [_Upload(name, wanted[name], 1, wanted[name].size) for name in names]

    def _close_pack(self) -> _Upload:
        members, (content, index) = self._pack.members, self._pack.close()
        self._pack = OpenPack()
        self._pack_names.append(name := registry.pack_name(content.sha256))
        self._bytes_needed += content.size
        return _Upload(name, content, len(members), sum(e.size or 0 for e in members), index)


def _equal_member(members: list[Entry], md5: str, data: bytes) -> Entry | None:
    for member in members:
        if (member.size, member.md5) == (len(data), md5) and member.crc32 == zlib.crc32(data):
            return member
    return None

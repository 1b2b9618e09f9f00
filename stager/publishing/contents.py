"""Deciding where each published file's bytes will lie, and what must be uploaded for that."""

import asyncio
import zlib
from collections import deque
from collections.abc import AsyncGenerator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, aclosing, closing
from functools import partial
from typing import NamedTuple

from stager.publishing.holdings import Holdings
from stager.publishing.loading import Loaded, Loader
from stager.publishing.packs import LARGEST_PACKED, OpenPack
from stager.selection.entry import Entry
from stager.selection.manifest_format import ManifestWriter
from stager.selection.scratch import Spool
from stager.sources import registry
from stager.sources.listing import Batches
from stager.storage.content import Content
from stager.threads import cancel_and_wait, in_thread
from stager.units import MIB

_GROUP_FILES = 500
_GROUP_BYTES = 4 * MIB
_STORED = -1  # in place of a new pack's number


class Upload(NamedTuple):
    name: str  # in the registry
    content: Content
    files: int = 0  # the data files in it, and their bytes
    size: int = 0
    pack_index: bytes | None = None  # stored once the pack is


class _Group(NamedTuple):
    entries: list[Entry]
    members: dict[str, list[Entry]]  # in stored packs, by path
    unchanged: dict[str, Entry]  # the members that are known to serve without reading the file
    loaded: list[Loaded]  # the other entries


class Contents(ExitStack):
    """Drain `lacking`, and once all that is uploaded, `write`."""

    def __init__(self, holdings: Holdings, name: str, loader: Loader, *, pack: bool) -> None:
        super().__init__()
        self.found = self.needless = self.bytes_needed = 0
        self.all_found = self.all_loaded = False
        self._holdings = holdings
        self._objects = registry.objects_folder(name)
        self._loader = loader
        self._packing = pack
        self._placed = self.enter_context(closing(Spool()))  # with each file's stamp as its etag
        # Always the same thread, since the C allocator keeps freed blocks apart for each.
        self._packer = ThreadPoolExecutor(1, "stager-pack")
        self.callback(self._packer.shutdown)
        self._pack = OpenPack()
        self._pack_names: list[str] = []

    async def lacking(self, pinned: Batches, at_once: int) -> AsyncGenerator[list[Upload], None]:
        """Reads the files in order, `at_once` groups at a time."""
        loading: deque[asyncio.Future[_Group]] = deque()
        in_turn = partial(asyncio.get_running_loop().run_in_executor, self._packer)
        try:
            async with aclosing(pinned):
                async for batch in pinned:
                    self.found += len(batch)
                    for entries in _groups(batch):
                        loading.append(asyncio.ensure_future(self._load(entries)))
                        if len(loading) >= at_once:
                            yield await in_turn(self._place, await loading.popleft())
            self.all_found = True
            while loading:
                yield await in_turn(self._place, await loading.popleft())
        finally:
            await cancel_and_wait(*loading)
        if self._pack.members:
            yield [await in_turn(self._close_pack)]
        self.all_loaded = True

    def _packs(self, entry: Entry) -> bool:
        return self._packing and (entry.size or 0) <= LARGEST_PACKED

    async def _load(self, entries: list[Entry]) -> _Group:
        members, unchanged = {}, {}
        if small := list(filter(self._packs, entries)):
            members = await in_thread(self._holdings.members.look_up, [e.path for e in small])
        for entry in await self._loader.with_known_md5(small) if members else ():
            stamp = self._loader.stamp_without_reading(entry)
            for member in members.get(entry.path, ()):
                is_same = entry.md5 == member.md5 if entry.md5 else stamp == member.etag
                if stamp and member.size == entry.size and is_same:
                    unchanged[entry.path] = member._replace(etag=stamp)
                    break
        to_read = [entry for entry in entries if entry.path not in unchanged]
        return _Group(entries, members, unchanged, await self._loader.load(to_read, self._packs))

    def _place(self, group: _Group) -> list[Upload]:
        packs: list[Upload] = []
        objects: dict[str, Upload] = {}
        rest, newly_packed = iter(group.loaded), 0
        placed: list[tuple[int, Entry]] = []  # each after the number of its pack
        for entry in group.entries:
            if (member := group.unchanged.get(entry.path)) is not None:
                placed.append((_STORED, member))
                continue
            md5, stamp, data, content = next(rest)
            if content is not None:
                blob = registry.object_name(content.sha256)
                placed.append((_STORED, Entry(entry.path, content.size, stamp, md5, blob=blob)))
                upload = Upload(self._objects + blob, content, 1, content.size)
                objects[upload.name] = upload
            elif member := _holding(group.members.get(entry.path, []), md5, data):
                placed.append((_STORED, member._replace(etag=stamp)))
            else:
                if not self._pack.has_room_for(entry.path, len(data)):
                    packs.append(self._close_pack())
                # Only a stamp that a later run can use is kept beside the pack.
                kept = self._loader.stamp_without_reading(entry)
                member = self._pack.add(entry.path, data, md5, kept)
                placed.append((len(self._pack_names), member._replace(etag=stamp)))
                newly_packed += 1
        self._placed.add([entry for _, entry in placed], [pack for pack, _ in placed])
        wanted = {name: upload.content for name, upload in objects.items()}
        lacking = [objects[name] for name in self._holdings.lacking(wanted)]
        self.needless += len(group.entries) - len(lacking) - newly_packed
        self.bytes_needed += sum(upload.size for upload in lacking)
        return packs + lacking

    def _close_pack(self) -> Upload:
        pack, self._pack = self._pack.close(), OpenPack()
        self._pack_names.append(pack.name)
        self.bytes_needed += pack.content.size
        return Upload(
            self._objects + pack.name, pack.content, pack.files, pack.size, pack.member_index
        )

    async def write(self, manifest: ManifestWriter) -> None:
        """Make sure that no file has changed meanwhile, and add them all to the manifest."""

        def add_all() -> None:
            for batch, numbers in self._placed.numbered():
                manifest.add(list(map(self._final, numbers, batch)))

        await self._loader.look_again(self._placed)
        await in_thread(add_all)

    def _final(self, pack: int, entry: Entry) -> Entry:
        blob = entry.blob if pack == _STORED else self._pack_names[pack]
        return entry._replace(etag=None, blob=blob)


def _holding(members: list[Entry], md5: str, data: bytes) -> Entry | None:
    for member in members:
        if (member.size, member.md5) == (len(data), md5) and member.crc32 == zlib.crc32(data):
            return member
    return None


def _groups(entries: list[Entry]) -> Iterator[list[Entry]]:
    """Enough work for a thread to be worth starting, and little enough to hold in memory."""
    start = size = 0
    for end, entry in enumerate(entries, 1):
        size += entry.size or 0
        if end - start == _GROUP_FILES or size >= _GROUP_BYTES or end == len(entries):
            yield entries[start:end]
            start, size = end, 0

"""The objects and packs that a dataset has in its registry, and storing more of them.

One is reused only if its size, hash and tier are right, and no `gc` is about to delete it.
"""

import hashlib
from collections import defaultdict
from collections.abc import Iterable
from contextlib import ExitStack, closing, suppress

from stager.engine.reads import read_chunks, read_whole
from stager.publishing.known_hashes import Hashes, KnownHashes
from stager.publishing.notices import Condemned
from stager.publishing.packs import encode_index, read_index
from stager.selection.entry import Entry
from stager.selection.scratch import EntryTable
from stager.sources import registry
from stager.sources.catalog import Catalog
from stager.storage.base import RequestError, Writer
from stager.storage.content import Content
from stager.storage.open_files import FileState, hash_file, opened
from stager.threads import in_thread

_INDEXES_AT_ONCE = 16  # an index of tiny files takes megabytes


class Objects(ExitStack):
    """Call `survey` before asking what is there. Plain methods block."""

    def __init__(self, catalog: Catalog, writer: Writer, name: str, condemned: Condemned) -> None:
        super().__init__()
        self.catalog, self.writer = catalog, writer
        self.prefix = registry.objects_folder(name)
        self._condemned = condemned
        self._condemned_names = {path for path, _ in condemned}
        self._stored = self.enter_context(closing(EntryTable()))  # by name in the registry
        self._members = self.enter_context(closing(EntryTable()))  # of the packs

    async def store(self, path: str, content: Content, pack_index: bytes | None = None) -> None:
        """What a `gc` has condemned is written afresh, which gives it another ETag."""
        with self.catalog.ending(f"upload {content.label} as", path):
            await self.writer.keep(path, content, afresh=path in self._condemned_names)
            if pack_index is not None:  # one that is there already was of no use
                await self.writer.replace(registry.pack_index_name(path), pack_index)

    async def survey(self, *, packs: bool, rehash: bool) -> None:
        # A folder lists no MD5s, so its files are hashed when they are first wanted.
        if folder := self.catalog.store.local_path:
            self._hashes = self.enter_context(KnownHashes(folder + self.prefix, rehash=rehash))
        in_packs: dict[str, Entry] = {}
        async for page in self.catalog.pages(self.prefix):
            usable = [
                blob
                for blob in page.entries
                if (blob.path, blob.etag) not in self._condemned and blob.path not in page.archived
            ]
            await in_thread(self._stored.put, usable)
            if packs:
                in_packs |= {blob.path: blob for blob in usable if "/packs/" in blob.path}

        async def add(pack: Entry) -> None:
            index = in_packs.get(registry.pack_index_name(pack.path))
            if registry.is_pack_name(pack.path.removeprefix(self.prefix)) and index is not None:
                with suppress(RequestError):  # its files are packed again
                    await self._add_pack(pack, index)

        found = list(in_packs.values())
        for start in range(0, len(found), _INDEXES_AT_ONCE):
            await self.catalog.for_each(add, found[start : start + _INDEXES_AT_ONCE])
        await in_thread(self._stored.index)
        await in_thread(self._members.index)

    async def _add_pack(self, pack: Entry, index: Entry) -> None:
        engine, store, size = self.catalog.engine, self.catalog.store, pack.size or 0
        data = await read_whole(engine, store, index)
        members, md5 = await in_thread(read_index, pack.path.removeprefix(self.prefix), size, data)
        if not members:
            return
        if not md5 and pack.md5:
            # An older index. The pack is read once, and the index then records its MD5.
            digest = hashlib.sha256()
            async for chunk in read_chunks(engine, store, pack):
                await in_thread(digest.update, chunk)
            if digest.hexdigest() in pack.path:
                md5 = pack.md5
                with suppress(RequestError):
                    await self.writer.replace(index.path, encode_index(members, size, md5))
        if await in_thread(self._is_sound, pack, md5):
            await in_thread(self._members.put, members)

    def members(self, paths: Iterable[str]) -> dict[str, list[Entry]]:
        """The packed files with these paths, in an order that is the same in every run.

        A member's `etag` is its stamp: what its source said of its version when it was packed.
        """
        found: defaultdict[str, list[Entry]] = defaultdict(list)
        for member in sorted(self._members.with_paths(paths), key=lambda member: member.blob_name):
            found[member.path].append(member)
        return found

    def holding(self, files: list[Entry]) -> dict[str, Entry]:
        """By path, those of these unpacked files whose objects are there."""
        stored = self._stored.look_up({self.prefix + file.blob_name for file in files})
        return {
            file.path: file
            for file in files
            if (blob := stored.get(self.prefix + file.blob_name))
            and blob.size == file.size
            and self._is_sound(blob, file.md5)
        }

    def lacking(self, files: list[Entry]) -> list[Entry]:
        """Those of a version's files whose object is not sound, or whose pack is not there."""
        packed = [file for file in files if file.offset is not None]
        packs = self._stored.look_up({self.prefix + file.blob_name for file in packed})
        held = {file.path for file in packed if self.prefix + file.blob_name in packs}
        held.update(self.holding([file for file in files if file.offset is None]))
        return [file for file in files if file.path not in held]

    def _is_sound(self, blob: Entry, md5: object) -> bool:
        if not (folder := self.catalog.store.local_path):
            return bool(md5) and blob.md5 == md5
        try:
            with opened(folder + blob.path) as fd:
                stamp, _, is_tracked = FileState.of(fd)
            if (hashes := self._hashes.recall(blob.path, stamp)) is None:
                content = hash_file(folder + blob.path)
                hashes = Hashes(content.md5, content.sha256)
                if is_tracked:
                    self._hashes.remember(blob.path, stamp, hashes)
        except RequestError:
            return False
        return hashes.sha256 == blob.path.rpartition("/")[2].removesuffix(".tar")

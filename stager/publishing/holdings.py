"""What a dataset holds already. Only an object whose size, hash and tier are right is reused."""

from contextlib import ExitStack, closing, suppress

from stager.engine.reads import read_entry, read_whole
from stager.engine.scheduler import Scheduler
from stager.errors import UsageError
from stager.publishing.notices import Condemned
from stager.publishing.packs import StoredMembers, encode_index, read_index
from stager.selection.entry import Entry
from stager.selection.scratch import Deduper
from stager.sources import registry
from stager.sources.catalog import Catalog
from stager.storage.base import RequestError, Writer
from stager.storage.content import BLOCK_SIZE, Content, Hashes, hash_file, state_of
from stager.storage.known_hashes import Known, KnownHashes
from stager.threads import in_thread, iterate_in_thread


class Holdings(ExitStack):
    def __init__(self, catalog: Catalog, name: str, *, rehash: bool) -> None:
        super().__init__()
        self.members = self.enter_context(closing(StoredMembers()))
        self._catalog = catalog
        self._objects = registry.objects_folder(name)
        self._known = self.enter_context(closing(Deduper()))
        self._condemned: set[str] = set()
        # A folder lists no MD5s, so its files are hashed when they are first wanted.
        self._folder = catalog.store.local_path
        if self._folder:
            hashes = KnownHashes(self._folder + self._objects, trusted=not rehash)
            self._hashes = self.enter_context(closing(hashes))

    async def survey(self, condemned: Condemned, writer: Writer, *, packs: bool) -> None:
        in_packs: dict[str, Entry] = {}
        async for page in self._catalog.pages(self._objects):
            self._condemned |= {e.path for e in page.entries if (e.path, e.etag) in condemned}
            unusable = self._condemned | page.archived
            stored = [entry for entry in page.entries if entry.path not in unusable]
            if not self._folder:
                await in_thread(self._known.feed, [_key(e.path, e.size, e.md5) for e in stored])
            if packs:
                in_packs |= {entry.path: entry for entry in stored if "/packs/" in entry.path}

        async def add(pack: Entry) -> None:
            index = in_packs.get(registry.pack_index_name(pack.path))
            if registry.is_pack_name(pack.path.removeprefix(self._objects)) and index is not None:
                with suppress(RequestError):  # its files are packed again
                    await self._add_pack(pack, index, writer)

        found = list(in_packs.values())
        for start in range(0, len(found), 16):  # an index of tiny files takes megabytes
            some = iterate_in_thread(iter([found[start : start + 16]]))
            await Scheduler(self._catalog.engine, add).run(some)
        await in_thread(self.members.seal)

    async def _add_pack(self, pack: Entry, index: Entry, writer: Writer) -> None:
        engine, store = self._catalog.engine, self._catalog.store
        name = pack.path.removeprefix(self._objects)
        sha256 = name.removeprefix("packs/").removesuffix(".tar")
        data = await read_whole(engine, store, index)
        members, md5 = await in_thread(read_index, name, pack.size or 0, data)
        if not members:
            return
        if self._folder:
            is_sound = await in_thread(self._sha256_in_folder, pack.path) == sha256
        elif md5:
            is_sound = pack.md5 == md5
        else:  # an older index. The pack is read once, and the index then records its MD5
            content = await self._hash_pack(pack)
            if is_sound := (content.sha256, content.md5) == (sha256, pack.md5):
                with suppress(RequestError):
                    mended = encode_index(members, content.size, content.md5)
                    await writer.replace(index.path, mended)
        if is_sound:
            await in_thread(self.members.add, members)

    async def _hash_pack(self, pack: Entry) -> Content:
        engine, store = self._catalog.engine, self._catalog.store
        hashes, size = Hashes(), pack.size or 0
        for start in range(0, size, BLOCK_SIZE):
            block = await read_entry(engine, store, pack, start, min(BLOCK_SIZE, size - start))
            await in_thread(hashes.add_block, [block])
        return Content(pack.path, hashes.size, hashes.md5, hashes.marks)

    def lacking(self, contents: dict[str, Content]) -> list[str]:
        """Those of these names in the registry that must be written, each only once. It blocks."""
        names = {_key(name, each.size, each.md5): name for name, each in contents.items()}
        new = [names[key] for key in self._known.feed(list(names))]
        if self._folder:
            return [name for name in new if self._sha256_in_folder(name) != contents[name].sha256]
        return new

    def _sha256_in_folder(self, name: str) -> str | None:
        if name in self._condemned:
            return None
        path = f"{self._folder}{name}"
        try:
            state = state_of(path)
            if known := self._hashes.recall(name, state.stamp):
                return known.sha256
            content = hash_file(path)
        except UsageError:  # it is not there, or cannot be read
            return None
        if state.is_tracked:
            self._hashes.remember(name, state.stamp, Known(content.md5, content.sha256))
        return content.sha256


def _key(name: str, size: int | None, md5: str | None) -> Entry:
    return Entry(f"{name} {size} {md5}")

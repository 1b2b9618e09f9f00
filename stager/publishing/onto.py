"""`publish --onto`: the latest version's files, with others added or replaced."""

import heapq
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing
from itertools import chain, islice

from stager.errors import StagerError, UsageError
from stager.publishing.objects import Objects
from stager.selection.entry import Entry
from stager.selection.manifest_file import Manifest
from stager.selection.manifest_format import ManifestInfo, write_manifest
from stager.selection.scratch import EntryTable, Spool
from stager.selection.selection import Selection
from stager.sources import registry
from stager.sources.catalog import Catalog, Version
from stager.sources.session import Session
from stager.threads import in_thread

_BATCH = 5000


class Base(ExitStack):
    """The version that is built on. Only its manifest is read. Plain methods block."""

    def __init__(self, version: Version, manifest: Manifest) -> None:
        super().__init__()
        self.version = version
        self._manifest = manifest
        self._table = self._index(manifest)

    @classmethod
    async def open(cls, session: Session, catalog: Catalog, name: str, onto: str) -> "Base":
        reference = registry.Reference.parse(onto)
        if reference.labels:
            raise UsageError(f"--onto takes a version, such as {name}:3, and not its labels.")
        version = await catalog.find(reference)
        if (version.name, version.record.source) != (name, registry.objects_folder(name)):
            raise UsageError(
                f"--onto needs a version of {name} whose files are stored with it. Make one first, "
                f"with `stager publish {version} {name}`, and then use --onto {name}:latest."
            )
        return await cls.of(session, catalog, version)

    @classmethod
    async def of(cls, session: Session, catalog: Catalog, version: Version) -> "Base":
        manifest = await session.open_manifest_of(catalog, version)
        return session.enter_context(await in_thread(cls, version, manifest))

    def _index(self, manifest: Manifest) -> EntryTable:
        table = self.enter_context(closing(EntryTable()))
        for batch in manifest.select(Selection()):
            table.put(batch)
        table.index()
        return table

    def holding(self, paths: Iterable[str]) -> dict[str, Entry]:
        return self._table.look_up(paths)

    def replaced_by(self, path: str) -> Iterator[str]:
        """The names to which the manifest at `path` gives other bytes."""
        with open(path, "rb") as file:
            for batch in Manifest(file, path).select(Selection()):
                held = self.holding(entry.path for entry in batch)
                for entry in batch:
                    old = held.get(entry.path, entry)
                    if old.size != entry.size or old.md5 not in (None, entry.md5):
                        yield entry.path

    def refuse_other_labels(self, path: str) -> None:
        """The version would have the new list as a data file, and the old one as its labels."""
        if (labels := self.version.record.labels) is None or self.holding([labels.name]):
            return

        def namesakes(manifest: Manifest) -> Iterator[Entry]:
            entries = chain.from_iterable(manifest.select(Selection()))
            return (entry for entry in entries if entry.path.rpartition("/")[2] == labels.name)

        with open(path, "rb") as file:
            others = (e for e in namesakes(Manifest(file, path)) if e.md5 != labels.md5)
            found = min(others, key=lambda entry: len(entry.path), default=None)
        # In a version whose folders have such files already, one more is data too.
        if found and (found.path == labels.name or not any(namesakes(self._manifest))):
            raise UsageError(
                f"No version was made, since SOURCE's {found.path!r} differs from "
                f"{self.version}/labels. Give it with --files to replace those, or leave it out "
                "with --exclude. If it is data, name it in the list for --files."
            )

    def add_to(self, path: str, objects: Objects) -> ManifestInfo:
        """Rewrite the manifest at `path`, so that it also has the files that it does not replace.

        The order is kept. If both are in the order of their names, so is the result.
        """
        with open(path, "r+b") as file:
            own = Manifest(file, path)
            table = self._index(own)
            added = self.enter_context(closing(Spool()))
            for batch in own.select(Selection()):
                held = self.holding(entry.path for entry in batch)
                added.add([entry for entry in batch if entry.path not in held])
            file.seek(0)
            file.truncate()
            new = added.entries()
            old = self._replaced_from(table, objects)
            merged = heapq.merge(old, new, key=lambda entry: entry.path)
            batches = iter(lambda: list(islice(merged, _BATCH)), [])
            return write_manifest(file, own.info.source, batches)

    def _replaced_from(self, table: EntryTable, objects: Objects) -> Iterator[Entry]:
        for batch in self._manifest.select(Selection()):
            newer = table.look_up(entry.path for entry in batch)
            for lost in objects.lacking([entry for entry in batch if entry.path not in newer]):
                raise StagerError(
                    f"No version was made, since the stored {lost.path!r} of {self.version} is "
                    "gone, archived or damaged. Restore it, or add that file to SOURCE."
                )
            yield from (newer.get(entry.path, entry) for entry in batch)

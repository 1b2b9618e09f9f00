"""A version that is being made: its checks, its manifest, and the record that makes it visible."""

import contextlib
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from time import monotonic
from urllib.parse import unquote

from stager.engine.engine import Engine
from stager.errors import StagerError, UnavailableError, UsageError
from stager.lists import Part, Query
from stager.options import Options
from stager.progress import Progress, log
from stager.publishing.kept_lists import HOLDS_SECRET, keep_lists
from stager.publishing.notices import condemned, shielded
from stager.publishing.objects import Objects
from stager.publishing.publisher import Publisher
from stager.redaction import ACCOUNT_KEY, SECRET
from stager.selection import globs
from stager.selection.entry import Entry, parents
from stager.selection.manifest_file import Manifest
from stager.selection.manifest_format import ManifestInfo
from stager.selection.scratch import EntryTable
from stager.selection.selection import Selection
from stager.sources import registry
from stager.sources.catalog import DatasetVersion, Version
from stager.sources.failures import Failure
from stager.sources.pinning import Pinning
from stager.sources.registry import LabelsFile, Record
from stager.sources.remote_files import copy_blob
from stager.sources.session import Session
from stager.sources.subset import Subset
from stager.storage.content import Content
from stager.storage.open_files import hash_file
from stager.threads import in_thread

_MAX_DESCRIPTION = 10_000
_MAX_TAGS = 50
_MAX_TAG = 256  # of a key, and of a value


@dataclass(frozen=True, kw_only=True)
class Publication(DatasetVersion):
    """The version that `publish` or `register` arrived at, and what that took."""

    new: bool  # false if the latest version already had this content
    uploaded: int  # data files; those with equal content count once
    uploaded_bytes: int
    seconds: float
    requests: int
    throttled: int
    asset: str | None  # "azureml:NAME:3"
    missing: int = 0  # names that do not exist, which `allow_missing` has left out
    missing_names: list[Failure] = field(default_factory=list, repr=False)


def checked_tags(tags: Mapping[str, str] | None) -> dict[str, str]:
    tags = {} if tags is None else tags
    if not isinstance(tags, Mapping) or len(tags) > _MAX_TAGS:
        raise UsageError(f'Give at most {_MAX_TAGS} tags, as in {{"split": "train"}}.')
    for key, value in tags.items():
        _check_text(key, "A tag's key", _MAX_TAG)
        _check_text(value, "A tag's value", _MAX_TAG)
        _check_text(f"{key}={value}", "A tag", 2 * _MAX_TAG + 1)
        if not key or "=" in key:
            raise UsageError("A tag needs a key without = in it, as in split=train.")
    return dict(tags)


def _check_text(text: object, what: str, most: int) -> None:
    if not isinstance(text, str) or len(text) > most:
        raise UsageError(f"{what} must be text of at most {most:,} characters.")
    if re.search(SECRET, text) or re.search(ACCOUNT_KEY, text):
        raise UsageError(f"{what} holds a SAS or a key, which every reader would see. Take it out.")


class Draft:
    """The steps that `publish` and `register` share."""

    scratch: str  # a temporary folder

    def __init__(self, name: str, options: Options) -> None:
        self.name, self.options = name, options
        self.work: Publisher | Pinning | None = None
        self.labels: tuple[LabelsFile, Content] | None = None
        self._tags = checked_tags(options.tags)
        _check_text(options.description, "The description", _MAX_DESCRIPTION)
        self._started = monotonic()

    def progress(self) -> Progress:
        return self.work.progress() if self.work else Progress()

    @property
    def manifest_path(self) -> str:
        return f"{self.scratch}/manifest"

    async def open(self, session: Session, engine: Engine) -> None:
        self.session = session
        self.catalog = catalog = await session.open_catalog(engine)
        await catalog.check_name(self.name)
        # Before any work: the registry can be read, and is not of a newer layout.
        await catalog.latest(self.name)
        self._assets = None
        if self.options.azureml:
            if "." in self.name:
                raise UsageError("An AzureML asset's name may hold no dot. Choose another.")
            from stager.sources.azureml.workspaces import AssetRecorder

            workspaces = session.workspaces()
            self._assets = await AssetRecorder.open(workspaces, session.registry, catalog.store.url)
        writer = catalog.store.open_writer(catalog.engine.call)
        session.push_async_callback(writer.close)
        objects = Objects(catalog, writer, self.name, await condemned(catalog))
        self.objects = session.enter_context(objects)

    def leave_out_registry(self, subset: Subset) -> None:
        """If it lies in SOURCE, each version would otherwise hold all the earlier ones."""
        store, source = self.catalog.store, subset.source
        if store.local_path and source.local_path:
            inner, outer = (
                f"{os.path.realpath(p)}/" for p in (store.local_path, source.local_path)
            )
        else:
            inner, outer = unquote(store.url), unquote(source.url)
        if not subset.is_listed or not inner.startswith(outer):
            return
        if inner == outer:
            raise UsageError("The registry is SOURCE itself. Give it a folder of its own.")
        subset.exclude(f"/{globs.escape(inner[len(outer) :])}**")

    async def keep_list(self, parts: list[Part], query: Query) -> list[Part]:
        self.labels, copies = await in_thread(keep_lists, parts, query, self.scratch)
        return copies

    async def finish(
        self, subset: Subset, info: ManifestInfo, source: str, base: Version | None
    ) -> Publication:
        """`source` is where a reader of the version is to find its files."""
        objects, engine, description = self.objects, self.catalog.engine, self.options.description
        if clash := await in_thread(_file_that_is_a_folder, self.manifest_path):
            raise UsageError(
                f"No version was made, since {clash!r} would be both a file and a folder in it. "
                "Rename one of them, or leave it out with --exclude."
            )
        given = await self._version_given(subset)
        is_continued = given and (given.name == self.name or subset.is_whole)
        earlier = base or (given if is_continued else None)
        labels = earlier.record.labels if earlier else None
        if earlier and labels and earlier.name != self.name:
            self.labels = self.labels or (labels, await self._fetch_labels(earlier, labels))
        if given and given.record.labels not in (None, labels) and self.labels is None:
            log.warning("%s/labels is not carried over. Give a list with --files.", given)
        if self.labels is not None:
            # The bytes of a list such as Parquet do not show a SAS until it has been read.
            if subset.account and subset.account.has_sas:
                raise UsageError(HOLDS_SECRET)
            labels, content = self.labels
            await objects.store(registry.labels_path(self.name, labels), content)
        manifest = await in_thread(hash_file, self.manifest_path)
        record = Record(
            created=registry.now(),
            description=description,
            tags=self._tags,
            source=source,
            manifest=manifest.sha256,
            digest=info.digest,
            files=info.files,
            bytes=info.bytes,
            labels=labels,
            packed=info.packed,
        )
        version, new = await self._commit(record, manifest, base)
        notes = version.record.description, version.record.tags
        if (description or self._tags) and notes != (description, self._tags):
            log.warning("%s keeps the description and tags that it was made with.", version)
        return Publication(
            **vars(self.catalog.describe(version)),
            asset=await self._assets.record(version) if self._assets else None,
            new=new,
            uploaded=0,
            uploaded_bytes=0,
            seconds=round(monotonic() - self._started, 3),
            requests=engine.requests,
            throttled=engine.throttled,
        )

    async def _version_given(self, subset: Subset) -> Version | None:
        """SOURCE, if it is a version."""
        dataset = subset.source.dataset
        if not dataset or (reference := registry.Reference.parse(dataset)).labels:
            return None
        return await self.catalog.find(reference)

    async def _fetch_labels(self, version: Version, labels: LabelsFile) -> Content:
        """A record finds its labels among its own dataset's objects, so they are copied there."""
        blob = registry.labels_path(version.name, labels)
        with open(f"{self.scratch}/labels", "wb") as copy:
            await copy_blob(self.catalog.engine, self.catalog.store, blob, copy)
        content = await in_thread(hash_file, copy.name)
        if content.sha256 != labels.sha256:
            raise StagerError(f"{version}/labels is damaged. Give the list again with --files.")
        return content

    async def _commit(
        self, record: Record, manifest: Content, base: Version | None
    ) -> tuple[Version, bool]:
        """The next version, or the latest if it has the same content; and whether it is new.

        No other version may lie between `base` and the new one, which would lack its files.
        """
        catalog, name, writer = self.catalog, self.name, self.objects.writer
        numbers = (await catalog.numbers(name)).get(name, [])
        latest = await catalog.newest_of(name, numbers)
        path = registry.manifest_path(name, manifest.sha256)
        if latest is not None and latest.record.has_content_of(record):
            if latest.manifest_path == path:
                there = await catalog.properties(path)
                if there is None or there.archived or there.md5 != manifest.md5:
                    await self.objects.store(path, manifest)
            return latest, False
        if base and latest and latest.number > base.number:
            raise _overtaken(base, latest)
        await self.objects.store(path, manifest)
        with open(self.manifest_path, "rb") as file:
            async with shielded(catalog, writer, name, record, Manifest(file, self.manifest_path)):
                version, is_new = await self._take_number(record, max(numbers, default=0), base)
        if base and not version.record.has_content_of(record):
            raise _overtaken(base, version)
        return version, is_new

    async def _take_number(
        self, record: Record, number: int, base: Version | None
    ) -> tuple[Version, bool]:
        """The first that is free after `number`. With a `base`, it stops at another's version."""
        catalog, name = self.catalog, self.name
        while True:
            number += 1
            with catalog.ending("write", path := registry.record_path(name, number)):
                if await self.objects.writer.create(path, registry.encode(record)):
                    return Version(name, number, record), True
            # Another publisher took the number; or this one did, and the answer was lost.
            taken = await catalog.read(name, number)
            if taken is None:
                raise UnavailableError(f"Cannot make or read {catalog.store.url}{path}. Try again.")
            if taken.record.has_content_of(record) or (base and not taken.record.deleted):
                return taken, taken.record == record


def _file_that_is_a_folder(manifest_path: str) -> str | None:
    """No disk can hold both `a` and `a/b`, so such a version could never be staged."""
    with open(manifest_path, "rb") as file, contextlib.closing(EntryTable()) as folders:
        manifest = Manifest(file, manifest_path)
        for batch in manifest.select(Selection()):
            folders.put(map(Entry, {folder for entry in batch for folder in parents(entry.path)}))
        folders.index()
        for batch in manifest.select(Selection()):
            if clashes := folders.look_up(entry.path for entry in batch):
                return min(clashes)
    return None


def _overtaken(base: Version, newer: Version) -> StagerError:
    return StagerError(
        f"No version was made, because {newer} came after {base}, and its changes would be lost. "
        f"Run the command again with --onto {newer}; nothing is sent twice. To undo those changes "
        f"instead, first run `stager publish {base} {base.name}`, and then use --onto "
        f"{base.name}:latest."
    )

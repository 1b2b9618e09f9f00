"""A version as users see it, and what they may write about one."""

import contextlib
import os
import re
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sized
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING

from stager.engine.activity import Activity
from stager.engine.engine import Engine
from stager.errors import DiskError, StagerError, UsageError
from stager.files import Place, is_within
from stager.lists import Part, Query
from stager.options import ListFiles, Options
from stager.progress import Progress, log, reporting
from stager.publishing.kept_lists import HOLDS_SECRET, SECRET, keep_lists
from stager.publishing.notices import SweptError, condemned
from stager.publishing.onto import Base
from stager.publishing.publisher import Publisher
from stager.selection.manifest_format import ManifestInfo, ManifestWriter
from stager.sources import registry
from stager.sources.azureml.urls import DATASTORE_SCHEMES
from stager.sources.catalog import Catalog, DatasetVersion, Version
from stager.sources.failures import Failure
from stager.sources.listing import Batches
from stager.sources.pinning import Pinning
from stager.sources.registry import LabelsFile, Record
from stager.sources.session import Session
from stager.sources.subset import ListedSubset, Subset
from stager.storage.base import Cause
from stager.storage.content import Content, hash_file
from stager.storage.urls import scheme_of
from stager.storage.walking import LEADS_OUT, first_outside
from stager.threads import deadline, in_thread
from stager.units import plural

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


def checked_description(description: str) -> str:
    _check_text(description, "The description", _MAX_DESCRIPTION)
    return description


def _check_text(text: object, what: str, most: int) -> None:
    if not isinstance(text, str) or len(text) > most:
        raise UsageError(f"{what} must be text of at most {most:,} characters.")
    if re.search(SECRET, text):
        raise UsageError(f"{what} holds a SAS or a key, which every reader would see. Take it out.")


if TYPE_CHECKING:
    from stager.sources.azureml.workspaces import AssetRecorder

_EXAMPLES = 5
_STARTS = 3


async def publish_source(source: Place, name: str, options: Options) -> Publication:
    return await _outlasting_gc(partial(_publish, source, name, options), options)


async def register_source(source: Place, name: str, options: Options) -> Publication:
    return await _outlasting_gc(partial(_register, source, name, options), options)


async def _outlasting_gc(
    make: Callable[[], Awaitable[Publication]], options: Options
) -> Publication:
    """Another start stores only what a gc has taken meanwhile."""
    async with deadline(options.timeout):
        for _ in range(_STARTS - 1 if _can_be_read_again(options.files) else 0):
            try:
                return await make()
            except SweptError:
                log.info("A gc has taken some of the content, so that is stored again.")
        return await make()


def _can_be_read_again(files: object) -> bool:
    if isinstance(files, ListFiles):
        return all(map(_can_be_read_again, files))
    if isinstance(files, str | os.PathLike):
        return bool(scheme_of(str(files))) or os.path.isfile(files) or os.path.isdir(files)
    return files is None or isinstance(files, Sized)


async def _publish(source: Place, name: str, options: Options) -> Publication:
    draft = _Draft(name, options)
    # The source has a pacer of its own, or uploads that wait for its bytes could take every slot.
    async with draft.opened(), Session(options) as reading:
        if options.onto is not None:
            draft.base = await Base.open(draft.session, draft.catalog, name, options.onto)
        base = draft.base
        activity = Activity("upload", source, name, draft.publisher.progress)
        draft.session.enter_context(activity).engine = draft.catalog.engine
        subset = await reading.open_subset(source, options, keep_list=draft.keep_list)
        store, objects = draft.catalog.store, registry.objects_folder(name)
        folder = subset.source.local_place
        if (
            folder
            and store.local_path
            and not subset.manifest
            and is_within(store.local_path, folder)
        ):
            raise UsageError("The registry is inside SOURCE. Keep it somewhere else.")
        if subset.staged:
            subset.staged.allows_deletions = True
        if isinstance(subset, ListedSubset):
            subset.by_name = True
        pinning = Pinning(subset, partial=base is not None)
        pinned = _all_pinned(subset, pinning, options.follow_links, base)
        pack = options.pack or bool(base and base.version.record.packed)
        with open(draft.manifest_path, "wb") as out:
            manifest = ManifestWriter(out, store.url + objects)
            await draft.publisher.store_files(
                subset, pinned, manifest, pack=pack, rehash=options.rehash
            )
            info = manifest.finish()
        if not (selected := info.files + len(pinning.failures)):
            raise UsageError("The selection is empty, so there is nothing to publish.")
        if base:
            info = await in_thread(base.add_to, draft.manifest_path)
            if selected < info.files:
                draft.refuse_partial_list(base.version)
        draft.refuse_signed_list(subset)
        return await draft.finish(info, objects, None if folder else subset.engine)


async def _all_pinned(
    subset: Subset, pinning: Pinning, follow_links: bool, base: Base | None
) -> Batches:
    """A version has every selected file, so the first that cannot be had ends it.

    A list may name files that only the `base` has.
    """
    source, seen = subset.source, 0
    folder = None if follow_links or source.file else source.local_path
    async with contextlib.aclosing(pinning.outcomes()) as batches:
        async for batch in batches:
            failures, seen = pinning.failures[seen:], len(pinning.failures)
            if base:
                held = await in_thread(base.holding, [failure.path for failure in failures])
                failures = [f for f in failures if f.cause != Cause.NOT_FOUND or f.path not in held]
            for failure in failures:
                if failure.cause == Cause.BAD_NAME:
                    raise UsageError(
                        f"Cannot publish {subset.source.url + failure.path!r}: "
                        f"{failure.detail.rstrip('.')}. Fix it, or leave it out with --exclude."
                    )
            if failures:
                raise _incomplete(failures)
            batch = [entry for entry in batch if entry.problem is None]
            if folder and (path := await in_thread(first_outside, folder, batch)):
                raise UsageError(f"Cannot publish {path!r}. {LEADS_OUT}")
            yield batch


async def _register(source: Place, name: str, options: Options) -> Publication:
    draft = _Draft(name, options)
    async with draft.opened():
        subset = await draft.session.open_subset(
            source, options, draft.catalog.engine, keep_list=draft.keep_list
        )
        pinning = Pinning(subset, options.allow_missing)
        draft.progress = pinning.progress
        with open(draft.manifest_path, "wb") as out:
            info = await pinning.write(out)
        failures, missing = pinning.failed_and_missing()
        if failures:
            raise _incomplete(failures)
        if not info.files:
            raise UsageError("The selection is empty, so there is nothing to register.")
        draft.refuse_signed_list(subset)
        made = await draft.finish(info, _address(draft, os.fspath(source), subset))
        return replace(made, missing=len(missing), missing_names=missing)


class _Draft:
    """A version on its way: what `publish` and `register` do alike, before and after."""

    session: Session
    catalog: Catalog
    publisher: Publisher
    scratch: str

    def __init__(self, name: str, options: Options) -> None:
        self.progress: Callable[[], Progress] = Progress
        self.base: Base | None = None
        self._name = name
        self._tags = checked_tags(options.tags)
        self._options = options
        self._description = checked_description(options.description)
        self._assets: AssetRecorder | None = None
        self._labels: tuple[LabelsFile, Content] | None = None
        self._started = monotonic()

    @property
    def manifest_path(self) -> str:
        return f"{self.scratch}/manifest"

    def refuse_signed_list(self, subset: Subset) -> None:
        """For a list such as Parquet, whose bytes do not show a SAS until it has been read."""
        if self._labels and subset.account and subset.account.has_sas:
            raise UsageError(HOLDS_SECRET)

    def refuse_partial_list(self, base: Version) -> None:
        if self._labels and base.record.labels:
            raise UsageError(
                f"The list would replace {base}/labels, but does not name every file. Give the "
                f"whole list: files that {base} has need not be in SOURCE. Or keep the old list, "
                "and choose the files with --include."
            )

    @contextlib.asynccontextmanager
    async def opened(self) -> AsyncIterator[None]:
        options = self._options
        async with (
            reporting(options.progress, lambda: self.progress()),
            Session(options) as session,
        ):
            self.session = session
            self.catalog = catalog = await session.open_catalog(Engine(session.gate))
            await catalog.check_name(self._name)
            # Before any work: the registry can be read, and is not of a newer layout.
            await catalog.latest(self._name)
            if options.azureml:
                if "." in self._name:
                    raise UsageError("An AzureML asset's name may hold no dot. Choose another.")
                from stager.sources.azureml.workspaces import AssetRecorder

                self._assets = await AssetRecorder.open(
                    session.workspaces(), session.registry, catalog.store.url
                )
            writer = catalog.store.open_writer(catalog.engine.call)
            session.push_async_callback(writer.close)
            self.publisher = Publisher(catalog, writer, self._name, await condemned(catalog))
            self.progress = self.publisher.progress
            try:
                self.scratch = session.enter_context(tempfile.TemporaryDirectory(prefix="stager-"))
                yield
            except OSError as error:
                raise DiskError(
                    f"Cannot use a temporary file: {error.strerror}. "
                    "Set TMPDIR to a folder with room."
                ) from None

    async def keep_list(self, parts: list[Part], query: Query) -> list[Part]:
        self._labels, copies = await in_thread(keep_lists, parts, query, self.scratch)
        return copies

    async def finish(
        self, info: ManifestInfo, source: str, reading: Engine | None = None
    ) -> Publication:
        """The requests of `reading` are counted beside those to the registry."""
        base = self.base.version if self.base else None
        kept = base.record.labels if base else None
        if self._labels is not None:
            kept, content = self._labels
            await self.publisher.store_object(content)
        manifest = await in_thread(hash_file, self.manifest_path)
        record = Record(
            created=datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ"),
            description=self._description,
            tags=self._tags,
            source=source,
            manifest=manifest.sha256,
            digest=info.digest,
            files=info.files,
            bytes=info.bytes,
            labels=kept,
            packed=info.packed,
        )
        version, new = await self.publisher.commit(record, manifest, base)
        notes = version.record.description, version.record.tags
        if (self._description or self._tags) and notes != (self._description, self._tags):
            log.warning("%s keeps the description and tags that it was made with.", version)
        engines = [self.catalog.engine, *filter(None, [reading])]
        return Publication(
            **vars(self.catalog.describe(version)),
            asset=await self._assets.record(version) if self._assets else None,
            new=new,
            uploaded=self.publisher.uploaded,
            uploaded_bytes=self.publisher.uploaded_bytes,
            seconds=round(monotonic() - self._started, 3),
            requests=sum(engine.requests for engine in engines),
            throttled=sum(engine.throttled for engine in engines),
        )


def _address(draft: _Draft, source: str, subset: Subset) -> str:
    """Where a reader of the version is to find its files."""
    if scheme_of(source) in DATASTORE_SCHEMES and subset.manifest is None:
        return draft.session.workspaces().in_full(source)  # so that the datastore's secret serves
    url = subset.store.url
    relative = url.removeprefix(draft.catalog.store.url)
    return relative if registry.is_objects_folder(relative) else url


def _incomplete(failures: list[Failure]) -> StagerError:
    lines = [f"  {f.path[:200]!r}{f.where}: {f.detail}" for f in failures[:_EXAMPLES]]
    if len(failures) > _EXAMPLES:
        lines.append(f"  and {len(failures) - _EXAMPLES:,} more")
    return StagerError(
        f"No version was made, since {plural(len(failures), 'file')} cannot be pinned. Correct "
        "the list, or leave them out with --exclude or, if they do not exist, --allow-missing; "
        "`stager manifest` reports them all.\n" + "\n".join(lines)
    )

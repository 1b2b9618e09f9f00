"""Making a version: `publish` stores its files, and `register` pins them where they are.

Data is written first, then the manifest, and then the record that makes both visible.
"""

import contextlib
import os
import tempfile
from collections.abc import Awaitable, Callable, Sized
from dataclasses import replace

from stager.engine.activity import Activity
from stager.engine.engine import Engine
from stager.errors import DiskError, StagerError, UsageError
from stager.files import Place
from stager.options import ListFiles, Options
from stager.progress import log, reporting
from stager.publishing.draft import Draft, Publication
from stager.publishing.loading import open_loader
from stager.publishing.local_files import SasFile
from stager.publishing.notices import SweptError
from stager.publishing.onto import Base
from stager.publishing.publisher import Publisher
from stager.publishing.truncation import looks_unfinished
from stager.selection.entry import Entry, parents
from stager.selection.manifest_format import ManifestInfo, ManifestWriter
from stager.sources import registry
from stager.sources.azureml.urls import DATASTORE_SCHEMES
from stager.sources.failures import Failure
from stager.sources.listing import Batches
from stager.sources.open_subset import open_subset
from stager.sources.pinning import Pinning
from stager.sources.session import Session
from stager.sources.subset import ListedSubset, Subset
from stager.storage.base import Cause, RequestError
from stager.storage.urls import scheme_of
from stager.storage.walking import LEADS_OUT, first_outside, is_dangling
from stager.threads import deadline, in_thread
from stager.units import plural

_EXAMPLES = 5
_STARTS = 3


async def publish_source(source: Place, name: str, options: Options) -> Publication:
    return await _make(_publish, source, name, options)


async def register_source(source: Place, name: str, options: Options) -> Publication:
    return await _make(_register, source, name, options)


async def _make(
    fill: Callable[[Draft, Place], Awaitable[Publication]],
    source: Place,
    name: str,
    options: Options,
) -> Publication:
    """If a gc takes content meanwhile, another start stores only that."""

    async def start() -> Publication:
        draft = Draft(name, options)
        async with reporting(options.progress, draft.progress), Session(options) as session:
            engine = Engine(session.limiter)
            if fill is _publish:
                activity = Activity("upload", source, name, draft.progress)
                session.enter_context(activity).engine = engine
            await draft.open(session, engine)
            try:
                draft.scratch = session.enter_context(tempfile.TemporaryDirectory(prefix="stager-"))
                return await fill(draft, source)
            except RequestError as error:
                raise error.ending(f"make a version of {name}") from None
            except OSError as error:
                raise DiskError(
                    f"Cannot use a temporary file: {error.strerror}. "
                    "Set TMPDIR to a folder with room."
                ) from None

    async with deadline(options.timeout):
        for _ in range(_STARTS - 1 if _can_be_read_again(options.files) else 0):
            try:
                return await start()
            except SweptError:
                log.info("A gc has taken some of the content, so that is stored again.")
        return await start()


def _can_be_read_again(files: object) -> bool:
    if isinstance(files, ListFiles):
        return all(map(_can_be_read_again, files))
    if isinstance(files, str | os.PathLike):
        return bool(scheme_of(str(files))) or os.path.isfile(files) or os.path.isdir(files)
    return files is None or isinstance(files, Sized)


async def _publish(draft: Draft, source: Place) -> Publication:
    session, options, store, base = draft.session, draft.options, draft.catalog.store, None
    if options.onto is not None:
        base = await Base.open(session, draft.catalog, draft.name, options.onto)
    # The source has a pacer of its own, so that --max-bandwidth holds for each direction.
    reading = await session.enter_async_context(Session(options))
    subset = await open_subset(reading, source, options, keep_list=draft.keep_list)
    folder = subset.source.local_place
    draft.leave_out_registry(subset)
    if subset.staged:
        subset.staged.allows_edits, subset.staged.must_have = True, lambda name: False
    if isinstance(subset, ListedSubset):
        subset.by_name = True
    pinning = Pinning(subset, partial=base is not None)
    pack = options.pack or bool(base and base.version.record.packed)
    loader = open_loader(session, subset, rehash=options.rehash)
    await draft.objects.survey(packs=pack, rehash=options.rehash)
    draft.work = publisher = session.enter_context(Publisher(draft.objects, loader, pack=pack))
    with open(draft.manifest_path, "wb") as out:
        manifest = ManifestWriter(out, store.url + draft.objects.prefix)
        await publisher.store(_all_pinned(subset, pinning, options, base), manifest)
        info = manifest.finish()
    if not (selected := info.files + len(pinning.failures)):
        raise UsageError("The selection is empty, so there is nothing to publish.")
    if subset.source.local_path and not subset.source.dataset:
        await _refuse_cut_files(draft, subset.store.url, info, base)
    if base:
        root, listed = subset.source.local_path, draft.labels and draft.labels[0].name
        if not info.files and not (root and set(os.listdir(root)) <= {listed}):
            raise UsageError(
                f"None of the list's files is in {subset.source.url}. Check SOURCE. To change "
                "only the labels, give an empty folder as SOURCE."
            )
        if not draft.labels:
            await in_thread(base.refuse_other_labels, draft.manifest_path)
        info = await in_thread(base.add_to, draft.manifest_path, draft.objects)
        if selected < info.files and draft.labels and base.version.record.labels:
            raise UsageError(
                f"The list would replace {base.version}/labels, but selects only {selected:,} of "
                f"the {info.files:,} files. Give the whole list, with a row for each file and no "
                f"flag that drops one: files that {base.version} has need not be in SOURCE. Or "
                "leave out --files to keep the old list."
            )
    made = await draft.finish(subset, info, draft.objects.prefix, base.version if base else None)
    return replace(
        made,
        uploaded=publisher.uploaded,
        uploaded_bytes=publisher.uploaded_bytes,
        requests=made.requests + (0 if folder else subset.engine.requests),
        throttled=made.throttled + subset.engine.throttled,
    )


async def _refuse_cut_files(draft: Draft, root: str, info: ManifestInfo, base: Base | None) -> None:
    """As in `upload`, what a killed writer has left must not take a whole file's place."""
    if base is None:
        latest = await draft.catalog.latest(draft.name)
        if latest is None or latest.record.digest == info.digest:
            return
        try:
            base = await Base.of(draft.session, draft.catalog, latest)
        except StagerError:  # its manifest is damaged or archived, and a new version is the way out
            return
    replaced = base.replaced_by(draft.manifest_path)
    # A manifest may name a tar's members, which are no files there.
    cut = (n for n in replaced if os.path.isfile(root + n) and looks_unfinished(n, root + n))
    if name := await in_thread(next, cut, None):
        raise UsageError(
            f"No version was made, since {name!r} is cut short and would replace that of "
            f"{base.version}. Write it again, or leave it out with --exclude. A later version may "
            "then add it as it is."
        )


async def _all_pinned(
    subset: Subset, pinning: Pinning, options: Options, base: Base | None
) -> Batches:
    """A version has every selected file, so the first that cannot be had ends it.

    A list may name files that only the `base` has.
    """
    source, seen, sas_file = subset.source, 0, SasFile(options)
    folder = None if source.file else source.local_path

    def to_publish(batch: list[Entry], folder: str) -> list[Entry]:
        batch = [entry for entry in batch if not sas_file.is_at(folder + entry.path, entry.size)]
        if not options.follow_links and (path := first_outside(folder, batch)):
            raise UsageError(f"Cannot publish {path!r}. {LEADS_OUT}")
        return batch

    def is_absent(failure: Failure) -> bool:
        """A link to nothing was meant to replace the file."""
        names = (failure.path, *parents(failure.path)) if folder else ()
        is_link = any(is_dangling(f"{folder}{name}") for name in names)
        return failure.cause == Cause.NOT_FOUND and not is_link

    async with contextlib.aclosing(pinning.outcomes()) as batches:
        async for batch in batches:
            failures, seen = pinning.failures[seen:], len(pinning.failures)
            if base:
                held = await in_thread(base.holding, [failure.path for failure in failures])
                failures = [f for f in failures if f.path not in held or not is_absent(f)]
            for failure in failures:
                if failure.cause == Cause.BAD_NAME:
                    raise UsageError(
                        f"Cannot publish {subset.source.url + failure.path!r}: "
                        f"{failure.detail.rstrip('.')}. Fix it, or leave it out with --exclude."
                    )
            if failures:
                raise _incomplete(failures, "--exclude")
            batch = [entry for entry in batch if entry.problem is None]
            yield await in_thread(to_publish, batch, folder) if folder else batch


async def _register(draft: Draft, source: Place) -> Publication:
    session, options, catalog = draft.session, draft.options, draft.catalog
    subset = await open_subset(session, source, options, catalog.engine, keep_list=draft.keep_list)
    draft.leave_out_registry(subset)
    draft.work = pinning = Pinning(subset, options.allow_missing)
    with open(draft.manifest_path, "wb") as out:
        info = await pinning.write(out)
    failures, missing = pinning.failed_and_missing()
    if failures:
        raise _incomplete(failures, "--exclude or, if they do not exist, --allow-missing")
    if not info.files:
        raise UsageError("The selection is empty, so there is nothing to register.")
    address = subset.store.url
    if scheme_of(text := os.fspath(source)) in DATASTORE_SCHEMES and subset.manifest is None:
        address = session.workspaces().in_full(text)  # so that the datastore's secret serves
    elif registry.is_objects_folder(relative := address.removeprefix(catalog.store.url)):
        address = relative
    made = await draft.finish(subset, info, address, None)
    return replace(made, missing=len(missing), missing_names=missing)


def _incomplete(failures: list[Failure], flags: str) -> StagerError:
    lines = [f"  {f.path[:200]!r}{f.where}: {f.detail}" for f in failures[:_EXAMPLES]]
    if len(failures) > _EXAMPLES:
        lines.append(f"  and {len(failures) - _EXAMPLES:,} more")
    return StagerError(
        f"No version was made, since {plural(len(failures), 'file')} cannot be pinned. Correct "
        f"the list, or leave them out with {flags}; `stager manifest` reports them all.\n"
        + "\n".join(lines)
    )

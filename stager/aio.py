"""stager's functions for asyncio programs. `stager` has the same ones in blocking form.

Each function imports what it needs when it is called, so that start-up pays only for what runs.
"""

import contextlib
import io
import os
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import FunctionType
from typing import TYPE_CHECKING, BinaryIO, Unpack, cast

import stager
from stager.errors import CredentialError, StagerError
from stager.files import OutFile, Place, local_path, steady_path
from stager.options import (
    AliasOptions,
    BenchOptions,
    CacheDirOptions,
    CacheOptions,
    CatalogOptions,
    CatOptions,
    DeleteOptions,
    DoctorOptions,
    DownloadOptions,
    GcOptions,
    HookOptions,
    InspectOptions,
    ListCheckpointsOptions,
    ListDatasetsOptions,
    LsOptions,
    ManifestOptions,
    MountOptions,
    Options,
    ProgressOptions,
    PublishOptions,
    RecipeOptions,
    RegisterOptions,
    RestoreOptions,
    RunOptions,
    SaveOptions,
    SelectionOptions,
    UploadOptions,
    WaitOptions,
    listing_keywords,
)
from stager.progress import reporting
from stager.threads import deadline, in_thread
from stager.units import plural

if TYPE_CHECKING:
    from stager.sources.catalog import Catalog
    from stager.sources.session import Session
    from stager.storage.base import Writer

# Staging a folder


async def download(
    source: Place, dest: Place, **keywords: Unpack[DownloadOptions]
) -> "stager.Report":
    """Stage the selected files of `source` at `dest/name`, skipping those already right.

    `files` is a list file or any iterable of names; the other options are named after the
    command's flags. Files that fail are in the report, and the rest are staged. What ends the
    whole download raises a `StagerError`. When several ranks ask for the same, one does the work
    and all get its outcome. With `dry_run` nothing is changed, and the report is a `Preview`.
    With `switch`, `dest` is a symlink that moves once the new content is whole.
    """
    from stager.node.download_job import rehearse, stage
    from stager.node.refusals import dests_of_download, recording_refusal

    dests = dests_of_download(source, dest, dry_run=bool(keywords.get("dry_run")))
    async with recording_refusal(lambda: dests):
        options = Options(DownloadOptions, keywords)
    return await (rehearse if options.dry_run else stage)(source, dest, options)


async def verify(dest: Place, **keywords: Unpack[RunOptions]) -> "stager.VerifyReport":
    """Recheck the files that stager put in `dest`, offline.

    Those that fail are in the report. The folder is then no longer ready, and the next download
    fetches them again.
    """
    from stager.destination.folder import Folder
    from stager.staging.verification import Verification

    options = Options(RunOptions, keywords)
    path = local_path(dest, "DEST must be the local folder that a download filled.")
    with contextlib.closing(Folder(steady_path(path), create=False)) as folder:
        verification = Verification(folder)
        async with deadline(options.timeout), reporting(options.progress, verification.progress):
            return replace(await verification.run(), dest=os.path.abspath(path))


def mount(
    source: Place, mountpoint: Place | None = None, **keywords: Unpack[MountOptions]
) -> contextlib.AbstractAsyncContextManager[Path]:
    """Show the selected files of `source` as a read-only folder, until the block ends.

    Without a `mountpoint`, a temporary folder is used. `files` and `order` are list files or any
    iterables of names; the other options are named after the command's flags. Processes forked
    inside the block can read the folder, and only this one's leaving or death unmounts it.
    """
    from stager.node.refusals import recording_refusal
    from stager.reading.fuse.launching import OwnedMount

    class Mount(OwnedMount):
        async def __aenter__(self) -> Path:
            async with recording_refusal(lambda: [mountpoint], mounts=True):
                return await super().__aenter__()

    return Mount(source, mountpoint, keywords)


async def unmount(mountpoint: Place) -> None:
    """Take away a mount, live or stale. Files that are open stay readable until they are closed."""
    from stager.reading.fuse import launching

    await in_thread(launching.unmount, mountpoint)


# Looking and pinning


async def ls(source: Place, **keywords: Unpack[LsOptions]) -> "AsyncGenerator[stager.Listed, None]":
    """Yield the files and folders at the top of `source`, as they are found.

    With `recursive`, or with any selection, it yields the files at every depth.
    """
    from stager.diagnostics.browsing import list_names

    async with aclosing(list_names(source, Options(LsOptions, keywords))) as batches:
        async for batch in batches:
            for item in batch:
                yield item


async def cat(
    source: Place, *names: str, out: BinaryIO | None = None, **keywords: Unpack[CatOptions]
) -> bytes:
    """The bytes of the file `source`, or of its files `names`, one after another.

    With `out`, they are written there as they arrive, and nothing is returned.
    """
    from stager.diagnostics.browsing import contents

    options = Options(SelectionOptions, {}).replace(**vars(Options(CatOptions, keywords)))
    memory = io.BytesIO()
    async with deadline(options.timeout), aclosing(contents(source, names, options)) as chunks:
        async for chunk in chunks:
            await in_thread((out or memory).write, chunk)
    return memory.getvalue()


async def manifest(
    source: Place, out: Place, **keywords: Unpack[ManifestOptions]
) -> "stager.ManifestReport":
    """Pin the selected files of `source` in the manifest `out`, which then serves as a source.

    Names that cannot be pinned are in the report, and the manifest holds the rest. After a
    `StagerError`, or if every name fails or one may pass later, an existing `out` stays.
    """
    from stager.selection.manifest_format import looks_like_manifest
    from stager.sources.open_subset import open_subset
    from stager.sources.pinning import Pinning
    from stager.sources.session import Session

    options = Options(ManifestOptions, keywords)
    target = OutFile(out, "manifest", looks_like_manifest)
    async with deadline(options.timeout), Session(options) as session:
        pinning = Pinning(await open_subset(session, source, options), options.allow_missing)
        async with reporting(options.progress, pinning.progress):
            return await pinning.save(
                target,
                options.slice_size,
                inside_tars=options.inside_tars,
                tar_folders=options.tar_folders,
            )


async def inspect(source: Place, **keywords: Unpack[InspectOptions]) -> "stager.InspectReport":
    """Count and size the selected files of `source`, without downloading them.

    `by` adds the totals for each value of a column of the list.
    `nodes` adds the share that `shard` would give each of so many. `html` writes a page, for which
    a few images and parts of a few HDF5 files are read.
    """
    from stager.diagnostics.inspection import inspect_source

    return await inspect_source(source, Options(InspectOptions, keywords))


# Uploads and checkpoints


async def upload(
    source: Place, url: Place, **keywords: Unpack[UploadOptions]
) -> "stager.UploadReport":
    """Send a local folder's files, or one file, to Blob storage under their own names.

    Only what is new or changed is sent, and nothing is deleted. Files that fail are in the report.
    With `every`, it makes a pass every so many seconds until the event `stop` is set, and then a
    last one.
    """
    from stager.publishing.uploads import upload_files

    return await upload_files(source, url, Options(UploadOptions, keywords))


async def save_checkpoint(
    folder: Place, url: Place, **keywords: Unpack[SaveOptions]
) -> "stager.SaveReport":
    """Store `folder` under `url` as a checkpoint, named after the folder.

    With `shard`, each node saves its own files, and the checkpoint exists once all have. If any
    file cannot be saved or changes meanwhile, it raises a `StagerError`, and nothing is replaced.
    """
    from stager.publishing.local_checkpoint import LocalCheckpoint
    from stager.publishing.saving import background_saves, save

    options = Options(SaveOptions, keywords)
    return await save(
        await in_thread(LocalCheckpoint, folder, options), url, options, background_saves()
    )


async def restore_checkpoint(
    url: Place, dest: Place, **keywords: Unpack[RestoreOptions]
) -> "stager.RestoreReport":
    """Put the files of the newest whole checkpoint in `dest`, and leave none of another there.

    The report is a download's, with the checkpoint's `name`, which is None if `if_any` found none.
    If any file fails it raises a `StagerError`, since a part of a checkpoint is of no use.
    """
    from stager.node.download_job import run_job
    from stager.node.refusals import recording_refusal
    from stager.node.restore_job import RestoreJob
    from stager.publishing.saving import background_saves, until_ended
    from stager.sources.session import Session

    async with recording_refusal(lambda: [dest]):
        job = RestoreJob(url, dest, dict(keywords))
        async with deadline(job.options.timeout):
            await until_ended(background_saves(local_path(dest, "")))
        session = Session(job.options)
    report = await run_job(job, session, job.options)
    if report.failed:
        first = report.failures[0]
        error = StagerError(
            f"{report.dest} is not restored: {plural(report.failed, 'file')} failed, such as "
            f"{first.path!r}. {first.detail} Run it again, or choose another one with --name."
        )
        error.report = report
        raise error
    return cast("stager.RestoreReport", report)


async def list_checkpoints(
    url: Place, **keywords: Unpack[ListCheckpointsOptions]
) -> "list[stager.Checkpoint]":
    """The whole checkpoints under `url`. The newest is the last."""
    from stager.publishing.checkpoints import Records
    from stager.sources.session import Session

    options = Options(ListCheckpointsOptions, keywords)
    async with deadline(options.timeout), Session(options) as session:
        records = await Records.open(session, url)
        return [records.describe(*found) async for found in records.whole()][::-1]


# Registered datasets


async def publish(
    source: Place, name: str, **keywords: Unpack[PublishOptions]
) -> "stager.Publication":
    """Store the selected files of `source` as the next version of `name`.

    Only content that the dataset lacks is sent. With `pack`, small files go into packs, of which
    one request fetches hundreds. If the latest version has the same files, it is returned and none
    is made. With `azureml`, the version also becomes an AzureML data asset. With `onto`, it also
    has the other files of that version, which must still be the latest.
    """
    from stager.publishing.versions import publish_source

    return await publish_source(source, name, Options(PublishOptions, keywords))


async def register(
    source: Place, name: str, **keywords: Unpack[RegisterOptions]
) -> "stager.Publication":
    """Make the selected files of `source` the next version of `name`, without copying them.

    A list file given as `files` is kept with the version. If any selected file cannot be found,
    no version is made. `name_template` is what `download` calls `name`.
    """
    from stager.publishing.versions import register_source

    return await register_source(source, name, Options(RegisterOptions, keywords))


async def list_datasets(
    name: str | None = None, **keywords: Unpack[ListDatasetsOptions]
) -> "list[stager.DatasetVersion]":
    """The versions of one dataset or of all, by name and number, that have all of `tags`."""
    from stager.publishing.draft import checked_tags

    options = Options(ListDatasetsOptions, keywords)
    wanted = checked_tags(options.tags).items()
    async with _opened(options) as (_, catalog):
        versions, aliases = await catalog.all(name), await catalog.aliases(name)
    tagged = (each for each in versions if wanted <= each.record.tags.items())
    return [catalog.describe(each, aliases.get(each[:2], ())) for each in tagged]


async def show_dataset(dataset: str, **keywords: Unpack[CatalogOptions]) -> "stager.DatasetVersion":
    """Describe `NAME:3`, or the latest version for `NAME:latest` and `NAME`."""
    from stager.sources.registry import Reference

    async with _opened(Options(CatalogOptions, keywords)) as (_, catalog):
        version, aliases = await catalog.find(Reference.parse(dataset)), {}
        with contextlib.suppress(CredentialError):  # it may read, and not list
            aliases = await catalog.aliases(version.name)
        return catalog.describe(version, aliases.get(version[:2], ()))


async def diff_datasets(
    old: Place, new: Place, **keywords: Unpack[CatalogOptions]
) -> "stager.Difference":
    """The files that differ between two versions or manifests, and those that were relabelled.

    Only their manifests and labels files are read.
    """
    from stager.publishing.diff import compare_datasets
    from stager.sources.session import Session

    options = Options(CatalogOptions, keywords)
    async with deadline(options.timeout), Session(options) as session:
        return await compare_datasets(session, old, new)


async def delete_dataset(dataset: str, **keywords: Unpack[DeleteOptions]) -> "stager.Deletion":
    """Delete `NAME:3`, without asking. Its number is never used again, and `gc` frees its bytes."""
    from stager.publishing.editing import delete_version

    options = Options(DeleteOptions, keywords)
    async with _opened(options) as (session, catalog):
        writer = None if options.dry_run else _writer(session, catalog)
        return await delete_version(catalog, writer, dataset)


async def gc_datasets(**keywords: Unpack[GcOptions]) -> "stager.GcReport":
    """Delete, without asking, the stored files, packs and manifests that no version needs."""
    from stager.publishing.gc import Collector

    options = Options(GcOptions, keywords)
    async with _opened(options) as (session, catalog):
        writer = None if options.dry_run else _writer(session, catalog)
        collector = Collector(catalog, writer, options.older_than)
        async with reporting(options.progress, collector.progress):
            return await collector.run()


async def alias_dataset(
    dataset: str, alias: str, **keywords: Unpack[AliasOptions]
) -> "stager.Alias":
    """Make `NAME:alias` stand for the version `dataset`, wherever it pointed before."""
    from stager.publishing.editing import move_alias

    options = Options(AliasOptions, keywords)
    async with _opened(options) as (session, catalog):
        writer = _writer(session, catalog)
        return await move_alias(catalog, writer, dataset, alias, remove=options.remove)


# Setting up and watching a node


async def hook(config: Place, **keywords: Unpack[HookOptions]) -> "stager.HookReport":
    """Download or mount every dataset of a TOML config, as at a node's start-up.

    Files that fail are in the report. What ends a whole dataset raises a `StagerError` once the
    others are done, with the report as its `report`. With `check`, it only finds out whether the
    config would work here. With `supervise`, a hook that succeeds does not return.
    """
    from stager.node.checking import check_hook
    from stager.node.config import read_config
    from stager.node.hook import run_hook, supervise
    from stager.node.hook_report import refuse_foreign_files
    from stager.node.refusals import recording_refused_hook

    async with recording_refused_hook(config, check=bool(keywords.get("check"))):
        options = Options(HookOptions, keywords)
        read = read_config(config)
        refuse_foreign_files(read.settings)
    if options.check:
        return await check_hook(read, options.timeout)
    report = await run_hook(read, options.timeout, options.progress)
    if options.supervise and report.ready:
        await supervise(read, report, options.timeout)
    return report


async def wait(dest: Place | Sequence[Place], **keywords: Unpack[WaitOptions]) -> "stager.Ready":
    """Return once `dest` is ready, or raise the error of the run that failed to stage it.

    `dest` is a folder, a hook's config, or a list of these. The result describes the first folder,
    and its `datasets` every one. With `for_source`, a folder that holds anything else is not ready.
    When `timeout` passes it raises `UnavailableError`; 0 looks once.
    """
    from stager.node.waiting import wait_until_ready

    options = Options(WaitOptions, keywords)
    places = [dest] if isinstance(dest, str) or not isinstance(dest, Sequence) else dest
    return await wait_until_ready(places, options)


async def recipe(kind: str, config: Place, **keywords: Unpack[RecipeOptions]) -> "stager.Recipe":
    """What runs a config's hook under systemd, cloud-init, kubernetes, slurm or azureml."""
    from stager.node.config import read_config
    from stager.node.recipes import make_recipe

    return make_recipe(kind, read_config(config), Options(RecipeOptions, keywords))


async def doctor(
    source: Place | None = None, **keywords: Unpack[DoctorOptions]
) -> "stager.DoctorReport":
    """Check what this machine needs in order to stage `source`, and give the fix for each failure.

    A check that fails raises nothing: it is in the report, which has the `exit_code`.
    """
    from stager.diagnostics.doctor import Checkup
    from stager.sources.session import Session

    options = Options(DoctorOptions, keywords)
    async with Session(options) as session:
        return await Checkup(session, options).run(source)


async def status(**keywords: Unpack[CacheDirOptions]) -> "stager.NodeStatus":
    """This node's downloads, uploads, mounts and caches. It makes no request to storage.

    The result's `as_prometheus()` gives what `stager status --prometheus` prints.
    """
    from stager.cache.contents import cache_dir_at
    from stager.node.status import node_status

    return await node_status(cache_dir_at(Options(CacheDirOptions, keywords).cache_dir))


async def list_cache(**keywords: Unpack[CacheDirOptions]) -> "stager.CacheReport":
    """How much the cache holds, and how much of that could be freed."""
    from stager.cache.contents import cache_dir_at
    from stager.cache.usage import describe

    return await in_thread(describe, cache_dir_at(Options(CacheDirOptions, keywords).cache_dir))


async def clean_cache(**keywords: Unpack[CacheOptions]) -> "stager.CacheReport":
    """Remove the cache's files that nothing is using.

    With `cache_size`, only what is over that size is removed.
    """
    from stager.cache.contents import cache_dir_at
    from stager.cache.usage import clean

    options = Options(CacheOptions, keywords)
    return await in_thread(clean, cache_dir_at(options.cache_dir), options.cache_size)


# Measuring


async def bench(
    source: Place | None = None, **keywords: Unpack[BenchOptions]
) -> "stager.BenchReport":
    """Measure what this machine gets from `source`, and name what holds it back.

    It runs for about `seconds` and reads at most `max_bytes`. The disk that is tried is that of
    the folder `dest`, where nothing is left behind. With `simulate`, the simulator is the source.
    """
    from stager.diagnostics.bench import measure

    return await measure(source, Options(BenchOptions, keywords))


async def demo(**keywords: Unpack[ProgressOptions]) -> "stager.DemoReport":
    """Stage 1,600 of 300,000 photos from a throttling simulator, and check every byte.

    Then it packs them, and stages them again. It needs no account, and works in a
    temporary folder that it removes.
    """
    from stager.diagnostics.demo import run_demo

    progress = Options(ProgressOptions, keywords).progress
    return await run_demo(partial(download, progress=progress), partial(publish, progress=False))


def _writer(session: "Session", catalog: "Catalog") -> "Writer":
    writer = catalog.store.open_writer(catalog.engine.call)
    session.push_async_callback(writer.close)
    return writer


@contextlib.asynccontextmanager
async def _opened(options: Options) -> AsyncIterator[tuple["Session", "Catalog"]]:
    from stager.engine.engine import Engine
    from stager.sources.session import Session

    async with deadline(options.timeout), Session(options) as session:
        yield session, await session.open_catalog(Engine(session.limiter))


__all__ = [
    listing_keywords(function).__name__
    for name, function in list(globals().items())
    if isinstance(function, FunctionType) and function.__module__ == __name__ and name[0] != "_"
]

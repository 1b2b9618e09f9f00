"""`publish`, `register`, and the functions of `stager datasets`."""

import contextlib
from collections.abc import AsyncIterator
from typing import Unpack

from stager.engine.engine import Engine
from stager.errors import CredentialError
from stager.files import Place
from stager.options import (
    AliasOptions,
    CatalogOptions,
    DeleteOptions,
    GcOptions,
    ListDatasetsOptions,
    Options,
    PublishOptions,
    RegisterOptions,
)
from stager.progress import reporting
from stager.publishing.diff import Difference, compare_datasets
from stager.publishing.editing import Alias, Deletion, delete_version, move_alias
from stager.publishing.gc import Collector, GcReport
from stager.publishing.versions import Publication, checked_tags, publish_source, register_source
from stager.sources.catalog import Catalog, DatasetVersion
from stager.sources.registry import Reference
from stager.sources.session import Session
from stager.storage.base import Writer
from stager.threads import deadline


async def publish(source: Place, name: str, **keywords: Unpack[PublishOptions]) -> Publication:
    """Store the selected files of `source` as the next version of `name`.

    Only content that the dataset lacks is sent. With `pack`, small files go into packs, of which
    one request fetches hundreds. If the latest version has the same files, it is returned and none
    is made. With `azureml`, the version also becomes an AzureML data asset. With `onto`, it also
    has the other files of that version, which must still be the latest.
    """
    return await publish_source(source, name, Options(PublishOptions, keywords))


async def register(source: Place, name: str, **keywords: Unpack[RegisterOptions]) -> Publication:
    """Make the selected files of `source` the next version of `name`, without copying them.

    A list file given as `files` is kept with the version. If any selected file cannot be found,
    no version is made. `name_template` is what `download` calls `name`.
    """
    return await register_source(source, name, Options(RegisterOptions, keywords))


async def list_datasets(
    name: str | None = None, **keywords: Unpack[ListDatasetsOptions]
) -> list[DatasetVersion]:
    """The versions of one dataset or of all, by name and number, that have all of `tags`."""
    options = Options(ListDatasetsOptions, keywords)
    wanted = checked_tags(options.tags).items()
    async with _opened(options) as (_, catalog):
        versions, aliases = await catalog.all(name), await catalog.aliases(name)
    tagged = (each for each in versions if wanted <= each.record.tags.items())
    return [catalog.describe(each, aliases.get(each[:2], ())) for each in tagged]


async def show_dataset(dataset: str, **keywords: Unpack[CatalogOptions]) -> DatasetVersion:
    """Describe `NAME:3`, or the latest version for `NAME:latest` and `NAME`."""
    async with _opened(Options(CatalogOptions, keywords)) as (_, catalog):
        version, aliases = await catalog.find(Reference.parse(dataset)), {}
        with contextlib.suppress(CredentialError):  # it may read, and not list
            aliases = await catalog.aliases(version.name)
        return catalog.describe(version, aliases.get(version[:2], ()))


async def diff_datasets(old: Place, new: Place, **keywords: Unpack[CatalogOptions]) -> Difference:
    """The files that differ between two versions or manifests, and those that were relabelled.

    Only their manifests and labels files are read.
    """
    options = Options(CatalogOptions, keywords)
    async with deadline(options.timeout), Session(options) as session:
        return await compare_datasets(session, old, new)


async def delete_dataset(dataset: str, **keywords: Unpack[DeleteOptions]) -> Deletion:
    """Delete `NAME:3`, without asking. Its number is never used again, and `gc` frees its bytes."""
    options = Options(DeleteOptions, keywords)
    async with _opened(options) as (session, catalog):
        writer = None if options.dry_run else _writer(session, catalog)
        return await delete_version(catalog, writer, dataset)


async def gc_datasets(**keywords: Unpack[GcOptions]) -> GcReport:
    """Delete, without asking, the stored files, packs and manifests that no version needs."""
    options = Options(GcOptions, keywords)
    async with _opened(options) as (session, catalog):
        writer = None if options.dry_run else _writer(session, catalog)
        collector = Collector(catalog, writer, options.older_than)
        async with reporting(options.progress, collector.progress):
            return await collector.run()


async def alias_dataset(dataset: str, alias: str, **keywords: Unpack[AliasOptions]) -> Alias:
    """Make `NAME:alias` stand for the version `dataset`, wherever it pointed before."""
    options = Options(AliasOptions, keywords)
    async with _opened(options) as (session, catalog):
        writer = _writer(session, catalog)
        return await move_alias(catalog, writer, dataset, alias, remove=options.remove)


def _writer(session: Session, catalog: Catalog) -> Writer:
    writer = catalog.store.open_writer(catalog.engine.call)
    session.push_async_callback(writer.close)
    return writer


@contextlib.asynccontextmanager
async def _opened(options: Options) -> AsyncIterator[tuple[Session, Catalog]]:
    async with deadline(options.timeout), Session(options) as session:
        yield session, await session.open_catalog(Engine(session.gate))

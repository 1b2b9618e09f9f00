"""From what SOURCE and the selection flags say to a subset."""

import os
from dataclasses import replace
from functools import partial

from stager.engine.engine import Engine
from stager.errors import CredentialError, UsageError
from stager.files import Place
from stager.lists import Account
from stager.options import ListFiles, Options, place_text, selection_of
from stager.progress import log
from stager.selection.manifest_file import Manifest
from stager.sources.azureml.urls import is_asset, parse_asset
from stager.sources.name_lists import ExactNames
from stager.sources.open_lists import KeepLists, list_base, open_names
from stager.sources.patterns import ResolvedSource, resolve_source
from stager.sources.registry import Reference, is_reference, objects_folder
from stager.sources.request import Address, Source
from stager.sources.session import FSSPEC_CACHES, Session
from stager.sources.staged import staged_top
from stager.sources.subset import ListedSubset, NamedSubset, PinnedSubset, Subset
from stager.storage.base import Store
from stager.storage.filesystem import FilesystemStore
from stager.storage.urls import scheme_of
from stager.threads import in_thread


async def open_subset(
    session: Session,
    source: Place,
    options: Options,
    engine: Engine | None = None,
    *,
    keep_list: KeepLists | None = None,
    pinned: tuple[Manifest, Address, str | None] | None = None,
) -> Subset:
    """What SOURCE and the selection mean. No file of it is fetched yet.

    `keep_list` is handed the list files, and gives those to read in their place.
    `pinned` is what SOURCE stands for, where the caller has worked that out.
    """
    engine, selection = engine or Engine(session.limiter), selection_of(options)
    text = await session.resolve_asset(_without_caches(session, place_text(source, "SOURCE")))
    if pinned := pinned or await _open_pinned(session, text, engine):
        manifest, address, dataset = pinned
        found = ResolvedSource(text, await session.open_store(address), selection)
    else:
        has_list = options.files is not None
        found = await resolve_source(
            text, selection, has_list, engine, partial(_open_unpinned, session)
        )
        manifest, address, dataset = None, Address(found.folder), None
    store, file = found.store, found.file
    resolved = Source(
        url=store.url,
        local_path=store.local_path,
        file=file.path if file else None,
        # In full, since another process may have another working folder.
        address=Address(store.local_path) if store.local_path else address,
        dataset=dataset,
        manifest=manifest.info if manifest else None,
    )
    base = list_base(session, store.url, found.folder)
    base = replace(base, strip_prefix=options.strip_prefix or "")
    names = ExactNames([file]) if file else await open_names(session, options, engine, keep_list)
    if names is not None:
        session.push(partial(_mention_own_sas, names.account))
    kind = PinnedSubset if manifest else NamedSubset if names else ListedSubset
    subset = kind(resolved, engine, store, base, found.selection, manifest, names)
    subset.lister = found.lister or subset.lister
    if subset.staged:
        subset.staged.dests = session.dests
    subset.moving_name = moving_name(source, options.files, session.registry_given)
    log.info("%s", subset)
    return subset


def _without_caches(session: Session, source: str) -> str:
    """fsspec's hide a blob's version, checksum and encoding, and leave copies behind."""
    if (bare := FSSPEC_CACHES.sub("", source)) == source or "::" in bare:
        return source
    if session.is_in_storage(bare):
        return bare
    if scheme_of(bare) in ("http", "https"):
        raise UsageError(
            "A web folder cannot be SOURCE, since its pages do not tell reliably which files "
            "it has. Copy them first, or give an archive, as in zip://::https://HOST/a.zip."
        )
    return source


async def _open_unpinned(session: Session, url: str) -> Store:
    store = await session.open_url(url)
    if isinstance(store, FilesystemStore) and store.local_path:
        # In a staged folder the times are stager's own, and --switch moves every ctime.
        top = await in_thread(staged_top, os.path.realpath(store.local_path))
        store.is_unpinned = top is None
    return store


async def _open_pinned(
    session: Session, text: str, engine: Engine
) -> tuple[Manifest, Address, str | None] | None:
    """If `text` names a manifest or a version: that, where its files lie, and its NAME:3."""
    if not session.is_version(text):
        if (manifest := await session.open_manifest(text, engine)) is None:
            return None
        named_in = text if session.is_in_storage(text) else None
        return manifest, Address(manifest.info.source, trusted=False, named_in=named_in), None
    from stager.sources.catalog import labels_manifest

    reference, catalog = Reference.parse(text), await session.open_catalog(engine)
    version = await catalog.find(reference)
    if reference.labels:
        address = Address(session.registry, folder=objects_folder(version.name))
        return labels_manifest(catalog, version), address, f"{version}/labels"
    # The manifest's own source is where the registry was then; it may have been copied since.
    if version.record.keeps_bytes:
        address = Address(session.registry, folder=version.record.source)
    else:
        named_in = session.registry if catalog.store.local_path is None else None
        address = Address(version.record.source, trusted=False, named_in=named_in)
    return await session.open_manifest_of(catalog, version), address, str(version)


def moving_name(source: Place, files: object, registry: object) -> str | None:
    """The first of SOURCE and the lists that names a version without its number."""
    for place in (source, *(files if isinstance(files, ListFiles) else [files])):
        text = os.fspath(place) if isinstance(place, str | os.PathLike) else ""
        if is_asset(text):
            if parse_asset(text)[1] is None:
                return text
        elif is_reference(text, registry) and not Reference.parse(text).version.isdecimal():
            return text
    return None


def _mention_own_sas(account: Account, _kind: object, error: object, _traceback: object) -> None:
    if isinstance(error, CredentialError) and account.has_sas:
        raise CredentialError(
            f"{error} The SAS on each of the list's URLs is ignored: only SOURCE's credential "
            "is used."
        ) from None

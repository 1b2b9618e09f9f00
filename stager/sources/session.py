"""Opens what a command reads, under one pacer, and closes it all again."""

import contextlib
import fcntl
import os
import re
import sys
import tempfile
import weakref
from collections.abc import Awaitable, Callable, Sized
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, BinaryIO, Self

from stager.engine.engine import Engine
from stager.engine.limiter import Limiter, Limits
from stager.engine.pacer import Pacer
from stager.errors import CredentialError, UsageError
from stager.files import Place, present_path
from stager.linux import allow_most_open_files
from stager.lists import Account, ListBase, Part, Query, refuse_order_of_set
from stager.options import ListFiles, Options, place_text, query_of, selection_of
from stager.progress import log
from stager.redaction import redact
from stager.selection.manifest_file import Manifest
from stager.selection.manifest_format import looks_like_manifest
from stager.sources.azureml.urls import (
    DATASTORE_SCHEMES,
    CellLocator,
    Workspace,
    is_asset,
    parse_asset,
)
from stager.sources.name_lists import (
    ExactNames,
    GivenNames,
    ListedNames,
    ManifestNames,
    NameList,
    SpooledNames,
    closed_part,
    local_parts,
    open_part,
    rereadable,
    until_written,
)
from stager.sources.patterns import ResolvedSource, resolve_source
from stager.sources.registry import REGISTRY_VARIABLE, Reference, is_reference, objects_folder
from stager.sources.remote_files import copy_blob, copy_parts
from stager.sources.request import Address, Source
from stager.sources.staged import current_parts, staged_top
from stager.sources.subset import ListedSubset, NamedSubset, PinnedSubset, Subset
from stager.storage.access import Access
from stager.storage.base import Credential, RequestError, Store
from stager.storage.blob import BlobStore
from stager.storage.filesystem import FilesystemStore, copy_file, relative_to
from stager.storage.settings import Settings
from stager.storage.urls import BLOB_SCHEMES, Location, parse_location, scheme_of
from stager.threads import in_thread

if TYPE_CHECKING:
    from stager.sources.azureml.workspaces import Workspaces
    from stager.sources.catalog import Catalog, Version
    from stager.storage.chained import Chain

MANIFEST_SUFFIX = ".stager"
_CACHES = re.compile(r"^(?:(?:simple|file|block)cache(?:://)?::)+")
_OPEN: "weakref.WeakSet[Session]" = weakref.WeakSet()
KeepLists = Callable[[list[Part], Query], Awaitable[list[Part]]]


class Session(contextlib.AsyncExitStack):
    def __init__(self, options: Options) -> None:
        """It takes the connection options."""
        super().__init__()
        if len(_OPEN) > 1:  # each counts on most of the usual 1,024 files
            allow_most_open_files()
        _OPEN.add(self)
        self.callback(_OPEN.discard, self)
        self.limiter = Limiter(Pacer())
        self.limiter.limit(Limits(options.concurrency, options.max_requests, options.max_bandwidth))
        self._registry = options.registry or os.environ.get(REGISTRY_VARIABLE, "").strip()
        self._access = Access(
            options.storage_options, options.sas_file, self._registry, options.secrets
        )
        self._workspaces: Workspaces | None = None
        self.dests: set[str] = set()  # the real paths of the folders that its own runs fill

    async def __aenter__(self) -> Self:
        return self

    @property
    def settings(self) -> Settings:
        return self._access.settings

    @property
    def has_registry(self) -> bool:
        return bool(self._registry)

    @property
    def registry(self) -> str:
        """The registry's address, as the user gave it."""
        if not self._registry:
            raise UsageError(
                "No registry is set. Give --registry, or set STAGER_REGISTRY, to a folder or a "
                "URL such as https://ACCOUNT.blob.core.windows.net/CONTAINER/registry."
            )
        return place_text(self._registry, "--registry")

    def workspaces(self) -> "Workspaces":
        if self._workspaces is None:
            from stager.sources.azureml.workspaces import Workspaces

            self._workspaces = Workspaces(self.settings, self._access.secrets)
            self.push_async_callback(self._workspaces.close)
        return self._workspaces

    async def open_subset(
        self,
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
        engine, selection = engine or Engine(self.limiter), selection_of(options)
        text = await self._resolve_asset(self._without_caches(place_text(source, "SOURCE")))
        if pinned := pinned or await self._open_pinned(text, engine):
            manifest, address, dataset = pinned
            found = ResolvedSource(text, await self.open_store(address), selection)
        else:
            has_list = options.files is not None
            found = await resolve_source(text, selection, has_list, engine, self._open_unpinned)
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
        base = self.list_base(store.url, found.folder)
        base = replace(base, strip_prefix=options.strip_prefix or "")
        names = ExactNames([file]) if file else await self.open_names(options, engine, keep_list)
        if names is not None:
            self.push(partial(_mention_own_sas, names.account))
        kind = PinnedSubset if manifest else NamedSubset if names else ListedSubset
        subset = kind(resolved, engine, store, base, found.selection, manifest, names)
        subset.lister = found.lister or subset.lister
        if subset.staged:
            subset.staged.dests = self.dests
        subset.moving_name = moving_name(source, options.files, self._registry)
        log.info("%s", subset)
        return subset

    def _without_caches(self, source: str) -> str:
        """fsspec's hide a blob's version, checksum and encoding, and leave copies behind."""
        if (bare := _CACHES.sub("", source)) == source or "::" in bare:
            return source
        if self._is_in_storage(bare):
            return bare
        if scheme_of(bare) in ("http", "https"):
            raise UsageError(
                "A web folder cannot be SOURCE, since its pages do not tell reliably which files "
                "it has. Copy them first, or give an archive, as in zip://::https://HOST/a.zip."
            )
        return source

    # Stores and single files

    async def open_store(self, address: Address) -> Store:
        if address.named_in is not None:
            await self._open_url(address.named_in)  # which learns its credential
        store = await self._open_url(address.url, trusted=address.trusted)
        return self._closing(store.subfolder(address.folder)) if address.folder else store

    async def _open_unpinned(self, url: str) -> Store:
        store = await self._open_url(url)
        if isinstance(store, FilesystemStore) and store.local_path:
            # In a staged folder the times are stager's own, and --switch moves every ctime.
            top = await in_thread(staged_top, os.path.realpath(store.local_path))
            store.is_unpinned = top is None
        return store

    async def _open_url(self, url: str, *, trusted: bool = True) -> Store:
        if scheme_of(url) in (*BLOB_SCHEMES, *DATASTORE_SCHEMES):
            return self._closing(BlobStore(*await self._locate(url, trusted=trusted)))
        if chain := await self._open_chain(url, trusted=trusted):
            store = await in_thread(FilesystemStore, chain.url, chain.options, chain.label)
            return self._closing(store)
        if _is_path(url) and not os.path.isdir(url := present_path(url)):
            raise UsageError(
                f"{redact(url)!r} is not a folder, a file or a URL. A container is written "
                "as https://ACCOUNT.blob.core.windows.net/CONTAINER or az://CONTAINER, and a "
                "registered dataset as NAME:3 or NAME:latest."
                + (" After ::, write a local file as file:///PATH." if "::" in url else "")
            )
        if not trusted and "::" in url and re.search(r"(?i)(^|::)(az|abfss?|adl)(:|$)", url):
            # adlfs would send the environment's credentials to whatever account is named there.
            raise UsageError(
                f"The source {redact(url)!r} has Blob storage inside a chain. If you trust it, "
                "give that URL itself as SOURCE."
            )
        return self._closing(FilesystemStore(url, self._access.storage_options if trusted else {}))

    async def _locate(self, url: str, *, trusted: bool = True) -> tuple[Location, Credential]:
        if scheme_of(url) in DATASTORE_SCHEMES:
            # AzureML names the location, and the user has not seen it.
            location, own = await self.workspaces().locate(url)
            return location, self._access.credential(location, trusted=False, own=own)
        location = parse_location(url, self.settings.endpoint)
        return location, self._access.credential(location, trusted=trusted)

    async def _open_chain(self, url: str, *, trusted: bool = True) -> "Chain | None":
        """None unless `url` is an fsspec chain that ends in Blob storage."""
        outer, _, last = url.rpartition("::")
        if not outer or not self._is_in_storage(last):
            return None
        from stager.storage.chained import Chain

        location, credential = await self._locate(last.removesuffix("/"), trusted=trusted)
        store = self._closing(BlobStore(location, credential))
        chain = Chain(outer, location, store, self._access.storage_options if trusted else {})
        self.push_async_callback(chain.close)
        await chain.pin(Engine(self.limiter).call)
        return chain

    async def _open_container(self, url: str) -> tuple[Store, str]:
        """The container of a URL in storage, and the URL's path in it."""
        location, credential = await self._locate(url)
        return self._closing(BlobStore(replace(location, path=""), credential)), location.path

    async def open_file(self, place: str, engine: Engine) -> BinaryIO:
        """A local file, or a private copy of the one at a URL."""
        place = await self._resolve_asset(place, as_list=True)
        if _is_path(place):
            try:
                return self.enter_context(open(place, "rb"))
            except (OSError, ValueError) as error:
                why = getattr(error, "strerror", error)
                raise UsageError(f"Cannot read {redact(place)}: {why}. Check the path.") from None
        copy = self._scratch_file()
        if self._is_in_storage(uncached := _CACHES.sub("", place)):
            place = uncached
            await copy_blob(engine, *await self._open_container(place), copy)
        else:
            chain = await self._open_chain(place)
            url, options = (chain.url, chain.options) if chain else (place, {})
            label = chain.label if chain else redact(place)
            try:
                await engine.call(in_thread, copy_file, url, options, label, copy)
            except RequestError as error:
                raise error.ending(f"read {label}") from None
        copy.seek(0)
        return copy

    async def _resolve_asset(self, place: str, *, as_list: bool = False) -> str:
        """The URL of an AzureML data asset. Anything else is returned as it is."""
        if not is_asset(place):
            return place
        return await self.workspaces().asset_url(place, as_list=as_list)

    def _is_in_storage(self, url: str) -> bool:
        return scheme_of(url) in DATASTORE_SCHEMES or self._access.is_blob(url)

    def _closing(self, store: Store) -> Store:
        self.push_async_callback(store.close)
        return store

    def _scratch_file(self) -> BinaryIO:
        return self.enter_context(tempfile.TemporaryFile())

    # Manifests and registered versions

    def is_version(self, text: str) -> bool:
        return _is_path(text) and is_reference(text, self._registry)

    async def open_catalog(self, engine: Engine) -> "Catalog":
        from stager.sources.catalog import Catalog

        url = self.registry
        if not _is_path(url):
            return Catalog(engine, await self._open_url(url))
        if "?" in url or (os.path.exists(url) and not os.path.isdir(url)):
            raise UsageError("The registry must be a folder, or a URL with its https:// or az://.")
        return Catalog(engine, self._closing(FilesystemStore(url, {})))  # it need not exist yet

    async def open_manifest_of(self, catalog: "Catalog", version: "Version") -> Manifest:
        from stager.sources.catalog import fetch_manifest

        return await fetch_manifest(catalog, version, self._scratch_file())

    async def open_manifest(self, source: str, engine: Engine) -> Manifest | None:
        """None if `source` is not the path or URL of one."""
        if not _is_manifest(source):
            return None
        return Manifest(await self.open_file(source, engine), redact(source))

    async def _open_pinned(
        self, text: str, engine: Engine
    ) -> tuple[Manifest, Address, str | None] | None:
        """If `text` names a manifest or a version: that, where its files lie, and its NAME:3."""
        if not self.is_version(text):
            if (manifest := await self.open_manifest(text, engine)) is None:
                return None
            named_in = text if self._is_in_storage(text) else None
            return manifest, Address(manifest.info.source, trusted=False, named_in=named_in), None
        from stager.sources.catalog import labels_manifest

        reference, catalog = Reference.parse(text), await self.open_catalog(engine)
        version = await catalog.find(reference)
        if reference.labels:
            address = Address(self.registry, folder=objects_folder(version.name))
            return labels_manifest(catalog, version), address, f"{version}/labels"
        # The manifest's own source is where the registry was then; it may have been copied since.
        if version.record.keeps_bytes:
            address = Address(self.registry, folder=version.record.source)
        else:
            named_in = self.registry if catalog.store.local_path is None else None
            address = Address(version.record.source, trusted=False, named_in=named_in)
        return await self.open_manifest_of(catalog, version), address, str(version)

    # Lists of names

    async def open_names(
        self, options: Options, engine: Engine, keep: KeepLists | None = None
    ) -> NameList | None:
        files, query = options.files, query_of(options)
        if files is None or isinstance(files, ExactNames):
            return files
        if isinstance(files, str | os.PathLike):
            files = ListFiles(files)
        is_split = selection_of(options).nodes > 1  # so the nodes must be able to compare lists
        if not isinstance(files, ListFiles):
            if is_split and not options.stable_shards:
                refuse_order_of_set(files)
            if is_split and not isinstance(files, Sized) and options.take is None:  # it may not end
                files = await in_thread(SpooledNames, files)
            return GivenNames(files, query)
        places = [os.fspath(place) for place in files]
        is_as_stored = not (query.names or query.strip_prefix or query.where or files.labels)
        if len(places) == 1 and self.is_version(places[0]) and is_as_stored:
            return await self._names_of_version(places[0], engine)
        found = [await self._list_parts(place, engine, is_split) for place in places]
        parts = [part for some, _ in found for part in some]
        if is_split:
            parts = [await in_thread(rereadable, part, self._scratch_file) for part in parts]
        names = ListedNames(await keep(parts, query) if keep else parts, query, files.labels)
        names.has_listed_parts = any(is_listed for _, is_listed in found)
        return names

    async def _list_parts(
        self, place: str, engine: Engine, is_split: bool
    ) -> tuple[list[Part], bool]:
        """The list files that `place` stands for, and whether it is a folder or a glob."""
        place = await self._resolve_asset(place, as_list=True)
        if place == "-":
            is_readable = fcntl.fcntl(sys.stdin, fcntl.F_GETFL) & os.O_ACCMODE != os.O_WRONLY
            await until_written(["/dev/stdin"] if is_readable else [])
            # Unbuffered: a thread left waiting in it must hold no lock when the process ends.
            stdin = open(sys.stdin.fileno(), "rb", buffering=0, closefd=False)  # noqa: SIM115
            return [open_part(place, stdin)], False
        if self.is_version(place):
            names, file = await self._names_of_version(place, engine), self._scratch_file()
            await in_thread(names.write, file)
            return [open_part(f"{place}.jsonl", file)], False
        if _is_path(place) and (paths := await in_thread(local_parts, place)):
            paths = await in_thread(partial(current_parts, paths, self.dests, is_split=is_split))
            await until_written(paths)
            return [closed_part(path, path) for path in paths], True
        await until_written([place])
        try:
            return [open_part(redact(place), await self.open_file(place, engine))], False
        except UsageError:
            if self._is_in_storage(place):
                folder = self.enter_context(tempfile.TemporaryDirectory(prefix="stager-"))
                if parts := await copy_parts(engine, *await self._open_container(place), folder):
                    return parts, True
            raise

    async def _names_of_version(self, text: str, engine: Engine) -> ManifestNames:
        reference, catalog = Reference.parse(text), await self.open_catalog(engine)
        if reference.labels:
            raise UsageError(
                "For the names of a version, give --files NAME:VERSION, without /labels. For its "
                "labels too, download NAME:VERSION/labels, and give that file."
            )
        return ManifestNames(await self.open_manifest_of(catalog, await catalog.find(reference)))

    def list_base(self, store_url: str, source: str) -> ListBase:
        if scheme_of(store_url) not in BLOB_SCHEMES:
            return ListBase(locate=partial(relative_to, store_url))
        location = parse_location(store_url, None)
        locate = CellLocator(location, source, self._container_of)
        self.callback(locate.close)
        return ListBase(location.container, location.prefix, locate)

    async def _container_of(self, workspace: Workspace | None, datastore: str) -> Location:
        return await self.workspaces().container(workspace, datastore)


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


def _is_manifest(place: str) -> bool:
    if scheme_of(place):
        return place.partition("?")[0].endswith(MANIFEST_SUFFIX)
    if not os.path.isfile(place):
        return False
    try:
        with open(place, "rb") as file:
            return place.endswith(MANIFEST_SUFFIX) or looks_like_manifest(file.read(512))
    except OSError:
        return True  # opening it as one says what is wrong


def _is_path(place: str) -> bool:
    return not scheme_of(place.rpartition("::")[2])

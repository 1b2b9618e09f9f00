"""Opens the stores and files that a command reads, under one pacer, and closes them again."""

import contextlib
import os
import re
import tempfile
import weakref
from dataclasses import replace
from typing import TYPE_CHECKING, BinaryIO, Self

from stager.engine.engine import Engine
from stager.engine.limiter import Limiter, Limits
from stager.engine.pacer import Pacer
from stager.errors import UsageError
from stager.files import present_path
from stager.linux import allow_most_open_files
from stager.options import Options, place_text
from stager.redaction import redact
from stager.selection.manifest_file import Manifest
from stager.selection.manifest_format import looks_like_manifest
from stager.sources.azureml.urls import DATASTORE_SCHEMES, is_asset
from stager.sources.registry import REGISTRY_VARIABLE, is_reference
from stager.sources.remote_files import copy_blob
from stager.sources.request import Address
from stager.storage.access import Access
from stager.storage.base import Credential, RequestError, Store
from stager.storage.blob import BlobStore
from stager.storage.filesystem import FilesystemStore, copy_file
from stager.storage.settings import Settings
from stager.storage.urls import BLOB_SCHEMES, Location, parse_location, scheme_of
from stager.threads import in_thread

if TYPE_CHECKING:
    from stager.sources.azureml.workspaces import Workspaces
    from stager.sources.catalog import Catalog, Version
    from stager.storage.chained import Chain

MANIFEST_SUFFIX = ".stager"
FSSPEC_CACHES = re.compile(r"^(?:(?:simple|file|block)cache(?:://)?::)+")
_OPEN: "weakref.WeakSet[Session]" = weakref.WeakSet()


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
        self.registry_given = options.registry or os.environ.get(REGISTRY_VARIABLE, "").strip()
        self._access = Access(
            options.storage_options, options.sas_file, self.registry_given, options.secrets
        )
        self._workspaces: Workspaces | None = None
        self.dests: set[str] = set()  # the real paths of the folders that its own runs fill

    async def __aenter__(self) -> Self:
        return self

    @property
    def settings(self) -> Settings:
        return self._access.settings

    @property
    def registry(self) -> str:
        """The registry's address, as the user gave it."""
        if not self.registry_given:
            raise UsageError(
                "No registry is set. Give --registry, or set STAGER_REGISTRY, to a folder or a "
                "URL such as https://ACCOUNT.blob.core.windows.net/CONTAINER/registry."
            )
        return place_text(self.registry_given, "--registry")

    def workspaces(self) -> "Workspaces":
        if self._workspaces is None:
            from stager.sources.azureml.workspaces import Workspaces

            self._workspaces = Workspaces(self.settings, self._access.secrets)
            self.push_async_callback(self._workspaces.close)
        return self._workspaces

    # Stores and single files

    async def open_store(self, address: Address) -> Store:
        if address.named_in is not None:
            await self.open_url(address.named_in)  # which learns its credential
        store = await self.open_url(address.url, trusted=address.trusted)
        return self._closing(store.subfolder(address.folder)) if address.folder else store

    async def open_url(self, url: str, *, trusted: bool = True) -> Store:
        if scheme_of(url) in (*BLOB_SCHEMES, *DATASTORE_SCHEMES):
            return self._closing(BlobStore(*await self._locate(url, trusted=trusted)))
        if chain := await self._open_chain(url, trusted=trusted):
            store = await in_thread(FilesystemStore, chain.url, chain.options, chain.label)
            return self._closing(store)
        if is_path(url) and not os.path.isdir(url := present_path(url)):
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
        if not outer or not self.is_in_storage(last):
            return None
        from stager.storage.chained import Chain

        location, credential = await self._locate(last.removesuffix("/"), trusted=trusted)
        store = self._closing(BlobStore(location, credential))
        chain = Chain(outer, location, store, self._access.storage_options if trusted else {})
        self.push_async_callback(chain.close)
        await chain.pin(Engine(self.limiter).call)
        return chain

    async def open_container(self, url: str) -> tuple[Store, str]:
        """The container of a URL in storage, and the URL's path in it."""
        location, credential = await self._locate(url)
        return self._closing(BlobStore(replace(location, path=""), credential)), location.path

    async def open_file(self, place: str, engine: Engine) -> BinaryIO:
        """A local file, or a private copy of the one at a URL."""
        place = await self.resolve_asset(place, as_list=True)
        if is_path(place):
            try:
                return self.enter_context(open(place, "rb"))
            except (OSError, ValueError) as error:
                why = getattr(error, "strerror", error)
                raise UsageError(f"Cannot read {redact(place)}: {why}. Check the path.") from None
        copy = self.scratch_file()
        if self.is_in_storage(uncached := FSSPEC_CACHES.sub("", place)):
            place = uncached
            await copy_blob(engine, *await self.open_container(place), copy)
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

    async def resolve_asset(self, place: str, *, as_list: bool = False) -> str:
        """The URL of an AzureML data asset. Anything else is returned as it is."""
        if not is_asset(place):
            return place
        return await self.workspaces().asset_url(place, as_list=as_list)

    def is_in_storage(self, url: str) -> bool:
        return scheme_of(url) in DATASTORE_SCHEMES or self._access.is_blob(url)

    def _closing(self, store: Store) -> Store:
        self.push_async_callback(store.close)
        return store

    def scratch_file(self) -> BinaryIO:
        return self.enter_context(tempfile.TemporaryFile())

    # Manifests and registered versions

    def is_version(self, text: str) -> bool:
        return is_path(text) and is_reference(text, self.registry_given)

    async def open_catalog(self, engine: Engine) -> "Catalog":
        from stager.sources.catalog import Catalog

        url = self.registry
        if not is_path(url):
            return Catalog(engine, await self.open_url(url))
        if "?" in url or (os.path.exists(url) and not os.path.isdir(url)):
            raise UsageError("The registry must be a folder, or a URL with its https:// or az://.")
        return Catalog(engine, self._closing(FilesystemStore(url, {})))  # it need not exist yet

    async def open_manifest_of(self, catalog: "Catalog", version: "Version") -> Manifest:
        from stager.sources.catalog import fetch_manifest

        return await fetch_manifest(catalog, version, self.scratch_file())

    async def open_manifest(self, source: str, engine: Engine) -> Manifest | None:
        """None if `source` is not the path or URL of one."""
        if not _is_manifest(source):
            return None
        return Manifest(await self.open_file(source, engine), redact(source))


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


def is_path(place: str) -> bool:
    return not scheme_of(place.rpartition("::")[2])

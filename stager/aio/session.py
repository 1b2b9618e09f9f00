"""Opens what a command reads, under one pacer, and closes it all again."""

import contextlib
import os
import sys
from dataclasses import replace
from functools import partial
from typing import BinaryIO, Self

from stager.aio.options import ConnectionOptions, Place, SelectionOptions, positive, selection_of
from stager.engine.engine import Engine
from stager.engine.gate import Gate, affordable_concurrency
from stager.engine.pacer import DEFAULT_CONCURRENCY, Pacer
from stager.errors import UsageError
from stager.manifests.lists import ListBase
from stager.manifests.manifest_file import Manifest
from stager.sources.dataset import Dataset, ListedDataset, NamedDataset, Origin, PinnedDataset
from stager.sources.name_lists import GivenNames, ListFile, NameList
from stager.store.base import Store
from stager.store.blob import BlobStore
from stager.store.credentials import Credential, choose_credential
from stager.store.settings import Settings, read_settings
from stager.store.urls import BLOB_SCHEMES, Endpoint, Location, parse_location, redact, scheme_of
from stager.units import parse_size

MANIFEST_SUFFIX = ".stager"


class Session(contextlib.AsyncExitStack):
    def __init__(self, options: ConnectionOptions) -> None:
        super().__init__()
        concurrency, bandwidth = options.get("concurrency"), options.get("max_bandwidth")
        positive(concurrency, "--concurrency", whole=True)
        positive(options.get("max_requests"), "--max-requests")
        self.options = options
        self.gate = Gate(
            Pacer(
                affordable_concurrency(concurrency or DEFAULT_CONCURRENCY),
                options.get("max_requests"),
                None if bandwidth is None else parse_size(bandwidth, "--max-bandwidth"),
            )
        )
        self._storage_options = dict(options.get("storage_options") or {})
        self._credentials: dict[tuple[Endpoint, bool], Credential] = {}
        self._signed: list[Location] = []  # typed with a SAS, which serves their whole container

    async def __aenter__(self) -> Self:
        return self

    @property
    def settings(self) -> Settings:
        settings = read_settings(self._storage_options)
        sas_file = self.options.get("sas_file")
        return (
            replace(settings, sas_file=os.fspath(sas_file), login=False) if sas_file else settings
        )

    async def open_dataset(
        self, source: Place, options: SelectionOptions, engine: Engine | None = None
    ) -> Dataset:
        """What SOURCE and the selection mean. No blob is listed or fetched yet."""
        engine = engine or Engine(self.gate)
        selection = selection_of(options)
        text = _text(source, "SOURCE")
        manifest = await self._open_manifest(text, engine)
        url = manifest.info.source if manifest else text
        store = self.open_store(url, typed=manifest is None)
        origin = Origin(engine, store, _list_base(store))
        names = await self._open_names(options, engine)
        if manifest is not None:
            return PinnedDataset(origin, selection, manifest, names)
        if names is not None:
            return NamedDataset(origin, selection, names)
        return ListedDataset(origin, selection)

    def open_store(self, url: str, *, typed: bool = True) -> Store:
        """`typed` is false for a URL that came out of a file."""
        store: Store
        if scheme_of(url) in BLOB_SCHEMES:
            store = self._blob_store(parse_location(url, self.settings.endpoint), typed)
        else:
            from stager.store.filesystem import FilesystemStore

            if not scheme_of(url.rpartition("::")[2]) and not os.path.isdir(url):
                raise UsageError(
                    f"{redact(url)!r} is not a folder, a manifest or a URL. A container is written "
                    "as https://ACCOUNT.blob.core.windows.net/CONTAINER or az://CONTAINER."
                )
            store = FilesystemStore(url, self._storage_options if typed else {})
        self.push_async_callback(store.close)
        return store

    def _blob_store(self, location: Location, typed: bool) -> BlobStore:
        container = replace(location, path="")
        if location.sas and typed and "sr=b" not in location.sas.split("&"):
            self._signed.append(container)
        elif not location.sas and container in self._signed:
            location = replace(location, sas=self._signed[self._signed.index(container)].sas)
        if location.sas:
            return BlobStore(location, choose_credential(location, self.settings, typed=typed))
        key = location.endpoint, typed or (location.endpoint, True) in self._credentials
        if key not in self._credentials:  # shared, so that one token serves all
            self._credentials[key] = choose_credential(location, self.settings, typed=key[1])
        return BlobStore(location, self._credentials[key])

    async def open_file(self, place: str, engine: Engine) -> BinaryIO:
        """A local file, or a private copy of the one at a URL."""
        if not scheme_of(place.rpartition("::")[2]):
            try:
                return self.enter_context(open(place, "rb"))
            except (OSError, ValueError) as error:
                reason = getattr(error, "strerror", error)
                raise UsageError(f"Cannot read {place}: {reason}. Check the path.") from None
        from stager.sources import remote_files

        copy = self.enter_context(remote_files.scratch_file())
        if self._is_blob(place):
            location, name = parse_location(place, self.settings.endpoint).split()
            store = self._blob_store(location, typed=True)
            self.push_async_callback(store.close)
            await remote_files.copy_blob(engine, store, name, copy)
        else:
            await remote_files.copy_other(place, copy)
        copy.seek(0)
        return copy

    def _is_blob(self, url: str) -> bool:
        """Any web server may hold a list, and only storage gets credentials."""
        if scheme_of(url) not in ("http", "https"):
            return scheme_of(url) in BLOB_SCHEMES
        try:
            endpoint = parse_location(url, None).endpoint
        except UsageError:
            return False
        known = [self.settings.endpoint, *(location.endpoint for location in self._signed)]
        known += [endpoint for endpoint, _ in self._credentials]
        return endpoint.is_azure or endpoint in known or "sig=" in url

    async def _open_manifest(self, source: str, engine: Engine) -> Manifest | None:
        if scheme_of(source):
            if not source.partition("?")[0].endswith(MANIFEST_SUFFIX):
                return None
        elif not os.path.isfile(source):
            return None
        return Manifest(await self.open_file(source, engine), redact(source))

    async def _open_names(self, options: SelectionOptions, engine: Engine) -> NameList | None:
        files = options.get("files")
        if files is None:
            return None
        if not isinstance(files, str | os.PathLike):
            return GivenNames(files)
        place = _text(files, "--files")
        if place == "-":
            # Unbuffered: a thread left waiting in it must hold no lock when the process ends.
            stream = open(sys.stdin.fileno(), "rb", buffering=0, closefd=False)  # noqa: SIM115
            return ListFile(stream, place, options.get("column"))
        return ListFile(await self.open_file(place, engine), redact(place), options.get("column"))


def _text(place: Place, what: str) -> str:
    if not isinstance(place, str | os.PathLike) or not os.fspath(place):
        raise UsageError(f"{what} takes a path or a URL, not {place!r}.")
    return os.path.expanduser(place)


def _list_base(store: Store) -> ListBase:
    if not isinstance(store, BlobStore):
        from stager.store.filesystem import relative_to

        return ListBase(locate=partial(relative_to, store.url))
    location = replace(store.location, sas="")
    return ListBase(location.container, location.prefix, location.relative)

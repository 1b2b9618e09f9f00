"""AzureML for one session: datastores resolved once each, and data assets."""

import asyncio
import base64
import contextlib
import re
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import replace
from functools import cached_property, partial
from time import monotonic
from typing import Any, NamedTuple

from stager.engine.engine import Engine
from stager.engine.gate import Gate
from stager.engine.pacer import Pacer
from stager.errors import StagerError, UsageError
from stager.sources.azureml.rest import ManagementRest
from stager.sources.azureml.urls import (
    DATASTORE_SCHEMES,
    Workspace,
    ambient_workspace,
    parse_asset,
    parse_datastore_url,
)
from stager.storage.base import Cause, Credential, NotAuthenticatedError, RequestError
from stager.storage.settings import Settings
from stager.storage.shared_secrets import Secrets
from stager.storage.signers import Sas, SharedKey, Signer
from stager.storage.urls import Endpoint, Location, clean_sas, parse_location, redact, scheme_of

_DIGEST_PROPERTY = "stager.digest"
_CONTAINER_KEYS = {"AzureBlob": "containerName", "AzureDataLakeGen2": "filesystem"}
_RENEW_SECONDS = 20 * 60.0  # of the hour that a secret is asked for
_RETRY_SECONDS = 30.0


def container_of(name: str, datastore: Mapping[str, Any], default: Endpoint | None) -> Location:
    """`default` is the configured endpoint, which serves a datastore in its account."""
    kind, account = str(datastore.get("datastoreType")), datastore.get("accountName")
    suffix = datastore.get("endpoint") or "core.windows.net"
    if kind == "AzureFile":
        share = f"//{account}.file.{suffix}/{datastore.get('fileShareName')}"
        raise UsageError(
            f"The datastore {name} is a file share, which stager reads through its SMB mount. "
            f"Mount it, as with `sudo mount -t cifs {share} /mnt/{name} -o credentials=FILE`, and "
            f"use the folder /mnt/{name}/PATH in place of the URL. In a job, pass the URL as a "
            "uri_folder input with mode ro_mount, and use that input's path."
        )
    if kind not in _CONTAINER_KEYS:
        raise UsageError(
            f"The datastore {name} is of type {kind[:40]}. stager reads Blob and Data Lake Gen2 "
            "datastores; mount any other, and use the folder."
        )
    container = datastore.get(_CONTAINER_KEYS[kind])
    if not all(
        isinstance(part, str) and re.fullmatch(r"[\w$.-]+", part)
        for part in (account, suffix, container)
    ):
        raise UsageError(f"The datastore {name} names no valid account and container. Repair it.")
    return parse_location(f"wasbs://{container}@{account}.blob.{suffix}", default)


def has_secret(datastore: Mapping[str, Any]) -> bool:
    credentials = datastore.get("credentials")
    kind = credentials.get("credentialsType") if isinstance(credentials, dict) else None
    return kind in ("AccountKey", "Sas")


def signer_of(secrets: Mapping[str, Any], container: Location) -> Signer | None:
    if isinstance(token := secrets.get("sasToken"), str) and token:
        return Sas(clean_sas(token))
    if isinstance(key := secrets.get("key"), str) and key:
        with contextlib.suppress(ValueError):
            return SharedKey(container.endpoint.account, base64.b64decode(key, validate=True))
    return None


def at_path(container: Location, path: str) -> Location:
    return replace(container, path=path.lstrip("/").removeprefix("./"))


class _Secret(NamedTuple):
    signer: Signer | None  # None if the caller may not have it
    renew_at: float


class DatastoreCredential(Credential):
    """A datastore's secret, fetched again before it ends and whenever storage refuses it."""

    def __init__(
        self, signer: Signer, renew_at: float, fetch: Callable[[Signer], Awaitable[_Secret]]
    ) -> None:
        super().__init__(signer)
        self.renew_at = renew_at
        self._fetch = fetch
        self._fetching = asyncio.Lock()
        self._recovered_at = -_RETRY_SECONDS

    async def renew(self) -> None:
        self.renew_at = monotonic() + _RETRY_SECONDS  # other requests go on with the old secret
        with contextlib.suppress(StagerError):
            signer, renew_at = await self._fetch(self.signer)
            if signer:
                self.signer, self.renew_at = signer, renew_at

    async def recover(self, refused: Signer, refusal: NotAuthenticatedError) -> bool:
        async with self._fetching:
            # If a new secret is refused too, the secret is not what is wrong.
            if refused is self.signer and monotonic() - self._recovered_at >= _RETRY_SECONDS:
                await self.renew()
                self._recovered_at = monotonic()
        return self.signer != refused


class Datastore(NamedTuple):
    resource: str
    container: Location
    has_secret: bool


class Workspaces:
    def __init__(self, settings: Settings, secrets: Secrets) -> None:
        self._secrets = secrets
        self._settings = settings
        self._rest = ManagementRest(settings, secrets)
        # Another service's limits; and a secret is renewed while storage requests hold their slots.
        self._engine = Engine(Gate(Pacer()))
        self._credentials: dict[str, Credential | None] = {}
        self._asking = asyncio.Lock()

    @cached_property
    def ambient(self) -> Workspace:
        return ambient_workspace()

    def in_full(self, url: str) -> str:
        """The form of `url` that means the same everywhere, ending with a slash."""
        workspace, name, path = parse_datastore_url(url)
        return (workspace or self.ambient).url(name, path).rstrip("/") + "/"

    async def locate(self, url: str) -> tuple[Location, Credential | None]:
        """Without a credential, the caller's own serves."""
        workspace, name, path = parse_datastore_url(url)
        datastore = await self.datastore(workspace, name)
        async with self._asking:
            if datastore.resource not in self._credentials:
                self._credentials[datastore.resource] = await self._credential(datastore)
        return at_path(datastore.container, path), self._credentials[datastore.resource]

    async def _credential(self, datastore: Datastore) -> Credential | None:
        if not datastore.has_secret or self._settings.keyless:
            return None
        signer, renew_at = await self._secret(datastore, None)
        if signer is None:
            return None
        return DatastoreCredential(signer, renew_at, partial(self._secret, datastore))

    async def datastore(self, workspace: Workspace | None, name: str) -> Datastore:
        workspace = workspace or self.ambient
        resource = f"{workspace.resource}/datastores/{name}"

        async def look_up(known: Datastore | None) -> Datastore:
            if known:
                return known
            found = await self._get(resource, f"look up the datastore {name}")
            if found is None:
                raise await self._no_datastore(workspace, name)
            container = container_of(name, found, self._settings.endpoint)
            return Datastore(resource, container, has_secret(found))

        async with self._asking:
            return await self._secrets.update(resource.lower(), look_up)

    async def asset_url(self, reference: str, *, as_list: bool = False) -> str:
        """Where the data asset `azureml:NAME:VERSION` or `azureml:NAME@latest` points."""
        name, version = parse_asset(reference)
        workspace, doing = self.ambient, f"look up the data asset {name}"
        resource = f"{workspace.resource}/data/{name}"
        if version is None:
            latest = (await self._get(resource, doing) or {}).get("latestVersion")
            version = latest and parse_asset(f"azureml:{name}:{latest}")[1]
        asset = await self._get(f"{resource}/versions/{version}", doing) if version else None
        if asset is None:
            await self.check_access(workspace)
            raise UsageError(
                f"The workspace {workspace.name} has no data asset {reference}. "
                f"`az ml data list --name {name}` shows its versions."
            )
        url = self._checked(str(asset.get("dataUri")), reference)
        if asset.get("dataType") != "mltable":
            return url
        if as_list:
            return url.rstrip("/") + "/MLTable"
        raise UsageError(
            f"{reference} is an MLTable, which is a list of files. Give the folder that holds the "
            f"files as SOURCE, with --files {reference}. The asset lies in {redact(url)}."
        )

    def _checked(self, url: str, reference: str) -> str:
        """The user has not seen an asset's URL, so it must not lead a credential elsewhere."""
        if scheme_of(url) in DATASTORE_SCHEMES:
            workspace, name, path = parse_datastore_url(url)
            return (workspace or self.ambient).url(name, path)
        with contextlib.suppress(UsageError):
            endpoint = parse_location(url, self._settings.endpoint).endpoint
            if endpoint == self._settings.endpoint or (endpoint.is_azure and endpoint.secure):
                return url
        raise UsageError(
            f"{reference} points to {redact(url)[:300]!r}, which is not in Azure Blob storage. "
            "If you trust that place, give its URL instead."
        )

    async def _no_datastore(self, workspace: Workspace, name: str) -> UsageError:
        missing = f"The workspace {workspace.name} has no datastore {name}."
        try:
            listed = await self._call("GET", f"{workspace.resource}/datastores")
            names = ", ".join(sorted(item["name"] for item in listed["value"])[:50])
        except RequestError as error:
            return (
                _no_workspace(workspace) if error.cause is Cause.NOT_FOUND else UsageError(missing)
            )
        except (LookupError, TypeError):
            return UsageError(missing)
        return UsageError(f"{missing} It has {names or 'none'}.")

    async def _secret(self, datastore: Datastore, old: Signer | None) -> _Secret:
        """A secret that is newer than `old`. Another process may have fetched it already."""
        resource = f"{datastore.resource}/listSecrets"

        async def refresh(known: _Secret | None) -> _Secret:
            if known and monotonic() < known.renew_at and (old is None or known.signer != old):
                return known
            wanted = {"expirableSecret": True, "expireAfterHours": 1}
            try:
                signer = signer_of(await self._call("POST", resource, wanted), datastore.container)
            except RequestError:  # many roles may see a datastore but not its secret
                signer = None
            if signer is None:
                return _Secret(old, monotonic() + (_RETRY_SECONDS if old else _RENEW_SECONDS))
            origin = f"the AzureML datastore {datastore.resource.rpartition('/')[2]}"
            return _Secret(replace(signer, origin=origin), monotonic() + _RENEW_SECONDS)

        return await self._secrets.update(resource, refresh)

    async def check_access(self, workspace: Workspace) -> None:
        if await self._get(workspace.resource, f"open the workspace {workspace.name}") is None:
            raise _no_workspace(workspace)

    async def record_asset(
        self, workspace: Workspace, name: str, version: int, digest: str, fields: Mapping[str, Any]
    ) -> str:
        """Make the data asset unless it is there already, and return its name for job inputs."""
        asset = f"azureml:{name}:{version}"
        resource = f"{workspace.resource}/data/{name}/versions/{version}"
        doing = f"record {name}:{version}, which is in the registry, as an AzureML data asset"
        existing = await self._get(resource, doing)
        if existing is None:
            properties = {"dataType": "uri_file", "properties": {_DIGEST_PROPERTY: digest}}
            try:
                await self._call("PUT", resource, {"properties": properties | dict(fields)})
            except RequestError as error:
                raise _ending(error, doing) from None
        elif _mapping(existing.get("properties")).get(_DIGEST_PROPERTY) != digest:
            raise UsageError(
                f"Could not {doing}: {asset} exists in the workspace {workspace.name}, and holds "
                "something else. Use a name that no data asset has."
            )
        return asset

    async def _get(self, resource: str, doing: str) -> Mapping[str, Any] | None:
        """A resource's properties, or None if there is no such resource."""
        try:
            return _mapping((await self._call("GET", resource)).get("properties"))
        except RequestError as error:
            if error.cause is Cause.NOT_FOUND:
                return None
            raise _ending(error, doing) from None

    async def _call(
        self, method: str, resource: str, body: Mapping[str, Any] | None = None
    ) -> dict[str, Any]:
        return await self._engine.call(self._rest.request, method, resource, body)

    async def close(self) -> None:
        await self._rest.close()


def _mapping(value: object) -> Mapping[str, Any]:
    return value if isinstance(value, dict) else {}


def _ending(error: RequestError, doing: str) -> StagerError:
    if error.cause in (Cause.REJECTED, Cause.NOT_FOUND):
        return UsageError(f"Could not {doing}: {error}")
    return error.ending(doing)


def _no_workspace(workspace: Workspace) -> UsageError:
    return UsageError(
        f"There is no workspace {workspace.name} in the resource group {workspace.group} of the "
        f"subscription {workspace.subscription}. Check the URL, or the config.json."
    )

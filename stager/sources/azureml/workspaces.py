"""AzureML's management API: where datastores lie, their secrets, and data assets."""

import asyncio
import base64
import contextlib
import json
import os
import re
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from time import monotonic
from typing import Any, NamedTuple, Self
from urllib.parse import quote, urlsplit

from stager.engine.engine import Engine
from stager.engine.limiter import Limiter
from stager.engine.pacer import Pacer
from stager.errors import StagerError, UsageError
from stager.redaction import redact
from stager.sources.azureml.urls import (
    DATASTORE_SCHEMES,
    Workspace,
    ambient_workspace,
    at_path,
    parse_asset,
    parse_datastore_url,
)
from stager.sources.catalog import Version
from stager.storage.base import Cause, Credential, NotAuthenticatedError, RequestError
from stager.storage.client import Client
from stager.storage.connection import Reply
from stager.storage.entra import Tokens
from stager.storage.refusals import challenged_tenant, request_id, retry_after
from stager.storage.settings import Settings
from stager.storage.shared_secrets import Secrets
from stager.storage.signers import Bearer, Sas, SharedKey, Signer
from stager.storage.urls import (
    BLOB_SCHEMES,
    Endpoint,
    Location,
    clean_sas,
    is_loopback,
    parse_endpoint,
    parse_location,
    scheme_of,
)

Json = Mapping[str, Any]

_API_VERSION = "2024-10-01-preview"
_DIGEST_PROPERTY = "stager.digest"
_CONTAINER_KEYS = {"AzureBlob": "containerName", "AzureDataLakeGen2": "filesystem"}
_RENEW_SECONDS = 20 * 60.0  # of the hour that a secret is asked for
_RETRY_SECONDS = 30.0
_NO_SIGN_IN = (
    "AzureML needs an Entra sign-in, which a SAS or key cannot replace. Run `az login`, or give "
    "this machine a managed identity."
)


class _Datastore(NamedTuple):
    resource: str
    container: Location
    has_secret: bool


class _Secret(NamedTuple):
    signer: Signer | None  # None if the caller may not have it
    renew_at: float


class Workspaces:
    """The API's host comes from the environment alone, so no URL or file can direct the token."""

    def __init__(self, settings: Settings, secrets: Secrets) -> None:
        host = os.environ.get("STAGER_ARM_ENDPOINT", "").strip() or "https://management.azure.com"
        url = urlsplit(host)
        endpoint = parse_endpoint(f"{url.scheme}://{url.netloc}")
        if not (endpoint.secure or is_loopback(endpoint.host)):
            raise UsageError("STAGER_ARM_ENDPOINT must start with https://, since it gets a token.")
        self._secrets = secrets
        self._settings = settings
        scope = f"{endpoint.origin}/.default"
        self._tokens = Tokens(settings, secrets, endpoint.origin, scope, _NO_SIGN_IN)
        self._credentials: dict[_Datastore, Credential] = {}
        self._http = Client(endpoint)
        # Its own pacer: a secret is renewed while storage requests hold all slots of the session's.
        self._engine = Engine(Limiter(Pacer()))

    @cached_property
    def ambient(self) -> Workspace:
        return ambient_workspace()

    def in_full(self, url: str) -> str:
        """The form of `url` that means the same everywhere, ending with a slash."""
        workspace, name, path = parse_datastore_url(url)
        return (workspace or self.ambient).url(name, path).rstrip("/") + "/"

    async def container(self, workspace: Workspace | None, name: str) -> Location:
        return (await self._datastore(workspace or self.ambient, name)).container

    async def locate(self, url: str) -> tuple[Location, Credential | None]:
        """Where a datastore's URL points, and its secret. Without one, the user's own serves."""
        workspace, name, path = parse_datastore_url(url)
        datastore = await self._datastore(workspace or self.ambient, name)
        if datastore.has_secret and not self._settings.keyless:
            fetch = partial(self._secret, datastore)
            signer, renew_at = await fetch(None)
            if signer and datastore not in self._credentials:
                self._credentials[datastore] = _DatastoreCredential(signer, renew_at, fetch)
        return at_path(datastore.container, path), self._credentials.get(datastore)

    async def _datastore(self, workspace: Workspace, name: str) -> _Datastore:
        resource = f"{workspace.resource}/datastores/{name}"

        async def look_up(known: _Datastore | None) -> _Datastore:
            if known:
                return known
            found = await self.get(resource, f"look up the datastore {name}")
            if found is None:
                raise await self._no_datastore(workspace, name)
            container = _container_of(name, found, self._settings.endpoint)
            kind = _mapping(found.get("credentials")).get("credentialsType")
            return _Datastore(resource, container, kind in ("AccountKey", "Sas"))

        return await self._secrets.update(resource.lower(), look_up)

    async def _no_datastore(self, workspace: Workspace, name: str) -> UsageError:
        message = f"The workspace {workspace.name} has no datastore {name}."
        try:
            listed = await self.call("GET", f"{workspace.resource}/datastores")
            names = ", ".join(sorted(item["name"] for item in listed["value"])[:50])
        except (RequestError, LookupError, TypeError) as error:
            is_gone = isinstance(error, RequestError) and error.cause is Cause.NOT_FOUND
            return _no_workspace(workspace) if is_gone else UsageError(message)
        return UsageError(f"{message} It has {names or 'none'}.")

    async def _secret(self, datastore: _Datastore, old: Signer | None) -> _Secret:
        """A secret that is newer than `old`. Another process may have fetched it already."""
        resource = f"{datastore.resource}/listSecrets"

        async def refresh(known: _Secret | None) -> _Secret:
            if known and monotonic() < known.renew_at and (old is None or known.signer != old):
                return known
            wanted = {"expirableSecret": True, "expireAfterHours": 1}
            try:
                signer = _signer_of(await self.call("POST", resource, wanted), datastore.container)
            except RequestError:  # many roles may see a datastore but not its secret
                signer = None
            if signer is None:
                return _Secret(old, monotonic() + (_RETRY_SECONDS if old else _RENEW_SECONDS))
            origin = f"the AzureML datastore {datastore.resource.rpartition('/')[2]}"
            return _Secret(replace(signer, origin=origin), monotonic() + _RENEW_SECONDS)

        return await self._secrets.update(resource, refresh)

    async def asset_url(self, reference: str, *, as_list: bool = False) -> str:
        """Where the data asset `azureml:NAME:VERSION` or `azureml:NAME@latest` points."""
        name, version = parse_asset(reference)
        workspace, doing = self.ambient, f"look up the data asset {name}"
        resource = f"{workspace.resource}/data/{name}"
        if version is None:
            latest = (await self.get(resource, doing) or {}).get("latestVersion")
            version = latest and parse_asset(f"azureml:{name}:{latest}")[1]
        asset = await self.get(f"{resource}/versions/{version}", doing) if version else None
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

    async def check_access(self, workspace: Workspace) -> None:
        if await self.get(workspace.resource, f"open the workspace {workspace.name}") is None:
            raise _no_workspace(workspace)

    async def get(self, resource: str, doing: str) -> Json | None:
        """A resource's properties, or None if there is no such resource."""
        try:
            return _mapping((await self.call("GET", resource)).get("properties"))
        except RequestError as error:
            if error.cause is Cause.NOT_FOUND:
                return None
            raise _ending(error, doing) from None

    async def call(self, method: str, resource: str, body: Json | None = None) -> Json:
        return await self._engine.call(self._attempt, method, resource, body)

    async def _attempt(self, method: str, resource: str, body: Json | None) -> Json:
        bearer = await self._tokens.current()
        headers = f"authorization: Bearer {bearer.token}\r\naccept: application/json\r\n"
        data = b"" if body is None else json.dumps(body).encode()
        if data:
            headers += f"content-type: application/json\r\ncontent-length: {len(data)}\r\n"
        target = f"{quote(resource)}?api-version={_API_VERSION}"
        reply = await self._http.request(method, target, headers, data, slow=True)
        if reply.status in (200, 201):
            if answer := _json_object(reply):
                return answer
            raise RequestError(Cause.SERVER_ERROR, "AzureML's reply is not a JSON object.")
        error = _refusal(reply, bearer)
        if reply.status == 401 and self._tokens.give_up(bearer, challenged_tenant(reply.headers)):
            raise RequestError(Cause.CREDENTIALS, error.detail)
        raise error

    async def close(self) -> None:
        await self._http.close()


class _DatastoreCredential(Credential):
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


@dataclass(frozen=True)
class AssetRecorder:
    """Records a version's manifest as a data asset."""

    workspaces: Workspaces
    workspace: Workspace
    registry: str  # as AzureML addresses it

    @classmethod
    async def open(cls, workspaces: Workspaces, given: str, url: str) -> Self:
        """`given` is the registry as the user wrote it, and `url` is where that led."""
        if scheme_of(url) not in BLOB_SCHEMES:
            raise UsageError(
                "--azureml needs a registry that jobs can read, such as "
                "--registry azureml://datastores/workspaceblobstore/paths/registry."
            )
        if scheme_of(given) in DATASTORE_SCHEMES:
            workspace = parse_datastore_url(given).workspace or workspaces.ambient
            return cls(workspaces, workspace, workspaces.in_full(given))
        await workspaces.check_access(workspaces.ambient)  # before anything is uploaded
        place = parse_location(url, None)
        address = f"wasbs://{place.container}@{place.endpoint.host}/{place.prefix}"
        return cls(workspaces, workspaces.ambient, address if place.endpoint.is_azure else url)

    async def record(self, version: Version) -> str:
        """Make the asset unless it is there already, and return its name for job inputs."""
        name, number, record = version
        asset = f"azureml:{name}:{number}"
        resource = f"{self.workspace.resource}/data/{name}/versions/{number}"
        doing = f"record {name}:{number}, which is in the registry, as an AzureML data asset"
        existing = await self.workspaces.get(resource, doing)
        if existing is None:
            properties = {
                "dataType": "uri_file",
                "dataUri": self.registry + version.manifest_path,
                "description": record.description,
                "tags": record.tags,
                "properties": {_DIGEST_PROPERTY: record.digest},
            }
            try:
                await self.workspaces.call("PUT", resource, {"properties": properties})
            except RequestError as error:
                raise _ending(error, doing) from None
        elif _mapping(existing.get("properties")).get(_DIGEST_PROPERTY) != record.digest:
            raise UsageError(
                f"Could not {doing}: {asset} exists in the workspace {self.workspace.name}, and "
                "holds something else. Use a name that no data asset has."
            )
        return asset


def _container_of(name: str, datastore: Json, default: Endpoint | None) -> Location:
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
    parts = account, suffix, container
    if not all(isinstance(part, str) and re.fullmatch(r"[\w$.-]+", part) for part in parts):
        raise UsageError(f"The datastore {name} names no valid account and container. Repair it.")
    return parse_location(f"wasbs://{container}@{account}.blob.{suffix}", default)


def _signer_of(secrets: Json, container: Location) -> Signer | None:
    if isinstance(token := secrets.get("sasToken"), str) and token:
        return Sas(clean_sas(token))
    if isinstance(key := secrets.get("key"), str) and key:
        with contextlib.suppress(ValueError):
            return SharedKey(container.endpoint.account, base64.b64decode(key, validate=True))
    return None


def _mapping(value: object) -> Json:
    return value if isinstance(value, dict) else {}


def _json_object(reply: Reply) -> Json:
    try:
        return _mapping(json.loads(bytes(reply.content)))
    except (ValueError, RecursionError):
        return {}


def _refusal(reply: Reply, bearer: Bearer) -> RequestError:
    status = reply.status
    message = redact(str(_mapping(_json_object(reply).get("error")).get("message") or ""))
    said = f"AzureML answered {status}{request_id(reply.headers)}. {message[:400]}".rstrip()
    if status in (401, 403):
        advice = "The identity needs a role on the workspace, such as AzureML Data Scientist."
        if status == 401:
            advice = "The Entra token was refused. Sign in to the tenant that owns the workspace."
        origin = f"The credential came from {bearer.origin}."
        return RequestError(Cause.FORBIDDEN, f"{advice} {origin} {said}")
    if status in (408, 429) or status >= 500:
        cause = Cause.THROTTLED if status in (429, 503) else Cause.SERVER_ERROR
        return RequestError(cause, said, retry_after(reply.headers))
    return RequestError(Cause.NOT_FOUND if status == 404 else Cause.REJECTED, said)


def _ending(error: RequestError, doing: str) -> StagerError:
    if error.cause in (Cause.REJECTED, Cause.NOT_FOUND):
        return UsageError(f"Could not {doing}: {error}")
    return error.ending(doing)


def _no_workspace(workspace: Workspace) -> UsageError:
    return UsageError(
        f"There is no workspace {workspace.name} in the resource group {workspace.group} of the "
        f"subscription {workspace.subscription}. Check the URL, or the config.json."
    )

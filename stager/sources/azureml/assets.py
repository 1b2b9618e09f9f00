"""Recording a version's manifest as an AzureML data asset."""

from dataclasses import dataclass
from typing import Self

from stager.errors import UsageError
from stager.sources.azureml.urls import DATASTORE_SCHEMES, Workspace, parse_datastore_url
from stager.sources.azureml.workspaces import Workspaces
from stager.sources.catalog import Version
from stager.storage.urls import BLOB_SCHEMES, parse_location, scheme_of


@dataclass(frozen=True)
class AssetRecorder:
    workspaces: Workspaces
    workspace: Workspace
    registry: str  # as AzureML addresses it

    @classmethod
    async def open(cls, workspaces: Workspaces, given: str, url: str) -> Self:
        """Finds out what it can before anything is uploaded.

        `given` is the registry as the user wrote it, and `url` is where that led.
        """
        if scheme_of(url) not in BLOB_SCHEMES:
            raise UsageError(
                "--azureml needs a registry that jobs can read, such as "
                "--registry azureml://datastores/workspaceblobstore/paths/registry."
            )
        if scheme_of(given) in DATASTORE_SCHEMES:
            workspace = parse_datastore_url(given).workspace or workspaces.ambient
            return cls(workspaces, workspace, workspaces.in_full(given))
        await workspaces.check_access(workspaces.ambient)
        place = parse_location(url, None)
        address = f"wasbs://{place.container}@{place.endpoint.host}/{place.prefix}"
        return cls(workspaces, workspaces.ambient, address if place.endpoint.is_azure else url)

    async def record(self, version: Version) -> str:
        name, number, record = version
        fields = {
            "dataUri": self.registry + version.manifest_path,
            "description": record.description,
            "tags": record.tags,
        }
        return await self.workspaces.record_asset(
            self.workspace, name, number, record.digest, fields
        )

"""Full URLs in a list, as names under a Blob source."""

import asyncio
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from stager.errors import UsageError
from stager.progress import log
from stager.sources.azureml.urls import DATASTORE_SCHEMES, Workspace, parse_datastore_url
from stager.storage.urls import Location, scheme_of

if TYPE_CHECKING:
    from stager.sources.azureml.workspaces import Workspaces

_MOST_DATASTORES = 32  # each costs a request


class CellLocator:
    """A `ListBase.locate` that asks AzureML, once, about each datastore that cells name.

    Lists are read on a thread, which waits for the loop's answer. A report keeps its locator, so
    it can be pickled, and after `close` it knows only what it has learnt.
    """

    def __init__(
        self, location: Location, source: str, workspaces: Callable[[], "Workspaces"]
    ) -> None:
        self._location = location
        self._source = source if scheme_of(source) in DATASTORE_SCHEMES else None
        self._containers: dict[tuple[Workspace | None, str], Location | None] = {}
        self._workspaces: Callable[[], Workspaces] | None = workspaces
        self._loop = asyncio.get_running_loop()
        self._loop_thread = threading.get_ident()

    def __call__(self, url: str) -> str | None:
        if scheme_of(url) not in DATASTORE_SCHEMES:
            return self._location.relative(url)
        from stager.sources.azureml.workspaces import at_path

        workspace, name, path = parse_datastore_url(url)
        if workspace is None and self._source:
            workspace = parse_datastore_url(self._source).workspace
        if (container := self._container(workspace, name)) is None:
            return None
        here, path = self._location, at_path(container, path).path
        same = (container.endpoint.host, container.endpoint.base, container.container)
        if same != (here.endpoint.host, here.endpoint.base, here.container):
            return None
        return path[len(here.prefix) :] if path.startswith(here.prefix) else None

    def _container(self, workspace: "Workspace | None", name: str) -> Location | None:
        key = workspace, name
        if key not in self._containers:
            workspaces = self._workspaces
            if workspaces is None or threading.get_ident() == self._loop_thread:
                return None
            if len(self._containers) >= _MOST_DATASTORES:
                return None

            async def ask() -> Location | None:
                try:
                    return (await workspaces().datastore(workspace, name)).container
                except UsageError as error:
                    log.warning("The rows that name the datastore %s fail. %s", name, error)
                    return None

            self._containers[key] = asyncio.run_coroutine_threadsafe(ask(), self._loop).result()
        return self._containers[key]

    def close(self) -> None:
        self._workspaces = None

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_workspaces": None, "_loop": None}

"""AzureML's URLs for datastores and data assets, and the workspace that a short one means."""

import asyncio
import json
import os
import re
import threading
from collections.abc import Callable, Coroutine
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from stager.errors import UsageError
from stager.progress import log
from stager.redaction import redact
from stager.storage.urls import Location, scheme_of

DATASTORE_SCHEMES = ("azureml", "amldatastore")
# These become parts of a request's path, so none may be a dot alone or hold a slash.
_PART = r"(?!\.+(?:/|$))[\w().-]{1,255}"
_WORKSPACE = (
    rf"subscriptions/({_PART})/resourcegroups/({_PART})/"
    rf"(?:providers/Microsoft\.MachineLearningServices/)?workspaces/({_PART})"
)
_LONG_OR_SHORT = rf"(?is)azureml://(?:{_WORKSPACE}/)?datastores/({_PART})(?:/paths(?:/(.*))?)?/?"
_LABELLING = rf"(?is)amldatastore://({_PART})(?:/(.*))?"
_JOB_VARIABLES = (
    "AZUREML_ARM_SUBSCRIPTION",
    "AZUREML_ARM_RESOURCEGROUP",
    "AZUREML_ARM_WORKSPACE_NAME",
)
_CONFIG_KEYS = ("subscription_id", "resource_group", "workspace_name")
_CONFIG_FOLDERS = (".azureml", "aml_config", "")
_MAX_CONFIG_BYTES = 1 << 20
_MOST_DATASTORES = 32  # in one list; each costs a request


class Workspace(NamedTuple):
    subscription: str
    group: str
    name: str

    @property
    def resource(self) -> str:
        return (
            f"/subscriptions/{self.subscription}/resourceGroups/{self.group}"
            f"/providers/Microsoft.MachineLearningServices/workspaces/{self.name}"
        )

    def url(self, datastore: str, path: str) -> str:
        return (
            f"azureml://subscriptions/{self.subscription}/resourcegroups/{self.group}"
            f"/workspaces/{self.name}/datastores/{datastore}/paths/{path}"
        )


class DatastorePath(NamedTuple):
    workspace: Workspace | None
    datastore: str
    path: str  # as written: these URLs are not percent-encoded


def parse_datastore_url(url: str) -> DatastorePath:
    if match := re.fullmatch(_LONG_OR_SHORT, url):
        workspace = Workspace(*match.group(1, 2, 3)) if match[1] else None
        return DatastorePath(workspace, match[4], match[5] or "")
    if match := re.fullmatch(_LABELLING, url):
        return DatastorePath(None, match[1], match[2] or "")
    raise UsageError(
        f"{redact(url)[:300]!r} names no path in a datastore. Write it as "
        "azureml://datastores/NAME/paths/PATH, or in full as "
        "azureml://subscriptions/ID/resourcegroups/GROUP/workspaces/NAME/datastores/NAME/paths/PATH."
    )


def at_path(container: Location, path: str) -> Location:
    return replace(container, path=path.lstrip("/").removeprefix("./"))


def is_asset(text: str) -> bool:
    """`azureml:3` is not one: it is a version of a dataset that is named azureml."""
    return bool(re.match(r"azureml:[^/:@]*[:@]", text))


def parse_asset(reference: str) -> tuple[str, str | None]:
    """A data asset's name and version. The version is None for the latest."""
    match = re.fullmatch(rf"azureml:({_PART})(?:@latest|:latest|:({_PART}))", reference)
    if match and match[1].strip("."):
        return match[1], match[2]
    raise UsageError(
        f"{redact(reference)[:300]!r} names no data asset. Write it as azureml:NAME:VERSION or "
        "azureml:NAME@latest."
    )


def ambient_workspace() -> Workspace:
    """The job's workspace, or else the one in the nearest config.json."""
    if workspace := _valid([os.environ.get(name) for name in _JOB_VARIABLES]):
        return workspace
    here = Path.cwd()
    for folder in (here, *here.parents):
        for subfolder in _CONFIG_FOLDERS:
            if workspace := _read_config(folder / subfolder / "config.json"):
                return workspace
    raise UsageError(
        "Found no AzureML workspace. Use the long URL, azureml://subscriptions/ID/resourcegroups/"
        "GROUP/workspaces/NAME/datastores/..., or put the workspace's config.json in this folder "
        f"or one above it, or set {', '.join(_JOB_VARIABLES)}."
    )


def _read_config(path: Path) -> Workspace | None:
    """None for the many config.json files that are not AzureML's, such as a model's."""
    try:
        if not path.is_file():
            return None
        with path.open("rb") as file:
            data = file.read(_MAX_CONFIG_BYTES)
    except OSError:
        return None
    try:
        config = json.loads(data)
        if scope := re.fullmatch(rf"(?i)/{_WORKSPACE}/?", str(config.get("Scope"))):
            return Workspace(*scope.groups())
        workspace = _valid([config.get(key) for key in _CONFIG_KEYS])
    except (ValueError, AttributeError, RecursionError):
        workspace = None
    # Passing over a broken one could lead to another workspace's datastore of the same name.
    named = re.search(rb"workspace_name|resource_group", data.replace(b"\0", b""))
    if workspace is None and (named or path.parent.name in _CONFIG_FOLDERS[:2]):
        raise UsageError(
            f"{path} must be JSON with {', '.join(_CONFIG_KEYS)}. "
            "Download it again from the workspace's page."
        )
    return workspace


def _valid(parts: list[object]) -> Workspace | None:
    texts = [part.strip() if isinstance(part, str) else "" for part in parts]
    return Workspace(*texts) if all(re.fullmatch(_PART, text) for text in texts) else None


FindContainer = Callable[[Workspace | None, str], Coroutine[Any, Any, Location]]


class CellLocator:
    """Turns a full URL in a list into a name under a Blob source. It is a `ListBase.locate`.

    It asks AzureML once about each datastore. Lists are read on a thread, which waits for the
    event loop's answer. A report keeps its locator, so it can be pickled, and after `close` it
    knows only the datastores that it has met.
    """

    def __init__(self, location: Location, source: str, find: FindContainer) -> None:
        self._location = location
        in_datastore = scheme_of(source) in DATASTORE_SCHEMES
        self._workspace = parse_datastore_url(source).workspace if in_datastore else None
        self._containers: dict[tuple[Workspace | None, str], Location | None] = {}
        self._find: FindContainer | None = find
        self._loop = asyncio.get_running_loop()
        self._loop_thread = threading.get_ident()

    def __call__(self, url: str) -> str | None:
        if scheme_of(url) not in DATASTORE_SCHEMES:
            return self._location.relative(url)
        workspace, name, path = parse_datastore_url(url)
        key = workspace or self._workspace, name
        if key not in self._containers and len(self._containers) < _MOST_DATASTORES:
            self._ask(key)
        container = self._containers.get(key)
        return self._location.name_of(at_path(container, path)) if container else None

    def _ask(self, key: tuple[Workspace | None, str]) -> None:
        if (find := self._find) is None or threading.get_ident() == self._loop_thread:
            return
        try:
            self._containers[key] = asyncio.run_coroutine_threadsafe(
                find(*key), self._loop
            ).result()
        except UsageError as error:
            log.warning("The rows that name the datastore %s fail. %s", key[1], error)
            self._containers[key] = None

    def close(self) -> None:
        self._find = None

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_find": None, "_loop": None}

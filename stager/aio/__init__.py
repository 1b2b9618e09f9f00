"""stager's functions for asyncio programs. `stager` has the same ones in blocking form."""

from typing import TYPE_CHECKING

from stager.lazy import load

_HOMES = {
    "bench": "stager.aio.benchmarking",
    "demo": "stager.aio.demonstration",
    "diff_datasets": "stager.aio.datasets",
    "download": "stager.aio.downloading",
    "hook": "stager.aio.hooks",
    "inspect": "stager.aio.inspecting",
    "list_datasets": "stager.aio.datasets",
    "manifest": "stager.aio.pinning",
    "mount": "stager.aio.mounting",
    "publish": "stager.aio.publishing",
    "recipe": "stager.aio.recipes",
    "register": "stager.aio.publishing",
    "show_dataset": "stager.aio.datasets",
    "unmount": "stager.aio.mounting",
    "verify": "stager.aio.verifying",
    "wait": "stager.aio.hooks",
}
__all__ = [
    "bench",
    "demo",
    "diff_datasets",
    "download",
    "hook",
    "inspect",
    "list_datasets",
    "manifest",
    "mount",
    "publish",
    "recipe",
    "register",
    "show_dataset",
    "unmount",
    "verify",
    "wait",
]

if TYPE_CHECKING:
    from stager.aio.benchmarking import bench
    from stager.aio.datasets import diff_datasets, list_datasets, show_dataset
    from stager.aio.demonstration import demo
    from stager.aio.downloading import download
    from stager.aio.hooks import hook, wait
    from stager.aio.inspecting import inspect
    from stager.aio.mounting import mount, unmount
    from stager.aio.pinning import manifest
    from stager.aio.publishing import publish, register
    from stager.aio.recipes import recipe
    from stager.aio.verifying import verify
else:

    def __getattr__(name: str) -> object:
        return load(__name__, _HOMES, name)

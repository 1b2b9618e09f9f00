"""Put a chosen subset of an Azure Blob container on GPU nodes, by download or mount."""

from typing import TYPE_CHECKING

from stager import aio
from stager.errors import CredentialError, DiskError, StagerError, UnavailableError, UsageError
from stager.lazy import load

__all__ = [
    "CredentialError",
    "DiskError",
    "Failure",
    "Progress",
    "Report",
    "StagerError",
    "UnavailableError",
    "UsageError",
    "aio",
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

_HOMES = {
    "Failure": "stager.sources.failures",
    "Progress": "stager.progress",
    "Report": "stager.staging.report",
}

if TYPE_CHECKING:
    from stager.blocking import blocking, blocking_context
    from stager.progress import Progress
    from stager.sources.failures import Failure
    from stager.staging.report import Report

    bench = blocking(aio.bench)
    demo = blocking(aio.demo)
    diff_datasets = blocking(aio.diff_datasets)
    download = blocking(aio.download)
    hook = blocking(aio.hook)
    inspect = blocking(aio.inspect)
    list_datasets = blocking(aio.list_datasets)
    manifest = blocking(aio.manifest)
    mount = blocking_context(aio.mount)
    publish = blocking(aio.publish)
    recipe = blocking(aio.recipe)
    register = blocking(aio.register)
    show_dataset = blocking(aio.show_dataset)
    unmount = blocking(aio.unmount)
    verify = blocking(aio.verify)
    wait = blocking(aio.wait)
else:

    def __getattr__(name: str) -> object:
        if name in _HOMES or name not in aio.__all__:
            return load(__name__, _HOMES, name)
        from stager.blocking import blocking, blocking_context

        convert = blocking_context if name == "mount" else blocking
        return globals().setdefault(name, convert(getattr(aio, name)))

    def __dir__() -> list[str]:
        return __all__

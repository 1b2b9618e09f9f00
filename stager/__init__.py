"""Put a chosen subset of an Azure Blob container on GPU nodes, by download or mount.

The functions are the blocking forms of those in `stager.aio`. Every name is imported on first use.
"""

import concurrent.futures.thread  # noqa: F401 (an `atexit` function could no longer import it)
import importlib
import importlib.util
from typing import TYPE_CHECKING

_HOMES = {
    "Alias": "stager.publishing.editing",
    "BenchReport": "stager.diagnostics.bench",
    "CacheReport": "stager.cache.usage",
    "Checkpoint": "stager.publishing.checkpoints",
    "CredentialError": "stager.errors",
    "DatasetOutcome": "stager.node.hook_report",
    "DatasetVersion": "stager.sources.catalog",
    "Deletion": "stager.publishing.editing",
    "DemoReport": "stager.diagnostics.demo",
    "Difference": "stager.publishing.diff",
    "DiskError": "stager.errors",
    "DoctorReport": "stager.diagnostics.doctor",
    "Failure": "stager.sources.failures",
    "GcReport": "stager.publishing.gc",
    "HookReport": "stager.node.hook_report",
    "InspectReport": "stager.diagnostics.inspection",
    "ListFiles": "stager.options",
    "Listed": "stager.diagnostics.browsing",
    "ManifestReport": "stager.sources.pinning",
    "NodeStatus": "stager.node.status",
    "Preview": "stager.staging.preview",
    "Progress": "stager.progress",
    "Publication": "stager.publishing.draft",
    "Ready": "stager.node.readiness",
    "Recipe": "stager.node.recipes",
    "Report": "stager.staging.report",
    "RestoreReport": "stager.node.restore_job",
    "SaveReport": "stager.publishing.saving",
    "StagerError": "stager.errors",
    "Trial": "stager.diagnostics.trial",
    "UnavailableError": "stager.errors",
    "UploadReport": "stager.publishing.uploads",
    "UsageError": "stager.errors",
    "VerifyReport": "stager.staging.verification",
    "save_checkpoint_in_background": "stager.publishing.saving",
}

if TYPE_CHECKING:
    from stager import aio as aio
    from stager.blocking import blocking, blocking_context, blocking_iterator
    from stager.cache.usage import CacheReport as CacheReport
    from stager.diagnostics.bench import BenchReport as BenchReport
    from stager.diagnostics.browsing import Listed as Listed
    from stager.diagnostics.demo import DemoReport as DemoReport
    from stager.diagnostics.doctor import DoctorReport as DoctorReport
    from stager.diagnostics.inspection import InspectReport as InspectReport
    from stager.diagnostics.trial import Trial as Trial
    from stager.errors import CredentialError as CredentialError
    from stager.errors import DiskError as DiskError
    from stager.errors import StagerError as StagerError
    from stager.errors import UnavailableError as UnavailableError
    from stager.errors import UsageError as UsageError
    from stager.node.hook_report import DatasetOutcome as DatasetOutcome
    from stager.node.hook_report import HookReport as HookReport
    from stager.node.readiness import Ready as Ready
    from stager.node.recipes import Recipe as Recipe
    from stager.node.restore_job import RestoreReport as RestoreReport
    from stager.node.status import NodeStatus as NodeStatus
    from stager.options import ListFiles as ListFiles
    from stager.progress import Progress as Progress
    from stager.publishing.checkpoints import Checkpoint as Checkpoint
    from stager.publishing.diff import Difference as Difference
    from stager.publishing.draft import Publication as Publication
    from stager.publishing.editing import Alias as Alias
    from stager.publishing.editing import Deletion as Deletion
    from stager.publishing.gc import GcReport as GcReport
    from stager.publishing.saving import SaveReport as SaveReport
    from stager.publishing.saving import (
        save_checkpoint_in_background as save_checkpoint_in_background,
    )
    from stager.publishing.uploads import UploadReport as UploadReport
    from stager.sources.catalog import DatasetVersion as DatasetVersion
    from stager.sources.failures import Failure as Failure
    from stager.sources.pinning import ManifestReport as ManifestReport
    from stager.staging.preview import Preview as Preview
    from stager.staging.report import Report as Report
    from stager.staging.verification import VerifyReport as VerifyReport

    alias_dataset = blocking(aio.alias_dataset)
    bench = blocking(aio.bench)
    cat = blocking(aio.cat)
    delete_dataset = blocking(aio.delete_dataset)
    clean_cache = blocking(aio.clean_cache)
    demo = blocking(aio.demo)
    diff_datasets = blocking(aio.diff_datasets)
    doctor = blocking(aio.doctor)
    download = blocking(aio.download)
    gc_datasets = blocking(aio.gc_datasets)
    hook = blocking(aio.hook)
    inspect = blocking(aio.inspect)
    list_cache = blocking(aio.list_cache)
    list_checkpoints = blocking(aio.list_checkpoints)
    list_datasets = blocking(aio.list_datasets)
    ls = blocking_iterator(aio.ls)
    manifest = blocking(aio.manifest)
    mount = blocking_context(aio.mount)
    publish = blocking(aio.publish)
    recipe = blocking(aio.recipe)
    register = blocking(aio.register)
    restore_checkpoint = blocking(aio.restore_checkpoint)
    save_checkpoint = blocking(aio.save_checkpoint)
    show_dataset = blocking(aio.show_dataset)
    status = blocking(aio.status)
    unmount = blocking(aio.unmount)
    upload = blocking(aio.upload)
    verify = blocking(aio.verify)
    wait = blocking(aio.wait)
else:

    def __getattr__(name: str) -> object:
        if name in _HOMES:
            return getattr(importlib.import_module(_HOMES[name]), name)
        if name[:1].isalpha() and importlib.util.find_spec(f"stager.{name}"):
            return importlib.import_module(f"stager.{name}")
        aio = importlib.import_module("stager.aio")
        if name == "__all__":
            return sorted([*_HOMES, "aio", *aio.__all__])
        if name not in aio.__all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from stager.blocking import blocking, blocking_context, blocking_iterator

        convert = {"mount": blocking_context, "ls": blocking_iterator}.get(name, blocking)
        return globals().setdefault(name, convert(getattr(aio, name)))

    def __dir__() -> list[str]:
        return __getattr__("__all__")

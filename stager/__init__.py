"""Put a chosen subset of an Azure Blob container on GPU nodes, by download or mount."""

import importlib
from typing import TYPE_CHECKING

from stager import aio
from stager.errors import CredentialError, DiskError, StagerError, UnavailableError, UsageError

__all__ = [
    "Alias",
    "BenchReport",
    "CacheReport",
    "Checkpoint",
    "CredentialError",
    "DatasetOutcome",
    "DatasetVersion",
    "Deletion",
    "Difference",
    "DiskError",
    "DoctorReport",
    "Failure",
    "GcReport",
    "HookReport",
    "InspectReport",
    "ListFiles",
    "Listed",
    "ManifestReport",
    "NodeStatus",
    "Preview",
    "Progress",
    "Publication",
    "Ready",
    "Recipe",
    "Report",
    "RestoreReport",
    "SaveReport",
    "StagerError",
    "Trial",
    "UnavailableError",
    "UploadReport",
    "UsageError",
    "VerifyReport",
    "aio",
    "alias_dataset",
    "bench",
    "cat",
    "clean_cache",
    "delete_dataset",
    "demo",
    "diff_datasets",
    "doctor",
    "download",
    "gc_datasets",
    "hook",
    "inspect",
    "list_cache",
    "list_checkpoints",
    "list_datasets",
    "ls",
    "manifest",
    "mount",
    "publish",
    "recipe",
    "register",
    "restore_checkpoint",
    "save_checkpoint",
    "save_checkpoint_in_background",
    "show_dataset",
    "status",
    "unmount",
    "upload",
    "verify",
    "wait",
]

_HOMES = {
    "Alias": "stager.publishing.editing",
    "BenchReport": "stager.diagnostics.bench",
    "CacheReport": "stager.cache.usage",
    "Checkpoint": "stager.publishing.checkpoints",
    "DatasetOutcome": "stager.node.status",
    "DatasetVersion": "stager.sources.catalog",
    "Deletion": "stager.publishing.editing",
    "Difference": "stager.publishing.diff",
    "DoctorReport": "stager.diagnostics.doctor",
    "Failure": "stager.sources.failures",
    "GcReport": "stager.publishing.gc",
    "HookReport": "stager.node.status",
    "InspectReport": "stager.diagnostics.inspection",
    "ListFiles": "stager.options",
    "Listed": "stager.diagnostics.browsing",
    "ManifestReport": "stager.sources.pinning",
    "Preview": "stager.staging.preview",
    "NodeStatus": "stager.node.status",
    "Progress": "stager.progress",
    "Publication": "stager.publishing.versions",
    "Ready": "stager.node.readiness",
    "Recipe": "stager.node.recipes",
    "Report": "stager.staging.report",
    "RestoreReport": "stager.node.restore_job",
    "SaveReport": "stager.publishing.saving",
    "Trial": "stager.diagnostics.trial",
    "UploadReport": "stager.publishing.uploads",
    "VerifyReport": "stager.staging.verification",
    "save_checkpoint_in_background": "stager.publishing.saving",
}

if TYPE_CHECKING:
    from stager.blocking import blocking, blocking_context, blocking_iterator
    from stager.cache.usage import CacheReport
    from stager.diagnostics.bench import BenchReport
    from stager.diagnostics.browsing import Listed
    from stager.diagnostics.doctor import DoctorReport
    from stager.diagnostics.inspection import InspectReport
    from stager.diagnostics.trial import Trial
    from stager.node.readiness import Ready
    from stager.node.recipes import Recipe
    from stager.node.restore_job import RestoreReport
    from stager.node.status import DatasetOutcome, HookReport, NodeStatus
    from stager.options import ListFiles
    from stager.progress import Progress
    from stager.publishing.checkpoints import Checkpoint
    from stager.publishing.diff import Difference
    from stager.publishing.editing import Alias, Deletion
    from stager.publishing.gc import GcReport
    from stager.publishing.saving import SaveReport, save_checkpoint_in_background
    from stager.publishing.uploads import UploadReport
    from stager.publishing.versions import Publication
    from stager.sources.catalog import DatasetVersion
    from stager.sources.failures import Failure
    from stager.sources.pinning import ManifestReport
    from stager.staging.preview import Preview
    from stager.staging.report import Report
    from stager.staging.verification import VerifyReport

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
        if name not in aio.__all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from stager.blocking import blocking, blocking_context, blocking_iterator

        special = {"mount": blocking_context, "ls": blocking_iterator}
        convert = special.get(name, blocking)
        return globals().setdefault(name, convert(getattr(aio, name)))

    def __dir__() -> list[str]:
        return __all__

"""stager's functions for asyncio programs. `stager` has the same ones in blocking form."""

import importlib
from typing import TYPE_CHECKING

__all__ = [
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
    "show_dataset",
    "status",
    "unmount",
    "upload",
    "verify",
    "wait",
]

# Each is imported on first use, so that start-up pays only for what runs.
_HOMES = {
    "caches": ["clean_cache", "list_cache", "status"],
    "browsing": ["cat", "ls"],
    "checkpoints": ["list_checkpoints", "restore_checkpoint", "save_checkpoint"],
    "downloads": ["download", "verify"],
    "manifests": ["inspect", "manifest"],
    "mounts": ["mount", "unmount"],
    "nodes": ["doctor", "hook", "recipe", "wait"],
    "registry": [
        "alias_dataset",
        "delete_dataset",
        "diff_datasets",
        "gc_datasets",
        "list_datasets",
        "publish",
        "register",
        "show_dataset",
    ],
    "trials": ["bench", "demo"],
    "uploads": ["upload"],
}

if TYPE_CHECKING:
    from stager.aio.browsing import cat, ls
    from stager.aio.caches import clean_cache, list_cache, status
    from stager.aio.checkpoints import list_checkpoints, restore_checkpoint, save_checkpoint
    from stager.aio.downloads import download, verify
    from stager.aio.manifests import inspect, manifest
    from stager.aio.mounts import mount, unmount
    from stager.aio.nodes import doctor, hook, recipe, wait
    from stager.aio.registry import (
        alias_dataset,
        delete_dataset,
        diff_datasets,
        gc_datasets,
        list_datasets,
        publish,
        register,
        show_dataset,
    )
    from stager.aio.trials import bench, demo
    from stager.aio.uploads import upload
else:

    def __getattr__(name: str) -> object:
        for home, names in _HOMES.items():
            if name in names:
                from stager.options import listing_keywords

                function = getattr(importlib.import_module(f"{__name__}.{home}"), name)
                return globals().setdefault(name, listing_keywords(function))
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

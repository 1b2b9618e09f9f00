"""The options of the commands that look at storage, write to it and clean it up. See `options`."""

from typing import TYPE_CHECKING, Annotated, TypedDict

from stager.option_parsing import COUNT, OBJECT, POSITIVE, SECONDS, SWITCH, TEXT, Option
from stager.options import (
    SHARD,
    CatalogOptions,
    ChecksumOptions,
    ConnectionOptions,
    DryRunOptions,
    GlobOptions,
    LocalFolderOptions,
    ReplicationOptions,
    RunOptions,
    SharedSelectionOptions,
    SourceOptions,
    TimeoutOptions,
)

if TYPE_CHECKING:
    import asyncio
    import threading


class LsOptions(RunOptions, SourceOptions, total=False):
    recursive: Annotated[bool, Option(SWITCH, None, "List the files at every depth.", False)]


class CatOptions(ChecksumOptions, RunOptions, ConnectionOptions, total=False):
    pass


class UploadOptions(
    LocalFolderOptions, DryRunOptions, GlobOptions, RunOptions, ConnectionOptions, total=False
):
    every: Annotated[
        float | None,
        Option(POSITIVE, "SECONDS", "Keep sending what changes, with a last pass on SIGTERM."),
    ]
    stop: Annotated["threading.Event | asyncio.Event | None", Option(OBJECT)]


class SaveOptions(LocalFolderOptions, GlobOptions, RunOptions, ConnectionOptions, total=False):
    keep: Annotated[
        int | None, Option(COUNT, "N", "Once this one is whole, delete all but the newest N.")
    ]
    shard: Annotated[
        str | None, Option(SHARD, "K/N|auto", "These are node K's files, of N nodes that save.")
    ]
    attempt: Annotated[
        str | None,
        Option(TEXT, "ID", "With --shard: equal on all nodes, and new for each save."),
    ]


class IfAnyOptions(TypedDict, total=False):
    if_any: Annotated[
        bool, Option(SWITCH, None, "Succeed if there is no checkpoint yet, too.", False)
    ]


class RestoreOptions(
    ReplicationOptions,
    IfAnyOptions,
    SharedSelectionOptions,
    RunOptions,
    ConnectionOptions,
    total=False,
):
    name: Annotated[str | None, Option(TEXT, "NAME", "This checkpoint, and not the newest.")]


class ListCheckpointsOptions(TimeoutOptions, ConnectionOptions, total=False):
    pass


class DeleteOptions(DryRunOptions, CatalogOptions, total=False):
    pass


class GcOptions(DryRunOptions, CatalogOptions, total=False):
    older_than: Annotated[
        float, Option(SECONDS, "SECONDS", "Spare whatever was stored more recently.", 86_400)
    ]


class AliasOptions(CatalogOptions, total=False):
    remove: Annotated[bool, Option(SWITCH, None, "Take the alias away.", False)]

"""The options of the commands that look at storage, write to it and clean it up. See `options`."""

from typing import TYPE_CHECKING, Annotated

from stager.option_parsing import OBJECT, POSITIVE, SECONDS, SWITCH, Option
from stager.options import (
    CatalogOptions,
    ChecksumOptions,
    ConnectionOptions,
    DryRunOptions,
    GlobOptions,
    LocalFolderOptions,
    RunOptions,
    SourceOptions,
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


class DeleteOptions(DryRunOptions, CatalogOptions, total=False):
    pass


class GcOptions(DryRunOptions, CatalogOptions, total=False):
    older_than: Annotated[
        float, Option(SECONDS, "SECONDS", "Spare whatever was stored more recently.", 86_400)
    ]


class AliasOptions(CatalogOptions, total=False):
    remove: Annotated[bool, Option(SWITCH, None, "Take the alias away.", False)]

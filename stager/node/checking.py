"""`hook --check`: would a config work on this node? It reads one byte of each dataset."""

import contextlib
import os
from dataclasses import replace
from typing import Any

from stager.cache.contents import cache_dir_at
from stager.engine.reads import probe
from stager.errors import DiskError, StagerError, UsageError
from stager.files import nearest_existing
from stager.node.config import (
    STATUS_FILES,
    Config,
    disk_key,
    reads_from,
    refuse_moving_shards,
    written_folder,
)
from stager.node.hook_report import DatasetOutcome, HookReport, failed_with
from stager.node.readiness import is_mounted
from stager.options import (
    ConnectionOptions,
    DownloadOptions,
    MountOptions,
    Options,
    SourceOptions,
    only,
)
from stager.publishing.checkpoints import Records
from stager.selection.entry import Entry
from stager.sources.failures import unusable
from stager.sources.open_subset import open_subset
from stager.sources.session import Session
from stager.storage.base import Cause, RequestError
from stager.threads import deadline

_NAMES_CHECKED = 10


async def check_hook(config: Config, timeout: float | None) -> HookReport:
    for path in filter(None, map(config.settings.get, STATUS_FILES)):
        _require_writable(os.path.dirname(path))
    connection, outcomes = only(ConnectionOptions, config.settings), []
    async with deadline(timeout), Session(Options(ConnectionOptions, connection)) as session:
        for table in config.datasets:
            found = DatasetOutcome(dest=table["dest"], mode=table["mode"])
            try:
                _check_node(table)
                refuse_moving_shards(config, table)
                if not any(reads_from(table, other["dest"]) for other in config.datasets):
                    await _check_source(session, connection | table)  # else that comes first
                found = replace(found, state="checked", exit_code=0)
            except StagerError as error:
                found = failed_with(found, error)
            outcomes.append(found)
    report = HookReport(outcomes)
    if ending := report.as_error():
        raise ending
    return report


def _check_node(table: dict[str, Any]) -> None:
    dest = table["dest"]
    if table["mode"] == "mount":
        from stager.reading.fuse.kernel import require_empty, require_fuse

        require_fuse()
        if os.path.lexists(dest) and not is_mounted(dest):
            require_empty(dest, create=False)
        if Options(MountOptions, only(MountOptions, table)).cache_size != 0:
            _require_writable(cache_dir_at(table.get("cache_dir")))
    elif is_mounted(dest):
        raise DiskError(f"A mount is in the way. Run `stager unmount` on {dest}.")
    elif table.get("replicate"):
        from stager.peers.joining import check_needs

        check_needs(Options(DownloadOptions, only(DownloadOptions, table)))
    require_mount(table)
    if "cache_dir" in table:
        _require_writable(table["cache_dir"])
    if not is_mounted(dest):
        _require_writable(written_folder(table))


def require_mount(table: dict[str, Any]) -> None:
    """Refuse a dataset whose files would fill the OS disk."""
    path, volume = table.get(disk_key(table), ""), table.get("require_mount")
    if isinstance(volume, str) and not os.path.ismount(os.path.realpath(volume)):
        raise DiskError(
            f"No volume is mounted at {volume}, so {path} would fill the OS disk. "
            "Mount the volume first, or remove require_mount."
        )
    if volume is True and os.stat(nearest_existing(path)).st_dev == os.stat("/").st_dev:
        raise DiskError(
            f"{path} is on the OS disk. Mount its volume first, or remove require_mount."
        )


def _require_writable(folder: str) -> None:
    existing = nearest_existing(folder)
    if not os.path.isdir(existing):
        raise UsageError(f"{existing} is not a folder. Choose another place.")
    if not os.access(existing, os.W_OK | os.X_OK):
        raise DiskError(f"This user cannot write to {existing}. Check as the user of the hook.")


async def _check_source(session: Session, table: dict[str, Any]) -> None:
    if table["mode"] == "restore":
        records = await Records.open(session, table["source"])
        await records.choose(table.get("name"), if_any=table.get("if_any", False))
        return
    # Which share is this node's is known only once the job runs.
    options = Options(SourceOptions, only(SourceOptions, table)).replace(shard=None, sample=None)
    subset = await open_subset(session, table["source"], options)
    if isinstance(order := table.get("order"), str):
        await session.open_file(order, subset.engine)
    first: list[Entry] = []
    async with contextlib.aclosing(subset.entries().batches()) as batches:
        async for batch in batches:
            first += batch[: _NAMES_CHECKED - len(first)]
            if subset.names is None:  # a list is read to its end, where a fault may lie
                break
    reasons = []
    for entry in first:
        if entry.problem:
            reasons.append(unusable(entry).detail)
            continue
        try:
            await probe(subset.engine, subset.store, entry)
        except RequestError as error:
            if error.cause is Cause.FORBIDDEN:
                raise error.ending(f"read {subset.store.url}") from None
            reasons.append(error.detail)
        else:
            return
    if first:
        raise UsageError(
            f"None of the first names can be read from {subset.store.url}. One is "
            f"{first[0].path[:200]!r}: {reasons[0]} Names are relative to the source."
        )

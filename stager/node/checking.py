"""`hook --check`: would a config work here? It reads one byte of each dataset."""

import os
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any

from stager.engine.reads import probe
from stager.errors import DiskError, StagerError, UsageError
from stager.files import nearest_existing
from stager.node import boot
from stager.node.config import Config, refuse_moving_shards, written_folder
from stager.node.outcome import DatasetOutcome, HookReport
from stager.options import ConnectionOptions, DownloadOptions, Options, SourceOptions, only
from stager.publishing.checkpoints import Records
from stager.reading.fuse import mount_table
from stager.selection.entry import Entry
from stager.sources.failures import unusable
from stager.sources.session import Session
from stager.sources.subset import Subset
from stager.storage.base import Cause, RequestError
from stager.threads import deadline

_NAMES_TRIED = 10


@dataclass(frozen=True)
class HookCheck(HookReport):
    """Each dataset's state is "checked" or "failed". None is ready, since nothing is staged."""

    @property
    def exit_code(self) -> int:
        return next((dataset.exit_code or 1 for dataset in self.datasets if dataset.error), 0)


async def check_hook(config: Config, timeout: float | None) -> HookCheck:
    """Every dataset is checked, and the first one's error is raised with them all."""
    settings, outcomes, errors = config.settings, [], []
    for key in ("status_file", "prometheus_file"):
        if key in settings:
            _require_writable(os.path.dirname(settings[key]))
    connection = only(ConnectionOptions, settings)
    async with deadline(timeout), Session(Options(ConnectionOptions, connection)) as session:
        for table in config.datasets:
            place = {"dest": table["dest"], "mode": table["mode"]}
            try:
                _check_node(table)
                refuse_moving_shards(config, table)
                if table["mode"] == "restore":
                    records = await Records.open(session, table["source"])
                    await records.choose(table.get("name"), if_any=table.get("if_any", False))
                else:
                    # Which share is this node's is known only once the job runs.
                    options = Options(SourceOptions, only(SourceOptions, connection | table))
                    whole = options.replace(shard=None, sample=None)
                    await _check_source(await session.open_subset(table["source"], whole))
            except StagerError as error:
                errors.append(error)
                outcomes.append(
                    DatasetOutcome(
                        **place, state="failed", exit_code=error.exit_code, error=str(error)
                    )
                )
            else:
                outcomes.append(DatasetOutcome(**place, state="checked", exit_code=0))
    report = HookCheck(outcomes)
    if errors:
        ending = type(errors[0])("\n".join(f"{o.dest}: {o.error}" for o in outcomes if o.error))
        ending.report = report
        raise ending
    return report


def _check_node(table: dict[str, Any]) -> None:
    dest, disk = table["dest"], table["dest"]
    if table["mode"] == "mount":
        from stager.reading.fuse.kernel import require_fuse

        require_fuse()
        disk = table.get("cache_dir", dest)
    elif table.get("replicate"):
        from stager.peers.joining import check_needs

        check_needs(Options(DownloadOptions, only(DownloadOptions, table)))
    boot.require_mount(disk, table.get("require_mount", False))
    if "cache_dir" in table:
        _require_writable(table["cache_dir"])
    if table["mode"] != "mount" or not mount_table.own_layers(mount_table.real_path(dest)):
        _require_writable(written_folder(table))


def _require_writable(folder: str) -> None:
    existing = nearest_existing(folder)
    if not os.path.isdir(existing):
        raise UsageError(f"{existing} is not a folder. Choose another place.")
    if not os.access(existing, os.W_OK | os.X_OK):
        raise DiskError(f"This user cannot write to {existing}. Check as the user of the hook.")


async def _check_source(subset: Subset) -> None:
    first: list[Entry] = []
    async with aclosing(subset.entries().batches()) as batches:
        async for batch in batches:
            first += batch[: _NAMES_TRIED - len(first)]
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

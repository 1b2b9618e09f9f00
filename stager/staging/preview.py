"""What a download would do, worked out by the same plan, with nothing in DEST changed."""

import math
import os
import shutil
import tempfile
from contextlib import ExitStack, aclosing, closing
from dataclasses import dataclass, field
from time import monotonic
from typing import Any

from stager.destination.folder import Folder, is_switched
from stager.destination.state import copy_of_state
from stager.engine import jobs
from stager.files import nearest_existing
from stager.options import Options
from stager.progress import reporting
from stager.selection.entry import Entry
from stager.sources.failures import are_allowed, in_list_order
from stager.sources.pinning import Pinning
from stager.sources.request import EntryStream
from stager.sources.subset import Subset
from stager.staging.plan import Plan
from stager.staging.pruning import Leftovers, share_of
from stager.staging.report import Report, Tally, report_fields
from stager.staging.reuse import CacheAccess, FolderCache
from stager.threads import in_thread


@dataclass(frozen=True, kw_only=True)
class Preview(Report):
    """The report of a dry run. Its counts are those that the download is expected to end with."""

    dry_run: bool = True
    free_bytes: int = 0  # on the disk of DEST
    to_fetch: list[str] = field(default_factory=list, repr=False)
    to_prune: list[str] = field(default_factory=list, repr=False)

    def as_dict(self) -> dict[str, Any]:
        failures = [failure._asdict() for failure in (*self.failures, *self.missing_names)]
        names = {"to_fetch": self.to_fetch, "to_prune": self.to_prune, "failures": failures}
        return super().as_dict() | names


async def preview(subset: Subset, dest: str, options: Options, inputs: tuple[str, ...]) -> Preview:
    """It takes no lock, so beside a running download it describes one moment of that."""
    started, source, engine = monotonic(), subset.source, subset.engine
    pinning, tally = Pinning(subset, options.allow_missing), Tally(digesting=False)
    to_fetch: list[str] = []
    size = requests = 0
    with ExitStack() as held:
        path = dest if os.path.lexists(dest) else held.enter_context(tempfile.TemporaryDirectory())
        folder = held.enter_context(closing(Folder(path, create=False)))
        state = held.enter_context(copy_of_state(folder))
        await in_thread(state.load)
        cache, access = None, CacheAccess.of(options, subset.store.url)
        if access is not None and os.path.isdir(access.cache_dir):
            cache = held.enter_context(closing(FolderCache(access, folder)))
        sized = EntryStream(pinning.batches, lambda _: None)
        plan = Plan(
            engine, subset.store, source, sized, state, tally, options, prunes=options.prune
        )
        await plan.prepare(cache, dry_run=True)
        async with reporting(options.progress, pinning.progress), aclosing(plan.tasks()) as batches:
            async for tasks in batches:
                entries = await in_thread(_uncached, [entry for entry, _ in tasks], cache, tally)
                to_fetch += [entry.path for entry in entries]
                size += sum(entry.size or 0 for entry in entries)
                requests += _requests(entries, subset)

        failures = in_list_order(pinning.failures + tally.failures)
        is_clean = are_allowed(failures, pinning.entries.count, options.allow_missing)
        failed = [failure.path for failure in failures if failure.cause != "bad_name"]
        await in_thread(state.select, failed)
        request = await subset.request()
        share = share_of(request.shard, is_automatic=options.shard == "auto")
        switches = options.switch or is_switched(dest)
        leftovers = Leftovers(state, inputs, source.is_labels, share, switches=switches)
        to_prune = await in_thread(leftovers.removable) if options.prune and is_clean else []
        left = await in_thread(leftovers.count) - len(to_prune)

    if subset.names_unconfirmed:  # a download asks for each name, and needs no sizes beforehand
        requests += tally.skipped - tally.reused["cached"] + len(failed)
    else:
        requests += engine.requests
    return Preview(
        **report_fields(request, tally, failures, are_missing=is_clean),
        dest=os.path.abspath(dest),
        files=pinning.entries.count,
        downloaded=len(to_fetch),
        pruned=len(to_prune),
        leftovers=left,
        bytes=size,
        seconds=round(monotonic() - started, 3),
        requests=requests,
        free_bytes=shutil.disk_usage(nearest_existing(dest)).free,
        to_fetch=sorted(to_fetch),
        to_prune=to_prune,
    )


def _uncached(entries: list[Entry], cache: FolderCache | None, tally: Tally) -> list[Entry]:
    """Counts the others."""
    lacking = []
    for entry in entries:
        if cache and cache.has(entry):
            tally.reuse("cached", entry)
        else:
            lacking.append(entry)
    return lacking


def _requests(entries: list[Entry], subset: Subset) -> int:
    pacer = subset.engine.limiter.pacer
    runs = sum(1 for _ in jobs.join_neighbours(filter(jobs.joins_runs, entries), pacer))
    alone = (entry.size or 1 for entry in entries if not jobs.joins_runs(entry))
    step = jobs.range_size(pacer)
    return runs + sum(math.ceil(size / step) for size in alone)

"""What a download would do, worked out by the same plan, with nothing in DEST changed."""

import contextlib
import math
import os
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from time import monotonic
from typing import Any

from stager.destination.folder import Folder
from stager.destination.state import State, copy_of_state
from stager.engine import jobs
from stager.files import nearest_existing
from stager.options import Options
from stager.progress import reporting
from stager.selection.entry import Entry
from stager.sources.failures import Failure, are_allowed, in_list_order
from stager.sources.pinning import Pinning
from stager.sources.request import EntryStream
from stager.sources.subset import Subset
from stager.staging.plan import Plan
from stager.staging.pruning import Leftovers, share_of
from stager.staging.report import Report, Tally
from stager.staging.reuse import CacheAccess, FolderCache, Reuse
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
    with contextlib.ExitStack() as stack:
        path = dest if os.path.lexists(dest) else stack.enter_context(tempfile.TemporaryDirectory())
        folder = stack.enter_context(contextlib.closing(Folder(path, create=False)))
        state = stack.enter_context(copy_of_state(folder))
        await in_thread(state.load)
        cache = None
        access = CacheAccess.of(options, subset.store.url)
        if access is not None and os.path.isdir(access.cache_dir):
            cache = stack.enter_context(contextlib.closing(FolderCache(access, folder)))
        return await _preview(subset, os.path.abspath(dest), folder, state, cache, options, inputs)


class _Foresight(Reuse):
    async def sift(self, entries: list[Entry], origin: Callable[[Entry], str]) -> list[Entry]:
        left = []
        ways = await in_thread(self.foresee, entries)
        for entry, how in zip(entries, ways, strict=True):
            if how is None:
                left.append(entry)
            else:
                self._tally.reuse(how, entry)
        return left


async def _preview(
    subset: Subset,
    dest: str,
    folder: Folder,
    state: State,
    cache: FolderCache | None,
    options: Options,
    inputs: tuple[str, ...],
) -> Preview:
    started, source, engine = monotonic(), subset.source, subset.engine
    pinning, tally = Pinning(subset, options.allow_missing), Tally(digesting=False)
    sized = EntryStream(pinning.batches, lambda _: None)
    plan = Plan(source, sized, folder, state, tally, checksum=options.checksum)
    plan.ignore_room()
    reuse = _Foresight(engine, subset.store, folder, tally, cache, options.checksum, state)
    to_fetch: list[str] = []
    requests = 0
    async with (
        reporting(options.progress, pinning.progress),
        contextlib.aclosing(plan.tasks(reuse, prune=options.prune)) as batches,
    ):
        async for tasks in batches:
            to_fetch += [entry.path for entry, _ in tasks]
            requests += _requests([entry for entry, _ in tasks], subset)
    failures = in_list_order(pinning.failures + tally.failures)
    if subset.names_unconfirmed:  # a download asks for each name, and needs no sizes beforehand
        requests += (
            tally.skipped
            - tally.reused["cached"]
            + sum(failure.cause != "bad_name" for failure in failures)
        )
    else:
        requests += engine.requests
    missing: list[Failure] = []
    if are_allowed(failures, pinning.entries.count, options.allow_missing):
        failures, missing = [], failures
    await in_thread(state.select, [f.path for f in (*failures, *missing) if f.cause != "bad_name"])
    request = await subset.request()
    share = share_of(request.shard, is_automatic=options.shard == "auto")
    leftovers = Leftovers(folder, state, inputs, source.is_labels, share)
    to_prune = await in_thread(leftovers.removable) if options.prune and not failures else []
    return Preview(
        source=source.url,
        dest=dest,
        dataset=source.dataset,
        digest=source.digest,
        shard=request.shard,
        files=pinning.entries.count,
        downloaded=len(to_fetch),
        skipped=tally.skipped,
        cached=tally.reused["cached"],
        adopted=tally.reused["adopted"],
        failed=len(failures),
        missing=len(missing),
        pruned=len(to_prune),
        leftovers=await in_thread(leftovers.count) - len(to_prune),
        bytes=plan.known_bytes,
        seconds=round(monotonic() - started, 3),
        requests=requests,
        rows=subset.account.as_dict() if subset.account else None,
        failures=failures,
        missing_names=missing,
        free_bytes=shutil.disk_usage(nearest_existing(dest)).free,
        to_fetch=sorted(to_fetch),
        to_prune=to_prune,
        _base=request.base,
    )


def _requests(entries: list[Entry], subset: Subset) -> int:
    pacer = subset.engine.gate.pacer
    runs = sum(1 for _ in jobs.join_neighbours(filter(jobs.joins_runs, entries), pacer))
    alone = (entry.size or 1 for entry in entries if not jobs.joins_runs(entry))
    step = jobs.range_size(pacer)
    return runs + sum(math.ceil(size / step) for size in alone)

"""Opens a selection for reading at random: first its index, then a reader in each process."""

import math
from contextlib import aclosing
from dataclasses import replace

from stager.cache.contents import Cache, cache_dir_at
from stager.engine.engine import Engine
from stager.errors import UsageError
from stager.files import Place
from stager.options import Options
from stager.progress import reporting
from stager.reading.index import Index, build_index
from stager.reading.reader import Reader
from stager.selection.shards import Shard
from stager.sources.failures import Failure, in_list_order, unusable
from stager.sources.listing import Batches
from stager.sources.open_subset import open_subset
from stager.sources.pinning import Pinning
from stager.sources.request import Source, request_hash
from stager.sources.session import Session
from stager.sources.subset import Subset
from stager.storage.base import Cause
from stager.storage.refusals import archived_error
from stager.threads import in_thread
from stager.units import Allowance

ANY = Allowance(100, is_percent=True)
_FEW_PER_NODE = 20
_READ_TIMEOUT = 60.0


def reading_engine(session: Session, options: Options) -> Engine:
    return Engine(session.limiter, options.read_timeout or _READ_TIMEOUT)


def cache_dir_of(options: Options) -> str:
    return cache_dir_at(options.cache_dir)


async def open_index(
    place: Place, options: Options, *, with_archived: bool
) -> tuple[Index, list[Failure], Source]:
    """The files that exist, each in one version so that all processes read the same.

    It also gives the names that were left out, and where the bytes are.
    """
    clashes: list[Failure] = []
    async with Session(options) as session:
        subset = await open_subset(session, place, options, reading_engine(session, options))
        # A folder may hold one node's shard, and so lack a long stretch of the list.
        pinning = Pinning(subset, ANY if subset.source.local_path else options.allow_missing)
        async with reporting(options.progress, pinning.progress):
            index = await build_index(
                pinning.batches() if with_archived else _without_archived(pinning),
                lambda entry: clashes.append(unusable(entry)),
                subset.lister.modified if subset.is_listed else None,
            )
    failures = in_list_order(pinning.failures + clashes)
    # A node's shard may hold none of a short list's names.
    held = subset.staged and subset.staged.shard
    if not len(index) and len(failures) > (_FEW_PER_NODE * Shard.parse(held).count if held else 0):
        raise UsageError(
            f"None of the names can be read from {subset.source.url}. The first is "
            f"{failures[0].path!r}: {failures[0].detail} Names are relative to the source."
        )
    source = replace(subset.source, shard_of=_shard_of(subset))
    if staged := subset.staged:
        below = next(
            (one for one, count in staged.shards_met.items() if 2 * count > len(index)), None
        )
        source = replace(source, shard=staged.shard, shard_below=below)
    return index, failures, source


def _shard_of(subset: Subset) -> str | None:
    """Equal on all nodes whose shards add up."""
    if (chosen := subset.selection).nodes == 1:
        return None
    globs = map(sorted, (chosen.include, chosen.exclude, chosen.everywhere))
    draw = chosen.take, chosen.sample, chosen.sample and chosen.seed, chosen.group_by_stem
    return request_hash(*globs, draw, chosen.stable_shards or subset.order_sum)


async def _without_archived(pinning: Pinning) -> Batches:
    lister = pinning.subset.lister
    lister.most_archived = math.inf
    archived, detail = lister.archived, archived_error().detail
    async with aclosing(pinning.batches()) as batches:
        async for batch in batches:
            for entry in (entry for entry in batch if entry.path in archived):
                pinning.failures.append(
                    Failure(entry.path, entry.row, Cause.ARCHIVED.value, detail)
                )
            yield [entry for entry in batch if entry.path not in archived]


async def reopen(
    source: Source, index: Index, options: Options, *, guess: bool, run: int | None = None
) -> tuple[Reader, Session]:
    """A reader of an index that another process may have built. Close the session after use.

    With `guess`, it looks for an order in the reads. Processes that serve one mount give the same
    `run` in the cache.
    """
    session = Session(options)
    try:
        store = await session.open_store(source.address)
        if store.url != source.url:
            raise UsageError(
                f"The source was {source.url} when it was opened, and is {store.url} in this "
                "process. Give every process the same account settings."
            )
        cache = await in_thread(Cache, cache_dir_of(options), options.cache_size, run)
        cache.space.settle()
        session.callback(cache.close)
        engine = reading_engine(session, options)
        reader = Reader(index, engine, store, cache, checksum=options.checksum, guess=guess)
        session.push_async_callback(reader.aclose)
        return reader, session
    except BaseException:
        await session.aclose()
        raise

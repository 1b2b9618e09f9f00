"""A download's part in replication, from meeting the other nodes to leaving them."""

import importlib.util
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, ExitStack, aclosing, asynccontextmanager, closing, suppress
from functools import partial
from typing import NamedTuple

from stager.errors import DiskError, UsageError
from stager.launchers import detect_rendezvous
from stager.options import Options
from stager.peers import torch_links
from stager.peers.agreement import Agreement, ReadProof
from stager.peers.exchange import Exchange
from stager.peers.group import Connect, Group, Links
from stager.peers.pieces import Pieces, cut, piece_size, weight_of
from stager.progress import log
from stager.selection.scratch import Spool, scratch_error
from stager.sources.listing import Batches
from stager.sources.registry import Reference
from stager.sources.request import EntryStream, request_hash
from stager.sources.subset import Subset
from stager.threads import in_thread, iterate_in_thread


class Replica(NamedTuple):
    """What a node is to stage, as all have agreed, and what brings it."""

    subset: Subset
    entries: EntryStream
    exchange: Exchange


def launcher_links(options: Options) -> Connect | None:
    """How to reach the other nodes of this process's launcher, or None if there are none."""
    check_needs(options)
    place = detect_rendezvous(os.environ)
    return place and partial(torch_links.connect, place)


def check_needs(options: Options) -> None:
    """The checks that can be made before a launcher has started the job."""
    if options.shard is not None:
        raise UsageError(
            "--replicate gives every node everything, and --shard gives each a share. Give either."
        )
    with suppress(UsageError):
        if detect_rendezvous(os.environ) is None:
            return
    if importlib.util.find_spec("torch") is None:
        raise UsageError(
            "--replicate moves files between nodes with torch.distributed, and torch is not "
            "installed. Install stager's extra `torch`, or leave out --replicate."
        )


@asynccontextmanager
async def replicating(
    connect: Connect,
    wait: float,
    options: Options,
    typed: str,
    subset: Subset,
    open_version: Callable[[str], Awaitable[Subset]],
) -> AsyncIterator[Replica | None]:
    """None if this node is on its own. Leaving the block waits for those that still need it.

    `typed` is SOURCE as it was given, which for a dataset may be a name that moves.
    """
    key, is_known = await _key(typed, subset)
    async with AsyncExitStack() as stack:

        async def agree(links: Links) -> Replica:
            spool = stack.enter_context(closing(Spool()))
            pieces = stack.enter_context(closing(Pieces()))
            files = stack.enter_context(ExitStack())  # they outlast the group, which reads them
            group = Group(links, wait)
            stack.push_async_callback(group.close)
            pinned = files.enter_context(Agreement(group, subset, options.allow_missing))

            await pinned.reach(alone=not (is_known or subset.manifest))
            agreed = subset
            if _is_other_version(pinned.dataset, subset.source.dataset):
                agreed = await open_version(str(pinned.dataset))
            if pinned.manifest:
                weight = await _gather(iterate_in_thread(pinned.batches()), spool)
                proof = pinned.proof
            else:
                weight = await _gather(agreed.entries(spread=True).batches(), spool)
                proof = await in_thread(ReadProof, agreed, spool.entries())
            await in_thread(pieces.fill, cut(spool.entries(), piece_size(weight, len(group.nodes))))

            unpinned = {entry.path for entry in pinned.unpinned}
            stream = EntryStream(lambda: iterate_in_thread(spool.batches()), lambda _: None)
            exchange = Exchange(group, pieces, proof, unpinned, agreed.engine)
            return Replica(agreed, stream, exchange)

        links = await stack.enter_async_context(connect(f"{key}-{options.preserve_times:d}", wait))
        try:
            replica = await agree(links) if links.others else None
        except (OSError, DiskError) as error:
            with suppress(OSError):  # closing a file tries its write again
                await stack.aclose()
            failure = scratch_error(error) if isinstance(error, OSError) else error
            if not is_known:  # the list cannot be read again
                raise failure from None
            log.warning("This node cannot replicate, so all comes from storage: %s.", failure)
            replica = None
        yield replica
        if replica:
            await replica.exchange.stay()


async def _key(typed: str, subset: Subset) -> tuple[str, bool]:
    """A hash of the request, and whether it covers the names. It cannot cover a pipe's."""
    source = subset.source
    names = await in_thread(subset.names.fingerprint) if subset.names else None
    what = typed if source.dataset else (source.url, source.digest)
    return request_hash(what, subset.selection, names), names != ""


def _is_other_version(theirs: str | None, own: str | None) -> bool:
    if theirs is None or own is None or theirs == own:
        return False
    first, second = Reference.parse(theirs), Reference.parse(own)
    return (first.name, first.labels) == (second.name, second.labels)


async def _gather(batches: Batches, spool: Spool) -> int:
    weight = 0
    async with aclosing(batches):
        async for batch in batches:
            weight += weight_of(batch)
            spool.add(batch)
    return weight

"""Which ranks of a job hold which dataset."""

import hashlib
import os
import socket
from collections import Counter
from typing import NamedTuple
from urllib.parse import urlsplit

import torch.distributed

from stager.adapters.torch.views import Origin, View, spread
from stager.errors import UsageError

_ITEMS_IN_DIGEST = 1024
_NAMES_COMPARED = 64

Order = dict[str, object]  # the sampler's arguments that decide it
Origins = dict[str, Origin]  # by folder


class Fingerprint(NamedTuple):
    """Enough of a rank's dataset to tell whether another rank has the same."""

    digest: str
    items: int
    some_names: tuple[str, ...]
    shards: tuple[tuple[str, int], ...]  # of each Dataset in it, with its number of files


class _Peer(NamedTuple):
    """What a rank tells the others."""

    dataset: Fingerprint
    host: str
    order: Order
    glimpses: list[dict[str, int]]
    origins: list[Origins]


class Ranks(NamedTuple):
    """`rank` and `on_this_host` are numbered among the ranks with the same dataset as this one."""

    mine: Fingerprint
    counts: dict[Fingerprint, int]  # how many ranks hold each dataset
    rank: int
    on_this_host: list[int]

    @classmethod
    def of(cls, view: View, rank: int | None, ranks: int | None, order: Order) -> "Ranks":
        compared = view.sources if ranks is None and world_size() > 1 else ()
        origins = [source.origins() for source in compared]
        glimpses = [source.folder.glimpses() if source.folder else {} for source in compared]
        me = _Peer(_fingerprint(view), socket.gethostname(), order, glimpses, origins)
        peers = [me]
        if rank is not None or ranks is not None:
            if type(rank) is not int or type(ranks) is not int or not 0 <= rank < ranks:
                raise UsageError(
                    "Give `rank`, which counts from 0, and `num_replicas` together, not "
                    f"{rank!r} and {ranks!r}."
                )
            if _spans_nodes(ranks) and any(source.shard for source in view.sources):
                raise UsageError(
                    "This node holds only a shard, which `num_replicas` would split among all the "
                    "job's ranks, so most of it would go unread. Leave out `rank` and "
                    "`num_replicas`, or count only the ranks that hold this shard."
                )
            peers *= ranks
        elif world_size() > 1:
            peers, rank = peers * world_size(), torch.distributed.get_rank()
            torch.distributed.all_gather_object(peers, me)
        elif os.environ.get("WORLD_SIZE", "1") != "1":
            raise too_early()
        held = {peer.dataset for peer in peers}
        if len(held) > 1 and len({dataset.digest for dataset in held}) == 1:
            # They have selected only files that every shard holds.
            whole = me.dataset._replace(shards=tuple(("", n) for _, n in me.dataset.shards))
            me, peers = me._replace(dataset=whole), [p._replace(dataset=whole) for p in peers]
        sharers = [at for at, peer in enumerate(peers) if peer.dataset == me.dataset]
        on_this_host = [number for number, at in enumerate(sharers) if peers[at].host == me.host]
        fingerprints = Counter(peer.dataset for peer in peers)
        _check(view, me.dataset, list(fingerprints))
        _check_orders(order, [peers[at].order for at in sharers])
        if ranks is None:  # else the other ranks' shards are not known
            hosts = os.environ.get("GROUP_WORLD_SIZE") or str(len({peer.host for peer in peers}))
            _check_coverage(view, list(fingerprints), hosts if len(peers) > 1 else "1")
            _check_origins(view, origins, [peer.origins for peer in peers])
            _check_glimpses(glimpses, [peers[at].glimpses for at in sharers])
        return cls(me.dataset, fingerprints, sharers.index(rank or 0), on_this_host)


def world_size() -> int:
    is_joined = torch.distributed.is_available() and torch.distributed.is_initialized()
    return torch.distributed.get_world_size() if is_joined else 1


def _spans_nodes(ranks: int) -> bool:
    """Whether so many are all the ranks of a job of several nodes."""
    is_whole_job = str(ranks) in (str(world_size()), os.environ.get("WORLD_SIZE"))
    return is_whole_job and str(ranks) not in ("1", os.environ.get("LOCAL_WORLD_SIZE"))


def too_early() -> UsageError:
    return UsageError(
        "The sampler was made before the process group, so every rank would read every file. Make "
        "it after init_process_group or Accelerator(), or in Lightning's train_dataloader(). Or "
        "give `rank` and `num_replicas`."
    )


def _fingerprint(view: View) -> Fingerprint:
    facts: list[object] = [view.locate(at)[1] for at in spread(view.length, _ITEMS_IN_DIGEST)]
    for source in view.sources:
        some = spread(source.length, _ITEMS_IN_DIGEST)
        facts += [source.length, *((source.path(at), source.size(at)) for at in some)]
    digest = hashlib.blake2b(ascii((view.length, facts)).encode(), digest_size=8).hexdigest()
    names = [
        source.path(at) for source in view.sources for at in spread(source.length, _NAMES_COMPARED)
    ]
    shards = tuple((source.shard, len(source.files.index)) for source in view.sources)
    return Fingerprint(digest, view.length, tuple(names), shards)


def _check(view: View, mine: Fingerprint, fingerprints: list[Fingerprint]) -> None:
    if not all(fingerprint.items for fingerprint in fingerprints):
        raise UsageError("A rank's dataset is empty. Use fewer shards than there are files.")
    for other in fingerprints:
        # Shards may share names, through `everywhere`.
        if other != mine and [*dict(other.shards)] == [*dict(mine.shards)]:
            shared = [
                name
                for name in other.some_names
                if any(source.files.index.find(name) is not None for source in view.sources)
            ]
            if 2 * len(shared) > len(other.some_names):
                raise UsageError(
                    f"Ranks hold different datasets with the same names, such as {shared[0]!r}, so "
                    "an epoch would repeat them. Pin the selection in a manifest, and seed any "
                    "random split. If each rank is to read all of its own, give rank=0 and "
                    "num_replicas=1."
                )


def _check_orders(mine: Order, sharers: list[Order]) -> None:
    """Ranks split one order. With a seed each, they would repeat samples and leave others out."""
    for theirs in sharers:
        for name in mine:
            if theirs[name] != mine[name] and (mine["shuffle"] or name != "seed"):
                raise UsageError(
                    f"This rank's sampler has {name}={mine[name]!r} and another's "
                    f"{theirs[name]!r}, so samples would be lost. Give all ranks the same."
                )


def _check_coverage(view: View, fingerprints: list[Fingerprint], nodes: str) -> None:
    """A job may train on one shard on purpose, but not with as many nodes as there are shards."""
    for number, source in enumerate(view.sources):
        files = dict(each.shards[number] for each in fingerprints if number < len(each.shards))
        counts = {shard.partition("/")[2] for shard in files}
        if len(counts - {""}) > 1:
            raise UsageError(
                f"This job's ranks hold the shards {', '.join(sorted(filter(None, files)))}, which "
                "do not add up. Download again with `--shard auto`."
            )
        count = counts.pop() if len(counts) == 1 else ""
        if count.isdecimal() and len(files) < int(count) and (len(files) > 1 or count == nodes):
            raise UsageError(
                f"This job's ranks hold only {len(files)} of {count} shards, so the rest would go "
                "unread. Download again with `--shard auto`."
            )
        if (lacking := source.least_in_all - sum(files.values())) > 0:
            raise UsageError(
                f"At least {lacking:,} of the names in `files` are in no node's shard. Download "
                "with the same list and `--shard auto`, or raise `allow_missing`."
            )


def _check_origins(view: View, own: list[Origins], by_rank: list[list[Origins]]) -> None:
    """Nodes download at different moments, and one that fails may keep the last version."""
    for number, source in enumerate(view.sources if own else ()):
        others = (origins[number] for origins in by_rank if number < len(origins))
        for place, theirs in {each for origins in others for each in origins.items()}:
            if mine := own[number].get(place):
                _check_origin(mine, theirs, is_shard=bool(source.shard))


def _check_origin(own: Origin, other: Origin, *, is_shard: bool) -> None:
    mine, theirs = own.source, other.source
    if "://" in mine and "://" in theirs:  # another account may hold a copy
        differs = is_shard and urlsplit(mine).path != urlsplit(theirs).path
    else:
        differs = mine != theirs and mine.partition(":")[0] == theirs.partition(":")[0]
    if differs:
        raise UsageError(
            f"This rank's files are of {mine}, and another's are of {theirs}. Download the same on "
            "every node."
        )
    if is_shard and own.shard_of and other.shard_of and own.shard_of != other.shard_of:
        raise UsageError(
            "The nodes' shards were cut from different lists, manifests or flags, so they do not "
            "add up. Give every node the same, in the same order."
        )


def _check_glimpses(own: list[dict[str, int]], sharers: list[list[dict[str, int]]]) -> None:
    """Ranks with the same names and sizes split one order, so their bytes must be the same too."""
    for theirs in sharers:
        for mine, other in zip(own, theirs, strict=True):
            if differing := [name for name in mine if other.get(name, mine[name]) != mine[name]]:
                raise UsageError(
                    f"Another rank's {differing[0]!r} has other bytes than this one's, so an epoch "
                    "would mix two datasets. Download the same on every node."
                )

"""Stage a dataset on the nodes of a Ray cluster.

Each node gets an actor. It runs the node's download, takes the other nodes' messages when they
replicate, and keeps the autoscaler from removing the node.
"""

import contextlib
import os
import queue
import tempfile
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Unpack

import stager
from stager.blocking import run
from stager.errors import StagerError, UnavailableError, UsageError
from stager.files import Place
from stager.launchers import JOB_VARIABLE
from stager.node.download_job import stage
from stager.node.refusals import record_refusal
from stager.options import (
    COUNT,
    POSITIVE,
    ConnectionOptions,
    DownloadOptions,
    ManifestOptions,
    Options,
    ReplicationOptions,
    StagingOptions,
    TimeoutOptions,
    only,
)
from stager.peers.group import Link, LinkError, Links
from stager.progress import log
from stager.sources.failures import Failure
from stager.sources.registry import REGISTRY_VARIABLE, is_reference
from stager.sources.request import request_hash
from stager.staging.report import Report
from stager.storage.body import Bytes
from stager.storage.settings import as_storage_options, read_settings
from stager.storage.urls import BLOB_SCHEMES, parse_location, scheme_of
from stager.threads import in_thread

try:
    import ray
    from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
except ImportError:
    raise UsageError("stager.adapters.ray needs Ray. Install stager's extra `ray`.") from None

__all__ = ["ClusterReport", "NodeReport", "download"]

_POLL_SECONDS = 0.5
_TELL_SECONDS = 60
_MAX_STARTS = 8
_SHARDING_OPTIONS = ("group_by_stem", "stable_shards", "everywhere")


@dataclass(frozen=True)
class NodeReport:
    index: int  # the node's shard, from 0
    node_id: str
    hostname: str
    report: Report


class _Actors(list[Any]):
    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _Actors, ()  # a copy of the report keeps no node up


@dataclass(frozen=True)
class ClusterReport:
    digest: str | None  # of the manifest that every node staged from
    nodes: list[NodeReport]  # in the order of their indexes
    failures: list[Failure] = field(repr=False)  # names that were not found, and files that failed
    missing_names: list[Failure] = field(default_factory=list, repr=False)  # within `allow_missing`
    _actors: _Actors | None = field(default=None, repr=False, compare=False)

    @property
    def failed(self) -> int:
        return len(self.failures)

    @property
    def missing(self) -> int:
        return len(self.missing_names)

    def as_dict(self) -> dict[str, Any]:
        nodes = [vars(node) | {"report": node.report.as_dict()} for node in self.nodes]
        return {
            "digest": self.digest,
            "failed": self.failed,
            "missing": self.missing,
            "nodes": nodes,
        }


def download(  # type: ignore[misc]  # `replicate` is also one of the options
    source: Place,
    dest: Place | Callable[[], Place],
    *,
    replicate: bool = False,
    nodes: int | None = None,
    resource: str | None = None,
    node_timeout: float = 600,
    **options: Unpack[DownloadOptions],
) -> ClusterReport:
    """Give each node its shard of the selection at `dest`, or with `replicate` all of it.

    The selection is pinned once, here, so all nodes agree. It takes the nodes that have
    `resource`, or any CPU or GPU: `nodes` of them, or all that are alive. The share of a node
    that is lost goes to one that has none, for which it waits up to `node_timeout` seconds.
    A `dest` that is a function is called on each node. With `replicate`, each node fetches a
    part, and gets the rest from the others through the object store.

    An autoscaler is asked for the nodes that are lacking. It leaves them all up for as long as
    the returned report is kept.
    """
    if options.get("dry_run"):
        raise UsageError("A dry run is for one node. Call stager.download with `shard` for it.")
    if not ray.is_initialized():
        raise UsageError("Connect to the cluster with ray.init() first.")

    with tempfile.TemporaryDirectory(prefix="stager-") as folder:
        path = os.path.join(folder, "cluster.stager")
        try:
            count = _node_count(nodes, resource)
            POSITIVE.parse(node_timeout, "node_timeout")
            if Options(DownloadOptions, options).shard is not None:
                raise UsageError("Each node is given its shard, so leave out `shard`.")
            pinned = stager.manifest(source, path, **only(ManifestOptions, options))
        except StagerError as error:
            _tell_nodes(dest, resource, error)
            raise
        if pinned.is_of_failures:  # the nodes would take it for all that is wanted
            raise UsageError(
                "To retry on a cluster, repeat the first call. It skips what is already there."
            )
        if pinned.path is None:
            _tell_nodes(dest, resource, StagerError("No name of the last request could be pinned."))
            return ClusterReport(None, [], pinned.failures)
        with open(path, "rb") as file:
            manifest = ray.put(file.read())
    shared = _connection(source, options) | only(StagingOptions, options)
    shared |= only(TimeoutOptions, options) | only(ReplicationOptions, options)
    shared |= {key: value for key, value in options.items() if key in _SHARDING_OPTIONS}
    shared["progress"] = False
    shared["allow_missing"] = None  # pinning has applied it, to the whole selection
    if pinned.missing and shared.pop("prune", False):  # a node may hold a name's only copy
        log.warning("Nothing is pruned, because some names are missing from storage.")
    job = request_hash(list(_usable_nodes(resource))[:count])[:12]  # these get the shards, in order
    request = _Request(manifest, pinned.dataset, pinned.failed, dest, shared, replicate, job)
    reports, actors = _Cluster(request, count, resource, node_timeout).run()
    failed = (failure for node in reports for failure in node.report.failures)
    failures = list(dict.fromkeys([*pinned.failures, *failed]))
    return ClusterReport(pinned.digest, reports, failures, pinned.missing_names, actors)


def _node_count(nodes: int | None, resource: str | None) -> int:
    if nodes is not None:
        COUNT.parse(nodes, "nodes")
    if count := nodes or len(_usable_nodes(resource)):
        return count
    raise UsageError(
        f"No live node has {resource or 'a CPU or a GPU'}. Give `nodes` to ask for some."
    )


def _tell_nodes(
    dest: Place | Callable[[], Place], resource: str | None, error: StagerError
) -> None:
    """Their folders must not stay ready with what an earlier request left."""

    def refuse() -> None:
        run(record_refusal([dest() if callable(dest) else dest], error))

    remote: Any = ray.remote
    places = (NodeAffinitySchedulingStrategy(node, soft=False) for node in _usable_nodes(resource))
    tasks = [remote(num_cpus=0, scheduling_strategy=place)(refuse).remote() for place in places]
    ray.wait(tasks, num_returns=len(tasks), timeout=_TELL_SECONDS)


def _connection(source: Place, options: dict[str, Any]) -> dict[str, Any]:
    """A manifest holds no secret, so a SAS that was typed in a URL travels beside it."""
    given = only(ConnectionOptions, options)
    storage = as_storage_options(given.get("storage_options"))
    url = os.fspath(source)
    if is_reference(url, given.get("registry")):
        url = os.fspath(given.get("registry") or os.environ.get(REGISTRY_VARIABLE, ""))
    if scheme_of(url) in BLOB_SCHEMES:
        location = parse_location(url, read_settings(storage).endpoint)
        storage.setdefault("endpoint", location.endpoint.url)
        if location.sas:
            given.pop("sas_file", None)
            storage = {
                "account_name": location.endpoint.account,
                "endpoint": location.endpoint.url,
                "sas_token": location.sas,
            }
    return given | {"storage_options": storage}


class _Request(NamedTuple):
    """What every node is told."""

    manifest: Any  # a reference to its bytes in the object store
    dataset: str | None  # the registered version that the manifest was made from
    unpinned: int  # names that the manifest lacks
    dest: Place | Callable[[], Place]
    keywords: dict[str, Any]
    replicate: bool
    job: str


class _Node:
    """The actor. It stages once, on one thread, while its other threads take messages."""

    def __init__(self, me: int, count: int) -> None:
        self._me = me
        self._inboxes = [queue.SimpleQueue[bytes | None]() for _ in range(count)]
        self._has_left = False

    def stage(self, request: _Request, others: dict[int, Any]) -> Report | StagerError:
        @contextlib.asynccontextmanager
        async def connect(key: str, wait: float) -> AsyncIterator[Links]:
            links: dict[int, Link] = {
                node: _RayLink(self._me, node, others, self._inboxes[node]) for node in others
            }
            yield Links(self._me, links)

        manifest, dataset, unpinned, dest, keywords, replicate, job = request
        os.environ[JOB_VARIABLE] = job
        shard = None if replicate else f"{self._me}/{len(self._inboxes)}"
        try:
            with tempfile.NamedTemporaryFile(prefix="stager-", suffix=".stager") as file:
                file.write(ray.get(manifest))
                file.flush()
                options = Options(DownloadOptions, keywords | {"shard": shard})
                folder, links = dest() if callable(dest) else dest, connect if replicate else None
                return run(stage(file.name, folder, options, dataset, unpinned, links))
        except StagerError as error:
            return error  # raised, it would reach the caller wrapped in a traceback
        finally:
            self._has_left = True
            others.clear()  # actors that hold each other's handles would never end
            for inbox in self._inboxes:
                inbox.put(None)

    def deliver(self, sender: int, message: bytes) -> bool:
        if not self._has_left:
            self._inboxes[sender].put(message)
        return not self._has_left


class _RayLink(NamedTuple):
    me: int
    node: int
    actors: dict[int, Any]
    inbox: queue.SimpleQueue[bytes | None]

    async def send(self, parts: list[Bytes]) -> None:
        # Ray passes plain bytes through its object store unpickled, and frees them after the call.
        def deliver() -> Any:
            return ray.get(self.actors[self.node].deliver.remote(self.me, b"".join(parts)))

        with contextlib.suppress(ray.exceptions.RayError):
            if await in_thread(deliver):
                return
        raise LinkError

    async def receive(self) -> Bytes:
        if (message := await in_thread(self.inbox.get)) is None:
            raise LinkError
        return message


def _usable_nodes(resource: str | None) -> dict[str, str]:
    """Ids and hostnames, in an order that gives a rerun's nodes the same shards."""
    wanted = [resource] if resource else ["CPU", "GPU"]
    nodes = ray.nodes()  # type: ignore[no-untyped-call]
    return {
        node["NodeID"]: node["NodeManagerHostname"]
        for node in sorted(nodes, key=lambda node: (node["NodeManagerHostname"], node["NodeID"]))
        if node["Alive"] and any(map(node["Resources"].get, wanted))
    }


@dataclass
class _Share:
    index: int
    unplaced_since: float = field(default_factory=time.monotonic)
    node_id: str = ""
    actor: Any = None
    task: Any = None
    report: Report | None = None
    starts: int = 0


class _Cluster:
    """Keeps every share on a live node of its own until all are staged."""

    def __init__(self, request: _Request, count: int, resource: str | None, timeout: float) -> None:
        self._request = request
        self._shares = [_Share(index) for index in range(count)]
        self._resource = resource
        self._timeout = timeout
        self._demand: PlacementGroup | None = None

    def run(self) -> tuple[list[NodeReport], _Actors]:
        shares = self._shares
        try:
            while True:
                live = _usable_nodes(self._resource)
                for share in shares:
                    self._place(share, live)
                self._ask_for_nodes(not all(share.node_id for share in shares))
                self._start_idle()
                reports = [
                    NodeReport(share.index, share.node_id, live[share.node_id], share.report)
                    for share in shares
                    if share.report and not share.task
                ]
                if len(reports) == len(shares):
                    return reports, _Actors(share.actor for share in shares)
                self._collect(live)
        except BaseException:
            for share in shares:
                if share.actor:
                    ray.kill(share.actor)
            raise
        finally:
            self._ask_for_nodes(False)

    def _ask_for_nodes(self, are_lacking: bool) -> None:
        """An autoscaler learns of the need from a placement group that wants one node a share."""
        if are_lacking and self._demand is None:
            bundles = [{self._resource or "CPU": 0.001}] * len(self._shares)
            self._demand = placement_group(bundles, strategy="STRICT_SPREAD")
        elif not are_lacking and self._demand is not None:
            remove_placement_group(self._demand)  # training may need every whole CPU and GPU
            self._demand = None

    def _place(self, share: _Share, live: dict[str, str]) -> None:
        if share.node_id in live:
            return
        if share.node_id:  # even a finished share starts again, since its disk has gone too
            log.warning("Node %s is lost. Share %d needs another.", share.node_id, share.index)
            share = self._shares[share.index] = _Share(share.index)
        taken = {other.node_id for other in self._shares}
        share.node_id = next((node_id for node_id in live if node_id not in taken), "")
        if share.node_id:
            share.actor = self._new_actor(share)
        elif time.monotonic() - share.unplaced_since > self._timeout:
            raise UnavailableError(
                f"No node came for share {share.index} of {len(self._shares)} in "
                f"{self._timeout:g} s. Add a node, or call again with fewer `nodes`."
            )

    def _new_actor(self, share: _Share) -> Any:
        place = NodeAffinitySchedulingStrategy(share.node_id, soft=False)
        remote: Any = ray.remote
        kind = remote(num_cpus=0, max_concurrency=4, scheduling_strategy=place)(_Node)
        return kind.remote(share.index, len(self._shares))

    def _start_idle(self) -> None:
        placed = [share for share in self._shares if share.node_id]
        idle = [share for share in placed if not (share.task or share.report)]
        if self._request.replicate and idle:
            # A replacement waits until the others are done. Then all run again, to fill it.
            idle = [] if any(share.task for share in placed) else placed
        for share in idle:
            if share.starts:
                ray.kill(share.actor)
                share.actor = self._new_actor(share)
            share.starts += 1
        peers = idle if self._request.replicate else []
        for share in idle:
            others = {other.index: other.actor for other in peers if other is not share}
            share.task = share.actor.stage.remote(self._request, others)

    def _collect(self, live: dict[str, str]) -> None:
        running = {share.task: share for share in self._shares if share.task}
        if not running:
            time.sleep(_POLL_SECONDS)
            return
        done, _ = ray.wait(list(running), num_returns=len(running), timeout=_POLL_SECONDS)
        for task in done:
            share = running[task]
            share.task = None
            where = f"Share {share.index}, on {live[share.node_id]}"
            try:
                result = ray.get(task)
            except ray.exceptions.RayTaskError:
                raise
            except ray.exceptions.RayError as error:
                if share.starts >= _MAX_STARTS:
                    raise UnavailableError(f"{where}: Ray keeps losing its task. {error}") from None
                time.sleep(share.starts)  # Ray may not know yet that the whole node has gone
                share.report = None
                continue
            if isinstance(result, StagerError):
                named = type(result)(f"{where}: {result}")
                named.report = result.report
                raise named
            # A node that ran again only to fill a replacement keeps the report of its own work.
            if not share.report or result.failed != share.report.failed:
                share.report = result

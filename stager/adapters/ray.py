"""Stage a dataset on the nodes of a Ray cluster."""

import os
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Unpack

import stager
from stager.blocking import run
from stager.errors import StagerError, UnavailableError, UsageError
from stager.files import Place
from stager.node.download_job import stage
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
from stager.peers.group import Connect
from stager.progress import log
from stager.sources.failures import Failure
from stager.sources.registry import REGISTRY_VARIABLE, is_reference
from stager.staging.report import Report
from stager.storage.settings import as_storage_options, read_settings
from stager.storage.urls import BLOB_SCHEMES, parse_location, scheme_of

try:
    import ray
    from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
except ImportError:
    raise UsageError("stager.adapters.ray needs Ray. Install stager's extra `ray`.") from None

from stager.adapters.ray_links import THREADS, RayNode

__all__ = ["ClusterReport", "NodeReport", "download"]

_POLL_SECONDS = 0.5
_MAX_STARTS = 8
_TINY_AMOUNT = 0.001  # of a resource
_DEAL_OPTIONS = ("group_by_stem", "stable_shards", "everywhere")


@dataclass(frozen=True)
class NodeReport:
    index: int  # the node's shard, from 0
    node_id: str
    hostname: str
    report: Report


@dataclass(frozen=True)
class ClusterReport:
    digest: str | None  # of the manifest that every node staged from
    nodes: list[NodeReport]  # in the order of their indexes
    failures: list[Failure] = field(repr=False)  # names that were not found, and files that failed
    missing_names: list[Failure] = field(default_factory=list, repr=False)  # within `allow_missing`
    _keep_alive: "_KeepAlive | None" = field(default=None, repr=False, compare=False)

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
    if nodes is not None:
        COUNT.parse(nodes, "nodes")
    POSITIVE.parse(node_timeout, "node_timeout")
    if Options(DownloadOptions, options).shard is not None:
        raise UsageError("Each node is given its shard, so leave out `shard`.")
    if options.get("dry_run"):
        raise UsageError("A dry run is for one node. Call stager.download with `shard` for it.")
    if not ray.is_initialized():
        raise UsageError("Connect to the cluster with ray.init() first.")
    count = nodes or len(_usable_nodes(resource))
    if not count:
        raise UsageError(
            f"No live node has {resource or 'a CPU or a GPU'}. Give `nodes` to ask for some."
        )

    with tempfile.TemporaryDirectory(prefix="stager-") as folder:
        path = os.path.join(folder, "cluster.stager")
        pinned = stager.manifest(source, path, **only(ManifestOptions, options))
        if pinned.path is None:
            return ClusterReport(None, [], pinned.failures)
        with open(path, "rb") as file:
            manifest = ray.put(file.read())
    shared = _connection(source, options) | only(StagingOptions, options)
    shared |= only(TimeoutOptions, options) | only(ReplicationOptions, options)
    shared |= {key: value for key, value in options.items() if key in _DEAL_OPTIONS}
    shared["progress"] = False
    shared["allow_missing"] = None  # pinning has applied it, to the whole selection
    arguments = manifest, pinned.dataset, pinned.failed, dest
    task = ray.remote(num_cpus=0, max_retries=0)(_stage_here)
    actor: Any = ray.remote(num_cpus=0, max_concurrency=THREADS)(RayNode)  # type: ignore[call-overload]
    actors: dict[int, Any] = {}

    def start_shards(places: dict[int, Any]) -> list[Any]:
        return [
            task.options(scheduling_strategy=place).remote(
                *arguments, shared | {"shard": f"{index}/{count}"}, None
            )
            for index, place in places.items()
        ]

    def start_replicas(places: dict[int, Any]) -> list[Any]:
        end_actors()
        for index, place in places.items():
            actors[index] = actor.options(scheduling_strategy=place).remote(index, list(places))
        return [
            node.run.remote(actors, _stage_here, *arguments, shared) for node in actors.values()
        ]

    def end_actors() -> None:
        while actors:
            ray.kill(actors.popitem()[1])

    start = start_replicas if replicate else start_shards
    cluster = _Cluster(count, resource, node_timeout, start, together=replicate)
    try:
        reports = cluster.run()
    finally:
        end_actors()
    failed = (failure for node in reports for failure in node.report.failures)
    failures = list(dict.fromkeys([*pinned.failures, *failed]))
    return ClusterReport(pinned.digest, reports, failures, pinned.missing_names, cluster.keep_alive)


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


def _stage_here(
    manifest: bytes,
    version: str | None,
    unpinned: int,
    dest: Place | Callable[[], Place],
    keywords: dict[str, Any],
    connect: Connect | None,
) -> Report | StagerError:
    with tempfile.NamedTemporaryFile(prefix="stager-", suffix=".stager") as file:
        file.write(manifest)
        file.flush()
        folder = dest() if callable(dest) else dest
        try:
            options = Options(DownloadOptions, keywords)
            return run(stage(file.name, folder, options, version, unpinned, connect))
        except StagerError as error:
            return error  # raised, it would reach the caller wrapped in a traceback


def _usable_nodes(resource: str | None) -> dict[str, str]:
    """Ids and hostnames, in an order that gives a rerun's nodes the same shards."""
    wanted = [resource] if resource else ["CPU", "GPU"]
    nodes = ray.nodes()  # type: ignore[no-untyped-call]
    return {
        node["NodeID"]: node["NodeManagerHostname"]
        for node in sorted(nodes, key=lambda node: (node["NodeManagerHostname"], node["NodeID"]))
        if node["Alive"] and any(map(node["Resources"].get, wanted))
    }


class _KeepAlive(dict[str, Any]):
    """An actor on each node, by its id. The autoscaler removes no node that runs one."""

    def hold(self, node_id: str) -> None:
        place = NodeAffinitySchedulingStrategy(node_id, soft=False)
        actor: Any = ray.remote(num_cpus=0)(_IdleActor)
        self[node_id] = actor.options(scheduling_strategy=place).remote()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _KeepAlive, ()  # a copy of the report holds nothing


class _IdleActor:
    pass


@dataclass
class _Share:
    index: int
    unplaced_since: float
    node_id: str | None = None
    task: Any = None
    report: Report | None = None
    earlier: Report | None = None  # of a node that runs again only to serve a replacement
    starts: int = 0


class _Cluster:
    """Keeps every share on a live node of its own until all are staged."""

    def __init__(
        self,
        count: int,
        resource: str | None,
        node_timeout: float,
        start: Callable[[dict[int, Any]], list[Any]],
        *,
        together: bool,
    ) -> None:
        """`start` takes the place of each share to start, and returns their tasks."""
        self._together = together
        self._shares = [_Share(index, time.monotonic()) for index in range(count)]
        self._resource = resource
        self._node_timeout = node_timeout
        self._start = start
        self._request: PlacementGroup | None = None
        self.keep_alive = _KeepAlive()

    def run(self) -> list[NodeReport]:
        try:
            while True:
                live = _usable_nodes(self._resource)
                for share in self._shares:
                    self._place(share, live)
                self._ask_for_nodes(any(share.node_id is None for share in self._shares))
                self._start_idle()
                reports = [
                    NodeReport(share.index, share.node_id, live[share.node_id], share.report)
                    for share in self._shares
                    if share.node_id and share.report
                ]
                if len(reports) == len(self._shares):
                    return reports
                self._collect(live)
        finally:
            self._ask_for_nodes(False)
            for share in self._shares:
                if share.task is not None:
                    ray.cancel(share.task)

    def _ask_for_nodes(self, are_lacking: bool) -> None:
        """A group that waits for a node apiece is how an autoscaler learns of the need."""
        if are_lacking and self._request is None:
            bundles = [{self._resource or "CPU": _TINY_AMOUNT}] * len(self._shares)
            self._request = placement_group(bundles, strategy="STRICT_SPREAD")
        elif not are_lacking and self._request is not None:
            remove_placement_group(self._request)  # training may need every whole CPU and GPU
            self._request = None

    def _place(self, share: _Share, live: dict[str, str]) -> None:
        now = time.monotonic()
        if share.node_id is not None and share.node_id not in live:
            # Also a share that was finished: its disk has gone with the node.
            log.warning("Node %s is lost. Share %d needs another.", share.node_id, share.index)
            share.node_id = share.task = share.report = share.earlier = None
            share.unplaced_since, share.starts = now, 0
        if share.node_id is None:
            taken = {other.node_id for other in self._shares}
            share.node_id = next((node_id for node_id in live if node_id not in taken), None)
            if share.node_id:
                self.keep_alive.hold(share.node_id)
        if share.node_id is None and now - share.unplaced_since > self._node_timeout:
            raise UnavailableError(
                f"No node came for share {share.index} of {len(self._shares)} in "
                f"{self._node_timeout:g} s. Add a node, or call again with fewer `nodes`."
            )

    def _start_idle(self) -> None:
        placed = [share for share in self._shares if share.node_id is not None]
        idle = [share for share in placed if share.task is None and share.report is None]
        if self._together and idle:
            # A replacement waits until the others are done, and then fills from them.
            idle = [] if any(share.task for share in placed) else placed
        if not idle:
            return
        places = {
            share.index: NodeAffinitySchedulingStrategy(str(share.node_id), soft=False)
            for share in idle
        }
        for share, task in zip(idle, self._start(places), strict=True):
            share.task, share.earlier, share.report = task, share.report or share.earlier, None
            share.starts += 1

    def _collect(self, live: dict[str, str]) -> None:
        running = {share.task: share for share in self._shares if share.task is not None}
        if not running:
            time.sleep(_POLL_SECONDS)
            return
        done, _ = ray.wait(list(running), num_returns=len(running), timeout=_POLL_SECONDS)
        for task in done:
            share = running[task]
            share.task = None
            where = f"Share {share.index}, on {live[str(share.node_id)]}"
            try:
                result = ray.get(task)
            except ray.exceptions.RayTaskError:
                raise
            except ray.exceptions.RayError as error:
                if share.starts >= _MAX_STARTS:
                    raise UnavailableError(f"{where}: Ray keeps losing its task. {error}") from None
                time.sleep(share.starts)  # Ray may not know yet that the whole node has gone
                continue
            if isinstance(result, StagerError):
                named = type(result)(f"{where}: {result}")
                named.report = result.report
                raise named
            share.report = (
                share.earlier if share.earlier and result.failed == share.earlier.failed else result
            )

"""A real Ray cluster on this machine: a head and two nodes, each with a folder for a disk."""

import gc
import json
import os
import shutil
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from random import Random

import pytest

import stager
from tests.adapters.data import gets
from tests.harness import tree, wait_until
from tests.harness.command import Background
from tests.harness.network import linked_hosts

BLOBS = {f"cam{n % 2}/{n:02}.jpg": f"photo {n}".encode() * 50 for n in range(12)}
SMALL = {"object_store_memory": 80 << 20, "node_ip_address": "127.0.0.1"}
QUICK_TO_NOTICE = {
    "health_check_initial_delay_ms": 0,
    "health_check_period_ms": 500,
    "health_check_failure_threshold": 3,
    "enable_metrics_collection": False,
}
# `ray start` joins a cluster only in a mode that looks for a route to the internet.
NODE = """
import signal, sys
from ray._private.node import Node
from ray._private.parameter import RayParams

own, head = sys.argv[1:]
role = {"gcs_server_port": 6379} if own == head else {"gcs_address": f"{head}:6379"}
small = {"num_cpus": 1, "object_store_memory": 80 << 20, "include_dashboard": False}
node = Node(RayParams(node_ip_address=own, **small, **role), head=own == head)
print("up", flush=True)
signal.pause()
"""
DRIVER = """
import json, os, sys, time
import ray
from stager.adapters.ray import download

source, top, head = sys.argv[1:]
ray.init(address=f"{head}:6379", _node_ip_address=head, log_to_driver=False)
while len(ray.nodes()) < 2:
    time.sleep(0.1)
reports = {}
for name, options in {"all": {"replicate": True}, "shares": {"everywhere": "index.json"}}.items():
    dest = lambda: os.path.join(top, name, ray.util.get_node_ip_address())
    reports[name] = download(source, dest, **options).as_dict()["nodes"]
with open(os.path.join(top, "reports.json"), "w") as file:
    json.dump(reports, file)
"""


@pytest.fixture
def photos(sim):
    sim.put_all(BLOBS)
    return sim


@pytest.mark.timeout(400)  # it takes a minute on an idle machine
def test_a_cluster(photos, tmp_path, ray, cluster):
    """One test, because a cluster is slow to start."""
    from stager.adapters.ray import download

    def disks(name):
        root = tmp_path / name
        return lambda: root / ray.get_runtime_context().get_node_id()

    # Sharded, with a name that no blob has.
    result = download(photos.url(), disks("sharded"), files=[*BLOBS, "absent.jpg"])
    first, second = (tree(node.report.dest) for node in result.nodes)
    assert [node.report.shard for node in result.nodes] == ["0/2", "1/2"]
    assert (len(first), len(second), first | second) == (6, 6, BLOBS)
    assert gets(photos) == dict.fromkeys(BLOBS, 1)
    assert [failure.path for failure in result.failures] == ["absent.jpg"]
    assert {node["report"]["digest"] for node in result.as_dict()["nodes"]} == {result.digest}
    with pytest.raises(stager.StagerError, match="1 name of the request could not be pinned"):
        stager.wait(result.nodes[0].report.dest, timeout=0)

    # The same is ready once that name is allowed to be missing.
    result = download(photos.url(), disks("sharded"), files=[*BLOBS, "absent.jpg"], allow_missing=1)
    assert (result.failed, result.missing) == (0, 1)
    assert stager.wait([node.report.dest for node in result.nodes], timeout=0).files == 6

    # A bad row does not keep changed files from being replaced.
    photos.put_all(dict.fromkeys(BLOBS, b"newer"))
    assert download(photos.url(), disks("sharded"), files=[*BLOBS, "absent.jpg"]).failed == 1
    photos.put_all(BLOBS)
    download(photos.url(), disks("sharded"))

    # A name that has left storage is not pruned, and a failures file is no new request.
    dests, gone = [node.report.dest for node in result.nodes], max(BLOBS)
    photos.delete(gone)
    download(photos.url(), disks("sharded"), files=list(BLOBS), allow_missing=1, prune=True)
    assert any(gone in tree(dest) for dest in dests)
    photos.put(gone, BLOBS[gone])
    line = {"path": gone, "row": 1, "cause": "network", "detail": ""}
    (failures := tmp_path / "failures.jsonl").write_text(json.dumps(line))
    with pytest.raises(stager.UsageError, match="repeat the first call"):
        download(photos.url(), disks("sharded"), files=failures)

    # A request that fails before it reaches the nodes leaves them not ready.
    with pytest.raises(stager.CredentialError):
        download(photos.url(lifetime=-60), disks("sharded"))
    for dest in dests:
        with pytest.raises(stager.CredentialError):
            stager.wait(dest, timeout=0)
    download(photos.url(), disks("sharded"))
    with pytest.raises(stager.UsageError, match="inclde"):
        download(photos.url(), disks("sharded"), inclde="cam0/*")
    for dest in dests:
        with pytest.raises(stager.UsageError, match="inclde"):
            stager.wait(dest, timeout=0)

    # Replicated. The selection is resolved once, so a blob that comes later reaches no node.
    photos.fail(times=1, callback=lambda _: photos.put("late.jpg", b"x"))
    result = download(photos.url(), disks("replicated"), replicate=True)
    assert [tree(node.report.dest) for node in result.nodes] == [BLOBS, BLOBS]
    photos.delete("late.jpg")
    assert sum(node.report.bytes_from_storage for node in result.nodes) == sum(
        map(len, BLOBS.values())
    )

    # A registered version keeps its name on every node.
    registry = tmp_path / "registry"
    stager.publish(result.nodes[0].report.dest, "photos", registry=registry, progress=False)
    result = download("photos:latest", disks("version"), registry=registry)
    assert [stager.wait(node.report.dest).dataset for node in result.nodes] == ["photos:1"] * 2

    # A node's error keeps its kind, and a node that never comes is not awaited for ever.
    with pytest.raises(stager.UsageError, match=r"Share \d, on .* is not a folder"):
        download(photos.url(), "/dev/null")
    with pytest.raises(stager.UnavailableError, match="No node came for share 2 of 3"):
        download(photos.url(), disks("few"), nodes=3, node_timeout=3)

    # An autoscaler saw a request for three nodes, and sees an actor on each staged one.
    (asked,) = ray.util.placement_group_table().values()
    assert (asked["strategy"], len(asked["bundles"])) == ("STRICT_SPREAD", 3)
    wait_until(
        lambda: [g["state"] for g in ray.util.placement_group_table().values()] == ["REMOVED"]
    )

    def held():
        actors = ray._private.state.actors().values()
        return {actor["Address"]["NodeID"] for actor in actors if actor["State"] == "ALIVE"}

    wait_until(lambda: held() == {node.node_id for node in result.nodes})
    del result
    wait_until(lambda: gc.collect() >= 0 and not held())

    # A node is killed in mid-download.
    photos.fail(stall=True)
    lost = next(iter(cluster.worker_nodes))
    with ThreadPoolExecutor(1) as thread:
        call = thread.submit(download, photos.url(), disks("lost"), timeout=100, node_timeout=100)
        wait_until(lambda: len(list(tmp_path.glob("lost/*/.stager-status"))) == 2)
        cluster.remove_node(lost, allow_graceful=False)
        replacement = cluster.add_node(num_cpus=1, wait=False, **SMALL)
        wait_until(lambda: not any(n["Alive"] for n in ray.nodes() if n["NodeID"] == lost.node_id))
        photos.clear_faults()
        photos.stop_listening()  # drops the stalled replies
        photos.listen()
        result = call.result()
    first, second = (tree(node.report.dest) for node in result.nodes)
    assert (len(first), len(second), first | second) == (6, 6, BLOBS)
    assert replacement.node_id in [node.node_id for node in result.nodes]
    assert lost.node_id not in [node.node_id for node in result.nodes]

    # A node that now has the other number does not take its earlier shard for a neighbour's.
    def swapped():
        own = ray.get_runtime_context().get_node_id()
        return dests[own == min(node.node_id for node in result.nodes)]  # which gets shard 0

    download(photos.url(), swapped, prune=True)
    assert [(stager.wait(dest, timeout=0).files, len(tree(dest))) for dest in dests] == [(6, 6)] * 2

    # The same while replicating. The other finishes from storage, and then fills the replacement.
    weights = {"weights.bin": Random(0).randbytes(3_000_000)}
    photos.put("model/weights.bin", weights["weights.bin"])
    photos.fail(stall=True)
    with ThreadPoolExecutor(1) as thread:
        call = thread.submit(download, photos.url("model"), disks("model"), replicate=True)
        wait_until(lambda: len(list(tmp_path.glob("model/*/.stager-part*.ranges"))) == 2)
        cluster.remove_node(replacement, allow_graceful=False)
        last = cluster.add_node(num_cpus=1, wait=False, **SMALL)
        photos.clear_faults()
        photos.stop_listening()
        photos.listen()
        result = call.result()
    assert [tree(node.report.dest) for node in result.nodes] == [weights, weights]
    fetched = {node.node_id: node.report.bytes_from_storage for node in result.nodes}
    assert (fetched.pop(last.node_id), *fetched.values()) == (0, 3_000_000)


def test_nodes_on_hosts_of_their_own(ray, write, tmp_path):
    blobs = BLOBS | {"index.json": b"{}", "weights.bin": Random(0).randbytes(3_000_000)}
    source, size = write(blobs), sum(map(len, blobs.values()))
    env = os.environ | {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": os.urandom(32).hex()}
    env["RAY_enable_metrics_collection"] = "0"
    with linked_hosts(2) as hosts, ExitStack() as running:

        def start(name, host, *argv):
            (folder := tmp_path / name).mkdir()
            process = Background(host.command(sys.executable, *argv), folder, cwd=folder, env=env)
            running.callback(process.kill_group)
            return process

        head = hosts[0].address
        for host in hosts:
            node = start(host.address, host, "-c", NODE, host.address, head)
            wait_until(lambda node=node: "up" in node.stdout_so_far() or node.poll(), 100)
            assert node.poll() is None, node.stderr_so_far()
        driver = start("driver", hosts[0], "-c", DRIVER, source, tmp_path, head)
        assert driver.wait(150) == 0, driver.stderr_so_far()

    nodes = json.loads((tmp_path / "reports.json").read_text())["all"]
    assert [tree(tmp_path / "all" / host.address) for host in hosts] == [blobs, blobs]
    assert all(node["report"]["bytes_from_nodes"] > size / 3 for node in nodes)
    assert sum(node["report"]["bytes_from_storage"] for node in nodes) == size
    first, second = (tree(tmp_path / "shares" / host.address) for host in hosts)
    assert (first.keys() & second.keys(), first | second) == ({"index.json"}, blobs)


@pytest.fixture
def ray(monkeypatch):
    folder = tempfile.mkdtemp()  # Ray's sockets need a short path
    monkeypatch.setenv("RAY_TMPDIR", folder)
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # stay on 127.0.0.1
    import ray

    yield ray
    shutil.rmtree(folder, ignore_errors=True)


@pytest.fixture
def cluster(ray):
    from ray.cluster_utils import Cluster

    cluster = Cluster()
    try:
        cluster.add_node(
            num_cpus=0, include_dashboard=False, _system_config=QUICK_TO_NOTICE, **SMALL
        )
        for _ in range(2):
            cluster.add_node(num_cpus=1, **SMALL)
        ray.init(address=cluster.address, _node_ip_address="127.0.0.1", log_to_driver=False)
        yield cluster
    finally:
        ray.shutdown()
        cluster.shutdown()

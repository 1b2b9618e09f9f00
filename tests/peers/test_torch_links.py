"""Real gloo groups. Loading torch costs seconds, so each test covers several things."""

import json
import os
import socket
import sys
from contextlib import ExitStack

import pytest

from tests.harness import free_port, tree, wait_until
from tests.harness.command import Background
from tests.harness.network import linked_hosts
from tests.peers.data import BLOBS, LARGE, SIZE, SMALL

TRAINING = """
import json, os, sys
import torch, torch.distributed as dist
import stager

def download(dest):
    report = stager.download(sys.argv[1], dest, replicate=True, replicate_wait=100, progress=False)
    return report.as_dict()

reports = [download("before")]
os.environ["GLOO_SOCKET_IFNAME"] = "eth0"  # stager has had to find it
dist.init_process_group("gloo")
dist.barrier()
if "GROUP_RANK" not in os.environ:  # a later torch may drop what is private
    del dist.ProcessGroupGloo._Options
reports.append(download("during"))
total = torch.ones(1)
dist.all_reduce(total)
assert total.item() == dist.get_world_size()
dist.destroy_process_group()
with open(f"reports{os.environ['RANK']}.json", "w") as file:
    json.dump(reports, file)
"""


def node_env(node, nodes, port, master="127.0.0.1"):
    place = {"NODE_RANK": node, "STAGER_NODE_COUNT": nodes, "MASTER_PORT": port}
    return {name: str(value) for name, value in place.items()} | {"MASTER_ADDR": master}


@pytest.mark.parametrize("launcher", ["torchrun", "variables"])
def test_beside_a_training_job_on_hosts_of_their_own(launcher, write, tmp_path):
    source, folders = write(BLOBS), [tmp_path / "node0", tmp_path / "node1"]
    (script := tmp_path / "train.py").write_text(TRAINING)
    with linked_hosts(2) as hosts, ExitStack() as running:
        started = []
        for node, (host, folder) in enumerate(zip(hosts, folders, strict=True)):
            folder.mkdir()
            argv, env = [sys.executable], dict(os.environ)
            if launcher == "torchrun":
                argv += ["-m", "torch.distributed.run", "--nnodes=2", f"--node-rank={node}"]
                argv += [f"--nproc-per-node={2 - node}", f"--master-addr={hosts[0].address}"]
                argv += [f"--local-addr={host.address}"]
            else:  # node 0 knows itself by its name, which may lead to loopback
                env |= node_env(node, 2, 29500, hosts[0].address if node else socket.gethostname())
                env |= {"RANK": str(node), "WORLD_SIZE": "2"}
            command = host.command(*argv, script, source)
            started.append(Background(command, folder, cwd=folder, env=env))
            running.callback(started[-1].wait, 60)
            running.callback(started[-1].terminate)
        for process in started:
            assert process.wait(150) == 0, process.stderr_so_far()

    for call, dest in enumerate(["before", "during"]):
        fetched = []
        for folder in folders:
            assert tree(folder / dest) == BLOBS
            ranks = [json.loads(path.read_text())[call] for path in folder.glob("reports*.json")]
            fetched.append(max(report["bytes_from_storage"] for report in ranks))
        assert sum(fetched) == SIZE and min(fetched) > SIZE / 3


def test_a_hook_with_one_node_absent_and_one_killed(stager, sim, tmp_path):
    sim.put_all(BLOBS)
    port, started = free_port(), []
    sim.fail("large/*", stall=True)
    for node in range(3):
        (folder := tmp_path / f"node{node}").mkdir()
        tables = (
            f'[[dataset]]\nsource = "{sim.url(name)}"\ndest = "{name}"\nreplicate = true\n'
            f"replicate_wait = {100 if node else 10}\n"
            for name in ("small", "large")
        )
        (folder / "hook.toml").write_text("jitter = 0\n" + "".join(tables))
        env = node_env(node, 4, 29500) | {"STAGER_REPLICATE_PORT": port}
        started.append(stager.start("hook", folder / "hook.toml", "--json", env=env))
    wait_until(lambda: len(list(tmp_path.glob("node*/small/.stager-ready"))) == 3, 120)
    wait_until(lambda: list(tmp_path.glob("node0/large/.stager-part*")))
    socket.create_connection(("127.0.0.1", port)).close()
    with pytest.raises(ConnectionRefusedError):  # it listens at MASTER_ADDR alone
        socket.create_connection(("127.0.0.2", port))
    started[0].kill_group()  # which also served the store
    sim.clear_faults()
    sim.stop_listening()  # drops the stalled replies
    sim.listen()

    for node in (1, 2):
        result = started[node].finish()
        assert "did not join" in result.stderr and "Node 0 is lost" in result.stderr
        for name, blobs in (("small", SMALL), ("large", LARGE)):
            found = tree(tmp_path / f"node{node}" / name)
            assert {f"{name}/{path}": data for path, data in found.items()} == blobs
        assert all(dataset["report"]["bytes_from_nodes"] for dataset in result.json["datasets"])


def test_without_a_group(stager, write, tmp_path):
    source, dest = write(SMALL), tmp_path / "data"
    arguments = "download", source, dest, "--replicate"
    assert "no sign of torchrun" in stager(*arguments, code=2).stderr
    two = node_env(1, 2, free_port())
    assert "Give either" in stager(*arguments, "--shard", "0/2", env=two, code=2).stderr
    hidden = write({"sitecustomize.py": b"import sys; sys.modules['torch'] = None"}, "hidden")
    no_torch = {"PYTHONPATH": hidden}
    assert "extra `torch`" in stager(*arguments, env=two | no_torch, code=2).stderr
    hook = f'[[dataset]]\nsource = "{source}"\ndest = "{dest}"\nreplicate = true\n'
    (config := tmp_path / "hook.toml").write_text(hook)
    stager("hook", config, "--check")
    assert "extra `torch`" in stager("hook", config, "--check", env=no_torch, code=2).stderr
    assert not dest.exists()

    stager(*arguments, env=node_env(0, 1, 29500) | no_torch)
    assert tree(dest) == SMALL

    late = two | {"STAGER_REPLICATE_PORT": free_port()}
    arguments = "download", source, tmp_path / "late", "--replicate", "--replicate-wait", "0.2"
    assert "all comes from storage" in stager(*arguments, env=late).stderr
    assert tree(tmp_path / "late") == SMALL

"""Nodes that replicate, beside as many separate downloads, under one limit on storage's egress."""

import argparse
import os
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from bench import tables
from bench.tools import require_isolation
from stager.simulator import GeneratedBlobs, SimulatorProcess
from stager.units import KIB, MIB
from tests.harness import free_port, tree, wait_until
from tests.harness.command import EXECUTABLE, Background

HEADER = ["Run", "Seconds", "Of which starting", "Storage sent ÷ dataset"]
RUNS = ("replicated", "killed", "separate")
SMALL_FILE = 128 * KIB


class Outcome(NamedTuple):
    seconds: float  # from starting the processes until the last has ended
    starting: float  # until the first request
    sent: float  # in datasets


def dataset(size: int) -> list[GeneratedBlobs]:
    """Half of it in two large files, and half in small ones."""
    return [
        GeneratedBlobs(2, size // 4, prefix="weights/", suffix=".bin", md5=True),
        GeneratedBlobs(size // 2 // SMALL_FILE, SMALL_FILE, prefix="photos/", md5=True),
    ]


def run(kind: str, nodes: int, size: int, limit: float) -> Outcome:
    blobs = dataset(size)
    with ExitStack() as stack:
        sim = stack.enter_context(SimulatorProcess(*blobs, egress_limit=limit, latency=0.02))
        top = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        env = os.environ | {"STAGER_NODE_COUNT": str(nodes), "MASTER_ADDR": "127.0.0.1"}
        env["STAGER_REPLICATE_PORT"] = str(free_port())
        argv = [EXECUTABLE, "download", sim.url(), "data"]
        argv += [] if kind == "separate" else ["--replicate"]
        began, running = time.monotonic(), {}
        for node in range(nodes):
            (folder := top / str(node)).mkdir()
            own = env | {"NODE_RANK": str(node)}
            running[folder] = process = Background(argv, folder, cwd=folder, env=own)
            stack.callback(process.kill_group)
        wait_until(lambda: sim.stats.requests)
        starting = time.monotonic() - began
        if kind == "killed":  # node 0, which also pins and serves the store
            wait_until(lambda: sim.stats.bytes_sent > size / 2, 600)
            running.pop(top / "0").kill_group()
        for process in running.values():
            process.finish(timeout=3600)
        outcome = Outcome(time.monotonic() - began, starting, sim.stats.bytes_sent / size)
        expected = {name: sim.content(name) for group in blobs for name in group.names()}
        assert all(tree(folder / "data") == expected for folder in running)
    return outcome


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=8)
    parser.add_argument("--mib", type=int, default=160, help="the dataset's size")
    parser.add_argument("--limit", type=float, default=8, help="storage's egress, in MiB/s")
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=RUNS)
    given = parser.parse_args()
    require_isolation()
    found = {
        kind: run(kind, given.nodes, given.mib * MIB, given.limit * MIB) for kind in given.runs
    }
    rows = [
        [kind, f"{one.seconds:.1f}", f"{one.starting:.1f}", f"{one.sent:.3f}"]
        for kind, one in found.items()
    ]
    print(tables.markdown(HEADER, rows))
    print(
        f"\n{given.nodes} nodes on loopback, {given.mib} MiB, simulator at {given.limit:g} MiB/s."
    )
    if replicated := found.get("replicated"):
        print(f"Storage sent {replicated.sent:.3f} times the dataset (target: at most 1.1).")
        if separate := found.get("separate"):
            print(f"{separate.seconds / replicated.seconds:.1f} times sooner (target: 5).")
        if killed := found.get("killed"):
            print(f"A kill cost {killed.seconds - replicated.seconds:.1f} s (target: at most 30).")


if __name__ == "__main__":
    main()

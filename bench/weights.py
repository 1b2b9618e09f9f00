"""Race ways to get safetensors from storage into tensors.

Each contender is timed from after its imports until it has seen every tensor.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from bench import tools
from bench.server import Server, serving
from bench.tables import markdown, number, ratio
from bench.timing import Figures, client_cores, environment, in_turns, pinned
from bench.workloads import MIB, Workload
from tests.harness import ROOT

CONTENDERS = {
    "stream": "stream_weights",
    "runai": "Run:ai Model Streamer",
    "download": "download, then load_file",
}
# The layers of one file: an embedding, feed-forward and attention matrices, and norms.
SIZES = [128 * MIB, *[32 * MIB] * 8, *[8 * MIB] * 16, *[8192] * 16]
FILES = 4


def write_model(folder: Path, files: int) -> list[str]:
    """Each tensor is filled with its own number, which is also the end of its name."""
    names = [f"model-{file}.safetensors" for file in range(files)]
    for name in names:
        header, end = {}, 0
        for place, size in enumerate(SIZES):
            start, end = end, end + size
            about = {"dtype": "U8", "shape": [size], "data_offsets": [start, end]}
            header[f"{name}.{place}"] = about
        text = json.dumps(header).encode()
        with (folder / name).open("wb") as out:
            out.write(len(text).to_bytes(8, "little") + text)
            out.writelines(bytes([place]) * size for place, size in enumerate(SIZES))
    return names


def run_once(who: str, server: Server, names: list[str], cores: list[int], device: str) -> Figures:
    # Run:ai trusts only the system's certificates, so it gets a mount namespace with ours there.
    script = 'mount --bind "$0" /etc/ssl/certs/ca-certificates.crt && exec "$@"'
    client = [sys.executable, "-m", "bench.clients.load_weights", who, device, server.url, *names]
    argv = pinned(cores, ["unshare", "--mount", "sh", "-c", script, server.tls.ca, *client])
    output = subprocess.check_output(argv, cwd=ROOT, env=environment(server.tls.env))
    figures = json.loads(output.splitlines()[-1])
    if figures["bytes"] != len(names) * sum(SIZES):
        sys.exit(f"{who} gave {figures['bytes']:,} bytes")
    return figures


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.weights", description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--scale", type=float, default=1, help="multiply the number of files")
    parser.add_argument("--cores", type=client_cores, default="1", help="multiplies the files too")
    parser.add_argument("--device", default="cpu", help="where the tensors go, such as cuda")
    args = parser.parse_args(argv)
    tools.require_isolation()
    rows = []
    for network in (False, True):
        workload = Workload("weights", files=1, size=1, latency=0.02, in_flight=0, network=network)
        with serving(workload) as server:
            os.mkdir(server.folder / "registry")  # which nginx serves as it is
            files = max(1, round(FILES * args.scale * len(args.cores)))
            names = write_model(server.folder / "registry", files)
            trials = {
                who: partial(run_once, who, server, names, args.cores, args.device)
                for who in CONTENDERS
            }
            runs = in_turns(trials, args.rounds)
        speeds = {
            who: statistics.median(run["bytes"] / MIB / run["seconds"] for run in done)
            for who, done in runs.items()
        }
        title = "On a network" if network else "At 20 ms"
        rows.append(
            [title, *map(number, speeds.values()), ratio(speeds["stream"], speeds["runai"])]
        )
    print(markdown(["MiB/s", *CONTENDERS.values(), "Against Run:ai"], rows))


if __name__ == "__main__":
    main()

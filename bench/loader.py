"""One shuffled, cold epoch through a DataLoader with two workers, from storage and from a folder.

Samples a second are counted from before the dataset is made to the last batch, so they include
importing the client and stager's pinning of the names, but not importing torch. The comparison with
the folder is of the epoch alone. The folder is in memory, as the cache is.
"""

import argparse
import json
import shutil
import sys
import tempfile
from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path

from bench import tables, tools
from bench.clients.one_epoch import summary
from bench.packs import publish_packs
from bench.server import Server, serving
from bench.timing import TWO_CORES, Figures, in_turns, medians, time_process
from bench.workloads import WORKLOADS

LABELS = {
    "stager-folder": "stager's Dataset and Sampler, over a local folder",
    "stager-packs": "stager's Dataset and Sampler, from packs",
    "stager-runs": "the same, with shuffle_buffer",
    "stager": "stager's Dataset and Sampler",
    "stager-unhinted": "stager's Dataset, shuffle=True",
    "adlfs": "adlfs, a file at a time",
    "adlfs-batched": "adlfs, a batch at once",
    "azstoragetorch": "azstoragetorch",
}
# A file at a time gives under 100 a second, whatever the length of the epoch.
_MOST_FILES = {"adlfs": 1_500, "azstoragetorch": 1_500}


def run_once(who: str, server: Server) -> Figures:
    names = server.workload.names()[: _MOST_FILES.get(who)]
    with tempfile.TemporaryDirectory(dir=server.folder) as home:  # which holds stager's cache
        list_file, out = Path(home, "files.txt"), Path(home, "epoch.json")
        list_file.write_text("\n".join(names))
        source = server.folder / "local" if who == "stager-folder" else server.url
        argv = [sys.executable, "-m", "bench.clients.one_epoch", who, source, list_file, out]
        figures = time_process(argv, env=server.tls.env | {"HOME": home}, cores=TWO_CORES)
        epoch = json.loads(out.read_text())
    expected = cache(lambda content: summary(content.read_bytes()))
    if sorted(epoch["read"]) != sorted([name, expected(server.content(name))] for name in names):
        sys.exit(f"{who} did not give every file once, with its own bytes")
    rate = len(names) / sum(epoch["times"].values())
    counts = {"files": len(names), "rate": rate, "requests": server.take_request_count()}
    counts["epoch_rate"] = len(names) / epoch["times"]["epoch_seconds"]
    return figures | epoch["times"] | counts | {"cpu_ms": 1000 * epoch["cpu_seconds"] / len(names)}


def _prepare(who: Sequence[str], server: Server) -> None:
    if {"stager-packs", "stager-runs"} & set(who):
        publish_packs(server)
    if "stager-folder" in who:
        for (
            name
        ) in server.workload.names():  # copies, since ten files would stay in the CPU's cache
            (server.folder / "local" / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(server.content(name), server.folder / "local" / name)


def table(results: dict[str, Figures]) -> str:
    folder = results.get("stager-folder")
    header = [
        "Dataset",
        "Files",
        "Samples/s",
        "Against adlfs",
        "Epoch against the folder",
        "Opening, s",
        "CPU, ms a file",
        "Requests",
    ]
    rows = [
        [
            LABELS[who],
            f"{figures['files']:,.0f}",
            tables.number(figures["rate"]),
            tables.ratio(figures["rate"], results["adlfs"]["rate"]) if "adlfs" in results else "",
            tables.ratio(figures["epoch_rate"], folder["epoch_rate"]) if folder else "",
            tables.number(figures["open_seconds"]),
            tables.number(figures["cpu_ms"]),
            f"{figures['requests']:,.0f}",
        ]
        for who, figures in results.items()
    ]
    return tables.markdown(header, rows)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.loader", description=__doc__)
    add = parser.add_argument
    add("--who", nargs="+", choices=LABELS, default=list(LABELS), help="(default: all)")
    add("--workload", choices=["tiny", "images", "photos"], default="images")
    add("--rounds", type=int, default=3, help="turns for each contender (default: 3)")
    add("--scale", type=float, default=1, help="multiply the number of files")
    args = parser.parse_args(argv)
    if args.rounds < 1 or args.scale <= 0:
        parser.error("--rounds and --scale must be above zero")
    tools.require_isolation()
    packages = sorted({"torch", *(who.partition("-")[0] for who in args.who)})
    workload = WORKLOADS[args.workload].scaled(args.scale)
    print(workload, *(f"{name} {tools.version(name)}" for name in packages), sep="; ")
    with serving(workload, listing=True) as server:
        _prepare(args.who, server)
        runs = in_turns({who: partial(run_once, who, server) for who in args.who}, args.rounds)
    print(table({who: medians(figures) for who, figures in runs.items()}))


if __name__ == "__main__":
    main()

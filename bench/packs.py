"""Download packed files, beside peers that fetch the same files one by one.

Checksums are on. The race is served by nginx, as in bench.race. The request limit and the cost of
packing use the simulator.
"""

import argparse
import os
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from bench import race, tables, tools
from bench.contenders import CONTENDERS, Contender, Job
from bench.server import CONTAINER, TMPFS, Server, serving
from bench.timing import SERVER_CORES, Figures, environment, in_turns, medians, time_process
from bench.workloads import KIB, MIB, WORKLOADS, Workload
from stager.selection.manifest_file import Manifest
from stager.selection.manifest_format import write_manifest
from stager.selection.selection import Selection
from stager.simulator import GeneratedBlobs, SimulatorProcess

_LIMIT = 300


def _stager(*arguments: object) -> list[object]:
    return [tools.find("stager"), *arguments]


def publish_packs(server: Server) -> Path:
    """Pack the workload into the folder that the server shows as `registry`."""
    with tempfile.TemporaryDirectory(dir=server.folder) as source:
        for name in server.workload.names():
            Path(source, name).parent.mkdir(exist_ok=True)
            os.link(server.content(name), Path(source, name))
        registry = server.folder / "registry"
        argv = _stager("publish", source, "files", "--pack", "--registry", registry)
        subprocess.run(argv, env=environment({}), check=True, capture_output=True)
    return registry


def _from_packs(job: Job, *flags: object) -> list[object]:
    registry = job.url.replace("?", "/registry?")
    return _stager("download", "files:1", job.dest, "--registry", registry, *flags)


def _rclone_and_tar(packs: list[str], job: Job) -> list[object]:
    job.list_file.write_text("".join(f"{name}\n" for name in packs))
    script = (
        f'"$0" cat :azureblob:{CONTAINER} --azureblob-sas-url "$1" --config /dev/null '
        '--files-from-raw "$2" --no-traverse | tar --extract --ignore-zeros --directory "$3"'
    )
    return ["sh", "-c", script, tools.find("rclone"), job.url, job.list_file, job.dest]


def _race(rounds: int, scale: float) -> str:
    rows = []
    for workload in (WORKLOADS[name].scaled(scale) for name in ("tiny", "images")):
        with serving(workload) as server:
            packs = [
                str(p.relative_to(server.folder)) for p in publish_packs(server).rglob("*.tar")
            ]
            field = {
                "stager, packed": Contender("", "stager", _from_packs),
                "obstore": CONTENDERS["obstore"],
                "rclone": CONTENDERS["rclone"],
                "rclone cat, then tar": Contender("", "rclone", partial(_rclone_and_tar, packs)),
            }
            trials = {who: partial(race.run_once, c, server, TMPFS) for who, c in field.items()}
            typical = {who: medians(runs) for who, runs in in_turns(trials, rounds).items()}
        fastest_peer = min(typical[who]["seconds"] for who in ("obstore", "rclone"))
        for who, figures in typical.items():
            speed = tables.number(workload.files / figures["seconds"])
            costs = (tables.number(figures[key]) for key in ("requests", "peak_mib"))
            rows.append(
                [str(workload), who, speed, tables.ratio(fastest_peer, figures["seconds"]), *costs]
            )
    header = ["Workload", "Tool", "Files/s", "Over the fastest peer", "Requests", "Peak MiB"]
    return tables.markdown(header, rows, labels=2)


def _timed(simulator: SimulatorProcess, *arguments: object) -> Figures:
    simulator.reset_stats()
    registry = simulator.url("registry", permissions="rlw")
    figures = time_process(_stager(*arguments, "--registry", registry), env={})
    stats = simulator.stats
    return figures | {"requests": stats.requests, "bytes": stats.bytes_sent}


def _on_the_simulator(rounds: int, scale: float) -> str:
    rows = []
    for count, size in ((round(30_000 * scale), 16 * KIB), (round(4_000 * scale), 128 * KIB)):
        blobs = GeneratedBlobs(count, size, prefix="raw/", per_folder=1000)
        with (
            SimulatorProcess(blobs, latency=0.02) as simulator,
            tempfile.TemporaryDirectory(dir=TMPFS) as folder,
        ):
            os.sched_setaffinity(simulator.pid, SERVER_CORES)

            def download(*flags: object, dest: object = None) -> Figures:
                with tempfile.TemporaryDirectory(dir=TMPFS) as scratch:
                    return _timed(simulator, "download", "files:1", dest or scratch, *flags)

            cases = {
                "Pack from storage": (
                    count,
                    _timed(simulator, "publish", simulator.url("raw"), "files", "--pack"),
                ),
                "Download all": (count, download(dest=folder)),
                "Pack from a folder": (count, _timed(simulator, "publish", folder, "b", "--pack")),
                "Download a random half": (count // 2, download("--sample", count // 2)),
                "Download a random 1%": (count // 100, download("--sample", count // 100)),
            }
            simulator.configure(request_limit=_LIMIT)
            limited = medians([download() for _ in range(rounds)])
            cases[f"Download all at {_LIMIT} requests/s"] = count, limited
        for what, (files, figures) in cases.items():
            numbers = files, files / figures["seconds"], figures["requests"], figures["peak_mib"]
            fetched = tables.ratio(figures["bytes"], files * size)
            rows.append([f"{size // KIB} KiB", what, *map(tables.number, numbers), fetched])
    header = ["Size", "Case", "Files", "Files/s", "Requests", "Peak MiB", "Fetched / wanted"]
    return tables.markdown(header, rows, labels=2)


def _at_scale(rounds: int, scale: float) -> str:
    """One node's share of a manifest of 10M entries, whose packs are all links to one."""
    copies = max(1, round(5_000 * scale))
    with serving(Workload("scale", 2_000, KIB, 0, 0)) as server:
        registry = publish_packs(server)
        (pack,), (first,) = registry.rglob("*.tar"), registry.rglob("*.stager")
        with first.open("rb") as file:
            members = [e for batch in Manifest(file, "").select(Selection()) for e in batch]

        def batches() -> Iterator[list]:
            for copy in range(copies):
                os.link(pack, registry / f"{copy}.tar")
                yield [e._replace(path=f"{copy}/{e.path}", blob=f"{copy}.tar") for e in members]

        manifest, rows = server.folder / "large.stager", []
        with manifest.open("wb") as out:
            info = write_manifest(out, f"{server.endpoint}/{CONTAINER}/registry/", batches())
        for flags in (["--shard", "0/50"], ["--shard", "0/1000"]):
            with tempfile.TemporaryDirectory(dir=TMPFS) as dest:
                argv = _stager("download", manifest, dest, *flags)
                with ThreadPoolExecutor(1) as thread:
                    started = time.perf_counter()
                    running = thread.submit(time_process, argv, env=server.tls.env)
                    while not (running.done() or any(Path(dest).rglob("*.bin"))):
                        time.sleep(0.05)
                    waited, figures = time.perf_counter() - started, running.result()
                files = sum(1 for _ in Path(dest).rglob("*.bin"))
            requests = server.take_request_count()
            numbers = files, waited, figures["seconds"], requests, figures["peak_mib"]
            rows.append([" ".join(flags), *map(tables.number, numbers)])
    size = f"A manifest of {info.files:,} packed files, {info.bytes // MIB:,} MiB."
    return f"{size}\n\n" + tables.markdown(
        ["Selection", "Files", "First file, s", "Seconds", "Requests", "Peak MiB"], rows
    )


PARTS: dict[str, Callable[[int, float], str]] = {
    "race": _race,
    "simulator": _on_the_simulator,
    "scale": _at_scale,
}


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.packs", description=__doc__)
    parser.add_argument(
        "parts", nargs="*", metavar="PART", help=f"{', '.join(PARTS)} (default: all)"
    )
    parser.add_argument("--rounds", type=int, default=5, help="turns for each (default: 5)")
    parser.add_argument("--scale", type=float, default=1, help="multiply the number of files")
    args = parser.parse_args(argv)
    if args.rounds < 1 or args.scale <= 0 or not PARTS.keys() >= set(args.parts):
        parser.error(f"--rounds and --scale must be above zero, and PART one of {', '.join(PARTS)}")
    tools.require_isolation()
    for part in args.parts or PARTS:
        print(PARTS[part](args.rounds, args.scale), end="\n\n", flush=True)


if __name__ == "__main__":
    main()

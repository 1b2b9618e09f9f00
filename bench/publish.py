"""Publish 5,000 small files, beside a plain SDK loop, rclone and AzCopy.

The simulator serves over TLS on one core, and checks each MD5 that it is sent. Contenders take
turns on another, each with an empty container, timed from start to exit. The peers only copy;
stager also hashes each file, and writes a manifest and a version record.
"""

import argparse
import hashlib
import os
import random
import sys
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from bench import tables, tools
from bench.server import TMPFS
from bench.timing import SERVER_CORES, Figures, in_turns, medians, time_process
from bench.workloads import KIB, Workload
from stager.simulator import SimulatorProcess
from tests.harness.tls import Tls, issue_certificate

Command = Callable[[str, Path, int], list[object]]
_SAMPLE = 200


def _stager(url: str, folder: Path, in_flight: int) -> list[object]:
    return [tools.find("stager"), "publish", folder, "photos", "--registry", url]


def _sdk(url: str, folder: Path, in_flight: int) -> list[object]:
    return [sys.executable, "-m", "bench.clients.with_sdk_upload", url, folder, in_flight]


def _rclone(url: str, folder: Path, in_flight: int) -> list[object]:
    return [
        *(tools.find("rclone"), "copy", folder, ":azureblob:data"),
        *("--azureblob-sas-url", url, "--config", "/dev/null"),
        *("--no-check-dest", "--azureblob-no-check-container"),
        *("--checkers", in_flight, "--transfers", in_flight),
    ]


def _azcopy(url: str, folder: Path, in_flight: int) -> list[object]:
    return [
        *("env", f"AZCOPY_CONCURRENCY_VALUE={in_flight}"),
        *(tools.find("azcopy"), "copy", folder, url, "--recursive", "--put-md5"),
        *("--from-to", "LocalBlob", "--as-subdir=false", "--check-length=false"),
        *("--log-level", "ERROR", "--skip-version-check"),
    ]


CONTENDERS: dict[str, Command] = {
    "stager": _stager,
    "SDK loop": _sdk,
    "rclone": _rclone,
    "AzCopy": _azcopy,
}


def run_once(who: str, workload: Workload, folder: Path, tls: Tls) -> Figures:
    with (
        SimulatorProcess(
            account="devstoreaccount1", latency=workload.latency, tls=(tls.cert, tls.key)
        ) as server,
        tempfile.TemporaryDirectory(dir=TMPFS) as home,
    ):
        os.sched_setaffinity(server.pid, SERVER_CORES)
        command = CONTENDERS[who](server.url(permissions="rwl"), folder, workload.in_flight)
        figures = time_process(command, env=tls.env | {"HOME": home})
        _verify(server, who, workload, folder)
        return figures | {"requests": server.stats.requests}


def _verify(server: SimulatorProcess, who: str, workload: Workload, folder: Path) -> None:
    """Exit unless every file has its blob, and a sample of them have the right bytes."""
    files = {name: (folder / name).read_bytes() for name in workload.names()}
    if who == "stager":
        hashes = {hashlib.sha256(data).hexdigest(): data for data in files.values()}
        files = {f"objects/photos/{key[:2]}/{key}": data for key, data in hashes.items()}
    missing = files.keys() - set(server.names())
    sample = random.Random(0).sample(sorted(files), min(_SAMPLE, len(files)))
    if missing or any(server.content(name) != files[name] for name in sample):
        sys.exit(f"{who} left blobs missing or wrong")


def _table(workload: Workload, runs: dict[str, list[Figures]]) -> str:
    typical = {who: medians(each) for who, each in runs.items()}
    rows = [
        [
            who,
            tables.number(workload.files / figures["seconds"]),
            tables.ratio(figures["seconds"], typical["stager"]["seconds"]),
            *(tables.number(figures[key]) for key in ("cpu_seconds", "peak_mib", "requests")),
        ]
        for who, figures in typical.items()
    ]
    header = ["Tool", "Files/s", "stager's speed over it", "CPU s", "Peak MiB", "Requests"]
    return f"{workload}\n\n{tables.markdown(header, rows)}\n"


def parse(part: str, description: str | None, argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog=f"python -m bench.{part}", description=description)
    parser.add_argument("--rounds", type=int, default=3, help="turns for each (default: 3)")
    parser.add_argument("--scale", type=float, default=1, help="multiply the number of files")
    parser.add_argument("--latency", type=float, default=0.02, help="seconds (default: 0.02)")
    args = parser.parse_args(argv)
    if args.rounds < 1 or args.scale <= 0 or args.latency < 0:
        parser.error("--rounds and --scale must be above zero, and --latency not below")
    return args


def main(argv: Sequence[str] | None = None) -> None:
    args = parse("publish", __doc__, argv)
    tools.require_isolation()
    workload = Workload("publish", 5_000, 16 * KIB, args.latency, in_flight=64).scaled(args.scale)
    with tempfile.TemporaryDirectory(dir=TMPFS, prefix="stager-bench-") as temporary:
        tls, folder = issue_certificate(Path(temporary)), Path(temporary, "photos")
        for name in workload.names():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(os.urandom(workload.size))
        trials = {who: partial(run_once, who, workload, folder, tls) for who in CONTENDERS}
        print(_table(workload, in_turns(trials, args.rounds)))


if __name__ == "__main__":
    main()

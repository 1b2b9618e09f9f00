"""Upload small files and large files under their own names, beside rclone and AzCopy.

The simulator serves over TLS on one core. Contenders take turns on another, each with an empty
container, timed from start to exit. All three store an MD5 with each blob. The simulator hashes
what it is sent, so for large files it can be the limit: CPU seconds then tell the clients apart.
The large files are also saved as a checkpoint, whose records are part of its time.
"""

import os
import random
import sys
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from bench import publish, tables, tools
from bench.server import TMPFS
from bench.timing import SERVER_CORES, Figures, in_turns, medians, time_process
from bench.workloads import KIB, MIB, Workload
from stager.simulator import SimulatorProcess
from tests.harness.tls import Tls, issue_certificate

_SAMPLE = 200


def _stager(url: str, folder: Path, in_flight: int) -> list[object]:
    return [tools.find("stager"), "upload", folder, url]


def _save(url: str, folder: Path, in_flight: int) -> list[object]:
    return [tools.find("stager"), "checkpoint", "save", folder, url]


_SAVE = "stager checkpoint save"
CONTENDERS: dict[str, publish.Command] = {
    "stager": _stager,
    _SAVE: _save,
    "rclone": publish.CONTENDERS["rclone"],
    "AzCopy": publish.CONTENDERS["AzCopy"],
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
        names = sorted(workload.names())
        sample = random.Random(0).sample(names, min(_SAMPLE, len(names)))
        prefix = f"{folder.name}/" if who == _SAVE else ""
        if sorted(server.names(prefix)) != [prefix + name for name in names] or any(
            server.content(prefix + name) != (folder / name).read_bytes() for name in sample
        ):
            sys.exit(f"{who} left blobs missing or wrong")
        return figures | {"requests": server.stats.requests}


def _table(workload: Workload, runs: dict[str, list[Figures]]) -> str:
    typical = {who: medians(each) for who, each in runs.items()}
    rows = [
        [
            who,
            tables.number(workload.files / figures["seconds"]),
            tables.number(workload.files * workload.size / MIB / figures["seconds"]),
            tables.ratio(figures["seconds"], typical["stager"]["seconds"]),
            *(tables.number(figures[key]) for key in ("cpu_seconds", "peak_mib", "requests")),
        ]
        for who, figures in typical.items()
    ]
    header = ["Tool", "Files/s", "MiB/s", "stager's speed over it", "CPU s", "Peak MiB", "Requests"]
    return f"{workload}\n\n{tables.markdown(header, rows)}\n"


def main(argv: Sequence[str] | None = None) -> None:
    args = publish.parse("upload", __doc__, argv)
    tools.require_isolation()
    for whole in (
        Workload("small", 4_000, 16 * KIB, args.latency, in_flight=64),
        Workload("large", 3, 256 * MIB, args.latency, in_flight=16),
    ):
        workload = whole.scaled(args.scale)
        with tempfile.TemporaryDirectory(dir=TMPFS, prefix="stager-bench-") as temporary:
            tls, folder = issue_certificate(Path(temporary)), Path(temporary, "outputs")
            for name in workload.names():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).write_bytes(os.urandom(workload.size))
            racing = [who for who in CONTENDERS if who != _SAVE or workload.name == "large"]
            trials = {who: partial(run_once, who, workload, folder, tls) for who in racing}
            print(_table(workload, in_turns(trials, args.rounds)), flush=True)


if __name__ == "__main__":
    main()

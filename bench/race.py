"""Race stager against other downloaders on one list of blobs.

nginx serves over TLS on half of the cores. Contenders take turns on others, and each is timed from
start to exit. Peers are given a tuned concurrency; stager runs with its default flags.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from bench import tools
from bench.contenders import CONTENDERS, Contender, Job
from bench.results import Heat, Results
from bench.server import TMPFS, Server, serving
from bench.timing import ONE_CORE, Figures, client_cores, in_turns, time_process
from bench.workloads import WORKLOADS

DEFAULT_FIELD = ["stager", "bare", "obstore", "rclone", "azcopy"]


def run_once(
    contender: Contender, server: Server, parent: Path, cores: Sequence[int] = ONE_CORE
) -> Figures:
    workload = server.workload
    names = workload.names()[: contender.most_files.get(workload.name)]
    with (
        tempfile.TemporaryDirectory(dir=server.folder) as home,
        tempfile.TemporaryDirectory(dir=parent, prefix=f"race-{contender.software}-") as dest,
    ):
        listed, in_flight = Path(home, "files.txt"), workload.in_flight * len(cores)
        job = Job(server.url, listed, Path(dest), in_flight, server.md5, len(cores))
        job.list_file.write_text("".join(f"{name}\n" for name in names))
        os.sync()  # Nobody pays for flushing what the one before wrote.
        env = server.tls.env | {"HOME": home}
        figures = time_process(contender.command(job), env=env, cores=cores)
        server.verify(job.dest, names)
    return figures | {"files": len(names), "requests": server.take_request_count()}


def _filesystem(folder: Path) -> str:
    argv = ["findmnt", "--noheadings", "--output", "FSTYPE", "--target", str(folder)]
    return subprocess.check_output(argv, text=True).split()[-1]


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench.race", description=__doc__)
    add = parser.add_argument
    add("workloads", nargs="*", metavar="WORKLOAD", help=f"{', '.join(WORKLOADS)} (default: all)")
    add("--who", type=lambda text: text.split(","), help=f"any of {','.join(CONTENDERS)}")
    add(
        "--cores",
        type=client_cores,
        default="1",
        help="for each contender; multiplies the files too",
    )
    add("--rounds", type=int, default=5, help="turns for each contender (default: 5)")
    add("--scale", type=float, default=1, help="multiply the number of files")
    add("--md5", action="store_true", help="serve stored MD5s, to those who check them")
    add("--network", action="store_true", help="cap each connection, and give latency a tail")
    add("--dest", type=Path, default=TMPFS, metavar="DIR", help="write here, not to memory")
    add("--json", type=Path, metavar="FILE", help="save every run, for bench.chart")
    args = parser.parse_args(argv)

    args.workloads = args.workloads or list(WORKLOADS)
    args.who = args.who or [w for w in DEFAULT_FIELD if CONTENDERS[w].checks_md5 or not args.md5]
    for given, known in ((args.workloads, WORKLOADS), (args.who, CONTENDERS)):
        if unknown := [name for name in given if name not in known]:
            parser.error(f"{unknown[0]!r} is not one of {', '.join(known)}")
    if args.rounds < 1 or args.scale <= 0:
        parser.error("--rounds and --scale must be above zero")
    for folder in (args.dest, args.json and args.json.parent):
        if folder and not folder.is_dir():
            parser.error(f"{folder} is not a folder")
    return args


def main(argv: Sequence[str] | None = None) -> None:
    args = _parse(argv)
    tools.require_isolation()
    field = {who: CONTENDERS[who] for who in args.who}
    results = Results(
        settings={
            "rounds": args.rounds,
            "md5": args.md5,
            "dest": _filesystem(args.dest),
            "cores": len(args.cores),
        },
        machine=tools.machine(),
        versions={each.software: tools.version(each.software) for each in field.values()},
    )
    for name in args.workloads:
        workload = replace(
            WORKLOADS[name].scaled(args.scale * len(args.cores)), network=args.network
        )
        print(workload, file=sys.stderr)
        with serving(workload, md5=args.md5) as server:
            trials = {
                who: partial(run_once, contender, server, args.dest.resolve(), args.cores)
                for who, contender in field.items()
            }
            results.heats.append(Heat(workload, in_turns(trials, args.rounds)))
        if args.json:
            results.save(args.json)
    print(results)


if __name__ == "__main__":
    main()

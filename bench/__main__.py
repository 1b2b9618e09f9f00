"""Run the benchmarks. Tables go to stdout; the runs and the charts go to .tools/results/."""

import argparse

from bench import (
    chart,
    loader,
    mount,
    pacing,
    packs,
    parent,
    publish,
    race,
    replicate,
    scale,
    upload,
    weights,
)
from bench.results import Results
from bench.timing import CLIENT_CORES
from tests.harness import ROOT

OUT = ROOT / ".tools/results"


def _race(name: str, *flags: str) -> None:
    race.main([*flags, *sized, f"--json={OUT / name}.json"])
    chart.draw(Results.load(OUT / f"{name}.json"), OUT / f"{name}.svg")


def _race_on_more_cores() -> None:
    for power in range(len(CLIENT_CORES).bit_length()):
        _race(f"cores-{2**power}", "--who=stager,obstore,rclone", f"--cores={2**power}")


PARTS = {
    "race": lambda: _race("race"),
    "md5": lambda: _race("md5", "--md5"),
    "disk": lambda: _race("disk", "--dest", str(OUT)),
    "network": lambda: _race("network", "--network"),
    "cores": _race_on_more_cores,
    "cache": lambda: _race("cache", "--who", "stager,stager-cache"),
    "weights": lambda: weights.main(sized),
    "parent": lambda: parent.main(sized),
    "pacing": lambda: pacing.main([f"--chart={OUT / 'cluster.svg'}"]),
    "scale": lambda: scale.main(["--scale", args.scale]),
    "mount": lambda: mount.main(sized),
    "loader": lambda: loader.main(sized),
    "publish": lambda: publish.main(sized),
    "upload": lambda: upload.main(sized),
    "packs": lambda: packs.main(sized),
    "replicate": lambda: replicate.main([]),
}

parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
parser.add_argument("parts", nargs="*", metavar="PART", help=f"{', '.join(PARTS)} (default: all)")
parser.add_argument("--rounds", default="5", help="turns for each contender (default: 5)")
parser.add_argument("--scale", default="1", help="multiply the number of files")
args = parser.parse_args()
if unknown := set(args.parts) - PARTS.keys():
    parser.error(f"{min(unknown)!r} is not one of {', '.join(PARTS)}")
sized = ["--rounds", args.rounds, "--scale", args.scale]

OUT.mkdir(parents=True, exist_ok=True)
for part in args.parts or PARTS:
    print(f"\n## {part}\n", flush=True)
    PARTS[part]()

"""Run every benchmark. Tables go to stdout; the runs and the chart go to .tools/results/."""

import argparse

from bench import chart, race
from bench.results import Results
from tests.support import ROOT

OUT = ROOT / ".tools/results"
RACES = {
    "race": ("Download to memory", []),
    "md5": ("With stored MD5s checked", ["--md5"]),
    "disk": ("Download to disk", ["--dest", str(OUT)]),
    "processes": ("One and two processes, on two cores", ["--who", "stager-1,stager-2"]),
}

parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
parser.add_argument("--rounds", default="5", help="turns for each contender (default: 5)")
parser.add_argument("--scale", default="1", help="multiply the number of files")
args = parser.parse_args()

OUT.mkdir(parents=True, exist_ok=True)
for name, (title, flags) in RACES.items():
    print(f"\n## {title}\n", flush=True)
    race.main([*flags, "--rounds", args.rounds, "--scale", args.scale, f"--json={OUT / name}.json"])
chart.draw(Results.load(OUT / "race.json"), OUT / "race.svg")

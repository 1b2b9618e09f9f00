"""Play the chaos test for many rounds. The folder of a round that fails is kept."""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
import traceback
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

from tests.harness import ROOT
from tests.harness.chaos import play
from tests.harness.environment import ambient


def one_round(parent: str | None, processes: list[int], seed: int) -> Counter[str]:
    folder = Path(tempfile.mkdtemp(prefix=f"soak-{seed}-", dir=parent))
    try:
        counts = play(seed, folder, processes=processes)
    except Exception:
        print(f"seed {seed} FAILED, in {folder}\n{traceback.format_exc()}", flush=True)
        return Counter({"rounds": 1, "failed rounds": 1})
    shutil.rmtree(folder)
    return counts + Counter(rounds=1)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.soak", description=__doc__)
    parser.add_argument("--rounds", type=int, default=1000, help="how many (default: 1000)")
    parser.add_argument("--seed", type=int, default=0, help="of the first round (default: 0)")
    parser.add_argument(
        "--jobs", type=int, default=2, help="processes that play rounds (default: 2)"
    )
    parser.add_argument("--dest", help="where the rounds' folders go (default: the temporary one)")
    parser.add_argument(
        "--processes",
        type=int,
        nargs="+",
        default=[2],
        help="of a run, drawn from these (default: 2)",
    )
    args = parser.parse_args()
    isolated = ROOT / "scripts/isolated"
    if subprocess.run([isolated, "--check"]).returncode:
        os.execv(isolated, [isolated, sys.executable, "-m", "bench.soak", *sys.argv[1:]])
    for name in ambient(os.environ):
        del os.environ[name]

    totals = Counter({"rounds": 0, "failed rounds": 0})
    seeds = range(args.seed, args.seed + args.rounds)
    started = time.monotonic()
    with ProcessPoolExecutor(args.jobs) as pool:
        for counts in pool.map(partial(one_round, args.dest, args.processes), seeds):
            totals.update(counts)
            if totals["rounds"] % 10 == 0 or totals["rounds"] == args.rounds:
                print(", ".join(f"{what}: {n:,}" for what, n in totals.items()), flush=True)
    print(f"{args.rounds / (time.monotonic() - started):.2f} rounds a second")
    return 1 if totals["failed rounds"] else 0


if __name__ == "__main__":
    sys.exit(main())

"""What the parent process spends on each file that a worker fetches.

That is the ceiling on a node with many cores. It is CPU time, so it can be measured with few.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from bench import tools
from bench.server import TMPFS
from bench.tables import markdown, number
from bench.timing import environment
from stager.selection.entry import Entry
from stager.selection.manifest_format import write_manifest
from tests.harness import ROOT

FILES = 1_000_000
URL = "http://127.0.0.1:1/account/container/"  # which is never asked


def microseconds(folder: Path, files: int, *source: object) -> float:
    with tempfile.TemporaryDirectory(dir=folder) as dest:
        argv = [sys.executable, "-m", "bench.clients.instant_workers", "download", *source, dest]
        argv += ["--processes", "2", "--json", "--quiet"]
        output = subprocess.check_output(argv, cwd=ROOT, env=environment({}), text=True)
    report, _, seconds = output.strip().rpartition("\n")
    if (downloaded := json.loads(report)["downloaded"]) != files:
        sys.exit(f"the workers reported {downloaded:,} of {files:,} files")
    return float(seconds) / files * 1e6


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.parent", description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--scale", type=float, default=1, help="multiply the number of files")
    args = parser.parse_args(argv)
    tools.require_isolation()
    names = [f"d{n // 1000:05}/f{n:08}.bin" for n in range(round(FILES * args.scale))]
    with tempfile.TemporaryDirectory(dir=TMPFS, prefix="stager-parent-") as temporary:
        folder = Path(temporary)
        (listed := folder / "files.txt").write_text("".join(f"{name}\n" for name in names))
        with (manifest := folder / "files.stager").open("wb") as out:
            write_manifest(out, URL, [[Entry(name, 1, "0x8DD2E0B1F0A4C57") for name in names]])
        rows = []
        for title, source in {
            "A list": (URL, "--files", listed),
            "A manifest": (manifest,),
        }.items():
            runs = [microseconds(folder, len(names), *source) for _ in range(args.rounds)]
            each = statistics.median(runs)
            rows.append([f"{title} of {len(names):,}", number(each), number(1e6 / each)])
    print(markdown(["Source", "µs a file, with reading it", "Files/s that this allows"], rows))


if __name__ == "__main__":
    main()

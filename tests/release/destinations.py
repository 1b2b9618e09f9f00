"""Writes two destinations as the installed stager leaves them, for `test_destinations`.

    scripts/isolated .venv/bin/python -m tests.release.destinations tests/release/records-3

The number is the version of the records. records-1/ was written by commit f83d0f7.
"""

import contextlib
import json
import sys
from pathlib import Path

import stager
from stager.simulator import Simulator
from tests.harness.folders import ANOTHER_BOOT, this_boot

BLOBS = {name: name.encode() * 3 for name in ("adopted", "leftover", "no md5 é", "summed")}
SELECTED = ["adopted", "no md5 é", "summed"]


@contextlib.contextmanager
def source():
    """The records hold a hash of its address."""
    with Simulator(port=18445, anonymous=True) as sim:
        for number, (name, data) in enumerate(BLOBS.items(), 1):
            sim.put(name, data, md5="md5" not in name).tick = number  # from which its ETag is made
        yield sim, sim.url(sas=False)


def write(out):
    out.mkdir()
    with contextlib.chdir(out), source() as (_, url):
        for dest, last in {"ready": SELECTED, "failed": [*SELECTED, "late"]}.items():
            Path(dest).mkdir()
            Path(dest, "adopted").write_bytes(BLOBS["adopted"])
            stager.download(url, dest, files=["adopted", "leftover"], progress=False)
            stager.download(url, dest, files=last, progress=False)
            Path(dest, ".stager-status").unlink()  # which names this machine's paths
            journal = Path(dest, ".stager-journal")
            journal.write_bytes(journal.read_bytes().replace(this_boot(), ANOTHER_BOOT))
        times = {str(path): path.stat().st_mtime_ns for path in sorted(Path().glob("*/*"))}
        Path("times.json").write_text(json.dumps(times, indent=1) + "\n")
        Path(".gitattributes").write_text("* -text\n")


if __name__ == "__main__":
    write(Path(sys.argv[1]).resolve())

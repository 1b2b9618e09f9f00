"""How time and memory grow with the number of names, through the real command on one core.

Files are tiny and all in one folder, so that only their number counts. Lists of 30,000 to 3M are
downloaded in full. Downloading 10M would take too long, so that list is measured in two ways: whole
until its first file lands, and from end to end as one shard of 200. A shard reads, checks,
remembers and deals every name, and fetches its own.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from bench.server import TMPFS, Server, serving
from bench.tables import markdown, number, ratio
from bench.timing import ONE_CORE, Figures, environment, pinned, time_process
from bench.workloads import Workload
from tests.harness import wait_until

STAGER = Path(sys.executable).with_name("stager")
SHARDS = 200


def name(index: int) -> str:
    return f"d0/f{index}.bin"


class OneFolder(Workload):
    def names(self) -> list[str]:
        return list(map(name, range(self.files)))


@dataclass(frozen=True)
class Trial:
    title: str
    names: int
    figures: Figures

    @property
    def per_name(self) -> float:
        return self.figures["seconds"] / self.names

    def row(self) -> list[str]:
        keys = ("seconds", "cpu_seconds", "peak_mib")
        costs = [number(self.figures[key]) for key in keys]
        return [self.title, f"{self.names:,}", *costs, f"{self.figures['requests']:,.0f}"]


class Bench:
    def __init__(self, server: Server, folder: Path) -> None:
        self._server = server
        self._folder = folder
        self._env = {"SSL_CERT_FILE": str(server.tls.ca)}

    def _listed(self, count: int) -> list[object]:
        """The flag for a list of `count` names, which are in no sorted order."""
        path = self._folder / f"{count}.txt"
        if not path.exists():
            with path.open("w") as out:
                out.writelines(f"{name(index * 7919 % count)}\n" for index in range(count))
        return ["--files", path]

    def _run(self, *arguments: object) -> Figures:
        self._server.take_request_count()
        figures = time_process([STAGER, *arguments], env=self._env, timeout=1800)
        return figures | {"requests": self._server.take_request_count()}

    def first_file(self, count: int) -> float:
        """Seconds from the command's start until a file has its final name."""
        dest = self._folder / "first"
        argv = pinned(ONE_CORE, [STAGER, "download", self._server.url, dest, *self._listed(count)])
        started = time.perf_counter()
        with subprocess.Popen(argv, env=environment(self._env), stderr=subprocess.DEVNULL) as run:
            try:
                wait_until(lambda: run.poll() is not None or any(dest.glob("d0/*")))
                seconds = time.perf_counter() - started
            finally:
                run.terminate()
        if not any(dest.glob("d0/*")):
            sys.exit(f"no file landed, and the download ended with exit code {run.returncode}")
        return seconds

    def shard(self, count: int) -> Trial:
        dest, flags = self._folder / f"shard-{count}", ["--shard", f"0/{SHARDS}"]
        figures = self._run("download", self._server.url, dest, *self._listed(count), *flags)
        _expect(dest, count // SHARDS)
        return Trial(f"Download one shard of {SHARDS} from a list", count, figures)

    def download(self, count: int) -> Trial:
        dest = self._folder / f"all-{count}"
        figures = self._run("download", self._server.url, dest, *self._listed(count))
        _expect(dest, count)
        return Trial("Download a list", count, figures)

    def pin_and_rerun(self, count: int) -> Iterator[Trial]:
        """In the folder that `download` has filled."""
        manifest, dest = self._folder / "all.stager", self._folder / f"all-{count}"
        figures = self._run("manifest", self._server.url, manifest, *self._listed(count))
        yield Trial("Pin a list", count, figures)
        self._run("download", manifest, dest)
        yield Trial("Rerun a finished manifest", count, self._run("download", manifest, dest))


def _expect(dest: Path, files: int) -> None:
    with os.scandir(dest / "d0") as found:
        if (count := sum(1 for _ in found)) != files:
            sys.exit(f"{dest} holds {count:,} files, not {files:,}")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.scale", description=__doc__)
    parser.add_argument("--scale", type=float, default=1, help="multiply the number of names")
    parser.add_argument("--dest", default=TMPFS, help="where 13 GiB land (default: memory)")
    args = parser.parse_args(argv)
    small, medium, large, huge = (
        SHARDS * max(1, round(count * args.scale / SHARDS))
        for count in (30_000, 300_000, 3_000_000, 10_000_000)
    )
    workload = OneFolder("scale", files=large, size=64, latency=0, in_flight=0)
    with (
        serving(workload, listing=True) as server,
        tempfile.TemporaryDirectory(dir=args.dest, prefix="stager-scale-") as folder,
    ):
        bench = Bench(server, Path(folder))
        first_file = bench.first_file(huge)
        shards = [bench.shard(medium), bench.shard(huge)]
        downloads = [bench.download(small), bench.download(medium)]
        pin, rerun = bench.pin_and_rerun(medium)
        for earlier in Path(folder).glob("*/"):  # tmpfs has few inodes to spare
            shutil.rmtree(earlier)
        downloads.append(bench.download(large))

    header = ["Command", "Names", "Seconds", "CPU seconds", "Peak MiB", "Requests"]
    print(markdown(header, [trial.row() for trial in (*shards, *downloads, pin, rerun)]))
    targets = [
        (f"Seconds to the first file, of {huge:,}", first_file, 10),
        (f"Peak MiB, one shard of {huge:,}", shards[1].figures["peak_mib"], 300),
        (f"Peak MiB, all of {large:,}", downloads[-1].figures["peak_mib"], 150),
        (f"Seconds to rerun {medium:,}", rerun.figures["seconds"], 4.5),
        (f"Requests to rerun {medium:,}", rerun.figures["requests"], 1),
    ]
    rows = [
        [what, number(value), str(limit), "yes" if value < limit else "NO"]
        for what, value, limit in targets
    ]
    print(f"\n{markdown(['Target', 'Measured', 'Under', 'Met'], rows)}\n")
    for fewer, *_, more in (shards, downloads):
        growth = ratio(more.per_name, fewer.per_name)
        print(
            f"{more.title}: a name takes {growth} as long at {more.names:,} as at {fewer.names:,}."
        )


if __name__ == "__main__":
    main()

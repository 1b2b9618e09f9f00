"""Time `stager mount` beside `rclone mount` with its full cache.

Every turn has a new mount and an empty cache. nginx serves over TLS on half of the cores; the mount
and its readers may use any. Folders are listed before reads are timed. An order is sent to the
running mount as the clock starts, since `--order` would begin to fetch before that.

A shuffled epoch reads every file. rclone reads only a part, since its rate does not change.
"""

import argparse
import filecmp
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from pathlib import Path

import stager
from bench import tools
from bench.mounters import downloaded, run_stager, with_rclone, with_stager
from bench.server import TMPFS, Server, serving
from bench.tables import markdown, number, ratio
from bench.timing import Figures, in_turns, medians
from bench.workloads import KIB, MIB, Workload
from stager.reading.fuse.orders import send_order
from stager.reading.fuse.status import read_status
from stager.simulator import GeneratedBlobs, Simulator
from tests.harness import ROOT, wait_until

Mounter = Callable[[], AbstractContextManager[Path]]
Row = list[str]

IMAGES = Workload("images", files=8_000, size=128 * KIB, latency=0.02, in_flight=0)
RCLONE_FILES_PER_READER = 400  # the whole list would take one reader minutes


def write_list(path: Path, names: Sequence[str]) -> Path:
    path.write_text("".join(f"{name}\n" for name in names))
    return path


def count_files(folder: Path) -> int:
    return sum(len(names) for _, _, names in os.walk(folder))


def read(
    server: Server,
    mounter: Mounter,
    names: Sequence[str],
    readers: int,
    *,
    announce: bool = False,
    originals: Path | None = None,
) -> Figures:
    listed = write_list(server.folder / "read.txt", names)
    with mounter() as path:
        count_files(path)
        if announce:  # only now, so that nothing is fetched before the clock starts
            send_order(read_status(path), names)
        argv = ["-m", "bench.clients.read_files", path, listed, readers, server.workload.size]
        started = time.perf_counter()
        seconds = float(subprocess.check_output([sys.executable, *map(str, argv)], cwd=ROOT))
        seconds = time.perf_counter() - started if announce else seconds
        filecmp.clear_cache()
        for name in random.Random(0).sample(names, min(20, len(names))):
            original = originals / name if originals else server.content(name)
            if not filecmp.cmp(path / name, original, shallow=False):
                sys.exit(f"{path / name} has the wrong bytes")
    return {"seconds": seconds, "rate": len(names) / seconds}


def rates(trials: dict[str, Callable[[], Figures]], rounds: int) -> list[float]:
    return [medians(runs)["rate"] for runs in in_turns(trials, rounds).values()]


def compared(case: str, unit: str, ours: float, peer: str, theirs: float) -> Row:
    return [f"{case} ({unit})", peer, number(ours), number(theirs), ratio(ours, theirs)]


def publish_packed(server: Server) -> Path:
    """Returns the files' folder."""
    folder, registry = server.folder / "originals", server.folder / "registry"
    for name in server.workload.names():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(os.urandom(server.workload.size))
    run_stager(server, "publish", folder, "files", "--pack", "--registry", registry)
    return folder


def shuffled(args: argparse.Namespace) -> Iterator[Row]:
    with serving(replace(IMAGES, size=args.kib * KIB).scaled(args.scale), listing=True) as server:
        names = random.Random(0).sample(server.workload.names(), server.workload.files)
        originals = publish_packed(server)
        registry = server.url.replace("?", "/registry?")
        ours = partial(with_stager, server, args.cache, server.url)
        packed = partial(with_stager, server, args.cache, "files:1", "--registry", registry)
        rclone, timed = partial(with_rclone, server, args.cache), partial(read, server)
        trials = {
            "shuffled": partial(timed, ours, names, 8),
            "shuffled, packed": partial(timed, packed, names, 8, originals=originals),
            "shuffled, with its order": partial(timed, ours, names, 8, announce=True),
            "shuffled, rclone": partial(timed, rclone, names[: 8 * RCLONE_FILES_PER_READER], 8),
        }
        plain, in_packs, told, theirs = rates(trials, args.rounds)
    yield compared("Eight readers, a shuffled epoch, cold", "files/s", plain, "rclone", theirs)
    yield compared("The same from packs", "files/s", in_packs, "rclone", theirs)
    yield compared("Plain blobs, with the order given", "files/s", told, "rclone", theirs)


def crowd(args: argparse.Namespace) -> Iterator[Row]:
    """The dataset is larger than the cache, so nothing is fetched ahead."""
    with serving(replace(IMAGES, files=10_000, size=400_000, latency=0.25), listing=True) as server:
        names = random.Random(0).sample(server.workload.names(), max(64, round(960 * args.scale)))
        mounters = {
            "crowd": partial(with_stager, server, args.cache, server.url, "--cache-size", "1G"),
            "crowd, rclone": partial(with_rclone, server, args.cache),
        }
        trials = {who: partial(read, server, each, names, 64) for who, each in mounters.items()}
        ours, rclone = rates(trials, args.rounds)
    yield compared("64 readers, 400 kB at 250 ms", "files/s", ours, "rclone", rclone)


def traffic(args: argparse.Namespace) -> Iterator[Row]:
    """Bytes that the simulator sent, for each byte that the node lacked."""
    files = max(300, round(1500 * args.scale))
    blobs = GeneratedBlobs(files, size=IMAGES.size)
    names = random.Random(0).sample(list(blobs.names()), files)
    third = len(names) // 3

    def sent(cache: str, subset: list[str], *, fill: bool = False) -> float:
        sim.reset_stats()
        mount = stager.mount(sim.url(), files=sorted(subset), fill=fill, cache_dir=cache)
        with mount as path, ThreadPoolExecutor(8) as readers:
            sizes = readers.map(lambda name: len((path / name).read_bytes()), subset)
            if sum(sizes) != len(subset) * IMAGES.size:
                sys.exit("a reader got too few bytes")
            wait_until(lambda: read_status(path).fill != "running")
        return sim.stats.bytes_sent / IMAGES.size

    with Simulator(latency=0.02) as sim, tempfile.TemporaryDirectory(dir=args.cache) as top:
        sim.generate(blobs)
        shares = {
            "A shuffled epoch": sent(f"{top}/a", names[: 2 * third]) / (2 * third),
            "Then a subset that is half new": sent(f"{top}/a", names[third : 3 * third]) / third,
            "A shuffled epoch beside --fill": sent(f"{top}/b", names, fill=True) / len(names),
        }
    for case, share in shares.items():
        yield [f"{case} (bytes sent for each new byte)", "", f"{share:.3f}", "", ""]


def images(args: argparse.Namespace) -> Iterator[Row]:
    with serving(IMAGES.scaled(args.scale), listing=True) as server:
        names = sorted(server.workload.names())
        mixed = random.Random(0).sample(names, len(names))
        manifest = server.folder / "images.stager"
        run_stager(server, "manifest", server.url, manifest)
        ours = partial(with_stager, server, args.cache, manifest)
        rclone = partial(with_rclone, server, args.cache)
        timed, few = partial(read, server), RCLONE_FILES_PER_READER
        plain = partial(with_stager, server, args.cache, server.url, "--files")
        trials = {
            "in order": partial(timed, ours, names, 1),
            "in order, a plain list": partial(
                timed, partial(plain, write_list(server.folder / "all.txt", names)), names, 1
            ),
            "in order, rclone": partial(timed, rclone, names[:few], 1),
            "filled": partial(timed, partial(ours, "--fill"), mixed, 1),
            "local": partial(timed, partial(downloaded, server, args.cache), mixed, 1),
        }
        if args.baseline:
            trials["in order, baseline"] = partial(
                timed, partial(ours, command=args.baseline), names, 1
            )
        one, listed, rclone_one, filled, local, *baseline = rates(trials, args.rounds)
    yield compared("One reader in order, cold", "files/s", one, "rclone", rclone_one)
    yield compared("The same from a plain list", "files/s", listed, "rclone", rclone_one)
    for theirs in baseline:
        yield compared("One reader in order, cold", "files/s", one, "baseline", theirs)
    yield compared("One reader, filled", "files/s", filled, "local folder", local)


def large(args: argparse.Namespace) -> Iterator[Row]:
    size = max(1, round(1024 * args.scale))
    with serving(replace(IMAGES, files=1, size=size * MIB), listing=True) as server:
        mounters = {
            "large": partial(with_stager, server, args.cache, server.url),
            "large, rclone": partial(with_rclone, server, args.cache),
        }
        if args.baseline:
            mounters["large, baseline"] = partial(mounters["large"], command=args.baseline)
        names = server.workload.names()
        trials = {who: partial(read, server, each, names, 1) for who, each in mounters.items()}
        ours, rclone, *baseline = rates(trials, args.rounds)
    for theirs in baseline:
        yield compared("One large file, cold", "MiB/s", ours * size, "baseline", theirs * size)
    yield compared("One large file, cold", "MiB/s", ours * size, "rclone", rclone * size)


def start_and_walk(mounter: Mounter, files: int) -> Figures:
    started = time.perf_counter()
    with mounter() as path:
        figures = {"mounted": time.perf_counter() - started}
        if (found := count_files(path)) != files:
            sys.exit(f"{path} lists {found} files, not {files}")
        figures["seconds"] = time.perf_counter() - started
        if status := read_status(path):
            memory = Path(f"/proc/{status.pid}/status").read_text()
            figures["peak_mib"] = int(re.findall(r"VmHWM:\s*(\d+)", memory)[0]) / 1024
    return figures


def subset(args: argparse.Namespace) -> Iterator[Row]:
    with serving(replace(IMAGES, files=300_000).scaled(args.scale), listing=True) as server:
        names = server.workload.names()
        names = random.Random(0).sample(names, min(1_600, len(names)))
        listed = write_list(server.folder / "subset.txt", names)
        mounters = {
            "subset": partial(with_stager, server, args.cache, server.url, "--files", listed),
            "subset, rclone": partial(with_rclone, server, args.cache, "--files-from-raw", listed),
        }
        trials = {who: partial(start_and_walk, each, len(names)) for who, each in mounters.items()}
        ours, rclone = (medians(runs)["seconds"] for runs in in_turns(trials, args.rounds).values())
    case = f"Mount and list {len(names):,} of {server.workload.files:,} (s)"
    yield [case, "rclone", number(ours), number(rclone), ratio(rclone, ours)]


def million(args: argparse.Namespace) -> Iterator[Row]:
    workload = replace(IMAGES, files=1_000_000).scaled(args.scale)
    with serving(workload, md5=True, listing=True) as server:
        manifest = server.folder / "all.stager"
        run_stager(server, "manifest", server.url, manifest)
        mounter = partial(with_stager, server, args.cache, manifest)
        trial = partial(start_and_walk, mounter, workload.files)
        figures = medians(in_turns({"million": trial}, args.rounds)["million"])
    yield [f"Mount a manifest of {workload.files:,} (s)", "", number(figures["mounted"]), "", ""]
    yield ["Then walk it (s)", "", number(figures["seconds"] - figures["mounted"]), "", ""]
    yield ["Its peak memory (MiB)", "", number(figures["peak_mib"]), "", ""]


CASES = {case.__name__: case for case in (images, shuffled, crowd, traffic, large, subset, million)}


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.mount", description=__doc__)
    add = parser.add_argument
    add("cases", nargs="*", metavar="CASE", help=f"{', '.join(CASES)} (default: all)")
    add("--rounds", type=int, default=3, help="turns for each contender (default: 3)")
    add("--scale", type=float, default=1, help="multiply the files, or the large one's size")
    add("--cache", type=Path, default=TMPFS, metavar="DIR", help="cache here, not in memory")
    add("--kib", type=int, default=128, help="size of the shuffled files (default: 128)")
    add("--baseline", type=Path, metavar="COMMAND", help="also time this other stager, in order")
    args = parser.parse_args(argv)
    if unknown := set(args.cases) - CASES.keys():
        parser.error(f"{min(unknown)!r} is not one of {', '.join(CASES)}")
    if args.rounds < 1 or args.scale <= 0:
        parser.error("--rounds and --scale must be above zero")
    tools.require_isolation()
    rows = [row for name in args.cases or CASES for row in CASES[name](args)]
    print(markdown(["Case", "Beside", "stager", "Other", "Speed"], rows, labels=2))


if __name__ == "__main__":
    main()

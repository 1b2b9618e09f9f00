"""stager beside rclone on storage that refuses, throttles or is slow. Worst of several seeds."""

import argparse
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from bench import tables
from bench.throttled_runs import Run, Storage, run
from bench.tools import require_isolation
from stager.simulator import GeneratedBlobs
from stager.units import KIB, MIB
from tests.harness.virtual_cluster import Outcome, World, simulate

HEADER = ["Storage", "stager, worst seed", "rclone", "Target met"]
NODES, CLUSTER_LIMIT, CLUSTER_SECONDS = 256, 20_000, 20
TINY = [GeneratedBlobs(6000, 4 * KIB, per_folder=300)]
ENDLESS = [GeneratedBlobs(7000, 4 * KIB, per_folder=1000)]
HOT = TINY[0].name(2000).partition("/")[0] + "/*"
NAMED = b"<Error><Message>Operations per second is over the account limit.</Message></Error>"

Row = tuple[str, str, str, bool]


def _runs(storage: Storage, seeds: int, *, together: bool = False) -> tuple[list[Run], Run]:
    """stager's runs, and one of rclone's. Those that need little CPU may run `together`."""
    turns = [("stager", seed) for seed in range(seeds)] + [("rclone", 0)]
    with ThreadPoolExecutor(3 if together else 1) as pool:
        *ours, theirs = pool.map(lambda turn: run(storage, *turn), turns)
    return ours, theirs


def noise(seeds: int) -> Iterator[Row]:
    """rclone is stopped after 5 s, which spares it its slow last files."""
    faults = {
        "Clean": None,
        "503 at random, 0.5%": {"status": 503, "probability": 0.005},
        "503 that names a limit, 3%": {"status": 503, "probability": 0.03, "body": NAMED},
        "500 at random, 3%": {"status": 500, "probability": 0.03},
        "503 at random, 10%": {"status": 503, "probability": 0.1},
        "One folder in 20 refuses half": {"name": HOT, "status": 503, "probability": 0.5},
    }
    clean = 0.0
    for label, fault in faults.items():
        ours = [run(Storage(TINY, 30, fault=fault), "stager", seed) for seed in range(seeds)]
        theirs = run(Storage(TINY, 5, fault=fault), "rclone", 0).rate
        worst = min(one.rate for one in ours)
        clean = clean or sorted(one.rate for one in ours)[seeds // 2]
        met = all(one.codes == [0] for one in ours)
        if fault:
            assert all(one.refused for one in ours), f"the fault never struck: {label}"
            met &= worst > theirs and (fault["probability"] > 0.03 or worst >= 0.7 * clean)
        yield label, f"{worst:,.0f} files/s, {worst / clean:.0%} of clean", f"{theirs:,.0f}", met


def _limit_row(label: str, per_second: float, ours: list[Run], theirs: Run | None) -> Row:
    used = min(one.rate for one in ours) / per_second
    refused = max(one.refused / one.requests for one in ours)
    least = min(min(one.files) * len(one.files) / sum(one.files) for one in ours)
    result = f"{used:.1%} used, {refused:.1%} refused"
    if theirs is None:
        met = used >= 0.95 and refused <= 0.1 and least >= 1 / 3
        return label, f"{result}, least share {least:.2f}", "", met
    peer = f"{theirs.rate / per_second:.1%} used, {theirs.refused / theirs.requests:.1%} refused"
    return label, result, peer, used >= 0.95 and refused <= 0.05


def _limits(seconds: float, processes: int) -> Iterator[tuple[str, float, Storage]]:
    requests = {"request_limit": 500}
    yield "500 requests/s", 500, Storage(ENDLESS, seconds, requests, processes=processes)
    blobs, egress = [GeneratedBlobs(6000, 64 * KIB, per_folder=1000)], {"egress_limit": 25 * MIB}
    yield "25 MiB/s", 400, Storage(blobs, seconds, egress, processes=processes)


def alone(seeds: int) -> Iterator[Row]:
    for label, per_second, storage in _limits(12, 1):
        yield _limit_row(f"{label}, one client", per_second, *_runs(storage, seeds))


def workers(seeds: int) -> Iterator[Row]:
    for label, per_second, storage in _limits(12, 1):
        runs = _runs(replace(storage, workers=4), seeds)
        yield _limit_row(f"{label}, one client with 4 workers", per_second, *runs)


def crowd(seeds: int) -> Iterator[Row]:
    for label, per_second, storage in _limits(12, 8):
        ours = [run(storage, "stager", seed) for seed in range(seeds)]
        yield _limit_row(f"{label}, 8 processes", per_second, ours, None)


def _cluster(seed: int, seconds: int) -> Outcome:
    return simulate(World(limit=CLUSTER_LIMIT), NODES, seconds, seed=seed)


def cluster(seeds: int) -> Iterator[Row]:
    outcomes = [_cluster(seed, CLUSTER_SECONDS) for seed in range(seeds)]
    used = min(outcome.rate(0, CLUSTER_SECONDS) for outcome in outcomes) / CLUSTER_LIMIT
    refused = max(outcome.refused_share for outcome in outcomes)
    least = min(outcome.shares[0] for outcome in outcomes)
    yield (
        f"{CLUSTER_LIMIT:,} requests/s, {NODES} nodes on the virtual clock",
        f"{used:.1%} used, {refused:.1%} refused, least share {least:.2f}",
        "",
        used >= 0.95 and refused <= 0.1 and least >= 1 / 3,
    )


def rival(seeds: int) -> Iterator[Row]:
    storage = Storage(ENDLESS, 30, {"request_limit": 200}, rival_connections=16)
    ours, theirs = _runs(storage, seeds, together=True)
    share = min(one.rate for one in ours) / 100
    label = "200 requests/s, beside a client that never backs off"
    yield label, f"{share:.2f} of an even share", f"{theirs.rate / 100:.2f}", share >= 0.5


def outage(seeds: int) -> Iterator[Row]:
    def recovery(one: Run) -> float:
        """When the first second ended in which 80% of the limit was served."""
        for end, sent in one.served:
            before = next(earlier for at, earlier in one.served if at >= end - 1)
            if sent - before >= 0.8 * 500 * 4 * KIB:
                return end
        return float("inf")

    storage = Storage(ENDLESS, 16.5, {"request_limit": 500}, outage_seconds=5)
    ours, theirs = _runs(storage, seeds, together=True)
    worst = max(map(recovery, ours))
    label = "500 requests/s, after 5 s of refusing everything"
    yield label, f"80% of it after {worst:.1f} s", f"{recovery(theirs):.1f} s", worst <= 10


def links(seeds: int) -> Iterator[Row]:
    def mixed(tiny: int, large: int, size: int) -> list[GeneratedBlobs]:
        return [GeneratedBlobs(tiny, 4 * KIB, prefix="a"), GeneratedBlobs(large, size, prefix="b")]

    capped = {"connection_speed": 2e6, "link_speed": 2e7}
    queue = Storage(mixed(1000, 50, 500_000), 60, {"latency": 0.08}, queue_speed=2_000_000)
    cases = {
        "Mixed sizes, 2 MB/s a connection, 20 in all": (
            Storage(mixed(1000, 40, 5_000_000), 60, capped),
            2e7,
        ),
        "Mixed sizes, a real queue of 2 MB/s, 80 ms": (queue, 2e6),
    }
    for label, (storage, speed) in cases.items():
        ours, theirs = _runs(storage, seeds, together=True)
        used = storage.bytes / max(one.seconds for one in ours) / speed
        sent = max(one.bytes_sent for one in ours) / storage.bytes
        finished = all(one.codes == [0] for one in ours)
        peer = f"{storage.bytes / theirs.seconds / speed:.0%}" if theirs.codes == [0] else "failed"
        result = f"{used:.0%} of the link, {sent:.2f} times the bytes" if finished else "failed"
        yield label, result, peer, finished and used >= 0.85 and sent <= 1.05


GROUPS: dict[str, Callable[[int], Iterator[Row]]] = {
    group.__name__: group for group in (noise, alone, workers, crowd, cluster, rival, outage, links)
}


def draw_cluster(path: Path, seconds: int) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    outcome = _cluster(0, seconds)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "stager", "font.size": 9}):
        figure = Figure(figsize=(9, 2.8), layout="constrained")
        rates, spread = figure.subplots(1, 2, width_ratios=(2, 1))
        rates.axhline(CLUSTER_LIMIT, color="#8c959f", linestyle="--", label="limit")
        rates.plot([outcome.accepted[at] for at in range(seconds)], "#0969da", label="accepted")
        rates.plot([outcome.refused[at] for at in range(seconds)], "#cf222e", label="refused")
        rates.set(xlabel="Seconds after all nodes start", ylabel="Requests a second")
        rates.legend(frameon=False, loc="center right")
        spread.hist(outcome.shares, bins=24, range=(0, 2), color="#0969da")
        spread.set(xlabel="A node's share (1 is an even one)", ylabel="Nodes")
        for axes in (rates, spread):
            axes.spines[["top", "right"]].set_visible(False)
        figure.savefig(path, metadata={"Date": None})


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.pacing", description=__doc__)
    parser.add_argument("--rows", nargs="*", choices=GROUPS, default=GROUPS, help="default: all")
    parser.add_argument("--seeds", type=int, default=5, help="runs of stager a row (default: 5)")
    parser.add_argument("--chart", type=Path, help="draw 256 nodes on a virtual clock here")
    args = parser.parse_args(argv)
    require_isolation()
    rows = []
    for group in args.rows:
        for *cells, met in GROUPS[group](args.seeds):
            rows.append([*cells, "yes" if met else "no"])
            print(" | ".join(rows[-1]), file=sys.stderr)
    if rows:
        print(tables.markdown(HEADER, rows))
    if args.chart:
        draw_cluster(args.chart, 60)


if __name__ == "__main__":
    main()

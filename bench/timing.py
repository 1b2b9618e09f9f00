"""Times whole processes, in turns, on cores of their own."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence

from bench.tools import find
from tests.harness import ROOT
from tests.harness.environment import ambient

Figures = dict[str, float]

_CORES = sorted(os.sched_getaffinity(0))
SERVER_CORES = _CORES[len(_CORES) // 2 :]
CLIENT_CORES = _CORES[: max(1, len(_CORES) // 2)]
ONE_CORE = _CORES[:1]
# On a machine with only two, the second is the server's as well.
TWO_CORES = _CORES[:2]


def client_cores(count: str) -> list[int]:
    """The value of `--cores`."""
    if not 1 <= int(count) <= len(CLIENT_CORES):
        sys.exit(f"--cores takes 1 to {len(CLIENT_CORES)} here: the server has the other half")
    return CLIENT_CORES[: int(count)]


def pinned(cores: Sequence[int], argv: Sequence[object]) -> list[str]:
    return ["taskset", "--cpu-list", ",".join(map(str, cores)), *map(str, argv)]


def environment(extra: Mapping[str, str]) -> dict[str, str]:
    """This process's variables without credentials and proxies, and then the extra ones."""
    unwanted = ambient(os.environ)
    return {name: os.environ[name] for name in os.environ if name not in unwanted} | dict(extra)


def time_process(
    argv: Sequence[object],
    *,
    env: Mapping[str, str],
    cores: Sequence[int] = ONE_CORE,
    timeout: float = 600,
) -> Figures:
    """Run a command from start to exit. `peak_mib` is that of its largest single process."""
    with tempfile.TemporaryFile() as log, tempfile.NamedTemporaryFile("r") as usage:
        # A child of this process would inherit its peak memory; a child of GNU time does not.
        meter = [find("time"), "--format", "%U %S %M", "--output", usage.name]
        limit = ["timeout", "--foreground", "--kill-after", 10, timeout]
        command = pinned(cores, [*meter, *limit, *argv])
        options = {"cwd": ROOT, "env": environment(env), "stdin": subprocess.DEVNULL}
        started = time.perf_counter()
        code = subprocess.call(command, stdout=log, stderr=log, **options)
        seconds = time.perf_counter() - started
        if code:
            log.seek(0)
            output = log.read()[-2000:].decode(errors="replace")
            sys.exit(f"{output}\n{argv[0]} ended with exit code {code} after {seconds:.0f} s")
        user, system, peak_kib = map(float, usage.read().split())
    return {"seconds": seconds, "cpu_seconds": user + system, "peak_mib": peak_kib / 1024}


def in_turns(trials: Mapping[str, Callable[[], Figures]], rounds: int) -> dict[str, list[Figures]]:
    """Run each trial once a round, so that a noisy minute falls on all of them alike."""
    runs: dict[str, list[Figures]] = {name: [] for name in trials}
    order = list(trials)
    for number in range(1, rounds + 1):
        for name in order:
            runs[name].append(figures := trials[name]())
            print(f"  round {number}: {name} {figures['seconds']:.2f} s", file=sys.stderr)
        order.append(order.pop(0))
    return runs


def medians(runs: Sequence[Figures]) -> Figures:
    return {key: statistics.median(run[key] for run in runs) for key in runs[0]}

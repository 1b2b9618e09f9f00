"""Fuzz one of stager's readers with atheris.

Fuzzing goes on after a finding. The first input of each kind is saved in OUT/TARGET-findings/, and
the exit code is then 1. To keep one as a test, copy it to tests/fuzz_findings/TARGET/.
"""

import argparse
import importlib
import logging
import os
import pkgutil
import sys
import tempfile
import time
import traceback
from pathlib import Path

import atheris

OUT = Path(__file__).parents[1] / ".tools/fuzz"
READERS = ("stager.lists", "stager.selection", "stager.staging", "stager.storage")


def instrumented_targets():
    """Modules that load late would escape the instrumentation, so all are loaded now."""
    with atheris.instrument_imports(include=["stager"]):
        for name in READERS:
            for module in pkgutil.walk_packages(importlib.import_module(name).__path__, f"{name}."):
                importlib.import_module(module.name)
    from tests.harness.fuzz_targets import TARGETS

    return TARGETS


def main():
    targets = instrumented_targets()
    parser = argparse.ArgumentParser(prog="python -m bench.fuzz", description=__doc__)
    parser.add_argument("target", choices=targets)
    parser.add_argument("--seconds", type=float, default=180)
    parser.add_argument("--out", type=Path, default=OUT, help="for the corpus and the findings")
    args = parser.parse_args()

    read, seeds = targets[args.target]
    corpus, findings = args.out / args.target, args.out / f"{args.target}-findings"
    for folder in (corpus, findings):
        folder.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(seeds()):
        (corpus / f"seed-{number}").write_bytes(seed)
    logging.disable()
    in_memory = "/dev/shm" if os.path.isdir("/dev/shm") else None  # the state readers flush
    scratch = tempfile.TemporaryDirectory(dir=in_memory)
    kinds, executions, end = set(), 0, time.monotonic() + args.seconds

    def run(data):
        nonlocal executions
        executions += 1
        try:
            read(data, Path(scratch.name))
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            kind = f"{type(error).__name__}-{Path(place.filename).stem}-{place.lineno}"
            if kind not in kinds:
                kinds.add(kind)
                (findings / kind).write_bytes(data)
                traceback.print_exc()
        if time.monotonic() > end:
            print(f"{args.target}: {executions:,} executions, {len(kinds)} findings", flush=True)
            scratch.cleanup()
            os._exit(bool(kinds))  # libFuzzer never returns

    flags = ["-timeout=30", "-verbosity=0", "-max_len=16384", f"-artifact_prefix={findings}/"]
    atheris.Setup([sys.argv[0], str(corpus), *flags], run)
    atheris.Fuzz()


if __name__ == "__main__":
    main()

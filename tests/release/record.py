"""Writes down what the installed stager does, for the tests in this folder to hold later ones to.

    scripts/isolated .venv/bin/python -m tests.release.record tests/release/release-2

release-1/ was recorded from commit 58637db. A record is never edited or made again: a test that
fails against it has found a break.
"""

import json
import sys
import tempfile
from pathlib import Path

from tests.harness.command import Command
from tests.release import choices, outputs, stored, surface


def record(out, scratch):
    stager = Command(scratch)
    simulator = surface.commands(stager, surface.SIMULATOR)
    records = {
        "commands": surface.commands(stager) | simulator,
        "library": {module: surface.public_names(module) for module in surface.MODULES},
        "outputs": outputs.observe(stager, tempfile.mkdtemp(dir=scratch)),
        "choices": choices.observe(tempfile.mkdtemp(dir=scratch)),
    }
    out.mkdir(exist_ok=True)
    for name, content in records.items():
        with open(out / f"{name}.json", "x", encoding="utf-8") as file:
            file.write(_lines(content, 2) + "\n")
    stored.write(tempfile.mkdtemp(dir=scratch), out / "stored")


def _lines(value, depth, indent=""):
    """JSON with one line for each item down to a depth, so that it can be read and searched."""
    if not depth or not isinstance(value, dict):
        return json.dumps(value, ensure_ascii=False)
    inner = f"{indent} "
    items = (
        f"{inner}{json.dumps(key)}: {_lines(it, depth - 1, inner)}" for key, it in value.items()
    )
    return "{\n" + ",\n".join(items) + f"\n{indent}}}"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        record(Path(sys.argv[1]).resolve(), folder)

"""Finds the programs that benchmarks run, and describes them and the machine for the record."""

import os
import platform
import re
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

from tests.harness import ROOT

_AZCOPY_PACKAGE = ROOT / ".tools/azcopy/node_modules/@azure-tools/azcopy-linux"
_PLACES = {
    "stager": Path(sys.executable).with_name("stager"),
    "rclone": ROOT / ".tools/rclone/bin/rclone",
    "azcopy": _AZCOPY_PACKAGE / "dist/bin/azcopy_linux_amd64",
    "nginx": Path("/usr/sbin/nginx"),
    "time": Path("/usr/bin/time"),
}


def find(program: str) -> str:
    """Where `make bench-tools` put a program, or else where PATH has it."""
    found = shutil.which(_PLACES.get(program, program)) or shutil.which(program)
    return found or sys.exit(f"{program} is not installed; `make bench-tools` installs it")


def version(name: str) -> str:
    """The version of a Python package, or else of a program."""
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        output = subprocess.run([find(name), "--version"], capture_output=True, text=True).stdout
        return re.findall(r"\d+(?:\.\d+)+", output)[0]


def machine() -> dict[str, str | int]:
    models = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return {
        "cpu": models[0] if models else platform.machine(),
        "cores": len(os.sched_getaffinity(0)),
        "python": platform.python_version(),
    }


def require_isolation() -> None:
    """Peers look for updates and cloud metadata, so they run only where that leads nowhere."""
    if subprocess.run([ROOT / "scripts/isolated", "--check"]).returncode:
        sys.exit("benchmarks run only on loopback: put scripts/isolated before the command")

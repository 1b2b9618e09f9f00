"""What the training tests share. Spawned workers import it, so it stays light."""

import os
import runpy
from collections import Counter

from stager.simulator import GeneratedBlobs
from tests.harness import ROOT

PHOTOS = GeneratedBlobs(96, size=4096, prefix="cam/")
NAMES = list(PHOTOS.names())


def gets(sim):
    """How often each blob has been fetched."""
    return Counter(request.name for request in sim.log if request.kind == "get")


def example(name):
    return ROOT / "examples" / f"{name}.py"


def run_example(name, *args):
    runpy.run_path(str(example(name)))["main"](*map(os.fspath, args))

"""Reading a part of each tensor, as tensor parallelism does, fetches little more than that."""

import os
import subprocess
import sys

import pytest

import stager as library
from stager.adapters.fsspec import StagerFileSystem
from stager.simulator import GeneratedBlobs
from stager.units import KIB, MIB

HEADER, STEP = 12_345, 256 * KIB
TENSORS = [size * MIB for size in [32, 8, 8, 64, 16] * 3]
# In another process, since a page fault would hold up the simulator's thread.
MAPPED_READER = f"""
import mmap, sys

with open(sys.argv[1], "rb") as file:
    pages = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
for at in map(int, sys.argv[2:]):
    sys.stdout.buffer.write(pages[at : at + {STEP}])
"""


@pytest.mark.parametrize("through", ["fsspec", "mount", "mmap"])
def test_an_eighth_of_each_tensor_costs_at_most_twice_that(sim, through):
    blobs = sim.generate(GeneratedBlobs(1, size=HEADER + sum(TENSORS)))
    (name,), starts, tensor = blobs.names(), [], HEADER
    for size in TENSORS:
        starts += range(tensor + size // 4, tensor + size * 3 // 8, STEP)
        tensor += size
    if through == "fsspec":
        files = StagerFileSystem(sim.url())
        read = b"".join(files.cat_file(name, at, at + STEP) for at in starts)
    else:
        with library.mount(sim.url()) as folder, open(folder / name, "rb", buffering=0) as file:
            if through == "mount":
                read = b"".join(os.pread(file.fileno(), STEP, at) for at in starts)
            else:
                argv = [sys.executable, "-c", MAPPED_READER, file.name, *map(str, starts)]
                read = subprocess.check_output(argv)
    assert read == b"".join(blobs.content(0, at, at + STEP) for at in starts)
    assert sim.stats.bytes_sent <= 2 * len(read)

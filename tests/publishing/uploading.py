"""What the tests of `upload` share."""

import os
import random
import time

import pytest

from stager.storage.content import BLOCK_SIZE

LARGE = random.Random(0).randbytes(BLOCK_SIZE + 5)
SIZES = pytest.mark.parametrize("whole", [b"small", LARGE], ids=["small", "large"])


def causes(report):
    return {failure.path: failure.cause for failure in report.failures}


def written_in_order(write, files):
    folder = write(files)
    for age, name in enumerate(reversed(files)):
        os.utime(folder / name, (time.time() - 60 - age,) * 2)
    return folder

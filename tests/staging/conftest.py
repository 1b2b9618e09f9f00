import random
import subprocess

import pytest

from stager.units import MIB
from tests.harness import wait_until


@pytest.fixture
def dest(tmp_path):
    return tmp_path / "dest"


@pytest.fixture
def small(sim):
    """Forty small blobs in the simulator, as {name: bytes}."""
    blobs = {f"{n % 3}/{n:02}.bin": random.Random(n).randbytes(3000 + n) for n in range(40)}
    sim.put_all(blobs)
    return blobs


@pytest.fixture
def large(sim):
    """The bytes of the blob `large`, which takes five ranges of 8 MiB."""
    data = random.Random(0).randbytes(39 * MIB)
    sim.put("large", data)
    return data


@pytest.fixture
def interrupted(stager, sim, write):
    """A DEST whose download was killed once it had replaced the user's file, which held `mine`."""
    sim.put_all({"a": b"blob", "slow": b"blob"})
    dest = write({"a": b"mine"})
    sim.fail("slow", stall=True)
    run = stager.start("download", sim.url(), dest)
    wait_until(lambda: (dest / "a").read_bytes() == b"blob")
    run.kill_group()
    sim.clear_faults()
    return dest


@pytest.fixture
def tmpfs(tmp_path):
    """Takes mount options and gives a disk with those limits. A second call changes them."""
    disk = tmp_path / "disk"
    disk.mkdir()

    def mount(options):
        options = f"remount,{options}" if disk.is_mount() else options
        subprocess.run(["mount", "-t", "tmpfs", "-o", options, "small", disk], check=True)
        return disk

    yield mount
    subprocess.run(["umount", "--lazy", disk], check=True)

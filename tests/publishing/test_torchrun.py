"""A real job under torchrun that is killed and resumes."""

import subprocess
import sys
from pathlib import Path

import pytest

import stager
from tests.harness import free_port


def test_a_killed_job_resumes_from_the_last_whole_checkpoint(sim, tmp_path):
    url = sim.url("run", permissions="rwld")
    # Both runs have one port and one run id, as when a replaced node rejoins its job.
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    job = [*torchrun, Path(__file__).with_name("train.py"), url]
    killed = subprocess.run([*job, "0"], cwd=tmp_path, capture_output=True, text=True, timeout=200)
    assert "SIGKILL" in killed.stderr
    assert [each.name for each in stager.list_checkpoints(url)] == ["step-2"]
    assert sim.names("run/step-3/")
    subprocess.run([*job, "1"], cwd=tmp_path, check=True, timeout=200)
    (last,) = stager.list_checkpoints(url)
    assert (last.name, last.nodes, last.files) == ("step-3", 2, 3)
    assert not sim.names("run/step-3/"), "the first run's remains are deleted"


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_distributed_checkpoint_that_ends_between_tensors_is_not_saved(sim, tmp_path):
    import torch.distributed.checkpoint

    folder, url = tmp_path / "last", sim.url("run", permissions="rwl")
    torch.distributed.checkpoint.save({n: torch.zeros(99) for n in "ab"}, checkpoint_id=folder)
    assert stager.save_checkpoint(folder, url).whole
    assert not stager.upload(folder, copy := sim.url("copy", permissions="rwl")).failed
    data = (shard := folder / "__0_0.distcp").read_bytes()
    shard.write_bytes(data[: len(data) // 2])
    with pytest.raises(stager.StagerError, match="cut short"):
        stager.save_checkpoint(folder, url)
    assert [failure.path for failure in stager.upload(folder, copy).failures] == [shard.name]

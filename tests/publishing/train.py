"""A job of torch.distributed.checkpoint in which each rank stands for a node, with its own disk.

In its first run, rank 1 is killed after rank 0 has saved its part of step 3.
"""

import os
import signal
import sys

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, zeros

import stager

url, run = sys.argv[1], int(sys.argv[2])
dist.init_process_group("gloo")
rank = dist.get_rank()
disk = f"run{run}/node{rank}"
weights = zeros(2, 1000, device_mesh=init_device_mesh("cpu", (2,)), placements=[Shard(0)])
state = {"weights": weights, "step": 0}
if stager.restore_checkpoint(url, f"{disk}/resume", if_any=True).name:
    dcp.load(state, checkpoint_id=f"{disk}/resume")
dist.barrier()

while state["step"] < 3:
    state["step"] += 1
    weights.to_local().add_(10**run * (rank + 1))
    folder = f"{disk}/step-{state['step']}"
    dcp.save(state, checkpoint_id=folder)
    # The second run's rank 1 comes first, and must not complete what the first run has left.
    for saver in (0, 1) if run == 0 else (1, 0):
        if (rank, saver, run, state["step"]) == (1, 1, 0, 3):
            os.kill(os.getpid(), signal.SIGKILL)
        if rank == saver:
            saving = stager.save_checkpoint_in_background(folder, url, shard=f"{rank}/2", keep=1)
            assert saving.result().whole == (rank != run)
        dist.barrier()

weights.to_local().zero_()
stager.restore_checkpoint(url, f"{disk}/resume")
dcp.load(state, checkpoint_id=f"{disk}/resume")
assert torch.equal(weights.to_local(), torch.full((1, 1000), 12.0 * (rank + 1)))
dist.barrier()
os._exit(0)  # gloo's threads may abort a Python that shuts down just after a collective

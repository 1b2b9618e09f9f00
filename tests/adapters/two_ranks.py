"""Two ranks read through Accelerate, Lightning and plain loaders, and save what they got.

Importing those takes seconds, so one launch serves all the tests. The argument is a folder with
`whole`, `node0` and `node1`, whose files hold their own numbers.
"""

import functools
import json
import multiprocessing
import os
import socket
import sys

import lightning
import torch
from accelerate import Accelerator, DataLoaderConfiguration, skip_first_batches
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader, Subset
from torchdata.stateful_dataloader import StatefulDataLoader

from stager import UsageError
from stager.adapters.torch import Dataset, Sampler, TimedLoader


def numbers(loader):
    return [number for batch in loader for number in batch.tolist()]


def refusal(work):
    try:
        work()
    except UsageError as error:
        return str(error)
    return ""


def with_accelerate(whole, shard):
    def prepared(dataset, sampler=None, **options):
        accelerator = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(**options))
        loader = DataLoader(dataset, 8, sampler=sampler or Sampler(dataset))
        return accelerator, accelerator.prepare(loader)

    got = {}
    for name in ("use_seedable_sampler", "split_batches", "dispatch_batches"):
        accelerator, loader = prepared(whole, **{name: True})
        got[name] = numbers(map(accelerator.gather_for_metrics, loader))
    accelerator, loader = prepared(whole)
    got["default"] = numbers(map(accelerator.gather_for_metrics, loader))
    got["second epoch"] = numbers(map(accelerator.gather_for_metrics, loader))
    third = numbers(loader)
    sampler = Sampler(whole)
    sampler.set_epoch(1)
    state, rest = sampler.state_dict(16), numbers(prepared(whole, sampler=sampler)[1])[16:]
    resumed = prepared(whole, sampler=(sampler := Sampler(whole)))[1]
    sampler.load_state_dict(state)
    ended = prepared(whole, sampler=(other := Sampler(whole)))[1]
    other.load_state_dict(state | {"samples_seen": len(other)})
    skipping = prepared(whole, sampler=(other := Sampler(whole)))[1]
    other.load_state_dict(state)
    return {"accelerate": got, "steps": len(loader)} | {
        "after an epoch in accelerate": [numbers(ended), third],
        "skipped twice": refusal(lambda: numbers(skip_first_batches(skipping, 2))),
        "resumed in accelerate": [[numbers(resumed)[:32], numbers(resumed)], [rest[:32], third]],
        "accelerate on shards": refusal(lambda: numbers(prepared(shard)[1])),
    }


class Recorder(lightning.LightningModule):
    def __init__(self, dataset, workers, is_timed):
        super().__init__()
        self.is_timed = is_timed
        self.dataset, self.workers, self.epochs = dataset, workers, {}
        self.layer = torch.nn.Linear(1, 1)

    def train_dataloader(self):
        sampler = Sampler(self.dataset)
        loader = StatefulDataLoader(self.dataset, 8, sampler=sampler, num_workers=self.workers)
        return TimedLoader(loader) if self.is_timed else loader

    def training_step(self, batch):
        self.epochs.setdefault(self.current_epoch, []).extend(batch.tolist())
        return self.layer(batch.float()[:, None]).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0)


def fit_on(devices, dataset, checkpoint=None, callbacks=(), workers=1, is_timed=False):
    model = Recorder(dataset, workers, is_timed)
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=devices,
        max_epochs=3,
        callbacks=list(callbacks),
        enable_checkpointing=bool(callbacks),
        enable_progress_bar=False,
        enable_model_summary=False,
        logger=False,
        strategy="ddp" if devices > 1 else "auto",
    )
    trainer.fit(model, ckpt_path=checkpoint)
    return model.epochs


def each_step(folder):
    return ModelCheckpoint(folder, "{step}", save_top_k=-1, every_n_train_steps=1)


def with_lightning(dataset):
    fit = functools.partial(fit_on, 2, dataset)
    savers = [ModelCheckpoint("ends", "{epoch}", save_top_k=-1), each_step("steps")]
    return {
        "lightning": fit(callbacks=savers),
        "after an epoch": fit("ends/epoch=0.ckpt", workers=0),
        "after its last step": fit("steps/step=7.ckpt"),
        # Lightning starts its workers before it names the epoch, so this one has the first's order.
        "named late": fit("ends/epoch=0.ckpt", [each_step("late")]),
        "within that": fit("late/step=10.ckpt"),
        "within an epoch": fit("steps/step=10.ckpt"),
        "timed": fit("steps/step=10.ckpt", is_timed=True),
        "more ranks": refusal(lambda: fit("alone/step=20.ckpt")),
    }


def on_shards(rank, whole, shard):
    sampler = Sampler(shard)
    order, states = list(sampler), [sampler.state_dict(20)]
    torch.distributed.broadcast_object_list(states)
    sampler.load_state_dict(states[0])
    listed = Dataset(f"node{rank}", files=[*os.listdir("whole"), "absent"], progress=False)
    return {
        "resumes on shards": list(sampler) == order[20:],
        "other shards": refusal(lambda: Sampler(whole).load_state_dict(states[0])),
        "other splits": refusal(lambda: Sampler(Subset(whole, range(rank, rank + 90)))),
        "on no node": refusal(lambda: Sampler(listed)),
    }


def run_rank(rank, whole, early):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    torch.distributed.init_process_group("gloo")
    shard = Dataset(f"node{rank}", transform=int, progress=False)
    got = with_accelerate(whole, shard) | on_shards(rank, whole, shard) | with_lightning(whole)
    with open(f"{rank}.json", "w") as file:
        json.dump(got | {"made early": refusal(lambda: list(early))}, file)
    torch.distributed.barrier()


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    with socket.create_server(("127.0.0.1", 0)) as free:
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free.getsockname()[1]))
    os.environ.update(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
    whole = Dataset("whole", transform=int, progress=False)
    fork = multiprocessing.get_context("fork")
    alone = fork.Process(target=fit_on, args=(1, whole, None, [each_step("alone")]))
    alone.start()
    alone.join()
    ranks = [fork.Process(target=run_rank, args=(rank, whole, Sampler(whole))) for rank in (0, 1)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    sys.exit(any(process.exitcode for process in ranks))

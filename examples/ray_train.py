"""Ray Train, with each node's shard staged on its own disk first.

python ray_train.py SOURCE DEST RESULTS

Each file holds one float32, and the model learns their mean. RESULTS is a folder that all nodes
share. Where nodes share a disk too, write {node} in DEST.
"""

import sys

import ray
import ray.train.torch
import torch

import stager.adapters.ray
from stager.adapters.torch import Dataset, Sampler


def own_folder(dest):
    return dest.replace("{node}", ray.get_runtime_context().get_node_id())


def decode(data):
    return torch.frombuffer(bytearray(data), dtype=torch.float32)


def train(config):
    dataset = Dataset(own_folder(config["dest"]), transform=decode)
    sampler = Sampler(dataset)  # all ranks get as many steps, though their shards differ
    loader = torch.utils.data.DataLoader(dataset, batch_size=4, sampler=sampler)
    loader = ray.train.torch.prepare_data_loader(loader)
    model = ray.train.torch.prepare_model(torch.nn.Linear(1, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for epoch in range(5):
        sampler.set_epoch(epoch)
        for values in loader:
            guesses = model(torch.zeros_like(values))
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(guesses, values).backward()
            optimizer.step()
    rank, mean = ray.train.get_context().get_world_rank(), guesses[0].item()
    with open(f"{config['results']}/rank-{rank}.txt", "w") as file:
        print(f"{len(dataset)} files, {len(loader)} steps, mean {mean:.2f}", file=file)


def main(source, dest, results):
    ray.init()
    staged = stager.adapters.ray.download(source, lambda: own_folder(dest))
    if staged.failed:
        sys.exit(f"{staged.failed} files failed, such as {staged.failures[0]}")
    ray.train.torch.TorchTrainer(
        train,
        train_loop_config={"dest": dest, "results": results},
        # A shard on a node without a worker would never be read.
        scaling_config=ray.train.ScalingConfig(
            num_workers=len(staged.nodes), placement_strategy="STRICT_SPREAD"
        ),
        run_config=ray.train.RunConfig(storage_path=results),
    ).fit()


if __name__ == "__main__":
    main(*sys.argv[1:])

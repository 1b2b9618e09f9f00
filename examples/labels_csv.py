"""From a labels CSV, with the columns `path` and `label`, to a training loop.

python labels_csv.py SOURCE labels.csv DEST
"""

import io
import sys

import numpy
import pandas
import torch
from PIL import Image

import stager
from stager.adapters.torch import Dataset, Sampler, TimedLoader


def decode(data):
    image = Image.open(io.BytesIO(data)).convert("RGB").resize((16, 16))
    return torch.tensor(numpy.asarray(image)).flatten() / 255


def main(source, labels_file, dest):
    labels = pandas.read_csv(labels_file, dtype={"path": str})
    report = stager.download(source, dest, files=labels["path"], allow_missing="5%")
    labels = labels[report.staged(labels["path"])]
    print(f"{len(labels)} images staged, {report.missing} missing")

    numbers, classes = pandas.factorize(labels["label"], sort=True)
    dataset = Dataset(dest, files=labels["path"], labels=numbers, transform=decode)
    sampler = Sampler(dataset)
    loader = TimedLoader(torch.utils.data.DataLoader(dataset, 8, sampler=sampler, num_workers=2))

    torch.manual_seed(0)
    model = torch.nn.Linear(16 * 16 * 3, len(classes))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for epoch in range(3):
        sampler.set_epoch(epoch)
        right = 0
        for images, targets in loader:
            scores = model(images)
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(scores, targets).backward()
            optimizer.step()
            right += (scores.argmax(1) == targets).sum().item()
        print(f"epoch {epoch}: {right / len(sampler):.0%} right; {loader}")


if __name__ == "__main__":
    main(*sys.argv[1:])

"""One shuffled epoch of a DataLoader. Only the dataset differs between contenders."""

import json
import os
import sys
import time
import zlib
from pathlib import Path
from urllib.parse import urlsplit

import torch.utils.data

WORKERS = 2
BATCH_SIZE = 32


def summary(data: bytes) -> int:
    """Stands in for decoding, and lets the benchmark check what was read."""
    return zlib.crc32(data[:64] + data[-64:], len(data))


def with_stager(url: str, names: list[str], *, sampler: bool = True):
    from stager.adapters.torch import Dataset, Sampler

    dataset = Dataset(url, files=names, labels=names, transform=summary)
    return dataset, {"sampler": Sampler(dataset)} if sampler else {"shuffle": True}


def from_packs(url: str, shuffle_buffer: int | None = None):
    from stager.adapters.torch import Dataset, Sampler

    registry = url.replace("?", "/registry?")
    dataset = Dataset("files:1", registry=registry, labels=str, transform=summary)
    return dataset, {"sampler": Sampler(dataset, shuffle_buffer=shuffle_buffer)}


class AdlfsDataset(torch.utils.data.Dataset):
    def __init__(self, url: str, names: list[str]) -> None:
        import adlfs

        parts = urlsplit(url)
        account, self.container = parts.path.strip("/").split("/")
        endpoint = f"{parts.scheme}://{parts.netloc}/{account}"
        self.connection = f"BlobEndpoint={endpoint};SharedAccessSignature={parts.query}"
        self.names = names
        self.kind = adlfs.AzureBlobFileSystem

    def filesystem(self):
        """fsspec keeps one instance in each process."""
        return self.kind(connection_string=self.connection)

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, index: int) -> tuple[int, str]:
        name = self.names[index]
        return summary(self.filesystem().cat_file(f"{self.container}/{name}")), name


class BatchedAdlfsDataset(AdlfsDataset):
    """adlfs at its best: all requests of a batch at once, and none to look the names up."""

    def __getitems__(self, indexes: list[int]) -> list[tuple[int, str]]:
        names = [self.names[index] for index in indexes]
        paths = [f"{self.container}/{name}" for name in names]
        blobs = self.filesystem().cat_ranges(paths, None, None, on_error="raise")
        return list(zip(map(summary, blobs), names, strict=True))


def with_azstoragetorch(url: str, names: list[str]):
    from azstoragetorch.datasets import BlobDataset

    def read(blob) -> tuple[int, str]:
        with blob.reader() as file:
            return summary(file.read()), blob.blob_name

    container, _, sas = url.partition("?")
    urls = [f"{container}/{name}?{sas}" for name in names]
    return BlobDataset.from_blob_urls(urls, credential=False, transform=read), {"shuffle": True}


DATASETS = {
    "stager-folder": with_stager,
    "stager-packs": lambda url, names: from_packs(url),
    "stager-runs": lambda url, names: from_packs(url, shuffle_buffer=1_000),
    "stager": with_stager,
    "stager-unhinted": lambda url, names: with_stager(url, names, sampler=False),
    "adlfs": lambda url, names: (AdlfsDataset(url, names), {"shuffle": True}),
    "adlfs-batched": lambda url, names: (BatchedAdlfsDataset(url, names), {"shuffle": True}),
    "azstoragetorch": with_azstoragetorch,
}


def main(who: str, url: str, list_file: str, out: str) -> None:
    names = Path(list_file).read_text().split()
    began, cpu_before = time.perf_counter(), sum(os.times()[:4])
    dataset, order = DATASETS[who](url, names)
    opened = time.perf_counter()
    loader = torch.utils.data.DataLoader(
        dataset, BATCH_SIZE, num_workers=WORKERS, multiprocessing_context="fork", **order
    )
    read = [pair for sums, paths in loader for pair in zip(paths, sums.tolist(), strict=True)]
    times = {"open_seconds": opened - began, "epoch_seconds": time.perf_counter() - opened}
    cpu = sum(os.times()[:4]) - cpu_before  # with the workers, which have ended
    Path(out).write_text(json.dumps({"times": times, "cpu_seconds": cpu, "read": read}))


if __name__ == "__main__":
    main(*sys.argv[1:])

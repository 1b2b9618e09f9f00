"""One contender of `bench.weights`: WHO DEVICE CONTAINER_URL FILE..."""

import json
import os
import sys
import tempfile
import time
from urllib.parse import urlsplit

import torch

who, device, url, *names = sys.argv[1:]
parts = urlsplit(url)
folder = parts._replace(path=f"{parts.path}/registry").geturl()

if who == "stream":
    from stager.adapters.torch import stream_weights

    def tensors():
        return stream_weights(folder, files=names, device=device)

elif who == "runai":
    # It builds https://ACCOUNT.SUFFIX, so the address is cut at its first dot.
    account, _, suffix = (parts.netloc + parts.path.rpartition("/")[0]).partition(".")
    os.environ["AZURE_STORAGE_ACCOUNT_NAME"] = account
    os.environ["AZURE_STORAGE_ENDPOINT_SUFFIX"] = suffix
    os.environ["AZURE_STORAGE_SAS_TOKEN"] = parts.query
    from runai_model_streamer import SafetensorsStreamer

    def tensors():
        container = parts.path.rpartition("/")[2]
        with SafetensorsStreamer() as streamer:
            urls = [f"az://{container}/registry/{name}" for name in names]
            streamer.stream_files(urls, device=device)
            yield from streamer.get_tensors()

else:
    from safetensors.torch import load_file

    from stager import download

    def tensors():
        with tempfile.TemporaryDirectory(dir="/dev/shm") as dest:
            download(folder, dest, files=names, progress=False)
            for name in names:  # on the CPU, `load_file` only maps the file
                for key, tensor in load_file(f"{dest}/{name}", device).items():
                    yield key, tensor.clone() if device == "cpu" else tensor


int(torch.zeros(1, device=device))  # a GPU takes a while to start
started, size = time.perf_counter(), 0
for key, tensor in tensors():
    assert int(tensor[0]) == int(tensor[-1]) == int(key.rpartition(".")[2])
    size += len(tensor)
print(json.dumps({"seconds": time.perf_counter() - started, "bytes": size}))

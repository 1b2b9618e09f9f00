"""Count the tokens in HDF5 shards, with a process pool that reads through a mount.

python hdf5_shards.py SOURCE
"""

import json
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import h5py

import stager


def count_tokens(path, pad_id):
    with h5py.File(path, "r") as shard:
        return int((shard["data"][:, 0, :] != pad_id).sum())


def main(source):
    with stager.mount(source, include=["*.h5", "data_params.json"]) as folder:
        pad_id = json.loads((folder / "data_params.json").read_text())["processing"]["pad_id"]
        shards = sorted(folder.rglob("*.h5"))
        with ProcessPoolExecutor(4) as pool:
            tokens = sum(pool.map(partial(count_tokens, pad_id=pad_id), shards))
    print(f"{tokens} tokens in {len(shards)} shards")


if __name__ == "__main__":
    main(*sys.argv[1:])

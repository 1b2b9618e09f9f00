import json

import pytest

from tests.node.data import BLOBS


@pytest.fixture
def photos(sim):
    sim.put_all(BLOBS)
    return sim


@pytest.fixture
def dest(tmp_path):
    return tmp_path / "nvme" / "photos"


@pytest.fixture
def write_config(tmp_path):
    """Takes one dict for each dataset, and the hook's own keys as keywords."""

    def lines(table):
        return "".join(
            f"{key} = {json.dumps(value, default=str, ensure_ascii=False)}\n"
            for key, value in table.items()
        )

    def write(*datasets, name="node.toml", **settings):
        tables = "".join(f"[[dataset]]\n{lines(dataset)}" for dataset in datasets)
        (tmp_path / name).write_text(lines({"jitter": 0} | settings) + tables)
        return tmp_path / name

    return write

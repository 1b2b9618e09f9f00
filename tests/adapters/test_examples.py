import io
import json
import subprocess
import sys

import pytest

from tests.adapters.data import example, run_example


def test_labels_csv(sim, tmp_path, capsys):
    from PIL import Image

    rows = ["path,label", "cam\\absent.png,red"]
    for number, colour in enumerate(["red", "red", "green", "blue", "green"] * 8):
        Image.new("RGB", (20, 20), colour).save(saved := io.BytesIO(), "png")
        sim.put(f"cam/{number}.png", saved.getvalue())
        rows.append(f"cam\\{number}.png,{colour}")
    (tmp_path / "labels.csv").write_text("\r\n".join(rows), "utf-8-sig")

    run_example("labels_csv", sim.url(), tmp_path / "labels.csv", tmp_path / "data")

    lines = capsys.readouterr().out.splitlines()
    assert lines[0] == "40 images staged, 1 missing"
    assert lines[-1].startswith("epoch 2: 100% right; 5 steps")  # only if no label has shifted


@pytest.mark.root
def test_hdf5_shards(sim):
    import h5py
    import numpy

    sim.put("data_params.json", json.dumps({"processing": {"pad_id": 9}}).encode())
    for number in range(6):
        data = numpy.full((200, 3, 512), 9, "i4")
        data[:, 0, : number + 1] = 1
        with h5py.File(saved := io.BytesIO(), "w") as file:
            file["data"] = data
        sim.put(f"train/{number}.h5", saved.getvalue())

    output = subprocess.check_output([sys.executable, example("hdf5_shards"), sim.url()], text=True)

    assert output == f"{200 * 21} tokens in 6 shards\n"

"""`upload` of what a killed writer has left."""

import bz2
import gzip
import io
import json
import lzma
import pickle
import random
import tarfile
import zipfile
import zlib
from argparse import Namespace
from collections import deque
from functools import partial
from pathlib import Path

import h5py
import numpy
import pandas
import pytest

import stager
from tests.publishing.uploading import LARGE, SIZES, causes, written_in_order


def zipped(data, name="data.pkl"):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr(name, data)
    return buffer.getvalue()


def safetensors(data):
    layout = {"w": {"dtype": "U8", "shape": [len(data)], "data_offsets": [0, len(data)]}}
    header = json.dumps({"__metadata__": {"format": "pt"}} | layout).encode()
    return len(header).to_bytes(8, "little") + header + data


@SIZES
@pytest.mark.parametrize("permissions", ["rwl", "w"])
def test_what_a_killed_writer_left_replaces_no_checkpoint(sim, upload, write, whole, permissions):
    old, new, stumps = {}, {}, {}
    for suffix, saved in ("pt", zipped), ("safetensors", safetensors):
        for end in 0, 20, -23:
            name = f"{end}.{suffix}"
            old[name], new[name] = saved(b"old"), saved(whole)
            stumps[name] = new[name][:end]
    sim.put_all(old)
    report = upload(write(stumps), permissions)
    assert set(causes(report)) == set(stumps)
    assert "cut short" in report.failures[0].detail
    assert not any("delete" in f.detail for f in report.failures if f.path == "-23.safetensors")
    assert {name: sim.content(name) for name in old} == old
    new |= {"empty.distcp": b"", "broken.zip": zipped(b"")[:-23], "raw.bin": b"raw"}
    assert upload(write(new), permissions).failed == 0
    assert {name: sim.content(name) for name in new} == new


def test_cut_weights_make_no_new_blob_and_hold_back_only_their_pointers(sim, upload, write):
    large = bytes(99_999)
    cut = {"a.bin": zipped(large, "a/data.pkl")[:-23], "b.safetensors": safetensors(large)[:-1]}
    report = upload(write(cut | {"latest": b"c", "easy-install.pth": b"", "best": b"a.bin"}))
    assert (causes(report).keys() ^ {"best"}, sim.names()) == (
        set(cut),
        ["easy-install.pth", "latest"],
    )


def test_arrays_and_checkpoints_of_any_name_show_that_they_are_cut_short(sim, upload, write):
    import torch

    sim.put("plain.tar", b"older")
    folder = write({"plain.tar": b"PK\x03\x04 and no zip"})
    for name in ("checkpoint.tar", "step_5", "ckpt.rank_0"):
        torch.save({"w": torch.zeros(9)}, folder / name)
    for number, kind in enumerate(["f4", "U3", "M8[ns]", "?"]):
        numpy.save(folder / f"{number}.npy", numpy.zeros((30, 2), kind))
    numpy.save(folder / "scalar.npy", 1.5)
    assert upload(folder).failed == 0
    whole = {name: sim.content(name) for name in sim.names() if name != "plain.tar"}
    write({name: data[: -1 if ".npy" in name else -23] for name, data in whole.items()})
    assert set(causes(upload(folder))) == set(whole)
    sim.put_all(dict.fromkeys(whole, b"older"))
    assert upload(write(whole)).failed == 0


def test_a_table_or_a_pickle_that_is_cut_short_replaces_nothing(sim, upload, write):
    whole = {"t.parquet": pandas.DataFrame({"a": [1]}).to_parquet()}
    for name, protocol in {"m.pkl": 2, "m.sav": 3, "checkpoint": 4, "m.pt": 5}.items():
        whole[name] = pickle.dumps([1, 2, 3], protocol)
    pandas.DataFrame({"a": [1]}).to_feather(table := io.BytesIO())
    whole["t.feather"] = table.getvalue()
    whole["two.pkl"] = pickle.dumps("header") + pickle.dumps([1, 2, 3])
    assert upload(write(whole)).uploaded == len(whole)
    report = upload(write({name: data[:-3] for name, data in whole.items()}))
    assert causes(report) == dict.fromkeys(whole, "changed")
    assert {name: sim.content(name) for name in whole} == whole


def test_a_pickle_that_heads_raw_data_is_not_cut_short(sim, upload, write):
    sim.put("a.pkl", b"older")
    assert upload(write({"a.pkl": pickle.dumps({"rows": 3}) + bytes(99)})).uploaded == 1


def test_an_empty_file_replaces_only_a_small_blob_or_a_log(sim, upload, write):
    sim.put_all({"m.h5": bytes(5000), "m.pkl": b"x", "train.log": bytes(5000), "note": b"x"})
    report = upload(write(dict.fromkeys(sim.names(), b"")))
    assert causes(report) == {"m.h5": "changed", "m.pkl": "changed"}
    assert report.names == ["note", "train.log"]


def test_archives_streams_and_json_that_are_cut_short_replace_nothing(sim, upload, write):
    data, archive = random.Random(0).randbytes(3000), io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        (member := tarfile.TarInfo("a")).size = len(data)
        tar.addfile(member, io.BytesIO(data))
    whole = {"m.tar": archive.getvalue(), "metrics.json": json.dumps(list(range(999))).encode()}
    whole |= {"m.gz": gzip.compress(data), "m.bz2": bz2.compress(data), "m.xz": lzma.compress(data)}
    sim.put_all(dict.fromkeys([*whole, "like.gz"], b"older"))
    assert upload(write(whole | {"like.gz": b"BZh, and no more"})).uploaded == len(whole) + 1
    report = upload(write({name: data[:2048] for name, data in whole.items()}))
    assert causes(report) == dict.fromkeys(whole, "changed")
    assert {name: sim.content(name) for name in whole} == whole


def test_a_file_that_is_cut_where_it_looks_whole_replaces_nothing(sim, upload, write):
    tar_file, zip_file, objects = io.BytesIO(), io.BytesIO(), io.BytesIO()
    with tarfile.open(fileobj=tar_file, mode="w") as tar:
        (member := tarfile.TarInfo("mask")).size = 9000
        tar.addfile(member, io.BytesIO(bytes(9000)))
    with zipfile.ZipFile(zip_file, "w") as archive:
        archive.writestr("a.npz", zipped(b"a"))
        archive.writestr("b", bytes(9000))
    numpy.save(objects, {"losses": list(range(3000))})
    whole = {"t.tar": tar_file, "z.zip": zip_file, "o.npy": objects}
    whole = {name: stream.getvalue() for name, stream in whole.items()}
    stumps = {name: data[:4096] for name, data in whole.items()}
    state = b'{"note": "]}\\"", "log": [{"loss": NaN}]}\n// in [0, 1)\n'
    for end in (0, 12, 24, state.index(b"}]") + 2):
        whole[f"{end}.json"], stumps[f"{end}.json"] = state, state[:end]
    sim.put_all(dict.fromkeys(whole, b"older"))
    assert upload(write(whole)).uploaded == len(whole)
    assert causes(upload(write(stumps))) == dict.fromkeys(whole, "changed")


def test_the_first_part_of_a_split_archive_is_not_cut_short(sim, upload, write):
    parts = dict.fromkeys(["d.tar.gz.part-aa", "xaa"], gzip.compress(LARGE[:9000])[:4096])
    sim.put_all(dict.fromkeys(parts, b"older"))
    assert upload(write(parts)).uploaded == 2


@pytest.mark.parametrize("layout", ["earliest", "v108", "latest"])
def test_an_hdf5_file_that_was_never_closed_replaces_nothing(sim, upload, write, layout):
    sim.put("m.h5", b"older")
    path = write({"m.h5": b""}) / "m.h5"
    with h5py.File(path, "w", libver=(layout, "latest")) as file:
        file["weights"] = list(range(20_000))
        as_if_killed = path.read_bytes()
    whole = path.read_bytes()
    assert upload(path.parent).uploaded == 1
    for stump in (as_if_killed, whole[:-1]):
        assert causes(upload(write({"m.h5": stump}))) == {"m.h5": "changed"}
    assert sim.content("m.h5") == whole


def test_half_of_a_new_checkpoint_is_not_sent_and_nor_is_its_pointer(sim, upload, write):
    whole = zipped(bytes(9000))
    folder = written_in_order(write, {"2.pt": whole[:5000], "latest": b"2.pt"})
    with (folder / "2.pt").open("ab") as file:
        assert (set(causes(upload(folder))), sim.names()) == ({"2.pt", "latest"}, [])
        file.write(whole[5000:])
    assert upload(folder).names == ["2.pt", "latest"]


def test_torchs_old_format_shows_that_it_is_cut_short(sim, upload, write):
    import torch

    folder, model = write({"note": b""}), torch.nn.Sequential(torch.nn.Linear(30, 30))
    state = {"weights": model.state_dict(), "mask": torch.ones(9).bool(), "seen": {1: [2]}}
    for name, saved in {"model.pt": model, "state.pkl": state, "half.pth": model.half()}.items():
        torch.save(saved, folder / name, _use_new_zipfile_serialization=False)
        sim.put(name, b"older")
    assert upload(folder).failed == 0
    whole = {name: sim.content(name) for name in sim.names() if name != "note"}
    for end in 200, -1:
        report = upload(write({name: data[:end] for name, data in whole.items()}))
        assert causes(report) == dict.fromkeys(whole, "changed")


@pytest.mark.parametrize("module", [gzip, bz2, lzma])
def test_half_of_an_appended_stream_does_not_spoil_a_whole_blob(sim, upload, write, module):
    name = {gzip: "rows.gz", bz2: "rows.bz2", lzma: "rows.xz"}[module]
    sim.put(name, first := module.compress(b"first"))
    both = first + module.compress(random.Random(0).randbytes(999))
    folder = write({name: both[:-99]})
    assert causes(upload(folder)) == {name: "changed"}
    with (folder / name).open("ab"):
        assert causes(upload(folder)) == {name: "changed"}
    assert sim.content(name) == first
    with (write({name: both}) / name).open("ab"):
        assert upload(folder).names == [name]


def test_records_and_older_spellings_show_that_they_are_cut_short(sim, upload, write):
    whole = {"bom.json": json.dumps(list(range(999))).encode("utf-8-sig")}
    whole["old.pkl"] = pickle.dumps({"rows": list(range(999))}, 0)
    nested = [("at", "M8[s]"), ("box", [("xy", "f4", (2, 3)), ("name", "U3")])]
    for name, kind in {"nested.npy": nested, "wide.npy": ",".join(["i2"] * 200)}.items():
        numpy.save(buffer := io.BytesIO(), numpy.zeros(5, numpy.dtype(kind, align=True)))
        whole[name] = buffer.getvalue()
    sim.put_all(dict.fromkeys(whole, b"older"))
    assert upload(write(whole)).uploaded == len(whole)
    report = upload(write({name: data[:-1] for name, data in whole.items()}))
    assert causes(report) == dict.fromkeys(whole, "changed")


def interrupted_torch_save(state, path, monkeypatch, tensors):
    """Ctrl-C arrives once that many tensors are written."""
    import torch

    class Writer(torch._C.PyTorchFileWriter):
        def write_record(self, name, *args):
            if name == f"data/{tensors}":
                raise KeyboardInterrupt
            super().write_record(name, *args)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(torch._C, "PyTorchFileWriter", Writer)
        torch.save(state, path)
    assert zipfile.ZipFile(path).testzip() is None


def test_a_torch_save_that_ended_in_an_exception_replaces_nothing(sim, upload, write, monkeypatch):
    import torch

    folder, model = write({"note": b""}), torch.nn.Linear(1500, 1500)
    odd = {"steps": deque([1]), "seen": {1}, "at": numpy.ones(2), "args": Namespace(a=Path("b"))}
    odd |= {"none": torch.ones(0), "meta": torch.ones(2, device="meta")}
    states = {"model.pt": model, "step_5": odd | model.state_dict(), "error.ckpt": odd}
    for name, state in states.items():
        torch.save(state, folder / name)
    sim.put_all(dict.fromkeys(states, b"older"))
    assert upload(folder).failed == 0
    whole = {name: sim.content(name) for name in states}

    interrupted_torch_save(model, folder / "model.pt", monkeypatch, tensors=1)
    interrupted_torch_save(states["step_5"], folder / "step_5", monkeypatch, tensors=2)
    with pytest.raises((AttributeError, pickle.PicklingError)):
        torch.save({"schedule": lambda: 1}, folder / "error.ckpt")
    assert causes(upload(folder)) == dict.fromkeys(states, "changed")
    assert {name: sim.content(name) for name in states} == whole
    for name in states:
        with pytest.raises(stager.StagerError, match="cut short"):
            stager.save_checkpoint(folder, sim.url("run", permissions="rlw"), include=name)


def test_a_stream_that_was_closed_around_half_a_file_replaces_nothing(sim, upload, write):
    data, tar_file, array = random.Random(0).randbytes(3_000_000), io.BytesIO(), io.BytesIO()
    with tarfile.open(fileobj=tar_file, mode="w") as tar:
        (member := tarfile.TarInfo("a")).size = len(data)
        tar.addfile(member, io.BytesIO(data))
    numpy.save(array, numpy.frombuffer(data, "u1"))
    inner = {"m.tgz": tar_file.getvalue(), "m.npy.gz": array.getvalue(), "m.npz": array.getvalue()}
    inner |= {"m.pkl.gz": pickle.dumps([data]), "m.joblib": pickle.dumps(list(range(999)))}
    inner |= {"s.json.gz": b'{"a": [1, 2]}', "l.json.gz": json.dumps([data.hex()]).encode()}
    inner["z.pkl"] = inner["m.pkl.gz"]
    packers = {"m.npz": partial(zipped, name="a.npy"), "z.pkl": zlib.compress}

    def packed(share):
        parts = {name: content[: int(len(content) * share)] for name, content in inner.items()}
        return {name: packers.get(name, gzip.compress)(part) for name, part in parts.items()}

    sim.put_all(dict.fromkeys(inner, b"older"))
    assert upload(write(packed(1))).uploaded == len(inner)
    assert causes(upload(write(packed(0.8)))) == dict.fromkeys(inner, "changed")
    assert "z.pkl" in causes(upload(write({"z.pkl": zlib.compress(inner["z.pkl"])[:-9]})))


def test_json_lines_that_end_within_a_record_replace_nothing_unless_a_log(sim, upload, write):
    sim.put_all(dict.fromkeys(["cut.jsonl", "metrics.jsonl", "bare.jsonl"], b"older"))
    rows = b'{"a": "}"}\n{"a": "}"}'
    report = upload(write({"cut.jsonl": rows[:-1], "metrics.jsonl": rows[:-1], "bare.jsonl": rows}))
    assert causes(report) == {"cut.jsonl": "changed"}
    with (write({"open.jsonl": rows[:-1]}) / "open.jsonl").open("ab"):
        assert upload(write({})).names == ["open.jsonl"]
    assert stager.save_checkpoint(write({}), sim.url("run", permissions="rlw")).whole


def test_a_distcp_file_must_end_where_one_of_its_zips_does(sim, upload, write):
    sim.put("__0_0.distcp", whole := zipped(b"a") + zipped(bytes(999)))
    assert causes(upload(write({"__0_0.distcp": whole[:-99]}))) == {"__0_0.distcp": "changed"}


@pytest.mark.parametrize("onto", [None, "model:1"])
def test_a_file_that_is_cut_short_takes_no_whole_files_place_in_a_version(registry, write, onto):
    whole = zipped(bytes(99))
    stager.publish(write({"m.pt": whole, "damaged.pt": whole[:-30]}), "model")
    folder = write({"m.pt": whole[:-30]})
    for _ in range(2):  # the second time, its hash is known and its bytes are stored
        with pytest.raises(stager.UsageError, match=r"'m\.pt' is cut short"):
            stager.publish(folder, "model", onto=onto)
    assert stager.publish(write({"m.pt": zipped(b"")}), "model", onto=onto).version == 2


def test_a_stream_that_lost_bytes_before_it_was_closed_replaces_nothing(sim, upload, write):
    data = random.Random(0).randbytes(9000).hex().encode()
    numpy.savez_compressed(arrays := io.BytesIO(), a=numpy.frombuffer(data, "u1"))
    whole = {"m.gz": gzip.compress(data), "m.bz2": bz2.compress(data), "m.xz": lzma.compress(data)}
    whole |= {"m.npz": arrays.getvalue(), "m.zip": zipped(data)}
    sim.put_all(dict.fromkeys([*whole, "signed.gz"], b"older"))
    assert upload(write(whole | {"signed.gz": whole["m.gz"] + b"signature"})).failed == 0
    broken = {name: some[:2000] + bytes(99) + some[2099:] for name, some in whole.items()}
    assert causes(upload(write(broken))) == dict.fromkeys(whole, "changed")

"""`stream_weights`, compared with what the safetensors library reads."""

import json
import os
import subprocess
import sys
import time

import pytest
import safetensors.torch
import torch

import stager
from stager.adapters.torch import loading, stream_weights
from stager.units import KIB, MIB
from tests.harness import wait_until
from tests.harness.folders import workers_of

DTYPES = [
    *("bool", "uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64"),
    *("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"),
    *("float4_e2m1fn_x2", "float16", "bfloat16", "float32", "float64", "complex64"),
]


def noise(*shape, seed=0, below=256):
    chance = torch.Generator().manual_seed(seed)
    return torch.randint(below, shape, dtype=torch.uint8, generator=chance)


def as_bytes(tensors):
    return {
        name: (t.dtype, t.shape, t.flatten().view(torch.uint8).numpy().tobytes())
        for name, t in dict(tensors).items()
    }


def store(sim, name, tensors):
    sim.put(name, safetensors.torch.save(tensors, {"format": "pt"}), md5=False)
    return tensors


def raw(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def about(start, end, dtype="U8", shape=None):
    return {"dtype": dtype, "shape": shape or [end - start], "data_offsets": [start, end]}


def test_every_dtype_and_shape_arrives_as_it_was_saved(sim):
    tensors = {
        d: noise(3, 16, below=2 if d == "bool" else 256).view(getattr(torch, d)) for d in DTYPES
    }
    tensors |= {"scalar": torch.tensor(1.5), "empty": torch.zeros(0, 4), "large": noise(9, MIB)}
    tensors |= {f"a header of over 16 KiB {n}": noise(n) for n in range(300)}
    store(sim, "model.safetensors", tensors)
    sim.put("config.json", b"{}")
    assert as_bytes(stream_weights(sim.url())) == as_bytes(tensors)
    assert sim.stats.get < 10


def test_six_bit_elements_stay_packed(sim):
    sim.put("m.safetensors", raw({"w": about(0, 6, "F6_E2M3", [2, 4])}, b"abcdef"))
    assert dict(stream_weights(sim.url()))["w"].tolist() == [list(b"abc"), list(b"def")]


def test_a_rank_fetches_only_its_rows(sim):
    tensors = store(sim, "m.safetensors", {str(n): noise(64, 16 * KIB, seed=n) for n in range(8)})
    found = stream_weights(sim.url(), tensors=lambda name, _: name != "0" and slice(8, 16))
    assert as_bytes(found) == as_bytes({n: t[8:16] for n, t in tensors.items() if n != "0"})
    assert sim.stats.bytes_sent < 7 * 128 * KIB + 20 * KIB


@pytest.mark.parametrize("choice", [slice(0, 4, 2), None, "yes"])
def test_a_choice_that_cannot_be_fetched_is_refused(sim, choice):
    store(sim, "m.safetensors", {"w": noise(4, 4)})
    with pytest.raises(stager.UsageError, match="slice"):
        list(stream_weights(sim.url(), tensors=lambda *_: choice))
    with pytest.raises(stager.UsageError, match="takes a function"):
        stream_weights(sim.url(), tensors=[choice])


@pytest.mark.parametrize("index_is", ["local", "in the source"])
def test_an_index_names_the_files(sim, tmp_path, index_is):
    tensors = store(sim, "1.safetensors", {"a": noise(4)}) | store(
        sim, "2.safetensors", {"b": noise(5)}
    )
    store(sim, "consolidated.safetensors", tensors)
    text = json.dumps({"metadata": {}, "weight_map": {"a": "1.safetensors", "b": "2.safetensors"}})
    sim.put(name := "model.safetensors.index.json", text.encode())
    (tmp_path / name).write_text(text)
    found = stream_weights(sim.url(), tmp_path / name if index_is == "local" else name)
    assert as_bytes(found) == as_bytes(tensors)
    with pytest.raises(stager.UsageError, match="both hold"):
        list(stream_weights(sim.url()))
    store(sim, "2.safetensors", {"c": noise(5)})
    with pytest.raises(stager.UsageError, match="lacks 'b'"):
        list(stream_weights(sim.url(), name))


def test_a_folder_and_a_packed_version_are_sources_too(registry, write):
    tensors = {"a": noise(100), "b": noise(7, 3)}
    folder = write({"config.json": b"{}", "m.safetensors": safetensors.torch.save(tensors)})
    version = stager.publish(folder, "model", pack=True, progress=False).dataset
    for source in (folder, folder / "m.safetensors", version):
        assert as_bytes(stream_weights(source)) == as_bytes(tensors)


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (b"", "ends inside its header"),
        (raw({"a": about(0, 4)})[:-3], "ends inside its header"),
        ((1 << 40).to_bytes(8, "little") + b"{}", "header claims"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (raw(b"[1]"), "not a JSON object"),
        (raw(b'{"a": 1, "a": 2}'), "one key for each"),
        (raw({"a": about(0, 4), "b": about(3, 7)}, bytes(7)), "overlap"),
        (raw({"a": about(0, 4)}, b"abc"), "passes the end"),
        (raw({"a": about(0, 4, "F32", [2])}, bytes(4)), "do not fit"),
        (raw({"a": about(0, 4, "F99")}, bytes(4)), "unknown dtype"),
        (raw({"a": about(-4, 0)}), "lacks a valid"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_header_is_named_before_any_tensor_comes(sim, content, complaint):
    store(sim, "a.safetensors", {"fine": noise(4)})
    sim.put("bad.safetensors", content)
    with pytest.raises(stager.UsageError, match=f"bad.safetensors .*{complaint}"):
        next(stream_weights(sim.url()))


def test_a_missing_file_ends_the_stream(sim):
    store(sim, "a.safetensors", {"fine": noise(4)})
    with pytest.raises(stager.StagerError, match=r"absent\.safetensors"):
        next(stream_weights(sim.url(), ["a.safetensors", "absent.safetensors"]))


def test_a_file_that_is_replaced_meanwhile_is_never_mixed(sim):
    store(sim, "m.safetensors", {"w": noise(17, MIB)})
    newer = {"w": noise(17, MIB, seed=1)}
    sim.fail(skip=2, times=1, callback=lambda _: store(sim, "m.safetensors", newer))
    with pytest.raises(stager.StagerError, match="changed"):
        next(stream_weights(sim.url(), ["m.safetensors"]))


def test_dropped_tensors_are_used_again_and_kept_ones_are_not(sim, monkeypatch):
    monkeypatch.setattr("stager.adapters.torch.loading._MOST_SLOTS", 1)
    tensors = store(sim, "m.safetensors", {f"{n:02}": noise(4, MIB, seed=n) for n in range(12)})
    stream, kept, addresses = stream_weights(sim.url()), {}, set()
    for name, tensor in stream:
        if not addresses:
            time.sleep(0.3)  # in which an unbounded stream would fetch the rest
            assert sim.stats.bytes_sent < 17 * MIB
        assert torch.equal(tensor, tensors[name])
        addresses.add(tensor.data_ptr())
        if name < "03":
            kept[name] = tensor[1:]
    assert len(addresses) < 10
    assert as_bytes(kept) == as_bytes({name: tensors[name][1:] for name in ("00", "01", "02")})


def test_worker_processes_bring_ranges_too_and_end_with_the_stream(sim, monkeypatch):
    def note_copy(loader, slot, targets):  # on the CPU, only a worker's bytes are copied
        copy(loader, slot, targets)
        copied.append(slot)

    tensors = store(sim, "m.safetensors", {str(n): noise(1, MIB, seed=n) for n in range(24)})
    copy, copied = loading.Loader._copy, []
    monkeypatch.setattr(loading.Loader, "_copy", note_copy)
    sim.fail(skip=1, times=1, callback=lambda _: wait_until(lambda: workers_of(os.getpid())))
    found = stream_weights(sim.url(), processes=2, max_bandwidth="16M")
    assert as_bytes(found) == as_bytes(tensors)
    assert copied
    assert not workers_of(os.getpid())


def test_a_large_tensor_that_is_damaged_on_its_way_is_fetched_again(sim):
    tensors = store(sim, "model.safetensors", {"large": noise(12, MIB)})
    sim.fail("model.safetensors", corrupt=True, skip=1, times=1)
    assert as_bytes(stream_weights(sim.url())) == as_bytes(tensors)


def test_a_folder_that_lacks_a_part_of_its_model_is_refused(sim):
    tensors = store(sim, "model-00001-of-00002.safetensors", {"a": noise(4)})
    for selection in {}, {"include": "*.safetensors"}, {"exclude": "original/*"}:
        with pytest.raises(stager.UsageError, match="lacks 'model-00002-of-00002"):
            list(stream_weights(sim.url(), **selection))
    assert as_bytes(stream_weights(sim.url(), include="*-00001-*")) == as_bytes(tensors)


def test_a_part_that_only_a_variant_or_an_index_names_is_missed(sim):
    store(sim, "a/model-00001-of-00002.fp16.safetensors", {"a": noise(4)})
    store(sim, "b/layers-0.safetensors", {"a": noise(4)})
    index = b'{"weight_map": {"a": "layers-0.safetensors", "b": "layers-1.safetensors"}}'
    sim.put_all({f"{folder}/model.safetensors.index.json": index for folder in "bc"})
    for folder, part in ("a", "model-00002-of-00002.fp16"), ("b", "layers-1"):
        with pytest.raises(stager.UsageError, match=f"lacks '{part}"):
            list(stream_weights(sim.url(folder)))
    merged = store(sim, "c/model.safetensors", {"a": noise(4)})
    assert as_bytes(stream_weights(sim.url("c"))) == as_bytes(merged)


def test_a_tensor_that_only_the_index_has_is_named(sim, caplog):
    store(sim, "a.safetensors", {"a": noise(4)})
    index = b'{"weight_map": {"a": "a.safetensors", "b": "a.safetensors"}}'
    sim.put("model.safetensors.index.json", index)
    assert list(dict(stream_weights(sim.url()))) == ["a"]
    assert "index names 'b'" in caplog.text
    with pytest.raises(stager.UsageError, match="any index as `files`"):
        list(stream_weights(sim.url("model.safetensors.index.json")))


def end_in_mid_stream(sim, device):
    program = (
        "import sys, stager; from stager.adapters.torch import stream_weights\n"
        "next(names := stager.ls(sys.argv[1]))\n"
        "next(weights := stream_weights(sys.argv[1], device=sys.argv[2], processes=2))\n"
        "sys.exit(7)"
    )
    argv = [sys.executable, "-c", program, sim.url(), device]
    done = subprocess.run(argv, capture_output=True, text=True)
    return done.returncode, done.stderr


def test_a_program_may_end_in_mid_stream(sim):
    store(sim, "m.safetensors", {str(n): noise(9, MIB) for n in range(4)})
    assert end_in_mid_stream(sim, "cpu") == (7, "")


@pytest.mark.parametrize("device", ["cuda:99", "gpu", 99])
def test_a_device_that_is_not_there_is_refused(sim, device):
    with pytest.raises(stager.UsageError, match="cannot use the device"):
        stream_weights(sim.url(), device=device)

"""The page of `stager inspect --html`, as a browser sees it."""

import html
import io
import json
import os
import re
import shutil
import subprocess
import sys

import h5py
import numpy as np
import pytest
from PIL import Image

import stager as library

PAD = 50256
MARKUP = '"><img src=x onerror=alert(1)><script>'


def image(number, mode="RGB", kind="JPEG"):
    out = io.BytesIO()
    picture = Image.effect_mandelbrot((320, 240), (-2, -1, 1 - number / 30, 1), 10 + number)
    picture.convert("I" if mode == "I;16" else mode).convert(mode).save(out, kind)
    return out.getvalue()


def shard(rows, **storage):
    """Rows of 40 and 200 tokens in turn, with the pad id also inside them."""
    data = np.random.default_rng(0).integers(1, PAD, (rows, 3, 256), dtype="i4")
    data[:, 0, 5] = data[::2, 0, 40:] = data[1::2, 0, 200:] = PAD
    data[0, 0, :3] = 11, 22, 33
    out = io.BytesIO()
    with h5py.File(out, "w") as file:
        file.create_dataset("data", data=data, **storage)
    return out.getvalue()


def fill(sim):
    sim.put_all({f"cam{n % 3}/{n}.jpg": image(n) for n in range(10)})
    parameters = {"processing": {"pad_id": PAD, "max_seq_length": 256}}
    others = {
        f"{MARKUP}/{MARKUP}.png": image(1, "RGBA", "PNG"),
        "depth.png": image(2, "I;16", "PNG"),
        "cam0/broken.jpg": b"not a picture",
        "tokens/a.h5": shard(8000),
        "tokens/b.h5": shard(100, chunks=(1, 3, 256), compression="gzip"),
        "tokens/broken.h5": b"not HDF5",
        "tokens/data_params.json": json.dumps(parameters).encode(),
    }
    sim.put_all(others)


def text_of(markup):
    return " ".join(html.unescape(re.sub("<[^>]*>", " ", markup)).split())


def rendered(page, folder):
    browser = shutil.which("chromium") or shutil.which("chromium-browser")
    if not browser:
        pytest.skip("Chromium is not installed")
    flags = "headless disable-gpu no-first-run disable-background-networking disable-sync"
    flags += " disable-component-update dump-dom" + " no-sandbox" * (os.geteuid() == 0)
    argv = [browser, *(f"--{flag}" for flag in flags.split()), f"--user-data-dir={folder}"]
    return subprocess.run([*argv, page.as_uri()], capture_output=True, check=True).stdout.decode()


def test_the_page_shows_the_data_in_chromium_and_names_stay_text(stager, sim, tmp_path):
    fill(sim)
    page = tmp_path / "page.html"
    stager("inspect", sim.url(), "--nodes", 4, "--html", page)
    assert sim.stats.bytes_sent < len(sim.content("tokens/a.h5")) / 8
    dom = rendered(page, tmp_path / "profile")
    markup = re.sub(r' alt="[^"]*"', "", dom)
    assert markup.count("<img") == markup.count('<img src="data:image/jpeg') == 12
    assert markup.count("<svg") == 2
    assert not re.search("<script|<link|href=|url\\(|sig=", markup)
    text = text_of(markup)
    for expected in (
        "Files 17",
        f"{MARKUP}/{MARKUP}.png",
        "3/4",
        "cam0/broken.jpg Not a readable image.",
        "tokens/a.h5 data int32 8,000 \N{MULTIPLICATION SIGN} 3 \N{MULTIPLICATION SIGN} 256",
        "tokens/broken.h5: Cannot read it",
        "Shortest 40",
        "Longest 200 Maximum length 256 Pad id 50256",
        "tokens/b.h5 11 22 33",
    ):
        assert expected in text


def test_finds_the_parameters_when_they_are_not_selected_and_says_when_absent(sim, tmp_path):
    sim.configure(anonymous=True)
    sim.put_all({"a/0.h5": shard(4), "b/0.h5": shard(4)})
    sim.put("a/data_params.json", b'\xef\xbb\xbf{"processing": {"pad_id": %d}}' % PAD)
    pinned, page = library.manifest(sim.url(), tmp_path / "m.stager").path, tmp_path / "page.html"
    for source in (sim.url(), pinned):
        library.inspect(source, include="*.h5", html=page)
        text = text_of(page.read_text())
        assert "Sequences read 4" in text
        assert "Lengths are unknown for 1 shard, such as b/0.h5" in text


def test_says_what_to_install_and_fetches_nothing_without_the_extras(sim, tmp_path, monkeypatch):
    sim.put_all({"a.jpg": image(0), "a.h5": shard(1)})
    monkeypatch.setitem(sys.modules, "PIL", None)
    monkeypatch.setitem(sys.modules, "h5py", None)
    library.inspect(sim.url(), html=tmp_path / "page.html")
    text = text_of((tmp_path / "page.html").read_text())
    assert "pip install 'stager[thumbnails]'" in text and "pip install 'stager[hdf5]'" in text
    assert sim.stats.get == 0

"""`stager://` URLs and keys name content, so no other tool's cache hands out other data."""

import errno
import os
import pickle
import subprocess
import sys
from urllib.parse import quote

import fsspec
import pytest

import stager

LOAD = """
import pathlib, shutil, datasets, stager
def rows(url, **options):
    loaded = datasets.load_dataset("json", data_files=url, storage_options=options or None)
    print(loaded["train"][0]["n"])
rows("stager://d/rows.jsonl", source="one")
rows("stager://d/rows.jsonl", source="two", hf={"token": None})
rows("stager://@two/d/*.jsonl")
pathlib.Path("two/d/rows.jsonl").write_text('{"n": 33}')
rows("stager://@two/d/*.jsonl")
rows("stager://rows:1/d/rows.jsonl")
for folder in ("one", "two"):
    pathlib.Path(folder, "d/rows.jsonl").touch()  # zip cannot hold its time
    shutil.make_archive(f"{folder}/rows", "zip", f"{folder}/d")
    try:
        rows("zip://rows.jsonl::stager://rows.zip", stager={"source": folder})
    except stager.UsageError as refusal:
        rows("zip://rows.jsonl::" + str(refusal).split()[-1])
"""


@pytest.fixture(autouse=True)
def _two_versions(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("STAGER_REGISTRY", str(tmp_path / "registry"))
    for number, folder in enumerate([tmp_path / "one", tmp_path / "two"], 1):
        (folder / "d").mkdir(parents=True)
        (folder / "d/rows.jsonl").write_text(f'{{"n": {number}}}')
        (folder / "same.txt").write_text("same")
        os.utime(folder / "d/rows.jsonl", (1, 1))  # neither size nor time tells them apart
        stager.publish(folder, "rows")


def read(url, **options):
    with fsspec.open(url, **options) as file:
        return file.read()


def test_a_url_names_its_source(tmp_path):
    assert read("stager://rows:1/d/rows.jsonl") == b'{"n": 1}'
    assert read("stager://rows:latest/d/rows.jsonl") == b'{"n": 2}'
    assert read(f"stager://@{quote(str(tmp_path / 'one'), safe='')}/d/rows.jsonl") == b'{"n": 1}'
    fs, top = fsspec.url_to_fs("stager://rows:1")
    assert fs.find(top) == ["rows:1/d/rows.jsonl", "rows:1/same.txt"]
    assert pickle.loads(pickle.dumps(fs)).cat("rows:1/*.txt") == {"rows:1/same.txt": b"same"}
    assert not fs.exists("rows:2/same.txt")
    with pytest.raises(FileNotFoundError):
        read("stager://rows:2/same.txt", source="rows:1")
    with pytest.raises(stager.UsageError, match="may not hold a SAS") as refusal:
        read(f"stager://@{quote('az://c?sv=1&sig=hush', safe='')}/a")
    assert "hush" not in str(refusal.value)


def test_a_folder_that_looks_like_a_version_is_still_a_folder(tmp_path):
    (tmp_path / "one/d").rename(tmp_path / "one/rows:2")
    assert read("stager://rows:2/rows.jsonl", source="one") == b'{"n": 1}'


@pytest.mark.parametrize("sources", [("one", "two"), ("rows:1", "rows:2")])
def test_keys_change_with_the_content(sources):
    first, second, again = (fsspec.filesystem("stager", source=s) for s in (*sources, sources[0]))
    for ask, path in [("info", "d/rows.jsonl"), ("checksum", "d/rows.jsonl"), ("ukey", "d")]:
        assert getattr(first, ask)(path) == getattr(again, ask)(path) != getattr(second, ask)(path)
    assert read(second.url("d/rows.jsonl")) == b'{"n": 2}'


def test_a_keyed_url_never_gives_later_content(tmp_path):
    url = fsspec.filesystem("stager", source="one").url("same.txt")
    (tmp_path / "one/same.txt").write_text("edited")
    with pytest.raises(OSError, match="has changed") as caught:
        read(url)
    assert caught.value.errno == errno.ESTALE


@pytest.mark.parametrize("cache", ["simplecache", "filecache", "blockcache"])
def test_a_cache_gets_files_only_under_urls_that_name_their_content(tmp_path, cache):
    kept = {cache: {"cache_storage": str(tmp_path / "kept")}}

    def read_as_advised(url, **options):
        with pytest.raises(stager.UsageError, match="does not name its content") as refusal:
            read(f"{cache}::{url}", **kept, stager=options)
        return read(f"{cache}::{str(refusal.value).split()[-1]}", **kept)

    assert read_as_advised("stager://d/rows.jsonl", source="one") == b'{"n": 1}'
    assert read_as_advised("stager://d/rows.jsonl", source="two") == b'{"n": 2}'
    assert read_as_advised("stager://rows:latest/d/rows.jsonl") == b'{"n": 2}'
    (tmp_path / "one/d/rows.jsonl").write_text("edited")
    with pytest.raises(stager.UsageError, match="does not name its content"):
        read(f"{cache}::stager://d/rows.jsonl", **kept, stager={"source": "one"})
    url = fsspec.filesystem("stager", source="one").url("d/rows.jsonl")
    assert read(f"{cache}::{url}", **kept, skip_instance_cache=True) == b"edited"

    wrapped = fsspec.filesystem(cache, fs=fsspec.filesystem("stager", source="two"), **kept[cache])
    with pytest.raises(stager.UsageError, match="does not name its content"):
        wrapped.cat("same.txt")

    stager.publish("one", "rows", registry="other")
    url = f"{cache}::stager://rows:1/d/rows.jsonl"
    assert read(url, **kept) == read(url, **kept) == b'{"n": 1}'
    assert read(url, **kept, stager={"registry": "other"}) == b"edited"


def test_a_cache_follows_the_registry_in_the_environment(monkeypatch):
    stager.publish("two", "rows", registry="other")
    url = "simplecache::stager://rows:1/d/rows.jsonl"
    assert read(url) == b'{"n": 1}'
    monkeypatch.setenv("STAGER_REGISTRY", "other")
    assert read(url) == b'{"n": 2}'


def test_hugging_face_gets_each_sources_own_rows(tmp_path):
    quiet = {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_UPDATE_DOWNLOAD_COUNTS": "0", "USE_TORCH": "0"}
    online = {"HF_HUB_OFFLINE": "0", "HF_DATASETS_OFFLINE": "0"}  # offline, it refuses any URL
    environment = os.environ | quiet | online | {"HF_HOME": str(tmp_path / "hf")}
    done = subprocess.run([sys.executable, "-c", LOAD], env=environment, capture_output=True)
    assert done.stdout.split() == b"1 2 2 33 1 1 33".split(), done.stderr.decode()

import errno
import gc
import io
import os
import pickle
import random
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import fsspec
import pandas
import pytest
from fsspec.tests import abstract

import stager
from tests.adapters.data import NAMES, PHOTOS, gets
from tests.harness import wait_until

TABLE = pandas.DataFrame({"n": range(100), "word": ["é", "b"] * 50})


def filesystem(source, **options):
    return fsspec.filesystem("stager", source=source, **options)


def test_listing_comes_from_the_manifest(sim, tmp_path, monkeypatch):
    blobs = {"a/b/50% #1.txt": b"one", "a/é+.txt": b"two!", "a.txt": b"", "other.bin": b"x"}
    sim.put_all(blobs)
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", sim.connection_string)
    stager.manifest(sim.url(), tmp_path / "m.stager")
    sim.reset_stats()

    fs = filesystem(tmp_path / "m.stager", include="*.txt")
    (tmp_path / "m.stager").unlink()
    assert fs.ls("stager://", detail=False) == fs.ls("/", detail=False) == ["a.txt", "a"]
    assert fs.ls("a.txt", detail=False) == ["a.txt"]
    assert fs.glob("a/**/*.txt") == ["a/b/50% #1.txt", "a/é+.txt"]
    assert (fs.du(""), fs.isdir("a/b/"), fs.exists("other.bin")) == (7, True, False)
    assert sim.stats.requests == 0

    del blobs["other.bin"]
    assert fs.cat("", recursive=True) == blobs


def test_ranges_and_seeks(sim):
    data = random.Random(0).randbytes(3 << 20)
    sim.put("big", data)
    fs = filesystem(sim.url())
    bounds = [(None, None), (5, 9), (-7, None), (None, -3), (9, 5), (1 << 19, 1 << 30), (0, 0)]
    for start, end in bounds:
        assert fs.cat_file("big", start, end) == data[start:end]
    first, absent, last = fs.cat_ranges(["big", "absent", "big"], [0, 0, -2], [2, 2, None])
    assert (first, type(absent), last) == (data[:2], FileNotFoundError, data[-2:])
    with fs.open("big") as file:
        file.seek(-10, os.SEEK_END)
        assert (file.read(99), file.read()) == (data[-10:], b"")
        file.seek(1_000_000)
        assert pickle.loads(pickle.dumps(file)).read(200_000) == data[1_000_000:1_200_000]


def test_many_files_are_fetched_together_and_once(photos):
    photos.configure(latency=0.02)
    fs = filesystem(photos.url())
    assert fs.cat(NAMES[::2]) == {name: PHOTOS.content(name) for name in NAMES[::2]}
    assert photos.stats.peak_in_flight > 1
    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(fs.cat, NAMES)) == list(map(PHOTOS.content, NAMES))
    assert gets(photos) == dict.fromkeys(NAMES, 1)


@pytest.mark.root
def test_it_shares_the_cache_of_a_mount(photos, tmp_path):
    with stager.mount(photos.url(), take=1, cache_dir=tmp_path) as folder:
        data = (folder / NAMES[0]).read_bytes()
    photos.reset_stats()
    assert filesystem(photos.url(), take=1, cache_dir=tmp_path).cat(NAMES[0]) == data
    assert not gets(photos)


def test_what_cannot_be_read_says_so(photos):
    photos.put("changes", b"old")
    names = [NAMES[0], "absent", "changes"]
    with pytest.raises(stager.UsageError, match="allow_missing=1"):
        filesystem(photos.url(), files=names)
    fs = filesystem(photos.url(), files=names, allow_missing=1)
    photos.put("changes", b"new")
    assert [(failure.path, failure.row) for failure in fs.failures] == [("absent", 2)]
    for path, code in {
        "absent": errno.ENOENT,
        "cam": errno.EISDIR,
        "changes": errno.ESTALE,
    }.items():
        with pytest.raises(OSError) as caught:
            fs.cat(path)
        assert caught.value.errno == code
    assert list(fs.cat([NAMES[0], "changes"], on_error="omit")) == [NAMES[0]]
    with pytest.raises(stager.UsageError, match="needs a source"):
        fsspec.open("stager://a")
    with pytest.raises(stager.UsageError, match="Did you mean 'include'"):
        filesystem(photos.url(), includes="*.jpg")


def test_it_is_read_only(photos):
    fs, name = filesystem(photos.url()), NAMES[0]
    calls = [(fs.open, name, "wb"), (fs.open, name, "a"), (fs.pipe, "new", b""), (fs.touch, "new")]
    calls += [(fs.rm, name), (fs.mv, name, "new"), (fs.cp, name, "new"), (fs.put, __file__, "new")]
    for function, *args in [*calls, (fs.mkdir, "new"), (fs.makedirs, "new"), (fs.rmdir, "cam")]:
        with pytest.raises(PermissionError, match="read-only"):
            function(*args)


def test_columns_that_print_alike_are_different_filesystems(photos):
    one, other = (pandas.Series(NAMES[:40] + NAMES[skip:]) for skip in (40, 41))
    other[len(other)] = NAMES[-1]
    other[85:] = one[85:]
    assert str(one) == str(other)
    first, second = filesystem(photos.url(), files=one), filesystem(photos.url(), files=other)
    assert (first.exists(NAMES[40]), second.exists(NAMES[40])) == (True, False)
    assert first != second


def test_a_pickle_shows_the_same_files_in_another_process(photos):
    fs = filesystem(photos.url(), files=iter(NAMES[:2]))
    fs.cat(NAMES[0])
    assert pickle.loads(pickle.dumps(fs)) == fs
    assert "sig=" not in repr(fs) + repr(vars(fs._files))
    photos.reset_stats()
    script = "import pickle, sys; fs = pickle.load(sys.stdin.buffer); print(fs.cat('cam/*'))"
    done = subprocess.run(
        [sys.executable, "-c", script], input=pickle.dumps(fs), capture_output=True
    )
    assert done.stdout.decode() == f"{ {name: PHOTOS.content(name) for name in NAMES[:2]} }\n"
    assert (done.stderr, photos.stats.requests) == (b"", 1)


SAVE = """
import pickle, sys, fsspec
url, sas, connection, registry = sys.argv[1:]
options = {"connection_string": connection}
opened = [
    fsspec.filesystem("stager", source=f"{url}?{sas}"),
    fsspec.filesystem("stager", source="az://data", storage_options=options),
    fsspec.filesystem("stager", source="notes:1", registry=registry),
]
assert [fs.cat("a") for fs in pickle.loads(pickle.dumps(opened))] == [b"a"] * 3
pickle.dump(opened, sys.stdout.buffer)
"""


def test_a_saved_pickle_holds_no_credential_and_uses_the_readers_own(sim, write, monkeypatch):
    sim.put_all({"a": b"a", "b": b"b"})
    registry = sim.url("registry", permissions="racwdl")
    stager.publish(write({"a": b"a", "b": b"b"}), "notes", registry=registry)
    secrets = [sim.url(sas=False), sim.sas(), sim.connection_string, registry]
    saved = subprocess.check_output([sys.executable, "-c", SAVE, *secrets])
    assert b"sig=" not in saved and sim.key.encode() not in saved
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", sim.connection_string)
    assert [fs.cat("b") for fs in pickle.loads(saved)] == [b"b"] * 3


def test_neither_json_nor_a_cache_gets_a_credential(sim, write, monkeypatch):
    sim.put("a", b"a")
    registry = sim.url("registry", permissions="racwdl")
    stager.publish(write({"a": b"a"}), "notes", registry=registry)
    saved = [fsspec.get_filesystem_class("stager")(sim.url()).to_json()]
    for options in (
        {"source": sim.url()},
        {"source": "notes:1", "registry": registry},
        {"source": "az://data", "storage_options": {"connection_string": sim.connection_string}},
        {"source": sim.url(sas=False), "storage_options": {"account_key": sim.key}},
        {"source": sim.url(sas=False), "storage_options": {"sas_token": sim.sas()}},
    ):
        fs = fsspec.filesystem("stager", **options)
        saved += [fs.to_json(), repr(fs.to_dict())]
        with pytest.raises(stager.UsageError, match="may not hold a credential"):
            fsspec.filesystem("simplecache", target_protocol="stager", target_options=options)
    assert not [text for text in saved if "sig=" in text or sim.key in text]
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", sim.connection_string)
    assert fsspec.AbstractFileSystem.from_json(saved[1]).cat("a") == b"a"


def test_a_registered_version_stays_the_one_that_was_opened(tmp_path):
    registry, folder = tmp_path / "registry", tmp_path / "folder"
    folder.mkdir()
    (folder / "a.txt").write_text("first")
    stager.publish(folder, "notes", registry=registry)
    fs = filesystem("notes:latest", registry=registry)
    (folder / "a.txt").write_text("second")
    stager.publish(folder, "notes", registry=registry)
    assert fs.read_text("a.txt") == "first"
    assert filesystem("notes:latest", registry=registry).read_text("a.txt") == "second"


def test_a_filesystem_that_is_dropped_closes_its_files(photos):
    def count():
        gc.collect()
        return len(os.listdir("/proc/self/fd"))

    filesystem(photos.url()).cat(NAMES[0])  # starts the process's one loop
    before = count()
    for name in NAMES[1:11]:
        filesystem(photos.url()).cat(name)
    wait_until(lambda: count() <= before)


def test_pandas_and_pyarrow(sim):
    import pyarrow.dataset

    sim.put("table.csv", TABLE.to_csv(index=False).encode())
    sim.put_all({f"parts/k={k}/0.parquet": TABLE.to_parquet() for k in (1, 2)})
    options = {"source": sim.url()}
    assert pandas.read_csv("stager://table.csv", storage_options=options).equals(TABLE)
    part = pandas.read_parquet("stager://parts/k=1/0.parquet", storage_options=options)
    assert part[["n", "word"]].equals(TABLE)
    parts = pyarrow.dataset.dataset("parts", filesystem=filesystem(sim.url()), partitioning="hive")
    assert parts.to_table().to_pydict()["k"] == [1] * 100 + [2] * 100


def test_duckdb_reads_each_sources_own_rows(sim, tmp_path, monkeypatch):
    import duckdb

    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", sim.connection_string)
    for number in (1, 2):  # of one size, and most likely from one second
        sim.put(f"{number}/t/a.parquet", TABLE.assign(n=number).to_parquet())
        sim.put(f"{number}/t.csv", b"n\n%d\n" % number)
        stager.register(sim.url(f"{number}/"), "tables", registry=tmp_path)
    with duckdb.connect(config={"autoinstall_known_extensions": False}) as database:
        for source, number in [(sim.url("1/"), 1), (sim.url("2/"), 2), ("tables:1", 1)]:
            database.register_filesystem(filesystem(source, registry=tmp_path))
            for url in ("stager://t/*.parquet", "stager://t.csv"):
                assert database.sql(f"select max(n) from '{url}'").fetchall() == [(number,)]
            database.unregister_filesystem("stager")
    assert abs(filesystem(sim.url()).modified("1/t.csv").timestamp() - time.time()) < 600


def test_a_top_level_file_is_copied_into_a_folder(sim, tmp_path):
    sim.put("a.txt", b"a")
    for folder, asked in {"named": "a.txt", "matched": "*.txt"}.items():
        filesystem(sim.url()).get(asked, f"{tmp_path}/{folder}/")
        assert (tmp_path / folder / "a.txt").read_bytes() == b"a"


def test_h5py_fetches_only_what_it_reads(sim):
    import h5py
    import numpy

    tokens, saved = numpy.arange(4 << 20, dtype="i4").reshape(-1, 1024), io.BytesIO()
    with h5py.File(saved, "w") as file:
        file["data"] = tokens
    sim.put("shard.h5", saved.getvalue())
    with fsspec.open("stager://shard.h5", source=sim.url()) as raw, h5py.File(raw) as file:
        assert (file["data"][3000] == tokens[3000]).all()
    assert sim.stats.bytes_sent < tokens.nbytes / 4


class Scenery:
    """fsspec's suite builds its scenes by writing. Those writes go to storage itself."""

    def __init__(self, sim):
        self._sim = sim

    def pipe(self, path, value=b""):
        self._sim.put(path.lstrip("/"), value)

    def mkdir(self, *_, **__):
        """Storage has no folders, and lasts for one test."""

    touch, makedirs, rm = pipe, mkdir, mkdir

    def get(self, *args, **options):
        filesystem(self._sim.url()).get(*args, **options)


class TestAbstractGet(abstract.AbstractGetTests, abstract.AbstractFixtures):
    """The rest of the suite (copy, put, pipe and open) writes."""

    @pytest.fixture
    def fs(self, sim):
        return Scenery(sim)

    @pytest.fixture(params=["", "top"])
    def fs_path(self, request):
        return request.param

    @pytest.fixture
    def supports_empty_directories(self):
        return False


def test_a_failed_copy_leaves_the_earlier_one(sim, tmp_path):
    sim.put("large", bytes(30 << 20))
    fs, copy = filesystem(sim.url()), tmp_path / "copies/large"
    copy.parent.mkdir()
    copy.write_bytes(b"mine")
    sim.fail("large", status=404, skip=1)
    with pytest.raises(OSError, match="large"):
        fs.get("large", str(copy))
    assert [path.read_bytes() for path in copy.parent.iterdir()] == [b"mine"]


def test_a_url_given_as_a_path_does_not_show_its_sas(photos):
    fs = filesystem(photos.url())
    for mode in "rb", "wb":
        with pytest.raises(OSError, match="sig=…"):
            fs.open(photos.url(NAMES[0]), mode)
    with pytest.raises(FileNotFoundError, match="sig=…"):
        fs.cat(photos.url(NAMES[0]))


def test_a_name_with_brackets_is_no_glob(sim):
    sim.put_all(blobs := {"a[1].csv": b"brackets", "a1.csv": b"plain"})
    fs = filesystem(sim.url())
    assert (fs.cat("a[1].csv"), fs.cat(fs.find(""))) == (b"brackets", blobs)


def test_expand_path_takes_a_generator(sim):
    sim.put_all({"a.csv": b"a", "b.txt": b"b"})
    paths = (path for path in ("a.csv", "*.txt"))
    assert filesystem(sim.url()).expand_path(paths) == ["a.csv", "b.txt"]


def test_a_filesystem_opens_its_own_urls(photos):
    fs = filesystem(photos.url())
    assert fs.cat(fs.url(NAMES[0])) == fs.cat(NAMES[0])

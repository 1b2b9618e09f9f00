"""Local folders and fsspec URLs as sources, and lists on web servers."""

import functools
import http.server
import os
import random
import shutil
import threading

import fsspec
import pytest
from fsspec.spec import AbstractFileSystem

import stager
from stager.errors import UsageError
from tests.harness import tree

FILES = {f"d{n % 3}/50% é[{n}].jpg": random.Random(n).randbytes(n * 999) for n in range(60)}


@pytest.fixture
def folder(tmp_path):
    for name, data in FILES.items():
        path = tmp_path / "source" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
    return tmp_path / "source"


def test_a_local_folder(stager, folder, tmp_path):
    dest, large = tmp_path / "dest", random.Random(0).randbytes(9 << 20)
    (folder / "large").write_bytes(large)
    (folder / ".stager-ready").touch()
    stager("download", folder.name, dest, cwd=tmp_path)
    assert tree(dest) == FILES | {"large": large}
    (folder / "large").write_bytes(large[::-1])
    again = stager("download", f"file://{folder}", dest, "--json").json
    assert (again["downloaded"], again["skipped"]) == (1, len(FILES))
    assert tree(dest) == tree(folder)


def test_links_are_followed_and_what_cannot_be_is_reported(tmp_path):
    source = tmp_path / "source"
    (source / "d").mkdir(parents=True)
    (source / "d/a").write_bytes(b"a")
    links = {"file": "d/a", "folder": "d", "broken": "nowhere", "d/up": "..", "itself": "itself"}
    for name, target in links.items():
        (source / name).symlink_to(target)
    (source / os.fsdecode(b"latin-\xe9")).touch()
    os.mkfifo(source / "pipe")
    report = stager.download(source, tmp_path / "dest", progress=False)
    assert tree(tmp_path / "dest") == {"d/a": b"a", "file": b"a", "folder/a": b"a"}
    failed = {failure.path for failure in report.failures}
    assert failed == {"broken", "d/up", "folder/up", "itself", "latin-\udce9"}


def test_a_list_of_local_names(folder, tmp_path):
    first, second, *_ = FILES
    names = [first, f"file://{folder}/{second}", "d0", "absent", "../source/" + first]
    report = stager.download(folder, tmp_path / "dest", files=names, progress=False)
    assert tree(tmp_path / "dest") == {name: FILES[name] for name in (first, second)}
    assert [failure.cause for failure in report.failures] == ["folder", "not_found", "bad_name"]


@pytest.mark.parametrize("kind", ["memory", "zip", "tar"])
def test_an_fsspec_url(folder, tmp_path, kind):
    if kind == "memory":
        url = f"memory://{tmp_path.name}"
        fsspec.get_mapper(url).update(FILES)
    else:
        url = f"{kind}://source::file://{shutil.make_archive(folder, kind, tmp_path, 'source')}"
    stager.download(url, tmp_path / "dest", progress=False)
    assert tree(tmp_path / "dest") == FILES
    assert stager.download(url, tmp_path / "dest", progress=False).skipped == len(FILES)


@pytest.mark.parametrize(
    ("source", "words"),
    [("nowhere", "not a folder"), ("nosuch://a", "Protocol not known"), (".", "inside SOURCE")],
)
def test_a_wrong_source_is_explained(tmp_path, monkeypatch, source, words):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UsageError, match=words):
        stager.download(source, "dest", progress=False)


def test_a_list_in_storage_or_on_the_web(sim, tmp_path, monkeypatch):
    sim.put_all({"v/a": b"a", "v/b": b"b", "lists/a.txt": b"a\n"})
    beside = sim.url("lists/a.txt", sas=False)  # read with the SAS of SOURCE
    stager.download(sim.url("v"), tmp_path / "one", files=beside, progress=False)
    assert tree(tmp_path / "one") == {"a": b"a"}

    seen = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *_):
            seen.append(f"{self.path} {self.headers}".lower())

    (tmp_path / "b.txt").write_text("b\n")
    monkeypatch.setenv("AZURE_STORAGE_SAS_TOKEN", sim.sas())
    source, handler = sim.url("v", sas=False), functools.partial(Handler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as web:
        threading.Thread(target=web.serve_forever, args=[0.02], daemon=True).start()
        root = f"http://127.0.0.1:{web.server_port}"
        stager.download(source, tmp_path / "two", files=f"{root}/b.txt", progress=False)
        with pytest.raises(UsageError, match="Check the URL"):
            stager.download(source, tmp_path / "two", files=f"{root}/c.txt", progress=False)
        web.shutdown()
    assert tree(tmp_path / "two") == {"b": b"b"}
    assert seen
    assert not any("sig=" in request or "authorization" in request for request in seen)


def test_a_filesystem_that_keeps_its_listings_still_gives_one_version(tmp_path):
    kept = {}

    class Bucket(AbstractFileSystem):
        """Like s3fs, it describes a file from a listing that it has kept."""

        protocol, version, reads = "bucket", 1, 0

        def ls(self, path, **_):
            listing = [{"name": "b/big", "type": "file", "size": 6 << 20, "ETag": self.version}]
            return kept.setdefault("b", listing)

        def invalidate_cache(self, path=None):
            kept.pop(path, None)

        def cat_file(self, path, start, end):
            Bucket.reads += 1  # fsspec may make a new instance for each run
            if Bucket.reads == 2:
                Bucket.version = 2
            return bytes([self.version]) * (end - start)

    fsspec.register_implementation("bucket", Bucket, clobber=True)
    assert not stager.download("bucket://b", tmp_path).failed
    assert set((tmp_path / "big").read_bytes()) == {2}
    Bucket.version = 3
    stager.download("bucket://b", tmp_path)
    assert set((tmp_path / "big").read_bytes()) == {3}


def test_a_loop_of_links_fails_without_retries(folder, tmp_path):
    (folder / "loop").symlink_to("loop")
    report = stager.download(folder, tmp_path / "out", files=[next(iter(FILES)), "loop"])
    assert [(failure.path, failure.cause) for failure in report.failures] == [("loop", "rejected")]

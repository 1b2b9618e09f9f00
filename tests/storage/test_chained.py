"""Chained URLs, which adlfs reads, and adlfs's objects as a way to hand over a credential."""

import http.server
import io
import random
import subprocess
import tarfile
import threading
import time
import zipfile
from pathlib import Path
from types import SimpleNamespace

import fsspec
import pytest
from adlfs import AzureBlobFileSystem
from azure.core.credentials import AzureNamedKeyCredential, AzureSasCredential

import stager
from stager.selection.entry import Entry
from stager.selection.manifest_format import ManifestWriter
from tests.harness import tree

FILES = {"a.jpg": b"a", "cam 1/b.jpg": b"b" * 1000}
ARCHIVE = "in box/50% #1 (é).zip"


def zipped(files):
    with zipfile.ZipFile(out := io.BytesIO(), "w") as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return out.getvalue()


@pytest.fixture(autouse=True)
def blobs(sim, tmp_path, monkeypatch):
    members = {f"photos/{name}": data for name, data in FILES.items()} | {"list.txt": b"a.jpg"}
    sim.put(ARCHIVE, zipped(members))
    sim.put_all({f"raw/{name}": data for name, data in FILES.items()})
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("credential", ["key", "sas in the URL", "identity", "chain's options"])
def test_an_archive_in_storage_is_a_source_and_holds_a_list(sim, monkeypatch, credential):
    blob, options = f"az://data/{ARCHIVE}", None
    if credential == "key":
        monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", sim.connection_string)
    elif credential == "identity":
        for variable in (
            sim.identity_env() | {"AZURE_STORAGE_BLOB_ENDPOINT": sim.account_url}
        ).items():
            monkeypatch.setenv(*variable)
    elif credential == "chain's options":
        options = {"az": {"connection_string": sim.connection_string}, "zip": {"mode": "r"}}
    else:
        blob = sim.url(ARCHIVE, permissions="r")
    source = f"zip://photos::{blob}"
    report = stager.download(source, "all", storage_options=options)
    stager.download(source, "one", files=f"zip://list.txt::{blob}", storage_options=options)
    assert (tree("all"), tree("one")) == (FILES, {"a.jpg": b"a"})
    assert "sig=" not in str(report.as_dict())


def test_a_manifest_of_an_archive_opens_it_again(sim, monkeypatch):
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", sim.connection_string)
    stager.manifest(f"zip://photos::az://data/{ARCHIVE}", "photos.stager")
    stager.download("photos.stager", "out")
    assert tree("out") == FILES


def test_an_archive_that_is_replaced_in_mid_run_is_not_spliced(sim):
    def version(byte):
        return zipped({f"p/{number}": byte * (5 << 20) for number in range(2)})

    sim.put("big.zip", version(b"1"))
    sim.fail("big.zip", offset=0, times=1, callback=lambda _: sim.put("big.zip", version(b"2")))
    report = stager.download(f"zip://p::{sim.url('big.zip')}", "out")
    assert {failure.cause for failure in report.failures} == {"changed"}
    assert not any(b"2" in data for data in tree("out").values())


@pytest.mark.parametrize("is_local", [False, True])
def test_a_replaced_tar_is_seen_though_its_members_keep_size_and_time(sim, monkeypatch, is_local):
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", sim.connection_string)
    source = "tar://p::" + (Path("a.tar").absolute().as_uri() if is_local else "az://data/a.tar")
    for label in (b"3", b"7"):
        with tarfile.open("a.tar", "w") as archive:
            (member := tarfile.TarInfo("p/1.cls")).size = 1
            archive.addfile(member, io.BytesIO(label))
        sim.put("a.tar", Path("a.tar").read_bytes())
        stager.manifest(source, f"{label.decode()}.stager")
        assert [stager.download(source, "out").downloaded for _ in range(2)] == [1, 0]
        assert tree("out") == {"1.cls": label}
    assert stager.download("7.stager", "pinned").downloaded == 1
    assert [failure.cause for failure in stager.download("3.stager", "old").failures] == ["changed"]


def test_a_stored_manifest_of_a_tar_still_opens():
    with tarfile.open("a.tar", "w") as archive:
        (member := tarfile.TarInfo("p/1.cls")).size = 1
        archive.addfile(member, io.BytesIO(b"3"))
    with open("old.stager", "wb") as out:
        writer = ManifestWriter(out, f"tar://p::{Path('a.tar').absolute().as_uri()}/")
        writer.add([Entry("1.cls", 1, "80d43106fb8a6164")])  # as f83d0f7 pinned it
        writer.finish()
    stager.download("old.stager", "out")
    assert tree("out") == {"1.cls": b"3"}


def tarred(names, mode="w"):
    with tarfile.open(fileobj=(out := io.BytesIO()), mode=mode) as archive:
        for name in names:
            (member := tarfile.TarInfo(name)).size = 2000
            archive.addfile(member, io.BytesIO(random.Random(0).randbytes(2000)))
    return out.getvalue()


@pytest.mark.parametrize("root", ["", ".", "./d"])
@pytest.mark.parametrize(("name", "mode"), [("a.tar", "w"), ("a.tgz", "w:gz")])
def test_a_tar_gives_the_names_that_tar_extracts(sim, name, mode, root):
    sim.put(name, tarred(["./d/a", "./d//b"], mode))
    stager.download(f"tar://{root}::{sim.url(name)}", "out")
    assert {path.removeprefix("d/") for path in tree("out")} == {"a", "b"}


@pytest.mark.parametrize("damage", ["cut", "header", "zeros", "bit"])
def test_a_damaged_tar_is_refused(sim, damage):
    data = bytearray(tarred("abc", "w:gz" if damage == "bit" else "w"))
    if damage == "cut":
        del data[2560:]
    elif damage == "bit":
        data[-6] ^= 1
    else:
        data[2560:3072] = bytes(512) if damage == "zeros" else b"x" * 512
    sim.put(name := "a.tar.gz" if damage == "bit" else "a.tar", bytes(data))
    with pytest.raises(stager.UsageError, match=r"damaged|CRC"):
        stager.download(f"tar://::{sim.url(name)}", "out")


def test_a_link_and_a_damaged_member_of_a_zip_fail_by_name(sim):
    (link := zipfile.ZipInfo("link")).external_attr = 0o120777 << 16
    sim.put("a.zip", zipped({link: b"a", "a": b"a", "bad": b"sound"}).replace(b"sound", b"rusty"))
    for files in (None, ["a", "bad", "link"]):
        report = stager.download(f"zip://::{sim.url('a.zip')}", "out", files=files)
        causes = {failure.path: failure.cause for failure in report.failures}
        assert (tree("out"), causes) == ({"a": b"a"}, {"bad": "checksum", "link": "bad_name"})


def test_a_local_tar_may_be_extracted_below_its_folder():
    Path("a.tar").write_bytes(tarred("ab"))
    stager.manifest("a.tar", "a.stager", inside_tars=True)
    assert stager.download("a.stager", "out").downloaded == 2


def test_a_wrong_archive_or_credential_is_named(sim):
    with pytest.raises(stager.UsageError, match=r"There is no file \S+/absent.zip\."):
        stager.download(f"zip://p::{sim.url('absent.zip')}", "out")
    with pytest.raises(stager.UsageError, match=r"Cannot open zip://p::http\S+/raw/a.jpg: "):
        stager.download(f"zip://p::{sim.url('raw/a.jpg')}", "out")
    with pytest.raises(stager.UsageError, match="as file:///PATH"):
        stager.download("zip://p::a.zip", "out")
    with pytest.raises(stager.CredentialError, match="SAS expired"):
        stager.download(f"zip://p::{sim.url(ARCHIVE, lifetime=-9)}", "out")


def test_a_filesystem_or_its_options_hand_over_the_credential(sim):
    filesystem = AzureBlobFileSystem(connection_string=sim.connection_string, blocksize=1 << 20)
    for dest, given in {"one": filesystem, "two": filesystem.storage_options}.items():
        stager.download("az://data/raw", dest, storage_options=given)
        assert tree(dest) == FILES


@pytest.mark.parametrize("kind", ["sas", "named key", "async token"])
def test_a_filesystem_may_hold_the_sdks_credentials(sim, kind):
    class Identity:
        async def get_token(self, *scopes):
            return SimpleNamespace(token=sim.token(), expires_on=time.time() + 3600)

        async def close(self):
            pass

    credential = {
        "sas": AzureSasCredential(sim.sas()),
        "named key": AzureNamedKeyCredential(sim.account, sim.key),
        "async token": Identity(),
    }[kind]
    filesystem = AzureBlobFileSystem(sim.account, credential=credential)
    stager.download(sim.url("raw", sas=False), "out", storage_options=filesystem)
    assert tree("out") == FILES


def test_a_tar_s_link_gives_its_file_or_fails(sim):
    links = {"d/ok": "../a", "twice": "d/ok", "out": "../blobs/a", "folder": "d", "loop": "loop"}
    with tarfile.open(fileobj=(out := io.BytesIO(tarred("a"))), mode="a") as archive:
        for name, target in links.items():
            member = tarfile.TarInfo(name)
            member.type, member.linkname = tarfile.SYMTYPE, target
            archive.addfile(member)
    sim.put("a.tar", out.getvalue())
    for files in None, ["a", *links]:
        report = stager.download(f"tar://::{sim.url('a.tar')}", "out", files=files)
        assert {failure.path for failure in report.failures} == {"out", "folder", "loop"}
        assert tree("out") == dict.fromkeys(["a", "d/ok", "twice"], Path("out/a").read_bytes())


def test_a_zip_gives_the_names_that_unzip_extracts(sim):
    (windows := zipfile.ZipInfo("w\\x")).create_system = 0
    data = zipped(dict.fromkeys(["a//b", "/c/d", "./e", "cafXX", windows, "f", "f/g"], b"1"))
    sim.put("a.zip", data.replace(b"cafXX", "café".encode()))
    report = stager.download(f"zip://::{sim.url('a.zip')}", "out")
    assert tree("out").keys() - {"f", "f/g"} == {"a/b", "c/d", "e", "café", "w/x"}
    assert [failure.cause for failure in report.failures] == ["collision"]


def test_a_member_with_a_password_fails_at_once(sim):
    data = bytearray(zipped({"a": b"a"}))
    data[data.index(b"PK\1\2") + 8] |= 1
    sim.put("a.zip", bytes(data))
    (failure,) = stager.download(f"zip://::{sim.url('a.zip')}", "out").failures
    assert (failure.cause, "password" in failure.detail) == ("rejected", True)


def test_a_local_tar_that_is_overwritten_gives_no_other_bytes():
    Path("a.tar").write_bytes(tarred("ab"))
    source = f"tar://::{Path('a.tar').absolute().as_uri()}"
    files = fsspec.filesystem("stager", source=source, cache_size=0)
    assert len(files.cat("a")) == 2000
    time.sleep(0.02)  # a tick of the files' clock
    Path("a.tar").write_bytes(tarred("ba"))
    with pytest.raises(OSError, match="changed"):
        files.cat("b")


def test_an_archive_is_read_in_its_own_order(sim):
    names = random.Random(0).sample(range(120), 120)
    sim.put("a.zip", data := zipped({str(name): bytes(100_000) for name in names}))
    assert stager.download(f"zip://::{sim.url('a.zip')}", "out").downloaded == 120
    assert sim.stats.bytes_sent < 2 * len(data)


@pytest.mark.parametrize("cache", ["simplecache", "blockcache"])
def test_a_cache_before_storage_hides_no_checksum(sim, cache):
    sim.put("raw/bad", b"bad", md5="wrong")
    report = stager.download(f"{cache}::{sim.url('raw')}", "out")
    assert (tree("out"), [failure.cause for failure in report.failures]) == (FILES, ["checksum"])
    assert stager.download(f"{cache}::{sim.url('raw/a.jpg')}", "one").downloaded == 1


@pytest.fixture
def web():
    """A server that gives the statuses in its list, and then a list of names."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(statuses.pop() if statuses else 200)
            self.end_headers()
            self.wfile.write(b"a.jpg\n")

    statuses = []
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"http://me:SECRET@127.0.0.1:{server.server_port}/list.txt", statuses
        server.shutdown()


def test_a_list_on_the_web_outlasts_a_server_error_and_names_a_refusal(sim, web):
    url, statuses = web
    statuses += [503] * 3
    assert stager.download(sim.url("raw"), "out", files=url).files == 1
    statuses += [403] * 9
    with pytest.raises(stager.CredentialError, match="answered 403") as refusal:
        stager.download(sim.url("raw"), "out", files=url)
    assert "SECRET" not in str(refusal.value)


def test_a_web_folder_is_refused(web):
    with pytest.raises(stager.UsageError, match="web folder"):
        stager.download(f"simplecache::{web[0]}", "out")


def test_a_labelled_incremental_tgz_is_read_through_its_manifest(write):
    folder = write(FILES, "files")
    flags = "-V", "label", "-g", "snapshot", "-C", folder
    subprocess.run(["tar", "czf", "a.tgz", *flags, "."], check=True)
    assert not stager.manifest(f"tar://::{Path('a.tgz').absolute().as_uri()}", "a.stager").failed
    assert not stager.download("a.stager", "out").failed
    assert tree("out") == FILES


def test_an_open_archive_outlives_its_name():
    Path("a.tar").write_bytes(tarred("ab"))
    source = f"tar://::{Path('a.tar').absolute().as_uri()}"
    files = fsspec.filesystem("stager", source=source, cache_size=0)
    first = files.cat("a")
    Path("a.tar").unlink()
    assert files.cat("b") == first

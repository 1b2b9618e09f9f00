"""`upload`, against the simulator and Azurite."""

import base64
import hashlib
import mmap
import os
import random
import signal
import threading
import time
import urllib.parse
import urllib.request

import pytest

import stager as library
from stager.publishing import uploads
from stager.storage import open_files
from stager.storage.content import BLOCK_SIZE
from tests.harness import wait_until

FILES = {"log.txt": b"loss", "plots/a b%.png": b"png", "empty": b"", "data.json.gz": b"gz"}
LARGE = random.Random(0).randbytes(2 * BLOCK_SIZE + 5)


@pytest.fixture(autouse=True)
def _short_ticks(monkeypatch):
    monkeypatch.setattr(open_files, "_FINE_TICK", 0.02)


@pytest.fixture
def url(sim):
    return sim.url("run", permissions="rwl")


def upload(source, url, **options):
    return library.upload(source, url, progress=False, **options)


def held(sim):
    return {name.removeprefix("run/"): sim.content(name) for name in sim.names()}


def test_blobs_have_their_names_types_and_md5_on_azurite(container, write):
    files = FILES | {"model.pt": LARGE}
    assert upload(write(files), container.sas_url("rwl", prefix="run")).uploaded == 5
    blobs = {blob.name[4:]: blob.content_settings for blob in container.client.list_blobs()}
    assert {name: bytes(blob.content_md5) for name, blob in blobs.items()} == {
        name: hashlib.md5(data).digest() for name, data in files.items()
    }
    assert blobs["plots/a b%.png"].content_type == "image/png"
    assert blobs["model.pt"].content_type == "application/octet-stream"
    assert (blobs["data.json.gz"].content_type, blobs["data.json.gz"].content_encoding) == (
        "application/gzip",
        None,
    )
    assert library.cat(container.sas_url(prefix="run/model.pt")) == LARGE


def test_only_what_is_new_or_changed_is_sent_and_nothing_is_deleted(sim, url, write):
    folder = write(FILES)
    upload(folder, url)
    before = (folder / "log.txt").stat()
    write({"log.txt": b"LOSS", "new": b"1", "empty": b"", "skip.tmp": b"2"})
    os.utime(folder / "log.txt", ns=(before.st_atime_ns, before.st_mtime_ns))
    (folder / "data.json.gz").unlink()

    preview = upload(folder, url, exclude="*.tmp", dry_run=True)
    assert (preview.names, preview.bytes, held(sim)) == (["log.txt", "new"], 5, FILES)
    report = upload(folder, url, exclude="*.tmp")
    assert (report.names, report.skipped, report.requests) == (["log.txt", "new"], 2, 3)
    assert held(sim) == FILES | {"log.txt": b"LOSS", "new": b"1"}


@pytest.mark.parametrize(
    ("path", "blob"),
    [("v1.5", "v1.5/log.txt"), ("a.txt/", "a.txt/log.txt"), ("r/b.txt", "r/b.txt")],
)
def test_one_file_goes_into_a_folder_unless_the_url_names_it(sim, write, path, blob):
    upload(write(FILES) / "log.txt", sim.url(path, permissions="rw"))
    assert sim.names() == [blob]


def test_a_large_file_resumes_and_one_that_grew_sends_its_tail(sim, url, write):
    folder = write({"model.pt": LARGE})
    sim.fail(on="put", status=400, skip=3, times=1)  # the commit
    assert (upload(folder, url).failed, sim.names()) == (1, [])
    assert (upload(folder, url).bytes, held(sim)) == (0, {"model.pt": LARGE})
    write({"model.pt": LARGE + b"more"})
    assert (upload(folder, url).bytes, held(sim)) == (9, {"model.pt": LARGE + b"more"})
    write({"model.pt": b"x" + LARGE[1:] + b"more"})
    assert upload(folder, url).uploaded == 1
    assert held(sim) == {"model.pt": b"x" + LARGE[1:] + b"more"}
    assert upload(folder, url).skipped == 1


@pytest.mark.parametrize("data", [b"small", LARGE], ids=["small", "large"])
@pytest.mark.parametrize("writes", [1, 1000])
def test_a_file_that_changes_while_it_is_read_is_not_committed(
    sim, url, write, monkeypatch, data, writes
):
    folder, pread, left = write({"f": data}), os.pread, list(range(writes))

    def overtaken(fd, length, offset):
        chunk = pread(fd, length, offset)
        if left and offset + length == len(data):
            with open(folder / "f", "r+b") as file:
                file.write(b"%03d" % left.pop())
        return chunk

    monkeypatch.setattr(os, "pread", overtaken)
    report = upload(folder, url)
    if left:
        assert ([failure.cause for failure in report.failures], held(sim)) == (["changed"], {})
    else:
        assert held(sim) == {"f": b"000" + data[3:]}


def test_a_mapped_file_that_changes_while_it_is_sent_is_not_committed(sim, url, write):
    folder = write({"vectors": LARGE})
    with (folder / "vectors").open("r+b") as file, mmap.mmap(file.fileno(), 0) as mapped:
        mapped[0] = 0
        sim.fail(on="put", callback=lambda _: mapped.write_byte(mapped.tell() + 1))
        report = upload(folder, url)
    assert ([failure.cause for failure in report.failures], sim.names()) == (["changed"], [])


def test_blocks_that_another_tool_left_are_not_in_the_way(container, write):
    left = {"text": b"x" * 48, "binary": b"\xff" * 16, "short": b"0001"}
    for name, block_id in left.items():
        query = urllib.parse.urlencode({"comp": "block", "blockid": base64.b64encode(block_id)})
        address = f"{container.sas_url('w', prefix=name)}&{query}"
        headers = {"Content-Type": "application/octet-stream"}
        urllib.request.urlopen(urllib.request.Request(address, b"1", headers, method="PUT")).close()
    content = LARGE[: BLOCK_SIZE + 1]
    report = upload(write(dict.fromkeys(left, content)), container.sas_url("rwl"))
    assert report.names == ["binary", "text"]
    assert "Another tool's unfinished upload" in report.failures[0].detail
    assert library.cat(container.sas_url(prefix="binary")) == content


def test_each_request_has_its_own_signature_md5_and_type(simulate, tls, write, monkeypatch):
    sim = simulate(tls=(tls.cert, tls.key))
    monkeypatch.setenv("SSL_CERT_FILE", str(tls.ca))
    monkeypatch.setenv("AZURE_STORAGE_SERVICE_ENDPOINT", sim.account_url)
    files = FILES | {"second.txt": b"of a kind that was built already", "model.pt": LARGE}
    for env in {"AZURE_STORAGE_CONNECTION_STRING": sim.connection_string}, sim.identity_env():
        with monkeypatch.context() as patch:
            for name, value in env.items():
                patch.setenv(name, value)
            assert upload(write(files), sim.url("run", sas=False)).uploaded == len(files)
            assert upload(write(files), sim.url("run", sas=False)).skipped == len(files)
        assert held(sim) == files
        for name in sim.names():
            sim.delete(name)


def test_names_that_storage_would_change_and_broken_links_are_reported(sim, url, write):
    folder = write(
        {"good": b"1", "a\\b": b"2", "dot./c": b"3", "new\nline": b"4", ".stager-x": b""}
    )
    (folder / "broken").symlink_to("nothing")
    (folder / "loop").symlink_to(folder)
    os.mkfifo(folder / "pipe")
    report = upload(folder, url)
    assert {failure.path for failure in report.failures} == {
        "a\\b",
        "dot./c",
        "new\nline",
        "broken",
    }
    assert held(sim) == {"good": b"1"}


@pytest.mark.parametrize("kind", ["append", "page"])
def test_another_kind_of_blob_is_replaced_or_named(container, sim, url, write, kind):
    files = {"small": b"1", "large": LARGE[: BLOCK_SIZE + 1]}
    for name in files:
        blob = container.client.get_blob_client(name)
        blob.create_append_blob() if kind == "append" else blob.create_page_blob(512)
    report = upload(write(files), container.sas_url("rwl"))
    failed = {failure.path: failure.detail for failure in report.failures}
    for name, data in files.items():
        if name in failed:
            assert "An append or page blob has this name" in failed[name]
        else:
            assert library.cat(container.sas_url(prefix=name)) == data


def test_a_credential_that_may_not_overwrite_is_told_the_permission(sim, url, write):
    sim.fail("run/log.txt", on="put", status=403, code="UnauthorizedBlobOverwrite")
    report = upload(write(FILES), url)
    assert [failure[::2] for failure in report.failures] == [("log.txt", "forbidden")]
    assert "not replace one. The SAS needs the write permission" in report.failures[0].detail
    assert report.uploaded == 3


def test_writing_is_the_only_permission_needed(sim, write):
    folder = write(FILES | {"model.pt": LARGE})
    with pytest.raises(library.CredentialError, match="write permission"):
        upload(folder, sim.url(permissions="rl"))
    assert upload(folder, sim.url(permissions="w")).uploaded == 5


@pytest.mark.parametrize("name", ["photos", "photos/1"])
def test_every_waits_for_what_is_yet_to_be_made(stager, sim, url, write, tmp_path, name):
    made = stager.start("upload", tmp_path / name, url, "--every", 3600)
    mistyped = stager.start("upload", tmp_path / "potos", url, "--every", 3600)
    wait_until(lambda: all("There is no" in run.stderr_so_far() for run in (made, mistyped)))
    write({"1": b"1"})
    made.terminate()
    mistyped.terminate()
    made.finish()
    assert [name.rpartition("/")[2] for name in sim.names()] == ["1"]
    assert "is not a local folder" in mistyped.finish(code=2).stderr


def test_every_makes_a_last_pass_on_sigterm(stager, sim, url, write):
    running = stager.start("upload", write({"1": b"1"}), url, "--every", 3600, "--json")
    wait_until(sim.names)
    write({"2": b"2"})
    running.send_signal(signal.SIGTERM)
    result = running.finish().json
    assert (result["passes"], result["names"]) == (2, ["1", "2"])
    assert held(sim) == {"1": b"1", "2": b"2"}


def test_the_last_pass_waits_for_a_checkpoint_that_is_being_saved(sim, url, write, monkeypatch):
    monkeypatch.setattr(uploads, "_GRACE_SECONDS", 100)
    sim.put("run/last.pt", LARGE)
    folder, stop = write({"last.pt": b"header"}), threading.Event()
    stop.set()
    with (folder / "last.pt").open("ab") as saving:

        def finish_saving(progress):
            if progress.failed and not saving.closed:
                saving.write(b" and weights")
                saving.close()

        report = library.upload(folder, url, every=60, stop=stop, progress=finish_saving)
    assert (report.failed, held(sim)) == (0, {"last.pt": b"header and weights"})


@pytest.mark.parametrize("name", ["pred.csv", "embeddings.bin"])
def test_a_file_that_has_shrunk_waits_for_the_last_pass(sim, url, write, name):
    sim.put(f"run/{name}", bytes(99_000))
    folder, stop, seen = write({name: b"first chunk"}), threading.Event(), []
    os.utime(folder / name, (time.time() - 60,) * 2)

    def watch(progress):
        if progress.files and not stop.is_set():
            seen.append(len(sim.content(f"run/{name}")))
            stop.set()

    library.upload(folder, url, every=60, stop=stop, progress=watch)
    assert (seen, held(sim)) == ([99_000], {name: b"first chunk"})


def test_a_pass_with_nothing_new_makes_no_request_and_a_failure_is_tried_again(sim, url, write):
    stop, passes = threading.Event(), []
    sim.fail("run/1", on="put", status=400, times=1)

    def watch(progress):
        if progress.total_files is None and sim.names():
            passes.append(sim.stats.requests)
        if len(passes) == 3:
            stop.set()

    report = library.upload(write({"1": b"1"}), url, every=0.01, stop=stop, progress=watch)
    assert (report.uploaded, report.failed, report.requests) == (1, 0, passes[0] + 1)  # at the end


@pytest.mark.parametrize("permissions", ["rwl", "rw", "w"])
def test_the_last_pass_looks_at_storage_again(sim, write, permissions):
    files, stop = {"deleted": b"1", "replaced": b"2", "kept": b"3"}, threading.Event()

    def meddle(progress):
        if progress.files == 3 and not stop.is_set():
            sim.delete("run/deleted"), sim.put("run/replaced", b"X"), stop.set()

    url = sim.url("run", permissions=permissions)
    report = library.upload(write(files), url, every=60, stop=stop, progress=meddle)
    if permissions == "w":  # it may not look
        assert (report.failed, report.uploaded) == (0, 3)
    else:
        assert (report.failed, report.uploaded, held(sim)) == (0, 5, files)


@pytest.mark.parametrize(
    ("source", "target", "options", "words"),
    [
        ("absent", None, {}, "not a local folder"),
        ("photos", "elsewhere", {}, "not in Blob storage"),
        ("photos", None, {"include": "*.none"}, "Found no files"),
        ("photos", None, {"dry_run": True, "every": 1}, "Give either"),
    ],
)
def test_mistakes_are_refused(url, write, source, target, options, words):
    with pytest.raises(library.UsageError, match=words):
        upload(write(FILES).parent / source, target or url, **options)


@pytest.mark.parametrize("permissions", ["wl", "rw", "w"])
def test_a_lost_reply_to_a_new_blob_fails_nothing(sim, upload, write, permissions):
    sim.fail("a", on="put", times=1, reset=True)
    assert upload(write({"a": b"1"}), permissions).names == ["a"]

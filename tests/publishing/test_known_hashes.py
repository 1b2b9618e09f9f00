"""Publishing and uploading do not read files again that have not changed."""

import mmap
import os
import time

import pytest

import stager as library
from stager.storage import open_files
from stager.storage.content import BLOCK_SIZE


@pytest.fixture
def opened(monkeypatch, tmp_path):
    """The names of the source's files that have been opened."""
    names, usual = [], os.open

    def noting(path, *args, **options):
        if str(path).startswith(f"{tmp_path}/photos/"):
            names.append(os.path.basename(path))
        return usual(path, *args, **options)

    monkeypatch.setattr(os, "open", noting)
    monkeypatch.setattr(open_files, "_FINE_TICK", 0.02)
    return names


def publish(folder, name="photos", **options):
    time.sleep(0.03)
    return library.publish(folder, name, registry=folder.parent / "registry", **options)


@pytest.mark.parametrize("pack", [False, True])
def test_only_changed_files_are_read_again(write, opened, pack):
    folder = write({"same": b"1", "edited": b"2"})
    publish(folder, pack=pack)
    before = (folder / "edited").stat()
    write({"edited": b"3"})
    os.utime(folder / "edited", ns=(before.st_atime_ns, before.st_mtime_ns))
    opened.clear()
    assert publish(folder, pack=pack).version == 2
    assert set(opened) == {"edited"}
    assert not publish(folder, pack=pack, rehash=True).new
    assert "same" in opened
    assert publish(folder, "other", pack=pack).uploaded == 2
    assert library.cat("other:1", "same", "edited", registry=folder.parent / "registry") == b"13"


def test_a_file_that_could_be_rewritten_within_its_tick_is_not_remembered(
    write, opened, monkeypatch
):
    folder = write({"a": b"1"})
    frozen = open_files.Stamp.of((folder / "a").stat())
    monkeypatch.setattr(open_files.Stamp, "of", lambda _: frozen)
    monkeypatch.setattr(open_files, "_FINE_TICK", 3600)
    publish(folder)
    write({"a": b"2"})
    assert publish(folder).version == 2


def test_a_damaged_database_costs_only_time(write, opened, home):
    folder = write({"a": b"1"})
    publish(folder)
    (database,) = home.rglob("*.sqlite")
    database.write_bytes(b"damaged" * 1000)
    assert not publish(folder).new


def test_upload_does_not_read_a_large_file_again(sim, write, opened, monkeypatch):
    folder = write({"large": bytes(BLOCK_SIZE + 1)})
    library.upload(folder, sim.url(permissions="rwl"))
    sizes, pread = [], os.pread
    monkeypatch.setattr(os, "pread", lambda fd, size, at: sizes.append(size) or pread(fd, size, at))
    assert library.upload(folder, sim.url(permissions="rwl")).skipped == 1
    assert sizes == [1024]  # its start, which tells its format


@pytest.mark.parametrize("pack", [False, True])
def test_a_write_through_a_mapping_makes_a_new_version(write, opened, pack):
    folder = write({"a": b"111"})
    publish(folder, pack=pack)
    with (folder / "a").open("r+b") as file, mmap.mmap(file.fileno(), 0) as mapped:
        mapped[:1] = b"2"
        with pytest.raises(library.UsageError, match="open for writing"):
            publish(folder, pack=pack)
        mapped[1:2] = b"3"
    publish(folder, pack=pack)
    assert library.cat("photos:latest", "a", registry=folder.parent / "registry") == b"231"

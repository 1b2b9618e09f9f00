"""A run's files reach the disk, and a small run does not wait for those of other programs."""

import errno
import os

import pytest

from stager import download
from stager.destination.folder import JOURNAL, Folder
from stager.linux import call_libc


@pytest.fixture
def flushed(monkeypatch):
    """The paths that were flushed, with "all" for the whole filesystem."""
    paths, fsync = set(), os.fsync

    def spy(fd):
        paths.add(os.readlink(f"/proc/self/fd/{fd}"))
        fsync(fd)

    def spy_on_libc(function, *args):
        if function == "syncfs":
            paths.add("all")
        call_libc(function, *args)

    monkeypatch.setattr(os, "fsync", spy)
    monkeypatch.setattr("stager.destination.folder.call_libc", spy_on_libc)
    return paths


def test_a_few_files_and_their_folders_are_flushed_one_by_one(sim, small, large, dest, flushed):
    download(sim.url(), dest)
    assert "all" not in flushed
    assert flushed >= {str(dest / path) for path in [*small, "large", "0", "1", "2", ""]}


def test_one_call_flushes_many_files_and_a_rerun_needs_none(sim, dest, flushed):
    sim.put_all(many := {str(number): b"x" for number in range(100)})
    download(sim.url(), dest)
    assert "all" in flushed
    assert not flushed & {str(dest / path) for path in many}
    flushed.clear()
    download(sim.url(), dest)
    assert "all" not in flushed


def test_running_out_of_descriptors_is_no_lost_write(sim, small, dest, flushed, monkeypatch):
    usual = Folder.open

    def cannot_read_the_journal(self, name, flags):
        if (name, flags) == (JOURNAL, os.O_RDONLY):
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
        return usual(self, name, flags)

    with monkeypatch.context() as patch:
        patch.setattr(Folder, "open", cannot_read_the_journal)
        download(sim.url(), dest)
    assert "all" in flushed
    assert download(sim.url(), dest).skipped == len(small)

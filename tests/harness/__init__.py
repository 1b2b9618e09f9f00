"""What the tests and the benchmarks share. The fixtures built on it are in tests/conftest.py."""

import os
import socket
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]


def tree(folder):
    """Every file under a folder, as {relative path: bytes}, less stager's own files."""
    folder = Path(folder)
    return {
        path.relative_to(folder).as_posix(): path.read_bytes()
        for path in sorted(folder.rglob("*"))
        if path.is_file()
        and not path.name.startswith(".stager" if path.parent == folder else ".stager-tmp-")
    }


def kept(folder):
    """The bytes of the user's files that stager has set aside."""
    return sorted(path.read_bytes() for path in folder.glob(".stager-kept-*"))


def edit_keeping_time(path, data):
    """As `exiftool -P` does. Only the file's ctime moves."""
    before = path.stat()
    time.sleep(0.02)  # a tick of the files' clock
    path.write_bytes(data)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def wait_until(predicate, timeout=60):
    """Poll until the predicate gives something true, and return that."""
    __tracebackhide__ = True
    deadline = time.monotonic() + timeout
    while not (value := predicate()):
        assert time.monotonic() < deadline, f"still false after {timeout} s: {predicate}"
        time.sleep(0.02)
    return value


def free_port():
    """A loopback port that nothing listens on just now. Servers that can bind port 0 should."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]

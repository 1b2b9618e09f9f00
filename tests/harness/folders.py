"""Helpers for staged folders, which several folders of tests and the soak share."""

import contextlib
import json
import os
import time
from pathlib import Path

from stager.selection.entry import Entry
from stager.selection.manifest_format import write_manifest
from tests.harness import tree

LASTING = {f".stager-{name}" for name in ("lock", "ready", "journal", "state", "status", "request")}
ANOTHER_BOOT = b"00000000-0000-0000-0000-000000000000"


def leftovers(dest):
    """stager's own files that have no place in a finished folder."""
    found = [*dest.glob(".stager*"), *dest.rglob(".stager-tmp-*")]
    return sorted({path.name for path in found} - LASTING)


def is_ready(dest):
    return (dest / ".stager-ready").exists()


def key_of(sim):
    """The environment for a source that cannot hold a SAS, such as a manifest."""
    return {"AZURE_STORAGE_CONNECTION_STRING": sim.connection_string}


def write_list(path, names):
    path.write_text("".join(f"{name}\n" for name in names))
    return path


def pin(path, sim, blobs):
    """Write a manifest of {name: what `sim.put` returned}."""
    versioned = sim.settings.versioning
    entries = [
        Entry(name, blob.size, blob.etag, blob.md5, blob.version_id if versioned else None)
        for name, blob in sorted(blobs.items())
    ]
    with path.open("wb") as out:
        write_manifest(out, f"{sim.url(sas=False)}/", [entries])
    return path


def this_boot():
    return Path("/proc/sys/kernel/random/boot_id").read_bytes().strip()


def reboot(dest):
    """Make the journal and the ranges look as if they were written before the last boot."""
    for path in [*dest.glob(".stager-journal"), *dest.glob(".stager-part-*.ranges")]:
        path.write_bytes(path.read_bytes().replace(this_boot(), ANOTHER_BOOT))


def lose_content(path):
    """What a power cut can do to a file that was not flushed: right size and time, no data."""
    status = path.stat()
    path.write_bytes(bytes(status.st_size))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] not in "ZX"
    except OSError:
        return False


def has_open(pid, name):
    try:
        return any(os.readlink(fd).endswith(name) for fd in Path(f"/proc/{pid}/fd").iterdir())
    except OSError:
        return False


def workers_of(pid):
    """The children of a process that have their sink open, and so are about to get work."""
    found = []
    with contextlib.suppress(OSError):
        for task in Path(f"/proc/{pid}/task").iterdir():
            with contextlib.suppress(OSError):
                for child in (task / "children").read_text().split():
                    command = Path(f"/proc/{child}/cmdline").read_bytes()
                    sinks = ".stager-journal", "stager-weights (deleted)"
                    if b"engine.processes" in command and has_open(child, sinks):
                        found.append(int(child))
    return found


class WorkerWait:
    """Holds back the first reply until `process` has a worker, so that a short job uses it."""

    def __init__(self, sim):
        self.process = None
        self.workers = []
        sim.fail(times=1, callback=self._hold)

    def _hold(self, _request):
        deadline = time.monotonic() + 12  # short of looking like a stall
        while not self.workers and time.monotonic() < deadline:
            time.sleep(0.03)
            if self.process is not None:
                self.workers = workers_of(self.process.pid)
        time.sleep(0.15)


def failures(dest):
    """{name: cause}, from the list that a run leaves."""
    lines = (dest / ".stager-failures.jsonl").read_text().splitlines()
    return {failure["path"]: failure["cause"] for failure in map(json.loads, lines)}


def gets(sim, name):
    """The offsets at which a blob was asked for."""
    asked = (request for request in sim.log if (request.kind, request.name) == ("get", name))
    return sorted(request.range[0] if request.range else 0 for request in asked)


def finished_ranges(dest):
    return sum(path.read_text().count("\n") - 1 for path in dest.glob(".stager-part-*.ranges"))


def assert_staged(dest, blobs):
    __tracebackhide__ = True
    files = tree(dest)
    assert files.keys() == blobs.keys()
    assert not (wrong := [name for name in blobs if files[name] != blobs[name]]), wrong
    assert is_ready(dest), "not ready"
    assert not leftovers(dest), leftovers(dest)


def disk_use(folder):
    """Of the files, as `du` counts it: holes take no space, and links share theirs."""
    found = (path.stat() for path in folder.rglob("*") if path.is_file())
    return sum({status.st_ino: status.st_blocks * 512 for status in found}.values())

"""What users keep on their disks: a manifest, a registry and two destinations."""

import contextlib
import json
import os
import shutil
from pathlib import Path

import stager
from stager.simulator import Simulator
from tests.harness.folders import ANOTHER_BOOT, this_boot
from tests.release.choices import paired_blobs

# Stored files name their source, so it must come back at its address. Each has a port of its own,
# since their tests may run side by side.
PORTS = {"manifest": 18441, "registry": 18442, "ready": 18443, "failed": 18444}
NAMES = ["images/00000001.jpg", "masks/00000001.png", "scans é/00000001.nii.gz"]
ABSENT = "images/absent.jpg"
LABELS = "file,label\r\n" + "".join(f"{name},fox\r\n" for name in NAMES)
PUBLISHED = {"a.txt": b"alpha\n", "b é/same.txt": b"alpha\n", "empty": b""}


@contextlib.contextmanager
def source_of(kind):
    """The simulator, and the URL that a stored thing was made from."""
    with Simulator(*paired_blobs(), port=PORTS[kind], anonymous=True) as sim:
        yield sim, sim.url("pairs", sas=False)


def keywords(sim):
    return {"storage_options": {"connection_string": sim.connection_string}, "progress": False}


def write(scratch, out):
    with contextlib.chdir(scratch):
        Path("labels.csv").write_text(LABELS)
        for name, content in PUBLISHED.items():
            Path("folder", name).parent.mkdir(parents=True, exist_ok=True)
            Path("folder", name).write_bytes(content)
        with source_of("manifest") as (sim, url):
            stager.manifest(url, "pairs.stager", files=NAMES, slice_size=2, **keywords(sim))
        with source_of("registry") as (sim, url):
            about = {"registry": "registry", "tags": {"site": "north"}, "description": "Spring"}
            stager.publish("folder", "pairs", **about, **keywords(sim))
            stager.register(url, "pairs", files="labels.csv", **about, **keywords(sim))
        # The second run moves the first one's records from the journal to the database.
        for dest, names in {"ready": NAMES, "failed": [*NAMES, ABSENT]}.items():
            with source_of(dest) as (sim, url):
                stager.download(url, dest, files=names[:1], **keywords(sim))
                stager.download(url, dest, files=names, **keywords(sim))
            for name in (".stager-journal", ".stager-status"):
                path = Path(dest, name)
                path.write_bytes(path.read_bytes().replace(this_boot(), ANOTHER_BOOT))
        out.mkdir()
        shutil.copy("pairs.stager", out)
        for name in ("registry", "ready", "failed"):
            shutil.copytree(name, out / name)
        staged = [f"{dest}/{name}" for dest in ("ready", "failed") for name in NAMES]
        times = {path: os.stat(path).st_mtime_ns for path in staged}
        (out / "times.json").write_text(json.dumps(times, indent=1) + "\n")


def restore(stored, folder):
    """Copy the stored files, and give them back the times that git does not keep."""
    shutil.copytree(stored, folder, dirs_exist_ok=True)
    for lock in folder.glob("*/.stager-lock"):  # it is made before any file lands
        os.utime(lock, (0, 0))
    for path, time in json.loads((stored / "times.json").read_text()).items():
        os.utime(folder / path, ns=(time, time))

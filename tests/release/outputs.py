"""Runs every command as a script would, and notes exit codes and the shape of what comes back."""

import contextlib
import json
import os
import re
import shlex
import shutil
from pathlib import Path

import stager as library
from stager.simulator import GeneratedBlobs, Simulator

CONFIG = Path(__file__).with_name("release-1") / "hook.toml"
PORT = 18440  # which that config names

# Between them the lines give the flags values of the kinds that they take.
CONNECTION = "--sas-file sas --registry registry --concurrency 8 --max-requests 5000.5 "
CONNECTION += "--max-bandwidth 200M"
GLOBS = "--include '*.jpg' --include '*.png' --exclude 'a*' --exclude 'b*'"
SELECTION = f"--files labels.csv --column file {GLOBS} --take 5 --sample 6 --seed -3 --shard 0/2 "
SELECTION += "--group-by-stem"
BOTH = f"{SELECTION} {CONNECTION}"
VERSION = "--tag split=train --tag site=north --description Spring --timeout 60.5"

RUNS = {
    "download": f"download URL data {BOTH} --prune --no-checksum --timeout 60.5 --processes 1",
    "download, a file fails": "download URL gaps --files gaps.txt --sas-file sas --checksum",
    "download, bad usage": "download URL unused --take 0",
    "download, no credentials": "download URL refused --files gaps.txt --sas-file expired",
    "download, no disk": "download folder /proc/nowhere",
    "download, too slow": "download URL/slow late --files gaps.txt --sas-file sas --timeout 0.2",
    "wait": "wait data --timeout 60.5",
    "wait, not ready": "wait nowhere --timeout 0",
    "verify": "verify data --timeout 60.5",
    "verify, a file fails": "verify damaged",
    "verify, bad usage": "verify nowhere",
    "manifest": f"manifest URL all.stager {BOTH} --slice-size 2 --timeout 60.5",
    "manifest, a file fails": "manifest URL gaps.stager --files gaps.txt --sas-file sas",
    "manifest, bad usage": "manifest nowhere none.stager",
    "inspect": f"inspect URL {BOTH} --html page.html --timeout 60.5",
    "inspect, a file fails": "inspect URL --files gaps.txt --sas-file sas --nodes 2",
    "inspect, bad usage": "inspect nowhere",
    "publish": f"publish folder photos {GLOBS} {CONNECTION} {VERSION}",
    "publish, bad usage": "publish nowhere photos --registry registry",
    "register": f"register URL photos {BOTH} {VERSION}",
    "register, a file fails": f"register URL photos --files gaps.txt {CONNECTION}",
    "datasets list": f"datasets list photos --tag split=train {CONNECTION} --timeout 60.5",
    "datasets list, bad usage": "datasets list",
    "datasets show": f"datasets show photos:2 {CONNECTION} --timeout 60.5",
    "datasets show, bad usage": "datasets show photos:9 --registry registry",
    "datasets diff": f"datasets diff photos:1 photos:latest {CONNECTION} --timeout 60.5",
    "datasets diff, bad usage": "datasets diff photos:1 photos:9 --registry registry",
    "mount": f"mount photos:1 mounted {CONNECTION} --daemon --cache-dir cache --cache-size 1G "
    "--shard 0/1 --order order.txt --no-checksum --read-timeout 30.5",
    "mount, bad usage": "mount nowhere elsewhere --daemon",
    "wait, a mount": "wait mounted --timeout 0",
    "hook": "hook hook.toml --timeout 60.5",
    "hook, a dataset fails": "hook failing.toml",
    "hook, bad usage": "hook nowhere.toml",
    "recipe": "recipe kubernetes plain.toml --command true --nodes 2 --image a:1 --workload job",
    "recipe, a package": "recipe cloud-init plain.toml --package https://example.com/stager.whl",
    "recipe, bad usage": "recipe nothing plain.toml",
    "bench": f"bench URL {BOTH} --seconds 20.5 --max-bytes 2M --dest . --html bench.html",
    "bench, bad usage": "bench",
    "demo": "demo",
}
# The status file's other keys are stager's own.
STATUS_KEYS = ["version", "state", "started_at", "finished_at", "exit_code", "error", "report"]


def shape(value, path=""):
    """{path of keys: JSON type}. A null says only that its key is there."""
    if isinstance(value, dict):
        found = {path: "object"}
        for key, item in value.items():
            found |= shape(item, f"{path}.{key}")
        return found
    if isinstance(value, list):
        return {path: "array"} | (shape(value[0], f"{path}[]") if value else {})
    kinds = {bool: "boolean", int: "number", float: "number", str: "string", type(None): None}
    return {path: kinds[type(value)]}


def observe(stager, folder):
    """{what was run or read: its shape}, with a command's exit code under "exit"."""
    photos = GeneratedBlobs(8, 20_000, prefix="photos/", md5=True)
    with Simulator(photos, port=PORT) as sim, contextlib.chdir(folder):
        sim.fail("photos/slow/*", delay=30)
        _write_inputs(sim, [name.removeprefix("photos/") for name in photos.names()])
        url = sim.url("photos", sas=False)
        found = {}
        try:
            for name, line in RUNS.items():
                result = stager(*shlex.split(line.replace("URL", url)), "--json", code=None)
                assert result.stdout, f"{name}: {result.stderr}"
                found[name] = {"exit": result.code} | shape(result.json)
            found["mount's attribute"] = shape(json.loads(os.getxattr("mounted", "user.stager")))
            found["unmount"] = {"exit": stager("unmount", "mounted", code=None).code}
            found["unmount, bad usage"] = {"exit": stager("unmount", "data", code=None).code}
            found["no such flag"] = {"exit": stager("download", "--nothing", code=None).code}
        finally:
            for mountpoint in ("mounted", "node/mounted"):
                with contextlib.suppress(library.UsageError):
                    library.unmount(mountpoint)
        return found | _files() | _results()


def _write_inputs(sim, names):
    Path("sas").write_text(sim.sas())
    Path("expired").write_text(sim.sas(lifetime=-3600))
    Path("labels.csv").write_text("file,label\n" + "".join(f"{name},fox\n" for name in names))
    Path("gaps.txt").write_text(f"{names[0]}\nabsent.jpg\n")
    Path("order.txt").write_text("one.jpg\n")
    Path("folder").mkdir()
    Path("folder/one.jpg").write_bytes(b"one")
    library.download("folder", "damaged", progress=False)
    Path("damaged/one.jpg").write_bytes(b"another")
    shutil.copy(CONFIG, "hook.toml")
    Path("failing.toml").write_text('jitter = 0\n[[dataset]]\nsource = "nowhere"\ndest = "empty"\n')
    Path("plain.toml").write_text('[[dataset]]\nsource = "/srv/photos"\ndest = "/mnt/photos"\n')


def _files():
    def read(path):
        return json.loads(Path(path).read_text())

    found = {
        "marker": shape(read("data/.stager-ready")),
        "failures file": shape(read("gaps/.stager-failures.jsonl")),
        "hook's status file": shape(read("node/status.json")),
    }
    for dest in ("data", "gaps", "refused"):
        status = read(f"{dest}/.stager-status")
        documented = {key: status[key] for key in STATUS_KEYS}
        found[f"status file of {dest}"] = shape(documented) | {"state": status["state"]}
    metrics = re.findall(r"^(\w+)\{(.*)\} ", Path("node/stager.prom").read_text(), re.MULTILINE)
    found["metrics"] = {
        f"{name}{{{label}}}": None
        for name, labels in metrics
        for label in re.findall(r'(\w+)="', labels)
    }
    return found


def _results():
    """The attributes of what the library returns. Every argument goes by its name."""
    quiet, registry = {"progress": False}, {"registry": "registry"}
    Path("local.toml").write_text('jitter = 0\n[[dataset]]\nsource = "folder"\ndest = "local"\n')
    results = {
        "download": library.download(source="folder", dest="copy", **quiet),
        "wait": library.wait(dest="copy"),
        "verify": library.verify(dest="copy", **quiet),
        "manifest": library.manifest(source="folder", out="folder.stager", **quiet),
        "inspect": library.inspect(source="folder", **quiet),
        "publish": library.publish(source="folder", name="kept", **registry, **quiet),
        "register": library.register(source="folder", name="watched", **registry, **quiet),
        "list_datasets": library.list_datasets(name="kept", **registry)[0],
        "show_dataset": library.show_dataset(dataset="kept:1", **registry),
        "diff_datasets": library.diff_datasets(old="kept:1", new="watched:1", **registry),
        "hook": library.hook(config="local.toml", **quiet),
        "recipe": library.recipe(kind="systemd", config="plain.toml"),
    }
    results["hook, a dataset"] = results["hook"].datasets[0]
    return {
        f"result of {name}": {member: None for member in dir(result) if member[0] != "_"}
        for name, result in results.items()
    }

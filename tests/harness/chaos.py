"""One seeded round of downloads under faults, replaced blobs, kills and power cuts.

After each run it checks the files, what `wait` says of them, and what `--prune` has removed.

The seed fixes the data and every choice. Which requests they strike also depends on timing.
"""

import contextlib
import json
import os
import random
import signal
import threading
import time
from collections import Counter

import stager as library
from stager.destination.folder import LOCK
from stager.selection import tar_format
from stager.simulator import Simulator
from stager.staging.report import Tally
from stager.units import KIB, MIB
from tests.harness import folders, tree, wait_until
from tests.harness.command import Command

FAULTS = [
    {"reset": True},
    {"cut": True},
    {"status": 500},
    {"status": 503},
    {"status": 500, "code": "OperationTimedOut"},
    {"close": True},
    {"chunked": True},
    {"delay": 0.05},
    {"name": "md5/*", "corrupt": True},  # without a stored MD5, only TLS can notice
    {"name": "*.tar", "corrupt": True},
    {"name": "*.tar", "trickle": 4 * MIB},  # so that a kill comes in mid-pack
    {"on": "list", "cut": True},
]
OLD = {f"old/{n}": b"old" for n in range(5)}  # of an earlier request, which pruning may remove
NOTES = "old/notes"  # the user's own file
ENDINGS = [signal.SIGKILL] * 4 + [signal.SIGTERM] * 2 + [None]


def play(seed, folder, kind=None, processes=(1, 1, 2)):
    """Raises AssertionError at a broken promise. Returns counts of what happened."""
    with (
        Simulator(versioning=True, page_size=25, log=False) as sim,
        contextlib.closing(Command(folder)) as stager,
    ):
        game = Round(random.Random(seed), sim, stager, folder, kind)
        for _ in range(game.random.choice([1, 1, 2, 3])):
            game.troubled_run(game.random.choice(processes))
        game.last_run()
        return game.counts + Counter(faults=sim.stats.faults, requests=sim.stats.requests)


class Round:
    def __init__(self, chance, sim, stager, folder, kind):
        self.random, self.sim, self.stager = chance, sim, stager
        self.dest = folder / "dest"
        self.counts = Counter()
        self.torn = set()  # by a power cut, and not yet fetched again
        small = [f"{chance.choice(['', 'md5/', 'a/b/', 'md5/c/'])}{n}.bin" for n in range(40)]
        self.large = [f"{chance.choice(['', 'md5/'])}large{n}" for n in range(chance.randint(1, 2))]
        self.versions = {name: [] for name in small + self.large}
        # A limit on bandwidth makes ranges smaller, so that a small file has several.
        self.limited = chance.random() < 0.8
        for name in self.versions:
            self.put(name)
        self.old, self.earlier = set(), None
        if chance.random() < 0.7:
            self.stage_earlier_request(folder / "earlier")
        kind = kind or chance.choice(["listing", "list", "manifest", "packs", "tar"])
        self.pinned = kind not in ("listing", "list")
        # About how many requests a run makes, among which the mishaps are placed.
        self.requests = 8 if kind in ("packs", "tar") else 44
        if kind == "packs":
            registry = sim.url("registry", permissions="rlw")
            names = list(self.versions)
            library.publish(
                sim.url(), "data", files=names, pack=True, registry=registry, progress=False
            )
            self.source = ["data:1", "--registry", registry]
        elif kind == "tar":
            self.source = [self.index_a_tar(folder / "tar.stager")]
        elif self.pinned:
            first = {name: blobs[0] for name, blobs in self.versions.items()}
            self.source = [folders.pin(folder / "pinned.stager", sim, first)]
        elif kind == "list":
            self.source = [sim.url(), "--files", folders.write_list(folder / "list", self.versions)]
        else:
            self.source = [sim.url()]

    def index_a_tar(self, out):
        members = (
            tar_format.header(name, blob.size) + blob.data + tar_format.padding(blob.size)
            for name, (blob,) in self.versions.items()
        )
        self.sim.put("tars/all.tar", b"".join(members) + tar_format.END)
        return library.manifest(self.sim.url("tars"), out, inside_tars=True, progress=False).path

    def stage_earlier_request(self, source):
        (source / "old").mkdir(parents=True)
        for name, data in OLD.items():
            (source / name).write_bytes(data)
        self.earlier = library.download(source, self.dest, progress=False).source
        (self.dest / NOTES).write_bytes(b"mine")
        self.old = {*OLD, NOTES}

    def put(self, name):
        chance, earlier = self.random, self.versions[name]
        if earlier and earlier[-1].size > 8 and chance.random() < 0.6:
            size = earlier[-1].size  # the hardest replacement to notice
        elif name in self.large and chance.random() < 0.9:
            size = (
                chance.randint(MIB, 3 * MIB) if self.limited else chance.randint(8 * MIB, 18 * MIB)
            )
        else:
            size = chance.choice([0, 9, 4 * KIB, chance.randint(9, 200 * KIB)])
        block = chance.randbytes(min(size, 65_521))  # a prime, so no two ranges are alike
        data = (block * (size // 65_521 + 1))[:size]
        earlier.append(self.sim.put(name, data, md5=name.startswith("md5/")))

    def replace_some(self, _request=None):
        for name in [self.random.choice(self.large), *self.random.sample(list(self.versions), 3)]:
            self.put(name)
            self.counts["replacements"] += 1

    def start(self, processes):
        flags = ["--json", "--processes", processes]
        self.prunes = self.random.random() < 0.5
        if self.prunes:
            flags.append("--prune")
        if self.limited:
            flags += ["--max-bandwidth", self.random.choice(["4M", "6M", "8M"])]
        self.oldest_allowed = {name: len(blobs) - 1 for name, blobs in self.versions.items()}
        self.counts["runs"] += 1
        arguments = ["download", *self.source, self.dest, *flags]
        return self.stager.start(*arguments, env=folders.key_of(self.sim))

    def troubled_run(self, processes):
        chance, sim = self.random, self.sim
        ending = chance.choice(ENDINGS)
        kills_worker = processes > 1 and chance.random() < 0.4
        lag = chance.choice([0, 0.002, 0.01, 0.05]) * chance.random()
        wait = folders.WorkerWait(sim) if processes > 1 else None
        moment = threading.Event()
        sim.fail(skip=chance.randrange(self.requests + 2), times=1, callback=lambda _: moment.set())
        if chance.random() < 0.6:
            sim.fail(skip=chance.randrange(self.requests), times=1, callback=self.replace_some)
        for fault in chance.sample(FAULTS, 4):
            sim.fail(
                **fault, probability=min(0.5, 7 / self.requests), times=3, seed=chance.random()
            )

        process = self.start(processes)
        if wait:
            wait.process = process
        # A request left over from the last run can bring the moment before Python has started.
        wait_until(lambda: folders.has_open(process.pid, LOCK) or process.poll() is not None)
        wait_until(lambda: moment.wait(0.05) or process.poll() is not None, 120)
        time.sleep(lag)
        workers = folders.workers_of(process.pid)
        if kills_worker and workers:
            with contextlib.suppress(ProcessLookupError):
                os.kill(workers[0], signal.SIGKILL)
                self.counts["workers killed"] += 1
        elif ending:
            process.send_signal(ending)
        result = process.finish(code=None)
        wait_until(lambda: not any(map(folders.is_running, workers)))
        sim.clear_faults()

        assert result.code in (0, 1, -signal.SIGKILL, 128 + signal.SIGTERM), result
        self.counts[{0: "finished", 1: "with failures"}.get(result.code, "killed")] += 1
        self.check(finished=result.code == 0, failed=result.code == 1)
        if result.code == 1:  # three starts of one file can all be spoilt
            assert set(folders.failures(self.dest).values()) <= {"changed", "checksum"}, result
            assert not folders.is_ready(self.dest), "ready after a failure"
        if result.code == -signal.SIGKILL and chance.random() < 0.3:
            self.cut_power()
        if chance.random() < 0.5:
            self.replace_some()

    def cut_power(self):
        journal = self.dest / ".stager-journal"
        items = journal.read_bytes().split(b"\0") if journal.exists() else []
        if any(item.startswith(b"flushed") for item in items):
            return
        names = {item.decode().split("\t")[-1] for item in items[1:-1]}
        self.torn |= {name for name in names if (self.dest / name).is_file()}
        for path in [*(self.dest / name for name in names), *self.dest.glob(".stager-part-*")]:
            if path.is_file() and path.suffix != ".ranges":
                folders.lose_content(path)
        folders.reboot(self.dest)
        self.counts["power cuts"] += 1

    def last_run(self):
        report = self.start(1).finish(code=0).json
        assert report["downloaded"] + report["skipped"] == len(self.versions), report
        self.check(finished=True)

    def ask_wait(self):
        try:
            return library.wait(self.dest, timeout=0)
        except library.StagerError:
            return None

    def check(self, *, finished, failed=False):
        files, told = tree(self.dest), self.ask_wait()
        old = {name for name in self.old if files.pop(name, None)}
        if told and told.source == self.earlier:  # the run was stopped before it began
            assert not (finished or failed or files), "still ready for an earlier request"
            assert old == self.old, "ready with files missing"
            return
        ready = folders.is_ready(self.dest)
        assert ready or not told, "wait passed without the marker"
        self.check_pruning(old, files, finished=finished, failed=failed)
        self.counts["ready" if told else "not ready"] += 1
        if finished:
            assert told, "exit 0, and wait does not pass"
            assert told.leftovers == len(old - {NOTES}), told
            assert not folders.leftovers(self.dest), folders.leftovers(self.dest)
        found = {}
        for name, data in files.items():
            blobs = self.versions[name]
            allowed = blobs[:1] if self.pinned else blobs[self.oldest_allowed[name] * finished :]
            found[name] = [blob for blob in allowed if blob.data == data]
            if found[name]:
                self.torn.discard(name)
            assert found[name] or (name in self.torn and not ready), f"wrong bytes in {name}"
        if ready:
            self.check_marker(found)

    def check_pruning(self, old, files, *, finished, failed):
        removed, self.old = self.old - old, old
        if removed:
            assert self.prunes and not failed, f"{removed} went without a clean run that prunes"
            assert NOTES not in removed, "the user's file was removed"
            assert files.keys() == self.versions.keys(), "pruned before all had landed"
            self.counts["prunes"] += 1
        if finished and self.prunes:
            assert old <= {NOTES}, f"{old} were not pruned"

    def check_marker(self, found):
        marker = json.loads((self.dest / ".stager-ready").read_text())
        assert found.keys() == self.versions.keys(), "ready with files missing"
        assert marker["files"] == len(found), marker
        assert marker["bytes"] == sum(blobs[0].size for blobs in found.values()), marker
        # Two empty versions of a blob cannot be told apart.
        if not self.pinned and all(len(blobs) == 1 for blobs in found.values()):
            tally = Tally(digesting=True)
            for name, (blob,) in found.items():
                tally.add(name, blob.size, blob.etag)
            assert marker["digest"] == tally.digest, "the marker describes other versions"

"""Random histories of one folder, against a model of what may be ready and what may be deleted."""

import asyncio
import contextlib
import os
import shutil
from pathlib import Path

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import stager
from tests.harness import folders, tree

NAMES = ["a/1", "a/2", "b/1", "b/c/2", "top"]
ABSENT = "b/absent"

names = st.sampled_from(NAMES)
troubles = st.sampled_from([None, None, None, "refused", "refused", "interrupted", "full disk"])


class Model:
    """What the user may count on. It knows nothing of stager's state."""

    def __init__(self):
        self.request = {}  # by name, the contents that would be right
        self.is_pinned = False
        self.lacks_absent = False
        self.must_be_ready = False
        self.may_be_ready = False
        self.edited = {}  # the user's own work

    def may_lose(self, name, *, clean_prune):
        return clean_prune and name not in self.request and name not in self.edited


class History(RuleBasedStateMachine):
    def __init__(self, sim, disk, scratch):
        super().__init__()
        self.sim, self.disk, self.scratch, self.dest = sim, disk, scratch, disk / "dest"
        shutil.rmtree(self.dest, ignore_errors=True)
        self.dest.mkdir()
        self.model, self.blobs, self.versions, self.source = Model(), {}, [], None
        self.clock = 0
        for name in NAMES:
            self.put(name)
        self.pin()

    def put(self, name):
        self.clock += 1
        self.blobs[name] = self.sim.put(name, f"{name} {self.clock:04}".encode())

    def pin(self):
        path = folders.pin(self.scratch / f"{len(self.versions)}.stager", self.sim, self.blobs)
        self.versions.append((path, dict(self.blobs)))

    @rule(name=names)
    def new_version(self, name):
        self.put(name)
        self.pin()
        if name in self.model.request and not self.model.is_pinned:
            self.model.request[name].add(self.blobs[name].data)  # which a retry may fetch

    @rule(
        kind=st.sampled_from(["listing", "list", "list with a gap", "manifest", "old manifest"]),
        chosen=st.lists(names, min_size=1, unique=True),
        prune=st.booleans(),
        allow=st.sampled_from([0, 1]),
        trouble=troubles,
        victim=st.integers(0, 4),
    )
    def download(self, kind, chosen, prune, allow, trouble, victim):
        model, self.source, blobs = self.model, self.sim.url(), self.blobs
        model.is_pinned, model.lacks_absent = "manifest" in kind, "gap" in kind
        if model.is_pinned:
            self.source, blobs = self.versions[0 if "old" in kind else -1]
        selection = {"include": [f"/{name}" for name in chosen]}
        if kind in ("list", "list with a gap"):
            listed = [*chosen, ABSENT] if model.lacks_absent else chosen
            selection = {"files": folders.write_list(self.scratch / "list.txt", listed)}
        model.request = {name: {blobs[name].data} for name in chosen}
        clean = self.run(selection, prune, allow, trouble, chosen[victim % len(chosen)])
        assert clean or trouble or (model.lacks_absent and not allow)
        if clean and prune:
            assert tree(self.dest).keys() <= {*model.request, *model.edited}

    @precondition(lambda self: (self.dest / ".stager-failures.jsonl").exists())
    @rule(prune=st.booleans(), allow=st.sampled_from([0, 1]), trouble=troubles, victim=names)
    def retry(self, prune, allow, trouble, victim):
        self.run({"files": self.dest / ".stager-failures.jsonl"}, prune, allow, trouble, victim)

    def run(self, selection, prune, allow, trouble, victim):
        model, before = self.model, tree(self.dest)
        options = selection | {"prune": prune, "allow_missing": allow, "processes": 1}
        try:
            clean = not asyncio.run(self.troubled(options, trouble, victim)).failed
        except (stager.StagerError, asyncio.CancelledError):
            clean = False
        finally:
            self.sim.clear_faults()
            (self.disk / "filler").unlink(missing_ok=True)
        assert not (clean and model.lacks_absent and not allow)
        model.must_be_ready = model.may_be_ready = clean
        after = tree(self.dest)
        # The disk can fail a run after all of its files have landed, and so after its pruning.
        whole = all(after.get(name) in right for name, right in model.request.items())
        allowed = prune and (clean or (trouble == "full disk" and whole))
        assert all(model.may_lose(name, clean_prune=allowed) for name in before.keys() - after)
        for name, data in list(model.edited.items()):
            if after[name] != data:
                assert name in model.request
                assert data in [path.read_bytes() for path in self.kept()]
                del model.edited[name]
        return clean

    def kept(self):
        return filter(
            Path.is_file, [*self.dest.glob(".stager-k*"), *self.dest.glob(".stager-p*/**/*")]
        )

    async def troubled(self, options, trouble, victim):
        run = asyncio.create_task(stager.aio.download(self.source, self.dest, **options))
        if trouble == "refused":
            self.sim.fail(victim, status=400)
        elif trouble == "full disk":
            with contextlib.suppress(OSError):
                (self.disk / "filler").write_bytes(bytes(1 << 20))
        elif trouble == "interrupted":
            stall = self.sim.fail(victim, stall=True)
            while not (stall.hits or run.done()):
                await asyncio.sleep(0.002)
            run.cancel()
        return await run

    @rule(name=st.sampled_from([*NAMES, "a/notes"]))
    def user_edits(self, name):
        self.clock += 1
        path = self.dest / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data := f"{name} e{self.clock:03}".encode())  # of the same size
        os.utime(path, (self.clock, self.clock))
        self.model.edited[name] = data
        self.model.must_be_ready &= name not in self.model.request

    @rule(start=st.sampled_from(["", "a/", "b/c/", "top"]))
    def user_deletes(self, start):
        for name in tree(self.dest):
            if name.startswith(start):
                (self.dest / name).unlink()
                self.model.edited.pop(name, None)
                self.model.must_be_ready &= name not in self.model.request

    @invariant()
    def ready_means_the_right_bytes(self):
        model, found = self.model, tree(self.dest)
        try:
            ready = asyncio.run(stager.aio.wait(self.dest, timeout=0))
        except stager.StagerError:
            assert not model.must_be_ready
            return
        assert model.may_be_ready
        assert all(found.get(name) in right for name, right in model.request.items())
        assert (ready.files, ready.missing) == (len(model.request), model.lacks_absent)


def test_any_history_keeps_the_promises(simulate, tmpfs, tmp_path, monkeypatch):
    sim, disk = simulate(versioning=True, log=False), tmpfs("size=1m")
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", sim.connection_string)
    run_state_machine_as_test(
        lambda: History(sim, disk, tmp_path),
        settings=settings(max_examples=20, stateful_step_count=20),
    )

"""What `checkpoint save --keep` deletes, and what it spares."""

import asyncio
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import stager as library
from stager.publishing import attempts, saving
from tests.harness import wait_until
from tests.publishing.checkpoints.stored import blobs


def test_keep_spares_newer_files_than_those_of_a_retried_save(sim, url, write, save):
    sim.fail("run/step-1/w", on="put", status=400, times=1)
    with pytest.raises(library.StagerError):
        library.save_checkpoint(folder := write({"w": b"1"}, "step-1"), url, keep=1)
    time.sleep(0.02)  # a tick of the files' clock
    save("step-2", {"w": b"2"}, keep=1)
    assert library.save_checkpoint(folder, url, keep=1).deleted == []
    assert sorted(save("step-3", {"w": b"3"}, keep=1).deleted) == ["step-1", "step-2"]


def test_keep_spares_a_blob_that_took_the_place_of_an_unfinished_saves(sim, save):
    sim.fail("run/final/b", on="put", status=400)
    with pytest.raises(library.StagerError, match="not saved"):
        save("final", {"a": b"1", "b": b"1"})
    sim.put("run/final/b", b"2")
    save("next", {"f": b"1"}, keep=5)
    assert blobs(sim) == ["final/b", "next/f"]


def test_keep_deletes_only_what_was_saved_and_only_after_a_whole_one(sim, save, url):
    sim.put_all({"run/notes": b"mine", "run/theirs/f": b"mine"})
    save("theirs", {"f": b"0"})
    save("one", {"f": b"1", "g": b"1"})
    sim.put_all({"run/one/g": b"2", "run/one/eval": b"mine"})
    save("abandoned", {"0": b"0"}, shard="0/2")
    save("two", {"f": b"2"})
    assert not save("3", {"0": b"3"}, shard="0/2", keep=1).deleted
    assert save("3", {"1": b"3"}, shard="1/2", keep=2).deleted == ["theirs", "one"]
    assert blobs(sim) == ["3/0", "3/1", "notes", "one/eval", "one/g", "theirs/f", "two/f"]
    assert {name.split("/")[2] for name in sim.names("run/.checkpoints/")} == {"two", "3"}


def test_keep_spares_a_running_save_and_deletes_a_dead_one(stager, sim, url, save, write):
    def record(name, **changes):
        fields = json.loads(sim.content(f"run/.checkpoints/slow/1/{name}.json"))
        return json.dumps(fields | changes).encode()

    sim.fail("run/slow/small", on="put", status=503)
    slow = stager.start(
        "checkpoint", "save", write({"big": b"12" * 999, "small": b"1"}, "slow"), url
    )
    wait_until(lambda: "slow/big" in blobs(sim))
    save("one", {"f": b"1"}, keep=1)
    assert blobs(sim) == ["one/f", "slow/big"]
    slow.kill()
    slow.wait()
    sim.put("run/far/f", b"1", metadata={"stager_checkpoint": "true"})
    far = {
        "run/.checkpoints/far/1/attempt.json": record("attempt", folder="far"),
    }
    sim.put_all(
        far | {"run/.checkpoints/far/1/0.json": record("0", files={"f": 1}, process="far 1")}
    )
    save("two", {"f": b"2"}, keep=1)
    assert blobs(sim) == ["far/f", "two/f"], "a save on another machine may still be running"
    sim.configure(clock_offset=400)
    save("three", {"f": b"3"}, keep=1)
    assert blobs(sim) == ["three/f"]


def test_keep_spares_a_save_that_became_whole_after_it_looked(url, save, restored, monkeypatch):
    """The earlier save ends between the later one's listing and its look at who is running."""
    is_sending, may_end, is_running = threading.Event(), threading.Event(), attempts.is_running
    look_again = saving._Save._look_again

    async def held_back(self, attempt):
        if attempt.name == "slow":
            is_sending.set()
            await asyncio.to_thread(may_end.wait)
        return await look_again(self, attempt)

    async def once_it_has_ended(records, attempt):
        may_end.set()
        await asyncio.wrap_future(slow)
        return await is_running(records, attempt)

    monkeypatch.setattr(saving._Save, "_look_again", held_back)
    monkeypatch.setattr(attempts, "is_running", once_it_has_ended)
    with ThreadPoolExecutor() as threads:
        slow = threads.submit(save, "slow", {"f": b"slow"}, keep=1)
        is_sending.wait()
        save("quick", {"f": b"quick"}, keep=1)
    assert restored() == ("slow", {"f": b"slow"})


def test_keep_goes_on_past_a_blob_that_cannot_be_deleted(sim, save, caplog):
    for name in "ab":
        save(name, {"f": b"old"})
    sim.fail("run/a/f", on="delete", status=409, code="SnapshotsPresent")
    assert save("c", {"f": b"new"}, keep=1).deleted == ["b"]
    assert "Cannot delete all of" in caplog.text


@pytest.mark.parametrize("part", [{"model": bytes(9000)}, {"model": b"cut", "state": b"2"}])
def test_keep_spares_the_last_checkpoint_that_is_fuller(sim, save, caplog, part):
    whole = {"model": bytes(9000), "state": b"1"}
    save("step-0", whole), save("step-1", whole)
    assert save("step-2", part, keep=1).deleted == ["step-0"]
    assert save("evicted", part, keep=1).deleted == ["step-2"]
    assert "/step-1/, which has more files or bytes" in caplog.text
    assert save("step-4", whole, keep=1).deleted == ["step-1", "evicted"]


def test_keep_spares_the_nearest_and_the_fullest_of_checkpoints_that_keep_shrinking(save, url):
    for step in range(4):
        save(f"step-{step}", {"model": bytes(80_000 >> step)}, keep=1)
    assert {each.name for each in library.list_checkpoints(url)} == {"step-0", "step-2", "step-3"}


def test_keep_spares_the_largest_among_two_kinds_of_name(save, url):
    for name, size in {"best-1": 40, "step-2": 90, "best-2": 20, "step-3": 1}.items():
        save(name, {"model": bytes(size * 1000)})
    assert save("best-3", {"model": b"cut"}, keep=2).deleted == ["best-1"]

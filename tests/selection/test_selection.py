import hashlib
import random
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from stager.errors import DiskError, UsageError
from stager.options import Options, SelectionOptions, selection_of
from stager.selection import scratch
from stager.selection.entry import Entry
from stager.selection.selection import Selection, Selector
from stager.selection.shards import Shard


def select(entries, selection, batch_size=1000, **options):
    deal = selection.deal(selection.nodes, **options) if selection.shard else None
    with closing(Selector(selection, deal)) as selector, closing(scratch.Deduper()) as deduper:
        selected = []
        for start in range(0, len(entries), batch_size):
            selected += selector.feed(deduper.feed(entries[start : start + batch_size]))
        return selected + [entry for batch in selector.finish() for entry in batch]


def parsed(**options):
    return selection_of(Options(SelectionOptions, options))


def photos(count):
    return [Entry(f"cam{n % 3}/{n}.jpg", size=n * 7919 % 1000, row=n + 1) for n in range(count)]


@pytest.mark.parametrize(
    ("options", "flag"),
    [
        ({"take": 0}, "--take"),
        ({"take": "5"}, "--take"),
        ({"take": True}, "--take"),
        ({"sample": -1}, "--sample"),
        ({"seed": 1.5}, "--seed"),
        ({"include": ("",)}, "--include"),
        ({"include": [None]}, "--include"),
        ({"exclude": ("[z-a]",)}, "--exclude"),
        ({"shard": Shard(4, 4)}, "--shard"),
        ({"shard": "0 of 4"}, "--shard"),
        ({"group_by_stem": "no"}, "--group-by-stem"),
    ],
)
def test_a_bad_selection_names_its_flag(options, flag):
    with pytest.raises(UsageError, match=flag):
        parsed(**options)


def test_one_glob_is_not_read_as_its_characters():
    assert parsed(include="*.jpg") == parsed(include=["*.jpg"]) == Selection(("*.jpg",))


@pytest.mark.parametrize(
    ("include", "prefixes"),
    [
        ((), [""]),
        (("b/", "a/*.jpg", "a/x/", "b/"), ["a/", "b/"]),
        (("a/", "*.jpg"), [""]),
        (("cam1/", "cam10/"), ["cam1/", "cam10/"]),
    ],
)
def test_prefixes(include, prefixes):
    assert Selection(include=include).prefixes() == prefixes


def test_exclude_wins_and_take_counts_what_is_left():
    entries = [Entry(name) for name in ["a.png", "x/a.jpg", "b.jpg", "b.jpg", "c.jpg", "d.jpg"]]
    selection = Selection(include=("*.jpg",), exclude=("x/",), take=2)
    assert select(entries, selection) == [Entry("b.jpg"), Entry("c.jpg")]


def test_take_ends_the_listing_even_on_a_node_that_gets_nothing():
    for index in range(8):
        selector = Selector(Selection(take=3, shard=Shard(index, 8)), Selection().deal(8))
        selector.feed(photos(2))
        assert not selector.done
        selector.feed(photos(3))
        assert selector.done
        assert selector.feed(photos(50)) == []


def sample_hash(entry):
    return hashlib.blake2b(f"7:{entry.path}".encode(), digest_size=16).digest()


@pytest.mark.parametrize("size", [1, 100, 4999, 5000, 9000])
def test_a_sample_is_the_lowest_hashes_in_input_order(size):
    entries = photos(5000)
    random.Random(size).shuffle(entries)
    wanted = set(sorted(entries, key=sample_hash)[:size])
    assert select(entries, Selection(sample=size, seed=7)) == [e for e in entries if e in wanted]


def test_a_sample_can_end_between_hashes_that_start_alike():
    entries = sorted(photos(3000), key=sample_hash)
    starts = [sample_hash(entry)[:2] for entry in entries]
    size = next(n for n in range(1, 3000) if starts[n - 1] == starts[n])
    assert select(entries[::-1], Selection(sample=size, seed=7)) == entries[:size][::-1]


def test_sample_then_take_then_shard():
    entries = photos(500)
    first = select(entries, Selection(sample=100))[:40]
    assert first != select(entries, Selection(sample=100, seed=1))[:40]
    both = select(entries, Selection(sample=100, take=40, shard=Shard(1, 4)))
    assert both == select(first, Selection(shard=Shard(1, 4)))
    assert len(both) == 10


@pytest.mark.parametrize("seed", range(30))
def test_batch_boundaries_change_nothing(seed):
    rng = random.Random(seed)
    entries = rng.choices([*photos(150), Entry("../x", size=1)], k=200)
    selection = Selection(
        exclude=rng.choice([(), ("cam1/",)]),
        sample=rng.choice([None, None, 60]),
        take=rng.choice([None, 50]),
        shard=Shard(1, rng.randint(2, 7)),
        group_by_stem=rng.random() < 0.3,
    )
    sized = rng.random() < 0.5
    whole = select(entries, selection, sized=sized)
    assert whole
    for batch_size in (1, 7):
        assert select(entries, selection, batch_size, sized=sized) == whole


@pytest.mark.parametrize("memory", [0, 50_000, scratch.DEDUPE_BYTES])
def test_the_first_of_each_name_is_kept_in_memory_or_on_disk(monkeypatch, memory):
    monkeypatch.setattr(scratch, "DEDUPE_BYTES", memory)
    names = [*map(str, range(3000)), "01", "1.0", "a", "A", "a\0b", "a\0c", "\udc80", "\udc81"]
    rows = random.Random(0).choices(names, k=9000) + names
    firsts = {}
    for row, name in enumerate(rows):
        firsts.setdefault(name, row)
    selected = select([Entry(name, row=row) for row, name in enumerate(rows)], Selection(), 1500)
    assert [(entry.path, entry.row) for entry in selected] == list(firsts.items())


def test_threads_may_take_turns(monkeypatch):
    monkeypatch.setattr(scratch, "DEDUPE_BYTES", 0)
    with closing(scratch.Deduper()) as deduper, ThreadPoolExecutor(1) as other:
        assert other.submit(deduper.feed, photos(5)).result() == photos(5)
        assert deduper.feed(photos(7)) == photos(7)[5:]


def test_a_full_disk_under_dedupe_is_a_disk_error(monkeypatch):
    connect = sqlite3.connect

    def cramped(*args, **kwargs):
        database = connect(*args, **kwargs)
        database.execute("PRAGMA max_page_count = 3")
        return database

    monkeypatch.setattr(sqlite3, "connect", cramped)
    monkeypatch.setattr(scratch, "DEDUPE_BYTES", 0)
    with pytest.raises(DiskError, match="TMPDIR"):
        select(photos(3000), Selection())


def test_held_entries_come_back_whole_from_disk():
    entries = [Entry(f"{n:01000}\udc80", n, "e", "m", "v", "b", n, "p") for n in range(12_000)]
    assert select(entries, Selection(sample=15_000)) == entries

import io
import random
from contextlib import closing
from itertools import chain, pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stager.errors import UsageError
from stager.selection import manifest_file
from stager.selection.entry import Entry
from stager.selection.manifest_file import Manifest
from stager.selection.manifest_format import write_manifest
from stager.selection.selection import Selection, Selector
from stager.selection.shards import Shard, Shares


def packed(count, per_pack=500, name="{0:05}.jpg".format):
    return [
        Entry(
            name(n),
            100,
            md5="m",
            blob=f"p{n // per_pack}",
            offset=512 + n % per_pack * 1024,
            crc32=n,
        )
        for n in range(count)
    ]


def hands(entries, nodes, **options):
    def hand(node):
        selection = Selection(shard=Shard(node, nodes), **options)
        with closing(Selector(selection, selection.deal(nodes, packed=True))) as selector:
            return selector.feed(entries) + list(chain.from_iterable(selector.finish()))

    return list(map(hand, range(nodes)))


def runs(hand):
    numbers = sorted(entry.crc32 for entry in hand)
    return 1 + sum(after != before + 1 for before, after in pairwise(numbers))


@settings(max_examples=30)
@given(st.integers(0, 400), st.integers(0, 20), st.integers(2, 7))
def test_every_file_goes_to_one_node_and_inspect_agrees(small, large, nodes):
    entries = packed(small, 50) + [
        Entry(f"l{n}", 10**6, md5="m", blob="same") for n in range(large)
    ]
    dealt = hands(entries, nodes)
    assert sorted(chain.from_iterable(dealt)) == sorted(entries)
    assert max(map(len, dealt)) - min(map(len, dealt)) <= 1
    totals = [sum(entry.size for entry in hand) for hand in dealt]
    assert max(totals) - min(totals) <= 10**6 + 100
    shares = Shares(Selection().deal(nodes, packed=True))
    shares.feed(entries)
    assert shares.finish() == list(zip(map(len, dealt), totals, strict=True))


@pytest.mark.parametrize("shuffled", [False, True])
def test_shards_keep_their_locality_and_are_mixed(shuffled):
    entries = packed(8000)
    for hand in hands(random.Random(0).sample(entries, 8000) if shuffled else entries, 4):
        assert 16 <= runs(hand) <= 48
        assert {entry.crc32 // 1000 for entry in hand} == set(range(8))


@pytest.mark.parametrize("shuffled", [False, True])
def test_a_manifest_with_many_slices_keeps_its_shards_local(shuffled):
    count, stream = 6400, io.BytesIO()
    numbers = random.Random(0).sample(range(count), count) if shuffled else range(count)
    entries = sorted(packed(count, name=lambda n: f"{numbers[n]:05}.jpg"))
    write_manifest(stream, "/source/", [entries], 100)
    manifest, selection = Manifest(stream, "m"), Selection(shard=Shard(0, 2))
    assert (manifest.deal_slices(selection, 2) is None) == shuffled
    assert runs(chain.from_iterable(manifest.select(selection))) <= 48


@pytest.mark.parametrize("nodes", [7, 50])
def test_a_huge_manifest_is_dealt_from_its_index(monkeypatch, nodes):
    monkeypatch.setattr(manifest_file, "_TOO_MANY_TO_SORT", 5000)
    large = [Entry(f"video/{n}", 10**6, md5="m") for n in range(100)]
    entries, stream = packed(6400) + large, io.BytesIO()
    write_manifest(stream, "/source/", [entries], 100)
    manifest = Manifest(stream, "m")
    selections = [Selection(shard=Shard(node, nodes)) for node in range(nodes)]
    dealt = [list(chain.from_iterable(manifest.select(one))) for one in selections]
    assert sorted(chain.from_iterable(dealt)) == sorted(entries)
    totals = [sum(entry.size for entry in hand) for hand in dealt]
    assert max(totals) - min(totals) < 1.1 * 10**6
    assert max(map(len, dealt)) < 1.1 * min(map(len, dealt))
    shares = Shares(manifest.deal(Selection(), nodes))
    shares.feed(entries)
    assert shares.finish() == list(zip(map(len, dealt), totals, strict=True))
    read = {span.record for span, node in manifest.deal_slices(Selection(), nodes) if node == 0}
    assert len(read) < 40


def test_files_of_one_stem_stay_together_in_runs():
    entries = packed(6000, name=lambda n: f"{n // 3:05}.{'abc'[n % 3]}")
    for hand in hands(entries, 4, group_by_stem=True):
        assert (len(hand), len({entry.path[:5] for entry in hand})) == (1500, 500)
        assert runs(hand) <= 48


def test_the_deal_never_changes():
    first = hands(packed(1000), 3)[1]
    assert [entry.crc32 for entry in first[::40]] == [10, 102, 224, 368, 482, 594, 738, 851, 944]


def test_a_manifest_gives_packed_entries_back():
    entries, stream = [Entry("a", 1, "e"), *packed(5)], io.BytesIO()
    info = write_manifest(stream, "/source/", [entries[:1], entries[1:]], 2)
    manifest = Manifest(stream, "m")
    assert manifest.info == info and info.packed
    assert list(chain.from_iterable(manifest.select(Selection()))) == entries


@pytest.mark.parametrize("change", [{"offset": -1}, {"crc32": None}, {"md5": None}, {"blob": None}])
def test_a_packed_entry_needs_its_place_and_checksums(change):
    with pytest.raises(UsageError, match="cannot pin"):
        write_manifest(io.BytesIO(), "/source/", [[packed(1)[0]._replace(etag="e", **change)]])

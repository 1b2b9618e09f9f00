import random
from collections import Counter
from contextlib import closing

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stager.errors import UsageError
from stager.selection import shards
from stager.selection.entry import Entry
from stager.selection.selection import Selection, Selector
from stager.selection.shards import Shard

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=60)


def deal(entries, nodes, *, sized=False, group_by_stem=False):
    """Run each node on its own, and check that together they have every file once."""
    hands = []
    for index in range(nodes):
        selection = Selection(shard=Shard(index, nodes), group_by_stem=group_by_stem)
        with closing(Selector(selection, selection.deal(nodes, sized=sized))) as selector:
            hands.append(selector.feed(entries) + [e for b in selector.finish() for e in b])
    assert sorted(e.path for hand in hands for e in hand) == sorted(e.path for e in entries)
    return hands


def gap(values):
    return max(values) - min(values)


def byte_totals(hands):
    return [sum(entry.size for entry in hand) for hand in hands]


def test_parse():
    assert Shard.parse("3/4") == Shard.parse(" 03 / 4 ") == Shard(3, 4)
    assert str(Shard(3, 4)) == "3/4"


@pytest.mark.parametrize(
    "text", ["", "3", "4/4", "0/0", "-1/4", "1/2/3", "a/b", "²/4", "0/100001", "0/" + "9" * 5000]
)
def test_parse_refuses(text):
    with pytest.raises(UsageError, match="--shard"):
        Shard.parse(text)


@seeded
@given(
    sizes=st.lists(st.integers(0, 9) | st.integers(0, 10**12), max_size=120),
    nodes=st.integers(1, 12),
    sized=st.booleans(),
)
def test_shards_are_even_and_keep_the_order(sizes, nodes, sized):
    hands = deal([Entry(str(n), size, row=n) for n, size in enumerate(sizes)], nodes, sized=sized)
    assert gap([len(hand) for hand in hands]) <= 1
    assert all(hand == sorted(hand, key=lambda entry: entry.row) for hand in hands)
    if sized:
        totals = byte_totals(hands)
        assert gap(totals) <= max([min(totals) // 100, *sizes])


@pytest.mark.parametrize(("count", "nodes"), [(10, 4), (10, 16), (1600, 8), (1600, 64), (30000, 3)])
@pytest.mark.parametrize("order", ["shuffled", "sorted"])
def test_bytes_are_even_for_long_tailed_sizes(count, nodes, order):
    rng = random.Random(count)
    sizes = [int(rng.lognormvariate(12, 2)) for _ in range(count)]
    if order == "sorted":
        sizes.sort()
    hands = deal([Entry(str(n), size) for n, size in enumerate(sizes)], nodes, sized=True)
    totals = byte_totals(hands)
    assert gap(totals) <= max(min(totals) // 100, max(sizes))
    assert gap([len(hand) for hand in hands]) <= 1


@pytest.mark.parametrize("nodes", [2, 3, 8])
@pytest.mark.parametrize("sized", [False, True])
@pytest.mark.parametrize("period", ["sorted", "N-1", "N", "N+1", "2N", "N*N"])
def test_every_node_sees_every_label(nodes, sized, period):
    periods = {"N-1": nodes - 1, "N": nodes, "N+1": nodes + 1, "2N": 2 * nodes, "N*N": nodes**2}
    classes = periods.get(period, 10)
    labels = [n % classes for n in range(classes * nodes * 40)]
    if period == "sorted":
        labels.sort()
    # Sizes that follow the labels are what can trap a deal that only levels bytes.
    entries = [Entry(f"{label}/{n}", 100 * (1 + label) + (n < 2)) for n, label in enumerate(labels)]
    for hand in deal(entries, nodes, sized=sized):
        seen = Counter(entry.path.partition("/")[0] for entry in hand)
        assert len(seen) == classes
        assert min(seen.values()) >= 15


@pytest.mark.parametrize("sized", [False, True])
def test_the_first_entries_come_at_once(sized):
    selector = Selector(Selection(shard=Shard(2, 4)), Selection().deal(4, sized=sized))
    assert len(selector.feed([Entry(str(n), 1) for n in range(8)])) == 2


@pytest.mark.parametrize("group_by_stem", [False, True])
def test_one_node_reports_each_bad_name(group_by_stem):
    entries = [Entry("a"), Entry("../b"), Entry("c"), Entry("d", problem="absent"), Entry("/e")]
    hands = deal(entries, 3, sized=True, group_by_stem=group_by_stem)
    assert sorted(e.path for hand in hands for e in hand if e.problem) == ["../b", "/e", "d"]


def test_the_deal_never_changes():
    entries = [Entry(chr(ord("a") + n), n**3 % 23) for n in range(26)]

    def spelled(**options):
        return ["".join(entry.path for entry in hand) for hand in deal(entries, 3, **options)]

    assert spelled() == ["afhlmqsxz", "bdijnrtv", "cegkopuwy"]
    assert spelled(sized=True) == ["aeilmrsvz", "bfhjnqtw", "cdgkopuxy"]
    assert spelled(group_by_stem=True) == ["afhlmqsxz", "bdijnrtv", "cegkopuwy"]


@pytest.mark.parametrize(
    ("path", "stem"),
    [
        ("images/a.jpg", "a"),
        ("x.y/a", "a"),
        ("scans/a.nii.gz", "a"),
        ("1.2.840.7.dcm", "1.2.840.7"),
        ("0001.seg.png", "0001"),
        ("0001.0.jpg", "0001"),
        ("cat.17.jpg", "cat.17"),
        ("a.7z", "a"),
        (".hidden", ".hidden"),
        (".gz", ".gz"),
    ],
)
def test_stem(path, stem):
    assert shards.stem(path) == stem


def check_groups(hands):
    per_node = [{shards.stem(entry.path) for entry in hand} for hand in hands]
    assert sum(map(len, per_node)) == len(set().union(*per_node))


@seeded
@given(
    files=st.lists(st.tuples(st.integers(0, 25), st.integers(0, 10**6)), min_size=1, max_size=80),
    nodes=st.integers(2, 5),
    sized=st.booleans(),
)
def test_stems_stay_together_within_one_group_of_even(files, nodes, sized):
    entries = [Entry(f"d{n}/{stem}.e{n}", size) for n, (stem, size) in enumerate(files)]
    hands = deal(entries, nodes, sized=sized, group_by_stem=True)
    check_groups(hands)
    assert gap([len(hand) for hand in hands]) <= max(Counter(stem for stem, _ in files).values())
    if sized:
        largest = max(sum(size for stem, size in files if stem == group) for group, _ in files)
        assert gap(byte_totals(hands)) <= largest


def test_stems_stay_together_past_the_limit_on_groups(monkeypatch):
    monkeypatch.setattr(shards, "MAX_GROUPS", 256)
    entries = [Entry(form % n) for form in ("images/%d.jpg", "masks/%d.png") for n in range(3000)]
    hands = deal(entries, 4, group_by_stem=True)
    check_groups(hands)
    assert gap([len(hand) for hand in hands]) <= 0.05 * 1500

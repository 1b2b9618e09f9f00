import gzip
import hashlib
import io
import json
import random
import struct
import subprocess
import tracemalloc
from pathlib import Path

import pytest

from stager.errors import UsageError
from stager.selection import manifest_format
from stager.selection.entry import Entry
from stager.selection.manifest_file import Manifest
from stager.selection.manifest_format import looks_like_manifest, write_manifest
from stager.selection.selection import Selection, Selector
from stager.selection.shards import Shard

SOURCE = "https://account.blob.core.windows.net/photos/v1"
FIXTURE = Path(__file__).parent / "data" / "version-1.stager"
FIXTURE_ENTRIES = [
    Entry("cam1/a.jpg", 1024, "0x8DC1", "1B2M2Y8AsgTpgAmY7PhCfg=="),
    Entry('cam1/é "😀".jpg', 0, "0x8DC2", version_id="2026-01-02T03:04:05.0000000Z"),
    Entry("labels.csv", 5 << 32, md5="kAFQmDzST7DWlj99KOF/cg==", blob="objects/90/0150"),
]
LINE = b'{"path":"a","size":1,"etag":"e"}\n'


def pinned(count, size=lambda n: 1000 + n * 7919 % 500):
    return [Entry(f"cam{n // 100}/{n}.jpg", size(n), f"0x{n:X}") for n in range(count)]


def written(entries, slice_size=None, source=SOURCE):
    out = io.BytesIO()
    write_manifest(out, source, [entries], slice_size)
    return out.getvalue()


def opened(data):
    return Manifest(io.BytesIO(data), "m.stager")


def read(data, *, spread=False, **selection):
    return [
        e for batch in opened(data).select(Selection(**selection), spread=spread) for e in batch
    ]


def assembled(text=LINE, *, header=(), index=(), columns=(), member=None, index_text=None):
    """A one-slice manifest with sound checksums, made from the documentation alone."""
    fields = {"format": "stager-manifest", "version": 1, "source": SOURCE, "slice_size": 10**9}
    head = gzip.compress(json.dumps(fields | dict(header)).encode() + b"\n")
    body = member or gzip.compress(text, 1)
    slices = {"length": [len(body)], "bytes": [1], "largest": [1]}
    slices |= {"sha256": [hashlib.sha256(body).hexdigest()]} | dict(columns)
    fields = {"digest": hashlib.sha256(text).hexdigest(), "files": 1, "bytes": 1, "slices": slices}
    tail = gzip.compress(index_text or json.dumps(fields | dict(index)).encode() + b"\n", 1)
    extra = struct.pack("<Q", len(head + body)) + hashlib.sha256(head + tail).digest()
    start = bytes.fromhex("1f8b08040000000000ff2c00534d2800")
    return head + body + tail + start + extra + bytes.fromhex("03000000000000000000")


def test_version_1_opens_for_ever():
    data = FIXTURE.read_bytes()
    assert read(data) == FIXTURE_ENTRIES
    digest = "048148479fb9aba73da1d4764c3223de345d4accbf84687b2a6a0263db7c3d00"
    assert opened(data).info == (SOURCE, digest, 3, 1024 + (5 << 32), 2, 2, False)
    assert opened(written(FIXTURE_ENTRIES)).info.digest == digest


def test_the_documented_layout_is_enough_to_write_one():
    assert read(assembled()) == [Entry("a", 1, "e")]
    assert read(assembled(LINE.replace(b"}", b',"later":[1]}'))) == [Entry("a", 1, "e")]


def test_zcat_gives_json_lines():
    data = written(FIXTURE_ENTRIES, 2)
    result = subprocess.run(["gzip", "-dc"], input=data, capture_output=True, check=True)
    header, *lines, index = result.stdout.splitlines(keepends=True)
    assert header.startswith(b'{"format":"stager-manifest","version":1,"source":"https://')
    assert [Entry(**json.loads(line)) for line in lines] == FIXTURE_ENTRIES
    assert json.loads(index)["digest"] == hashlib.sha256(b"".join(lines)).hexdigest()
    assert not result.stderr


@pytest.mark.parametrize("seed", range(25))
def test_round_trip_with_one_digest_for_any_slices_and_batches(seed):
    rng = random.Random(seed)
    entries = [
        Entry(
            f"{n}" + "".join(rng.choices('a é😀"\\\n,{}\u2028\x7f', k=4)),
            rng.choice([0, rng.getrandbits(63)]),
            *rng.choice([('e"', None, "v"), ("e", "m"), (None, "m", None, "objects/é")]),
        )
        for n in range(rng.choice([0, 1, 40]))
    ]
    out, step = io.BytesIO(), rng.randint(1, 9)
    batches = [[], *(entries[n : n + step] for n in range(0, len(entries), step))]
    info = write_manifest(out, "/another/source", batches, rng.randint(1, 12))
    assert read(out.getvalue()) == entries
    assert info == opened(out.getvalue()).info
    assert info.digest == opened(written(entries)).info.digest
    assert (info.files, info.bytes) == (len(entries), sum(entry.size for entry in entries))


def test_every_field_and_the_order_count_in_the_digest():
    a, b = pinned(2)
    changes = {"path": "x", "size": 1, "etag": "x", "md5": "x", "version_id": "x", "blob": "x"}
    lists = [[a, b], [b, a], [a], *([a._replace(**{k: v}), b] for k, v in changes.items())]
    assert len({opened(written(entries)).info.digest for entries in lists}) == len(lists)
    assert written([a._replace(row=9, blob=a.path), b]) == written([a, b])


def test_a_slice_larger_than_a_read():
    rng = random.Random(0)
    entries = [Entry(str(n), n, rng.randbytes(400).hex()) for n in range(5000)]
    data = written(entries, 5000)
    assert len(data) > 2 << 20
    assert read(data) == entries


@pytest.mark.parametrize(
    "entry",
    [
        Entry("x", etag="e"),
        Entry("x", 1),
        Entry("x", 1, "a\r\nb"),
        Entry("x", 1, "e", problem="it is absent"),
        Entry("x", 1, "e" * 70_000),
    ],
)
def test_the_writer_refuses_what_could_not_be_read(entry):
    with pytest.raises(UsageError, match="cannot pin 'x'"):
        written([*pinned(2), entry])


@pytest.mark.parametrize("source", [SOURCE + "?sp=r&sig=hush", "sftp://me:hush@host/x"])
def test_no_secret_is_written(source):
    with pytest.raises(UsageError, match="secret") as caught:
        written([], source=source)
    assert "hush" not in str(caught.value)


def test_slice_limits(monkeypatch):
    monkeypatch.setattr(manifest_format, "MAX_SLICES", 5)
    assert read(written(pinned(10), 2)) == pinned(10)
    for slice_size in (0, 1):
        with pytest.raises(UsageError, match="--slice-size"):
            written(pinned(10), slice_size)


def test_recognition():
    assert looks_like_manifest(written(pinned(5), source="x" * 2000)[:512])
    for other in (b"", b"a.jpg\n", b"\x1f\x8bxx", gzip.compress(b'{"path":"stager-manifest"}')):
        assert not looks_like_manifest(other)


def test_a_newer_version_is_refused_by_name():
    data = gzip.compress(b'{"format":"stager-manifest","version":3}\nlaid out some other way')
    assert looks_like_manifest(data)
    with pytest.raises(UsageError, match=r"m\.stager has format version 3.*Upgrade"):
        opened(data)


def test_any_damage_is_refused_before_the_first_entry():
    data = written(pinned(5), 2)
    text = gzip.decompress(data)
    damaged = [text, gzip.compress(text), gzip.compress(text.replace(b"1.jpg", b"9.jpg"))]
    damaged += [data + b"\0", data + data, data + gzip.compress(LINE), b"x" + data]
    for n in range(len(data)):
        damaged += [data[:n], data[:n] + data[n + 1 :], data[:n] + b"\xa5" + data[n:]]
        damaged += [data[:n] + bytes([data[n] ^ 1 << bit]) + data[n + 1 :] for bit in range(8)]
    for bad in damaged:
        with pytest.raises(UsageError, match=r"m\.stager"):
            next(opened(bad).select(Selection(take=1)))


@pytest.mark.parametrize(
    "text",
    [
        *[b"", b"\n", b"[]\n", b"1\n", b"\xff\n", LINE[:-1], LINE * 2, b"[" * 9000 + b"\n"],
        LINE[:-1] + b"," + LINE,
        *(LINE.replace(b":1", b":" + v) for v in [b"2", b"-1", b"1.0", b"true", b"9" * 5000]),
        *(LINE.replace(b'"a"', v) for v in [b"null", b"5", b'"a","blob":[]']),
        *(LINE.replace(b'"e"', v) for v in [b"null", b"0", b'"e\\r\\nx: y"', b'"e","md5":{}']),
    ],
    ids=lambda text: repr(text[:50]),
)
def test_bad_lines_under_sound_checksums_are_refused(text):
    with pytest.raises(UsageError, match="damaged"):
        read(assembled(text))


@pytest.mark.parametrize("value", [None, True, -1, 0, 1.5, 10**30, "0" * 64, [], {}, [[]], [0, 0]])
def test_bad_index_values_under_sound_checksums_are_refused(value):
    forgeries = [{"index": {key: value}} for key in ("digest", "files", "bytes", "slices")]
    for key in ("length", "bytes", "largest", "sha256"):
        forgeries += [{"columns": {key: value}}, {"columns": {key: [value]}}]
    forgeries += [{"header": {"version": value}}, {"index_text": json.dumps(value).encode()}]
    forgeries += [{"header": {key: [value]}} for key in ("source", "slice_size")]
    for forgery in forgeries:
        with pytest.raises(UsageError):
            read(assembled(**forgery))


def test_mangled_text_under_sound_checksums_raises_only_usage_errors():
    rng = random.Random(0)
    pieces = [
        b"",
        b"\n",
        b"\xff",
        b"\\ud800",
        b"NaN",
        b"1e999",
        *(bytes([c]) for c in b'[]{},:"0-'),
    ]
    index = gzip.decompress(assembled()).splitlines(keepends=True)[-1]
    refusals = 0
    for part, text in [("text", LINE), ("index_text", index)] * 1000:
        at = rng.randrange(len(text))
        mangled = text[:at] + rng.choice(pieces) + text[at + rng.randint(0, 4) :]
        try:
            assert [entry.size for entry in read(assembled(**{part: mangled}))] == [1]
        except UsageError:
            refusals += 1
    assert refusals > 1500


def test_a_slice_is_exactly_one_gzip_member():
    member = gzip.compress(LINE)
    for bad in (member[:-1], member + b"x", member * 2, b"junk"):
        with pytest.raises(UsageError, match="damaged"):
            read(assembled(member=bad))


@pytest.mark.parametrize("part", ["text", "index_text"])
def test_a_bomb_is_refused_in_bounded_memory(part):
    data = assembled(**{part: b"[" + b"{}," * 5_000_000 + b"{}]\n"})
    tracemalloc.start()
    try:
        with pytest.raises(UsageError, match=r"too (long|large)"):
            read(data)
        assert tracemalloc.get_traced_memory()[1] < 64 << 20
    finally:
        tracemalloc.stop()


def test_unsafe_names_come_out_marked():
    entries = [Entry("../a", 1, "e"), Entry("b", 1, "e", blob="../b"), Entry("c", 1, "e")]
    assert [bool(entry.problem) for entry in read(written(entries))] == [True, True, False]


@pytest.mark.parametrize(
    "selection",
    [
        {"take": 33},
        {"sample": 50, "seed": 3},
        {"include": ("cam[12]/",), "shard": Shard(1, 2)},
        {"take": 200, "shard": Shard(0, 2)},
        {"group_by_stem": True, "shard": Shard(0, 2)},
        {"shard": Shard(3, 9)},
    ],
)
def test_selection_means_what_it_means_elsewhere(selection):
    entries = pinned(500)
    wanted = Selection(**selection)
    selector = Selector(wanted, wanted.shard and wanted.deal(wanted.nodes, sized=True))
    expected = selector.feed(entries) + [e for batch in selector.finish() for e in batch]
    data = written(entries, 5)
    assert read(data, **selection) == expected
    assert sorted(read(data, spread=True, **selection)) == sorted(expected)


def test_spread_jumps_about():
    entries = pinned(800)
    spread = read(written(entries, 10), spread=True)
    assert sorted(spread) == sorted(entries)
    assert len({entry.path.partition("/")[0] for entry in spread[:50]}) == 5


@pytest.mark.parametrize("seed", range(24))
def test_shards_are_even_whether_slices_or_entries_are_dealt(seed):
    rng = random.Random(seed)
    size = [
        lambda n: int(rng.lognormvariate(10, 2)),
        lambda n: 10**6 if 200 <= n < 210 else 10,
        lambda n: n,
    ][seed % 3]
    entries = pinned(rng.choice([10, 1600, 2003]), size)
    data, nodes = written(entries, rng.choice([None, 3, 10])), rng.randint(2, 6)
    hands = [read(data, shard=Shard(k, nodes), spread=k % 2 == 0) for k in range(nodes)]
    assert sorted(entry for hand in hands for entry in hand) == sorted(entries)
    counts = [len(hand) for hand in hands]
    totals = [sum(entry.size for entry in hand) for hand in hands]
    assert max(counts) - min(counts) <= max(1, 0.05 * min(counts))
    assert max(totals) - min(totals) <= max(0.05 * min(totals), *(e.size for e in entries))


def test_a_node_needs_only_its_own_slices():
    data = bytearray(written(pinned(2000), 10))
    hands = [read(data, shard=Shard(k, 4)) for k in range(4)]
    assert all(len({e.path.partition("/")[0] for e in hand}) == 20 for hand in hands)
    data[len(data) // 3] ^= 1
    refusals = 0
    for k in range(4):
        try:
            assert read(data, shard=Shard(k, 4)) == hands[k]
        except UsageError:
            refusals += 1
    assert refusals == 1

"""The files in version1/ were written by the first release. They must open for ever."""

import contextlib
import hashlib
import json
import os
import sqlite3
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stager.destination.folder import Folder
from stager.destination.journal import JournalWriter, read_records
from stager.destination.state import State
from stager.errors import StagerError
from stager.staging.assembly import Partial
from tests.harness import tree
from tests.harness.folders import ANOTHER_BOOT, assert_staged, gets, this_boot

STORED = {
    f".stager-{path.name}": path.read_bytes()
    for path in sorted(Path(__file__).with_name("version1").iterdir())
}
RANGES = next(name for name in STORED if name.endswith(".ranges"))
ORIGIN = json.loads(STORED[RANGES].splitlines()[0])["origin"]
SOURCE = "http://127.0.0.1:18431/simulated/data/"  # the records hold its hash
WRITTEN_AT = 1_700_000_000_123_456_789
SMALL = ["in state/é 1.txt", "unchecked.txt", "flushed.txt", "unflushed.txt"]
BLOBS = {name: name.encode() for name in SMALL} | {"large": b"a" * 1000 + b"b" * 1000 + b"c" * 1000}


@pytest.fixture
def old(dest):
    (dest / "in state").mkdir(parents=True)
    (dest / ".stager-lock").touch()
    os.utime(dest / ".stager-lock", (0, 0))  # it is made before any file lands
    for name in SMALL:
        (dest / name).write_bytes(BLOBS[name])
        os.utime(dest / name, ns=(WRITTEN_AT, WRITTEN_AT))
    for name, content in STORED.items():
        (dest / name).write_bytes(content)
    (dest / RANGES).write_bytes(STORED[RANGES].replace(ANOTHER_BOOT, this_boot()))
    (dest / RANGES).with_suffix("").write_bytes(BLOBS["large"].replace(b"b", b"\0"))
    return dest


def serve(sim):
    for number, (name, data) in enumerate(BLOBS.items(), 1):
        blob = sim.put(name, data)
        blob.tick = number  # from which its ETag is made
        blob.modified = WRITTEN_AT // 10**9 - 60  # only a file newer than its blob is adopted
    return sim


def origin(url):
    return hashlib.blake2b(url.encode(), digest_size=8).hexdigest().encode()


def test_a_version_1_destination_is_resumed(stager, sim, old):
    here = SOURCE.replace("18431", str(sim.port))
    for path in map(old.joinpath, STORED):
        path.write_bytes(path.read_bytes().replace(origin(SOURCE), origin(here)))
    report = stager("download", serve(sim).url(), old, "--json").json
    assert report["adopted"] == 2  # unchecked.txt and unflushed.txt are hashed, not believed
    assert {name: gets(sim, name) for name in BLOBS if gets(sim, name)} == {"large": [1000]}
    assert_staged(old, BLOBS)


def test_a_dry_run_spares_what_version_1_may_have_adopted(stager, sim, old):
    os.utime(old / ".stager-lock")  # so the files are older
    command = "download", serve(sim).url(), old, "--include", "large", "--prune", "--json"
    assert stager(*command, "--dry-run").json["pruned"] == stager(*command).json["pruned"] < 4


@pytest.mark.parametrize("name", [".stager-journal", ".stager-state", ".stager-ready", RANGES])
def test_a_newer_version_is_refused_by_name_and_left_alone(stager, sim, old, name):
    path = old / name
    if name == ".stager-state":
        with contextlib.closing(sqlite3.connect(path)) as database:
            database.execute("PRAGMA user_version = 7")
    elif name == ".stager-journal":
        path.write_bytes(STORED[name].replace(b"stager-journal 1", b"stager-journal 7"))
    else:
        path.write_text('{"version": 7}\n')
    before = path.read_bytes()
    result = stager("download", serve(sim).url(), old, code=2)
    assert f"{name} has format version 7" in result.stderr
    assert path.read_bytes() == before
    assert tree(old).items() <= BLOBS.items()


def test_damaged_state_costs_only_a_fresh_download(stager, sim, old):
    for name in [*STORED, ".stager-ready"]:
        (old / name).write_bytes(b"\xff\0 not what it should be \n" * 100)
    stager("download", serve(sim).url(), old)
    assert_staged(old, BLOBS)


@settings(max_examples=60)
@given(
    name=st.sampled_from(list(STORED)),
    edits=st.lists(
        st.tuples(st.floats(0, 1), st.integers(0, 3), st.binary(max_size=3)), max_size=4
    ),
)
def test_no_damage_gets_past_the_readers_as_a_crash(tmp_path_factory, name, edits):
    dest = tmp_path_factory.mktemp("damaged")
    content = STORED[name].replace(ANOTHER_BOOT, this_boot() if name == RANGES else ANOTHER_BOOT)
    for share, cut, put in edits:
        at = int(share * len(content))
        content = content[:at] + put + content[at + cut :]
    (dest / name).write_bytes(content)
    (dest / RANGES).with_suffix("").write_bytes(bytes(3000))
    with (
        contextlib.closing(Folder(dest)) as folder,
        contextlib.closing(State(folder)) as state,
        contextlib.suppress(StagerError),
    ):
        state.load()
        assert all(path == record.path for path, record in state.look_up(SMALL).items())
        if partial := Partial.resume(folder, "large", ORIGIN):
            assert all(0 <= start < end <= 3000 for start, end in partial.done.items())


def test_a_record_survives_the_item_that_a_full_disk_cut_short_before_it(tmp_path):
    record = "a", 1, 2, "origin", "etag", "", 2, 3, 1
    with contextlib.closing(Folder(str(tmp_path))) as folder:
        with contextlib.closing(JournalWriter(folder)) as journal:
            with (tmp_path / ".stager-journal").open("ab") as other_process:
                other_process.write(b"5\t6\tori")
            journal.add([record])
        assert [each[:9] for each in read_records(folder)] == [record]

"""A list picks from a manifest."""

import io
import random

import pytest

from stager.selection.entry import Entry
from stager.selection.manifest_file import Manifest
from stager.selection.manifest_format import write_manifest
from stager.selection.scratch import Deduper
from stager.sources import name_lists
from stager.sources.failures import NOT_IN_MANIFEST


@pytest.mark.parametrize("count", [99, 4500])
def test_names_keep_their_order_and_rows(count):
    pinned = {f"é/{n}": Entry(f"é/{n}", n, f"0x{n}") for n in range(count)}
    file = io.BytesIO()
    write_manifest(file, "https://account.blob.core.windows.net/c", [list(pinned.values())])
    draw = random.Random(count).randrange
    listed = [Entry(f"é/{draw(2 * count)}", row=row) for row in range(1, count + 1)]
    expected = {}
    for name in listed:
        absent = name._replace(problem=NOT_IN_MANIFEST)
        expected.setdefault(name.path, pinned.get(name.path, absent)._replace(row=name.row))

    batches = (listed[start : start + 70] for start in range(0, count, 70))
    picked, deduper = name_lists.PickedNames(batches, Manifest(file, "m")), Deduper()
    firsts = [entry for batch in picked.batches() for entry in deduper.feed(batch)]
    assert firsts == list(expected.values())

"""Kinds of blob that other tools leave in a container."""

import json
import random

import pytest

from stager.units import MIB
from tests.harness import tree
from tests.harness.folders import assert_staged, failures, write_list


@pytest.mark.parametrize("listed", [True, False])
def test_a_stored_link_is_reported_and_never_passes_for_the_file(stager, sim, dest, listed):
    sim.put("real.jpg", b"photo")
    sim.put("link.jpg", b"real.jpg", metadata={"is_symlink": "true"})
    names = write_list(dest.with_name("list"), ["real.jpg", "link.jpg"])
    stager("download", sim.url(), dest, *([] if listed else ["--files", names]), code=1)
    assert (tree(dest), failures(dest)) == ({"real.jpg": b"photo"}, {"link.jpg": "bad_name"})
    assert "symbolic link" in json.loads((dest / ".stager-failures.jsonl").read_text())["detail"]
    assert "symbolic link" in stager("cat", sim.url(), "link.jpg", code=1).stderr


def test_an_append_blob_that_keeps_growing_arrives_as_it_was_at_one_moment(stager, sim, dest):
    versions = [random.Random(0).randbytes(17 * MIB)]

    def append(_request):
        versions.append(versions[-1] + b"one more line\n")
        sim.put("log", versions[-1], md5=False)

    sim.put("log", versions[0], md5=False)
    sim.fail("log", callback=append, headers={"x-ms-blob-type": "AppendBlob"})
    stager("download", sim.url(), dest)
    assert_staged(dest, {"log": versions[-1]})

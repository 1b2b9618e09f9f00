"""A few rounds of what `python -m bench.soak` plays by the thousand."""

import pytest

from tests.harness.chaos import play


@pytest.mark.parametrize(
    ("seed", "kind"), list(enumerate(["listing", "list", "manifest", "packs", "tar"]))
)
def test_no_wrong_byte_and_no_false_marker_whatever_happens(seed, kind, tmp_path):
    assert play(seed, tmp_path, kind)["faults"]

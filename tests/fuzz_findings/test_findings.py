"""Inputs that once broke a reader, in folders named after the targets of bench/fuzz.py."""

from pathlib import Path

import pytest

from tests.harness.fuzz_targets import TARGETS

FINDINGS = sorted(path for name in TARGETS for path in Path(__file__).parent.glob(f"{name}/*"))


@pytest.mark.parametrize("path", FINDINGS, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_a_finding_stays_fixed(path, tmp_path):
    read, _ = TARGETS[path.parent.name]
    read(path.read_bytes(), tmp_path)


@pytest.mark.parametrize("name", TARGETS)
def test_each_target_takes_its_seeds(name, tmp_path):
    read, seeds = TARGETS[name]
    for seed in seeds():
        read(seed, tmp_path)

"""Uploading to the simulator."""

import pytest

import stager as library


@pytest.fixture
def upload(sim):
    def run(folder, permissions="rwl", **options):
        return library.upload(folder, sim.url(permissions=permissions), **options)

    return run

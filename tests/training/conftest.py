import pytest

from tests.training.data import PHOTOS


@pytest.fixture
def photos(simulate):
    return simulate(PHOTOS)

import pytest

from tests.chaos.callers import calling


@pytest.fixture
def callers():
    with calling() as callers:
        yield callers

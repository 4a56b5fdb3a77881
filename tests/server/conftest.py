import pytest

from tests.server.drivers import DRIVERS, OF_1_0


@pytest.fixture(params=DRIVERS)
def connect(request):
    return DRIVERS[request.param]


@pytest.fixture(params=OF_1_0)
def connect_1_0(request):
    return DRIVERS[request.param]

from functools import partial

import pytest

from tests import support
from tests.server.drivers import DRIVERS
from tests.server.grpc_driver import Grpc
from tests.server.mounting import serve_mounted

# Each way to an agent: its driver, and what `served` starts in place of a plain `serve`.
WAYS = {
    **{name: (driver, support.serve) for name, driver in DRIVERS.items()},
    "grpc": (Grpc.open, partial(support.serve, grpc_port=0)),
    **{f"asgi-{name}": (driver, serve_mounted) for name, driver in DRIVERS.items()},
}


def way(request, monkeypatch):
    driver, serve = WAYS[request.param]
    monkeypatch.setattr(support, "serve", serve)
    connect = partial(driver)
    connect.binding = request.param.removeprefix("asgi-")
    return connect


def connecting(condition):
    @pytest.fixture(params=[name for name in WAYS if condition(name)])
    def fixture(request, monkeypatch):
        return way(request, monkeypatch)

    return fixture


connect = connecting(lambda name: True)
# Protocol 0.3 has neither listing nor tenants.
connect_1_0 = connecting(lambda name: "0.3" not in name)
connect_http = connecting(lambda name: name != "grpc")
connect_unmounted = connecting(lambda name: "asgi" not in name)

from functools import partial
from types import SimpleNamespace

import pytest
import trio

from tests import support
from tests.client import mocks


@pytest.fixture(autouse=True)
def grpc_where_it_is_asked_for(request, monkeypatch):
    """`served` listens for gRPC too in each test that has "grpc" as a parameter."""
    if "grpc" in getattr(request.node, "callspec", SimpleNamespace(params={})).params.values():
        monkeypatch.setattr(support, "serve", partial(support.serve, grpc_port=0))


@pytest.fixture
def virtual_network(autojump_clock, monkeypatch):
    """Virtual time, on which the listeners of `mocks` are reached through socket pairs and not by TCP."""
    monkeypatch.setattr(trio, "open_tcp_stream", mocks.open_virtual_stream)
    return autojump_clock  # pytest-trio takes the clock from a test's own arguments

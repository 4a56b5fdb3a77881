import pytest
import trio

from tests.client import mocks


@pytest.fixture
def virtual_network(autojump_clock, monkeypatch):
    """Virtual time, on which the listeners of `mocks` are reached through socket pairs and not by TCP."""
    monkeypatch.setattr(trio, "open_tcp_stream", mocks.open_virtual_stream)
    return autojump_clock  # pytest-trio takes the clock from a test's own arguments

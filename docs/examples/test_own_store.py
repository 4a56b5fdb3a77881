"""Checks a store against the contract: pytest test_own_store.py"""

import pytest

from a2a_actors import MemoryStore
from a2a_actors.testing import StoreContract


class TestMyStore(StoreContract):
    @pytest.fixture
    def store(self):
        return MemoryStore()  # yours goes here

import os
import subprocess
import sys
from pathlib import Path

import pytest

from a2a_actors.limits import HandlerLimits
from a2a_actors.stores.memory import MemoryStore
from a2a_actors.stores.urls import open_store
from a2a_actors.testing.store_contract import StoreContract


class TestMemory(StoreContract):
    @pytest.fixture
    def store(self):
        return MemoryStore(shared=True)


class TestSql(StoreContract):
    @pytest.fixture
    async def store(self, sql_url):
        async with open_store(sql_url, HandlerLimits(store_timeout=30)) as store:
            yield store


class TestBehindPgBouncer(StoreContract):
    @pytest.fixture
    async def store(self, postgres_url, postgres_cluster):
        with postgres_cluster.pooled(postgres_url, sessions=3) as url:
            async with open_store(url, HandlerLimits(store_timeout=30)) as store:
                yield store


def test_the_contract_imports_without_pytest_or_psycopg():
    script = (
        "import sys; sys.modules.update(pytest=None, psycopg=None); import a2a_actors.testing.store_contract"
    )
    subprocess.run([sys.executable, "-c", script], check=True, timeout=60)


def test_the_manuals_example_runs_without_any_pytest_settings():
    example = Path(__file__).parents[2] / "docs" / "examples" / "test_own_store.py"
    command = [sys.executable, "-m", "pytest", "-c", os.devnull, "-p", "no:cacheprovider", example]
    subprocess.run(command, check=True, timeout=120)

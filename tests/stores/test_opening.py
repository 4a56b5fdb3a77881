import socket
import sys
import traceback
from contextlib import suppress

import pytest
import trio

from a2a_actors import Agent, open_runtime
from a2a_actors.protocol.errors import ConfigError
from a2a_actors.stores.memory import MemoryStore
from a2a_actors.stores.sql import schema
from a2a_actors.testing.store_contract.helpers import apply, create, listed
from tests.stores.helpers import opened, together


async def refusal(url, **options):
    with pytest.raises(ConfigError) as caught:
        async with opened(url, **options):
            pass
    return "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize(
    "url", ["", "tasks.db", "mysql://u:hunter2@127.0.0.1/d", "postgresql+psycopg://u:hunter2@127.0.0.1/d"]
)
async def test_an_unknown_store_is_shown_the_known_ones(url):
    text = await refusal(url)
    assert "must be 'memory', sqlite:///PATH" in text
    assert "hunter2" not in text


@pytest.mark.parametrize(
    "url",
    ["sqlite://tasks.db", "sqlite:tasks.db", "sqlite:///", "sqlite:///:memory:", "sqlite:///a.db?mode=ro"],
)
async def test_a_misshapen_sqlite_url(url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "A SQLite store is sqlite:///relative" in await refusal(url)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    "form", ["u:hunter2@{}/d", "u:a@hunter2@{}/d", "u:hunter2/a@{}/d", "u:hunter2%zz@{}/d"]
)
async def test_a_postgres_password_is_never_repeated(form):
    pytest.importorskip("psycopg")
    with socket.socket() as closed_port:
        closed_port.bind(("127.0.0.1", 0))
        text = await refusal("postgres://" + form.format(f"127.0.0.1:{closed_port.getsockname()[1]}"))
    assert "PostgreSQL store cannot be opened" in text or "write @ as %40" in text
    assert "hunter2" not in text


async def test_postgres_without_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "psycopg", None)
    monkeypatch.delitem(sys.modules, "a2a_actors.stores.sql.postgres", raising=False)
    assert 'pip install ".[postgres]"' in await refusal("postgresql://127.0.0.1/d")


@pytest.mark.parametrize("retention", [0, -1, float("nan"), "60", True])
async def test_a_bad_retention(sqlite_url, retention):
    assert "retention must be a number" in await refusal(sqlite_url, retention=retention)


async def test_memory_has_no_retention():
    assert "retention needs a SQLite or PostgreSQL store" in await refusal("memory", retention=60)
    async with opened(" Memory\n") as store:
        assert isinstance(store, MemoryStore)


async def test_an_error_in_the_block_comes_out_as_it_is(sql_url):
    with pytest.raises(KeyError), trio.CancelScope() as scope:
        async with opened(sql_url, retention=60):
            scope.cancel()
            raise KeyError


async def test_replicas_may_start_together_and_migrate_once(sql_url, monkeypatch):
    async def start(name):
        async with opened(sql_url) as store:
            await apply(store, create(name))

    await together(start, "abcd")
    step = ("ALTER TABLE a2a_tasks ADD COLUMN later BLOB", "UPDATE a2a_counts SET failed = failed + 100")
    monkeypatch.setattr(schema, "MIGRATIONS", (*schema.MIGRATIONS, step))
    await together(start, "efgh")
    async with opened(sql_url) as store:
        assert await listed(store) == (list("hgfedcba"), 108)
    monkeypatch.undo()
    assert f"has store format {len(schema.MIGRATIONS) + 1}, and this release" in await refusal(sql_url)


async def test_a_migration_that_fails_leaves_the_old_format(sql_url, monkeypatch):
    async with opened(sql_url) as store:
        await apply(store, create("a"))
    monkeypatch.setattr(schema, "MIGRATIONS", (*schema.MIGRATIONS, ("DELETE FROM a2a_tasks", "NOT SQL")))
    assert "cannot be opened" in await refusal(sql_url)
    monkeypatch.undo()
    async with opened(sql_url) as store:
        assert await listed(store) == (["a"], 1)


def named(name):
    async def answer(turn):
        return name

    return Agent(answer, name=name, description="Says its name")


async def test_a_store_refuses_another_agent_until_it_is_renamed(sql_url):
    async with opened(sql_url):  # claims nothing
        pass
    async with open_runtime(named("C++ helper"), store=sql_url) as runtime:
        task = await runtime.send("hello")
    with pytest.raises(ConfigError, match=r"'C\+\+ helper'.*--store.*admin rename-agent 'C# helper' --store"):
        async with open_runtime(named("C# helper"), store=sql_url):
            pass
    async with opened(sql_url) as store:
        assert await store.rename_agent("C# helper") == "C++ helper"
    async with open_runtime(named("C# helper"), store=sql_url) as runtime:
        assert await runtime.get(task.id) == task


async def test_one_of_several_agents_that_start_together_gets_the_store(sql_url):
    admitted = []

    async def start(name):
        with suppress(ConfigError):
            async with open_runtime(named(name), store=sql_url):
                admitted.append(name)

    await together(start, "abcd")
    assert len(admitted) == 1


async def test_a_memory_store_refuses_another_agent():
    store = MemoryStore(shared=True)
    async with open_runtime(named("a"), store=store), open_runtime(named("a"), store=store):
        with pytest.raises(ConfigError, match="belongs to the agent 'a'"):
            async with open_runtime(named("b"), store=store):
                pass

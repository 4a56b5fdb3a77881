"""A large value of the log is read apart from its task's row, and never as hex."""

import tracemalloc

import pytest

from a2a_actors.protocol.lifecycle import Phase
from a2a_actors.protocol.log import ChunkEntry, StatusEntry
from a2a_actors.protocol.types import TaskState
from a2a_actors.stores.contract import TaskQuery
from a2a_actors.stores.sql import reads
from a2a_actors.stores.sql.connection import Write
from a2a_actors.testing.store_contract.helpers import SCOPE, apply, chunk, create, listed, load, output
from tests.stores.helpers import opened

LARGE = b"x" * 100_000


@pytest.mark.parametrize("place", ["chunk", "status", "memory"])
async def test_reading_a_large_value_takes_one_spare_copy(sql_url, place):
    value = bytes(8_000_000)
    changes = {
        "chunk": {"entries": (ChunkEntry(b'"a"', value),)},
        "status": {"entries": (StatusEntry(TaskState.SUBMITTED, 1, received=value),)},
        "memory": {"memory": value},
    }
    async with opened(sql_url) as store:
        await apply(store, create("a", **changes[place]))
        tracemalloc.start()
        try:
            await load(store, "a")
            await store.context(SCOPE, "context")
            _, peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
    assert len(value) < peak < 2.5 * len(value)


async def test_large_and_small_values_of_several_tasks_keep_their_places(sql_url):
    logs = {}
    async with opened(sql_url) as store:
        for name in ("a", "b@c, d"):
            large = ChunkEntry(b'"a"', LARGE + name.encode())
            status = StatusEntry(TaskState.WORKING, 1, LARGE + name.encode())
            first = create(name, Phase.RUNNING)
            await apply(store, first)
            logs[name] = first.entries
            for entries in ((large,), (chunk(1),), (status, chunk(2)), (chunk(3), status, large), (large,)):
                await apply(store, await output(store, name, entries))
                logs[name] += entries
        for after in range(10):
            tasks = await store.load([(name, after) for name in logs])
            assert [task.entries for task in tasks] == [log[after:] for log in logs.values()]
        page = await store.list(TaskQuery(scope=SCOPE, limit=2, with_chunks=True))
        assert {task.task_id: task.entries for task in page.tasks} == logs


async def test_a_task_deleted_between_the_two_queries_is_missing(sql_url, monkeypatch):
    def after_deletion(db, rows):
        for row in rows:
            if "old" in row:
                db.begin((), ())
                db.commit([Write(f"DELETE FROM {where} = 'old'", [()]) for where in places])
        return read_logs(db, rows)

    places, read_logs = ("a2a_tasks WHERE key", "a2a_log WHERE task"), reads.Logs
    monkeypatch.setattr(reads, "Logs", after_deletion)
    old = create("old", entries=(StatusEntry(TaskState.SUBMITTED, 1, received=LARGE),))
    async with opened(sql_url) as store:
        await apply(store, old, create("new"))
        assert [task and task.task_id for task in await store.load([("old", 0), ("new", 0)])] == [None, "new"]
        await apply(store, old)
        assert (await listed(store))[0] == ["new"]

"""A file of each format, made by write_format.py. Once released, one is never replaced."""

import shutil
from pathlib import Path

import pytest

from a2a_actors import TaskState, open_runtime
from a2a_actors.stores.sql.schema import MIGRATIONS
from tests.stores.helpers import opened
from tests.stores.trips import agent


@pytest.mark.parametrize("number", range(1, len(MIGRATIONS) + 1))
async def test_the_tasks_of_every_format_go_on(number, sqlite_path, sqlite_url):
    shutil.copyfile(Path(__file__).parent / "formats" / f"{number}.sqlite3", sqlite_path)
    async with opened(sqlite_url) as store, open_runtime(agent, store=store) as host:
        runtime = host.acting_as("zoë", tenant="acme")
        [finished] = (await runtime.list(context_id="finished")).tasks
        [parked] = (await runtime.list(context_id="parked")).tasks
        busy = (await runtime.list(context_id="busy")).tasks
        queued, running = sorted(busy, key=lambda task: task.history[0].text)

        again = await runtime.send("spell Oslo", context_id="finished", idempotency_key="once")
        assert (again.id, again.text) == (finished.id, "Oslo")
        assert (await runtime.send("count", context_id="finished")).text == "turn 2"
        [config] = await store.push_configs(finished.id)
        assert (config.id, b"https://hooks.invalid/trips" in config.config) == ("hook", True)

        assert (await runtime.send("Monday", task_id=parked.id)).text == "Zürich on Monday"
        assert (await runtime.wait(queued.id, max_wait=30)).text == "turn 1"
        interrupted = await runtime.get(running.id)
        assert interrupted.status.state is TaskState.FAILED
        assert interrupted.artifacts[0].parts[0].text == "Rome"
        assert (await runtime.list(state=TaskState.COMPLETED)).total_size == 4

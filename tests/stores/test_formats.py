"""A file of each format, made by write_format.py. Once released, one is never replaced."""

import shutil
from pathlib import Path

import pytest

from a2a_actors import TaskState, open_runtime
from tests.stores.helpers import Webhooks
from tests.stores.trips import agent
from tests.support import eventually


@pytest.mark.parametrize("number", [1])
async def test_the_tasks_of_every_format_go_on(number, sqlite_path, sqlite_url):
    shutil.copyfile(Path(__file__).parent / "formats" / f"{number}.sqlite3", sqlite_path)
    webhooks = Webhooks()

    def has_heard(task, state):
        return any(task.id.encode() in r.body and state in r.body for r in webhooks.requests)

    async with open_runtime(agent, store=sqlite_url, push_sender=webhooks) as host:
        runtime = host.acting_as("zoë", tenant="acme")
        [finished] = (await runtime.list(context_id="finished")).tasks
        [parked] = (await runtime.list(context_id="parked")).tasks
        busy = (await runtime.list(context_id="busy")).tasks
        queued, running = sorted(busy, key=lambda task: task.history[0].text)

        again = await runtime.send("spell Oslo", context_id="finished", idempotency_key="once")
        assert (again.id, again.text) == (finished.id, "Oslo")
        assert (await runtime.send("count", context_id="finished")).text == "turn 2"

        assert (await runtime.send("Monday", task_id=parked.id)).text == "Zürich on Monday"
        assert (await runtime.wait(queued.id, max_wait=30)).text == "turn 1"
        interrupted = await runtime.get(running.id)
        assert interrupted.status.state is TaskState.FAILED
        assert interrupted.artifacts[0].parts[0].text == "Rome"
        assert (await runtime.list(state=TaskState.COMPLETED)).total_size == 4

        [unheard] = (await runtime.list(context_id="unheard")).tasks
        await eventually(lambda: has_heard(unheard, b"CANCELED") and has_heard(parked, b"COMPLETED"))
        for request in webhooks.requests:
            assert request.url == "https://hooks.invalid/trips"
            assert {("X-A2A-Notification-Token", "token"), ("Authorization", "Bearer secret")} <= {
                *request.headers
            }

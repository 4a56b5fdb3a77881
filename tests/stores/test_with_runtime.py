import pytest
import trio

from a2a_actors import TaskNotFound, TaskState, open_runtime
from tests.stores.helpers import eventually
from tests.stores.trips import agent


async def test_a_conversation_goes_on_after_a_restart(sql_url):
    async with open_runtime(agent, store=sql_url) as runtime:
        spelled = await runtime.send(f"spell {'abc' * 1000}", context_id="\0")
        parked = await runtime.send("book Oslo", context_id="\0")
    async with open_runtime(agent, store=sql_url) as runtime:
        assert await runtime.get(spelled.id) == spelled
        assert (await runtime.send("Monday", task_id=parked.id)).text == "Oslo on Monday"
        assert (await runtime.send("count", context_id="\0")).text == "turn 3"


async def test_replicas_take_turns_and_cancel_for_each_other(sql_url):
    async with open_runtime(agent, store=sql_url) as one, open_runtime(agent, store=sql_url) as other:
        stuck = await one.send("spell Rome slowly", context_id="shared", wait=False)
        behind = await other.send("count", context_id="shared", wait=False)
        assert (await one.get(behind.id)).status.state is TaskState.SUBMITTED
        await other.cancel(stuck.id)
        assert (await one.wait(behind.id, max_wait=30)).text == "turn 1"
        assert (await one.wait(stuck.id, max_wait=30)).status.state is TaskState.CANCELED


async def test_a_task_past_its_retention_is_not_found(sql_url):
    async def is_gone():
        return not (await runtime.list()).total_size

    async with open_runtime(agent, store=sql_url, retention=0.05) as runtime:
        with trio.fail_after(30):
            task = await runtime.send("count")
        await eventually(is_gone)
        with pytest.raises(TaskNotFound):
            await runtime.get(task.id)

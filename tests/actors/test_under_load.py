"""Costs that must not grow with the load: calls to the store, and what stays in memory."""

import trio

from a2a_actors import TaskPushNotificationConfig
from tests.actors.helpers import FaultyStore, actors, counted, virtual_wall_clock
from tests.support import running


async def test_reads_that_come_together_share_a_call(autojump_clock):
    store = FaultyStore()
    async with running(store=store) as runtime:
        tasks = [await runtime.send(f"echo {number}") for number in range(50)]
        store.calls.clear()

        async def check(task):
            assert await runtime.get(task.id) == task

        async with trio.open_nursery() as nursery:
            for task in tasks:
                nursery.start_soon(check, task)
        assert store.calls.count("load") <= 2


async def test_an_answer_does_not_read_a_long_history_again(autojump_clock):
    store = FaultyStore()
    load, read = store.inner.load, []

    async def counting(wanted):
        tasks = await load(wanted)
        read.extend(entry for task in tasks for entry in task.entries)
        return tasks

    store.inner.load = counting
    async with running(store=store) as runtime:
        task = await runtime.send("ask " + "x" * 100_000)
        for _ in range(5):
            await runtime.send("ask", task_id=task.id)
    assert not read


async def test_large_idle_tasks_share_room_for_one_max_task_size(autojump_clock):
    async with running(store=FaultyStore(), limits={"max_task_size": 350_000}) as runtime:
        await runtime.send("ask")
        first, *_ = [await runtime.send("ask " + "x" * 100_000) for _ in range(8)]
        await trio.sleep(1)
        assert actors(runtime, "task") == 1 + 3
        assert (await runtime.send("echo still here", task_id=first.id)).text == "still here"


class Silent:
    async def send(self, request):
        await trio.sleep_forever()


async def test_dead_webhooks_that_outnumber_their_slots_leave_memory(autojump_clock):
    limits = {
        "max_push_connections_per_host": 2,
        "push_delivery_timeout": 20,
        "subscribe_reattach_interval": 9,
    }
    options = {"push_sender": Silent(), "wall_clock": virtual_wall_clock, "limits": limits}
    async with running(store=FaultyStore(), **options) as runtime:
        for _ in range(30):
            await runtime.send("quit", push=TaskPushNotificationConfig(url="https://hooks.test/"))
        await trio.sleep(200)
        resident = []
        for _ in range(20):
            await trio.sleep(10)
            resident.append(actors(runtime, "push"))
        assert counted(runtime, "push.skipped")
        assert sum(resident) / len(resident) < 12

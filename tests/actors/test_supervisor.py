"""The supervisor restarts its children, and each of its four deadlines is the one that is enforced."""

import httpx2
import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from a2a_actors import HandlerLimits, InternalError, MemoryStore, TaskPushNotificationConfig, TaskState
from a2a_actors.actors.directory import Directory
from tests.actors.helpers import FaultyStore, collect, counted
from tests.support import eventually, open_runtime, probe, running, served

CHILDREN = (
    "scheduler",
    "timers",
    "reattach poll",
    "lease renewal",
    "due sweep",
    "change listener",
    "file sweep",
)


def child(runtime, name):
    return next(each for each in runtime.service.supervisor.children() if each.name == name)


def deadline(runtime, limit):
    (found,) = [each for each in runtime.service.supervisor.deadlines() if each.limit == limit]
    return found


@pytest.mark.parametrize("name", CHILDREN)
async def test_a_child_that_is_killed_is_restarted_and_does_its_work(autojump_clock, name):
    database = MemoryStore(shared=True)
    link = FaultyStore(database)
    async with (
        running(store=link) as other,
        open_runtime(probe, store=FaultyStore(database), limits=HandlerLimits(turn_timeout=70)) as runtime,
    ):
        own = await runtime.send("sleep 60000", wait=False)
        watched = await other.send("sleep 2000", wait=False)
        orphan = await other.send("sleep 9000", wait=False)
        assert {each.name for each in runtime.service.supervisor.children()} == set(CHILDREN)

        child(runtime, name).scope.cancel()
        await trio.sleep(0.1)
        assert (child(runtime, name).restarts, counted(runtime, "errors.crash")) == (1, 1)

        with trio.fail_after(3):  # the poll
            assert (await runtime.wait(watched.id)).state is TaskState.COMPLETED
        assert (await other.wait(own.id)).state is TaskState.COMPLETED  # the renewal
        assert (await runtime.get(orphan.id)).state is TaskState.COMPLETED
        orphan = await other.send("sleep 9000", wait=False)
        link.fault = "down"
        await trio.sleep(15)  # the sweep
        assert (await runtime.get(orphan.id)).state is TaskState.FAILED
        assert "turn_timeout" in (await runtime.send("sleep 1e9")).text  # the timers
        assert await runtime.service.why_not_ready() == ""
        link.fault = None


@pytest.mark.parametrize("name", CHILDREN)
async def test_readiness_fails_past_a_childs_budget_and_returns_once_it_runs(autojump_clock, name):
    async with open_runtime(probe, store=MemoryStore(shared=True)) as runtime:
        for _ in range(6):
            await trio.sleep(1)
            assert await runtime.service.why_not_ready() == ""
            child(runtime, name).scope.cancel()
        await trio.sleep(1)
        assert await runtime.service.why_not_ready() == f"the runtime's {name} keeps crashing"
        await trio.sleep(60)
        assert await runtime.service.why_not_ready() == ""


async def test_a_directory_that_keeps_crashing_answers_its_callers_and_fails_readiness(
    autojump_clock, monkeypatch
):
    async with open_runtime(probe) as runtime:
        with monkeypatch.context() as patch:
            patch.setattr(Directory, "_start", lambda *_: 1 / 0)
            for _ in range(6):
                with pytest.raises(InternalError):
                    await runtime.send("echo a")
        assert "directory" in await runtime.service.why_not_ready()
        assert (await runtime.send("echo a")).text == "a"


@pytest.mark.parametrize("malformed", [None, [], ["not a mark"]])
async def test_one_malformed_reply_to_a_poll_does_not_end_polling(autojump_clock, malformed):
    database = MemoryStore(shared=True)
    link = FaultyStore(database)

    async def marks_once(task_ids):
        del link.marks
        return malformed

    async with running(store=database) as other, open_runtime(probe, store=link) as runtime:
        task = await other.send("sleep 2000", wait=False)
        link.marks = marks_once
        with trio.fail_after(3):
            await runtime.wait(task.id)
        assert child(runtime, "reattach poll").restarts == 1


async def test_readyz_fails_while_the_poll_keeps_dying():
    async def malformed(task_ids):
        return None

    store = FaultyStore()
    store.marks = malformed
    with pytest.raises(AssertionError, match=r"errors\.crash"):  # from the check that a runtime ends clean
        async with (
            served(store=store, limits={"subscribe_reattach_interval": 0.01}) as (runtime, url),
            httpx2.AsyncClient() as http,
        ):
            await runtime.send("sleep 60000", wait=False)
            await eventually(runtime.service.supervisor.failing_children)
            reply = await http.get(f"{url}/readyz")
    assert (reply.status_code, reply.text.strip()) == (503, "the runtime's reattach poll keeps crashing")


# Each of these moves the listed deadline. Code that kept its own time would not notice, and fail the test.


async def test_the_drain_timeout_is_the_supervisors(autojump_clock):
    async def behaviour(turn):
        turn.nursery.start_soon(trio.sleep_forever)

    async with running(behaviour) as runtime:
        task = await runtime.send("go", wait=False)
        await wait_all_tasks_blocked()
        drain = deadline(runtime, "executor_drain_timeout")
        assert (drain.subject, drain.scope.deadline) == (task.id, 5)
        drain.scope.deadline = 100
        await runtime.wait(task.id)
        assert trio.current_time() == 100


async def test_the_idle_limit_is_the_supervisors(autojump_clock):
    async with running() as runtime:
        task = await runtime.send("ask")
        async with runtime.subscribe(task.id) as events:
            await anext(events)
            idle = deadline(runtime, "subscribe_max_idle")
            assert (idle.subject, idle.scope.deadline) == (task.id, 300)
            idle.scope.deadline = 1000
            assert [event async for event in events] == []
        assert trio.current_time() == 1000


async def test_the_reattach_poll_is_the_supervisors(autojump_clock):
    database = MemoryStore(shared=True)
    async with running(store=database) as other, running(store=database) as runtime:
        task = await other.send("sleep 1000", wait=False)
        await trio.sleep(0.1)
        poll = deadline(runtime, "subscribe_reattach_interval")
        assert poll.scope.deadline == 0.25
        poll.scope.deadline = 50
        await collect(runtime.subscribe(task.id))
        assert trio.current_time() == 50


async def test_the_push_budget_is_the_supervisors(autojump_clock):
    class Hanging:
        async def send(self, request):
            await trio.sleep_forever()

    limits = {"push_delivery_timeout": 60}
    async with running(push_sender=Hanging(), limits=limits) as runtime:
        task = await runtime.send("quit", push=TaskPushNotificationConfig(url="https://hooks.test/"))
        await wait_all_tasks_blocked()
        budget = deadline(runtime, "push_delivery_budget")
        assert (budget.subject, budget.scope.deadline) == (task.id, 30)
        budget.scope.deadline = 45
        await trio.sleep(44.9)
        assert counted(runtime, "push.skipped") == 0
        await trio.sleep(0.2)
        assert counted(runtime, "push.skipped") == 1

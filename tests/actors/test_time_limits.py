"""Each limit on time, at its default."""

from contextlib import contextmanager

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from a2a_actors import Ask, MemoryStore, TaskState, Wait
from tests.actors.helpers import FaultyStore, actors, collect, counted, states_of
from tests.support import running


@contextmanager
def takes(seconds, within=0.01):
    start = trio.current_time()
    yield
    assert trio.current_time() - start == pytest.approx(seconds, abs=within)


async def test_turn_timeout_fails_an_agent_that_never_returns(autojump_clock):  # go#78
    async with running() as runtime:
        with takes(3600):
            task = await runtime.send("sleep 1e9")
    assert task.state is TaskState.FAILED
    assert "turn_timeout=3600" in task.text


async def test_a_deadline_settles_the_task_of_a_behaviour_that_shields_itself(autojump_clock):
    async def behaviour(turn):
        with trio.CancelScope(shield=True):
            await trio.sleep(float(turn.text))

    async with running(behaviour) as runtime:
        with takes(3600):
            assert (await runtime.send("9000", context_id="c")).state is TaskState.FAILED
        with takes(5):
            assert (await runtime.send("0", context_id="c")).state is TaskState.COMPLETED


async def test_context_wait_timeout(autojump_clock):
    async with running(limits={"context_wait_timeout": 60}) as runtime:
        await runtime.send("sleep 100000", context_id="c", wait=False)
        with takes(60):
            assert "context_wait_timeout=60" in (await runtime.send("quit", context_id="c")).text


@pytest.mark.parametrize(("writes", "seconds", "text", "errors"), [(2, 4, "xx", 0), (9, 5, "xx", 1)])
async def test_executor_drain_timeout_bounds_children(autojump_clock, writes, seconds, text, errors):
    async def child(turn):
        async with turn.artifact() as out:
            for _ in range(writes):
                await trio.sleep(2)
                await out.write("x")

    async def behaviour(turn):
        turn.nursery.start_soon(child, turn)
        return Ask("kept?")

    async with running(behaviour) as runtime:
        with takes(seconds):
            task = await runtime.send("go")
        assert (task.text, task.artifacts[0].text) == ("kept?", text)
        assert counted(runtime, "errors.executor_drain_timeout") == errors


@pytest.mark.parametrize(("clean_up", "held"), [(2, 2), (60, 5)])
async def test_executor_drain_timeout_bounds_clean_up_after_a_cancel(autojump_clock, clean_up, held):
    async def behaviour(turn):
        try:
            await trio.sleep(float(turn.text))
        finally:
            with trio.CancelScope(shield=True):
                await trio.sleep(clean_up if turn.text != "0" else 0)

    async with running(behaviour) as runtime:
        task = await runtime.send("100", context_id="c", wait=False)
        await wait_all_tasks_blocked()
        with takes(0):
            await runtime.cancel(task.id)
        with takes(held):
            await runtime.send("0", context_id="c")


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("pause", [Ask, Wait])
async def test_a_resting_task_fails_at_its_timeout_even_if_evicted(autojump_clock, pause, shared):
    async def behaviour(turn):
        return pause("well?", timeout=100) if turn.text == "pause" else "done"

    async with running(behaviour, store=MemoryStore(shared=shared), limits={"max_token_age": 10}) as runtime:
        late, prompt = [await runtime.send("pause", wait=False) for _ in range(2)]
        await trio.sleep(99)
        await (
            runtime.send("go on", task_id=prompt.id) if pause is Ask else runtime.resume(prompt.id, "go on")
        )
        assert not (await runtime.get(late.id)).state.is_finished
        await trio.sleep(2.1)
        assert "timed out" in (await runtime.get(late.id)).text
        assert (await runtime.get(prompt.id)).text == "done"


async def test_max_token_age_evicts_an_idle_task_and_loses_nothing(autojump_clock):
    async with running() as runtime:
        task = await runtime.send("ask")
        await trio.sleep(3599)
        assert actors(runtime, "task") == 1
        await trio.sleep(2)
        assert actors(runtime, "task") == 0
        assert (await runtime.send("echo still here", task_id=task.id)).text == "still here"


@pytest.mark.parametrize("shared", [False, True])
async def test_subscribe_max_idle_counts_from_the_last_progress(autojump_clock, shared):
    async with running(store=MemoryStore(shared=shared)) as runtime:
        task = await runtime.send("ask")
        with takes(200 + 300):
            async with runtime.subscribe(task.id) as events:
                await trio.sleep(200)
                await runtime.send("ask", task_id=task.id)
                assert states_of([event async for event in events])[-1] == "input-required"
        with takes(1000):
            assert (
                states_of(await collect(runtime.stream("sleep 1000000", task_id=task.id)))[-1] == "completed"
            )


@pytest.mark.parametrize("catchup", [2, 0])
async def test_subscribe_replay_catchup(autojump_clock, catchup):
    async with running(limits={"subscribe_replay_catchup": catchup}) as runtime:
        task = await runtime.send("ask")
        with takes(catchup):
            async with runtime.subscribe(task.id, last_event_id="99") as events:
                assert (await anext(events)).task == task
        assert counted(runtime, "errors.event_log_catchup") == 1


@pytest.mark.parametrize("interval", [0.25, 3])
async def test_subscribe_reattach_interval_is_one_query_for_all_watchers(autojump_clock, interval):
    database, limits = MemoryStore(shared=True), {"subscribe_reattach_interval": interval}
    link = FaultyStore(database, latency=0)
    async with running(store=database) as writer, running(store=link, limits=limits) as reader:
        tasks = [await writer.send("ask") for _ in range(5)]
        async with trio.open_nursery() as nursery:
            for task in tasks * 3:
                nursery.start_soon(collect, reader.subscribe(task.id))
            await trio.sleep(30.01)
            assert link.calls.count("marks") == 30 / interval
            for task in tasks:
                await writer.send("quit", task_id=task.id)
            finished = trio.current_time()
        assert trio.current_time() - finished == pytest.approx(interval, abs=0.02)


async def test_a_store_that_cannot_be_shared_is_never_polled(autojump_clock):
    link = FaultyStore(MemoryStore())
    async with running(store=link) as runtime:
        await collect(runtime.stream("sleep 60000"))
    assert set(link.calls) == {"commit"}

"""Several runtimes on one store. One that is cut off from the store stands for one that has died."""

from contextlib import asynccontextmanager

import pytest
import trio

from a2a_actors import Ask, MemoryStore, TaskState
from tests.actors.helpers import FaultyStore, collect, states_of, text_of
from tests.support import agent_of, probe, running


@asynccontextmanager
async def replicas(agent=probe, **options):
    database = MemoryStore(shared=True)
    link = FaultyStore(database)
    async with (
        running(agent, store=link, **options) as one,
        running(agent, store=FaultyStore(database), **options) as two,
    ):
        yield one, two, link


async def test_turns_of_one_task_may_alternate_between_runtimes(autojump_clock):  # py#1188
    async def behaviour(turn):
        turn.memory["count"] = turn.memory.get("count", 0) + 1
        return Ask(f"{turn.memory['count']} {turn.state}", state=turn.text)

    async with replicas(behaviour) as (one, two, _):
        task = await one.send("0")
        for n in range(1, 7):
            task = await (two if n % 2 else one).send(str(n), task_id=task.id)
            assert task.text == f"{n + 1} {n - 1}"
        assert await one.get(task.id) == await two.get(task.id) == task


async def test_watching_and_cancelling_a_silent_task_from_elsewhere(autojump_clock):  # py#446
    stopped = trio.Event()

    async def behaviour(turn):
        try:
            await trio.sleep_forever()
        finally:
            stopped.set()

    async with replicas(behaviour) as (one, two, _), one.stream("go") as here:
        task_id = (await anext(here)).task.id
        await trio.sleep(1)
        async with two.subscribe(task_id) as there:
            with trio.fail_after(0.3):
                assert (await two.cancel(task_id)).state is TaskState.CANCELED
                await stopped.wait()
                for stream in (here, there):
                    assert states_of([event async for event in stream])[-1] == "canceled"


async def test_a_cancel_from_elsewhere_beats_a_busy_writer(autojump_clock):
    async with replicas() as (one, two, _):
        task = await one.send("stream 100000 1", wait=False)
        await trio.sleep(0.1)
        with trio.fail_after(0.02):
            cancelled = await two.cancel(task.id)
        await trio.sleep(1)
        assert await one.get(task.id) == cancelled


async def test_context_order_holds_across_runtimes(autojump_clock):
    log = []

    async def behaviour(turn):
        log.append(turn.text)
        await trio.sleep(1)
        log.append(turn.text)

    async with replicas(behaviour) as (one, two, _):
        order = (one, two, two, one, one, two, one)
        tasks = [await runtime.send(str(n), context_id="c", wait=False) for n, runtime in enumerate(order)]
        await two.wait(tasks[-1].id)
    assert "".join(log) == "00112233445566"


@pytest.mark.parametrize(("limits", "seconds"), [({}, 11.1), ({"lease_duration": 2}, 3.1)])
async def test_a_dead_runtimes_turn_fails_and_those_it_had_accepted_run(autojump_clock, limits, seconds):
    async with replicas(limits=limits) as (one, two, link):
        started = await one.send("stream 1000 100", context_id="c", wait=False)
        queued = await one.send("echo queued", context_id="c", wait=False)
        await trio.sleep(30)
        link.fault = "down"
        with trio.fail_after(seconds):
            last = await two.send("echo last", context_id="c")
        failed, ran = await two.get(started.id), await two.get(queued.id)
        assert "runtime stopped" in failed.text
        assert len(failed.artifacts[0].text.split()) > 290
        assert ran.text == "queued"
        assert ran.status.timestamp < last.status.timestamp
        link.fault = None
        await trio.sleep(10)
        assert [await one.get(task.id) for task in (failed, ran)] == [failed, ran]
        assert one.statistics().turns == 0


async def test_a_stream_resumes_on_another_runtime(autojump_clock):
    async with replicas() as (one, two, _):
        async with one.stream("stream 20 100") as stream:
            head = [await anext(stream) for _ in range(8)]
        _, *tail = await collect(two.subscribe(head[0].task.id, last_event_id=stream.last_event_id))
        assert text_of(head + tail) == (await one.get(head[0].task.id)).text


async def test_an_answer_is_refused_and_the_task_stays_parked_if_its_behaviour_is_gone(autojump_clock):
    async def first(turn):
        return Ask("go on?", then=second)

    async def second(turn):
        return "went on"

    store = MemoryStore(shared=True)
    async with running(agent_of(first, behaviours={"v1": second}), store=store) as runtime:
        task = await runtime.send("go")
    async with running(first, store=store) as runtime:
        with pytest.raises(Exception, match="no longer has the behaviour 'v1'"):
            await runtime.send("yes", task_id=task.id)
        assert await runtime.get(task.id) == task

    async def renamed(turn):
        return "went on"

    async with running(agent_of(first, behaviours={"v1": renamed}), store=store) as runtime:
        assert (await runtime.send("yes", task_id=task.id)).text == "went on"

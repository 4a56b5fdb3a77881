"""A store that fails gives a prompt error and no false success, and all works once it is back."""

import pytest
import trio

from a2a_actors import MemoryStore, TaskState, Unavailable
from tests.actors.helpers import FaultyStore, collect, text_of
from tests.support import running

FAULTS = ["down", "no writes", "hang", "lost replies"]


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("fault", FAULTS[:3])
async def test_callers_get_an_error_within_store_timeout(autojump_clock, fault, shared):  # py#609
    store = FaultyStore(MemoryStore(shared=shared))
    async with running(store=store) as runtime:
        parked = await runtime.send("ask")
        store.fault = fault
        for attempt in (
            lambda: runtime.send("echo a"),
            lambda: runtime.send("echo a", task_id=parked.id),
            lambda: runtime.cancel(parked.id),
        ):
            with trio.fail_after(5.1 if fault == "hang" else 0.1), pytest.raises(Unavailable):
                await attempt()
        store.fault = None
        await trio.sleep(6)
        assert (await runtime.list()).tasks == (parked,)
        assert (await runtime.send("echo b", task_id=parked.id)).text == "b"


@pytest.mark.parametrize("fault", FAULTS)
async def test_a_running_turn_outlasts_an_outage_and_stores_each_chunk_once(autojump_clock, fault):
    store = FaultyStore()
    async with running(store=store) as runtime:
        task = await runtime.send("stream 100 500", wait=False)
        await trio.sleep(10)
        store.fault = fault
        await trio.sleep(60)
        store.fault = None
        await trio.sleep(6)
        done = await runtime.wait(task.id)
    assert done.state is TaskState.COMPLETED
    assert [chunk.partition("@")[0] for chunk in done.text.split()] == [f"#{n}" for n in range(100)]


async def test_a_stream_rides_out_a_short_outage_and_is_cut_by_a_long_one(autojump_clock):
    store = FaultyStore()

    async def outage(seconds):
        await trio.sleep(1)
        store.fault = "no writes"
        await trio.sleep(seconds)
        store.fault = None

    async with running(store=store) as runtime, trio.open_nursery() as nursery:
        nursery.start_soon(outage, 2)
        assert len(text_of(await collect(runtime.stream("stream 10 500"))).split()) == 10
        nursery.start_soon(outage, 30)
        with trio.fail_after(7), pytest.raises(Unavailable) as caught:
            await runtime.send("stream 10 500")
        await trio.sleep(30)
        assert (await runtime.get(caught.value.metadata["taskId"])).state is TaskState.COMPLETED


async def test_a_send_whose_commit_landed_unseen_runs_once_and_its_key_finds_it(autojump_clock):
    runs = []

    async def behaviour(turn):
        runs.append(turn.task_id)
        return "done"

    store = FaultyStore()
    async with running(behaviour, store=store) as runtime:
        store.fault = "lost replies"
        with pytest.raises(Unavailable):
            await runtime.send("go", idempotency_key="k")
        store.fault = None
        task = await runtime.send("go", idempotency_key="k")
    assert (task.text, runs) == ("done", [task.id])


async def test_commits_are_batched_across_tasks(autojump_clock):
    store = FaultyStore()
    async with running(store=store) as runtime, trio.open_nursery() as nursery:
        for _ in range(100):
            nursery.start_soon(runtime.send, "echo a")
    assert store.calls.count("commit") <= 6

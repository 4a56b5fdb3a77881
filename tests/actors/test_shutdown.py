from contextlib import asynccontextmanager

import pytest
import trio

from a2a_actors import MemoryStore, TaskState, Unavailable
from tests.actors.helpers import FaultyStore, collect
from tests.support import agent_of, running


async def states(store, *tasks):
    return [stored.state for stored in await store.load([(task.id, 0) for task in tasks])]


@pytest.mark.parametrize("way_out", ["end", "exception", "cancel", "interrupt"])
async def test_accepted_turns_start_and_finish_however_the_block_is_left(autojump_clock, way_out):
    store = MemoryStore()
    errors = {"exception": ValueError("mine"), "interrupt": KeyboardInterrupt()}
    try:
        with trio.CancelScope() as scope:
            async with running(store=store) as runtime:
                tasks = [await runtime.send("sleep 3000", context_id="c", wait=False) for _ in range(3)]
                if way_out in errors:
                    raise errors[way_out]
                if way_out == "cancel":
                    scope.cancel()
                    await trio.sleep_forever()
    except (ValueError, KeyboardInterrupt) as error:
        assert error is errors.pop(way_out)
    assert way_out not in errors
    assert await states(store, *tasks) == [TaskState.COMPLETED] * 3


async def test_shutdown_grace_ends_a_running_turn_and_leaves_a_queued_one_for_the_next_runtime(
    autojump_clock,
):
    store = MemoryStore(shared=True)
    async with running(store=FaultyStore(store)) as runtime:
        slow = await runtime.send("sleep 60000", context_id="c", wait=False)
        queued = await runtime.send("echo later", context_id="c", wait=False)
        start = trio.current_time()
    assert trio.current_time() - start == pytest.approx(10, abs=0.1)
    assert await states(store, slow, queued) == [TaskState.FAILED, TaskState.SUBMITTED]
    async with running(store=store) as runtime:
        with trio.fail_after(0.1):
            assert (await runtime.wait(queued.id)).text == "later"
        assert "shut down" in (await runtime.get(slow.id)).text


async def test_nobody_is_left_waiting(autojump_clock):
    async def refused(wait, *args):
        with pytest.raises(Unavailable, match="shut"):
            await wait(*args)

    async def send_during_the_grace(runtime):
        await trio.sleep(2)
        await refused(runtime.send, "echo late")

    async with trio.open_nursery() as nursery, running() as runtime:
        parked = await runtime.send("ask")
        await runtime.send("sleep 5000", wait=False)
        nursery.start_soon(refused, collect, runtime.subscribe(parked.id))
        nursery.start_soon(send_during_the_grace, runtime)
        await trio.sleep(1)
    await refused(runtime.send, "echo after")
    await refused(runtime.get, parked.id)


async def test_shutdown_ends_even_if_the_store_does_not_answer(autojump_clock):
    store = FaultyStore()
    with trio.fail_after(30) as scope:
        async with running(store=store) as runtime:
            await runtime.send("stream 10 100", wait=False)
            store.fault = "hang"
    assert trio.current_time() < scope.deadline


async def test_the_lifespan_outlasts_every_turn(autojump_clock):
    log = []

    @asynccontextmanager
    async def lifespan():
        yield "pool"
        await trio.sleep(1)
        log.append("closed")

    async def behaviour(turn):
        await trio.sleep(1)
        log.append(turn.resources)

    async with running(agent_of(behaviour, lifespan=lifespan)) as runtime:
        await runtime.send("go", wait=False)
    assert log == ["pool", "closed"]

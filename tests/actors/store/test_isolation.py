"""A refusal is true, and one write that the store cannot take fails nobody else."""

import time

import pytest
import trio

from a2a_actors import MemoryStore, TaskState, Unavailable
from a2a_actors.protocol.log import size_of
from tests.actors.helpers import FaultyStore
from tests.support import running

MB = 1_000_000


class SmallDisk(FaultyStore):
    """A batch fails as a whole if it has a commit of more than 8 MB."""

    async def commit(self, owner, commits):
        await trio.sleep(0.01)
        self.calls.append(len(commits))
        if any(sum(map(size_of, commit.entries)) > 8 * MB for commit in commits):
            raise OSError("no space left on device")
        return await self.inner.commit(owner, commits)


async def sized(turn):
    await trio.sleep(0.1)
    return "x" * int(turn.text)


@pytest.mark.parametrize("neighbours", [0, 50])
async def test_a_result_that_the_store_cannot_take_fails_only_its_own_task(autojump_clock, neighbours):
    async def keep_sending():
        for _ in range(10):
            assert (await runtime.send("3")).text == "xxx"

    async with running(sized, store=SmallDisk()) as runtime, trio.open_nursery() as nursery:
        for _ in range(neighbours):
            nursery.start_soon(keep_sending)
        task = await runtime.send(str(12 * MB), max_wait=4)
    assert (task.state, "could not take" in task.text) == (TaskState.FAILED, True)


async def test_a_task_whose_output_cannot_be_stored_can_be_cancelled(autojump_clock):
    async def behaviour(turn):
        await turn.artifact().write("x" * 12 * MB)
        await trio.sleep_forever()

    async with running(behaviour, store=SmallDisk()) as runtime:
        task = await runtime.send("go", wait=False)
        await trio.sleep(0.1)
        assert (await runtime.cancel(task.id)).state is TaskState.CANCELED


async def test_a_store_that_is_down_is_not_asked_once_for_each_commit(autojump_clock):
    async def refused():
        with pytest.raises(Unavailable):
            await runtime.send("echo a")

    store = FaultyStore()
    async with running(store=store) as runtime, trio.open_nursery() as nursery:
        store.fault = "no writes"
        for _ in range(200):
            nursery.start_soon(refused)
    assert store.calls.count("commit") < 10


async def test_memory_and_state_count_toward_the_size_of_a_batch(autojump_clock):
    async def behaviour(turn):
        await trio.sleep(1)
        turn.memory["large"] = "x" * 6 * MB

    store = SmallDisk()
    async with running(behaviour, store=store) as runtime, trio.open_nursery() as nursery:
        for _ in range(12):
            nursery.start_soon(runtime.send, "go")
        await trio.sleep(0.5)
        store.calls.clear()
    assert max(size for size in store.calls if isinstance(size, int)) <= 3


@pytest.mark.parametrize("fault", ["lost replies", "hang"])
async def test_an_error_names_the_task_if_its_message_may_have_been_stored(autojump_clock, fault):
    store = FaultyStore()
    async with running(store=store) as runtime:
        store.fault = fault
        with pytest.raises(Unavailable, match="may have been accepted") as caught:
            await runtime.send("echo paid")
        store.fault = None
        await trio.sleep(6)
        made = (await runtime.list()).tasks
    assert [task.id for task in made] == [caught.value.metadata["taskId"]] * (fault == "lost replies")


async def test_an_error_after_acceptance_names_the_task(autojump_clock):
    store = FaultyStore()
    async with running(store=store) as other, running(store=(link := FaultyStore(store.inner))) as runtime:
        task = await other.send("sleep 1000", wait=False)
        link.fault = "down"
        with pytest.raises(Unavailable) as caught:
            await runtime.wait(task.id)
        link.fault = None
    assert caught.value.metadata["taskId"] == task.id


async def test_a_late_loop_is_not_taken_for_a_store_that_does_not_answer():
    class InAThread(FaultyStore):
        async def commit(self, *args):
            await trio.to_thread.run_sync(time.sleep, 0.02, abandon_on_cancel=True)
            return await self.inner.commit(*args)

    async def block_the_loop():
        await trio.sleep(0.005)
        time.sleep(0.6)

    store = InAThread(MemoryStore())
    async with running(store=store, limits={"store_timeout": 0.3}) as runtime, trio.open_nursery() as nursery:
        nursery.start_soon(block_the_loop)
        assert (await runtime.send("echo paid")).text == "paid"

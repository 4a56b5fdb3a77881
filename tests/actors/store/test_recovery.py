"""Writes that land unseen or late, and work that must not be starved, dropped or deadlocked."""

import pytest
import trio

from a2a_actors import Ask, MemoryStore, TaskState, Unavailable
from a2a_actors import TaskPushNotificationConfig as Config
from tests.actors.helpers import FaultyStore, counted, states_of
from tests.actors.push.test_push import HOOK, Webhooks
from tests.support import open_runtime, probe, running


class LateStore(FaultyStore):
    """Its commits fail while `fails` is set. The first of those lands when it is told to."""

    fails, held = False, None

    async def commit(self, *args):
        if self.fails:
            self.held = self.held or args
            await trio.sleep(1)
            raise OSError("the connection broke")
        return await self.inner.commit(*args)

    async def land(self):
        self.fails = False
        await self.inner.commit(*self.held)


async def ask_briefly(turn):
    return Ask("Well?", timeout=10)


async def test_an_outcome_survives_a_late_write_of_the_chunk_before_it(autojump_clock):
    store = LateStore()

    async def other_work():
        with pytest.raises(Unavailable):
            await runtime.send("other")

    async def behaviour(turn):
        await trio.sleep(1)
        async with trio.open_nursery() as nursery, turn.artifact() as out:
            store.fails = True
            await out.write("text")
            await trio.sleep(1.1)
            nursery.start_soon(other_work)  # so that the chunk, read and found missing, waits to be resent
            await trio.sleep(0.5)
        await store.land()

    async with running(behaviour, store=store) as runtime:
        task = await runtime.send("go", max_wait=60)
    assert (task.state, task.text) == (TaskState.COMPLETED, "text")


async def test_a_send_that_lands_late_is_run_and_not_failed(autojump_clock):
    store = LateStore()
    async with running(store=store) as runtime:
        store.fails = True
        with pytest.raises(Unavailable):
            await runtime.send("echo a", idempotency_key="k")
        await trio.sleep(1)
        await store.land()
        assert (await runtime.send("echo a", idempotency_key="k")).text == "a"


@pytest.mark.parametrize("shared", [False, True])
async def test_a_send_that_lands_unseen_before_a_long_outage_frees_its_context(autojump_clock, shared):
    store = FaultyStore(MemoryStore(shared=shared))
    async with running(store=store) as runtime:
        store.fault = "lost replies"
        with pytest.raises(Unavailable):
            await runtime.send("echo a", context_id="c")
        store.fault = "down"
        await trio.sleep(30)
        store.fault = None
        await runtime.send("echo b", context_id="c", max_wait=30)
        assert [task.text for task in (await runtime.list(include_artifacts=True)).tasks] == ["b", "a"]


async def test_a_cancel_is_not_starved_by_news_of_a_task_that_runs_elsewhere(autojump_clock):
    database = MemoryStore(shared=True)
    link = FaultyStore(database, latency=0.05)
    async with running(store=database) as one, running(store=link) as two, trio.open_nursery() as nursery:
        task = await one.send("stream 1000 10", wait=False)

        async def others_keep_asking():
            while True:
                nursery.start_soon(two.wait, task.id)
                await trio.sleep(0.02)

        nursery.start_soon(others_keep_asking)
        with trio.fail_after(1):
            assert (await two.cancel(task.id)).state is TaskState.CANCELED
        nursery.cancel_scope.cancel()


async def test_a_repeated_answer_leaves_the_timeout_of_the_next_question(autojump_clock):
    async with running(ask_briefly) as runtime:
        task = await runtime.send("go")
        for _ in range(2):
            await runtime.send("yes", task_id=task.id, idempotency_key="k", wait=False)
            await trio.sleep(1)
        await trio.sleep(11)
        assert (await runtime.get(task.id)).state is TaskState.FAILED


async def test_a_parked_task_times_out_though_no_idle_actor_may_stay(autojump_clock):
    async def behaviour(turn):
        return await (trio.sleep(60) if turn.text == "work" else ask_briefly(turn))

    limits = {"max_cancellation_tokens": 1}
    async with running(behaviour, store=MemoryStore(shared=True), limits=limits) as runtime:
        await runtime.send("work", wait=False)
        task = await runtime.send("ask")
        await trio.sleep(12)
        assert (await runtime.get(task.id)).state is TaskState.FAILED


async def test_an_orphan_is_run_though_those_behind_it_fill_the_runtime(autojump_clock):
    store = MemoryStore(shared=True)
    async with running(store=store, limits={"shutdown_grace": 0}) as runtime:
        await runtime.send("stream 9 1000", context_id="c", wait=False)
        orphan = await runtime.send("echo first", context_id="c", wait=False)
    link = FaultyStore(store)
    link.due = lambda limit: trio.sleep_forever()  # the send below comes before the first sweep
    async with running(store=link, limits={"max_running_turns": 1}) as runtime:
        await trio.sleep(1)
        del link.due
        await runtime.send("echo second", context_id="c", max_wait=30)
        assert (await runtime.get(orphan.id)).text == "first"


async def test_children_of_a_cancelled_turn_clean_up_before_the_next_turn(autojump_clock):
    order = []

    async def child():
        try:
            await trio.sleep_forever()
        finally:
            with trio.CancelScope(shield=True):
                await trio.sleep(1)
            order.append("cleaned up")

    async def behaviour(turn):
        order.append(turn.text)
        if turn.text == "first":
            turn.nursery.start_soon(child)

    async with running(behaviour) as runtime:
        task = await runtime.send("first", context_id="c", wait=False)
        await trio.sleep(1)
        await runtime.cancel(task.id)
        await runtime.send("second", context_id="c")
    assert order == ["first", "cleaned up", "second"]


async def test_turn_timeout_stops_a_behaviour_while_the_store_is_down(autojump_clock):
    store, stopped = FaultyStore(), trio.Event()

    async def behaviour(turn):
        store.fault = "down"
        try:
            await trio.sleep_forever()
        finally:
            stopped.set()

    async with running(behaviour, store=store, limits={"turn_timeout": 30}) as runtime:
        await runtime.send("go", wait=False)
        with trio.fail_after(31):
            await stopped.wait()
        store.fault = None


async def test_a_caller_behind_a_turn_is_told_when_the_store_takes_no_writes(autojump_clock):
    database = MemoryStore(shared=True)
    link = FaultyStore(database)
    async with running(store=database) as one, running(store=link) as two:
        await one.send("stream 3 1000", context_id="c", wait=False)
        task = await two.send("echo a", context_id="c", wait=False)
        async with two.subscribe(task.id) as events:
            link.fault = "no writes"
            with trio.fail_after(7), pytest.raises(Unavailable):
                [event async for event in events]
        link.fault = None


async def test_a_store_that_miscounts_its_answers_hangs_nobody(autojump_clock):
    async def no_receipts(*_):
        return []

    store = FaultyStore()
    async with open_runtime(probe, store=store) as runtime:
        store.commit = no_receipts
        with trio.fail_after(1), pytest.raises(Unavailable):
            await runtime.send("echo a", idempotency_key="k")
        del store.commit
        assert (await runtime.send("echo b")).text == "b"


async def test_a_timer_that_raises_stops_no_other(autojump_clock):
    async with open_runtime(probe) as runtime:
        supervisor = runtime.service.supervisor
        supervisor.timer(object(), None).set(1)
        rung = trio.Event()
        supervisor.timer(type("Recipient", (), {"tell": staticmethod(trio.Event.set)})(), rung).set(2)
        await trio.sleep(3)
        assert (rung.is_set(), counted(runtime, "errors.crash")) == (True, 1)


async def test_a_webhook_hears_of_a_cancel_whose_reply_was_lost(autojump_clock):
    store, hooks = FaultyStore(MemoryStore()), Webhooks()
    async with running(store=store, push_sender=hooks) as runtime:
        task = await runtime.send("ask", push=HOOK)
        await trio.sleep(1)
        store.fault = "lost replies"
        with pytest.raises(Unavailable):
            await runtime.cancel(task.id)
        store.fault = None
        await trio.sleep(1)
    assert states_of(hooks.heard[HOOK.url])[-1] == "canceled"


@pytest.mark.parametrize("old_status", [200, 410])
async def test_a_replaced_webhook_inherits_neither_position_nor_removal(autojump_clock, old_status):
    async def behaviour(turn):
        await trio.sleep(1.1)

    new, database = Config(id=HOOK.id, url="https://hooks.test/new"), MemoryStore(shared=True)
    hooks = Webhooks(lambda url, attempt: old_status if (url, attempt) == (HOOK.url, 3) else 200)
    link = FaultyStore(database)
    async with running(behaviour, store=database, push_sender=hooks) as one:
        async with running(behaviour, store=link, push_sender=hooks) as two:
            task = await one.send("go", push=HOOK, wait=False)
            await trio.sleep(1.05)  # between two polls of the runtime that delivers
            await two.create_push_config(task.id, new)
            link.fault = "down"
        await trio.sleep(5)
    last = hooks.heard[new.url][-1]
    assert (last.task or last).status.state is TaskState.COMPLETED


async def test_a_task_whose_webhooks_are_deleted_does_not_visit_the_store_for_each_chunk(autojump_clock):
    store = FaultyStore()
    async with running(store=store, push_sender=Webhooks()) as runtime:
        task = await runtime.send("stream 200 10", push=HOOK, wait=False)
        await runtime.delete_push_config(task.id, HOOK.id)
        await runtime.wait(task.id)
    assert store.calls.count("lease_push") < 5

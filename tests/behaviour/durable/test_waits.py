"""Questions, timers and callbacks: waiting is free, and reads replay."""

import pytest
import trio

from a2a_actors import Ask, Done, MemoryStore, TaskState, UnsupportedOperation
from tests.behaviour.durable.helpers import Calls, durable, fleet_of, until_working
from tests.support import running


async def test_a_turn_outlives_a_hand_over_and_a_crash_that_both_come_before_it_begins(autojump_clock):
    async def behaviour(turn):
        return "done"

    async def hang(*_):
        await trio.sleep_forever()

    async with fleet_of(behaviour, shutdown_grace=0) as fleet:
        fleet.link.context = hang
        task_id = await until_working(fleet.runtime, context_id="c")
        await fleet.deploy()
        fleet.link.context = hang
        await trio.sleep(2)
        assert (await (await fleet.crash()).wait(task_id)).text == "done"


async def test_a_question_outlives_a_restart_and_joins_the_history(autojump_clock):
    async def behaviour(turn):
        before = len(turn.history)
        first, second = await turn.ask("Name?"), await turn.ask("Name?")
        return f"{turn.text} {first.text} {second.text} {before} {len(turn.history)}"

    async with fleet_of(behaviour) as fleet:
        task = await fleet.runtime.send("go")
        assert (task.state, task.text) == (TaskState.INPUT_REQUIRED, "Name?")
        for answer in ("Ann", "Bo"):
            task = await (await fleet.crash()).send(answer, task_id=task.id)
    assert task.text == "go Ann Bo 1 5"
    assert [message.text for message in task.history] == ["go", "Name?", "Ann", "Name?", "Bo"]


async def test_an_unanswered_question_raises_and_does_so_on_replay(autojump_clock):
    async def behaviour(turn):
        with pytest.raises(TimeoutError):
            await turn.ask("Quick?", timeout=60)
        return (await turn.ask("Slowly?")).text

    async with fleet_of(behaviour) as fleet:
        task_id = await until_working(fleet.runtime, seconds=62)
        assert (await fleet.runtime.get(task_id)).text == "Slowly?"
        assert (await fleet.runtime.send("yes", task_id=task_id)).text == "yes"


async def test_a_sleep_frees_the_context_and_a_replay_sleeps_what_is_left(autojump_clock):
    left = []

    async def behaviour(turn):
        try:
            await turn.sleep(float(turn.text))
        finally:
            left.append(turn.is_leaving)
        return f"{trio.current_time():.0f}"

    async with fleet_of(behaviour, turn_timeout=5) as fleet:
        task_id = await until_working(fleet.runtime, "1000", context_id="c")
        assert (fleet.runtime.statistics().turns, left) == (0, [True])
        assert (await fleet.runtime.get(task_id)).state is TaskState.WORKING
        assert (await fleet.runtime.send("0.4", context_id="c")).text == "1"
        await trio.sleep(500)
        task = await (await fleet.crash()).wait(task_id, max_wait=1000)
    assert 1000 <= int(task.text) <= 1002 and left == [True, False, False]


async def test_a_sleep_until_a_time_is_the_same_sleep_on_replay(autojump_clock):
    async def behaviour(turn):
        await turn.sleep(100 - trio.current_time())
        await turn.sleep(50)
        return f"{trio.current_time():.0f}"

    async with fleet_of(behaviour) as fleet:
        assert (await fleet.runtime.wait(await until_working(fleet.runtime))).text == "150"


async def test_one_branch_waits_while_another_works(autojump_clock):
    calls = Calls()

    async def behaviour(turn):
        async def remind():
            await turn.sleep(30)
            await turn.step("remind", calls.slow, "remind")

        async with trio.open_nursery() as nursery:
            nursery.start_soon(turn.step, "work", calls.slow, "work", 10)
            nursery.start_soon(remind)
            return (await turn.ask("Well?")).text

    async with fleet_of(behaviour) as fleet:
        task = await fleet.runtime.send("go")
        assert (task.text, calls) == ("Well?", ["work"])
        await trio.sleep(60)
        assert (await fleet.runtime.get(task.id)).state is TaskState.INPUT_REQUIRED
        task = await fleet.runtime.send("yes", task_id=task.id)
    assert (task.text, calls) == ("yes", ["work", "remind"])


@pytest.mark.parametrize("seconds", [0.5, 5])
async def test_a_callback_may_come_early_or_twice_and_stays_out_of_the_history(autojump_clock, seconds):
    async def behaviour(turn):
        callback = await turn.callback("job")
        await turn.step("start", trio.sleep, 1)
        return (await callback.wait()).data

    async with fleet_of(behaviour) as fleet:
        task_id = await until_working(fleet.runtime, seconds=seconds)
        await fleet.runtime.resume(task_id, {"result": 1}, name="job")
        await fleet.runtime.resume(task_id, {"result": 2}, name="job")
        task = await fleet.runtime.wait(task_id)
    assert (task.data, len(task.history)) == ({"result": 1}, 1)


async def test_a_callback_times_out_and_never_answers_a_question(autojump_clock):
    async def behaviour(turn):
        with pytest.raises(TimeoutError):
            await (await turn.callback("job")).wait(timeout=60)
        return (await turn.ask("Deploy?")).text

    async with fleet_of(behaviour) as fleet:
        task_id = await until_working(fleet.runtime, seconds=5)
        with pytest.raises(UnsupportedOperation, match="name="):
            await fleet.runtime.resume(task_id, "yes")
        await trio.sleep(60)
        await fleet.runtime.resume(task_id, "yes", name="job")
        await trio.sleep(5)
        assert (await fleet.runtime.get(task_id)).state is TaskState.INPUT_REQUIRED
        assert (await fleet.runtime.send("no", task_id=task_id)).text == "no"


async def test_memory_is_saved_at_a_wait_and_read_afresh_and_no_change_is_applied_twice(autojump_clock):
    async def behaviour(turn):
        seen = []
        for _ in range(int(turn.text)):
            turn.memory.append(turn.text)
            seen.append("".join(turn.memory))
            await turn.ask("Go on?")
        turn.memory.append(".")
        await turn.step("last", trio.sleep, 1)
        return Done(" ".join([*seen, "".join(turn.memory)]))

    async with fleet_of(durable(behaviour, memory=list[str])) as fleet:
        task = await fleet.runtime.send("2", context_id="c")
        assert (await fleet.runtime.send("0", context_id="c")).text == "2."
        await fleet.runtime.send("yes", task_id=task.id)
        assert (await fleet.runtime.send("0", context_id="c")).text == "2.2."
        await until_working(fleet.runtime, task_id=task.id)
        assert (await (await fleet.crash()).wait(task.id)).text == "2 2.2 2.2.."


@pytest.mark.parametrize("seconds", [0.2, 3])
async def test_a_replay_waits_for_a_slow_branch_to_repeat_its_change_of_memory(autojump_clock, seconds):
    async def behaviour(turn):
        async def slow_branch():
            await trio.sleep(seconds)
            turn.memory.append("once")

        async with trio.open_nursery() as nursery:
            nursery.start_soon(slow_branch)
            await turn.step("long", trio.sleep, 5)
            await turn.ask("Go on?")
        return " ".join(turn.memory)

    async with fleet_of(durable(behaviour, memory=list[str])) as fleet:
        task = await fleet.runtime.send("go")
        assert (await fleet.runtime.send("yes", task_id=task.id)).text == "once"
        assert trio.current_time() < 5 + seconds + 1.5


async def test_a_replay_reads_memory_in_the_order_that_parallel_branches_first_gave_it(autojump_clock):
    async def behaviour(turn):
        async def branch(name, seconds):
            await turn.step(name, trio.sleep, seconds)
            await trio.sleep(0.01 / seconds)
            turn.memory.append(name)

        async with trio.open_nursery() as nursery:
            nursery.start_soon(branch, "quick", 1)
            nursery.start_soon(branch, "slow", 2)
        await turn.ask("Go on?")
        joined = await turn.step("join", " ".join, turn.memory)
        await turn.ask("Finish?")
        return joined

    async with fleet_of(durable(behaviour, memory=list[str])) as fleet:
        task = await fleet.runtime.send("go")
        for _ in range(2):
            task = await fleet.runtime.send("yes", task_id=task.id, max_wait=60)
        assert task.text == "quick slow"


@pytest.mark.parametrize(
    ("call", "advice"),
    [
        (lambda turn: turn.ask("Approve?"), "Say in each question"),
        (lambda turn: turn.inbox(), "in one branch"),
    ],
)
async def test_parallel_waits_that_a_replay_could_swap_are_refused(autojump_clock, call, advice):
    async def behaviour(turn):
        async with trio.open_nursery() as nursery:
            for _ in range(2):
                nursery.start_soon(call, turn)

    async with fleet_of(durable(behaviour, inbox=True)) as fleet:
        task = await fleet.runtime.send("go")
    assert task.state is TaskState.FAILED
    assert advice in task.text


async def test_a_wait_for_the_inbox_goes_on_if_another_branch_takes_the_message(autojump_clock):
    async def behaviour(turn):
        taken = []

        async def take():
            taken.append([message.text for message in await turn.inbox(wait=True)])

        async with trio.open_nursery() as nursery:
            nursery.start_soon(take)
            await take()
        return str(sorted(taken))

    async with fleet_of(durable(behaviour, inbox=True)) as fleet:
        task_id = await until_working(fleet.runtime)
        await until_working(fleet.runtime, "a", task_id=task_id)
        assert (await fleet.runtime.send("b", task_id=task_id)).text == "[['a'], ['b']]"


async def test_a_runtime_that_is_cut_off_during_a_sleep_begins_no_step(autojump_clock):
    calls = Calls()

    async def behaviour(turn):
        await turn.sleep(0.9)
        await turn.step("pay", calls.slow, "paid")

    async with fleet_of(behaviour) as fleet:
        task_id = await until_working(fleet.runtime)
        fleet.link.fault = "hang"
        await (await fleet.start(fleet.agent)).wait(task_id)
    assert calls == ["paid"]


async def test_a_turn_that_was_taken_over_while_it_read_its_memory_begins_no_step(autojump_clock):
    calls, may_read = Calls(), trio.Event()

    async def behaviour(turn):
        await turn.step("pay", calls.slow, "paid")

    async def slow_context(*args):
        fleet.link.fault = "hang"
        await may_read.wait()
        return await fleet.store.context(*args)

    async with fleet_of(behaviour, store_timeout=60) as fleet:
        fleet.link.context = slow_context
        task_id = await until_working(fleet.runtime, context_id="c")
        await (await fleet.start(fleet.agent)).wait(task_id)
        may_read.set()
        await trio.sleep(5)
    assert calls == ["paid"]


async def test_parallel_sleeps_of_one_length_keep_their_own_timers(autojump_clock):
    async def behaviour(turn):
        async def branch(seconds):
            await turn.step("work", trio.sleep, seconds)
            await turn.sleep(100)
            turn.memory.append([seconds, round(await turn.step("now", now, seconds))])

        async with trio.open_nursery() as nursery:
            for seconds in (20, 10, 40, 30):
                nursery.start_soon(branch, seconds)
        return str(sorted(turn.memory))

    async def now(_):
        return trio.current_time()

    async with fleet_of(durable(behaviour, memory=list)) as fleet:
        task = await fleet.runtime.send("go", max_wait=1000)
    assert task.text == "[[10, 110], [20, 120], [30, 130], [40, 140]]"


async def test_a_runtime_that_was_taken_over_during_an_attempt_does_not_retry(autojump_clock):
    attempts = []

    async def behaviour(turn):
        async def pay():
            attempts.append(turn.attempt)
            if turn.attempt == 1:
                await trio.sleep(30)
                raise OSError

        await turn.step("pay", pay, retries=1)

    async with fleet_of(behaviour) as fleet:
        task_id = await until_working(fleet.runtime)
        fleet.link.fault = "hang"
        await (await fleet.start(fleet.agent)).wait(task_id)
        await trio.sleep(60)
    assert attempts == [1, 2]


async def test_the_conversation_is_replayed(autojump_clock):
    async def behaviour(turn):
        seen = [message.text for message in await turn.conversation()]
        if turn.text == "ask":
            await turn.ask("Go on?")
        return " ".join(seen) or "nothing"

    async with fleet_of(behaviour) as fleet:
        await fleet.runtime.send("one", context_id="c")
        task = await fleet.runtime.send("ask", context_id="c")
        await fleet.runtime.send("two", context_id="c")
        assert (await fleet.runtime.send("yes", task_id=task.id)).text == "one nothing"


async def test_a_waiting_turn_can_be_cancelled(autojump_clock):
    calls = Calls()

    async def behaviour(turn):
        await turn.sleep(100)
        await turn.step("late", calls.slow, "late")

    async with fleet_of(behaviour) as fleet:
        task_id = await until_working(fleet.runtime)
        assert (await fleet.runtime.cancel(task_id)).state is TaskState.CANCELED
        await trio.sleep(200)
        assert (calls, fleet.runtime.statistics().turns) == ([], 0)


async def test_a_tasks_next_turn_has_records_of_its_own(autojump_clock):
    calls = Calls()

    async def behaviour(turn):
        await turn.step("same", calls.slow, "same")
        await turn.artifact().write("same", last=True)
        return None if turn.state else Ask("Again?", state=True)

    async with fleet_of(behaviour) as fleet:
        task = await fleet.runtime.send("yes", task_id=(await fleet.runtime.send("go")).id)
    assert calls == [artifact.text for artifact in task.artifacts] == ["same", "same"]


async def test_a_timer_in_another_branch_can_end_a_wait_for_the_inbox(autojump_clock):
    async def behaviour(turn):
        async with trio.open_nursery() as nursery:

            async def give_up():
                await turn.sleep(60)
                nursery.cancel_scope.cancel()

            nursery.start_soon(give_up)
            await turn.inbox(wait=True)
        return (await turn.ask("Still there?")).text

    async with fleet_of(durable(behaviour, inbox=True)) as fleet:
        task = await fleet.runtime.send("go")
        assert (task.text, round(trio.current_time())) == ("Still there?", 60)
        assert (await fleet.runtime.send("yes", task_id=task.id)).text == "yes"


async def test_a_callback_wakes_its_turn_though_its_sender_left_during_the_write(autojump_clock):
    class SlowPosts(MemoryStore):
        async def post(self, task_id, record):
            await trio.sleep(1)
            return await super().post(task_id, record)

    async def behaviour(turn):
        return (await (await turn.callback("job")).wait()).text

    async with running(durable(behaviour), store=SlowPosts()) as runtime:
        task_id = await until_working(runtime)
        with trio.move_on_after(0.5):
            await runtime.resume(task_id, "built", name="job")
        assert (await runtime.wait(task_id, max_wait=1)).text == "built"

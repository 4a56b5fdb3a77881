"""Steps: what is recorded, what a replay hands back, and what misuse is told."""

from dataclasses import dataclass
from functools import partial

import pytest
import trio

from a2a_actors import StepFailed, StepOutcomeUnknown, TaskState
from a2a_actors.behaviour.durable.records import timeline
from tests.behaviour.durable.helpers import Calls, durable, fleet_of, until_working
from tests.support import running


@dataclass
class Plan:
    queries: tuple[str, ...]


async def test_a_finished_step_never_runs_again_and_the_one_under_way_does(autojump_clock):
    calls = Calls()

    async def behaviour(turn):
        done = [await turn.step("work", calls.slow, each) for each in "aabc"]
        return f"{''.join(done)} {turn.attempt}"

    async with fleet_of(behaviour) as fleet:
        task_id = await until_working(fleet.runtime, seconds=2.5)
        task = await (await fleet.crash()).wait(task_id)
        steps = timeline((await fleet.records(task_id)).items())
        assert not await fleet.records(task_id, "run/")
    assert (task.text, calls) == ("aabc 2", list("aabbc"))
    assert [(step.name, step.result) for step in steps] == [("work", None)] * 4


async def test_the_first_run_gets_the_value_that_a_replay_gets(autojump_clock):
    seen = []

    async def plan() -> Plan:
        return Plan(("a",))

    async def behaviour(turn):
        typed = await turn.step("pair", Calls().slow, (1, 2), returns=tuple[int, int])
        seen.append((await turn.step("plan", plan), typed, await turn.step("list", Calls().slow, [1])))
        await turn.ask("Go on?")

    async with running(durable(behaviour)) as runtime:
        await runtime.send("yes", task_id=(await runtime.send("go")).id)
    assert seen == [(Plan(("a",)), (1, 2), [1])] * 2


async def test_retries_back_off_and_the_last_failure_is_replayed(autojump_clock):
    times, keys, errors = [], set(), []

    async def behaviour(turn):
        async def flaky():
            times.append(trio.current_time())
            keys.add(turn.idempotency_key)
            raise ValueError("no luck")

        try:
            await turn.step("flaky", flaky, retries=3)
        except StepFailed as error:
            errors.append(str(error))
        return (await turn.ask("Go on?")).text

    async with running(durable(behaviour)) as runtime:
        assert (await runtime.send("yes", task_id=(await runtime.send("go")).id)).text == "yes"
    assert (len(times), len(keys)) == (4, 1)
    assert times[3] - times[2] > times[1] - times[0]
    assert errors[0] == errors[1] and "ValueError" in errors[0] and "no luck" in errors[0]


async def test_a_timeout_fails_an_attempt(autojump_clock):
    calls = Calls()

    async def behaviour(turn):
        with pytest.raises(StepFailed, match="TimeoutError"):
            await turn.step("slow", calls.slow, "a", 100, timeout=2, retries=1)
        return "gave up"

    async with running(durable(behaviour)) as runtime:
        assert ((await runtime.send("go")).text, calls) == ("gave up", ["a", "a"])


async def test_the_idempotency_key_outlives_a_crash_and_differs_by_step_and_task(autojump_clock):
    keys = []

    async def behaviour(turn):
        async def pay():
            keys.append(turn.idempotency_key)
            await trio.sleep(1)

        await turn.step("pay", pay)
        await turn.step("pay", pay)

    async with fleet_of(behaviour) as fleet:
        task_id = await until_working(fleet.runtime)
        await (await fleet.crash()).wait(task_id)
        await fleet.runtime.send("go")
    assert keys[0] == keys[1] and len(set(keys)) == 4


async def test_a_step_that_runs_once_is_not_repeated_after_a_crash(autojump_clock):
    calls = Calls()

    async def behaviour(turn):
        await turn.step("first", calls.slow, "first", once=True)
        try:
            return await turn.step("charge", calls.slow, "charge", once=True)
        except StepOutcomeUnknown as error:
            return str(error)

    async with fleet_of(behaviour) as fleet:
        task_id = await until_working(fleet.runtime, seconds=1.5)
        task = await (await fleet.crash()).wait(task_id)
    assert calls == ["first", "charge"] and "charge" in task.text and task.state is TaskState.COMPLETED


async def test_parallel_branches_get_their_own_results_in_any_order(autojump_clock):
    calls = Calls()

    async def behaviour(turn):
        results = {}

        async def branch(name, seconds):
            results[name] = await turn.step("search", calls.slow, name, seconds)

        branches = [("a", 1), ("b", 2), ("c", 5)]
        async with trio.open_nursery() as nursery:
            for each in branches if turn.attempt == 1 else reversed(branches):
                nursery.start_soon(branch, *each)
                await trio.sleep(0.01)
        return results

    async with fleet_of(behaviour) as fleet:
        task_id = await until_working(fleet.runtime, seconds=3)
        task = await (await fleet.crash()).wait(task_id)
    assert (task.data, calls) == ({"a": "a", "b": "b", "c": "c"}, list("abcc"))


async def test_only_arguments_that_are_data_are_compared(autojump_clock):
    calls = Calls()

    async def call(client, options, *, model):
        return await calls.slow(model)

    async def behaviour(turn):
        await turn.step("call", partial(call, model="m"), object(), {1: {"x", 2}, "b": Plan(("a",))})
        await turn.ask("Go on?")

    async with running(durable(behaviour)) as runtime:
        task = await runtime.send("yes", task_id=(await runtime.send("go")).id)
    assert (task.state, calls) == (TaskState.COMPLETED, ["m"])


async def twins(turn):
    async with trio.open_nursery() as nursery:
        for _ in range(2):
            nursery.start_soon(turn.step, "twin", trio.sleep, 1)


async def nested(turn):
    await turn.step("outer", turn.step, "inner", trio.sleep, 1)


async def wait_inside(turn):
    await turn.step("outer", turn.ask, "Well?")


async def unstorable(turn):
    await turn.step("open", Calls().slow, object())


async def called_already(turn):
    await turn.step("search", Calls().slow("query"))


async def keyword(turn):
    await turn.step("search", Calls().slow, value=1)


async def memory_inside(turn):
    async def change():
        turn.memory["seen"] = True

    await turn.step("change", change)


async def key_outside(turn):
    return turn.idempotency_key


async def timeout_outside(turn):
    with trio.move_on_after(60):
        await turn.ask("Well?")


async def no_inbox(turn):
    await turn.inbox()


@pytest.mark.parametrize(
    ("behaviour", "advice"),
    [
        (twins, 'turn.step(f"twin {i}"'),
        (nested, "Return from the step"),
        (wait_inside, "call turn.ask in the behaviour"),
        (unstorable, "returns="),
        (called_already, "the function itself"),
        (keyword, "functools.partial(function, value=...)"),
        (memory_inside, "Return the value"),
        (key_outside, "inside the step"),
        (timeout_outside, "Pass timeout="),
        (no_inbox, "inbox=True"),
    ],
)
async def test_misuse_shows_the_right_form(autojump_clock, behaviour, advice):
    async with running(durable(behaviour)) as runtime:
        task = await runtime.send("go")
    assert task.state is TaskState.FAILED and advice in task.text


@pytest.mark.parametrize(
    ("call", "args"), [("step", ("a", print)), ("ask", "?"), ("sleep", [1]), ("callback", "a")]
)
async def test_without_the_flag_a_call_names_it(autojump_clock, call, args):
    async def behaviour(turn):
        await getattr(turn, call)(*args)

    async with running(behaviour) as runtime:
        assert "durable=True" in (await runtime.send("go")).text


async def test_records_are_bounded_and_a_failed_task_keeps_them(autojump_clock):
    async def behaviour(turn):
        for number in range(100):
            await turn.step("big", Calls().slow, f"{number:1000}")

    async with fleet_of(behaviour, max_steps_size=10_000) as fleet:
        task = await fleet.runtime.send("go")
        steps = timeline((await fleet.records(task.id)).items())
    assert "max_steps_size" in task.text
    assert 5 < len(steps) < 10 and all(step.result for step in steps)


async def test_a_turn_that_kills_its_process_five_times_fails(autojump_clock):
    calls = Calls()

    async def behaviour(turn):
        await turn.step("fine", calls.slow, "fine", 0)
        await turn.step("deadly", calls.slow, "deadly", 100)

    async with fleet_of(behaviour) as fleet:
        task_id = await until_working(fleet.runtime)
        for _ in range(5):
            await fleet.crash()
            await trio.sleep(20)
        task = await fleet.runtime.get(task_id)
    assert calls == ["fine", *["deadly"] * 5]
    assert task.state is TaskState.FAILED and "5 times" in task.text


async def test_a_hand_over_lets_the_step_finish_and_starts_no_other(autojump_clock):
    calls = Calls()

    async def behaviour(turn):
        return "".join([await turn.step("work", calls.slow, each) for each in "abc"])

    async with fleet_of(behaviour) as fleet:
        task_id = await until_working(fleet.runtime)
        await fleet.system.shut_down()
        assert (calls, round(trio.current_time())) == (["a"], 1)
        task = await (await fleet.crash()).wait(task_id)
    assert (task.text, calls) == ("abc", list("abc"))
    assert trio.current_time() < 4  # and so has not waited for the lease


async def test_ten_thousand_steps_replay_without_the_store(autojump_clock):
    async def double(number: int) -> int:
        return 2 * number

    async def behaviour(turn):
        total = sum([await turn.step("double", double, number) for number in range(10_000)])
        return f"{total} {(await turn.ask('Go on?')).text}"

    async with fleet_of(behaviour) as fleet:
        task = await fleet.runtime.send("go")
        fleet.link.calls.clear()
        assert (await fleet.runtime.send("yes", task_id=task.id)).text == "99990000 yes"
        assert len(fleet.link.calls) < 15

"""A deploy strands nothing."""

import pytest
import trio

from a2a_actors import TaskState
from tests.behaviour.durable.helpers import Calls, fleet_of, until_working
from tests.support import agent_of


def version(calls, *steps, returns=None):
    async def behaviour(turn):
        done = [await turn.step(name, calls.slow, value, returns=returns) for name, value in steps]
        return f"{done} {(await turn.ask('Go on?')).text}"

    return behaviour


async def test_steps_may_be_added_removed_and_reordered(autojump_clock):
    calls = Calls()
    async with fleet_of(version(calls, "aA", "bB", "cC")) as fleet:
        task = await fleet.runtime.send("go")
        await fleet.deploy(version(calls, "cC", "dD", "aA"))
        assert (await fleet.runtime.send("yes", task_id=task.id)).text == "['C', 'D', 'A'] yes"
    assert calls == list("ABCD")


@pytest.mark.parametrize("change", ["arguments", "type", "flag"])
async def test_a_task_that_new_code_cannot_replay_is_held_until_a_runtime_can(autojump_clock, caplog, change):
    calls = Calls()
    old = version(calls, "aA")
    new, reason = {
        "arguments": (version(calls, "aB"), "other arguments"),
        "type": (version(calls, "aA", returns=int), "no longer fits"),
        "flag": (agent_of(old), "durable=True"),
    }[change]
    async with fleet_of(old) as fleet:
        task = await fleet.runtime.send("go")
        await until_working(await fleet.deploy(new), "yes", 60, task_id=task.id)
        assert (await fleet.runtime.get(task.id)).state is TaskState.WORKING
        assert reason in (await fleet.records(task.id))["held"].decode() and reason in caplog.text
        assert fleet.runtime.statistics().turns == 0
        assert (await (await fleet.deploy(old)).wait(task.id)).text == "['A'] yes"
        assert "held" not in await fleet.records(task.id)
    assert calls == ["A"]


async def test_a_parallel_step_with_other_arguments_is_held_too(autojump_clock):
    calls = Calls()

    def fan_out(*queries):
        async def behaviour(turn):
            async with trio.open_nursery() as nursery:
                for query in queries:
                    nursery.start_soon(turn.step, "search", calls.slow, query)
            await turn.sleep(100)

        return behaviour

    async with fleet_of(fan_out("a", "b")) as fleet:
        task_id = await until_working(fleet.runtime, seconds=10)
        await fleet.deploy(fan_out("a", "B"))
        await trio.sleep(200)
        assert "held" in await fleet.records(task_id)
        task = await (await fleet.deploy(fan_out("c", "b", "a"))).wait(task_id)
    assert (task.state, sorted(calls)) == (TaskState.COMPLETED, list("abc"))


async def test_an_answer_is_never_given_to_a_question_with_new_words(autojump_clock):
    def asking(question):
        async def behaviour(turn):
            return (await turn.ask(question)).text

        return behaviour

    async with fleet_of(asking("Keep it?")) as fleet:
        task = await fleet.runtime.send("go")
        task = await (await fleet.deploy(asking("Delete it?"))).send("yes", task_id=task.id)
        assert (task.state, task.text) == (TaskState.INPUT_REQUIRED, "Delete it?")
        assert (await fleet.runtime.send("no", task_id=task.id)).text == "no"


async def test_a_turn_that_was_begun_without_the_flag_is_not_run_again(autojump_clock):
    calls = Calls()

    async def behaviour(turn):
        await calls.slow("unrecorded", 10)

    async with fleet_of(agent_of(behaviour)) as fleet:
        task_id = await until_working(fleet.runtime)
        task = await (await fleet.crash(behaviour)).wait(task_id)
    assert (task.state, calls) == (TaskState.FAILED, ["unrecorded"])

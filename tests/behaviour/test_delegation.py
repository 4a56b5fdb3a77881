"""A turn that hands work to another agent."""

import pytest
import trio

from a2a_actors import Ask, TaskState
from tests.behaviour.durable.helpers import applied, fleet_of, until_working
from tests.support import agent_of, running


async def writer(turn):
    if turn.text == "ask":
        return Ask("Which tone?")
    async with turn.artifact("draft") as out:
        for word in turn.text.split():
            await out.write(f"{word} ")
            await trio.sleep(10)
    return None


def parent_of(child, relay=False):
    async def behaviour(turn):
        task = await turn.delegate(child, turn.text, relay=relay)
        return f"[{task.state}: {task.text}]"

    return behaviour


async def children(child):
    return [str(task.state) for task in (await child.list()).tasks]


@pytest.mark.parametrize("is_durable", [False, True])
async def test_a_child_may_outlast_the_turn_timeout_and_its_output_is_relayed(autojump_clock, is_durable):
    async with running(writer) as child:
        parent = agent_of(parent_of(child, relay=True), durable=is_durable)
        async with fleet_of(parent, turn_timeout=5) as fleet:
            task_id = await until_working(fleet.runtime, "a b c", 15)
            assert (await fleet.runtime.get(task_id)).artifacts[0].text == "a b "
            task = await fleet.runtime.wait(task_id)
    assert [artifact.text for artifact in task.artifacts] == ["a b c ", "[completed: a b c ]"]


@pytest.mark.parametrize("stop", ["crash", "deploy"])
@pytest.mark.parametrize("seconds", [0, 0.003, 0.006, 15])
async def test_a_restart_rejoins_the_same_child(autojump_clock, stop, seconds):
    async with running(writer) as child, fleet_of(parent_of(child, relay=True)) as fleet:
        task_id = await until_working(fleet.runtime, "a b c d", seconds)
        await getattr(fleet, stop)()
        assert trio.current_time() < seconds + 1
        await fleet.runtime.wait(task_id)
        assert await children(child) == ["completed"]
        assert (await applied(fleet.runtime, task_id))[1] == "a b c d [completed: a b c d ]"


async def test_a_childs_question_goes_to_our_caller(autojump_clock):
    async with running(writer) as child, fleet_of(parent_of(child, relay=True)) as fleet:
        task = await fleet.runtime.send("ask")
        assert (task.state, task.text) == (TaskState.INPUT_REQUIRED, "Which tone?")
        task = await (await fleet.crash()).send("dry", task_id=task.id)
        assert (task.artifacts[-1].text, await children(child)) == ("[completed: dry ]", ["completed"])


async def test_without_relay_a_parked_child_is_returned(autojump_clock):
    async with running(writer) as child, running(parent_of(child)) as runtime:
        assert (await runtime.send("ask")).text == "[input-required: Which tone?]"


@pytest.mark.parametrize(
    ("text", "is_durable", "restarts"), [("a b", False, False), ("a b", True, True), ("ask", True, True)]
)
async def test_cancelling_the_parent_cancels_the_child(autojump_clock, text, is_durable, restarts):
    async with (
        running(writer) as child,
        fleet_of(agent_of(parent_of(child, relay=True), durable=is_durable)) as fleet,
    ):
        task_id = await until_working(fleet.runtime, text)
        await (await fleet.crash() if restarts else fleet.runtime).cancel(task_id)
        await trio.sleep(2)
        assert await children(child) == ["canceled"]
        assert fleet.runtime.statistics().turns == 0

"""The promises on contexts."""

import pytest
import trio
from msgspec import Struct
from trio.testing import wait_all_tasks_blocked

from a2a_actors import Ask, Fail, TaskState, Turn
from tests.actors.helpers import FaultyStore
from tests.support import agent_of, running


def recorder(log):
    async def behaviour(turn):
        log.append(f"+{turn.text}")
        await trio.sleep(1)
        log.append(f"-{turn.text}")

    return behaviour


@pytest.mark.parametrize("shared", [False, True])
async def test_turns_of_a_context_run_one_at_a_time_in_order(autojump_clock, shared):
    log = []
    async with running(recorder(log), store=FaultyStore() if shared else "memory") as runtime:
        tasks = [await runtime.send(str(n), context_id="c", wait=False) for n in range(20)]
        assert (await runtime.get(tasks[-1].id)).state is TaskState.SUBMITTED
        await runtime.cancel(tasks[5].id)
        await runtime.wait(tasks[-1].id)
    assert log == [f"{sign}{n}" for n in range(20) if n != 5 for sign in "+-"]


async def test_serial_contexts_can_be_turned_off(autojump_clock):
    log = []
    async with running(agent_of(recorder(log), serial_contexts=False)) as runtime:
        for text in "ab":
            await runtime.send(text, context_id="c", wait=False)
    assert [entry[0] for entry in log] == list("++--")


async def test_a_parked_task_does_not_hold_its_context(autojump_clock):
    async with running() as runtime:
        parked = await runtime.send("ask", context_id="c")
        assert (await runtime.send("echo b", context_id="c")).text == "b"
        assert (await runtime.send("echo a", task_id=parked.id)).text == "a"


@pytest.mark.parametrize("path", [["own"], ["other", "own"]])
async def test_a_behaviour_that_waits_on_its_own_context_gets_an_error(autojump_clock, path):
    async def behaviour(turn):
        if turn.text:
            context, _, rest = turn.text.partition(" ")
            return (await runtime.send(rest, context_id=context)).text
        return "deadlock"

    async with running(behaviour) as runtime:
        start = trio.current_time()
        task = await runtime.send(" ".join(path), context_id="own")
        assert "cannot wait for another in its own context" in task.text
        assert trio.current_time() == start


async def test_a_behaviour_may_queue_a_turn_in_its_own_context(autojump_clock):
    async def behaviour(turn):
        if turn.text == "first":
            return (await runtime.send("second", context_id=turn.context_id, wait=False)).id
        return "ran"

    async with running(behaviour) as runtime:
        assert (await runtime.wait((await runtime.send("first")).text)).text == "ran"


class Tally(Struct):
    words: list[str] = []


async def test_memory_is_typed_and_saved_with_the_outcome_only(autojump_clock):
    async def behaviour(turn: Turn[None, Tally]):
        turn.memory.words.append(turn.text)
        if turn.text == "raise":
            raise RuntimeError
        await trio.sleep(1)
        return Fail("no") if turn.text == "fail" else " ".join(turn.memory.words)

    async with running(agent_of(behaviour, memory=Tally)) as runtime:
        for text in ("a", "raise", "fail"):
            await runtime.send(text, context_id="c")
        cancelled = await runtime.send("cancel", context_id="c", wait=False)
        await wait_all_tasks_blocked()
        await runtime.cancel(cancelled.id)
        assert (await runtime.send("b", context_id="c")).text == "a fail b"
        assert (await runtime.send("b", context_id="d")).text == "b"


async def test_the_conversation_has_earlier_turns_in_the_order_they_came(autojump_clock):
    seen = []

    async def behaviour(turn):
        seen.append(await turn.conversation(last=7))
        if turn.text == "ask":
            return Ask("which?")
        if turn.text == "crash":
            raise RuntimeError
        await turn.status("thinking")
        async with turn.artifact() as out:
            await out.write("re: ")
            await out.write(turn.text)
        return None

    async with running(behaviour) as runtime:
        await runtime.send("old", context_id="c")
        parked = await runtime.send("ask", context_id="c")
        await runtime.send("crash", context_id="c")
        await runtime.send("between", context_id="c")
        await runtime.send("that", task_id=parked.id)
        await runtime.send("now", context_id="c", wait=False)
        await runtime.send("queued behind", context_id="c")
    chat = seen[-2].as_chat()
    assert [message["content"] for message in chat] == [
        "ask", "which?", "crash", "between", "re: between", "that", "re: that",
    ]  # fmt: skip
    assert [message["role"] for message in chat[:2]] == ["user", "assistant"]
    assert not seen[-2].incomplete


async def test_the_conversation_says_when_older_tasks_are_gone(autojump_clock):
    async def behaviour(turn):
        earlier = await turn.conversation(last=int(turn.text))
        return f"{len(earlier)} {earlier.incomplete}"

    async with running(behaviour, limits={"max_memory_finished_tasks": 2}) as runtime:
        answers = [(await runtime.send(last, context_id="c")).text for last in "99994"]
    assert answers == ["0 False", "2 False", "4 False", "4 True", "4 False"]

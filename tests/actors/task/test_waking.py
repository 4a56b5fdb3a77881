"""What ends a task's rest, other than an answer: `resume`, and a timeout with a behaviour of its own."""

import threading

import pytest
import trio

from a2a_actors import Ask, MemoryStore, NeedAuth, Role, TaskState, Turn, UnsupportedOperation, Wait
from tests.actors.helpers import FaultyStore
from tests.support import agent_of, eventually, running


async def deploy(turn):
    if turn.state is None:
        return Wait(state="built")
    if turn.state == "built":
        assert turn.message.role is not Role.USER
        return Ask(f"Deploy {turn.text}?", state="asked")
    return f"{turn.text}: {[message.text for message in await turn.conversation()]}"


async def test_resume_never_answers_a_question_and_is_not_the_users_words(autojump_clock):
    async with running(deploy) as runtime:
        task = await runtime.send("build", wait=False)
        await runtime.resume(task.id, "build 7")
        assert (await runtime.wait(task.id)).text == "Deploy build 7?"
        with pytest.raises(UnsupportedOperation, match="question"):
            await runtime.resume(task.id, "build 7")
        done = await runtime.send("yes", task_id=task.id)
    assert [message.text for message in done.history] == ["build", "Deploy build 7?", "yes"]
    assert done.text == "yes: ['build', 'Deploy build 7?']"


async def test_resume_wakes_a_task_that_needs_authorization(autojump_clock):
    async def behaviour(turn):
        return f"with {turn.text}" if turn.state else NeedAuth("Sign in", state=True)

    async with running(behaviour) as runtime:
        task = await runtime.send("go")
        await runtime.resume(task.id, "a secret token")
        done = await runtime.wait(task.id)
    assert (done.text, "secret" in repr(done.history)) == ("with a secret token", False)


async def test_a_script_can_resume_a_task_without_running_its_turn(autojump_clock):
    store, ran_in = MemoryStore(shared=True), []

    def agent(name):
        async def behaviour(turn):
            ran_in.append(name)
            return turn.text if turn.state else Wait(state=True)

        return behaviour

    async with running(agent("server"), store=store) as server:
        task = await server.send("go", wait=False)
        await trio.sleep(1)
        async with running(agent("script"), store=FaultyStore(store), run_turns=False) as script:
            await script.resume(task.id, "ready")
            assert (await script.send("new", wait=False)).state is TaskState.SUBMITTED
            assert (await script.wait(task.id, max_wait=3)).text == "ready"
    assert set(ran_in) == {"server"}


async def remind(turn: Turn[int]):
    if turn.state == 2:
        return f"Gave up; the message was {turn.text!r}"
    return Ask("Still there?", state=turn.state + 1, timeout=60, then=answered, on_timeout=remind)


async def answered(turn):
    return f"Answered after {turn.state} reminders"


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("pause", [Ask, Wait])
async def test_on_timeout_runs_in_place_of_a_failure(autojump_clock, shared, pause):
    async def first(turn):
        return pause("Well?", state=0, timeout=60, then=answered, on_timeout=remind)

    agent = agent_of(first, behaviours=[remind, answered])
    async with running(agent, store=MemoryStore(shared=shared), limits={"max_token_age": 5}) as runtime:
        ignored, late = [await runtime.send("go", wait=False) for _ in range(2)]
        await trio.sleep(70)
        assert (await runtime.send("here", task_id=late.id)).text == "Answered after 1 reminders"
        await trio.sleep(120)
        assert (await runtime.get(ignored.id)).text == "Gave up; the message was ''"


async def test_a_timeout_waits_for_room_to_run(autojump_clock):
    async def first(turn):
        return await trio.sleep(100) if turn.text == "work" else Wait(timeout=10, on_timeout=late)

    async def late(turn):
        return "late"

    async with running(agent_of(first, behaviours=[late]), limits={"max_running_turns": 1}) as runtime:
        task = await runtime.send("wait", wait=False)
        await trio.sleep(1)
        await runtime.send("work")
        assert (await runtime.wait(task.id, max_wait=2)).text == "late"


async def test_on_timeout_needs_a_timeout(autojump_clock):
    async def behaviour(turn):
        return Ask("Well?", on_timeout=behaviour)

    async with running(behaviour) as runtime:
        assert "on_timeout needs timeout=" in (await runtime.send("go")).text


async def test_a_turn_that_waits_for_a_thread_at_shutdown_is_left_for_the_next_runtime():
    store, ran = MemoryStore(shared=True), []

    def behaviour(turn):
        ran.append(turn.text)
        turn.sleep(60 if turn.text == "slow" else 0)
        return threading.current_thread() is not threading.main_thread() and "done"

    agent = agent_of(behaviour, max_threads=1)
    async with running(agent, store=store, limits={"shutdown_grace": 0.05}) as runtime:
        slow = await runtime.send("slow", wait=False)
        await eventually(lambda: ran)
        waiting = await runtime.send("waiting", wait=False)
    async with running(agent, store=store) as runtime:
        assert (await runtime.wait(waiting.id)).text == "done"
        assert (await runtime.get(slow.id)).state is TaskState.FAILED
    assert ran == ["slow", "waiting"]

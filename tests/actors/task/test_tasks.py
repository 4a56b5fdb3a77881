"""The promises on tasks. A name such as py#296 is a report against another A2A library."""

import contextvars

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from a2a_actors import (
    Ask,
    InternalError,
    InvalidParams,
    StillWorking,
    TaskNotCancelable,
    TaskNotFound,
    TaskState,
    Turn,
    TurnEnded,
    UnsupportedOperation,
    Wait,
)
from a2a_actors.actors.task.machine import TaskMachine
from tests.actors.helpers import FaultyStore, actors, collect, counted, states_of, text_of
from tests.support import agent_of, open_runtime, running


async def test_an_agent_that_returns_nothing_completes(autojump_clock):  # go#78
    async with running() as runtime:
        assert (await runtime.send("quit")).state is TaskState.COMPLETED


async def test_an_agent_that_raises_fails_and_its_secret_is_in_the_log_only(
    autojump_clock, caplog
):  # py#1067, py PR 1183
    async with running() as runtime:
        task = await runtime.send("crash")
    assert task.state is TaskState.FAILED
    assert task.history[0].text == "crash"
    assert "secret-detail" not in repr(task)
    assert "secret-detail" in caplog.text
    assert task.text.rpartition(" ")[2] in caplog.text


@pytest.mark.parametrize(
    "error", [SystemExit(3), KeyboardInterrupt(), BaseExceptionGroup("x", [SystemExit()])]
)
async def test_no_exception_of_a_behaviour_harms_another_task(autojump_clock, error):
    async def behaviour(turn):
        await trio.sleep(1 if turn.text == "raise" else 2)
        if turn.text == "raise":
            raise error
        return "fine"

    async with running(behaviour) as runtime:
        other = await runtime.send("work", wait=False)
        assert (await runtime.send("raise")).state is TaskState.FAILED
        assert (await runtime.wait(other.id)).text == "fine"


async def test_a_silent_agents_task_can_be_read_and_cancelled_at_once(autojump_clock):  # py#253, py#1170
    async with running() as runtime:
        start = trio.current_time()
        task = await runtime.send("sleep 600000", wait=False)
        await wait_all_tasks_blocked()
        assert (await runtime.get(task.id)).state is TaskState.WORKING
        async with runtime.subscribe(task.id) as events:
            assert (await runtime.cancel(task.id)).state is TaskState.CANCELED
            assert states_of([event async for event in events]) == ["working", "canceled"]
        assert await runtime.cancel(task.id) == await runtime.get(task.id)
        assert trio.current_time() == start


async def test_a_parked_task_can_be_cancelled_and_a_finished_one_cannot(autojump_clock):  # py#1170
    async with running() as runtime:
        assert (await runtime.cancel((await runtime.send("ask")).id)).state is TaskState.CANCELED
        with pytest.raises(TaskNotCancelable, match="already completed"):
            await runtime.cancel((await runtime.send("quit")).id)


@pytest.mark.parametrize("latency", [None, 0.001])
@pytest.mark.parametrize("ticks", range(14))
async def test_a_cancel_that_races_completion_leaves_one_terminal_state(
    autojump_clock, ticks, latency
):  # js PR 636
    async with running(store=FaultyStore() if latency else "memory") as runtime:
        async with runtime.stream("stream 3 1" if latency else "stream 3") as stream:
            task_id = (await anext(stream)).task.id
            for _ in range(ticks):
                await trio.sleep((latency or 0) / 2)
            try:
                answer = (await runtime.cancel(task_id)).state
            except TaskNotCancelable:
                answer = TaskState.COMPLETED
            seen = [event.status.state async for event in stream if event.status]
        assert [state for state in seen if state.is_finished] == [answer]
        assert (await runtime.get(task_id)).state is answer


async def test_a_message_to_a_task_in_mid_turn_or_finished_is_refused(autojump_clock):  # js PR 632
    async with running() as runtime:
        task = await runtime.send("sleep 1000", wait=False)
        with pytest.raises(UnsupportedOperation, match="not asking for a message"):
            await runtime.send("echo again", task_id=task.id)
        assert len((await runtime.wait(task.id)).history) == 1
        with pytest.raises(UnsupportedOperation, match="is completed"):
            await runtime.send("echo again", task_id=task.id)


async def test_a_doubled_answer_cannot_answer_the_next_question(autojump_clock):
    results = []

    async def answer(runtime, task_id):
        try:
            results.append((await runtime.send("ask", task_id=task_id)).state)
        except UnsupportedOperation:
            results.append("refused")

    async with running(store=FaultyStore()) as runtime:
        task = await runtime.send("ask")
        async with trio.open_nursery() as nursery:
            nursery.start_soon(answer, runtime, task.id)
            nursery.start_soon(answer, runtime, task.id)
    assert results == ["refused", TaskState.INPUT_REQUIRED]


@pytest.mark.parametrize("shared", [False, True])
async def test_an_answer_is_accepted_the_instant_its_question_shows(autojump_clock, shared):  # go#303
    async with running(store=FaultyStore() if shared else "memory") as runtime:
        task = await runtime.send("ask")
        async with runtime.subscribe(task.id) as events:
            questions = 0
            async for event in events:
                if event.status and event.status.state.is_parked:
                    questions += 1
                    await runtime.send("ask" if questions < 50 else "quit", task_id=task.id, wait=False)
    assert questions == 50


async def test_a_follow_ups_context_is_inferred_and_a_wrong_one_refused(autojump_clock):  # py PR 1208
    async with running() as runtime:
        task = await runtime.send("ask")
        with pytest.raises(InvalidParams, match="contextId"):
            await runtime.send("echo a", task_id=task.id, context_id="other")
        done = await runtime.send("echo a", task_id=task.id)
        assert {message.context_id for message in done.history} == {task.context_id}
        assert [message.text for message in done.history] == ["ask", "next?", "echo a"]


async def test_another_caller_or_tenant_learns_nothing(autojump_clock):  # py#1159
    async def behaviour(turn):
        turn.memory["turns"] = turn.memory.get("turns", 0) + 1
        return Ask(f"{turn.caller}/{turn.tenant} {turn.memory['turns']} {len(await turn.conversation())}")

    async with running(behaviour) as runtime:
        owner = runtime.acting_as("ann", tenant="a")
        task = await owner.send("hello")
        assert task.text == "ann/a 1 0"
        for other in (runtime, runtime.acting_as("bob", tenant="a"), runtime.acting_as("ann", tenant="b")):
            for attempt in (other.get, other.cancel, other.wait, other.list_push_configs):
                with pytest.raises(TaskNotFound):
                    await attempt(task.id)
            with pytest.raises(TaskNotFound):
                await other.send("yes", task_id=task.id)
            with pytest.raises(TaskNotFound):
                await collect(other.subscribe(task.id, last_event_id="1"))
            assert (await other.list(context_id=task.context_id)).total_size == 0
            assert (await other.send("hello", context_id=task.context_id)).text.endswith(" 1 0")
        assert (await owner.send("again", task_id=task.id)).text == "ann/a 2 2"


async def test_a_cancelled_send_cancels_its_task_unless_detached(autojump_clock):
    async with running() as runtime:
        for detach, state in ((False, TaskState.CANCELED), (True, TaskState.WORKING)):
            with trio.move_on_after(1):
                await runtime.send("sleep 5000", detach=detach)
            assert (await runtime.list()).tasks[0].state is state


async def test_waiting_goes_on_after_max_wait(autojump_clock):
    async with running() as runtime:
        with pytest.raises(StillWorking) as caught:
            await runtime.send("sleep 5000", max_wait=1)
        assert (await runtime.wait(caught.value.task_id)).state is TaskState.COMPLETED


async def test_actors_return_to_their_baseline(autojump_clock):  # py#1101
    limits = {"max_cancellation_tokens": 5, "max_context_locks": 5}
    async with running(limits=limits) as runtime:
        await wait_all_tasks_blocked()
        root = trio.lowlevel.current_root_task()
        baseline = count_tasks(root)
        for number in range(700):
            await runtime.send("echo a", context_id=f"context {number}")
            await runtime.send("ask")
            async with runtime.stream("stream 3 10"):
                pass
        await trio.sleep(3601)
        left = dict(runtime.statistics().actors)
        assert left.pop("context") <= 5
        assert left == {"task": 0, "subscriber": 0, "push": 0, "courier": 0}
        assert count_tasks(root) == baseline


async def test_a_send_with_no_context_id_starts_no_context_actor(autojump_clock):
    async with running() as runtime:
        first = await runtime.send("sleep 1000", wait=False)
        await runtime.send("echo a")
        assert actors(runtime, "context") == 0
        await runtime.send("echo b", context_id=first.context_id)
        assert (trio.current_time(), actors(runtime, "context")) == (1, 1)


def count_tasks(task):
    return 1 + sum(count_tasks(child) for nursery in task.child_nurseries for child in nursery.child_tasks)


async def test_output_of_an_ended_turn_is_refused(autojump_clock):
    turns = []

    async def behaviour(turn):
        turns.append(turn)

    async with running(behaviour) as runtime:
        task = await runtime.send("go")
        with pytest.raises(TurnEnded, match=task.id):
            await turns[0].status("late")
        with pytest.raises(TurnEnded):
            await turns[0].artifact().write("late")
        assert await runtime.get(task.id) == task


async def test_a_turn_starts_with_clean_context_variables(autojump_clock):
    variable = contextvars.ContextVar("variable", default="clean")

    async def behaviour(turn):
        return variable.get()

    async with running(behaviour) as runtime:
        variable.set("the caller's")
        assert (await runtime.send("go")).text == "clean"


async def test_a_turn_gets_nothing_that_an_earlier_one_left_on_its_trio_task(autojump_clock):
    variable = contextvars.ContextVar("variable", default="clean")
    turns, trio_tasks = [], []

    async def behaviour(turn):
        turns.append(turn)
        trio_tasks.append(trio.lowlevel.current_task())
        if turn.text == "leave a scope open":
            trio.move_on_after(1).__enter__()
            return None
        found = variable.get()
        variable.set("left over")
        await trio.sleep(2)
        return found

    async with running(behaviour) as runtime:
        answers = [(await runtime.send(text)).text for text in ("a", "b", "leave a scope open", "c")]
        assert answers == ["clean", "clean", "", "clean"]
        assert trio_tasks[0] is trio_tasks[2] is not trio_tasks[3]
        with pytest.raises(TurnEnded):
            turns[0].nursery.start_soon(trio.sleep_forever)


async def test_a_crashed_actor_answers_its_callers_and_its_task_is_settled(autojump_clock, monkeypatch):
    async with open_runtime(agent_of(work_a_while)) as runtime:
        task, other = [await runtime.send("go", wait=False) for _ in range(2)]
        await wait_all_tasks_blocked()
        with monkeypatch.context() as patch:
            patch.setattr(TaskMachine, "_conclude", lambda *_, **__: patch.undo() or 1 / 0)
            with pytest.raises(InternalError):
                await runtime.cancel(task.id)
        assert (await runtime.wait(task.id)).state is TaskState.FAILED
        assert (await runtime.wait(other.id)).state is TaskState.COMPLETED
        assert (counted(runtime, "errors.crash"), actors(runtime, "task")) == (1, 0)


async def work_a_while(turn):
    await trio.sleep(5)


async def start_job(turn: Turn):
    await trio.sleep(1)
    return Wait("Job started", state={"job": 7}, then=finish_job)


async def finish_job(turn: Turn[dict]):
    await trio.sleep(1)
    return f"{turn.state['job']}: {turn.text}"


JOBS = agent_of(start_job, behaviours=[finish_job])


async def test_a_waiting_task_looks_working_and_keeps_streams_open_until_resumed(autojump_clock):  # js#620
    async with running(JOBS) as runtime, trio.open_nursery() as nursery:

        @nursery.start_soon
        async def hours_later():
            await trio.sleep(5 * 3600)
            (task,) = (await runtime.acting_as("ann").list()).tasks
            assert (task.state, runtime.statistics().turns) == (TaskState.WORKING, 0)
            with pytest.raises(UnsupportedOperation):
                await runtime.acting_as("ann").send("done?", task_id=task.id)
            await runtime.resume(task.id, "ready")

        events = await collect(runtime.acting_as("ann").stream("go"))
    assert text_of(events) == "7: ready"
    assert set(states_of(events)[1:-1]) == {"working"}


async def test_resume_may_come_before_the_wait_and_is_safe_to_repeat(autojump_clock):
    async with running(JOBS) as runtime:
        task = await runtime.send("go", wait=False)
        await runtime.resume(task.id, "ready", key="job 7")
        await runtime.resume(task.id, "ready", key="job 7")
        with pytest.raises(UnsupportedOperation):
            await runtime.resume(task.id, "ready")
        done = await runtime.wait(task.id)
        assert await runtime.resume(task.id, "ready", key="job 7") == done
        assert (done.text, len(done.history)) == ("7: ready", 1)


@pytest.mark.parametrize("shared", [False, True])
async def test_sends_with_one_idempotency_key_run_once(autojump_clock, shared):  # A2A#928
    runs, results = [], []

    async def behaviour(turn):
        runs.append(turn.text)
        await trio.sleep(1)
        return Ask("more?")

    async def send(runtime, text, options):
        results.append(await runtime.send(text, **options))

    async with running(behaviour, store=FaultyStore() if shared else "memory") as runtime:
        for text in ("first", "answer"):
            options = {"idempotency_key": text, "task_id": results[0].id if results else ""}
            async with trio.open_nursery() as nursery:
                for _ in range(5):
                    nursery.start_soon(send, runtime, text, options)
            await send(runtime, text, options)
            assert len({repr(task) for task in results[-6:]}) == 1
        with pytest.raises(InvalidParams, match="Idempotency-Key"):
            await runtime.send("other", idempotency_key="first")
        await runtime.acting_as("bob").send("first", idempotency_key="first")
    assert runs == ["first", "answer", "first"]

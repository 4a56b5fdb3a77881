"""Each limit on a size or a count. An error names the limit and its value."""

import pytest
import trio

from a2a_actors import (
    Ask,
    ConfigError,
    HandlerLimits,
    LimitExceeded,
    Message,
    Part,
    Role,
    TaskState,
    Unavailable,
)
from a2a_actors.protocol.requests import Operation, SubscribeToTaskRequest
from a2a_actors.runtime.reader import BatchReader
from a2a_actors.runtime.request_context import RequestContext
from tests.actors.helpers import actors
from tests.support import running


def message(**fields):
    return Message(**{"message_id": "m", "role": Role.USER, "parts": (Part(text="quit"),), **fields})


@pytest.mark.parametrize("value", [0, -1, "5", None, True, float("nan")])
def test_a_bad_limit_names_its_field(value):
    with pytest.raises(ConfigError, match="turn_timeout"):
        HandlerLimits().replace(turn_timeout=value)


async def test_max_id_length(autojump_clock):
    async with running(limits={"max_id_length": 10}) as runtime:
        parked = await runtime.send("ask", context_id="c" * 10)
        await runtime.send(message(message_id="m" * 36))
        assert (await runtime.send("quit", task_id=parked.id)).state is TaskState.COMPLETED
        with pytest.raises(LimitExceeded, match=r"contextId.*max_id_length=10"):
            await runtime.send("quit", context_id="c" * 11)
        with pytest.raises(LimitExceeded, match="max_id_length=10"):
            await runtime.get("t" * 37)
        with pytest.raises(LimitExceeded, match="effective_max_message_id_length=36"):
            await runtime.send(message(message_id="m" * 37))


async def test_max_metadata_size_holds_wherever_metadata_stands(autojump_clock):
    fits, too_big = ({"k": "x" * (2**20 - 8 + extra)} for extra in (0, 1))

    async def behaviour(turn):
        return Part(text="a", metadata=too_big) if turn.text == "write" else None

    async with running(behaviour) as runtime:
        await runtime.send("go", metadata=fits)
        for field, attempt in (
            ("^metadata", lambda: runtime.send("go", metadata=too_big)),
            ("^message.metadata", lambda: runtime.send(message(metadata=too_big))),
            (r"parts\[1\].metadata", lambda: runtime.send(["go", Part(text="a", metadata=too_big)])),
        ):
            with pytest.raises(LimitExceeded, match=f"{field}.*max_metadata_size=1048576"):
                await attempt()
        assert "max_metadata_size=1048576" in (await runtime.send("write")).text


async def test_max_json_depth(autojump_clock):
    def nested(depth):
        value = {}
        for _ in range(depth):
            value = {"a": value}
        return value

    async def behaviour(turn):
        return nested(int(turn.text)) if turn.text else turn.data()

    async with running(behaviour) as runtime:
        assert (await runtime.send(nested(90))).data == nested(90)
        for depth in (100, 50_000):
            with pytest.raises(LimitExceeded, match="max_json_depth=100"):
                await runtime.send(nested(depth))
            assert "max_json_depth=100" in (await runtime.send(str(depth))).text


async def test_max_artifacts_per_task_counts_across_turns(autojump_clock):
    async def behaviour(turn):
        for _ in range(int(turn.text)):
            await turn.artifact().write("a")
        return Ask("more?")

    async with running(behaviour) as runtime:
        task = await runtime.send("1", task_id=(await runtime.send("999")).id)
        assert task.state is TaskState.INPUT_REQUIRED
        task = await runtime.send("1", task_id=task.id)
    assert "max_artifacts_per_task=1000" in task.text
    assert "start a new task in the same context" in task.text
    assert len(task.artifacts) == 1000


async def test_max_parts_per_artifact_raises_in_the_behaviour_and_counts_merged_text_once(autojump_clock):
    async def behaviour(turn):
        async with turn.artifact() as out:
            await out.write([Part(data=n) for n in range(9999)])
            for _ in range(5):
                await out.write("text")
            with pytest.raises(LimitExceeded, match="max_parts_per_artifact=10000"):
                await out.write({"one": "more"})

    async with running(behaviour) as runtime:
        task = await runtime.send("go")
    assert (task.state, len(task.parts)) == (TaskState.COMPLETED, 10_000)


async def test_max_task_size_bounds_output_and_answers(autojump_clock):
    async with running(limits={"max_task_size": 10_000}) as runtime:
        task = await runtime.send("stream 100 0 0 1000")
        assert "max_task_size=10000" in task.text
        assert 8000 < len(task.artifacts[0].text) < 10_000
        parked = await runtime.send(["ask", "x" * 6000])
        with pytest.raises(LimitExceeded, match="max_task_size=10000"):
            await runtime.send(["quit", "x" * 6000], task_id=parked.id)
        assert (await runtime.send("quit", task_id=parked.id)).state is TaskState.COMPLETED


@pytest.mark.parametrize(
    ("limit", "context_id", "admitted"),
    [("max_running_turns", "", 3), ("max_waiting_turns_per_context", "c", 4)],
)
async def test_turns_past_a_limit_are_refused_at_once(autojump_clock, limit, context_id, admitted):
    async with running(limits={limit: 3}) as runtime:
        for _ in range(admitted):
            await runtime.send("sleep 1000", context_id=context_id, wait=False)
        with pytest.raises(Unavailable, match=f"{limit}=3"):
            await runtime.send("quit", context_id=context_id)
        assert (await runtime.list()).total_size == admitted
        await trio.sleep(1.5)
        await runtime.send("quit", context_id=context_id)


async def test_max_memory_unfinished_size_refuses_new_tasks_and_keeps_the_old(autojump_clock):
    async with running(limits={"max_memory_unfinished_size": 10_000}) as runtime:
        parked = await runtime.send(["ask", "x" * 10_000])
        with pytest.raises(Unavailable, match="max_memory_unfinished_size=10000"):
            await runtime.send("quit")
        await runtime.send("quit", task_id=parked.id)
        await runtime.send("quit")


async def test_max_cancellation_tokens_evicts_idle_tasks_only(autojump_clock):
    async with running(limits={"max_cancellation_tokens": 3}) as runtime:
        parked = [await runtime.send("ask") for _ in range(10)]
        assert actors(runtime, "task") == 3
        for task in parked:
            await runtime.send("sleep 1000", task_id=task.id, wait=False)
        assert actors(runtime, "task") == 10
        assert {(await runtime.wait(task.id)).state for task in parked} == {TaskState.COMPLETED}


async def test_max_context_locks_evicts_free_contexts_only(autojump_clock):
    async with running(limits={"max_context_locks": 3}) as runtime:
        start = trio.current_time()
        for n in range(10):
            await runtime.send("sleep 1000", context_id=str(n), wait=False)
        assert actors(runtime, "context") == 10
        await runtime.send("quit", context_id="0")
        assert trio.current_time() == start + 1
        await trio.sleep(1)
        assert actors(runtime, "context") == 3


async def test_subscribe_replay_limit_pages_a_long_replay(autojump_clock):
    async with running() as runtime:
        task = await runtime.send("stream 2500")
        request = SubscribeToTaskRequest(id=task.id)
        reader = BatchReader(
            await runtime.service.handle(Operation.SUBSCRIBE, request, RequestContext(last_event_id="2"))
        )
        sizes = []
        while batch := await reader.receive():
            sizes.append(len(batch.events))
    assert sizes == [1, 1000, 1000, 501]

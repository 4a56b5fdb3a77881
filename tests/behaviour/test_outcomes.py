"""Each row of the table of what a behaviour returns."""

import json
from dataclasses import dataclass

import msgspec
import pytest
import trio

from a2a_actors import Ask, Done, Fail, NeedAuth, Part, Reject, Reply, TaskState, Turn, UnsupportedOperation
from a2a_actors.protocol import codec
from a2a_actors.protocol.requests import Operation, SendMessageRequest
from a2a_actors.runtime.request_context import RequestContext
from a2a_actors.stores.memory import MemoryStore
from tests.support import agent_of, running


@dataclass
class Trip:
    city: str
    days: int = 1


async def result_of(value):
    async def behaviour(turn):
        return value

    async with running(behaviour) as runtime:
        return await runtime.send("go")


@pytest.mark.parametrize(
    ("value", "parts"),
    [
        (None, ()),
        ("", (Part(text=""),)),
        (b"\0", (Part(raw=b"\0", media_type="application/octet-stream"),)),
        ({"n": 2**70}, (Part(data={"n": 2**70}),)),
        (Trip("Rome"), (Part(data={"city": "Rome", "days": 1}),)),
        (["a", Part(url="u", filename="f")], (Part(text="a"), Part(url="u", filename="f"))),
        (Part(data=msgspec.Raw(b"[1,\n2]")), (Part(data=[1, 2]),)),
    ],
)
async def test_content_completes_the_task_as_an_artifact(value, parts):
    task = await result_of(value)
    assert (task.state, task.parts, len(task.artifacts)) == (TaskState.COMPLETED, parts, len(parts[:1]))


@pytest.mark.parametrize(
    ("outcome", "state"),
    [
        (Done, "completed"),
        (Reply, "completed"),
        (Reject, "rejected"),
        (Fail, "failed"),
        (Ask, "input-required"),
        (NeedAuth, "auth-required"),
    ],
)
async def test_an_outcome_sets_the_state_and_the_caller_reads_its_text(outcome, state):
    task = await result_of(outcome("because"))
    assert (str(task.state), task.text, task.artifacts) == (state, "because", ())


async def test_parts_come_back_exactly_as_sent():
    parts = [
        Part(text="mirror"),
        Part(text=""),
        Part(raw=b"", filename="empty"),
        Part(data=None),
        Part(data={"int": 1, "float": 1.0, "big": 2**64}),
        Part(text="\0\u2028\U0001f600", metadata={"n": 1}, media_type="text/markdown"),
    ]
    async with running() as runtime:
        assert codec.encode((await runtime.send(parts)).parts) == codec.encode(parts)


@pytest.mark.parametrize(("text", "shape"), [("bare", "message"), ("after output", "task"), ("now", "task")])
async def test_reply_is_a_bare_message_only_for_a_blocking_send_with_no_output(text, shape):
    async def behaviour(turn):
        if turn.text == "after output":
            await turn.status("thinking")
        return Reply("hi")

    message = {"messageId": "m", "role": "ROLE_USER", "parts": [{"text": text}]}
    request = {"message": message, "configuration": {"returnImmediately": text == "now"}}
    async with running(behaviour) as runtime:
        response = await runtime.service.handle(
            Operation.SEND, codec.convert(request, SendMessageRequest), RequestContext()
        )
    assert list(json.loads(response)) == [shape]


async def unlisted(turn):
    pass


@pytest.mark.parametrize(
    ("value", "named"),
    [
        (42, "int is not content"),
        ({"x": float("nan")}, "NaN"),
        ({"x": object()}, "object"),
        ("\ud800", "surrogate"),
        (Part(text=b"bytes"), "take str"),
        (Part(text="a", filename=3), "filename"),
        (Done(3.5), "float is not content"),
        (Ask("?", then=unlisted), "behaviours=[unlisted]"),
        (Ask("?", then="unlisted"), "the function itself"),
        (Ask, "return Ask(...)"),
        (Done(metadata=["a"]), "must be a dict"),
        (Done(metadata={"x": "y" * 2**20}), "max_metadata_size"),
        (Ask("?", timeout=-1), "timeout"),
        (Ask("?", state=Trip("Rome")), "Turn[Trip]"),
    ],
)
async def test_a_bad_value_fails_its_turn_with_a_message_that_names_it(value, named):
    task = await result_of(value)
    assert task.state is TaskState.FAILED
    assert named in task.text


async def book(turn: Turn):
    return Ask("Which day?", state=Trip(city=turn.text), then=confirm)


async def confirm(turn: "Turn[Trip]"):
    if turn.text == "when?":
        return Ask("Any day.", state=turn.state)
    return f"{turn.state.city} on {turn.text} after {[message.text for message in turn.history][1:-1]}"


async def test_ask_carries_typed_state_to_the_next_behaviour_and_never_to_the_wire():
    async with running(agent_of(book, behaviours=[confirm])) as runtime:
        task = await runtime.send("Rome")
        assert b"city" not in codec.encode(task)
        assert b"confirm" not in codec.encode(task)
        await runtime.send("when?", task_id=task.id)
        done = await runtime.send("Monday", task_id=task.id)
    assert done.text == "Rome on Monday after ['Which day?', 'when?', 'Any day.']"


async def test_state_that_no_longer_loads_leaves_the_task_parked():
    async def changed(turn: Turn[list[int]]):
        pass

    store = MemoryStore(shared=True)
    async with running(agent_of(book, behaviours=[confirm]), store=store) as runtime:
        task = await runtime.send("Rome")
    async with running(agent_of(book, behaviours={"confirm": changed}), store=store) as runtime:
        with pytest.raises(UnsupportedOperation, match="no longer fits"):
            await runtime.send("Monday", task_id=task.id)
        assert await runtime.get(task.id) == task


async def test_a_child_that_raises_fails_the_turn():
    async def child():
        raise RuntimeError("secret")

    async def behaviour(turn):
        turn.nursery.start_soon(child)
        await trio.sleep_forever()

    async with running(behaviour) as runtime:
        assert (await runtime.send("go")).text.startswith("The agent failed. Reference: ")


async def test_a_behaviour_may_stop_its_own_children():
    async def behaviour(turn):
        turn.nursery.start_soon(trio.sleep_forever)
        turn.nursery.cancel_scope.cancel()
        return "done"

    async with running(behaviour) as runtime:
        assert (await runtime.send("go")).text == "done"

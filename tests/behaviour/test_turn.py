import pytest
import trio
from msgspec import Struct

from a2a_actors import (
    Agent,
    AgentSkill,
    ConfigError,
    ContentTypeNotSupported,
    Part,
    TaskState,
)
from tests.support import agent_of, running


class Order(Struct):
    count: int


async def test_a_turn_shows_its_message_and_request():
    async def behaviour(turn):
        assert turn.text == "one\ntwo"
        assert [part.filename for part in turn.files] == ["f.txt"]
        assert (turn.data(), turn.data(Order)) == ({"count": 3.0}, Order(3))
        assert (turn.metadata, turn.extensions) == ({"k": 1}, ("urn:x",))
        assert turn.accepted_output_modes == ("text/plain",)
        assert turn.history == (turn.message,)
        return f"{turn.task_id} {turn.context_id}"

    parts = ["one", Part(raw=b"x", filename="f.txt"), {"count": 3.0}, "two"]
    async with running(behaviour) as runtime:
        task = await runtime.send(
            parts, metadata={"k": 1}, extensions=["urn:x"], accepted_output_modes=["text/plain"]
        )
    assert task.text == f"{task.id} {task.context_id}"


async def test_data_of_the_wrong_shape_is_rejected_with_the_field():
    async def behaviour(turn):
        turn.data(Order)

    async with running(behaviour) as runtime:
        assert "$.count" in (await runtime.send({"count": "many"})).text
        assert "needs a data part" in (await runtime.send("text")).text


async def test_artifacts_have_names_and_can_be_replaced():
    async def tokens():
        yield "a"
        yield "b"

    async def behaviour(turn):
        await turn.stream(tokens(), name="answer")
        for draft in ("first", "second"):
            async with turn.artifact("notes", artifact_id="n", description="d", metadata={"k": 1}) as out:
                await out.write(draft)
        async with turn.artifact("never written"):
            pass

    async with running(behaviour) as runtime:
        answer, notes = (await runtime.send("go")).artifacts
    assert (answer.name, answer.text) == ("answer", "ab")
    assert (notes.artifact_id, notes.description, notes.metadata, notes.text) == (
        "n",
        "d",
        {"k": 1},
        "second",
    )


async def test_a_cancelled_stream_closes_its_generator():
    closed = trio.Event()

    async def tokens():
        try:
            while True:
                yield "x"
        finally:
            closed.set()

    async def behaviour(turn):
        await turn.stream(tokens())

    async with running(behaviour) as runtime, runtime.stream("go") as events:
        task_id = (await anext(events)).task.id
        while not (await anext(events)).text:
            pass
        assert (await runtime.cancel(task_id)).state is TaskState.CANCELED
        await closed.wait()


async def nothing(turn):
    pass


async def test_input_modes_are_enforced():
    async with running(agent_of(nothing, input_modes=["text/plain", "image/*"])) as runtime:
        await runtime.send(["a", Part(raw=b"", media_type="Image/PNG; x=1")])
        with pytest.raises(ContentTypeNotSupported, match=r"parts\[1\].*application/json"):
            await runtime.send(["a", {"b": 1}])


def test_the_card_is_derived():
    card = Agent(nothing, name="Shout", description="Says it louder").card
    assert card.skills == (
        AgentSkill(id="main", name="Shout", description="Says it louder", tags=("Shout",)),
    )


async def generator(turn):
    yield "x"


async def two_arguments(turn, other):
    pass


@pytest.mark.parametrize(
    ("behaviour", "options", "hint"),
    [
        (generator, {}, "await turn.stream"),
        (two_arguments, {}, "one argument"),
        ("nothing", {}, "async def"),
        (nothing, {"memory": Order}, "defaults"),
        (nothing, {"input_modes": "text/plain"}, "defaultInputModes"),
        (nothing, {"version": 2}, "version"),
    ],
)
def test_a_misshapen_agent_is_shown_the_right_form(behaviour, options, hint):
    with pytest.raises(ConfigError, match=hint):
        agent_of(behaviour, **options)

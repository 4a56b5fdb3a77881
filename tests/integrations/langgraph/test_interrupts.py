"""`interrupt()` as input-required."""

import asyncio
import operator
from typing import Annotated

import pytest
from langgraph.channels import DeltaChannel
from langgraph.graph import MessagesState
from langgraph.types import interrupt
from typing_extensions import TypedDict

from a2a_actors import TaskState
from tests.integrations.langgraph.helpers import (
    in_a_row,
    node_of,
    recital,
    reply,
    saying,
    serving,
    side_by_side,
    texts,
)


class Noted(MessagesState):
    notes: Annotated[list, operator.add]
    log: Annotated[list, DeltaChannel(lambda state, writes: [*state, *writes])]
    count: Annotated[int, operator.add]
    last: str


async def test_questions_in_a_row_inside_a_subgraph():
    def form(_):
        return reply([interrupt("Name?"), interrupt({"question": "Age?", "unit": "years"})])

    async with serving(in_a_row(hello=node_of(saying("Hello")), sub=in_a_row(form=form))) as runtime:
        task = await runtime.send("Hi")
        assert (task.state, task.status.text) == (TaskState.INPUT_REQUIRED, "Name?")
        task = await runtime.send("Ada", task_id=task.id)
        assert task.status.text == "Age?\nunit: years"
        task = await runtime.send({"age": 36}, task_id=task.id)
        assert texts(task) == ["Hello", "['Ada', {'age': 36}]"]


async def test_text_before_an_interrupt_in_the_same_node_appears_once():
    async def draft(state):
        update = await node_of(saying("A ", "draft"))(state)
        interrupt("Good?")
        return update

    async with serving(in_a_row(draft=draft)) as runtime:
        task = await runtime.send("Hi")
        assert texts(task) == texts(await runtime.send("yes", task_id=task.id)) == ["A draft"]


@pytest.mark.parametrize("at_once", [False, True])
async def test_several_interrupts_get_their_own_answers(at_once):
    runs = []

    def asking(name):
        return lambda _: runs.append(name) or {"notes": [f"{name}={interrupt(name)}"]}

    graph = side_by_side(Noted, a=asking("a"), b=asking("b"), c=lambda _: runs.append("c"))
    async with serving(graph, output=lambda state: " ".join(state["notes"])) as runtime:
        task = await runtime.send("Hi")
        ids = {each["value"]: each["id"] for each in task.status.message.data["interrupts"]}
        task = await runtime.send({"resume": {"unknown": 1}}, task_id=task.id)
        assert task.status.text == "That answer does not fit. a"
        if at_once:
            task = await runtime.send({"resume": {ids["b"]: 2, ids["a"]: "1"}}, task_id=task.id)
        else:
            assert (await runtime.send("1", task_id=task.id)).status.text == "b"
            task = await runtime.send("2", task_id=task.id)
    assert task.text == "a=1 b=2"
    assert sorted(runs) == [*"aabbc"]


@pytest.mark.parametrize(
    ("schema", "answer", "expected"),
    [
        (bool, "Yes!", "True"),
        (bool, "yes, but later", "False"),
        (None, "No.", "False"),
        (None, {"resume": False}, None),
    ],
)
async def test_a_refusal_is_false(schema, answer, expected):
    def check(_):
        is_approved = interrupt("Go?", response_schema=schema)
        interrupt("So that the first answer is loaded again")
        return reply(bool(is_approved))

    async with serving(in_a_row(check=check)) as runtime:
        task = await runtime.send("Hi")
        await runtime.send(answer, task_id=task.id)
        task = await runtime.send("more", task_id=task.id)
        assert (task.text if task.state is TaskState.COMPLETED else None) == expected


class Seat(TypedDict):
    row: int


async def test_an_answer_that_does_not_fit_the_schema_is_asked_again():
    async with serving(in_a_row(ask=lambda _: reply(interrupt("Seat?", response_schema=Seat)))) as runtime:
        task = await runtime.send("Hi")
        assert task.status.message.data["interrupts"][0]["response_schema"]["required"] == ["row"]
        assert (await runtime.send("front", task_id=task.id)).status.text == "That answer does not fit. Seat?"
        assert (await runtime.send({"row": 3}, task_id=task.id)).text == "{'row': 3}"


async def test_resume_reads_the_answer():
    graph = in_a_row(ask=lambda _: reply(interrupt(2)))
    async with serving(graph, resume=lambda value, answer: value * int(answer.text)) as runtime:
        assert (await runtime.send("21", task_id=(await runtime.send("Hi")).id)).text == "42"


@pytest.mark.parametrize("has_past", [False, True])
async def test_tasks_that_overlap_in_a_context_are_all_remembered(has_past):
    def note(state):
        text = state["messages"][-1].text
        return {"notes": [text], "log": text, "count": 1, "last": text}

    def answer(state):
        if state["last"].startswith("ask"):
            interrupt("Sure?")
        return reply(recital(state["messages"]))

    states, past = [], ["past"] * has_past
    async with serving(in_a_row(Noted, note=note, answer=answer, end=states.append)) as runtime:
        for text in past:
            await runtime.send(text, context_id="c")
        one, two, dropped = [await runtime.send(f"ask{n}", context_id="c") for n in (1, 2, 3)]
        assert (await runtime.send("b", context_id="c")).text == "|".join([*past, "b"])
        await runtime.cancel(dropped.id)
        assert (await runtime.send("yes", task_id=two.id)).text == "|".join([*past, "ask2"])
        assert (await runtime.send("yes", task_id=one.id)).text == "|".join([*past, "ask1"])
        order = [*past, "b", "ask2", "ask1", "c"]
        assert (await runtime.send("c", context_id="c")).text == "|".join(order)
    final = states[-1]
    assert (final["notes"], final["log"], final["count"]) == (order, order, len(order))
    assert [message.type for message in final["messages"]] == ["human", "ai"] * len(order)


async def test_after_an_unfit_answer_one_that_was_used_is_not_asked_for_again():
    """LangGraph would take the repeat for the answer to that node's next question."""
    is_past_first = asyncio.Event()

    async def twice(_):
        first = interrupt("First?")
        is_past_first.set()
        return {"notes": [first, interrupt("Second?")]}

    async def seat(_):
        await is_past_first.wait() if runs else runs.append(1)
        return {"notes": [interrupt("Seat?", response_schema=Seat)]}

    runs, graph = [], in_a_row(Noted, sub=side_by_side(Noted, a=twice, b=seat))
    async with serving(graph, output=lambda state: {"notes": state["notes"]}) as runtime:
        task = await runtime.send("Hi")
        for answers in {"First?": "1", "Seat?": "front"}, {"Second?": "2", "Seat?": {"row": 3}}:
            ids = {each["value"]: each["id"] for each in task.status.message.data["interrupts"]}
            assert ids.keys() == answers.keys()
            task = await runtime.send({"resume": {ids[key]: answers[key] for key in ids}}, task_id=task.id)
    assert task.data == {"notes": ["1", "2", {"row": 3}]}

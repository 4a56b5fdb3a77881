"""LangChain's `create_agent` and its human-in-the-loop middleware, and LangGraph's older ReAct agent."""

import warnings

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware, SummarizationMiddleware
from langchain.agents.structured_output import ToolStrategy
from langgraph.prebuilt import ToolNode, create_react_agent
from langgraph.types import interrupt
from pydantic import BaseModel

from a2a_actors import TaskState
from tests.integrations.langgraph.helpers import Scripted, in_a_row, node_of, recital, saying, serving, texts


def paying(*amounts):
    def script(messages):
        if messages[-1].type == "human":
            return ["Paying.", *(("pay", {"cents": cents}) for cents in amounts)]
        return ["Done."]

    return Scripted(script=script)


def guarded(paid, *amounts, mode="batched", allowed=("approve", "edit", "reject")):
    def pay(cents: int):
        """Pays."""
        paid.append(cents)

    guard = HumanInTheLoopMiddleware({"pay": {"allowed_decisions": list(allowed)}}, interrupt_mode=mode)
    return create_agent(paying(*amounts), [pay], middleware=[guard])


@pytest.mark.parametrize("mode", ["batched", "per_call"])
async def test_only_a_clear_yes_approves(mode):
    paid = []
    unclear = ["no", "yes, but less", "not ok", "yes?", {"approved": "false"}, ["yes", {"cents": 1}], b"yes"]
    async with serving(guarded(paid, 5, mode=mode)) as runtime:
        for answer in [*unclear, "Yes"]:
            task = await runtime.send("Pay")
            assert "Tool: pay\nArgs: {'cents': 5}" in task.status.text
            assert not paid
            assert texts(await runtime.send(answer, task_id=task.id)) == ["Paying.", "Done."]
    assert paid == [5]


async def test_a_decision_for_each_call():
    paid = []
    edit = {"type": "edit", "edited_action": {"name": "pay", "args": {"cents": 30}}}
    async with serving(guarded(paid, 1, 2, 3)) as runtime:
        task = await runtime.send("Pay")
        for wrong in [edit], "yes", [edit, edit, {"type": "edit"}], [{"type": "respond", "message": ""}] * 3:
            assert "does not fit" in (await runtime.send({"decisions": wrong}, task_id=task.id)).status.text
        await runtime.send({"decisions": [{"type": "approve"}, {"type": "reject"}, edit]}, task_id=task.id)
    assert sorted(paid) == [1, 30]


async def test_with_an_interrupt_for_each_call_a_yes_approves_one():
    paid = []
    async with serving(guarded(paid, 1, 2, mode="per_call")) as runtime:
        task = await runtime.send("Pay")
        assert "'cents': 1" in task.status.text
        assert "'cents': 2" in (await runtime.send("yes", task_id=task.id)).status.text
        assert (await runtime.send("no", task_id=task.id)).state is TaskState.COMPLETED
    assert paid == [1]


@pytest.mark.parametrize("mode", ["batched", "per_call"])
async def test_a_call_that_cannot_be_rejected_is_asked_about_again(mode):
    paid = []
    async with serving(guarded(paid, 1, mode=mode, allowed=["approve"])) as runtime:
        task = await runtime.send("no", task_id=(await runtime.send("Pay")).id)
        assert (task.state, paid) == (TaskState.INPUT_REQUIRED, [])


@pytest.mark.parametrize("create", [create_agent, create_react_agent])
async def test_a_tool_loop_is_remembered_and_an_agent_inside_a_tool_is_not_heard(create):
    inner = create_agent(saying("private"))

    def pay(cents: int):
        """Pays."""
        return inner.invoke({"messages": ["go"]})["messages"][-1].text

    def script(messages):
        return [("pay", {"cents": 1})] if len(messages) == 1 else [recital(messages)]

    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        graph = create(Scripted(script=script), [pay])
    async with serving(graph) as runtime:
        assert texts(await runtime.send("a", context_id="c")) == ["a|private"]
        assert texts(await runtime.send("b", context_id="c")) == ["a|private|b"]


async def test_a_summary_is_not_heard():
    summary = SummarizationMiddleware(saying("gist"), trigger=("messages", 3), keep=("messages", 1))
    model = Scripted(script=lambda messages: [str("gist" in recital(messages))])
    async with serving(create_agent(model, middleware=[summary])) as runtime:
        assert [texts(await runtime.send("Hi", context_id="c")) for _ in "ab"] == [["False"], ["True"]]


class Weather(BaseModel):
    degrees: int


async def test_a_structured_response_is_data():
    graph = create_agent(saying(("Weather", {"degrees": 7})), response_format=ToolStrategy(Weather))
    async with serving(graph) as runtime:
        assert (await runtime.send("Oslo?")).data == {"degrees": 7}


async def test_tools_that_ask_side_by_side_need_a_run_each():
    async def pay(cents: int):
        """Pays."""
        return interrupt(f"Pay {cents}?", response_schema=bool) and paid.append(cents)

    paid = []
    async with serving(create_agent(paying(1, 2), [pay])) as runtime:
        task = await runtime.send("Pay")
        for question, answer in ("Pay 1?", "no"), ("Pay 2?", "yes"):
            assert task.status.text == question
            task = await runtime.send(answer, task_id=task.id)
    assert paid == [2]
    async with serving(in_a_row(model=node_of(paying(1, 2)), tools=ToolNode([pay]))) as runtime:
        task = await runtime.send("Pay")
        assert task.state is TaskState.FAILED
        assert "an answer could reach the wrong one" in task.status.text

"""The checkpointer: LangGraph's own conformance suite, and how what it stores grows."""

import asyncio

import pytest
from langchain.agents import create_agent
from langgraph.checkpoint.conformance import checkpointer_test, validate
from langgraph.graph import END, START, MessagesState, StateGraph
from langgraph.types import Send
from msgspec import json

from a2a_actors.integrations.langgraph.checkpoints import Change, Checkpoints
from a2a_actors.integrations.langgraph.saver import Saver
from a2a_actors.integrations.langgraph.thread import lasting, pack
from tests.integrations.langgraph.helpers import Scripted, in_a_row, reply


class ListLog(list):
    def append(self, change):
        super().append(json.encode(change))

    async def wait_stored(self):
        pass

    def wait_stored_blocking(self):
        pass


def test_the_conformance_suite_passes_and_the_log_holds_all():
    savers = []

    @checkpointer_test(name="Saver")
    async def new_saver():
        savers.append((Saver(Checkpoints(), log := ListLog()), log))
        yield savers[-1][0]

    report = asyncio.run(validate(new_saver))
    assert [failure for result in report.results.values() for failure in result.failures] == []
    assert report.passed_all_base()
    for saver, log in savers:
        replayed = Saver(Checkpoints(), ListLog())
        for change in log:
            replayed.checkpoints.apply(json.decode(change, type=Change))
        assert list(replayed.list(None)) == list(saver.list(None))


def talk(state):
    return reply(f"{len(state['messages'])} " + "x" * 500)


def loop_of(node, steps, *, sends=False):
    def route(state):
        return END if len(state["messages"]) > steps else Send("talk", state) if sends else "talk"

    builder = StateGraph(MessagesState).add_node("talk", node).add_edge(START, "talk")
    return builder.add_conditional_edges("talk", route).compile()


def tool_loop(steps):
    def look():
        """Looks."""
        return "x" * 500

    return create_agent(Scripted(script=lambda seen: ["End" if len(seen) > steps else ("look", {})]), [look])


LOOPS = {
    "node": lambda steps: loop_of(talk, steps),
    "send": lambda steps: loop_of(talk, steps, sends=True),
    "subgraph": lambda steps: loop_of(in_a_row(inner=talk), steps),
    "create_agent": tool_loop,
}


@pytest.mark.parametrize("shape", LOOPS)
def test_stored_bytes_grow_in_proportion_to_the_steps(shape):
    def sizes(steps):
        graph = LOOPS[shape](steps)
        graph.checkpointer = saver = Saver(Checkpoints(), log := ListLog())
        graph.invoke({"messages": ["go"]}, {"configurable": {"thread_id": "t"}}, durability="sync")
        return sum(map(len, log)), len(pack(lasting(saver.checkpoints)))

    for short, long in zip(sizes(20), sizes(80), strict=True):
        assert long < 4.2 * short

"""Graphs of many shapes: what they stream, remember and return. In real time, since they run on asyncio."""

import asyncio
import operator
import threading
from dataclasses import dataclass
from typing import Annotated, TypedDict

import pytest
from langgraph.channels import DeltaChannel
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.func import entrypoint, task
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import RetryPolicy, Send, interrupt

from a2a_actors import ConfigError, Part, TaskState
from tests.behaviour.durable.helpers import applied
from tests.integrations.langgraph.helpers import (
    Scripted,
    agent_of,
    in_a_row,
    node_of,
    recital,
    reply,
    saying,
    serving,
    side_by_side,
    texts,
)
from tests.support import eventually


def extend(state, writes):
    return [*state, *(item for write in writes for item in write)]


class Counted(MessagesState):
    count: Annotated[int, operator.add]
    log: Annotated[list, DeltaChannel(extend, snapshot_frequency=3)]
    last: str


async def test_tokens_are_sent_as_they_come_and_once():
    async with serving(in_a_row(talk=node_of(saying("Hel", "lo")))) as runtime:
        async with runtime.stream("Hi") as stream:
            events = [event async for event in stream]
        assert [event.text for event in events if event.text] == ["Hel", "lo"]
        assert texts(await runtime.get(events[0].task.id)) == ["Hello"]


async def test_a_model_that_does_not_stream_is_heard_too():
    model = Scripted(script=lambda _: ["Hel", "lo"], disable_streaming=True)
    async with serving(in_a_row(talk=node_of(model), more=lambda _: reply("Bye"))) as runtime:
        assert texts(await runtime.send("Hi")) == ["Hello", "Bye"]


async def test_the_context_is_the_thread():
    own = InMemorySaver()
    graph = in_a_row(checkpointer=own, talk=lambda state: reply(recital(state["messages"])))
    async with serving(graph) as runtime:
        first = await runtime.send("a")
        assert (await runtime.send("b", context_id=first.context_id)).text == "a|b"
        assert (await runtime.send("c")).text == "c"
    assert graph.checkpointer is own
    assert not own.storage


async def test_delta_channels_are_remembered_between_their_snapshots():
    graph = in_a_row(
        Counted, note=lambda s: {"log": [s["messages"][-1].text]}, tell=lambda s: reply(s["log"])
    )
    async with serving(graph) as runtime:
        for n in range(8):
            assert (await runtime.send(str(n), context_id="c")).text == str([*map(str, range(n + 1))])


@pytest.mark.parametrize("ending", ["fail", "hang"])
async def test_a_failed_or_cancelled_task_leaves_the_thread_as_it_was(ending):
    seen = []

    async def work(state):
        seen.append(text := state["messages"][-1].text)
        try:
            await asyncio.sleep(60 * (text == "hang"))
        finally:
            seen.append("cleaned up")
        assert text != "fail"
        return reply(recital(state["messages"]))

    async with serving(in_a_row(work=work)) as runtime:
        await runtime.send("a", context_id="c")
        bad = await runtime.send(ending, context_id="c", wait=ending == "fail")
        if ending == "hang":
            await eventually(lambda: "hang" in seen)
            bad = await runtime.cancel(bad.id)
        assert bad.state is (TaskState.FAILED if ending == "fail" else TaskState.CANCELED)
        await eventually(lambda: len(seen) == 4)
        assert (await runtime.send("b", context_id="c")).text == "a|b"


async def test_cancelling_stops_a_plain_node_at_its_next_token():
    started, stopped = threading.Event(), threading.Event()

    def endless(_):
        for _ in range(3000):
            yield "x"
            started.set()
            stopped.wait(0.01)

    def talk(state):
        try:
            Scripted(script=endless).invoke("go")
        finally:
            stopped.set()

    async with serving(in_a_row(talk=talk)) as runtime:
        sent = await runtime.send("Hi", wait=False)
        await eventually(started.is_set)
        await runtime.cancel(sent.id)
        await eventually(stopped.is_set)


@pytest.mark.parametrize("way", ["retry", "fallback", "retry of a task"])
async def test_the_text_of_a_failed_attempt_is_taken_back(way):
    attempts = []

    def flaky(_):
        attempts.append(1)
        yield "Hel"
        if len(attempts) == 1 and way == "fallback":
            raise ConnectionError
        yield "lo" if len(attempts) > 1 else "p"

    model = Scripted(script=flaky)

    async def talk(state):
        message = await model.with_fallbacks([model]).ainvoke("go")
        if len(attempts) == 1:
            raise ConnectionError
        return {"messages": [message]}

    policy = RetryPolicy(initial_interval=0.001, jitter=False)
    graph = StateGraph(MessagesState).add_node(talk, retry_policy=policy).add_edge(START, "talk").compile()
    if way == "retry of a task":

        @entrypoint()
        async def graph(state):
            return (await task(talk, retry_policy=policy)(state))["messages"][0]

    async with serving(graph, input=lambda turn: {"messages": [turn.text]}) as runtime:
        done = await runtime.send("Hi")
        assert texts(done) == (await applied(runtime, done.id))[0] == ["Hello"]


async def test_parallel_branches_do_not_mix_their_text():
    graph = side_by_side(a=node_of(saying(*"a" * 50)), b=node_of(saying(*"b" * 50)))
    async with serving(graph) as runtime:
        assert sorted(texts(await runtime.send("Hi"))) == ["a" * 50, "b" * 50]


@pytest.mark.parametrize(
    ("stream", "heard"), [(None, ["one", "three"]), (["c"], ["three"]), (False, ["three"])]
)
async def test_which_nodes_are_heard(stream, heard):
    quiet = saying("two").with_config(tags=["nostream"])
    graph = in_a_row(a=node_of(saying("one")), b=node_of(quiet), c=in_a_row(inner=node_of(saying("three"))))
    async with serving(graph, stream=stream) as runtime:
        assert texts(await runtime.send("Hi")) == heard


class Jokes(TypedDict):
    topics: list[str]
    jokes: Annotated[list[str], operator.add]


async def test_input_and_output_of_a_map_reduce():
    def joke(topic):
        return {"jokes": [saying("On ", topic).invoke("go").text]}

    builder = StateGraph(Jokes).add_node(joke)
    builder.add_conditional_edges(START, lambda state: [Send("joke", topic) for topic in state["topics"]])
    options = {"input": lambda turn: {"topics": turn.text.split()}, "output": lambda s: {"all": s["jokes"]}}
    async with serving(builder.compile(), **options) as runtime:
        done = await runtime.send("cats dogs")
        assert (done.data, len(done.artifacts)) == ({"all": ["On cats", "On dogs"]}, 1)


async def test_the_functional_api():
    calls = []

    @task
    def double(n):
        calls.append(n)
        return 2 * n

    @entrypoint()
    def total(numbers, *, previous):
        result = sum(future.result() for future in [double(n) for n in numbers]) + (previous or 0)
        return entrypoint.final(value={"total": result, "by": interrupt("Who?")}, save=result)

    async with serving(total, input=lambda turn: turn.data()["numbers"]) as runtime:
        for numbers, expected in ([1, 2], 6), ([3], 12):
            asked = await runtime.send({"numbers": numbers}, context_id="c")
            assert (await runtime.send("Ada", task_id=asked.id)).data == {"total": expected, "by": "Ada"}
    assert sorted(calls) == [1, 2, 3]


async def test_a_subgraph_with_its_own_memory_is_run_by_a_plain_node():
    inner = in_a_row(Counted, checkpointer=True, add=lambda _: {"count": 1})
    async with serving(in_a_row(outer=lambda _: reply(inner.invoke({"last": ""})["count"]))) as runtime:
        assert [(await runtime.send("Hi", context_id="c")).text for _ in range(3)] == ["1", "2", "3"]


async def test_files_data_context_and_config_reach_the_graph():
    @dataclass
    class Caller:
        task: str

    seen = []

    def look(state, config, runtime):
        seen.extend([state["messages"][0].content, runtime.context, config["configurable"]["tone"]])

    options = {"context": lambda turn: Caller(turn.task_id), "config": {"configurable": {"tone": "dry"}}}
    async with serving(in_a_row(look=look), **options) as runtime:
        done = await runtime.send(["See", {"a": 1}, Part(raw=b"png", media_type="image/png")])
    image = {"type": "image", "mime_type": "image/png", "base64": "cG5n"}
    blocks = [{"type": "text", "text": "See"}, {"type": "text", "text": '{"a":1}'}, image]
    assert seen == [blocks, Caller(done.id), "dry"]


async def test_a_value_that_needs_pickle_fails_the_task():
    async with serving(in_a_row(Counted, work=lambda _: {"last": threading.Event()})) as runtime:
        assert (await runtime.send("Hi")).state is TaskState.FAILED


def builder_of(state):
    return StateGraph(state).add_node("a", lambda _: None).add_edge(START, "a")


@pytest.mark.parametrize(
    ("graph", "options", "advice"),
    [
        (builder_of(MessagesState), {}, r"builder\.compile\(\)"),
        (builder_of(Jokes).compile(), {}, "input=lambda"),
        (builder_of(Jokes).compile(), {"input": print}, "output=lambda"),
        (in_a_row(sub=builder_of(MessagesState).compile(interrupt_before=["a"])), {}, r"Call interrupt\(\)"),
        (in_a_row(a=reply), {"stream": "a"}, r"stream=\['a'\]"),
        (in_a_row(a=reply), {"serial_contexts": False}, "Leave it out"),
    ],
)
def test_misuse_is_told_the_right_form(graph, options, advice):
    with pytest.raises(ConfigError, match=advice):
        agent_of(graph, **options)

import json
from contextlib import asynccontextmanager

import trio

from a2a_actors import Part
from a2a_actors.client import AgentConfig, ClientLimits, connect
from bench.probe import agent as probe
from tests.support import served


@asynccontextmanager
async def tool_of(agent=probe, **limits):
    async with (
        served(agent) as (_, url),
        connect(AgentConfig("probe", url, limits=ClientLimits(**limits))) as remote,
    ):
        yield remote.as_tool()


async def call(tool, **arguments):
    facts, _, text = (await tool.call(arguments)).partition("\n")
    return json.loads(facts), text


async def test_a_tool_describes_itself_and_carries_a_question():
    async with tool_of() as tool:
        assert (tool.name, probe.card.description in tool.description) == ("a2a__probe", True)
        assert set(tool.input_schema["properties"]) == {"message", "task_id", "context_id"}
        facts, text = await call(tool, message="ask", task_id=None)
        assert (facts["state"], text) == ("input-required", "next?")
        done, text = await call(tool, message="echo yes", task_id=facts["task_id"])
        assert (done["state"], done["task_id"], text) == ("completed", facts["task_id"], "yes")
        assert (await tool.call('{"message": "echo as JSON"}')).endswith("\nas JSON")


async def test_a_tool_goes_on_waiting_and_shows_every_kind_of_part():
    go = trio.Event()

    async def slow(turn):
        await go.wait()
        return ["Here:", {"n": 1}, Part(raw=b"abc", filename="a.bin")]

    async with tool_of(slow, max_wait=0.3) as tool:
        facts, _ = await call(tool, message="x")
        assert facts["state"] == "working"
        go.set()
        while (outcome := await call(tool, task_id=facts["task_id"]))[0]["state"] == "working":
            pass
    assert outcome[1].split() == ["Here:", '{"n":1}', "[file:", "a.bin,", "3", "bytes]"]


async def test_a_long_answer_is_cut_and_keeps_its_ids():
    async with tool_of(max_output_bytes=301) as tool:
        output = await tool.call({"message": "echo " + "é" * 1000})
    assert 299 <= len(output.encode()) <= 301
    assert "task_id" in output and output.endswith("max_output_bytes]")


async def test_mistakes_come_back_as_text():
    async with tool_of() as tool:
        for arguments in {}, {"message": 1}, {"text": "x"}, {"task_id": "none"}:
            facts, text = await call(tool, **arguments)
            assert facts["state"] == "error" and text

"""Whatever has finished is not done again, in agents of many shapes."""

import asyncio
import itertools
import sqlite3
from contextlib import asynccontextmanager, closing
from datetime import timedelta
from pathlib import Path

import httpx2
import pytest
from pydantic_ai import (
    Agent,
    FunctionToolset,
    ModelHTTPError,
    ModelResponse,
    ModelRetry,
    RunContext,
    TextPart,
    ToolDefinition,
    UsageLimits,
)
from pydantic_ai.capabilities import HandleDeferredToolCalls, Hooks, ModelFallback
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.toolsets import AbstractToolset, DynamicToolset, ToolsetTool
from pydantic_core import SchemaValidator, core_schema

from a2a_actors import MemoryStore, StepFailed, TaskState, agent_from_pydantic_ai, connect
from a2a_actors.integrations.pydantic_ai.errors import CallFailed, original_error
from tests.behaviour.durable.helpers import applied
from tests.integrations.pydantic_ai.helpers import Script, approved_tool, call, serving
from tests.support import ROOT, eventually, served, server_process


async def test_kill_9_in_a_tool_during_an_approval_and_in_mid_sentence(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    ledger, target = tmp_path / "ledger.txt", f"{Path(__file__).with_name('crashing_agent.py')}:agent"

    @asynccontextmanager
    async def until_killed(hangs_at="nowhere"):
        (tmp_path / hangs_at).touch()
        with server_process("--store", "sqlite:///tasks.db", cwd=tmp_path, target=target) as (_, url):
            async with connect(url) as agent:
                yield agent
        (tmp_path / hangs_at).unlink()

    def has_stored_quick():
        with closing(sqlite3.connect(tmp_path / "tasks.db")) as database:
            return any(
                b'"result\\":\\"quick' in value
                for (value,) in database.execute("SELECT value FROM a2a_records")
            )

    async def follow(agent, condition):
        async with agent.subscribe(task.id) as events:
            async for _ in events:
                if condition(latest := await agent.get(task.id)):
                    return latest
        return await agent.get(task.id)

    async with until_killed("slow") as agent:
        task = await agent.send("Go", wait=False)
        await eventually(lambda: has_stored_quick() and "slow" in ledger.read_text())
    async with until_killed() as agent:
        await follow(agent, lambda task: task.state is TaskState.INPUT_REQUIRED)
    async with until_killed("model-3") as agent:
        await agent.send("yes", task_id=task.id, wait=False)
        await follow(agent, lambda task: task.text == "Hel")
        await eventually(lambda: "model-3" in ledger.read_text())
    async with until_killed() as agent:
        task = await agent.wait(task.id)
        assert (task.state, task.text) == (TaskState.COMPLETED, "Hello")
        assert await applied(agent, task.id) == (["Hello"], "Looking.Hello")
    # Only the two calls that were under way at a kill are made twice.
    calls = ["model-1", "model-2", "model-3", "model-3", "pay", "quick", "slow", "slow"]
    assert sorted(ledger.read_text().split()) == calls


async def replayed(agent, **options):
    """Run up to the approval, and finish in another runtime."""
    store = MemoryStore(shared=True)
    async with serving(agent, store=store, **options) as runtime:
        task = await runtime.send("Go")
        assert task.state is TaskState.INPUT_REQUIRED
    async with serving(agent, store=store, **options) as runtime:
        task = await runtime.send("yes", task_id=task.id)
        assert (task.state, task.text) == (TaskState.COMPLETED, "ok")
        return (await applied(runtime, task.id))[1]


def results(model):
    parts = [part for message in model.requests[-1] for part in message.parts]
    return [part.content for part in parts if part.part_kind == "tool-return"]


async def test_parallel_calls_of_one_tool_keep_their_own_results():
    ledger, model = [], Script([call("draw")] * 3, [call("pay")], ["ok"])
    agent = Agent(model, tools=[approved_tool(ledger)])

    @agent.tool_plain
    async def draw() -> int:
        ledger.append(number := len(ledger))
        await asyncio.sleep(0.03 - number / 100)
        return number

    await replayed(agent)
    assert (ledger, results(model)) == ([0, 1, 2, "pay 1"], [0, 1, 2, "paid"])


async def test_retries_validators_and_instructions_that_change():
    ledger, clock = [], itertools.count()
    model = Script([call("find", name="a")], [call("find", name="b")], ["too soon"], [call("pay")], ["ok"])
    agent = Agent(model, tools=[approved_tool(ledger)], instructions=lambda: f"The time is {next(clock)}.")

    @agent.tool_plain
    def find(name: str) -> str:
        ledger.append(name)
        if name == "a":
            raise ModelRetry("Try b.")
        return "found"

    @agent.output_validator
    def check(text: str) -> str:
        if text != "ok":
            raise ModelRetry("Pay first.")
        return text

    assert await replayed(agent) == "too soonok"
    assert (ledger, len(model.requests)) == (["a", "b", "pay 1"], 5)


class OwnToolset(AbstractToolset):
    """It has state for each run."""

    id = None

    def __init__(self, look, is_for_run=False):
        self.look, self.is_for_run = look, is_for_run

    async def for_run(self, ctx):
        return OwnToolset(self.look, True)

    async def get_tools(self, ctx):
        validator = SchemaValidator(core_schema.any_schema())
        definition = ToolDefinition(name="look")
        return {
            "look": ToolsetTool(toolset=self, tool_def=definition, max_retries=0, args_validator=validator)
        }

    async def call_tool(self, name, tool_args, ctx, tool):
        assert self.is_for_run
        return self.look()


TOOLSETS = {
    "no id": lambda look: FunctionToolset([look]),
    "id": lambda look: FunctionToolset([look], id="tools"),
    "wrapped": lambda look: FunctionToolset([look]).prefixed("a").renamed({"look": "a_look"}),
    "function": lambda look: lambda ctx: FunctionToolset([look]),
    "dynamic": lambda look: DynamicToolset(lambda ctx: FunctionToolset([look]), id="tools"),
    "own class": OwnToolset,
}


@pytest.mark.parametrize("kind", TOOLSETS)
async def test_toolsets(kind):
    ledger, model = [], Script([call("look")], [call("pay")], ["ok"])

    def look() -> str:
        ledger.append("look")
        return "seen"

    await replayed(Agent(model, tools=[approved_tool(ledger)], toolsets=[TOOLSETS[kind](look)]))
    assert (ledger, results(model)) == (["look", "pay 1"], ["seen", "paid"])


async def test_an_agent_that_a_tool_runs_is_part_of_that_step():
    inner, model = Script(["a joke"]), Script([call("joke")], [call("pay")], ["ok"])
    agent = Agent(model, tools=[approved_tool([])])

    @agent.tool
    async def joke(ctx: RunContext) -> str:
        await ctx.deps.status(f"Joking under {len(ctx.deps.idempotency_key)}")
        return (await Agent(inner).run("Joke", usage=ctx.usage)).output

    assert await replayed(agent, deps=lambda turn: turn) == "ok"
    assert (len(inner.requests), results(model)) == (1, ["a joke", "paid"])


async def test_a_replay_falls_back_as_the_first_run_did():
    down = Script(*[[ModelHTTPError(503, "down", {"long": "x" * 9000})]] * 2)
    spare = Script([call("pay")], ["ok"])
    fallback = ModelFallback(spare, fallback_on=lambda error: error.status_code == 503)
    await replayed(Agent(down, tools=[approved_tool([])], capabilities=[fallback]))
    assert len(spare.requests) == 2
    assert [len(messages) for messages in down.requests].count(1) == 1


async def test_a_replay_handles_a_tools_error_as_the_first_run_did():
    ledger, model = [], Script([call("look")], [call("pay")], ["ok"])
    hooks = Hooks(tool_execute_error=lambda ctx, *, error, **_: repr(error))
    agent = Agent(model, tools=[approved_tool([])], capabilities=[hooks])

    @agent.tool_plain
    def look() -> None:
        ledger.append("look")
        raise KeyError("gone")

    await replayed(agent)
    assert (ledger, results(model)) == (["look"], ["KeyError('gone')", "paid"])


def test_an_error_that_cannot_be_rebuilt_stays_a_failed_step():
    failure = StepFailed(
        "model", "CallFailed", str(CallFailed.describing(ExceptionGroup("all", [OSError()])))
    )
    assert original_error(failure) is failure


@pytest.mark.parametrize(("timeout", "paid"), [(None, ["pay 1"]), (timedelta(seconds=0.01), [])])
async def test_a_resume_token_is_the_url_of_a_callback(timeout, paid):
    ledger, tokens = [], []
    handler = HandleDeferredToolCalls(lambda ctx, requests, token: tokens.append(token), timeout=timeout)
    agent = Agent(Script([call("pay", "c")], ["ok"]), tools=[approved_tool(ledger)], capabilities=[handler])
    async with served(agent_from_pydantic_ai(agent)) as (runtime, _):
        task = await runtime.send("Go", wait=False)
        if timeout is None:
            await eventually(lambda: tokens and not runtime.statistics().turns)
            async with httpx2.AsyncClient(trust_env=False) as client:
                (await client.post(tokens[0], json={"approvals": {"c": True}})).raise_for_status()
        assert (await runtime.wait(task.id)).text == "ok"
    assert (ledger, len(tokens)) == (paid, 1)


async def test_a_turn_leaves_memory_between_polls_of_a_models_job_and_does_not_cancel_it():
    ledger = []

    class Background(FunctionModel):
        def continuation_delay(self, response):
            return 1.5

        async def cancel_suspended_response(self, response):
            ledger.append("cancel")

    def respond(messages, info):
        ledger.append("request")
        is_done = ledger.count("request") > 1
        state = "complete" if is_done else "suspended"
        return ModelResponse([TextPart("ok")] * is_done, state=state, provider_response_id="job")

    options = {"stream": False, "deps": lambda turn: ledger.append("run")}
    async with serving(Agent(Background(respond)), **options) as runtime:
        assert (await runtime.send("Go")).text == "ok"
    assert ledger == ["run", "request", "run", "request"]


async def test_what_a_long_loop_records_grows_with_its_length():
    async def recorded(steps):
        ledger, store = [], MemoryStore()
        model = Script(*[[f"Step {n:3}.", call("work")] for n in range(steps)], [call("pay")], ["ok"])
        agent = Agent(model, tools=[approved_tool([])])
        agent.tool_plain(name="work")(lambda: ledger.append("work"))
        async with serving(agent, store=store, usage_limits=UsageLimits(request_limit=None)) as runtime:
            task = await runtime.send("Go")
            size = sum(len(record.value) for record in await store.records(task.id, ""))
            assert (await runtime.send("yes", task_id=task.id)).text == "ok"
            assert (await applied(runtime, task.id))[1].count("Step") == steps
        assert (len(ledger), len(model.requests)) == (steps, steps + 2)
        return size

    assert await recorded(200) < 20.5 * await recorded(10)
